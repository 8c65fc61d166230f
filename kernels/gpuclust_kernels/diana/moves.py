"""DIANA's passes that compute distances, one leaf at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.diana.distances import compute_leaf_distances
from gpuclust_kernels.diana.state import (
    CLUSTER_MIN,
    CLUSTER_SUM,
    KEY,
    KEY_OFFSET,
    MAX_BOUND,
    MIN_DIAMETER,
    ROW,
    SPLINTER_MIN,
    SPLINTER_SUM,
    DianaState,
    count_leaves,
    fill_lanes,
    find_lowest_row,
    get_cluster_field,
    get_row_field,
    load_field,
    store_field,
)
from gpuclust_kernels.diana.teams import Team, get_own_run, reduce_team_argmin, reduce_team_max
from gpuclust_kernels.runtime.lanes import LANES, Lanes, ballot, is_in_mask, lane_max
from gpuclust_kernels.runtime.primitives import Number, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable


@portable
def accumulate_stats(
    pair_distances: Lanes, position: int, leaf: int, total: Lanes, nearest: Lanes, max_bound: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Update a leaf's CLUSTER_SUM, CLUSTER_MIN and MAX_BOUND with its distances from `position`."""
    lane = position - leaf * LANES
    if lane < 0:
        return total + pair_distances, min(nearest, pair_distances), max_bound
    if lane >= LANES:
        return total + pair_distances, min(nearest, pair_distances), max(max_bound, pair_distances)
    nearest = select(is_in_mask(1 << lane), nearest, min(nearest, pair_distances))
    return (
        total + pair_distances,
        nearest,
        select(is_in_mask((1 << lane) - 1), max(max_bound, pair_distances), max_bound),
    )


@portable
def store_stats(
    state: DianaState, leaf: int, mask: int, with_sums: bool, total: Lanes, nearest: Lanes, max_bound: Lanes
) -> None:
    store_field(state, MAX_BOUND, leaf, mask, max_bound)
    if with_sums:
        store_field(state, CLUSTER_SUM, leaf, mask, total)
        store_field(state, CLUSTER_MIN, leaf, mask, nearest)


@portable
def needs_stats(state: DianaState, leaf: int, start: int, stop: int, with_sums: bool) -> bool:
    """Whether `with_sums` is set, or a MAX_BOUND of the leaf could be the cluster's diameter."""
    above = ballot(
        load_field(state, MAX_BOUND, leaf) > get_cluster_field(state, start, MIN_DIAMETER)
    ) & get_range_mask(leaf, start, stop)
    return with_sums or above != 0


@portable
def compute_leaf_stats(
    state: DianaState, leaf: int, start: int, stop: int, stride: int, with_sums: bool
) -> None:
    """Set a leaf's exact MAX_BOUND and, if `with_sums`, its CLUSTER_SUM and CLUSTER_MIN.

    With a `stride` above 1, only a sample of the cluster's positions is compared.
    """
    mask = get_range_mask(leaf, start, stop)
    total, nearest, max_bound = fill_lanes(0.0), fill_lanes(math.inf), fill_lanes(0.0)
    for position in range(start if with_sums else max(start, leaf * LANES), stop, stride):
        pair_distances = compute_leaf_distances(state, position, leaf, mask)
        total, nearest, max_bound = accumulate_stats(
            pair_distances, position, leaf, total, nearest, max_bound
        )
    store_stats(state, leaf, mask, with_sums, total, nearest, max_bound)


@portable
def find_max_later_distance(state: DianaState, team: Team, position: int, stop: int) -> Number:
    (low, high), max_bound = get_own_run(team, position, stop), fill_lanes(0.0)
    for leaf in range(low >> 5, count_leaves(high)):
        mask = get_range_mask(leaf, low, high)
        max_bound = select(
            is_in_mask(mask), max(max_bound, compute_leaf_distances(state, position, leaf, mask)), max_bound
        )
    return reduce_team_max(team, lane_max(max_bound))


@portable
def get_key_tolerance(state: DianaState, tolerance: float, size: int, splinter_size: int) -> Number:
    """Keys that differ by no more than this are equal, and a key must exceed it to move its row."""
    return (
        np.float64(0)
        if state.by_nearest
        else multiply_unfused(tolerance, np.float64(splinter_size * (size - splinter_size - 1)))
    )


