"""A host array or memory map, streamed through one backend a partition at a time."""

import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.host_memory import get_available_host_bytes
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.partition import Partition, PartitionedData, Task
from gpuclust._utils.arrays import as_float_array, get_float_dtype, to_host
from gpuclust._utils.validation import check_memory, check_weights

MAX_IN_MEMORY_FRACTION = 1 / 8  # of host memory; a larger per-row array is mapped to a temporary file


def allocate_spillable(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array, backed if it is large by a temporary file that is deleted with it."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes <= get_available_host_bytes() * MAX_IN_MEMORY_FRACTION:
        return np.empty(shape, dtype)
    hint = "Pass fewer rows at a time, or set TMPDIR to a directory with more free space."
    check_memory(
        n_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2, "A temporary file for the result", hint
    )
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


class OutOfCoreData(PartitionedData):
    def __init__(
        self,
        X: np.ndarray,
        sample_weight: Any,
        backend: Backend,
        estimate: ResourceEstimate,
        partition_rows: int,
    ) -> None:
        self.X = X
        self.weights = check_weights(sample_weight, len(X))
        self.shape = X.shape
        self.dtype = get_float_dtype(X)
        self._backend_name, self._estimate, self._partition_rows = backend.name, estimate, partition_rows

    def _iter_results(self, task: Task, args: tuple[Any, ...]) -> Iterator[Any]:
        for first_row in range(0, len(self), self._partition_rows):
            rows = slice(first_row, first_row + self._partition_rows)
            weights = self.weights[rows] if len(self.weights) > 1 else float(self.weights[0])
            partition = Partition(
                self.X[rows], weights, first_row, self._backend_name, self._estimate, is_persistent=False
            )
            yield partition.run_task(task, *args)

    def map(self, task: Task, *args: Any) -> list[Any]:
        return list(self._iter_results(task, args))

    def reduce(self, join: Callable[[Any, Any], Any], task: Task, *args: Any) -> Any:
        return functools.reduce(join, self._iter_results(task, args))

    def map_to_array(self, task: Task, *args: Any, dtype: Any, columns: int | None = None) -> np.ndarray:
        out = allocate_spillable((len(self),) if columns is None else (len(self), columns), dtype)
        for index, result in enumerate(self._iter_results(task, args)):
            out[index * self._partition_rows :][: len(result)] = to_host(result)
        return out

    def take(self, rows: np.ndarray) -> np.ndarray:
        return as_float_array(self.X[rows], "X")

    def get_backend_name(self) -> str:
        return self._backend_name
