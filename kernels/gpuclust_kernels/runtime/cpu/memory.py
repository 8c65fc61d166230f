"""Vector loads and stores for C-ordered arrays. Offsets count elements from the start, in any shape."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuclust_kernels.runtime import lanes as portable_lanes
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.vectors import (
    I32,
    IntrinsicDefinition,
    Vector,
    call_llvm,
    emit_broadcast,
    emit_cast,
    emit_concatenate,
    emit_shuffle,
    implements,
)
from gpuclust_kernels.runtime.primitives import Array

CACHE_LINE_BYTES = 64
TRANSPOSE_WIDTH = 4  # columns transposed together: four floats fill 128 bits, where shuffles are cheap


def empty_aligned(shape: int | tuple[int, ...], dtype: type | np.dtype) -> np.ndarray:
    """An empty array on cache lines of its own: no vector straddles two, and no other thread writes there."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 4 * CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % (2 * CACHE_LINE_BYTES)
    )


def zeros_aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    array = empty_aligned(shape, dtype)
    array.fill(0)
    return array


def emit_address(context: Any, builder: Any, value_type: Any, array: Any, offset: Any, count: Any) -> Any:
    """A pointer to `count` elements from `offset`, checked under NUMBA_BOUNDSCHECK."""
    struct = context.make_array(value_type)(context, builder, array)
    if config.BOUNDSCHECK:
        count = offset.type(count) if isinstance(count, int) else count
        with builder.if_then(builder.icmp_signed(">", count, offset.type(0))):
            for index in (offset, builder.add(offset, builder.sub(count, offset.type(1)))):
                cgutils.do_boundscheck(context, builder, index, struct.nitems)
    return builder.gep(struct.data, [offset])


def emit_offsets(
    context: Any, builder: Any, value_type: Any, starts: Any, column: Any, count: int
) -> list[Any]:
    """``starts[r] + column`` for the first `count` entries of an array, a tuple, or None for a range."""
    if value_type == types.none:
        entries = map(column.type, range(count))
    elif isinstance(value_type, types.UniTuple):
        entries = cgutils.unpack_tuple(builder, starts)
    else:
        first = emit_address(context, builder, value_type, starts, column.type(0), count)
        entries = map(builder.load, (builder.gep(first, [I32(r)]) for r in range(count)))
    return [builder.add(entry, column) for entry in entries]


def emit_prefetch(builder: Any, pointer: Any, level: int) -> None:
    """Start loading a line into the cache of the given level."""
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


def emit_load(builder: Any, pointer: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, offset: Any, lanes: Any) -> IntrinsicDefinition:
    result = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_address(context, builder, array, args[0], args[1], result.lanes)
        return emit_load(builder, pointer, context.get_value_type(result))

    return result(array, types.intp, lanes), emit_code


@implements(portable_lanes.store_lanes)
def store_vector(array: Any, offset: Any, vector: Any) -> IntrinsicDefinition:
    assert vector.dtype == array.dtype

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_address(context, builder, array, args[0], args[1], vector.lanes)
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit_code


def _emit_partial_access(
    context: Any, builder: Any, value_type: Any, args: Any, vector: Any
) -> Iterator[tuple[Any, Any]]:
    """Yield the pointer and mask for ``args[2]`` lanes at ``args[1]``, once in each arm of a branch.

    A whole vector gets no mask, because masked access is slow on most processors.
    """
    lanes, count = vector.count, args[2]

    def emit_pointer(length: Any) -> Any:
        return builder.bitcast(
            emit_address(context, builder, value_type, args[0], args[1], length), vector.as_pointer()
        )

    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), likely=True) as (
        full,
        partial,
    ):
        with full:
            yield emit_pointer(lanes), None
        with partial:
            limit = builder.trunc(call_llvm(builder, "smax.{0}", count.type, count, count.type(0)), I32)
            positions = ir.VectorType(I32, lanes)(list(range(lanes)))
            yield (
                emit_pointer(count),
                builder.icmp_signed("<", positions, emit_broadcast(builder, limit, lanes)),
            )


@intrinsic(prefer_literal=True)
def load_partial(_: Any, array: Any, offset: Any, count: Any, lanes: Any, fill: Any) -> IntrinsicDefinition:
    """Up to `count` elements, with `fill` in the other lanes, whose memory is not touched."""
    result = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fill_vector = emit_cast(context, builder, args[4], fill, result)
        value = cgutils.alloca_once(builder, fill_vector.type)
        for pointer, mask in _emit_partial_access(context, builder, array, args, fill_vector.type):
            if mask is None:
                builder.store(emit_load(builder, pointer, fill_vector.type), value)
            else:
                builder.store(
                    call_llvm(
                        builder, "masked.load.{3}.p0", fill_vector.type, pointer, I32(1), mask, fill_vector
                    ),
                    value,
                )
        return builder.load(value)

    return result(array, types.intp, types.intp, lanes, fill), emit_code


