"""Moves rows between the exact cluster sums. The additions are exact, so their order is harmless.

A block lists its rows that changed cluster in shared memory. A team of threads then takes one of them at a
time, so that its loads and its atomic additions cover whole sectors.
"""

from typing import Any

import numpy as np

from gpuclust_kernels.centroids.cuda_iteration import is_stopped
from gpuclust_kernels.centroids.sums import SumTerms, get_row_factor
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import MAX_GRID_STRIDE_BLOCKS, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import reserve_shared_slot
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused
from gpuclust_kernels.runtime.rounding import round_to_multiple

THREADS = 256
MAX_BLOCK_ROWS = 1024
MOVE_WORDS = 3 * MAX_BLOCK_ROWS + 1  # for each move its row, source and target; then their number
# Atomic additions to one sector queue up, so there are copies of the sums until a limb has this many entries.
_MIN_ENTRIES, _MAX_COPIES = 8192, 32
_SECTOR_ENTRIES = 4


@device_function
def move_block_rows(
    terms: Any,
    limbs: tuple,
    labels: Array,
    counted: Array,
    first: int,
    row_count: int,
    moves: Array,
    sums: Array,
) -> None:
    """`move_rows` for `row_count` rows from `first`. The whole block calls; `moves` is shared scratch.

    `terms` has the first three fields of `SumTerms` and `limbs` the other two, which may differ by block.
    """
    thread, width, (unit, rounding_constants) = int(cuda.threadIdx.x), terms.X.shape[1], limbs
    if thread == 0:
        moves[MOVE_WORDS - 1] = 0
    cuda.syncthreads()
    for start in range(0, row_count, THREADS):
        i = np.uint64(first + min(start + thread, row_count - 1))
        source, target = counted[i], labels[i]
        has_moved = (start + thread < row_count) & (source != target)
        slot = np.uint64(3 * reserve_shared_slot(moves, MOVE_WORDS - 1, has_moved))
        if has_moved:
            counted[i] = target
            moves[slot], moves[slot + np.uint64(1)], moves[slot + np.uint64(2)] = (
                start + thread,
                source,
                target,
            )
    cuda.syncthreads()
    shift = 2 if width < 4 else 3 if width < 16 else 5  # the logarithm of a team's size
    copy = np.uint64(np.uint32(first // MAX_BLOCK_ROWS) % np.uint32(sums.shape[0]))
    for move in range(thread >> shift, moves[MOVE_WORDS - 1], THREADS >> shift):
        row = first + moves[np.uint64(3 * move)]
        source, target = moves[np.uint64(3 * move + 1)], moves[np.uint64(3 * move + 2)]
        factor = get_row_factor(terms, row)
        for column in range(thread & ((1 << shift) - 1), width + 1, 1 << shift):
            value = np.float64(terms.X[np.uint64(row), np.uint64(column)]) if column < width else unit
            rest, limb = multiply_unfused(value, factor), 0
            while rest != 0.0 and limb < sums.shape[2]:
                part = round_to_multiple(rest, rounding_constants[np.uint64(limb)])
                cuda.atomic.add(sums, (copy, np.uint64(target), np.uint64(limb), np.uint64(column)), part)
                if source >= 0:
                    cuda.atomic.add(
                        sums, (copy, np.uint64(source), np.uint64(limb), np.uint64(column)), -part
                    )
                rest, limb = rest - part, limb + 1


def _move_changed_rows(
    terms: SumTerms, labels: Array, counted: Array, block_rows: int, sums: Array, status: Array
) -> None:
    """A block takes `block_rows` rows."""
    moves, first = cuda.shared.array(MOVE_WORDS, np.int32), cuda.blockIdx.x * block_rows
    if not is_stopped(status):
        limbs, row_count = (terms.unit, terms.rounding_constants), min(block_rows, labels.shape[0] - first)
        move_block_rows(terms, limbs, labels, counted, first, row_count, moves, sums)


def count_block_rows(row_count: int) -> int:
    """A power of two up to MAX_BLOCK_ROWS, small enough that the blocks fill the GPU."""
    return min(max(1 << (row_count // MAX_GRID_STRIDE_BLOCKS).bit_length(), THREADS // 2), MAX_BLOCK_ROWS)


def move_rows(
    terms: SumTerms, labels: Array, counted: Array, sums: Array, status: Array | None = None
) -> None:
    """Move each row from the cluster where it is `counted` (-1 for none) to the one in `labels`.

    Does nothing if the iteration with this `status` has stopped.
    """
    block_rows, status = count_block_rows(len(labels)), labels[:0] if status is None else status
    launch_kernel(
        _move_changed_rows,
        -(-len(labels) // block_rows),
        THREADS,
        terms,
        labels,
        counted,
        block_rows,
        sums,
        status,
    )


def get_padded_width(width: int) -> int:
    return -(-width // _SECTOR_ENTRIES) * _SECTOR_ENTRIES


def allocate_sums(max_copies: int, shape: tuple[int, ...]) -> Array:
    import cupy

    copy_count = max(1, min(max_copies, _MIN_ENTRIES // (shape[0] * shape[2]), _MAX_COPIES))
    return cupy.zeros((copy_count, *shape))
