"""k-means: a fixed number of Lloyd iterations, and a fit with default parameters."""

from functools import cache, partial
from statistics import fmean

import numpy as np
from sklearn.cluster import KMeans

import gpuclust
from bench.datasets import load_cities, load_iris, load_patches, load_pixels, make_noise
from bench.helpers import make_benchmark_test, parametrize_cases
from gpuclust._benchmark.checks import check_labels, compute_expected_distances, compute_inertia
from gpuclust._benchmark.datasets import make_blobs, sample_distinct_rows
from gpuclust._benchmark.hardware import to_device, to_host
from gpuclust._benchmark.harness import ALL_DEVICES, CUDA_ONLY, Benchmark, Case, Implementation
from gpuclust._benchmark.kmeans import BENCHMARK, N_ITERATIONS
from gpuclust._benchmark.results import GPUCLUST

ELKAN = "scikit-learn Elkan"
CASES = [
    Case(load_cities, 234_908, 2, k=8),
    Case(load_cities, 234_908, 2, k=1024, excluded=(ELKAN,)),
    Case(load_pixels, 546_560, 3, k=64),
    Case(make_blobs, 1_000_000, 16, k=64),
    Case(make_blobs, 300_000, 32, k=128, dtype="float64"),
    Case(make_blobs, 100_000, 128, k=256),
    Case(load_patches, 80_000, 48, k=4096, excluded=(ELKAN,)),
    Case(load_patches, 200_000, 192, k=256, excluded=("faiss",)),
    Case(load_patches, 40_000, 768, k=128, excluded=("faiss",)),
    Case(make_noise, 500_000, 8, k=16),
    Case(make_noise, 200_000, 32, k=256, excluded=(ELKAN,)),
    Case(make_noise, 100_000, 128, k=1024, excluded=(ELKAN,)),
    Case(make_noise, 50_000, 768, k=64, excluded=(ELKAN,)),
    Case(make_noise, 60_000, 256, k=4096, excluded=(ELKAN, "intelex", "faiss")),
    Case(make_blobs, 60_000, 768, k=8),
    Case(load_pixels, 546_560, 3, k=64, device="cuda"),
    Case(make_blobs, 1_000_000, 64, k=64, device="cuda"),
    Case(make_blobs, 1_000_000, 32, k=128, dtype="float64", device="cuda"),
    Case(load_patches, 200_000, 192, k=1024, device="cuda"),
    Case(load_patches, 200_000, 768, k=256, device="cuda"),
]
DEFAULT_FIT_CASES = [
    Case(load_iris, 150, 4, k=3, dtype="float64"),
    Case(load_cities, 234_908, 2, k=100, dtype="float64"),
    Case(load_pixels, 546_560, 3, k=16),
    Case(make_blobs, 200_000, 16, k=32),
    Case(load_patches, 30_000, 192, k=64),
    Case(make_noise, 30_000, 32, k=64),
    Case(load_pixels, 546_560, 3, k=64, device="cuda"),
    Case(load_patches, 200_000, 192, k=256, device="cuda"),
]
SEEDS = range(5)
MAX_MEAN_INERTIA_RATIO = 1.1  # the libraries seed differently, and a mean over SEEDS varies by a few percent

test_kmeans = make_benchmark_test(
    BENCHMARK, title=f"k-means, {N_ITERATIONS} iterations from the same initial centers", cases=CASES
)


@parametrize_cases(
    [Case(make_noise, 20_000, 32, k=16, device=device) for device in ALL_DEVICES],
    [each for each in BENCHMARK.implementations if each.is_installed and each.name != "superkmeans"],
)
def test_kmeans_runs_one_iteration_from_the_initial_centers(case, implementation):
    X = case.load_input()
    init = sample_distinct_rows(X, case.k)
    labels = compute_expected_distances(X, init, case.metric).argmin(axis=1)
    expected = [X[labels == label].mean(axis=0) for label in range(case.k)]
    output = implementation.function(to_device(X, case.device), case, to_device(init, case.device), 1)
    np.testing.assert_allclose(to_host(output.centers), expected, atol=0.03)


def fit_each_seed(estimator_class, X, case, **options):
    return [estimator_class(n_clusters=case.k, random_state=seed, **options).fit(X) for seed in SEEDS]


def run_cuml(X, case):
    from cuml.cluster import KMeans

    return fit_each_seed(KMeans, X, case)


def compute_mean_inertia(X, models):
    return fmean(compute_inertia(X, model.cluster_centers_) for model in models)


@cache
def compute_expected_inertia(case):
    return compute_mean_inertia(X := case.load_input(), fit_each_seed(KMeans, X, case))


def measure_default_fit(run):
    X = run.case.load_input()
    models = run.time_implementation(X)
    run.median_seconds /= len(SEEDS)
    run.result.inertia_ratio = ratio = compute_mean_inertia(X, models) / compute_expected_inertia(run.case)
    assert ratio <= MAX_MEAN_INERTIA_RATIO, f"the mean inertia is {ratio:.3f} times scikit-learn's"
    if not run.is_baseline:
        for model in models:
            check_labels(X, model.cluster_centers_, model.labels_, run.case.metric)


DEFAULT_FIT = Benchmark(
    f"Default `KMeans(k).fit`, mean of {len(SEEDS)} seeds",
    measure_default_fit,
    [
        Implementation("scikit-learn", "sklearn", partial(fit_each_seed, KMeans)),
        Implementation(
            GPUCLUST,
            "gpuclust",
            lambda X, case: fit_each_seed(gpuclust.KMeans, X, case, backend=case.device),
            ALL_DEVICES,
        ),
        Implementation("cuML", "cuml", run_cuml, CUDA_ONLY),
    ],
    DEFAULT_FIT_CASES,
)
test_default_fit = make_benchmark_test(DEFAULT_FIT)
