"""The search of HDBSCAN's Boruvka rounds, in a block of distances of sparse rows."""

import math

from gpuclust_kernels.runtime.lanes import LANES, ballot, broadcast, find_lowest_bit, load_lanes
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.sparse.products import DistanceBlock
from gpuclust_kernels.sparse.rows import COSINE, compute_merged_distance
from gpuclust_kernels.sparse.teams import get_rank


@portable
def find_shortest_edge(
    query: int,
    block: DistanceBlock,
    tolerance: float,
    roots: Array,
    core_distances: Array,
    nearest: Array,
    lengths: Array,
) -> None:
    """One team: set a query's `nearest` row in another component, and the mutual reachability of the two.

    The block's values have a relative error of at most `tolerance`. They, `roots` and `core_distances` are
    padded by LANES values, the last with infinity.
    """
    i, n_rows = block.queries[query], block.Y.squares.shape[0]
    root, own_core, shortest, best = roots[i], core_distances[i], math.inf, 0
    for first in range(0, n_rows, LANES):
        mask = ballot(load_lanes(block.distances, query * n_rows + first) < shortest * (1.0 + tolerance))
        mask &= ballot(load_lanes(core_distances, first) < shortest)
        mask &= ballot(load_lanes(roots, first) != broadcast(root))
        while mask != 0:
            j = first + find_lowest_bit(mask)
            mask &= mask - 1
            distance = block.distances[query * n_rows + j]
            length = max(core_distances[j], own_core)
            if (block.metric_id != COSINE) & (distance * (1.0 + tolerance) > length):
                distance = compute_merged_distance(block.X, i, block.Y, j, block.metric_id)
            length = max(distance, length)
            if length < shortest:
                shortest, best = length, j
        if shortest <= own_core:
            break
    if get_rank() == 0:
        nearest[query], lengths[query] = best, shortest
