import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree

from gpuclust import count_neighbors, k_distances, suggest_eps
from gpuclust_kernels.neighbors import cpu_quantize
from tests.support.datasets import (
    DATASET_KINDS,
    DTYPES,
    EACH_BACKEND,
    EACH_TARGET,
    METRICS,
    choose_radius,
    compute_exact_matrix,
    make_dataset,
)


def check_against_exact_matrix(X, backend, metric="euclidean", p=None, ranks=(6,)):
    D = compute_exact_matrix(X, metric, p)
    for k in ranks:
        actual = k_distances(X, k, metric, p=p, backend=backend)
        assert actual.dtype == np.float64
        assert_allclose(
            actual, np.sort(D)[:, k - 1], rtol=1e-14 if metric in ("minkowski", "haversine") else 0
        )
        eps = choose_radius(D, k, metric)
        assert_array_equal(count_neighbors(X, eps, metric, p=p, backend=backend), (eps >= D).sum(axis=1))


@EACH_BACKEND
@METRICS
@pytest.mark.sweep
def test_every_metric(backend, metric, p):
    for kind in ["noise", "tenths"]:
        check_against_exact_matrix(make_dataset(kind, 141, 3, np.float32, metric), backend, metric, p)


@pytest.mark.simd_variant("blobs", "euclidean", np.float32)
@DTYPES
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev"])
@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.sweep
def test_ill_conditioned_data_on_the_cpu(kind, metric, dtype):
    for seed, n_features in enumerate([1, 2, 9, 70]):
        n_rows = np.random.default_rng(seed).integers(200, 700)
        check_against_exact_matrix(
            make_dataset(kind, n_rows, n_features, dtype, metric, seed),
            "cpu",
            metric,
            ranks=(1, 2, 40, n_rows // 2, n_rows),
        )


@pytest.mark.skipif(not cpu_quantize.HAS_INT16_DOT, reason="the processor has no 16-bit dot products")
@pytest.mark.parametrize("max_radius_fraction", [0, np.inf], ids=["products", "differences"])
def test_quantized_rows_decide_distances_at_the_radius(monkeypatch, max_radius_fraction):
    steps, round_tree = [], cpu_quantize._round_tree
    monkeypatch.setattr(cpu_quantize, "_round_tree", lambda *args: steps.append(args[2]) or round_tree(*args))
    monkeypatch.setattr(cpu_quantize, "MAX_RADIUS_FRACTION", max_radius_fraction)
    X = make_dataset("noise", 300, 65, np.float32)
    X[:2] = [[2], [-2]]  # the pair whose squared distance is nearest to overflowing int32
    D = compute_exact_matrix(X)
    for eps in [*np.sort(D[5])[[3, 150]], D.max(), np.nextafter(D.max(), 0), 2 * D.max()]:
        assert_array_equal(count_neighbors(X, eps, backend="cpu"), (eps >= D).sum(axis=1))
    assert len(steps) == 5


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "n_features", "dtype"),
    [
        ("blobs", 2, np.float32),
        pytest.param("lattice", 40, np.float32, marks=pytest.mark.thorough),
        pytest.param("outliers", 9, np.float64, marks=pytest.mark.thorough),
        pytest.param("far from the origin", 9, np.float64, marks=pytest.mark.thorough),
    ],
)
def test_ill_conditioned_data_on_cuda(device, kind, n_features, dtype):
    check_against_exact_matrix(make_dataset(kind, 300, n_features, dtype), "cuda", ranks=(5, 100))


@EACH_TARGET
@pytest.mark.parametrize("n_rows", [1, 2, 32, 33, 64, 65])
def test_sizes_around_a_leaf(backend, n_rows):
    check_against_exact_matrix(make_dataset("noise", n_rows, 2, np.float32), backend, ranks=(1, n_rows))


def test_agrees_with_scipy_across_threads_and_batches(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "7")
    monkeypatch.setattr("gpuclust._neighbors.knn.HEAP_BYTES", 2**19)
    X = make_dataset("blobs", 50_001, 3, np.float64)
    tree = cKDTree(X)
    assert_allclose(k_distances(X, 9), tree.query(X, [9])[0][:, 0], rtol=1e-14)
    assert_array_equal(count_neighbors(X, 0.4), tree.query_ball_point(X, 0.4, return_length=True))


@pytest.mark.parametrize("eps", [0, 1, np.inf])
def test_equal_rows_take_linear_time(eps):
    X = np.ones((1_000_000, 2), np.float32)
    assert (count_neighbors(X, eps) == len(X)).all()
    assert not k_distances(X, 5).any()


@EACH_BACKEND
def test_precomputed_distances(backend):
    X = make_dataset("lattice", 150, 4, np.float64)
    D = compute_exact_matrix(X)
    sparse = scipy.sparse.coo_array((D[D <= 1], np.nonzero(D <= 1)), D.shape)
    for precomputed in (D, sparse):
        assert_array_equal(
            count_neighbors(precomputed, 1, "precomputed", backend=backend), count_neighbors(X, 1)
        )
    for k in (1, 2, 12):
        expected = k_distances(X, k)
        assert_array_equal(k_distances(D, k, "precomputed", backend=backend), expected)
        assert_array_equal(
            k_distances(sparse, k, "precomputed", backend=backend), np.where(expected <= 1, expected, np.inf)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: count_neighbors(X, -1), "eps must be"),
        (lambda X: count_neighbors(X, np.nan), "eps must be"),
        (lambda X: k_distances(X, 0), "k == 0"),
        (lambda X: k_distances(X, 4), "k == 4, must be <= 3"),
        (lambda X: suggest_eps(X, 0), "min_samples"),
        (lambda X: count_neighbors(X, 1, "precomputed"), "must be square"),
        (
            lambda X: count_neighbors(scipy.sparse.csr_array([[0, 1], [-2, 0]]), 1, "precomputed"),
            "row 1, column 0",
        ),
        (lambda X: suggest_eps(scipy.sparse.csr_array((3, 3)), 2, "precomputed"), "No row of X stores"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.eye(3, 2))
