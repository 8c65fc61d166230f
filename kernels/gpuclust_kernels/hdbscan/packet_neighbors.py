"""The k nearest rows of every row of a low-dimensional `WideBVH`, the tree that Boruvka's rounds use too.

Each lane keeps its k + 1 smallest scores and their positions, without branching. If the last is clearly
beyond the k-th, the first k are the neighbors. Other lanes traverse again, and refine every row within range.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import get_max_key
from gpuclust_kernels.agnes.packet_traversal import make_packet_ops, make_packet_traversal
from gpuclust_kernels.agnes.wide_bvh import WideBVH, get_present_mask
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    get_thread_mask,
    is_in_mask,
    load_lanes,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable


class NeighborSearch(NamedTuple):
    bvh: WideBVH
    X: Array  # the input rows, by position
    min_scores: Array  # scratch space: flat (items, k + 1, LANES), ascending in each lane
    min_positions: Array  # int32, in the same layout
    indices: Array  # the result: (positions, k), in ascending order of distance
    distances: Array


@portable
def _insert_scores(search: NeighborSearch, first: int, scores: Lanes, position: int) -> Lanes:
    """Insert into each lane's sorted list at offset `first`, and return its last score.

    LLVM would turn a store of ``min(stored, scores)`` into a masked store, which is slow on AMD's AVX2.
    """
    min_scores, min_positions, k = search.min_scores, search.min_positions, search.indices.shape[1]
    kept = previous = min(scores, load_lanes(min_scores, first))
    previous_positions = broadcast(np.int32(position))
    for offset in range(first, first + (k + 1) * LANES, LANES):
        stored, positions = load_lanes(min_scores, offset), load_lanes(min_positions, offset)
        kept = max(previous, min(stored, scores))
        store_lanes(min_scores, offset, kept)
        inserted = select(scores < stored, np.int32(position), positions)
        store_lanes(min_positions, offset, select(scores < previous, previous_positions, inserted))
        previous, previous_positions = stored, positions
    return kept


@portable
def _insert_neighbor(search: NeighborSearch, query: int, slot: int, distance: float, other: int) -> None:
    """Insert into the sorted results of `query` that precede `slot`, and drop the one at `slot`."""
    row, indices, distances = np.uint64(query), search.indices, search.distances
    while slot > 0 and distances[row, np.uint64(slot - 1)] > distance:
        distances[row, np.uint64(slot)] = distances[row, np.uint64(slot - 1)]
        indices[row, np.uint64(slot)] = indices[row, np.uint64(slot - 1)]
        slot -= 1
    distances[row, np.uint64(slot)], indices[row, np.uint64(slot)] = distance, other


@cache
def make_neighbor_kernel(metric_ops: MetricOps, dtype: type) -> Callable[..., None]:
    exact_distance, max_key = metric_ops.exact_distance, get_max_key(dtype)
    ops = make_packet_ops(metric_ops, dtype, 0)
    score_row, compute_limits = ops.score_row, ops.compute_limits

    @portable
    def offer_row(search: NeighborSearch, home_leaf: int, mask: int, other: int) -> None:
        """Offer `other` to the results of the lanes in `mask`."""
        lanes, last = get_thread_mask(mask), search.indices.shape[1] - 1
        while lanes != 0:
            query = home_leaf * LANES + find_lowest_bit(lanes)
            distance = exact_distance(search.X, np.uint64(query), search.X, np.uint64(other), search.bvh.p)
            if distance < search.distances[np.uint64(query), np.uint64(last)]:
                _insert_neighbor(search, query, last, distance, other)
            lanes &= lanes - 1

    @portable
    def scan_leaf(search: NeighborSearch, home_leaf: int, leaf: int, packet: Any) -> Any:
        """`packet` holds the limits, the active lanes, the offset of the lists, and whether to refine."""
        (limits, active_mask, first, should_refine), k = packet, search.indices.shape[1]
        cutoffs = limits
        for other in range(leaf * LANES, min((leaf + 1) * LANES, search.X.shape[0])):
            scores = min(score_row(search.bvh, home_leaf, other), dtype(max_key))
            mask = ballot(scores <= cutoffs)
            if mask != 0:
                if should_refine:
                    offer_row(search, home_leaf, mask, other)
                else:
                    cutoffs = min(cutoffs, _insert_scores(search, first, scores, other))
        kth_scores = load_lanes(search.min_scores, first + (k - 1) * LANES)
        limits = compute_limits(search.bvh, home_leaf, kth_scores, active_mask)
        # A score that overflowed bounds nothing.
        limits = select(limits >= dtype(max_key), dtype(math.inf), limits)
        return limits, active_mask, first, should_refine

    traverse_tree = make_packet_traversal(ops, scan_leaf)

    @portable
    def refine_lists(
        search: NeighborSearch, home_leaf: int, first: int, mask: int, ambiguous_mask: int
    ) -> None:
        """For the lanes in `mask`, write the listed rows to the results, or clear those if ambiguous."""
        lanes = get_thread_mask(mask)
        while lanes != 0:
            lane = find_lowest_bit(lanes)
            query = home_leaf * LANES + lane
            for slot in range(search.indices.shape[1]):
                other, distance = (
                    np.int64(search.min_positions[np.uint64(first + slot * LANES + lane)]),
                    math.inf,
                )
                if (ambiguous_mask >> lane) & 1 == 0:
                    distance = exact_distance(
                        search.X, np.uint64(query), search.X, np.uint64(other), search.bvh.p
                    )
                _insert_neighbor(search, query, slot, distance, int(other))
            lanes &= lanes - 1

    @portable
    def find_neighbors(item: int, first_leaf: int, search: NeighborSearch) -> None:
        """One item is a leaf, and writes the results of its rows."""
        home_leaf, k, infinity = first_leaf + item, search.indices.shape[1], broadcast(dtype(math.inf))
        first, active_mask = item * (k + 1) * LANES, get_present_mask(search.bvh, home_leaf)
        for slot in range(k + 1):
            store_lanes(search.min_scores, first + slot * LANES, infinity)
            store_lanes(search.min_positions, first + slot * LANES, broadcast(np.int32(0)))
        limits = infinity
        for stage in range(2):
            if active_mask != 0:
                packet = select(is_in_mask(active_mask), limits, dtype(-1)), active_mask, first, stage > 0
                packet = scan_leaf(search, home_leaf, home_leaf, packet)
                limits = traverse_tree(search, home_leaf, packet)[0]
            if stage == 0:
                ambiguous_mask = ballot(load_lanes(search.min_scores, first + k * LANES) <= limits)
                refine_lists(search, home_leaf, first, active_mask, ambiguous_mask)
                active_mask &= ambiguous_mask

    return find_neighbors
