"""Cluster validity criteria. Each implementation takes the labels and returns the score."""

from functools import lru_cache

import sklearn.metrics

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import BASELINE_TOLERANCE, get_metric_options, sample_indices
from gpuclust._benchmark.datasets import make_blobs, sample_distinct_rows
from gpuclust._benchmark.hardware import to_device
from gpuclust._benchmark.harness import ALL_DEVICES, CUDA_ONLY, Benchmark, BenchmarkRun, Case, Implementation
from gpuclust._benchmark.results import GPUCLUST

MAX_CHECKED_PAIRS = 10**9  # for more pairs, the expected silhouette is estimated from a sample
SAMPLING_TOLERANCE = 0.02


def _get_options(case: Case) -> dict[str, object]:
    return dict(get_metric_options(case.metric)) if case.criterion == "silhouette" else {}


def run_gpuclust(X: Array, case: Case, labels: Array) -> float:
    compute_score = getattr(gpuclust.metrics, f"{case.criterion}_score")
    return compute_score(X, labels, backend=case.device, **_get_options(case))


def run_sklearn(X: Array, case: Case, labels: Array) -> float:
    return getattr(sklearn.metrics, f"{case.criterion}_score")(X, labels, **_get_options(case))


def run_cuml(X: Array, case: Case, labels: Array) -> float:
    from cuml.metrics.cluster import silhouette_score

    return silhouette_score(X, labels, **_get_options(case))


@lru_cache(maxsize=1)
def prepare_labels(case: Case) -> tuple[Array, float, float]:
    """Return labels for the case's input, their expected score, and its absolute tolerance."""
    X = case.load_input()
    labels = gpuclust.nearest_centers(X, sample_distinct_rows(X, case.k))[0]
    if case.criterion == "silhouette" and len(X) ** 2 > MAX_CHECKED_PAIRS:
        indices = sample_indices(len(X), int(MAX_CHECKED_PAIRS**0.5))
        return labels, run_sklearn(X[indices], case, labels[indices]), SAMPLING_TOLERANCE
    score = run_sklearn(X.astype(float), case, labels)
    return labels, score, 1e-6 * max(1, abs(score))


def measure_criterion(run: BenchmarkRun[float]) -> None:
    case = run.case
    labels, expected, tolerance = prepare_labels(case)
    labels = to_device(labels, case.device)
    score = run.time_call(lambda X: run.implementation.function(X, case, labels[: len(X)]), case.load_input())
    if run.is_baseline:
        tolerance = max(BASELINE_TOLERANCE * abs(expected), SAMPLING_TOLERANCE)
    assert abs(score - expected) <= tolerance, f"expected score {expected:g}, got {score:g}"


BENCHMARK = Benchmark(
    "Criteria",
    measure_criterion,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation("scikit-learn", "sklearn", run_sklearn),
        Implementation("cuML", "cuml", run_cuml, CUDA_ONLY, lambda case: case.criterion == "silhouette"),
    ],
    [Case(make_blobs, 8000, 8, k=20, criterion="silhouette")],
)
