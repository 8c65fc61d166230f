"""Formats, validation, memory and saved models of sparse input."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuclust
from gpuclust import (
    AGNES,
    BIRCH,
    CLARANS,
    CLIQUE,
    DBSCAN,
    DIANA,
    HDBSCAN,
    PAM,
    KMeans,
    MiniBatchKMeans,
    metrics,
)
from gpuclust._utils.sparse import as_csr_matrix
from tests.sparse.datasets import METRICS, make_documents

DOCUMENTS = make_documents()


@pytest.mark.parametrize("layout", ["csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("dtype", [bool, np.int16, np.float64])
def test_every_format_and_dtype(layout, dtype):
    X = scipy.sparse.csr_matrix(DOCUMENTS * 9).astype(dtype).asformat(layout)
    assert_allclose(gpuclust.pairwise_distances(X), gpuclust.pairwise_distances(X.toarray()), 1e-12)


def test_unsorted_duplicate_and_zero_entries_are_not_modified():
    arrays = np.array([1.0, 2, 0, 3, 0, 4]), np.array([2, 0, 1, 2, 0, 1]), np.array([0, 4, 5, 6])
    X = scipy.sparse.csr_array(tuple(array.copy() for array in arrays), (3, 3))
    expected = gpuclust.pairwise_distances([[2, 0, 4], [0, 0, 0], [0, 4, 0]], metric="cosine")
    assert_array_equal(gpuclust.pairwise_distances(X, metric="cosine"), expected)
    for actual, original in zip((X.data, X.indices, X.indptr), arrays, strict=True):
        assert_array_equal(actual, original)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("metric", METRICS)
def test_a_matrix_without_stored_values(metric, backend):
    X = scipy.sparse.csr_array((6, 4))
    assert KMeans(2, metric=metric, backend=backend).fit(X).inertia_ == 0
    assert DBSCAN(metric=metric, backend=backend).fit_predict(X).tolist() == [0] * 6


def test_row_blocks_and_output_arrays():
    expected = gpuclust.pairwise_distances(DOCUMENTS)
    assert_array_equal(
        np.vstack([*gpuclust.pairwise_distances_chunked(DOCUMENTS, working_memory=0.01)]), expected
    )
    assert_array_equal(gpuclust.pairwise_distances(DOCUMENTS, out=np.empty((70, 70))), expected)


@pytest.mark.parametrize("metric", ["euclidean", pytest.param("cosine", marks=pytest.mark.thorough)])
def test_automatic_eps_and_choose_k_equal_the_dense_results(metric):
    X = scipy.sparse.csr_array(np.ceil(DOCUMENTS.toarray() * 6))
    assert gpuclust.suggest_eps(X, 3, metric) == gpuclust.suggest_eps(X.toarray(), 3, metric)
    actual, expected = (
        gpuclust.choose_k(rows, [2, 5], metric=metric, random_state=0) for rows in (X, X.toarray())
    )
    assert_array_equal(actual.labels, expected.labels)
    assert_allclose(list(actual.scores.values()), list(expected.scores.values()), 1e-10)


def test_other_libraries_and_callables_get_a_scipy_matrix():
    choice = gpuclust.choose_k(DOCUMENTS, [3], sklearn.cluster.KMeans(random_state=0))
    assert_array_equal(choice.labels, sklearn.cluster.KMeans(3, random_state=0).fit_predict(DOCUMENTS))
    model = KMeans(3, init=lambda X, k, random_state: X[:k].toarray(), n_init=1).fit(DOCUMENTS)
    assert_array_equal(model.labels_, KMeans(3, init=DOCUMENTS[:3]).fit_predict(DOCUMENTS))


def test_memory_is_proportional_to_the_stored_values():
    X = scipy.sparse.random_array((1500, 100_000), density=1e-4, format="csr", rng=0)

    def run_jobs(X):
        labels = KMeans(3, random_state=0, backend="cpu").fit(X).predict(X)
        DBSCAN(2, metric="cosine", backend="cpu").fit(X).predict(X)
        gpuclust.nearest_neighbors(X, 3, backend="cpu")
        metrics.silhouette_score(X, np.arange(len(labels)) % 3, backend="cpu")
        HDBSCAN(backend="cpu").fit(X).predict(X)
        MiniBatchKMeans(3, max_iter=1, random_state=0, backend="cpu").fit(X).partial_fit(X)
        metrics.sse(X, labels, backend="cpu")

    run_jobs(X[:9])  # compiles
    tracemalloc.start()
    run_jobs(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * X.shape[0] * X.shape[1] / 10


@pytest.mark.parametrize(
    "estimator",
    [
        *(cls(3, random_state=0) for cls in (PAM, CLARANS)),
        *(AGNES(3), DIANA(3), BIRCH(), CLIQUE(3, 0.2), DBSCAN(0.5, metric="manhattan")),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_other_estimators_and_metrics_densify_if_that_fits(estimator):
    X, estimator = DOCUMENTS[:, :4], clone(estimator).set_params(backend="reference")
    assert_array_equal(estimator.fit_predict(X), clone(estimator).fit_predict(X.toarray()))
    if hasattr(estimator, "predict"):
        assert_array_equal(estimator.predict(X), estimator.predict(X.toarray()))
    with pytest.raises(MemoryError, match=r"sparse 1,000,000 x 2,000,000 .* needs 16,000,000,000,000 bytes"):
        estimator.fit(scipy.sparse.eye_array(10**6, 2 * 10**6))


@pytest.mark.parametrize(
    "call",
    [
        lambda X: gpuclust.pairwise_distances(X, metric="precomputed"),
        lambda X: gpuclust.nearest_centers(X, None, "precomputed"),
        lambda X: metrics.silhouette_score(X, [0, 0, 1], metric="precomputed"),
        lambda X: gpuclust.choose_k(X, metric="precomputed"),
        AGNES(metric="precomputed", linkage="single").fit,
        DIANA(metric="precomputed").fit,
        PAM(2, metric="precomputed").fit,
        lambda X: PAM(2, metric="precomputed", backend="reference").fit(X.toarray()).predict(X),
    ],
)
def test_missing_distances_do_not_become_zeros(call):
    with pytest.raises(TypeError, match="needs every distance"):
        call(scipy.sparse.csr_array(1 - np.eye(3)))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("data", np.nan, "NaN in row 1, column 2"),
        ("data", 1e200, "1e\\+200 in row 1, column 2"),
        ("data", 1e-200, "row 1 has a length outside"),
        ("indices", 4, "indices must be from 0 to 3"),
        ("indices", -1, "indices must be from 0 to 3"),
        ("indptr", 3, "indptr must ascend"),
    ],
)
def test_invalid_entries_are_located(field, value, message):
    X = scipy.sparse.csr_array(np.eye(3, 4, 1))
    getattr(X, field)[1] = value
    with pytest.raises(ValueError, match=message):
        KMeans(2, metric="cosine").fit(X)


@pytest.mark.parametrize("X", [DOCUMENTS[:0], DOCUMENTS * 1j, scipy.sparse.coo_array(np.ones(3))])
def test_invalid_shapes_and_dtypes(X):
    with pytest.raises(ValueError, match="X must be a non-empty 2-D array of real numbers"):
        KMeans(1).fit(X)


@pytest.mark.parametrize(
    "estimator",
    [
        KMeans(3, metric="cosine", random_state=0),
        DBSCAN(0.6, metric="cosine"),
        DBSCAN(0.1, min_samples=50),
        HDBSCAN(3),
        MiniBatchKMeans(3, random_state=0),
    ],
)
def test_saved_models(estimator, tmp_path):
    gpuclust.save(model := clone(estimator).set_params(backend="cpu").fit(DOCUMENTS), tmp_path / "model")
    loaded = gpuclust.load(tmp_path / "model")
    for X in DOCUMENTS, DOCUMENTS.toarray():
        assert_array_equal(loaded.predict(X), model.labels_)
    if isinstance(model, DBSCAN):
        assert_array_equal(loaded.components_.toarray(), model.components_.toarray())


def test_describe_clusters_equals_the_dense_description():
    labels, weights = np.arange(70) % 4 - 1, np.arange(70) % 5
    actual, expected = (
        gpuclust.describe_clusters(X, labels, sample_weight=weights) for X in (DOCUMENTS, DOCUMENTS.toarray())
    )
    assert_allclose(actual.effects, expected.effects, atol=1e-12)
    assert_allclose(actual.centers, expected.centers, atol=1e-15)


@pytest.mark.parametrize("has_duplicates", [False, True])
def test_the_rank_sort_equals_scipys(has_duplicates, monkeypatch):
    monkeypatch.setattr("gpuclust._utils.sparse.MIN_VALUES_FOR_RANK_SORT", 32)
    rng = np.random.default_rng(0)
    rows = [rng.choice(99, length, has_duplicates) for length in (70, 0, 1, 32, 33, 5)]
    arrays = rng.random(141), np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    X = scipy.sparse.csr_array(arrays, (6, 99))
    actual = as_csr_matrix(X, "X")
    X.sum_duplicates()
    assert_array_equal(actual.columns, X.indices)
    assert_array_equal(actual.data, X.data)


def test_unsorted_rows_are_sorted_before_any_backend_is_loaded(tmp_path):
    script = """
import numpy as np, scipy.sparse
from gpuclust._utils.sparse import MIN_VALUES_FOR_RANK_SORT as size, as_csr_matrix
matrix = scipy.sparse.csr_array((np.ones(size), np.tile([1, 0], size // 2), np.arange(0, size + 1, 2)))
assert as_csr_matrix(matrix, "X").columns[:2].tolist() == [0, 1]
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True
    )
