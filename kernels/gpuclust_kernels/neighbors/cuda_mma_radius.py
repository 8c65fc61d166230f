"""Radius search on the tensor tile: the neighbors go from the registers to a reduction.

The rows are in BVH order, so a tile is a node with a box, and a thread's columns are a leaf. One block takes
one tile of rows through the tiles near its box, nearest first. The whole warp scores an ambiguous pair again
in float32, and computes the exact distance only if it is still ambiguous.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.distances.cuda_mma_bounds import MmaErrorModel, compute_similarity_thresholds
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    count_tiles,
    get_fragment_address,
    get_max_similarity,
    get_row_in_block,
    get_threshold_mask,
)
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.neighbors.node_tests import RadiusThresholds
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.cuda.warps import compute_team_sq_distance, get_lane_id
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, ballot, find_lowest_bit, shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select


class RadiusOperands(NamedTuple):
    X: Array  # (n_rows, n_features): the unmodified rows, for exact distances
    points: Array  # (n_rows, n_dims) float32: the preprocessed rows
    order: Array  # int32: the row index at each position
    boxes: Array  # (2 * n_dims, n_tiles): the minimum and then the maximum coordinates
    tile_thresholds: (
        Array  # (n_rows, 2): the similarity that is necessary, and the one that is sufficient, for a neighbor
    )
    thresholds: RadiusThresholds  # of the float32 scores


class NeighborReduction(NamedTuple):
    """Device functions of a reduction's `state`. `neighbor_mask` is relative to position `first`."""

    needs_tile: Callable[..., bool]  # (state, tile, other_tile); constant during a launch
    is_active: Callable[..., bool]  # (state, i): whether more neighbors could change the row's result
    needs_pair: Callable[..., bool]  # (state, i, j)
    add_neighbors: Callable[..., bool]  # (state, i, first, neighbor_mask); returns `is_active`


@device_function
def _write_thresholds(
    i: int, error_model: MmaErrorModel, rows: Float16Rows, inner: float, outer: float, tile_thresholds: Array
) -> None:
    tile_thresholds[i, 0], tile_thresholds[i, 1] = (
        compute_similarity_thresholds(error_model, rows, i, rows, outer)[0],
        compute_similarity_thresholds(error_model, rows, i, rows, inner)[1],
    )


def write_thresholds(
    error_model: MmaErrorModel, rows: Float16Rows, thresholds: RadiusThresholds, tile_thresholds: Array
) -> None:
    inner, outer = np.sqrt(np.maximum([thresholds.inner, thresholds.outer], np.float32(0)))
    for_each(_write_thresholds, len(tile_thresholds), error_model, rows, inner, outer, tile_thresholds)


@device_function
def _are_boxes_near(operands: RadiusOperands, tile: Number, other_tile: Number) -> Any:
    boxes, n_dims, score = operands.boxes, operands.points.shape[1], np.float32(0)
    for column in range(n_dims):
        low = np.uint64(column)
        high = np.uint64(n_dims + column)
        a = np.uint64(tile)
        b = np.uint64(other_tile)
        diff = max(max(boxes[low, a] - boxes[high, b], boxes[low, b] - boxes[high, a]), np.float32(0))
        score = fma(diff, diff, score)
    return score <= operands.thresholds.outer


@cache
def _make_refinement(
    reduction: NeighborReduction, exact_distance: Callable[..., float]
) -> Callable[..., bool]:
    _, _, needs_pair, add_neighbors = reduction

    @device_function
    def are_neighbors(operands: RadiusOperands, i: int, j: int) -> bool:
        a, b = np.int64(operands.order[np.uint64(i)]), np.int64(operands.order[np.uint64(j)])
        score = compute_team_sq_distance(operands.points, a, operands.points, b, LANES)
        if operands.thresholds.inner < score and score <= operands.thresholds.outer:
            return exact_distance(operands.X, a, operands.X, b, 2.0) <= operands.thresholds.eps
        return score <= operands.thresholds.inner

    @device_function
    def refine_neighbors(
        operands: RadiusOperands, state: Any, i: int, first: int, certain: int, ambiguous: int
    ) -> bool:
        """Reduce row `i`'s neighbors in one leaf, and return whether it stays active. Warp-collective."""
        is_active, lanes = True, ALL_LANES
        while lanes != 0:
            if certain != 0:
                is_active, certain = add_neighbors(state, i, first, certain), 0
            while ambiguous != 0 and not (
                is_active and needs_pair(state, i, first + find_lowest_bit(ambiguous))
            ):
                ambiguous &= ambiguous - 1
            lanes = ballot(ambiguous != 0)
            if lanes != 0:
                source_lane = find_lowest_bit(lanes)
                j = first + find_lowest_bit(ambiguous | 1 << COLUMNS_PER_THREAD)
                within = are_neighbors(operands, shuffle(i, source_lane), shuffle(j, source_lane))
                if get_lane_id() == source_lane:
                    certain = select(within, ambiguous & -ambiguous, 0)
                    ambiguous = ambiguous & (ambiguous - 1)
        return is_active

    return refine_neighbors


