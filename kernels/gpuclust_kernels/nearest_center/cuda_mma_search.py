"""Nearest centers from the tensor tile, stepping up in precision for the rows that need it.

1. The tile finds each row's two best scores, which decide most rows.
2. For the ambiguous rows it runs again, and records the candidates that could be the nearest.
3. `cuda_refine` scores those in float32, and exact distances decide among any that still overlap.

A row with too many candidates is left to the plain tile. With `GroupBounds`, both passes skip the tiles that
no row of a block needs.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import compute_lower_bound, compute_upper_bound
from gpuclust_kernels.distances.cuda_mma_bounds import (
    MmaErrorModel,
    compute_distance_bounds,
    compute_similarity_thresholds,
)
from gpuclust_kernels.distances.cuda_mma_packing import PADDING_BIAS, Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    THREADS_PER_ROW,
    count_tiles,
    get_fragment_address,
    get_max_similarity,
    get_quad_lane,
    get_row_in_block,
    get_threshold_mask,
    make_tile_mask,
)
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.nearest_center.cuda_mma_center_groups import (
    GroupBounds,
    collect_groups,
    get_group,
    has_groups,
)
from gpuclust_kernels.nearest_center.cuda_refine import CANDIDATE_SETS, OVERFLOW
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState, get_row_error_bound, record_label
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import get_global_address, prefetch_line
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, get_list_length, reduce_two_smallest
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, ballot
from gpuclust_kernels.runtime.primitives import Array, Number, select

RUN_LENGTH = 8
_CACHE_LINE_BYTES, _MAX_PREFETCH_BYTES = 128, 512


class Operands(NamedTuple):
    error_model: MmaErrorModel
    rows: Float16Rows
    centers: Float16Rows


@device_function
def _get_listed(listed: Array, index: int, count: int) -> int:
    """The last row repeats past the end of the list."""
    return listed[np.uint64(min(index, count - 1))]


@device_function
def _select_tiles(centers: Float16Rows, bounds: GroupBounds, groups: Number, first: Number) -> Number:
    """Those of the LANES tiles from `first` that lie in `groups`. The whole warp calls."""
    group = min((first + get_lane_id()) >> bounds.tile_shift, LANES - 1)
    return make_tile_mask(first, count_tiles(centers)) & ballot((groups >> group) & 1 != 0)


@device_function
def prefetch_packed_row(rows: Float16Rows, i: int) -> None:
    pitch = 4 * rows.words.shape[1]
    for offset in range(0, _MAX_PREFETCH_BYTES, _CACHE_LINE_BYTES):
        if offset < pitch:
            prefetch_line(get_global_address(rows.words) + i * pitch + offset)
    prefetch_line(get_global_address(rows.biases) + 4 * i)
    prefetch_line(get_global_address(rows.abs_errors) + 4 * i)


@device_function
def reset_top_two(top_two: tuple) -> None:
    offset_maxima, best, second, winner = top_two
    for r in range(ROWS_PER_THREAD):
        best[r], second[r], winner[r] = PADDING_BIAS, PADDING_BIAS, 0
        for c in range(RUN_LENGTH):
            offset_maxima[r, c] = PADDING_BIAS


@device_function
def update_top_two(scores: Array, j: int, top_two: tuple, tile_maxima: Array) -> None:
    """Keep the best two runs of RUN_LENGTH scores, and the best score at each offset within a run.

    The runner-up differs from the winner in its run or in its offset, so it is second in one of the two. That
    takes half the instructions of following single scores, and at narrow widths those are what takes time.
    """
    offset_maxima, best, second, winner = top_two
    for r in range(ROWS_PER_THREAD):
        for first in range(0, COLUMNS_PER_THREAD, RUN_LENGTH):
            maximum = scores[r, first]
            for c in range(RUN_LENGTH):
                maximum = max(maximum, scores[r, first + c]) if c > 0 else maximum
                offset_maxima[r, c] = max(offset_maxima[r, c], scores[r, first + c])
            winner[r] = select(maximum > best[r], np.int32(j + first), winner[r])
            second[r], best[r] = max(second[r], min(maximum, best[r])), max(maximum, best[r])
            tile_maxima[r] = max(tile_maxima[r], maximum) if first > 0 else maximum


@device_function
def _reduce_top_two(r: int, top_two: tuple) -> tuple[float, int, float]:
    """Minus a row's best score in its quad, whose that is, and minus the next."""
    offset_maxima, best, second, winner = top_two
    maximum, position, runner_up = np.float32(PADDING_BIAS), winner[r], second[r]
    for c in range(RUN_LENGTH):
        position = select(offset_maxima[r, c] > maximum, np.int32(winner[r] + c), position)
        runner_up, maximum = (
            max(runner_up, min(maximum, offset_maxima[r, c])),
            max(maximum, offset_maxima[r, c]),
        )
    return reduce_two_smallest(-best[r], position, -runner_up, THREADS_PER_ROW)


