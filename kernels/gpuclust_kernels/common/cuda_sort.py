"""Orders rows for the tree: each run of positions is sorted along a column in which it varies most.

A run longer than BLOCK_ROWS is cut into several parts by one radix sort of all the keys. Below that, one
block cuts its rows in half down to the leaves, with a bitonic sort in registers and shared memory.
Any permutation gives a correct tree, so the keys keep only the leading bits of a coordinate.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, libdevice
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES
from gpuclust_kernels.runtime.primitives import Array, Number, select

BLOCK_BITS, THREAD_BITS, LEAF_BITS = 12, 3, 5  # log2 of the rows of a block, of a thread and of a leaf
BLOCK_ROWS, THREAD_ROWS = 1 << BLOCK_BITS, 1 << THREAD_BITS
BLOCK_THREADS = BLOCK_ROWS // THREAD_ROWS
WARP_ROWS = LANES * THREAD_ROWS
SAMPLES_PER_THREAD = 4
MAX_CUT_BITS = 5  # of one radix sort; more parts make boxes too long for the lower levels to correct
_MAX_INT32 = 2**31 - 1


@device_function
def _choose_column(
    points: Array, rows: Array, row_mask: int, first: Number, n_rows: Number, team: int
) -> tuple[int, float]:
    """For `n_rows` positions from `first`: the column of widest sampled range, and one value in it.

    Each `team` of threads computes this for its own run. ``rows[position] & row_mask`` is a row's index.
    """
    member, shift = get_lane_id() & (team - 1), cuda.popc(np.int32(SAMPLES_PER_THREAD * team - 1))
    a = np.uint64(rows[np.uint64(first + (member * n_rows >> shift))] & row_mask)
    b = np.uint64(rows[np.uint64(first + ((member + team) * n_rows >> shift))] & row_mask)
    c = np.uint64(rows[np.uint64(first + ((member + 2 * team) * n_rows >> shift))] & row_mask)
    d = np.uint64(rows[np.uint64(first + ((member + 3 * team) * n_rows >> shift))] & row_mask)
    max_range, split_column = -1.0, 0
    for column in range(points.shape[1]):
        index = np.uint64(column)
        w, x, y, z = points[a, index], points[b, index], points[c, index], points[d, index]
        total_range = np.float64(reduce_sum(max(max(w, x), max(y, z)) - min(min(w, x), min(y, z)), team))
        if total_range > max_range:
            max_range, split_column = total_range, column
    middle_row = rows[np.uint64(first + (n_rows >> 1))] & row_mask
    return split_column, np.float64(points[np.uint64(middle_row), np.uint64(split_column)])


@device_function
def _encode_coordinate(points: Array, row: int, column: int, origin: float, scale: float) -> Number:
    """An int32 that increases with the coordinate. Its leading bits resolve values near `origin` best."""
    value = np.float32((np.float64(points[np.uint64(row), np.uint64(column)]) - origin) * scale)
    word = libdevice.float_as_int(value)
    return np.int32(word ^ ((word >> 31) & _MAX_INT32))


@device_function
def _write_keys(
    thread: int, points: Array, scale: float, span_bits: int, row_bits: int, value_bits: int, keys: Array
) -> None:
    """A warp rewrites WARP_ROWS keys as (run, coordinate, row). Other warps read only their row bits."""
    first, row_mask, n_rows = thread // LANES * WARP_ROWS, (1 << row_bits) - 1, keys.shape[0]
    run = first >> span_bits
    run_rows = min(1 << span_bits, n_rows - (run << span_bits))
    column, origin = _choose_column(points, keys, row_mask, run << span_bits, run_rows, LANES)
    for position in range(first + get_lane_id(), min(first + WARP_ROWS, n_rows), LANES):
        row = keys[np.uint64(position)] & row_mask
        value = (np.int64(_encode_coordinate(points, row, column, origin, scale)) + 2**31) >> (
            32 - value_bits
        )
        keys[np.uint64(position)] = (run << value_bits | value) << row_bits | row


def _make_thread_exchange(distance: int) -> Callable[[Array], None]:
    @device_function
    def exchange_keys(keys: Array) -> None:
        """Order each of a thread's keys with the one whose index differs by the XOR `distance`."""
        for index in range(THREAD_ROWS):
            if index < index ^ distance:
                a, b = keys[index], keys[index ^ distance]
                keys[index], keys[index ^ distance] = min(a, b), max(a, b)

    return exchange_keys


_exchange_1, _exchange_2, _exchange_3, _exchange_4, _exchange_7 = map(_make_thread_exchange, (1, 2, 3, 4, 7))


@device_function
def _exchange_across_threads(
    keys: Array, received: Array, shared: Array, distance: int, is_lower: bool, index_mask: int
) -> None:
    """Order key `index` with key ``index ^ index_mask`` of thread ``threadIdx.x ^ distance``."""
    thread = cuda.threadIdx.x
    if distance < LANES:
        for index in range(THREAD_ROWS):
            received[index] = cuda.shfl_xor_sync(ALL_LANES, keys[index ^ index_mask], np.int32(distance))
    else:
        for index in range(THREAD_ROWS):
            shared[np.uint64(index * BLOCK_THREADS + thread)] = keys[index ^ index_mask]
        cuda.syncthreads()
        for index in range(THREAD_ROWS):
            received[index] = shared[np.uint64(index * BLOCK_THREADS + (thread ^ distance))]
        cuda.syncthreads()
    for index in range(THREAD_ROWS):
        keys[index] = select(is_lower, min(keys[index], received[index]), max(keys[index], received[index]))


