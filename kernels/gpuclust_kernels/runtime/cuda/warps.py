"""Warp-level reductions, scans and list appends. Every thread of the warp must call them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

_LOG2_LANES = 5


@device_function
def get_lane_id() -> int:
    return int(cuda.threadIdx.x) & (LANES - 1)


def _make_reduction(combine: Callable[[Any, Any], Any]) -> Callable[[Number, int], Number]:
    @device_function
    def reduce_team(value: Number, team_size: int) -> Number:
        """Reduce over each group of `team_size` consecutive threads, a power of two."""
        for level in range(_LOG2_LANES):
            if 1 << level < team_size:
                value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, 1 << level))
        return value

    return reduce_team


reduce_min, reduce_max = _make_reduction(min), _make_reduction(max)
reduce_sum = _make_reduction(device_function(lambda a, b: a + b))
reduce_or = _make_reduction(device_function(lambda a, b: a | b))


@device_function
def reduce_two_smallest(
    best: Number, best_index: int, second: Number, team_size: int
) -> tuple[float, int, float]:
    """Return each team's minimum, the lowest `best_index` that has it, and its second smallest value."""
    for level in range(_LOG2_LANES):
        if 1 << level < team_size:
            other = cuda.shfl_xor_sync(ALL_LANES, best, 1 << level)
            other_index = cuda.shfl_xor_sync(ALL_LANES, best_index, 1 << level)
            second = min(min(second, cuda.shfl_xor_sync(ALL_LANES, second, 1 << level)), max(best, other))
            best_index = select(
                (other < best) | ((other == best) & (other_index < best_index)), other_index, best_index
            )
            best = min(best, other)
    return best, best_index, second


@device_function
def compute_team_sq_distance(X: Array, i: Number, Y: Array, j: Number, team_size: int) -> float:
    """The squared distance of two float32 rows, from coalesced loads, within the dense tile's error bound."""
    total = np.float32(0)
    for column in range(get_lane_id() & (team_size - 1), X.shape[1], team_size):
        diff = X[np.uint64(i), np.uint64(column)] - Y[np.uint64(j), np.uint64(column)]
        total = fma(diff, diff, total)
    return reduce_sum(total, team_size)


@device_function
def get_list_length(row_list: Array) -> int:
    """A list of rows holds its length in its last entry."""
    return row_list[np.uint64(row_list.shape[0] - 1)]


@device_function
def reserve_list_slots(row_list: Array, count: Number) -> Number:
    """Extend `row_list` by `count` entries and return the first one's index, with one atomic for the warp."""
    start = np.int64(0)
    if get_lane_id() == 0 and count > 0:
        start = cuda.atomic.add(row_list, row_list.shape[0] - 1, np.int64(count))
    return cuda.shfl_sync(ALL_LANES, start, 0)


@device_function
def count_lower_lanes(lanes: Number) -> Number:
    return np.int64(cuda.popc(lanes & ((1 << get_lane_id()) - 1)))


@device_function
def append_to_list(row_list: Array, i: int, is_requested: bool) -> None:
    lanes = np.int64(cuda.ballot_sync(ALL_LANES, is_requested)) & ALL_LANES
    start = reserve_list_slots(row_list, np.int64(cuda.popc(lanes)))
    if is_requested:
        row_list[np.uint64(start + count_lower_lanes(lanes))] = i


@device_function
def reserve_shared_slot(counters: Array, index: int, is_requested: bool) -> int:
    """Return a distinct slot to each requesting thread, from the shared int32 ``counters[index]``."""
    lanes, start = np.int64(cuda.ballot_sync(ALL_LANES, is_requested)) & ALL_LANES, np.int32(0)
    if lanes != 0 and get_lane_id() == 0:
        start = cuda.atomic.add(counters, index, np.int32(cuda.popc(lanes)))
    return cuda.shfl_sync(ALL_LANES, start, 0) + count_lower_lanes(lanes)


@device_function
def sum_lower_lanes(value: Number) -> Number:
    """The sum of `value` over the lanes below this one."""
    total = value
    for level in range(_LOG2_LANES):
        lower = cuda.shfl_up_sync(ALL_LANES, total, 1 << level)
        total = select(get_lane_id() >= 1 << level, total + lower, total)
    return total - value
