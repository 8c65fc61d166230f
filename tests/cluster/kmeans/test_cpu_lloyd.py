"""The CPU's bounds, formats and grouping of duplicates must leave Lloyd's result unchanged."""

import numpy as np
import pytest

from gpuclust import KMeans
from gpuclust._cluster.kmeans import cpu_duplicates
from gpuclust._nearest_center.cpu_lloyd import LloydSearch
from gpuclust_kernels.lloyd.cpu_duplicates import try_hash_rows
from gpuclust_kernels.lloyd.cpu_state import ACTIVE_ROWS, IMPRECISE, IS_PRUNING, SCORED_PAIRS
from tests.cluster.kmeans.test_estimator import FEW_DISTINCT_ROWS, assert_backend_parity
from tests.support.datasets import DATASET_KINDS, make_dataset


@pytest.fixture
def passes(monkeypatch):
    """The outcome, the status and the format of each pass."""
    records, run_iterations = [], LloydSearch._run_iterations

    def run_one_iteration(self, first_step, max_count):
        is_quantized = len(self._arrays.rows.words) > 0
        outcome = run_iterations(self, first_step, 1)
        records.append((outcome, self._arrays.status.copy(), is_quantized))
        return outcome

    monkeypatch.setattr(LloydSearch, "_run_iterations", run_one_iteration)
    return records


@pytest.fixture
def searched_row_counts(monkeypatch):
    counts, assign = [], LloydSearch.assign

    def record_row_count(self, centers, shifts=None):
        counts.append(len(labels := assign(self, centers, shifts)))
        return labels

    monkeypatch.setattr(LloydSearch, "assign", record_row_count)
    return counts


def assert_parity_from_first_rows(X, k, max_iter=12, **parameters):
    assert_backend_parity(X, "cpu", n_clusters=k, init=X[:k], tol=0, max_iter=max_iter, **parameters)


def test_narrow_rows_skip_most_rows_and_centers(passes):
    assert_parity_from_first_rows(np.random.default_rng(0).standard_t(2, (6001, 2)).astype(np.float32), 150)
    status = passes[-1][1]
    assert status[IS_PRUNING]
    assert status[ACTIVE_ROWS] < 6001 * 0.7
    assert status[SCORED_PAIRS] < status[ACTIVE_ROWS] * 150 / 2


@pytest.mark.parametrize("n_features", [21, 150])
def test_wide_rows_without_clusters_skip_centers_by_panel(passes, n_features):
    X = np.random.default_rng(0).standard_t(2, (1501, n_features)).astype(np.float32)
    assert_parity_from_first_rows(X, 41)
    assert any(not status[IS_PRUNING] and status[SCORED_PAIRS] < 1501 * 41 / 2 for _, status, _ in passes)


def test_floats_replace_int16_if_it_leaves_many_rows_ambiguous(passes):
    X = make_dataset("noise", 2000, 16, np.float32)
    X[::2] += 1e5
    assert_parity_from_first_rows(X, 40, max_iter=4)
    assert (passes[0][0] == IMPRECISE) == passes[0][2]
    assert not passes[-1][2]


@pytest.mark.parametrize("thread_count", ["1", "3"])
def test_empty_clusters_between_iterations(monkeypatch, thread_count):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", thread_count)
    X = make_dataset("blobs", 9000, 5, np.float32)
    assert_backend_parity(X, "cpu", n_clusters=30, init=X[:30] * 4, tol=0, max_iter=10)


def make_repeated_rows(n_distinct, n_features, dtype):
    rng = np.random.default_rng(0)
    return rng.standard_normal((n_distinct, n_features)).astype(dtype)[rng.integers(n_distinct, size=5000)]


@pytest.mark.parametrize(
    ("dtype", "metric", "weight"),
    [(np.float32, "euclidean", None), (np.float64, "euclidean", 0.3), (np.float32, "cosine", None)],
)
def test_duplicates_are_searched_once(monkeypatch, dtype, metric, weight):
    counts, make_state = [], cpu_duplicates.InMemoryLloydState
    monkeypatch.setattr(
        cpu_duplicates,
        "InMemoryLloydState",
        lambda data, *args: counts.append(len(data.X)) or make_state(data, *args),
    )
    X = make_repeated_rows(120, 11, dtype)
    assert_backend_parity(X, "cpu", weight, n_clusters=7, metric=metric, n_init=2, random_state=0)
    assert counts == [120, 120]


def test_relocation_separates_a_row_from_its_duplicates(searched_row_counts):
    X = make_repeated_rows(120, 3, np.float32)
    init = np.concatenate([X[:4], X[:3] + 100])
    assert_backend_parity(X, "cpu", n_clusters=7, init=init, tol=0)
    assert searched_row_counts[:2] == [120, 5000]


@FEW_DISTINCT_ROWS
def test_fewer_distinct_rows_than_clusters(searched_row_counts):
    assert_backend_parity(make_repeated_rows(5, 3, np.float32), "cpu", n_clusters=9, random_state=0)
    assert set(searched_row_counts) == {5}


def test_rows_with_their_own_weights_are_not_grouped(searched_row_counts):
    X, weights = make_repeated_rows(120, 3, np.float32), np.random.default_rng(1).random(5000)
    KMeans(7, random_state=0, backend="cpu").fit(X, sample_weight=weights)
    assert set(searched_row_counts) == {5000}


@pytest.mark.parametrize("n_features", [1, 8, 19])
def test_hashing_groups_exactly_the_equal_rows(monkeypatch, n_features):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "5")
    X = np.zeros((100_000, n_features), np.float32)
    X[:, -1] = np.random.default_rng(0).integers(900, size=len(X))
    table, slots = try_hash_rows(X, 1000)
    np.testing.assert_array_equal(X[table[slots]], X)
    assert np.count_nonzero(table >= 0) == 900
    assert try_hash_rows(X, 100) is None


@pytest.mark.thorough
@FEW_DISTINCT_ROWS
@pytest.mark.parametrize("seed", range(60))
def test_random_jobs_match_the_reference(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", str(rng.integers(1, 5)))
    monkeypatch.setattr("gpuclust._nearest_center.cpu_lloyd.MIN_PRODUCTS_FOR_INT16", 0)
    n_features, k = (int(2 ** rng.uniform(0, 7)) for _ in range(2))
    n_rows = int(rng.integers(k, min(6000, 3_000_000 // (n_features * k)) + k))
    kind, dtype = rng.choice(list(DATASET_KINDS)), rng.choice([np.float32, np.float64])
    X = make_dataset(kind, n_rows, n_features, dtype, seed=seed)
    weights = rng.integers(0, 4, n_rows) + (np.arange(n_rows) == 0) if seed % 3 == 0 else None
    assert_parity_from_first_rows(X, k, weights=weights)
