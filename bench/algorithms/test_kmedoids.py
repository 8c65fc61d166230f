"""PAM and CLARANS."""

from functools import partial

import numpy as np
import pytest

from bench.datasets import load_cities, load_patches, load_pixels, make_embeddings, make_noise
from bench.helpers import format_megabytes, make_benchmark_test, measure_peak_bytes, print_row
from gpuclust import CLARANS, PAM
from gpuclust._benchmark.checks import compute_expected_distances
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import Case, time_rounds
from gpuclust._benchmark.kmedoids import BENCHMARK, run_fasterpam, run_gpuclust

CASES = [
    Case(make_blobs, 2_000, 2, k=3),
    Case(make_blobs, 2_000, 2, k=300),
    Case(make_noise, 2_000, 16, k=30),
    Case(make_embeddings, 2_000, 768, k=5),
    Case(make_embeddings, 2_000, 768, k=300),
    Case(make_blobs, 5_000, 64, k=20, metric="manhattan"),
    Case(make_noise, 5_000, 200, k=10, dtype="float64"),
    Case(make_embeddings, 8_000, 384, k=50, metric="cosine"),
    Case(load_patches, 10_000, 48, k=10),
    Case(load_patches, 10_000, 48, k=100),
    Case(load_cities, 10_000, 2, k=50, dtype="float64"),
    Case(load_pixels, 30_000, 3, k=300),
    Case(make_blobs, 100_000, 64, k=64, device="cuda"),
]
SEEDS = range(20)

test_pam = make_benchmark_test(BENCHMARK, cases=CASES)


def compute_mean_cost(find_medoids, case):
    X = case.load_input()
    distances = (compute_expected_distances(X, X[find_medoids(X, case, seed)], case.metric) for seed in SEEDS)
    return np.mean([matrix.min(axis=1).sum() for matrix in distances])


def test_cost_over_seeds():
    pytest.importorskip("kmedoids")
    ratios = []
    for case in [*CASES[:3], Case(load_patches, 2_000, 48, k=10), Case(load_pixels, 2_000, 3, k=100)]:
        baseline_cost = compute_mean_cost(partial(run_fasterpam, n_threads=1), case)
        ratios.append(compute_mean_cost(run_gpuclust, case) / baseline_cost)
        print_row(case, f"{ratios[-1]:.4f}")
    assert np.mean(ratios) < 1.002


def fit_and_report(model, X):
    PAM(2).fit(X[:1000])  # warm-up
    model.set_params(random_state=0, backend="cpu")
    (_, seconds), peak_bytes = measure_peak_bytes(lambda: time_rounds(lambda: model.fit(X)))
    print_row(type(model).__name__, f"{len(X):,}", f"{seconds:.3g} s", format_megabytes(peak_bytes))
    assert peak_bytes < 2**30
    return model


@pytest.mark.parametrize("dataset", [make_blobs, make_noise])
def test_large_fits(scale, dataset):
    """Compare the cost of CLARANS with that of a longer run, and of PAM's medoids for a tenth of the rows."""
    X = Case(dataset, int(1_000_000 * scale), 8).load_input()
    cost = fit_and_report(CLARANS(10), X).inertia_
    sample_cost = -fit_and_report(PAM(10), X[::10].copy()).score(X)
    best_cost = min(cost, sample_cost, CLARANS(10, numlocal=6, random_state=1, backend="cpu").fit(X).inertia_)
    print(f"{dataset.__name__}: the cost of CLARANS is {cost / best_cost:.4f} times the best")
    assert cost < 1.02 * best_cost
