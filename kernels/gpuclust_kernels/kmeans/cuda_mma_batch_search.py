"""Nearest centers of a batch of problems, in one pass of the tensor tile.

A block takes rows of one problem, and scans only that problem's tiles of centers. There is no second pass for
the ambiguous rows. A thread's maxima already show at which offsets within a run its candidates lie, and
whether any lies outside its best run. It lists those offsets in that run, or else in all of its runs.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.cuda_mma_bounds import compute_distance_bounds, compute_similarity_thresholds
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, PADDING_BIAS
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    THREADS_PER_ROW,
    get_fragment_address,
    get_quad_lane,
    get_row_in_block,
    make_tile_mask,
)
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.kmeans.cuda_batch_iteration import CONVERGED
from gpuclust_kernels.nearest_center.cuda_mma_search import (
    RUN_LENGTH,
    Operands,
    prefetch_packed_row,
    reduce_own_top_two,
    reset_top_two,
    update_top_two,
)
from gpuclust_kernels.nearest_center.cuda_refine import CANDIDATE_SETS, OVERFLOW
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState, compute_slack
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import count_lower_lanes, get_lane_id, reserve_list_slots
from gpuclust_kernels.runtime.lanes import LANES, ballot, count_bits, shuffle
from gpuclust_kernels.runtime.primitives import Array, select

_THREAD_SETS = CANDIDATE_SETS // THREADS_PER_ROW  # one for each tile
_EVERY_RUN = sum(1 << first for first in range(0, COLUMNS_PER_THREAD, RUN_LENGTH))


@device_function
def _hide_padding(item: int, biases: Array, n_clusters: int, stride: int) -> None:
    if item % stride >= n_clusters:
        biases[item] = PADDING_BIAS


@device_function
def _store_candidates(sets: Array, slot: int, offsets: int, best_run: int, start: int, stop: int) -> None:
    """Store this thread's sets of the centers `start` to `stop`. `best_run` is -1 if any run may count."""
    for index in range(_THREAD_SETS):
        j = start + index * MMA_TILE_SIZE + get_quad_lane() * COLUMNS_PER_THREAD
        entry = j << 32 | offsets * _EVERY_RUN & (1 << min(max(stop - j, 0), COLUMNS_PER_THREAD)) - 1
        entry = select(stop - start > _THREAD_SETS * MMA_TILE_SIZE, OVERFLOW, entry)
        entry = select(best_run < 0, entry, select(index == 0, best_run << 32 | offsets, 0))
        sets[np.uint64(slot), np.uint64(index * THREADS_PER_ROW + get_quad_lane())] = entry


@cache
def _make_ranking_kernel(tile: Tile) -> Callable[..., None]:
    block_rows, scan_tiles = tile.thread_count, tile.make_scan(update_top_two)

    @tile.configure_kernel
    def rank_problems(
        operands: Operands,
        shape: tuple,
        states: Array,
        assignment: AssignmentState,
        ambiguous: Array,
        sets: Array,
    ) -> None:
        """A block labels `block_rows` rows of one problem at a time, and each thread records one of them."""
        shared = cuda.shared.array(0, np.int32, alignment=128)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        offset_maxima = cuda.local.array((ROWS_PER_THREAD, RUN_LENGTH), np.float32)
        winner = cuda.local.array(ROWS_PER_THREAD, np.int32)
        best = cuda.local.array(ROWS_PER_THREAD, np.float32)
        second = cuda.local.array(ROWS_PER_THREAD, np.float32)
        tile_maxima = cuda.local.array(ROWS_PER_THREAD, np.float32)
        (error_model, rows, centers), top_two = operands, (offset_maxima, best, second, winner)
        n_rows, n_clusters, tile_count, blocks_per_problem = shape
        for block in range(cuda.blockIdx.x, states.shape[0] * blocks_per_problem, cuda.gridDim.x):
            b = np.int64(np.uint32(block) // np.uint32(blocks_per_problem))
            if states[np.uint64(b)] == CONVERGED:
                continue
            first_row, last_row = (
                b * n_rows + (block - b * blocks_per_problem) * block_rows,
                (b + 1) * n_rows - 1,
            )
            for r in range(ROWS_PER_THREAD):
                sources[r] = get_fragment_address(rows, min(first_row + get_row_in_block(r), last_row))
            reset_top_two(top_two)
            index = first_row + get_row_in_block(get_quad_lane())
            prefetch_packed_row(
                rows, min(index + cuda.gridDim.x * block_rows, assignment.labels.shape[0] - 1)
            )
            for first in range(b * tile_count, (b + 1) * tile_count, LANES):
                tiles = make_tile_mask(first, (b + 1) * tile_count)
                scan_tiles(shared, sources, centers, first, tiles, scores, (top_two, tile_maxima))
            i, (negated_best, label, negated_second) = min(index, last_row), reduce_own_top_two(top_two)
            slack = compute_slack(
                assignment,
                i,
                compute_distance_bounds(error_model, rows, i, centers, -negated_best)[1],
                compute_distance_bounds(error_model, rows, i, centers, -negated_second)[0],
            )
            is_ambiguous = (index == i) & (not slack > np.float32(0))
            if index == i:
                assignment.labels[np.uint64(i)] = label
            lanes = ballot(is_ambiguous)
            if lanes == 0:
                continue
            slot = reserve_list_slots(ambiguous, count_bits(lanes)) + count_lower_lanes(lanes)
            if is_ambiguous:
                ambiguous[np.uint64(slot)], assignment.slack[np.uint64(i)] = i, slack
            limit = compute_similarity_thresholds(error_model, rows, i, centers, -slack)[0]
            slot, start = select(is_ambiguous, slot, sets.shape[0]), b * tile_count * MMA_TILE_SIZE
            for r in range(ROWS_PER_THREAD):
                owner, offsets = (get_lane_id() & -THREADS_PER_ROW) + r, 0
                row_slot, row_limit = shuffle(slot, owner), shuffle(limit, owner)
                for c in range(RUN_LENGTH):
                    offsets |= select(offset_maxima[r, c] >= row_limit, 1 << c, 0)
                if row_slot < sets.shape[0]:
                    best_run = select(second[r] >= row_limit, -1, np.int64(winner[r]))
                    _store_candidates(sets, row_slot, offsets, best_run, start, start + n_clusters)

    return rank_problems


def rank_rows(
    tile: Tile,
    operands: Operands,
    n_clusters: int,
    states: Array,
    assignment: AssignmentState,
    ambiguous: Array,
    sets: Array,
) -> None:
    """Label the rows of the problems that have not converged. List the `ambiguous` ones, and their `sets`."""
    biases, n_problems = operands.centers.biases, len(states)
    n_rows, stride = len(assignment.labels) // n_problems, len(biases) // n_problems
    if stride > n_clusters:
        for_each(_hide_padding, len(biases), biases, n_clusters, stride)
    blocks_per_problem = math.ceil(n_rows / tile.thread_count)
    shape = n_rows, n_clusters, stride // MMA_TILE_SIZE, blocks_per_problem
    blocks = tile.count_blocks(n_problems * blocks_per_problem * tile.thread_count)
    args = operands, shape, states, assignment, ambiguous, sets
    launch_kernel(_make_ranking_kernel(tile), blocks, tile.thread_count, *args)
