"""Packs float32 rows as sums of two float16 rows, for a product as accurate as a returned distance must be.

A row is ``high + low``. Every entry of `high` is a multiple of one power of two, the row's quantum, and the
row is at most _MAX_QUANTA quanta long. So every partial sum of ``high . high`` is an integer below 2**24 in
units of the two quanta, and tensor cores add it exactly although they truncate. The product is

    x . y = high(x) . low(y) + low(x) . float16(y) + high(x) . high(y)

in that order: the small terms accumulate while the total is small. `bound_product_error` gives what is lost.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.cuda_mma_bounds import TRUNCATIONS_PER_PRODUCT
from gpuclust_kernels.distances.cuda_mma_packing import (
    MIN_NORMAL_FLOAT16,
    PACK_TEAM_SIZE,
    Float16Rows,
    allocate_packed,
    flush_subnormal,
    get_packed_shape,
    scale_value,
    store_word,
)
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, libdevice
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import pack_float16_pair
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_max, reduce_sum
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

_MAX_QUANTA = (
    4000  # with the rounding of up to 4,096 columns and the cross terms, its square stays below 2**24
)
_THREADS = 256


class SplitRows(NamedTuple):
    # Three times as wide as the rows, with zero biases; `abs_errors` is how far ``high + low`` moved.
    packed: Float16Rows
    squares: Array  # float32: the squared length of ``high + low``


@device_function
def _get_position(i: int) -> int:
    """Where other `i` is packed, so that each quad's scores come in runs of 32 consecutive others."""
    return (i & -128) + 32 * ((i >> 3) & 3) + 8 * ((i >> 5) & 3) + (i & 7)


@device_function
def _round_to_quantum(value: float, quantum: float) -> float:
    return libdevice.rintf(value * (np.float32(1) / quantum)) * quantum


