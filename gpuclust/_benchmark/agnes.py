"""AGNES. Each implementation builds the full tree and returns the merge heights."""

import numpy as np
from scipy.cluster.hierarchy import linkage

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import get_metric_options, get_scipy_options
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import to_host
from gpuclust._benchmark.harness import ALL_DEVICES, Benchmark, BenchmarkRun, Case, Implementation, is_float32
from gpuclust._benchmark.results import GPUCLUST

# Beyond these sizes, fastcluster is too slow to time, or its matrix form is faster.
MAX_ROWS_FOR_FASTCLUSTER, MAX_FEATURES_FOR_VECTOR = 20_000, 48
MAX_ROWS_FOR_CPU_CHECK = 200_000  # up to this size, GPU results are checked against the CPU backend

_expected_heights: dict[Case, Array] = {}  # from the first implementation that finishes each case


def run_gpuclust(X: Array, case: Case) -> Array:
    model = gpuclust.AGNES(linkage=case.linkage, **get_metric_options(case.metric), backend=case.device)
    return model.fit(X).distances_


def run_fastcluster_vector(X: Array, case: Case) -> Array:
    import fastcluster

    return fastcluster.linkage_vector(X, case.linkage, *get_scipy_options(case.metric).values())[:, 2]


def supports_vector_form(case: Case) -> bool:
    return (
        case.linkage in ("single", "ward", "centroid", "median")
        and case.metric != "haversine"
        and case.n_rows <= MAX_ROWS_FOR_FASTCLUSTER
        and case.n_features <= MAX_FEATURES_FOR_VECTOR
    )


def measure_agnes(run: BenchmarkRun[Array]) -> None:
    case, X = run.case, run.case.load_input()
    if (output := run.time_implementation(X)) is None:  # cuML returns no heights
        return
    heights = np.sort(to_host(output))
    assert len(heights) == len(X) - 1, f"expected {len(X) - 1} merges, got {len(heights)}"
    if case.device == "cuda" and len(X) <= MAX_ROWS_FOR_CPU_CHECK:
        model = gpuclust.AGNES(linkage=case.linkage, backend="cpu").fit(X)
        _expected_heights[case] = np.sort(model.distances_)
    expected = _expected_heights.setdefault(case, heights)
    has_ties = (X.round() == X).all()  # integer data has tied distances, and tie-breaking differs by library
    if has_ties and case.linkage != "single":
        assert np.isclose(heights.sum(), expected.sum(), rtol=0.02), "the sum of merge heights differs"
    else:
        tolerance = 1e-5 if is_float32(case) else 1e-9
        assert np.allclose(heights, expected, rtol=tolerance, atol=1e-12), "the merge heights differ"


# Baselines run first, so that gpuclust is checked against their heights.
BENCHMARK = Benchmark(
    "AGNES, Ward",
    measure_agnes,
    [
        Implementation("SciPy", "scipy", lambda X, case: linkage(X, case.linkage, case.metric)[:, 2]),
        Implementation(
            "fastcluster vector", "fastcluster", run_fastcluster_vector, supports=supports_vector_form
        ),
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
    ],
    [Case(make_blobs, 6000, 8, dtype="float64", linkage="ward")],
)
