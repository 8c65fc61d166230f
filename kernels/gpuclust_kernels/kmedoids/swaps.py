"""The exact steps of the medoid search. Lower bounds skip exact distances where possible."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.common.packed_rows import get_panel_offset, get_range_mask
from gpuclust_kernels.kmedoids.bounds import BoundFunctions, combine_bounds, count_chunks, get_chunk_leaves
from gpuclust_kernels.kmedoids.state import (
    BOUND,
    BOUNDED_STOP,
    COMBINE,
    EVALUATE,
    GATHER,
    REDUCE,
    RESET,
    ROW,
    SLOT,
    WINDOW,
    MedoidData,
    NearestMedoids,
    SwapBatch,
    SwapConfig,
    add_in_lane_order,
    gather_column,
)
from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    ballot,
    find_lowest_bit,
    get_thread_mask,
    is_in_mask,
    lane_min,
    load_lanes,
    shuffle,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.state_machine import STEP


@cache
def make_step_item(
    exact_distance: Callable[..., float],
    bounds: BoundFunctions,
    accumulate_swaps: Callable[..., None],
    is_symmetric: bool,
) -> Callable[..., None]:
    """Return the state machine's work item. Unless `is_symmetric`, d(i, j) does not bound d(j, i)."""
    bound_leaf_distances, _, reduce_chunks = bounds

    @portable
    def compute_distance(data: MedoidData, row: int, medoid: int) -> float:
        return exact_distance(data.X, row, data.X, medoid, np.float64(data.p))

    @portable
    def find_close_rows(data: MedoidData, neighbors: NearestMedoids, candidate: int, leaf: int) -> int:
        """Return a mask of the leaf's rows for which `candidate` may be one of the two nearest medoids."""
        lanes = get_range_mask(leaf, 0, data.X.shape[0])
        if is_symmetric:
            lanes &= ballot(
                bound_leaf_distances(data, candidate, data.rows, leaf)
                < load_lanes(neighbors.second, leaf * LANES)
            )
        return lanes

    @portable
    def evaluate_chunk(
        chunk: int, candidate: int, data: MedoidData, neighbors: NearestMedoids, sums: Array
    ) -> None:
        """Add a chunk's losses, gain and cost to its `sums`."""
        (start, stop), gain, cost = get_chunk_leaves(data, neighbors.exact_chunk, chunk), 0.0, 0.0
        offset = chunk * (sums.shape[0] // count_chunks(data, neighbors.exact_chunk))
        for leaf in range(start, stop):
            close_mask, lanes = find_close_rows(data, neighbors, candidate, leaf), get_thread_mask(ALL_LANES)
            while lanes != 0:  # a row past the last has no weight, and is not close
                row = leaf * LANES + find_lowest_bit(lanes)
                i = np.uint64(row)
                row_distance = neighbors.second[i]
                if close_mask & lanes & -lanes != 0:
                    row_distance = min(compute_distance(data, row, candidate), row_distance)
                delta = neighbors.weights[i] * (row_distance - neighbors.nearest[i])
                add_in_lane_order(sums, offset + neighbors.nearest_slots[i], max(delta, 0.0))
                gain, cost = gain + min(delta, 0.0), cost + neighbors.weights[i] * neighbors.nearest[i]
                lanes &= lanes - 1
        add_in_lane_order(sums, offset + neighbors.k, gain)
        add_in_lane_order(sums, offset + neighbors.k + 1, cost)

    @portable
    def store_nearest(
        data: MedoidData,
        neighbors: NearestMedoids,
        row: int,
        nearest: float,
        slot: int,
        second: float,
        second_slot: int,
    ) -> None:
        i, offset = np.uint64(row), row + 2 * (row & -LANES)
        neighbors.nearest[i], neighbors.nearest_slots[i], neighbors.second[i], neighbors.second_slots[i] = (
            nearest,
            slot,
            second,
            second_slot,
        )
        if neighbors.weights[i] > 0:
            neighbors.approx[np.uint64(offset + LANES)] = nearest * (1 + data.rounding)
            neighbors.approx[np.uint64(offset + 2 * LANES)] = second * (1 - data.rounding)

    @portable
    def find_nearest_two(data: MedoidData, neighbors: NearestMedoids, row: int, new_slot: int) -> None:
        """Find a row's two nearest medoids among all k.

        The search starts from the medoid in `new_slot` and the row's remaining previous medoid, which usually
        win.
        """
        nearest, slot, second, second_slot, kept_slot = math.inf, -1, math.inf, -1, -1
        if new_slot >= 0:
            nearest = compute_distance(data, row, int(neighbors.medoids.members[np.uint64(new_slot)]))
            slot = new_slot
            first, lane = row & -LANES, row & (LANES - 1)
            is_lost = load_lanes(neighbors.nearest_slots, first) == new_slot
            second = shuffle(
                select(is_lost, load_lanes(neighbors.second, first), load_lanes(neighbors.nearest, first)),
                lane,
            )
            slots = select(
                is_lost, load_lanes(neighbors.second_slots, first), load_lanes(neighbors.nearest_slots, first)
            )
            kept_slot = second_slot = int(shuffle(slots, lane))
            if second < nearest:
                nearest, slot, second, second_slot = second, second_slot, nearest, slot
        for leaf in range((neighbors.k + LANES - 1) >> 5):
            occupied_mask = get_range_mask(leaf, 0, neighbors.k) & ballot(
                load_lanes(neighbors.medoids.members, leaf * LANES) >= 0
            )
            occupied_mask &= ~(
                get_range_mask(leaf, kept_slot, kept_slot + 1) | get_range_mask(leaf, new_slot, new_slot + 1)
            )
            lower_bounds = bound_leaf_distances(data, row, neighbors.medoids, leaf)
            remaining = occupied_mask & ballot(lower_bounds < second)
            while remaining != 0:
                lower_bounds = select(is_in_mask(remaining), lower_bounds, math.inf)
                lane = find_lowest_bit(ballot(lower_bounds == lane_min(lower_bounds)))
                other_slot = leaf * LANES + lane
                row_distance = compute_distance(
                    data, row, int(neighbors.medoids.members[np.uint64(other_slot)])
                )
                if row_distance < nearest:
                    nearest, slot, second, second_slot = row_distance, other_slot, nearest, slot
                elif row_distance < second:
                    second, second_slot = row_distance, other_slot
                remaining &= ballot(lower_bounds < second) & ~(1 << lane)
        if get_thread_mask(1 << (row & (LANES - 1))) != 0:
            store_nearest(data, neighbors, row, nearest, slot, second, second_slot)

    @portable
    def update_chunk(
        chunk: int, candidate: int, slot: int, data: MedoidData, neighbors: NearestMedoids
    ) -> None:
        """Update a chunk's nearest medoids after `candidate` takes `slot`. With slot -1, recompute them."""
        start, stop = get_chunk_leaves(data, neighbors.exact_chunk, chunk)
        if chunk == 0 and slot >= 0:  # concurrent items may read this slot, but they mask it out
            for column in range(data.n_dims):
                value = data.rows.panels[get_panel_offset(candidate, column, data.n_dims)]
                neighbors.medoids.panels[get_panel_offset(slot, column, data.n_dims)] = value
        for leaf in range(start, stop):
            lost_medoid_mask, lanes = get_range_mask(leaf, 0, data.X.shape[0]), 0
            if slot >= 0:
                lost_medoid_mask &= ballot(
                    load_lanes(neighbors.nearest_slots, leaf * LANES) == slot
                ) | ballot(load_lanes(neighbors.second_slots, leaf * LANES) == slot)
                lanes = get_thread_mask(find_close_rows(data, neighbors, candidate, leaf) & ~lost_medoid_mask)
            while lanes != 0:
                row = leaf * LANES + find_lowest_bit(lanes)
                row_distance = compute_distance(data, row, candidate)
                nearest = neighbors.nearest[np.uint64(row)]
                if row_distance < nearest:
                    store_nearest(
                        data,
                        neighbors,
                        row,
                        row_distance,
                        slot,
                        nearest,
                        int(neighbors.nearest_slots[np.uint64(row)]),
                    )
                elif row_distance < neighbors.second[np.uint64(row)]:
                    store_nearest(
                        data,
                        neighbors,
                        row,
                        nearest,
                        int(neighbors.nearest_slots[np.uint64(row)]),
                        row_distance,
                        slot,
                    )
                lanes &= lanes - 1
            while lost_medoid_mask != 0:
                find_nearest_two(data, neighbors, leaf * LANES + find_lowest_bit(lost_medoid_mask), slot)
                lost_medoid_mask &= lost_medoid_mask - 1

    @portable
    def run_item(
        item: int,
        control: Array,
        data: MedoidData,
        neighbors: NearestMedoids,
        batch: SwapBatch,
        config: SwapConfig,
    ) -> None:
        step, first = control[STEP], control[BOUNDED_STOP] >> 5
        if step == BOUND:
            accumulate_swaps(item, first, control[WINDOW], data, neighbors, batch, config)
        elif step == REDUCE:
            reduce_chunks(item, data, neighbors, batch, config)
        elif step == COMBINE:
            combine_bounds(item, first + item, neighbors, batch, config)
        elif step == EVALUATE:
            evaluate_chunk(item, int(batch.candidates.members[control[ROW]]), data, neighbors, batch.sums)
        elif step == GATHER:
            gather_column(batch.sums, item, batch.sums.shape[0] // count_chunks(data, neighbors.exact_chunk))
        else:
            update_chunk(item, control[ROW], -1 if step == RESET else control[SLOT], data, neighbors)

    return run_item
