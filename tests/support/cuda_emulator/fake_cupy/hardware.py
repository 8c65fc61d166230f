"""The emulated device: its memory, and counters of its operations."""

import weakref
from collections import defaultdict

import numpy as np

from tests.support.cuda_emulator.ptx import Traffic

# CuPy's pool hands out multiples of this.
_POOL_ALIGNMENT = 512


class OutOfMemoryError(MemoryError):
    pass


def get_allocation(array):
    """The array that owns the memory of which `array` is a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_pooled(array):
    """Whether CuPy allocated the memory, and did not get it through `__cuda_array_interface__` or DLPack."""
    return not hasattr(get_allocation(array).base, "owner")


class EmulatedDevice:
    """`memory_size` and `capability` may be set.

    `read_backs` counts the host's waits for a result. `launches` counts the replay of a graph once, and
    `kernel_runs` counts each of its kernels.
    """

    real = False

    def __init__(self):
        self.memory_size, self.capability = 2**30, (9, 0)
        self.traffic = None  # while it is a mapping: kernel's qualified name -> Traffic
        self.history = []  # the kernel's qualified name and the stream, for each kernel run
        self.uploads = []  # the bytes and the stream, for each copy from pinned memory
        self.foreign_releases = []  # see `foreign`
        self.allocator = None  # replaces the default pool's, as RMM's does; only reported
        self.pool_limit = 0  # only reported
        self.launches = self.kernel_runs = self.read_backs = 0
        self.ranges, self.open_ranges = [], []  # the names of NVTX ranges
        self.used_bytes = self.peak_bytes = self.pooled_bytes = 0
        self.assemblies = {}  # kernel's qualified name -> {architecture: Assembly}, for its latest build
        self._allocations = set()

    def count_traffic(self):
        """Start counting memory traffic, which slows the emulator down."""
        self.traffic = defaultdict(Traffic)
        return self.traffic

    def check_free_memory(self, nbytes):
        if self.used_bytes + nbytes > self.memory_size:
            raise OutOfMemoryError(
                f"Out of memory allocating {nbytes:,} bytes (allocated so far: {self.used_bytes:,} bytes)."
            )

    def register_allocation(self, array):
        """Count the allocation of `array` as used until it is freed. Return False if it is not new."""
        array = get_allocation(array)
        if id(array) in self._allocations or not is_pooled(array):
            return False
        nbytes = -(-array.nbytes // _POOL_ALIGNMENT) * _POOL_ALIGNMENT
        self.check_free_memory(nbytes)
        self.used_bytes += nbytes
        self.pooled_bytes = max(0, self.pooled_bytes - nbytes)
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        self._allocations.add(id(array))
        weakref.finalize(array, self._release, id(array), nbytes)
        return True

    def _release(self, key, nbytes):
        self._allocations.remove(key)
        self.used_bytes -= nbytes
        self.pooled_bytes += nbytes

    @property
    def pool_free_bytes(self):
        """Freed memory stays in the pool, where the driver counts it as used."""
        return max(0, min(self.pooled_bytes, self.memory_size - self.used_bytes))


DEVICE = EmulatedDevice()
