"""Each query's k nearest rows, as a reduction over the tensor tile.

A *run* is the COLUMNS_PER_THREAD consecutive rows that one thread scores against a query. The k-th highest
maximum of any runs is reached by k rows, so it bounds the distance of the k-th nearest, and gives a limit on
the scores that can matter. The tile records the runs that reach a query's limit. It takes the rows in stages
of growing length, and the limits rise between stages. If the rows are in random order, a stage records a few
times k runs. The recorded rows of the runs that reach the final limit get exact distances.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound, compute_candidate_threshold
from gpuclust_kernels.distances.cuda_mma_bounds import (
    MmaErrorModel,
    compute_distance_bounds,
    compute_similarity_thresholds,
)
from gpuclust_kernels.distances.cuda_mma_packing import Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    THREADS_PER_ROW,
    get_fragment_address,
    get_max_similarity,
    get_quad_lane,
    get_row_in_block,
    get_threshold_mask,
    make_tile_mask,
)
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.neighbors.knn import Heaps, offer_distance, offer_pair, sort_heap
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array

RUN_BYTES = 12  # of one recorded run


class Operands(NamedTuple):
    error_model: MmaErrorModel
    queries: Float16Rows
    rows: Float16Rows
    error_bound: ErrorBound  # of float32 distances
    abs_errors: Array  # of each preprocessed query; empty if preprocessing is exact


class Runs(NamedTuple):
    """THREADS_PER_ROW lists for each query, one for each thread that scores it, so that no append is
    atomic."""

    maxima: Array  # (capacity, lists) float32
    members: (
        Array  # (capacity, lists) int64: the run's first position << 32 | its rows that reached the limit
    )
    counts: Array  # (lists,) int32; above the capacity if the list overflowed


class Candidates(NamedTuple):
    indices: Array  # (queries, capacity) int32
    distances: Array  # (queries, capacity) float64
    counts: Array  # (queries,) int32; 0 if the query's runs or candidates overflowed


@device_function
def _record_runs(scores: Array, j: int, first_query: int, limits: Array, counts: Array, runs: Runs) -> None:
    for r in range(ROWS_PER_THREAD):
        maximum = get_max_similarity(scores, r)
        if maximum >= limits[r]:
            slot = np.uint64(min(counts[r], runs.maxima.shape[0] - 1))
            index = np.uint64((first_query + get_row_in_block(r)) * THREADS_PER_ROW + get_quad_lane())
            runs.maxima[slot, index] = maximum
            runs.members[slot, index] = np.int64(j) << 32 | get_threshold_mask(scores, r, limits[r])
            counts[r] += 1


@cache
def _make_collection_kernel(tile: Tile) -> Callable[..., None]:
    block_rows, sweep = tile.thread_count, tile.make_scan(_record_runs)

    @tile.configure_kernel
    def collect_runs(
        queries: Float16Rows,
        rows: Float16Rows,
        first_tile: int,
        stop_tile: int,
        query_limits: Array,
        runs: Runs,
    ) -> None:
        shared = cuda.shared.array(0, np.int32, alignment=128)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        limits = cuda.local.array(ROWS_PER_THREAD, np.float32)
        counts, n_queries = cuda.local.array(ROWS_PER_THREAD, np.int32), query_limits.shape[0]
        for first_query in range(cuda.blockIdx.x * block_rows, n_queries, cuda.gridDim.x * block_rows):
            for r in range(ROWS_PER_THREAD):
                i = first_query + get_row_in_block(r)
                sources[r], limits[r], counts[r] = (
                    get_fragment_address(queries, min(i, n_queries - 1)),
                    math.inf,
                    0,
                )
                if i < n_queries:
                    limits[r], counts[r] = (
                        query_limits[np.uint64(i)],
                        runs.counts[np.uint64(i * THREADS_PER_ROW + get_quad_lane())],
                    )
            for first in range(first_tile, stop_tile, LANES):
                state = first_query, limits, counts, runs
                sweep(shared, sources, rows, first, make_tile_mask(first, stop_tile), scores, state)
            for r in range(ROWS_PER_THREAD):
                i = first_query + get_row_in_block(r)
                if i < n_queries:
                    runs.counts[np.uint64(i * THREADS_PER_ROW + get_quad_lane())] = counts[r]

    return collect_runs


@device_function
def _raise_limit(i: int, operands: Operands, runs: Runs, starts: Array, heaps: Heaps, limits: Array) -> None:
    """Offer the negated maxima from `starts` on to query `i`'s heap. An overflow makes its limit infinite."""
    error_model, queries, rows, error_bound, abs_errors = operands
    capacity, limit = runs.maxima.shape[0], limits[i]
    for index in range(i * THREADS_PER_ROW, (i + 1) * THREADS_PER_ROW):
        count = runs.counts[np.uint64(index)]
        limit = np.float32(math.inf) if count > capacity else limit
        for slot in range(starts[np.uint64(index)], min(count, capacity)):
            offer_distance(
                heaps, i, heaps.distances.shape[1], -runs.maxima[np.uint64(slot), np.uint64(index)], 0
            )
    if limit < math.inf:
        rel_factor = error_bound.rel_factor
        abs_error = error_bound.abs_error + (abs_errors[i] if abs_errors.shape[0] > 0 else np.float32(0))
        kth_distance = compute_distance_bounds(error_model, queries, i, rows, -heaps.distances[i, 0])[1]
        limit = max(
            limit,
            compute_similarity_thresholds(
                error_model,
                queries,
                i,
                rows,
                compute_candidate_threshold(kth_distance, rel_factor, abs_error),
            )[0],
        )
    limits[i] = limit


