"""The points of a batch of problems, and their nearest centers without tensor cores."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.bounds import (
    ABS_ERROR_PER_NORM,
    DistanceOperands,
    compute_candidate_threshold,
)
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmeans.batch import Problems, to_point_value
from gpuclust_kernels.kmeans.cuda_batch_iteration import CONVERGED, BatchLloyd
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState, get_row_error_bound
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import THREADS_PER_BLOCK, get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_list_length, reduce_sum, reduce_two_smallest
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

_ROW_TEAM_SIZE = 8  # threads that transform one row, so that their loads and stores cover whole sectors
_CENTER_BATCH_SIZE = 4  # centers that share each load of the row


def _store_points(problems: Problems, points: Array, abs_errors: Array) -> None:
    """A team transforms one row. Teams past the end repeat the last row and store nothing."""
    index, member = cuda.grid(1) // _ROW_TEAM_SIZE, cuda.threadIdx.x & (_ROW_TEAM_SIZE - 1)
    i, square = min(index, points.shape[0] - 1), 0.0
    b, inverse_norm = i // problems.n_rows, 1.0 / math.sqrt(get_row_value(problems.squares, i))
    for column in range(member, select(index == i, points.shape[1], 0), _ROW_TEAM_SIZE):
        value = np.float64(problems.X[np.uint64(i), np.uint64(column)])
        value = to_point_value(problems, b, column, value, inverse_norm)
        points[np.uint64(i), np.uint64(column)] = value
        square += value * value
    square = reduce_sum(square, _ROW_TEAM_SIZE)
    if index == i and member == 0:
        abs_errors[i] = math.sqrt(square) * ABS_ERROR_PER_NORM


def store_points(problems: Problems, points: Array, abs_errors: Array) -> None:
    blocks = -(-len(points) * _ROW_TEAM_SIZE // THREADS_PER_BLOCK)
    launch_kernel(_store_points, blocks, THREADS_PER_BLOCK, problems, points, abs_errors)


@device_function
def _score_centers(pairs: DistanceOperands, i: int, first: int, step: int, stop: int, scores: Array) -> None:
    """Score point `i` against the centers ``first + c * step``. Those from `stop` score infinity."""
    for c in range(_CENTER_BATCH_SIZE):
        scores[c] = select(first + c * step < stop, np.float32(0), np.float32(math.inf))
    for column in range(pairs.x_points.shape[1]):
        value = pairs.x_points[np.uint64(i), np.uint64(column)]
        for c in range(_CENTER_BATCH_SIZE):
            difference = value - pairs.y_points[np.uint64(min(first + c * step, stop - 1)), np.uint64(column)]
            scores[c] = fma(difference, difference, scores[c])


@cache
def _make_labeling_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    def label_rows(
        pairs: DistanceOperands,
        state: BatchLloyd,
        assignment: AssignmentState,
        n_rows: int,
        listed: Array,
        team_size: int,
    ) -> None:
        """A team labels one row at a time: a warp for the `listed` rows, or a thread if there is no list."""
        scores, member = cuda.local.array(_CENTER_BATCH_SIZE, np.float32), cuda.threadIdx.x & (team_size - 1)
        count = get_list_length(listed) if listed.shape[0] > 0 else state.labels.shape[0]
        for index in range(cuda.grid(1) // team_size, count, cuda.gridsize(1) // team_size):
            i = listed[np.uint64(index)] if listed.shape[0] > 0 else index
            b = i // n_rows
            if state.states[b] == CONVERGED:
                continue
            start, stop = b * state.stride + member, b * state.stride + state.n_clusters
            best: Number = np.float32(math.inf)
            second, label = best, start
            for first in range(start, stop, _CENTER_BATCH_SIZE * team_size):
                _score_centers(pairs, i, first, team_size, stop, scores)
                for c in range(_CENTER_BATCH_SIZE):
                    label = select(scores[c] < best, first + c * team_size, label)
                    best, second = min(scores[c], best), min(max(scores[c], best), second)
            best, label, second = reduce_two_smallest(best, label, second, team_size)
            rel_factor, abs_error = get_row_error_bound(assignment, i)
            limit = compute_candidate_threshold(math.sqrt(best), rel_factor, abs_error)
            if second <= limit * limit:
                min_distance = math.inf
                for j in range(start, stop, team_size):
                    _score_centers(pairs, i, j, 0, stop, scores)
                    if scores[0] <= limit * limit:
                        distance = exact_distance(pairs.X, i, pairs.Y, j, pairs.p)
                        label, min_distance = (
                            select(distance < min_distance, j, label),
                            min(distance, min_distance),
                        )
                label = reduce_two_smallest(min_distance, label, min_distance, team_size)[1]
            if member == 0:
                state.labels[np.uint64(i)] = label

    return label_rows


def label_rows(
    exact_distance: Callable[..., float],
    pairs: DistanceOperands,
    state: BatchLloyd,
    assignment: AssignmentState,
    n_rows: int,
    listed: Array,
) -> None:
    """Label the `listed` rows, or all rows if that array is empty."""
    team_size = LANES if len(listed) else 1
    blocks = get_grid_stride_blocks(len(state.labels) * team_size, THREADS_PER_BLOCK)
    kernel = _make_labeling_kernel(exact_distance)
    launch_kernel(kernel, blocks, THREADS_PER_BLOCK, pairs, state, assignment, n_rows, listed, team_size)
