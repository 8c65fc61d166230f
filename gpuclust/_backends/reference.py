"""The reference backend: plain NumPy, sharing no code with the kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.data import Metric, Rows
from gpuclust._backends.host_memory import get_available_host_bytes
from gpuclust._backends.sparse import CsrMatrix

MAX_SUMS_FOR_CUMSUM = 1024  # with more, a NumPy call for each column is as fast
CUMSUM_COLUMNS = 128  # limits each temporary to a megabyte


class ReferenceBackend:
    name = "reference"
    xp = np

    def to_device(self, array: Any) -> np.ndarray:
        return np.ascontiguousarray(array)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def cast(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        return values.astype(dtype, copy=False)

    def get_free_bytes(self) -> int:
        return get_available_host_bytes()

    def get_chunk_bytes(self, shared_bytes: int) -> int:
        return 2**24

    def make_rows(self, values: np.ndarray, metric: Metric) -> Rows:
        magnitudes = abs(values.get_stored_column() if isinstance(values, CsrMatrix) else values)
        max_abs = float(magnitudes.max())
        rows = Rows(values, float(magnitudes.min(where=magnitudes > 0, initial=max_abs)), max_abs)
        with np.errstate(all="ignore"):  # the caller has not yet rejected infinite and huge values
            if metric.name == "correlation":
                rows.means = np.where(
                    (values == values[:, :1]).all(axis=1), values[:, 0], compute_row_means(values)
                )
                values = values - rows.means[:, None]
            if metric.is_angular and isinstance(values, CsrMatrix):  # `bincount` adds in order
                terms = np.square(values.data, dtype=np.float64)
                rows.squares = np.bincount(values.get_entry_rows(), terms, len(values)).astype(np.float64)
            elif metric.is_angular:
                rows.squares = sum_columns(np.multiply, values, values)
        return rows.mark_zero_rows(metric)

    def take(self, values: np.ndarray, index: np.ndarray) -> np.ndarray:
        return values.take(index) if isinstance(values, CsrMatrix) else values[index]

    def scatter_to_rows(self, order: np.ndarray, values: np.ndarray, dtype: type) -> np.ndarray:
        return values[order.argsort()].astype(dtype)


def sum_columns(term: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Sum `term` over the last axis in float64, left to right, which `np.sum` would not."""
    *shape, n_columns = np.broadcast(*arrays).shape
    total: Any = 0.0
    if math.prod(shape) > MAX_SUMS_FOR_CUMSUM:
        for column in range(n_columns):
            total = total + term(*(array[..., column].astype(np.float64) for array in arrays))
        return total
    # With the columns first, the other axes broadcast in `term` as they do for one column.
    columns = [
        array[(None,) * (len(shape) + 1 - array.ndim)].transpose(-1, *range(len(shape))) for array in arrays
    ]
    for start in range(0, n_columns, CUMSUM_COLUMNS):
        terms = term(*(array[start : start + CUMSUM_COLUMNS].astype(np.float64) for array in columns)) + 0.0
        terms[0] += total
        total = terms.cumsum(axis=0)[-1]
    return total


def compute_row_means(x: np.ndarray) -> np.ndarray:
    return sum_columns(lambda a: a, x) / x.shape[-1]
