"""CLIQUE's automatic grid leaves out distant values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import gpuclust
from gpuclust import CLIQUE
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.clique.bounds import Bounds, find_inlier_ranges, find_outlier_rows
from gpuclust._cluster.clique.edges import EDGE_DISTANCE_STEPS, compute_equal_edges
from gpuclust._cluster.clique.rules import compute_edge_tolerances
from tests.support.datasets import DTYPES, EACH_BACKEND


def make_rows(row_count, seed=0):
    return make_blobs(row_count, centers=[(0, 0), (20, 0), (10, 17)], random_state=seed)


@pytest.mark.parametrize("row_count", [300, 3000, 20_000])
@pytest.mark.parametrize("outliers", [[(9999, 9999)], [(-1e30, 0)], [(200, -200)]])
def test_an_outlier_changes_neither_the_grid_nor_the_clusters(row_count, outliers):
    X, _ = make_rows(row_count)
    expected, model = CLIQUE().fit(X), CLIQUE().fit(np.insert(X, 40, outliers, axis=0))
    assert_array_equal(model.edges_, expected.edges_)
    assert model.labels_.max() == expected.labels_.max() == 2
    assert adjusted_rand_score(np.delete(model.labels_, 40), expected.labels_) > 0.99


@pytest.mark.parametrize("outlier_count", [5, 30, 100])
def test_many_placeholders(outlier_count):
    X, groups = make_rows(3000)
    X[:outlier_count, 1] = -9999
    labels = CLIQUE().fit_predict(X)
    assert adjusted_rand_score(labels[outlier_count:], groups[outlier_count:]) > 0.95


def test_an_outlier_gives_uniform_rows_no_cluster():
    X = np.random.default_rng(0).random((2000, 3))
    X[:4] = 9999
    assert (CLIQUE().fit_predict(X) == -1).all()


def test_a_given_number_of_intervals_spans_the_full_range():
    assert CLIQUE(10).fit(np.vstack([make_rows(90)[0], [9999, 9999]])).edges_.max() == 9999


@DTYPES
@pytest.mark.parametrize("seed", range(3))
def test_rules_indices_and_predictions_agree_on_heavy_tails(dtype, seed, tmp_path):
    pd = pytest.importorskip("pandas")
    X = make_rows(3000, seed)[0] + np.random.default_rng(seed).standard_cauchy((3000, 2))
    frame = pd.DataFrame(X.astype(dtype), columns=["a", "b"])
    gpuclust.save(CLIQUE().fit(frame), tmp_path / "model")
    model = gpuclust.load(tmp_path / "model")
    assert model.edges_.max() < X.max()
    assert_array_equal(model.predict(frame), model.labels_)
    assert len(model.clusters_) >= 2
    for cluster in model.clusters_:
        assert_array_equal(frame.query(cluster.rule).index, cluster.indices)
        assert len(cluster.indices) == cluster.size


def test_an_outer_edge_is_not_rounded_past_the_fence():
    bounds = Bounds(np.array([[-np.inf, 3.9995]]), np.array([[0, 3.999]]))
    edges = compute_equal_edges(bounds.ranges, 3)
    edge_distances = bounds.limit_edge_distances(edges, np.full((1, 4, 2), EDGE_DISTANCE_STEPS, np.int32))
    assert 3.999 < compute_edge_tolerances(edges, edge_distances, np.array([False]))[0, -1, 1] <= 3.9995


def test_partitioned_input_gives_the_same_fit():
    da = pytest.importorskip("dask.array")
    X = np.vstack([make_rows(600)[0], [9999, 9999]])
    model, expected = CLIQUE().fit(da.from_array(X, chunks=(300, 2))), CLIQUE().fit(X)
    assert_array_equal(model.edges_, expected.edges_)
    assert_array_equal(model.labels_.compute(), expected.labels_)


@EACH_BACKEND
def test_inlier_ranges_and_outlier_rows_are_exact(backend):
    target_backend = choose_backend(backend, DispatchCost(False, 0, 0))
    values = target_backend.to_device(np.float32([[1e-40, 0, -9], [3e-40, 0, 2], [7, 0, 1]]))
    actual = find_inlier_ranges(target_backend, values, np.array([0, 2]), np.array([[0.0, 1], [-1, 2]]))
    assert_array_equal(actual, np.float32([[1e-40, 3e-40], [1, 2]]))
    assert find_outlier_rows(target_backend, values, np.array([[2e-40, 9], [0, 0], [-9, 1]])).tolist() == [
        0,
        1,
    ]
