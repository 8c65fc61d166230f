"""Builds and cuts linkage matrices in SciPy's format.

Row ``i`` of a linkage matrix creates node ``n + i`` and holds its two children, its height and its number of
rows. Nodes below ``n`` are the input rows.
"""

from types import ModuleType

import numpy as np

from gpuclust._backends.data import Array

CUT_BLOCK_SIZE = 2**13  # nodes resolved together; few enough to stay in cache


def build_linkage_matrix(children: np.ndarray, heights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Merge i creates node ``n + i``. The lower child comes first, as in SciPy."""
    return np.column_stack([np.sort(children, axis=1), heights, sizes]).astype(np.float64, copy=False)


def relabel_by_first_row(groups: Array, xp: ModuleType = np) -> Array:
    """Int64 labels that number `groups`, which are small non-negative integers, by their first row."""
    first_rows = xp.full(int(groups.max()) + 1, len(groups), np.int32)
    xp.minimum.at(first_rows, groups, xp.arange(len(groups), dtype=np.int32))
    sorted_first_rows = xp.sort(first_rows[first_rows < len(groups)])
    labels = xp.empty(len(first_rows), np.int64)
    labels[groups[sorted_first_rows]] = xp.arange(len(sorted_first_rows))
    return labels.take(groups)


def _jump_by_blocks(parents: np.ndarray, n_rows: int, n_nodes: int) -> None:
    """Point every inner node at its cluster's entry, last block first, since parents come later."""
    for stop in range(n_nodes, n_rows, -CUT_BLOCK_SIZE):
        block = parents[max(n_rows, stop - CUT_BLOCK_SIZE) : stop]
        pending = np.arange(len(block))
        while len(pending):
            block[pending] = ancestors = parents.take(block.take(pending))
            pending = pending[ancestors < n_nodes]


def cut_labels(children: Array, n_clusters: int, xp: ModuleType = np) -> Array:
    """The clusters left by all merges but the last ``n_clusters - 1``, whatever the heights are.

    `xp` is the array module of `children`. Nodes find their clusters by pointer jumping.
    """
    n_rows, n_merges = len(children) + 1, len(children) + 1 - n_clusters
    n_nodes, undone = n_rows + n_merges, children[n_merges:].reshape(-1)
    roots = undone[undone < n_nodes] if len(undone) else slice(n_nodes - 1, n_nodes)
    parents = xp.empty(n_nodes + n_clusters, np.int32)  # after the nodes, one entry for each cluster
    parents[children[:n_merges, 0]] = parents[children[:n_merges, 1]] = xp.arange(
        n_rows, n_nodes, dtype=np.int32
    )
    parents[roots] = parents[n_nodes:] = xp.arange(n_nodes, len(parents), dtype=np.int32)
    if xp is np:
        _jump_by_blocks(parents, n_rows, n_nodes)
    else:  # each pass doubles the reach of every pointer, with no read-back
        for _ in range(n_merges.bit_length()):
            parents = parents.take(parents)
    groups = parents.take(parents[:n_rows])
    groups -= n_nodes
    return relabel_by_first_row(groups, xp)


def count_clusters_below(heights: Array, threshold: float) -> int:
    """The number of clusters if merging stops at the first height of at least `threshold`."""
    is_undone = heights >= threshold
    return len(heights) + 1 - int(is_undone.argmax()) if is_undone.any() else 1


def compute_structure_coefficient(matrix: np.ndarray) -> float:
    """The mean over the rows of ``1 - h / H``, for the height h of a row's own merge and the largest, H."""
    n_rows, heights = len(matrix) + 1, matrix[:, 2]
    if not heights.any():
        return 0.0
    n_leaf_children = (matrix[:, 0] < n_rows).view(np.int8) + (matrix[:, 1] < n_rows).view(np.int8)
    return 1 - float((heights / heights.max() * n_leaf_children).sum()) / n_rows
