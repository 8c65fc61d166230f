"""`cp.async.bulk` between global and shared memory, in one dimension.

A destination in shared memory is poisoned from the copy's start until a thread waits for its mbarrier.
"""

import functools

import numpy as np

from tests.support.cuda_emulator.ptx.async_proxy import locate_chunks
from tests.support.cuda_emulator.ptx.decoding import U32, U64
from tests.support.cuda_emulator.ptx.faults import MemoryAccessError, make_poison_bytes
from tests.support.cuda_emulator.ptx.mbarriers import get_mbarrier, locate_mbarriers
from tests.support.cuda_emulator.ptx.races import ATOMIC, CHUNK_BYTES
from tests.support.cuda_emulator.ptx.transfers import make_address_reader
from tests.support.cuda_emulator.ptx.wave import WARP


def _locate_range(context, address, size, space):
    """A function of the wave and a lane that gives the chunks of that lane's range."""
    read_address, read_size = make_address_reader(context, address), context.make_reader(size, U32)

    def locate(wave, lane):
        start, byte_count = (
            int(np.broadcast_to(read(wave), wave.lane_count)[lane]) for read in (read_address, read_size)
        )
        if byte_count == 0 or byte_count % CHUNK_BYTES:
            raise MemoryAccessError(f"{wave.describe_lane(lane)} made a bulk access of {byte_count} bytes")
        addresses = np.arange(start, start + byte_count, CHUNK_BYTES)
        return locate_chunks(wave, np.full(len(addresses), lane), addresses, space)

    return locate


def _write_shared(wave, target, words):
    target.region.history.record_bulk_write(wave, target.lanes, target.chunks, words)
    target.storage[target.chunks] = words


def _land_copy(wave, target, words):
    _write_shared(wave, target, words)
    return words.nbytes, wave.memory.barriers.release([target.lanes[0] // WARP])


def _decode_load(context):
    destination, source, size, mbarrier = context.operands
    locate_target, locate_source = (
        _locate_range(context, destination, size, "shared"),
        _locate_range(context, source, size, "global"),
    )
    locate_mbarrier = locate_mbarriers(context, mbarrier, ATOMIC)

    def execute(wave):
        for key, indices in locate_mbarrier(wave, wave.active_lanes):
            for lane in wave.active_lanes[indices]:
                origin, target = locate_source(wave, lane), locate_target(wave, lane)
                words = origin.storage[origin.chunks]
                _write_shared(wave, target, make_poison_bytes(words.nbytes).view(U64).reshape(-1, 2))
                get_mbarrier(wave, key).copies.append(functools.partial(_land_copy, wave, target, words))

    return execute


def _decode_store(context):
    destination, source, size = context.operands
    locate_target, locate_source = (
        _locate_range(context, destination, size, "global"),
        _locate_range(context, source, size, "shared"),
    )

    def execute(wave):
        reads = [locate_source(wave, lane) for lane in wave.active_lanes]
        for lane, origin in zip(wave.active_lanes, reads, strict=True):
            target = locate_target(wave, lane)
            target.storage[target.chunks] = origin.read_shared(wave)
        wave.bulk_stores.issue(wave, reads)

    return execute


def _decode_prefetch(context):
    """A prefetch only has its range checked."""
    locate = _locate_range(context, *context.operands, None)

    def execute(wave):
        for lane in wave.active_lanes:
            locate(wave, lane)

    return execute


def decode_bulk_copy(context):
    if context.has_modifier("commit_group"):
        return lambda wave: wave.bulk_stores.commit(wave)
    if context.has_modifier("wait_group"):
        return lambda wave: wave.bulk_stores.wait(wave, int(context.operands[0]))
    if context.has_modifier("prefetch"):
        return _decode_prefetch(context)
    return _decode_store(context) if context.has_modifier("bulk_group") else _decode_load(context)
