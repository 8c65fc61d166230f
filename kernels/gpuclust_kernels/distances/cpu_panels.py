"""Packs rows into the panels that the dense tile reads, as floats or quantized to integers.

A quantized row is ``step * values``, with a `step` per row, and stores a measured bound on its distance from
the original row. Integer dot products are exact, so the distance between two quantized rows is known up to
float32 rounding. By the triangle inequality it differs from the original distance by at most the sum of the
two rows' errors.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM, ErrorBound
from gpuclust_kernels.distances.cpu_quantized import FLOAT32_ROUNDING_CONSTANT, INT8_OFFSET
from gpuclust_kernels.distances.cpu_tile import PANEL_REGISTERS
from gpuclust_kernels.distances.rows import RowTransform, get_row_value, transform_value
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    empty_aligned,
    gather_vector,
    get_elements_per_line,
    get_item,
    load_columns,
    load_vector,
    prefetch_line,
    prefetch_row,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma

ERROR, STEP, SQUARE, SUM = range(4)  # indices into `Panels.stats`; float panels have only ERROR
MIN_FEATURES_FOR_PACED_PREFETCH = 64  # such a panel has too many cache lines to prefetch at once
MAX_QUANTIZED_FEATURES = 2**15
_MAX_QUANTIZED_NORM = 46000  # stays below sqrt(2**31) after rounding, so dot products fit in int32
_MIN_STEP = 2.0**-60  # a row whose squared norm underflows in float32 is quantized to 0


class PanelFormat(NamedTuple):
    """The element types of a panel, and the transform that its rows need."""

    dtype: type  # of the scores
    bits: int = 0  # per quantized value; 0 for floats
    transform_dtype: type | None = None  # in which `RowTransform` is applied; None to copy the rows
    is_scaled: bool = False  # whether the transform normalizes as well as translates

    @property
    def lanes(self) -> int:
        return PANEL_REGISTERS * get_lane_count(self.dtype)

    @property
    def word_dtype(self) -> type:
        return np.int32 if self.bits else self.dtype

    def count_words(self, n_features: int) -> int:
        """Return the number of words that store one row."""
        return -(-n_features * self.bits // 32) if self.bits else n_features

    @property
    def stat_count(self) -> int:
        return 4 if self.bits else int(self.transform_dtype is not None)


class RowSource(NamedTuple):
    """The rows to pack."""

    values: Array
    transform: RowTransform
    order: Array  # row indices, or empty for all rows in their original order


class Panels(NamedTuple):
    words: Array  # (n_panels, n_words, lanes)
    stats: Array  # (n_panels, n_stats, lanes); SQUARE is the squared norm, SUM the sum of the integers


class PackBuffers(NamedTuple):
    starts: Array  # offsets of the rows of this panel, then of the next
    moments: Array  # the rows' means, then their scales
    floats: Array  # one panel before quantization
    panel: Panels  # one panel, for rows that are scored immediately


def allocate_panels(layout: PanelFormat, n_rows: int, n_features: int) -> Panels:
    """Return uninitialized panels for `n_rows` rows."""
    n_panels, lanes = -(-n_rows // layout.lanes), layout.lanes
    words = empty_aligned((n_panels, layout.count_words(n_features), lanes), layout.word_dtype)
    return Panels(words, empty_aligned((n_panels, layout.stat_count, lanes), layout.dtype))


def allocate_pack_buffers(layout: PanelFormat, n_features: int) -> PackBuffers:
    floats = empty_aligned(n_features * layout.lanes, np.float32) if layout.bits else np.empty(0, np.float32)
    return PackBuffers(
        empty_aligned(2 * layout.lanes, np.int64),
        empty_aligned(2 * layout.lanes, np.float64),
        floats,
        allocate_panels(layout, 1, n_features),
    )


@inline
def count_rows(source: RowSource) -> int:
    return len(source.order) if len(source.order) else len(source.values)


@inline
def get_row_index(source: RowSource, position: int) -> int:
    """Return the row at `position` of `source.order`. Positions past the end repeat the last row."""
    position = min(position, count_rows(source) - 1)
    return get_item(source.order, position) if len(source.order) else position


@cache
def _make_transposer(layout: PanelFormat) -> Callable[..., tuple[Number, Number]]:
    dtype, _, transform_dtype, is_scaled = layout
    lanes, is_transformed = layout.lanes, transform_dtype is not None

    @inline
    def store_column(
        raw: Number,
        origin: float,
        buffers: PackBuffers,
        out: Array,
        offset: int,
        norms: tuple[Number, Number],
    ) -> tuple[Number, Number]:
        if is_scaled:
            mean, scale = load_vector(buffers.moments, 0, lanes), load_vector(buffers.moments, lanes, lanes)
            value = cast_vector(transform_value(cast_vector(raw, np.float64), mean, scale, origin), dtype)
        elif is_transformed:
            value = cast_vector(cast_vector(raw, transform_dtype) - origin, dtype)
        else:
            value = raw
        store_vector(out, offset, value)
        return fma(value, value, norms[0]), max(abs(value), norms[1])

    @inline
    def transpose_rows(
        source: RowSource, first: int, buffers: PackBuffers, out: Array, offset: int
    ) -> tuple[Number, Number]:
        """Store one panel's transformed rows column-major. Return their squared norms and max magnitudes."""
        values, transform, n_features = source.values, source.transform, source.values.shape[1]
        for lane in range(lanes):
            i = get_row_index(source, first + lane)
            set_item(buffers.starts, lane, i * n_features)
            set_item(buffers.starts, lanes + lane, get_row_index(source, first + lanes + lane) * n_features)
            if is_scaled:
                set_item(buffers.moments, lane, get_row_value(transform.means, i))
                set_item(buffers.moments, lanes + lane, 1.0 / math.sqrt(get_item(transform.squares, i)))
        norms = splat(0, dtype, lanes), splat(0, dtype, lanes)
        for column in range(0, n_features - TRANSPOSE_WIDTH + 1, TRANSPOSE_WIDTH):
            if n_features >= MIN_FEATURES_FOR_PACED_PREFETCH:  # prefetch the next panel incrementally
                batch_size = lanes * TRANSPOSE_WIDTH // get_elements_per_line(values)
                first_lane = column % get_elements_per_line(values) // TRANSPOSE_WIDTH * batch_size
                line_start = column - column % get_elements_per_line(values)
                for lane in range(lanes + first_lane, lanes + first_lane + batch_size):
                    prefetch_line(values, get_item(buffers.starts, lane) + line_start)
            columns = load_columns(values, buffers.starts, column, lanes)
            for c in range(TRANSPOSE_WIDTH):
                origin, target = get_item(transform.origin, column + c), offset + (column + c) * lanes
                norms = store_column(columns[c], origin, buffers, out, target, norms)
        for column in range(n_features - n_features % TRANSPOSE_WIDTH, n_features):
            raw = gather_vector(values, buffers.starts, column, lanes)
            norms = store_column(
                raw, get_item(transform.origin, column), buffers, out, offset + column * lanes, norms
            )
        if n_features < MIN_FEATURES_FOR_PACED_PREFETCH and (
            len(source.order) or n_features >= 2 * TRANSPOSE_WIDTH
        ):
            for lane in range(lanes):
                prefetch_row(values, get_row_index(source, first + lanes + lane))
        return norms

    return transpose_rows