@cache
def _make_search_kernel(
    tensor_tile: Tile, reduction: NeighborReduction, exact_distance: Callable[..., float]
) -> Callable[..., None]:
    needs_tile = reduction.needs_tile
    is_active = reduction.is_active
    refine_neighbors = _make_refinement(reduction, exact_distance)

    @device_function
    def visit_tile(
        scores: Array,
        first: int,
        tile_thresholds: Array,
        neighbor_masks: Array,
        operands: RadiusOperands,
        state: Any,
    ) -> None:
        """Convert the similarities to masks first, which frees their registers for the reduction."""
        for r in range(ROWS_PER_THREAD):
            neighbor_masks[r] = 0
            if get_max_similarity(scores, r) >= tile_thresholds[r]:
                i = cuda.blockIdx.x * MMA_TILE_SIZE + get_row_in_block(r)
                certain = get_threshold_mask(scores, r, operands.tile_thresholds[np.uint64(i), 1])
                possible = get_threshold_mask(scores, r, tile_thresholds[r])
                neighbor_masks[r] = possible | certain << COLUMNS_PER_THREAD
        a, b, c, d = neighbor_masks[0], neighbor_masks[1], neighbor_masks[2], neighbor_masks[3]
        r, finished_mask = 0, 0
        while ballot(a | b | c | d != 0) != 0:
            i = cuda.blockIdx.x * MMA_TILE_SIZE + get_row_in_block(r)
            certain = (a >> COLUMNS_PER_THREAD) & a & ALL_LANES
            ambiguous = (a ^ certain) & ALL_LANES
            stays_active = refine_neighbors(operands, state, i, np.int64(first), certain, ambiguous)
            finished_mask |= select(stays_active, 0, 1 << r)
            a, b, c, d, r = b, c, d, 0, r + 1
        for r in range(ROWS_PER_THREAD):
            is_finished = (finished_mask >> r) & 1 != 0
            tile_thresholds[r] = select(is_finished, np.float32(math.inf), tile_thresholds[r])

    scan_tiles = tensor_tile.make_scan(visit_tile)

    @tensor_tile.configure_kernel
    def search_radius(operands: RadiusOperands, rows: Float16Rows, n_words: int, state: Any) -> None:
        shared = cuda.shared.array(0, np.int32, alignment=128)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        tile_thresholds = cuda.local.array(ROWS_PER_THREAD, np.float32)
        row_addresses = cuda.local.array(ROWS_PER_THREAD, np.int64)
        neighbor_masks = cuda.local.array(ROWS_PER_THREAD, np.int64)
        tile = np.int64(cuda.blockIdx.x)
        for step in range(n_words):
            first = ((tile // LANES) ^ step) * LANES
            other_tile = first + get_lane_id()
            tiles = ballot(
                other_tile < count_tiles(rows)
                and needs_tile(state, tile, other_tile)
                and _are_boxes_near(operands, tile, other_tile)
            )
            if tiles != 0:
                has_active_row = False
                for r in range(ROWS_PER_THREAD):
                    i = tile * MMA_TILE_SIZE + get_row_in_block(r)
                    row_addresses[r], tile_thresholds[r] = get_fragment_address(rows, i), math.inf
                    if i < operands.tile_thresholds.shape[0] and is_active(state, i):
                        has_active_row, tile_thresholds[r] = True, operands.tile_thresholds[np.uint64(i), 0]
                if cuda.syncthreads_or(np.int32(has_active_row)) == 0:
                    return
                scan_tiles(
                    shared,
                    row_addresses,
                    rows,
                    first,
                    tiles,
                    scores,
                    (tile_thresholds, neighbor_masks, operands, state),
                )

    return search_radius


def reduce_neighbors(
    tensor_tile: Tile,
    reduction: NeighborReduction,
    exact_distance: Callable[..., float],
    operands: RadiusOperands,
    rows: Float16Rows,
    state: Any,
) -> None:
    """Pass each active row's neighbors to `reduction`, except those whose bias is PADDING_BIAS."""
    assert tensor_tile.thread_count == MMA_TILE_SIZE  # a block's rows are one node of the tree
    tiles = len(rows.biases) // MMA_TILE_SIZE
    n_words = 1 << ((tiles - 1) // LANES).bit_length()
    launch_kernel(
        _make_search_kernel(tensor_tile, reduction, exact_distance),
        tiles,
        MMA_TILE_SIZE,
        operands,
        rows,
        n_words,
        state,
    )
