import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import k_distances, nearest_neighbors
from gpuclust._neighbors import cpu_knn, scan_knn
from gpuclust_kernels.distances.cpu_quantized import HAS_INT16_DOT
from tests.neighbors.test_knn import check_neighbors
from tests.support.datasets import DATASET_KINDS, DTYPES, make_dataset

pytestmark = pytest.mark.skipif(not HAS_INT16_DOT, reason="the processor has no 16-bit dot products")


@pytest.fixture(autouse=True)
def scan_small_inputs(monkeypatch):
    monkeypatch.setattr(cpu_knn, "MIN_PRODUCTS_FOR_SCAN", 0)
    monkeypatch.setattr(cpu_knn, "MIN_ROWS_PER_NEIGHBOR", 0)


@pytest.fixture
def tree_query_counts(monkeypatch):
    """The number of queries of each tree search that follows a pilot run or a scan."""
    counts, search = [], scan_knn.find_nearest_in_tree
    monkeypatch.setattr(
        scan_knn, "find_nearest_in_tree", lambda *args: counts.append(len(args[1])) or search(*args)
    )
    return counts


@DTYPES
@pytest.mark.parametrize(
    "metric",
    [
        "euclidean",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("sqeuclidean", "cosine", "correlation")
        ),
    ],
)
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_ill_conditioned_data(kind, metric, dtype):
    for seed, n_features in enumerate([9, 70]):
        X = make_dataset(
            kind, np.random.default_rng(seed).integers(260, 500), n_features, dtype, metric, seed
        )
        check_neighbors(X, None, "cpu", [1, 7, 30, len(X)], metric)
        check_neighbors(X[:90], X[60:], "cpu", [2, 40], metric)


@pytest.mark.simd
@pytest.mark.parametrize("n_rows", [1, 2, 15, 16, 17, 33, 65])
def test_sizes_around_a_panel(tree_query_counts, n_rows):
    X, Y = make_dataset("noise", 19, 11, np.float32), make_dataset("noise", n_rows, 11, np.float32, seed=1)
    check_neighbors(Y, None, "cpu", [1, n_rows])
    check_neighbors(X, Y, "cpu", [1, n_rows])
    assert not tree_query_counts


@pytest.mark.parametrize("n_threads", [1, 7])
@pytest.mark.parametrize("shortlist_bytes", [0, 2**26])
def test_threads_and_batches_do_not_change_the_result(
    monkeypatch, tree_query_counts, n_threads, shortlist_bytes
):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", str(n_threads))
    monkeypatch.setattr(cpu_knn, "MIN_SHORTLIST_BYTES", shortlist_bytes)
    monkeypatch.setattr("gpuclust_kernels.runtime.cpu.threads.MIN_RANGE_NS", 1)
    X = make_dataset("noise", 1501, 12, np.float32)
    check_neighbors(X, None, "cpu", [20])
    assert_array_equal(k_distances(X, 20, backend="cpu"), nearest_neighbors(X, 20, backend="cpu")[1][:, -1])
    assert not tree_query_counts


@pytest.mark.parametrize(("n_copies", "expected_counts"), [(20, []), (100, [300])])
def test_unresolved_rows_get_a_longer_shortlist_and_then_the_tree(
    tree_query_counts, n_copies, expected_counts
):
    """The copies differ by less than the quantization step."""
    X = make_dataset("noise", 500, 48, np.float32)
    X[: 3 * n_copies] = (X[:3] * 5).repeat(n_copies, axis=0) + 1e-5 * X[: 3 * n_copies]
    check_neighbors(X, None, "cpu", [3])
    assert tree_query_counts == expected_counts


def test_duplicates_take_the_tree_without_a_full_scan(monkeypatch, tree_query_counts):
    monkeypatch.setattr(cpu_knn, "MIN_QUERIES_FOR_SAMPLE", 0)
    check_neighbors(make_dataset("noise", 20, 48, np.float32).repeat(15, axis=0), None, "cpu", [3])
    assert tree_query_counts == [300]


def test_the_pilot_run_selects_the_tree_only_if_it_prunes(monkeypatch, tree_query_counts):
    monkeypatch.setattr(cpu_knn, "MIN_QUERIES_FOR_PILOT", 0)
    X = make_dataset("noise", 1024, 16, np.float32)
    check_neighbors(X, None, "cpu", [5])
    assert not tree_query_counts
    X[:, 0] *= 1000
    check_neighbors(X, None, "cpu", [5])
    assert tree_query_counts == [1024]


@pytest.mark.parametrize(("mean_ratio", "max_ratio"), [(1.5, 2.3), (0.5, 2.3), (1.5, 1.1)])
@pytest.mark.parametrize("kind", ["noise", "lattice"])
def test_long_shortlists_survive_a_wrong_limit(monkeypatch, kind, mean_ratio, max_ratio):
    """The second case collects too few scores for most queries, and the third too many."""
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "3")
    monkeypatch.setattr(cpu_knn, "MEAN_KEY_RATIO", mean_ratio)
    monkeypatch.setattr(cpu_knn, "MAX_KEY_RATIO", max_ratio)
    X = make_dataset(kind, 900, 12, np.float32)
    check_neighbors(X, None, "cpu", [90, 400])
    check_neighbors(X[:50] + 1, X, "cpu", [150])
