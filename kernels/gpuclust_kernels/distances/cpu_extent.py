"""The range of magnitudes in an array, in one pass."""

import numpy as np

from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.host import REGISTER_BYTES
from gpuclust_kernels.runtime.cpu.memory import load_partial
from gpuclust_kernels.runtime.cpu.vectors import lane_max, lane_min
from gpuclust_kernels.runtime.primitives import Array

_LANES = REGISTER_BYTES // 4


@kernel
def _scan_magnitudes(start: int, stop: int, words: Array, magnitude_mask: int) -> tuple[int, int]:
    """Reduce ``words[start:stop]``. Magnitudes order as their bits do, and 0 minus 1 wraps to the maximum."""
    high = load_partial(words, start, 0, _LANES, 0)
    low = high + magnitude_mask
    for offset in range(start, stop, _LANES):
        word = load_partial(words, offset, stop - offset, _LANES, 0) & magnitude_mask
        high = max(high, word)
        low = min(low, (word - 1) & magnitude_mask)
    return lane_min(low), lane_max(high)


def compute_magnitude_range(words: np.ndarray) -> tuple[int, int]:
    """For floats viewed as integers, return the minimum nonzero magnitude minus 1, and the maximum."""
    ranges = threads.run_parallel(
        _scan_magnitudes, words.size, words.itemsize / 40, words, np.iinfo(words.dtype).max
    )
    return min(low for low, _ in ranges), max(high for _, high in ranges)
