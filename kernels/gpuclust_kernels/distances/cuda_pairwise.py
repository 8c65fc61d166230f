"""The dense tile with its scores stored: a distance matrix."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cuda_tile import (
    BLOCK_SIDE,
    THREADS,
    TileShape,
    choose_tile_shape,
    get_thread_offsets,
    make_dense_tile,
)
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.cuda.compiler import cuda
from gpuclust_kernels.runtime.cuda.launcher import for_each, launch_kernel
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

MAX_LOW_DIM_COLUMNS = 8
_BLOCK_ROWS, _THREAD_OTHERS = 64, 4
_BLOCK_OTHERS = THREADS * _THREAD_OTHERS


@cache
def _make_tile_kernel(metric_ops: MetricOps, shape: TileShape) -> Callable[..., None]:
    finalize = metric_ops.finalize
    merge, block_dims = metric_ops.merge_partial, metric_ops.sum_block_dims
    accumulate_tile = make_dense_tile(metric_ops.accumulate, shape)
    (dtype, thread_rows, thread_columns), (row_span, other_span), (x_pitch, y_pitch) = (
        shape,
        shape.block_extents,
        shape.shared_pitches,
    )

    def store_distances(pairs: DistanceOperands, low: float, high: float, out: Array) -> None:
        """One block fills one tile of `out`, with -1 where the score is not between `low` and `high`."""
        xs, ys = (
            cuda.shared.array((BLOCK_SIDE, x_pitch), dtype),
            cuda.shared.array((BLOCK_SIDE, y_pitch), dtype),
        )
        partial_scores, scores = (
            cuda.local.array((thread_rows, thread_columns), dtype),
            cuda.local.array((thread_rows, thread_columns), dtype),
        )
        rows, width = cuda.local.array(thread_rows, np.int64), pairs.x_points.shape[1]
        column_blocks, (row_offset, column_offset) = (
            (out.shape[1] + other_span - 1) // other_span,
            get_thread_offsets(),
        )
        first_row, first_column = (
            cuda.blockIdx.x // column_blocks * row_span + row_offset,
            cuda.blockIdx.x % column_blocks * other_span,
        )
        for r in range(thread_rows):
            rows[r] = min(first_row + BLOCK_SIDE * r, out.shape[0] - 1)
            for c in range(thread_columns):
                scores[r, c] = dtype(0)
        for start in range(0, width, block_dims):
            accumulate_tile(
                pairs.x_points,
                rows,
                pairs.y_points,
                first_column,
                start,
                min(start + block_dims, width),
                pairs.p,
                xs,
                ys,
                partial_scores,
            )
            for r in range(thread_rows):
                for c in range(thread_columns):
                    scores[r, c] = merge(scores[r, c], partial_scores[r, c], dtype(0), pairs.p)
        for r in range(thread_rows):
            for c in range(thread_columns):
                i, j, score = (
                    first_row + BLOCK_SIDE * r,
                    first_column + column_offset + BLOCK_SIDE * c,
                    scores[r, c],
                )
                if i < out.shape[0] and j < out.shape[1]:
                    out[np.uint64(i), np.uint64(j)] = select(
                        (score < low) | (score > high), dtype(-1), finalize(score, pairs.p)
                    )

    return store_distances


@cache
def _make_low_dim_kernel(metric_ops: MetricOps, dtype: type, padded_width: int) -> Callable[..., None]:
    accumulate, finalize, staged_count = (
        metric_ops.accumulate,
        metric_ops.finalize,
        _BLOCK_ROWS * padded_width,
    )

    def store_low_dim(pairs: DistanceOperands, low: float, high: float, out: Array) -> None:
        """`store_distances` for a few columns. A thread keeps _THREAD_OTHERS others in registers, and passes
        the block's rows, so that a warp stores whole cache lines. Columns of zeros change no score."""
        xs = cuda.shared.array(staged_count, dtype, alignment=16)
        ys = cuda.local.array((_THREAD_OTHERS, padded_width), dtype)
        (row_count, other_count), width, thread = out.shape, pairs.x_points.shape[1], cuda.threadIdx.x
        column_blocks = (other_count + _BLOCK_OTHERS - 1) // _BLOCK_OTHERS
        first_row = cuda.blockIdx.x // column_blocks * _BLOCK_ROWS
        first_column = cuda.blockIdx.x % column_blocks * _BLOCK_OTHERS + thread
        for index in range(thread, staged_count, THREADS):
            i = np.uint64(min(first_row + index // padded_width, row_count - 1))
            column = index % padded_width
            xs[np.uint64(index)] = pairs.x_points[i, np.uint64(column)] if column < width else dtype(0)
        for c in range(_THREAD_OTHERS):
            j = np.uint64(min(first_column + THREADS * c, other_count - 1))
            for column in range(padded_width):
                ys[c, column] = pairs.y_points[j, column] if column < width else dtype(0)
        cuda.syncthreads()
        for r in range(min(_BLOCK_ROWS, row_count - first_row)):
            for c in range(_THREAD_OTHERS):
                score = dtype(0)
                for column in range(padded_width):
                    score = accumulate(
                        score, xs[np.uint64(r * padded_width + column)], ys[c, column], pairs.p
                    )
                if first_column + THREADS * c < other_count:
                    out[np.uint64(first_row + r), np.uint64(first_column + THREADS * c)] = select(
                        (score < low) | (score > high), dtype(-1), finalize(score, pairs.p)
                    )

    return store_low_dim


@cache
def _make_recompute_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    @portable
    def recompute_distance(index: int, pairs: DistanceOperands, out: Array) -> None:
        if out[index] < 0:
            count = pairs.Y.shape[0]
            out[index] = exact_distance(pairs.X, index // count, pairs.Y, index % count, pairs.p)

    return recompute_distance


def fill_distances(
    metric_ops: MetricOps, pairs: DistanceOperands, accurate_range: tuple[float, float], out: Array
) -> None:
    """Write every pair's distance to `out`. A score outside `accurate_range` is recomputed exactly."""
    shape, width = choose_tile_shape(pairs.y_points.dtype, out.shape[1]), pairs.y_points.shape[1]
    kernel, spans = _make_tile_kernel(metric_ops, shape), shape.block_extents
    if width <= MAX_LOW_DIM_COLUMNS and out.shape[1] >= _BLOCK_OTHERS and not metric_ops.is_ratio:
        padded_width = MAX_LOW_DIM_COLUMNS // (2 if 2 * width <= MAX_LOW_DIM_COLUMNS else 1)
        kernel = _make_low_dim_kernel(metric_ops, shape.dtype, padded_width)
        spans = (_BLOCK_ROWS, _BLOCK_OTHERS)
    row_offset, column_offset = (-(-count // span) for count, span in zip(out.shape, spans, strict=True))
    launch_kernel(kernel, row_offset * column_offset, THREADS, pairs, *accurate_range, out)
    # A separate kernel, so that the exact distance takes no registers from the tile.
    if accurate_range != (0, np.inf):
        for_each(_make_recompute_kernel(metric_ops.exact_distance), out.size, pairs, out.reshape(-1))
