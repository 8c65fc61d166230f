"""CLIQUE and `grid_histogram`."""

import numpy as np
import pytest

from bench.datasets import PLANTED_SUBSPACES, load_cities, load_pixels, make_noise, make_planted
from bench.helpers import make_benchmark_test, measure_peak_bytes, print_row
from gpuclust import CLIQUE, grid_histogram
from gpuclust._benchmark.clique import BENCHMARK
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import to_host
from gpuclust._benchmark.harness import ALL_DEVICES, CUDA_ONLY, Benchmark, Case, Implementation
from gpuclust._benchmark.results import GPUCLUST

CASES = [
    Case(make_blobs, 10_000, 2, n_intervals=20, density_threshold=0.004, dtype="float64"),
    Case(make_blobs, 100_000, 2, n_intervals=20, density_threshold=0.004),
    Case(make_blobs, 100_000, 3, n_intervals=10, density_threshold=0.003),
    Case(make_blobs, 40_000, 5, n_intervals=5, density_threshold=0.005),
    Case(load_cities, 234_908, 2, n_intervals=24, density_threshold=0.002, dtype="float64"),
    Case(load_pixels, 200_000, 3, n_intervals=8, density_threshold=0.005),
    Case(make_blobs, 1_000_000, 2, n_intervals=300, density_threshold=0.00002),
    Case(make_blobs, 100_000_000, 3, n_intervals=30, density_threshold=0.0002, device="cuda"),
]
SUBSPACE_CASES = [
    Case(make_planted, 1_000_000, 100, n_intervals=10, density_threshold=0.05),
    Case(make_planted, 1_000_000, 100),
    Case(make_planted, 10_000_000, 100, n_intervals=10, density_threshold=0.05, device="cuda"),
]
HISTOGRAM_CASES = [
    Case(make_noise, 10_000, 2, n_intervals=10, dtype="float64"),
    Case(make_blobs, 100_000, 3, n_intervals=10, dtype="float64"),
    Case(load_cities, 234_908, 2, n_intervals=360, dtype="float64"),
    Case(load_pixels, 546_560, 3, n_intervals=17),
    Case(make_noise, 1_000_000, 1, n_intervals=100),
    Case(make_noise, 1_000_000, 2, n_intervals=3000),
    Case(make_blobs, 1_000_000, 7, n_intervals=10),
    Case(make_blobs, 10_000_000, 3, n_intervals=32),
    Case(make_blobs, 500_000, 50, n_intervals=10),
    Case(make_blobs, 100_000_000, 3, n_intervals=32, device="cuda"),
    Case(make_blobs, 10_000_000, 50, n_intervals=10, device="cuda"),
]
MIN_PLANTED_ROWS = 5000  # with fewer rows, some units are dense by chance
MAX_BASELINE_CELLS = 2**27  # the baselines allocate a dense histogram
BASELINE_ERROR_FRACTION = 1e-3  # of the rows: the baselines round the bin edges of float32 input to float32


def fit_clique(X, case):
    return CLIQUE(case.n_intervals or "auto", case.density_threshold or "auto", backend=case.device).fit(X)


def check_planted_subspaces(model):
    subspaces = {cluster.dimensions for cluster in model.clusters_ if cluster.label >= 0}
    assert subspaces == set(PLANTED_SUBSPACES) or len(model.labels_) < MIN_PLANTED_ROWS, "incorrect subspaces"


test_clique = make_benchmark_test(BENCHMARK, cases=CASES)
test_clique_subspaces = make_benchmark_test(
    BENCHMARK,
    measure=lambda run: check_planted_subspaces(run.time_implementation(run.case.load_input())),
    implementations=[Implementation(GPUCLUST, "gpuclust", fit_clique, ALL_DEVICES)],
    cases=SUBSPACE_CASES,
)


@pytest.mark.parametrize("n_rows", [1_000_000, 3_000_000, 10_000_000])
def test_clique_scaling(timer, scale, n_rows):
    X = make_planted(max(MIN_PLANTED_ROWS, int(n_rows * scale)), 100)
    CLIQUE(10, 0.05, backend="cpu").fit(X[:MIN_PLANTED_ROWS])
    _, peak_bytes = measure_peak_bytes(
        lambda: check_planted_subspaces(CLIQUE(10, 0.05, backend="cpu").fit(X))
    )
    _, seconds = timer(lambda: len(CLIQUE(10, 0.05, backend="cpu").fit(X).clusters_), 2)
    print_row(f"{len(X):,}", f"{seconds:.3g} s", f"{peak_bytes / X.nbytes:.0%} of the input")
    assert peak_bytes < X.nbytes / 2 or len(X) < 1_000_000


def supports_dense_histogram(case):
    return (case.n_intervals + 2) ** case.n_features <= MAX_BASELINE_CELLS


def run_cupy_histogram(X, case):
    import cupy

    return cupy.histogramdd(X, case.n_intervals)[0]


def compute_expected_counts(X, n_intervals):
    """Return the row count of each occupied cell, in lexicographic order of bin indices."""
    bin_indices = [
        np.histogram_bin_edges(column.astype(float), n_intervals)[1:-1]
        .searchsorted(column, "right")
        .astype(">u2")
        for column in X.T
    ]
    cell_keys = np.stack(bin_indices, axis=1, dtype=">u2").view(f"S{2 * len(bin_indices)}")
    return np.unique(cell_keys, return_counts=True)[1]


def measure_histogram(run):
    X = run.case.load_input()
    counts, expected = to_host(run.time_implementation(X)), compute_expected_counts(X, run.case.n_intervals)
    if run.is_baseline:
        assert counts.sum() == len(X), "the counts do not sum to the number of rows"
        assert abs(counts.max() - expected.max()) <= BASELINE_ERROR_FRACTION * len(X), (
            "incorrect maximum count"
        )
    else:
        assert np.array_equal(counts, expected), "the counts are incorrect"


HISTOGRAM = Benchmark(
    "`grid_histogram`",
    measure_histogram,
    [
        Implementation(
            GPUCLUST,
            "gpuclust",
            lambda X, case: grid_histogram(X, case.n_intervals, backend=case.device)[1],
            ALL_DEVICES,
        ),
        Implementation(
            "NumPy",
            "numpy",
            lambda X, case: np.histogramdd(X, case.n_intervals)[0],
            supports=supports_dense_histogram,
        ),
        Implementation("CuPy", "cupy", run_cupy_histogram, CUDA_ONLY, supports_dense_histogram),
    ],
    HISTOGRAM_CASES,
)
test_grid_histogram = make_benchmark_test(HISTOGRAM)
