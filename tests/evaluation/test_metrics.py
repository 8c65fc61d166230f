import doctest
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import metrics
from tests.support.datasets import (
    DATASET_KINDS,
    DTYPES,
    EACH_BACKEND,
    METRICS,
    compute_exact_matrix,
    make_dataset,
    measure_peak_bytes,
)

EIGHT_POINTS = (
    np.array([(1, 1), (1, 2), (2, 1), (2, 2), (3, 4), (3, 5), (4, 4), (4, 5)], float),
    [0] * 4 + [1] * 4,
)
SCORES = ["calinski_harabasz_score", "davies_bouldin_score", "silhouette_score"]
FUNCTIONS = pytest.mark.parametrize("name", ["sse", "scatter_matrices", "silhouette_samples", *SCORES])


def make_labels(n_rows, k=4):
    """Uneven clusters, of which the last has one row."""
    labels = np.random.default_rng(0).geometric(0.4, n_rows) % (k - 1)
    labels[n_rows // 2] = k - 1
    return labels


def compute_exact_criteria(X, labels):
    """The scatter within and between, and Davies-Bouldin, from fractions."""
    rows = np.vectorize(Fraction)(X.astype(float))
    means = np.array([rows[labels == j].mean(axis=0) for j in range(labels.max() + 1)])
    errors, offsets = rows - means[labels], means[labels] - rows.mean(axis=0)
    lengths = np.linalg.norm(errors.astype(float), axis=1)
    radii = np.bincount(labels, lengths) / np.bincount(labels)
    separations = np.linalg.norm((means[:, None] - means).astype(float), axis=2)
    max_ratios = ((radii[:, None] + radii) / np.where(separations > 0, separations, np.inf)).max(axis=1)
    return (errors.T @ errors).astype(float), (offsets.T @ offsets).astype(float), max_ratios.mean()


def assert_exact(X, labels, backend):
    within, between, max_ratios = compute_exact_criteria(X, labels)
    actual, k = metrics.scatter_matrices(X, labels, backend=backend), labels.max() + 1
    tolerance = 1e-11 if X.dtype == np.float64 else 1e-7
    for matrix, expected in zip(actual, [within, between, within + between], strict=True):
        scales = np.sqrt(expected.diagonal())
        assert (abs(matrix - expected) <= tolerance * np.outer(scales, scales)).all()
    ratio = between.trace() / within.trace() * (len(X) - k) / (k - 1)
    scores = metrics.sse, metrics.calinski_harabasz_score, metrics.davies_bouldin_score
    assert_allclose(
        [f(X, labels, backend=backend) for f in scores], [within.trace(), ratio, max_ratios], tolerance
    )


@EACH_BACKEND
def test_eight_points(backend):
    actual = metrics.scatter_matrices(*EIGHT_POINTS, backend=backend)
    assert [matrix.tolist() for matrix in actual] == [
        [[2, 0], [0, 2]],
        [[8, 12], [12, 18]],
        [[10, 12], [12, 20]],
    ]
    assert metrics.sse(*EIGHT_POINTS, backend=backend) == actual.trace == 4
    assert (actual.determinant, actual.log_determinant) == pytest.approx((4, np.log(4)))


@EACH_BACKEND
@DTYPES
def test_the_criteria_on_means_equal_exact_arithmetic(backend, dtype):
    for kind in DATASET_KINDS:
        assert_exact(make_dataset(kind, 40, 3, dtype), make_labels(40), backend)


@EACH_BACKEND
def test_huge_offsets_cost_no_accuracy(backend):
    X, labels = make_dataset("noise", 50, 3, np.float64), make_labels(50)
    for moved in (X + 1e9, X + 1e15, X * [1e12, 1, 1] + [0, 1e12, 0], X + 1e13 * labels[:, None]):
        assert_exact(moved, labels, backend)
    assert_exact(X * np.where(labels == 0, 1e20, 1)[:, None], labels, backend)
    X = (8 * X).round()
    expected = metrics.silhouette_samples(X, labels, backend="reference")
    assert_allclose(metrics.silhouette_samples(X + 1e15, labels, backend=backend), expected, atol=1e-12)


@EACH_BACKEND
@pytest.mark.parametrize("name", SCORES)
def test_equal_to_scikit_learn(backend, name, monkeypatch):
    monkeypatch.setattr("gpuclust._evaluation.criteria.BLOCKS_PER_CHUNK", 2**40)
    X, labels = make_dataset("blobs", 90, 5, np.float64), make_labels(90, 6)
    checked = np.array([[0.0], [0], [3], [3]])
    for rows, variant in [
        (X, labels),
        (checked, [0, 0, 1, 1]),
        (checked, [0, 1, 0, 1]),
        (0 * checked, [0, 0, 1, 1]),
    ]:
        expected = getattr(sklearn.metrics, name)(rows, variant)
        # Its Davies-Bouldin takes distances from dot products: one that should be 0 can be off by 1e-8.
        tolerance = 1e-7 if name == "davies_bouldin_score" else 1e-10
        assert getattr(metrics, name)(rows, variant, backend=backend) == pytest.approx(
            expected, rel=tolerance
        )


def assert_silhouettes(X, metric, p, backend):
    labels, D = make_labels(len(X)), compute_exact_matrix(X, metric, p)
    np.fill_diagonal(D, 0)
    expected = sklearn.metrics.silhouette_samples(D, labels, metric="precomputed")
    actual = metrics.silhouette_samples(X, labels, metric=metric, p=p, backend=backend)
    assert_allclose(actual, expected, rtol=0, atol=1e-6 if X.dtype == np.float32 else 1e-11)


@METRICS
def test_silhouettes_under_every_metric(metric, p):
    X = make_dataset("tenths", 61, 5, np.float32, metric)
    compiled = metric in ("manhattan", "correlation", "haversine")  # each metric takes seconds to compile
    for backend in ["reference", "cpu"] if compiled else ["reference"]:
        assert_silhouettes(X, metric, p, backend)


@EACH_BACKEND
def test_symmetric_path_for_many_features(backend, monkeypatch):
    monkeypatch.setattr("gpuclust._evaluation.silhouette.isqrt", lambda _: 17)
    assert_silhouettes(make_dataset("duplicates", 45, 100, np.float64), "euclidean", None, backend)


@EACH_BACKEND
def test_cosine_needs_no_pairs(backend):
    X = make_dataset("blobs", 80, 3, np.float64) * np.logspace(-2, 2, 80)[:, None]
    assert_silhouettes(X, "cosine", None, backend)
    labels = make_labels(80) - 1
    expected = sklearn.metrics.silhouette_score(X[labels >= 0], labels[labels >= 0], metric="cosine")
    assert metrics.silhouette_score(X, labels, metric="cosine", backend=backend) == pytest.approx(expected)


def test_equal_rows_have_silhouette_zero_under_cosine():
    X = np.tile([0.1, 0.7, 0.3], (80, 1))
    assert_array_equal(
        metrics.silhouette_samples(X, make_labels(80), metric="cosine", backend="reference"), 0
    )


@EACH_BACKEND
def test_silhouettes_of_every_kind_of_rows(backend):
    for kind in DATASET_KINDS:
        assert_silhouettes(make_dataset(kind, 70, 3, np.float32), "euclidean", None, backend)


@EACH_BACKEND
def test_silhouettes_of_precomputed_distances(backend):
    X, labels = make_dataset("blobs", 70, 3, np.float64), make_labels(70) - 1
    actual = metrics.silhouette_samples(
        compute_exact_matrix(X), labels, metric="precomputed", backend=backend
    )
    assert_allclose(actual, metrics.silhouette_samples(X, labels, backend="reference"), atol=1e-12)


@EACH_BACKEND
def test_a_sample_that_represents_every_cluster_matches_scikit_learn(backend):
    X, labels = make_dataset("blobs", 200, 3, np.float64), np.arange(200) % 3
    expected = sklearn.metrics.silhouette_score(X, labels, sample_size=60, random_state=1)
    actual = metrics.silhouette_score(X, labels, sample_size=60, random_state=1, backend=backend)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [(3000, 3), (3000, 1), (1500, 1500, 2), (2000, *[5] * 12), (30,) * 100])
