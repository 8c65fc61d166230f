"""The AGNES estimator: known results, agreement with SciPy, cuts, weights and invalid input."""

import math
import pickle

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import AgglomerativeClustering as SklearnAgglomerative
from sklearn.utils.estimator_checks import check_estimator

from gpuclust import AGNES, AgglomerativeClustering
from gpuclust._cluster.agnes.algorithm import LINKAGES
from gpuclust._cluster.hierarchy import dendrogram
from gpuclust._cluster.hierarchy.estimator import compute_condensed_starts
from tests.cluster.agnes.naive import verify_linkage
from tests.support.datasets import DATASET_KINDS, EACH_BACKEND, METRICS, compute_exact_matrix, make_dataset

EACH_LINKAGE = pytest.mark.parametrize("linkage", LINKAGES)
ON_HOST = pytest.mark.parametrize("backend", ["reference", "cpu"])
EIGHT_POINTS = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 4), (3, 5), (4, 4), (4, 5)]


def fit_linkage_matrix(X, linkage, backend="reference", weights=None, **options):
    return AGNES(1, linkage=linkage, backend=backend, **options).fit(X, sample_weight=weights).linkage_matrix_


@EACH_BACKEND
def test_textbook_example(backend):
    model = AGNES(2, linkage="centroid", backend=backend).fit(EIGHT_POINTS)
    assert model.children_.tolist() == [[0, 1], [2, 3], [8, 9], [4, 5], [6, 7], [11, 12], [10, 13]]
    assert model.distances_.tolist() == [1] * 6 + [math.sqrt(13)]
    assert model.labels_.tolist() == [0] * 4 + [1] * 4
    assert model.agglomerative_coefficient_ == pytest.approx(1 - 1 / math.sqrt(13))
    assert (model.backend_, model.n_clusters_, model.n_leaves_) == (backend, 2, 8)


@EACH_BACKEND
def test_a_cut_through_an_inversion(backend):
    model = AGNES(2, linkage="centroid", backend=backend).fit([(0, 0), (2, 0), (1, 1.8)])
    assert model.distances_.tolist() == [2, 1.8]
    assert model.labels_.tolist() == [0, 0, 1]
    assert model.cut(distance_threshold=1.9).tolist() == [0, 1, 2]


@EACH_BACKEND
@EACH_LINKAGE
def test_cuts_through_ties_give_exactly_k_clusters(backend, linkage):
    model = AGNES(linkage=linkage, backend=backend).fit([(0, 0), (0, 1), (1, 0), (1, 1)])
    assert [sorted(set(model.cut(k))) for k in range(1, 5)] == [list(range(k)) for k in range(1, 5)]


@EACH_BACKEND
def test_float32_heights_do_not_overflow(backend):
    X = np.zeros((3, 6), np.float32)
    X[:, 0] = 0, 1e20, 3e20
    np.testing.assert_allclose(fit_linkage_matrix(X, "single", backend)[:, 2], [1e20, 2e20], rtol=1e-6)