@device_function
def reduce_own_top_two(top_two: tuple) -> tuple[float, int, float]:
    """`_reduce_top_two` of the row with this thread's index in its quad."""
    result = _reduce_top_two(0, top_two)
    for r in range(1, ROWS_PER_THREAD):
        other_result = _reduce_top_two(r, top_two)
        if get_quad_lane() == r:
            result = other_result
    return result


@device_function
def _reduce_own_row(values: Array) -> float:
    """The maximum over the quad of ``values[get_quad_lane()]``."""
    is_odd, is_upper = get_quad_lane() & 1 != 0, get_quad_lane() & 2 != 0
    sent = select(is_odd, values[0], values[1]), select(is_odd, values[2], values[3])
    lower = max(select(is_odd, values[1], values[0]), cuda.shfl_xor_sync(ALL_LANES, sent[0], 1))
    upper = max(select(is_odd, values[3], values[2]), cuda.shfl_xor_sync(ALL_LANES, sent[1], 1))
    other = cuda.shfl_xor_sync(ALL_LANES, select(is_upper, lower, upper), 2)
    return max(select(is_upper, upper, lower), other)


@cache
def _make_ranking_kernel(tile: Tile) -> Callable[..., None]:
    block_rows = tile.thread_count

    @device_function
    def reduce_tile(
        scores: Array,
        j: int,
        top_two: tuple,
        tile_maxima: Array,
        thread_row: tuple,
        operands: Operands,
        bounds: GroupBounds,
    ) -> None:
        """With groups, also renew the lower bound from the thread's own row to this tile's group."""
        update_top_two(scores, j, top_two, tile_maxima)
        if has_groups(bounds):
            (i, is_real, rel_factor, abs_error, running), group = thread_row, get_group(bounds, j)
            score = _reduce_own_row(tile_maxima)
            running[0] = max(score, running[0]) if np.float32(group) == running[1] else score
            running[1] = np.float32(group)
            distance = compute_distance_bounds(
                operands.error_model, operands.rows, i, operands.centers, running[0]
            )[0]
            if is_real:
                bounds.lower[np.uint64(i), group] = compute_lower_bound(distance, rel_factor, abs_error)

    scan_tiles = tile.make_scan(reduce_tile)

    @tile.configure_kernel
    def rank_tiles(
        operands: Operands, bounds: GroupBounds, listed: Array, assignment: AssignmentState, ambiguous: Array
    ) -> None:
        """A block labels `block_rows` listed rows at a time, and each thread records one of them."""
        shared = cuda.shared.array(0, np.int32, alignment=128)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        offset_maxima = cuda.local.array((ROWS_PER_THREAD, RUN_LENGTH), np.float32)
        winner = cuda.local.array(ROWS_PER_THREAD, np.int32)
        best = cuda.local.array(ROWS_PER_THREAD, np.float32)
        second = cuda.local.array(ROWS_PER_THREAD, np.float32)
        tile_maxima, running = cuda.local.array(ROWS_PER_THREAD, np.float32), cuda.local.array(2, np.float32)
        (error_model, rows, centers), top_two = operands, (offset_maxima, best, second, winner)
        count, stride = get_list_length(listed), cuda.gridDim.x * block_rows
        for first_index in range(cuda.blockIdx.x * block_rows, count, stride):
            index = first_index + get_row_in_block(get_quad_lane())
            i = _get_listed(listed, index, count)
            for r in range(ROWS_PER_THREAD):
                sources[r] = get_fragment_address(
                    rows, _get_listed(listed, first_index + get_row_in_block(r), count)
                )
            reset_top_two(top_two)
            groups = np.int32(-1)
            if has_groups(bounds):
                groups = collect_groups(bounds, listed, first_index, min(first_index + block_rows, count))
            prefetch_packed_row(rows, _get_listed(listed, index + stride, count))
            rel_factor, abs_error = get_row_error_bound(assignment, i)
            running[0], running[1] = PADDING_BIAS, -1
            state = top_two, tile_maxima, (i, index < count, rel_factor, abs_error, running), operands, bounds
            for first in range(0, count_tiles(centers), LANES):
                scan_tiles(
                    shared,
                    sources,
                    centers,
                    first,
                    _select_tiles(centers, bounds, groups, first),
                    scores,
                    state,
                )
            result = reduce_own_top_two(top_two)
            nearest_distance, label = (
                compute_distance_bounds(error_model, rows, i, centers, -result[0])[1],
                result[1],
            )
            second_distance = compute_distance_bounds(error_model, rows, i, centers, -result[2])[0]
            if has_groups(bounds) and index < count:
                bounds.upper[np.uint64(i)] = compute_upper_bound(nearest_distance, rel_factor, abs_error)
                bounds.lower[np.uint64(i), get_group(bounds, label)] = compute_lower_bound(
                    second_distance, rel_factor, abs_error
                )
                label = bounds.center_order[np.uint64(label)]
            record_label(assignment, i, label, nearest_distance, second_distance, index < count, ambiguous)

    return rank_tiles


