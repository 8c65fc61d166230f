import pickle

import numpy as np
import pytest
import scipy.sparse

import gpuclust
from gpuclust import AGNES, DBSCAN, DIANA, KMeans, count_neighbors, nearest_centers, pairwise_distances
from gpuclust._utils.validation import RowError
from tests.support.datasets import DTYPES, make_dataset

VALID_ROWS = np.array([[1.0, 2], [3, 1], [0.5, 1]])
CALLS = pytest.mark.parametrize(
    "call",
    [
        lambda X, **options: pairwise_distances(X, **options),
        lambda X, **options: nearest_centers(X, VALID_ROWS, **options),
        lambda X, **options: KMeans(1, **options).fit(X),
    ],
    ids=["pairwise", "nearest", "kmeans"],
)


@CALLS
@DTYPES
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_value_that_is_not_finite_is_named(backend, call, dtype, value, word):
    X = make_dataset("noise", 1100, 2, dtype)
    X[1099, 1] = value
    with pytest.raises(ValueError, match=f"X contains {word} in row 1099, column 1"):
        call(X, backend=backend)


@CALLS
@pytest.mark.parametrize(
    ("X", "metric", "message"),
    [
        ([[1, 2], [1e-90, 0]], "cosine", "row 1 has a length outside"),
        ([[1, 2], [1e200, 0]], "euclidean", "1e\\+200 in row 1, column 0.*rescale"),
        ([1, 2], "euclidean", "X is not valid.*2D"),
        (np.empty((0, 2)), "euclidean", "X is not valid.*0 sample"),
        ([["a", "b"]], "euclidean", "X is not valid"),
        (np.ma.masked_equal(VALID_ROWS, 3), "euclidean", "X has masked values"),
        (VALID_ROWS, "taxicab", "metric must be one of"),
    ],
)
def test_bad_rows(call, X, metric, message):
    with pytest.raises(ValueError, match=message):
        call(X, metric=metric)


@CALLS
def test_sparse_input_is_validated(call):
    with pytest.raises(ValueError, match="X contains NaN in row 1, column 1"):
        call(scipy.sparse.csr_array([[1, 0], [0, np.nan], [2, 2]]))


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[0, 0], [48.9, 2.3]], {"metric": "haversine"}, "row 1, column 0.*degrees"),
        ([[0, 0], [1.2, 103.8]], {"metric": "haversine"}, "row 1, column 1.*degrees"),
        ([[0, 0, 0]], {"metric": "haversine"}, "2 columns"),
        ([[1, 2, 3], [0.1, 0.1, 0.1]], {"metric": "correlation"}, "row 1 is constant"),
        (VALID_ROWS, {"metric": "minkowski", "p": 0.5}, "p must be"),
        (VALID_ROWS, {"p": 3}, "p applies only"),
        (VALID_ROWS, {"Y": [[1, 2, 3]]}, "X has 2 columns and Y has 3"),
        (VALID_ROWS, {"Y": [[1, np.nan]]}, "Y contains NaN in row 0"),
        (VALID_ROWS, {"metric": "precomputed"}, "a column for each of the 3 rows"),
        ([[0, -1], [1, 0]], {"metric": "precomputed"}, "row 0, column 1.*negative"),
    ],
)
def test_bad_distance_arguments(backend, X, options, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances(X, backend=backend, **options)


def test_the_poles_in_float32_are_accepted():
    poles = np.radians(np.float32([[90, 0], [-90, 360]]))
    assert pairwise_distances(poles, metric="haversine")[0, 1] == pytest.approx(np.pi)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_clusters": 0}, "n_clusters"),
        ({"n_clusters": 2.5}, "n_clusters"),
        ({"n_clusters": 4}, "n_samples=3 should be >= n_clusters=4"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": np.nan}, "tol"),
        ({"n_init": "many"}, "n_init"),
        ({"init": "best"}, "init must be"),
        ({"init": VALID_ROWS}, r"init must have shape.*\(2, 2\)"),
        ({"init": [[0, 0], [np.inf, 0]]}, "init contains infinity in row 1"),
        ({"metric": "manhattan"}, "'euclidean' or 'cosine'"),
        ({"algorithm": "full"}, "algorithm"),
        ({"backend": "gpu"}, "backend must be one of"),
    ],
)
def test_bad_kmeans_parameters(parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        KMeans(**{"n_clusters": 2} | parameters).fit(VALID_ROWS)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "row 1 has -1"),
        ([1, 1, np.nan], "row 2 has nan"),
        ([1], "1 entries for 3"),
        ([0, 0, 0], "zero"),
        (VALID_ROWS, "1-D"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        KMeans(2).fit(VALID_ROWS, sample_weight=weights)


@pytest.mark.parametrize("call", [pairwise_distances, KMeans(2).fit])
def test_a_distance_matrix_as_rows_warns(call):
    with pytest.warns(UserWarning, match="like a distance matrix"):
        call(pairwise_distances(VALID_ROWS))


def test_a_matrix_that_cannot_fit_raises_with_its_size():
    with pytest.raises(MemoryError, match=r"needs 100,000,000,000,000 bytes.*nearest_centers"):
        pairwise_distances(np.zeros((5_000_000, 1), np.float32), backend="cpu")


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("haversine", "in radians, at most pi"),
        ("hamming", "a fraction of the columns"),
        ("cosine", "at most 2"),
    ],
)
def test_a_threshold_beyond_every_distance_names_the_unit(metric, message):
    X, options = VALID_ROWS / 3, {"metric": metric, "backend": "reference"}
    calls = [
        DBSCAN(30, **options).fit,
        lambda X: count_neighbors(X, 30, **options),
        AGNES(None, linkage="single", distance_threshold=30, **options).fit,
        DIANA(None, distance_threshold=30, **options).fit,
        lambda X: AGNES(linkage="single", **options).fit(X).cut(distance_threshold=30),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"(eps|distance_threshold) is {message}"):
            call(X)
    assert count_neighbors(X, np.inf, **options).tolist() == [3, 3, 3]


def test_row_error_carries_its_index_in_the_whole_input(monkeypatch):
    monkeypatch.setattr("gpuclust._backends.reference.ReferenceBackend.get_chunk_bytes", lambda *_: 1000)
    X = np.ones((100, 2))
    X[73, 1] = np.nan
    with pytest.raises(RowError, match="NaN in row 73, column 1") as caught:
        gpuclust.nearest_centers(X, X[:2], backend="reference")
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (restored.row_index, str(restored)) == (73, str(caught.value))
