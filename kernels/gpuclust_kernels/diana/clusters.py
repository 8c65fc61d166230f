"""One team's work item of DIANA: split a cluster, then its larger child, while the steps stay short.

A child inherits its sums and bounds, so splitting off one row takes a few passes over the other rows.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask, pack_row
from gpuclust_kernels.diana.moves import compute_leaf_stats, find_max_later_distance, move_row
from gpuclust_kernels.diana.state import (
    ABSENT,
    BACKUP,
    CLUSTER_MIN,
    CLUSTER_SUM,
    DIAMETER,
    FAILED,
    HAS_BOUNDS,
    HAS_DIAMETER,
    KEY_OFFSET,
    MAX_BOUND,
    MIN_DIAMETER,
    MIN_ROW,
    NEEDS_BOUNDS,
    NEEDS_MOVES,
    NEEDS_STATS,
    NEW,
    NEXT_POSITION,
    PHASE,
    ROW,
    SPLINTER_MIN,
    SPLINTER_SIZE,
    SPLINTER_SUM,
    SPLITTING,
    STOP,
    SUM_SCALE,
    TOLERANCE,
    DianaState,
    count_leaves,
    fill_lanes,
    find_field_max,
    find_lowest_row,
    get_cluster_field,
    get_row_field,
    load_field,
    set_cluster_field,
    store_field,
    store_scalar,
)
from gpuclust_kernels.diana.teams import (
    Team,
    get_own_run,
    reduce_team_argmin,
    reduce_team_max,
    scan_team,
    synchronize_team,
)
from gpuclust_kernels.runtime.lanes import (
    LANES,
    ballot,
    count_bits,
    find_lowest_bit,
    get_thread_mask,
    is_in_mask,
    lane_min,
)
from gpuclust_kernels.runtime.primitives import Array, Number, select
from gpuclust_kernels.runtime.registry import portable

# Sums inherited by subtraction keep their absolute error. After they shrink by this factor, the error would
# approach the tie tolerance, so they are recomputed.
MAX_SUM_SHRINKAGE = 16
SPLIT_PASSES = 8  # the cost of a split besides its moves, in passes over the cluster


class SplitTasks(NamedTuple):
    starts: Array  # int64: the first position of each item's cluster
    max_splits: Array  # int64: each item's limit on splits
    min_diameter: float  # a cluster with a smaller diameter is not split
    max_pairs: int  # the approximate limit on distances in one step of an item
    max_small_rows: int  # a cluster of at most this size has no such limit
    tie_tolerance: float  # as a fraction of the largest mean distance
    splits: Array  # flat (n_rows, 4), indexed by cut: start, stop, lowest row, diameter


@portable
def _find_bound_above(state: DianaState, team: Team, min_diameter: float, start: Number, stop: int) -> Number:
    """Return the first position of a run whose MAX_BOUND exceeds `min_diameter`, or `stop`."""
    (low, high), position = get_own_run(team, start, stop), np.int64(stop)
    for leaf in range(low >> 5, count_leaves(high)):
        mask = ballot(load_field(state, MAX_BOUND, leaf) > min_diameter) & get_range_mask(leaf, low, high)
        if mask != 0:
            position = np.int64(leaf * LANES + find_lowest_bit(mask))
            break
    return reduce_team_argmin(team, np.float64(position), position)


@portable
def _tighten_bounds(state: DianaState, team: Team, start: int, stop: int, max_scans: int) -> bool:
    """Recompute each MAX_BOUND that could be the diameter. Return False if that exceeds `max_scans`."""
    min_diameter, position = 0.0, np.int64(start)
    for scan in range(max_scans + 1):
        position = _find_bound_above(state, team, min_diameter, position, stop)
        if position == stop:
            return True
        if scan < max_scans:
            max_distance = find_max_later_distance(state, team, position, stop)
            store_scalar(state.table, MAX_BOUND * state.n_positions + position, max_distance)
            min_diameter, position = max(min_diameter, max_distance), position + 1
    set_cluster_field(state, start, MIN_DIAMETER, min_diameter)
    return False


@portable
def _update_stats(state: DianaState, team: Team, start: int, stop: int, pairs: int) -> int:
    """Update the sums and bounds of a NEW cluster if `max_pairs` allows, and return its next phase."""
    size = stop - start
    if find_field_max(state, team, CLUSTER_SUM, start, stop) * MAX_SUM_SHRINKAGE >= get_cluster_field(
        state, start, SUM_SCALE
    ):
        return HAS_BOUNDS if _tighten_bounds(state, team, start, stop, 2 + pairs // size) else NEEDS_BOUNDS
    if size * size > pairs:
        return NEEDS_STATS
    low, high = get_own_run(team, start, stop)
    for leaf in range(low >> 5, count_leaves(high)):
        compute_leaf_stats(state, leaf, start, stop, 1, True)
    set_cluster_field(state, start, SUM_SCALE, 0.0)
    return HAS_BOUNDS


@portable
def _begin_split(state: DianaState, team: Team, start: int, stop: int, tie_tolerance: float) -> bool:
    """Return whether the sums of distances are finite, so that a row starts the splinter group."""
    max_value, (low, high) = (
        find_field_max(state, team, CLUSTER_SUM, start, stop),
        get_own_run(team, start, stop),
    )
    for leaf in range(low >> 5, count_leaves(high)):
        mask = get_range_mask(leaf, low, high)
        store_field(state, SPLINTER_SUM, leaf, mask, fill_lanes(0.0))
        store_field(state, SPLINTER_MIN, leaf, mask, fill_lanes(math.inf))
        store_field(state, KEY_OFFSET, leaf, mask, fill_lanes(0.0))
    row, position = find_lowest_row(state, CLUSTER_SUM, max_value * (1.0 - tie_tolerance), low, high)
    move_position = reduce_team_argmin(team, row, position)
    set_cluster_field(state, start, SUM_SCALE, max(max_value, get_cluster_field(state, start, SUM_SCALE)))
    set_cluster_field(state, start, TOLERANCE, tie_tolerance * max_value / (stop - start - 1))
    set_cluster_field(state, start, NEXT_POSITION, move_position)
    set_cluster_field(state, start, SPLINTER_SIZE, 0.0)
    return move_position >= 0 and max_value < math.inf


@portable
def _make_moves(state: DianaState, team: Team, start: int, stop: int, max_size: int) -> bool:
    """Return whether the splinter group is complete."""
    move_position: Number = np.int64(get_cluster_field(state, start, NEXT_POSITION))
    splinter_size: Number = np.int64(get_cluster_field(state, start, SPLINTER_SIZE))
    run, tolerance = get_own_run(team, start, stop), get_cluster_field(state, start, TOLERANCE)
    while move_position >= 0 and splinter_size < max_size:
        splinter_size += 1
        move_position, _ = move_row(
            state, 0, team, run, move_position, stop - start, splinter_size, tolerance
        )
    set_cluster_field(state, start, NEXT_POSITION, move_position)
    set_cluster_field(state, start, SPLINTER_SIZE, splinter_size)
    return move_position < 0


@portable
def _inherit_stats(state: DianaState, team: Team, start: int, stop: int) -> tuple[Number, Number, Number]:
    """Restrict each row's sums to its child. Return both lowest rows, and the end of the moved rows."""
    splinter_min, remainder_min, end = fill_lanes(math.inf), fill_lanes(math.inf), np.int64(start)
    low, high = get_own_run(team, start, stop)
    for leaf in range(low >> 5, count_leaves(high)):
        mask = get_range_mask(leaf, low, high)
        sums = load_field(state, SPLINTER_SUM, leaf)
        rows = load_field(state, ROW, leaf)
        moved_mask = ballot(load_field(state, KEY_OFFSET, leaf) < 0.0) & mask
        store_field(
            state,
            CLUSTER_SUM,
            leaf,
            mask,
            select(is_in_mask(moved_mask), sums, load_field(state, CLUSTER_SUM, leaf) - sums),
        )
        remainder_min = select(is_in_mask(mask & ~moved_mask), min(remainder_min, rows), remainder_min)
        if moved_mask != 0:
            store_field(state, CLUSTER_MIN, leaf, moved_mask, load_field(state, SPLINTER_MIN, leaf))
            splinter_min = select(is_in_mask(moved_mask), min(splinter_min, rows), splinter_min)
            end = np.int64(min(stop, (leaf + 1) * LANES))
    end = np.int64(reduce_team_max(team, np.float64(end)))
    return (
        -reduce_team_max(team, -lane_min(splinter_min)),
        -reduce_team_max(team, -lane_min(remainder_min)),
        end,
    )


