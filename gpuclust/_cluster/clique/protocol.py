"""The backend primitives of CLIQUE and `grid_histogram`.

Interval ``j`` of column ``c`` is the *item* ``c * n_intervals + j``. A *unit* is a row of items, and contains
the rows of the input that lie in all of them.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpuclust._backends.data import Array


class Cells(Protocol):
    """The interval of each value. Arguments and results of type `np.ndarray` are on the host."""

    bin_indices: (
        Array  # (columns, rows), unsigned: each value's interval, or `n_intervals` if it is off the grid
    )
    n_intervals: int

    def get_edge_distances(self) -> np.ndarray:
        """(columns, edges, 2): the distance from each edge to the nearest value below and above it.

        Distances are rounded down to the steps of `edges.py`, and capped at the edge window. Only values in
        the two adjacent intervals count. They are unspecified for a column whose window is 0.
        """

    def count_tables(self, columns: np.ndarray) -> np.ndarray:
        """For the subspace in each row of `columns`, the number of rows in every cell, in C order."""

    def prefers_tables(self, n_units: float, n_dimensions: int) -> bool:
        """Whether a subspace with `n_units` units to count is faster by `count_tables` than `count_units`."""

    def count_units(self, units: np.ndarray, subspaces: np.ndarray) -> np.ndarray:
        """The number of rows in each unit. Units with equal `subspaces` have the same columns."""

    def find_first_owners(self, units: np.ndarray, owners: np.ndarray) -> Array:
        """For each row, the int32 owner of the first unit that contains it, or -1. Items may repeat."""


class Grid(Protocol):
    def find_ranges(self) -> np.ndarray:
        """Each column's (lowest, highest) value, in float64. A NaN shows as at least one of the two."""

    def count_cells(self, edges: np.ndarray, validate: Callable[[], object]) -> tuple[Array, Array]:
        """The int32 intervals of each cell that has rows, in lexicographic order, and their int64 counts.

        The values may be unchecked. `validate` raises if one is invalid, and is called unless the counting
        pass itself shows that none is.
        """

    def bin_values(self, edges: np.ndarray) -> Cells:
        """Bin the values by `compute_equal_edges`. Intervals are half-open, except the last."""
