"""Searches that first group equal rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import DBSCAN
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._neighbors import duplicates
from tests.cluster.dbscan.test_estimator import check_against_scikit_learn
from tests.neighbors.test_knn import check_neighbors
from tests.neighbors.test_radius import check_against_exact_matrix
from tests.support.datasets import make_dataset

METRICS = pytest.mark.parametrize("metric", ["euclidean", pytest.param("cosine", marks=pytest.mark.thorough)])


@pytest.fixture(params=["all copies", "adjacent copies"])
def group_small_inputs(request, monkeypatch):
    """Where all projections collide, equal rows are in several groups."""
    monkeypatch.setattr(duplicates, "MIN_PRODUCTS_FOR_GROUPS", 0)
    monkeypatch.setattr(duplicates, "_has_many_copies", lambda *args: True)
    if request.param == "adjacent copies":
        monkeypatch.setattr(duplicates, "project_rows", lambda backend, values: np.zeros(len(values)))


def make_copies(kind, seed):
    """Return rows with uneven numbers of copies, including zero rows of both signs."""
    rng, distinct = np.random.default_rng(seed), make_dataset(kind, 90, 3, np.float32, seed=seed)
    distinct[:2] = [[0.0], [-0.0]]
    return distinct[(90 * rng.random(400) ** 3).astype(int)]


@METRICS
@pytest.mark.parametrize("kind", ["noise", "lattice"])
def test_nearest_neighbors_break_ties_across_groups_by_index(group_small_inputs, kind, metric):
    X = make_copies(kind, 0)
    check_neighbors(X, None, "cpu", [1, 7, 120, len(X)], metric)
    check_neighbors(make_copies(kind, 1)[:50], X, "cpu", [3, 300], metric)
    check_against_exact_matrix(X, "cpu", metric, ranks=(2, 40, 200))


@METRICS
@pytest.mark.parametrize("kind", ["noise", "lattice"])
def test_dbscan_labels_every_copy(group_small_inputs, kind, metric):
    X = make_copies(kind, 2)
    for weights in (None, np.random.default_rng(0).integers(0, 4, len(X)) / 2):
        check_against_scikit_learn(X, "cpu", 12, metric, weights=weights, rank=10)
    eps, queries = 0.8 if metric == "euclidean" else 0.05, make_copies(kind, 3)
    actual, expected = (
        DBSCAN(eps, min_samples=8, metric=metric, backend=name).fit(X).predict(queries)
        for name in ("cpu", "reference")
    )
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("n_copies", "is_grouped"), [(1, False), (6, True), (3000, True)])
def test_rows_are_grouped_only_if_most_are_copies(n_copies, is_grouped, is_shuffled):
    X = make_dataset("noise", 30_000 // n_copies, 4, np.float64).repeat(n_copies, axis=0)
    X[:3000] = X[0]
    if is_shuffled:
        np.random.default_rng(0).shuffle(X)
    backend, metric = choose_backend("cpu", DispatchCost(False, 0, 0)), Metric("euclidean")
    groups = duplicates.find_row_groups(backend, backend.make_rows(X, metric), metric, len(X))
    assert (groups is not None) == is_grouped
    if groups:
        assert len(groups.distinct) == len(np.unique(X, axis=0))
        assert_array_equal(groups.distinct.values[groups.group_indices], X)
