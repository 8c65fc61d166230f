"""The compiled backends against the reference backend. Each implementation returns k-means labels."""

from functools import cache, partial

import numpy as np

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import to_host
from gpuclust._benchmark.harness import ALL_DEVICES, Benchmark, BenchmarkRun, Case, Implementation
from gpuclust._benchmark.results import GPUCLUST


def run_gpuclust(X: Array, case: Case, backend: str | None = None) -> Array:
    return gpuclust.KMeans(case.k, random_state=0, backend=backend or case.device).fit_predict(X)


@cache
def compute_expected_labels(case: Case) -> Array:
    return run_gpuclust(case.load_input(), case, "reference")


def measure_backend(run: BenchmarkRun[Array]) -> None:
    labels = to_host(run.time_implementation(run.case.load_input()))
    assert np.array_equal(labels, compute_expected_labels(run.case)), "the labels differ from the reference's"


BENCHMARK = Benchmark(
    "k-means, equal labels",
    measure_backend,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation("reference backend", "gpuclust", partial(run_gpuclust, backend="reference")),
    ],
    [Case(make_blobs, 10_000, 8, k=16)],
)
