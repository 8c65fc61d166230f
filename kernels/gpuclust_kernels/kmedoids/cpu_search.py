"""The state machine of the table search.

The candidates of a group that might lower the cost are evaluated exactly, lowest bound first, until none can
match the best. Only the first search for the nearest medoids and the updates of the table run in parallel:
every other step is shorter than it takes to wake a thread.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmedoids.cpu_nearest import (
    RowMedoids,
    find_close_rows,
    make_cached_distance,
    make_nearest_update,
)
from gpuclust_kernels.kmedoids.cpu_pairs import ExactRows, PairBounds, make_leaf_bound, make_pair_distance
from gpuclust_kernels.kmedoids.cpu_table import (
    SwapTable,
    estimate_update_rows,
    get_slot_bound,
    make_leaf_update,
)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import get_item, set_item
from gpuclust_kernels.runtime.cpu.vectors import ballot, find_lowest_bit, lane_sum
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, load_lanes
from gpuclust_kernels.runtime.primitives import Array, fma
from gpuclust_kernels.runtime.state_machine import FIRST_USER_SLOT, STEP, set_next_step

# The steps. BEGIN follows new medoids. NO_PROGRESS ends a search whose last swap did not lower the cost.
BEGIN, RESET, UPDATE, APPLY, DONE, NO_PROGRESS = range(6)
(
    CURSOR,  # the position, among the candidates, of the current group
    LOOKAHEAD,  # a running estimate of the positions over which the log grows by LOOKAHEAD_LOG_FRACTION
    NEW_SLOT,  # of the swap being applied
    LOG_START,  # the size of the log before that swap
    N_SWAPS,
    N_FAILURES,
    CONTROL_SIZE,
) = range(FIRST_USER_SLOT, FIRST_USER_SLOT + 7)
LOOKAHEAD_LOG_FRACTION = 1 / 4  # of the rows; a leaf that is updated further ahead soon needs another update


class SwapGroups(NamedTuple):
    """The fields of `SwapCandidates`, with a workspace for each candidate."""

    rows: Array
    group_size: int
    first_improvement: bool
    first_slots: Array
    n_slots: int
    max_failed_swaps: int
    bounds: Array  # of the current group; infinite once a candidate is evaluated
    changes: Array  # each evaluated candidate's best change in cost
    best_slots: Array


class SearchState(NamedTuple):
    rows: ExactRows
    pairs: PairBounds
    medoids: RowMedoids
    table: SwapTable
    queue: Array  # (n_leaves, 2): the leaves of the UPDATE step, and their previous versions
    swap_positions: Array  # of the candidate that each slot last received in this pass, or -1
    losses: Array  # the evaluated candidate's loss for each slot
    cost: Array  # (1,)
    tie_tolerance: float  # as a fraction of the cost plus `min_cost`
    min_cost: float
    min_gain: float  # in tolerances
    row_ns: float  # the time of adding a row to a leaf of the table
    reset_ns: int  # the time of finding the nearest medoids of a leaf
    min_parallel_ns: float  # leaves are updated ahead of their turn only if that takes at least this long


@inline
def _compute_cost(medoids: RowMedoids) -> float:
    costs = broadcast(0.0)
    for first in range(0, len(medoids.weights), LANES):
        costs = fma(load_lanes(medoids.weights, first), load_lanes(medoids.nearest, first), costs)
    return lane_sum(costs)


@inline
def _get_tolerance(search: SearchState) -> float:
    return search.tie_tolerance * (get_item(search.cost, 0) + search.min_cost)


@inline
def _queue_stale_leaves(control: Array, search: SearchState, groups: SwapGroups, stop: int) -> bool:
    """Schedule the update of the current group's stale leaves, and return whether there are any."""
    table, position, n_queued, total_ns = search.table, control[CURSOR], 0, 0.0
    while position < stop:
        leaf = get_item(groups.rows, position) >> 5
        version = get_item(table.versions, leaf)
        if version != get_item(table.log_size, 0):
            leaf_ns = (estimate_update_rows(table, version) + table.k) * search.row_ns
            if n_queued == 0 and groups.group_size >= LANES:
                n_remaining = (groups.max_failed_swaps - control[N_FAILURES]) // groups.n_slots
                lookahead = min(control[LOOKAHEAD], n_remaining, len(groups.rows) - position)
                if leaf_ns * (lookahead >> 5) >= search.min_parallel_ns:
                    stop = max(stop, position + lookahead)
            set_item(search.queue, 2 * n_queued, leaf)
            set_item(search.queue, 2 * n_queued + 1, version)
            set_item(table.versions, leaf, get_item(table.log_size, 0))
            n_queued, total_ns = n_queued + 1, total_ns + leaf_ns
        position += 1
    if n_queued > 0:
        set_next_step(control, UPDATE, n_queued, int(total_ns / n_queued))
    return n_queued > 0


