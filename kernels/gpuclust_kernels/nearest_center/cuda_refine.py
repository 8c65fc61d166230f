"""Scores in float32 the few pairs that a tensor tile leaves ambiguous.

The tile reports a row's candidates as sets: an int64 holds the position of 32 consecutive others in its upper
half, and one bit for each of them in its lower half.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cuda_pair_distance import (
    TEAM,
    choose_square_function,
)
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState, compute_slack
from gpuclust_kernels.runtime.cuda.compiler import cuda
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import (
    append_to_list,
    get_lane_id,
    get_list_length,
    reduce_two_smallest,
    sum_lower_lanes,
)
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, ballot, count_bits, find_lowest_bit, shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, select

CANDIDATE_SETS = LANES  # for each row
OVERFLOW = -1  # in place of a set, if the row has more than fit
MAX_CANDIDATES = 256  # for a row
# A candidate costs as much as four pairs on the plain tile, but a few are always refined here.
_PAIR_COST, _FEW_CANDIDATES = 4, 16
THREADS = 256
_WARPS = THREADS // LANES


@cache
def _make_kernel(
    exact_distance: Callable[..., float], compute_square: Callable[..., float]
) -> Callable[..., None]:
    def refine_labels(
        pairs: DistanceOperands,
        listed: Array,
        sets: Array,
        center_order: Array,
        assignment: AssignmentState,
        overflowed: Array,
    ) -> None:
        """A warp takes one listed row at a time, and each of its teams one candidate."""
        candidates = cuda.shared.array((_WARPS, MAX_CANDIDATES), np.int32)
        roots, warp = cuda.shared.array((_WARPS, MAX_CANDIDATES), np.float32), cuda.threadIdx.x // LANES
        max_count = min(max(pairs.Y.shape[0] // _PAIR_COST, _FEW_CANDIDATES), MAX_CANDIDATES)
        for index in range(cuda.grid(1) // LANES, get_list_length(listed), cuda.gridsize(1) // LANES):
            i = listed[np.uint64(index)]
            entry = sets[np.uint64(index), np.uint64(get_lane_id())] if index < sets.shape[0] else OVERFLOW
            limit, members = -assignment.slack[np.uint64(i)], entry & ALL_LANES
            slot = sum_lower_lanes(count_bits(members))
            count = shuffle(slot + count_bits(members), LANES - 1)
            if ballot(entry == OVERFLOW) != 0 or count > max_count:
                append_to_list(overflowed, i, get_lane_id() == 0)
                continue
            while members != 0:
                j = np.int32((entry >> 32) + find_lowest_bit(members))
                candidates[warp, np.uint64(slot)] = (
                    center_order[np.uint64(j)] if center_order.shape[0] > 0 else j
                )
                members, slot = members & (members - 1), slot + 1
            cuda.syncwarp()
            nearest_distance: Number = np.float32(math.inf)
            label: Number = np.int32(0)
            second_distance = limit  # the other centers lie beyond it
            for start in range(0, count, LANES // TEAM):
                slot = start + get_lane_id() // TEAM
                j = candidates[warp, np.uint64(min(slot, count - 1))]
                root = math.sqrt(compute_square(pairs.x_points, i, pairs.y_points, j))
                if slot < count and get_lane_id() & (TEAM - 1) == 0:
                    roots[warp, np.uint64(slot)], label = root, select(root < nearest_distance, j, label)
                    nearest_distance, second_distance = (
                        min(nearest_distance, root),
                        min(second_distance, max(nearest_distance, root)),
                    )
            nearest_distance, label, second_distance = reduce_two_smallest(
                nearest_distance, label, second_distance, LANES
            )
            slack = compute_slack(assignment, i, nearest_distance, second_distance)
            cuda.syncwarp()
            if not slack > np.float32(0):
                best = math.inf
                for slot in range(get_lane_id(), count, LANES):
                    if roots[warp, np.uint64(slot)] <= -slack:
                        j = candidates[warp, np.uint64(slot)]
                        distance = exact_distance(pairs.X, i, pairs.Y, np.int64(j), pairs.p)
                        if distance < best or (distance == best and j < label):
                            best, label = distance, j
                label = reduce_two_smallest(best, label, best, LANES)[1]
            cuda.syncwarp()
            if get_lane_id() == 0:
                assignment.labels[np.uint64(i)], assignment.slack[np.uint64(i)] = label, slack

    return refine_labels


def refine_labels(
    exact_distance: Callable[..., float],
    pairs: DistanceOperands,
    listed: Array,
    sets: Array,
    center_order: Array,
    assignment: AssignmentState,
    overflowed: Array,
) -> None:
    """Label the `listed` rows from their candidate `sets`, and add those without complete sets to
    `overflowed`."""
    kernel = _make_kernel(exact_distance, choose_square_function(pairs.x_points, pairs.y_points))
    blocks = get_grid_stride_blocks(len(assignment.labels), _WARPS)
    launch_kernel(kernel, blocks, THREADS, pairs, listed, sets, center_order, assignment, overflowed)
