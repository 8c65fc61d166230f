"""The float32 squared distance of one pair of rows, computed by TEAM threads."""

from collections.abc import Callable

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import device_function
from gpuclust_kernels.runtime.cuda.ptx import get_global_address, load_floats
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

TEAM = 8  # threads for one pair, so that a vector load takes a whole cache line


@device_function
def _add_square(total: Number, a: Number, b: Number) -> Number:
    return fma(a - b, a - b, total)


@device_function
def _compute_scalar_square(X: Array, i: int, Y: Array, j: int) -> float:
    total = np.float32(0)
    for column in range(get_lane_id() & (TEAM - 1), X.shape[1], TEAM):
        total = _add_square(total, X[np.uint64(i), np.uint64(column)], Y[np.uint64(j), np.uint64(column)])
    return reduce_sum(total, TEAM)


@device_function
def _compute_vector_square(X: Array, i: int, Y: Array, j: int) -> float:
    pitch, even, odd = 4 * X.shape[1], np.float32(0), np.float32(0)
    x_start, y_start = get_global_address(X) + i * pitch, get_global_address(Y) + j * pitch
    for offset in range(16 * (get_lane_id() & (TEAM - 1)), pitch, 32 * TEAM):
        # Both pairs of loads are issued before the first use. Past the end, the second pair is one row twice.
        has_second = offset + 16 * TEAM < pitch
        x_next = x_start + select(has_second, offset + 16 * TEAM, offset)
        a, b = load_floats(x_start + offset), load_floats(y_start + offset)
        c, d = load_floats(x_next), load_floats(select(has_second, y_start + offset + 16 * TEAM, x_next))
        even = _add_square(_add_square(even, a[0], b[0]), a[1], b[1])
        odd = _add_square(_add_square(odd, a[2], b[2]), a[3], b[3])
        even = _add_square(_add_square(even, c[0], d[0]), c[1], d[1])
        odd = _add_square(_add_square(odd, c[2], d[2]), c[3], d[3])
    return reduce_sum(even + odd, TEAM)


def choose_square_function(X: Array, Y: Array) -> Callable[..., float]:
    """``f(X, i, Y, j)``: a team's squared distance of two float32 rows, within the plain tile's margin."""
    is_aligned = X.shape[1] % 4 == 0 and X.data.ptr % 16 == 0 and Y.data.ptr % 16 == 0
    return _compute_vector_square if is_aligned else _compute_scalar_square
