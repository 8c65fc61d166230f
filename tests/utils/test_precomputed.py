"""What every call that takes a distance matrix accepts as rounding, and what it rejects."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, squareform
from sklearn.metrics.pairwise import cosine_similarity

from gpuclust import AGNES, DBSCAN, DIANA, PAM, count_neighbors, k_distances, metrics, suggest_eps
from tests.support.datasets import DTYPES, EACH_BACKEND

GROUPS = np.arange(30) % 3
X = np.random.default_rng(0).normal(size=(30, 3)) + 30 * np.eye(3)[GROUPS]
X[3] = X[0]
DISTANCES = cdist(X, X)
OPTIONS = {"metric": "precomputed", "backend": "reference"}
CALLS = {
    "agnes": AGNES(3, linkage="average", **OPTIONS).fit_predict,
    "diana": DIANA(3, **OPTIONS).fit_predict,
    "pam": PAM(3, random_state=0, **OPTIONS).fit_predict,
    "dbscan": DBSCAN(0.1, **OPTIONS).fit_predict,
    "k_distances": lambda matrix: k_distances(matrix, 2, **OPTIONS),
    "silhouette": lambda matrix: metrics.silhouette_samples(matrix, GROUPS, **OPTIONS),
}
EACH_CALL = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@EACH_CALL
@pytest.mark.parametrize(("computed", "stored"), [("f8", "f8"), ("f4", "f4"), ("f4", "f8")])
def test_negative_rounding_errors_count_as_zero(call, computed, stored):
    matrix = (1 - cosine_similarity(X.astype(computed))).astype(stored)
    matrix[0, 3] = matrix[3, 0] = matrix[1, 1] = -np.finfo(computed).eps
    matrix.flags.writeable = False
    assert_array_equal(call(matrix), call(matrix.clip(0)))


@EACH_BACKEND
def test_negative_rounding_errors_in_condensed_sparse_and_square_matrices(backend):
    matrix, options = DISTANCES.copy(), {"metric": "precomputed", "backend": backend}
    matrix[0, 3] = matrix[3, 0] = -2e-16
    assert AGNES(linkage="single", **options).fit(squareform(matrix)).distances_[0] == 0
    for distances in (matrix, scipy.sparse.csr_array(matrix)):
        assert k_distances(distances, 2, **options).min() == 0


@EACH_CALL
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_negative_distances_are_rejected_at_any_scale(call, scale):
    with pytest.raises(ValueError, match=r"row 0, column 1.*negative"):
        call(-scale * DISTANCES)


@EACH_CALL
@pytest.mark.parametrize("triangle", [np.tril, np.triu])
def test_a_triangular_matrix_is_rejected(call, triangle):
    matrix = triangle(DISTANCES)
    matrix[4, 9] = matrix[9, 4] = 999_999
    with pytest.raises(ValueError, match=r"(symmetric|triangular).*row \d, column \d holds"):
        call(matrix)


@EACH_BACKEND
@pytest.mark.parametrize("placeholder", [999_999, 1e30])
def test_placeholders_do_not_hide_an_asymmetric_pair(backend, placeholder):
    matrix = np.where(GROUPS[:, None] == GROUPS, DISTANCES, placeholder)
    matrix *= 1 + 1e-7 * np.random.default_rng(0).random(matrix.shape)
    model = AGNES(3, linkage="single", metric="precomputed", backend=backend)
    assert_array_equal(model.fit_predict(matrix), GROUPS)
    matrix[7, 1] *= 1.01
    with pytest.raises(ValueError, match="symmetric; row 1, column 7"):
        model.fit(matrix)


@EACH_BACKEND
@DTYPES
def test_unreachable_pairs_are_not_neighbors(backend, dtype):
    options = {"metric": "precomputed", "backend": backend}
    for unreachable, eps in [(np.inf, 10), (np.finfo(dtype).max, 10), (np.inf, np.inf)]:
        matrix = np.where(GROUPS[:, None] == GROUPS, DISTANCES, unreachable).astype(dtype)
        for distances in (matrix, scipy.sparse.csr_array(matrix)):
            model = DBSCAN(eps, **options).fit(distances)
            assert_array_equal(model.labels_, GROUPS)
            assert_array_equal(model.predict(distances[:4]), GROUPS[:4])
        assert_array_equal(count_neighbors(matrix, eps, **options), 10)
        assert_allclose(suggest_eps(matrix, **options), suggest_eps(DISTANCES, **OPTIONS), rtol=1e-6)


@EACH_BACKEND
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "negative")])
def test_infinity_does_not_hide_an_invalid_distance(backend, value, message):
    matrix = DISTANCES.copy()
    matrix[0, 1], matrix[2, 5] = np.inf, value
    with pytest.raises(ValueError, match=message) as error:
        DBSCAN(metric="precomputed", backend=backend).fit(matrix)
    assert "row 2, column 5" in str(error.value)