@portable
def _partition_rows(state: DianaState, team: Team, start: int, cut: int, end: int) -> None:
    """Stably partition the rows of a run, with the splinter group first."""
    (low, high), n_moved = get_own_run(team, start, end), 0
    if high < end:  # the last member's count is not needed
        for leaf in range(low >> 5, count_leaves(high)):
            n_moved += count_bits(
                ballot(load_field(state, KEY_OFFSET, leaf) < 0.0) & get_range_mask(leaf, low, high)
            )
    n_moved_before, _ = scan_team(team, n_moved)
    front, back = start + n_moved_before, cut + low - start - n_moved_before
    for leaf in range(low >> 5, count_leaves(high)):
        mask = get_range_mask(leaf, low, high)
        moved_mask = ballot(load_field(state, KEY_OFFSET, leaf) < 0.0) & mask
        remaining = get_thread_mask(mask)
        while remaining != 0:
            lane, remaining = find_lowest_bit(remaining), remaining & (remaining - 1)
            if (moved_mask >> lane) & 1 != 0:
                target = front + count_bits(moved_mask & ((1 << lane) - 1))
            else:
                target = back + count_bits(mask & ~moved_mask & ((1 << lane) - 1))
            for field in range(SPLINTER_SUM):
                offset = np.uint64((BACKUP + field) * state.n_positions + target)
                state.table[offset] = get_row_field(state, field, leaf * LANES + lane)
        front, back = front + count_bits(moved_mask), back + count_bits(mask & ~moved_mask)
    synchronize_team()
    for leaf in range(low >> 5, count_leaves(high)):
        mask = get_range_mask(leaf, low, high)
        for field in range(SPLINTER_SUM):
            store_field(state, field, leaf, mask, load_field(state, BACKUP + field, leaf))
        repack_rows(state, leaf, mask)


