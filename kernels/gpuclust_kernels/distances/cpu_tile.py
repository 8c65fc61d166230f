"""The dense tile: a few rows against a panel of other rows, with every accumulator in a register.

A panel is column-major, with one row per SIMD lane. Each step loads one column of the panel and broadcasts
one value from each row of the tile. The tile's rows need not be adjacent in their array.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuclust_kernels.distances.metric_ops import (
    RATIO_ACCUMULATORS,
    MetricOps,
    add_gower_bound,
    add_power,
    divide_sums,
)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.host import N_VECTOR_REGISTERS, get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    CACHE_LINE_BYTES,
    emit_address,
    emit_load,
    emit_offsets,
    emit_prefetch,
)
from gpuclust_kernels.runtime.cpu.vectors import (
    IntrinsicDefinition,
    Vector,
    call_llvm,
    emit_broadcast,
    emit_cast,
    make_comparison,
)

PANEL_REGISTERS = 2  # each broadcast feeds two registers, so that loads do not limit the throughput
TILE_ROWS = 8 if N_VECTOR_REGISTERS == 32 else 4  # the accumulators take half of the registers


def estimate_pair_ns(metric_ops: MetricOps, n_dims: int, dtype: type | np.dtype) -> float:
    """Return the tile's approximate time per pair in nanoseconds, for load balancing."""
    registers = (n_dims + 2) / get_lane_count(dtype)
    return registers * (3.0 if metric_ops.accumulate is add_power else 0.8 if metric_ops.is_ratio else 0.15)


def _emit_early_exit(builder: Any, totals: list[Any], cutoff: Any, exit_block: Any) -> None:
    min_total = builder.load(totals[0])
    for total in map(builder.load, totals[1:]):
        min_total = builder.select(make_comparison("<")(builder, total, min_total), total, min_total)
    within = make_comparison("<=")(builder, min_total, emit_broadcast(builder, cutoff, min_total.type.count))
    with builder.if_then(cgutils.is_null(builder, builder.bitcast(within, ir.IntType(min_total.type.count)))):
        builder.branch(exit_block)


@intrinsic
def _divide_tiles(typing: Any, totals: Any, counts: Any) -> IntrinsicDefinition:
    """Apply `divide_sums` to two tuples of vectors."""
    callee = typing.resolve_value_type(divide_sums)
    call = typing.resolve_function_type(callee, (totals.dtype, counts.dtype), {})

    def emit_divisions(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_division = context.get_function(callee, call)
        context.add_linking_libs(getattr(emit_division, "libs", ()))
        pairs = zip(*(cgutils.unpack_tuple(builder, vectors) for vectors in args), strict=True)
        return context.make_tuple(builder, totals, [emit_division(builder, pair) for pair in pairs])

    return totals(totals, counts), emit_divisions


def _make_ratio_tile(height: int, lanes: int, stride: int) -> Callable[..., Any]:
    """Two passes, because the accumulators of both sums would not fit in the registers."""
    sum_terms, count_terms = (make_dense_tile(step, height, lanes, stride) for step in RATIO_ACCUMULATORS)

    @inline
    def compute_ratios(
        panel: Any, panel_offset: int, rows: Any, starts: Any, first: int, n_dims: int, p: float, cutoff: Any
    ) -> Any:
        return _divide_tiles(
            sum_terms(panel, panel_offset, rows, starts, first, n_dims, p, None),
            count_terms(panel, panel_offset, rows, starts, first, n_dims, p, None),
        )

    return compute_ratios


@cache
def make_dense_tile(
    accumulate: Callable[..., Any], height: int, lanes: int, stride: int = 1, check_interval: int = 0
) -> Callable[..., Any]:
    """Return ``accumulate_tile(panel, panel_offset, rows, starts, first, n_dims, p, cutoff)``.

    It returns `height` vectors. Vector ``r`` starts at zero and is updated by
    ``total = accumulate(total, a, b, p)`` for `n_dims` columns in order. ``a`` iterates over `panel` from
    offset `panel_offset`, and ``b`` over `rows` from ``first + starts[r]`` in steps of `stride`. `starts` is
    an array, a tuple, or None for ``range(height)``.

    If `check_interval` is not 0, the loop tests after that many columns whether every total exceeds `cutoff`,
    and exits if so. Such panels are long, so it also prefetches the next panel.
    """
    if accumulate is add_gower_bound:
        return _make_ratio_tile(height, lanes, stride)

    @intrinsic
    def accumulate_tile(
        typing: Any,
        panel: Any,
        panel_offset: Any,
        rows: Any,
        starts: Any,
        first: Any,
        n_dims: Any,
        p: Any,
        cutoff: Any,
    ) -> IntrinsicDefinition:
        vector = Vector(panel.dtype, lanes)
        result = types.UniTuple(vector, height)
        callee = typing.resolve_value_type(accumulate)
        call = typing.resolve_function_type(callee, (vector, vector, vector, p), {})

        def emit_tile(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector_type, n_columns, int_type = context.get_value_type(vector), args[5], args[5].type
            size = builder.mul(n_columns, int_type(lanes))
            columns = emit_address(context, builder, panel, args[0], args[1], size)
            span = builder.sub(builder.mul(n_columns, int_type(stride)), int_type(stride - 1))
            offsets = emit_offsets(context, builder, starts, args[3], args[4], height)
            pointers = [emit_address(context, builder, rows, args[2], offset, span) for offset in offsets]
            totals = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in range(height)]
            emit_step = context.get_function(callee, call)
            context.add_linking_libs(getattr(emit_step, "libs", ()))

            def emit_column_loop(start: Any, stop: Any) -> None:
                with cgutils.for_range(builder, stop, start) as loop:
                    column = builder.gep(columns, [builder.mul(loop.index, int_type(lanes))])
                    a = emit_load(builder, column, vector_type)
                    for offset in range(
                        0, lanes if check_interval else 0, 8 * CACHE_LINE_BYTES // panel.dtype.bitwidth
                    ):
                        emit_prefetch(
                            builder, builder.gep(column, [builder.add(size, int_type(offset))]), level=2
                        )
                    for total, pointer in zip(totals, pointers, strict=True):
                        value = builder.load(
                            builder.gep(pointer, [builder.mul(loop.index, int_type(stride))])
                        )
                        b = emit_cast(context, builder, value, rows.dtype, vector)
                        builder.store(emit_step(builder, (builder.load(total), a, b, args[6])), total)

            if check_interval:
                exit_block = builder.append_basic_block()
                interval = int_type(check_interval)
                with cgutils.for_range_slice(builder, int_type(0), n_columns, interval) as (start, _):
                    stop = call_llvm(builder, "smin.{0}", int_type, builder.add(start, interval), n_columns)
                    emit_column_loop(start, stop)
                    _emit_early_exit(builder, totals, args[7], exit_block)
                builder.branch(exit_block)
                builder.position_at_end(exit_block)
            else:
                emit_column_loop(int_type(0), n_columns)
            return context.make_tuple(builder, result, [builder.load(total) for total in totals])

        return result(panel, types.intp, rows, starts, types.intp, types.intp, p, cutoff), emit_tile

    return accumulate_tile
