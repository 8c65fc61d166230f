"""DBSCAN. Each implementation returns the labels."""

from functools import partial

import numpy as np
from sklearn.cluster import DBSCAN

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import compute_expected_distances, get_metric_options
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

MIN_SAMPLES = 10
N_CHECKED_ROWS = 60
MAX_BASELINE_ERRORS = 2  # among the checked rows: baselines round distances, and one misses a few core rows


def run_estimator(estimator_class: type, X: Array, case: Case, **options: object) -> Array:
    model = estimator_class(
        eps=case.eps, min_samples=MIN_SAMPLES, **get_metric_options(case.metric), **options
    )
    return model.fit(X).labels_


def run_gpuclust(X: Array, case: Case) -> Array:
    return run_estimator(gpuclust.DBSCAN, X, case, backend=case.device)


def run_dbscan_package(X: Array, case: Case) -> Array:
    import dbscan

    return dbscan.DBSCAN(X.astype(np.float64, copy=False), case.eps, MIN_SAMPLES)[0]


def run_flashlib(X: Array, case: Case) -> Array:
    import torch
    from flashlib import flash_dbscan

    return flash_dbscan(torch.from_dlpack(X), eps=case.eps, min_samples=MIN_SAMPLES)


def run_cuml(X: Array, case: Case) -> Array:
    from cuml.cluster import DBSCAN

    return run_estimator(DBSCAN, X, case)


def count_label_errors(X: Array, labels: Array, case: Case) -> int:
    """Count the violations of DBSCAN's definition in the neighborhoods of sampled rows."""
    n_errors = 0
    for index in np.random.default_rng(0).choice(len(X), min(N_CHECKED_ROWS, len(X)), replace=False):
        neighbors = np.flatnonzero(compute_expected_distances(X[[index]], X, case.metric)[0] <= case.eps)
        if len(neighbors) >= MIN_SAMPLES:
            n_errors += bool(labels[index] < 0 or (labels[neighbors] < 0).any())
            neighbors = neighbors[:: -(-len(neighbors) // 3)]  # check at most three of a core row's neighbors
        neighbor_counts = (compute_expected_distances(X[neighbors], X, case.metric) <= case.eps).sum(axis=1)
        cores = neighbors[neighbor_counts >= MIN_SAMPLES]
        n_errors += len(cores) > 0 and labels[index] not in labels[cores]
    return n_errors


def measure_dbscan(run: BenchmarkRun[Array]) -> None:
    X = run.case.load_input()
    n_errors = count_label_errors(X, to_host(run.time_implementation(X)), run.case)
    max_errors = MAX_BASELINE_ERRORS if run.is_baseline else 0
    assert n_errors <= max_errors, f"{n_errors} sampled rows have incorrect labels"


BENCHMARK = Benchmark(
    "DBSCAN",
    measure_dbscan,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation(
            "dbscan",
            "dbscan",
            run_dbscan_package,
            supports=lambda case: is_euclidean(case) and case.n_features <= 20,
        ),
        Implementation("scikit-learn", "sklearn", partial(run_estimator, DBSCAN, n_jobs=N_THREADS)),
        Implementation("flashlib", "flashlib", run_flashlib, CUDA_ONLY, is_euclidean_float32),
        Implementation("cuML", "cuml", run_cuml, CUDA_ONLY, is_euclidean),
    ],
    [Case(make_blobs, 100_000, 2, eps=0.05)],
)
