"""What wgmma and bulk copies share: reads of shared memory that last until their group is awaited."""

from typing import NamedTuple

import numpy as np

from tests.support.cuda_emulator.ptx.decoding import U64
from tests.support.cuda_emulator.ptx.races import CHUNK_BYTES, READ


class ChunkAccess(NamedTuple):
    """The 16-byte chunks of one region that are accessed, and the lane that accesses each."""

    region: object
    lanes: np.ndarray
    chunks: np.ndarray

    @property
    def storage(self):
        """The region as two uint64 for each chunk."""
        words = self.region.view_as(np.dtype((np.void, CHUNK_BYTES)))
        return words.view(U64).reshape(-1, 2)

    def read_shared(self, wave):
        self.region.history.record_access(wave, READ, self.lanes, self.chunks, CHUNK_BYTES)
        self.region.history.check_proxy_fence(wave, self.lanes, self.chunks)
        return self.storage[self.chunks]


def locate_chunks(wave, lanes, addresses, space):
    """Check the 16-byte accesses of one operation, which must stay within one region."""
    (region, _, offsets), *others = wave.memory.locate_access(wave, lanes, addresses, CHUNK_BYTES, space)
    if others:
        raise NotImplementedError("an asynchronous operation that spans several arrays")
    if wave.traffic is not None and space == "global":
        wave.traffic.record_access(region, lanes, offsets, CHUNK_BYTES, False)
    return ChunkAccess(region, lanes, offsets // CHUNK_BYTES)


class PendingOperation(NamedTuple):
    mask: np.ndarray  # the lanes in which it is still in flight
    groups: np.ndarray  # how many groups each lane had committed before it
    reads: list  # of ChunkAccess
    registers: frozenset


class AsyncGroups:
    """Operations in flight, with the commit and wait that the PTX ISA defines for each thread."""

    def __init__(self, lane_count):
        self.pending, self._committed = [], np.zeros(lane_count, int)

    def issue(self, wave, reads, registers=frozenset()):
        self.pending.append(PendingOperation(wave.mask.copy(), self._committed, reads, registers))

    def commit(self, wave):
        self._committed = self._committed + wave.mask

    def wait(self, wave, max_pending):
        """Complete all but the latest `max_pending` groups. Their reads count as happening now too."""
        for operation in self.pending:
            is_complete = operation.mask & wave.mask & (operation.groups < self._committed - max_pending)
            if is_complete.any():
                operation.mask[is_complete] = False
                for region, lanes, chunks in operation.reads:
                    selection = is_complete[lanes]
                    region.history.record_access(wave, READ, lanes[selection], chunks[selection], CHUNK_BYTES)
        self.pending = [operation for operation in self.pending if operation.mask.any()]
