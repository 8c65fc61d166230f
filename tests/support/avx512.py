"""A pytest plugin that shapes the CPU kernels as for AVX-512 with VNNI, and runs them on any processor.

``pytest -p tests.support.avx512``, with an empty kernel cache. Portable IR replaces the x86 intrinsics.
"""

from importlib import import_module

from llvmlite import ir

from gpuclust_kernels.runtime.cpu import host

LANES = 16
INT32_MAX = 2**31 - 1


def emit_dot_product(builder, name, result_type, total, first, second):
    """`vpdpbusd`, `vpdpwssd` or, with saturation, `vpdpwssds`."""
    wide_type, group_size = ir.VectorType(ir.IntType(64), LANES), first.type.count // LANES
    extend_first = builder.zext if "vpdpbusd" in name else builder.sext
    total = builder.sext(total, wide_type)
    for offset in range(group_size):
        indices = ir.VectorType(ir.IntType(32), LANES)(list(range(offset, first.type.count, group_size)))
        x, y = (builder.shuffle_vector(operand, operand, indices) for operand in (first, second))
        total = builder.add(total, builder.mul(extend_first(x, wide_type), builder.sext(y, wide_type)))
    if "vpdpwssds" in name:  # only sums of squares use it, so they cannot be too low
        limit = wide_type([INT32_MAX] * LANES)
        total = builder.select(builder.icmp_signed(">", total, limit), limit, total)
    return builder.trunc(total, result_type)


host.CPU_FEATURES |= {"avx512f", "avx512bw", "avx512vnni"}
host.REGISTER_BYTES, host.N_VECTOR_REGISTERS = 64, 32
import_module("gpuclust_kernels.distances.cpu_quantized").call_llvm = emit_dot_product
