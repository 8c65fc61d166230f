"""The distribution of random cases for each benchmark: its data, shape, metric and parameters."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bench.algorithms import (
    test_agnes,
    test_clique,
    test_dbscan,
    test_distances,
    test_kmeans,
    test_kmeans_variants,
    test_nearest_center,
    test_neighbors,
    test_sparse,
)
from bench.datasets import load_photo_windows, make_noise
from bench.sweep import analysis, command, inference, sparse
from gpuclust._benchmark import (
    agnes,
    birch,
    clique,
    dbscan,
    diana,
    distances,
    evaluation,
    hdbscan,
    kmeans,
    kmedoids,
)
from gpuclust._benchmark.checks import compute_expected_distances, sample_indices
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import Benchmark, Case, is_euclidean

MAX_ROWS, MAX_VALUES, MAX_CENTER_VALUES = 10**7, 10**8, 5 * 10**6
MAX_BRUTE_FORCE_ROWS = 30_000  # for a baseline that compares all pairs
BRUTE_FORCE_METRICS = "cosine", "correlation"  # no baseline has a tree for these
INTEGER_SCALE = 100  # integer data is the floating-point data times this factor, rounded
# Repeated entries are sampled more often.
METRICS = (
    *["euclidean"] * 8,
    *["cosine", "manhattan"] * 2,
    *["sqeuclidean", "chebyshev", "minkowski", "correlation", "hamming", "haversine"],
)
DTYPES = ["float32", "float64"] * 2 + ["int64"]
LINKAGES = "single", "complete", "average", "weighted", "ward", "centroid", "median"
CRITERIA = "calinski_harabasz", "davies_bouldin"
DISTRIBUTIONS = {
    "clustered": lambda rng, shape: make_blobs(*shape),
    "uniform": lambda rng, shape: rng.uniform(-10, 10, shape),
    "sorted": lambda rng, shape: (X := make_blobs(*shape))[X[:, 0].argsort()],
    "duplicated": lambda rng, shape: make_noise(n_distinct := max(40, shape[0] // 50), shape[1])[
        rng.integers(n_distinct, size=shape[0])
    ],
    "heavy-tailed": lambda rng, shape: rng.standard_t(2, shape),
    "photos": lambda rng, shape: (load_photo_windows(rng, *shape) - 127.5) / 12.75,
}


class SearchSpace(NamedTuple):
    name: str
    benchmark: Benchmark
    get_max_rows: Callable  # (n_features, k) -> row count at which the slowest baseline takes a few seconds
    sample_parameters: Callable = lambda rng, case: {}  # -> other fields of the case
    metrics: tuple = ("euclidean",)
    max_features: int = 2000
    brute_force_baselines: tuple = ()  # excluded above MAX_BRUTE_FORCE_ROWS


def sample_log_uniform(rng, low, high):
    return int(np.exp(rng.uniform(np.log(low), np.log(max(low, high) + 1))))


def make_dataset(distribution, seed, metric, dtype):
    def generate_rows(n_rows, n_features):
        X = DISTRIBUTIONS[distribution](np.random.default_rng(seed), (n_rows, n_features))
        if metric == "haversine":
            return np.fmod(X / 10, [1.5, 3])
        if metric == "hamming":
            return np.sign(X)
        if dtype == "int64":  # odd in the first column and even elsewhere, so no row is zero or constant
            return 2 * np.round(X * INTEGER_SCALE) + (np.arange(n_features) == 0)
        return X

    generate_rows.__name__ = f"make_{distribution}"
    return generate_rows


def sample_case(space, seed, index, is_large):
    rng = np.random.default_rng([seed, index])
    metric, distribution, dtype = (
        str(rng.choice(choices)) for choices in (space.metrics, list(DISTRIBUTIONS), DTYPES)
    )
    min_features = {"cosine": 2, "correlation": 3, "hamming": 8}.get(metric, 1)
    n_features, k = sample_log_uniform(rng, min_features, space.max_features), sample_log_uniform(rng, 2, 500)
    if metric == "haversine":
        n_features, dtype = 2, dtype.replace("int", "float")
    max_rows = min(MAX_ROWS, MAX_VALUES / n_features, space.get_max_rows(n_features, k))
    if space.get_max_rows is get_tree_limit and metric in BRUTE_FORCE_METRICS:
        max_rows = min(max_rows, get_brute_force_limit(n_features, k))
    n_rows = sample_log_uniform(rng, max(100, is_large * max_rows / 3), max_rows)
    k = min(k, n_rows // (100 if distribution == "duplicated" else 5) + 2)
    dataset = make_dataset(distribution, index, metric, dtype)
    case = Case(dataset, n_rows, n_features, k, metric=metric, dtype=dtype, is_dataframe=rng.random() < 0.25)
    excluded = space.brute_force_baselines if n_rows > MAX_BRUTE_FORCE_ROWS else ()
    return replace(case, excluded=excluded, **space.sample_parameters(rng, case))


def sample_radius(rng, case, min_neighbors=3, max_neighbors=100):
    """Choose eps so that the median row has a random number of neighbors."""
    X = case.load_input()
    matrix = np.sort(compute_expected_distances(X[sample_indices(len(X), 9)], X, case.metric))
    eps = np.median(matrix[:, min(len(X) // 4, sample_log_uniform(rng, min_neighbors, max_neighbors))])
    return {"k": 0, "eps": float(f"{1.01 * (eps or matrix[matrix > 0].min() / 2):.3g}")}


def sample_birch_threshold(rng, case):
    """Choose a threshold that yields about `case.k` subclusters."""
    n_neighbors = max(1, case.n_rows // (4 * case.k))
    return {"k": 0, "eps": 0.6 * sample_radius(rng, case, n_neighbors, n_neighbors)["eps"]}


def sample_neighbor_count(rng, case):
    return {"k": sample_log_uniform(rng, 2, 50)}


def sample_linkage(rng, case):
    return {"k": 0, "linkage": str(rng.choice(LINKAGES if is_euclidean(case) else LINKAGES[:4]))}


def sample_grid(rng, case):
    return {"k": 0, "n_intervals": sample_log_uniform(rng, 3, min(500, 10 ** (6 / case.n_features) - 2))}


def sample_clique_grid(rng, case):
    n_intervals = sample_log_uniform(rng, 3, (2e8 / case.n_rows) ** (1 / case.n_features) // 2)
    return {
        "k": 0,
        "n_intervals": min(n_intervals, 40),
        "density_threshold": 1 / sample_log_uniform(rng, 20, 300),
    }


def sample_vocabulary(rng, case):
    """The dense centers have at most MAX_CENTER_VALUES values."""
    n_features = sample_log_uniform(rng, 1000, min(50_000, MAX_CENTER_VALUES // case.k))
    dtype = case.dtype.replace("int", "float")
    return {
        "dataset": test_sparse.make_topics,
        "n_features": n_features,
        "dtype": dtype,
        "is_dataframe": False,
    }


def sample_problems(rng, case):
    """Split the columns among the problems. faiss needs k to be a power of two."""
    n_problems, k = (
        sample_log_uniform(rng, 2, min(case.n_features, 256)),
        2 ** min(case.k.bit_length() - 1, 8),
    )
    n_features = max(1, case.n_features // n_problems) * n_problems
    return {"n_problems": n_problems, "n_features": n_features, "k": k, "is_dataframe": False}


def sample_constrained_linkage(rng, case):
    return {"k": 0, "linkage": str(rng.choice(["ward", "single", "complete", "average"]))}


def make_linear_limit(max_operations):
    return lambda n_features, k: max_operations / (n_features + 8) / (k + 8)


def make_quadratic_limit(max_operations, max_rows):
    return lambda n_features, k: min(max_rows, (max_operations / (n_features + 16)) ** 0.5)


get_brute_force_limit = make_quadratic_limit(1e10, MAX_BRUTE_FORCE_ROWS)


def get_tree_limit(n_features, k):
    return 1e6 / n_features**2 if n_features <= 4 else get_brute_force_limit(n_features, k)


# Case number i comes from entry i modulo the length, so changing this list changes the cases of every seed.
SEARCH_SPACES = [
    SearchSpace(
        "pairwise_distances",
        replace(distances.BENCHMARK, implementations=test_distances.IMPLEMENTATIONS),
        make_quadratic_limit(2e9, 8000),
        lambda rng, case: {"k": 0, "is_symmetric": rng.random() < 0.5},
        METRICS,
    ),
    SearchSpace(
        "nearest_centers", test_nearest_center.NEAREST_CENTERS, make_linear_limit(4e9), metrics=METRICS
    ),
    SearchSpace("count_neighbors", inference.COUNT_NEIGHBORS, get_tree_limit, sample_radius, METRICS),
    SearchSpace(
        "k_distances",
        test_neighbors.K_DISTANCES,
        get_tree_limit,
        sample_neighbor_count,
        METRICS,
        brute_force_baselines=("scikit-learn",),
    ),
    SearchSpace(
        "nearest_neighbors",
        test_neighbors.NEAREST_NEIGHBORS,
        get_tree_limit,
        sample_neighbor_count,
        METRICS,
        brute_force_baselines=("faiss",),
    ),
    SearchSpace(
        "grid_histogram",
        test_clique.HISTOGRAM,
        lambda n_features, k: 2e7 / n_features,
        sample_grid,
        max_features=8,
    ),
    SearchSpace("KMeans, 20 iterations", kmeans.BENCHMARK, make_linear_limit(1e9)),
    SearchSpace("KMeans.fit", test_kmeans.DEFAULT_FIT, make_linear_limit(6e7)),
    SearchSpace("MiniBatchKMeans.fit", test_kmeans_variants.MINIBATCH, make_linear_limit(2e8)),
    SearchSpace("sparse k-means", sparse.KMEANS, lambda n_features, k: 5e5 / (k + 8), sample_vocabulary),
    SearchSpace("batched_kmeans", test_kmeans_variants.CODEBOOKS, make_linear_limit(5e7), sample_problems),
    SearchSpace("PAM.fit", kmedoids.BENCHMARK, make_quadratic_limit(2e9, 6000), metrics=METRICS),
    SearchSpace(
        "AGNES.fit",
        replace(agnes.BENCHMARK, implementations=test_agnes.IMPLEMENTATIONS),
        make_quadratic_limit(2e9, 8000),
        sample_linkage,
        METRICS,
    ),
    SearchSpace(
        "DIANA.fit",
        diana.BENCHMARK,
        make_quadratic_limit(5e7, 800),
        lambda rng, case: {"k": 0},
        ("euclidean", "manhattan"),
    ),
    SearchSpace(
        "BIRCH.fit", birch.BENCHMARK, lambda n_features, k: 5e6 / (n_features + 50), sample_birch_threshold
    ),
    SearchSpace(
        "DBSCAN.fit",
        replace(dbscan.BENCHMARK, implementations=test_dbscan.IMPLEMENTATIONS),
        get_tree_limit,
        sample_radius,
        METRICS,
        brute_force_baselines=test_dbscan.BRUTE_FORCE,
    ),
    SearchSpace(
        "HDBSCAN.fit",
        hdbscan.BENCHMARK,
        make_quadratic_limit(2e9, 10_000),
        lambda rng, case: {"k": 0},
        (*["euclidean"] * 4, "cosine", "manhattan"),
    ),
    SearchSpace(
        "CLIQUE.fit", clique.BENCHMARK, lambda n_features, k: 1e5, sample_clique_grid, max_features=5
    ),
    SearchSpace(
        "silhouette",
        evaluation.BENCHMARK,
        make_quadratic_limit(2e9, 10_000),
        lambda rng, case: {"criterion": "silhouette"},
        METRICS,
    ),
    SearchSpace(
        "other criteria",
        evaluation.BENCHMARK,
        lambda n_features, k: 3e7 / (n_features + k),
        lambda rng, case: {"criterion": str(rng.choice(CRITERIA))},
    ),
    SearchSpace("KMeans.predict", inference.make_kmeans_benchmark("predict"), make_linear_limit(4e9)),
    SearchSpace("KMeans.transform", inference.make_kmeans_benchmark("transform"), make_linear_limit(1e9)),
    SearchSpace("BIRCH.predict", inference.make_birch_benchmark("predict"), make_linear_limit(4e9)),
    SearchSpace("BIRCH.transform", inference.make_birch_benchmark("transform"), make_linear_limit(1e9)),
    SearchSpace("PAM.predict", inference.PAM_PREDICT, make_linear_limit(1e9), metrics=METRICS),
    SearchSpace("CLARANS.transform", inference.CLARANS_TRANSFORM, make_linear_limit(1e9), metrics=METRICS),
    SearchSpace("DBSCAN.predict", inference.DBSCAN_PREDICT, get_tree_limit, sample_radius, METRICS),
    SearchSpace("KMeans(refine=True).fit", analysis.REFINEMENT, make_linear_limit(6e6)),
    SearchSpace("MiniBatchKMeans.partial_fit", test_kmeans_variants.PARTIAL_FIT, make_linear_limit(2e8)),
    SearchSpace(
        "AGNES(connectivity).fit",
        analysis.CONNECTIVITY,
        make_quadratic_limit(1e9, 6000),
        sample_constrained_linkage,
    ),
    SearchSpace("choose_k", analysis.CHOOSE_K, make_quadratic_limit(2e8, 3000), lambda rng, case: {"k": 0}),
    SearchSpace("describe_clusters", analysis.DESCRIPTION, lambda n_features, k: 3e7 / (n_features + 4)),
]
# A case takes several processes of over a second each, so these are sampled only on request.
COMMAND_SPACES = [
    SearchSpace(space_benchmark.title, space_benchmark, get_max_rows, sample_parameters, max_features=500)
    for space_benchmark, get_max_rows, sample_parameters in [
        (command.KMEANS, lambda n_features, k: 3e6 / (n_features + k / 4), lambda rng, case: {}),
        (command.DBSCAN, get_tree_limit, sample_radius),
        (command.HDBSCAN, make_quadratic_limit(2e9, 20_000), lambda rng, case: {"k": 0}),
        (command.AGNES, make_quadratic_limit(4e9, 12_000), lambda rng, case: {}),
    ]
]
