"""Copies a selection of sparse rows."""

import numpy as np

from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, prefetch_line, set_item
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.sparse.rows import get_entry_range

PREFETCH_ROWS, PREFETCH_ENTRIES = 4, 8


@kernel
def _copy_rows(arrays: tuple[Array, Array, Array], rows: Array, out: tuple[Array, Array, Array]) -> None:
    values, columns, starts = arrays
    for position in range(len(rows)):
        start, stop = get_entry_range(starts, get_item(rows, min(position + PREFETCH_ROWS, len(rows) - 1)))
        for entry in range(start, stop, PREFETCH_ENTRIES):
            prefetch_line(values, entry)
            prefetch_line(columns, entry)
        start, stop = get_entry_range(starts, get_item(rows, position))
        offset = get_item(out[2], position) - start
        for entry in range(start, stop):
            set_item(out[0], offset + entry, get_item(values, entry))
            set_item(out[1], offset + entry, get_item(columns, entry))


def gather_rows(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values, columns and starts of the rows at the nonnegative indices `rows`."""
    new_starts = np.zeros(len(rows) + 1, np.int64)
    (starts[1:][rows] - starts[rows]).cumsum(out=new_starts[1:])
    out = np.empty(new_starts[-1], values.dtype), np.empty(new_starts[-1], columns.dtype), new_starts
    _copy_rows((values, columns, starts), np.ascontiguousarray(rows, np.int64), out)
    return out
