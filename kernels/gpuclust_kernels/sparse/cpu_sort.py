"""Sorts the entries of short sparse rows by column, by counting each entry's rank, which is vectorized."""

import numpy as np

from gpuclust_kernels.runtime.cpu import lanes  # noqa: F401  (implements `runtime.lanes`)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.threads import for_each
from gpuclust_kernels.runtime.lanes import LANES, broadcast, load_lanes, shuffle
from gpuclust_kernels.runtime.primitives import Array, select


@inline
def _sort_row(i: int, values: Array, columns: Array, starts: Array, out: tuple[Array, Array]) -> None:
    start, stop = starts[i], starts[i + 1]
    for first in range(start, stop, LANES):
        offset = min(first, columns.shape[0] - LANES)
        keys, ranks = load_lanes(columns, offset), broadcast(np.int32(0))
        for entry in range(start, stop):
            ranks = select(keys > columns[np.uint64(entry)], ranks + np.int32(1), ranks)
        for entry in range(first, min(first + LANES, stop)):
            position = np.uint64(start + shuffle(ranks, entry - offset))
            out[0][position], out[1][position] = values[np.uint64(entry)], columns[np.uint64(entry)]


def sort_rows(values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted `values` and int32 `columns`, at least LANES. A row's duplicate leaves a column of -1."""
    out = np.empty_like(values), np.full_like(columns, -1)
    for_each(_sort_row, len(starts) - 1, 5 * len(values) / len(starts), values, columns, starts, out)
    return out