@inline
def _wrap_slot(index: int, k: int) -> int:
    return index if index < k else index - k


@inline
def _find_lowest_slots(table: SwapTable, row: int, first: int, stop: int) -> tuple[int, float, float]:
    """Among slots `first` to `stop`, return the one with the lowest bound for `row`, and the two lowest."""
    best_slot, lowest, second_lowest = 0, math.inf, math.inf
    for index in range(first, stop):
        bound = get_slot_bound(table, row, _wrap_slot(index, table.k))
        if bound < second_lowest:
            second_lowest = max(bound, lowest)
            if bound < lowest:
                best_slot, lowest = _wrap_slot(index, table.k), bound
    return best_slot, lowest, second_lowest


@inline
def _choose_slot(
    search: SearchState, groups: SwapGroups, gain: float, first: int, stop: int
) -> tuple[int, float]:
    """Return the slot of the evaluated candidate's swap, and its best change in cost."""
    k, tolerance, min_change = search.table.k, _get_tolerance(search), math.inf
    for index in range(first, stop):
        min_change = min(min_change, gain + get_item(search.losses, _wrap_slot(index, k)))
    index = first
    while index < stop - 1:
        change = gain + get_item(search.losses, _wrap_slot(index, k))
        if change <= min_change + tolerance or (
            groups.first_improvement and change < -search.min_gain * tolerance
        ):
            break
        index += 1
    return _wrap_slot(index, k), min_change


def _make_swap_choice(
    bound_leaf: Callable[..., Lanes], get_distance: Callable[..., float]
) -> Callable[..., int]:
    @inline
    def sum_changes(search: SearchState, candidate: int, slot: int) -> float:
        """Return the gain of `candidate`, and store its loss for `slot`, or for every slot if that is -1."""
        state, losses, gain = search.medoids, search.losses, 0.0
        for index in range(len(losses)):
            set_item(losses, index, 0.0)
        for leaf in range(len(state.weights) >> 5):
            close_mask, mask = find_close_rows(state, bound_leaf(search.pairs, candidate, leaf), leaf), -1
            if slot >= 0:
                mask = close_mask | ballot(load_lanes(state.nearest_slots, leaf * LANES) == slot)
            mask &= get_range_mask(leaf, 0, len(search.rows.X))
            while mask != 0:
                row = leaf * LANES + find_lowest_bit(mask)
                distance, nearest_slot = get_item(state.second, row), get_item(state.nearest_slots, row)
                if close_mask & mask & -mask != 0:
                    distance = min(get_distance(search.rows, state, row, candidate), distance)
                delta = get_item(state.weights, row) * (distance - get_item(state.nearest, row))
                set_item(losses, nearest_slot, get_item(losses, nearest_slot) + max(delta, 0.0))
                gain += min(delta, 0.0)
                mask &= mask - 1
        return gain

    @inline
    def evaluate_candidate(
        search: SearchState, groups: SwapGroups, position: int, n_slots: int, limit: float
    ) -> tuple[int, float]:
        """Return a candidate's slot and best change in cost. Neither need be exact from `limit` on."""
        candidate, first = get_item(groups.rows, position), get_row_value(groups.first_slots, position)
        slot, lowest, second_lowest = _find_lowest_slots(search.table, candidate, first, first + n_slots)
        if not lowest < limit:
            return slot, math.inf
        while True:  # the slot with the lowest bound, then all slots if another could match it
            gain = sum_changes(search, candidate, slot)
            if slot < 0:
                return _choose_slot(search, groups, gain, first, first + n_slots)
            change = gain + get_item(search.losses, slot)
            limit = 0.0 if groups.first_improvement else min(limit, change + 2 * _get_tolerance(search))
            if not second_lowest < limit:
                return slot, change
            slot = -1

    @inline
    def choose_swap(search: SearchState, groups: SwapGroups, start: int, stop: int, n_slots: int) -> int:
        """Return the position of the swap among `start` to `stop`, or -1 if none lowers the cost."""
        tolerance, best_change = _get_tolerance(search), math.inf
        for position in range(start, stop):
            row = get_item(groups.rows, position)
            is_new = get_item(search.medoids.nearest, row) > 0
            set_item(groups.bounds, position, get_item(search.table.bounds, row) if is_new else math.inf)
            set_item(groups.changes, position, math.inf)
        while True:
            limit = min(best_change + 3 * tolerance, 0.0)
            next_position, lowest = -1, limit
            for position in range(start, stop):
                if get_item(groups.bounds, position) < lowest:
                    next_position, lowest = position, get_item(groups.bounds, position)
            if next_position < 0:
                break
            slot, change = evaluate_candidate(search, groups, next_position, n_slots, limit)
            set_item(groups.bounds, next_position, math.inf)
            set_item(groups.changes, next_position, change)
            set_item(groups.best_slots, next_position, slot)
            best_change = min(best_change, change)
        if best_change < -search.min_gain * tolerance:
            for position in range(start, stop):
                if get_item(groups.changes, position) <= best_change + tolerance:
                    return position
        return -1

    return choose_swap


