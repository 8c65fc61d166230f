"""Sparse rows on every backend give the results of the same rows, dense, on the reference backend."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuclust
from gpuclust import DBSCAN, HDBSCAN, KMeans, MiniBatchKMeans, metrics
from tests.sparse.datasets import METRICS, make_adversarial_rows, make_documents

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
EACH_METRIC = pytest.mark.parametrize("metric", METRICS)
DOCUMENTS = make_documents()


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request, monkeypatch):
    """Sparse rows have one path on each backend. Small sizes give it several segments and blocks."""
    if request.param == "cuda":
        request.getfixturevalue("device")
    if request.param != "reference":
        monkeypatch.setattr(f"gpuclust_kernels.sparse.{request.param}_teams.SEGMENT_ROWS", 48)
        monkeypatch.setattr("gpuclust._distances.sparse.MAX_BLOCK_BYTES", 2**14)
    return request.param


def assert_same_distances(X, metric, backend):
    actual = gpuclust.pairwise_distances(X, metric=metric, backend=backend)
    expected = gpuclust.pairwise_distances(X.toarray(), metric=metric, backend="reference")
    assert actual.dtype == X.dtype
    assert_allclose(actual, expected, 1e-12 if X.dtype == np.float64 else 1e-6)
    assert_array_equal(actual, actual.T)


def assert_same_neighbors(X, metric, backend):
    actual = gpuclust.nearest_neighbors(X, 5, metric=metric, backend=backend)
    assert_array_equal(actual, gpuclust.nearest_neighbors(X.toarray(), 5, metric=metric, backend="reference"))


def assert_same_kmeans(X, n_clusters, metric, backend, weights=None, **parameters):
    actual, expected = (
        KMeans(n_clusters, metric=metric, random_state=0, backend=name, **parameters).fit(rows, None, weights)
        for rows, name in [(X, backend), (X.toarray(), "reference")]
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert (actual.n_iter_, actual.inertia_) == (expected.n_iter_, pytest.approx(expected.inertia_, 1e-12, 0))
    return actual, expected


def assert_same_dbscan(X, metric, backend, quantile, weights=None):
    """`eps` is one of the distances, so that some pairs are exactly on the boundary."""
    distances = gpuclust.k_distances(X.toarray(), 4, metric, backend="reference")
    eps = np.quantile(distances, quantile, method="lower")
    actual, expected = (
        DBSCAN(eps, min_samples=4, metric=metric, backend=name).fit(rows, None, weights)
        for rows, name in [(X, backend), (X.toarray(), "reference")]
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.components_.toarray(), expected.components_)
    assert_array_equal(actual.predict(X[:9]), expected.predict(X[:9].toarray()))


def assert_same_hdbscan(X, metric, backend, weights=None):
    actual, expected = (
        HDBSCAN(3, metric=metric, store_centers="both", backend=name).fit(rows, None, weights)
        for rows, name in [(X, backend), (X.toarray(), "reference")]
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.linkage_matrix_[:, 2], expected.linkage_matrix_[:, 2])
    assert_array_equal(actual.medoids_, expected.medoids_)
    assert_allclose(actual.centroids_, expected.centroids_, 1e-12, 1e-12 * abs(X).max())
    assert_array_equal(actual.predict(X[:9]), expected.predict(X[:9].toarray()))


def assert_same_minibatch(X, metric, backend):
    estimator = MiniBatchKMeans(4, batch_size=30, max_iter=1, metric=metric, random_state=0)
    actual, expected = (
        clone(estimator).set_params(backend=name).fit(rows).partial_fit(rows[:6], None, np.arange(6) / 3)
        for rows, name in [(X, backend), (X.toarray(), "reference")]
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)


@EACH_METRIC
def test_distances_and_neighbors(backend, metric):
    assert_same_distances(DOCUMENTS, metric, backend)
    assert_same_neighbors(DOCUMENTS, metric, backend)


@EACH_METRIC
def test_one_operand_may_be_dense(backend, metric):
    X, Y = DOCUMENTS[:12], DOCUMENTS[30:41]
    expected = gpuclust.pairwise_distances(X.toarray(), Y.toarray(), metric, backend="reference")
    for first, second in (X, Y), (X.toarray(), Y), (X, Y.toarray()):
        assert_allclose(gpuclust.pairwise_distances(first, second, metric, backend=backend), expected, 1e-12)
        indices, _ = gpuclust.nearest_neighbors(first, 3, second, metric, backend=backend)
        assert_array_equal(indices, expected.argsort(kind="stable")[:, :3])
    labels, distances = gpuclust.nearest_centers(X, Y, metric, backend=backend)
    assert_array_equal(labels, expected.argmin(axis=1))
    assert_allclose(distances, expected.min(axis=1), 1e-12)


@EACH_METRIC
def test_kmeans_with_two_panels_of_centers(backend, metric):
    centers = DOCUMENTS[:35].toarray()  # with duplicates, so some clusters start empty
    assert_same_kmeans(DOCUMENTS, 35, metric, backend, init=centers, max_iter=2)


@EACH_METRIC
def test_weighted_kmeans_plus_plus_and_inference(backend, metric):
    """A CUDA kernel with a thread for each row runs two full blocks and a ragged one."""
    X, weights = make_documents(270), np.arange(270) % 4 / 3
    actual, expected = assert_same_kmeans(X, 4, metric, backend, weights, max_iter=2)
    X = make_documents(9, seed=1)
    assert_array_equal(actual.predict(X), expected.predict(X.toarray()))
    assert_allclose(actual.transform(X), expected.transform(X.toarray()), 1e-12)
    assert actual.score(X) == pytest.approx(expected.score(X.toarray()), 1e-12)


@EACH_METRIC
@pytest.mark.parametrize("k", [2, 7, 13, 70])
def test_each_panel_width_with_dense_initial_centers_on_the_cpu(metric, k):
    """Most columns are stored by no row, so only the initial centers put them in a cluster's support."""
    centers = np.random.default_rng(k).normal(size=(k, 333)) / 100
    assert_same_kmeans(make_documents(90, 333), k, metric, "cpu", init=centers, max_iter=6)


