"""The input of CLIQUE, in memory or partitioned, behind one interface."""

from functools import partial
from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.clique.bounds import find_inlier_ranges, find_outlier_rows
from gpuclust._cluster.clique.clusters import assign_consecutive_labels
from gpuclust._cluster.clique.dispatch import make_grid
from gpuclust._cluster.clique.histogram import find_checked_ranges
from gpuclust._cluster.clique.partitioned import (
    PartitionedCells,
    reduce_inlier_ranges,
    reduce_outlier_rows,
    reduce_ranges,
)
from gpuclust._execution.partition import PartitionedData
from gpuclust._execution.plan import apply_to_partition
from gpuclust._utils.arrays import as_float_array, is_on_device, to_backend, to_output_array


def label_rows(
    edges: np.ndarray, units: np.ndarray, labels: np.ndarray, X: Array, backend_name: str
) -> Array:
    """Give each row of `X` the label of the first unit that contains it."""
    backend = choose_backend(backend_name, DispatchCost(False, 0, 0))
    find_checked_ranges(backend, rows := to_backend(backend, as_float_array(X, "X")))
    return to_output_array(
        make_grid(backend, rows).bin_values(edges).find_first_owners(units, labels).astype(np.int64),
        is_on_device(X),
    )


class InMemoryInput:
    def __init__(self, backend: Backend, source: Any) -> None:
        values = as_float_array(source, "X")
        self.backend = backend
        self._on_device = is_on_device(values)
        self._values = to_backend(backend, values)
        self.n_rows, self.dtype, self.backend_name = len(values), values.dtype, backend.name
        self.ranges = find_checked_ranges(backend, self._values)
        self.find_inlier_ranges = partial(find_inlier_ranges, backend, self._values)
        self.find_outlier_rows = partial(find_outlier_rows, backend, self._values)

    def take(self, rows: np.ndarray) -> Array:
        return self._values[self.backend.to_device(rows)]

    def bin_values(self, edges: np.ndarray) -> Any:
        self._cells = make_grid(self.backend, self._values).bin_values(edges)
        return self._cells

    def assign_labels(
        self, units: np.ndarray, owners: np.ndarray, n_clusters: int
    ) -> tuple[np.ndarray, Array]:
        """Return the label of each cluster and of each row."""
        result = self._cells.find_first_owners(units, owners)
        has_rows = self.backend.xp.zeros(n_clusters + 1, bool)
        has_rows[result] = True
        labels = assign_consecutive_labels(self.backend.to_host(has_rows))
        return labels, to_output_array(self.backend.to_device(labels)[result], self._on_device)

    def get_bin_indices(self) -> Array:
        return to_output_array(self._cells.bin_indices, self._on_device)


class PartitionedInput:
    """Samples of partitioned input are searched on the local CPU."""

    def __init__(self, data: PartitionedData) -> None:
        self.backend = choose_backend("cpu", DispatchCost(False, 0, 0))
        self._data = data
        self.take = data.take
        self.n_rows, self.dtype, self.ranges = len(data), data.dtype, reduce_ranges(data)
        self.backend_name = data.get_backend_name()
        self.find_inlier_ranges = partial(reduce_inlier_ranges, data)
        self.find_outlier_rows = partial(reduce_outlier_rows, data)

    def bin_values(self, edges: np.ndarray) -> Any:
        self._edges, self._cells = edges, PartitionedCells(self._data, edges)
        return self._cells

    def assign_labels(
        self, units: np.ndarray, owners: np.ndarray, n_clusters: int
    ) -> tuple[np.ndarray, Array]:
        has_rows = np.zeros(n_clusters + 1, bool)
        has_rows[self._cells.find_used_owners(units, owners)] = True
        labels = assign_consecutive_labels(has_rows)
        label_partition = partial(label_rows, self._edges, units, labels[owners])
        return labels, self._data.map_to_array(apply_to_partition, label_partition, dtype=np.int64)

    def get_bin_indices(self) -> Array:
        return self._cells.gather_bin_indices()