@cache
def make_search_steps(
    metric_ops: MetricOps, is_stored: bool
) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return `run_item` and `plan_step`. `is_stored` says whether `PairBounds.matrix` is filled."""
    bound_leaf = make_leaf_bound(metric_ops, is_stored)
    get_distance = make_cached_distance(make_pair_distance(metric_ops))
    update_leaf = make_leaf_update(bound_leaf, is_stored)
    update_nearest = make_nearest_update(bound_leaf, get_distance)
    choose_swap = _make_swap_choice(bound_leaf, get_distance)

    @inline
    def run_item(item: int, control: Array, search: SearchState, groups: SwapGroups) -> None:
        """An item of UPDATE or RESET is a leaf. APPLY has one item, because it appends to the log."""
        if control[STEP] == UPDATE:
            leaf, version = get_item(search.queue, 2 * item), get_item(search.queue, 2 * item + 1)
            update_leaf(search.pairs, search.table, leaf, version)
            return
        new_slot = -1 if control[STEP] == RESET else control[NEW_SLOT]
        for leaf in range(item, item + 1 if new_slot < 0 else len(search.queue)):
            update_nearest(search.rows, search.pairs, search.medoids, search.table, leaf, new_slot)

    @inline
    def plan_step(control: Array, search: SearchState, groups: SwapGroups) -> None:
        step, table = control[STEP], search.table
        if step == BEGIN:
            set_next_step(control, RESET, len(search.queue), search.reset_ns)
            return
        if step == RESET or step == APPLY:  # noqa: SIM109  (a tuple takes longer to compile)
            cost = _compute_cost(search.medoids)
            if step == APPLY:
                if not cost < get_item(search.cost, 0):  # the swaps could cycle
                    set_next_step(control, NO_PROGRESS, 0, 0)
                    return
                log_fraction = (get_item(table.log_size, 0) - control[LOG_START]) / len(table.records)
                control[LOOKAHEAD] = int(control[LOOKAHEAD] / (1 + log_fraction / LOOKAHEAD_LOG_FRACTION))
            set_item(search.cost, 0, cost)
        while control[CURSOR] < len(groups.rows) and control[N_FAILURES] < groups.max_failed_swaps:
            start, stop = control[CURSOR], min(control[CURSOR] + groups.group_size, len(groups.rows))
            if _queue_stale_leaves(control, search, groups, stop):
                return
            n_slots = min(groups.n_slots, groups.max_failed_swaps - control[N_FAILURES])
            position = choose_swap(search, groups, start, stop, n_slots)
            if position >= 0:
                control[NEW_SLOT] = get_item(groups.best_slots, position)
                set_item(search.medoids.medoids, control[NEW_SLOT], get_item(groups.rows, position))
                set_item(search.swap_positions, control[NEW_SLOT], position)
                control[CURSOR] = stop if groups.first_improvement else start
                control[N_SWAPS], control[N_FAILURES] = control[N_SWAPS] + 1, 0
                control[LOG_START] = get_item(table.log_size, 0)
                set_next_step(control, APPLY, 1, 4 * search.reset_ns * len(search.queue) // table.k)
                return
            control[N_FAILURES] += (stop - start) * groups.n_slots
            control[CURSOR], control[LOOKAHEAD] = stop, control[LOOKAHEAD] + stop - start
        set_next_step(control, DONE, 0, 0)

    return run_item, plan_step
