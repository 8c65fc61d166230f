"""Cuts a tree in one sequential pass."""

import numpy as np

from gpuclust_kernels.agnes.common import NONE, load_int
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, set_item
from gpuclust_kernels.runtime.primitives import Array


@kernel
def _label_rows(children: Array, n_merges: int, roots: Array, labels: Array) -> None:
    """`roots` has an entry for each node, and then holds a cluster's label at its inner root."""
    n_rows, n_labels = len(labels), 0
    for node in range(n_rows + n_merges):
        set_item(roots, node, node)
    for merge in range(n_merges - 1, -1, -1):
        root = get_item(roots, n_rows + merge)
        set_item(roots, get_item(children, 2 * merge), root)
        set_item(roots, get_item(children, 2 * merge + 1), root)
        set_item(roots, n_rows + merge, NONE)
    for row in range(n_rows):
        root = load_int(roots, row)
        if root == row or get_item(roots, root) == NONE:
            set_item(roots, root, n_labels)
            n_labels += 1
        set_item(labels, row, get_item(roots, root))


def cut_labels(children: np.ndarray, n_clusters: int) -> np.ndarray:
    """The int64 labels left by all merges but the last ``n_clusters - 1``, numbered by their first row."""
    n_rows = len(children) + 1
    labels = np.empty(n_rows, np.int64)
    _label_rows(children, n_rows - n_clusters, np.empty(2 * n_rows, np.int32), labels)
    return labels
