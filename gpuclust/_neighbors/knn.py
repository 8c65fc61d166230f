"""The k nearest neighbors on the compiled backends, by traversing a `SpatialIndex`."""

from types import ModuleType

import numpy as np

from gpuclust._backends.data import Array, Rows
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust_kernels.distances.leaf_tile import MAX_LOW_DIM_FEATURES
from gpuclust_kernels.neighbors.bvh import BinaryBVH
from gpuclust_kernels.neighbors.knn import (
    NO_INDEX,
    Heaps,
    find_home_leaf,
    make_approximate_pass,
    make_nearest_search,
    sort_heap,
)
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

# Beyond these, the approximate pass costs more than it saves.
MAX_DIMS_FOR_TWO_PASSES, MAX_K_FOR_TWO_PASSES = 6, 400
# In high dimensions it pays again among few rows: for each neighbor, the exact distances that it saves take
# as long as scoring this many bytes of each column. It needs the unquantized tile.
MAX_COLUMN_BYTES_PER_NEIGHBOR = 400
HEAP_BYTES = 2**24  # of float64 distances, for the queries of one batch


def allocate_heaps(xp: ModuleType, n_queries: int, k: int) -> Heaps:
    return Heaps(xp.full((n_queries, k), np.inf), xp.full((n_queries, k), NO_INDEX, np.int64))


def _build_query_tree(index: SpatialIndex, queries: Rows) -> tuple[BinaryBVH, Array]:
    """The tree of `queries`, and for each of its leaves the leaf of `index` at which its search starts."""
    backend, tree, n_leaves = index.backend, index.tree, -(-len(queries) // LANES)
    home_leaves = backend.xp.arange(n_leaves, dtype=np.int32)
    if queries is not index.distance_filter.X:
        tree = index.build_query_tree(queries)
        backend.for_each(
            find_home_leaf, n_leaves, 4 * tree.n_dims * index.tree.height, tree, index.tree, home_leaves
        )
    return tree, home_leaves


def _should_pass_twice(index: SpatialIndex, k: int, visited_fraction: float) -> bool:
    tree = index.tree
    column_bytes = visited_fraction * len(tree.X) * tree.points.itemsize
    has_slow_distances = (
        index.backend.name == "cpu"
        and tree.n_dims > MAX_LOW_DIM_FEATURES
        and column_bytes <= MAX_COLUMN_BYTES_PER_NEIGHBOR * k
    )
    # Both passes must round alike, which a compiler need not grant to Minkowski's powers.
    return (
        (tree.n_dims <= MAX_DIMS_FOR_TWO_PASSES or has_slow_distances)
        and k <= MAX_K_FOR_TWO_PASSES
        and index.distance_filter.metric.name != "minkowski"
    )


@mark_phase("find nearest neighbors")
def find_nearest_in_tree(
    index: SpatialIndex, queries: Rows, k: int, has_indices: bool, visited_fraction: float = 1
) -> tuple[Array, Array]:
    """See `dispatch.find_k_nearest`. A query is expected to visit `visited_fraction` of the leaves."""
    query_tree, home_leaves = _build_query_tree(index, queries)
    if not (has_approximate_pass := _should_pass_twice(index, k, visited_fraction)):
        query_tree = index.quantize_trees(query_tree, None)
    backend, tree, distance_filter, xp = index.backend, index.tree, index.distance_filter, index.backend.xp
    batch_size = min(max(1, HEAP_BYTES // (8 * k * LANES)) * LANES, len(query_tree.order))
    if has_indices:
        heaps = allocate_heaps(xp, len(queries), k)
        node_min_rows = index.compute_node_minima(tree.order)
    else:
        heaps, node_min_rows = Heaps(xp.empty((batch_size, k)), xp.empty((0, k), np.int64)), tree.order[:0]
        kth_distances = xp.empty(len(queries))
    min_scores = backend.empty_aligned(batch_size * k if has_approximate_pass else 0, distance_filter.dtype)
    search = make_nearest_search(distance_filter.metric_ops, index.tile, index.node_tests, has_indices)
    for start in range(0, len(queries), batch_size):
        n_rows = min(batch_size, len(queries) - start)
        batch = -(-n_rows // LANES), start // LANES, query_tree, home_leaves, tree
        if not has_indices:
            heaps.distances.fill(np.inf)
        if has_approximate_pass:
            min_scores.fill(np.inf)
            index.traverse_tree(
                make_approximate_pass(index.tile, index.node_tests), *batch, index.p, k, min_scores
            )
        index.traverse_tree(
            search, *batch, node_min_rows, index.get_error_bound(), index.p, min_scores, heaps
        )
        if not has_indices:
            kth_distances[start : start + n_rows] = heaps.distances[:n_rows, 0]
    if not has_indices:
        return heaps.indices, backend.scatter_to_rows(query_tree.order, kth_distances, np.float64)
    backend.for_each(sort_heap, len(queries), 10 * k, heaps)
    return heaps.indices, heaps.distances
