"""Gathers any rows into a panel and scores them against any centers, as float32 or as int16.

Rows stay row-major, so a pass reads only those whose bounds have expired. A quantized row is its int16
values, padded to QUANTIZED_LANES, and then the float32 statistics of `distances.cpu_panels`. Float rows are
read from the input.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM, ErrorBound
from gpuclust_kernels.distances.cpu_panels import ERROR, SQUARE, STEP
from gpuclust_kernels.distances.cpu_quantized import ADD_PRODUCTS, FLOAT32_ROUNDING_CONSTANT
from gpuclust_kernels.distances.cpu_tile import make_dense_tile
from gpuclust_kernels.distances.metric_ops import add_square
from gpuclust_kernels.lloyd.cpu_intrinsics import sum_four_vectors, view_as_words
from gpuclust_kernels.lloyd.cpu_state import (
    LANES,
    REGISTER_LANES,
    LloydBuffers,
    LloydSettings,
    PackedRows,
)
from gpuclust_kernels.nearest_center.cpu_scores import NORM_REL_ERROR, QUANTIZED_REL_FACTOR
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    gather_vector,
    get_elements_per_line,
    get_item,
    load_columns,
    load_partial,
    load_vector,
    prefetch_line,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import (
    bitcast_vector,
    cast_vector,
    lane_max,
    lane_sum,
    splat,
)
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

TILE_CENTERS = 4
QUANTIZED_LANES = 2 * TRANSPOSE_WIDTH
STAT_COUNT, NORM = TRANSPOSE_WIDTH, 3  # NORM indexes an upper bound on the norm
PREFETCH_BYTES, PREFETCH_ROWS = 2048, 8
ABS_ERRORS_PER_CENTER = 4  # this many `ErrorBound.abs_error` cover a center that is quantized with MIN_STEP
_MAX_NORM, _MAX_VALUE, _MIN_STEP = 46000, 2**15 - 1, 2.0**-60  # as in `distances.cpu_panels`


class RowFormat(NamedTuple):
    is_quantized: bool
    is_rounded: bool  # whether the input is float64


class ScoreBounds(NamedTuple):
    """The terms of `make_bounds_loader`, for every center. `abs_error` includes the center's error."""

    low: Number
    high: Number
    abs_error: Number
    rel_factor: Number


class Ranking(NamedTuple):
    """Each row's two lowest scores so far, and the center that has the lowest."""

    best: Number
    second: Number
    best_center: Number


