import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from gpuclust import AGNES, BIRCH, DBSCAN, DIANA, PAM, KMeans, choose_k, metrics
from tests.support.datasets import EACH_BACKEND, compute_exact_matrix

X, TRUTH = make_blobs(120, centers=[(0, 0), (12, 0), (0, 12), (12, 12)], random_state=0)


@EACH_BACKEND
def test_every_criterion_finds_four_blobs(backend):
    estimator = sklearn.cluster.AgglomerativeClustering()
    choice = choose_k(X, [6, 1, 4, 3, 5, 4], estimator, backend=backend)
    assert choice.ks.tolist() == [1, 3, 4, 5, 6]
    assert choice.best == dict.fromkeys(["silhouette", "calinski_harabasz", "davies_bouldin", "sse"], 4)
    assert sklearn.metrics.adjusted_rand_score(choice.labels, TRUTH) == 1
    for name in ("silhouette", "calinski_harabasz", "davies_bouldin"):
        assert np.isnan(choice.scores[name][0])
        assert choice.scores[name][2] == pytest.approx(getattr(sklearn.metrics, f"{name}_score")(X, TRUTH))
    assert choice.scores["sse"][2] == pytest.approx(metrics.sse(X, TRUTH))
    assert not hasattr(estimator, "labels_")


@pytest.mark.parametrize("estimator_class", [KMeans, PAM, AGNES, DIANA, BIRCH])
def test_accepts_each_estimator(estimator_class):
    assert choose_k(pd.DataFrame(X), range(2, 7), estimator_class(backend="reference"), verbose=1).k == 4


def test_the_default_is_seeded_and_samples_as_scikit_learn_does():
    first, second = (choose_k(X, sample_size=80, random_state=3, backend="reference") for _ in range(2))
    assert (first.k, first.ks.tolist()) == (4, list(range(2, 11)))
    assert_array_equal(first.scores["silhouette"], second.scores["silhouette"])
    seed = np.random.RandomState(3).randint(2**31 - 1)
    expected = sklearn.metrics.silhouette_score(X, first.labels, sample_size=80, random_state=seed)
    assert first.scores["silhouette"][2] == pytest.approx(expected)


def test_criterion_determines_k():
    rows, _ = make_blobs(90, centers=[(0, 0), (8, 0), (200, 0)], random_state=0)
    for criterion, k in [("silhouette", 2), ("calinski_harabasz", 3)]:
        choice = choose_k(rows, range(2, 5), criterion=criterion, random_state=0, backend="reference")
        assert choice.k == len(set(choice.labels)) == k


def test_a_tree_is_built_once(monkeypatch):
    fit, fits = AGNES.fit, []
    monkeypatch.setattr(AGNES, "fit", lambda self, rows, **_: fits.append(self.n_clusters) or fit(self, rows))
    assert choose_k(X, range(2, 8), AGNES(backend="reference")).k == 4
    assert fits == [2]


def test_silhouette_uses_estimator_metric():
    precomputed_result = choose_k(
        compute_exact_matrix(X, "minkowski", 3),
        [3, 4],
        AGNES(linkage="average", metric="precomputed", backend="reference"),
    )
    direct_result = choose_k(
        X, [3, 4], AGNES(linkage="average", metric="minkowski", p=3, backend="reference"), backend="reference"
    )
    assert list(precomputed_result.scores) == ["silhouette"]
    assert_allclose(direct_result.scores["silhouette"], precomputed_result.scores["silhouette"])


def test_sample_includes_tiny_distant_cluster():
    rows = np.random.default_rng(0).normal(size=(80_003, 2))
    rows[-3:] += 700
    choice = choose_k(rows, range(2, 6), sample_size=1000, random_state=0)
    assert choice.k == 2
    assert metrics.silhouette_score(rows, choice.labels, sample_size=1000, random_state=0) > 0.99


@pytest.mark.parametrize("estimator", [None, PAM(metric="haversine", random_state=0, backend="reference")])
def test_haversine_scores_do_not_depend_on_the_longitude(estimator):
    shifted = X + np.array([0, 174])
    shifted[:, 1] = (shifted[:, 1] + 180 + 5.5) % 360 - 180
    options = {"metric": "haversine", "random_state": 0, "backend": "reference"}
    expected, actual = (choose_k(np.radians(rows), [3, 4, 5], estimator, **options) for rows in (X, shifted))
    assert actual.best == expected.best == {"silhouette": 4}
    assert list(actual.scores) == ["silhouette"]
    assert_allclose(actual.scores["silhouette"], expected.scores["silhouette"])


def test_default_estimator_supports_precomputed_distances():
    choice = choose_k(
        compute_exact_matrix(X), [3, 4, 5], metric="precomputed", random_state=0, backend="reference"
    )
    assert sklearn.metrics.adjusted_rand_score(choice.labels, TRUTH) == 1


def test_zero_sse_is_best_under_every_criterion():
    rows = np.repeat([[0.0], [5], [11]], 4, axis=0)
    assert set(choose_k(rows, range(2, 6), AGNES(backend="reference")).best.values()) == {3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"ks": ks}, "ks must") for ks in (5, [], [0], [2.5], [121], KMeans())),
        *(({"estimator": other}, "n_clusters") for other in (DBSCAN(), KMeans, "kmeans")),
        ({"ks": [1], "backend": "reference"}, "not defined"),
        ({"criterion": "gap"}, "criterion must"),
        ({"criterion": "sse", "metric": "precomputed"}, "needs coordinates"),
        ({"criterion": "davies_bouldin", "metric": "cosine"}, "Euclidean metric"),
        ({"sample_size": 1}, "sample_size"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        choose_k(X, **arguments)


def test_pipeline_is_scored_on_its_preprocessed_rows():
    frame = pd.DataFrame({"x": X[:, 0] * 1000, "y": X[:, 1], "plan": np.where(TRUTH % 2, "plus", "basic")})
    frame.loc[::30, "y"] = np.nan
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["x", "y"]), (OneHotEncoder(), ["plan"])
    )
    clusterer = PAM(metric="manhattan", random_state=0, backend="reference")
    choice = choose_k(frame, range(2, 6), make_pipeline(columns, clusterer), backend="reference")
    assert not hasattr(columns, "transformers_")
    expected = choose_k(columns.fit_transform(frame), range(2, 6), clusterer, backend="reference")
    assert choice.k == expected.k == 4
    assert list(choice.scores) == ["silhouette"]
    assert_array_equal(choice.scores["silhouette"], expected.scores["silhouette"])
    with pytest.raises(TypeError, match="takes n_clusters"):
        choose_k(frame, estimator=make_pipeline(columns, DBSCAN()))