@portable
def repack_rows(state: DianaState, leaf: int, mask: int) -> None:
    """Update the packed rows from ROW, for the lanes of `leaf` in `mask`."""
    remaining = get_thread_mask(mask)
    while remaining != 0:
        position, remaining = leaf * LANES + find_lowest_bit(remaining), remaining & (remaining - 1)
        state.packed_rows.members[np.uint64(position)] = np.int32(get_row_field(state, ROW, position))
        pack_row(position, state.points, state.packed_rows)


@portable
def _init_cluster(
    state: DianaState, start: int, stop: int, min_row: float, diameter: float, scale: float
) -> None:
    set_cluster_field(state, start, PHASE, NEW if stop - start > 1 else ABSENT)
    set_cluster_field(state, start, STOP, stop)
    set_cluster_field(state, start, MIN_ROW, min_row)
    set_cluster_field(state, start, DIAMETER, diameter)
    set_cluster_field(state, start, SUM_SCALE, scale)


@portable
def _end_split(state: DianaState, team: Team, start: int, stop: int, splits: Array) -> int:
    """Replace a cluster by its two children, and return the start of the larger."""
    cut: Number = start + np.int64(get_cluster_field(state, start, SPLINTER_SIZE))
    diameter, scale = get_cluster_field(state, start, DIAMETER), get_cluster_field(state, start, SUM_SCALE)
    splinter_min, remainder_min, end = _inherit_stats(state, team, start, stop)
    _partition_rows(state, team, start, cut, end)
    store_scalar(splits, 4 * cut, start)
    store_scalar(splits, 4 * cut + 1, stop)
    store_scalar(splits, 4 * cut + 2, min(splinter_min, remainder_min))
    store_scalar(splits, 4 * cut + 3, diameter)
    _init_cluster(state, start, cut, splinter_min, diameter, scale)
    _init_cluster(state, cut, stop, remainder_min, diameter, scale)
    return start if cut - start > stop - cut else cut


@portable
def split_cluster(item: int, state: DianaState, team: Team, tasks: SplitTasks) -> None:
    """One work item is the cluster at ``tasks.starts[item]``. It returns early in a NEEDS_* phase."""
    start, max_splits, pair_count = tasks.starts[item], tasks.max_splits[item], 0
    while max_splits > 0 and pair_count < tasks.max_pairs:
        stop: Number = np.int64(get_cluster_field(state, start, STOP))
        size = stop - start
        max_pairs = max(tasks.max_pairs, size * size if size <= tasks.max_small_rows else 0)
        if get_cluster_field(state, start, PHASE) == NEW:
            set_cluster_field(state, start, PHASE, _update_stats(state, team, start, stop, max_pairs))
        if get_cluster_field(state, start, PHASE) == HAS_BOUNDS:
            set_cluster_field(state, start, DIAMETER, find_field_max(state, team, MAX_BOUND, start, stop))
            set_cluster_field(state, start, PHASE, HAS_DIAMETER)
        if (
            get_cluster_field(state, start, PHASE) == HAS_DIAMETER
            and get_cluster_field(state, start, DIAMETER) >= tasks.min_diameter
        ):
            if not _begin_split(state, team, start, stop, tasks.tie_tolerance):
                set_cluster_field(state, start, PHASE, FAILED)
                return
        elif get_cluster_field(state, start, PHASE) != SPLITTING:
            return
        if not _make_moves(state, team, start, stop, 2 + max_pairs // size):
            set_cluster_field(state, start, PHASE, NEEDS_MOVES)
            return
        pair_count += size * (np.int64(get_cluster_field(state, start, SPLINTER_SIZE)) + SPLIT_PASSES)
        start, max_splits = _end_split(state, team, start, stop, tasks.splits), max_splits - 1
