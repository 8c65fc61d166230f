"""A tensor tile with its scores stored, so that they can be checked on the GPU that runs it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.cuda_mma_bounds import MmaErrorModel, compute_distance_bounds
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    get_fragment_address,
    get_row_in_block,
)
from gpuclust_kernels.distances.cuda_mma_tiles import Tile
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.primitives import Array


@device_function
def _store_scores(scores: Array, first: int, out: Array) -> None:
    for r in range(ROWS_PER_THREAD):
        for c in range(COLUMNS_PER_THREAD):
            out[np.uint64(get_row_in_block(r)), np.uint64(first + c)] = scores[r, c]


@cache
def _make_kernel(tile: Tile) -> Callable[..., None]:
    scan_tiles = tile.make_scan(_store_scores)

    @tile.configure_kernel
    def store_scores(rows: Float16Rows, out: Array) -> None:
        shared = cuda.shared.array(0, np.int32, alignment=128)
        sources = cuda.local.array(ROWS_PER_THREAD, np.int64)
        scores = cuda.local.array((ROWS_PER_THREAD, COLUMNS_PER_THREAD), np.float32)
        for r in range(ROWS_PER_THREAD):
            sources[r] = get_fragment_address(rows, get_row_in_block(r) % MMA_TILE_SIZE)
        scan_tiles(shared, sources, rows, 0, 1, scores, (out,))

    return store_scores


def score_first_tile(tile: Tile, rows: Float16Rows) -> Array:
    """The (MMA_TILE_SIZE, MMA_TILE_SIZE) scores of the first rows against each other."""
    import cupy

    scores = cupy.empty((tile.thread_count, MMA_TILE_SIZE), np.float32)
    launch_kernel(_make_kernel(tile), 1, tile.thread_count, rows, scores)
    return scores[-MMA_TILE_SIZE:]


@device_function
def _store_bounds(
    index: int, error_model: MmaErrorModel, rows: Float16Rows, scores: Array, out: Array
) -> None:
    i, j = index // MMA_TILE_SIZE, index % MMA_TILE_SIZE
    out[0, i, j], out[1, i, j] = compute_distance_bounds(error_model, rows, i, rows, scores[i, j])


def bound_first_tile(tile: Tile, error_model: MmaErrorModel, rows: Float16Rows) -> Array:
    """The least and the most distance that the tile allows for each pair of the first MMA_TILE_SIZE rows."""
    import cupy

    out = cupy.empty((2, MMA_TILE_SIZE, MMA_TILE_SIZE), np.float32)
    for_each(
        _store_bounds, MMA_TILE_SIZE * MMA_TILE_SIZE, error_model, rows, score_first_tile(tile, rows), out
    )
    return out
