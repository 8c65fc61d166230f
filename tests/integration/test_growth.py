"""Duplicates, saturated values and many centers must not make the work quadratic. Work is counted."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from gpuclust import AGNES, BIRCH, DBSCAN, nearest_neighbors
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster import base
from gpuclust._cluster.agnes import centroid_linkage, wide_bvh
from gpuclust._cluster.dbscan import eps_selection
from gpuclust._cluster.kmedoids.algorithm import get_default_maxneighbor
from gpuclust._neighbors import ordering
from tests.support.datasets import CPU_AND_THOROUGH_CUDA, EACH_TARGET


def make_one_hot_rows(n_rows, n_values=30):
    return np.eye(n_values, dtype=np.float32)[np.random.default_rng(0).integers(n_values, size=n_rows)]


def make_saturated_rows(n_rows, n_classes=5, logit_scale=150, seed=0):
    """Class probabilities, of which all but the largest are mostly between 1e-300 and 1e-20."""
    return softmax(np.random.default_rng(seed).normal(0, logit_scale, (n_rows, n_classes)), axis=1)


@EACH_TARGET
def test_few_leaves_mix_distinct_one_hot_rows(backend):
    X, target = make_one_hot_rows(8192, 10), choose_backend(backend, DispatchCost(False, 0, 0))
    order = target.to_host(ordering.compute_leaf_order(target, target.to_device(X), 1.0))
    assert_array_equal(np.sort(order), np.arange(len(X)))
    n_mixed_leaves = np.ptp(X[order].reshape(-1, 32, 10), axis=1).any(axis=1).sum()
    assert n_mixed_leaves < 40  # of 256


@pytest.mark.parametrize(("linkage", "n_classes"), [("ward", 5), ("ward", 10), ("single", 5)])
def test_the_leaves_visited_by_a_saturated_row_barely_grow(linkage, n_classes, monkeypatch):
    leaf_counts, run_traversal = [], wide_bvh.NearestSearcher._run_traversal

    def count_leaves(searcher, state, queries):
        n_visited = run_traversal(searcher, state, queries)
        leaf_counts[-1] += int(n_visited.sum())
        return n_visited

    monkeypatch.setattr(wide_bvh.NearestSearcher, "_run_traversal", count_leaves)
    for n_rows in (5000, 50_000):
        leaf_counts.append(0)
        AGNES(linkage=linkage, backend="cpu").fit(make_saturated_rows(n_rows, n_classes))
    assert 0 < leaf_counts[1] < 20 * leaf_counts[0]


@CPU_AND_THOROUGH_CUDA
@pytest.mark.parametrize("linkage", ["ward", "centroid"])
@pytest.mark.parametrize(
    ("n_rows", "n_classes", "logit_scale"), [(600, 3, 60), (1500, 3, 1000), (900, 6, 150)]
)
def test_saturated_trees_match_the_reference(backend, linkage, n_rows, n_classes, logit_scale, monkeypatch):
    """The bound for multiscale data may prune no pair that the reference merges."""
    choices, make_join = [], centroid_linkage.make_center_join
    monkeypatch.setattr(
        centroid_linkage, "make_center_join", lambda flag: choices.append(flag) or make_join(flag)
    )
    monkeypatch.setattr(ordering, "MIN_ROWS_FOR_SAMPLE", ordering.SAMPLE_ROWS)
    monkeypatch.setattr(wide_bvh, "MAX_AMBIGUOUS_PAIRS_PER_ROW", 0)
    monkeypatch.setattr("gpuclust._cluster.agnes.cpu.MAX_ROWS", 0)
    X = make_saturated_rows(n_rows, n_classes, logit_scale)
    tree, expected = (
        AGNES(linkage=linkage, backend=name).fit(X).linkage_matrix_ for name in (backend, "reference")
    )
    assert choices == [True]
    assert_allclose(tree[:, 2], expected[:, 2], rtol=1e-11, atol=1e-160)


@pytest.mark.parametrize("linkage", ["ward", "single", "average"])
def test_rows_whose_distances_underflow_merge_as_duplicates(linkage):
    X = np.random.default_rng(0).normal(size=(50, 3)) * 1e-170
    tree, expected = (
        AGNES(linkage=linkage, backend="reference").fit(rows).linkage_matrix_ for rows in (X, 0 * X)
    )
    assert_array_equal(tree, expected)


@CPU_AND_THOROUGH_CUDA
@pytest.mark.parametrize(
    "X", [make_one_hot_rows(600), make_saturated_rows(600, 10)], ids=["one-hot", "saturated"]
)
def test_grouped_rows_have_the_same_neighbors(backend, X, monkeypatch):
    monkeypatch.setattr(ordering, "MIN_ROWS_FOR_SAMPLE", ordering.SAMPLE_ROWS)
    names = backend, "reference"
    assert_array_equal(*(DBSCAN(1e-30, min_samples=20, backend=name).fit_predict(X) for name in names))
    assert_array_equal(*(nearest_neighbors(X, 3, backend=name) for name in names))


@CPU_AND_THOROUGH_CUDA
def test_many_subclusters_are_searched_in_a_tree(backend, monkeypatch):
    X = np.random.default_rng(0).integers(8, size=(500, 3)) * [1e-6, 1, 1e9]
    expected = BIRCH(threshold=0.6, n_clusters=None, backend="reference").fit(X)
    labels = expected.predict(X)
    monkeypatch.setattr(base, "MIN_CENTERS_FOR_TREE", 1)
    monkeypatch.setattr(base, "TREE_CHUNK_VALUES", 900)
    monkeypatch.setattr(base, "assign_to_centers", None)
    assert_array_equal(expected.set_params(backend=backend).predict(X), labels)
    X[400, 1] = np.nan
    with pytest.raises(ValueError, match="row 400"):
        expected.predict(X)


def test_the_swaps_that_clarans_tries_stop_growing():
    assert get_default_maxneighbor(100_000, 8) == get_default_maxneighbor(1_000_000, 8) == 8000


def test_the_eps_search_counts_repeated_rows_once(monkeypatch):
    row_counts, compute_weights = [], eps_selection.compute_neighbor_weights

    def record_row_count(backend, graph, *args):
        row_counts.append(len(graph.order))
        return compute_weights(backend, graph, *args)

    monkeypatch.setattr(eps_selection, "compute_neighbor_weights", record_row_count)
    X = make_one_hot_rows(600)
    eps = eps_selection.suggest_eps(X, backend="reference")
    assert set(row_counts) == {30}
    monkeypatch.setattr(eps_selection, "MIN_MULTIPLICITY_FOR_WEIGHTS", np.inf)
    assert eps_selection.suggest_eps(X, backend="reference") == eps
    assert row_counts[-1] == len(X)