@pytest.mark.parametrize("n_rows", [2, 46_342, 65_537, 2**30])
def test_the_condensed_index_does_not_wrap_around(n_rows):
    first, middle, last = compute_condensed_starts(np.array([0, n_rows // 2, n_rows - 2]), n_rows).tolist()
    assert (first + 1, last + n_rows - 1) == (0, math.comb(n_rows, 2) - 1)
    assert middle + n_rows // 2 + 1 == math.comb(n_rows, 2) - math.comb(n_rows - n_rows // 2, 2)


@ON_HOST
@EACH_LINKAGE
@pytest.mark.parametrize("form", ["rows", "condensed", "square"])
def test_matches_scipy(backend, linkage, form):
    X = make_dataset("blobs", 150, 6, np.float64)
    X_input = {"rows": X, "condensed": pdist(X), "square": squareform(pdist(X))}[form]
    original = X_input.copy()
    result = fit_linkage_matrix(
        X_input, linkage, backend, metric="euclidean" if form == "rows" else "precomputed"
    )
    np.testing.assert_allclose(result, hierarchy.linkage(X, linkage), rtol=1e-12)
    np.testing.assert_array_equal(X_input, original)


@METRICS
@pytest.mark.parametrize("linkage", ["single", "complete", "average", "weighted"])
def test_reference_is_valid_for_every_metric(linkage, metric, p):
    X = make_dataset("tenths" if metric == "hamming" else "blobs", 40, 5, np.float64, metric)
    verify_linkage(
        fit_linkage_matrix(X, linkage, metric=metric, p=p), linkage, compute_exact_matrix(X, metric, p)
    )


@EACH_LINKAGE
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_the_reference_merges_closest_pairs(linkage, kind):
    X, weights = make_dataset(kind, 40, 3, np.float64), np.random.default_rng(0).lognormal(0, 3, 40)
    verify_linkage(
        fit_linkage_matrix(X, linkage, weights=weights), linkage, compute_exact_matrix(X), X, weights
    )


def test_verifier_detects_invalid_trees():
    X = np.array([[0.0], [1], [5], [7]])
    valid = hierarchy.linkage(X, "average")
    for invalid, message in [
        (valid[[1, 0, 2]], "closer pair"),
        (valid * [1, 1, 1.001, 1], "height"),
        (valid + np.eye(4)[3], "rows"),
    ]:
        with pytest.raises(AssertionError, match=message):
            verify_linkage(invalid, "average", compute_exact_matrix(X))


@ON_HOST
@EACH_LINKAGE
def test_integer_weights_equal_repeated_rows(backend, linkage):
    X, weights = make_dataset("noise", 30, 2, np.float64), np.random.default_rng(0).integers(1, 9, 30)
    copied = fit_linkage_matrix(X.repeat(weights, axis=0), linkage, backend)
    weighted = fit_linkage_matrix(X, linkage, backend, weights)
    np.testing.assert_allclose(weighted[:, 2], copied[-29:, 2], rtol=1e-12)
    assert hierarchy.is_valid_linkage(weighted)
    assert weighted[-1, 3] == 30


@ON_HOST
@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_zero_weight_row_does_not_move_its_centroid(backend, scale):
    Z = fit_linkage_matrix([(0, 0), (9, 0), (10, 0)], "ward", backend, np.array([1, 0, 1]) * scale)
    assert Z[:, :2].tolist() == [[1, 2], [0, 3]]
    np.testing.assert_allclose(Z[:, 2] / math.sqrt(scale), [0, 10], atol=1e-8)


@pytest.mark.parametrize("stop", [{"n_clusters": 7}, {"n_clusters": None, "distance_threshold": 4.0}])
def test_labels_match_scikit_learn_in_order_of_first_row(stop, monkeypatch):
    monkeypatch.setattr(dendrogram, "CUT_BLOCK_SIZE", 16)
    X = make_dataset("noise", 200, 6, np.float64)
    model, baseline, numbers = AgglomerativeClustering(**stop).fit(X), SklearnAgglomerative(**stop).fit(X), {}
    assert model.labels_.tolist() == [numbers.setdefault(label, len(numbers)) for label in baseline.labels_]
    assert model.n_clusters_ == baseline.n_clusters_
    np.testing.assert_array_equal(AGNES().fit(X).cut(**stop), model.labels_)


def test_a_merge_at_the_threshold_is_not_made():
    model = AGNES(None, linkage="single", distance_threshold=2, backend="reference").fit([[0], [1], [3]])
    assert model.labels_.tolist() == [0, 0, 1]
    assert [model.cut(distance_threshold=h).max() + 1 for h in (0, 2.1, math.inf)] == [3, 1, 1]


def test_coefficient_matches_r():
    """From ``cluster::agnes(c(0, 1, 5, 7, 20))$ac``."""
    model = AGNES(linkage="average", backend="reference").fit([[0], [1], [5], [7], [20]])
    assert model.agglomerative_coefficient_ == pytest.approx(0.728358208955224)


@ON_HOST
@EACH_LINKAGE
def test_one_row_and_equal_rows(backend, linkage):
    assert fit_linkage_matrix([(1, 2)], linkage, backend).shape == (0, 4)
    model = AGNES(2, linkage=linkage, backend=backend).fit([(0.0, 1), (-0.0, 1), (0.0, 1)])
    assert model.linkage_matrix_.tolist() == [[0, 1, 0, 2], [2, 3, 0, 3]]
    assert model.agglomerative_coefficient_ == 0


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"linkage": "mean"}, EIGHT_POINTS, "linkage must be one of"),
        ({"metric": "cosine"}, EIGHT_POINTS, "'ward' needs Euclidean"),
        ({"n_clusters": 9}, EIGHT_POINTS, "more than the number of rows"),
        ({"n_clusters": 0}, EIGHT_POINTS, "at least 1"),
        ({"n_clusters": 2.0}, EIGHT_POINTS, "an integer"),
        ({"n_clusters": None}, EIGHT_POINTS, "Exactly one"),
        ({"distance_threshold": 1}, EIGHT_POINTS, "Exactly one"),
        ({"n_clusters": None, "distance_threshold": math.nan}, EIGHT_POINTS, "at least 0"),
        ({}, [(0, 0), (1, math.nan)], "NaN in row 1, column 1"),
        ({"metric": "precomputed"}, EIGHT_POINTS, "square or condensed"),
        ({"metric": "precomputed"}, [1, 2, 3, 4], "for some n; got 4"),
        ({"metric": "precomputed"}, [1, 2, 3, -4, 5, 6], "row 1 to row 2"),
        ({"metric": "precomputed"}, [1, math.nan, 3], "row 0 to row 2"),
        ({"metric": "precomputed"}, [(0, 1), (2, 0)], "must be symmetric; row 0, column 1"),
    ],
)
def test_invalid_input_raises_and_keeps_the_fitted_state(options, X, message):
    model = AGNES(backend="reference").fit(np.eye(3))
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X)
    assert (model.n_features_in_, len(model.cut(3))) == (3, 3)


def test_distance_matrix_passed_as_rows_warns():
    with pytest.warns(UserWarning, match="metric='precomputed'"):
        fit_linkage_matrix(squareform(pdist(EIGHT_POINTS)), "average")


def test_insufficient_memory_raises(monkeypatch):
    monkeypatch.setattr("gpuclust._backends.cpu.get_available_host_bytes", lambda: 50_000)
    with pytest.raises(MemoryError, match="A tree on the cpu backend needs"):
        AGNES(backend="cpu").fit(np.zeros((1000, 2)))
    with pytest.raises(MemoryError, match="needs 80,000 bytes"):
        AGNES(metric="precomputed", backend="cpu").fit(np.ones(4950))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_pickling_and_progress(library, capsys):
    frame = pytest.importorskip(library).DataFrame
    model = AGNES(verbose=1).fit(frame(dict(zip("xy", zip(*EIGHT_POINTS, strict=True), strict=True))))
    assert "100/100" in capsys.readouterr().err
    assert model.feature_names_in_.tolist() == ["x", "y"]
    assert pickle.loads(pickle.dumps(model)).cut(2).tolist() == [0] * 4 + [1] * 4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learn_checks():
    assert any(result["status"] == "passed" for result in check_estimator(AGNES(backend="reference")))
