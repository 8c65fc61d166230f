"""A CLIQUE cluster, which computes its rows and its description on access."""

from importlib import import_module
from typing import NamedTuple

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._cluster.clique.rules import find_box_cover, format_rule
from gpuclust._utils.arrays import is_on_device


class CodedTable(NamedTuple):
    """The binned input that the clusters of one fit share. Each field has an entry per column."""

    bin_indices: Array  # each row's interval
    edges: np.ndarray
    tolerances: np.ndarray  # see `rules.compute_edge_tolerances`
    names: tuple[str, ...]


class SubspaceCluster(NamedTuple):
    """Dense units of one subspace that are connected by shared faces."""

    dimensions: tuple[int, ...]  # its column indices, ascending
    units: np.ndarray  # (u, k): each unit's intervals, in lexicographic order
    size: int  # in rows
    label: int  # its value in `labels_`, or -1 if it labels no row
    table: CodedTable

    @property
    def indices(self) -> Array:
        """The indices of the fitted rows that it contains, ascending."""
        bin_indices, radix = self.table.bin_indices, self.table.edges.shape[1]  # one value means off the grid
        xp = import_module("cupy") if is_on_device(bin_indices) else np
        first = xp.asarray(bin_indices[self.dimensions[0]])  # on Dask, this fetches one column's intervals
        (rows,) = ((first >= int(self.units[0, 0])) & (first <= int(self.units[-1, 0]))).nonzero()
        # Column by column, keep the rows that match a prefix of some unit, and number those prefixes.
        unit_prefixes, row_prefixes = np.zeros(len(self.units), np.int64), rows * 0
        for column, intervals in zip(self.dimensions, self.units.T, strict=True):
            starts, unit_prefixes = np.unique(unit_prefixes * radix + intervals, return_inverse=True)
            known_prefixes = xp.asarray(np.append(starts, -1))
            keys = row_prefixes * radix + xp.asarray(bin_indices[column])[rows]
            row_prefixes = xp.searchsorted(known_prefixes[:-1], keys)
            is_match = known_prefixes[row_prefixes] == keys
            rows, row_prefixes = rows[is_match], row_prefixes[is_match]
        return rows

    @property
    def boxes(self) -> np.ndarray:
        """(b, k, 2): the lower and upper edges of maximal boxes that cover it, none of them redundant."""
        return self.table.edges[
            np.array(self.dimensions)[:, None], find_box_cover(self.units) + np.array([0, 1])
        ]

    @property
    def rule(self) -> str:
        """The boxes as a condition on the columns, which selects exactly `indices` from the fitted rows."""
        _, edges, tolerances, names = self.table
        columns = list(self.dimensions)
        return format_rule(
            find_box_cover(self.units), [names[j] for j in columns], edges[columns], tolerances[columns]
        )

    def __repr__(self) -> str:
        return f"<cluster of {self.size:,} rows in dimensions {self.dimensions}, label {self.label}>"

    def __eq__(self, other: object) -> bool:
        return self is other  # a tuple's comparison fails on arrays

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)
