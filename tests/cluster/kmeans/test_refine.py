import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import KMeans, choose_k
from gpuclust._cluster.kmeans import refine
from tests.cluster.kmeans.test_estimator import FEW_DISTINCT_ROWS, assert_backend_parity, assert_same_fit
from tests.support import naive
from tests.support.datasets import DATASET_KINDS, make_dataset


def make_separated_blobs(count):
    """Return rows around a jittered grid of `count` centers, and those centers."""
    rng = np.random.default_rng(count)
    centers = 9.0 * np.column_stack(np.divmod(np.arange(count), 10)) + rng.uniform(-1, 1, (count, 2))
    return (np.repeat(centers, 30, axis=0) + rng.normal(size=(30 * count, 2))).astype(np.float32), centers


def count_complete_fits(X, centers, **options):
    models = (KMeans(len(centers), random_state=seed, **options).fit(X) for seed in range(20))
    nearest = (
        naive.compute_distance_matrix(model.cluster_centers_, centers).argmin(axis=1) for model in models
    )
    return sum(len(set(indices)) == len(centers) for indices in nearest)


@pytest.mark.parametrize("count", [30, 100])
def test_finds_every_blob_that_a_plain_fit_misses(count):
    X, centers = make_separated_blobs(count)
    assert count_complete_fits(X, centers) < 19 <= count_complete_fits(X, centers, refine=True)


def test_choose_k_returns_the_number_of_blobs():
    X, _ = make_separated_blobs(50)
    assert [choose_k(X, range(48, 53), random_state=seed).k for seed in range(3)] == [50] * 3


@FEW_DISTINCT_ROWS
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_never_raises_the_inertia_and_ends_at_a_fixed_point(kind, metric):
    X, weights = make_dataset(kind, 200, 3, np.float32), np.arange(200) % 4
    options = {"metric": metric, "tol": 0, "random_state": 0, "backend": "cpu"}
    plain, refined = (
        KMeans(12, refine=flag, **options).fit(X, sample_weight=weights) for flag in (False, True)
    )
    assert refined.inertia_ <= plain.inertia_
    assert_array_equal(refined.predict(X), refined.labels_)
    restarted = KMeans(12, init=refined.cluster_centers_, **options).fit(X, sample_weight=weights)
    assert restarted.inertia_ == pytest.approx(refined.inertia_, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.sweep
def test_backends_agree_to_the_bit(compiled, metric, monkeypatch):
    X, weights = make_dataset("blobs", 300, 3, np.float32), np.arange(300) % 3 / 3
    if compiled == "cuda":
        monkeypatch.setattr(refine, "MAX_CYCLES", 1)
    options = {"n_clusters": 6, "init": X[1:7], "metric": metric, "max_iter": 4, "random_state": 0}
    assert_backend_parity(X, compiled, weights, refine=True, **options)


def test_streamed_input_gives_the_same_fit(monkeypatch):
    X, options = (
        make_dataset("blobs", 6000, 4, np.float32),
        {"refine": True, "max_iter": 3, "random_state": 0},
    )
    expected = KMeans(6, init=X[:6], **options).fit(X)
    assert expected.inertia_ < KMeans(6, init=X[:6], max_iter=3).fit(X).inertia_
    monkeypatch.setenv("GPUCLUST_MEMORY", "800KB")
    assert_same_fit(KMeans(6, init=X[:6], **options).fit(X), expected)


@FEW_DISTINCT_ROWS
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 2, 4, 5])
def test_tiny_input_gives_finite_centers(k, metric):
    X = np.array([[-2], [-1], [1], [2], [2]], np.float32)
    assert np.isfinite(KMeans(k, metric=metric, refine=True, random_state=0).fit(X).cluster_centers_).all()


def test_merges_take_the_cheapest_pairs_first():
    centers, weights = np.array([[0.0], [1], [2.5], [10], [13], [30]]), np.array([1.0, 1, 2, 9, 9, 0])
    assert refine._merge_clusters(centers, weights, 3).ravel().tolist() == pytest.approx([1.5, 10, 13])
