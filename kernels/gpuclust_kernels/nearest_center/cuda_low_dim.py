"""One kernel for a whole assignment step on float32 rows of a few columns, where a tile would be mostly
padding.

A block tests the bounds of its rows, compares those that need it with every center, which it holds in shared
memory, and then moves the rows that changed cluster between the sums.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.centroids.cuda_iteration import is_stopped
from gpuclust_kernels.centroids.cuda_sums import MOVE_WORDS, THREADS, count_block_rows, move_block_rows
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState, compute_slack, reduce_slack
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, kernel_options
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reserve_shared_slot
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

MAX_COLUMNS = 8
_STAGED_VALUES = 2048  # of the centers at a time
_THREAD_ROWS = 2  # that share each load of a center


@device_function
def _skip_sums(labels: Array, first: int, row_count: int, scratch: Array, sums: Any) -> None:
    pass


@device_function
def _update_sums(labels: Array, first: int, row_count: int, scratch: Array, sums: Any) -> None:
    move_block_rows(
        sums[0],
        (sums[0].unit, sums[0].rounding_constants),
        labels,
        sums[1],
        first,
        row_count,
        scratch,
        sums[2],
    )


@cache
def _make_kernel(
    exact_distance: Callable[..., float], padded_width: int, finish_block: Callable[..., None]
) -> Callable[..., None]:
    stage_size = _STAGED_VALUES // padded_width

    @device_function
    def find_exact_label(pairs: DistanceOperands, i: int, limit: float) -> int:
        """Return the exactly nearest center among those within `limit` in float32."""
        best, label = math.inf, 0
        for j in range(pairs.Y.shape[0]):
            score = np.float32(0)
            for column in range(pairs.Y.shape[1]):
                difference = pairs.x_points[i, column] - pairs.y_points[j, column]
                score = fma(difference, difference, score)
            if math.sqrt(score) <= limit:
                distance = exact_distance(pairs.X, i, pairs.Y, j, pairs.p)
                if distance < best:
                    best, label = distance, j
        return label

    @device_function
    def record_row(
        pairs: DistanceOperands,
        assignment: AssignmentState,
        i: Number,
        best: Number,
        second: Number,
        label: Number,
    ) -> None:
        slack = compute_slack(assignment, i, math.sqrt(best), math.sqrt(second))
        if not slack > np.float32(0):
            label = np.int32(find_exact_label(pairs, i, -slack))
        assignment.labels[np.uint64(i)], assignment.slack[np.uint64(i)] = label, slack

    @kernel_options(max_threads=THREADS, min_blocks=3)
    def assign_low_dim(
        pairs: DistanceOperands,
        assignment: AssignmentState,
        losses: Array,
        block_rows: int,
        sums: Any,
        status: Array,
    ) -> None:
        """A block takes `block_rows` rows."""
        staged = cuda.shared.array(_STAGED_VALUES, np.float32, alignment=16)
        scratch = cuda.shared.array(MOVE_WORDS, np.int32)
        x = cuda.local.array((_THREAD_ROWS, padded_width), np.float32)
        best, second = cuda.local.array(_THREAD_ROWS, np.float32), cuda.local.array(_THREAD_ROWS, np.float32)
        winner, rows = cuda.local.array(_THREAD_ROWS, np.int32), cuda.local.array(_THREAD_ROWS, np.int64)
        if is_stopped(status):
            return
        thread, first, (center_count, width) = cuda.threadIdx.x, cuda.blockIdx.x * block_rows, pairs.Y.shape
        row_count = min(block_rows, assignment.labels.shape[0] - first)
        if thread == 0:
            scratch[MOVE_WORDS - 1] = 0
        cuda.syncthreads()
        for start in range(0, row_count, THREADS):
            needs_search = start + thread < row_count and reduce_slack(
                assignment, first + start + thread, losses
            )
            slot = reserve_shared_slot(scratch, MOVE_WORDS - 1, needs_search)
            if needs_search:
                scratch[np.uint64(slot)] = start + thread
        cuda.syncthreads()
        count = scratch[MOVE_WORDS - 1]
        for start in range(0, count, THREADS * _THREAD_ROWS):
            warp_start = start + (thread - get_lane_id()) * _THREAD_ROWS
            for r in range(_THREAD_ROWS):
                rows[r] = first + scratch[np.uint64(min(warp_start + LANES * r + get_lane_id(), count - 1))]
                best[r], second[r], winner[r] = math.inf, math.inf, 0
                for column in range(padded_width):
                    x[r, column] = (
                        pairs.x_points[np.uint64(rows[r]), column] if column < width else np.float32(0)
                    )
            for first_center in range(0, center_count, stage_size):
                staged_count = np.int32(min(stage_size, center_count - first_center))
                if start == 0 or center_count > stage_size:
                    cuda.syncthreads()
                    for index in range(thread, staged_count * padded_width, THREADS):
                        j = np.uint64(first_center + index // padded_width)
                        column = index % padded_width
                        staged[np.uint64(index)] = (
                            pairs.y_points[j, column] if column < width else np.float32(0)
                        )
                    cuda.syncthreads()
                for offset in range(staged_count if warp_start < count else np.int32(0)):
                    for r in range(_THREAD_ROWS):
                        score = np.float32(0)
                        for column in range(padded_width):
                            difference = x[r, column] - staged[np.uint64(offset * padded_width + column)]
                            score = fma(difference, difference, score)
                        winner[r] = select(score < best[r], np.int32(first_center + offset), winner[r])
                        second[r], best[r] = min(second[r], max(score, best[r])), min(score, best[r])
            # A loop over the two rows would stay rolled, and move their state to local memory.
            if warp_start + get_lane_id() < count:
                record_row(pairs, assignment, rows[0], best[0], second[0], winner[0])
            if warp_start + LANES + get_lane_id() < count:
                record_row(pairs, assignment, rows[1], best[1], second[1], winner[1])
        cuda.syncthreads()
        if count > 0:
            finish_block(assignment.labels, first, row_count, scratch, sums)

    return assign_low_dim


def assign_rows(
    exact_distance: Callable[..., float],
    pairs: DistanceOperands,
    assignment: AssignmentState,
    losses: Array,
    sums: Any,
    status: Array,
) -> None:
    """Label the rows whose slack `losses` use up. `sums` is empty, or the (terms, counted, sums) to
    update."""
    padded_width = MAX_COLUMNS // 2 if pairs.Y.shape[1] <= MAX_COLUMNS // 2 else MAX_COLUMNS
    kernel = _make_kernel(exact_distance, padded_width, _update_sums if sums else _skip_sums)
    block_rows = max(count_block_rows(row_count := len(assignment.labels)), THREADS)
    launch_kernel(
        kernel, -(-row_count // block_rows), THREADS, pairs, assignment, losses, block_rows, sums or 0, status
    )
