"""The CPU implementation of `gpuclust_kernels.runtime.lanes`: a `Lanes` value is a vector."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from gpuclust_kernels.runtime import lanes, primitives
from gpuclust_kernels.runtime.cpu import functions, threads  # noqa: F401  (functions gives vectors `**`)
from gpuclust_kernels.runtime.cpu.memory import emit_address, emit_load
from gpuclust_kernels.runtime.cpu.vectors import (
    I32,
    IntrinsicDefinition,
    Vector,
    call_llvm,
    emit_broadcast,
    implements,
    make_reduction,
)
from gpuclust_kernels.runtime.lanes import LANES

implements(lanes.lane_or)(make_reduction(ir.IRBuilder.or_))


@implements(lanes.broadcast)
def _type_broadcast(value: Any) -> IntrinsicDefinition:
    return Vector(value, LANES)(value), lambda c, b, s, args: emit_broadcast(b, args[0], LANES)


@implements(lanes.load_lanes)
def _type_load_lanes(array: Any, offset: Any) -> IntrinsicDefinition:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_address(context, builder, array, args[0], args[1], LANES)
        return emit_load(builder, pointer, context.get_value_type(signature.return_type))

    return Vector(array.dtype, LANES)(array, types.intp), emit_code


@implements(lanes.gather_lanes)
def _type_gather_lanes(array: Any, indices: Any) -> IntrinsicDefinition:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(None)
        for lane in map(I32, range(LANES)):  # scalar loads are faster than AMD's gather instruction
            offset = context.cast(builder, builder.extract_element(args[1], lane), indices.dtype, types.intp)
            value = builder.load(emit_address(context, builder, array, args[0], offset, 1))
            vector = builder.insert_element(vector, value, lane)
        return vector

    return Vector(array.dtype, LANES)(array, indices), emit_code


@implements(lanes.is_in_mask)
def _type_is_in_mask(mask: Any) -> IntrinsicDefinition:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.trunc(args[0], I32), ir.VectorType(ir.IntType(1), LANES))

    return Vector(types.boolean, LANES)(types.int64), emit_code


def _type_extract_lane(values: Any, lane: Any) -> IntrinsicDefinition:
    return values.dtype(values, types.int64), lambda c, b, s, args: b.extract_element(*args)


implements(lanes.shuffle)(_type_extract_lane)
implements(lanes.get_lane_value)(_type_extract_lane)


@implements(lanes.get_thread_mask)
def _type_get_thread_mask(mask: Any) -> IntrinsicDefinition:
    return types.int64(types.int64), lambda c, b, s, args: args[0]


@implements(lanes.count_bits)
def _type_count_bits(words: Any) -> IntrinsicDefinition:
    return words(words), lambda c, b, s, args: call_llvm(b, "ctpop.{0}", args[0].type, args[0])


@implements(primitives.compare_and_swap)
def _type_compare_and_swap(array: Any, i: Any, expected: Any, new: Any) -> IntrinsicDefinition:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_address(context, builder, array, args[0], args[1], 1)
        old_value = builder.extract_value(builder.cmpxchg(pointer, args[2], args[3], "monotonic"), 0)
        return builder.sext(old_value, ir.IntType(64))

    return types.int64(array, types.intp, types.int32, types.int32), emit_code


def for_each_leaf(item: Callable[..., None], count: int, item_ns: float, *args: Any) -> None:
    """Call the portable ``item(leaf, *args)``, whose cost varies too much to know in advance."""
    threads.run_paced(threads.make_range_kernel(item), count, item_ns, args)
