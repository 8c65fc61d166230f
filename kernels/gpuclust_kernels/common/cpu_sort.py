"""Sorts rows by label or by key, so that a panel or a leaf holds similar rows."""

import numpy as np

from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.memory import empty_aligned, get_item, set_item
from gpuclust_kernels.runtime.primitives import Array

# Rows are sorted only within blocks, which run in parallel and fit a cache.
ROWS_PER_CENTER, MIN_BLOCK_ROWS = 512, 2**15


@kernel
def _sort_blocks(
    start: int, stop: int, block_size: int, labels: Array, center_order: Array, order: Array, ends: Array
) -> None:
    """Counting sort of each block in ``range(start, stop)``. `ends` (n_centers,) is scratch space."""
    for first in range(start, stop, block_size):
        for j in range(len(ends)):
            set_item(ends, j, 0)
        for i in range(first, min(first + block_size, stop)):
            set_item(ends, get_item(labels, i), get_item(ends, get_item(labels, i)) + 1)
        end = first
        for j in center_order:
            count = get_item(ends, j)
            set_item(ends, j, end)
            end += count
        for i in range(first, min(first + block_size, stop)):
            position = get_item(ends, get_item(labels, i))
            set_item(order, position, i)
            set_item(ends, get_item(labels, i), position + 1)


def sort_by_label(labels: np.ndarray, center_order: np.ndarray) -> np.ndarray:
    """Return the row indices, sorted within each block by their label's position in `center_order`."""
    order = np.empty(len(labels), np.int64)
    block_size = max(MIN_BLOCK_ROWS, ROWS_PER_CENTER * len(center_order))
    args = block_size, labels, center_order, order
    threads.run_parallel(
        _sort_blocks,
        len(labels),
        2,
        *args,
        scratch=lambda: (empty_aligned(len(center_order), np.int64),),
        multiple=block_size,
    )
    return order


def sort_runs(keys: np.ndarray, run_size: int, part_size: int) -> None:
    """Partition each run of `run_size` keys in place into ascending parts of `part_size` keys."""

    def sort_range(start: int, stop: int) -> None:
        full_stop = stop - (stop - start) % run_size
        for runs in (keys[start:full_stop].reshape(-1, run_size), keys[None, full_stop:stop]):
            if run_size > 2 * part_size:
                runs.sort()
            elif runs.shape[1] > part_size:
                runs.partition(part_size)

    threads.run_parallel(sort_range, len(keys), 3, multiple=run_size)
