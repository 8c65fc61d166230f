"""The dense tile: a block's rows against a block of other rows, staged through shared memory.

A block is a square of BLOCK_SIDE x BLOCK_SIDE threads. A thread keeps in registers the totals of the rows
``row_offset + BLOCK_SIDE * r`` against the others ``column_offset + BLOCK_SIDE * c``, so that a half warp
shares its rows and adjacent threads access adjacent memory.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.distances.metric_ops import RATIO_ACCUMULATORS, add_gower_bound, divide_sums
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.primitives import Array

BLOCK_SIDE = 16
THREADS = BLOCK_SIDE * BLOCK_SIDE
_PADDING = 2  # a warp stores 16 columns of two rows; this puts them in 32 different banks


class TileShape(NamedTuple):
    dtype: type
    rows: int  # for each thread
    others: int

    @property
    def block_extents(self) -> tuple[int, int]:
        """How many rows and others a block covers."""
        return BLOCK_SIDE * self.rows, BLOCK_SIDE * self.others

    @property
    def shared_pitches(self) -> tuple[int, int]:
        """The second extents of the two shared arrays. The first is BLOCK_SIDE columns."""
        return BLOCK_SIDE * self.rows + _PADDING, BLOCK_SIDE * self.others + _PADDING


def choose_tile_shape(dtype: np.dtype, others: int) -> TileShape:
    """At most 32 registers of totals for each thread, and a narrow tile if there are few `others`."""
    return TileShape(dtype.type, 32 // dtype.itemsize, 4 if others > 2 * BLOCK_SIDE else 1)


@device_function
def get_thread_offsets() -> tuple[int, int]:
    """Return this thread's (row_offset, column_offset) in its block."""
    return cuda.threadIdx.x >> 4, cuda.threadIdx.x & (BLOCK_SIDE - 1)


def _make_ratio_tile(shape: TileShape) -> Callable[..., None]:
    dtype, thread_rows, thread_columns = shape
    sum_terms, count_terms = (make_dense_tile(step, shape) for step in RATIO_ACCUMULATORS)

    @device_function
    def compute_ratios(
        X: Array,
        rows: Array,
        Y: Array,
        first_other: int,
        start: int,
        stop: int,
        p: float,
        xs: Array,
        ys: Array,
        totals: Array,
    ) -> None:
        counts = cuda.local.array((thread_rows, thread_columns), dtype)
        sum_terms(X, rows, Y, first_other, start, stop, p, xs, ys, totals)
        count_terms(X, rows, Y, first_other, start, stop, p, xs, ys, counts)
        for r in range(thread_rows):
            for c in range(thread_columns):
                totals[r, c] = divide_sums(totals[r, c], counts[r, c])

    return compute_ratios


@cache
def make_dense_tile(accumulate: Callable[..., Any], shape: TileShape) -> Callable[..., None]:
    if accumulate is add_gower_bound:
        return _make_ratio_tile(shape)
    dtype, thread_rows, thread_columns = shape

    @device_function
    def accumulate_tile(
        X: Array,
        rows: Array,
        Y: Array,
        first_other: int,
        start: int,
        stop: int,
        p: float,
        xs: Array,
        ys: Array,
        totals: Array,
    ) -> None:
        """Apply `accumulate` to the columns from `start` to `stop`, in order, for this thread's `rows` of `X`
        and the rows of `Y` from `first_other`. The last row repeats past the end. The whole block calls.
        """
        row_offset, column_offset = get_thread_offsets()
        for r in range(thread_rows):
            for c in range(thread_columns):
                totals[r, c] = dtype(0)
        for first in range(start, stop, BLOCK_SIDE):
            cuda.syncthreads()
            if first + column_offset < stop:
                column = np.uint64(first + column_offset)
                for r in range(thread_rows):
                    xs[column_offset, row_offset + BLOCK_SIDE * r] = X[np.uint64(rows[r]), column]
                for c in range(thread_columns):
                    ys[column_offset, row_offset + BLOCK_SIDE * c] = Y[
                        np.uint64(min(first_other + row_offset + BLOCK_SIDE * c, Y.shape[0] - 1)), column
                    ]
            cuda.syncthreads()
            for dimension in range(min(BLOCK_SIDE, stop - first)):
                for r in range(thread_rows):
                    a = xs[np.uint64(dimension), row_offset + BLOCK_SIDE * r]
                    for c in range(thread_columns):
                        totals[r, c] = accumulate(
                            totals[r, c], a, ys[np.uint64(dimension), column_offset + BLOCK_SIDE * c], p
                        )

    return accumulate_tile
