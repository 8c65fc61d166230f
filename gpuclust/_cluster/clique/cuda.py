"""The GPU's grid, which finds column ranges and counts a histogram in one pass each."""

from collections.abc import Callable

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._cluster.clique.compiled import CompiledGrid, fits_table
from gpuclust_kernels.clique import cuda_histogram
from gpuclust_kernels.runtime.profiling import mark_phase


def _compute_thresholds(edges: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The least value of `dtype` that reaches each edge. For the last edge, the least that exceeds it."""
    thresholds = edges.astype(dtype)
    is_too_low = thresholds < edges
    is_too_low[:, -1] = thresholds[:, -1] <= edges[:, -1]
    return np.where(is_too_low, np.nextafter(thresholds, dtype.type(np.inf)), thresholds)


class CudaGrid(CompiledGrid):
    @mark_phase("grid column ranges")
    def find_ranges(self) -> np.ndarray:
        return cuda_histogram.find_column_ranges(self._values)

    @mark_phase("grid count cells")
    def count_cells(self, edges: np.ndarray, validate: Callable[[], object]) -> tuple[Array, Array]:
        backend, (n_rows, n_columns), n_intervals = self._backend, self._values.shape, edges.shape[1] - 1
        if not fits_table(n_rows, n_columns, n_intervals):
            return super().count_cells(edges, validate)
        with np.errstate(all="ignore"):  # infinite thresholds and scales give the right result
            thresholds = _compute_thresholds(edges, self._values.dtype)
            scales = (n_intervals / (edges[:, -1] - edges[:, 0])).astype(self._values.dtype)
        binning = cuda_histogram.Binning(backend.to_device(thresholds), backend.to_device(scales))
        table, has_suspect = cuda_histogram.count_cells(self._values, binning)
        keys = backend.xp.flatnonzero(table)
        if backend.to_host(has_suspect)[0]:
            validate()
        return cuda_histogram.decode_cells(table, keys, n_columns, n_intervals)
