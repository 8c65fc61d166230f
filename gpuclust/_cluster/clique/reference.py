"""Reference grid counting, which compares every row with every unit."""

from collections.abc import Callable, Iterator

import numpy as np

from gpuclust._cluster.clique.edges import EDGE_DISTANCE_STEPS, compute_edge_windows
from gpuclust._distances.reference import split_row_blocks


class ReferenceCells:
    def __init__(self, values: np.ndarray, edges: np.ndarray) -> None:
        self._values, self._edges, self.n_intervals = values, edges, edges.shape[1] - 1
        self.bin_indices = np.empty(values.shape[::-1], np.min_scalar_type(self.n_intervals))
        for column, column_edges in enumerate(edges):
            x = values[:, column].astype(np.float64)
            is_on_grid = (column_edges[0] <= x) & (x <= column_edges[-1])
            self.bin_indices[column] = np.where(
                is_on_grid, column_edges[1:-1].searchsorted(x, "right"), self.n_intervals
            )

    def get_edge_distances(self) -> np.ndarray:
        edge_distances = np.full((*self._edges.shape, 2), EDGE_DISTANCE_STEPS, np.int32)
        windows = compute_edge_windows(self._edges)
        for column in np.flatnonzero(windows):
            is_on_grid = self.bin_indices[column] < self.n_intervals
            x = self._values[is_on_grid, column]
            bin_indices = self.bin_indices[column, is_on_grid].astype(np.int64)
            for side, edge in enumerate([bin_indices + 1, bin_indices]):
                fractions = np.minimum(abs(x - self._edges[column, edge]) / windows[column], 1)
                np.minimum.at(
                    edge_distances[column, :, side], edge, (fractions * EDGE_DISTANCE_STEPS).astype(np.int32)
                )
        return edge_distances

    def count_tables(self, columns: np.ndarray) -> np.ndarray:
        shape = (self.n_intervals,) * columns.shape[1]
        tables = np.zeros((len(columns), *shape), np.int64)
        for table, bin_indices in zip(tables, self.bin_indices[columns], strict=True):
            np.add.at(table, tuple(bin_indices[:, (bin_indices < self.n_intervals).all(axis=0)]), 1)
        return tables.reshape(len(columns), -1)

    def prefers_tables(self, n_units: float, n_dimensions: int) -> bool:
        return False

    def _iter_memberships(self, units: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of `units`, and for each unit one bit per row: whether it contains that row."""
        items, item_indices = np.unique(units, return_inverse=True)
        item_bits = np.empty((len(items), -(-len(self._values) // 8)), np.uint8)
        for block in split_row_blocks(len(items), len(self._values)):
            columns, intervals = divmod(items[block], self.n_intervals)
            item_bits[block] = np.packbits(self.bin_indices[columns] == intervals[:, None], axis=1)
        for block in split_row_blocks(len(units), item_bits.shape[1]):
            yield block, np.bitwise_and.reduce(item_bits[item_indices[block].T])

    def count_units(self, units: np.ndarray, subspaces: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [np.bitwise_count(bits).sum(axis=1, dtype=np.int64) for _, bits in self._iter_memberships(units)]
        )

    def find_first_owners(self, units: np.ndarray, owners: np.ndarray) -> np.ndarray:
        result = np.full(len(self._values), -1, np.int32)
        is_unowned = np.packbits(result < 0)
        for block, bits in self._iter_memberships(units):
            for index in np.flatnonzero((bits & is_unowned).any(axis=1)):
                if (is_new := bits[index] & is_unowned).any():
                    result[np.unpackbits(is_new, count=len(result)).view(bool)] = owners[block][index]
                    is_unowned ^= is_new
        return result


class ReferenceGrid:
    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def find_ranges(self) -> np.ndarray:
        return np.column_stack([self._values.min(axis=0), self._values.max(axis=0)]).astype(np.float64)

    def count_cells(self, edges: np.ndarray, validate: Callable[[], object]) -> tuple[np.ndarray, np.ndarray]:
        validate()
        bin_indices = self.bin_values(edges).bin_indices
        cells = bin_indices.T[(bin_indices < edges.shape[1] - 1).all(axis=0)]
        return np.unique(cells.astype(np.int32), axis=0, return_counts=True)

    def bin_values(self, edges: np.ndarray) -> ReferenceCells:
        return ReferenceCells(self._values, edges)