def run_stage(tile: Tile, operands: Operands, tiles: range, runs: Runs, heaps: Heaps, limits: Array) -> None:
    """Append the runs in `tiles` that reach `limits`, and raise those to what the k best maxima prove."""
    starts = runs.counts.copy()
    args = (operands.queries, operands.rows, tiles.start, tiles.stop, limits, runs)
    launch_kernel(_make_collection_kernel(tile), tile.count_blocks(len(limits)), tile.thread_count, *args)
    for_each(_raise_limit, len(limits), operands, runs, starts, heaps, limits)


@device_function
def _list_candidates(i: int, runs: Runs, limits: Array, order: Array, candidates: Candidates) -> None:
    capacity, count, limit = candidates.indices.shape[1], 0, limits[i]
    for index in range(i * THREADS_PER_ROW, (i + 1) * THREADS_PER_ROW):
        for slot in range(min(runs.counts[np.uint64(index)], runs.maxima.shape[0])):
            if runs.maxima[np.uint64(slot), np.uint64(index)] >= limit:
                entry = runs.members[np.uint64(slot), np.uint64(index)]
                members = entry & ALL_LANES
                while members != 0:
                    row = order[np.uint64((entry >> 32) + find_lowest_bit(members))]
                    candidates.indices[np.uint64(i), np.uint64(min(count, capacity - 1))] = row
                    count, members = count + 1, members & (members - 1)
    candidates.counts[i] = count if count <= capacity else 0


@cache
def _make_distance_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    @device_function
    def measure_candidates(i: int, queries: Array, X: Array, candidates: Candidates) -> None:
        """A warp takes query `i`, and each of its threads one candidate at a time."""
        for slot in range(get_lane_id(), candidates.counts[i], LANES):
            row = np.int64(candidates.indices[np.uint64(i), np.uint64(slot)])
            candidates.distances[np.uint64(i), np.uint64(slot)] = exact_distance(queries, i, X, row, 2.0)

    return measure_candidates


@device_function
def _select_nearest(i: int, candidates: Candidates, heaps: Heaps) -> None:
    for slot in range(candidates.counts[i]):
        index = np.uint64(i), np.uint64(slot)
        offer_pair(heaps, i, heaps.distances.shape[1], candidates.distances[index], candidates.indices[index])
    sort_heap(i, heaps)


def refine_runs(
    exact_distance: Callable[..., float],
    values: tuple[Array, Array],
    order: Array,
    runs: Runs,
    limits: Array,
    candidates: Candidates,
    heaps: Heaps,
) -> None:
    """Fill and sort `heaps` with exact distances. `values` holds the unmodified queries and rows."""
    for_each(_list_candidates, len(limits), runs, limits, order, candidates)
    for_each_leaf(_make_distance_kernel(exact_distance), len(limits), 0, *values, candidates)
    for_each(_select_nearest, len(limits), candidates, heaps)
