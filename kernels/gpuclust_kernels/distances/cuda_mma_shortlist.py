"""A reduction over the tensor tile that lists, for each row, the few other points that reach its
threshold."""

import math

import numpy as np

from gpuclust_kernels.distances.cuda_mma_scan import (
    ROWS_PER_THREAD,
    get_max_similarity,
    get_row_in_block,
    get_threshold_mask,
)
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.lanes import count_bits, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array

SHORTLIST_SIZE = 16  # entries for a row: its others, and in the last their number


@device_function
def append_candidates(scores: Array, j: int, first_row: int, thresholds: Array, shortlists: Array) -> None:
    for r in range(ROWS_PER_THREAD):
        if get_max_similarity(scores, r) >= thresholds[r]:
            mask, row = get_threshold_mask(scores, r, thresholds[r]), first_row + get_row_in_block(r)
            slot = np.int64(
                cuda.atomic.add(shortlists, (row, SHORTLIST_SIZE - 1), np.int32(count_bits(mask)))
            )
            while mask != 0 and slot < SHORTLIST_SIZE - 1:
                shortlists[np.uint64(row), np.uint64(slot)] = j + find_lowest_bit(mask)
                mask, slot = mask & (mask - 1), slot + 1
            if mask != 0:
                thresholds[r] = math.inf
