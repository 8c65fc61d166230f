"""The map-reduce interface over row partitions, which out-of-core and Dask execution both implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._utils.arrays import as_float_array, to_host
from gpuclust._utils.validation import check_rows, check_weights, offset_row_errors

Task = Callable[..., Any]  # a pure function of a `Partition` and further arguments


@dataclass
class Partition:
    """A block of consecutive input rows. `cache` only saves time, and may be dropped between tasks."""

    X: Any
    sample_weight: Any
    first_row: int  # the global index of its first row
    backend_name: str | None
    estimate: ResourceEstimate
    is_persistent: bool  # whether later tasks are likely to reuse this object
    cache: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.X)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cache": {}}

    def get_or_compute(self, name: str, compute: Callable[[], Any], version: object = None) -> Any:
        if name not in self.cache or self.cache[name][0] != version:
            self.cache.pop(name, None)
            self.cache[name] = version, compute()
        return self.cache[name][1]

    @property
    def values(self) -> Array:
        return self.get_or_compute("values", lambda: as_float_array(self.X, "X"))

    @property
    def backend(self) -> Backend:
        hint = "Split X into smaller chunks."
        return self.get_or_compute(
            "backend", lambda: select_backend_checked(self.values, self.backend_name, self.estimate, hint)
        )

    def get_rows(self, metric: Metric) -> Rows:
        return self.get_or_compute("rows", lambda: check_rows(self.backend, self.values, metric, "X"), metric)

    def get_weights(self) -> np.ndarray:
        return check_weights(self.sample_weight, len(self), is_part=True)

    def contains_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the global row indices in `rows` that belong to this partition."""
        return (rows >= self.first_row) & (rows < self.first_row + len(self))

    def run_task(self, task: Task, *args: Any) -> Any:
        with offset_row_errors(self.first_row):
            return task(self, *args)


def _take_rows(partition: Partition, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    positions = np.flatnonzero(partition.contains_rows(rows))
    return positions, to_host(partition.values[rows[positions] - partition.first_row])


class PartitionedData(ABC):
    """A dataset split by rows. Tasks never receive an empty partition."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]  # after conversion to floating point

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def map(self, task: Task, *args: Any) -> list[Any]:
        """Return each partition's result, in order. The results should be small."""

    @abstractmethod
    def reduce(self, join: Callable[[Any, Any], Any], task: Task, *args: Any) -> Any:
        """Fold the partitions' results with `join`, in order."""

    @abstractmethod
    def map_to_array(self, task: Task, *args: Any, dtype: Any, columns: int | None = None) -> Any:
        """Concatenate the partitions' results, which have one entry of `columns` values per row."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the few rows with the global indices `rows`, on the host."""
        result = np.empty((len(rows), self.shape[1]), self.dtype)
        for positions, values in self.map(_take_rows, rows):
            result[positions] = values
        return result

    def get_backend_name(self) -> str:
        """Return the names of the partitions' backends, joined by "+" if they differ."""
        return "+".join(sorted(set(self.map(lambda partition: partition.backend.name))))


def select_lowest_keys(count: int, *tables: np.ndarray) -> np.ndarray:
    """Return the `count` entries with the lowest keys in `tables` of (key, row). Ties go to the lower row."""
    table = np.concatenate(tables)
    return table[np.lexsort(table.T[::-1])[:count]]
