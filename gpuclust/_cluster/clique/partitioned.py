"""CLIQUE on partitioned input. Each level's counts are summed over the partitions."""

import operator
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuclust._cluster.clique.bounds import find_inlier_ranges, find_outlier_rows
from gpuclust._cluster.clique.dispatch import make_grid
from gpuclust._cluster.clique.histogram import find_checked_ranges
from gpuclust._cluster.clique.protocol import Cells
from gpuclust._execution.partition import Partition, PartitionedData
from gpuclust._utils.arrays import to_backend


def _find_ranges(partition: Partition) -> np.ndarray:
    return find_checked_ranges(partition.backend, to_backend(partition.backend, partition.values))


def _find_inlier_ranges(partition: Partition, columns: np.ndarray, fences: np.ndarray) -> np.ndarray:
    return find_inlier_ranges(
        partition.backend, to_backend(partition.backend, partition.values), columns, fences
    )


def _find_outlier_rows(partition: Partition, fences: np.ndarray) -> np.ndarray:
    return partition.first_row + find_outlier_rows(
        partition.backend, to_backend(partition.backend, partition.values), fences
    )


def _join_ranges(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where([True, False], np.minimum(a, b), np.maximum(a, b))


def reduce_ranges(data: PartitionedData) -> np.ndarray:
    return data.reduce(_join_ranges, _find_ranges)


def reduce_inlier_ranges(data: PartitionedData, columns: np.ndarray, fences: np.ndarray) -> np.ndarray:
    return data.reduce(_join_ranges, _find_inlier_ranges, columns, fences)


def reduce_outlier_rows(data: PartitionedData, fences: np.ndarray) -> np.ndarray:
    return data.reduce(np.union1d, _find_outlier_rows, fences)


def _get_cells(partition: Partition, edges: np.ndarray) -> Cells:
    return partition.get_or_compute(
        "cells",
        lambda: make_grid(partition.backend, to_backend(partition.backend, partition.values)).bin_values(
            edges
        ),
    )


def _find_used_owners(
    partition: Partition, edges: np.ndarray, units: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    return partition.backend.to_host(
        partition.backend.xp.unique(_get_cells(partition, edges).find_first_owners(units, owners))
    )


class PartitionedCells:
    """The subset of `Cells` that `DenseUnitSearch` uses."""

    def __init__(self, data: PartitionedData, edges: np.ndarray) -> None:
        self._data, self._edges, self.n_intervals = data, edges, edges.shape[1] - 1
        self.bin_indices: Any = SimpleNamespace(shape=data.shape[::-1])

    def _reduce_method(self, combine: Any, method: str, *args: Any) -> np.ndarray:
        call_method = operator.methodcaller(method, *args)
        return self._data.reduce(
            combine, lambda partition, edges: call_method(_get_cells(partition, edges)), self._edges
        )

    def get_edge_distances(self) -> np.ndarray:
        return self._reduce_method(np.minimum, "get_edge_distances")

    def count_tables(self, columns: np.ndarray) -> np.ndarray:
        return self._reduce_method(np.add, "count_tables", columns)

    def prefers_tables(self, n_units: float, n_dimensions: int) -> bool:
        """Each partition's `count_units` chooses for its own backend."""
        return False

    def count_units(self, units: np.ndarray, subspaces: np.ndarray) -> np.ndarray:
        return self._reduce_method(np.add, "count_units", units, subspaces)

    def find_used_owners(self, units: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """The distinct values that `find_first_owners` would return."""
        return self._data.reduce(np.union1d, _find_used_owners, self._edges, units, owners)

    def gather_bin_indices(self) -> Any:
        """Out of core, in a temporary file if they are large; on Dask, as a lazy array."""
        dtype, n_features = np.min_scalar_type(self.n_intervals), len(self._edges)
        return self._data.map_to_array(
            lambda partition, edges: _get_cells(partition, edges).bin_indices.T,
            self._edges,
            dtype=dtype,
            columns=n_features,
        ).T
