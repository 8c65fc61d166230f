import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpuclust import KMeans, batched_kmeans
from tests.support.datasets import DATASET_KINDS, EACH_BACKEND, EACH_TARGET, make_dataset

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
VARIANTS = pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        ("euclidean", np.float32),
        pytest.param("euclidean", np.float64, marks=pytest.mark.thorough),
        pytest.param("cosine", np.float32, marks=pytest.mark.thorough),
        pytest.param("cosine", np.float64, marks=pytest.mark.thorough),
    ],
)


def make_batch(kinds, n_rows, n_features, dtype=np.float32):
    return np.stack(
        [make_dataset(kind, n_rows, n_features, dtype, seed=seed) for seed, kind in enumerate(kinds)]
    )


def assert_equals_separate_fits(X, n_clusters, backend, init="k-means++", **options):
    centers, labels, inertia = batched_kmeans(X, n_clusters, init=init, backend=backend, **options)
    assert (centers.dtype, labels.dtype, inertia.dtype) == (X.dtype, np.int32, np.float64)
    for b, rows in enumerate(X):
        own_init = init[b] if np.ndim(init) == 3 else init
        expected = KMeans(n_clusters, init=own_init, backend="reference", **options).fit(rows)
        assert_array_equal(centers[b], expected.cluster_centers_, err_msg=f"problem {b}")
        assert_array_equal(labels[b], expected.labels_, err_msg=f"problem {b}")
        assert_allclose(inertia[b], expected.inertia_, rtol=1e-12, err_msg=f"problem {b}")


@EACH_TARGET
@VARIANTS
def test_each_problem_equals_its_own_fit(backend, metric, dtype):
    X = make_batch(DATASET_KINDS, 270, 3, dtype)
    max_iter = 4 if backend == "cuda" else 100
    assert_equals_separate_fits(X, 11, backend, metric=metric, max_iter=max_iter, random_state=3)


@VARIANTS
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_settings(metric, dtype, seed):
    rng = np.random.default_rng(seed)
    n_rows, n_features, k, n_init = rng.integers([40, 1, 1, 1], [600, 20, 40, 4])
    X, init = make_batch(DATASET_KINDS, n_rows, n_features, dtype), ["k-means++", "random"][seed % 2]
    options = {"tol": [0, 1e-4, 0.1][seed % 3], "n_init": n_init, "max_iter": 8, "metric": metric}
    assert_equals_separate_fits(X, k, "cpu", init, random_state=seed, **options)


@EACH_TARGET
@VARIANTS
def test_empty_clusters_take_the_farthest_rows(backend, metric, dtype):
    X = make_batch(["blobs", "duplicates", "tenths", "noise"], 150, 3, dtype)
    init = X[:, [0, 0, 0, 1, 1, 2, 3, 3, 3, 3, 4, 5]]
    init[0, 5], init[3] = 1e6, X[3, :12]
    assert_equals_separate_fits(X, 12, backend, init, metric=metric, max_iter=3, tol=0)


def test_zero_rows_under_cosine():
    X = make_batch(["noise"] * 2, 60, 3)
    X[1, 40:] = 0
    assert_equals_separate_fits(X, 4, "cpu", metric="cosine", max_iter=3, random_state=0)


@EACH_TARGET
def test_each_problem_converges_and_keeps_its_best_run_by_itself(backend):
    X = make_batch(["far clumps", "noise", "duplicates"], 100, 3)
    assert_equals_separate_fits(X, 6, backend, "random", n_init=2, tol=0.05, random_state=0)


@pytest.mark.cuda
@VARIANTS
@pytest.mark.parametrize("capability", [(9, 0), pytest.param((8, 0), marks=pytest.mark.thorough)])
def test_tensor_tile_with_padded_rows_and_centers(emulated_device, capability, metric, dtype):
    emulated_device.capability = capability
    X = make_batch(["noise", "lattice", "outliers"], 300, 20, dtype)
    assert_equals_separate_fits(X, 150, "cuda", X[:, :150], metric=metric, max_iter=2, tol=0)
    assert any("rank_problems" in str(entry) for entry in emulated_device.history)


