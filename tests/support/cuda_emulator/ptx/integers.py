"""Integer, bit and predicate instructions, and moves."""

import functools

import numpy as np

from tests.support.cuda_emulator.ptx.decoding import PRED, U32, U64, get_unsigned_dtype, register_decoder
from tests.support.cuda_emulator.ptx.faults import KernelError
from tests.support.cuda_emulator.ptx.parser import TYPES

_CARRY = "carry flag"
_ELEMENTWISE = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
}


@register_decoder(" ".join(_ELEMENTWISE), kinds="biu")
def _decode_elementwise(context):
    return context.make_elementwise_step(_ELEMENTWISE[context.op])


@register_decoder("lop3", kinds="u")
def _decode_lop3(context):
    def look_up(a, b, c, table):
        terms = (
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) * (table >> i & 1)
            for i in range(8)
        )
        return functools.reduce(np.bitwise_or, terms)

    return context.make_elementwise_step(look_up)


@register_decoder("mov")
@register_decoder("cvta", "to global shared local const")
def _decode_mov(context):
    """State spaces share one range of addresses here, so `cvta` changes nothing."""
    target, source = context.operands
    if isinstance(source, list):
        part = TYPES[f"u{8 * context.dtype.itemsize // len(source)}"]
        parts, write = [context.make_reader(name, part) for name in source], context.make_writer(target)
        return lambda wave: write(
            wave,
            np.stack(np.broadcast_arrays(*[read(wave) for read in parts]), 1).view(context.dtype).ravel(),
        )
    if isinstance(target, list):
        part = TYPES[f"u{8 * context.dtype.itemsize // len(target)}"]
        read, writes = (
            context.make_reader(source, context.dtype),
            [context.make_writer(name) for name in target],
        )

        def unpack_parts(wave):
            for write, column in zip(writes, read(wave).view(part).reshape(-1, len(writes)).T, strict=True):
                write(wave, column.copy())

        return unpack_parts
    return context.make_elementwise_step(lambda value: value)


@register_decoder("selp")
def _decode_selp(context):
    return context.make_elementwise_step(
        lambda a, b, condition: np.where(condition, a, b), context.dtype, context.dtype, PRED
    )


def _get_double_width_dtype(dtype):
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _multiply_wide(a, b):
    return a.astype(_get_double_width_dtype(a.dtype)) * b