def test_kmeans_plus_plus_breaks_ties_as_on_dense_rows(backend):
    """Disjoint unit rows have equal gains, up to the rounding of the dense definition."""
    values = np.random.default_rng(0).random((12, 3))
    X = scipy.sparse.block_diag(
        [scipy.sparse.coo_array([row / np.linalg.norm(row)]) for row in values], "csr"
    )
    assert_same_kmeans(X, 6, "euclidean", backend, max_iter=1)


@EACH_METRIC
@pytest.mark.parametrize("max_cached_edges", [0, 64])
def test_dbscan(backend, metric, max_cached_edges, monkeypatch):
    monkeypatch.setattr("gpuclust._neighbors.sparse.MAX_CACHED_EDGES_PER_ROW", max_cached_edges)
    assert_same_dbscan(DOCUMENTS, metric, backend, 0.4, np.arange(70) % 3 if max_cached_edges else None)


@EACH_METRIC
def test_hdbscan(backend, metric):
    assert_same_hdbscan(DOCUMENTS, metric, backend, np.arange(70) % 3 if metric == "cosine" else None)


@EACH_METRIC
def test_minibatch_kmeans(backend, metric):
    assert_same_minibatch(DOCUMENTS, metric, backend)


@EACH_METRIC
def test_refined_kmeans_on_the_cpu(metric):
    assert_same_kmeans(DOCUMENTS, 6, metric, "cpu", refine=True)


@EACH_METRIC
def test_silhouette(backend, metric):
    labels = np.append(np.arange(69) % 4 - 1, 9)
    actual = metrics.silhouette_samples(DOCUMENTS, labels, metric=metric, backend=backend)
    expected = metrics.silhouette_samples(DOCUMENTS.toarray(), labels, metric=metric, backend="reference")
    assert_allclose(actual, expected, atol=1e-12)


def test_criteria_on_means(backend):
    labels = np.arange(70) % 4 - 1
    for criterion in metrics.sse, metrics.calinski_harabasz_score, metrics.scatter_matrices:
        expected = criterion(DOCUMENTS.toarray(), labels, backend="reference")
        assert_allclose(criterion(DOCUMENTS, labels, backend=backend), expected, 1e-11, 1e-14)


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.thorough)], ids=["quick", "thorough"]
)
@EACH_METRIC
def test_adversarial_rows_on_the_cpu(metric, seeds):
    for seed in seeds:
        X = make_adversarial_rows(seed)
        assert_same_distances(X, metric, "cpu")
        assert_same_neighbors(X, metric, "cpu")
        assert_same_kmeans(X, 1 + seed % X.shape[0], metric, "cpu", max_iter=5)
        assert_same_dbscan(X, metric, "cpu", 0.5)
        assert_same_hdbscan(X, metric, "cpu")
        assert_same_minibatch(X, metric, "cpu")


@pytest.mark.parametrize("scale", [1e-200, 1e-150, 1e130])
def test_extreme_magnitudes_on_the_cpu(scale):
    assert_same_neighbors(DOCUMENTS * scale, "euclidean", "cpu")
    assert_same_kmeans(DOCUMENTS * scale, 5, "euclidean", "cpu")


@pytest.mark.cuda
def test_cupy_sparse_input_stays_on_the_device(device):
    import cupy
    import cupyx.scipy.sparse

    X = cupyx.scipy.sparse.csr_matrix(DOCUMENTS[:20])
    for estimator in KMeans(3, random_state=0), DBSCAN(0.5, min_samples=2):
        expected = estimator.set_params(backend="reference").fit_predict(DOCUMENTS[:20].toarray())
        model = estimator.set_params(backend=None).fit(X)
        assert (model.backend_, type(model.labels_)) == ("cuda", cupy.ndarray)
        assert_array_equal(model.labels_.get(), expected)
        assert_array_equal(model.predict(X).get(), expected)
    assert isinstance(model.components_, cupyx.scipy.sparse.csr_matrix)
    assert_array_equal(model.set_params(backend="cpu").fit_predict(X).get(), expected)


@EACH_METRIC
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_margins_skip_no_row_that_changes_cluster(metric, dtype):
    """Many iterations with small shifts, so that most rows are skipped."""
    X = make_documents(3000, 12, dtype)
    actual, _ = assert_same_kmeans(X + X[::-1] / 3, 18, metric, "cpu", tol=0)
    assert actual.n_iter_ > 10
