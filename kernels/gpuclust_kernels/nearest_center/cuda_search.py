"""The dense tile with a reduction to the nearest center and the runner-up, so that no score reaches memory.

Kernels pass lists of rows on the device: those whose bounds have expired (Hamerly, 2010), and among them
those that the scores leave ambiguous. A list's order depends on scheduling, which is harmless because rows
are independent. The host does not know a list's length, so the blocks stride over it.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.centroids.cuda_iteration import is_stopped
from gpuclust_kernels.distances.bounds import (
    ROUND_DOWN,
    DistanceOperands,
    ErrorBound,
    compute_candidate_threshold,
    compute_lower_bound,
    compute_upper_bound,
)
from gpuclust_kernels.distances.cuda_tile import (
    BLOCK_SIDE,
    THREADS,
    TileShape,
    choose_tile_shape,
    get_thread_offsets,
    make_dense_tile,
)
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import THREADS_PER_BLOCK, get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import (
    append_to_list,
    count_lower_lanes,
    get_lane_id,
    get_list_length,
    reduce_sum,
    reduce_two_smallest,
    reserve_list_slots,
)
from gpuclust_kernels.runtime.lanes import LANES, ballot, count_bits
from gpuclust_kernels.runtime.primitives import Array, select

_ROWS_PER_THREAD = 8  # when listing, so that a warp needs one atomic for 256 rows


class AssignmentState(NamedTuple):
    """Each row's current label and bound."""

    labels: Array
    # Lower bound on how much farther any other center is; if ambiguous, minus the candidate threshold.
    slack: Array
    abs_errors: Array  # each row's own rounding error, or empty
    error_bound: ErrorBound


@device_function
def get_row_error_bound(assignment: AssignmentState, i: int) -> tuple[float, float]:
    """The relative factor and the absolute error of the distances from row `i`."""
    rel_factor, abs_error = assignment.error_bound
    if assignment.abs_errors.shape[0] > 0:
        abs_error += assignment.abs_errors[np.uint64(i)]
    return rel_factor, abs_error


@device_function
def compute_slack(
    assignment: AssignmentState, i: int, nearest_distance: float, second_distance: float
) -> float:
    """Return the slack of row `i`, from the approximate distances to its two nearest centers."""
    rel_factor, abs_error = get_row_error_bound(assignment, i)
    slack = compute_lower_bound(second_distance, rel_factor, abs_error) - compute_upper_bound(
        nearest_distance, rel_factor, abs_error
    )
    return select(
        slack > np.float32(0), slack, -compute_candidate_threshold(nearest_distance, rel_factor, abs_error)
    )


@device_function
def record_label(
    assignment: AssignmentState,
    i: int,
    label: int,
    nearest_distance: float,
    second_distance: float,
    is_valid: bool,
    ambiguous: Array,
) -> None:
    """If `is_valid`, store a row's label and slack, and append it to `ambiguous` if it is. The whole warp
    calls.
    """
    slack = compute_slack(assignment, i, nearest_distance, second_distance)
    if is_valid:
        assignment.labels[np.uint64(i)], assignment.slack[np.uint64(i)] = label, slack
    append_to_list(ambiguous, i, is_valid and not slack > np.float32(0))


@device_function
def reduce_slack(assignment: AssignmentState, i: int, losses: Array) -> bool:
    """Charge the centers' last move to row `i`, and return whether it needs a search."""
    row = np.uint64(i)
    slack = (assignment.slack[row] - losses[np.uint64(assignment.labels[row])]) * np.float32(ROUND_DOWN)
    if slack > np.float32(0):
        assignment.slack[row] = slack
    return not slack > np.float32(0)


def _list_expired_rows(assignment: AssignmentState, losses: Array, listed: Array, status: Array) -> None:
    """A warp lists those of its LANES * _ROWS_PER_THREAD rows that need a search."""
    if is_stopped(status):
        return
    first, expired_mask = (cuda.grid(1) - get_lane_id()) * _ROWS_PER_THREAD + get_lane_id(), 0
    for r in range(_ROWS_PER_THREAD):
        if first + r * LANES < assignment.labels.shape[0]:
            expired_mask |= select(reduce_slack(assignment, first + r * LANES, losses), 1 << r, 0)
    slot = reserve_list_slots(listed, reduce_sum(count_bits(expired_mask), LANES))
    for r in range(_ROWS_PER_THREAD):
        lanes = ballot((expired_mask >> r) & 1 != 0)
        if (expired_mask >> r) & 1 != 0:
            listed[np.uint64(slot + count_lower_lanes(lanes))] = first + r * LANES
        slot += count_bits(lanes)


