"""CUDA's side of `gpuclust_kernels.diana.teams`: the members are the warps of a block.

Their number is a power of two, and `team` is a shared float64 array of SCRATCH_SIZE entries.
"""

import numpy as np

from gpuclust_kernels.diana import teams
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, implements
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_max, reduce_min, reduce_sum
from gpuclust_kernels.runtime.lanes import LANES, ballot, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array, Number, select

MAX_TEAM_WARPS = 16  # which leaves each thread 128 registers
MAX_TEAM_THREADS = MAX_TEAM_WARPS * LANES
SCRATCH_SIZE = 2 * MAX_TEAM_WARPS


def count_team_threads(row_count: int) -> int:
    """The size of a block that has a warp for each leaf of so many rows, or else MAX_TEAM_THREADS."""
    return min(LANES << ((row_count - 1) // LANES).bit_length(), MAX_TEAM_THREADS)


@device_function
def _get_rank() -> int:
    return int(cuda.threadIdx.x) >> 5


@device_function
def _get_size() -> int:
    return int(cuda.blockDim.x) >> 5


@device_function
def _exchange_values(team: Array, value: Number, extra: Number) -> Number:
    """Return the `value` of member ``get_lane_id % size``. Each member's `extra` follows the values in
    `team`."""
    cuda.syncthreads()
    if get_lane_id() == 0:
        team[np.uint64(_get_rank())] = np.float64(value)
        team[np.uint64(MAX_TEAM_WARPS + _get_rank())] = np.float64(extra)
    cuda.syncthreads()
    return team[np.uint64(get_lane_id() & (_get_size() - 1))]


@implements(teams.get_own_run)
def _get_own_run(team: Array, start: int, stop: int) -> tuple[int, int]:
    leaf_count = ((stop + LANES - 1) >> 5) - (start >> 5)
    length = ((leaf_count + _get_size() - 1) >> np.int64(cuda.popc(_get_size() - 1))) * LANES
    first = (start & -LANES) + _get_rank() * length
    return select(first < stop, max(start, first), 0), select(first < stop, min(stop, first + length), 0)


@implements(teams.reduce_team_max)
def _reduce_team_max(team: Array, value: Number) -> Number:
    return reduce_max(_exchange_values(team, value, 0.0), MAX_TEAM_WARPS)


@implements(teams.reduce_team_argmin)
def _reduce_team_argmin(team: Array, key: Number, index: Number) -> Number:
    keys = _exchange_values(team, key, index)
    members = ballot(keys < np.inf) & ((1 << _get_size()) - 1)
    if members & (members - 1) != 0:  # usually one member has a finite key, which needs no reduction
        members = ballot(keys == reduce_min(keys, MAX_TEAM_WARPS))
    return np.int64(team[np.uint64(MAX_TEAM_WARPS + select(members != 0, find_lowest_bit(members), 0))])


@implements(teams.scan_team)
def _scan_team(team: Array, count: Number) -> tuple[Number, Number]:
    counts = np.int32(_exchange_values(team, count, 0.0))
    before = reduce_sum(select(get_lane_id() < _get_rank(), counts, np.int32(0)), LANES)
    return np.int64(before), np.int64(
        reduce_sum(select(get_lane_id() < _get_size(), counts, np.int32(0)), LANES)
    )


@implements(teams.synchronize_team)
def _synchronize_team() -> None:
    cuda.syncthreads()
