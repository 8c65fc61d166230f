"""A distance matrix from the split float16 product, with the pairs that cancel recomputed directly.

The tile flags each pair whose squared distance is below the sum of its two rows' thresholds, which includes
all equal rows. A symmetric matrix takes only the tiles above the diagonal, and mirrors them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    count_tiles,
    get_fragment_address,
    get_quad_lane,
    get_row_in_block,
    make_tile_mask,
)
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.distances.cuda_pair_distance import TEAM, choose_square_function
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import approximate_sqrt
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum, sum_lower_lanes
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, ballot, count_bits, find_lowest_bit, shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

_PATCH_VALUES = LANES * LANES  # a warp transposes this many scores at a time through shared memory
_STAGING_VALUES = MMA_TILE_SIZE // LANES * _PATCH_VALUES
STAGING_BYTES = 4 * _STAGING_VALUES
_UNROLL = 8
_BLOCK_TILES = 16  # that one block takes its rows past
_RECOMPUTE_THREADS = 256
_RECOMPUTE_WARPS = _RECOMPUTE_THREADS // LANES


class Operand(NamedTuple):
    packed: Float16Rows
    squares: Array
    thresholds: Array


class Output(NamedTuple):
    values: Array  # the matrix, flat
    shape: tuple[int, int]
    flags: Array  # (rows, a word for every 32 columns of whole tiles) int32
    flag_count: Array  # (1,) int64
    factor: Number  # takes a squared distance, or its root, from the packed scale to the result
    takes_root: bool
    is_symmetric: bool


@device_function
def _store_patch(
    scores: Array,
    part: int,
    first_column: int,
    thread_row: tuple,
    others: Operand,
    out: Output,
    staging: Array,
) -> None:
    """The warp's LANES rows against LANES others from `first_column`. Column c of row r is staged at ``c ^
    r``."""
    (first_row, own_square, own_threshold, flag_count), (row_count, column_count) = thread_row, out.shape
    base, j = np.int32((cuda.threadIdx.x >> 5) * _PATCH_VALUES), first_column + get_lane_id()
    cuda.syncwarp()
    for r in range(ROWS_PER_THREAD):
        row = 8 * r + (get_lane_id() >> 2)
        for c in range(8):
            staging[np.uint32(base + LANES * row + ((8 * get_quad_lane() + c) ^ row))] = scores[
                r, 8 * part + c
            ]
    cuda.syncwarp()
    square, threshold, flags = others.squares[np.uint64(j)], others.thresholds[np.uint64(j)], np.int32(0)
    matrix, index, stop = (
        out.values,
        first_row * column_count + j,
        select(j < column_count, row_count - first_row, 0),
    )
    values, row_limit = cuda.local.array(_UNROLL, np.float32), np.int32(min(stop, LANES))
    for first in range(0, LANES, _UNROLL):
        for offset in range(_UNROLL):
            values[offset] = staging[
                np.uint32(base + LANES * (first + offset) + (get_lane_id() ^ (first + offset)))
            ]
        for offset in range(_UNROLL):
            source: Number = np.int32(first + offset)
            value = fma(np.float32(-2), values[offset], square + shuffle(own_square, source))
            cancels = cuda.ballot_sync(ALL_LANES, value < threshold + shuffle(own_threshold, source))
            flags = select(np.int32(get_lane_id()) == source, np.int32(cancels), flags)
            value = select(out.takes_root, approximate_sqrt(value), value) * out.factor
            staging[np.uint32(base + LANES * source + (get_lane_id() ^ source))] = value
            if source < row_limit:
                matrix[np.uint64(index)] = value
            index += column_count
    if out.is_symmetric and first_column < (
        first_row | (MMA_TILE_SIZE - 1)
    ):  # the product is not symmetric, but the direct sum is
        flags = np.int32(-1)
    elif out.is_symmetric:
        cuda.syncwarp()
        index = first_column * column_count + first_row + get_lane_id()
        column_limit = np.int32(min(column_count - first_column, LANES))
        for first in range(0, LANES, _UNROLL):
            for offset in range(_UNROLL):
                values[offset] = staging[
                    np.uint32(base + LANES * get_lane_id() + (get_lane_id() ^ (first + offset)))
                ]
            for offset in range(_UNROLL):
                if np.int32(first + offset) < column_limit:
                    matrix[np.uint64(index)] = values[offset]
                index += column_count
    if first_row + get_lane_id() < row_count:
        word = flags & ((1 << max(min(column_count - first_column, LANES), 0)) - 1)
        out.flags[np.uint64(first_row + get_lane_id()), np.uint64(first_column >> 5)] = word
        flag_count[0] += count_bits(word)


@device_function
def _store_tile(
    scores: Array, j: int, thread_row: tuple, others: Operand, out: Output, staging: Array
) -> None:
    """A loop would stay rolled, and move the scores to local memory."""
    first_column = int(j) & -MMA_TILE_SIZE
    _store_patch(scores, 0, first_column, thread_row, others, out, staging)
    _store_patch(scores, 1, first_column + LANES, thread_row, others, out, staging)
    _store_patch(scores, 2, first_column + 2 * LANES, thread_row, others, out, staging)
    _store_patch(scores, 3, first_column + 3 * LANES, thread_row, others, out, staging)


@cache
def _make_storing_kernel(tile: Tile) -> Callable[..., None]:
    scan_tiles = tile.make_scan(_store_tile)

    @tile.configure_kernel
    def store_products(rows: Operand, others: Operand, out: Output) -> None:
        """A block takes MMA_TILE_SIZE rows past _BLOCK_TILES tiles. Consecutive blocks share their others."""
        shared = cuda.shared.array(0, np.int32, alignment=128)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        staging = cuda.shared.array(_STAGING_VALUES, np.float32)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        row_tile, flag_count = cuda.blockIdx.x % count_tiles(rows.packed), cuda.local.array(1, np.int64)
        first = cuda.blockIdx.x // count_tiles(rows.packed) * _BLOCK_TILES
        stop = min(first + _BLOCK_TILES, count_tiles(others.packed))
        first = max(first, row_tile) if out.is_symmetric else first
        if first >= stop:
            return
        for r in range(ROWS_PER_THREAD):
            sources[r] = get_fragment_address(rows.packed, row_tile * MMA_TILE_SIZE + get_row_in_block(r))
        i, flag_count[0] = row_tile * MMA_TILE_SIZE + cuda.threadIdx.x, 0
        thread_row = i - get_lane_id(), rows.squares[np.uint64(i)], rows.thresholds[np.uint64(i)], flag_count
        scan_tiles(
            shared,
            sources,
            others.packed,
            first,
            make_tile_mask(first, stop),
            scores,
            (thread_row, others, out, staging),
        )
        total = reduce_sum(flag_count[0], LANES)
        if get_lane_id() == 0 and total > 0:
            cuda.atomic.add(out.flag_count, 0, total)

    return store_products


def store_products(tile: Tile, rows: Operand, others: Operand, out: Output) -> None:
    """Fill `out.values`, except for the pairs that `out.flags` marks. `tile` must have MMA_TILE_SIZE
    threads."""
    blocks = len(rows.squares) // MMA_TILE_SIZE * -(-len(others.squares) // (MMA_TILE_SIZE * _BLOCK_TILES))
    launch_kernel(_make_storing_kernel(tile), blocks, MMA_TILE_SIZE, rows, others, out)


@cache
def _make_recompute_kernel(
    finalize: Callable[..., float], compute_square: Callable[..., float]
) -> Callable[..., None]:
    def recompute_flagged(pairs: DistanceOperands, out: Output) -> None:
        """A warp takes LANES words of one row's flags at a time, and each of its teams one pair."""
        offsets, warp = (
            cuda.shared.array((_RECOMPUTE_WARPS, _PATCH_VALUES), np.int16),
            cuda.threadIdx.x // LANES,
        )
        row_count, word_count = out.flags.shape
        item_count = row_count * ((word_count + LANES - 1) // LANES)
        for item in range(cuda.grid(1) // LANES, item_count, cuda.gridsize(1) // LANES):
            i, first_word = item % row_count, item // row_count * LANES
            index, word = first_word + get_lane_id(), 0
            if index < word_count and not (out.is_symmetric and index * LANES < i & -MMA_TILE_SIZE):
                word = out.flags[np.uint64(i), np.uint64(index)] & ALL_LANES
            if ballot(word != 0) == 0:
                continue
            slot = sum_lower_lanes(count_bits(word))
            count = shuffle(slot + count_bits(word), LANES - 1)
            cuda.syncwarp()
            while word != 0:
                offsets[warp, np.uint64(slot)] = LANES * get_lane_id() + find_lowest_bit(word)
                word, slot = word & (word - 1), slot + 1
            cuda.syncwarp()
            for start in range(0, count, LANES // TEAM):
                j = (
                    LANES * first_word
                    + offsets[warp, np.uint64(min(start + get_lane_id() // TEAM, count - 1))]
                )
                distance = finalize(compute_square(pairs.x_points, i, pairs.y_points, j), pairs.p)
                if start + get_lane_id() // TEAM < count and get_lane_id() & (TEAM - 1) == 0:
                    out.values[np.uint64(i * out.shape[1] + j)] = distance
                    if out.is_symmetric and j > i | (MMA_TILE_SIZE - 1):
                        out.values[np.uint64(j * out.shape[1] + i)] = distance

    return recompute_flagged


def recompute_flagged(finalize: Callable[..., float], pairs: DistanceOperands, out: Output) -> None:
    """Write the flagged pairs' distances from their float32 differences."""
    kernel = _make_recompute_kernel(finalize, choose_square_function(pairs.x_points, pairs.y_points))
    launch_kernel(
        kernel, get_grid_stride_blocks(out.flags.size, _RECOMPUTE_THREADS), _RECOMPUTE_THREADS, pairs, out
    )
