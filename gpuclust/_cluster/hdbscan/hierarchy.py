"""The canonical hierarchy of HDBSCAN, in which all edges of equal length are one event.

At level h, the graph has the rows and edges whose core distance or length is at most h. A node is a connected
component of that graph, at the lowest level at which it exists. So a node may have any number of children,
and the hierarchy is the same for every minimum spanning tree, up to the numbering of nodes of equal height.
"""

from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._cluster.agnes.dispatch import build_linkage_matrix
from gpuclust._cluster.hdbscan.dispatch import make_tree_passes
from gpuclust._cluster.hdbscan.protocol import Edges
from gpuclust._cluster.hierarchy.dendrogram import relabel_by_first_row
from gpuclust_kernels.runtime.profiling import mark_phase


class Hierarchy(NamedTuple):
    """A parent has a higher index and a greater height than its children. The root is its own parent."""

    row_nodes: Array  # int64 per row: the lowest node that contains it
    parents: Array  # int64 per node
    heights: Array
    sizes: Array  # float64: the total weight of its rows


def _collapse_ties(backend: Backend, matrix: Array, heights: Array) -> Hierarchy:
    """Make one node of each connected group of merges at the same height in the linkage `matrix`."""
    xp, n_rows = backend.xp, len(heights) + 1
    merges, links = xp.arange(n_rows - 1), xp.empty(2 * n_rows - 1, np.int64)
    links[matrix[:, 0].astype(np.int64)] = links[matrix[:, 1].astype(np.int64)] = merges
    links[-1] = n_rows - 2
    merge_parents = links[n_rows:]
    is_last = backend.take(heights, merge_parents) != heights
    is_last[-1] = True
    last_merges = make_tree_passes(backend).find_roots(xp.where(is_last, merges, merge_parents))
    nodes, kept = backend.take(xp.cumsum(is_last) - 1, last_merges), xp.flatnonzero(is_last)
    return Hierarchy(
        backend.take(nodes, links[:n_rows]),
        backend.take(nodes, merge_parents.take(kept)),
        heights.take(kept),
        matrix[:, 3][kept],
    )


def _apply_weights(
    backend: Backend, hierarchy: Hierarchy, core_distances: Array, weights: Array
) -> Hierarchy:
    """A heavy row gets a node at its core distance: it can be a cluster, as its copies could."""
    xp, (row_nodes, parents, heights, _) = backend.xp, hierarchy
    heavy = xp.flatnonzero((weights > 1) & (core_distances < heights[row_nodes]))
    parents = xp.concatenate([row_nodes[heavy], parents]) + len(heavy)
    row_nodes = row_nodes + len(heavy)
    row_nodes[heavy] = xp.arange(len(heavy))
    sizes = make_tree_passes(backend).reduce_subtrees(
        backend.to_host(parents), backend.to_host(xp.bincount(row_nodes, weights, len(parents))), np.add
    )
    return Hierarchy(
        row_nodes, parents, xp.concatenate([core_distances[heavy], heights]), backend.to_device(sizes)
    )


@mark_phase("HDBSCAN hierarchy")
def build_hierarchy(
    backend: Backend, edges: Edges, core_distances: Array, weights: Array | None, alpha: float
) -> Hierarchy:
    """From the results of `build_spanning_tree`."""
    order = edges.lengths.argsort()
    firsts, seconds, heights = (array[order] for array in edges)
    heights /= alpha
    hierarchy = _collapse_ties(backend, build_linkage_matrix(backend, firsts, seconds, heights), heights)
    if weights is None:
        return hierarchy
    return _apply_weights(backend, hierarchy, core_distances / alpha, weights)


def find_first_rows(backend: Backend, row_nodes: Array, parents: np.ndarray) -> np.ndarray:
    """The lowest row in the subtree of each node. `parents` and the result are on the host."""
    xp = backend.xp
    first_rows = xp.full(len(parents), len(row_nodes), np.int32)
    xp.minimum.at(first_rows, row_nodes, xp.arange(len(row_nodes), dtype=np.int32))
    first_rows = backend.to_host(first_rows).astype(np.float64)
    return make_tree_passes(backend).reduce_subtrees(parents, first_rows, np.minimum).astype(np.int32)


def to_linkage_matrix(backend: Backend, hierarchy: Hierarchy) -> Array:
    """A node's children join it in the order of their lowest rows, and so do the nodes of one height."""
    xp, (row_nodes, parents, heights, _) = backend.xp, hierarchy
    first_rows = backend.to_device(find_first_rows(backend, row_nodes, backend.to_host(parents)))
    nodes = xp.concatenate([row_nodes, parents])
    seconds = xp.concatenate([xp.arange(len(row_nodes), dtype=np.int32), first_rows])
    is_merge = first_rows[nodes] != seconds
    nodes, seconds = nodes[is_merge], seconds[is_merge]
    firsts, heights = first_rows[nodes], heights[nodes]
    order = xp.lexsort(xp.stack([seconds, firsts, heights]))
    return build_linkage_matrix(backend, firsts[order], seconds[order], heights[order])


def cut_hierarchy(backend: Backend, hierarchy: Hierarchy, distance: float, min_cluster_size: int) -> Array:
    """Label the components below the level `distance` that reach `min_cluster_size`, and the rest -1."""
    xp, (row_nodes, parents, heights, sizes) = backend.xp, hierarchy
    links = xp.where(heights[parents] < distance, parents, xp.arange(len(parents)))
    groups, is_linked = make_tree_passes(backend).find_roots(links)[row_nodes], heights[row_nodes] < distance
    if min_cluster_size == 1:  # as in scikit-learn, even a row that is not core is then a cluster
        return relabel_by_first_row(xp.where(is_linked, groups, len(parents) + xp.arange(len(groups))), xp)
    labels = xp.full(len(groups), -1, np.int64)
    if len(members := xp.flatnonzero(is_linked & (sizes[groups] >= min_cluster_size))):
        labels[members] = relabel_by_first_row(groups[members], xp)
    return labels
