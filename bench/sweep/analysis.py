"""Refinement, constrained linkage, `choose_k` and `describe_clusters`, against their usual substitutes."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas
from scipy.sparse import eye_array
from sklearn import cluster, metrics
from sklearn.neighbors import kneighbors_graph

import gpuclust
from bench.algorithms import test_kmeans_variants
from bench.sweep.inference import make_benchmark
from gpuclust._benchmark.harness import Benchmark, Implementation
from gpuclust._benchmark.results import GPUCLUST

N_GRAPH_NEIGHBORS = 10
CRITERIA = metrics.silhouette_score, metrics.calinski_harabasz_score, metrics.davies_bouldin_score
REFINEMENT = replace(
    test_kmeans_variants.REFINEMENT,
    implementations=[
        each for each in test_kmeans_variants.REFINEMENT.implementations if "n_init" not in each.name
    ],
)


def prepare_constrained_linkage(estimator_class, X, case):
    """The graph is built once for each row count, by the warm-up. A path makes it connected."""

    @cache
    def build_graph(n_rows):
        return kneighbors_graph(X[:n_rows], N_GRAPH_NEIGHBORS) + eye_array(n_rows, k=1)

    def compute_heights(rows):
        model = estimator_class(linkage=case.linkage, compute_distances=True, compute_full_tree=True)
        return np.sort(model.set_params(connectivity=build_graph(len(rows))).fit(rows).distances_)

    build_graph(len(X))
    return compute_heights


CONNECTIVITY = make_benchmark(
    "AGNES with connectivity",
    partial(prepare_constrained_linkage, gpuclust.AGNES),
    partial(prepare_constrained_linkage, cluster.AgglomerativeClustering),
)


def run_choose_k(X, case):
    choice = gpuclust.choose_k(X, random_state=0)
    return np.nanmax(choice.scores["silhouette"]), choice.labels


def run_criteria_loop(X, case):
    """Score each of the default `ks`, after one k-means run where `choose_k` also refines it."""
    labelings = (cluster.KMeans(k, random_state=0).fit_predict(X) for k in range(2, 11))
    scored = (([criterion(X, labels) for criterion in CRITERIA], labels) for labels in labelings)
    scores, labels = max(scored, key=lambda pair: pair[0])
    return scores[0], labels


def measure_choice(run):
    silhouette, labels = run.time_implementation(X := run.case.load_input())
    expected = metrics.silhouette_score(X.astype(float), labels)
    assert abs(silhouette - expected) < 1e-3, f"the best silhouette is {silhouette}, not {expected}"


CHOOSE_K = Benchmark(
    "`choose_k`",
    measure_choice,
    [
        Implementation("scikit-learn", "sklearn", run_criteria_loop),
        Implementation(GPUCLUST, "gpuclust", run_choose_k),
    ],
)


def describe_with_gpuclust(X, labels):
    return gpuclust.describe_clusters(X, labels).effects


def describe_with_pandas(X, labels):
    table = pandas.DataFrame(X, copy=False)
    return ((table.groupby(labels).mean() - table.mean()) / table.std(ddof=0)).to_numpy()


def measure_description(run):
    X = run.case.load_input()
    labels = np.random.default_rng(0).permutation(len(X)) % run.case.k
    effects = run.time_call(lambda rows: run.implementation.function(rows, labels[: len(rows)]), X)
    expected = (X[labels == 0].mean(axis=0, dtype=float) - X.mean(axis=0, dtype=float)) / X.std(0, float)
    assert np.allclose(effects[0], expected, atol=1e-3), "the first cluster's effects are wrong"


DESCRIPTION = Benchmark(
    "`describe_clusters`",
    measure_description,
    [
        Implementation(GPUCLUST, "gpuclust", describe_with_gpuclust),
        Implementation("pandas", "pandas", describe_with_pandas),
    ],
)
