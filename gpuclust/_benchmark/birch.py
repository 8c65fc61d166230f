"""BIRCH. Each implementation returns the subcluster centers."""

from functools import cache

from sklearn.cluster import Birch

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import compute_inertia, sample_indices
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import ALL_DEVICES, Benchmark, BenchmarkRun, Case, Implementation
from gpuclust._benchmark.results import GPUCLUST

N_CLUSTERS = 8
N_CHECKED_ROWS = 20_000
# Limit on gpuclust's squared error over that of a baseline with no more subclusters. It allows for row order.
MAX_ERROR_RATIO = 1.03


def run_gpuclust(X: Array, case: Case, n_clusters: int | None = N_CLUSTERS) -> Array:
    """Fit with threshold `case.eps` and labels, or with at most `case.k` subclusters and no labels."""
    limits = {"threshold": 0, "max_subclusters": case.k, "compute_labels": False} if case.k else {}
    model = gpuclust.BIRCH(threshold=case.eps, n_clusters=n_clusters, backend=case.device)
    return model.set_params(**limits).fit(X).subcluster_centers_


def run_sklearn(X: Array, case: Case) -> Array:
    return Birch(threshold=case.eps, n_clusters=N_CLUSTERS).fit(X).subcluster_centers_


@cache
def compute_gpuclust_centers(case: Case) -> Array:
    return run_gpuclust(case.load_input(), case, None)


def measure_birch(run: BenchmarkRun[Array]) -> None:
    X, expected = run.case.load_input(), compute_gpuclust_centers(run.case)
    centers = run.time_implementation(X)
    sample = X[sample_indices(len(X), N_CHECKED_ROWS)]
    error_ratio = compute_inertia(sample, expected) / compute_inertia(sample, centers)
    if not run.is_baseline:
        assert error_ratio == 1, "the subclusters differ between two fits"
        assert len(centers) <= (run.case.k or len(X)), f"{len(centers):,} subclusters exceed the limit"
        return
    counts = f"{len(centers):,} subclusters; gpuclust has {len(expected):,}"
    run.result.remark = f"{counts}, with {error_ratio:.2f}x the squared error"
    if error_ratio >= MAX_ERROR_RATIO and len(centers) <= len(expected):
        raise RuntimeError(run.result.remark)  # an AssertionError would be attributed to the baseline


BENCHMARK = Benchmark(
    "BIRCH",
    measure_birch,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation("scikit-learn", "sklearn", run_sklearn),
    ],
    [Case(make_blobs, 30_000, 8, eps=2.7)],
)
