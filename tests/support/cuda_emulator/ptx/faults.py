"""Kernel faults, and the poison value that exposes a read of uninitialized memory."""

import numpy as np

# NaN as a float32 or float64, and far out of range as an index.
_POISON_WORD = 0x7FFB7FA5


class KernelError(Exception):
    """A kernel did something that fails or is undefined on a GPU."""


class MemoryAccessError(KernelError):
    """An access was out of bounds, misaligned or in the wrong state space."""


class RaceError(KernelError):
    """Two threads used the same shared memory with no barrier between them."""


class BarrierError(KernelError):
    """A barrier, shuffle or vote waits for a thread that never arrives."""


def make_poison_bytes(nbytes):
    return np.full(-(-nbytes // 4), _POISON_WORD, np.uint32).view(np.uint8)[:nbytes]
