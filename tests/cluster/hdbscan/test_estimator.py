"""HDBSCAN against its definition and scikit-learn, and the features that scikit-learn lacks."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, squareform
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuclust import DBSCAN, HDBSCAN, load, save
from gpuclust._cluster.hierarchy.dendrogram import relabel_by_first_row
from tests.cluster.hdbscan import naive
from tests.support.datasets import DATASET_KINDS, compute_exact_matrix, make_dataset, measure_peak_bytes

HOST_BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])


def make_varied_blobs(n_rows, seed=0):
    return make_blobs(n_rows, centers=6, cluster_std=[0.2, 0.3, 0.5, 0.8, 1, 1.5], random_state=seed)[0]


def make_grid_rows(n_rows, seed=0):
    """Integer rows, with duplicates and ties at every level."""
    return np.round(make_varied_blobs(n_rows, seed) * 1.5)


def assert_same_partition(actual, expected):
    assert_array_equal(actual < 0, expected < 0)
    assert_array_equal(relabel_by_first_row(actual + 1), relabel_by_first_row(expected + 1))


def assert_same_results(model, expected, rows=slice(None), expected_rows=slice(None)):
    assert_same_partition(model.labels_[rows], expected.labels_[expected_rows])
    for name in ("probabilities_", "outlier_scores_"):
        assert_array_equal(getattr(model, name)[rows], getattr(expected, name)[expected_rows], err_msg=name)


def assert_equals_definition(model, distances):
    parameters = model.min_cluster_size, model.min_samples, model.cluster_selection_method, model.alpha
    labels, probabilities, scores = naive.run_hdbscan(distances, *parameters, model.cluster_selection_epsilon)
    assert_array_equal(model.labels_, labels, strict=True)
    assert_array_equal(model.probabilities_, probabilities)
    assert_array_equal(model.outlier_scores_, scores)
    levels = naive.compute_join_levels(distances, model.min_samples, model.alpha)
    assert_array_equal(hierarchy.cophenet(model.linkage_matrix_), squareform(levels, checks=False))


@HOST_BACKENDS
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_equals_the_definition(backend, kind):
    rng = np.random.default_rng(len(kind))
    for width, method, alpha in [(1, "eom", 1.0), (3, "leaf", 1.0), (2, "eom", 1.3)]:
        X = make_dataset(kind, 70, width, np.float64, seed=width)
        size, min_samples = int(rng.integers(2, 7)), int(rng.integers(1, 7))
        model = HDBSCAN(size, min_samples, alpha=alpha, cluster_selection_method=method, backend=backend)
        assert_equals_definition(model.fit(X), compute_exact_matrix(X))


@HOST_BACKENDS
@pytest.mark.parametrize("min_samples", [1, 3, 6, 40])
def test_lattices_equal_the_definition(backend, min_samples):
    lattice = np.indices((6, 6)).reshape(2, -1).T
    for X in (np.vstack([lattice, lattice + 7, lattice * 2 - 12, [[30, 30]]]), make_grid_rows(150)):
        assert_equals_definition(HDBSCAN(4, min_samples, backend=backend).fit(X), compute_exact_matrix(X))


@HOST_BACKENDS
@pytest.mark.parametrize("method", ["eom", "leaf"])
def test_epsilon_undoes_the_splits_below_it(backend, method):
    X, cluster_counts = make_varied_blobs(120), []
    for epsilon in (0, 0.45, 1.1, 2.5):
        model = HDBSCAN(3, 3, epsilon, cluster_selection_method=method, backend=backend).fit(X)
        assert_equals_definition(model, compute_exact_matrix(X))
        cluster_counts.append(model.n_clusters_)
    assert cluster_counts[0] > cluster_counts[2] > cluster_counts[3]
    model = model.recut(cluster_selection_epsilon=50, allow_single_cluster=True)
    assert (model.labels_ == 0).all()
    assert model.predict([[0, 0], [500, 0]]).tolist() == [0, -1]


@pytest.mark.parametrize("make_rows", [make_varied_blobs, make_grid_rows])
def test_result_is_independent_of_row_order_and_thread_count(make_rows, monkeypatch):
    X = make_rows(20_000) + (np.arange(20_000) % 40 * 30)[:, None]
    expected = HDBSCAN(backend="cpu").fit(X)
    assert expected.n_clusters_ >= 40
    for n_threads in (1, 3):
        monkeypatch.setenv("GPUCLUST_NUM_THREADS", str(n_threads))
        order = np.random.default_rng(n_threads).permutation(len(X))
        assert_same_results(HDBSCAN(backend="cpu").fit(X[order]), expected, expected_rows=order)
        model = HDBSCAN(backend="cpu").fit(X)
        assert_array_equal(model.labels_, expected.labels_)
        assert_array_equal(model.linkage_matrix_, expected.linkage_matrix_)


def test_row_that_ties_two_clusters_together_belongs_to_neither():
    X = np.array([0, 1, 2, 3, 8, 13, 14, 15, 16])[:, None]
    assert HDBSCAN(3, 2).fit_predict(X).tolist() == [0, 0, 0, 0, -1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"cluster_selection_method": "leaf"},
        {"max_cluster_size": 40},
        {"allow_single_cluster": True},
        {"allow_single_cluster": True, "max_cluster_size": 100},
        {"alpha": 0.7, "store_centers": "both"},
    ],
    ids=str,
)
def test_equals_scikit_learn_without_ties(parameters):
    """With min_samples=2 and alpha of at most 1, mutual reachability is the distance, with no ties."""
    for X in (make_varied_blobs(300), np.random.default_rng(0).normal(size=(300, 2))):
        model = HDBSCAN(8, 2, **parameters).fit(X)
        expected = sklearn.cluster.HDBSCAN(8, 2, copy=True, **parameters).fit(X)
        assert_same_partition(model.labels_, expected.labels_)
        assert_allclose(model.probabilities_, expected.probabilities_, rtol=1e-12)
        if "store_centers" in parameters:
            order = [expected.labels_[model.labels_ == label][0] for label in range(model.n_clusters_)]
            assert_allclose(model.centroids_, expected.centroids_[order], rtol=1e-12)
            assert_array_equal(model.medoids_, expected.medoids_[order])


@pytest.mark.parametrize("seed", range(4))
def test_only_ties_differ_from_scikit_learn(seed):
    X = make_varied_blobs(500, seed)
    model, expected = HDBSCAN(15).fit(X), sklearn.cluster.HDBSCAN(15, copy=True).fit(X)
    expected_matrix = np.array(expected._single_linkage_tree_.tolist())
    assert_allclose(
        hierarchy.cophenet(model.linkage_matrix_), hierarchy.cophenet(expected_matrix), rtol=1e-12
    )
    members = model.labels_ >= 0
    assert_same_partition(model.labels_[members], expected.labels_[members])
    # scikit-learn gives a row that leaves at the very level of a split to either side.
    tree, differing = model.condensed_tree_, ~members & (expected.labels_ >= 0)
    assert np.isin(tree.row_distances[differing], tree.birth_distances).all()


def test_parameters_and_defaults_are_scikit_learn_s():
    expected = sklearn.cluster.HDBSCAN(copy=True).get_params()
    assert expected.items() <= HDBSCAN().get_params().items()


@HOST_BACKENDS
def test_dbscan_clustering_labels_the_core_rows_of_dbscan(backend):
    X = make_varied_blobs(300)
    model, dbscan = HDBSCAN(backend=backend).fit(X), DBSCAN(0.4).fit(X)
    peer = sklearn.cluster.HDBSCAN(copy=True).fit(X)
    for size in (1, 2, 20, 400):
        assert_same_partition(model.dbscan_clustering(0.4, size), peer.dbscan_clustering(0.4, size))
    labels = model.dbscan_clustering(0.4, 2)
    assert np.isin(np.flatnonzero(labels >= 0), dbscan.core_sample_indices_).all()
    assert_same_partition(labels[labels >= 0], dbscan.labels_[labels >= 0])


@HOST_BACKENDS
@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize(("min_samples", "max_weight"), [(1, 9), (5, 4), (5, 12), (90, 3)])
def test_integer_weights_equal_repeated_rows(backend, metric, min_samples, max_weight):
    X, weights = make_varied_blobs(120), np.random.default_rng(0).integers(max_weight, size=120)
    rows = np.repeat(np.arange(120), weights)
    expected = HDBSCAN(6, min_samples, backend=backend).fit(X[rows])
    data = X if metric == "euclidean" else compute_exact_matrix(X)
    model = HDBSCAN(6, min_samples, metric=metric, backend=backend).fit(data, sample_weight=weights)
    assert_same_results(model, expected, rows)
    assert_array_equal(model.predict(data), model.labels_)
    assert_same_partition(model.labels_, expected.predict(X))


def test_fractional_weights_need_more_neighbors():
    X = make_varied_blobs(300)
    assert_same_results(HDBSCAN(2).fit(X, sample_weight=0.1), HDBSCAN(20).fit(X))
    weights = np.where(X[:, 0] > 0, 1 / 64, 1)
    expected = HDBSCAN(192).fit(X, sample_weight=64 * weights)
    assert_same_results(HDBSCAN(3).fit(X, sample_weight=weights), expected)


def test_weighted_centers_equal_those_of_repeated_rows():
    X, weights = make_varied_blobs(200), np.random.default_rng(0).integers(4, size=200)
    weights[:60] += 1
    model = HDBSCAN(20, store_centers="both").fit(X, sample_weight=weights)
    expected = HDBSCAN(20, store_centers="both").fit(np.repeat(X, weights, axis=0))
    assert_allclose(model.centroids_, expected.centroids_, rtol=1e-12)
    assert_array_equal(model.medoids_, expected.medoids_)


@HOST_BACKENDS
@pytest.mark.parametrize("parameters", [{}, {"alpha": 1.3}, {"allow_single_cluster": True}], ids=str)
def test_predict_equals_a_fit_with_zero_weights(backend, parameters):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2)) if "allow_single_cluster" in parameters else make_varied_blobs(200)
    queries = X[:150] + rng.normal(size=(150, 2))
    model = HDBSCAN(10, backend=backend, **parameters)
    expected = model.fit_predict(np.vstack([X, queries]), sample_weight=np.arange(350) < 200)
    assert_array_equal(model.fit(X).predict(np.vstack([X, queries])), expected, strict=True)
    assert expected[200:].min() == -1 < expected[200:].max()


def test_model_keeps_its_own_copy_of_the_rows():
    X = make_varied_blobs(200)
    queries, model = X.copy(), HDBSCAN().fit(X)
    X[:] = 0
    assert_array_equal(model.predict(queries), model.labels_)


@HOST_BACKENDS
def test_precomputed_forms_equal_the_rows(backend):
    X = make_grid_rows(150)
    expected, distances = HDBSCAN(backend=backend).fit(X), compute_exact_matrix(X)
    rows, columns = np.triu_indices(150, 1)
    one_sided = scipy.sparse.csr_array((distances[rows, columns], (rows, columns)), (150, 150))
    for data in (distances, one_sided):
        model = HDBSCAN(metric="precomputed", backend=backend).fit(data)
        assert_same_results(model, expected)
        assert_array_equal(model.linkage_matrix_, expected.linkage_matrix_)
        assert_array_equal(model.predict(cdist(X + 0.3, X)), expected.predict(X + 0.3))


@HOST_BACKENDS
def test_unreachable_pairs_join_at_infinity(backend):
    distances = compute_exact_matrix(make_varied_blobs(120))
    distances[distances > 1.2] = np.inf
    labels, probabilities, _ = naive.run_hdbscan(distances, 5, 5)
    rows, columns = np.nonzero(distances < np.inf)
    for data in (distances, scipy.sparse.csr_array((distances[rows, columns], (rows, columns)))):
        model = HDBSCAN(metric="precomputed", backend=backend).fit(data)
        assert_array_equal(model.labels_, labels)
        assert_array_equal(model.probabilities_, probabilities)
        assert_array_equal(model.predict(data), labels)
        assert model.linkage_matrix_[-1, 2] == np.inf


def test_recut_equals_a_new_fit_and_leaves_the_model_unchanged():
    X = make_varied_blobs(400)
    model = HDBSCAN(store_centers="centroid").fit(X)
    labels = model.labels_.copy()
    for size, parameters in [(40, {}), (3, {"cluster_selection_method": "leaf", "store_centers": None})]:
        recut = model.recut(size, **parameters)
        expected = HDBSCAN(size, 5, **{"store_centers": "centroid"} | parameters).fit(X)
        assert recut.get_params() == expected.get_params()
        assert vars(recut).keys() == vars(expected).keys()
        assert_same_results(recut, expected)
        assert_array_equal(recut.predict(X + 0.2), expected.predict(X + 0.2))
    assert_array_equal(model.labels_, labels)
    assert model.min_cluster_size == 5
    with pytest.raises(ValueError, match=r"recut can set only .* got min_samples"):
        model.recut(min_samples=3)


def test_condensed_tree_describes_the_labels():
    model = HDBSCAN(10).fit(make_varied_blobs(400))
    tree = model.condensed_tree_
    selected = np.flatnonzero(tree.labels >= 0)
    assert_array_equal(tree.sizes[selected], np.bincount(model.labels_ + 1)[tree.labels[selected] + 1])
    assert_array_equal(tree.birth_distances[:-1], tree.death_distances[tree.parents[:-1]])
    assert hierarchy.is_valid_linkage(model.linkage_matrix_)


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_saved_model_predicts_and_recuts(tmp_path, metric):
    X = make_varied_blobs(100)
    data = X if metric == "euclidean" else compute_exact_matrix(X)
    model = HDBSCAN(metric=metric).fit(data, sample_weight=np.arange(100) % 7)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_same_results(loaded, model)
    assert_same_results(loaded.recut(30), model.recut(30))
    assert_array_equal(loaded.predict(data), model.labels_)
    assert_array_equal(loaded.linkage_matrix_, model.linkage_matrix_)


@HOST_BACKENDS
def test_degenerate_inputs(backend):
    assert HDBSCAN(2, backend=backend).fit_predict([[0], [1]]).tolist() == [-1, -1]
    assert (HDBSCAN(backend=backend).fit_predict(np.ones((9, 2))) == -1).all()
    model = HDBSCAN(allow_single_cluster=True, store_centers="both", backend=backend).fit(np.ones((9, 2)))
    assert model.labels_.tolist() == [0] * 9
    assert model.probabilities_.tolist() == [1] * 9
    assert model.centroids_.tolist() == model.medoids_.tolist() == [[1, 1]]
    model = model.recut(10)
    assert (model.n_clusters_, model.centroids_.shape, model.medoids_.shape) == (0, (0, 2), (0, 2))
    assert model.predict([[1, 1]]).tolist() == [-1]


def test_many_duplicates_take_linear_memory():
    X = np.eye(4)[np.arange(120_000) % 4]
    assert_array_equal(HDBSCAN(backend="cpu").fit_predict(X), np.arange(120_000) % 4)
    assert measure_peak_bytes(lambda: HDBSCAN(backend="cpu").fit(X)) < X.nbytes + 200 * len(X)


def test_memory_is_independent_of_a_large_min_samples(monkeypatch):
    monkeypatch.setattr("gpuclust._neighbors.knn.HEAP_BYTES", 2**17)
    X = make_varied_blobs(4000)
    peaks = [measure_peak_bytes(lambda k=k: HDBSCAN(k, backend="cpu").fit(X)) for k in (100, 300)]
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"min_cluster_size": 1}, "min_cluster_size"),
        ({"min_samples": 0}, "min_samples"),
        ({"min_samples": 21}, r"min_samples \(21\) must be at most the number of rows"),
        ({"max_cluster_size": 0}, "max_cluster_size"),
        ({"alpha": 0}, "alpha"),
        ({"cluster_selection_epsilon": -1}, "cluster_selection_epsilon"),
        ({"cluster_selection_epsilon": 30, "metric": "haversine"}, "radians"),
        ({"cluster_selection_method": "best"}, "cluster_selection_method must be one of 'eom', 'leaf'"),
        ({"store_centers": "mean"}, "store_centers"),
        ({"store_centers": "both", "metric": "precomputed"}, "store_centers needs rows"),
        ({"metric_params": {"w": 1}}, "metric_params can hold only 'p'"),
        ({"metric": "precomputed"}, "square"),
    ],
    ids=str,
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        HDBSCAN(**parameters).fit(np.random.default_rng(0).random((20, 2)))


def test_invalid_input_is_named_and_leaves_the_model_unchanged():
    X = make_varied_blobs(20)
    with pytest.raises(NotFittedError):
        HDBSCAN().recut(3)
    model = HDBSCAN().fit(X)
    for data, weights, message in [
        (X[:1], None, "n_samples=1"),
        (np.where(np.arange(20)[:, None] == 7, np.nan, X), None, "NaN in row 7"),
        (X, 0.2, "at most the sum of sample_weight, 4"),
        (X, 1e300, "sample_weight must sum to less than"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(data, sample_weight=weights)
    assert_array_equal(model.predict(X), model.labels_)
    with pytest.raises(ValueError, match="symmetric"):
        HDBSCAN(metric="precomputed").fit(cdist(X, X) + np.eye(20, k=1))


@parametrize_with_checks(
    [HDBSCAN(backend="reference")],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "the check shuffles rows, which renumbers clusters"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
