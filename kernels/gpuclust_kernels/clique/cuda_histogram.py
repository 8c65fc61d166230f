"""Single passes over a matrix for `grid_histogram`: the range of each column, and the rows in each cell."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.clique.cells import search_edges
from gpuclust_kernels.clique.cuda_cells import SHARED_CELLS, THREADS
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental, kernel_options
from gpuclust_kernels.runtime.cuda.launcher import for_each, get_multiprocessor_count, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import get_global_address
from gpuclust_kernels.runtime.lanes import find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array, Number, select

OFF_GRID = -1
MAX_UNREPORTED_MAGNITUDE = 2.0**100
UNROLL = 4  # independent loads in flight for each thread, which hide the latency of memory
MIN_ROWS_PER_BLOCK = 8 * THREADS * UNROLL  # so that a block's rows outnumber the cells of its table
RANGE_UNROLL = 8
BLOCKS_PER_MULTIPROCESSOR = 6  # whole waves, whether two or three blocks are resident


class Binning(NamedTuple):
    """In the type of the values. Interval j holds ``thresholds[c, j] <= value < thresholds[c, j + 1]``."""

    thresholds: Array  # (columns, n_intervals + 1)
    scales: Array  # intervals per unit of each column; any value gives the right result


@device_function
def _reduce_in_block(keys: Array, key: int, n_columns: int, ranges: Array, side: int) -> None:
    """Lower ``ranges[2 * column + side]`` to the least `key` of the block's threads in each column."""
    thread = np.int64(cuda.threadIdx.x)
    cuda.syncthreads()
    keys[thread] = key
    cuda.syncthreads()
    if thread < n_columns:
        for other in range(thread + n_columns, THREADS, n_columns):
            key = min(key, keys[np.uint64(other)])
        cuda.atomic.min(ranges, 2 * (cuda.grid(1) % n_columns) + side, key)


def _scan_ranges(words: Array, magnitude_mask: int, n_columns: int, stride: int, ranges: Array) -> None:
    """`stride` is a multiple of `n_columns`, so each thread stays in one column of the flat `words`.

    Flipping the magnitude bits of negative floats gives integer keys in the order of the floats, with NaNs
    at both ends. `ranges` gets each column's least key, and the complement of its greatest.
    """
    keys = cuda.shared.array(THREADS, np.int64)
    low, high = magnitude_mask, ~magnitude_mask
    if cuda.grid(1) < stride:
        for start in range(cuda.grid(1), words.shape[0], RANGE_UNROLL * stride):
            for step in range(RANGE_UNROLL):
                index = start + step * stride
                word: Number = np.int64(words[np.uint64(select(index < words.shape[0], index, start))])
                key = word ^ ((word >> 63) & magnitude_mask)
                low, high = min(low, key), max(high, key)
    _reduce_in_block(keys, low, n_columns, ranges, 0)
    _reduce_in_block(keys, ~high, n_columns, ranges, 1)


