"""Reductions of the rows of a `DistanceBlock`, for neighbor searches, the silhouette and k-means++."""

import math

import numpy as np

from gpuclust_kernels.common.union_find import union_sets
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.lanes import LANES, ballot, broadcast, find_lowest_bit, load_lanes, shuffle
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.rounding import round_to_multiple
from gpuclust_kernels.sparse.products import DistanceBlock
from gpuclust_kernels.sparse.rows import COSINE, UNDERFLOW_ERROR, compute_merged_distance, get_entry_range
from gpuclust_kernels.sparse.teams import get_rank, get_size, sum_over_team


@portable
def _is_after(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (index > other_index))


@portable
def _replace_root(indices: Array, distances: Array, query: int, size: int, j: int, distance: float) -> None:
    """Replace the root of a query's max-heap of `size` neighbors by row `j`."""
    slot, child = 0, 1
    while child < size:
        right = min(child + 1, size - 1)
        if _is_after(
            distances[query, right], indices[query, right], distances[query, child], indices[query, child]
        ):
            child = right
        if not _is_after(distances[query, child], indices[query, child], distance, j):
            break
        distances[query, slot], indices[query, slot] = distances[query, child], indices[query, child]
        slot, child = child, 2 * child + 1
    distances[query, slot], indices[query, slot] = distance, j


@portable
def _fill_heap(
    query: int,
    block: DistanceBlock,
    tolerance: float,
    limit: float,
    is_merged: bool,
    heap: tuple[Array, Array],
) -> float:
    """Insert the rows whose value is below `limit`, with their exact distances if `is_merged`.

    Returns a limit on the values of the rows that may be as near as the heap's root.
    """
    (indices, distances), n_rows = heap, block.Y.squares.shape[0]
    for first in range(0, n_rows, LANES):
        mask = ballot(load_lanes(block.distances, query * n_rows + first) < limit)
        mask &= (1 << min(n_rows - first, LANES)) - 1
        if mask != 0:
            while (mask != 0) & (get_rank() == 0):
                j = first + find_lowest_bit(mask)
                mask &= mask - 1
                distance = block.distances[query * n_rows + j]
                if is_merged:
                    distance = compute_merged_distance(
                        block.X, block.queries[query], block.Y, j, block.metric_id
                    )
                if distance < distances[query, 0]:
                    _replace_root(indices, distances, query, indices.shape[1], j, distance)
                    limit = min(limit, distances[query, 0] * (1.0 + tolerance))
            limit = shuffle(broadcast(limit), 0)
    return limit


@portable
def select_nearest(
    query: int, block: DistanceBlock, tolerance: float, indices: Array, distances: Array
) -> None:
    """One team: fill a query's row of `indices` and `distances`, (n_queries, k), with its nearest rows.

    `distances` starts as infinity. The block's values have a relative error of at most `tolerance`, and are
    followed by LANES values of padding. The member of rank 0 owns the heap. Unless the values are exact, a
    first pass finds the k-th of them, so that the second merges about k rows.
    """
    k, limit, pass_count = indices.shape[1], math.inf, select(block.metric_id == COSINE, 1, 2)
    for pass_index in range(pass_count):
        if pass_index > 0:
            limit = limit * (1.0 + 2.0 * tolerance) + UNDERFLOW_ERROR
            for slot in range(select(get_rank() == 0, k, 0)):
                distances[query, slot] = math.inf
        pass_tolerance = select(pass_index > 0, tolerance, 0.0)
        limit = _fill_heap(query, block, pass_tolerance, limit, pass_index > 0, (indices, distances))
    if get_rank() == 0:
        for size in range(k - 1, 0, -1):  # heapsort
            j, distance = indices[query, size], distances[query, size]
            indices[query, size], distances[query, size] = indices[query, 0], distances[query, 0]
            _replace_root(indices, distances, query, size, j, distance)


@portable
def link_edge(edge: int, queries: Array, neighbors: Array, is_core: Array, parent: Array) -> None:
    """One work item: join the components of an edge's rows if both are core. Each edge is listed twice."""
    i, j = np.int64(queries[edge]), np.int64(neighbors[edge])
    if j < i and is_core[i] != 0 and is_core[j] != 0 and parent[i] != parent[j]:
        union_sets(parent, i, j)  # type: ignore[arg-type]


@portable
def average_by_cluster(query: int, block: DistanceBlock, starts: Array, own: Array, other: Array) -> None:
    """One team: set a query's mean distance to the rest of its cluster, and to the nearest other cluster.

    `block.X` is `block.Y`, whose rows are ordered by cluster. `starts` holds the clusters' offsets.
    """
    i, offset = block.queries[query], query * block.Y.squares.shape[0]
    own_mean, other_mean = 0.0, math.inf
    for cluster in range(starts.shape[0] - 1):
        start, stop = get_entry_range(starts, cluster)
        total = 0.0
        for j in range(start + get_rank(), stop, get_size()):
            total += block.distances[np.uint64(offset + j)]
        total = sum_over_team(total)
        if (start <= i) & (i < stop):
            own_mean = total / max(stop - start - 1, 1)
        else:
            other_mean = min(other_mean, total / (stop - start))
    if get_rank() == 0:
        own[i], other[i] = own_mean, other_mean


@portable
def sum_chunk_gain(
    item: int, costs: Array, closest: Array, weights: Array, rounding_constant: float, gains: Array
) -> None:
    """One team: set an element of `gains`, (n_candidates, n_chunks), to the potential that a chunk saves.

    `costs` has shape (n_candidates, n_rows).
    """
    n_chunks, n_rows = gains.shape[1], costs.shape[1]
    candidate, chunk, size = item // n_chunks, item % n_chunks, (n_rows + n_chunks - 1) // n_chunks
    total = 0.0
    for i in range(chunk * size + get_rank(), min((chunk + 1) * size, n_rows), get_size()):
        saving = max(closest[np.uint64(i)] - costs[np.uint64(candidate), np.uint64(i)], 0.0)
        total += round_to_multiple(multiply_unfused(saving, get_row_value(weights, i)), rounding_constant)
    total = sum_over_team(total)
    if get_rank() == 0:
        gains[candidate, chunk] = total
