import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree

from gpuclust import nearest_neighbors, pairwise_distances
from gpuclust_kernels.neighbors import cpu_quantize
from tests.support import naive
from tests.support.datasets import (
    DATASET_KINDS,
    DTYPES,
    EACH_BACKEND,
    EACH_TARGET,
    METRICS,
    compute_exact_matrix,
    make_dataset,
)


def check_neighbors(X, Y, backend, k_values, metric="euclidean", p=None):
    others = X if Y is None else Y
    matrix = pairwise_distances(X.astype(float), others.astype(float), metric, p=p, backend="reference")
    tolerance = 1e-14 if metric in ("minkowski", "haversine") else 0
    for k in k_values:
        indices, distances = nearest_neighbors(X, k, Y, metric, p=p, backend=backend)
        assert (indices.dtype, distances.dtype) == (np.int64, np.float64)
        assert_allclose(distances, np.sort(matrix)[:, :k], rtol=tolerance)
        assert_allclose(distances, np.take_along_axis(matrix, indices, axis=1), rtol=tolerance)
        if tolerance == 0:
            assert_array_equal(indices, matrix.argsort(kind="stable")[:, :k])


@EACH_BACKEND
def test_agrees_with_sorting_in_plain_python(backend):
    X, Y = make_dataset("lattice", 40, 3, np.float32), make_dataset("lattice", 70, 3, np.float32, seed=1)
    indices, distances = nearest_neighbors(X, 9, Y, backend=backend)
    for row, row_indices, row_distances in zip(X.tolist(), indices, distances, strict=True):
        pairs = sorted(
            (naive.compute_distance(row, other, "euclidean"), j) for j, other in enumerate(Y.tolist())
        )
        assert list(zip(row_distances, row_indices, strict=True)) == pairs[:9]


@EACH_BACKEND
@METRICS
@pytest.mark.thorough
def test_every_metric(backend, metric, p):
    for kind in ["noise", "tenths"]:
        X = make_dataset(kind, 141, 3, np.float32, metric)
        check_neighbors(X, None, backend, [6], metric, p)
        check_neighbors(X[:50], X[30:], backend, [6], metric, p)


