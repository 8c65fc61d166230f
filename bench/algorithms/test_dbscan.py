import numpy as np
import pytest

from bench.datasets import load_cities, load_patches, make_embeddings, make_multiscale, make_noise
from bench.helpers import format_megabytes, make_benchmark_test, measure_peak_bytes, print_row
from gpuclust import DBSCAN
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.dbscan import BENCHMARK, MIN_SAMPLES, run_estimator
from gpuclust._benchmark.hardware import N_THREADS
from gpuclust._benchmark.harness import Case, Implementation, is_euclidean

BRUTE_FORCE = ("intelex",)  # it compares every pair
MEMORY_LIMITED = (*BRUTE_FORCE, "scikit-learn")  # scikit-learn would store gigabytes of neighborhoods
CASES = [
    Case(load_cities, 234_908, 2, eps=0.0143, dtype="float64", excluded=MEMORY_LIMITED),
    Case(load_cities, 234_908, 2, eps=0.0005, dtype="float64", excluded=BRUTE_FORCE),
    Case(load_cities, 234_908, 2, eps=0.002, metric="haversine", dtype="float64"),
    Case(make_blobs, 1_000_000, 2, eps=0.0001, excluded=MEMORY_LIMITED),
    Case(make_blobs, 1_000_000, 2, eps=0.05, excluded=MEMORY_LIMITED),
    Case(make_blobs, 1_000_000, 2, eps=20, excluded=MEMORY_LIMITED),
    Case(make_multiscale, 1_000_000, 2, eps=0.05, excluded=MEMORY_LIMITED),
    Case(make_blobs, 1_000_000, 3, eps=0.25, excluded=MEMORY_LIMITED),
    Case(make_blobs, 200_000, 5, eps=1, excluded=BRUTE_FORCE),
    Case(make_blobs, 60_000, 8, eps=2),
    Case(make_blobs, 50_000, 16, eps=3.8),
    Case(load_patches, 30_000, 48, eps=20),
    Case(make_noise, 12_000, 100, eps=11.5),
    Case(make_embeddings, 15_000, 384, eps=0.55),
    Case(make_noise, 15_000, 384, eps=25),
    Case(make_blobs, 1_000_000, 2, eps=0.05, device="cuda"),
    Case(make_blobs, 37_000_000, 3, eps=0.07, device="cuda", excluded=("cuML", "flashlib")),
    Case(make_blobs, 1_000_000, 16, eps=3, device="cuda"),
    Case(make_embeddings, 200_000, 128, eps=0.45, device="cuda"),
]


def run_intelex(X, case):
    from sklearnex.cluster import DBSCAN

    return run_estimator(DBSCAN, X, case, n_jobs=N_THREADS)


IMPLEMENTATIONS = [
    *BENCHMARK.implementations,
    Implementation("intelex", "sklearnex", run_intelex, supports=is_euclidean),
]
test_dbscan = make_benchmark_test(
    BENCHMARK, title=f"DBSCAN, `min_samples={MIN_SAMPLES}`", implementations=IMPLEMENTATIONS, cases=CASES
)


@pytest.mark.parametrize("n_neighbors", [12, 1_000_000])
@pytest.mark.parametrize("n_rows", [2_000_000, 20_000_000])
def test_dbscan_scaling(timer, scale, n_rows, n_neighbors):
    """The rows are uniform with density 1, and eps encloses `n_neighbors` of them on average."""
    n_rows = int(n_rows * scale)
    X = np.random.default_rng(0).uniform(0, n_rows**0.5, (n_rows, 2))
    model = DBSCAN((n_neighbors / np.pi) ** 0.5, min_samples=MIN_SAMPLES, backend="cpu").fit(X)
    _, peak_bytes = measure_peak_bytes(lambda: model.fit(X))
    _, seconds = timer(lambda: model.fit(X), 3)
    print_row(f"{n_rows:,}", f"{n_neighbors:,}", f"{seconds:.3g} s", format_megabytes(peak_bytes))
    assert peak_bytes < 100 * n_rows
