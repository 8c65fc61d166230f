"""Converts a column-major matrix, such as a data frame's, to row-major floats."""

import numpy as np

from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    get_item,
    load_columns,
    prefetch_line,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import cast_vector
from gpuclust_kernels.runtime.primitives import Array

GROUP_COLUMNS = 8  # read together; more would exceed the associativity of a cache
BLOCK_ROWS = 256  # so that a column is read in runs of many cache lines
VALUE_NS = 0.8
_SOURCE_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int32, np.int64)))


@kernel
def _transpose_range(start: int, stop: int, values: Array, column_starts: Array, out: Array) -> None:
    """Set ``out[i, c] = values[column_starts[c] + i]`` for rows `start` to `stop`."""
    n_features = out.shape[1]
    last_left = n_features - GROUP_COLUMNS  # the last group overlaps the one before it
    vector_stop = stop - (stop - start) % TRANSPOSE_WIDTH if last_left >= 0 else start
    for top in range(start, vector_stop, BLOCK_ROWS):
        for column in range(0, n_features, GROUP_COLUMNS):
            left, next_left = min(column, last_left), min(column + GROUP_COLUMNS, last_left)
            first = get_item(column_starts, left)
            next_first = get_item(column_starts, next_left) if left < last_left else BLOCK_ROWS
            for i in range(top, min(top + BLOCK_ROWS, vector_stop), TRANSPOSE_WIDTH):
                for c in range(GROUP_COLUMNS // 2):  # two steps cover a cache line of each column
                    prefetch_line(values, next_first + i + get_item(column_starts, c + (i & TRANSPOSE_WIDTH)))
                rows = load_columns(values, column_starts, first + i, GROUP_COLUMNS)
                for r in range(TRANSPOSE_WIDTH):
                    store_vector(out, (i + r) * n_features + left, cast_vector(rows[r], out.dtype))
    for top in range(vector_stop, stop, BLOCK_ROWS):
        for column in range(n_features):
            first = get_item(column_starts, column)
            for i in range(top, min(top + BLOCK_ROWS, stop)):
                set_item(out, i * n_features + column, get_item(values, first + i))


def can_transpose(array: np.ndarray) -> bool:
    """Whether `array` is a matrix of a supported dtype whose columns are contiguous and ascend in memory."""
    return (
        array.ndim == 2
        and array.dtype in _SOURCE_DTYPES
        and array.flags.aligned
        and array.strides[0] == array.itemsize < array.strides[1]
    )


def transpose_into(array: np.ndarray, out: np.ndarray) -> None:
    """Copy an `array` that `can_transpose` to the C-ordered `out`."""
    n_rows, n_features = array.shape
    column_starts = np.arange(n_features) * (array.strides[1] // array.itemsize)
    shape = (int(column_starts[-1]) + n_rows,)
    values = np.lib.stride_tricks.as_strided(array, shape, (array.itemsize,), writeable=False)
    threads.run_parallel(
        _transpose_range, n_rows, n_features * VALUE_NS, values, column_starts, out, multiple=BLOCK_ROWS // 4
    )
