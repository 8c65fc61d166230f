import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_array_equal
from sklearn.neighbors import radius_neighbors_graph
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuclust import DBSCAN, k_distances, pairwise_distances, suggest_eps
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


def assert_same_fit(model, expected):
    assert_array_equal(model.labels_, expected.labels_)
    assert_array_equal(model.core_sample_indices_, expected.core_sample_indices_)


def check_against_scikit_learn(X, backend, min_samples, metric="euclidean", p=None, weights=None, rank=None):
    """Compare with scikit-learn on exact distances, with pairs that lie exactly at eps."""
    D = compute_exact_matrix(X, metric, p)
    eps = choose_radius(D, rank or min_samples, metric)
    expected = sklearn.cluster.DBSCAN(max(eps, 5e-324), min_samples=min_samples, metric="precomputed")
    model = DBSCAN(eps, min_samples=min_samples, metric=metric, p=p, backend=backend).fit(
        X, sample_weight=weights
    )
    assert model.backend_ == backend
    assert_same_fit(model, expected.fit(D, sample_weight=weights))


@pytest.mark.parametrize("seed", range(12))
def test_gives_scikit_learns_labels_on_ordinary_data(seed):
    rng = np.random.default_rng(seed)
    n_features, min_samples = rng.choice([2, 3, 5, 8, 16, 48]), rng.integers(1, 40)
    X = make_dataset(rng.choice(["blobs", "noise"]), 3000, n_features, np.float64, seed=seed)
    eps = 1.001 * np.quantile(k_distances(X, max(2, min_samples)), rng.uniform(0.1, 0.9))
    model, expected = (kind(eps, min_samples=min_samples).fit(X) for kind in (DBSCAN, sklearn.cluster.DBSCAN))
    assert_same_fit(model, expected)
    assert_array_equal(model.components_, expected.components_)


@EACH_BACKEND
@METRICS
@pytest.mark.sweep
def test_every_metric(backend, metric, p):
    for kind in ["noise", "tenths"]:
        check_against_scikit_learn(make_dataset(kind, 173, 3, np.float32, metric), backend, 4, metric, p)


@pytest.mark.simd_variant("blobs", "euclidean", np.float32)
@DTYPES
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.sweep
def test_ill_conditioned_data_on_the_cpu(kind, metric, dtype):
    for seed, n_features in enumerate([1, 2, 5, 9, 70]):
        rng = np.random.default_rng([seed, len(kind)])
        n_rows, min_samples = rng.integers([200, 2], [900, 60 if seed % 2 else 6])
        X = make_dataset(kind, n_rows, n_features, dtype, metric, seed)
        check_against_scikit_learn(X, "cpu", min_samples, metric)
        check_against_scikit_learn(X, "cpu", min_samples, metric, weights=rng.integers(0, 9, n_rows) / 4)
        check_against_scikit_learn(X, "cpu", 1, metric, rank=2)


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "n_features"), [("blobs", 2), ("noise", 2), ("lattice", 5), ("blobs", 40)])
def test_ill_conditioned_data_on_cuda(device, kind, n_features):
    X = make_dataset(kind, 600, n_features, np.float32)
    check_against_scikit_learn(X, "cuda", 5)
    check_against_scikit_learn(X, "cuda", 40, weights=np.arange(600) % 5 / 2)


def test_rows_reordered_for_the_cache_during_the_build(monkeypatch):
    monkeypatch.setattr("gpuclust._neighbors.cpu_ordering.MAX_CACHED_BYTES", 0)
    monkeypatch.setattr("gpuclust._neighbors.cpu_ordering.CACHED_RUN_BYTES", 1024)
    check_against_scikit_learn(make_dataset("blobs", 700, 2, np.float32), "cpu", 5)


