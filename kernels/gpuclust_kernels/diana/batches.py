"""Speculative batches of moves, for a cluster that is too large for one team.

Moves are sequential, but one move changes the keys little. So the rows with the largest keys are copied to a
small pool, where a batch of moves is simulated. Every leaf then applies the batch, and verifies that none of
its rows should have moved first. If one should, the batch is truncated there and applied again. The moves are
thus exactly those of `move_row`, with one pass over memory and one synchronization per batch.

Each target's `make_moves` repeats `verify_batch` on every leaf, then `plan_batch` and `speculate_moves` on
one team.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.diana.clusters import repack_rows
from gpuclust_kernels.diana.moves import apply_move, get_key_tolerance
from gpuclust_kernels.diana.state import (
    BACKUP,
    KEY,
    KEY_OFFSET,
    NEXT_POSITION,
    ROW,
    SPLINTER_MIN,
    SPLINTER_SIZE,
    SPLINTER_SUM,
    TOLERANCE,
    DianaState,
    count_leaves,
    fill_lanes,
    find_lowest_row,
    find_max,
    get_cluster_field,
    get_row_field,
    load_field,
    set_cluster_field,
    store_field,
    store_scalar,
)
from gpuclust_kernels.diana.teams import Team, get_own_run, reduce_team_argmin, scan_team, synchronize_team
from gpuclust_kernels.runtime.lanes import (
    LANES,
    ballot,
    count_bits,
    find_lowest_bit,
    gather_lanes,
    get_thread_mask,
    lane_max,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, Number
from gpuclust_kernels.runtime.registry import portable

FIRST_TARGET_LENGTH = 4
MAX_BISECTIONS = 12  # of the threshold that fills the pool; with equal keys, no threshold may do so
MIN_POOL_FRACTION = 0.75  # a threshold that fills this fraction of the pool ends the search

(  # The entries of `MoveBatch.progress`.
    LENGTH,  # of the current batch
    IS_RETRY,  # nonzero if the batch was truncated and is applied again
    TARGET_LENGTH,  # of the next batch
    POOL_COUNT,  # the number of rows in the pool, or 0 if there is no new batch
    KEY_RANGE,  # the largest key minus the last pool's threshold, or 0
    N_PROGRESS_FIELDS,
) = range(6)


class MoveBatch(NamedTuple):
    progress: Array
    positions: Array  # (max batch length,): the position of each move
    rows: Array  # the row of each move
    max_keys: Array  # the largest key when each move was chosen
    pool_start: int  # the pool's first position, after the last leaf of rows
    source_positions: Array  # int64 (pool size,): the original position of each pool row
    leaf_max_keys: Array  # for each leaf of the cluster, padded to a multiple of LANES
    rejected_counts: Array  # for each leaf: how many of the batch's last moves it rejects
    distances: Array  # workspace of a target that stores distances
    min_pool_count: int  # the pool takes this many rows, and two more for each move of TARGET_LENGTH
    length_increment: float  # added to TARGET_LENGTH, with an eighth of itself, after an accepted batch


@portable
def begin_batches(state: DianaState, batch: MoveBatch, start: int) -> None:
    """Make a first batch of the cluster's NEXT_POSITION alone. One thread calls this."""
    batch.positions[0] = get_cluster_field(state, start, NEXT_POSITION)
    batch.rows[0] = get_row_field(state, ROW, np.int64(batch.positions[0]))
    batch.progress[LENGTH], batch.progress[IS_RETRY], batch.progress[POOL_COUNT] = 1.0, 0.0, 1.0
    batch.progress[TARGET_LENGTH], batch.progress[KEY_RANGE] = np.float64(FIRST_TARGET_LENGTH), 0.0