def count_words(row_format: RowFormat, n_features: int, is_transposed: bool) -> int:
    """Return the stride of `PackedRows.words`."""
    if not row_format.is_quantized:
        return n_features
    multiple = TRANSPOSE_WIDTH if is_transposed else REGISTER_LANES
    return (-(-n_features // (2 * multiple)) + 1) * multiple


@inline
def bound_above(scores: Number, bounds: ScoreBounds) -> Number:
    return fma(math.sqrt(max(scores + bounds.high, 0)), bounds.rel_factor, bounds.abs_error)


@inline
def bound_below(scores: Number, bounds: ScoreBounds) -> Number:
    return math.sqrt(max(scores + bounds.low, 0)) * (np.float32(1) / bounds.rel_factor) - bounds.abs_error


@inline
def get_statistic(words: Array, i: int, index: int) -> float:
    """Quantized `words` have the dtype float32, whatever their bits mean."""
    return get_item(words, (i + 1) * words.shape[1] - STAT_COUNT + index)


@inline
def load_statistic(panel: Array, index: int) -> Number:
    return load_vector(panel, (len(panel) - STAT_COUNT + index) * LANES, LANES)


@inline
def _load_centered(values: Array, i: int, origin: Array, column: int) -> Number:
    n_features = values.shape[1]
    raw = load_partial(values, i * n_features + column, n_features - column, QUANTIZED_LANES, 0)
    return cast_vector(raw - load_vector(origin, column, QUANTIZED_LANES), np.float32)


@inline
def _quantize_row(rows: PackedRows, i: int, origin: Array, error_bound: ErrorBound, scratch: Array) -> None:
    n_features, offset = rows.values.shape[1], i * rows.words.shape[1]
    squares = max_abs = sq_residuals = splat(0, np.float32, QUANTIZED_LANES)
    for column in range(0, n_features, QUANTIZED_LANES):
        values = _load_centered(rows.values, i, origin, column)
        store_vector(scratch, column, values)
        squares, max_abs = fma(values, values, squares), max(abs(values), max_abs)
    norm = math.sqrt(lane_sum(squares))
    step = max(norm * np.float32(1 / _MAX_NORM), lane_max(max_abs) * np.float32(1 / _MAX_VALUE))
    step = max(step, np.float32(_MIN_STEP))
    inverse, integer_squares = np.float32(1) / step, splat(0, np.int32, QUANTIZED_LANES)
    for column in range(0, n_features, QUANTIZED_LANES):
        prefetch_line(rows.values, (i + 1) * n_features + column + PREFETCH_BYTES // rows.values.itemsize)
        values = load_vector(scratch, column, QUANTIZED_LANES)
        rounded = fma(values, inverse, FLOAT32_ROUNDING_CONSTANT) - FLOAT32_ROUNDING_CONSTANT
        residuals, integers = fma(rounded, -step, values), cast_vector(rounded, np.int32)
        sq_residuals = fma(residuals, residuals, sq_residuals)
        integer_squares = integer_squares + integers * integers
        store_vector(rows.words, offset + (column >> 1), view_as_words(cast_vector(integers, np.int16)))
    error = (math.sqrt(lane_sum(sq_residuals)) + norm * ABS_ERROR_PER_NORM) * error_bound.rel_factor
    error += error_bound.abs_error
    offset += rows.words.shape[1] - STAT_COUNT
    set_item(rows.words, offset + ERROR, error)
    set_item(rows.words, offset + STEP, step)
    set_item(rows.words, offset + SQUARE, np.float32(lane_sum(integer_squares)) * (step * step))
    set_item(rows.words, offset + NORM, norm * error_bound.rel_factor + error)


@inline
def _translate_row(rows: PackedRows, i: int, origin: Array, error_bound: ErrorBound, scratch: Array) -> None:
    for column in range(rows.values.shape[1]):
        index = i * rows.values.shape[1] + column
        set_item(rows.words, index, get_item(rows.values, index) - get_item(origin, column))


def get_row_packer(row_format: RowFormat) -> Callable[..., None]:
    """Return ``pack_row(rows, i, origin, error_bound, scratch)``, which fills ``rows.words[i]``."""
    return _quantize_row if row_format.is_quantized else _translate_row


@cache
def make_gatherer(row_format: RowFormat) -> Callable[..., ScoreBounds]:
    """Return ``gather_panel(rows, indices, first, origin, settings, error_per_norm, buffers)``.

    It fills the panel with the rows ``indices[first : first + LANES]``, or unless `settings.is_transposed`,
    with their statistics only. No quantized center's error exceeds `error_per_norm` times its norm.
    """
    is_quantized = row_format.is_quantized
    is_translated = row_format.is_rounded and not is_quantized

    @inline
    def store_column(raw: Number, column: int, origin: Array, panel: Array, squares: Number) -> Number:
        if is_translated:
            values = cast_vector(raw - get_item(origin, column), np.float32)
            store_vector(panel, column * LANES, values)
            return fma(values, values, squares)
        store_vector(panel, column * LANES, raw)
        return squares

    @inline
    def transpose_rows(
        source: Array, first_column: int, origin: Array, starts: Array, panel: Array
    ) -> Number:
        stride, line_size = source.shape[1], get_elements_per_line(source)
        squares, batch_size = splat(0, np.float32, LANES), LANES * TRANSPOSE_WIDTH // line_size
        for column in range(first_column, stride - TRANSPOSE_WIDTH + 1, TRANSPOSE_WIDTH):
            next_lane = LANES + (column & line_size - 1) // TRANSPOSE_WIDTH * batch_size
            for lane in range(batch_size):
                prefetch_line(source, get_item(starts, next_lane + lane) + column)
            columns = load_columns(source, starts, column, LANES)
            for c in range(TRANSPOSE_WIDTH):
                squares = store_column(columns[c], column + c, origin, panel, squares)
        if not is_quantized:
            for column in range(stride & -TRANSPOSE_WIDTH, stride):
                squares = store_column(
                    gather_vector(source, starts, column, LANES), column, origin, panel, squares
                )
        return squares

    @inline
    def gather_panel(
        rows: PackedRows,
        indices: Array,
        first: int,
        origin: Array,
        settings: LloydSettings,
        error_per_norm: float,
        buffers: LloydBuffers,
    ) -> ScoreBounds:
        """A quantized center ``c`` at distance ``t`` from row ``x`` has ``|c| <= |x| + t``."""
        stride, error_bound, panel = rows.words.shape[1], settings.error_bound, buffers.panel
        store_vector(buffers.starts, 0, load_vector(indices, first, LANES) * stride)
        if stride >= TRANSPOSE_WIDTH:
            store_vector(buffers.starts, LANES, load_vector(indices, first + LANES, LANES) * stride)
            for lane in range(LANES, 2 * LANES):
                prefetch_line(
                    rows.words if is_quantized else rows.values, get_item(buffers.starts, lane) + stride - 1
                )
        if is_quantized:
            first_column = 0 if settings.is_transposed else stride - STAT_COUNT
            transpose_rows(rows.words, first_column, origin, buffers.starts, panel)
            square = load_statistic(panel, SQUARE)
            abs_error = load_statistic(panel, ERROR) + ABS_ERRORS_PER_CENTER * error_bound.abs_error
            return ScoreBounds(
                square * (1 - NORM_REL_ERROR),
                square * (1 + NORM_REL_ERROR),
                fma(load_statistic(panel, NORM), error_per_norm, abs_error),
                np.float32(QUANTIZED_REL_FACTOR * (1 + error_per_norm)),
            )
        squares, zero = (
            transpose_rows(rows.values, 0, origin, buffers.starts, panel),
            splat(0, np.float32, LANES),
        )
        rounding_error = math.sqrt(squares) * (error_bound.rel_factor * ABS_ERROR_PER_NORM)
        return ScoreBounds(zero, zero, rounding_error + error_bound.abs_error, error_bound.rel_factor)

    return gather_panel


_add_products = ADD_PRODUCTS[16]


@inline
def _add_word_products(total: Number, a: Number, b: Number, p: float) -> Number:
    """`ADD_PRODUCTS` on words that have the dtype float32."""
    integers = _add_products(
        bitcast_vector(total, np.int32), bitcast_vector(a, np.int32), bitcast_vector(b, np.int32), p
    )
    return bitcast_vector(integers, np.float32)


@inline
def _load_words(words: Array, offset: int) -> Number:
    return bitcast_vector(load_vector(words, offset, REGISTER_LANES), np.int32)


@inline
def _multiply_rows(
    start: int, stop: int, rows: Array, centers: Array, starts: Array, listed: Array, scores: Array
) -> None:
    """Store dot products with features in the lanes, four rows by two centers at a time.

    The sums across lanes cost less than transposing a wide row for a few centers.
    """
    stride = rows.shape[1]
    for lane in range(0, LANES, 4):
        row_starts = (
            get_item(starts, lane),
            get_item(starts, lane + 1),
            get_item(starts, lane + 2),
            get_item(starts, lane + 3),
        )
        for n in range(start, stop, 2):
            first, second = get_item(listed, n) * stride, get_item(listed, n + 1) * stride
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0, np.int32, REGISTER_LANES)
            for column in range(0, stride - REGISTER_LANES, REGISTER_LANES):
                if n == 0:
                    for r in range(4):
                        prefetch_line(rows, get_item(starts, lane + PREFETCH_ROWS + r) + column)
                a, b = _load_words(centers, first + column), _load_words(centers, second + column)
                x = _load_words(rows, row_starts[0] + column)
                a0, b0 = _add_products(a0, x, a, 2.0), _add_products(b0, x, b, 2.0)
                x = _load_words(rows, row_starts[1] + column)
                a1, b1 = _add_products(a1, x, a, 2.0), _add_products(b1, x, b, 2.0)
                x = _load_words(rows, row_starts[2] + column)
                a2, b2 = _add_products(a2, x, a, 2.0), _add_products(b2, x, b, 2.0)
                x = _load_words(rows, row_starts[3] + column)
                a3, b3 = _add_products(a3, x, a, 2.0), _add_products(b3, x, b, 2.0)
            store_vector(
                scores, n * LANES + lane, bitcast_vector(sum_four_vectors(a0, a1, a2, a3), np.float32)
            )
            store_vector(
                scores, (n + 1) * LANES + lane, bitcast_vector(sum_four_vectors(b0, b1, b2, b3), np.float32)
            )


@inline
def make_empty_ranking() -> Ranking:
    infinity = splat(np.inf, np.float32, LANES)
    return Ranking(infinity, infinity, splat(0, np.int32, LANES))


@cache
def make_list_scorer(row_format: RowFormat) -> Callable[..., Ranking]:
    """Return ``score_listed(start, stop, ranking, rows, centers, is_transposed, buffers)``.

    It stores the scores of the panel against the centers ``buffers.listed[start:stop]`` in `buffers.scores`,
    and returns `ranking` updated with them.
    """
    is_quantized = row_format.is_quantized
    accumulate_tile = make_dense_tile(_add_word_products if is_quantized else add_square, TILE_CENTERS, LANES)

    @inline
    def score_listed(
        start: int,
        stop: int,
        ranking: Ranking,
        rows: PackedRows,
        centers: PackedRows,
        is_transposed: bool,
        buffers: LloydBuffers,
    ) -> Ranking:
        words, listed, scores, n_features = (
            centers.words,
            buffers.listed,
            buffers.scores,
            rows.values.shape[1],
        )
        stride, n_dims = words.shape[1], (n_features + 1) >> 1 if is_quantized else n_features
        store_vector(listed, stop, splat(0, np.int64, TILE_CENTERS))  # any center can pad the last tile
        if is_quantized and not is_transposed:
            _multiply_rows(start, stop, rows.words, words, buffers.starts, listed, scores)
        else:
            for n in range(start, stop, TILE_CENTERS):
                starts = (
                    get_item(listed, n) * stride,
                    get_item(listed, n + 1) * stride,
                    get_item(listed, n + 2) * stride,
                    get_item(listed, n + 3) * stride,
                )
                totals = accumulate_tile(buffers.panel, 0, words, starts, 0, n_dims, 2.0, None)
                for c in range(TILE_CENTERS):
                    store_vector(scores, (n + c) * LANES, totals[c])
        best, second, best_center = ranking
        if is_quantized:
            factors = load_statistic(buffers.panel, STEP) * -2
        for n in range(start, stop):
            j, values = get_item(listed, n), load_vector(scores, n * LANES, LANES)
            if is_quantized:
                dots = cast_vector(bitcast_vector(values, np.int32), np.float32) * factors
                values = fma(dots, get_statistic(words, j, STEP), get_statistic(words, j, SQUARE))
                store_vector(scores, n * LANES, values)
            best_center = select(values < best, j, best_center)
            second, best = min(max(best, values), second), min(values, best)
        return Ranking(best, second, best_center)

    return score_listed