def test_every_thread_count_gives_the_same_labels(monkeypatch):
    X = make_dataset("blobs", 60_000, 2, np.float32)
    expected = sklearn.cluster.DBSCAN(0.03, min_samples=4).fit(X)
    for threads in "127":
        monkeypatch.setenv("GPUCLUST_NUM_THREADS", threads)
        assert_same_fit(DBSCAN(0.03, min_samples=4, backend="cpu").fit(X), expected)


@EACH_BACKEND
@pytest.mark.parametrize("padding", [0, 40], ids=["low_dim", "high_dim"])
def test_no_cancellation(backend, padding):
    X = np.pad(
        np.float32([[500000, 500000], [500000, 500001], [500000, 500006]]),
        [(0, 0), (0, padding)],
        constant_values=500000,
    )
    assert DBSCAN(2, min_samples=1, backend=backend).fit_predict(X).tolist() == [0, 0, 1]


@EACH_BACKEND
def test_a_neighbor_may_lie_exactly_at_eps(backend):
    X = np.float32([[0, 0], [3, 4], [6, 8]])
    assert DBSCAN(5, min_samples=2, backend=backend).fit_predict(X).tolist() == [0, 0, 0]
    assert DBSCAN(4.999, min_samples=2, backend=backend).fit_predict(X).tolist() == [-1, -1, -1]


@EACH_TARGET
def test_a_rows_own_k_distance_makes_it_core(backend):
    X = make_dataset("noise", 70, 3, np.float32)
    for row, eps in enumerate(k_distances(X, 4, backend=backend)[:4]):
        assert row in DBSCAN(eps, min_samples=4, backend=backend).fit(X).core_sample_indices_
        assert (
            row
            not in DBSCAN(np.nextafter(eps, 0), min_samples=4, backend=backend).fit(X).core_sample_indices_
        )


@EACH_BACKEND
def test_a_border_row_joins_the_lowest_cluster_not_the_nearest(backend):
    X = np.float32([19, 21, 22, 23, 9, -2, -3, -4, 0])[:, None]
    assert DBSCAN(10, min_samples=4, backend=backend).fit_predict(X).tolist() == [0] * 5 + [1] * 4


def _fit_and_measure_memory(X, eps):
    DBSCAN(eps).fit(X[:5000])
    tracemalloc.start()
    labels = DBSCAN(eps).fit_predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return labels, peak


@pytest.mark.parametrize("spread", [1, 0], ids=["unit square", "equal rows"])
def test_everything_within_eps_takes_linear_memory(spread):
    X = spread * np.random.default_rng(0).random((100_000, 2))
    labels, peak = _fit_and_measure_memory(X, 2)
    assert not labels.any()
    assert peak < 80 * len(X)
    assert peak < 1.3 * _fit_and_measure_memory(X, 1e-9)[1]


@EACH_BACKEND
def test_fractional_weights_reach_a_whole_number(backend):
    X = np.zeros((10, 1), np.float32)
    assert not DBSCAN(min_samples=1, backend=backend).fit_predict(X, sample_weight=[0.1] * 10).any()
    assert DBSCAN(min_samples=1, backend=backend).fit_predict(X, sample_weight=[0.099999] * 10).all()


@EACH_BACKEND
@pytest.mark.parametrize("weights", [None, np.arange(200) % 3])
def test_precomputed_distances(backend, weights):
    X = make_dataset("blobs", 200, 2, np.float64)
    X[1] = X[0]
    expected = DBSCAN(0.5).fit(X, sample_weight=weights)
    sparse = radius_neighbors_graph(X, 0.8, mode="distance")
    stored = sparse.copy()
    for D, query_distances in [
        (pairwise_distances(X),) * 2,
        (sparse, radius_neighbors_graph(X, 0.8, mode="distance", include_self=True)),
    ]:
        model = DBSCAN(0.5, metric="precomputed", backend=backend).fit(D, sample_weight=weights)
        assert_same_fit(model, expected)
        assert_array_equal(model.predict(query_distances[50:]), expected.labels_[50:])
    assert_array_equal(sparse.indices, stored.indices)


