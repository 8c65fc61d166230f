"""Seeded inputs, most of them made to defeat fast arithmetic."""

import tracemalloc

import numpy as np
import pytest

from gpuclust import pairwise_distances

_TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# For jobs with only one path on the CPU.
EACH_TARGET = pytest.mark.parametrize("backend", _TARGETS, indirect=True)
EACH_BACKEND = pytest.mark.parametrize("backend", ["reference", *_TARGETS], indirect=True)
CPU_AND_THOROUGH_CUDA = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.thorough])], indirect=True
)
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
_NAMES = "euclidean sqeuclidean manhattan chebyshev cosine correlation hamming haversine"
METRICS = pytest.mark.parametrize(
    ("metric", "p"), [*((name, None) for name in _NAMES.split()), ("minkowski", 3), ("minkowski", 1.5)]
)


def _make_clusters(rng, shape, spread):
    return rng.normal(size=(6, shape[1]))[rng.integers(6, size=shape[0])] * spread + rng.normal(size=shape)


def _make_outliers(rng, shape):
    X = rng.normal(size=shape)
    X[rng.integers(len(X), size=2)] *= 10.0 ** rng.integers(4, 21)
    return X


DATASET_KINDS = {
    "noise": lambda rng, shape: rng.normal(size=shape),
    "blobs": lambda rng, shape: _make_clusters(rng, shape, 5),
    "far clumps": lambda rng, shape: _make_clusters(rng, shape, 1e5),
    "far from the origin": lambda rng, shape: rng.normal(size=shape) + 1e6,
    "lattice": lambda rng, shape: rng.integers(1, 4, shape),
    "tenths": lambda rng, shape: rng.integers(1, 4, shape) / 10,
    "duplicates": lambda rng, shape: rng.normal(size=(9, shape[1]))[rng.integers(9, size=shape[0])],
    "mixed scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-9, 10, shape[1]),
    "heavy tails": lambda rng, shape: np.exp(8 * rng.normal(size=shape)),
    "outliers": _make_outliers,
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-25,
    "subnormal": lambda rng, shape: rng.normal(size=shape) * rng.choice([1, 1e-40], (shape[0], 1)),
    "huge": lambda rng, shape: rng.normal(size=shape) * 1e17,
}


def make_dataset(kind, count, width, dtype, metric="euclidean", seed=0):
    """Rows of one of the DATASET_KINDS, minimally adjusted to be valid for `metric`."""
    X = DATASET_KINDS[kind](
        np.random.default_rng(seed), (count, 2 if metric == "haversine" else width)
    ).astype(dtype)
    if metric == "haversine":
        return np.fmod(X, np.array([1.5, 6], dtype))
    if metric == "correlation":
        X[(X[:, :1] == X).all(axis=1), 0] *= 2
    return X


def compute_exact_matrix(X, metric="euclidean", p=None):
    return pairwise_distances(X.astype(float), X.astype(float), metric, p=p, backend="reference")


def choose_radius(D, k, metric):
    """A typical row's k-th distance itself, or just beyond where math libraries may differ."""
    eps = np.sort(np.sort(D)[:, k - 1])[len(D) // 2]
    return eps * (1 + 1e-13) if metric in ("minkowski", "haversine") else eps


def assert_distances(actual, expected, metric):
    """Within the contract's tolerance for the dtype of `actual`."""
    info, angular = np.finfo(actual.dtype), metric in ("cosine", "correlation")
    tolerance = 1e-5 if actual.dtype == np.float32 else 1e-12
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype)
    rtol, atol = (0, tolerance) if angular else (tolerance, info.smallest_subnormal)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def measure_peak_bytes(call):
    """The most memory that `call` holds at once, after a first call has compiled its kernels."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