def list_expired_rows(assignment: AssignmentState, losses: Array, listed: Array, status: Array) -> None:
    blocks = -(-len(assignment.labels) // (THREADS_PER_BLOCK * _ROWS_PER_THREAD))
    launch_kernel(_list_expired_rows, blocks, THREADS_PER_BLOCK, assignment, losses, listed, status)


@cache
def _make_ranking_kernel(metric_ops: MetricOps, shape: TileShape) -> Callable[..., None]:
    to_distance, accumulate_tile = metric_ops.score_to_distance, make_dense_tile(metric_ops.accumulate, shape)
    (dtype, thread_rows, thread_columns), (row_span, other_span), (x_pitch, y_pitch) = (
        shape,
        shape.block_extents,
        shape.shared_pitches,
    )

    def rank_centers(
        pairs: DistanceOperands, listed: Array, assignment: AssignmentState, ambiguous: Array
    ) -> None:
        """A block labels a run of listed rows at a time."""
        xs, ys = (
            cuda.shared.array((BLOCK_SIDE, x_pitch), dtype),
            cuda.shared.array((BLOCK_SIDE, y_pitch), dtype),
        )
        scores, rows = (
            cuda.local.array((thread_rows, thread_columns), dtype),
            cuda.local.array(thread_rows, np.int64),
        )
        best, second = cuda.local.array(thread_rows, dtype), cuda.local.array(thread_rows, dtype)
        winner = cuda.local.array(thread_rows, np.int32)
        count, (row_offset, column_offset), X, Y = (
            get_list_length(listed),
            get_thread_offsets(),
            pairs.x_points,
            pairs.y_points,
        )
        for first_index in range(cuda.blockIdx.x * row_span, count, cuda.gridDim.x * row_span):
            for r in range(thread_rows):
                rows[r] = listed[min(first_index + row_offset + BLOCK_SIDE * r, count - 1)]
                best[r], second[r], winner[r] = dtype(math.inf), dtype(math.inf), 0
            for first_center in range(0, Y.shape[0], other_span):
                accumulate_tile(X, rows, Y, first_center, 0, X.shape[1], pairs.p, xs, ys, scores)
                for c in range(thread_columns):
                    j = np.int32(first_center + column_offset + BLOCK_SIDE * c)
                    for r in range(thread_rows):
                        score = select(j < Y.shape[0], scores[r, c], dtype(math.inf))
                        winner[r] = select(score < best[r], j, winner[r])
                        second[r] = min(second[r], max(score, best[r]))
                        best[r] = min(score, best[r])
            # All BLOCK_SIDE threads learn a row's result, and thread `r` keeps that of row `r`.
            i, nearest_distance, label, second_distance = rows[0], best[0], winner[0], second[0]
            for r in range(thread_rows):
                result = reduce_two_smallest(best[r], winner[r], second[r], BLOCK_SIDE)
                if column_offset == r:
                    i, (nearest_distance, label, second_distance) = rows[r], result
            is_valid = (
                column_offset < thread_rows and first_index + row_offset + BLOCK_SIDE * column_offset < count
            )
            record_label(
                assignment,
                i,
                label,
                to_distance(nearest_distance, pairs.p),
                to_distance(second_distance, pairs.p),
                is_valid,
                ambiguous,
            )

    return rank_centers


@cache
def _make_refine_kernel(metric_ops: MetricOps, shape: TileShape) -> Callable[..., None]:
    exact_distance = metric_ops.exact_distance
    to_distance = metric_ops.score_to_distance
    accumulate_tile = make_dense_tile(metric_ops.accumulate, shape)
    (dtype, _, thread_columns), (_, other_span), (x_pitch, y_pitch) = (
        shape,
        shape.block_extents,
        shape.shared_pitches,
    )

    def refine_centers(pairs: DistanceOperands, listed: Array, labels: Array, slack: Array) -> None:
        """BLOCK_SIDE threads compute the exact distance to each candidate center of one listed row."""
        xs, ys = (
            cuda.shared.array((BLOCK_SIDE, x_pitch), dtype),
            cuda.shared.array((BLOCK_SIDE, y_pitch), dtype),
        )
        scores, rows = cuda.local.array((1, thread_columns), dtype), cuda.local.array(1, np.int64)
        count, (row_offset, column_offset), X, Y = (
            get_list_length(listed),
            get_thread_offsets(),
            pairs.x_points,
            pairs.y_points,
        )
        for first_index in range(cuda.blockIdx.x * BLOCK_SIDE, count, cuda.gridDim.x * BLOCK_SIDE):
            i = rows[0] = listed[min(first_index + row_offset, count - 1)]
            best, winner, limit = math.inf, 0, -slack[i]
            for first_center in range(0, Y.shape[0], other_span):
                accumulate_tile(X, rows, Y, first_center, 0, X.shape[1], pairs.p, xs, ys, scores)
                for c in range(thread_columns):
                    j = first_center + column_offset + BLOCK_SIDE * c
                    if j < Y.shape[0] and to_distance(scores[0, c], pairs.p) <= limit:
                        distance = exact_distance(pairs.X, i, pairs.Y, j, pairs.p)
                        if distance < best:
                            best, winner = distance, j
            winner = reduce_two_smallest(best, winner, best, BLOCK_SIDE)[1]
            if column_offset == 0 and first_index + row_offset < count:
                labels[i] = winner

    return refine_centers


def label_listed_rows(
    metric_ops: MetricOps,
    pairs: DistanceOperands,
    assignment: AssignmentState,
    listed: Array,
    ambiguous: Array,
) -> None:
    """Set the label and slack of each `listed` row. `ambiguous` is an empty list for scratch."""
    shape, (labels, slack, *_) = choose_tile_shape(pairs.y_points.dtype, len(pairs.Y)), assignment
    blocks = get_grid_stride_blocks(len(labels), shape.block_extents[0])
    launch_kernel(
        _make_ranking_kernel(metric_ops, shape), blocks, THREADS, pairs, listed, assignment, ambiguous
    )
    launch_kernel(
        _make_refine_kernel(metric_ops, shape._replace(rows=1)),
        blocks,
        THREADS,
        pairs,
        ambiguous,
        labels,
        slack,
    )
