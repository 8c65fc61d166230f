"""Nearest centers. Each implementation takes the centers and returns the function of X to time."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

import gpuclust
from bench.datasets import load_patches, load_pixels, make_noise
from bench.helpers import make_benchmark_test
from gpuclust._benchmark.checks import MINKOWSKI_P, check_labels, get_metric_options
from gpuclust._benchmark.datasets import make_blobs, sample_distinct_rows
from gpuclust._benchmark.distances import FAISS_METRICS, supports_faiss
from gpuclust._benchmark.hardware import N_THREADS, to_device
from gpuclust._benchmark.harness import (
    ALL_DEVICES,
    CUDA_ONLY,
    Benchmark,
    Case,
    Implementation,
    is_euclidean,
    is_euclidean_float32,
)
from gpuclust._benchmark.results import GPUCLUST

CASES = [
    Case(load_pixels, 546_560, 3, k=64),
    Case(make_blobs, 1_000_000, 16, k=64),
    Case(make_noise, 100_000, 128, k=1024),
    Case(load_patches, 40_000, 768, k=256),
    Case(make_blobs, 300_000, 32, k=128, dtype="float64"),
    Case(make_noise, 100_000, 128, k=256, metric="cosine"),
    Case(make_blobs, 10_000_000, 16, k=64, device="cuda"),
    Case(make_blobs, 1_000_000, 64, k=64, device="cuda"),
    Case(make_noise, 1_000_000, 128, k=1024, device="cuda"),
]


def prepare_gpuclust(centers, case):
    options = get_metric_options(case.metric)
    return lambda X: gpuclust.nearest_centers(X, centers, backend=case.device, **options)[0]


def fit_to_centers(estimator_class, centers, **options):
    """Return a k-means model with exactly these centers. intelex requires more rows than centers."""
    model = estimator_class(n_clusters=len(centers), init=centers, n_init=1, max_iter=1, **options)
    return model.fit(centers.repeat(2, axis=0))


def prepare_argmin(centers, case):
    options = dict(get_metric_options(case.metric))
    metric = options.pop("metric")
    return lambda X: pairwise_distances_argmin(X, centers, metric=metric, metric_kwargs=options)


def prepare_sklearn(centers, case):
    return fit_to_centers(KMeans, centers).predict if is_euclidean(case) else prepare_argmin(centers, case)


def prepare_intelex(centers, case):
    from sklearnex.cluster import KMeans

    return fit_to_centers(KMeans, centers, n_jobs=N_THREADS).predict


def prepare_faiss(centers, case):
    import faiss

    if case.metric == "cosine":  # a row's norm does not affect its nearest center, so X stays unnormalized
        centers = centers / np.linalg.norm(centers, axis=1, keepdims=True)
    metric = getattr(faiss, FAISS_METRICS[case.metric])
    return lambda X: faiss.knn(X, centers, 1, metric, MINKOWSKI_P)[1][:, 0]


def prepare_superkmeans(centers, case):
    from superkmeans import SuperKMeans

    model = SuperKMeans(*centers.shape)
    return lambda X: model.assign(X, centers)


def prepare_torch(centers, case):
    import torch

    return lambda X: torch.cdist(torch.from_dlpack(X), torch.from_dlpack(centers)).argmin(dim=1)


def prepare_flash_kmeans(centers, case):
    import torch
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    def assign_labels(X):
        batch = torch.from_dlpack(X)[None]
        return euclid_assign_triton(batch, torch.from_dlpack(centers)[None], batch.square().sum(dim=-1))[0]

    return assign_labels


def prepare_flashlib(centers, case):
    import torch
    from flashlib.primitives.kmeans import euclid_assign_triton

    return lambda X: euclid_assign_triton(torch.from_dlpack(X)[None], torch.from_dlpack(centers)[None])[0]


def prepare_cuml(centers, case):
    from cuml.cluster import KMeans

    return fit_to_centers(KMeans, centers).predict


def measure_nearest_centers(run):
    case, X = run.case, run.case.load_input()
    centers = sample_distinct_rows(X, case.k)
    labels = run.time_call(run.implementation.function(to_device(centers, case.device), case), X)
    check_labels(X, centers, labels, case.metric, is_exact=not run.is_baseline)


NEAREST_CENTERS = Benchmark(
    "Nearest centers (`predict`)",
    measure_nearest_centers,
    [
        Implementation(GPUCLUST, "gpuclust", prepare_gpuclust, ALL_DEVICES),
        Implementation("scikit-learn", "sklearn", prepare_sklearn),
        Implementation("intelex", "sklearnex", prepare_intelex, supports=is_euclidean),
        Implementation("faiss", "faiss", prepare_faiss, supports=supports_faiss),
        Implementation("superkmeans", "superkmeans", prepare_superkmeans, supports=is_euclidean_float32),
        Implementation("torch.cdist", "torch", prepare_torch, CUDA_ONLY, is_euclidean),
        Implementation("flash-kmeans", "flash_kmeans", prepare_flash_kmeans, CUDA_ONLY, is_euclidean_float32),
        Implementation("flashlib", "flashlib", prepare_flashlib, CUDA_ONLY, is_euclidean_float32),
        Implementation("cuML", "cuml", prepare_cuml, CUDA_ONLY, is_euclidean),
    ],
    CASES,
)
test_nearest_centers = make_benchmark_test(NEAREST_CENTERS)
