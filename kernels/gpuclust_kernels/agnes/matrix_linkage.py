"""Clusters as the rows of a square distance matrix, updated by the Lance-Williams formulas.

A merge rewrites one row and no column, since a column takes a cache line per entry. The distance of two
clusters is valid in the row of the one that changed later, and other rows copy it when next used.

Lance and Williams, "A general theory of classificatory sorting strategies", 1967.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.clusters import (
    COMPLETE,
    WARD,
    Clusters,
    MergeStrategy,
    compute_merge_fraction,
    order_by_weight,
    reduce_team_nearest,
    select_nearer,
    set_nearest,
)
from gpuclust_kernels.agnes.common import NONE, get_lane_bit, load_int
from gpuclust_kernels.agnes.teams import get_team_rank, get_team_size, get_team_warps, sync_team
from gpuclust_kernels.runtime.lanes import LANES, ballot, find_lowest_bit, is_in_mask, lane_min, load_lanes
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable


class MatrixState(NamedTuple):
    clusters: Clusters
    distances: Array  # flat (side, side), padded by LANES entries
    history: Array  # int32: the slot that changed at each time
    refreshed_at: Array  # int32: the time up to which each row is complete
    side: int


@portable
def _refresh_row(state: MatrixState, i: int, clock: int) -> None:
    """Copy into row `i` from the rows changed since its last refresh. Outdated changes copy the diagonal."""
    for time in range(state.refreshed_at[np.uint64(i)] + 1 + get_team_rank(), clock + 1, get_team_size()):
        j = load_int(state.history, time)
        j = select(state.clusters.changed_at[np.uint64(j)] == time, j, i)
        state.distances[np.uint64(i * state.side + j)] = state.distances[np.uint64(j * state.side + i)]
    sync_team()
    state.refreshed_at[np.uint64(i)] = clock


@portable
def _update_ward(
    a: float, b: float, merge_distance: float, weight_a: float, weight_b: float, weight: float
) -> float:
    excess = multiply_unfused(a - merge_distance, weight_a + weight)
    excess += multiply_unfused(b - merge_distance, weight_b + weight)
    return merge_distance + excess / (weight_a + weight_b + weight)


@portable
def _update_distance(linkage: int, a: float, b: float, merge_distance: float, fraction: float) -> float:
    """The distance to a merged cluster from those to its parts. `fraction` is the weight of `b`."""
    if linkage == COMPLETE:
        return max(a, b)
    mean = a + multiply_unfused(b - a, fraction)
    if linkage < WARD:
        return mean
    return max(mean - multiply_unfused(merge_distance, fraction * (1.0 - fraction)), 0.0)


@portable
def _combine_rows(state: MatrixState, kept: int, removed: int, clock: int) -> None:
    """Rewrite row `kept` as that of the merged cluster. Both rows must be refreshed."""
    clusters = state.clusters
    distances = state.distances
    kept_start = kept * state.side
    removed_start = removed * state.side
    merge_distance = distances[np.uint64(removed_start + kept)]
    fraction = compute_merge_fraction(clusters, kept, removed)
    if clusters.linkage == WARD:
        weight_a, weight_b = clusters.weights[np.uint64(kept)], clusters.weights[np.uint64(removed)]
        for j in range(get_team_rank(), state.side, get_team_size()):
            a, b = distances[np.uint64(kept_start + j)], distances[np.uint64(removed_start + j)]
            distances[np.uint64(kept_start + j)] = _update_ward(
                a, b, merge_distance, weight_a, weight_b, clusters.weights[np.uint64(j)]
            )
    else:
        for j in range(get_team_rank(), state.side, get_team_size()):
            a, b = distances[np.uint64(kept_start + j)], distances[np.uint64(removed_start + j)]
            distances[np.uint64(kept_start + j)] = _update_distance(
                clusters.linkage, a, b, merge_distance, fraction
            )
    sync_team()
    state.history[np.uint64(clock)], state.refreshed_at[np.uint64(kept)] = kept, clock


@portable
def _search_row(state: MatrixState, query: int, clock: int) -> tuple[float, int, int]:
    _refresh_row(state, query, clock)
    clusters, distance, nearest = state.clusters, math.inf, NONE
    warp, n_warps = get_team_warps()
    for first in range(warp * LANES, state.side, n_warps * LANES):
        distances = load_lanes(state.distances, query * state.side + first)
        remaining = ballot(distances <= distance) & ballot(load_lanes(clusters.ids, first) != NONE)
        remaining &= ~(get_lane_bit(query) if query & -LANES == first else 0)
        if remaining != 0:
            min_distance = lane_min(select(is_in_mask(remaining), distances, math.inf))
            remaining &= ballot(distances == min_distance)
            while remaining != 0:
                distance, nearest = select_nearer(
                    clusters, query, first + find_lowest_bit(remaining), min_distance, distance, nearest
                )
                remaining &= remaining - 1
    return distance, nearest, state.side // 2


@portable
def _join_rows(state: MatrixState, kept: int, removed: int, clock: int) -> None:
    _refresh_row(state, kept, clock - 1)
    _refresh_row(state, removed, clock - 1)
    _combine_rows(state, kept, removed, clock)


MATRIX_STRATEGY = MergeStrategy(_join_rows, _search_row)


@portable
def search_row(
    k: int, state: MatrixState, queries: Array, scratch: Array, clock: int, only_refresh: int
) -> None:
    """One team refreshes row ``queries[k]`` and, unless `only_refresh`, finds its nearest slot."""
    query = load_int(queries, k)
    if only_refresh != 0:
        _refresh_row(state, query, clock)
    else:
        distance, nearest, steps = _search_row(state, query, clock)
        distance, nearest, steps = reduce_team_nearest(
            state.clusters, query, distance, nearest, steps, scratch, k * get_team_warps()[1]
        )
        set_nearest(state.clusters, query, distance, nearest)


@portable
def _get_pair(clusters: Clusters, first_slots: Array, k: int) -> tuple[int, int]:
    first = load_int(first_slots, k)
    return order_by_weight(clusters, first, load_int(clusters.nearest, first))


@portable
def combine_pair(k: int, state: MatrixState, first_slots: Array, clock: int) -> None:
    """One team rewrites the row of pair `k` of a round, including its distances to the earlier pairs."""
    clusters = state.clusters
    kept, removed = _get_pair(clusters, first_slots, k)
    _combine_rows(state, kept, removed, clock + k + 1)
    row, weight = kept * state.side, clusters.weights[np.uint64(kept)] + clusters.weights[np.uint64(removed)]
    for earlier in range(get_team_rank(), k, get_team_size()):
        i, j = _get_pair(clusters, first_slots, earlier)
        a = state.distances[np.uint64(row + i)]
        b = state.distances[np.uint64(row + j)]
        merge_distance = clusters.distances[np.uint64(i)]
        if clusters.linkage == WARD:
            distance = _update_ward(
                a, b, merge_distance, clusters.weights[np.uint64(i)], clusters.weights[np.uint64(j)], weight
            )
        else:
            distance = _update_distance(
                clusters.linkage, a, b, merge_distance, compute_merge_fraction(clusters, i, j)
            )
        state.distances[np.uint64(row + i)] = distance


@portable
def skip_join(state: MatrixState, kept: int, removed: int) -> None:
    """The join step of a round, which `combine_pair` has already done."""


@portable
def copy_precomputed(i: int, state: MatrixState, values: Array, starts: Array) -> None:
    """One team fills row `i` right of the diagonal from precomputed distances."""
    clusters, start = state.clusters, starts[np.uint64(i)]
    for j in range(i + 1 + get_team_rank(), state.side, get_team_size()):
        distance = np.float64(values[np.uint64(start + j)])
        if clusters.linkage >= WARD:
            distance *= distance
        if clusters.linkage == WARD:
            weight_i, weight_j = clusters.weights[np.uint64(i)], clusters.weights[np.uint64(j)]
            distance *= 2.0 * (weight_i * weight_j) / (weight_i + weight_j)
        state.distances[np.uint64(i * state.side + j)] = distance


@portable
def copy_live_distances(i: int, state: MatrixState, source: MatrixState, slots: Array) -> None:
    """One team fills row `i` right of the diagonal from the `slots` of `source`, sorted by latest change."""
    start = load_int(slots, i) * source.side
    for j in range(i + 1 + get_team_rank(), state.side, get_team_size()):
        state.distances[np.uint64(i * state.side + j)] = source.distances[
            np.uint64(start + load_int(slots, j))
        ]


@portable
def _accumulate_distance(is_complete: bool, total: float, distance: float, fraction: float) -> float:
    return max(total, distance) if is_complete else total + multiply_unfused(distance, fraction)


@portable
def add_block(
    k: int,
    state: MatrixState,
    block: Array,
    ends: Array,
    fractions: Array,
    corner: tuple[int, int],
    slots: tuple[int, int, int],
) -> None:
    """One team reduces a block of row distances into one cluster's distances to later clusters.

    Members are grouped by cluster, with boundaries `ends`. `block` starts at the member indices `corner`.
    `slots` holds the first cluster of its rows, and the first and one past the last cluster of its columns.
    """
    (top, left), slot, width = corner, slots[0] + k, block.shape[1]
    is_complete = state.clusters.linkage == COMPLETE
    first, stop = max(ends[np.uint64(slot)], top), min(ends[np.uint64(slot + 1)], top + block.shape[0])
    row, scale = np.uint64(first - top), fractions[np.uint64(first)]
    for member in range(first + 1, stop):
        fraction, other = fractions[np.uint64(member)], np.uint64(member - top)
        for column in range(get_team_rank(), width, get_team_size()):
            total = block[row, np.uint64(column)]
            total = total if is_complete else multiply_unfused(total, scale)
            block[row, np.uint64(column)] = _accumulate_distance(
                is_complete, total, block[other, np.uint64(column)], fraction
            )
        scale = 1.0
    sync_team()
    for other_slot in range(max(slots[1], slot + 1) + get_team_rank(), slots[2], get_team_size()):
        total, start = 0.0, ends[np.uint64(other_slot)]
        for member in range(max(start, left), min(ends[np.uint64(other_slot + 1)], left + width)):
            total = _accumulate_distance(
                is_complete, total, block[row, np.uint64(member - left)], fractions[np.uint64(member)]
            )
        index = np.uint64(slot * state.side + other_slot)
        is_new = first == ends[np.uint64(slot)] and start >= left
        state.distances[index] = _accumulate_distance(
            is_complete, 0.0 if is_new else state.distances[index], total, scale
        )
