import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuclust import KMeans, pairwise_distances
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.kmeans.dispatch import make_seeding
from tests.conftest import CPU_PATHS
from tests.support import naive
from tests.support.datasets import DATASET_KINDS, DTYPES, make_dataset

FEW_DISTINCT_ROWS = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def assert_same_fit(model, expected):
    assert_array_equal(model.labels_, expected.labels_)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert model.n_iter_ == expected.n_iter_
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-12, abs=0)


def assert_backend_parity(X, backend, weights=None, **parameters):
    model = KMeans(backend=backend, **parameters).fit(X, sample_weight=weights)
    assert model.backend_ == backend
    assert_same_fit(model, KMeans(backend="reference", **parameters).fit(X, sample_weight=weights))


@DTYPES
def test_is_lloyds_algorithm(backend, dtype):
    X, weights = make_dataset("blobs", 150, 3, dtype), np.random.default_rng(0).integers(1, 9, 150) / 7
    centers, labels = naive.run_lloyd(X, X[:7], weights, 4)
    model = KMeans(7, init=X[:7], max_iter=4, tol=0, backend=backend).fit(X, sample_weight=weights)
    assert model.cluster_centers_.dtype == dtype
    assert_allclose(model.cluster_centers_, centers, rtol=4 * np.finfo(dtype).eps, atol=1e-15)
    assert_array_equal(model.labels_, labels)
    assert model.inertia_ == pytest.approx(
        naive.compute_distance_matrix(X, model.cluster_centers_, "sqeuclidean").min(axis=1) @ weights
    )


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("seed", range(4))
def test_gives_scikit_learns_result_for_the_same_seed(init, seed):
    X = make_dataset("blobs", 2000, 6, np.float64, seed=seed)
    actual, expected = (
        estimator_class(20, init=init, n_init=2, random_state=seed).fit(X)
        for estimator_class in (KMeans, sklearn.cluster.KMeans)
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-10)
    assert_allclose(actual.transform(X), expected.transform(X), atol=1e-6)
    assert (actual.n_iter_, actual.score(X)) == (expected.n_iter_, pytest.approx(expected.score(X)))


@pytest.mark.simd_variant("blobs", "euclidean", np.float32)
@pytest.mark.simd_variant("lattice", "euclidean", np.float32)
@FEW_DISTINCT_ROWS
@DTYPES
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.sweep("cosine")
def test_backends_agree_to_the_bit(compiled, kind, metric, dtype):
    seed = list(DATASET_KINDS).index(kind)
    rng = np.random.default_rng(seed)
    limits = ([300, 3, 2], [330, 7, 9]) if compiled == "cuda" else ([300, 2, 2], [900, 40, 70])
    n_rows, n_features, k = rng.integers(*limits)
    weights = rng.integers(0, 4, n_rows) / 3 if seed % 2 else None
    X, iterations = make_dataset(kind, n_rows, n_features, dtype, seed=seed), 5 if compiled == "cuda" else 30
    assert_backend_parity(
        X, compiled, weights, n_clusters=k, metric=metric, max_iter=iterations, random_state=seed
    )


def test_bounds_hold_over_a_long_run(compiled):
    X = make_dataset("noise", 700, 2, np.float32)
    assert_backend_parity(X, compiled, n_clusters=70, init=X[:70] / 20, tol=0, max_iter=40)


@pytest.mark.parametrize(
    ("kind", "n_features", "k"),
    [("noise", 64, 260), ("blobs", 20, 50), ("far clumps", 64, 260), ("noise", 2, 600)],
)
def test_large_job_at_every_thread_count(monkeypatch, kind, n_features, k):
    X = make_dataset(kind, 4000, n_features, np.float32)
    expected = KMeans(k, max_iter=5, random_state=0, backend="reference").fit(X)
    for threads in "127":
        monkeypatch.setenv("GPUCLUST_NUM_THREADS", threads)
        assert_same_fit(KMeans(k, max_iter=5, random_state=0, backend="cpu").fit(X), expected)


def test_sums_and_sorting_span_threads_and_blocks(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "7")
    assert_backend_parity(
        make_dataset("blobs", 150_001, 3, np.float64), "cpu", n_clusters=30, max_iter=4, random_state=0
    )