@DTYPES
@pytest.mark.parametrize("metric", ["euclidean", pytest.param("cosine", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.sweep
def test_ill_conditioned_data_in_the_cpu_tree(monkeypatch, kind, metric, dtype):
    monkeypatch.setattr("gpuclust._neighbors.cpu_knn.MAX_K_FOR_SCAN", 0)
    for seed, n_features in enumerate([1, 2, 9, 70]):
        X = make_dataset(
            kind, np.random.default_rng(seed).integers(260, 500), n_features, dtype, metric, seed
        )
        check_neighbors(X, None, "cpu", [1, 7, len(X)], metric)
        check_neighbors(X[:90], X[60:], "cpu", [2, 40], metric)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "n_features"),
    [("duplicates", 3), ("subnormal", 3), pytest.param("lattice", 9, marks=pytest.mark.thorough)],
)
def test_ill_conditioned_data_on_cuda(device, kind, n_features):
    check_neighbors(make_dataset(kind, 200, n_features, np.float32), None, "cuda", [1, 35])


@EACH_TARGET
@pytest.mark.parametrize(("n_queries", "n_rows"), [(1, 1), (1, 65), (33, 32), (65, 2)])
def test_sizes_around_a_leaf(backend, n_queries, n_rows):
    X = make_dataset("noise", n_queries, 3, np.float32)
    Y = make_dataset("noise", n_rows, 3, np.float32, seed=1)
    check_neighbors(X, Y, backend, [1, n_rows])


@pytest.mark.thorough
@pytest.mark.parametrize("n_features", [3, 40])
def test_mixed_precision_and_queries_far_from_the_rows(n_features):
    X = make_dataset("noise", 80, n_features, np.float64)
    Y = make_dataset("blobs", 300, n_features, np.float32)
    for offset in (0, 1e3, 1e9):
        check_neighbors(X + offset, Y, "cpu", [5])
        check_neighbors(Y, X + offset, "cpu", [5])


@pytest.mark.skipif(not cpu_quantize.HAS_INT16_DOT, reason="the processor has no 16-bit dot products")
def test_quantized_rows_resolve_distances_finer_than_their_step(monkeypatch):
    monkeypatch.setattr("gpuclust._neighbors.cpu_knn.MAX_K_FOR_SCAN", 0)
    monkeypatch.setattr("gpuclust._neighbors.knn.MAX_COLUMN_BYTES_PER_NEIGHBOR", 0)
    steps, round_tree = [], cpu_quantize._round_tree
    monkeypatch.setattr(cpu_quantize, "_round_tree", lambda *args: steps.append(args[2]) or round_tree(*args))
    centers = make_dataset("noise", 100, 48, np.float32)
    X = centers.repeat(5, axis=0) + 1e-5 * make_dataset("noise", 500, 48, np.float32, seed=1)
    check_neighbors(X, None, "cpu", [3, 8])
    check_neighbors(centers, X, "cpu", [3])
    assert len(steps) == 4
    assert min(steps) > 1e-4


def test_agrees_with_scipy_across_threads_and_batches(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "7")
    monkeypatch.setattr("gpuclust._neighbors.knn.HEAP_BYTES", 2**19)
    X, Y = make_dataset("blobs", 20_001, 3, np.float32), make_dataset("blobs", 50_001, 3, np.float32, seed=1)
    expected_distances, expected_indices = cKDTree(Y).query(X, 9)
    indices, distances = nearest_neighbors(X, 9, Y)
    assert_allclose(distances, expected_distances, rtol=1e-14)
    assert_array_equal(indices, expected_indices)


def test_equal_rows_take_linear_time():
    """Comparing every tied pair would take minutes."""
    indices, distances = nearest_neighbors(np.ones((300_000, 2), np.float32), 3)
    assert (indices == [0, 1, 2]).all()
    assert not distances.any()


@EACH_BACKEND
@DTYPES
def test_precomputed_distances(backend, dtype):
    matrix = (compute_exact_matrix(make_dataset("lattice", 60, 4, np.float64), "manhattan") * 1e-42).astype(
        dtype
    )
    expected_indices, expected_distances = matrix.argsort(kind="stable")[:, :7], np.sort(matrix)[:, :7]
    is_stored = matrix < 1.5e-42
    sparse = scipy.sparse.coo_array((matrix[is_stored], np.nonzero(is_stored)), matrix.shape).tocsr()
    is_missing = expected_distances > 1.5e-42
    assert is_missing.any()
    for rows, Y in [(slice(None), None), (slice(5, 30), np.empty((60, 4)))]:
        indices, distances = nearest_neighbors(matrix[rows], 7, Y, "precomputed", backend=backend)
        assert_array_equal(indices, expected_indices[rows])
        assert_array_equal(distances, expected_distances[rows])
        indices, distances = nearest_neighbors(sparse[rows], 7, Y, "precomputed", backend=backend)
        assert_array_equal(indices, np.where(is_missing, -1, expected_indices)[rows])
        assert_array_equal(distances, np.where(is_missing, np.inf, expected_distances)[rows])


@pytest.mark.cuda
def test_either_input_on_the_device_gives_device_arrays(device):
    import cupy

    X = make_dataset("noise", 40, 3, np.float32)
    for result in nearest_neighbors(X, 2, cupy.asarray(X)) + nearest_neighbors(cupy.asarray(X), 2, X):
        assert isinstance(result, cupy.ndarray)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ValueError, "k == 0"),
        ({"k": 1.5}, TypeError, "k must be an instance of int"),
        ({"k": 4}, ValueError, "k=4 exceeds the number of rows of X, 3"),
        ({"k": 2, "Y": [[0, 0]]}, ValueError, "k=2 exceeds the number of rows of Y, 1"),
        ({"k": 1, "Y": [[0]]}, ValueError, "X has 2 columns and Y has 1"),
        ({"k": 1, "Y": [[0, np.nan]]}, ValueError, "Y contains NaN in row 0, column 1"),
        ({"k": 1, "metric": "correlation"}, ValueError, "In X, row . is constant"),
        ({"k": 1, "metric": "precomputed"}, ValueError, "must be square"),
        ({"k": 1, "Y": [[0]], "metric": "precomputed"}, ValueError, "each of the 1 rows of Y; it has 2"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nearest_neighbors(np.eye(3, 2), **arguments)


def test_a_result_that_cannot_fit_is_rejected_before_the_search():
    with pytest.raises(MemoryError, match="needs 16,000,"):
        nearest_neighbors(np.zeros((1_000_000, 1), np.float32), 1_000_000)
