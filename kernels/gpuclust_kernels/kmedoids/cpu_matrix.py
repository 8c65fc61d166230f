"""Fills `PairBounds.matrix` from panels of floats, or of int16 values."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.cpu_panels import SQUARE, STEP, PanelFormat, Panels
from gpuclust_kernels.distances.cpu_quantized import ADD_PRODUCTS
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS, make_dense_tile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.kmedoids.cpu_pairs import ROUNDOFF, ScoreError, make_score_bound
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    get_item,
    load_columns,
    load_vector,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import cast_vector
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array, Number, fma

# The float32 roundings of ``|x|**2 + |y|**2 - 2 x.y`` total at most 12 u (|x|**2 + |y|**2).
SQUARES_FACTOR = np.float32(1 - 16 * ROUNDOFF)
_ROW_OFFSETS = np.arange(LANES, dtype=np.int64) * LANES  # within a block of the matrix


@cache
def make_matrix_kernel(metric_ops: MetricOps, dtype: type, bits: int) -> Callable[..., None]:
    layout, bound_scores = PanelFormat(dtype, bits), make_score_bound(metric_ops, dtype)
    lanes, stat_count, is_quantized = layout.lanes, layout.stat_count, bits > 0
    height = min(TILE_ROWS, lanes)
    accumulate = ADD_PRODUCTS[bits] if is_quantized else metric_ops.accumulate
    accumulate_tile = make_dense_tile(accumulate, height, lanes, stride=lanes)

    @inline
    def bound_row(totals: Number, stats: Array, error: ScoreError, row: int, first: int) -> Number:
        """Bound the distances from `row` to the panel that starts at row `first`, given the tile's totals."""
        offset = get_item(error.offsets, row)
        if is_quantized:
            row_stats, panel_stats = (row & -lanes) * stat_count + (row & (lanes - 1)), first * stat_count
            steps = load_vector(stats, panel_stats + STEP * lanes, lanes)
            squares = load_vector(stats, panel_stats + SQUARE * lanes, lanes)
            scores = fma(
                cast_vector(totals, np.float32) * (steps * -2),
                get_item(stats, row_stats + STEP * lanes),
                (squares + get_item(stats, row_stats + SQUARE * lanes)) * SQUARES_FACTOR,
            )
            offsets = load_vector(error.offsets, first, lanes) + offset
            return bound_scores(max(scores, 0), error.factor, offsets, error.p)
        return bound_scores(totals, error.factor, offset, error.p)

    @inline
    def fill_block(panels: Panels, error: ScoreError, out: Array, first_row: int, first: int) -> None:
        """Store the panel at `first_row` against the panel at `first`, and the transpose of that block."""
        (words, stats), n_words, size = panels, panels.words.shape[1], len(error.offsets)
        block = ((first >> 5) * size + first_row) * LANES + (first & (LANES - 1))
        for top in range(0, lanes, height):
            totals = accumulate_tile(
                words, first * n_words, words, None, first_row * n_words + top, n_words, error.p, None
            )
            for r in range(height):
                bounds = bound_row(totals[r], stats, error, first_row + top + r, first)
                store_vector(out, block + (top + r) * LANES, bounds)
        if first > first_row:
            mirror = ((first_row >> 5) * size + first) * LANES + (first_row & (LANES - 1))
            for left in range(0, lanes, TRANSPOSE_WIDTH):
                columns = load_columns(out, _ROW_OFFSETS, block + left, lanes)
                for c in range(TRANSPOSE_WIDTH):
                    store_vector(out, mirror + (left + c) * LANES, columns[c])

    def fill_matrix(start: int, stop: int, panels: Panels, error: ScoreError, out: Array) -> None:
        """One item is a leaf of rows, from the diagonal on. Long and short items alternate."""
        size = len(error.offsets)
        for item in range(start, stop):
            top = size - ((item >> 1) + 1) * LANES if item & 1 else (item >> 1) * LANES
            for first in range(top, size, lanes):
                for first_row in range(top, min(top + LANES, first + lanes), lanes):
                    fill_block(panels, error, out, first_row, first)

    return kernel(fill_matrix)
