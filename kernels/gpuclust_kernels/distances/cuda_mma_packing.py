"""Centers, scales and rounds float32 points to float16, and measures each point's rounding error."""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, libdevice
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import pack_float16_pair
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_max, reduce_sum
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

MMA_TILE_SIZE = 128  # rows, and other points, in a tile
CHUNK_COLUMNS = 32  # columns that pass through shared memory together
PACK_TEAM_SIZE = 8  # threads for one row, so that each of their loads and stores is a whole sector
MIN_NORMAL_FLOAT16 = 2.0**-14  # tensor cores promise nothing for subnormals, so anything below becomes 0
_THREADS = 256
PADDING_BIAS = -(2.0**100)  # of a padding row, whose score is below every threshold


class Float16Rows(NamedTuple):
    """Points in float16, padded with unreachable rows to whole tiles and with zeros to whole chunks."""

    words: Array  # int32: two columns to a word, in an order that is the same for every point
    biases: Array  # minus half the squared length
    abs_errors: Array  # upper bound on the distance by which rounding moved each point
    maxima: Array  # (2,): the maximum norm and the maximum of `abs_errors`
    tiles: Array  # `words` again, flat, as the image that `wgmma` reads; empty unless requested


@device_function
def store_word(out: Float16Rows, i: int, word: int, value: int) -> None:
    """Set two columns of point `i`.

    The image is (tile, chunk, line, 16 words). Lines are ordered so that the 32 columns which `wgmma` gives
    to one thread are consecutive points, and a line's four 16-byte parts are in the 64-byte swizzle.
    """
    out.words[np.uint64(i), np.uint64(word)] = value
    if out.tiles.shape[0] > 0:
        line = 8 * ((i >> 1) & 15) + 2 * ((i >> 5) & 3) + (i & 1)
        chunk_start = (i & -MMA_TILE_SIZE) * out.words.shape[1] + (word & -16) * MMA_TILE_SIZE
        out.tiles[np.uint64(chunk_start + 16 * line + ((word & 15) ^ (2 * line & 12)))] = value


@device_function
def scale_value(points: Array, row: int, column: int, origin: Array, scale: float) -> Number:
    if column >= points.shape[1]:
        return np.float32(0)
    return (points[np.uint64(row), np.uint64(column)] - origin[np.uint64(column)]) * scale


@device_function
def flush_subnormal(value: float) -> float:
    return select(abs(value) < np.float32(MIN_NORMAL_FLOAT16), np.float32(0), value)


def _pack_rows(
    points: Array, order: Array, origin: Array, scale: float, out: Float16Rows, maxima_bits: Array
) -> None:
    """A team packs one row at a time. The factors above 1 cover the rounding of the norms and of the
    centering.
    """
    row_count = points.shape[0]
    team_lane = get_lane_id() & (PACK_TEAM_SIZE - 1)
    max_norm = np.float32(0)
    max_abs_error = np.float32(0)
    for i in range(cuda.grid(1) // PACK_TEAM_SIZE, out.words.shape[0], cuda.gridsize(1) // PACK_TEAM_SIZE):
        row, sq_norm, sq_error = min(i, row_count - 1), np.float32(0), np.float32(0)
        if order.shape[0] > 0:
            row = np.int64(order[np.uint64(row)])
        for first in range(0, out.words.shape[1], PACK_TEAM_SIZE):
            a = scale_value(points, row, 2 * first + team_lane, origin, scale)
            b = scale_value(points, row, 2 * first + PACK_TEAM_SIZE + team_lane, origin, scale)
            word, x, y = pack_float16_pair(flush_subnormal(a), flush_subnormal(b))
            store_word(out, i, first + team_lane, word)
            sq_norm, sq_error = fma(x, x, fma(y, y, sq_norm)), fma(a - x, a - x, fma(b - y, b - y, sq_error))
        sq_norm, sq_error = reduce_sum(sq_norm, PACK_TEAM_SIZE), reduce_sum(sq_error, PACK_TEAM_SIZE)
        norm = math.sqrt(sq_norm) * np.float32(1.001)
        abs_error = (
            math.sqrt(sq_error) * np.float32(1.001) + norm * np.float32(2.0**-23) + np.float32(2.0**-50)
        )
        max_norm, max_abs_error = max(max_norm, norm), max(max_abs_error, abs_error)
        if team_lane == 0:
            out.biases[np.uint64(i)] = select(
                i < row_count, np.float32(-0.5) * sq_norm, np.float32(PADDING_BIAS)
            )
            out.abs_errors[np.uint64(i)] = abs_error
    max_norm, max_abs_error = reduce_max(max_norm, 32), reduce_max(max_abs_error, 32)
    if get_lane_id() < 2:  # positive floats order as their bits do, and only integers have an atomic maximum
        cuda.atomic.max(
            maxima_bits,
            get_lane_id(),
            libdevice.float_as_int(select(get_lane_id() == 0, max_norm, max_abs_error)),
        )


def get_packed_shape(row_count: int, n_features: int) -> tuple[int, int]:
    return -(-row_count // MMA_TILE_SIZE) * MMA_TILE_SIZE, -(
        -n_features // CHUNK_COLUMNS
    ) * CHUNK_COLUMNS // 2


def allocate_packed(row_count: int, n_features: int, with_tiles: bool) -> Float16Rows:
    import cupy

    shape = get_packed_shape(row_count, n_features)
    row_values, tiles = (
        cupy.empty((2, shape[0]), np.float32),
        cupy.empty(math.prod(shape) * with_tiles, np.int32),
    )
    return Float16Rows(
        cupy.empty(shape, np.int32), row_values[0], row_values[1], cupy.zeros(2, np.float32), tiles
    )


def pack_rows(points: Array, order: Array, origin: Array, scale: float, out: Float16Rows) -> None:
    """Write ``(points[order] - origin) * scale``, which must stay within 2**15, and raise `out.maxima`.

    An empty `order` keeps the order of `points`.
    """
    blocks = get_grid_stride_blocks(len(out.words), _THREADS // PACK_TEAM_SIZE)
    launch_kernel(
        _pack_rows, blocks, _THREADS, points, order, origin, np.float32(scale), out, out.maxima.view(np.int32)
    )