def _count_blocks(n_items: int, min_items_per_block: int) -> int:
    return min(-(-n_items // min_items_per_block), BLOCKS_PER_MULTIPROCESSOR * get_multiprocessor_count())


def find_column_ranges(values: Array) -> np.ndarray:
    """Each column's (lowest, highest) value on the host, in float64. A NaN shows as one of the two."""
    import cupy

    words, n_columns = values.view(f"i{values.itemsize}").reshape(-1), values.shape[1]
    magnitude_mask = int(np.iinfo(words.dtype).max)
    stride = n_columns * max(1, _count_blocks(words.size, THREADS * RANGE_UNROLL) * THREADS // n_columns)
    ranges = cupy.full(2 * n_columns, magnitude_mask, np.int64)
    launch_kernel(
        _scan_ranges, -(-stride // THREADS), THREADS, words, magnitude_mask, n_columns, stride, ranges
    )
    keys = ranges.get().reshape(-1, 2) ^ np.array([0, -1])
    with np.errstate(invalid="ignore"):  # a signaling NaN
        return (
            (keys ^ (keys >> 63) & magnitude_mask).astype(words.dtype).view(values.dtype).astype(np.float64)
        )


@device_function
def _search_cell(X: Array, row: int, thresholds: Array, has_suspect: Array) -> int:
    """The cell of a row by binary search, or OFF_GRID."""
    cell, is_on_grid, n_intervals = 0, True, thresholds.shape[1] - 1
    for column in range(X.shape[1]):
        c = np.uint64(column)
        value = X[np.uint64(row), c]
        if not (thresholds[c, 0] <= value and value < thresholds[c, n_intervals]):
            is_on_grid = False
            if not abs(value) <= MAX_UNREPORTED_MAGNITUDE:
                has_suspect[0] = 1
        elif is_on_grid:
            cell = cell * n_intervals + search_edges(thresholds, column, value)
    return cell if is_on_grid else OFF_GRID


@device_function
def _load_float32(address: int) -> float:
    return experimental.inline_ptx("ld.global.nc.f32 $0, [$1];", "=f", np.float32(0), "l", address)


@device_function
def _load_float64(address: int) -> float:
    return experimental.inline_ptx("ld.global.nc.f64 $0, [$1];", "=d", np.float64(0), "l", address)


@cache
def _make_count_kernel(dtype: type, uses_shared_table: bool) -> Callable[..., None]:
    n_shared_cells, itemsize = SHARED_CELLS if uses_shared_table else 1, np.dtype(dtype).itemsize
    load = _load_float32 if dtype is np.float32 else _load_float64

    @device_function
    def count_row(shared_table: Array, table: Array, cell: int) -> None:
        if uses_shared_table:
            cuda.atomic.add(shared_table, np.uint64(cell), np.int32(1))
        else:
            cuda.atomic.add(table, np.uint64(cell), np.int64(1))

    @kernel_options(max_threads=THREADS, min_blocks=2)
    def count_rows_in_cells(X: Array, binning: Binning, table: Array, has_suspect: Array) -> None:
        """Each block strides over the rows, and each thread takes UNROLL of them at a time.

        A multiplication guesses each value's interval, and two thresholds confirm it. A row with a wrong
        guess is searched. The loads use byte addresses, since indexing would double the instructions.
        """
        shared_table = cuda.shared.array(n_shared_cells, np.int32)
        values, addresses = cuda.local.array(UNROLL, dtype), cuda.local.array(UNROLL, np.int64)
        cells, misses = cuda.local.array(UNROLL, np.int32), cuda.local.array(UNROLL, np.int32)
        thread, n_intervals = np.int64(cuda.threadIdx.x), binning.thresholds.shape[1] - 1
        n_rows, n_columns, last_interval = X.shape[0], X.shape[1], np.float32(n_intervals - 1)
        if uses_shared_table:
            for cell in range(thread, table.shape[0], THREADS):
                shared_table[np.uint64(cell)] = 0
            cuda.syncthreads()
        for first in range(cuda.blockIdx.x * THREADS * UNROLL + thread, n_rows, cuda.gridsize(1) * UNROLL):
            for step in range(UNROLL):
                row = min(first + step * THREADS, n_rows - 1)
                addresses[step], cells[step], misses[step] = (
                    get_global_address(X) + row * n_columns * itemsize,
                    0,
                    0,
                )
            for column in range(n_columns):
                for step in range(UNROLL):
                    values[step] = load(addresses[step] + column * itemsize)
                thresholds = get_global_address(binning.thresholds) + column * (n_intervals + 1) * itemsize
                low, scale = load(thresholds), load(get_global_address(binning.scales) + column * itemsize)
                for step in range(UNROLL):
                    position = np.float32((values[step] - low) * scale)
                    guess = np.int32(
                        select(position > np.float32(0), min(position, last_interval), np.float32(0))
                    )
                    address = thresholds + np.int64(guess) * itemsize
                    is_right = (load(address) <= values[step]) & (values[step] < load(address + itemsize))
                    misses[step] = select(is_right, misses[step], np.int32(1))
                    cells[step] = cells[step] * n_intervals + guess
            missed_steps = 0
            for step in range(UNROLL):
                if first + step * THREADS < n_rows:
                    if misses[step] == 0:
                        count_row(shared_table, table, cells[step])
                    else:
                        missed_steps |= 1 << step
            while missed_steps != 0:
                cell = _search_cell(
                    X, first + find_lowest_bit(missed_steps) * THREADS, binning.thresholds, has_suspect
                )
                if cell != OFF_GRID:
                    count_row(shared_table, table, cell)
                missed_steps &= missed_steps - 1
        if uses_shared_table:
            cuda.syncthreads()
            for cell in range(thread, table.shape[0], THREADS):
                if shared_table[np.uint64(cell)] != 0:
                    cuda.atomic.add(table, cell, np.int64(shared_table[np.uint64(cell)]))

    return count_rows_in_cells


def count_cells(X: Array, binning: Binning) -> tuple[Array, Array]:
    """The int64 row count of every cell in C order, for at most 2**24 cells, and a one-entry flag.

    The flag is set if a value off the grid is NaN or above MAX_UNREPORTED_MAGNITUDE.
    """
    import cupy

    n_cells = (binning.thresholds.shape[1] - 1) ** X.shape[1]
    output = cupy.zeros(n_cells + 1, np.int64)
    table, has_suspect = output[:-1], output[-1:]
    kernel = _make_count_kernel(X.dtype.type, n_cells <= SHARED_CELLS)
    launch_kernel(kernel, _count_blocks(len(X), MIN_ROWS_PER_BLOCK), THREADS, X, binning, table, has_suspect)
    return table, has_suspect


@device_function
def _decode_cell(i: int, table: Array, keys: Array, n_intervals: int, cells: Array, counts: Array) -> None:
    row, key = np.uint64(i), keys[np.uint64(i)]
    counts[row] = table[np.uint64(key)]
    for column in range(cells.shape[1] - 1, -1, -1):
        cells[row, np.uint64(column)], key = key % n_intervals, key // n_intervals


def decode_cells(table: Array, keys: Array, n_columns: int, n_intervals: int) -> tuple[Array, Array]:
    """The int32 intervals and the counts of the cells at indices `keys` of `table`."""
    import cupy

    cells, counts = cupy.empty((len(keys), n_columns), np.int32), cupy.empty(len(keys), np.int64)
    for_each(_decode_cell, len(keys), table, keys, n_intervals, cells, counts)
    return cells, counts
