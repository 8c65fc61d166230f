"""A list of rows, packed in column-major blocks of LANES for the leaf tile."""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


class PackedRows(NamedTuple):
    members: Array  # int32: the row at each position; the last repeats to fill its leaf
    panels: Array  # flat (n_leaves, n_dims, LANES): their preprocessed values


@portable
def get_panel_offset(position: int, column: int, n_dims: int) -> np.uint64:
    """Return the offset of one value in `PackedRows.panels`."""
    return np.uint64(((position >> 5) * n_dims + column) * LANES + (position & (LANES - 1)))


@portable
def pack_row(position: int, points: Array, packed_rows: PackedRows) -> None:
    row, n_dims = np.uint64(packed_rows.members[np.uint64(position)]), points.shape[1]
    for column in range(n_dims):
        packed_rows.panels[get_panel_offset(position, column, n_dims)] = points[row, np.uint64(column)]


@portable
def get_range_mask(leaf: int, start: int, stop: int) -> int:
    """The lanes of `leaf` that hold the positions from `start` to `stop`."""
    first = leaf * LANES
    return (1 << min(max(stop - first, 0), LANES)) - (1 << min(max(start - first, 0), LANES))


@portable
def read_precomputed_distance(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    """Replaces a metric's exact distance function if `X` holds precomputed distances."""
    return float(np.float64(X[np.uint64(i), np.uint64(j)]))
