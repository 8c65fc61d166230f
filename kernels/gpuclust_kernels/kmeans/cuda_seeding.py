"""Scores the candidates of a k-means++ round and adds the best as a seed, without the host.

Three steps keep most pairs from an exact distance. The triangle inequality rules out a row whose seed
lies far from every candidate. The other rows are read once, in float16 on tensor cores or else in their
preprocessed type. Only the pairs that this leaves open are measured exactly.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.centroids.cuda_sums import MAX_BLOCK_ROWS, THREADS, count_block_rows
from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.cuda_mma_bounds import MmaErrorModel, compute_similarity_thresholds
from gpuclust_kernels.distances.cuda_mma_packing import Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import ROWS_PER_THREAD, THREADS_PER_ROW, get_fragment_address
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmeans.cuda_sampling import IS_EXHAUSTED, SEED_COUNT, Round
from gpuclust_kernels.kmeans.seeding import SeedingState, compute_rounded_gain
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, kernel_options
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import load_words, multiply_fragments
from gpuclust_kernels.runtime.cuda.warps import (
    get_lane_id,
    reduce_min,
    reduce_or,
    reduce_sum,
    reserve_shared_slot,
)
from gpuclust_kernels.runtime.lanes import LANES, ballot, find_lowest_bit, shuffle
from gpuclust_kernels.runtime.primitives import Array, fma, multiply_unfused, select

_BATCH_SIZE = 8  # candidates that share one read of a row
_CHUNK_BYTES = 64  # of a packed row, for two `mma` instructions
_TEAM = 8


class Filter(NamedTuple):
    """What rules out a pair of a row and a candidate."""

    points: Array  # the preprocessed rows
    # For each row: a candidate beyond this distance between preprocessed rows is no closer than its seed.
    limits: Array
    owners: Array  # int32, for each row: its closest seed
    seed_rows: Array  # int64, for each seed
    separations: Array  # for each seed: the distance between its preprocessed row and the nearest candidate's
    abs_errors: Array  # what each row adds to the margin, or empty
    error_bound: ErrorBound


class TensorFilter(NamedTuple):
    error_model: MmaErrorModel
    rows: Float16Rows


@device_function
def _filter_preprocessed(i: int, filter: Filter, tensor: Any, candidates: Array) -> int:
    """The set of candidates that may be closer to row `i` than its seed."""
    points, limit, passed = filter.points, filter.limits[np.uint64(i)], 0
    for slot in range(candidates.shape[0]):
        row, score = np.uint64(candidates[slot]), limit - limit
        for column in range(points.shape[1]):
            difference = points[np.uint64(i), column] - points[row, column]
            score = fma(difference, difference, score)
        passed |= select(math.sqrt(score) > limit, 0, 1 << slot)
    return passed


@device_function
def _filter_packed(i: int, filter: Filter, tensor: TensorFilter, candidates: Array) -> int:
    """The same on tensor cores. The whole warp calls, and each quad multiplies the rows of its four
    threads."""
    scores = cuda.local.array((ROWS_PER_THREAD, 2), np.float32)
    sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
    (error_model, rows), last, member, passed = (
        tensor,
        candidates.shape[0] - 1,
        get_lane_id() & (THREADS_PER_ROW - 1),
        0,
    )
    threshold = compute_similarity_thresholds(error_model, rows, i, rows, filter.limits[np.uint64(i)])[0]
    for r in range(ROWS_PER_THREAD):
        sources[r] = get_fragment_address(rows, shuffle(i, get_lane_id() - member + r))
    for first in range(0, last + 1, _BATCH_SIZE):
        other = get_fragment_address(
            rows, candidates[np.uint64(min(first + get_lane_id() // THREADS_PER_ROW, last))]
        )
        for c in range(2):
            bias = rows.biases[np.uint64(candidates[np.uint64(min(first + 2 * member + c, last))])]
            for r in range(ROWS_PER_THREAD):
                scores[r, c] = bias
        for offset in range(0, 4 * rows.words.shape[1], _CHUNK_BYTES):
            b = load_words(other + offset)
            x = load_words(sources[0] + offset)
            y = load_words(sources[1] + offset)
            z, w = load_words(sources[2] + offset), load_words(sources[3] + offset)
            multiply_fragments((x[0], y[0], x[1], y[1]), b[0], b[1], scores, 0, 0)
            multiply_fragments((z[0], w[0], z[1], w[1]), b[0], b[1], scores, 2, 0)
            multiply_fragments((x[2], y[2], x[3], y[3]), b[2], b[3], scores, 0, 0)
            multiply_fragments((z[2], w[2], z[3], w[3]), b[2], b[3], scores, 2, 0)
        reached = np.int32(0)  # a byte for each of the quad's rows
        for r in range(ROWS_PER_THREAD):
            row_threshold = shuffle(threshold, get_lane_id() - member + r)
            for c in range(2):
                reached = np.int32(
                    reached | select(scores[r, c] >= row_threshold, 1 << 8 * r + 2 * member + c, 0)
                )
        passed |= (reduce_or(reached, THREADS_PER_ROW) >> 8 * member & 255) << first
    return passed & ((2 << last) - 1)


def _measure_separations(filter: Filter, state: Round) -> None:
    """A warp takes one seed at a time, and each of its teams one candidate."""
    points, last = filter.points, state.candidates.shape[0] - 1
    if state.status[IS_EXHAUSTED] != 0:
        return
    for seed in range(cuda.grid(1) // LANES, state.status[SEED_COUNT] - 1, cuda.gridsize(1) // LANES):
        row, zero = (
            np.uint64(filter.seed_rows[seed]),
            filter.error_bound.abs_error - filter.error_bound.abs_error,
        )
        nearest = zero + np.float32(math.inf)
        for first in range(0, last + 1, LANES // _TEAM):
            other, score = np.uint64(state.candidates[min(first + get_lane_id() // _TEAM, last)]), zero
            for column in range(get_lane_id() & (_TEAM - 1), points.shape[1], _TEAM):
                difference = points[row, np.uint64(column)] - points[other, np.uint64(column)]
                score = fma(difference, difference, score)
            nearest = min(nearest, reduce_sum(score, _TEAM))
        nearest = reduce_min(nearest, LANES)
        if get_lane_id() == 0:
            filter.separations[seed] = math.sqrt(nearest)


@cache
def _make_scoring_kernel(
    exact_distance: Callable[..., float], filter_row: Callable[..., int]
) -> Callable[..., None]:
    @kernel_options(max_threads=THREADS, min_blocks=3)
    def score_candidates(
        seeds: SeedingState, filter: Filter, tensor: Any, state: Round, block_rows: int
    ) -> None:
        """A block takes `block_rows` rows, and lists those that each step leaves open in shared memory."""
        near_rows = cuda.shared.array(MAX_BLOCK_ROWS, np.int32)
        open_rows = cuda.shared.array(MAX_BLOCK_ROWS, np.int32)
        open_sets, counts = cuda.shared.array(MAX_BLOCK_ROWS, np.int32), cuda.shared.array(2, np.int32)
        if state.status[IS_EXHAUSTED] != 0:
            return
        thread, first, rel_factor = (
            cuda.threadIdx.x,
            cuda.blockIdx.x * block_rows,
            filter.error_bound.rel_factor,
        )
        row_count = min(block_rows, seeds.closest.shape[0] - first)
        if thread < 2:
            counts[thread] = 0
        cuda.syncthreads()
        for start in range(thread - get_lane_id(), row_count, THREADS):
            i = np.uint64(first + min(start + get_lane_id(), row_count - 1))
            # The row's seed, and any candidate that is closer, both lie within its limit.
            max_separation = (filter.limits[i] + filter.limits[i]) * rel_factor * rel_factor * rel_factor
            is_near = (
                start + get_lane_id() < row_count
                and not filter.separations[np.uint64(filter.owners[i])] > max_separation
            )
            slot = reserve_shared_slot(counts, 0, is_near)
            if is_near:
                near_rows[np.uint64(slot)] = start + get_lane_id()
        cuda.syncthreads()
        for start in range(thread - get_lane_id(), counts[0], THREADS):
            offset = near_rows[np.uint64(min(start + get_lane_id(), counts[0] - 1))]
            passed = filter_row(first + offset, filter, tensor, state.candidates)
            is_open = (start + get_lane_id() < counts[0]) & (passed != 0)
            slot = reserve_shared_slot(counts, 1, is_open)
            if is_open:
                open_rows[np.uint64(slot)], open_sets[np.uint64(slot)] = offset, passed
        cuda.syncthreads()
        total = 0.0  # of the candidate with this lane's number
        for start in range(thread - get_lane_id(), counts[1], THREADS):
            index = np.uint64(min(start + get_lane_id(), counts[1] - 1))
            row = first + open_rows[index]
            passed = select(start + get_lane_id() < counts[1], open_sets[index] + 0, 0)
            marks = 0
            while ballot(passed != 0) != 0:
                slot, gain = find_lowest_bit(passed | 1 << LANES), 0.0
                if passed != 0:
                    saving = seeds.closest[row] - exact_distance(
                        seeds.X, row, seeds.X, state.candidates[slot], 2.0
                    )
                    gain = compute_rounded_gain(
                        max(saving, 0.0), get_row_value(seeds.weights, row), state.rounding_constant[0]
                    )
                    passed, marks = passed & (passed - 1), marks | select(saving > 0.0, 1 << slot, 0)
                for other in range(state.candidates.shape[0]):
                    if ballot(slot == other) != 0:
                        warp_gain = reduce_sum(select(slot == other, gain, 0.0), LANES)
                        total += select(get_lane_id() == other, warp_gain, 0.0)
            if marks != 0:
                seeds.marks[row] = marks
        if total > 0.0:
            cuda.atomic.add(state.gains, get_lane_id(), total)

    return score_candidates


@cache
def _make_adding_kernel(metric_ops: MetricOps, chunk_size: int) -> Callable[..., None]:
    exact_distance, radius = metric_ops.exact_distance, metric_ops.to_approx_distance

    def add_seed(seeds: SeedingState, filter: Filter, state: Round) -> None:
        """A block takes a chunk of rows, and adds up its total again if the best candidate wins any."""
        terms, i, winner = cuda.shared.array(chunk_size, np.float64, alignment=16), cuda.grid(1), 0
        if state.status[IS_EXHAUSTED] != 0:
            return
        for slot in range(1, state.gains.shape[0]):
            winner = select(state.gains[slot] > state.gains[winner], slot, winner)
        seed, row, is_closer = state.status[SEED_COUNT] - 1, state.candidates[winner], False
        if i == 0:
            filter.seed_rows[seed] = row
        if i < seeds.closest.shape[0] and (seed == 0 or seeds.marks[i] != 0):
            is_closer, seeds.marks[i] = seed == 0 or (seeds.marks[i] >> winner) & 1 != 0, 0
        if is_closer:
            seeds.closest[i] = cost = exact_distance(seeds.X, i, seeds.X, row, 2.0)
            rel_factor, abs_error = filter.error_bound
            if filter.abs_errors.shape[0] > 0:
                abs_error += filter.abs_errors[i]
            filter.limits[i], filter.owners[i] = (radius(cost, 2.0) + abs_error) * rel_factor, seed
        if cuda.syncthreads_or(np.int32(is_closer)) != 0:
            terms[cuda.threadIdx.x] = (
                multiply_unfused(get_row_value(seeds.weights, i), seeds.closest[i])
                if i < seeds.closest.shape[0]
                else 0.0
            )
            cuda.syncthreads()
            if cuda.threadIdx.x == 0:
                total = 0.0
                for index in range(chunk_size):
                    total += terms[index]
                state.chunk_totals[cuda.blockIdx.x] = total

    return add_seed


def score_candidates(
    metric_ops: MetricOps, seeds: SeedingState, filter: Filter, tensor: TensorFilter | None, state: Round
) -> None:
    """Mark the rows that each candidate would bring closer, and add their savings to its gain."""
    launch_kernel(
        _measure_separations,
        get_grid_stride_blocks(len(filter.seed_rows), THREADS // LANES),
        THREADS,
        filter,
        state,
    )
    kernel = _make_scoring_kernel(
        metric_ops.exact_distance, _filter_packed if tensor else _filter_preprocessed
    )
    block_rows = max(count_block_rows(len(seeds.X)), THREADS)
    launch_kernel(
        kernel, -(-len(seeds.X) // block_rows), THREADS, seeds, filter, tensor or 0, state, block_rows
    )


def add_seed(
    metric_ops: MetricOps, seeds: SeedingState, filter: Filter, state: Round, chunk_size: int
) -> None:
    """Make the candidate of the highest gain a seed. The first seed takes every row."""
    launch_kernel(
        _make_adding_kernel(metric_ops, chunk_size), len(state.chunk_totals), chunk_size, seeds, filter, state
    )
