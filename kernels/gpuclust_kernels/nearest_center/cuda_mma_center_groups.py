"""Bounds from each row to groups of nearby centers, which let a block of similar rows skip whole tiles.

This is the group filter of Yinyang k-means (Ding et al., 2015). A group is a power of two of consecutive
tiles. The centers are packed in an order that keeps each tile compact, and the rows are listed by their
center's position in that order, so that the rows of a block need much the same groups.
"""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.centroids.cuda_iteration import Drifts, is_stopped
from gpuclust_kernels.distances.bounds import ROUND_DOWN
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.cuda.warps import (
    count_lower_lanes,
    get_lane_id,
    reduce_or,
    reduce_sum,
    reserve_list_slots,
)
from gpuclust_kernels.runtime.lanes import LANES, ballot, count_bits, shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, select

MAX_GROUPS = LANES  # so that a set of groups is one word
_THREADS = 512  # also the number of rows that stay together in the list
_WARPS = _THREADS // LANES


class GroupBounds(NamedTuple):
    """Distances include the margin of the float32 scores: a lower bound above `upper` rules a group out."""

    upper: Array  # (rows,) float32: on the distance to the row's own center
    lower: Array  # (rows, a power of two) float32: on the distance to any other center of a group
    masks: Array  # (rows,) int32: the groups that the row needs in this search
    center_order: Array  # int32: the center at each position
    center_groups: Array  # int32: the group of each center
    tile_shift: int  # the logarithm of the number of tiles in a group


@device_function
def has_groups(bounds: GroupBounds) -> bool:
    """A search without groups passes empty arrays."""
    return bounds.masks.shape[0] > 0


@device_function
def get_group(bounds: GroupBounds, position: Number) -> Number:
    return np.uint64(position) // np.uint64(MMA_TILE_SIZE) >> np.uint64(bounds.tile_shift)


@device_function
def collect_groups(bounds: GroupBounds, listed: Array, start: Number, stop: Number) -> Number:
    """The groups that any of the rows ``listed[start:stop]`` needs. The whole warp calls."""
    groups = np.int32(0)
    for index in range(start + get_lane_id(), stop, LANES):
        groups = np.int32(groups | bounds.masks[np.uint64(listed[np.uint64(index)])])
    return reduce_or(groups, LANES)


def _list_rows(
    labels: Array, row_order: Array, bounds: GroupBounds, drifts: Drifts, listed: Array, status: Array
) -> None:
    """A thread loosens the upper bound of one row, and a team of threads its lower bounds, one for each
    group."""
    warp_counts, block_start = cuda.shared.array(_WARPS, np.int64), cuda.shared.array(1, np.int64)
    if is_stopped(status):
        return
    i, upper, own_group, team_size = np.int64(-1), np.float32(0), np.int32(0), bounds.lower.shape[1]
    if cuda.grid(1) < labels.shape[0]:
        i = np.int64(row_order[cuda.grid(1)]) if row_order.shape[0] > 0 else np.int64(cuda.grid(1))
        label = np.uint64(labels[np.uint64(i)])
        upper = (bounds.upper[np.uint64(i)] + drifts.own[label]) * np.float32(2 - ROUND_DOWN)
        bounds.upper[np.uint64(i)], own_group = upper, bounds.center_groups[label]
    group, mask = get_lane_id() & (team_size - 1), 0
    is_real_group = group < drifts.group_maxima.shape[0]
    drift = drifts.group_maxima[np.uint64(group)] if is_real_group else np.float32(0)
    for step in range(team_size):
        owner = get_lane_id() - group + step
        row, limit, is_needed = shuffle(i, owner), shuffle(upper, owner), False
        if is_real_group and row >= 0:
            lower = (bounds.lower[np.uint64(row), np.uint64(group)] - drift) * np.float32(ROUND_DOWN)
            bounds.lower[np.uint64(row), np.uint64(group)], is_needed = lower, not lower > limit
        needed = ballot(is_needed)
        mask = select(group == step, needed >> (get_lane_id() - group) & ((1 << team_size) - 1), mask)

    warp, lanes = cuda.threadIdx.x // LANES, ballot(mask != 0)
    if get_lane_id() == 0:
        warp_counts[warp] = count_bits(lanes)
    cuda.syncthreads()
    count = warp_counts[get_lane_id()] if get_lane_id() < _WARPS else 0
    if warp == 0:
        start = reserve_list_slots(listed, reduce_sum(count, LANES))
        if get_lane_id() == 0:
            block_start[0] = start
    offset = reduce_sum(select(get_lane_id() < warp, count, 0), LANES) + count_lower_lanes(lanes)
    cuda.syncthreads()
    if mask != 0:
        listed[np.uint64(block_start[0] + offset)], bounds.masks[np.uint64(i)] = i, mask | 1 << own_group


def list_rows(
    labels: Array, row_order: Array, bounds: GroupBounds, drifts: Drifts, listed: Array, status: Array
) -> None:
    """Apply `drifts` to `bounds`, and list the rows that need a group, in `row_order` unless it is empty."""
    launch_kernel(
        _list_rows, -(-len(labels) // _THREADS), _THREADS, labels, row_order, bounds, drifts, listed, status
    )
