"""Exact int8 and int16 dot products, several per 32-bit lane, with 2 to 4 times the throughput of float32."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from gpuclust_kernels.runtime.cpu.host import CPU_FEATURES, REGISTER_BYTES
from gpuclust_kernels.runtime.cpu.vectors import (
    Emit,
    IntrinsicDefinition,
    call_llvm,
    emit_concatenate,
    emit_shuffle,
)

_BITS = 8 * REGISTER_BYTES
_FEATURE, _MULTIPLY_PAIRS = {
    512: ("avx512bw", "x86.avx512.pmaddw.d.512"),
    256: ("avx2", "x86.avx2.pmadd.wd"),
    128: ("sse2", "x86.sse2.pmadd.wd"),
}[_BITS]
HAS_INT16_DOT = _FEATURE in CPU_FEATURES
HAS_VNNI = ("avx512vnni" if _BITS == 512 else "avxvnni") in CPU_FEATURES  # accelerates int16 too

INT8_OFFSET = 128  # vpdpbusd reads the panel's bytes as unsigned
FLOAT32_ROUNDING_CONSTANT = 1.5 * 2**23  # adding and subtracting this rounds a float32 to an integer


def _emit_unpack(builder: Any, word: Any, bits: int) -> Any:
    return builder.bitcast(word, ir.VectorType(ir.IntType(bits), _BITS // bits))


def _emit_dot_product(bits: int, builder: Any, total: Any, *words: Any) -> Any:
    parts = [_emit_unpack(builder, word, bits) for word in words]
    if HAS_VNNI:
        name = "vpdpbusd" if bits == 8 else "vpdpwssd"
        return call_llvm(builder, f"x86.avx512.{name}.{_BITS}", total.type, total, *parts)
    return builder.add(total, call_llvm(builder, _MULTIPLY_PAIRS, total.type, *parts))


def _emit_squared_diffs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    diffs = builder.sub(_emit_unpack(builder, a, 16), _emit_unpack(builder, b, 16))
    if HAS_VNNI:
        return call_llvm(builder, f"x86.avx512.vpdpwssds.{_BITS}", total.type, total, diffs, diffs)
    return builder.add(total, call_llvm(builder, _MULTIPLY_PAIRS, total.type, diffs, diffs))


def _make_accumulator(emit_register: Emit) -> Any:
    """Return an accumulator for the dense tile, given the code generator for one register."""

    def type_step(_: Any, total: Any, panel: Any, row: Any, p: Any) -> IntrinsicDefinition:
        def emit_step(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            spans = [range(offset, offset + _BITS // 32) for offset in range(0, total.lanes, _BITS // 32)]
            parts = [[emit_shuffle(builder, value, value, span) for value in args[:3]] for span in spans]
            return emit_concatenate(builder, [emit_register(builder, *part) for part in parts])

        return total(total, panel, row, p), emit_step

    return intrinsic(type_step)


ADD_PRODUCTS = {bits: _make_accumulator(partial(_emit_dot_product, bits)) for bits in (8, 16)}
# int16 operands; the total saturates with VNNI, and otherwise wraps around
add_squared_diffs = _make_accumulator(_emit_squared_diffs)
