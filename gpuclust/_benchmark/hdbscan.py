"""HDBSCAN. Each implementation returns the labels."""

import numpy as np
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import compute_expected_distances, sample_indices
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import N_THREADS, to_host
from gpuclust._benchmark.harness import (
    ALL_DEVICES,
    CUDA_ONLY,
    Benchmark,
    BenchmarkRun,
    Case,
    Implementation,
    is_euclidean,
    is_euclidean_float32,
)
from gpuclust._benchmark.results import GPUCLUST

MIN_CLUSTER_SIZE, MIN_SAMPLES = (
    25,
    5,
)  # all baselines but scikit-learn leave the row itself out of its samples
N_CHECKED_ROWS, N_CHECKED_NEIGHBORS = 6, 100
MIN_AGREEMENT = 0.8  # baselines round distances, and break ties in the order of the rows


def fit_gpuclust(X: Array, case: Case) -> gpuclust.HDBSCAN:
    return gpuclust.HDBSCAN(MIN_CLUSTER_SIZE, MIN_SAMPLES, metric=case.metric, backend=case.device).fit(X)


def run_scikit_learn(X: Array, case: Case) -> Array:
    model = HDBSCAN(MIN_CLUSTER_SIZE, MIN_SAMPLES, metric=case.metric, n_jobs=N_THREADS, copy=True)
    return model.fit(X).labels_


def run_fast_hdbscan(X: Array, case: Case) -> Array:
    from fast_hdbscan import HDBSCAN

    return HDBSCAN(min_cluster_size=MIN_CLUSTER_SIZE, min_samples=MIN_SAMPLES - 1).fit(X).labels_


def is_exact_in_fast_hdbscan(case: Case) -> bool:
    """Otherwise it spans an approximate neighbor graph, from a package that it does not require."""
    return is_euclidean(case) and case.n_features <= 30


def run_flashlib(X: Array, case: Case) -> Array:
    import torch
    from flashlib import flash_hdbscan

    return flash_hdbscan(torch.from_dlpack(X), min_cluster_size=MIN_CLUSTER_SIZE, min_samples=MIN_SAMPLES - 1)


def run_cuml(X: Array, case: Case) -> Array:
    from cuml.cluster import HDBSCAN

    return HDBSCAN(min_cluster_size=MIN_CLUSTER_SIZE, min_samples=MIN_SAMPLES - 1).fit(X).labels_


def check_first_merges(X: Array, matrix: Array, case: Case) -> None:
    """A row first merges at its least mutual reachability, which is checked for sampled rows."""
    merges, sides = np.nonzero(matrix[:, :2] < len(X))
    heights, k = np.empty(len(X)), MIN_SAMPLES - 1
    heights[matrix[merges, sides].astype(np.int64)] = matrix[merges, 2]
    rows = sample_indices(len(X), N_CHECKED_ROWS)
    for row, distances in zip(rows, compute_expected_distances(X[rows], X, case.metric), strict=True):
        nearest = np.argpartition(distances, N_CHECKED_NEIGHBORS)[:N_CHECKED_NEIGHBORS]
        others = np.setdiff1d(nearest[distances[nearest] <= heights[row] * (1 + 1e-9) + 1e-12], row)
        other_distances = compute_expected_distances(X[others], X, case.metric)
        lengths = np.maximum(np.partition(other_distances, k)[:, k], distances[others])
        least = lengths.min(initial=np.inf).clip(np.partition(distances, k)[k])
        assert np.isclose(heights[row], least, 1e-9, 1e-12), (
            f"row {row} merges at {heights[row]}, not {least}"
        )


def measure_hdbscan(run: BenchmarkRun[Array]) -> None:
    X = run.case.load_input()
    labels, model = to_host(run.time_implementation(X)), fit_gpuclust(X, run.case)
    if run.is_baseline:
        agreement = adjusted_rand_score(model.labels_, labels)
        assert agreement >= MIN_AGREEMENT, f"its labels have an adjusted Rand index of {agreement:.2f}"
    else:
        check_first_merges(X, model.linkage_matrix_, run.case)


BENCHMARK = Benchmark(
    "HDBSCAN",
    measure_hdbscan,
    [
        Implementation(GPUCLUST, "gpuclust", lambda X, case: fit_gpuclust(X, case).labels_, ALL_DEVICES),
        Implementation("fast_hdbscan", "fast_hdbscan", run_fast_hdbscan, supports=is_exact_in_fast_hdbscan),
        Implementation("scikit-learn", "sklearn", run_scikit_learn),
        Implementation("flashlib", "flashlib", run_flashlib, CUDA_ONLY, is_euclidean_float32),
        Implementation("cuML", "cuml", run_cuml, CUDA_ONLY, is_euclidean),
    ],
    [Case(make_blobs, 20_000, 5)],
)
