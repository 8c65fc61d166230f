"""Distance matrices. Each implementation takes Y, which is None for a symmetric case."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.metrics import pairwise_distances

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import (
    BASELINE_TOLERANCE,
    MINKOWSKI_P,
    compute_expected_distances,
    get_metric_options,
    get_scipy_options,
    sample_indices,
)
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import N_THREADS, to_device, to_host
from gpuclust._benchmark.harness import (
    ALL_DEVICES,
    CUDA_ONLY,
    Benchmark,
    BenchmarkRun,
    Case,
    Implementation,
    is_float32,
)
from gpuclust._benchmark.results import GPUCLUST, LOWER_BOUND

TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "int64": 1e-12}  # gpuclust's documented accuracy
NORM_ORDERS = {"euclidean": 2, "manhattan": 1, "chebyshev": float("inf"), "minkowski": MINKOWSKI_P}
FAISS_METRICS = {
    "euclidean": "METRIC_L2",
    "sqeuclidean": "METRIC_L2",
    "manhattan": "METRIC_L1",
    "chebyshev": "METRIC_Linf",
    "minkowski": "METRIC_Lp",
    "cosine": "METRIC_INNER_PRODUCT",
}


def supports_faiss(case: Case) -> bool:
    return is_float32(case) and case.metric in FAISS_METRICS


def run_gpuclust(X: Array, case: Case, Y: Array | None) -> Array:
    return gpuclust.pairwise_distances(X, Y, backend=case.device, **get_metric_options(case.metric))


def run_sklearn(X: Array, case: Case, Y: Array | None) -> Array:
    n_jobs = None if case.metric in ("euclidean", "cosine") else N_THREADS  # BLAS threads these two metrics
    return pairwise_distances(X, Y, n_jobs=n_jobs, **get_metric_options(case.metric))


def run_scipy(X: Array, case: Case, Y: Array | None) -> Array:
    options = get_scipy_options(case.metric)
    return squareform(pdist(X, **options)) if Y is None else cdist(X, Y, **options)


def run_faiss(X: Array, case: Case, Y: Array | None) -> Array:
    """faiss returns powers of distances or inner products, which are converted to distances in place."""
    import faiss

    if case.metric == "cosine":
        X = X / np.linalg.norm(X, axis=1, keepdims=True)
        Y = Y if Y is None else Y / np.linalg.norm(Y, axis=1, keepdims=True)
    metric = getattr(faiss, FAISS_METRICS[case.metric])
    matrix = faiss.pairwise_distances(X, X if Y is None else Y, metric, MINKOWSKI_P)
    if case.metric == "euclidean":
        if Y is None:
            np.fill_diagonal(matrix, 0)  # rounding makes some diagonal entries negative
        np.sqrt(matrix, out=matrix)
    elif case.metric == "minkowski":
        np.power(matrix, 1 / MINKOWSKI_P, out=matrix)
    elif case.metric == "cosine":
        np.subtract(1, matrix, out=matrix)
    return matrix


def run_torch(X: Array, case: Case, Y: Array | None) -> Array:
    import torch

    return torch.cdist(
        torch.from_dlpack(X), torch.from_dlpack(X if Y is None else Y), p=NORM_ORDERS[case.metric]
    )


def run_cuml(X: Array, case: Case, Y: Array | None) -> Array:
    from cuml.metrics import pairwise_distances

    return pairwise_distances(X, Y, metric=case.metric)


def measure_distances(run: BenchmarkRun[Array]) -> None:
    case = run.case
    if case.is_symmetric:
        X = Y = case.load_input()
    else:
        rows = replace(case, n_rows=2 * case.n_rows).load_input()
        X, Y = rows[::2].copy(), rows[1::2].copy()
    matrix = run.time_implementation(X, None if case.is_symmetric else to_device(Y, case.device))
    assert tuple(matrix.shape) == (case.n_rows, case.n_rows), f"unexpected matrix shape {matrix.shape}"
    if run.implementation.name == LOWER_BOUND:
        return
    indices = sample_indices(len(X), 32)
    actual = np.stack([to_host(matrix[int(index)]) for index in indices])
    expected = compute_expected_distances(X[indices], Y, case.metric)
    if run.is_baseline:
        tolerance = BASELINE_TOLERANCE * expected.max()
    else:
        tolerance = TOLERANCES[case.dtype] * (1 if case.metric in ("cosine", "correlation") else expected)
    n_errors = (~(np.abs(actual - expected) <= tolerance)).sum()
    assert n_errors == 0, f"{n_errors} of {expected.size} sampled distances exceed the tolerance"


BENCHMARK = Benchmark(
    "Distance matrix",
    measure_distances,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation("faiss", "faiss", run_faiss, supports=supports_faiss),
        Implementation("scikit-learn", "sklearn", run_sklearn),
        Implementation("SciPy", "scipy", run_scipy, supports=lambda case: case.metric != "haversine"),
        Implementation("torch.cdist", "torch", run_torch, CUDA_ONLY, lambda case: case.metric in NORM_ORDERS),
        Implementation(
            "cuML",
            "cuml",
            run_cuml,
            CUDA_ONLY,
            lambda case: case.metric in ("euclidean", "cosine", "manhattan"),
        ),
    ],
    [Case(make_blobs, 4000, 32)],
)
