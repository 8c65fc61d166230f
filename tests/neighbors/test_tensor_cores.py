"""The k nearest neighbors on the tensor tile, and when a tree takes over."""

import numpy as np
import pytest

from gpuclust import k_distances
from tests.neighbors.test_knn import check_neighbors
from tests.support.datasets import DATASET_KINDS, compute_exact_matrix, make_dataset

pytestmark = pytest.mark.cuda


@pytest.fixture
def tree_query_counts(device, monkeypatch):
    """Sends small inputs to the tile, and records how many queries each tree search gets."""
    import cupy

    from gpuclust._neighbors import cuda_knn, scan_knn

    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no tensor tile")
    counts, search = [], cuda_knn.find_nearest_in_tree
    monkeypatch.setattr(cuda_knn, "MIN_PAIRS_FOR_TENSOR_CORES", 0)
    monkeypatch.setattr(cuda_knn, "MIN_SEED_TILES", 1)
    for module in cuda_knn, scan_knn:
        monkeypatch.setattr(
            module, "find_nearest_in_tree", lambda *args: counts.append(len(args[1])) or search(*args)
        )
    return counts


def test_several_stages_and_batches(tree_query_counts, monkeypatch):
    monkeypatch.setattr("gpuclust._backends.cuda.CudaBackend.get_chunk_bytes", lambda *_: 1)
    Y = make_dataset("blobs", 1100, 20, np.float32)
    check_neighbors(Y[np.argsort(Y[:, 0])[:150]] + 0.1, Y[np.argsort(Y[:, 0])], "cuda", [2])
    assert tree_query_counts == []


def test_ties_go_to_the_lowest_index(tree_query_counts):
    X = make_dataset("lattice", 270, 12, np.float32)
    check_neighbors(X, None, "cuda", [4])
    assert (k_distances(X, 4, backend="cuda") == np.sort(compute_exact_matrix(X))[:, 3]).all()
    assert tree_query_counts == []


def test_queries_with_too_many_candidates_take_the_tree(tree_query_counts):
    Y = make_dataset("noise", 400, 12, np.float32)
    Y[::4] = 50
    check_neighbors(Y[:20], Y, "cuda", [3])
    assert tree_query_counts == [5]


@pytest.mark.parametrize(("varying_columns", "expected_counts"), [(1, [40]), (12, [])])
def test_the_pilot_chooses_the_tree_if_it_prunes(
    tree_query_counts, monkeypatch, varying_columns, expected_counts
):
    monkeypatch.setattr("gpuclust._neighbors.cuda_knn.MIN_PAIRS_FOR_PILOT", 0)
    Y = make_dataset("noise", 1100, 12, np.float32)
    Y[:, varying_columns:] = 0
    check_neighbors(Y[:40], Y, "cuda", [2])
    assert tree_query_counts == expected_counts


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("metric", "dtype"), [("euclidean", np.float32), ("sqeuclidean", np.float64), ("correlation", np.float32)]
)
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_ill_conditioned_data(tree_query_counts, kind, metric, dtype):
    Y = make_dataset(kind, 400, 40, dtype, metric)
    check_neighbors(Y[:60], Y[30:], "cuda", [1, 4], metric)


@pytest.mark.thorough
def test_the_tile_of_older_gpus(emulated_device, tree_query_counts):
    emulated_device.capability = (8, 0)
    check_neighbors(make_dataset("noise", 270, 40, np.float32), None, "cuda", [4])
    assert tree_query_counts == []
