"""Lloyd's algorithm. Each implementation takes the initial centers and the number of iterations."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import check_labels, compute_inertia
from gpuclust._benchmark.datasets import make_blobs, sample_distinct_rows
from gpuclust._benchmark.hardware import N_THREADS, to_device
from gpuclust._benchmark.harness import (
    ALL_DEVICES,
    CUDA_ONLY,
    Benchmark,
    BenchmarkRun,
    Case,
    Implementation,
    is_float32,
)
from gpuclust._benchmark.results import GPUCLUST

N_ITERATIONS = 20
MAX_BOUNDS_FOR_ELKAN = 500_000_000  # one bound for each row and center: 2 GB in float32
# Limits on inertia relative to scikit-learn's in float64. Rounding makes fits from equal centers diverge,
# libraries handle empty clusters differently, and superkmeans chooses its own initial centers.
MAX_INERTIA_RATIOS = {GPUCLUST: 1.005, "superkmeans": 2.0}
DEFAULT_MAX_INERTIA_RATIO = 1.05


class KMeansOutput(NamedTuple):
    centers: Array
    n_iterations: int
    labels: Array | None = None  # None for baselines that are timed without a final assignment


def run_estimator(
    estimator_class: type, X: Array, case: Case, init: Array, max_iter: int, tol: float = 0, **options: object
) -> KMeansOutput:
    model = estimator_class(n_clusters=len(init), init=init, n_init=1, max_iter=max_iter, tol=tol, **options)
    model.fit(X)
    return KMeansOutput(model.cluster_centers_, model.n_iter_, model.labels_)


def run_gpuclust(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    return run_estimator(gpuclust.KMeans, X, case, init, max_iter, backend=case.device)


def run_intelex(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    from sklearnex.cluster import KMeans

    return run_estimator(KMeans, X, case, init, max_iter, n_jobs=N_THREADS)


def run_faiss(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    import faiss

    model = faiss.Kmeans(
        X.shape[1],
        len(init),
        niter=max_iter,
        min_points_per_centroid=1,
        max_points_per_centroid=len(X),
        early_stop_threshold=-1.0,  # at 0, it stops when its float32 objective repeats
    )
    model.train(X, init_centroids=init)
    return KMeansOutput(np.asarray(model.centroids), len(np.asarray(model.obj)))


def run_superkmeans(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    from superkmeans import SuperKMeans

    model = SuperKMeans(
        len(init),
        X.shape[1],
        iters=max_iter,
        hierarchical=False,
        sampling_fraction=1.0,
        early_termination=False,
        max_points_per_cluster=len(X),
        n_threads=N_THREADS,
    )
    return KMeansOutput(model.train(X), len(model.iteration_stats))


def _run_triton(
    fit: Callable[..., tuple[Array, Array, int]], X: Array, init: Array, max_iter: int
) -> KMeansOutput:
    import torch

    # Both Triton libraries take a batch dimension, and flashlib overwrites init_centroids.
    batch, centers = torch.from_dlpack(X)[None], torch.from_dlpack(init)[None].clone()
    _, centers, n_iterations = fit(batch, len(init), max_iters=max_iter, tol=0.0, init_centroids=centers)
    return KMeansOutput(centers[0], n_iterations)


def run_flash_kmeans(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    from flash_kmeans import batch_kmeans_Euclid

    return _run_triton(batch_kmeans_Euclid, X, init, max_iter)


def run_flashlib(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    from flashlib import flash_kmeans

    return _run_triton(flash_kmeans, X, init, max_iter)


def run_cuml(X: Array, case: Case, init: Array, max_iter: int) -> KMeansOutput:
    from cuml.cluster import KMeans

    return run_estimator(KMeans, X, case, init, max_iter, tol=1e-30)  # cuML rejects tol=0


@cache
def compute_expected_fit(case: Case) -> tuple[float, int]:
    """Return the inertia and iteration count of scikit-learn's fit in float64."""
    X = case.load_input()
    init = sample_distinct_rows(X, case.k)
    output = run_estimator(KMeans, X.astype(float), case, init.astype(float), N_ITERATIONS)
    return compute_inertia(X, output.centers), output.n_iterations


def measure_kmeans(run: BenchmarkRun[KMeansOutput]) -> None:
    case, X = run.case, run.case.load_input()
    init = to_device(sample_distinct_rows(X, case.k), case.device)
    centers, n_iterations, labels = run.time_implementation(X, init, N_ITERATIONS)
    expected_inertia, expected_iterations = compute_expected_fit(case)
    run.result.inertia_ratio = ratio = compute_inertia(X, centers) / expected_inertia
    if n_iterations < N_ITERATIONS:
        assert expected_iterations < N_ITERATIONS, (
            f"stopped after {n_iterations} of {N_ITERATIONS} iterations"
        )
        run.result.remark = f"converged after {n_iterations} iterations"
    max_ratio = MAX_INERTIA_RATIOS.get(run.implementation.name, DEFAULT_MAX_INERTIA_RATIO)
    assert ratio <= max_ratio, f"the inertia is {ratio:.3f} times scikit-learn's"
    if not run.is_baseline:
        assert labels is not None
        check_labels(X, centers, labels, case.metric)


BENCHMARK = Benchmark(
    f"k-means, {N_ITERATIONS} iterations",
    measure_kmeans,
    [
        Implementation("scikit-learn", "sklearn", partial(run_estimator, KMeans, algorithm="lloyd")),
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation(
            "scikit-learn Elkan",
            "sklearn",
            partial(run_estimator, KMeans, algorithm="elkan"),
            supports=lambda case: case.n_rows * case.k <= MAX_BOUNDS_FOR_ELKAN,
        ),
        Implementation("intelex", "sklearnex", run_intelex),
        Implementation("faiss", "faiss", run_faiss, supports=is_float32),
        Implementation(
            "superkmeans",
            "superkmeans",
            run_superkmeans,
            supports=is_float32,
            note="accepts no initial centers and samples its own",
        ),
        Implementation("flash-kmeans", "flash_kmeans", run_flash_kmeans, CUDA_ONLY, is_float32),
        Implementation("flashlib", "flashlib", run_flashlib, CUDA_ONLY, is_float32),
        Implementation("cuML", "cuml", run_cuml, CUDA_ONLY),
    ],
    [Case(make_blobs, 100_000, 32, k=128)],
)
