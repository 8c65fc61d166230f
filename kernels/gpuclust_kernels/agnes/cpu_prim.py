"""Prim's minimum spanning tree algorithm over a `RowSource` of exact distances."""

import math

import numpy as np

from gpuclust_kernels.agnes.clusters import MergeLog
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.cpu_row_source import (
    RowSource,
    compact_slots,
    compact_values,
    fill_slots,
    find_lane_minima,
    load_distances,
    should_compact,
)
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, set_item, store_vector
from gpuclust_kernels.runtime.lanes import LANES, ballot, find_lowest_bit, lane_min
from gpuclust_kernels.runtime.primitives import Array, Number, select

N_SCRATCH_ROWS = 3
_REGISTER_LANES = get_lane_count(np.float64)


@inline
def _update_edges(distances: Array, row: float, lengths: Array, partners: Array, side: int) -> None:
    """Replace each slot's edge by that to `row` if it is shorter, or as long and `row` is lower."""
    for first in range(0, side, _REGISTER_LANES):
        new = load_vector(distances, first, _REGISTER_LANES)
        old = load_vector(lengths, first, _REGISTER_LANES)
        old_partners = load_vector(partners, first, _REGISTER_LANES)
        tied_partners = select(new == old, min(old_partners, row), old_partners)
        store_vector(partners, first, select(new < old, row, tied_partners))
        store_vector(lengths, first, min(new, old))


@inline
def _find_shortest_edge(source: RowSource, lengths: Array, partners: Array, side: int) -> tuple[int, int]:
    """The slot and rank of the shortest edge. Of several, it has the lowest lower and then higher row."""
    best_rank: Number
    minima = find_lane_minima(source, lengths, 0, 0, side)
    length, best_slot, best_rank = lane_min(minima), NONE, 2**62
    lanes = ballot(minima == length) if length < math.inf else 0
    while lanes != 0:
        for slot in range(find_lowest_bit(lanes), side, LANES):
            if get_item(lengths, slot) == length and get_item(source.floors, slot) == 0:
                row, partner = np.int64(get_item(source.rows, slot)), np.int64(get_item(partners, slot))
                rank = (min(row, partner) << 31) | max(row, partner)
                if rank < best_rank:
                    best_slot, best_rank = slot, rank
        lanes &= lanes - 1
    return best_slot, best_rank


@kernel
def grow_spanning_tree(source: RowSource, merge_log: MergeLog, scratch: Array) -> int:
    """Log the edge by which each row but the first joins the tree, at that row's index.

    `scratch` has N_SCRATCH_ROWS rows by slot. Return the number of components, which is 1 if all distances
    are finite.
    """
    distances, lengths, partners = scratch[0], scratch[1], scratch[2]
    fill_slots(source)
    for index in range(len(lengths)):
        set_item(lengths, index, math.inf)
        set_item(partners, index, 0)
    slot: Number
    side, slot = len(source.values), np.int64(0)
    for n_outside in range(side - 1, 0, -1):
        row = np.int64(get_item(source.rows, slot))
        set_item(source.floors, slot, math.inf)
        if should_compact(source, n_outside, side):
            side = compact_slots(source, side)
            compact_values(source, lengths, 0, side)
            compact_values(source, partners, 0, side)
        load_distances(source, row, np.int64(0), side, distances, np.int64(0))
        _update_edges(distances, np.float64(row), lengths, partners, side)
        slot, rank = _find_shortest_edge(source, lengths, partners, side)
        if slot == NONE:
            return n_outside + 1
        index = get_item(source.rows, slot)
        set_item(merge_log.partners, index, get_item(partners, slot))
        set_item(merge_log.distances, index, get_item(lengths, slot))
        set_item(merge_log.ranks, index, rank)
    return 1
