"""Mini-batch k-means, refinement against restarts, and batches of k-means problems."""

from functools import cache, partial
from statistics import fmean

import numpy as np
import sklearn.cluster

import gpuclust
from bench.datasets import load_cities, load_patches, load_pixels, make_noise
from bench.helpers import make_benchmark_test
from gpuclust._benchmark.checks import check_labels, compute_inertia
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import to_device, to_host
from gpuclust._benchmark.harness import ALL_DEVICES, CUDA_ONLY, Benchmark, Case, Implementation, is_float32
from gpuclust._benchmark.results import GPUCLUST

SEEDS = range(3)
N_ITERATIONS = 25  # the default of faiss's ProductQuantizer
N_CHUNKS, CHUNK_ROWS = 16, 1024
MAX_INERTIA_RATIO = 1.1  # a mean over SEEDS varies by a few percent once rounding changes a run's course


def fit_each_seed(estimator_class, X, case, **options):
    if estimator_class.__module__.startswith("gpuclust"):
        options["backend"] = case.device
    return [estimator_class(case.k, random_state=seed, **options).fit(X) for seed in SEEDS]


def compute_mean_inertia(X, models):
    return fmean(compute_inertia(X, model.cluster_centers_) for model in models)


def make_measure(baseline):
    """Return a function that times one seed's fit, and compares the inertia with that of `baseline`."""
    baseline_inertia = {}

    def measure(run):
        X = run.case.load_input()
        models = run.time_implementation(X)
        run.median_seconds /= len(models)
        if run.case not in baseline_inertia:
            is_own = run.implementation.function is baseline
            baseline_inertia[run.case] = compute_mean_inertia(X, models if is_own else baseline(X, run.case))
        run.result.inertia_ratio = ratio = compute_mean_inertia(X, models) / baseline_inertia[run.case]
        assert ratio <= MAX_INERTIA_RATIO, f"the mean inertia is {ratio:.3f} times scikit-learn's"
        if not run.is_baseline and len(models[0].labels_) == len(X):
            check_labels(X, models[0].cluster_centers_, models[0].labels_, run.case.metric)

    return measure


def make_minibatch_benchmark(title, function, cases):
    baseline = partial(function, sklearn.cluster.MiniBatchKMeans)
    implementations = [
        Implementation("scikit-learn", "sklearn", baseline),
        Implementation(GPUCLUST, "gpuclust", partial(function, gpuclust.MiniBatchKMeans), ALL_DEVICES),
    ]
    return Benchmark(title, make_measure(baseline), implementations, cases)


def fit_in_chunks(estimator_class, X, case):
    model = estimator_class(case.k, random_state=0)
    for first in range(0, min(len(X), N_CHUNKS * CHUNK_ROWS), CHUNK_ROWS):
        model.partial_fit(X[first : first + CHUNK_ROWS])
    return [model]


MINIBATCH = make_minibatch_benchmark(
    f"Default `MiniBatchKMeans(k).fit`, mean of {len(SEEDS)} seeds",
    fit_each_seed,
    [
        Case(make_blobs, 8_000, 12, k=12, dtype="float64"),
        Case(load_cities, 100_000, 2, k=100, dtype="float64"),
        Case(load_pixels, 200_000, 3, k=64),
        Case(load_patches, 50_000, 48, k=256),
        Case(load_patches, 20_000, 192, k=64),
        Case(make_noise, 40_000, 96, k=400),
        Case(make_blobs, 1_000_000, 64, k=64, device="cuda"),
    ],
)
PARTIAL_FIT = make_minibatch_benchmark(
    f"`MiniBatchKMeans(k).partial_fit`, {N_CHUNKS} calls of {CHUNK_ROWS:,} rows",
    fit_in_chunks,
    [Case(make_blobs, 16_384, 12, k=12, dtype="float64"), Case(load_patches, 16_384, 192, k=256)],
)
test_minibatch, test_partial_fit = make_benchmark_test(MINIBATCH), make_benchmark_test(PARTIAL_FIT)

_fit_with_restarts = partial(fit_each_seed, sklearn.cluster.KMeans, n_init=10)
REFINEMENT = Benchmark(
    f"`KMeans(k, refine=True)` against `n_init=10`, mean of {len(SEEDS)} seeds",
    make_measure(_fit_with_restarts),
    [
        Implementation("scikit-learn", "sklearn", _fit_with_restarts),
        Implementation(
            "gpuclust n_init=10", "gpuclust", partial(fit_each_seed, gpuclust.KMeans, n_init=10), ALL_DEVICES
        ),
        Implementation(
            GPUCLUST, "gpuclust", partial(fit_each_seed, gpuclust.KMeans, refine=True), ALL_DEVICES
        ),
    ],
    [
        Case(load_cities, 30_000, 2, k=100, dtype="float64"),
        Case(load_pixels, 50_000, 3, k=16),
        Case(load_patches, 8_000, 48, k=64),
        Case(make_blobs, 1_000_000, 32, k=128, device="cuda"),
    ],
)
test_refinement = make_benchmark_test(REFINEMENT)


