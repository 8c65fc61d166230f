from functools import partial

import numpy as np
import pytest

from bench.datasets import (
    load_cities,
    load_patches,
    load_pixels,
    make_embeddings,
    make_multiscale,
    make_noise,
)
from bench.helpers import format_megabytes, make_benchmark_test, measure_peak_bytes, print_row
from gpuclust import BIRCH
from gpuclust._benchmark.birch import BENCHMARK, N_CLUSTERS, compute_gpuclust_centers, run_gpuclust
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import Case, Implementation, time_rounds
from gpuclust._benchmark.results import GPUCLUST

THRESHOLD_CASES = [
    Case(make_blobs, 200_000, 8, eps=2.7),
    Case(make_blobs, 200_000, 2, eps=0.2, dtype="float64"),
    Case(load_pixels, 200_000, 3, eps=6),
    Case(load_patches, 50_000, 48, eps=120),
    Case(make_blobs, 10_000_000, 8, eps=2.7, device="cuda"),
    Case(load_patches, 500_000, 48, eps=120, device="cuda"),
]
BOUNDED_CASES = [
    Case(make_blobs, 200_000, 8, k=2000),
    Case(make_blobs, 2_000_000, 8, k=2000),
    Case(make_blobs, 2_000_000, 2, k=2000),
    Case(load_cities, 234_908, 2, k=2000, dtype="float64"),
    Case(load_pixels, 546_560, 3, k=2000),
    Case(make_multiscale, 1_000_000, 5, k=5000, dtype="float64"),
    Case(load_patches, 500_000, 48, k=2000),
    Case(make_noise, 200_000, 128, k=2000),
    Case(make_embeddings, 100_000, 384, k=2000),
]
BETULA_FILL_FRACTION = 0.95  # betula-cluster ends with 90% to 100% of max_leaves
BETULA_NOTE = "has max_leaves set so that it ends with about as many subclusters as gpuclust"


def run_betula(X, case, method="fit"):
    """Its `fit` labels no rows, and its `partial_fit` also skips the global clustering."""
    from betula_cluster import Betula

    max_leaves = round(len(compute_gpuclust_centers(case)) / BETULA_FILL_FRACTION)
    model = Betula(n_clusters=N_CLUSTERS, feature="spherical", method="ward", max_leaves=max_leaves)
    return np.asarray(getattr(model, method)(X).microcluster_centers_)


test_birch_with_labels = make_benchmark_test(
    BENCHMARK, title="BIRCH, threshold eps: tree, Ward's linkage and labels", cases=THRESHOLD_CASES
)
test_birch_bounded = make_benchmark_test(
    BENCHMARK,
    title="BIRCH, at most k subclusters: tree and Ward's linkage",
    implementations=[
        Implementation(GPUCLUST, "gpuclust", run_gpuclust),
        Implementation("betula-cluster", "betula_cluster", run_betula, note=BETULA_NOTE),
    ],
    cases=BOUNDED_CASES,
)
test_birch_tree = make_benchmark_test(
    BENCHMARK,
    title="BIRCH, at most k subclusters: tree only",
    implementations=[
        Implementation(GPUCLUST, "gpuclust", partial(run_gpuclust, n_clusters=None)),
        Implementation(
            "betula-cluster", "betula_cluster", partial(run_betula, method="partial_fit"), note=BETULA_NOTE
        ),
    ],
    cases=BOUNDED_CASES,
)


@pytest.mark.parametrize("n_batches", [10, 100])
def test_birch_stream(scale, n_batches):
    """Each batch is shifted from the last, which forces repeated rebuilds of the tree."""
    X = make_blobs(max(1000, int(100_000 * scale)), 8)
    model = BIRCH(max_subclusters=20_000, n_clusters=None, compute_labels=False, backend="cpu")

    def fit_batches():
        for index in range(n_batches):
            model.partial_fit(X + np.float32(index / 10))

    (_, seconds), peak_bytes = measure_peak_bytes(lambda: time_rounds(fit_batches))
    print_row(f"{n_batches * len(X):,}", f"{seconds:.3g} s", format_megabytes(peak_bytes))
    assert model.subcluster_counts_.sum() == n_batches * len(X)
    assert peak_bytes < 100e6
