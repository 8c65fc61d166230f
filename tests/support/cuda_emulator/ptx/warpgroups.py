"""Hopper's warpgroup instructions, `wgmma` and `setmaxnreg`, as the PTX ISA defines them.

`wgmma` accumulates as `mma` does in `matrices`. Its result is computed at once, and any other access to its
registers before the wait is a fault.
"""

import re

import numpy as np

from tests.support.cuda_emulator.ptx.async_proxy import locate_chunks
from tests.support.cuda_emulator.ptx.decoding import PRED, U32, U64, register_decoder
from tests.support.cuda_emulator.ptx.faults import KernelError
from tests.support.cuda_emulator.ptx.matrices import (
    A_LAYOUT,
    accumulate_products,
    gather_matrices,
    make_accumulator_layout,
    scatter_matrices,
)
from tests.support.cuda_emulator.ptx.wave import WARP, WARPGROUP

_SHAPES = " ".join(f"m64n{n}k16" for n in range(8, 257, 8))
_ROW_PITCHES = np.array([16, 128, 64, 32])  # bytes between the rows of a core matrix, by swizzle mode


def _find_complete_warpgroups(wave, mask):
    by_block, ready = mask.reshape(wave.block_count, -1), np.zeros((wave.block_count, wave.block_width), bool)
    width = wave.block_width - wave.block_width % WARPGROUP
    complete = by_block[:, :width].reshape(wave.block_count, -1, WARPGROUP).all(axis=2)
    ready[:, :width] = complete.repeat(WARPGROUP, axis=1)
    return ready.ravel()


def _read_operand(wave, descriptors, rows):
    """Each active warp's `rows` of a K-major operand, as (warp, row, 16), and the access that read them."""
    by_warpgroup = wave.select_active(descriptors).reshape(-1, WARPGROUP)
    if (by_warpgroup != by_warpgroup[:, :1]).any():
        raise KernelError("the threads of a warpgroup have different matrix descriptors")
    fields = by_warpgroup[:, ::WARP].reshape(-1, 1, 1)
    if (fields & ~np.uint64(0xC000_3FFF_3FFF_3FFF)).any():
        raise KernelError("a matrix descriptor has a base offset or reserved bits")
    start, leading, stride = ((fields >> shift & 0x3FFF).astype(np.int64) << 4 for shift in (0, 16, 32))
    pitch = _ROW_PITCHES[fields >> 62]
    rows = rows[..., None]
    offsets = (
        start + rows // 8 * stride + rows % 8 * pitch + np.arange(2) * np.where(pitch == 16, leading, 16)
    )
    offsets ^= (offsets >> 7 & pitch // 16 - 1) << 4  # the swizzle acts on address bits
    addresses = offsets + wave.memory.find_shared_window(int(start.min()))
    lanes = wave.active_lanes[::WARP].repeat(offsets[0].size)
    access = locate_chunks(wave, lanes, addresses.ravel(), "shared")
    values = access.read_shared(wave).view(np.float16).astype(np.float64)
    values[np.abs(values) < np.finfo(np.float16).tiny] = 0
    return values.reshape(len(fields), -1, 16), access


def _decode_multiply(context):
    shape = re.fullmatch(r"mma_async.sync.aligned.m64n(\d+)k16.f32.f16.f16", ".".join(context.modifiers))
    accumulators, a, b, scale_d, scale_a, scale_b, *transposed = context.operands
    if shape is None or int(shape[1]) != 2 * len(accumulators) or set(transposed) != {"0"}:
        raise context.make_unsupported_error()
    column_count, a_in_registers = int(shape[1]), isinstance(a, list)
    layout, sign = make_accumulator_layout(column_count), int(scale_a) * int(scale_b)
    read_a = [context.make_reader(name, U32) for name in a] if a_in_registers else context.make_reader(a, U64)
    read_b, read_scale = context.make_reader(b, U64), context.make_reader(scale_d, PRED)
    read_totals = [context.make_reader(name if scale_d != "0" else "0", U32) for name in accumulators]
    writes = [context.make_writer(name) for name in accumulators]
    registers = frozenset(accumulators + a if a_in_registers else accumulators)

    def execute(wave):
        for name in wave.unfenced.keys() & registers | wave.unfenced.keys() & {None}:
            if (wave.unfenced[name] & wave.mask).any():
                raise KernelError(f"no wgmma.fence after {f'a write to {name}' if name else 'the start'}")
        right, access = _read_operand(wave, read_b(wave), np.arange(column_count))
        reads = [access]
        if a_in_registers:
            left = gather_matrices(wave, read_a, np.float16, A_LAYOUT)
        else:
            first_rows = wave.thread[wave.active_lanes[::WARP]] % WARPGROUP // WARP * 16
            left, access = _read_operand(wave, read_a(wave), first_rows[:, None] + np.arange(16))
            reads.append(access)
        totals = gather_matrices(wave, read_totals, np.float32, layout)
        totals[~wave.select_active(read_scale(wave))[::WARP]] = 0
        accumulate_products(sign * left, np.ascontiguousarray(right.transpose(0, 2, 1)), totals)
        scatter_matrices(wave, writes, totals, layout)
        wave.wgmma_groups.issue(wave, reads, registers)

    return execute


def _execute_fence(wave):
    masks = {name: mask & ~wave.mask for name, mask in wave.unfenced.items()}
    wave.unfenced = {name: mask for name, mask in masks.items() if mask.any()}


@register_decoder("wgmma", f"mma_async fence commit_group wait_group sync aligned {_SHAPES}")
def _decode_wgmma(context):
    context.find_ready_lanes = _find_complete_warpgroups
    if context.has_modifier("mma_async"):
        return _decode_multiply(context)
    if context.has_modifier("wait_group"):
        return lambda wave: wave.wgmma_groups.wait(wave, int(context.operands[0]))
    return _execute_fence if context.has_modifier("fence") else lambda wave: wave.wgmma_groups.commit(wave)


@register_decoder("setmaxnreg", "inc dec sync aligned", "u")
def _decode_setmaxnreg(context):
    """An increase waits until other warps of the block have released enough registers."""
    count = int(context.operands[0])

    def find_ready_lanes(wave, mask):
        ready = _find_complete_warpgroups(wave, mask)
        if context.has_modifier("dec") or wave.launch_registers is None:
            return ready
        requested = np.where(ready, count, wave.launch_registers + wave.register_changes).reshape(
            wave.block_count, -1
        )
        return ready & (requested.mean(axis=1) <= wave.launch_registers).repeat(wave.block_width)

    def execute(wave):
        if wave.launch_registers is not None:
            wave.register_changes[wave.mask] = count - wave.launch_registers

    context.find_ready_lanes = find_ready_lanes
    return execute