@device_function
def _record_candidates(
    scores: Array, j: int, first_index: int, limits: Array, counts: Array, out: Array
) -> None:
    """Each thread has its own share of a row's sets, so it needs no atomic operation."""
    for r in range(ROWS_PER_THREAD):
        if get_max_similarity(scores, r) >= limits[r]:
            slot = np.uint64(
                min(counts[r], CANDIDATE_SETS // THREADS_PER_ROW - 1) * THREADS_PER_ROW + get_quad_lane()
            )
            entry = np.int64(j) << 32 | get_threshold_mask(scores, r, limits[r])
            out[np.uint64(first_index + get_row_in_block(r)), slot] = select(
                counts[r] < CANDIDATE_SETS // THREADS_PER_ROW, entry, OVERFLOW
            )
            counts[r] += 1


@cache
def _make_candidate_kernel(tile: Tile) -> Callable[..., None]:
    block_rows, scan_tiles = tile.thread_count, tile.make_scan(_record_candidates)

    @tile.configure_kernel
    def list_candidates(
        operands: Operands, bounds: GroupBounds, listed: Array, slack: Array, out: Array
    ) -> None:
        """Record the centers that may lie within minus each listed row's `slack`, for as many rows as `out`
        holds."""
        shared = cuda.shared.array(0, np.int32, alignment=128)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        limits = cuda.local.array(ROWS_PER_THREAD, np.float32)
        counts, (error_model, rows, centers) = cuda.local.array(ROWS_PER_THREAD, np.int32), operands
        count = min(get_list_length(listed), out.shape[0])
        for first_index in range(cuda.blockIdx.x * block_rows, count, cuda.gridDim.x * block_rows):
            index = first_index + get_row_in_block(get_quad_lane())
            i = _get_listed(listed, index, count)
            limit = compute_similarity_thresholds(error_model, rows, i, centers, -slack[np.uint64(i)])[0]
            limit = select(index < count, limit, np.float32(math.inf))
            for r in range(ROWS_PER_THREAD):
                sources[r] = get_fragment_address(
                    rows, _get_listed(listed, first_index + get_row_in_block(r), count)
                )
                limits[r], counts[r] = (
                    cuda.shfl_sync(ALL_LANES, limit, np.int32((get_lane_id() & -THREADS_PER_ROW) + r)),
                    0,
                )
            for r in range(ROWS_PER_THREAD):
                if first_index + get_row_in_block(r) < count:
                    for slot in range(CANDIDATE_SETS // THREADS_PER_ROW):
                        out[
                            np.uint64(first_index + get_row_in_block(r)),
                            np.uint64(slot * THREADS_PER_ROW + get_quad_lane()),
                        ] = 0
            groups = np.int32(-1)
            if has_groups(bounds):
                groups = collect_groups(bounds, listed, first_index, min(first_index + block_rows, count))
            for first in range(0, count_tiles(centers), LANES):
                tiles = _select_tiles(centers, bounds, groups, first)
                scan_tiles(shared, sources, centers, first, tiles, scores, (first_index, limits, counts, out))

    return list_candidates


def rank_rows(
    tile: Tile,
    operands: Operands,
    bounds: GroupBounds,
    assignment: AssignmentState,
    lists: tuple[Array, Array],
    out: Array,
) -> None:
    """Label the rows of the first of the `lists`. The second gets the ambiguous ones, and `out` their
    candidates."""
    (listed, ambiguous), threads = lists, tile.thread_count
    kernel = _make_ranking_kernel(tile)
    launch_kernel(
        kernel,
        tile.count_blocks(len(assignment.labels)),
        threads,
        operands,
        bounds,
        listed,
        assignment,
        ambiguous,
    )
    blocks = tile.count_blocks(len(out))
    launch_kernel(
        _make_candidate_kernel(tile), blocks, threads, operands, bounds, ambiguous, assignment.slack, out
    )
