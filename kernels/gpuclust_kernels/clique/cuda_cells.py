"""CUDA primitives for `cells` and `bitmaps`, and subspace tables in shared memory."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.clique import bitmaps, cells
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental, implements
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.launcher import MAX_GRID_STRIDE_BLOCKS, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import get_global_address
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes, load_lanes
from gpuclust_kernels.runtime.primitives import Array, Number

RESIDENT_WARPS = 8192  # about the capacity of the largest GPUs
THREADS = 512  # in a block with a table of its own; four such blocks fill a multiprocessor
SHARED_CELLS = 12 * 1024  # int32 counts in the 48 KB of static shared memory that every GPU allows
MAX_PART_ROWS = 2**18  # a hundred columns of one part stay in the level 2 cache
MIN_PART_ROWS = 2**14  # so that a block's rows outnumber the cells of its table
EVEN_BYTES, ONE_IN_EACH_FIELD = 0x00FF00FF00FF00FF, 0x0001000100010001  # of four 16-bit fields
# How many units the bitmaps count in the time of one table, in shared memory and in global memory.
UNITS_PER_SHARED_TABLE, UNITS_PER_GLOBAL_TABLE = 12, 200

implements(cells.load_bin_indices)(lambda bin_indices, index: np.int64(load_lanes(bin_indices, index)))


def get_min_task_count() -> int:
    """The number of tasks that fills the GPU."""
    return RESIDENT_WARPS


@implements(cells.add_to_histogram)
def _add_to_histogram(table: Array, index: int, cell_indices: Lanes) -> None:
    cuda.atomic.add(table, index + cell_indices, np.int64(1))


@implements(bitmaps.sum_lanes)
def _sum_lanes(values: Lanes) -> int:
    total = np.int32(values)
    for halving in range(5):
        total = np.int32(total + cuda.shfl_xor_sync(ALL_LANES, total, 1 << halving))
    return int(total)


@device_function
def _load_word(address: int) -> int:
    return experimental.inline_ptx("ld.global.nc.b64 $0, [$1];", "=l", 0, "l", address)


@cache
def _make_table_kernel(n_dimensions: int) -> Callable[..., None]:
    def count_in_shared_memory(
        words: Array, columns: Array, part_words: int, radix: int, copy_bits: int, tables: Array
    ) -> None:
        """One block counts one part of the rows in one subspace. `words` is uint8 bin indices, as int64.

        The block's table has `radix` entries a dimension, one more than the intervals, so rows off the grid
        need no test. Each cell has ``2**copy_bits`` copies, which spreads a warp's atomics over the banks. An
        index fits 16 bits, so one multiplication extends the indices of four rows.
        """
        counts = cuda.shared.array(SHARED_CELLS, np.int32)
        addresses = cuda.local.array(n_dimensions, np.int64)
        thread, n_subspaces, n_words = np.int64(cuda.threadIdx.x), columns.shape[0], words.shape[1]
        part, subspace = cuda.blockIdx.x // n_subspaces, cuda.blockIdx.x % n_subspaces
        n_copies, n_cells = 1 << copy_bits, 1
        for j in range(n_dimensions):
            addresses[j] = get_global_address(words) + 8 * n_words * columns[np.uint64(subspace), j]
            n_cells *= radix
        for index in range(thread, n_cells << copy_bits, THREADS):
            counts[np.uint64(index)] = 0
        cuda.syncthreads()
        own_copies = (thread & (n_copies - 1)) * ONE_IN_EACH_FIELD
        for index in range(part * part_words + thread, min((part + 1) * part_words, n_words), THREADS):
            even: Number = 0
            odd: Number = 0
            for j in range(n_dimensions):
                word = _load_word(addresses[j] + 8 * index)
                even, odd = even * radix + (word & EVEN_BYTES), odd * radix + ((word >> 8) & EVEN_BYTES)
            even, odd = (even << copy_bits) | own_copies, (odd << copy_bits) | own_copies
            for field in range(4):
                cuda.atomic.add(counts, (even >> (16 * field)) & 0xFFFF, np.int32(1))
                cuda.atomic.add(counts, (odd >> (16 * field)) & 0xFFFF, np.int32(1))
        cuda.syncthreads()
        n_intervals, size = radix - 1, tables.shape[1]
        for cell in range(thread, size, THREADS):
            rest, index, digit_weight, total = cell, 0, 1, 0
            for _ in range(n_dimensions):
                index, rest = index + rest % n_intervals * digit_weight, rest // n_intervals
                digit_weight *= radix
            for copy in range(n_copies):
                total += counts[np.uint64((index << copy_bits) + ((copy + thread) & (n_copies - 1)))]
            if total != 0:
                cuda.atomic.add(tables, (subspace, cell), total)

    return count_in_shared_memory


def _fits_shared_memory(n_intervals: int, n_dimensions: int) -> bool:
    return n_intervals < 256 and (n_intervals + 1) ** n_dimensions <= SHARED_CELLS


def estimate_table_cost(n_intervals: int, n_dimensions: int) -> int:
    """How many units the bitmaps count in the time that one subspace's table takes."""
    return (
        UNITS_PER_SHARED_TABLE if _fits_shared_memory(n_intervals, n_dimensions) else UNITS_PER_GLOBAL_TABLE
    )


def count_subspaces(bin_indices: Array, n_intervals: int, columns: Array) -> Array:
    """The int64 row count of every cell of each subspace, given as a row of `columns`."""
    import cupy

    (n_subspaces, n_dimensions), n_rows = columns.shape, bin_indices.shape[1]
    n_cells = n_intervals**n_dimensions
    if not _fits_shared_memory(n_intervals, n_dimensions):
        n_parts = min(-(-RESIDENT_WARPS // n_subspaces), -(-n_rows // bitmaps.BLOCK_ROWS))
        tables = cupy.zeros((n_subspaces, n_cells + 1), np.int64)
        args = bin_indices.reshape(-1), n_rows, n_intervals, columns, n_parts, n_cells + 1, tables.reshape(-1)
        for_each_leaf(cells.count_part, n_parts * n_subspaces, 0, *args)
        return tables[:, :n_cells]
    n_parts = max(
        -(-n_rows // MAX_PART_ROWS), min(MAX_GRID_STRIDE_BLOCKS // n_subspaces, n_rows // MIN_PART_ROWS)
    )
    copy_bits = min(LANES, SHARED_CELLS // (n_intervals + 1) ** n_dimensions).bit_length() - 1
    tables = cupy.zeros((n_subspaces, n_cells), np.int64)
    words = bin_indices.view(np.int64)
    parameters = words, columns, -(-words.shape[1] // n_parts), n_intervals + 1, copy_bits, tables
    launch_kernel(_make_table_kernel(n_dimensions), n_parts * n_subspaces, THREADS, *parameters)
    return tables
