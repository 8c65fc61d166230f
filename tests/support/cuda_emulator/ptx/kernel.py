"""Runs a kernel: binds its parameters, and schedules the lanes of each wave over its basic blocks."""

import re

import numpy as np

from tests.support.cuda_emulator.ptx.async_proxy import AsyncGroups
from tests.support.cuda_emulator.ptx.faults import BarrierError, KernelError
from tests.support.cuda_emulator.ptx.flow import decode_program
from tests.support.cuda_emulator.ptx.fusion import fuse_multiply_adds
from tests.support.cuda_emulator.ptx.lowering import lower_instructions
from tests.support.cuda_emulator.ptx.memory import (
    Memory,
    assign_addresses,
    make_array_region,
    make_static_region,
)
from tests.support.cuda_emulator.ptx.parser import parse_module
from tests.support.cuda_emulator.ptx.races import VectorClocks
from tests.support.cuda_emulator.ptx.wave import Wave

# Enough to hide the cost of a NumPy call, and few enough that the registers stay in cache.
LANES_PER_WAVE = 16384
# Where compiled Python records a `raise` or a failed `assert`. A GPU would ignore it.
_ERROR_FLAG = "__numba_cuda_mlir_error_code"


class Kernel:
    """The one entry point of a PTX module, decoded."""

    def __init__(self, ptx):
        program = parse_module(ptx)
        lower_instructions(program)
        fuse_multiply_adds(program)
        self._has_partial_barriers = any("arrive" in instruction.modifiers for instruction in program.code)
        self.parameters = program.parameters
        launch_bounds = re.search(r"\.(?:max|req)ntid\s+(\d+)", ptx)
        self.max_threads = int(launch_bounds[1]) if launch_bounds else None
        self._variables = list(program.variables.values())
        self._addresses = assign_addresses(self._variables)
        self._entry = decode_program(program, self._addresses)

    def run(
        self, block_count, thread_count, *args, traffic=None, dynamic_shared_bytes=0, register_count=None
    ):
        """Each argument is one parameter: a NumPy scalar, or a contiguous array for a pointer to it.

        The accesses to memory are added to `traffic`, if given. `register_count` is what each thread starts
        with, which limits `setmaxnreg`.
        """
        parameters, regions = self._bind_arguments(args)
        statics = [v for v in self._variables if v.space in ("global", "const")]
        regions += [make_static_region(v, self._addresses[v.name]) for v in statics]
        blocks_per_wave = max(1, LANES_PER_WAVE // thread_count)
        for first_block in reversed(
            range(0, block_count, blocks_per_wave)
        ):  # CUDA guarantees no order of blocks
            wave = Wave(
                first_block, min(blocks_per_wave, block_count - first_block), block_count, thread_count
            )
            wave.parameters, wave.traffic = parameters, traffic
            wave.launch_registers = register_count
            wave.registers["%dynamic_smem_size"] = np.array([dynamic_shared_bytes], np.uint32)
            wave.bulk_stores, wave.wgmma_groups = AsyncGroups(wave.lane_count), AsyncGroups(wave.lane_count)
            barriers = VectorClocks(wave.lane_count, wave.block_width, self._has_partial_barriers)
            wave.memory = Memory(
                wave, regions, self._variables, self._addresses, dynamic_shared_bytes, barriers
            )
            with np.errstate(all="ignore"):
                _run_wave(wave, self._entry)
            if wave.bulk_stores.pending or any(mbarrier.copies for mbarrier in wave.mbarriers.values()):
                raise KernelError("a block exited while a bulk copy was using its shared memory")
        if any(region.name == _ERROR_FLAG and region.storage.any() for region in regions):
            raise KernelError("the kernel raised an exception")

    def _bind_arguments(self, args):
        if len(args) != len(self.parameters):
            raise TypeError(f"the kernel has {len(self.parameters)} parameters but was given {len(args)}")
        values, regions = {}, {}
        for parameter, arg in zip(self.parameters, args, strict=True):
            value = arg
            if isinstance(arg, np.ndarray):
                if not arg.flags.c_contiguous:
                    raise ValueError("a pointer must be to a contiguous array")
                if id(arg) not in regions:
                    name = f"array {len(regions)} ({arg.dtype}, shape {arg.shape})"
                    regions[id(arg)] = make_array_region(len(regions), name, arg)
                value = np.uint64(regions[id(arg)].start)
            if value.nbytes != parameter.size:
                raise TypeError(f"{parameter.name} has {parameter.size} bytes but was given {value!r}")
            values[parameter.name] = value.tobytes()
        return values, list(regions.values())


def _run_wave(wave, entry):
    waiting = {entry: wave.launched_mask}  # basic block -> the lanes at its start
    while waiting:
        block, mask = _pop_ready_block(wave, waiting)
        preserved_bits = 0
        for other in waiting:
            preserved_bits |= other.live
        wave.activate_lanes(mask, preserved_bits)
        for step, text in block.steps:
            try:
                step(wave)
            except KernelError as error:
                error.add_note(f"at `{text}`")
                raise
        for successor, lanes in _split_lanes(wave, block, mask):
            if successor is not None:
                waiting[successor] = waiting[successor] | lanes if successor in waiting else lanes


def _pop_ready_block(wave, waiting):
    """Remove and return the earliest block that some lanes can run, and those lanes."""
    for block in sorted(waiting, key=lambda block: block.rank):
        mask = waiting[block]
        ready = block.find_ready_lanes(wave, mask) if block.find_ready_lanes else mask
        if ready is mask or np.array_equal(ready, mask):
            return block, waiting.pop(block)
        if ready.any():
            waiting[block] = mask & ~ready
            return block, ready
    blocked = (
        f"{wave.describe_lane(mask.argmax())} at `{block.steps[0][1]}`" for block, mask in waiting.items()
    )
    raise BarrierError(
        f"deadlock, waiting for threads that have exited or wait elsewhere: {', '.join(blocked)}"
    )


def _split_lanes(wave, block, mask):
    if block.condition is None:
        return [(block.next, mask)]
    condition = block.condition(wave)
    if len(condition) == 1:
        return [(block.taken if condition[0] else block.next, mask)]
    taken = mask & condition
    count = np.count_nonzero(taken)
    if count in (0, np.count_nonzero(mask)):
        return [(block.taken if count else block.next, mask)]
    return [(block.taken, taken), (block.next, mask & ~condition)]