@pytest.mark.cuda
@pytest.mark.thorough
@pytest.mark.parametrize(("n_rows", "n_features", "k"), [(1200, 8, 1100), (300, 290, 20)])
def test_tensor_tile_with_more_tiles_than_candidate_sets_or_streamed_rows(device, n_rows, n_features, k):
    X = make_batch(["tenths", "noise"], n_rows, n_features)
    assert_equals_separate_fits(X, k, "cuda", X[:, :k] + np.float32(0.05), max_iter=1, tol=0)


@pytest.mark.cuda
def test_launches_depend_only_on_the_iterations(emulated_device):
    def count_operations(n_problems, max_iter):
        X, before = make_batch(["noise"] * n_problems, 200, 3), emulated_device.launches
        batched_kmeans(X, 7, init=X[:, :7], max_iter=max_iter, tol=0, backend="cuda")
        return emulated_device.launches - before

    assert count_operations(2, 1) == count_operations(5, 1) == count_operations(5, 4) - 3


@pytest.mark.cuda
def test_device_input_gives_device_output(device):
    import cupy

    X = make_batch(["blobs"] * 2, 50, 3)
    options = {"max_iter": 2, "tol": 0}
    actual = batched_kmeans(cupy.asarray(X), 3, init=cupy.asarray(X[:, :3]), **options)
    expected = batched_kmeans(X, 3, init=X[:, :3], backend="reference", **options)
    for device_values, values in zip(actual, expected, strict=True):
        assert_allclose(device_values.get(), values, rtol=1e-12)


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("max_products", [0, 2**40])
def test_separate_fits_and_several_groups_give_the_same_result(monkeypatch, threads, max_products):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", threads)
    monkeypatch.setattr("gpuclust._cluster.kmeans.batched.dispatch.MAX_CPU_PRODUCTS", max_products)
    monkeypatch.setattr("gpuclust._cluster.kmeans.batched.api.MAX_HOST_GROUP_BYTES", 300_000)
    assert_equals_separate_fits(make_batch(["blobs"] * 7, 500, 4), 9, "cpu", random_state=1)


def test_shared_centers_a_callable_and_a_strided_view():
    X = make_dataset("blobs", 200, 12, np.float32).reshape(200, 4, 3).transpose(1, 0, 2)
    assert_equals_separate_fits(X, 5, "cpu", X[0, :5])
    assert_equals_separate_fits(X, 5, "cpu", lambda rows, k, random_state: rows[-k:], n_init=1)


def test_a_random_state_is_shared_by_the_problems_and_advances():
    X, rng = make_batch(["noise"] * 2, 90, 2), np.random.RandomState(4)
    first, second = (batched_kmeans(X, 9, random_state=rng)[1] for _ in range(2))
    assert_array_equal(first, batched_kmeans(X, 9, random_state=4)[1])
    assert (first != second).any()


def test_one_warning_names_the_first_problem_with_too_few_distinct_rows():
    with pytest.warns(ConvergenceWarning, match="2 of 3 problems, first problem 1") as records:
        batched_kmeans(make_batch(["noise", "duplicates", "duplicates"], 60, 2), 12, random_state=0)
    assert len(records) == 1


@EACH_BACKEND
def test_an_invalid_value_is_located(backend):
    X = make_batch(["noise"] * 3, 20, 3)
    X[2, 7, 1] = np.nan
    with pytest.raises(ValueError, match="X contains NaN in problem 2, row 7, column 1"):
        batched_kmeans(X, 2, backend=backend)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((9, 2), {}, r"shape \(n_problems, n_rows, n_features\); got \(9, 2\)"),
        ((0, 9, 2), {}, "non-empty"),
        ((4, 2, 2), {}, "n_samples=2 should be >= n_clusters=3"),
        ((4, 9, 2), {"init": np.ones((5, 3, 2))}, r"init must have shape .* \(4, 3, 2\)"),
        ((4, 9, 2), {"metric": "manhattan"}, "metric"),
    ],
)
def test_invalid_arguments_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        batched_kmeans(np.ones(shape), 3, **options)
