"""The order of a tree's rows, and traversals of trees that are too tall for the other tests' inputs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import DBSCAN
from gpuclust._backends.data import Metric, Rows
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._neighbors.dispatch import find_kth_distances, make_neighborhoods
from gpuclust._neighbors.ordering import compute_leaf_order
from tests.support.datasets import EACH_TARGET, make_dataset


def compute_leaf_sides(backend, X):
    """Check that the order is a padded permutation, and return the median extent of the leaves' boxes."""
    target = choose_backend(backend, DispatchCost(False, 0, 0))
    order = target.to_host(compute_leaf_order(target, target.to_device(X), float(abs(X).max())))
    assert_array_equal(np.sort(order[: len(X)]), np.arange(len(X)))
    assert (order[len(X) :] == order[len(X) - 1]).all()
    return np.median(np.ptp(X[order].reshape(-1, 32, X.shape[1]), axis=1), axis=0)


@EACH_TARGET
@pytest.mark.parametrize("n_rows", [1, 31, 33, 255, 257, 4096])
def test_equal_rows_are_ordered_as_a_permutation(backend, n_rows):
    assert not compute_leaf_sides(backend, np.ones((n_rows, 2), np.float32)).any()


@EACH_TARGET
@pytest.mark.parametrize("offset", [0, 1000])
def test_leaves_are_compact_despite_an_offset_and_outliers(backend, offset):
    """On CUDA these rows take two radix sorts, and their last block is partly filled."""
    X = np.random.default_rng(0).random((8300, 2), np.float32) + offset
    X[::1000] *= 1e9
    ideal_side = np.sqrt(32 / len(X))
    assert (compute_leaf_sides(backend, X) < 1.5 * ideal_side).all()


@pytest.mark.cuda
def test_dbscan_across_three_tiers_of_the_tree(device):
    """A thin strip keeps the emulator's work small. Its clusters cross the boundaries of every level."""
    X = np.random.default_rng(0).random((33_000, 2), np.float32) * np.float32([8000, 1])
    model, expected = (DBSCAN(1, min_samples=4, backend=name).fit(X) for name in ("cuda", "cpu"))
    assert 10 < expected.labels_.max() < 1000
    assert_array_equal(model.labels_, expected.labels_)


@EACH_TARGET
@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
def test_traversals_end_on_values_that_validation_would_reject(backend, bad_value):
    """No loop's progress depends on a floating-point comparison."""
    X = make_dataset("blobs", 150, 2, np.float32)
    X[::3, 1] = bad_value
    target = choose_backend(backend, DispatchCost(False, 0, 0))
    rows, metric = Rows(target.to_device(X), 1e-3, 20.0), Metric("euclidean")
    with np.errstate(all="ignore"):
        graph = make_neighborhoods(target, rows, metric, 1.0)
        lowest = graph.find_components(graph.sum_neighbor_weights(None, 3) >= 3)
        assert (target.to_host(lowest) <= target.to_host(graph.order)).all()
        assert len(find_kth_distances(target, rows, metric, 3)) == len(X)
