"""AGNES with `connectivity`, against scikit-learn, SciPy and the reference."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import is_valid_linkage
from scipy.cluster.hierarchy import linkage as scipy_linkage
from scipy.spatial.distance import pdist, squareform
from sklearn.feature_extraction.image import grid_to_graph
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import gpuclust
from gpuclust import AGNES, AgglomerativeClustering
from gpuclust._cluster.agnes.algorithm import LINKAGES
from tests.gower.tables import compute_naive_gower, make_table

pytestmark = pytest.mark.filterwarnings("ignore:.*Completing it to avoid")
EACH_BACKEND = pytest.mark.parametrize(
    "backend",
    ["reference", "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.thorough])],
    indirect=True,
)
X = np.random.default_rng(0).normal(size=(120, 3))
GRAPHS = {
    "grid": grid_to_graph(10, 12),
    "neighbors": kneighbors_graph(X, 5),
    "disconnected": kneighbors_graph(X, 1),
    "star": scipy.sparse.coo_array((np.ones(120), (np.full(120, 7), np.arange(120))), (120, 120)),
}


@EACH_BACKEND
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("linkage", ["ward", "single", "complete", "average"])
def test_the_tree_equals_scikit_learns(backend, linkage, graph):
    parameters = {"n_clusters": None, "linkage": linkage, "connectivity": GRAPHS[graph]}
    expected = sklearn.cluster.AgglomerativeClustering(**parameters, distance_threshold=1.5).fit(X)
    model = AGNES(**parameters, distance_threshold=1.5, backend=backend).fit(X)
    assert_array_equal(model.children_, np.sort(expected.children_))
    assert_allclose(model.distances_, expected.distances_, 1e-12)
    assert adjusted_rand_score(model.labels_, expected.labels_) == 1
    assert_array_equal(model.cut(distance_threshold=1.5), model.labels_)
    assert model.n_connected_components_ == expected.n_connected_components_


@EACH_BACKEND
@pytest.mark.parametrize("linkage", LINKAGES)
def test_a_complete_graph_gives_the_unconstrained_tree(backend, linkage):
    model = AGNES(linkage=linkage, connectivity=np.ones((40, 40), bool), backend=backend)
    assert_allclose(model.fit(X[:40]).linkage_matrix_, scipy_linkage(X[:40], linkage), 1e-12)
    rows, weights = X[:40] + 1e9, np.arange(40) % 3 * 100 + 1
    expected = AGNES(linkage=linkage, backend="reference").fit(rows, sample_weight=weights)
    assert_allclose(model.fit(rows, sample_weight=weights).linkage_matrix_, expected.linkage_matrix_, 1e-12)


@pytest.mark.parametrize("linkage", LINKAGES)
def test_ties_are_broken_as_in_the_reference(linkage):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        row_count = int(rng.integers(1, 70))
        rows, graph = rng.integers(3, size=(row_count, 2)), rng.random((row_count, row_count)) < 0.01 * seed
        weights = rng.integers(1, 4, row_count) if seed % 2 else None
        actual, expected = (
            AGNES(1, linkage=linkage, connectivity=graph, backend=name).fit(rows, sample_weight=weights)
            for name in ("cpu", "reference")
        )
        assert_array_equal(actual.linkage_matrix_, expected.linkage_matrix_)
        assert row_count == 1 or is_valid_linkage(actual.linkage_matrix_)


@EACH_BACKEND
def test_equal_rows_merge_only_if_adjacent(backend):
    rows = np.array([[0.0], [0], [9], [0], [0]])
    model = AGNES(3, connectivity=grid_to_graph(1, 5), backend=backend).fit(rows)
    assert model.labels_.tolist() == [0, 0, 1, 2, 2]


@EACH_BACKEND
@pytest.mark.parametrize("to_input", [squareform, np.asarray])
def test_precomputed_distances(backend, to_input):
    model = AGNES(linkage="average", connectivity=GRAPHS["disconnected"], backend=backend)
    expected = model.fit(X).linkage_matrix_
    assert_allclose(model.set_params(metric="precomputed").fit(to_input(pdist(X))).linkage_matrix_, expected)


@pytest.mark.thorough
@EACH_BACKEND
def test_gower_and_large_components(backend, monkeypatch):
    table = make_table(120)
    model = AGNES(linkage="complete", connectivity=GRAPHS["disconnected"], backend=backend)
    expected = model.set_params(metric="precomputed").fit(compute_naive_gower(table)).linkage_matrix_
    monkeypatch.setattr("gpuclust._cluster.agnes.graph.MIN_ROWS_FOR_TREE", 4)
    assert_array_equal(model.set_params(metric="gower").fit(table).linkage_matrix_, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("linkage", ["ward", "average"])
def test_device_rows_give_a_device_tree(device, linkage):
    import cupy

    model = AGNES(linkage=linkage, connectivity=GRAPHS["grid"], backend="reference")
    expected = model.fit(X).linkage_matrix_
    actual = model.set_params(backend="cuda").fit(cupy.asarray(X)).linkage_matrix_
    assert_array_equal(cupy.asnumpy(actual), expected)


def test_every_form_of_a_graph_is_equivalent():
    graph = GRAPHS["neighbors"]
    expected = AGNES(connectivity=graph).fit(X).linkage_matrix_
    with_zeros = scipy.sparse.csr_array(np.ones(graph.shape))
    with_zeros.data[:] = graph.toarray().ravel()
    forms = graph.T, graph.tolil(), graph.toarray().tolist(), graph + scipy.sparse.eye_array(120), with_zeros
    for connectivity in *forms, partial(kneighbors_graph, n_neighbors=5):
        assert_array_equal(AGNES(connectivity=connectivity).fit(X).linkage_matrix_, expected)


def test_a_disconnected_graph_warns():
    with pytest.warns(UserWarning, match="connectivity has 120 connected components"):
        model = AGNES(connectivity=np.eye(120)).fit(X)
    assert_allclose(model.linkage_matrix_, scipy_linkage(X, "ward"), 1e-12)
    assert model.set_params(connectivity=None).fit(X).n_connected_components_ == 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"connectivity": np.eye(3)}, r"connectivity must have shape \(120, 120\)"),
        ({"connectivity": np.full((120, 120), np.nan)}, "connectivity contains NaN"),
        ({"connectivity": "knn"}, "connectivity is not valid"),
        ({"connectivity": np.eye(120), "metric": "precomputed"}, "with connectivity needs the rows"),
    ],
)
def test_invalid_graphs(parameters, message):
    with pytest.raises(ValueError, match=message):
        AGNES(**parameters).fit(X)


def test_too_many_components_are_refused():
    with pytest.raises(MemoryError, match="every two of its 200,000 components"):
        AGNES(connectivity=scipy.sparse.eye_array(200_000)).fit(np.zeros((200_000, 1)))


def test_scikit_learns_class_has_its_attributes():
    model = AgglomerativeClustering(110, connectivity=GRAPHS["grid"]).fit(X)
    assert (len(model.children_), len(model.linkage_matrix_), hasattr(model, "distances_")) == (
        10,
        119,
        False,
    )
    model.set_params(compute_full_tree=True, compute_distances=True).fit(X)
    assert len(model.children_) == len(model.distances_) == 119


def test_a_saved_model_keeps_its_graph(tmp_path):
    model = AGNES(connectivity=GRAPHS["disconnected"]).fit(X)
    gpuclust.save(model, tmp_path / "model")
    loaded = gpuclust.load(tmp_path / "model")
    assert loaded.n_connected_components_ == model.n_connected_components_ > 1
    assert_array_equal(loaded.cut(distance_threshold=1.5), model.cut(distance_threshold=1.5))
    assert_array_equal(loaded.fit(X).linkage_matrix_, model.linkage_matrix_)