def make_verify_kernel(get_distances: Callable[..., Any], move_count: int) -> Callable[..., None]:
    """``get_distances(state, batch, step, item, leaf, mask)`` returns a tuple for `move_count` moves."""

    @portable
    def verify_batch(item: int, state: DianaState, batch: MoveBatch, start: int, stop: int) -> None:
        """One item is one leaf of the cluster. BACKUP keeps its fields from before the batch."""
        leaf, size, tolerance = (start >> 5) + item, stop - start, get_cluster_field(state, start, TOLERANCE)
        mask, keys, n_rejected = get_range_mask(leaf, start, stop), fill_lanes(-math.inf), 0
        length: Number = np.int64(batch.progress[LENGTH])
        splinter_size: Number = np.int64(get_cluster_field(state, start, SPLINTER_SIZE))
        if batch.progress[IS_RETRY] == 0:
            for field in range(KEY - SPLINTER_SUM):
                store_field(state, BACKUP + field, leaf, mask, load_field(state, SPLINTER_SUM + field, leaf))
        sums = load_field(state, BACKUP, leaf)
        splinter_min = load_field(state, BACKUP + SPLINTER_MIN - SPLINTER_SUM, leaf)
        key_offset = load_field(state, BACKUP + KEY_OFFSET - SPLINTER_SUM, leaf)
        rows = load_field(state, ROW, leaf)
        first = 0
        while first < length and n_rejected == 0:
            pair_distances = get_distances(state, batch, first, item, leaf, mask)
            for i in range(move_count):
                step = first + i
                if step < length:
                    move_position: Number = np.int64(batch.positions[np.uint64(step)])
                    max_key, moved_row = batch.max_keys[np.uint64(step)], batch.rows[np.uint64(step)]
                    candidates = (
                        ballot(
                            keys >= max_key - get_key_tolerance(state, tolerance, size, splinter_size + step)
                        )
                        if step > 0
                        else 0
                    )
                    if (
                        candidates != 0
                        and candidates & (ballot(keys > max_key) | ballot(rows < moved_row)) != 0
                    ):
                        n_rejected = max(n_rejected, length - step)
                    keys, sums, splinter_min, key_offset = apply_move(
                        state,
                        leaf,
                        mask,
                        pair_distances[i],
                        move_position,
                        moved_row,
                        size,
                        splinter_size + step + 1,
                        sums,
                        splinter_min,
                        key_offset,
                    )
            first += move_count
        store_field(state, SPLINTER_SUM, leaf, mask, sums)
        store_field(state, SPLINTER_MIN, leaf, mask, splinter_min)
        store_field(state, KEY_OFFSET, leaf, mask, key_offset)
        store_field(state, KEY, leaf, mask, keys)
        batch.leaf_max_keys[np.uint64(item)], batch.rejected_counts[np.uint64(item)] = (
            lane_max(keys),
            np.float64(n_rejected),
        )

    return verify_batch


@portable
def _find_leaves(batch: MoveBatch, start: int, leaf: int, stop: int, threshold: float) -> int:
    """Return a mask of the LANES leaves from `leaf`, before position `stop`, with a key >= `threshold`."""
    tops = load_lanes(batch.leaf_max_keys, leaf - (start >> 5))
    return ballot(tops >= threshold) & get_range_mask(0, 0, count_leaves(stop) - leaf)


@portable
def _find_next_position(
    state: DianaState, batch: MoveBatch, team: Team, threshold: float, start: int, stop: int
) -> Number:
    """`find_lowest_row` for the keys, in the few leaves that can hold it."""
    (low, high), move_position, min_row = get_own_run(team, start, stop), np.int64(-1), math.inf
    for first_leaf in range(low >> 5, count_leaves(high), LANES):
        leaves = _find_leaves(batch, start, first_leaf, high, threshold)
        while leaves != 0:
            first, leaves = (first_leaf + find_lowest_bit(leaves)) * LANES, leaves & (leaves - 1)
            row, row_position = find_lowest_row(
                state, KEY, threshold, max(low, first), min(high, first + LANES)
            )
            if row < min_row:
                move_position, min_row = row_position, row
    return reduce_team_argmin(team, min_row, move_position)


@portable
def _scan_keys(
    state: DianaState,
    batch: MoveBatch,
    start: int,
    run: tuple[int, int],
    move_position: int,
    thresholds: tuple[float, float],
    index: int,
    limit: int,
    writes: bool,
) -> int:
    """Count the keys of `run` in the half-open interval `thresholds`, except that of `move_position`.

    The interval excludes its lower end. The count begins at `index`, and may stop early at `limit`. If
    `writes`, the positions are listed in `MoveBatch.source_positions`.
    """
    low, high = run
    for first_leaf in range(low >> 5, count_leaves(high), LANES):
        leaves = _find_leaves(batch, start, first_leaf, high, thresholds[0])
        while leaves != 0 and index < limit:
            leaf, leaves = first_leaf + find_lowest_bit(leaves), leaves & (leaves - 1)
            keys = load_field(state, KEY, leaf)
            mask = ballot((keys > thresholds[0]) & (keys <= thresholds[1])) & get_range_mask(leaf, low, high)
            mask &= ~get_range_mask(leaf, move_position, move_position + 1)
            remaining = get_thread_mask(mask) if writes else 0
            while remaining != 0:
                lane, remaining = find_lowest_bit(remaining), remaining & (remaining - 1)
                target = index + count_bits(mask & ((1 << lane) - 1))
                if target < limit:
                    batch.source_positions[np.uint64(target)] = leaf * LANES + lane
            index += count_bits(mask)
    return index


