"""The steps of a Lloyd iteration besides the search, for every problem of a batch and without the host.

Problem ``b`` owns `stride` consecutive centers from ``b * stride``, of which the first `n_clusters` are real.
Labels index these concatenated centers. Every kernel skips the problems that have converged.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.centroids.cuda_sums import MOVE_WORDS, THREADS, count_block_rows, move_block_rows
from gpuclust_kernels.centroids.sums import add_limbs, update_center
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.kmeans.batch import Problems, make_relocation_cost, store_center_point
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum, reduce_two_smallest
from gpuclust_kernels.runtime.lanes import LANES, ballot
from gpuclust_kernels.runtime.primitives import Array, select

CONVERGED, RUNNING, HAS_EMPTY_CLUSTER = range(3)
STARTED_COUNT, USEFUL_COUNT = 0, 1


class BatchLloyd(NamedTuple):
    n_clusters: int
    stride: int
    centers: Array
    previous: Array  # the centers before an update
    center_points: Array
    sums: Array
    stats: Array  # of `update_center`
    labels: Array  # this and the next two: per row
    counted_labels: Array
    costs: Array  # of the problems that have an empty cluster
    tolerances: Array  # this and the next two: per problem
    states: Array
    iteration_counts: Array
    status: Array  # int32: the iterations that were started, and those of them that some problem needed


def _start_iteration(state: BatchLloyd, lists: Array, maxima: Array) -> None:
    """A warp sets one problem's state. It also empties the search's `lists` and resets its `maxima`."""
    b, lane, shift, has_empty = cuda.blockIdx.x, get_lane_id(), 0.0, False
    if b == 0 and lane < lists.shape[0]:
        lists[lane, lists.shape[1] - 1] = 0
    if b == 0 and lane < maxima.shape[0]:
        maxima[lane] = 0
    for j in range(b * state.stride + lane, b * state.stride + state.n_clusters, LANES):
        shift += state.stats[0, j]
        has_empty |= add_limbs(state.sums, j, state.centers.shape[1]) == 0.0
    shift, has_empty = reduce_sum(shift, LANES), ballot(has_empty) != 0
    if lane == 0:
        if b == 0:
            state.status[STARTED_COUNT] += 1
        if shift <= state.tolerances[b]:
            state.states[b] = CONVERGED
        else:
            state.states[b] = select(has_empty, HAS_EMPTY_CLUSTER, RUNNING)
            state.iteration_counts[b] += 1
            cuda.atomic.max(state.status, USEFUL_COUNT, state.iteration_counts[b])


@cache
def _make_cost_kernel(is_cosine: bool) -> Callable[..., None]:
    compute_cost = make_relocation_cost(METRIC_OPS["cosine" if is_cosine else "sqeuclidean"].exact_distance)

    def measure_costs(problems: Problems, state: BatchLloyd, blocks_per_problem: int) -> None:
        """A few blocks stride over a problem's rows, because they rarely have anything to do."""
        b, first = cuda.blockIdx.x // blocks_per_problem, cuda.blockIdx.x % blocks_per_problem * THREADS
        if state.states[b] == HAS_EMPTY_CLUSTER:
            for row in range(first + cuda.threadIdx.x, problems.n_rows, blocks_per_problem * THREADS):
                i = b * problems.n_rows + row
                state.costs[i] = compute_cost(problems, i, state.centers, np.int64(state.labels[i]))

    return measure_costs


def _relocate_rows(state: BatchLloyd, n_rows: int) -> None:
    """A warp relabels one of a problem's farthest rows to each of its empty clusters."""
    b = cuda.blockIdx.x
    if state.states[b] != HAS_EMPTY_CLUSTER:
        return
    for j in range(b * state.stride, b * state.stride + state.n_clusters):
        if add_limbs(state.sums, j, state.centers.shape[1]) == 0.0:
            max_cost, farthest = 0.0, 0
            for row in range(get_lane_id(), n_rows, LANES):
                cost = state.costs[np.uint64(b * n_rows + row)]
                farthest, max_cost = select(cost > max_cost, row, farthest), max(cost, max_cost)
            negated_cost, farthest, _ = reduce_two_smallest(-max_cost, farthest, 0.0, LANES)
            if negated_cost == 0.0:
                return
            if get_lane_id() == farthest & (LANES - 1):  # the only thread that reads this cost
                state.labels[b * n_rows + farthest], state.costs[b * n_rows + farthest] = j, 0.0


def _move_rows(problems: Problems, state: BatchLloyd, min_state: int, block_rows: int) -> None:
    """A block moves those of `block_rows` rows whose label changed, if their problem reaches `min_state`."""
    moves = cuda.shared.array(MOVE_WORDS, np.int32)
    blocks_per_problem = (problems.n_rows + block_rows - 1) // block_rows
    b, row = cuda.blockIdx.x // blocks_per_problem, cuda.blockIdx.x % blocks_per_problem * block_rows
    if state.states[b] >= min_state:
        limbs, count = (
            (problems.units[b], problems.rounding_constants[b]),
            min(block_rows, problems.n_rows - row),
        )
        move_block_rows(
            problems,
            limbs,
            state.labels,
            state.counted_labels,
            b * problems.n_rows + row,
            count,
            moves,
            state.sums,
        )


def move_rows(problems: Problems, state: BatchLloyd, min_state: int = RUNNING) -> None:
    block_rows = count_block_rows(len(state.labels))
    blocks = len(state.states) * -(-problems.n_rows // block_rows)
    launch_kernel(_move_rows, blocks, THREADS, problems, state, min_state, block_rows)


@device_function
def _update_center(
    item: int, problems: Problems, state: BatchLloyd, is_spherical: bool, should_move: bool
) -> None:
    """Set one center's point, after moving the center to its mean if `should_move`."""
    b = item // state.n_clusters
    j = item + b * (state.stride - state.n_clusters)
    if state.states[b] != CONVERGED:
        if should_move:
            for column in range(state.centers.shape[1]):
                state.previous[j, column] = state.centers[j, column]
            update_center(
                j, state.sums, problems.units[b], is_spherical, state.previous, state.centers, state.stats
            )
        store_center_point(problems, b, state.centers, j, is_spherical, state.center_points)


def store_center_points(problems: Problems, state: BatchLloyd, is_cosine: bool) -> None:
    for_each(_update_center, len(state.states) * state.n_clusters, problems, state, is_cosine, False)


def update_centers(
    problems: Problems, state: BatchLloyd, is_cosine: bool, lists: Array, maxima: Array
) -> None:
    """Decide which problems go on, fill their empty clusters, and move their centers to the means."""
    n_problems = len(state.states)
    launch_kernel(_start_iteration, n_problems, LANES, state, lists, maxima)
    blocks = math.ceil(problems.n_rows / (4 * THREADS))
    launch_kernel(_make_cost_kernel(is_cosine), n_problems * blocks, THREADS, problems, state, blocks)
    launch_kernel(_relocate_rows, n_problems, LANES, state, problems.n_rows)
    move_rows(problems, state, HAS_EMPTY_CLUSTER)
    for_each(_update_center, n_problems * state.n_clusters, problems, state, is_cosine, True)
