"""The CPU's table search, on each kind of lower bound, and its fallback to the streaming search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import PAM
from gpuclust._cluster.kmedoids import cpu_distinct, cpu_matrix, cpu_table
from gpuclust_kernels.distances.cpu_quantized import HAS_INT16_DOT
from gpuclust_kernels.runtime.lanes import LANES
from tests.cluster.kmedoids.test_estimator import FEW_DISTINCT_ROWS, assert_matches_reference
from tests.support.datasets import DATASET_KINDS, METRICS, compute_exact_matrix, make_dataset

THOROUGH = pytest.mark.thorough
# Settings of `cpu_matrix` that force each kind of bound for small inputs, however loose it is.
_ROUNDED = {"MIN_PRODUCTS_FOR_ROUNDING": 0, "MAX_ERROR_FRACTION": 1e30}
BOUND_KINDS = {
    "float": _ROUNDED | {"MIN_FEATURES_FOR_QUANTIZATION": 10**9},
    "int16": _ROUNDED | {"MIN_FEATURES_FOR_QUANTIZATION": 1},
    "computed": _ROUNDED | {"CACHED_MATRIX_BYTES": 0, "MAX_FEATURES_WITHOUT_MATRIX": 10**9},
}


@pytest.fixture
def searches(monkeypatch):
    """Each result of `TableSwapSearch.try_create`."""
    results, create_search = [], cpu_table.TableSwapSearch.try_create
    monkeypatch.setattr(
        cpu_table.TableSwapSearch,
        "try_create",
        lambda *args: results.append(create_search(*args)) or results[-1],
    )
    return results


@pytest.fixture(params=BOUND_KINDS)
def bound_kind(request, monkeypatch):
    for name, value in BOUND_KINDS[request.param].items():
        monkeypatch.setattr(cpu_matrix, name, value)


def assert_lower_bounds(search, D, weights):
    """Check the stored distances, and the table of a search that has ended."""
    n_rows, size, medoids = len(D), search._pairs.padded_size, search.get_medoids()
    if len(search._pairs.matrix):
        matrix = search._pairs.matrix.reshape(-1, size, LANES).swapaxes(0, 1).reshape(size, size)
        assert (matrix[:n_rows, :n_rows] <= D).all()
    sums = search._search.table.sums.reshape(-1, len(medoids) + 1, LANES).swapaxes(0, 1).reshape(-1, size)
    nearest = D[:, medoids].min(axis=1, keepdims=True)
    for slot, losses in enumerate(sums[:-1]):
        remaining = D[:, np.delete(medoids, slot)].min(axis=1, keepdims=True)
        expected = weights @ (np.minimum(D, remaining) - nearest)
        bounds = (losses.astype(np.float64) + sums[-1])[:n_rows]
        assert (bounds <= expected + 1e-13 * (weights @ nearest + search._min_cost) + 1e-30).all()
    return bounds, expected


def check_ill_conditioned_data(searches, metric, dtype, p=None):
    n_checked = 0
    for seed, kind in enumerate(DATASET_KINDS):
        rng = np.random.default_rng(seed)
        n_rows, n_features, k = rng.integers([70, 3, 2], [130, 40, 30])
        X, weights = make_dataset(kind, n_rows, n_features, dtype, metric, seed), 1 + rng.random(n_rows) / 2
        assert_matches_reference(X, "cpu", k, [PAM()], weights, metric=metric, p=p)
        if (search := searches.pop()) is not None:
            assert_lower_bounds(search, compute_exact_matrix(X, metric, p), weights)
            n_checked += 1
    assert n_checked >= len(DATASET_KINDS) // 2


@FEW_DISTINCT_ROWS
def test_bounds_hold_on_ill_conditioned_data(searches, bound_kind):
    check_ill_conditioned_data(searches, "euclidean", np.float32)


@THOROUGH
@FEW_DISTINCT_ROWS
@METRICS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bounds_hold_for_every_metric(searches, bound_kind, metric, p, dtype):
    check_ill_conditioned_data(searches, metric, dtype, p)


def test_table_stays_tight_under_updates_from_the_log(searches):
    X = make_dataset("noise", 400, 3, np.float32)
    assert PAM(60, method="pam", init="random", random_state=0, backend="cpu").fit(X).n_swaps_ > 30
    bounds, expected = assert_lower_bounds(searches[0], compute_exact_matrix(X), np.ones(len(X)))
    assert_allclose(bounds, expected, atol=2e-3)


@pytest.mark.skipif(not HAS_INT16_DOT, reason="the processor has no 16-bit dot products")
@pytest.mark.parametrize(("spread", "expected_bits"), [(1, 16), (1e-3, 0)])
def test_tight_clusters_keep_float32_scores(monkeypatch, spread, expected_bits):
    bits, fill_matrix = [], cpu_matrix._fill_matrix
    monkeypatch.setattr(cpu_matrix, "_fill_matrix", lambda *args: bits.append(args[1]) or fill_matrix(*args))
    noise = make_dataset("noise", 200, 130, np.float32)
    assert_matches_reference(noise[:2].repeat(100, axis=0) + spread * noise, "cpu", 5, [PAM()])
    assert bits == [expected_bits]


def test_leaves_updated_ahead_of_their_turn_do_not_change_the_result(monkeypatch, searches):
    X, model = make_dataset("blobs", 3000, 4, np.float32), PAM(70, random_state=0, backend="cpu")
    monkeypatch.setattr(cpu_table, "MIN_PARALLEL_NS", 0.0)
    medoids, labels, n_swaps = model.fit(X).medoid_indices_, model.labels_, model.n_swaps_
    monkeypatch.setattr(cpu_table, "MAX_ROWS", 0)
    assert_array_equal(model.fit(X).medoid_indices_, medoids)
    assert_array_equal(model.labels_, labels)
    assert model.n_swaps_ == n_swaps
    assert [search is None for search in searches] == [False, True]


@FEW_DISTINCT_ROWS
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_streaming_search_matches_reference(monkeypatch, kind):
    monkeypatch.setattr(cpu_table, "MAX_ROWS", 0)
    X = make_dataset(kind, 70, 5, np.float32)
    assert_matches_reference(X, "cpu", len(kind), weights=np.arange(70) % 4)


def test_matrix_respects_the_memory_limit(monkeypatch, searches):
    X = make_dataset("noise", 1000, 3, np.float32)
    monkeypatch.setenv("GPUCLUST_MEMORY", "2MB")
    PAM(3, random_state=0, backend="cpu").fit(X)
    assert len(searches[0]._pairs.matrix) == 0


@FEW_DISTINCT_ROWS
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n_distinct", "k"), [(1, 3), (5, 9), (40, 1), (40, 7), (70, 30)])
def test_search_on_distinct_rows_matches_reference(monkeypatch, searches, metric, n_distinct, k):
    monkeypatch.setattr(cpu_distinct, "MIN_PRODUCTS_FOR_HASHING", 0)
    rng = np.random.default_rng(k)
    X = np.float32(rng.integers(-2, 3, (n_distinct, 10)))[rng.integers(n_distinct, size=150)]
    X[:3] = 0
    assert_matches_reference(X, "cpu", k, weights=rng.integers(0, 4, len(X)) / 3, metric=metric)
    assert {len(search._rows.X) for search in searches} == {len(np.unique(X, axis=0))}
