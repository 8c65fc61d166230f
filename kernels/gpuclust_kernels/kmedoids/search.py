"""The control logic of the medoid search: `plan_next_step` of its state machine.

Candidates are bounded one window at a time. Those of the current group that might lower the cost are
evaluated exactly, lowest bound first, until none can match the best. A swap invalidates the rest of the
window, so the window size affects the time and never the result.
"""

import math

import numpy as np

from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmedoids.bounds import count_chunks
from gpuclust_kernels.kmedoids.state import (
    APPLY,
    BEGIN,
    BEST_CHANGE,
    BOUND,
    BOUNDED_STOP,
    COMBINE,
    COST,
    CURSOR,
    DONE,
    EVALUATE,
    GATHER,
    LEAVES_BETWEEN_SWAPS,
    N_FAILURES,
    N_SWAPS,
    NO_PROGRESS,
    PREVIOUS_COST,
    REDUCE,
    RESET,
    ROW,
    SINGLE_STEP,
    SLOT,
    TOLERANCE,
    WINDOW,
    MedoidData,
    NearestMedoids,
    SwapBatch,
    SwapConfig,
)
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.state_machine import STEP, set_next_step

WINDOWS_BETWEEN_SWAPS = 4  # fewer discard more work at a swap; more are too small to parallelize


@portable
def _record_best_slot(
    control: Array, neighbors: NearestMedoids, batch: SwapBatch, config: SwapConfig
) -> None:
    """Record the best slot and change in cost of the candidate that was just evaluated."""
    k, sums, position = neighbors.k, batch.sums, control[ROW]
    tolerance, gain, min_change = config.tie_tolerance * (sums[k + 1] + config.min_cost), sums[k], math.inf
    first = int(get_row_value(batch.first_slots, position))
    end = first + min(batch.n_slots, batch.max_failed_swaps - control[N_FAILURES])
    for index in range(first, end):
        min_change = min(min_change, gain + sums[np.uint64(index if index < k else index - k)])
    for index in range(first, end):
        slot = index if index < k else index - k
        change = gain + sums[np.uint64(slot)]
        if change <= min_change + tolerance or (
            batch.first_improvement and change < -config.min_gain * tolerance
        ):
            batch.best_slots[position] = slot
            break
    batch.bounds[position], batch.changes[position] = math.inf, min_change
    batch.leaf_bounds[position >> 5] = -math.inf
    batch.scalars[BEST_CHANGE], batch.scalars[TOLERANCE] = (
        min(batch.scalars[BEST_CHANGE], min_change),
        tolerance,
    )
    batch.scalars[COST] = sums[k + 1]
    for i in range(k + 2):
        sums[np.uint64(i)] = 0.0


@portable
def _find_next_candidate(
    start: int, stop: int, neighbors: NearestMedoids, batch: SwapBatch, config: SwapConfig
) -> int:
    """The position with the lowest bound, if that could lower the cost and match the best; else -1."""
    best_position, limit = -1, min(batch.scalars[BEST_CHANGE] + 2 * batch.scalars[TOLERANCE], 0.0)
    for leaf in range(start >> 5, (stop + LANES - 1) >> 5):
        if batch.leaf_bounds[np.uint64(leaf)] >= limit:
            continue
        for position in range(max(start, leaf * LANES), min(stop, (leaf + 1) * LANES)):
            if batch.bounds[np.uint64(position)] < limit:
                row = np.uint64(batch.candidates.members[np.uint64(position)])
                if config.allows_duplicates or neighbors.nearest[row] > 0:
                    best_position, limit = position, batch.bounds[np.uint64(position)]
    return best_position


@portable
def _find_best(start: int, stop: int, batch: SwapBatch) -> int:
    """The first evaluated position that ties with the best, or -1."""
    limit = batch.scalars[BEST_CHANGE] + batch.scalars[TOLERANCE]
    for leaf in range(start >> 5, (stop + LANES - 1) >> 5):
        if batch.leaf_bounds[np.uint64(leaf)] == -math.inf:
            for position in range(max(start, leaf * LANES), min(stop, (leaf + 1) * LANES)):
                if batch.changes[np.uint64(position)] <= limit:
                    return position
    return -1


@portable
def _commit_swap(control: Array, position: int, neighbors: NearestMedoids, batch: SwapBatch) -> None:
    row, slot = int(batch.candidates.members[position]), int(batch.best_slots[position])
    neighbors.medoids.members[slot] = row
    batch.scalars[BEST_CHANGE], batch.scalars[PREVIOUS_COST] = math.inf, batch.scalars[COST]
    control[ROW], control[SLOT], control[N_SWAPS], control[N_FAILURES] = row, slot, control[N_SWAPS] + 1, 0
    control[CURSOR] += batch.group_size if batch.first_improvement else 0
    control[BOUNDED_STOP] = control[CURSOR]


