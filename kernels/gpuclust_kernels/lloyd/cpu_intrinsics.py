"""Vector operations with an index for each lane, and on int16 values in float32 words."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuclust_kernels.runtime.cpu.memory import emit_address
from gpuclust_kernels.runtime.cpu.vectors import (
    I32,
    IntrinsicDefinition,
    Vector,
    emit_concatenate,
    emit_shuffle,
)


def _emit_pointers(context: Any, builder: Any, array_type: Any, array: Any, indices: Any) -> list[Any]:
    offsets = (builder.extract_element(indices, I32(lane)) for lane in range(indices.type.count))
    return [
        emit_address(context, builder, array_type, array, builder.zext(offset, ir.IntType(64)), 1)
        for offset in offsets
    ]


@intrinsic
def gather_lanes(_: Any, array: Any, indices: Any) -> IntrinsicDefinition:
    """Lane ``r`` is ``array[indices[r]]``."""
    result = Vector(array.dtype, indices.lanes)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(result)(None)
        for lane, pointer in enumerate(_emit_pointers(context, builder, array, *args)):
            vector = builder.insert_element(vector, builder.load(pointer), I32(lane))
        return vector

    return result(array, indices), emit_code


@intrinsic
def scatter_lanes(_: Any, array: Any, indices: Any, values: Any) -> IntrinsicDefinition:
    """Set ``array[indices[r]] = values[r]`` for each lane."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for lane, pointer in enumerate(_emit_pointers(context, builder, array, args[0], args[1])):
            builder.store(builder.extract_element(args[2], I32(lane)), pointer)

    return types.none(array, indices, values), emit_code


@intrinsic
def permute_lanes(_: Any, table: Any, indices: Any) -> IntrinsicDefinition:
    """Lane ``r`` is ``table[indices[r]]``, for a `table` of one register. LLVM emits one permutation each."""
    result = Vector(table.dtype, indices.lanes)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = []
        for first in range(0, indices.lanes, table.lanes):
            part = args[0].type(None)
            part_indices = emit_shuffle(builder, args[1], args[1], range(first, first + table.lanes))
            for lane in map(I32, range(table.lanes)):
                value = builder.extract_element(args[0], builder.extract_element(part_indices, lane))
                part = builder.insert_element(part, value, lane)
            parts.append(part)
        return emit_concatenate(builder, parts)

    return result(table, indices), emit_code


@intrinsic
def sum_four_vectors(_: Any, a: Any, b: Any, c: Any, d: Any) -> IntrinsicDefinition:
    """The sum of the lanes of each integer vector, as a vector of four lanes."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add_shuffles(x: Any, y: Any, *patterns: tuple[int, ...]) -> Any:
            """Only within groups of four lanes, where shuffles are cheap."""
            lanes = ([first + lane for first in range(0, n, 4) for lane in pattern] for pattern in patterns)
            return builder.add(*(emit_shuffle(builder, x, y, indices) for indices in lanes))

        n = a.lanes
        ab, cd = (
            add_shuffles(*pair, (0, n, 1, n + 1), (2, n + 2, 3, n + 3)) for pair in (args[:2], args[2:])
        )
        total = add_shuffles(ab, cd, (0, 1, n, n + 1), (2, 3, n + 2, n + 3))
        while (half := total.type.count // 2) >= 4:
            total = builder.add(*(emit_shuffle(builder, total, total, range(i, i + half)) for i in (0, half)))
        return total

    return Vector(a.dtype, 4)(a, b, c, d), emit_code


@intrinsic
def view_as_words(_: Any, halves: Any) -> IntrinsicDefinition:
    """The bits of an int16 vector, as a float32 vector of half as many lanes."""
    result = Vector(types.float32, halves.lanes // 2)
    return result(halves), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(result))