def split_columns(X, case):
    return X.reshape(len(X), case.n_problems, -1).swapaxes(0, 1)


def train_codebooks(X, case):
    options = {"init": "random", "n_init": 1, "max_iter": N_ITERATIONS, "tol": 0, "random_state": 0}
    return gpuclust.batched_kmeans(split_columns(X, case), case.k, backend=case.device, **options)[0]


def train_faiss_codebooks(X, case):
    import faiss

    quantizer = faiss.ProductQuantizer(X.shape[1], case.n_problems, case.k.bit_length() - 1)
    # By default faiss warns below 39 rows for each center, and samples the rows above 256.
    quantizer.cp.min_points_per_centroid, quantizer.cp.max_points_per_centroid = 1, len(X)
    quantizer.train(X)
    return faiss.vector_to_array(quantizer.centroids).reshape(case.n_problems, case.k, -1)


def train_scikit_learn_codebooks(X, case):
    model = sklearn.cluster.KMeans(
        case.k, init="random", n_init=1, max_iter=N_ITERATIONS, tol=0, random_state=0
    )
    return np.stack([model.fit(rows).cluster_centers_ for rows in split_columns(X, case)])


def sum_inertia(problems, centers):
    return sum(map(compute_inertia, problems, to_host(centers)))


@cache
def compute_expected_codebook_inertia(case):
    X = case.load_input()
    return sum_inertia(split_columns(X, case), train_scikit_learn_codebooks(X, case))


def measure_codebooks(run):
    X = run.case.load_input()
    inertia = sum_inertia(split_columns(X, run.case), run.time_implementation(X))
    run.result.inertia_ratio = ratio = inertia / compute_expected_codebook_inertia(run.case)
    assert ratio <= MAX_INERTIA_RATIO, f"the inertia is {ratio:.3f} times scikit-learn's"


CODEBOOKS = Benchmark(
    f"Product quantizer codebooks by `batched_kmeans`, {N_ITERATIONS} iterations from random rows",
    measure_codebooks,
    [
        Implementation("scikit-learn", "sklearn", train_scikit_learn_codebooks),
        Implementation(
            "faiss",
            "faiss",
            train_faiss_codebooks,
            supports=lambda case: is_float32(case) and case.k.bit_count() == 1,
        ),
        Implementation(GPUCLUST, "gpuclust", train_codebooks, ALL_DEVICES),
    ],
    [
        Case(make_noise, 600, 768, k=16, n_problems=192),
        Case(load_patches, 4_000, 192, k=16, n_problems=32),
        Case(make_blobs, 3_000, 256, k=64, n_problems=32),
        Case(load_patches, 10_000, 48, k=256, n_problems=8),
        Case(make_blobs, 20_000, 64, k=256, n_problems=4),
        Case(make_noise, 65_536, 128, k=256, n_problems=16, device="cuda"),
    ],
)
test_codebooks = make_benchmark_test(CODEBOOKS)


def run_batched_kmeans(X, case, init):
    return gpuclust.batched_kmeans(X, case.k, init=init, max_iter=N_ITERATIONS, tol=0, backend=case.device)[
        :2
    ]


def run_flash_kmeans(X, case, init):
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    X, init = torch.from_dlpack(X), torch.from_dlpack(init).clone()
    labels, centers, _ = batch_kmeans_Euclid(X, case.k, max_iters=N_ITERATIONS, tol=0.0, init_centroids=init)
    return centers, labels


def measure_batch(run):
    case = run.case
    X = case.load_input()
    X = X[: len(X) - len(X) % case.n_problems].reshape(case.n_problems, -1, case.n_features)
    init = np.ascontiguousarray(X[:, : case.k])
    centers, labels = map(to_host, run.time_implementation(X, to_device(init, case.device)))
    assert compute_inertia(X[-1], centers[-1]) < compute_inertia(X[-1], init[-1]), (
        "the inertia did not decrease"
    )
    if not run.is_baseline:
        check_labels(X[-1], centers[-1], labels[-1], case.metric)


test_batch_on_the_device = make_benchmark_test(
    Benchmark(
        f"`batched_kmeans`, {N_ITERATIONS} iterations from the same initial centers",
        measure_batch,
        [
            Implementation(GPUCLUST, "gpuclust", run_batched_kmeans, CUDA_ONLY),
            Implementation("flash-kmeans", "flash_kmeans", run_flash_kmeans, CUDA_ONLY),
        ],
        [Case(make_noise, 64 * 16_384, 64, k=256, n_problems=64, device="cuda")],
    )
)