@portable
def apply_move(
    state: DianaState,
    leaf: int,
    mask: int,
    pair_distances: Lanes,
    move_position: int,
    moved_row: float,
    size: int,
    splinter_size: int,
    sums: Lanes,
    splinter_min: Lanes,
    key_offset: Lanes,
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return a leaf's KEY, SPLINTER_SUM, SPLINTER_MIN and KEY_OFFSET after one move.

    `pair_distances` are from the moved row, and `splinter_size` includes it. Under the average rule, a key is
    the difference of the two mean distances, times both group sizes. Under the nearest rule, it is positive
    if the row is eligible, and larger the sooner a cyclic scan in row order reaches the row.
    """
    self_mask = (1 << (move_position & (LANES - 1))) if move_position >> 5 == leaf else 0
    sums = sums + pair_distances
    if self_mask != 0:
        key_offset = select(is_in_mask(self_mask), fill_lanes(-math.inf), key_offset)
    if state.by_nearest:
        splinter_min = select(is_in_mask(self_mask), splinter_min, min(splinter_min, pair_distances))
        row_diffs = fill_lanes(moved_row if splinter_size > 1 else -1.0) - load_field(state, ROW, leaf)
        priorities = select(row_diffs < 0.0, row_diffs + np.float64(state.n_rows + 1), row_diffs)
        keys = select(splinter_min <= load_field(state, CLUSTER_MIN, leaf), priorities, fill_lanes(0.0))
    else:
        keys = multiply_unfused(
            load_field(state, CLUSTER_SUM, leaf), fill_lanes(splinter_size)
        ) - multiply_unfused(sums, fill_lanes(size - 1))
    return select(is_in_mask(mask), keys + key_offset, fill_lanes(-math.inf)), sums, splinter_min, key_offset


def make_move_function(get_distances: Callable[..., Lanes]) -> Callable[..., tuple[Number, Number]]:
    """``get_distances(state, source, position, leaf, mask)`` must equal `compute_leaf_distances`."""

    @portable
    def move_row(
        state: DianaState,
        source: Any,
        team: Team,
        run: tuple[int, int],
        move_position: int,
        size: int,
        splinter_size: int,
        tolerance: float,
    ) -> tuple[Number, Number]:
        """Apply a move to each member's `run`. Return the next position, or -1, and the largest key."""
        (low, high), max_keys, moved_row = (
            run,
            fill_lanes(-math.inf),
            get_row_field(state, ROW, move_position),
        )
        for leaf in range(low >> 5, count_leaves(high)):
            mask = get_range_mask(leaf, low, high)
            pair_distances = get_distances(state, source, move_position, leaf, mask)
            sums = load_field(state, SPLINTER_SUM, leaf)
            splinter_min = load_field(state, SPLINTER_MIN, leaf)
            key_offset = load_field(state, KEY_OFFSET, leaf)
            keys, sums, splinter_min, key_offset = apply_move(
                state,
                leaf,
                mask,
                pair_distances,
                move_position,
                moved_row,
                size,
                splinter_size,
                sums,
                splinter_min,
                key_offset,
            )
            store_field(state, SPLINTER_SUM, leaf, mask, sums)
            store_field(state, KEY, leaf, mask, keys)
            if state.by_nearest:
                store_field(state, SPLINTER_MIN, leaf, mask, splinter_min)
            if move_position >> 5 == leaf:
                store_field(state, KEY_OFFSET, leaf, mask, key_offset)
            max_keys = max(max_keys, keys)
        own_max, key_tolerance = lane_max(max_keys), get_key_tolerance(state, tolerance, size, splinter_size)
        max_value, min_row, position = reduce_team_max(team, own_max), math.inf, np.int64(-1)
        if not max_value > key_tolerance or splinter_size == size - 1:
            return position, max_value
        if own_max >= max_value - key_tolerance:
            min_row, position = find_lowest_row(state, KEY, max_value - key_tolerance, low, high)
        return reduce_team_argmin(team, min_row, position), max_value

    return move_row


@portable
def _compute_distances(state: DianaState, source: Any, position: int, leaf: int, mask: int) -> Lanes:
    return compute_leaf_distances(state, position, leaf, mask)


move_row = make_move_function(_compute_distances)
