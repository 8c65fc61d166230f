"""Finds how much device memory CuPy's current allocator can provide."""

from types import ModuleType

TRIAL_SIZE_RATIO = 0.8  # of each trial allocation to the one before
MIN_TRIAL_FRACTION = 1 / 256  # of the device's memory; a smaller block is not worth more failed trials


def measure_free_bytes(cupy: ModuleType) -> int:
    """The driver's free memory, plus what the allocator's pool holds and does not use."""
    pool, allocate = cupy.get_default_memory_pool(), cupy.cuda.get_allocator()
    free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
    if getattr(allocate, "__self__", allocate) is pool:
        free_bytes += pool.free_bytes()
        return int(min(free_bytes, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free_bytes)
    # RMM's pools do not report their free bytes. A block larger than the driver's free memory can only come
    # from the pool, so trying such sizes finds one without growing the pool.
    size = total_bytes
    while (size := int(size * TRIAL_SIZE_RATIO)) > max(free_bytes, total_bytes * MIN_TRIAL_FRACTION):
        try:
            _block = allocate(size)
        except (MemoryError, RuntimeError):  # PyTorch's allocator raises the latter
            continue
        return int(min(size + cupy.cuda.runtime.memGetInfo()[0], total_bytes))
    return int(free_bytes)
