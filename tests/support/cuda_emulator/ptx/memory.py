"""The address space: each array and variable is a region with a wide unmapped gap around it."""

import bisect

import numpy as np

from tests.support.cuda_emulator.ptx.faults import MemoryAccessError, make_poison_bytes
from tests.support.cuda_emulator.ptx.races import AccessHistory

# Variables lie below 2**32, because shared and local addresses may be held in 32 bits.
_VARIABLE_SPACING = 2**20
_ARRAY_SPACING = 2**44
SHARED_WINDOW = 2**18  # a wgmma descriptor holds a shared address modulo this
# CUDA aligns allocations to this. A view keeps its offset from such a boundary.
_ALLOCATION_ALIGNMENT = 256


def is_dynamic_shared(variable):
    return variable.space == "shared" and variable.size == 0


def assign_addresses(variables):
    """An address for each variable, aligned as declared and no better.

    Shared variables do not overlap modulo `SHARED_WINDOW` either. Dynamic ones all alias, after the others.
    """
    addresses, shared_offset = {}, 0
    dynamic = [variable for variable in variables if is_dynamic_shared(variable)]
    largest_dynamic = sorted(dynamic, key=lambda variable: variable.align)[-1:]
    for index, variable in enumerate([v for v in variables if v not in dynamic] + largest_dynamic):
        offset = variable.align
        if variable.space == "shared":
            offset += -(-shared_offset // (2 * variable.align)) * 2 * variable.align
            shared_offset = offset + variable.size
        addresses[variable.name] = (index + 1) * _VARIABLE_SPACING + offset
    return addresses | {variable.name: addresses[largest_dynamic[0].name] for variable in dynamic}


class Region:
    """`size` bytes at `start`. In shared and local memory, `owner` says which copy each lane sees."""

    def __init__(self, name, space, start, size, storage, owner=None, stride=0):
        self.name, self.space, self.start, self.size = name, space, start, size
        self.storage, self.history = storage, None
        self.lane_offsets = (
            None if owner is None else owner * stride + start % 16
        )  # as aligned as the address
        self._views = {}

    def view_as(self, dtype):
        """The storage as an array whose element i is at the aligned offset in [i, i + 1) * itemsize."""
        if dtype not in self._views:
            skipped = -self.start % dtype.itemsize if self.lane_offsets is None else 0
            count = (len(self.storage) - skipped) // dtype.itemsize
            self._views[dtype] = self.storage[skipped : skipped + count * dtype.itemsize].view(dtype)
        return self._views[dtype]


def make_array_region(index, name, array):
    allocation = array
    while isinstance(allocation.base, np.ndarray):
        allocation = allocation.base
    misalignment = (array.ctypes.data - allocation.ctypes.data) % _ALLOCATION_ALIGNMENT
    start = (index + 1) * _ARRAY_SPACING + misalignment
    return Region(name, "global", start, array.nbytes, array.reshape(-1).view(np.uint8))


def make_static_region(variable, start):
    """A global or constant variable, which all blocks share."""
    storage = np.frombuffer(bytearray(variable.contents.ljust(variable.size, b"\0")), np.uint8)
    return Region(variable.name, variable.space, start, variable.size, storage)


class Memory:
    """What one wave can address: the launch's regions, and its own shared and local variables."""

    def __init__(self, wave, regions, variables, addresses, dynamic_shared_bytes, barriers):
        self.barriers = barriers
        by_address = {
            addresses[v.name]: v._replace(size=dynamic_shared_bytes) if is_dynamic_shared(v) else v
            for v in variables
            if v.space in ("shared", "local")
        }
        wave_regions = [
            self._allocate_variable(wave, variable, start) for start, variable in by_address.items()
        ]
        self.regions = sorted([*regions, *wave_regions], key=lambda region: region.start)
        self._starts = [region.start for region in self.regions]

    def _allocate_variable(self, wave, variable, start):
        shared = variable.space == "shared"
        owner, copy_count = (wave.block, wave.block_count) if shared else (wave.lane, wave.lane_count)
        stride = -(-variable.size // 16) * 16 + 16
        storage = make_poison_bytes(copy_count * stride)
        region = Region(variable.name, variable.space, start, variable.size, storage, owner, stride)
        if shared:
            region.history = AccessHistory(variable.name, len(storage), self.barriers)
        return region

    def find_shared_window(self, offset):
        """What to add to `offset`, a shared address modulo `SHARED_WINDOW`, to get the full address."""
        for region in self.regions:
            if region.space == "shared" and 0 <= offset - region.start % SHARED_WINDOW < region.size:
                return region.start - region.start % SHARED_WINDOW
        raise MemoryAccessError(f"a matrix descriptor starts out of bounds, at shared address {offset}")

    def _find_nearest_region(self, address):
        after = bisect.bisect(self._starts, address)
        if after and address < self._starts[after - 1] + self.regions[after - 1].size:
            return self.regions[after - 1]
        nearby = self.regions[max(after - 1, 0) : after + 1]
        return min(nearby, key=lambda r: max(r.start - address, address - r.start - r.size), default=None)

    def locate_access(self, wave, lanes, addresses, nbytes, space):
        """Check an access of `nbytes` by each of `lanes`, and split it by region.

        Yields each region, which of the lanes go there, and their offsets into its storage.
        """
        low, high = int(addresses.min()), int(addresses.max())
        region = self._find_nearest_region(low)
        if region is None or not region.start <= low <= region.start + region.size - nbytes:
            raise self._make_bounds_error(wave, lanes[addresses.argmin()], low, nbytes)
        last = region.start + region.size - nbytes
        if high > last:
            for part in np.flatnonzero(addresses <= last), np.flatnonzero(addresses > last):
                for part_region, selection, offsets in self.locate_access(
                    wave, lanes[part], addresses[part], nbytes, space
                ):
                    yield part_region, part[selection], offsets
            return
        if space not in (None, region.space):
            raise MemoryAccessError(f"{space} access to {region.name}, which is in {region.space} memory")
        if np.bitwise_or.reduce(addresses) % nbytes:
            lane = lanes[(addresses % nbytes).argmax()]
            raise MemoryAccessError(f"{wave.describe_lane(lane)} made a misaligned access to {region.name}")
        offsets = addresses - region.start
        if region.lane_offsets is not None:
            is_every_lane = len(lanes) == wave.lane_count and lanes is wave.active_lanes
            offsets = offsets + (region.lane_offsets if is_every_lane else region.lane_offsets[lanes])
        yield region, slice(None), offsets

    def _make_bounds_error(self, wave, lane, address, nbytes):
        region = self._find_nearest_region(address)
        location = f"address {address}"
        if region is not None:
            location = f"offset {address - region.start} of {region.name}, which has {region.size} bytes"
        return MemoryAccessError(
            f"{wave.describe_lane(lane)} went out of bounds: {nbytes} bytes at {location}"
        )
