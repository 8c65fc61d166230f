"""One round of greedy k-means++ for every problem of a batch, in four launches and without the host."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.exact import add_exact_product, add_exact_square, compute_cosine_from_dot
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.kmeans.batch import Problems
from gpuclust_kernels.kmeans.seeding import compute_gain_rounding_constant, sample_row, sum_in_order
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import THREADS_PER_BLOCK, for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.rounding import round_to_multiple

CANDIDATE_BATCH_SIZE = 8  # candidates that share one read of a row


class BatchSeeding(NamedTuple):
    """The first axis of every array but `uniforms` is the problem."""

    uniforms: Array  # (rounds, candidates)
    columns: Array  # (features, rows): the transposed rows, so that a warp's loads coalesce
    closest: Array  # (rows,): the cost to the closest seed
    marks: Array  # (rows,) int32: bit c is set if candidate c would be closer
    chunk_totals: Array
    candidates: Array  # indices into `Problems.X`
    candidate_values: Array  # (features, candidates padded to whole batches) in float64
    gains: Array
    rounding_constants: Array  # of the gains; 0 once the problem's potential is 0
    seeds: Array
    seed_counts: Array


@device_function
def _draw_candidate(item: int, problems: Problems, state: BatchSeeding, chunk_size: int) -> None:
    b, slot = item // state.gains.shape[1], item % state.gains.shape[1]
    total = sum_in_order(state.chunk_totals[b], 0, state.chunk_totals.shape[1])
    if slot == 0:
        state.rounding_constants[b] = select(total > 0.0, compute_gain_rounding_constant(total), 0.0)
    if total > 0.0:
        uniform = state.uniforms[state.seed_counts[b] - 1, slot]
        i = b * problems.n_rows + sample_row(
            state.closest[b], problems.weights, state.chunk_totals[b], chunk_size, total, uniform
        )
        state.candidates[b, slot], state.gains[b, slot] = i, 0.0
        for column in range(problems.X.shape[1]):
            state.candidate_values[b, column, slot] = np.float64(problems.X[i, column])


@cache
def _make_scoring_kernel(is_cosine: bool) -> Callable[..., None]:
    accumulate = add_exact_product if is_cosine else add_exact_square

    def score_candidates(problems: Problems, state: BatchSeeding, blocks_per_problem: int) -> None:
        """A thread computes one row's exact cost to every candidate. The gains sum exactly in any order."""
        totals = cuda.local.array(CANDIDATE_BATCH_SIZE, np.float64)
        b = np.uint64(cuda.blockIdx.x // blocks_per_problem)
        index = cuda.blockIdx.x % blocks_per_problem * THREADS_PER_BLOCK + cuda.threadIdx.x
        row, rounding_constant = np.uint64(min(index, problems.n_rows - 1)), state.rounding_constants[b]
        if rounding_constant == 0.0:
            return
        closest, marks, n_candidates = (
            select(index < problems.n_rows, state.closest[b, row], 0.0),
            0,
            state.gains.shape[1],
        )
        for first in range(0, n_candidates, CANDIDATE_BATCH_SIZE):
            for c in range(CANDIDATE_BATCH_SIZE):
                totals[c] = 0.0
            for column in range(problems.X.shape[1]):
                value = np.float64(state.columns[b, np.uint64(column), row])
                for c in range(CANDIDATE_BATCH_SIZE):
                    other = state.candidate_values[b, np.uint64(column), np.uint64(first + c)]
                    totals[c] = accumulate(totals[c], value, other, 2.0)
            for c in range(CANDIDATE_BATCH_SIZE):
                if first + c < n_candidates:
                    cost = totals[c]
                    if is_cosine:
                        square = problems.squares[np.int64(b) * problems.n_rows + np.int64(row)]
                        cost = compute_cosine_from_dot(
                            cost, square * problems.squares[state.candidates[b, first + c]]
                        )
                    marks |= select(cost < closest, 1 << first + c, 0)
                    gain = reduce_sum(round_to_multiple(max(closest - cost, 0.0), rounding_constant), LANES)
                    if get_lane_id() == 0 and gain > 0.0:
                        cuda.atomic.add(state.gains, (b, np.uint64(first + c)), gain)
        if index < problems.n_rows:
            state.marks[b, row] = marks

    return score_candidates


@cache
def _make_adding_kernel(is_cosine: bool) -> Callable[..., None]:
    compute_cost = METRIC_OPS["cosine" if is_cosine else "sqeuclidean"].exact_distance

    @device_function
    def add_seed(i: int, problems: Problems, state: BatchSeeding) -> None:
        """Lower the cost of row `i`, if its problem's best candidate marked it."""
        b, winner = i // problems.n_rows, 0
        row = i - b * problems.n_rows
        if state.rounding_constants[b] != 0.0 and (row == 0 or state.marks[b, row] != 0):
            for slot in range(1, state.gains.shape[1]):
                winner = select(state.gains[b, slot] > state.gains[b, winner], slot, winner)
            if (state.marks[b, row] >> winner) & 1 != 0:
                state.closest[b, row] = compute_cost(
                    problems.X, i, problems.X, state.candidates[b, winner], 2.0
                )
            if row == 0:
                state.seeds[b, state.seed_counts[b]] = state.candidates[b, winner]
                state.seed_counts[b] += 1

    return add_seed


@device_function
def _sum_chunk(item: int, state: BatchSeeding, chunk_size: int) -> None:
    b, chunk = item // state.chunk_totals.shape[1], item % state.chunk_totals.shape[1]
    stop = min((chunk + 1) * chunk_size, state.closest.shape[1])
    state.chunk_totals[b, chunk] = sum_in_order(state.closest[b], chunk * chunk_size, stop)


def add_seeds(problems: Problems, state: BatchSeeding, is_cosine: bool, chunk_size: int) -> None:
    """Make each problem's candidate of the highest gain a seed."""
    for_each(_make_adding_kernel(is_cosine), state.closest.size, problems, state)
    for_each(_sum_chunk, state.chunk_totals.size, state, chunk_size)


def score_new_candidates(problems: Problems, state: BatchSeeding, is_cosine: bool, chunk_size: int) -> None:
    for_each(_draw_candidate, state.gains.size, problems, state, chunk_size)
    blocks = -(-problems.n_rows // THREADS_PER_BLOCK)
    kernel = _make_scoring_kernel(is_cosine)
    launch_kernel(kernel, blocks * len(state.gains), THREADS_PER_BLOCK, problems, state, blocks)
