"""Keeps each row's two nearest medoids exact, for the table search."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.kmedoids.cpu_pairs import FLOAT32_TINY, ROUNDOFF, ExactRows, PairBounds
from gpuclust_kernels.kmedoids.cpu_table import SwapTable, set_record
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, set_item
from gpuclust_kernels.runtime.cpu.vectors import ballot, bitcast_vector, find_lowest_bit, lane_min, splat
from gpuclust_kernels.runtime.lanes import LANES, Lanes, load_lanes, shuffle
from gpuclust_kernels.runtime.primitives import Array, as_double

BLOCK_SLOTS = 8  # a swap writes one slot of every row, and a search reads every slot of one row
BLOCK_INDEX_MASK = 2**13 - 1  # the low bits of a bound that `_find_lowest_slot` replaces by its block
MAX_SLOTS = (BLOCK_INDEX_MASK + 1) * BLOCK_SLOTS
INFINITY_BITS = 0x7F800000


class RowMedoids(NamedTuple):
    """The arrays for each row are padded to whole leaves, with zeros."""

    medoids: Array  # by slot; an empty one holds -1
    weights: Array
    nearest: Array
    second: Array  # infinite while there is only one medoid
    nearest_slots: Array
    second_slots: Array
    # (blocks, padded size, BLOCK_SLOTS): lower bounds on the distances to the other medoids. The two nearest
    # and the empty slots hold infinity.
    other_bounds: Array
    cached_others: Array  # the row to which each row's distance was last computed, or -1
    cached_distances: Array


@inline
def _get_bound_offset(state: RowMedoids, row: int, slot: int) -> int:
    return (slot & -BLOCK_SLOTS) * len(state.weights) + row * BLOCK_SLOTS + (slot & (BLOCK_SLOTS - 1))


@inline
def _load_block(state: RowMedoids, row: int, block: int) -> Lanes:
    return load_vector(state.other_bounds, (block * len(state.weights) + row) * BLOCK_SLOTS, BLOCK_SLOTS)


@inline
def _find_lowest_slot(state: RowMedoids, row: int) -> int:
    """Return a slot whose bound is about the lowest, or -1. Positive floats order like their bits."""
    keys = splat(INFINITY_BITS, np.int32, BLOCK_SLOTS)
    for block in range(len(state.other_bounds)):
        keys = min(
            keys, (bitcast_vector(_load_block(state, row, block), np.int32) & ~BLOCK_INDEX_MASK) | block
        )
    key = lane_min(keys)
    slot = (key & BLOCK_INDEX_MASK) * BLOCK_SLOTS + find_lowest_bit(ballot(keys == key))
    return slot if key < INFINITY_BITS else -1


@inline
def find_close_rows(state: RowMedoids, bounds: Lanes, leaf: int) -> int:
    """Return a mask of the leaf's rows for which a medoid with these `bounds` may be first or second."""
    return ballot(as_double(bounds) < load_lanes(state.second, leaf * LANES))


@cache
def make_cached_distance(compute_distance: Callable[..., float]) -> Callable[..., float]:
    """A swap needs the distances that the evaluation of its candidate has just computed."""

    @inline
    def get_distance(rows: ExactRows, state: RowMedoids, row: int, other: int) -> float:
        if get_item(state.cached_others, row) != other:
            set_item(state.cached_others, row, other)
            set_item(state.cached_distances, row, compute_distance(rows, row, other))
        return get_item(state.cached_distances, row)

    return get_distance


@cache
def make_nearest_update(
    bound_leaf: Callable[..., Lanes], get_distance: Callable[..., float]
) -> Callable[..., None]:
    @inline
    def update_row(rows: ExactRows, state: RowMedoids, table: SwapTable, row: int, new_slot: int) -> None:
        """Update a row after the medoid in `new_slot` has changed, or all of them if it is -1."""
        nearest, nearest_slot = get_item(state.nearest, row), int(get_item(state.nearest_slots, row))
        second, second_slot = get_item(state.second, row), int(get_item(state.second_slots, row))
        block, block_stop, mask = 0, len(state.other_bounds), 0  # the slots that remain to be compared
        if new_slot < 0:
            nearest, nearest_slot, second, second_slot = math.inf, -1, math.inf, -1
        elif new_slot == nearest_slot:
            nearest, nearest_slot, second, second_slot = second, second_slot, math.inf, -1
        elif new_slot == second_slot:
            second, second_slot = math.inf, -1
        else:
            block = block_stop = new_slot // BLOCK_SLOTS + 1
            mask = 1 << (new_slot & (BLOCK_SLOTS - 1))
        while True:
            slot = _find_lowest_slot(state, row) if second_slot < 0 else -1
            if slot < 0:
                while mask == 0 and block < block_stop:
                    mask = ballot(as_double(_load_block(state, row, block)) < second)
                    block += 1
                if mask == 0:
                    break
                slot = (block - 1) * BLOCK_SLOTS + find_lowest_bit(mask)
                mask &= mask - 1
                if not get_item(state.other_bounds, _get_bound_offset(state, row, slot)) < second:
                    continue
            distance = get_distance(rows, state, row, get_item(state.medoids, slot))
            if distance < second:
                set_item(state.other_bounds, _get_bound_offset(state, row, slot), math.inf)
                distance, slot, second, second_slot = second, second_slot, distance, slot
                if second < nearest:
                    nearest, nearest_slot, second, second_slot = second, second_slot, nearest, nearest_slot
            if slot >= 0:  # the medoid that is not, or no longer, among the two nearest
                bound = max(distance * (1 - 2 * ROUNDOFF) - FLOAT32_TINY, 0.0)
                set_item(state.other_bounds, _get_bound_offset(state, row, slot), bound)
        if (
            new_slot < 0
            or second != get_item(state.second, row)
            or nearest != get_item(state.nearest, row)
            or nearest_slot != get_item(state.nearest_slots, row)
        ):
            set_record(table, row, nearest_slot, nearest, second, new_slot >= 0)
        set_item(state.nearest, row, nearest)
        set_item(state.second, row, second)
        set_item(state.nearest_slots, row, nearest_slot)
        set_item(state.second_slots, row, second_slot)

    @inline
    def update_nearest(
        rows: ExactRows, pairs: PairBounds, state: RowMedoids, table: SwapTable, leaf: int, new_slot: int
    ) -> None:
        """Update a leaf of rows after the medoid in `new_slot` has changed, or all of them if it is -1."""
        first, mask = leaf * LANES, -1
        for slot in range(max(new_slot, 0), new_slot + 1 if new_slot >= 0 else table.k):
            if get_item(state.medoids, slot) < 0:
                continue
            bounds = bound_leaf(pairs, get_item(state.medoids, slot), leaf)
            offset = _get_bound_offset(state, first, slot)
            for lane in range(LANES):
                set_item(state.other_bounds, offset + lane * BLOCK_SLOTS, shuffle(bounds, lane))
            if new_slot >= 0:
                mask = find_close_rows(state, bounds, leaf) | ballot(
                    (load_lanes(state.nearest_slots, first) == slot)
                    | (load_lanes(state.second_slots, first) == slot)
                )
        mask &= get_range_mask(leaf, 0, len(rows.X))
        while mask != 0:
            update_row(rows, state, table, first + find_lowest_bit(mask), new_slot)
            mask &= mask - 1

    return update_nearest
