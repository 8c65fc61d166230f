"""Floating-point arithmetic, comparisons and conversions."""

import operator

import numpy as np

from tests.support.cuda_emulator.ptx.decoding import PRED, U64, get_unsigned_dtype, register_decoder
from tests.support.cuda_emulator.ptx.rounding import (
    apply_rounding_mode,
    compute_error_sign,
    flush_subnormals,
    fma,
)

_DIRECTED = ("rz", "rm", "rp")
_ROUND_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

# Each operation rounded to nearest, and on fractions.
_ROUNDED = {
    "add": (np.add, operator.add),
    "sub": (np.subtract, operator.sub),
    "mul": (np.multiply, operator.mul),
    "div": (np.divide, operator.truediv),
    "rcp": (np.reciprocal, lambda a: 1 / a),
    "fma": (fma, lambda a, b, c: a * b + c),
    "mad": (fma, lambda a, b, c: a * b + c),
    "sqrt": (np.sqrt, None),
}
_APPROXIMATE = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _add_ftz_and_sat(context, function):
    """`function` with the instruction's flushing of float32 subnormals and clamping to [0, 1]."""

    def flush_if_ftz(values):
        return (
            flush_subnormals(values) if context.has_modifier("ftz") and values.dtype == np.float32 else values
        )

    def compute_result(*operands):
        result = flush_if_ftz(function(*map(flush_if_ftz, operands)))
        return (
            np.fmin(np.fmax(result, 0), 1)
            if context.has_modifier("sat") and result.dtype.kind == "f"
            else result
        )

    return compute_result if context.has_modifier("ftz") or context.has_modifier("sat") else function


def _restrict_to_upper_word(function):
    """The float64 approximations see and give only the upper 32 bits."""

    def keep_upper_word(values):
        return (flush_subnormals(values).view(U64) >> 32 << 32).view(np.float64)

    return lambda a: keep_upper_word(function(keep_upper_word(a)))


@register_decoder(" ".join(_ROUNDED), "rn rz rm rp ftz sat approx full", "f")
def _decode_arithmetic(context):
    nearest, exact = _ROUNDED[context.op]
    mode = context.find_modifier(_DIRECTED)
    if (
        nearest is fma and context.dtype == np.float16
    ):  # in float64, only a result far from any tie is rounded
        return context.make_elementwise_step(
            _add_ftz_and_sat(context, lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float16))
        )
    if context.has_modifier("approx") and context.dtype == np.float64:
        return context.make_elementwise_step(_restrict_to_upper_word(nearest))

    def round_directed(*operands):
        result = nearest(*operands)
        if context.op == "sqrt":
            error_sign = compute_error_sign(lambda root, a: a - root * root, np.zeros(1), result, *operands)
        else:
            error_sign = compute_error_sign(exact, result, *operands)
        if mode == "rm" and context.op in ("add", "sub", "fma", "mad"):
            # Terms that cancel give -0 in this mode alone: the mirror image of rounding to nearest.
            signs = (-1, 1, -1) if nearest is fma else (-1, -1)
            result = -nearest(*(sign * values for sign, values in zip(signs, operands, strict=True)))
        return apply_rounding_mode(result, error_sign, mode)

    return context.make_elementwise_step(_add_ftz_and_sat(context, round_directed if mode else nearest))


@register_decoder(" ".join(_APPROXIMATE), "approx ftz", "f")
def _decode_approximation(context):
    function = _APPROXIMATE[context.op]
    if context.dtype == np.float64 and context.has_modifier("ftz"):
        return context.make_elementwise_step(_restrict_to_upper_word(function))
    return context.make_elementwise_step(
        _add_ftz_and_sat(context, lambda a: function(a.astype(np.float64)).astype(a.dtype))
    )


@register_decoder("neg abs copysign", "ftz", "f")
def _decode_sign(context):
    functions = {"neg": np.negative, "abs": np.abs, "copysign": lambda sign, size: np.copysign(size, sign)}
    return context.make_elementwise_step(_add_ftz_and_sat(context, functions[context.op]))


@register_decoder("min max", "ftz NaN", "f")
def _decode_min_max(context):
    is_min = context.op == "min"
    bits, tie = get_unsigned_dtype(context.dtype), np.bitwise_or if is_min else np.bitwise_and

    def compute_extreme(a, b):
        # The other operand beats a NaN, and -0 counts as less than +0.
        result = np.where(np.isnan(b) | (a < b if is_min else a > b), a, b)
        result = np.where(a == b, tie(a.view(bits), b.view(bits)).view(a.dtype), result)
        return np.where(np.isnan(a) | np.isnan(b), a + b, result) if context.has_modifier("NaN") else result

    return context.make_elementwise_step(_add_ftz_and_sat(context, compute_extreme))


_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_BOOLEAN_OPERATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@register_decoder("setp", " ".join([*_COMPARISONS, *_BOOLEAN_OPERATIONS, "ftz"]))
def _decode_setp(context):
    compare = _add_ftz_and_sat(context, _COMPARISONS[context.find_modifier(_COMPARISONS)])
    if combine := _BOOLEAN_OPERATIONS.get(context.find_modifier(_BOOLEAN_OPERATIONS)):
        return context.make_elementwise_step(
            lambda a, b, c: combine(compare(a, b), c), context.dtype, context.dtype, PRED
        )
    return context.make_elementwise_step(compare)


_CLASSES = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan, "number": lambda a: a == a}


@register_decoder("testp", " ".join(_CLASSES), "f")
def _decode_testp(context):
    return context.make_elementwise_step(_CLASSES[context.find_modifier(_CLASSES)])


def _convert_to_integer(values, dtype):
    """Out-of-range values saturate. NaN gives 0, or only the top bit if either type has 64 bits."""
    limits, doubles = np.iinfo(dtype), values.astype(np.float64)
    result = np.where(
        doubles >= float(limits.max + 1), limits.max, np.fmax(doubles, limits.min).astype(dtype)
    )
    top_bit = np.ones(1, dtype) << limits.bits - 1
    return np.where(np.isnan(doubles), top_bit if 8 in (values.itemsize, dtype.itemsize) else 0, result)


@register_decoder("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat")
def _decode_cvt(context):
    target_dtype, source = context.types
    mode, round_to_integer = (
        context.find_modifier(_DIRECTED),
        _ROUND_TO_INTEGER.get(context.find_modifier(_ROUND_TO_INTEGER)),
    )

    def convert_values(values):
        if round_to_integer:
            return (
                round_to_integer(values).astype(target_dtype)
                if target_dtype.kind == "f"
                else _convert_to_integer(round_to_integer(values), target_dtype)
            )
        if context.has_modifier("sat") and target_dtype.kind != "f":
            inner, outer = np.iinfo(target_dtype), np.iinfo(source)
            values = values.clip(max(inner.min, outer.min), min(inner.max, outer.max))
        result = values.astype(target_dtype)
        if mode is None:
            return result
        error_sign = (
            result - values if source.kind == "f" else compute_error_sign(lambda a: a, result, values)
        )
        return apply_rounding_mode(result, error_sign, mode)

    return context.make_elementwise_step(_add_ftz_and_sat(context, convert_values))
