"""No result on CUDA depends on CuPy's flushing of float32 subnormals to zero."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuclust
from gpuclust import metrics
from tests.support import differential

pytestmark = pytest.mark.cuda

SUBNORMAL = np.float32(1e-40)
thorough = pytest.mark.thorough


def make_rows(kind, row_count=24, column_count=3):
    """Float32 rows of which all, or every second one, are subnormal."""
    X = np.random.default_rng(0).normal(size=(row_count, column_count))
    X[:: 1 if kind == "all" else 2] *= SUBNORMAL
    return X.astype(np.float32)


@pytest.mark.parametrize(
    "operation",
    [
        lambda cp, x: x.astype(np.float64),
        lambda cp, x: cp.asarray(np.float64([SUBNORMAL])).astype(np.float32),
        lambda cp, x: x > 0,
        lambda cp, x: x * 1e30,
        lambda cp, x: x.__iadd__(x),
        lambda cp, x: cp.full(1, 1e-20, np.float32) ** 2,
        lambda cp, x: cp.maximum(x, 0),
        lambda cp, x: cp.concatenate([x, cp.zeros(1)]),
        lambda cp, x: x.reshape(1, 1).sum(axis=0, dtype=np.float64),
    ],
)
def test_cupy_flushes_when_it_computes_but_not_when_it_copies(device, operation):
    import cupy

    values = cupy.asarray(np.array([SUBNORMAL]))
    assert values[cupy.zeros(1, np.int32)].copy().get()[0] == SUBNORMAL
    assert not operation(cupy, values).get().any()


# The other cases compile kernels that no quick test needs.
QUICK_CASES = [(f"check_{name}", "all", "euclidean") for name in ("distances", "clique", "silhouette")]


@pytest.mark.parametrize(
    ("job_name", "kind", "metric"),
    [
        pytest.param(*case, marks=() if case in QUICK_CASES else thorough)
        for case in product(
            [job.__name__ for job in differential.JOBS], ["all", "some"], ["euclidean", "cosine"]
        )
    ],
)
def test_every_job_matches_the_reference(device, job_name, kind, metric):
    job = getattr(differential, job_name)
    for seed in range(3 if job is differential.check_agnes else 1):  # it draws the linkage
        options = {"metric": metric, "p": None}
        job(differential.RandomCase(np.random.default_rng(seed), make_rows(kind), options, 3, None, "cuda"))


@thorough
@pytest.mark.parametrize("seed", [28, 1128, 5462])
def test_seeds_on_which_agnes_did_not_terminate(device, seed):
    metric_names = ["euclidean", "euclidean", "cosine", "manhattan"]
    differential.check_random_case(seed, "cuda", metric_names, ["float32", "float32", "float64"])


@pytest.mark.parametrize(
    "score",
    [
        metrics.sse,
        metrics.davies_bouldin_score,
        lambda *args, **options: metrics.scatter_matrices(*args, **options)[0],
    ],
)
def test_scores_match_the_reference(device, score):
    X, labels = make_rows("all"), np.arange(24) % 3
    assert_allclose(*(score(X, labels, backend=name) for name in ("cuda", "reference")), rtol=1e-6)


def test_distances_that_stay_on_the_device_keep_their_subnormals(device):
    import cupy

    X = make_rows("some")
    expected = gpuclust.nearest_centers(X, X[:4], backend="reference")
    for result, array in zip(gpuclust.nearest_centers(cupy.asarray(X), X[:4]), expected, strict=True):
        assert_array_equal(result.get(), array, strict=True)


PRECOMPUTED_JOBS = {
    "nearest_centers": lambda D, **options: gpuclust.nearest_centers(D, None, **options),
    "k_distances": lambda D, **options: [gpuclust.k_distances(D, 3, **options)],
    "PAM": lambda D, **options: [
        (model := gpuclust.PAM(3, random_state=0, **options).fit(D)).labels_,
        model.transform(D),
    ],
    "AGNES": lambda D, **options: [
        gpuclust.AGNES(3, linkage="single", **options).fit(D[np.triu_indices(len(D), 1)]).distances_
    ],
}


@pytest.mark.parametrize(
    "name", ["nearest_centers", "k_distances", *(pytest.param(n, marks=thorough) for n in ("PAM", "AGNES"))]
)
def test_precomputed_distances_match_the_reference(device, name):
    D = gpuclust.pairwise_distances(make_rows("all"), backend="reference")
    D[0, 0] = -SUBNORMAL  # a rounding error, which is clipped
    if name == "nearest_centers":
        D = D[:, :5]
    results = (
        PRECOMPUTED_JOBS[name](D, metric="precomputed", backend=backend) for backend in ("cuda", "reference")
    )
    for result, expected in zip(*results, strict=True):
        assert_array_equal(result, expected, strict=True)