def test_a_sampled_silhouette_estimates_the_full_one_whatever_the_cluster_sizes(sizes, seed):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    X = rng.normal(size=(len(labels), 3)) + 12 * rng.normal(size=(len(sizes), 3))[labels]
    actual = metrics.silhouette_score(X, labels, sample_size=300, random_state=seed)
    assert actual == pytest.approx(metrics.silhouette_score(X, labels), abs=0.04)


@EACH_BACKEND
@FUNCTIONS
def test_noise_is_left_out_unless_it_is_a_cluster(backend, name, monkeypatch):
    X = make_dataset("blobs", 60, 2, np.float64)
    labels = make_labels(60) - 1
    criterion = getattr(metrics, name)
    assert_allclose(criterion(X, labels, noise=None, backend=backend), criterion(X, labels + 1), 1e-11)
    X[labels < 0] *= 1e30
    expected = criterion(X[labels >= 0], labels[labels >= 0])
    monkeypatch.setattr("gpuclust._evaluation.criteria.BLOCKS_PER_CHUNK", 2**40)
    monkeypatch.setattr("gpuclust._evaluation.criteria.MIN_BLOCK_ROWS", 25)
    actual = criterion(X, labels, backend=backend)
    if name == "silhouette_samples":
        assert_array_equal(np.isnan(actual), labels < 0)
        actual = actual[labels >= 0]
    assert_allclose(actual, expected, 1e-11)


