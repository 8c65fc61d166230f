"""A SIMD vector type for Numba, and its arithmetic.

Vectors take Python's operators, lane by lane. A scalar operand is converted to the vector's type and
broadcast. A vector may be wider than a register: LLVM splits it. No operation is fused or reordered
unless its name says so.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from gpuclust_kernels.runtime import lanes as portable_lanes
from gpuclust_kernels.runtime import primitives

Emit = Callable[..., Any]
IntrinsicDefinition = tuple[Any, Emit]  # what an intrinsic returns: its signature and its code generator
I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


def _get_type_suffix(value_type: Any) -> str:
    return (
        f"v{value_type.count}{_get_type_suffix(value_type.element)}"
        if isinstance(value_type, ir.VectorType)
        else value_type.intrinsic_name
    )


def call_llvm(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    """Call an LLVM intrinsic. ``{0}`` in `name` stands for the type of the first argument, and so on."""
    value_types = [arg.type for arg in args]
    suffixes = ["" if value_type.is_pointer else _get_type_suffix(value_type) for value_type in value_types]
    value_type = ir.FunctionType(result, value_types)
    function = cgutils.get_or_insert_function(builder.module, value_type, "llvm." + name.format(*suffixes))
    return builder.call(function, args, **options)


def emit_shuffle(builder: Any, a: Any, b: Any, indices: Any) -> Any:
    indices = list(indices)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(indices))(indices))


def emit_concatenate(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        all_lanes = range(2 * parts[0].type.count)
        parts = [emit_shuffle(builder, a, b, all_lanes) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return emit_shuffle(builder, first, first, [0] * lanes)


def emit_cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    if isinstance(target, Vector) and not isinstance(source, Vector):
        return emit_broadcast(builder, context.cast(builder, value, source, target.dtype), target.lanes)
    return context.cast(builder, value, source, target)


def _find_common_type(value_types: Any, scalars: bool) -> Any:
    """The one vector type in `value_types`, or with `scalars` the first type if none is a vector."""
    vectors = {value_type for value_type in value_types if isinstance(value_type, Vector)}
    if not vectors:
        return value_types[0] if scalars else None
    return vectors.pop() if len(vectors) == 1 else None


def _define_elementwise(
    function: Any, emit_code: Emit, *, mask: bool = False, scalars: bool = False, skip: int = 0
) -> None:
    """Define `function` elementwise on vectors. The first `skip` arguments keep their own types."""

    class Template(AbstractTemplate):
        def generic(self, args: Any, kws: Any) -> Any:
            value_type = _find_common_type(args[skip:], scalars)
            return value_type and (Vector(types.boolean, value_type.lanes) if mask else value_type)(*args)

    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_types = signature.args[skip:]
        value_type = _find_common_type(value_types, scalars)
        values = [
            emit_cast(context, builder, *pair, value_type)
            for pair in zip(args[skip:], value_types, strict=True)
        ]
        return emit_code(builder, *args[:skip], *values)

    infer_global(function)(Template)
    if scalars:
        lower_builtin(function, types.VarArg(types.Any))(lower_call)
        return
    for pattern in [(Vector,), (Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *pattern)(lower_call)


def _is_float(value: Any) -> bool:
    return not isinstance(value.type.element, ir.IntType)


def _make_arithmetic(name: str) -> Emit:
    return lambda builder, a, b: getattr(builder, f"f{name}" if _is_float(a) else name)(a, b)


def make_comparison(symbol: str) -> Emit:
    return lambda builder, a, b: (builder.fcmp_ordered if _is_float(a) else builder.icmp_signed)(symbol, a, b)


def _make_min_max(symbol: str) -> Emit:
    return lambda builder, a, b: builder.select(make_comparison(symbol)(builder, a, b), a, b)


def _make_llvm_call(name: str) -> Emit:
    return lambda builder, *args: call_llvm(builder, name + ".{0}", args[0].type, *args)


for _name, _emit in {
    "add": _make_arithmetic("add"),
    "sub": _make_arithmetic("sub"),
    "mul": _make_arithmetic("mul"),
    "truediv": ir.IRBuilder.fdiv,
    "and": ir.IRBuilder.and_,
    "or": ir.IRBuilder.or_,
    "xor": ir.IRBuilder.xor,
    "lshift": ir.IRBuilder.shl,
    "rshift": ir.IRBuilder.ashr,
}.items():
    _define_elementwise(getattr(operator, f"__{_name}__"), _emit)
    _define_elementwise(getattr(operator, f"__i{_name}__"), _emit)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_elementwise(getattr(operator, _name), make_comparison(_symbol), mask=True)
_define_elementwise(min, _make_min_max("<"))
_define_elementwise(max, _make_min_max(">"))
_define_elementwise(abs, _make_llvm_call("fabs"))
_define_elementwise(math.sqrt, _make_llvm_call("sqrt"))
_define_elementwise(primitives.multiply_unfused, ir.IRBuilder.fmul, scalars=True)
_define_elementwise(primitives.fma, _make_llvm_call("fmuladd"), scalars=True)
_define_elementwise(primitives.select, ir.IRBuilder.select, scalars=True, skip=1)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, dtype: Any, lanes: Any) -> IntrinsicDefinition:
    """`value` as `dtype` in each of `lanes` lanes."""
    result = Vector(dtype.dtype, lanes.literal_value)
    return result(value, dtype, lanes), lambda c, b, s, args: emit_cast(c, b, args[0], value, result)


@intrinsic
def cast_vector(_: Any, vector: Any, dtype: Any) -> IntrinsicDefinition:
    """Each lane converted to `dtype`. Conversion to an integer truncates."""
    source, target = vector.dtype, dtype.dtype
    result = Vector(target, vector.lanes)
    wider = target.bitwidth > source.bitwidth
    name = {
        (True, True): "fpext" if wider else "fptrunc",
        (True, False): "fptosi",
        (False, True): "sitofp",
        (False, False): "sext" if wider else "trunc",
    }[source in types.real_domain, target in types.real_domain]
    return result(vector, dtype), lambda c, b, s, args: getattr(b, name)(args[0], c.get_value_type(result))


@intrinsic
def scale_vectors(_: Any, vectors: Any, factor: Any) -> IntrinsicDefinition:
    """A tuple of integer vectors as floats, times `factor`."""
    vector = Vector(factor, vectors.dtype.lanes)
    result = types.UniTuple(vector, len(vectors))

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scale = emit_broadcast(builder, args[1], vector.lanes)
        parts = [builder.sitofp(part, scale.type) for part in cgutils.unpack_tuple(builder, args[0])]
        return context.make_tuple(builder, result, [builder.fmul(part, scale) for part in parts])

    return result(vectors, factor), emit_code


@intrinsic
def bitcast_vector(_: Any, vector: Any, dtype: Any) -> IntrinsicDefinition:
    """The same bits read as `dtype`, which is as wide."""
    result = Vector(dtype.dtype, vector.lanes)
    return result(vector, dtype), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(result))


def implements(
    function: Callable[..., Any],
) -> Callable[[Callable[..., IntrinsicDefinition]], Callable[..., Any]]:
    """Like `intrinsic`, for one of the portable stubs, which it returns."""

    def register_intrinsic(typer: Callable[..., IntrinsicDefinition]) -> Callable[..., Any]:
        class Template(AbstractTemplate):
            def generic(self, args: Any, kws: Any) -> Any:
                return typer(*map(types.unliteral, args))[0]

        infer_global(function)(Template)
        lower_builtin(function, types.VarArg(types.Any))(
            lambda c, b, s, args: typer(*s.args)[1](c, b, s, args)
        )
        return function

    return register_intrinsic


def make_reduction(combine: Emit) -> Callable[..., IntrinsicDefinition]:
    def type_reduction(vector: Any) -> IntrinsicDefinition:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            while half := value.type.count // 2:
                operands = (
                    emit_shuffle(builder, value, value, range(offset, offset + half)) for offset in (0, half)
                )
                value = combine(builder, *operands)
            return builder.extract_element(value, I32(0))

        return vector.dtype(vector), emit_code

    return type_reduction


lane_min = implements(portable_lanes.lane_min)(make_reduction(_make_min_max("<")))
lane_max = implements(portable_lanes.lane_max)(make_reduction(_make_min_max(">")))


@intrinsic
def lane_sum(_: Any, vector: Any) -> IntrinsicDefinition:
    """Sum the lanes by pairwise reduction."""
    return make_reduction(_make_arithmetic("add"))(vector)


@implements(portable_lanes.ballot)
def ballot(mask: Any) -> IntrinsicDefinition:
    """A mask as an integer, with lane 0 in the lowest bit."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit_code


@implements(portable_lanes.find_lowest_bit)
def find_lowest_bit(word: Any) -> IntrinsicDefinition:
    return types.int64(types.int64), lambda c, b, s, args: b.cttz(args[0], cgutils.true_bit)


@implements(primitives.as_double)
def _type_as_double(vector: Any) -> IntrinsicDefinition:
    result = Vector(types.float64, vector.lanes)
    return result(vector), lambda c, b, s, args: b.fpext(args[0], c.get_value_type(result))
