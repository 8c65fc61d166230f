from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from bench.datasets import load_cities, load_patches, make_embeddings, make_noise
from bench.helpers import format_megabytes, measure_peak_bytes, parametrize_cases, print_row
from gpuclust import AGNES
from gpuclust._benchmark.agnes import BENCHMARK, MAX_ROWS_FOR_FASTCLUSTER, supports_vector_form
from gpuclust._benchmark.checks import get_scipy_options
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import CUDA_ONLY, Benchmark, Case, Implementation, is_euclidean

make_case = partial(Case, dtype="float64", linkage="single")
INPUTS = [
    (make_blobs, 10_000, 2),
    (make_blobs, 12_000, 8),
    (make_noise, 6_000, 32),
    (load_patches, 5_000, 192),
    (make_embeddings, 3_000, 384),
]
CASES = [
    make_case(make_blobs, 30_000, 2),
    make_case(load_cities, 234_908, 2),
    make_case(make_blobs, 1_000_000, 3, dtype="float32"),
    make_case(make_blobs, 20_000, 8),
    make_case(make_noise, 10_000, 16),
    *(make_case(*arguments) for arguments in INPUTS[2:]),
    *(
        make_case(*arguments, linkage=linkage)
        for linkage in ("ward", "centroid", "median", "complete", "average", "weighted")
        for arguments in INPUTS
    ),
    Case(make_embeddings, 4_000, 128, linkage="average", metric="cosine"),
    Case(make_blobs, 10_000_000, 3, linkage="single", device="cuda"),
    Case(make_embeddings, 100_000, 128, linkage="single", device="cuda"),
    Case(make_blobs, 10_000_000, 3, linkage="ward", device="cuda"),
    Case(make_embeddings, 100_000, 128, linkage="ward", device="cuda"),
    Case(make_blobs, 200_000, 8, linkage="average", device="cuda"),
    Case(make_embeddings, 50_000, 128, linkage="complete", device="cuda"),
    Case(make_blobs, 100_000, 8, linkage="centroid", device="cuda"),
]


def run_fastcluster_matrix(X, case):
    import fastcluster

    distances = pdist(X, **get_scipy_options(case.metric))
    return fastcluster.linkage(distances, case.linkage, preserve_input=False)[:, 2]


def run_quitefastmst(X, case):
    from quitefastmst import mst_euclid

    return np.asarray(mst_euclid(X)[0], np.float64)


def run_cuml(X, case):
    from cuml.cluster import AgglomerativeClustering

    AgglomerativeClustering(linkage="single").fit(X)


def supports_matrix_form(case):
    is_vector_faster = supports_vector_form(case) and case.n_features <= 8
    return case.n_rows <= MAX_ROWS_FOR_FASTCLUSTER and not is_vector_faster


def is_euclidean_mst(case):
    return case.linkage == "single" and is_euclidean(case)


# SciPy is omitted because it is never the fastest. gpuclust must remain last.
IMPLEMENTATIONS = [
    Implementation("fastcluster", "fastcluster", run_fastcluster_matrix, supports=supports_matrix_form),
    Implementation(
        "quitefastmst",
        "quitefastmst",
        run_quitefastmst,
        supports=is_euclidean_mst,
        note="returns only the spanning tree, with no linkage matrix and no labels",
    ),
    Implementation(
        "cuML", "cuml", run_cuml, CUDA_ONLY, is_euclidean_mst, "spans a k-NN graph and returns no heights"
    ),
    *(each for each in BENCHMARK.implementations if each.name != "SciPy"),
]


@parametrize_cases(CASES, IMPLEMENTATIONS)
def test_agnes(run_benchmark, case, implementation):
    run_benchmark(
        Benchmark(f"AGNES, {case.linkage} linkage", BENCHMARK.measure, IMPLEMENTATIONS), case, implementation
    )


@pytest.mark.parametrize(
    ("linkage", "n_rows", "n_features", "max_bytes"),
    [
        ("single", 1_000_000, 3, 1e9),
        ("ward", 1_000_000, 3, 1e9),
        ("centroid", 1_000_000, 3, 1e9),
        ("average", 100_000, 8, 4e9),
    ],
)
def test_agnes_scaling(timer, scale, linkage, n_rows, n_features, max_bytes):
    """These sizes exceed the baselines' memory."""
    X = make_blobs(int(n_rows * scale), n_features).astype(np.float64)
    model = AGNES(linkage=linkage, backend="cpu").fit(X[: len(X) // 20])
    _, peak_bytes = measure_peak_bytes(lambda: model.fit(X))
    _, seconds = timer(lambda: model.fit(X), 1)
    print_row(linkage, f"{len(X):,} x {n_features}", f"{seconds:.3g} s", format_megabytes(peak_bytes))
    assert model.linkage_matrix_[-1, 3] == len(X)
    assert peak_bytes < max_bytes