@EACH_BACKEND
def test_an_asymmetric_sparse_entry_links_both_rows(backend):
    D = scipy.sparse.coo_array(([1, 1, 1, 1], ([0, 1, 2, 3], [4, 0, 5, 2])), (7, 7))
    assert DBSCAN(1, min_samples=2, metric="precomputed", backend=backend).fit_predict(D).tolist() == [
        0,
        0,
        1,
        1,
        0,
        1,
        -1,
    ]


@EACH_BACKEND
@pytest.mark.parametrize(("n_features", "eps"), [(2, 0.4), (20, 4.6)])
def test_predict_returns_the_lowest_label_within_eps(backend, n_features, eps):
    X = make_dataset("blobs", 500, n_features, np.float32)
    model = pickle.loads(pickle.dumps(DBSCAN(eps, backend=backend).fit(X[:350])))
    within = pairwise_distances(X.astype(float), model.components_.astype(float), backend="reference") <= eps
    labels = model.labels_[model.core_sample_indices_]
    expected = [min(labels[row], default=-1) for row in within]
    assert len(set(expected[350:])) > 3
    assert_array_equal(model.predict(X), expected)
    assert_array_equal(expected[:350], model.labels_)


def test_predict_with_other_types_far_rows_and_no_clusters():
    X = make_dataset("blobs", 300, 10, np.float32)
    model = DBSCAN(3.5).fit(X)
    assert_array_equal(model.predict(np.vstack([X, np.full(10, 1e100)])), [*model.labels_, -1])
    assert DBSCAN(1e-9).fit(X).predict(X[:2]).tolist() == [-1, -1]


def test_auto_takes_the_suggested_eps():
    X = make_dataset("blobs", 500, 2, np.float64)
    model = DBSCAN("auto", min_samples=7).fit(X)
    assert model.eps_ == suggest_eps(X, 7)
    assert_same_fit(model, DBSCAN(model.eps_, min_samples=7).fit(X))


def test_p_in_metric_params():
    X = make_dataset("blobs", 200, 3, np.float64)
    assert_same_fit(
        DBSCAN(1, metric="minkowski", metric_params={"p": 1}).fit(X),
        DBSCAN(1, metric="manhattan", p=7).fit(X),
    )
    with pytest.raises(ValueError, match="metric_params can hold only 'p'"):
        DBSCAN(metric_params={"w": 1}).fit(X)


@pytest.mark.cuda
def test_a_device_array_gives_device_arrays(device):
    import cupy

    X = make_dataset("blobs", 150, 2, np.float32)
    expected, model = DBSCAN(0.6).fit(X), DBSCAN(0.6).fit(cupy.asarray(X))
    assert model.backend_ == "cuda"
    assert_array_equal(model.labels_.get(), expected.labels_)
    assert_array_equal(model.components_.get(), expected.components_)
    assert_array_equal(model.predict(X), expected.labels_)


@parametrize_with_checks([DBSCAN()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("max_cache_bytes", [0, 2**27])
@pytest.mark.parametrize("kind", ["noise", "blobs", "lattice"])
def test_wide_rows_with_and_without_the_pair_cache(monkeypatch, kind, max_cache_bytes):
    """Seven threads share the cache, and early exits leave its entries partly known."""
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "7")
    monkeypatch.setattr("gpuclust._neighbors.cpu_radius.MAX_CACHE_BYTES", max_cache_bytes)
    X = make_dataset(kind, 777, 48, np.float32)
    for min_samples, rank in [(2, 2), (10, 8), (10, 40)]:
        check_against_scikit_learn(X, "cpu", min_samples, rank=rank)
    eps = choose_radius(compute_exact_matrix(X), 8, "euclidean")
    actual, expected = (DBSCAN(eps, backend=name).fit(X[:500]).predict(X) for name in ("cpu", "reference"))
    assert_array_equal(actual, expected)
