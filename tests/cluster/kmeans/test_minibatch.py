import pickle

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuclust
from gpuclust import MiniBatchKMeans
from tests.cluster.kmeans.test_estimator import assert_same_fit
from tests.support import naive
from tests.support.datasets import DATASET_KINDS, DTYPES, make_dataset


def fit_in_chunks(model, X, chunk_count, weights=None):
    for rows in np.array_split(np.arange(len(X)), chunk_count):
        model.partial_fit(X[rows], sample_weight=None if weights is None else weights[rows])
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "random", "batch_size": 100},
        {"tol": 1e-3, "max_no_improvement": None},
        {"reassignment_ratio": 0.3, "batch_size": 200, "n_init": 2},
        {"compute_labels": False, "max_iter": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_gives_scikit_learns_result_for_the_same_seed(options, is_weighted):
    X = make_dataset("blobs", 4000, 5, np.float64)
    weights = np.random.default_rng(0).uniform(0, 9, len(X)) if is_weighted else None
    actual, expected = (
        estimator_class(12, random_state=1, **options).fit(X, sample_weight=weights)
        for estimator_class in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans)
    )
    assert (actual.n_steps_, actual.n_iter_) == (expected.n_steps_, expected.n_iter_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-9)
    assert actual.inertia_ == pytest.approx(expected.inertia_)
    assert_array_equal(getattr(actual, "labels_", None), getattr(expected, "labels_", None))


def test_partial_fit_gives_scikit_learns_result_for_the_same_seed():
    X, weights = make_dataset("blobs", 3000, 5, np.float64), np.geomspace(0.01, 100, 3000)
    actual, expected = (
        fit_in_chunks(estimator_class(12, random_state=1, reassignment_ratio=0.2), X, 20, weights)
        for estimator_class in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans)
    )
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-9)
    assert_array_equal(actual.labels_, expected.labels_)
    assert (actual.n_steps_, actual.inertia_) == (20, pytest.approx(expected.inertia_))


