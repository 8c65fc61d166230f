"""Counts a kernel's memory transactions, and the minimum that the same bytes would need."""

from dataclasses import dataclass

import numpy as np

from tests.support.cuda_emulator.ptx.wave import WARP

SECTOR, BANKS, WORD = 32, 32, 4


def _find_distinct_pairs(groups, values):
    """The distinct pairs of a group and a value, as two arrays."""
    return np.divmod(np.unique(groups * 2**40 + values), 2**40)


@dataclass
class Traffic:
    sectors: int = 0  # of 32 bytes in global memory, for each request of each warp
    min_sectors: int = 0
    wavefronts: int = 0  # serialized passes over the banks of shared memory
    bank_conflicts: int = 0  # those of them beyond the first of a request
    atomics: int = 0  # in global memory

    @property
    def coalescing(self):
        """1 if no request could have done with fewer sectors, and down to 1/32."""
        return self.min_sectors / self.sectors

    def record_access(self, region, lanes, offsets, nbytes, atomic):
        if region.space == "global":
            self._record_global(lanes // WARP, offsets + region.start % SECTOR, nbytes)
            self.atomics += len(lanes) * atomic
        elif region.space == "shared":
            self._record_shared(lanes, offsets, nbytes)

    def _record_global(self, warps, offsets, nbytes):
        self.sectors += len(_find_distinct_pairs(warps, offsets // SECTOR)[0])
        requested_bytes = np.bincount(_find_distinct_pairs(warps, offsets)[0]) * nbytes
        self.min_sectors += int((-(-requested_bytes // SECTOR)).sum())

    def _record_shared(self, lanes, offsets, nbytes):
        """Wide accesses go a half or a quarter of a warp at a time. Lanes may share a word."""
        width = max(nbytes, WORD)
        requests, cells = _find_distinct_pairs(lanes // (WARP * WORD // width), offsets // width)
        load = np.zeros((requests.max() + 1, BANKS), int)
        np.add.at(load, (requests, cells * (width // WORD) % BANKS), 1)
        wavefronts = load.max(axis=1)
        self.wavefronts += int(wavefronts.sum())
        self.bank_conflicts += int(wavefronts.sum() - np.count_nonzero(wavefronts))
