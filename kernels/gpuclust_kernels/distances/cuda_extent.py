"""The range of magnitudes in an array, in one pass and with no temporary of its size."""

import numpy as np

from gpuclust_kernels.distances.cuda_tile import THREADS
from gpuclust_kernels.runtime.cuda.compiler import cuda
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.lanes import ALL_LANES
from gpuclust_kernels.runtime.primitives import Array, Number

_WORDS_PER_THREAD = 8  # at least, so that a small array takes few atomics


def _scan_magnitudes(words: Array, magnitude_mask: int, extrema: Array) -> None:
    """Threads stride over `words`. Magnitudes order as their bits do, with NaN highest; subtracting 1 makes a
    zero wrap around to the maximum.
    """
    low, high = magnitude_mask, 0
    for index in range(cuda.grid(1), words.shape[0], cuda.gridsize(1)):
        word: Number = np.int64(words[np.uint64(index)]) & magnitude_mask
        low, high = min(low, (word - 1) & magnitude_mask), max(high, word)
    for level in range(5):
        low = min(low, cuda.shfl_xor_sync(ALL_LANES, low, 1 << level))
        high = max(high, cuda.shfl_xor_sync(ALL_LANES, high, 1 << level))
    if cuda.threadIdx.x % 32 == 0:
        cuda.atomic.min(extrema, 0, low)
        cuda.atomic.max(extrema, 1, high)


def compute_magnitude_range(words: Array) -> tuple[int, int]:
    """For floats viewed as integers: the smallest nonzero magnitude less 1, and the largest."""
    import cupy

    magnitude_mask = int(np.iinfo(words.dtype).max)
    extrema = cupy.asarray(np.array([magnitude_mask, 0], np.int64))
    launch_kernel(
        _scan_magnitudes,
        get_grid_stride_blocks(words.size, THREADS * _WORDS_PER_THREAD),
        THREADS,
        words.reshape(-1),
        magnitude_mask,
        extrema,
    )
    low, high = extrema.get().tolist()
    return low, high
