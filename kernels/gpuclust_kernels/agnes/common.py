"""Constants and helpers shared by the AGNES kernels."""

import numpy as np

from gpuclust_kernels.distances.exact import MAX_POWER_SUM
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable

NONE = -1
LOW_31 = 2**31 - 1

# (D + e)**2 <= (1 + 1 / SLACK) D**2 + (1 + SLACK) e**2 bounds a squared distance without a square root.
SLACK = 1024


def get_max_key(dtype: type) -> float:
    """The largest key that cannot have overflowed in `dtype`."""
    return 1e38 if dtype is np.float32 else MAX_POWER_SUM


@portable
def load_int(array: Array, i: int) -> int:
    """``array[i]`` as an int64, without the wrap-around check for a negative index."""
    return int(np.int64(array[np.uint64(i)]))


@portable
def get_lane_bit(position: int) -> int:
    """The one-bit lane mask of `position` within its group."""
    return 1 << (position & (LANES - 1))


@portable
def hash_index(value: int) -> int:
    """A permutation of the integers below 2**31, applied to the low 31 bits of `value`."""
    value = ((value & LOW_31) * 0x5BD1E995) & LOW_31
    value = ((value ^ (value >> 15)) * 0x2C1B3C6D) & LOW_31
    return value ^ (value >> 14)
