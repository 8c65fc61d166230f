import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpuclust import KMeans, nearest_centers, pairwise_distances
from tests.support import naive
from tests.support.datasets import (
    DATASET_KINDS,
    DTYPES,
    METRICS,
    assert_distances,
    make_dataset,
    measure_peak_bytes,
)


def assert_matches_reference(X, centers, backend, metric="euclidean", p=None):
    labels, distances = nearest_centers(X, centers, metric, p=p, backend=backend)
    exact = pairwise_distances(X.astype(float), centers.astype(float), metric, p=p, backend="reference")
    assert distances.dtype == np.result_type(X, centers)
    assert_distances(distances, exact.min(axis=1), metric)
    if metric in ("minkowski", "haversine"):  # math libraries may break a tie differently
        np.testing.assert_allclose(exact[np.arange(len(X)), labels], exact.min(axis=1), rtol=1e-14)
    else:
        assert_array_equal(labels, exact.argmin(axis=1))


@METRICS
@DTYPES
@pytest.mark.sweep("cosine", "manhattan")
def test_every_metric(compiled, metric, p, dtype):
    for kind in ["noise", "tenths"]:
        X = make_dataset(kind, 183, 5, dtype, metric)
        assert_matches_reference(X[:141], X[141:], compiled, metric, p)


@DTYPES
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.sweep("cosine", "manhattan")
def test_ill_conditioned_data(compiled, metric, dtype):
    for seed, kind in enumerate(DATASET_KINDS):
        n_rows, n_centers, n_features = np.random.default_rng(seed).integers([1, 33, 1], [150, 80, 24])
        X = make_dataset(kind, n_rows + n_centers, n_features, dtype, metric, seed)
        assert_matches_reference(X[:n_rows], X[n_rows:], compiled, metric)


def test_ties_go_to_the_lowest_index(backend):
    centers = np.float32([[9, 9]] * 37 + [[1, 0], [0, 1], [-1, 0], [1, 0]])
    labels, _ = nearest_centers(np.float32([[0, 0], [1, 0], [-1, 1], [9, 9]]), centers, backend=backend)
    assert labels.tolist() == [37, 37, 38, 0]


def test_summation_order_breaks_near_ties(backend):
    """Every center holds the same values, so a fused or reordered sum would give other labels."""
    rng = np.random.default_rng(0)
    centers = rng.permuted(np.tile(rng.normal(size=64), (40, 1)), axis=1)
    X = np.repeat(rng.normal(size=(60, 1)), 64, axis=1)
    expected = naive.compute_distance_matrix(X, centers, "sqeuclidean").argmin(axis=1)
    assert len(set(expected)) > 10
    assert_array_equal(nearest_centers(X, centers, "sqeuclidean", backend=backend)[0], expected)


def test_rows_on_the_bisector(compiled):
    rng = np.random.default_rng(1)
    centers = rng.normal(size=(40, 17))
    a, b = centers[rng.integers(40, size=(2, 200))]
    assert_matches_reference(
        (a + b) / 2 + (a - b) * 10.0 ** rng.uniform(-16, -2, (200, 1)) * rng.choice([-1, 1], (200, 1)),
        centers,
        compiled,
    )


def test_mixed_dtypes_are_not_rounded(backend):
    X = make_dataset("far from the origin", 140, 3, np.float64)
    assert_matches_reference(X[:100].astype(np.float32), X[100:], backend)
    assert_matches_reference(X[:100], X[100:].astype(np.float32), backend)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_centers"), [(1, 1, 1), (1, 6, 3), (33, 1, 1), (130, 2, 9)]
)
def test_small_shapes(backend, n_rows, n_features, n_centers):
    X = make_dataset("noise", n_rows + n_centers, n_features, np.float32)
    assert_matches_reference(X[:n_rows], X[n_rows:], backend)


@pytest.mark.parametrize("kind", ["noise", "far clumps"])
def test_large_job_takes_the_default_path(kind):
    """Distant clusters leave too many quantized candidates, so the precision is raised during the pass."""
    X = make_dataset(kind, 3300, 64, np.float32)
    assert_matches_reference(X[:3000], X[3000:], "cpu")


def test_millions_of_rows_in_one_launch(monkeypatch):
    monkeypatch.setattr("gpuclust._backends.cpu.CHUNK_BYTES_PER_THREAD", 2**40)
    X = (np.arange(4_194_241, dtype=np.float32) % 1009)[:, None]
    labels, distances = nearest_centers(X, np.float32([[0], [1000]]), backend="cpu")
    assert_array_equal(labels, X[:, 0] > 500)
    assert_array_equal(distances, np.minimum(X, abs(X - 1000))[:, 0])


def test_results_and_row_errors_span_chunks(monkeypatch):
    monkeypatch.setattr("gpuclust._backends.cpu.CHUNK_BYTES_PER_THREAD", 1)
    X = make_dataset("noise", 1000, 3, np.float64)
    assert_matches_reference(X, X[:5], "cpu")
    X[777, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 777, column 2"):
        nearest_centers(X, X[:5], backend="cpu")


@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_few_centers_in_one_pass(monkeypatch, kind, dtype):
    monkeypatch.setattr("gpuclust._nearest_center.cpu.PANEL_ROW_NS", np.inf)
    for n_features, k in [(1, 1), (7, 4), (32, 5), (301, 11), (3, 70)]:
        X = make_dataset(kind, 300, n_features, dtype)
        actual, expected = (nearest_centers(X, X[:k], backend=name) for name in ("cpu", "reference"))
        np.testing.assert_array_equal(actual[0], expected[0])
        assert_distances(actual[1], expected[1], "euclidean")


@pytest.mark.parametrize("convert", [np.asfortranarray, lambda X: X.astype(np.int16), pd.DataFrame])
def test_rows_are_converted_a_chunk_at_a_time(monkeypatch, convert):
    monkeypatch.setattr("gpuclust._backends.cpu.CHUNK_BYTES_PER_THREAD", 2**20)
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "3")
    X = (9 * make_dataset("blobs", 60_001, 40, np.float64)).round()
    converted, model = convert(X), KMeans(3, max_iter=1, random_state=0).fit(convert(X))
    np.testing.assert_array_equal(model.predict(converted), model.labels_)
    np.testing.assert_array_equal(model.transform(converted), model.transform(X))
    assert measure_peak_bytes(lambda: model.predict(converted)) < X.nbytes / 4
