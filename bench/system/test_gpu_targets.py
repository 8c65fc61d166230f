"""The GPU performance targets that bench/algorithms does not cover. Their checks are sampled for speed."""

from functools import partial

import numpy as np
import pytest

import gpuclust
from bench.datasets import load_patches, make_embeddings, make_noise
from bench.helpers import make_benchmark_test, parametrize_cases
from gpuclust._benchmark import kmeans
from gpuclust._benchmark.checks import check_labels, compute_inertia, sample_indices
from gpuclust._benchmark.datasets import make_blobs, sample_distinct_rows
from gpuclust._benchmark.hardware import N_THREADS, synchronize_device, to_device, to_host
from gpuclust._benchmark.harness import CUDA_ONLY, Benchmark, Case, Implementation, time_rounds
from gpuclust._benchmark.results import GPUCLUST

N_ITERATIONS = 25
N_CHECKED_ROWS = 2000
N_WARM_UP_ROWS = 5000
KMEANS_CASES = [
    Case(make_noise, 1_000_000, 128, k=1024, device="cuda"),
    Case(make_noise, 10_000_000, 32, k=256, device="cuda"),
    Case(make_embeddings, 1_000_000, 768, k=4096, device="cuda"),
    Case(load_patches, 500_000, 192, k=1024, device="cuda"),
    Case(make_blobs, 1_000_000, 64, k=64, device="cuda"),
    Case(make_blobs, 100_000, 32, k=16, device="cuda"),
    Case(make_blobs, 20_000_000, 3, k=64, device="cuda"),
]


def measure_kmeans(run, dtype=np.float32):
    case, X = run.case, run.case.load_input()
    init = sample_distinct_rows(X, case.k)
    device_X, device_init = (to_device(array, case.device).astype(dtype, copy=False) for array in (X, init))
    centers, n_iterations, labels = run.time_implementation(device_X, device_init, N_ITERATIONS)
    assert n_iterations >= N_ITERATIONS, f"stopped after {n_iterations} of {N_ITERATIONS} iterations"
    sample = X[sample_indices(len(X), N_CHECKED_ROWS)]
    assert compute_inertia(sample, centers) < compute_inertia(sample, init), "the inertia did not decrease"
    if not run.is_baseline:
        check_labels(X, centers, labels, case.metric)


test_kmeans = make_benchmark_test(
    kmeans.BENCHMARK,
    title=f"k-means, {N_ITERATIONS} iterations from the same initial centers",
    measure=measure_kmeans,
    cases=KMEANS_CASES,
)
test_kmeans_in_half_precision = make_benchmark_test(
    Benchmark(
        f"The baselines' k-means on float16 input, {N_ITERATIONS} iterations",
        partial(measure_kmeans, dtype=np.float16),
        [each for each in kmeans.BENCHMARK.implementations if each.name in ("flash-kmeans", "flashlib")],
        KMEANS_CASES,
    )
)


def fit_with_defaults(X, case):
    return gpuclust.KMeans(case.k, random_state=0).fit(X)


def measure_default_fit(run):
    model = run.time_implementation(X := run.case.load_input())
    check_labels(X, model.cluster_centers_, model.labels_, run.case.metric)


test_default_fit = make_benchmark_test(
    Benchmark(
        "Default `KMeans(k).fit`",
        measure_default_fit,
        [Implementation(GPUCLUST, "gpuclust", fit_with_defaults, CUDA_ONLY)],
        [Case(dataset, 1_000_000, 128, k=1024, device="cuda") for dataset in (make_blobs, make_noise)],
    )
)


def measure_copy_bandwidth(X):
    """Return the bytes read and written per second by a device-to-device copy of X."""

    def copy_array():
        X.copy()
        synchronize_device("cuda")

    return 2 * X.nbytes / time_rounds(copy_array, 3)[1]


def run_histogram(X, case, backend="cuda"):
    return gpuclust.grid_histogram(X, 10, bounds=[(-20, 20)] * case.n_features, backend=backend)[1]


def measure_histogram(run):
    X = run.case.load_input()
    counts = to_host(run.time_implementation(device_X := to_device(X, run.case.device)))
    assert np.array_equal(counts, run_histogram(X, run.case, "cpu")), (
        "the counts differ from the CPU backend's"
    )
    fraction = X.nbytes / run.median_seconds / measure_copy_bandwidth(device_X)
    run.result.remark = f"{fraction:.0%} of the memory bandwidth of a copy"


test_grid_histogram = make_benchmark_test(
    Benchmark(
        "`grid_histogram`, 10 intervals, explicit bounds",
        measure_histogram,
        [Implementation(GPUCLUST, "gpuclust", run_histogram, CUDA_ONLY)],
        [Case(make_blobs, 100_000_000, 4, device="cuda")],
    )
)


def run_agnes(X, backend, linkage):
    return gpuclust.AGNES(64, linkage=linkage, backend=backend).fit(X).labels_


ALGORITHMS = {
    "silhouette": lambda X, backend: gpuclust.metrics.silhouette_samples(
        X, np.arange(len(X)) % 64, backend=backend
    ),
    "PAM": lambda X, backend: gpuclust.PAM(64, random_state=0, backend=backend).fit(X).medoid_indices_,
    **{f"AGNES, {linkage}": partial(run_agnes, linkage=linkage) for linkage in ("single", "ward", "average")},
    "DIANA": lambda X, backend: gpuclust.DIANA(64, backend=backend).fit(X).labels_,
}
BACKENDS = [Implementation(name, "gpuclust", None, CUDA_ONLY) for name in (GPUCLUST, "CPU backend")]
_outputs = {}  # by (algorithm, backend)


def measure_backend(run, algorithm):
    """These calls are long, so each is timed once, after a small input has compiled the kernels."""
    backend, other_backend = ("cpu", "cuda") if run.is_baseline else ("cuda", "cpu")
    function, X = ALGORITHMS[algorithm], to_device(run.case.load_input(), backend)
    function(X[:N_WARM_UP_ROWS], backend)
    output, run.median_seconds = run.timer(lambda: to_host(function(X, backend)), 1)
    _outputs[algorithm, backend] = output
    if (algorithm, other_backend) not in _outputs:  # its benchmark runs later, or was deselected
        X = to_device(run.case.load_input(), other_backend)
        _outputs[algorithm, other_backend] = to_host(function(X, other_backend))
    assert np.allclose(output, _outputs[algorithm, other_backend], atol=1e-5), "the backends' outputs differ"


@parametrize_cases([Case(make_blobs, 50_000, 64, device="cuda")], BACKENDS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_against_the_cpu_backend(run_benchmark, case, implementation, algorithm):
    title = f"{algorithm}, against {N_THREADS} CPU threads"
    run_benchmark(
        Benchmark(title, partial(measure_backend, algorithm=algorithm), BACKENDS), case, implementation
    )
