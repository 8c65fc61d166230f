"""Bins values into the intervals of a grid, and counts rows in a table of cells.

``bin_indices[column, row]`` is a value's interval, or `n_intervals` for padding and values off the grid.
"""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.union_find import atomic_min
from gpuclust_kernels.runtime.lanes import LANES, Lanes
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable


def load_bin_indices(bin_indices: Array, index: int) -> Lanes:
    """LANES consecutive entries of a flat unsigned array, as integers of at least 32 bits."""
    raise NotImplementedError


def add_to_histogram(table: Array, index: int, cells: Lanes) -> None:
    """Add 1 to ``table[offset + cell]`` for each lane's cell. The addition is atomic on CUDA."""
    raise NotImplementedError


class BinEdges(NamedTuple):
    edges: Array  # (columns, n_intervals + 1)
    transforms: Array  # (columns, 2): the lowest edge, and the inverse of the window or 0 if there is none
    windows: Array
    window_bits: int  # an interval is ``2**window_bits`` windows wide
    distance_steps: float
    edge_distances: Array  # int32, flat: by column, edge and side


@portable
def search_edges(edges: Array, column: int, value: float) -> int:
    """The last interval that starts at or below `value`."""
    low, high = 0, edges.shape[1] - 1
    while high - low > 1:
        middle = (low + high) >> 1
        is_above = edges[column, middle] <= value
        low, high = select(is_above, middle, low), select(is_above, high, middle)
    return low


@portable
def _refine_bin(bin_edges: BinEdges, column: int, value: float, edge: int) -> int:
    """The bin index of a value near `edge` or off the grid. Its distance from the edge is recorded."""
    edges, n_intervals = bin_edges.edges, bin_edges.edges.shape[1] - 1
    if value < edges[column, 0] or value > edges[column, n_intervals]:
        return n_intervals
    if bin_edges.windows[column] == 0.0:
        return search_edges(edges, column, value)
    difference = value - edges[column, edge]
    is_above_edge = 1 if difference >= 0.0 and edge < n_intervals else 0
    steps = np.int64(min(abs(difference) / bin_edges.windows[column], 1.0) * bin_edges.distance_steps)
    atomic_min(bin_edges.edge_distances, 2 * (column * (n_intervals + 1) + edge) + is_above_edge, int(steps))
    return edge - 1 + is_above_edge


@portable
def bin_row(i: int, X: Array, bin_edges: BinEdges, bin_indices: Array) -> None:
    """One item writes the bin indices of row `i` of `X`.

    A value's position is measured in edge windows, with an error far below one, including the rounding of the
    edges. So a position two windows from every edge determines the interval, and is in no edge's window.
    """
    window_bits = bin_edges.window_bits
    max_position = np.float64((bin_edges.edges.shape[1] - 1) << window_bits)
    window_mask = (1 << window_bits) - 1
    for column in range(X.shape[1]):
        index = np.uint64(column)
        value = np.float64(X[np.uint64(i), index])
        position = (value - bin_edges.transforms[index, 0]) * bin_edges.transforms[index, 1]
        position = select(position > 0.0, position, 0.0)
        shifted = int(np.int64(select(position < max_position, position, max_position))) + 2
        bin_index = shifted >> window_bits
        if shifted & window_mask < 4:
            bin_index = _refine_bin(bin_edges, column, value, bin_index)
        bin_indices[index, np.uint64(i)] = bin_index


@portable
def count_part(
    item: int,
    bin_indices: Array,
    stride: int,
    n_intervals: int,
    columns: Array,
    n_parts: int,
    size: int,
    tables: Array,
) -> None:
    """One item counts one of `n_parts` parts of the rows in the subspace of one row of `columns`.

    `bin_indices` is flat, with `stride` entries per column. `tables` is flat, with copies of a table for each
    subspace. A table has `size` entries: the cells in C order, and last the rows off the grid.
    """
    part, subspace = item // columns.shape[0], item % columns.shape[0]
    table = (item % (tables.shape[0] // size)) * size
    n_groups = stride // LANES
    for group in range(n_groups * part // n_parts, n_groups * (part + 1) // n_parts):
        cells = max_bin_index = load_bin_indices(bin_indices, columns[subspace, 0] * stride + group * LANES)
        for j in range(1, columns.shape[1]):
            bin_index = load_bin_indices(
                bin_indices, columns[subspace, np.uint64(j)] * stride + group * LANES
            )
            cells, max_bin_index = cells * n_intervals + bin_index, max(max_bin_index, bin_index)
        add_to_histogram(tables, table, select(max_bin_index < n_intervals, cells, size - 1))