@cache
def make_packer(layout: PanelFormat) -> Callable[..., None]:
    """Return ``pack(source, first, error_bound, buffers, panels, slot)``.

    It packs the rows from position `first` into panel `slot` of `panels`.
    """
    lanes = layout.lanes
    bits = layout.bits
    stat_count = layout.stat_count
    transpose_rows = _make_transposer(layout)

    @inline
    def pack_floats(
        source: RowSource,
        first: int,
        error_bound: ErrorBound,
        buffers: PackBuffers,
        panels: Panels,
        slot: int,
    ) -> None:
        squares, _ = transpose_rows(
            source, first, buffers, panels.words, slot * panels.words.shape[1] * lanes
        )
        if stat_count:
            error_per_norm = np.float32(ABS_ERROR_PER_NORM if panels.stats.itemsize == 4 else 0)
            store_vector(
                panels.stats, slot * lanes, math.sqrt(squares) * error_bound.rel_factor * error_per_norm
            )

    if not bits:
        return pack_floats
    per_word, max_quantized, offset = 32 // bits, 2 ** (bits - 1) - 1, INT8_OFFSET if bits == 8 else 0

    @inline
    def pack_quantized(
        source: RowSource,
        first: int,
        error_bound: ErrorBound,
        buffers: PackBuffers,
        panels: Panels,
        slot: int,
    ) -> None:
        squares, max_abs = transpose_rows(source, first, buffers, buffers.floats, 0)
        norm, n_features, n_dims = math.sqrt(squares), source.values.shape[1], panels.words.shape[1]
        step = max(max(norm / _MAX_QUANTIZED_NORM, max_abs / max_quantized), _MIN_STEP)
        inverse, sq_residual = 1 / step, splat(0, np.float32, lanes)
        value_sum = square = splat(0, np.int32, lanes)
        for index in range(n_dims):
            word = splat(0, np.int32, lanes)
            for k in range(per_word):
                if index * per_word + k < n_features:
                    value = load_vector(buffers.floats, (index * per_word + k) * lanes, lanes)
                    rounded = fma(value, inverse, FLOAT32_ROUNDING_CONSTANT) - FLOAT32_ROUNDING_CONSTANT
                    residual, quantized = fma(rounded, 0 - step, value), cast_vector(rounded, np.int32)
                    sq_residual = fma(residual, residual, sq_residual)
                    value_sum = value_sum + quantized
                    square = square + quantized * quantized
                    word = word | (((quantized + offset) & (2**bits - 1)) << (k * bits))
            store_vector(panels.words, (slot * n_dims + index) * lanes, word)
        index = slot * stat_count * lanes
        error = (
            math.sqrt(sq_residual) + norm * ABS_ERROR_PER_NORM
        ) * error_bound.rel_factor + error_bound.abs_error
        store_vector(panels.stats, index + ERROR * lanes, error)
        store_vector(panels.stats, index + STEP * lanes, step)
        store_vector(panels.stats, index + SQUARE * lanes, cast_vector(square, np.float32) * (step * step))
        store_vector(panels.stats, index + SUM * lanes, cast_vector(value_sum, np.float32))

    return pack_quantized


