import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

from gpuclust import nearest_centers, pairwise_distances
from gpuclust._distances import cpu
from tests.support import naive
from tests.support.datasets import (
    DATASET_KINDS,
    DTYPES,
    EACH_BACKEND,
    METRICS,
    assert_distances,
    make_dataset,
)


@METRICS
@DTYPES
@pytest.mark.parametrize("kind", ["noise", "tenths", "far from the origin"])
def test_reference_is_the_direct_formula(metric, p, dtype, kind):
    X = make_dataset(kind, 30, 19, dtype, metric)
    expected = naive.compute_distance_matrix(X[:20], X[20:], metric, p)
    actual = pairwise_distances(X[:20], X[20:], metric, p=p, backend="reference")
    if metric in ("minkowski", "haversine"):
        assert_distances(actual, expected, metric)
    else:
        assert_array_equal(actual, expected.astype(dtype))


@METRICS
def test_agrees_with_scipy_and_scikit_learn(metric, p):
    X = make_dataset("noise", 50, 7, np.float64, metric)
    if metric == "haversine":
        expected = haversine_distances(X)
    else:
        expected = cdist(X, X, metric.replace("manhattan", "cityblock"), **({"p": p} if p else {}))
    assert_allclose(pairwise_distances(X, metric=metric, p=p), expected, rtol=1e-12, atol=1e-14)


@EACH_BACKEND
@METRICS
@DTYPES
@pytest.mark.sweep(
    "sqeuclidean", "manhattan", "chebyshev", "cosine", "correlation", "hamming", "haversine", "minkowski"
)
def test_matrix_is_accurate_symmetric_and_zero_between_equal_rows(backend, metric, p, dtype):
    X = make_dataset("noise", 141, 5, dtype, metric)
    X[-1] = X[3]
    actual = pairwise_distances(X, metric=metric, p=p, backend=backend)
    assert actual.dtype == dtype
    assert_distances(actual, pairwise_distances(X, metric=metric, p=p, backend="reference"), metric)
    assert_array_equal(actual, actual.T)
    assert not actual.diagonal().any()
    assert actual[-1, 3] == 0


@pytest.mark.simd_variant("euclidean", np.float32)
@pytest.mark.simd_variant("minkowski", 1.5, np.float64)
@METRICS
@DTYPES
def test_ill_conditioned_data_on_the_cpu(metric, p, dtype):
    for seed, kind in enumerate(DATASET_KINDS):
        n_rows, n_features = np.random.default_rng(seed).integers([40, 2], [90, 300])
        X = make_dataset(kind, n_rows, n_features, dtype, metric, seed)
        for Y in (None, X[::-3]):
            expected = pairwise_distances(X, Y, metric, p=p, backend="reference")
            assert_distances(pairwise_distances(X, Y, metric, p=p, backend="cpu"), expected, metric)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.parametrize(("metric", "n_features"), [("euclidean", 131), ("chebyshev", 131), ("haversine", 2)])
@pytest.mark.sweep("chebyshev")
def test_ill_conditioned_data_on_cuda(device, kind, metric, n_features):
    X = make_dataset(kind, 70, n_features, np.float32, metric)
    expected = pairwise_distances(X, X[:35], metric, backend="reference")
    assert_distances(pairwise_distances(X, X[:35], metric, backend="cuda"), expected, metric)


@EACH_BACKEND
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 20000), (np.float64, 1e9)])
def test_no_cancellation(backend, dtype, offset):
    X = np.array([[0], [offset], [offset + 1]], dtype)
    assert pairwise_distances(X, backend=backend)[1, 2] == 1


@EACH_BACKEND
def test_float32_does_not_overflow(backend):
    actual = pairwise_distances(np.float32([[0], [1e20], [3e20]]), backend=backend)
    assert_allclose(actual[1], [1e20, 0, 2e20], rtol=1e-6)


@EACH_BACKEND
@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_minkowski_of_high_order_stays_in_range(backend, scale):
    actual = pairwise_distances([[0, 0]], [[scale, scale]], "minkowski", p=200, backend=backend)
    assert_allclose(actual, [[scale * 2 ** (1 / 200)]], rtol=1e-12)


@pytest.mark.parametrize("n_features", [4096, 50_000])
@pytest.mark.parametrize("metric", ["sqeuclidean", "manhattan"])
def test_long_float32_sums_of_equal_terms(metric, n_features):
    X = np.repeat(np.linspace(0.1, 0.9, 9, dtype=np.float32)[:, None], n_features, axis=1)
    assert_distances(
        pairwise_distances(X, metric=metric), cdist(X, X, metric.replace("manhattan", "cityblock")), metric
    )


@pytest.mark.parametrize("n_features", [40, 4096])
def test_cosine_from_products_is_symmetric_and_resolves_close_rows(n_features):
    X = make_dataset("noise", 101, n_features, np.float32)
    X[50:55], X[60] = X[:5], -X[7]
    X[70:75] = X[10:15] + 1e-3 * X[20:25]
    X[80:] = np.abs(X[80:, :1]) + np.float32(0.1) * (np.arange(n_features) < np.arange(21)[:, None])
    actual = pairwise_distances(X, metric="cosine", backend="cpu")
    expected = pairwise_distances(X, metric="cosine", backend="reference")
    assert_distances(actual, expected, "cosine")
    assert_array_equal(actual, actual.T)
    assert_array_equal(actual, pairwise_distances(X, X.copy(), "cosine", backend="cpu"))
    assert not actual.diagonal().any()
    assert not actual[50:55].diagonal().any()
    assert_allclose(actual[70:75, 10:].diagonal(), expected[70:75, 10:].diagonal(), rtol=1e-3)
    assert actual.max() <= 2


