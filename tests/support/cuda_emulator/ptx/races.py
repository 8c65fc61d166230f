"""Finds shared-memory accesses that lack a barrier between them, whatever order they ran in."""

import numba
import numpy as np

from tests.support.cuda_emulator.ptx.faults import RaceError
from tests.support.cuda_emulator.ptx.wave import WARP

READ, WRITE, ATOMIC = range(3)
CHUNK_BYTES = 16  # the unit in which bulk copies and wgmma access memory
_VERBS = ("read", "wrote", "atomically updated")

# A record names one lane, or several lanes of warp w as -2 - w, or lanes of several warps.
_SEVERAL_WARPS = -1


class VectorClocks:
    """A vector clock for each warp.

    An access by the warp at index i of a block happens before those that `warp` of the same block makes from
    now on if its time is below ``clocks[warp, i]``. `is_partial` says whether the kernel has barriers that
    order only some of a block's warps.
    """

    def __init__(self, lanes, block_width, is_partial):
        self.now, self.is_partial, self.warps_per_block = 1, is_partial, block_width // WARP
        self.clocks = np.ones((lanes // WARP, self.warps_per_block), np.int32)
        self.proxy_fence_times = np.zeros(lanes // WARP, np.int32)

    def record_barrier(self, mask, whole_block):
        self.now += 1
        warps = np.flatnonzero(mask.reshape(-1, WARP).any(axis=1))
        self.clocks[warps, slice(None) if whole_block else warps % self.warps_per_block] = self.now

    def release(self, warps):
        """Return a clock that follows every access so far of `warps`, which are in one block."""
        self.now += 1
        clock = self.clocks[warps].max(axis=0)
        clock[np.asarray(warps) % self.warps_per_block] = self.now
        return clock

    def acquire(self, warps, clock):
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)

    def fence_proxy(self, warps):
        self.now += 1
        self.proxy_fence_times[warps] = self.now


class AccessHistory:
    """The lane and time of the last read, write and atomic update of each cell of one shared array.

    A cell is as large as the smallest access so far.
    """

    def __init__(self, name, nbytes, barriers):
        self.name, self.barriers = name, barriers
        self.cell_size = 8
        self.records = np.zeros((nbytes // self.cell_size, 3, 2), np.int32)
        self.values = np.zeros(len(self.records), np.uint64)
        # For a record of several warps, each warp's time. Only partial barriers can tell them apart.
        self.warp_times = np.zeros(
            (len(self.records), 3, barriers.warps_per_block * barriers.is_partial), "i4"
        )
        self.bulk_write_times = np.zeros(nbytes // CHUNK_BYTES, np.int32)

    def record_access(self, wave, kind, lanes, index, size, values=None):
        """Record accesses to the elements `index`, of `size` bytes each."""
        if size < self.cell_size:
            self.records, self.values, self.warp_times = (
                array.repeat(self.cell_size // size, axis=0)
                for array in (self.records, self.values, self.warp_times)
            )
            self.cell_size = size
        bits = self.values if values is None else values.view(f"u{size}").astype(np.uint64)
        state, cells = (self.records, self.values, self.warp_times), size // self.cell_size
        lane, earlier_kind, other = _record_and_find_race(
            *state, kind, lanes, index, cells, bits, self.barriers.now, self.barriers.clocks
        )
        if lane >= 0:
            raise RaceError(
                f"{wave.describe_lane(lane)} {_VERBS[kind]} an element of {self.name} that "
                f"{wave.describe_lane(other) if other >= 0 else 'other threads'} {_VERBS[earlier_kind]} "
                "with no barrier between them"
            )

    def record_bulk_write(self, wave, lanes, chunks, words):
        """Record writes through the async proxy. `words` has two uint64 for each of `chunks`."""
        self.record_access(
            wave, WRITE, lanes.repeat(2), (2 * chunks[:, None] + np.arange(2)).ravel(), 8, words.ravel()
        )
        self.bulk_write_times[chunks] = self.barriers.now
        self.barriers.now += 1

    def check_proxy_fence(self, wave, lanes, chunks):
        """A read through the async proxy needs a fence, by writer or reader, after each ordinary store."""
        writes = self.records.reshape(-1, CHUNK_BYTES // self.cell_size, 3, 2)[chunks, :, WRITE]
        writers, times, fence_times = writes[..., 0], writes[..., 1], self.barriers.proxy_fence_times
        fenced = np.maximum(self.bulk_write_times[chunks] + 1, fence_times[lanes // WARP])
        unfenced = (times >= fenced[:, None]) & (
            times >= fence_times[np.where(writers < 0, -2 - writers, writers // WARP)]
        )
        if unfenced.any():
            lane = lanes[unfenced.any(axis=1).argmax()]
            raise RaceError(
                f"{wave.describe_lane(lane)} read {self.name} through the async proxy "
                "with no fence.proxy.async after the store"
            )


@numba.njit(cache=True, inline="always")
def _get_warp(accessor):
    return accessor // WARP if accessor >= 0 else -2 - accessor


@numba.njit(cache=True)
def _record_and_find_race(records, values, warp_times, kind, lanes, index, cells, bits, now, clocks):
    """Return the first lane in a race with an earlier access, that access's kind and its lane."""
    warp_count, is_partial = clocks.shape[1], warp_times.shape[2] > 0
    warp = first_warp = oldest = -1
    for i in range(len(lanes)):
        lane = lanes[i]
        if lane // WARP != warp:
            warp = lane // WARP
            first_warp, oldest = warp - warp % warp_count, clocks[warp].min()
        for cell in range(index[i] * cells, (index[i] + 1) * cells):
            for earlier_kind in range(3):
                accessor, access_time = records[cell, earlier_kind, 0], records[cell, earlier_kind, 1]
                unordered = accessor != lane and access_time >= oldest
                if unordered and accessor != _SEVERAL_WARPS:
                    unordered = access_time >= clocks[warp, _get_warp(accessor) - first_warp]
                elif unordered and is_partial:
                    unordered = False
                    for other in range(warp_count):
                        unordered |= warp_times[cell, earlier_kind, other] >= clocks[warp, other]
                if earlier_kind == kind:
                    # Threads may all store the same value, as when they set a flag.
                    if unordered and kind == WRITE and values[cell] != bits[i]:
                        return lane, earlier_kind, accessor
                    shared_accessor = -2 - warp if _get_warp(accessor) == warp else _SEVERAL_WARPS
                    if is_partial and unordered and shared_accessor == _SEVERAL_WARPS:
                        if accessor != _SEVERAL_WARPS:
                            warp_times[cell, kind] = 0
                            warp_times[cell, kind, _get_warp(accessor) - first_warp] = access_time
                        warp_times[cell, kind, warp - first_warp] = now
                    records[cell, kind, 0] = shared_accessor if unordered else lane
                    records[cell, kind, 1] = now
                elif unordered:
                    return lane, earlier_kind, accessor
            if kind == WRITE:
                values[cell] = bits[i]
    return -1, 0, 0