@intrinsic
def store_partial(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> IntrinsicDefinition:
    """Store up to `count` lanes."""
    assert vector.dtype == array.dtype

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for pointer, mask in _emit_partial_access(context, builder, array, args, args[3].type):
            if mask is None:
                builder.store(args[3], pointer, align=1)
            else:
                call_llvm(builder, "masked.store.{0}.p0", ir.VoidType(), args[3], pointer, I32(1), mask)

    return types.none(array, types.intp, types.intp, vector), emit_code


@intrinsic
def get_item(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    """One element, without the test for a negative index that ``array[offset]`` makes."""
    return array.dtype(array, types.intp), lambda c, b, s, args: b.load(
        emit_address(c, b, array, args[0], args[1], 1)
    )


@intrinsic
def set_item(_: Any, array: Any, offset: Any, value: Any) -> IntrinsicDefinition:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], emit_address(context, builder, array, args[0], args[1], 1))

    return types.none(array, types.intp, array.dtype), emit_code


@intrinsic
def prefetch_line(_: Any, array: Any, offset: Any) -> IntrinsicDefinition:
    """Start loading the cache line at `offset`, which may lie outside the array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(data, [args[1]]), level=1)

    return types.none(array, types.intp), emit_code


@intrinsic
def get_elements_per_line(_: Any, array: Any) -> IntrinsicDefinition:
    """How many elements fill a cache line, as a constant."""
    return types.intp(array), lambda c, b, s, args: c.get_constant(
        types.intp, 8 * CACHE_LINE_BYTES // array.dtype.bitwidth
    )


@inline
def prefetch_row(X: Array, i: int) -> None:
    first, last = i * X.shape[1], (i + 1) * X.shape[1] - 1
    while first < last:
        prefetch_line(X, first)
        first += get_elements_per_line(X)
    prefetch_line(X, last)


@intrinsic(prefer_literal=True)
def gather_vector(_: Any, array: Any, starts: Any, column: Any, lanes: Any) -> IntrinsicDefinition:
    """Lane ``r`` is ``array[starts[r] + column]``, by scalar loads, faster than AMD's gather instruction."""
    result = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(result)(None)
        for r, offset in enumerate(emit_offsets(context, builder, starts, args[1], args[2], result.lanes)):
            value = builder.load(emit_address(context, builder, array, args[0], offset, 1))
            vector = builder.insert_element(vector, value, I32(r))
        return vector

    return result(array, starts, types.intp, lanes), emit_code


@intrinsic(prefer_literal=True)
def load_columns(_: Any, array: Any, starts: Any, column: Any, lanes: Any) -> IntrinsicDefinition:
    """TRANSPOSE_WIDTH vectors: lane ``r`` of vector ``c`` is ``array[starts[r] + column + c]``."""
    count = lanes.literal_value
    result = types.UniTuple(Vector(array.dtype, count), TRANSPOSE_WIDTH)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_type = context.get_value_type(Vector(array.dtype, TRANSPOSE_WIDTH))
        offsets = emit_offsets(context, builder, starts, args[1], args[2], count)
        rows = [
            emit_load(
                builder, emit_address(context, builder, array, args[0], offset, TRANSPOSE_WIDTH), row_type
            )
            for offset in offsets
        ]

        def shuffle_groups(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
            return emit_shuffle(
                builder,
                a,
                b,
                (offset + lane for offset in range(0, count, TRANSPOSE_WIDTH) for lane in pattern),
            )

        # A 4 x 4 transposition within each group of four lanes.
        a, b, c, d = (
            emit_concatenate(builder, rows[offset::TRANSPOSE_WIDTH]) for offset in range(TRANSPOSE_WIDTH)
        )
        interleave_patterns = [(offset, count + offset, offset + 1, count + offset + 1) for offset in (0, 2)]
        pair_patterns = [(offset, offset + 1, count + offset, count + offset + 1) for offset in (0, 2)]
        interleaved = [
            (shuffle_groups(a, b, pattern), shuffle_groups(c, d, pattern)) for pattern in interleave_patterns
        ]
        return context.make_tuple(
            builder,
            result,
            [shuffle_groups(*operands, pattern) for operands in interleaved for pattern in pair_patterns],
        )

    return result(array, starts, types.intp, lanes), emit_code
