"""`mbarrier` objects in shared memory.

`try_wait` blocks until its phase is complete, as the PTX ISA allows. A loop around it therefore never spins,
and a phase that cannot complete is reported as a deadlock.
"""

import numpy as np

from tests.support.cuda_emulator.ptx.decoding import U32, U64, register_decoder
from tests.support.cuda_emulator.ptx.faults import BarrierError
from tests.support.cuda_emulator.ptx.races import ATOMIC, WRITE
from tests.support.cuda_emulator.ptx.transfers import make_address_reader
from tests.support.cuda_emulator.ptx.wave import WARP

MAX_COUNT = 2**20 - 1  # of arrivals, and of bytes in flight


class MBarrier:
    def __init__(self, expected_count):
        if not 1 <= expected_count <= MAX_COUNT:
            raise BarrierError(f"mbarrier.init with a count of {expected_count}")
        self.expected_count = self.pending_count = expected_count
        self.phase = self.pending_bytes = 0
        self.clock = self.completed_clock = 0  # vector clocks of all arrivals, and as of the last whole phase
        self.copies = []  # functions that each land one bulk copy and return its byte count and clock

    def update(self, arrival_count, byte_count, clock):
        self.pending_count -= arrival_count
        self.pending_bytes += byte_count
        if self.pending_count < 0 or abs(self.pending_bytes) > MAX_COUNT:
            raise BarrierError(
                f"mbarrier has {self.pending_count} pending arrivals and {self.pending_bytes} pending bytes"
            )
        self.clock = np.maximum(self.clock, clock)
        if self.pending_count == self.pending_bytes == 0:
            self.phase, self.pending_count = self.phase + 1, self.expected_count
            self.completed_clock = self.clock

    def poll(self, parity):
        """Whether the phase of this parity is complete. Copies land only when nothing else is awaited."""
        while self.phase % 2 == parity and self.pending_count == 0 and self.copies:
            byte_count, clock = self.copies.pop(0)()
            self.update(0, -byte_count, clock)
        return self.phase % 2 != parity


def locate_mbarriers(context, address, kind=None):
    """A function of the wave and lanes that yields each mbarrier's key and the indices of its lanes.

    The access is recorded for the race detector if `kind` is given.
    """
    read_address = make_address_reader(context, address)

    def locate(wave, lanes):
        addresses = np.broadcast_to(read_address(wave), wave.lane_count)[lanes]
        for region, selection, offsets in wave.memory.locate_access(wave, lanes, addresses, 8, "shared"):
            if kind is not None:
                region.history.record_access(
                    wave, kind, lanes[selection], offsets >> 3, 8, np.zeros(len(offsets), U64)
                )
            indices = np.arange(len(lanes))[selection]
            for offset in np.unique(offsets).tolist():
                yield (region.name, offset), indices[offsets == offset]

    return locate


def get_mbarrier(wave, key):
    if key not in wave.mbarriers:
        raise BarrierError(f"an mbarrier in {key[0]} is used before mbarrier.init")
    return wave.mbarriers[key]


def _decode_init(context):
    locate = locate_mbarriers(context, context.operands[0], WRITE)
    read_count = context.make_reader(context.operands[1], U32) if context.has_modifier("init") else None

    def execute(wave):
        for key, indices in locate(wave, wave.active_lanes):
            if read_count:
                wave.mbarriers[key] = MBarrier(int(wave.select_active(read_count(wave))[indices[0]]))
            else:
                wave.mbarriers.pop(key, None)

    return execute


def _decode_arrive(context):
    """The state that `arrive` returns is opaque: here it is the phase."""
    target, address, *amount = (
        context.operands if context.has_modifier("arrive") else ("_", *context.operands)
    )
    locate, write = locate_mbarriers(context, address, ATOMIC), context.make_writer(target)
    read_amount = context.make_reader(amount[0] if amount else "1", U32)

    def execute(wave):
        amounts, phases = wave.select_active(read_amount(wave)), np.empty(len(wave.active_lanes), U64)
        for key, indices in locate(wave, wave.active_lanes):
            mbarrier, total = get_mbarrier(wave, key), int(amounts[indices].sum())
            phases[indices] = mbarrier.phase
            if not context.has_modifier("arrive"):
                mbarrier.update(0, total, 0)
                continue
            clock = wave.memory.barriers.release(np.unique(wave.active_lanes[indices] // WARP))
            mbarrier.update(
                *((len(indices), total) if context.has_modifier("expect_tx") else (total, 0)), clock
            )
        write(wave, wave.scatter_active(phases))

    return execute


def _decode_try_wait(context):
    target, address, phase = context.operands[:3]  # a fourth operand is only a time limit
    write, read_phase = (
        context.make_writer(target),
        context.make_reader(phase, U32 if context.has_modifier("parity") else U64),
    )
    locate, locate_and_record = locate_mbarriers(context, address), locate_mbarriers(context, address, ATOMIC)

    def find_ready_lanes(wave, mask):
        lanes, ready = np.flatnonzero(mask), np.zeros(wave.lane_count, bool)
        parities = np.broadcast_to(read_phase(wave), wave.lane_count)[lanes] % 2
        for key, indices in locate(wave, lanes):
            for parity in np.unique(parities[indices]).tolist():
                if key in wave.mbarriers and wave.mbarriers[key].poll(parity):
                    ready[lanes[indices[parities[indices] == parity]]] = True
        return ready

    def execute(wave):
        for key, indices in locate_and_record(wave, wave.active_lanes):
            warps = np.unique(wave.active_lanes[indices] // WARP)
            wave.memory.barriers.acquire(warps, wave.mbarriers[key].completed_clock)
        write(wave, np.ones(1, bool))

    context.find_ready_lanes = find_ready_lanes
    return execute


@register_decoder(
    "mbarrier", "init inval arrive expect_tx try_wait parity shared release acquire cta cluster", "u"
)
def _decode_mbarrier(context):
    if context.has_modifier("init") or context.has_modifier("inval"):
        return _decode_init(context)
    return _decode_try_wait(context) if context.has_modifier("try_wait") else _decode_arrive(context)