def test_labels_are_the_argmin_against_the_published_centers(backend):
    X = make_dataset("far from the origin", 400, 4, np.float32)
    model = KMeans(9, max_iter=3, random_state=0, backend=backend).fit(X)
    assert_array_equal(model.labels_, naive.compute_distance_matrix(X, model.cluster_centers_).argmin(axis=1))
    assert_array_equal(model.predict(X), model.labels_)
    assert model.score(X) == pytest.approx(-model.inertia_, rel=1e-12)


@DTYPES
def test_outlier_does_not_reduce_the_precision_of_other_centers(backend, dtype):
    X = np.array([[1e-9], [3e-9], [1], [2], [1e30]], dtype)
    model = KMeans(3, init=X[[0, 2, 4]], backend=backend).fit(X)
    assert_allclose(model.cluster_centers_, [[2e-9], [1.5], [1e30]], rtol=1e-6)


@pytest.mark.parametrize("values", [(0, 7), (0.1, 0.7)])
def test_more_clusters_than_distinct_rows(backend, values):
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        model = KMeans(4, tol=0, random_state=0, backend=backend).fit(np.repeat(values, 3)[:, None])
    assert model.n_iter_ <= (1 if values == (0, 7) else 3)
    assert model.inertia_ <= (0 if values == (0, 7) else 1e-30)
    assert np.isfinite(model.cluster_centers_).all()


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_row_without_weight_is_never_a_center(backend, init):
    for seed in range(10):
        model = KMeans(2, init=init, n_init=1, random_state=seed, backend=backend)
        assert sorted(model.fit([[0], [4], [1000]], sample_weight=[1, 1, 0]).cluster_centers_[:, 0]) == [0, 4]


def test_an_empty_cluster_takes_the_farthest_row_that_has_weight(backend):
    X, init = [[0], [1], [2], [10], [500]], [[1], [-900]]
    model = KMeans(2, init=init, backend=backend).fit(X, sample_weight=[1, 1, 1, 1, 0])
    assert model.cluster_centers_.tolist() == [[1], [10]]


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_weights_act_as_repeats(scale):
    X, repeats = make_dataset("blobs", 200, 3, np.float64), np.random.default_rng(0).integers(1, 5, 200)
    weighted = KMeans(6, init=X[:6]).fit(X, sample_weight=repeats * scale)
    repeated = KMeans(6, init=X[:6]).fit(np.repeat(X, repeats, axis=0))
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, rtol=1e-12)
    assert weighted.inertia_ / scale == pytest.approx(repeated.inertia_)


def test_spherical_centers_are_mean_directions(backend):
    X = make_dataset("blobs", 200, 4, np.float64)
    lengths = 2.0 ** np.random.default_rng(0).integers(-20, 20, (200, 1))
    model = KMeans(5, metric="cosine", tol=0, random_state=0, backend=backend).fit(X * lengths)
    units = X / np.linalg.norm(X, axis=1, keepdims=True)
    sums = np.array([units[model.labels_ == j].sum(axis=0) for j in range(5)])
    assert_allclose(model.cluster_centers_, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-12)
    assert_allclose(model.transform(X), 1 - units @ model.cluster_centers_.T, atol=1e-12)
    assert model.inertia_ == pytest.approx(model.transform(X).min(axis=1).sum())


def test_opposite_rows_leave_a_spherical_center_in_place(backend):
    model = KMeans(1, init=[[0, 3]], metric="cosine", backend=backend).fit([[1, 0], [-2, 0]])
    assert model.cluster_centers_.tolist() == [[0, 1]]


def test_n_init_keeps_the_best_run_of_a_callable():
    X = [[0], [1], [10], [11], [20], [21]]
    starts = iter([[[0], [1], [15]], [[0], [10], [20]], [[5], [20], [21]]])
    model = KMeans(3, init=lambda X, k, random_state: next(starts), n_init=3).fit(X)
    assert model.inertia_ == 1.5