@portable
def _set_bound_step(control: Array, leaf_count: int, config: SwapConfig) -> None:
    control[WINDOW], group_count = leaf_count, (leaf_count + config.group_leaves - 1) // config.group_leaves
    set_next_step(control, BOUND, group_count * config.group_items, config.bound_ns)


@portable
def _set_exact_step(
    control: Array, step: int, passes: int, data: MedoidData, neighbors: NearestMedoids, config: SwapConfig
) -> None:
    """Schedule a step that costs about as much as evaluating `passes` candidates."""
    item_ns = passes * min(neighbors.exact_chunk, neighbors.nearest.shape[0] // LANES) * config.evaluate_ns
    set_next_step(control, step, count_chunks(data, neighbors.exact_chunk), item_ns)


@portable
def _scan_candidates(
    control: Array, data: MedoidData, neighbors: NearestMedoids, batch: SwapBatch, config: SwapConfig
) -> None:
    while control[CURSOR] < batch.size and control[N_FAILURES] < batch.max_failed_swaps:
        start, stop = control[CURSOR], min(control[CURSOR] + batch.group_size, batch.size)
        if control[BOUNDED_STOP] < stop:
            n_remaining = ((batch.size + LANES - 1) >> 5) - (control[BOUNDED_STOP] >> 5)
            n_needed = ((stop + LANES - 1) >> 5) - (control[BOUNDED_STOP] >> 5)
            leaves = (
                max(control[LEAVES_BETWEEN_SWAPS] // WINDOWS_BETWEEN_SWAPS, n_needed) + config.min_window - 1
            )
            _set_bound_step(
                control, min(leaves - leaves % config.min_window, n_remaining, config.max_window), config
            )
            return
        control[ROW] = _find_next_candidate(start, stop, neighbors, batch, config)
        if control[ROW] >= 0:
            _set_exact_step(control, EVALUATE, 1, data, neighbors, config)
            return
        if batch.scalars[BEST_CHANGE] < -config.min_gain * batch.scalars[TOLERANCE]:
            position = _find_best(start, stop, batch)
            if position < 0 or not batch.scalars[COST] < batch.scalars[PREVIOUS_COST]:
                set_next_step(control, NO_PROGRESS, 0, 0)  # the cost must fall, or the swaps could cycle
                return
            _commit_swap(control, position, neighbors, batch)
            control[LEAVES_BETWEEN_SWAPS] //= 2
            _set_exact_step(control, APPLY, 2, data, neighbors, config)
            return
        control[N_FAILURES] += (stop - start) * batch.n_slots
        control[CURSOR], batch.scalars[BEST_CHANGE] = stop, math.inf
    set_next_step(control, DONE, 0, 0)


@portable
def plan_next_step(
    control: Array, data: MedoidData, neighbors: NearestMedoids, batch: SwapBatch, config: SwapConfig
) -> None:
    step, only, width = control[STEP], control[SINGLE_STEP], neighbors.k + 1
    if step == BOUND:
        item_count = control[WINDOW] * ((width + config.slots_per_item - 1) // config.slots_per_item)
        set_next_step(
            control,
            REDUCE,
            item_count,
            2 * count_chunks(data, neighbors.chunk_leaves) * config.slots_per_item,
        )
    elif step == EVALUATE and count_chunks(data, neighbors.exact_chunk) > 1:
        set_next_step(control, GATHER, width + 1, count_chunks(data, neighbors.exact_chunk))
    elif only != BEGIN:
        if step != BEGIN:
            set_next_step(control, DONE, 0, 0)
        elif only == BOUND:
            _set_bound_step(control, (batch.size + LANES - 1) >> 5, config)
        else:
            _set_exact_step(control, only, neighbors.k + 4 if only == RESET else 1, data, neighbors, config)
    elif step == REDUCE:
        set_next_step(control, COMBINE, control[WINDOW], 2 * width)
    else:
        if step == COMBINE:
            control[BOUNDED_STOP] = ((control[BOUNDED_STOP] >> 5) + control[WINDOW]) * LANES
            control[LEAVES_BETWEEN_SWAPS] += control[WINDOW]
        elif step >= EVALUATE and step <= GATHER:
            _record_best_slot(control, neighbors, batch, config)
        _scan_candidates(control, data, neighbors, batch, config)