@portable
def _choose_pool(
    state: DianaState,
    batch: MoveBatch,
    team: Team,
    start: int,
    stop: int,
    move_position: int,
    max_value: float,
    capacity: int,
) -> int:
    """List `move_position` and the positions of the largest keys for the pool, and return their number.

    The choice affects only the time. It bisects between `high` and a threshold `low` that overfills the pool.
    """
    run, min_threshold = get_own_run(team, start, stop), 0.0 if state.by_nearest else -math.inf
    key_range = batch.progress[KEY_RANGE] if batch.progress[KEY_RANGE] > 0 else max_value
    low, high, before, count, is_filled = -math.inf, max_value, 0, 0, False
    for _ in range(MAX_BISECTIONS):
        threshold = max(max_value - key_range, min_threshold) if low == -math.inf else 0.5 * (low + high)
        own_count = _scan_keys(
            state, batch, start, run, move_position, (threshold, math.inf), 0, capacity, False
        )
        own_before, total = scan_team(team, own_count)
        if total >= capacity:
            low = threshold
        else:
            high, before, count, key_range = threshold, own_before, total, 2 * key_range
            is_filled = 1 + total >= MIN_POOL_FRACTION * capacity or threshold == min_threshold
            if is_filled:
                break
    store_scalar(batch.progress, KEY_RANGE, max_value - high if is_filled else 0.0)
    batch.source_positions[0] = move_position
    _scan_keys(state, batch, start, run, move_position, (high, math.inf), 1 + before, capacity, True)
    if not is_filled:
        own_count = _scan_keys(state, batch, start, run, move_position, (low, high), 0, capacity, False)
        before, total = scan_team(team, own_count)
        _scan_keys(state, batch, start, run, move_position, (low, high), 1 + count + before, capacity, True)
        count += total
    synchronize_team()
    return min(1 + count, capacity)


@portable
def plan_batch(state: DianaState, batch: MoveBatch, team: Team, start: int, stop: int) -> None:
    """Truncate a rejected batch, or commit it and fill the next pool. NEXT_POSITION is -1 at the end."""
    leaf_count, length, size = count_leaves(stop) - (start >> 5), batch.progress[LENGTH], stop - start
    n_rejected = find_max(team, batch.rejected_counts, 0, 0, leaf_count)
    store_scalar(batch.progress, IS_RETRY, n_rejected)
    store_scalar(batch.progress, POOL_COUNT, 0.0)
    if n_rejected > 0:
        store_scalar(batch.progress, LENGTH, length - n_rejected)
        store_scalar(batch.progress, TARGET_LENGTH, (length - n_rejected) * 0.5)
        return
    splinter_size: Number = np.int64(get_cluster_field(state, start, SPLINTER_SIZE) + length)
    max_value = find_max(team, batch.leaf_max_keys, 0, 0, leaf_count)
    key_tolerance = get_key_tolerance(state, get_cluster_field(state, start, TOLERANCE), size, splinter_size)
    move_position = (
        _find_next_position(state, batch, team, max_value - key_tolerance, start, stop)
        if max_value > key_tolerance and splinter_size < size - 1
        else -1
    )
    set_cluster_field(state, start, SPLINTER_SIZE, splinter_size)
    set_cluster_field(state, start, NEXT_POSITION, move_position)
    if move_position < 0:
        return
    target_length = min(
        batch.progress[TARGET_LENGTH] * 1.125 + batch.length_increment, np.float64(batch.positions.shape[0])
    )
    store_scalar(batch.progress, TARGET_LENGTH, target_length)
    capacity = min(
        batch.source_positions.shape[0], batch.min_pool_count + 2 * int(target_length), size - splinter_size
    )
    count = _choose_pool(state, batch, team, start, stop, move_position, max_value, capacity)
    low, high = get_own_run(team, batch.pool_start, batch.pool_start + count)
    for leaf in range(low >> 5, count_leaves(high)):
        mask = get_range_mask(leaf, low, high)
        source_positions = load_lanes(batch.source_positions, leaf * LANES - batch.pool_start)
        for field in range(KEY):
            store_field(
                state,
                field,
                leaf,
                mask,
                gather_lanes(state.table, source_positions + field * state.n_positions),
            )
        repack_rows(state, leaf, mask)
    store_scalar(batch.progress, POOL_COUNT, count)


def make_speculate_kernel(move_row: Callable[..., tuple[Number, Number]]) -> Callable[..., None]:
    """`move_row` is from `make_move_function`, and takes the `MoveBatch` as its source of distances."""

    @portable
    def speculate_moves(state: DianaState, batch: MoveBatch, team: Team, start: int, stop: int) -> None:
        """Build the next batch by simulating the moves among the pool's rows."""
        max_length: Number = np.int64(batch.progress[TARGET_LENGTH])
        splinter_size: Number = np.int64(get_cluster_field(state, start, SPLINTER_SIZE))
        pool, tolerance = batch.pool_start, get_cluster_field(state, start, TOLERANCE)
        run = get_own_run(team, pool, pool + int(batch.progress[POOL_COUNT]))
        length, move_position, max_key = 0, np.int64(pool), math.inf
        while move_position >= 0 and length < max_length:
            step = np.uint64(length)  # all the lanes write the same values
            batch.positions[step] = np.float64(batch.source_positions[np.uint64(move_position - pool)])
            batch.rows[step], batch.max_keys[step] = get_row_field(state, ROW, move_position), max_key
            length += 1
            move_position, max_key = move_row(
                state, batch, team, run, move_position, stop - start, splinter_size + length, tolerance
            )
        store_scalar(batch.progress, LENGTH, length)

    return speculate_moves
