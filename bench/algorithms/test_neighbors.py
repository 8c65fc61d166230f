"""`k_distances` and `nearest_neighbors`."""

import numpy as np
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

import gpuclust
from bench.datasets import load_cities, load_patches, make_embeddings, make_noise
from bench.helpers import make_benchmark_test
from gpuclust._benchmark.checks import (
    BASELINE_TOLERANCE,
    compute_expected_distances,
    get_metric_options,
    sample_indices,
)
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import N_THREADS, to_host
from gpuclust._benchmark.harness import (
    ALL_DEVICES,
    CUDA_ONLY,
    Benchmark,
    Case,
    Implementation,
    is_euclidean,
    is_euclidean_float32,
)
from gpuclust._benchmark.results import GPUCLUST

K_DISTANCE_CASES = [
    Case(load_cities, 234_908, 2, k=10, dtype="float64", excluded=("scikit-learn",)),
    Case(make_blobs, 500_000, 3, k=5, excluded=("scikit-learn",)),
    Case(make_noise, 100_000, 3, k=100, excluded=("scikit-learn",)),
    Case(make_blobs, 100_000, 8, k=10, excluded=("scikit-learn",)),
    Case(make_noise, 30_000, 16, k=10, excluded=("cKDTree",)),
    Case(load_patches, 30_000, 48, k=20),
    Case(make_embeddings, 15_000, 384, k=10, excluded=("cKDTree",)),
    Case(make_blobs, 1_000_000, 3, k=10, device="cuda"),
    Case(make_embeddings, 200_000, 128, k=10, device="cuda"),
]
NEAREST_NEIGHBOR_CASES = [
    Case(load_cities, 234_908, 2, k=10, dtype="float64", excluded=("faiss",)),
    Case(make_blobs, 500_000, 3, k=5, excluded=("faiss",)),
    Case(make_noise, 100_000, 3, k=100, excluded=("faiss",)),
    Case(make_blobs, 100_000, 8, k=10, excluded=("faiss",)),
    Case(make_noise, 30_000, 16, k=10, excluded=("cKDTree",)),
    Case(make_noise, 25_000, 32, k=5, dtype="float64", excluded=("cKDTree",)),
    Case(load_patches, 30_000, 48, k=20, excluded=("cKDTree",)),
    Case(make_noise, 8000, 64, k=500, excluded=("cKDTree",)),
    Case(make_noise, 20_000, 128, k=10, excluded=("cKDTree",)),
    Case(make_embeddings, 20_000, 128, k=100, excluded=("cKDTree",)),
    Case(make_embeddings, 15_000, 384, k=10, excluded=("cKDTree",)),
    Case(make_blobs, 1_000_000, 3, k=10, device="cuda"),
    Case(make_noise, 100_000, 128, k=10, device="cuda"),
    Case(make_embeddings, 200_000, 128, k=10, device="cuda"),
]
N_CHECKED_ROWS = 50


def query_gpuclust(function, X, case):
    return function(X, case.k, backend=case.device, **get_metric_options(case.metric))


def query_estimator(X, case, estimator_class=NearestNeighbors, **options):
    """Return (distances, indices). By default, scikit-learn uses a tree for fewer than 16 features."""
    model = estimator_class(n_neighbors=case.k, **get_metric_options(case.metric), **options)
    return model.fit(X).kneighbors(X)


def query_cuml(X, case):
    from cuml.neighbors import NearestNeighbors

    return query_estimator(X, case, NearestNeighbors, algorithm="brute")


def run_faiss(X, case):
    import faiss

    X = X.astype(np.float32, copy=False)
    index = faiss.IndexFlatL2(X.shape[1])
    index.add(X)
    return index.search(X, case.k)[1]


def run_flashlib(X, case):
    import torch
    from flashlib import flash_knn

    rows = torch.from_dlpack(X)
    return flash_knn(rows, rows, case.k)[1]


def measure_k_distances(run):
    case, X = run.case, run.case.load_input()
    distances = to_host(run.time_implementation(X))
    rows = np.random.default_rng(0).choice(len(X), N_CHECKED_ROWS)
    expected = np.partition(compute_expected_distances(X[rows], X, case.metric), case.k - 1)[:, case.k - 1]
    rtol, atol = (1e-3, 1e-3) if run.is_baseline else (1e-12, 1e-13)
    np.testing.assert_allclose(distances[rows], expected, rtol=rtol, atol=atol)


def measure_nearest_neighbors(run):
    case, X = run.case, run.case.load_input()
    indices, rows = to_host(run.time_implementation(X)), sample_indices(len(X), N_CHECKED_ROWS)
    distances = compute_expected_distances(X[rows], X, case.metric)
    actual, expected = np.take_along_axis(distances, indices[rows], axis=1), np.sort(distances)[:, : case.k]
    tolerance = BASELINE_TOLERANCE if run.is_baseline else 1e-12
    np.testing.assert_allclose(np.sort(actual), expected, rtol=tolerance, atol=tolerance * expected.mean())


K_DISTANCES = Benchmark(
    "`k_distances`",
    measure_k_distances,
    [
        Implementation(
            GPUCLUST, "gpuclust", lambda X, case: query_gpuclust(gpuclust.k_distances, X, case), ALL_DEVICES
        ),
        Implementation(
            "cKDTree",
            "scipy",
            lambda X, case: cKDTree(X).query(X, [case.k], workers=N_THREADS)[0][:, 0],
            supports=is_euclidean,
        ),
        Implementation(
            "scikit-learn", "sklearn", lambda X, case: query_estimator(X, case, algorithm="brute")[0][:, -1]
        ),
        Implementation(
            "scikit-learn tree",
            "sklearn",
            lambda X, case: query_estimator(X, case, n_jobs=N_THREADS)[0][:, -1],
            supports=lambda case: not is_euclidean(case) and case.n_features < 16,
        ),
        Implementation("cuML", "cuml", lambda X, case: query_cuml(X, case)[0][:, -1], CUDA_ONLY),
    ],
    K_DISTANCE_CASES,
)
NEAREST_NEIGHBORS = Benchmark(
    "`nearest_neighbors`",
    measure_nearest_neighbors,
    [
        Implementation(
            GPUCLUST,
            "gpuclust",
            lambda X, case: query_gpuclust(gpuclust.nearest_neighbors, X, case)[0],
            ALL_DEVICES,
        ),
        Implementation("faiss", "faiss", run_faiss, supports=is_euclidean),
        Implementation(
            "cKDTree",
            "scipy",
            lambda X, case: cKDTree(X).query(X, case.k, workers=N_THREADS)[1],
            supports=is_euclidean,
        ),
        Implementation(
            "scikit-learn", "sklearn", lambda X, case: query_estimator(X, case, n_jobs=N_THREADS)[1]
        ),
        Implementation("flashlib", "flashlib", run_flashlib, CUDA_ONLY, is_euclidean_float32),
        Implementation("cuML", "cuml", lambda X, case: query_cuml(X, case)[1], CUDA_ONLY),
    ],
    NEAREST_NEIGHBOR_CASES,
)
test_k_distances = make_benchmark_test(K_DISTANCES)
test_nearest_neighbors = make_benchmark_test(NEAREST_NEIGHBORS)