@cache
def _make_pack_kernel(layout: PanelFormat) -> Callable[..., None]:
    pack, lanes = make_packer(layout), layout.lanes

    def pack_range(
        start: int,
        stop: int,
        source: RowSource,
        error_bound: ErrorBound,
        panels: Panels,
        buffers: PackBuffers,
    ) -> None:
        for panel in range(start, stop):
            pack(source, panel * lanes, error_bound, buffers, panels, panel)

    return kernel(pack_range)


def pack_panels(layout: PanelFormat, source: RowSource, error_bound: ErrorBound) -> Panels:
    n_features = source.values.shape[1]
    panels = allocate_panels(layout, count_rows(source), n_features)
    args = source, error_bound, panels
    threads.run_parallel(
        _make_pack_kernel(layout),
        len(panels.words),
        (n_features + 4) * layout.lanes / 6,
        *args,
        scratch=lambda: (allocate_pack_buffers(layout, n_features),),
    )
    return panels


def pack_preprocessed(points: np.ndarray) -> np.ndarray:
    """Return the words of float panels for `points`, which need no transform."""
    dtype, unused = points.dtype.type, np.zeros(points.shape[1])
    source = RowSource(points, RowTransform(unused, unused, unused), np.empty(0, np.int64))
    return pack_panels(PanelFormat(dtype), source, ErrorBound(dtype(1), dtype(0))).words
