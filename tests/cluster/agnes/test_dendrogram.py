"""Building and cutting a linkage matrix on each target, for trees of every shape."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.cluster.hierarchy import fcluster

from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.agnes.dispatch import build_linkage_matrix
from gpuclust._cluster.hierarchy.dendrogram import cut_labels
from tests.support.datasets import EACH_TARGET

# For rows 1, 2, ..., the earlier row that each is joined to.
PARENTS = {
    "random": lambda rng, rows: rng.integers(rows),
    "path": lambda rng, rows: rows - 1,
    "star": lambda rng, rows: rows * 0,
}


def build_matrix(backend_name, firsts, seconds):
    backend = choose_backend(backend_name, DispatchCost(False, 0, 0))
    merges = firsts.astype(np.int32), seconds.astype(np.int32), np.arange(1.0, len(firsts) + 1)
    return backend, build_linkage_matrix(backend, *map(backend.to_device, merges))


@EACH_TARGET
@pytest.mark.parametrize(
    ("shape", "n_rows", "is_shuffled"),
    [
        *(("random", n_rows, True) for n_rows in (1, 2, 3, 65, 66, 300, 8300)),
        ("path", 140, False),
        ("path", 140, True),
        ("star", 140, True),
    ],
)
def test_linkage_matrix_and_cuts_equal_the_reference(backend, shape, n_rows, is_shuffled):
    rng, rows = np.random.default_rng(n_rows), np.arange(1, n_rows)
    order = rng.permutation(n_rows - 1) if is_shuffled else rows - 1
    firsts, seconds = PARENTS[shape](rng, rows)[order], rows[order]
    target, matrix = build_matrix(backend, firsts, seconds)
    expected = build_matrix("reference", firsts, seconds)[1]
    assert_array_equal(target.to_host(matrix), expected, strict=True)
    for n_clusters in {1, min(7, n_rows), max(1, n_rows - 1)}:
        labels = target.to_host(cut_labels(matrix[:, :2].astype(np.int64), n_clusters, target.xp))
        groups, numbers = fcluster(expected, n_clusters, "maxclust") if n_rows > 1 else [1], {}
        assert labels.tolist() == [numbers.setdefault(group, len(numbers)) for group in groups]