def _multiply_high(a, b):
    if a.itemsize < 8:
        return (_multiply_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = (np.divmod(value.view(U64), 2**32) for value in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + middle % 2**32 >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


_PRODUCTS = {"lo": np.multiply, "hi": _multiply_high, "wide": _multiply_wide}


@register_decoder("mul", "lo hi wide", "iu")
def _decode_mul(context):
    return context.make_elementwise_step(_PRODUCTS[context.find_modifier(_PRODUCTS)])


@register_decoder("add sub addc subc", "cc", "iu")
@register_decoder("mad madc", "lo hi wide cc", "iu")
def _decode_add(context):
    product = _PRODUCTS.get(context.find_modifier(_PRODUCTS))
    combine = np.subtract if context.op.startswith("sub") else np.add
    if context.has_modifier("cc") or context.op.endswith("c"):
        return _decode_add_with_carry(context, product, combine)
    if product is None:
        return context.make_elementwise_step(combine)
    addend = _get_double_width_dtype(context.dtype) if context.has_modifier("wide") else context.dtype
    return context.make_elementwise_step(
        lambda a, b, c: product(a, b) + c, context.dtype, context.dtype, addend
    )


def _decode_add_with_carry(context, product, combine):
    context.program.registers[_CARRY] = PRED
    bits = get_unsigned_dtype(context.dtype)
    sources = [context.make_reader(name, context.dtype) for name in context.operands[1:]]
    carry_in = context.make_reader(_CARRY if context.op.endswith("c") else "0", PRED)
    write, carry_out = (
        context.make_writer(context.operands[0]),
        context.make_writer(_CARRY if context.has_modifier("cc") else "_"),
    )
    wrapped = np.less if combine is np.add else np.greater

    def execute(wave):
        *first, last = [source(wave) for source in sources]
        left = (product(*first) if product else first[0]).view(bits)
        partial = combine(left, last.view(bits))
        total = combine(partial, carry_in(wave))
        write(wave, total)
        carry_out(wave, wrapped(partial, left) | wrapped(total, partial))

    return execute


@register_decoder("div rem", kinds="iu")
def _decode_div_rem(context):
    """Both round toward zero."""
    divisor = context.make_reader(context.operands[2], context.dtype)
    divide = context.make_elementwise_step(
        np.fmod if context.op == "rem" else lambda a, b: (a - np.fmod(a, b)) // b
    )

    def execute(wave):
        if not wave.select_active(divisor(wave)).all():
            raise KernelError("integer division by zero")
        divide(wave)

    return execute


@register_decoder("shl shr", kinds="iu")
def _decode_shift(context):
    """NumPy, like PTX, shifts every bit out once the count reaches the width."""
    shift = np.left_shift if context.op == "shl" else np.right_shift
    return context.make_elementwise_step(
        lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), context.dtype, U32
    )


@register_decoder("shf", "l r wrap clamp", "u")
def _decode_shf(context):
    def shift(low, high, count):
        count = count % 32 if context.has_modifier("wrap") else np.minimum(count, 32)
        both = high.astype(U64) << 32 | low
        return (both << count >> 32 if context.has_modifier("l") else both >> count).astype(U32)

    return context.make_elementwise_step(shift)


def _compute_bit_length(a):
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(U32)


@register_decoder("popc", kinds="u")
def _decode_popc(context):
    return context.make_elementwise_step(lambda a: np.bitwise_count(a).astype(U32))


@register_decoder("clz", kinds="u")
def _decode_clz(context):
    return context.make_elementwise_step(lambda a: 8 * a.itemsize - _compute_bit_length(a))


@register_decoder("bfind", "shiftamt", "u")
def _decode_bfind(context):
    def find_highest_bit(a):
        position = _compute_bit_length(a) - 1
        return (
            np.where(a == 0, position, 8 * a.itemsize - 1 - position)
            if context.has_modifier("shiftamt")
            else position
        )

    return context.make_elementwise_step(find_highest_bit)


@register_decoder("brev", kinds="u")
def _decode_brev(context):
    return context.make_elementwise_step(
        lambda a: np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)
    )


def _make_low_mask(count, dtype):
    return ~(~np.zeros(1, dtype) << count.astype(dtype))


@register_decoder("bfe", kinds="iu")
def _decode_bfe(context):
    def extract_field(a, start, length):
        start, length = start % 256, length % 256
        ones = _make_low_mask(length, a.dtype)
        field = a >> np.minimum(start, 64).astype(a.dtype) & ones
        if a.dtype.kind == "u":
            return field
        top = np.minimum(start + length - 1, 8 * a.itemsize - 1).astype(a.dtype)
        return np.where((length > 0) & (a >> top & 1 == 1), field | ~ones, field)

    return context.make_elementwise_step(extract_field, context.dtype, U32, U32)


@register_decoder("bfi", kinds="u")
def _decode_bfi(context):
    def insert_field(a, b, start, length):
        field = _make_low_mask(length % 256, a.dtype) << start % 256
        return b & ~field | a << start % 256 & field

    return context.make_elementwise_step(insert_field, context.dtype, context.dtype, U32, U32)


@register_decoder("prmt", kinds="u")
def _decode_prmt(context):
    def permute_bytes(a, b, selectors):
        both, result = b.astype(U64) << 32 | a, 0
        for i in range(4):
            selector = selectors >> 4 * i
            byte = both >> selector % 8 * 8 & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * i
        return result.astype(U32)

    return context.make_elementwise_step(permute_bytes)