@EACH_BACKEND
def test_mixed_types_give_float64(backend):
    X, Y = make_dataset("noise", 20, 3, np.float32), make_dataset("noise", 40, 3, np.float64, seed=1)
    assert_allclose(pairwise_distances(X, Y, backend=backend), cdist(X, Y), rtol=1e-12)
    assert_allclose(pairwise_distances(Y, X, backend=backend), cdist(Y, X), rtol=1e-12)


def test_threads_share_a_mirrored_matrix(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "7")
    X = make_dataset("noise", 1001, 200, np.float32)
    assert_array_equal(pairwise_distances(X), pairwise_distances(X, X.copy()))


@pytest.mark.parametrize(
    ("alias", "p", "name"),
    [
        ("cityblock", None, "manhattan"),
        ("L2", None, "euclidean"),
        ("cheby", None, "chebyshev"),
        ("minkowski", None, "euclidean"),
        ("minkowski", 1, "manhattan"),
        ("minkowski", np.inf, "chebyshev"),
    ],
)
def test_aliases(alias, p, name):
    X = make_dataset("noise", 9, 4, np.float64)
    assert_array_equal(pairwise_distances(X, metric=alias, p=p), pairwise_distances(X, metric=name))


@EACH_BACKEND
def test_precomputed(backend):
    D = np.array([[0.0, 2], [3, 3]])
    assert_array_equal(pairwise_distances(D, metric="precomputed", backend=backend), D)
    assert_array_equal(nearest_centers(D, None, "precomputed", backend=backend), [[0, 0], [0, 3]])


@pytest.fixture
def product_calls(monkeypatch):
    """Make every Euclidean matrix use products, and return a list with an entry for each that did."""
    for quantity in ("ROWS", "BYTES", "PRODUCTS"):
        monkeypatch.setattr(cpu, f"MIN_{quantity}_FOR_CENTERING", 0)
    calls = []
    monkeypatch.setattr(cpu, "_estimate_short_fraction", lambda *args: calls.append(args) or 0)
    return calls


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        ("euclidean", np.float32),
        pytest.param("euclidean", np.float64, marks=pytest.mark.thorough),
        pytest.param("sqeuclidean", np.float32, marks=pytest.mark.thorough),
    ],
)
def test_euclidean_from_products_is_accurate_at_every_scale(product_calls, metric, dtype):
    rng = np.random.default_rng(0)
    inputs = [
        make_dataset(kind, *rng.integers([70, 32], [150, 300]), dtype, metric, seed)
        for seed, kind in enumerate(DATASET_KINDS)
    ]
    scales = np.geomspace(1e-8, 1, 45)[:, None]
    close_rows = rng.normal(size=4096) + scales * rng.normal(size=(45, 4096))
    equal_terms = np.repeat(np.linspace(0.1, 0.9, 50)[:, None], 4096, axis=1)
    for X in [*inputs, np.vstack([close_rows, -close_rows]).astype(dtype), equal_terms.astype(dtype)]:
        actual = pairwise_distances(X, metric=metric, backend="cpu")
        expected = pairwise_distances(X, metric=metric, backend="reference")
        assert_distances(actual, expected, metric)
        assert_array_equal(actual, actual.T)
        assert_array_equal(actual == 0, expected == 0)
        assert_distances(pairwise_distances(X, X[::-3], metric, backend="cpu"), expected[:, ::-3], metric)
    assert len(product_calls) == 2 * (len(inputs) + 2)


def test_products_of_integers_are_exact(product_calls):
    X = np.random.default_rng(0).integers(1000, 1010, (90, 70)).astype(np.float32)
    assert_array_equal(pairwise_distances(X, backend="cpu"), np.sqrt(np.float32(cdist(X, X, "sqeuclidean"))))
    assert product_calls


@pytest.mark.parametrize(("cluster_spacing", "expected"), [(0, True), (100, False)])
def test_products_are_chosen_unless_many_pairs_are_close(monkeypatch, cluster_spacing, expected):
    X = make_dataset("noise", 400, 256, np.float32)
    X[::2] += cluster_spacing
    choices = []
    monkeypatch.setattr(cpu.cpu_pairwise, "fill_distances", lambda *args, products: choices.append(products))
    pairwise_distances(X, backend="cpu")
    assert [products is not None for products in choices] == [expected]


@pytest.mark.parametrize("n_others", [1, 2, 3, 4])
def test_narrow_tile_gives_the_same_distances(monkeypatch, n_others):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "3")
    monkeypatch.setattr("gpuclust_kernels.runtime.cpu.threads.MIN_RANGE_NS", 1)
    X = make_dataset("noise", 1003, 131, np.float32)
    expected = pairwise_distances(X, X[:40], backend="cpu")[:, :n_others]
    assert_array_equal(pairwise_distances(X, X[:n_others], backend="cpu"), expected)
    monkeypatch.setattr(cpu.cpu_pairwise, "MIN_VALUES_FOR_NARROW_TILE", 0)
    assert_array_equal(pairwise_distances(X, X[:n_others], backend="cpu"), expected)
