"""The PTX instructions that the compiler has no name for. Addresses count bytes in their own state space."""

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental, pointer
from gpuclust_kernels.runtime.primitives import Array, Number

Words = tuple[int, int, int, int]

_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
_LOAD_MATRICES = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
_LOAD_FLOATS = "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];"
_LOAD_WORDS = "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];"
_PACK_FLOAT16 = (
    "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $3; cvt.rn.f16.f32 high, $4; mov.b32 $0, {low, high}; "
    "cvt.f32.f16 $1, low; cvt.f32.f16 $2, high; }"
)


@device_function
def get_shared_address(array: Array) -> int:
    return experimental.inline_ptx("cvta.to.shared.u64 $0, $1;", "=l", 0, "C", pointer(array))


@device_function
def get_global_address(array: Array) -> int:
    return experimental.inline_ptx("cvta.to.global.u64 $0, $1;", "=l", 0, "C", pointer(array))


@device_function
def read_thread_index() -> int:
    """`threadIdx.x`, read again so that values derived from it do not occupy registers throughout a loop."""
    return experimental.inline_ptx("mov.b32 $0, $1;", "=r", np.int32(0), "r", cuda.threadIdx.x)


@device_function
def multiply_fragments(a: Words, b0: int, b1: int, totals: Array, r: int, c: int) -> None:
    """Add a 16 x 16 by 16 x 8 product to the warp's `totals`, of which a thread has 2 x 2 from (r, c)."""
    z = np.float32(0)
    totals[r, c], totals[r, c + 1], totals[r + 1, c], totals[r + 1, c + 1] = experimental.inline_ptx(
        _MMA, "=f", z, "=f", z, "=f", z, "=f", z,
        "r", a[0], "r", a[1], "r", a[2], "r", a[3], "r", b0, "r", b1,
        "f", totals[r, c], "f", totals[r, c + 1], "f", totals[r + 1, c], "f", totals[r + 1, c + 1],
    )  # fmt: skip


@device_function
def load_matrices(row: int) -> Words:
    """Four 8 x 8 matrices from shared memory. Each lane gives the address of one of their 32 rows."""
    z = np.int32(0)
    return experimental.inline_ptx(_LOAD_MATRICES, "=r", z, "=r", z, "=r", z, "=r", z, "r", np.int32(row))


@device_function
def load_floats(source: int) -> tuple[float, float, float, float]:
    """From global memory that this kernel does not write."""
    z = np.float32(0)
    return experimental.inline_ptx(_LOAD_FLOATS, "=f", z, "=f", z, "=f", z, "=f", z, "l", source)


@device_function
def load_words(source: int) -> Words:
    """From global memory that this kernel does not write."""
    z = np.int32(0)
    return experimental.inline_ptx(_LOAD_WORDS, "=r", z, "=r", z, "=r", z, "=r", z, "l", source)


@device_function
def prefetch_line(source: int) -> None:
    """Start loading 128 bytes of global memory into the level 2 cache."""
    experimental.inline_ptx("prefetch.global.L2 [$0];", "l", source)


@device_function
def approximate_sqrt(value: Number) -> Number:
    """Within 2**-22 relative, in one instruction. A subnormal counts as 0."""
    return experimental.inline_ptx("sqrt.approx.ftz.f32 $0, $1;", "=f", value, "f", value)


@device_function
def copy_to_register(value: float) -> float:
    """In a new register. Otherwise ptxas ties an accumulator to a wide load, and moves it at each product."""
    return experimental.inline_ptx("add.f32 $0, $1, 0f00000000;", "=f", value, "f", value)


@device_function
def copy_async_cached(target: int, source: int) -> None:
    """Start copying 16 bytes to shared memory, through the level 1 cache."""
    experimental.inline_ptx("cp.async.ca.shared.global [$0], [$1], 16;", "r", np.int32(target), "l", source)


@device_function
def copy_async(target: int, source: int) -> None:
    experimental.inline_ptx("cp.async.cg.shared.global [$0], [$1], 16;", "r", np.int32(target), "l", source)


@device_function
def commit_copies() -> None:
    experimental.inline_ptx("cp.async.commit_group;")


@device_function
def wait_for_previous_copies() -> None:
    experimental.inline_ptx("cp.async.wait_group 1;")


@device_function
def pack_float16_pair(a: float, b: float) -> tuple[int, float, float]:
    """Two floats rounded to float16: in one word, and as floats again."""
    return experimental.inline_ptx(_PACK_FLOAT16, "=r", np.int32(0), "=f", a, "=f", b, "f", a, "f", b)
