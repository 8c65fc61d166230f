"""Hopper's asynchronous instructions: `wgmma`, bulk copies and the mbarriers that report their completion.

The 128 accumulators of a thread are named PTX registers. No instruction then needs 64 Python operands, and
LLVM cannot copy an accumulator while `wgmma` writes it. ``acc[64 * h + 4 * g + 2 * r + e]`` belongs to the
thread's row ``2 * h + r`` and its column ``2 * g + e``.
"""

from collections.abc import Callable

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import device_function, experimental, inline_device
from gpuclust_kernels.runtime.primitives import Array, Number

SLAB_BYTES = 128 * 64  # 128 rows of 32 float16 columns, in the 64-byte swizzle
_DESCRIPTOR = 2 << 62 | 32 << 32 | 1 << 16  # that swizzle, with 512 bytes between groups of 8 rows


def _name_accumulator(row: int, column: int) -> str:
    return f"acc{64 * (row >> 1) + 4 * (column >> 1) + 2 * (row & 1) + (column & 1)}"


def _format_product(half: int, step: int) -> str:
    """64 rows by 128 others over 16 columns. A descriptor counts addresses in units of 16 bytes."""
    accumulators = ", ".join(f"acc{64 * half + index}" for index in range(64))
    return (
        f"add.s64 a, a0, {SLAB_BYTES // 32 * half + 2 * step}; add.s64 b, b0, {2 * step};"
        f"wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {{{accumulators}}}, a, b, 1, 1, 1, 0, 0;"
    )


# The addition gives each accumulator a register of its own, apart from those of the wide load.
_LOAD_BIASES = "{ .reg .f32 bias<4>;" + "".join(
    f"ld.global.nc.v4.f32 {{bias0, bias1, bias2, bias3}}, [$0+{4 * first}];"
    + "".join(
        f"add.f32 {_name_accumulator(row, first + index)}, bias{index}, 0f00000000;"
        for row in range(4)
        for index in range(4)
    )
    for first in range(0, 32, 4)
) + "}"  # fmt: skip
_MULTIPLY_SLAB = (
    "{ .reg .b64 a, b, a0, b0; .reg .b32 high;"
    f"mov.b32 high, {_DESCRIPTOR >> 32:#x}; mov.b64 a0, {{$0, high}}; mov.b64 b0, {{$1, high}};"
    + "".join(_format_product(half, step) for step in range(2) for half in range(2))
    + "}"
)
_WAIT = (
    "{ .reg .pred ready; RETRY: mbarrier.try_wait.parity.shared::cta.b64 ready, [$0], $1;@!ready bra RETRY; }"
)
_BULK_COPY = (
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], $2;"
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
)
_LEADING_OFFSET = _DESCRIPTOR & 0xFFFFFFFF


@inline_device
def declare_accumulators() -> None:
    experimental.inline_ptx(".reg .f32 acc<128>;")


@inline_device
def load_biases(source: Number) -> None:
    """Start all four rows of accumulators at the 32 floats from the global address `source`."""
    experimental.inline_ptx(_LOAD_BIASES, "l", source)


@inline_device
def multiply_slab(rows: Number, others: Number) -> None:
    """Queue the product of the slabs at these two shared addresses. The whole warpgroup calls."""
    a, b = np.int32((rows >> 4) + _LEADING_OFFSET), np.int32((others >> 4) + _LEADING_OFFSET)
    experimental.inline_ptx(_MULTIPLY_SLAB, "r", a, "r", b)


def _make_reader(start: int, stop: int) -> Callable[[Array], None]:
    """Copies ``acc[start:stop]`` to `scores`. The PTX text must be a literal, hence the recursion."""
    if stop - start > 8:
        step = (stop - start) // 4
        first, second, third, fourth = (
            _make_reader(index, index + step) for index in range(start, stop, step)
        )

        def read_range(scores: Array) -> None:
            first(scores)
            second(scores)
            third(scores)
            fourth(scores)

    else:
        text = "".join(f"mov.f32 ${index}, acc{start + index};" for index in range(8))
        r, c = start // 64 * 2, start % 64 // 2

        def read_range(scores: Array) -> None:
            z = np.float32(0)
            (
                scores[r, c], scores[r, c + 1], scores[r + 1, c], scores[r + 1, c + 1],
                scores[r, c + 2], scores[r, c + 3], scores[r + 1, c + 2], scores[r + 1, c + 3],
            ) = experimental.inline_ptx(
                text, "=f", z, "=f", z, "=f", z, "=f", z, "=f", z, "=f", z, "=f", z, "=f", z
            )  # fmt: skip

    return inline_device(read_range)


read_accumulators = _make_reader(0, 128)


@device_function
def begin_products() -> None:
    experimental.inline_ptx("wgmma.fence.sync.aligned;")


@device_function
def commit_products() -> None:
    """Close a group of products, and wait for the group before it."""
    experimental.inline_ptx("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")


@device_function
def wait_for_products() -> None:
    experimental.inline_ptx("wgmma.wait_group.sync.aligned 0;")


@device_function
def publish_shared_writes() -> None:
    """Make this thread's writes to shared memory visible to `wgmma` and to bulk copies."""
    experimental.inline_ptx("fence.proxy.async.shared::cta;")


@device_function
def init_barrier(barrier: Number, arrival_count: Number) -> None:
    experimental.inline_ptx(
        "mbarrier.init.shared::cta.b64 [$0], $1;", "r", np.int32(barrier), "r", np.int32(arrival_count)
    )


@device_function
def invalidate_barrier(barrier: Number) -> None:
    experimental.inline_ptx("mbarrier.inval.shared::cta.b64 [$0];", "r", np.int32(barrier))


@device_function
def arrive_at_barrier(barrier: int) -> None:
    experimental.inline_ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", "r", np.int32(barrier))


@device_function
def wait_for_barrier(barrier: Number, parity: Number) -> None:
    experimental.inline_ptx(_WAIT, "r", np.int32(barrier), "r", np.int32(parity))


@device_function
def copy_bulk(target: int, source: int, byte_count: int, barrier: int) -> None:
    """Copy from global to shared memory. The phase of `barrier` completes when the bytes have arrived."""
    experimental.inline_ptx(
        _BULK_COPY, "r", np.int32(target), "l", source, "r", np.int32(byte_count), "r", np.int32(barrier)
    )