def test_labels_and_tables_of_any_kind():
    pl = pytest.importorskip("polars")
    X, labels = make_dataset("blobs", 300, 2, np.float64), make_labels(300)
    expected, words = metrics.sse(X, labels), np.array(list("abcd"))[labels]
    spread = np.int8([-128, 0, 5, 127])[labels], labels.astype(np.uint64), labels * 10**15, labels / 4
    for variant in (*spread, list(labels), words, pd.Series(words, dtype="category"), pl.Series(words)):
        assert metrics.sse(X, variant) == expected
    assert metrics.sse(pd.DataFrame(X), labels) == metrics.sse(pl.DataFrame(X), labels) == expected
    assert metrics.sse(X, words, noise="a") == metrics.sse(X, labels - 1) < expected
    assert metrics.sse(X, np.ones(300, bool)) == pytest.approx(X.var(axis=0).sum() * 300)


def test_determinants_at_the_ends_of_the_range():
    X, labels = make_dataset("noise", 400, 200, np.float64), make_labels(400)
    actual = metrics.scatter_matrices(X, labels)
    assert actual.determinant == np.inf > actual.log_determinant > 709
    X[:, 0] = 0.1
    assert metrics.scatter_matrices(X, labels).determinant == 0


@FUNCTIONS
def test_float32_rows_are_not_copied_to_float64_and_no_matrix_is_kept(name, monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "2")
    X = make_dataset("noise", 3000 if "silhouette" in name else 30_000, 70, np.float32)
    labels = make_labels(len(X))
    assert measure_peak_bytes(lambda: getattr(metrics, name)(X, labels, backend="cpu")) < 1.5 * X.nbytes


@pytest.mark.cuda
@FUNCTIONS
def test_a_device_array_gives_device_arrays(device, name):
    import cupy

    X = make_dataset("blobs", 50, 3, np.float32)
    labels = make_labels(50) - 1
    criterion = getattr(metrics, name)
    for variant in (labels, cupy.asarray(labels), cupy.asarray(labels.astype(float))):
        actual = criterion(cupy.asarray(X), variant)
        if not isinstance(actual, float):
            actual = [matrix.get() for matrix in actual] if isinstance(actual, tuple) else actual.get()
        assert_allclose(actual, criterion(X, labels), rtol=1e-5, atol=1e-6)


@FUNCTIONS
def test_invalid_input_raises(name):
    X, labels = EIGHT_POINTS
    cases = [
        (X, labels[1:], "one entry for each of the 8 rows"),
        (X, np.c_[labels], "one entry"),
        (X, [np.nan, *labels[1:]], "NaN in row 0"),
        (X, [None, *labels[1:]], "none missing"),
        (X, [-1] * 8, "every row as noise"),
        (np.where(X == 5, np.inf, X), labels, "infinity in row 5, column 1"),
    ]
    if name not in ("sse", "scatter_matrices"):
        cases += [(X, [0] * 8, "2 clusters"), (X, range(8), "fewer than rows"), (X, [-1, 1] * 4, "as noise")]
    for rows, variant, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(metrics, name)(rows, variant)


def test_invalid_distances_raise():
    (X, labels), D = EIGHT_POINTS, compute_exact_matrix(EIGHT_POINTS[0])
    for rows, message in [(X, "square"), (D + np.eye(8), "diagonal; row 0"), (-D, "negative")]:
        with pytest.raises(ValueError, match=message):
            metrics.silhouette_score(rows, labels, metric="precomputed")
    with pytest.warns(UserWarning, match="precomputed"):
        metrics.silhouette_score(D, labels)
    with pytest.raises(ValueError, match="sample_size"):
        metrics.silhouette_score(X, labels, sample_size=0)


def test_matrices_that_exceed_memory_raise():
    with pytest.raises(MemoryError, match="bytes"):
        metrics.scatter_matrices(np.zeros((2, 10**6), np.float32), [0, 1])


def test_docstring_examples():
    failed, attempted = doctest.testmod(metrics)
    assert failed == 0 < attempted


def test_nearly_parallel_float32_rows_keep_their_cosine_silhouettes():
    X, labels = make_dataset("far from the origin", 60, 8, np.float32), np.arange(60) % 20
    X -= 999_000
    actual, expected = (
        metrics.silhouette_samples(X, labels, metric="cosine", backend=name) for name in ("cpu", "reference")
    )
    assert_allclose(actual, expected, atol=1e-7)
