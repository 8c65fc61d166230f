"""Under cosine, a dense zero row is at distance 1 from every nonzero row, and 0 from another zero row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuclust
from gpuclust import AGNES, CLARANS, DBSCAN, DIANA, HDBSCAN, PAM, KMeans, MiniBatchKMeans, metrics

ROWS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
ROWS[[0, 7, 27, 49]] = 0
IS_ZERO = ~ROWS.any(axis=1)
EXTENDED_ROWS = np.column_stack([ROWS, IS_ZERO])  # the same distances without a zero row
# The extra column is added on the host, so the other paths run their usual kernels.
BACKENDS = [
    "reference",
    "cpu",
    pytest.param("cpu-int16", marks=pytest.mark.thorough),
    pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.thorough]),
]


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_distances_and_neighbors(backend):
    distances = gpuclust.pairwise_distances(ROWS, metric="cosine", backend=backend)
    assert_allclose(distances[IS_ZERO], np.tile(~IS_ZERO, (4, 1)), atol=1e-6)
    expected = gpuclust.nearest_neighbors(EXTENDED_ROWS, 6, metric="cosine", backend="reference")
    assert_array_equal(gpuclust.nearest_neighbors(ROWS, 6, metric="cosine", backend=backend), expected)


@pytest.mark.parametrize(("rows", "centers"), [(slice(0, 50), slice(1, 6)), (slice(8, 27), slice(6, 9))])
@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_nearest_centers_with_a_zero_row_on_either_side(backend, rows, centers):
    labels, distances = gpuclust.nearest_centers(ROWS[rows], ROWS[centers], "cosine", backend=backend)
    expected = gpuclust.nearest_centers(
        EXTENDED_ROWS[rows], EXTENDED_ROWS[centers], "cosine", backend="reference"
    )
    assert_array_equal(labels, expected[0])
    assert_allclose(distances, expected[1], atol=1e-6)


@pytest.mark.parametrize("name", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "estimator",
    [
        *(cls(3, random_state=0) for cls in (PAM, CLARANS)),
        *(
            AGNES(3, linkage="average"),
            AGNES(3, linkage="single"),
            DIANA(3),
            HDBSCAN(3),
            DBSCAN(0.1, min_samples=3),
        ),
    ],
    ids=repr,
)
def test_estimators(estimator, name):
    estimator = clone(estimator).set_params(metric="cosine", backend=name)
    model, expected = clone(estimator).fit(ROWS), estimator.fit(EXTENDED_ROWS)
    assert_array_equal(model.labels_, expected.labels_)
    if hasattr(model, "predict"):
        assert_array_equal(model.predict(ROWS), expected.labels_)


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("n_clusters", [2, 9])
def test_silhouette(name, n_clusters):
    labels = np.arange(50) % n_clusters
    expected = metrics.silhouette_samples(EXTENDED_ROWS, labels, metric="cosine", backend="reference")
    assert_allclose(
        metrics.silhouette_samples(ROWS, labels, metric="cosine", backend=name), expected, atol=1e-5
    )


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_zero_rows_take_no_kmeans_center(backend, init):
    X = np.vstack([ROWS, np.zeros((50, 4), np.float32)])
    estimator = KMeans(3, init=init, n_init=1, max_iter=4, metric="cosine", random_state=0)
    model, expected = (clone(estimator).set_params(backend=name).fit(X) for name in (backend, "reference"))
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, 1e-6)
    assert not model.labels_[50:].any()
    assert model.inertia_ == pytest.approx(54 - model.score(ROWS[~IS_ZERO]))


@pytest.mark.parametrize(
    "estimator", [MiniBatchKMeans(3, batch_size=8, reassignment_ratio=0.5), KMeans(3, refine=True)], ids=repr
)
def test_other_kmeans_variants_on_the_cpu(estimator):
    X, estimator = np.vstack([ROWS, 0 * ROWS]), clone(estimator).set_params(metric="cosine", random_state=0)
    model, expected = (clone(estimator).set_params(backend=name).fit(X) for name in ("cpu", "reference"))
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, 1e-6)


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_a_zero_initial_center_can_move(backend):
    estimator = KMeans(3, init=ROWS[:3], max_iter=4, metric="cosine")
    model, expected = (clone(estimator).set_params(backend=name).fit(ROWS) for name in (backend, "reference"))
    assert_array_equal(model.labels_, expected.labels_)
    assert model.cluster_centers_[0].any()


@pytest.mark.parametrize(
    "estimator", [KMeans(3), KMeans(3, init="random", n_init=2), CLARANS(3, maxneighbor=20)], ids=repr
)
@pytest.mark.thorough
def test_out_of_core_fits_equal_those_in_memory(estimator, monkeypatch):
    X = np.random.default_rng(0).normal(size=(3000, 4))
    X[1000:2500] = 0
    estimator = clone(estimator).set_params(metric="cosine", random_state=0, backend="cpu")
    expected = estimator.fit_predict(X)
    monkeypatch.setenv("GPUCLUST_MEMORY", "300kB")
    assert_array_equal(estimator.fit_predict(X), expected)
