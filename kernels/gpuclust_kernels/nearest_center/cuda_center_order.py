"""Orders centers so that each run of a given size lies close together.

Level by level, every run is sorted along an estimate of its principal direction and so split in halves. The
order affects speed only, never a result.
"""

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.lanes import LANES, shuffle
from gpuclust_kernels.runtime.primitives import Array, fma, select

_POWER_STEPS = 3
_SAMPLE_SIZE = 256  # of a run's points, from which its direction is estimated
_THREADS = 256
_WARPS = _THREADS // LANES


@device_function
def _project_point(points: Array, i: int, directions: Array, run: int) -> float:
    """The whole warp calls."""
    total = np.float32(0)
    for column in range(get_lane_id(), points.shape[1], LANES):
        total = fma(points[np.uint64(i), np.uint64(column)], directions[run, np.uint64(column)], total)
    return reduce_sum(total, LANES)


def _update_directions(points: Array, order: Array, run_size: int, keys: Array, directions: Array) -> None:
    """A block sets LANES columns of a run's direction: the mean of a sample above its mean key less that
    below."""
    sums, column_blocks = cuda.shared.array((2, _WARPS, LANES), np.float32), -(-points.shape[1] // LANES)
    run, warp = cuda.blockIdx.x // column_blocks, cuda.threadIdx.x // LANES
    column = np.uint64(min(cuda.blockIdx.x % column_blocks * LANES + get_lane_id(), points.shape[1] - 1))
    start = run * run_size
    size, mean_key = min(run_size, order.shape[0] - start), np.float32(0)
    for index in range(get_lane_id(), _SAMPLE_SIZE, LANES):
        mean_key += keys[np.uint64(start + index * size // _SAMPLE_SIZE)] / np.float32(_SAMPLE_SIZE)
    mean_key, above_count = reduce_sum(mean_key, LANES), np.float32(0)
    for index in range(get_lane_id(), _SAMPLE_SIZE, LANES):
        above_count += np.float32(keys[np.uint64(start + index * size // _SAMPLE_SIZE)] > mean_key)
    above_count = reduce_sum(above_count, LANES)
    position = np.uint64(start + cuda.threadIdx.x * size // _SAMPLE_SIZE)
    point, above, below = order[position], np.float32(0), np.float32(0)
    is_above = np.int32(keys[position] > mean_key)
    for source in range(LANES):
        value, side = points[np.uint64(shuffle(point, source)), column], shuffle(is_above, source) != 0
        above, below = above + select(side, value, np.float32(0)), below + select(side, np.float32(0), value)
    sums[0, warp, get_lane_id()], sums[1, warp, get_lane_id()] = above, below
    cuda.syncthreads()
    if warp == 0:
        for other in range(1, _WARPS):
            above, below = above + sums[0, other, get_lane_id()], below + sums[1, other, get_lane_id()]
        below_count = np.float32(_SAMPLE_SIZE) - above_count
        directions[run, column] = above / max(above_count, np.float32(1)) - below / max(
            below_count, np.float32(1)
        )


@device_function
def _update_key(
    thread: int, points: Array, order: Array, run_size: int, directions: Array, keys: Array
) -> None:
    """A warp takes one position."""
    position = thread // LANES
    key = _project_point(points, order[position], directions, position // run_size)
    if get_lane_id() == 0:
        keys[position] = key


@device_function
def _sort_position(thread: int, order: Array, run_size: int, keys: Array, out: Array) -> None:
    """A warp counts the keys of a run that come before one position's."""
    position = thread // LANES
    start, key, rank = position - position % run_size, keys[position], 0
    for other in range(start + get_lane_id(), min(start + run_size, order.shape[0]), LANES):
        other_key = keys[np.uint64(other)]
        rank += select((other_key < key) | ((other_key == key) & (other < position)), 1, 0)
    rank = reduce_sum(rank, LANES)
    if get_lane_id() == 0:
        out[start + rank] = order[position]


def order_centers(points: Array, leaf_size: int) -> Array:
    """An int32 permutation of float32 `points`, whose products must not overflow."""
    import cupy

    count, width = points.shape
    order, spare = cupy.arange(count, dtype=np.int32), cupy.empty(count, np.int32)
    keys = cupy.ascontiguousarray(points[:, 0]).copy()
    directions = cupy.empty((-(-count // leaf_size), width), np.float32)
    for level in range((len(directions) - 1).bit_length(), 0, -1):
        run_size = leaf_size << level
        blocks = -(-count // run_size) * -(-width // LANES)
        for _ in range(_POWER_STEPS):
            launch_kernel(_update_directions, blocks, _THREADS, points, order, run_size, keys, directions)
            for_each(_update_key, count * LANES, points, order, run_size, directions, keys)
        for_each(_sort_position, count * LANES, order, run_size, keys, spare)
        order, spare = spare, order
    return order
