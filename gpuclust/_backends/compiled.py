"""The base class of the CPU and CUDA backends, which adds kernel launch to transfer and memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._backends.sparse import CsrMatrix
from gpuclust_kernels.common.gather import gather_row, gather_value, scatter_value
from gpuclust_kernels.distances.rows import compute_row_mean, compute_row_sq_norm


class CompiledBackend(ABC):
    name: str
    xp: ModuleType
    empty_aligned: Callable[[int, Any], Array]  # (length, dtype): a flat array aligned for vector loads
    for_each_leaf: Callable[..., None]  # like `for_each`, with one SIMD vector or warp per work item
    run_state_machine: Callable[..., None]  # runs a portable state machine until it halts
    allow_reassociation: Callable[..., Any]  # compiles a portable function with its sums free to be reordered

    @abstractmethod
    def to_device(self, array: Any) -> Array: ...

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def get_free_bytes(self) -> int: ...

    @abstractmethod
    def get_chunk_bytes(self, shared_bytes: int) -> int: ...

    @abstractmethod
    def for_each(
        self, item: Callable[..., None], count: int, item_ns: float, *args: Any, reorder: bool = False
    ) -> None:
        """Call ``item(i, *args)`` for each i below `count`.

        `item_ns` is the estimated time of one call on a CPU. `reorder` allows reassociation of its sums.
        """

    def import_kernels(self, name: str) -> ModuleType:
        """Import this target's module: for `name` "agnes.linkage", `gpuclust_kernels.agnes.cpu_linkage`.

        The import also registers the target's implementations of that package's portable stubs.
        """
        return _import_target_module(self.name, name)

    def cast(self, values: Array, dtype: Any) -> Array:
        return values.astype(dtype, copy=False)

    def take(self, values: Array, index: Array) -> Array:
        if isinstance(values, CsrMatrix):
            return values.take(index)
        out = self.xp.empty((len(index), *values.shape[1:]), values.dtype)
        self.for_each(
            gather_value if values.ndim == 1 else gather_row,
            len(index),
            1 + values[:1].nbytes / 4,
            values,
            index,
            out,
        )
        return out

    def scatter_to_rows(self, order: Array, values: Array, dtype: type) -> Array:
        out = self.xp.empty(len(values), dtype)
        self.for_each(scatter_value, len(values), 2, values, order, out)
        return out

    def make_rows(self, values: Array, metric: Metric) -> Rows:
        stored = values.get_stored_column() if isinstance(values, CsrMatrix) else values
        words = stored.view(f"i{values.itemsize}")
        low, high = self.import_kernels("distances.extent").compute_magnitude_range(words)
        smallest, largest = np.array([min(low + 1, high), high], words.dtype).view(values.dtype).tolist()
        return self.add_row_moments(Rows(values, smallest, largest), metric).mark_zero_rows(metric)

    def make_sparse_rows(self, matrix: CsrMatrix) -> Any:
        """Return the `SparseRows` of `matrix`, which caches their squared norms."""
        from gpuclust_kernels.sparse.rows import SparseRows, compute_row_square

        self.import_kernels("sparse.teams")
        squares = self.xp.empty(len(matrix)) if matrix.squares is None else matrix.squares
        rows = SparseRows(matrix.data, matrix.columns, matrix.starts, squares)
        if matrix.squares is None:
            self.for_each(compute_row_square, len(matrix), matrix.size / len(matrix), rows)
            matrix.squares = squares
        return rows

    def add_row_moments(self, rows: Rows, metric: Metric) -> Rows:
        count, n_features = rows.values.shape
        if metric.name == "correlation":
            rows.means = self.xp.empty(count)
            self.for_each(compute_row_mean, count, n_features, rows.values, rows.means)
        if metric.is_angular and isinstance(rows.values, CsrMatrix):
            rows.squares = self.make_sparse_rows(rows.values).squares
        elif metric.is_angular:
            rows.squares = self.xp.empty(count)
            means = self.xp.zeros(1) if rows.means is None else rows.means
            self.for_each(compute_row_sq_norm, count, n_features, rows.values, means, rows.squares)
        return rows


@cache
def _import_target_module(target: str, name: str) -> ModuleType:
    package, module = name.split(".")
    return import_module(f"gpuclust_kernels.{package}.{target}_{module}")
