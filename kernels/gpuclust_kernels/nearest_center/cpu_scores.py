"""Scores a panel of rows against a tile of centers, as floats or quantized, and bounds the scores' error."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.cpu_panels import ERROR, SQUARE, STEP, PanelFormat, Panels
from gpuclust_kernels.distances.cpu_quantized import ADD_PRODUCTS
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS, make_dense_tile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.nearest_center.cpu_centers import CenterTileArrays
from gpuclust_kernels.runtime.cpu import functions  # noqa: F401  (gives vectors `**`)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, store_vector
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma

# A quantized score has a few float32 roundings of terms up to (|x| + |c|)**2 <= 8 |x|**2 + 2 D**2, at most 4
# u of that in total. NORM_REL_ERROR * |x|**2 is twice the first part. QUANTIZED_REL_FACTOR covers the second
# part and the arithmetic on the bounds.
NORM_REL_ERROR = 64 * 2.0**-24
QUANTIZED_REL_FACTOR = 1 + 24 * 2.0**-24


@cache
def make_scorer(metric_ops: MetricOps, layout: PanelFormat) -> Callable[..., Number]:
    """Return ``score_tile(panels, slot, tiles, position, p, out, offset)``.

    It stores the (TILE_ROWS, lanes) scores of one tile in `out` and returns each lane's minimum. A quantized
    score is the squared distance between the quantized rows minus the panel row's squared norm.
    """
    dtype, bits, lanes, stat_count = layout.dtype, layout.bits, layout.lanes, layout.stat_count
    accumulate_tile = make_dense_tile(
        ADD_PRODUCTS[bits] if bits else metric_ops.accumulate, TILE_ROWS, lanes, stride=TILE_ROWS
    )
    has_offset = bits == 8

    @inline
    def score_tile(
        panels: Panels, slot: int, tiles: CenterTileArrays, position: int, p: float, out: Array, offset: int
    ) -> Number:
        n_dims = panels.words.shape[1]
        totals = accumulate_tile(
            panels.words, slot * n_dims * lanes, tiles.words, None, position * n_dims, n_dims, p, None
        )
        min_score = splat(np.inf, dtype, lanes)
        if bits:
            step = load_vector(panels.stats, (slot * stat_count + STEP) * lanes, lanes)
        for c in range(TILE_ROWS):
            if bits:
                dots = totals[c] - get_item(tiles.offsets, position + c) if has_offset else totals[c]
                scores = fma(
                    cast_vector(dots, dtype) * step,
                    get_item(tiles.factors, position + c),
                    get_item(tiles.squares, position + c),
                )
            else:
                scores = totals[c]
            store_vector(out, offset + c * lanes, scores)
            min_score = min(min_score, scores)
        return min_score

    return score_tile


@cache
def make_bounds_loader(layout: PanelFormat) -> Callable[..., tuple[Number, ...]]:
    """Return ``load_bounds(panels, slot, error_bound)``, which gives ``low, high, abs_error, rel_factor``.

    A score plus `low` or `high` is the squared approximate distance of `distances.bounds`, for the lower or
    the upper bound. The caller adds a quantized center's error to `abs_error`.
    """
    dtype, bits, lanes, stat_count = layout.dtype, layout.bits, layout.lanes, layout.stat_count

    @inline
    def load_bounds(panels: Panels, slot: int, error_bound: ErrorBound) -> tuple[Number, ...]:
        zero, offset = splat(0, dtype, lanes), slot * stat_count * lanes
        abs_error = load_vector(panels.stats, offset + ERROR * lanes, lanes) if stat_count else zero
        if bits:
            square = load_vector(panels.stats, offset + SQUARE * lanes, lanes)
            low, high = square * (1 - NORM_REL_ERROR), square * (1 + NORM_REL_ERROR)
            return low, high, abs_error, np.float32(QUANTIZED_REL_FACTOR)
        return zero, zero, abs_error + error_bound.abs_error, error_bound.rel_factor

    return load_bounds