@DTYPES
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.sweep
def test_backends_agree_to_the_bit(compiled, kind, metric, dtype):
    seed = list(DATASET_KINDS).index(kind)
    rng = np.random.default_rng(seed)
    n_rows, n_features, k, batch_size = rng.integers([200, 3, 2, 60], [260, 7, 9, 150])
    X = make_dataset(kind, n_rows, n_features, dtype, seed=seed)
    weights = rng.integers(0, 4, n_rows) / 3 if seed % 2 else None
    options = {"batch_size": batch_size, "metric": metric, "reassignment_ratio": 0.2, "random_state": seed}
    options["max_iter"] = 1 if compiled == "cuda" else 10
    actual, expected = (MiniBatchKMeans(k, backend=name, **options) for name in (compiled, "reference"))
    assert_same_fit(actual.fit(X, sample_weight=weights), expected.fit(X, sample_weight=weights))
    assert_same_fit(fit_in_chunks(actual, X, 2, weights), fit_in_chunks(expected, X, 2, weights))
    assert (actual.n_steps_, actual.backend_) == (expected.n_steps_, compiled)


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        ("euclidean", np.float32),
        ("euclidean", np.float64),
        ("cosine", np.float32),
        pytest.param("cosine", np.float64, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_wide_rows_or_many_centers_on_the_cpu(kind, metric, dtype):
    """Features fill the SIMD lanes in the first shape, and several panels of centers in the second."""
    for n_features, k in (43, 3), (5, 37):
        X = make_dataset(kind, 130, n_features, dtype)
        options = {"max_iter": 3, "metric": metric, "random_state": 0}
        assert_same_fit(
            *(MiniBatchKMeans(k, backend=name, **options).fit(X) for name in ("cpu", "reference"))
        )


def test_large_batches_at_every_thread_count(monkeypatch):
    X, options = make_dataset("noise", 3000, 64, np.float32), {"max_iter": 2, "random_state": 0}
    expected = MiniBatchKMeans(40, backend="reference", **options).fit(X)
    for threads in "17":
        monkeypatch.setenv("GPUCLUST_NUM_THREADS", threads)
        assert_same_fit(MiniBatchKMeans(40, backend="cpu", **options).fit(X), expected)


def test_streamed_input_gives_the_same_fit(monkeypatch):
    X, weights = make_dataset("blobs", 20_000, 8, np.float32), np.arange(20_000) % 5
    expected = MiniBatchKMeans(6, random_state=0).fit(X, sample_weight=weights)
    monkeypatch.setenv("GPUCLUST_MEMORY", "1MB")
    assert_same_fit(MiniBatchKMeans(6, random_state=0).fit(X, sample_weight=weights), expected)


@pytest.mark.cuda
def test_device_input_gives_device_output(device):
    import cupy

    X = make_dataset("blobs", 200, 3, np.float32)
    options = {"batch_size": 100, "max_iter": 1, "random_state": 0}
    expected = MiniBatchKMeans(4, backend="reference", **options).fit(X).partial_fit(X)
    actual = MiniBatchKMeans(4, backend="cuda", **options).fit(cupy.asarray(X)).partial_fit(cupy.asarray(X))
    assert_array_equal(actual.cluster_centers_.get(), expected.cluster_centers_)
    assert_array_equal(actual.labels_.get(), expected.labels_)


def test_cosine_centers_have_unit_norm_and_label_the_rows():
    X = make_dataset("noise", 900, 6, np.float64)
    model = MiniBatchKMeans(9, metric="cosine", reassignment_ratio=0.9, random_state=0).fit(X)
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    distances = naive.compute_distance_matrix(X, model.cluster_centers_, "cosine")
    assert_array_equal(model.labels_, distances.argmin(axis=1))


def test_rows_without_weight_never_become_centers():
    X, weights = np.arange(5000.0)[:, None], np.arange(5000) < 2
    for seed in range(5):
        model = MiniBatchKMeans(3, batch_size=8, reassignment_ratio=2, random_state=seed)
        assert model.fit(X, sample_weight=weights).cluster_centers_.max() <= 1
        assert model.partial_fit(X, sample_weight=weights).cluster_centers_.max() <= 1


def test_a_loaded_model_continues_like_the_original(tmp_path):
    X = make_dataset("blobs", 600, 3, np.float32)
    model = fit_in_chunks(MiniBatchKMeans(20, reassignment_ratio=0.5, random_state=0), X, 4)
    gpuclust.save(model, tmp_path / "model")
    copies = gpuclust.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    expected = fit_in_chunks(model, X, 6).cluster_centers_
    for copy in copies:
        assert_array_equal(fit_in_chunks(copy, X, 6).cluster_centers_, expected)


def test_partial_fit_modifies_no_earlier_array():
    X = make_dataset("blobs", 100, 3, np.float32)
    original, model = X.copy(), MiniBatchKMeans(3, init=X[:3]).partial_fit(X)
    centers, expected = model.cluster_centers_, model.cluster_centers_.copy()
    with pytest.raises(ValueError, match="NaN in row 0"):
        model.partial_fit(X * np.nan)
    assert model.partial_fit(X.astype(np.float64) + 1).cluster_centers_.dtype == np.float64
    assert model.n_steps_ == 2
    assert_array_equal(centers, expected)
    assert_array_equal(X, original)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"init_size": 0}, {"max_no_improvement": -1}, {"reassignment_ratio": np.nan}],
    ids=str,
)
def test_invalid_parameters_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MiniBatchKMeans(2, **options).fit(np.eye(3))


def test_an_invalid_row_is_named_even_if_no_batch_has_it():
    X = np.zeros((9000, 2))
    X[7777, 1] = np.inf
    with pytest.raises(ValueError, match="row 7777, column 1"):
        MiniBatchKMeans(2, batch_size=4, compute_labels=False, random_state=0).fit(X)


@parametrize_with_checks(
    [MiniBatchKMeans(n_init=2, max_iter=5)],
    expected_failed_checks=lambda model: {
        f"check_sample_weight_equivalence_on_{kind}_data": "as in scikit-learn, repeats change random draws"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
