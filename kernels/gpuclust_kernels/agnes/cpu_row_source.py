"""The float64 distances from one input row to the rows that remain, computed on demand or read from a matrix.

Each remaining row has a *slot*, in ascending order. A removed row keeps its slot until the next compaction.
Loops run over whole blocks of LANES slots, and `floors` hides the empty ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from gpuclust_kernels.distances.cpu_tile import make_dense_tile
from gpuclust_kernels.distances.exact import add_exact_product, add_exact_square, compute_cosine_from_dot
from gpuclust_kernels.distances.metric_ops import add_abs_diff, add_mismatch, keep_max_abs_diff
from gpuclust_kernels.runtime.cpu.compiler import OPTIONS, inline
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    gather_vector,
    get_item,
    load_columns,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, load_lanes
from gpuclust_kernels.runtime.primitives import Array

STORED, EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, HAMMING, ANGULAR = range(7)
METRIC_CODES = {"euclidean": EUCLIDEAN, "sqeuclidean": SQEUCLIDEAN, "manhattan": MANHATTAN}
METRIC_CODES |= {"chebyshev": CHEBYSHEV, "hamming": HAMMING, "cosine": ANGULAR, "correlation": ANGULAR}


class RowSource(NamedTuple):
    """Arrays by slot are padded to a multiple of LANES."""

    metric: int
    values: Array  # (n_rows, n_rows) distances if STORED; else the rows, for ANGULAR with their squared norm
    panels: Array  # the remaining rows in column-major blocks of LANES; if STORED, flat and padded `values`
    rows: Array  # int32: the row in each slot
    floors: Array  # 0 in an occupied slot, and infinity in an empty one
    old_slots: Array  # int32: each slot's index before the last compaction
    compaction_fraction: float  # of the slots still occupied


def _make_block_scorer(accumulate: Callable[..., Lanes]) -> Callable[..., Lanes]:
    accumulate_tile = make_dense_tile(accumulate, 1, LANES)

    @inline
    def score_block(source: RowSource, row: int, first: int, n_dims: int) -> Lanes:
        width = source.values.shape[1]
        return accumulate_tile(
            source.panels, first * width, source.values, None, row * width, n_dims, 0.0, None
        )[0]

    return score_block


_sum_squares, _sum_abs_diffs, _find_max_abs_diffs, _count_mismatches, _sum_products = map(
    _make_block_scorer, (add_exact_square, add_abs_diff, keep_max_abs_diff, add_mismatch, add_exact_product)
)


@register_jitable(**OPTIONS)
def load_distances(source: RowSource, row: int, start: int, side: int, out: Array, offset: int) -> None:
    """Write the distance from `row` to each slot from `start` to `side` at ``out[offset + slot]``.

    `start` is a multiple of LANES. Computed distances equal the exact ones.
    """
    metric, width = source.metric, source.values.shape[1]
    for first in range(start, side, LANES):
        if metric == STORED and side == width:
            distances = load_lanes(source.panels, row * width + first)
        elif metric == STORED:
            for slot in range(first, first + LANES):
                set_item(
                    out, offset + slot, get_item(source.values, row * width + get_item(source.rows, slot))
                )
            continue
        elif metric <= SQEUCLIDEAN:
            distances = _sum_squares(source, row, first, width)
            if metric == EUCLIDEAN:
                distances = math.sqrt(distances)
        elif metric == MANHATTAN:
            distances = _sum_abs_diffs(source, row, first, width)
        elif metric == CHEBYSHEV:
            distances = _find_max_abs_diffs(source, row, first, width)
        elif metric == HAMMING:
            distances = _count_mismatches(source, row, first, width) / np.float64(width)
        else:
            squares = load_lanes(source.panels, (first + LANES) * width - LANES)
            distances = compute_cosine_from_dot(
                _sum_products(source, row, first, width - 1),
                squares * get_item(source.values, (row + 1) * width - 1),
            )
        store_vector(out, offset + first, distances)


@inline
def _pack_slots(source: RowSource, side: int) -> None:
    """Mark the first `side` slots as occupied, pad the last block, and copy the rows into `panels`."""
    width = 0 if source.metric == STORED else source.values.shape[1]
    n_slots, values, rows = (side + LANES - 1) & -LANES, source.values, source.rows
    for slot in range(n_slots):
        set_item(rows, slot, get_item(rows, min(slot, side - 1)))
        set_item(source.floors, slot, 0.0 if slot < side else math.inf)
    for slot in range(0, n_slots, 4):
        starts = (
            get_item(rows, slot) * width,
            get_item(rows, slot + 1) * width,
            get_item(rows, slot + 2) * width,
            get_item(rows, slot + 3) * width,
        )
        offset = (slot & -LANES) * width + (slot & (LANES - 1))
        for column in range(0, width - TRANSPOSE_WIDTH + 1, TRANSPOSE_WIDTH):
            columns = load_columns(values, starts, column, 4)
            for index in range(TRANSPOSE_WIDTH):
                store_vector(source.panels, offset + (column + index) * LANES, columns[index])
        for column in range(width - width % TRANSPOSE_WIDTH, width):
            store_vector(source.panels, offset + column * LANES, gather_vector(values, starts, column, 4))


@inline
def fill_slots(source: RowSource) -> None:
    """Put each row in the slot of its index."""
    for row in range(len(source.values)):
        set_item(source.rows, row, row)
    _pack_slots(source, len(source.values))


@inline
def should_compact(source: RowSource, n_occupied: int, side: int) -> bool:
    return n_occupied <= min(source.compaction_fraction * side, (side - 1) & -LANES)


@inline
def compact_slots(source: RowSource, side: int) -> int:
    """Remove the empty slots among the first `side`, and return the number of the others."""
    new_side = 0
    for slot in range(side):
        set_item(source.rows, new_side, get_item(source.rows, slot))
        set_item(source.old_slots, new_side, slot)
        new_side += get_item(source.floors, slot) == 0
    _pack_slots(source, new_side)
    return new_side


@inline
def compact_values(source: RowSource, values: Array, offset: int, side: int) -> None:
    """Apply the last `compact_slots`, which returned `side`, to the values by slot from `offset` on."""
    for slot in range(side):
        set_item(values, offset + slot, get_item(values, offset + get_item(source.old_slots, slot)))


@inline
def find_lane_minima(source: RowSource, values: Array, offset: int, start: int, side: int) -> Lanes:
    """For each lane, the least value of its occupied slots from `start` to `side`, and at least 0."""
    minima = broadcast(math.inf)
    for first in range(start, side, LANES):
        minima = min(max(load_lanes(values, offset + first), load_lanes(source.floors, first)), minima)
    return minima
