from functools import lru_cache

import numpy as np

from bench.datasets import load_cities, load_patches, make_bits, make_noise
from bench.helpers import make_benchmark_test
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.distances import BENCHMARK
from gpuclust._benchmark.harness import ALL_DEVICES, CUDA_ONLY, Case, Implementation, is_euclidean_float32
from gpuclust._benchmark.results import LOWER_BOUND

SCIPY = ("SciPy",)  # it uses neither BLAS nor threads, so cases with many features exclude it
CASES = [
    Case(make_noise, 8000, 2),
    Case(make_noise, 8000, 3),
    Case(make_blobs, 8000, 16),
    Case(make_noise, 8000, 64, excluded=SCIPY),
    Case(make_noise, 8000, 128, excluded=SCIPY),
    Case(load_patches, 6000, 192, excluded=SCIPY),
    Case(make_noise, 4000, 1024, excluded=SCIPY),
    Case(make_noise, 8000, 3, is_symmetric=True),
    Case(make_blobs, 8000, 128, is_symmetric=True, excluded=SCIPY),
    Case(load_patches, 4000, 768, is_symmetric=True, excluded=SCIPY),
    Case(make_noise, 6000, 3, dtype="float64"),
    Case(make_noise, 6000, 128, dtype="float64", excluded=SCIPY),
    Case(make_blobs, 6000, 32, dtype="float64", is_symmetric=True),
    Case(make_noise, 8000, 128, metric="cosine", excluded=SCIPY),
    Case(make_noise, 4000, 768, metric="cosine", is_symmetric=True, excluded=SCIPY),
    Case(make_noise, 8000, 64, metric="manhattan", excluded=SCIPY),
    Case(make_blobs, 6000, 8, metric="manhattan", is_symmetric=True),
    Case(make_noise, 6000, 32, metric="sqeuclidean"),
    Case(make_noise, 6000, 32, metric="chebyshev"),
    Case(make_noise, 2000, 16, metric="minkowski"),
    Case(make_noise, 4000, 64, metric="correlation"),
    Case(make_bits, 4000, 64, metric="hamming"),
    Case(load_cities, 4000, 2, metric="haversine", dtype="float64"),
    *(
        Case(make_noise, 32_768, n_features, metric=metric, device="cuda")
        for metric in ("euclidean", "cosine")
        for n_features in (3, 32, 128, 512)
    ),
    Case(make_blobs, 20_000, 128, is_symmetric=True, device="cuda"),
    Case(make_noise, 20_000, 128, dtype="float64", device="cuda"),
    Case(make_noise, 20_000, 64, metric="manhattan", device="cuda"),
]


def run_flashlib(X, case, Y):
    import flashlib
    import torch

    return flashlib.pairwise_l2(torch.from_dlpack(X))


@lru_cache(maxsize=1)
def get_product_buffer(xp, shape, dtype):
    return xp.ones(shape, dtype)


def run_lower_bound(X, case, Y):
    """Multiply into a buffer whose pages are already mapped, then allocate and fill one output."""
    if case.device == "cuda":
        import cupy as xp
    else:
        xp = np
    X = X if X.dtype.kind == "f" else X.astype(float)
    # For X @ X.T, NumPy computes one triangle and mirrors it on one thread. The copy prevents that.
    Y = X.copy() if Y is None else Y.astype(X.dtype, copy=False)
    product = xp.matmul(X, Y.T, out=get_product_buffer(xp, (len(X), len(Y)), X.dtype))
    return xp.full_like(product, 1)


IMPLEMENTATIONS = [
    *BENCHMARK.implementations,
    Implementation(
        "flashlib",
        "flashlib",
        run_flashlib,
        CUDA_ONLY,
        lambda case: is_euclidean_float32(case) and case.is_symmetric,
    ),
    Implementation(LOWER_BOUND, "numpy", run_lower_bound, ALL_DEVICES),
]
test_distances = make_benchmark_test(
    BENCHMARK, title="Distance matrices, n x n", implementations=IMPLEMENTATIONS, cases=CASES
)