@device_function
def _sort_runs(keys: Array, received: Array, shared: Array, thread_bits: int) -> None:
    """Bitonic sort of the keys of each ``2**thread_bits`` threads. Each merge starts with a reflection."""
    _exchange_1(keys)
    _exchange_3(keys)
    _exchange_1(keys)
    _exchange_7(keys)
    _exchange_2(keys)
    _exchange_1(keys)
    thread = cuda.threadIdx.x
    for merge in range(thread_bits):
        distance = 1 << merge
        is_lower = thread & distance == 0
        _exchange_across_threads(keys, received, shared, 2 * distance - 1, is_lower, THREAD_ROWS - 1)
        while distance > 1:
            distance >>= 1
            _exchange_across_threads(keys, received, shared, distance, thread & distance == 0, 0)
        _exchange_4(keys)
        _exchange_2(keys)
        _exchange_1(keys)


def _order_block(
    points: Array, scale: float, block_bits: int, row_mask: int, sorted_keys: Array, order: Array
) -> None:
    """Write `order` for ``2**block_bits`` positions. Those past the last row keep the largest keys."""
    rows, shared = cuda.shared.array(BLOCK_ROWS, np.int32), cuda.shared.array(BLOCK_ROWS, np.int32)
    keys, received = cuda.local.array(THREAD_ROWS, np.int32), cuda.local.array(THREAD_ROWS, np.int32)
    thread, thread_count = np.int64(cuda.threadIdx.x), np.int64(cuda.blockDim.x)
    block_start = np.int64(cuda.blockIdx.x) << block_bits
    last = min(1 << block_bits, sorted_keys.shape[0] - block_start) - 1
    for index in range(THREAD_ROWS):
        position = index * thread_count + thread
        rows[np.uint64(position)] = sorted_keys[np.uint64(block_start + min(position, last))] & row_mask
    cuda.syncthreads()
    for level in range(block_bits - LEAF_BITS):
        span_bits = block_bits - level
        first = thread * THREAD_ROWS >> span_bits << span_bits
        run_rows = max(min(1 << span_bits, last + 1 - first), 0)
        team = min(1 << (span_bits - THREAD_BITS), LANES)
        column, origin = _choose_column(points, rows, _MAX_INT32, first, run_rows, team)
        for index in range(THREAD_ROWS):
            position = first + (index << (span_bits - THREAD_BITS)) + thread - (first >> THREAD_BITS)
            value = _encode_coordinate(points, rows[np.uint64(position)], column, origin, scale)
            keys[index] = select(position <= last, value, np.int32(_MAX_INT32)) & -BLOCK_ROWS | position
        _sort_runs(keys, received, shared, span_bits - THREAD_BITS)
        for index in range(THREAD_ROWS):
            keys[index] = rows[np.uint64(keys[index] & (BLOCK_ROWS - 1))]
        cuda.syncthreads()
        for index in range(THREAD_ROWS):
            rows[np.uint64(thread * THREAD_ROWS + index)] = keys[index]
        cuda.syncthreads()
    for offset in range(thread, min(1 << block_bits, order.shape[0] - block_start), thread_count):
        order[np.uint64(block_start + offset)] = rows[np.uint64(min(offset, last))]


def order_rows(points: Array, scale: float) -> Any:
    """The int32 row at each position of a tree over `points`; the last repeats to fill its leaf.

    `scale` brings a difference of two coordinates into the range of float32.
    """
    import cupy

    n_rows, n_dims = points.shape
    keys, row_bits = cupy.arange(n_rows, dtype=np.int64), (n_rows - 1).bit_length()
    span_bits, upper_levels = row_bits, max(row_bits - BLOCK_BITS, 0)
    n_sorts = max(min(n_dims, upper_levels), math.ceil(upper_levels / MAX_CUT_BITS))
    for remaining_sorts in range(n_sorts, 0, -1):
        value_bits = min(63 - row_bits - (row_bits - span_bits), 32)
        thread_count = math.ceil(n_rows / WARP_ROWS) * LANES
        for_each(_write_keys, thread_count, points, scale, span_bits, row_bits, value_bits, keys)
        keys.sort()
        span_bits -= math.ceil((span_bits - BLOCK_BITS) / remaining_sorts)
    span_bits = max(span_bits, LEAF_BITS)
    order = cupy.empty(math.ceil(n_rows / LANES) * LANES, np.int32)
    args = points, scale, span_bits, (1 << row_bits) - 1, keys, order
    threads = max(LANES, (1 << span_bits) // THREAD_ROWS)
    launch_kernel(_order_block, math.ceil(n_rows / (1 << span_bits)), threads, *args)
    return order
