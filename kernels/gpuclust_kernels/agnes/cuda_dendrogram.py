"""Builds a linkage matrix from ordered merges in O(log n) parallel passes.

The merges are divided into blocks of consecutive merges, and each pass halves the blocks. The invariant: the
two endpoints of a merge are the dendrogram nodes that contain its rows at the start of its block. A node
that is an endpoint in a block is merged within that block, so blocks have no node in common and can share one
union-find. A pass joins the endpoints in the first half of each block. The last merge of each resulting set
creates the node that contains the set, and that node replaces the set's members in the second half. When the
blocks are short, one thread finishes each in order.
"""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE, load_int
from gpuclust_kernels.common.union_find import union_sets
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each
from gpuclust_kernels.runtime.primitives import Array

FINAL_BLOCK_BITS = 6  # one thread applies 64 merges in about the time of two passes


class _Workspace(NamedTuple):
    """All are int32. The endpoints are indexed by merge, and the other arrays by node."""

    firsts: Array
    seconds: Array
    sizes: Array  # in rows; valid for every node that has been an endpoint
    parents: Array
    last_merges: Array  # for the root of a set: its last merge, or NONE
    added_sizes: Array  # for the root of a set: the total size of its other members


@device_function
def _find_root(workspace: _Workspace, node: int) -> int:
    """`union_sets` splits the path that it follows, so concurrent calls on a chain take logarithmic time."""
    return union_sets(workspace.parents, node, node)


@device_function
def _reset_set(node: int, workspace: _Workspace) -> None:
    index = np.uint64(node)
    workspace.parents[index], workspace.last_merges[index], workspace.added_sizes[index] = node, NONE, 0


@device_function
def _join_endpoints(merge: int, workspace: _Workspace, half_size: int) -> None:
    if merge & half_size == 0:
        union_sets(workspace.parents, load_int(workspace.firsts, merge), load_int(workspace.seconds, merge))


@device_function
def _summarize_sets(index: int, workspace: _Workspace, half_size: int) -> None:
    """Report node `index`, and merge `index` if there is one, to the roots of their sets."""
    root = _find_root(workspace, index)
    if root != index:
        cuda.atomic.add(workspace.added_sizes, root, workspace.sizes[np.uint64(index)])
    if index < workspace.firsts.shape[0] and index & half_size == 0:
        root = _find_root(workspace, load_int(workspace.firsts, index))
        cuda.atomic.max(workspace.last_merges, root, np.int32(index))


@device_function
def _describe_set(workspace: _Workspace, root: int) -> tuple[int, int]:
    """The node that contains a set, and its size."""
    last_merge = load_int(workspace.last_merges, root)
    node = root if last_merge == NONE else workspace.firsts.shape[0] + 1 + last_merge
    return node, load_int(workspace.sizes, root) + load_int(workspace.added_sizes, root)


@device_function
def _replace_endpoint(workspace: _Workspace, endpoints: Array, merge: int) -> None:
    """Threads that store the size of one node all store the same value."""
    node, size = _describe_set(workspace, _find_root(workspace, load_int(endpoints, merge)))
    endpoints[np.uint64(merge)], workspace.sizes[np.uint64(node)] = node, size


@device_function
def _replace_endpoints(merge: int, workspace: _Workspace, half_size: int) -> None:
    if merge & half_size != 0:
        _replace_endpoint(workspace, workspace.firsts, merge)
        _replace_endpoint(workspace, workspace.seconds, merge)


@device_function
def _finish_block(block: int, workspace: _Workspace, heights: Array, matrix: Array) -> None:
    """Apply the merges of one block in order, and write their rows of `matrix`."""
    for merge in range(block << FINAL_BLOCK_BITS, min((block + 1) << FINAL_BLOCK_BITS, heights.shape[0])):
        row = np.uint64(merge)
        first_root = _find_root(workspace, load_int(workspace.firsts, merge))
        second_root = _find_root(workspace, load_int(workspace.seconds, merge))
        first, first_size = _describe_set(workspace, first_root)
        second, second_size = _describe_set(workspace, second_root)
        size = first_size + second_size
        root = np.uint64(union_sets(workspace.parents, first_root, second_root))
        workspace.last_merges[root], workspace.added_sizes[root] = merge, size - workspace.sizes[root]
        matrix[row, 0], matrix[row, 1] = min(first, second), max(first, second)
        matrix[row, 2], matrix[row, 3] = heights[row], size


def build_linkage_matrix(firsts: Array, seconds: Array, heights: Array) -> Array:
    """The linkage matrix of sorted merges, each given by one row of either cluster."""
    import cupy

    n_merges, n_nodes = len(heights), 2 * len(heights) + 1
    sets = cupy.empty((3, n_nodes), np.int32)
    workspace = _Workspace(firsts.copy(), seconds.copy(), cupy.ones(n_nodes, np.int32), *sets)
    for level in reversed(range(FINAL_BLOCK_BITS, max(n_merges - 1, 0).bit_length())):
        for_each(_reset_set, n_nodes, workspace)
        for_each(_join_endpoints, n_merges, workspace, 1 << level)
        for_each(_summarize_sets, n_nodes, workspace, 1 << level)
        for_each(_replace_endpoints, n_merges, workspace, 1 << level)
    matrix = cupy.empty((n_merges, 4))
    for_each(_reset_set, n_nodes, workspace)
    for_each(_finish_block, -(-n_merges >> FINAL_BLOCK_BITS), workspace, heights, matrix)
    return matrix