@pytest.mark.parametrize("compiled", CPU_PATHS, indirect=True)
def test_more_candidates_than_one_batch_holds(compiled, monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.kmeans.cpu_cached.MAX_VALUES", 0)
    X, cost, results = make_dataset("noise", 150, 3, np.float32), Metric("sqeuclidean"), []
    for backend in (choose_backend(name, DispatchCost(False, 0, 0)) for name in (compiled, "reference")):
        state = make_seeding(
            backend, backend.make_rows(backend.to_device(X), cost), backend.xp.ones(1), cost, 0, 20
        )
        gains = state.compute_gains(np.arange(1, 20), 1.5 * 2**12)
        state.add_center(17)
        results.append([*gains, *backend.to_host(state.closest)])
    assert_array_equal(*results)


def test_every_row_its_own_cluster(backend):
    model = KMeans(12, random_state=0, backend=backend).fit(make_dataset("noise", 12, 2, np.float32))
    assert (sorted(model.labels_), model.inertia_) == (list(range(12)), 0)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "k", "dtype", "metric"),
    [
        (200_000, 2, 1000, np.float32, "euclidean"),
        (200_000, 7, 50, np.float32, "cosine"),
        (100_000, 8, 300, np.float64, "euclidean"),
        (30_000, 128, 300, np.float32, "cosine"),
    ],
)
def test_memory_stays_under_the_input_and_64_bytes_a_row(monkeypatch, n_rows, n_features, k, dtype, metric):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "2")
    X, weights = make_dataset("blobs", n_rows, n_features, dtype), np.linspace(1, 3, n_rows)
    model = KMeans(k, metric=metric, n_init=2, max_iter=4, random_state=0, backend="cpu").fit(X)
    tracemalloc.start()
    model.fit(X, sample_weight=weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes + 64 * n_rows


def _iter_memory_layouts(X, directory):
    np.save(directory / "X.npy", X)
    read_only = X.copy()
    read_only.flags.writeable = False
    unaligned = np.ndarray(X.shape, X.dtype, bytearray(X.nbytes + 1), 1)
    unaligned[:] = X
    yield from [read_only, unaligned, np.load(directory / "X.npy", mmap_mode="r"), np.asfortranarray(X)]
    yield from [np.repeat(X, 2, axis=1)[:, ::2], X.astype(">f8"), X.astype(np.int16), X.astype(bool)]
    yield from [X.tolist(), pd.DataFrame(X)]
    yield pytest.importorskip("polars").DataFrame(X)


def test_every_memory_layout_gives_the_same_result(backend, tmp_path):
    X = (make_dataset("noise", 70, 9, np.float64) > 0).astype(float)
    expected = KMeans(3, max_iter=3, random_state=0, backend="reference").fit(X)
    for buffer in _iter_memory_layouts(X, tmp_path):
        model = KMeans(3, max_iter=3, random_state=0, backend=backend).fit(buffer)
        assert_same_fit(model, expected)
        assert_array_equal(model.predict(buffer), expected.labels_)
        assert_array_equal(
            pairwise_distances(buffer, backend=backend), pairwise_distances(X, backend="reference")
        )
        assert_array_equal(buffer, X)


def test_init_array_is_not_modified_or_aliased():
    init = np.array([[0.0], [5.0]])
    model = KMeans(2, init=init).fit([[0], [5]])
    model.cluster_centers_ += 1
    assert init.tolist() == [[0], [5]]


def test_pipeline_pickle_and_column_names():
    transform = pd.DataFrame(make_dataset("blobs", 100, 2, np.float64), columns=["a", "b"])
    pipeline = (
        make_pipeline(StandardScaler(), KMeans(2, random_state=0))
        .set_output(transform="pandas")
        .fit(transform)
    )
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(transform), pipeline[-1].labels_)
    assert list(pipeline.transform(transform)) == ["kmeans0", "kmeans1"]
    with pytest.raises(ValueError, match="feature names"):
        pipeline[-1].predict(transform[["b", "a"]])


def test_failed_fit_leaves_the_model_unchanged():
    model = KMeans(1)
    with pytest.raises(ValueError, match="NaN"):
        model.fit([[np.nan]])
    with pytest.raises(NotFittedError):
        model.predict([[0]])
    model.fit([[1, 2]])
    with pytest.raises(ValueError, match="NaN"):
        model.fit([[np.nan]])
    assert model.predict([[0, 0]]).tolist() == [0]


def test_verbose_writes_to_stderr(capsys):
    KMeans(3, verbose=True, random_state=0).fit(make_dataset("blobs", 50, 2, np.float64))
    out, err = capsys.readouterr()
    assert (out, "Iterations" in err, "Seeds" in err) == ("", True, True)


@FEW_DISTINCT_ROWS
@parametrize_with_checks(
    [KMeans(n_init=2)],
    expected_failed_checks=lambda model: {
        f"check_sample_weight_equivalence_on_{kind}_data": "as in scikit-learn, repeats change random draws"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
