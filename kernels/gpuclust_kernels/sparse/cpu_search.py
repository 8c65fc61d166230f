"""The float32 filter of `sparse.search` on the CPU, with vectors only as wide as the panels."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    gather_vector,
    get_item,
    load_columns,
    load_partial,
    load_vector,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit, splat
from gpuclust_kernels.runtime.lanes import LANES, shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, fma
from gpuclust_kernels.sparse.rows import SparseRows, get_column, get_entry_range
from gpuclust_kernels.sparse.search import (
    CenterPanels,
    RowState,
    bound_dot_error,
    compute_score_limit,
    merge_bounds,
    shrink_margin,
)

PACK_BLOCK_COLUMNS = 128  # their part of a panel stays in the level 1 cache
ENTRY_BATCH_SIZE = 4  # entries that are converted together


@inline
def _scale_to_float32(values: Number, scale: Number) -> Number:
    return cast_vector(cast_vector(values, np.float64) * scale, np.float32)


@kernel
def pack_columns(start: int, stop: int, centers: Array, scales: Array, panels: Array, width: int) -> None:
    """Transpose columns `start` to `stop` of all centers, four centers at a time, each times its scale."""
    n_features, last = centers.shape[1], len(centers) - 1
    for first in range(start, stop, PACK_BLOCK_COLUMNS):
        end = min(first + PACK_BLOCK_COLUMNS, stop)
        tail_start = end - (end - first) % TRANSPOSE_WIDTH
        for j in range(0, len(centers), 4):
            b, c, d = min(j + 1, last), min(j + 2, last), min(j + 3, last)
            starts = j * n_features, b * n_features, c * n_features, d * n_features
            scale = load_partial(scales, j, len(centers) - j, 4, 0)
            offset = j // LANES * n_features * width + j % LANES
            for column in range(first, tail_start, TRANSPOSE_WIDTH):
                columns = load_columns(centers, starts, column, 4)
                for index in range(TRANSPOSE_WIDTH):
                    values = _scale_to_float32(columns[index], scale)
                    store_vector(panels, offset + (column + index) * width, values)
            for column in range(tail_start, end):
                values = _scale_to_float32(gather_vector(centers, starts, column, 4), scale)
                store_vector(panels, offset + column * width, values)


@cache
def make_scan_kernel(width: int) -> Callable[..., int]:
    @inline
    def compute_dots(X: SparseRows, i: int, scale: float, panels: Array, offset: int) -> Number:
        """The last batch of entries is padded with zeros, so that a row costs one mispredicted branch."""
        start, stop = get_entry_range(X.starts, i)
        even = odd = splat(0, np.float32, width)
        tail_start = stop - ((stop - start) & (ENTRY_BATCH_SIZE - 1))
        for entry in range(start, tail_start, ENTRY_BATCH_SIZE):
            values = _scale_to_float32(load_vector(X.values, entry, ENTRY_BATCH_SIZE), scale)
            for index in range(ENTRY_BATCH_SIZE):
                column = load_vector(panels, offset + get_column(X, entry + index) * width, width)
                even, odd = odd, fma(column, shuffle(values, index), even)
        if stop > start:
            tail = load_partial(X.values, tail_start, stop - tail_start, ENTRY_BATCH_SIZE, 0)
            values = _scale_to_float32(tail, scale)
            for index in range(ENTRY_BATCH_SIZE - 1):
                position = offset + get_column(X, min(tail_start + index, stop - 1)) * width
                even, odd = odd, fma(load_vector(panels, position, width), shuffle(values, index), even)
        return even + odd

    @inline
    def scan_row(X: SparseRows, i: int, state: RowState, table: CenterPanels, panel: int) -> None:
        offset, first = panel * table.centers.shape[1] * width, panel * LANES
        dots = cast_vector(compute_dots(X, i, get_item(state.scales, i), table.panels, offset), np.float64)
        products = (dots + bound_dot_error(X, i)) * load_vector(table.norms, first, width)
        bounds = load_vector(table.biases, first, width) - products * get_item(state.norms, i)
        merge_bounds(i, state, panel, bounds, splat(np.inf, np.float64, width))
        if first + LANES == len(table.norms):
            set_item(state.margins, i, get_item(state.second, i) - compute_score_limit(X, i, state, table))

    def scan_range(
        start: int, stop: int, X: SparseRows, state: RowState, table: CenterPanels, drifts: Array
    ) -> int:
        """Subtract `drifts` from the margins unless it is empty, and scan the rows that have none left.

        Returns their count. One panel at a time stays in cache, and the last sets the new margins.
        """
        for i in range(start, stop if len(drifts) > 0 else start):
            shrink_margin(i, state, drifts)
        scanned_count = 0
        for panel in range(len(table.norms) // LANES if width == LANES else 1):
            for first in range(start, stop, LANES):
                mask = ballot(load_partial(state.margins, first, stop - first, LANES, 1.0) <= 0.0)
                while mask:
                    scan_row(X, first + find_lowest_bit(mask), state, table, panel)
                    mask, scanned_count = mask & (mask - 1), scanned_count + (panel == 0)
        return scanned_count

    return kernel(scan_range)