def _pack_split(
    points: Array, origin: Array, scale: float, is_other: bool, out: SplitRows, ratios: Array
) -> None:
    """A team takes one row at a time.

    `ratios` gets the bits of the greatest ``|low| / |x|`` and ``|x - float16(x)| / |x|``, both without the
    part that flushing subnormals can explain.
    """
    packed, team_lane, word_count = (
        out.packed,
        get_lane_id() & (PACK_TEAM_SIZE - 1),
        out.packed.words.shape[1] // 3,
    )
    floor: Number = np.float32(1.01 * MIN_NORMAL_FLOAT16) * math.sqrt(np.float32(points.shape[1]))
    zero: Number = np.float32(0)
    low_ratio = rounding_ratio = zero
    for i in range(cuda.grid(1) // PACK_TEAM_SIZE, packed.words.shape[0], cuda.gridsize(1) // PACK_TEAM_SIZE):
        row, position, norm = min(i, points.shape[0] - 1), _get_position(i) if is_other else i, zero
        for column in range(team_lane, points.shape[1], PACK_TEAM_SIZE):
            value = scale_value(points, row, column, origin, scale)
            norm = fma(value, value, norm)
        norm = math.sqrt(reduce_sum(norm, PACK_TEAM_SIZE))
        least_quantum = max(norm * np.float32(1.001 / _MAX_QUANTA), np.float32(MIN_NORMAL_FLOAT16))
        quantum = libdevice.int_as_float(
            np.int32((libdevice.float_as_int(least_quantum) + 0x7FFFFF) & -0x800000)
        )
        sq_norm, sq_error, low_square, rounding_square = 0.0, zero, zero, zero
        for first in range(0, word_count, PACK_TEAM_SIZE):
            a = scale_value(points, row, 2 * first + team_lane, origin, scale)
            b = scale_value(points, row, 2 * first + PACK_TEAM_SIZE + team_lane, origin, scale)
            high, high_a, high_b = pack_float16_pair(
                _round_to_quantum(a, quantum), _round_to_quantum(b, quantum)
            )
            low, low_a, low_b = pack_float16_pair(flush_subnormal(a - high_a), flush_subnormal(b - high_b))
            rounded, rounded_a, rounded_b = pack_float16_pair(flush_subnormal(a), flush_subnormal(b))
            store_word(packed, position, first + team_lane, select(is_other, low, high))
            store_word(packed, position, word_count + first + team_lane, select(is_other, rounded, low))
            store_word(packed, position, 2 * word_count + first + team_lane, high)
            x, y = np.float64(high_a) + np.float64(low_a), np.float64(high_b) + np.float64(low_b)
            sq_norm += x * x + y * y
            low_square = fma(low_a, low_a, fma(low_b, low_b, low_square))
            a, b = a - high_a - low_a, b - high_b - low_b
            sq_error = fma(a, a, fma(b, b, sq_error))
            a, b = high_a - rounded_a + low_a, high_b - rounded_b + low_b
            rounding_square = fma(a, a, fma(b, b, rounding_square))
        sq_norm, sq_error, divisor = (
            reduce_sum(sq_norm, PACK_TEAM_SIZE),
            reduce_sum(sq_error, PACK_TEAM_SIZE),
            max(norm, floor),
        )
        low_ratio = max(low_ratio, (math.sqrt(reduce_sum(low_square, PACK_TEAM_SIZE)) - floor) / divisor)
        rounding_ratio = max(
            rounding_ratio, (math.sqrt(reduce_sum(rounding_square, PACK_TEAM_SIZE)) - floor) / divisor
        )
        if team_lane == 0:
            out.squares[np.uint64(i)], packed.biases[np.uint64(i)] = sq_norm, 0
            packed.abs_errors[np.uint64(i)] = (
                math.sqrt(sq_error) + norm * np.float32(2.0**-24)
            ) * np.float32(1.001)
    low_ratio, rounding_ratio = reduce_max(low_ratio, 32), reduce_max(rounding_ratio, 32)
    if get_lane_id() < 2:
        cuda.atomic.max(
            ratios,
            get_lane_id(),
            libdevice.float_as_int(select(get_lane_id() == 0, low_ratio, rounding_ratio)),
        )


def pack_split(points: Array, origin: Array, scale: float, is_other: bool, with_tiles: bool) -> SplitRows:
    """``(points - origin) * scale`` as the rows or the others of a tile. `extremes` holds the two ratios."""
    import cupy

    row_count, word_count = get_packed_shape(*points.shape)
    out = SplitRows(allocate_packed(row_count, 6 * word_count, with_tiles), cupy.empty(row_count, np.float32))
    blocks, ratios = (
        get_grid_stride_blocks(row_count, _THREADS // PACK_TEAM_SIZE),
        out.packed.maxima.view(np.int32),
    )
    launch_kernel(_pack_split, blocks, _THREADS, points, origin, np.float32(scale), is_other, out, ratios)
    return out


def bound_product_error(n_features: int, low_ratio: float, rounding_ratio: float) -> tuple[float, float]:
    """``(c, e)``: ``|x|**2 + |y|**2 - 2 * product`` is within ``c * (|x|**2 + |y|**2) + e`` of ``|x -
    y|**2``.

    In units of ``|x||y|``, which is at most half the sum of the squares, the product loses:
    ``low(x) . (y - float16(y))``; the truncations of the first cross term and then of both; and under two
    units of the quanta, when the exact terms cut the fraction off the total. The last term of `c` covers the
    float32 arithmetic on the squares. `e` covers the part of each length that `ratios` leaves out.
    """
    truncation = TRUNCATIONS_PER_PRODUCT * 2 * get_packed_shape(1, n_features)[1] * 2.0**-23
    relative = low_ratio * (rounding_ratio + 3 * truncation) + 2 / (_MAX_QUANTA / 2) ** 2
    return 1.05 * relative + 3 * 2.0**-24, 1e5 * MIN_NORMAL_FLOAT16**2 * n_features
