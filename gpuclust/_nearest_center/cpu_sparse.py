"""The nearest dense center of each sparse row, with the CPU's own packing and scan."""

import numpy as np

from gpuclust._distances.sparse import get_mean_length
from gpuclust._nearest_center.sparse import SparseSearch
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.sparse import cpu_search
from gpuclust_kernels.sparse.search import CenterPanels

ROW_NS = 20  # to reduce a row's scores, or to mispredict its length


class CpuSparseSearch(SparseSearch):
    _scanned_fraction = 1.0  # of the rows in the last call, for load balancing

    def _fill_panels(self, centers: np.ndarray, scales: np.ndarray) -> None:
        args = centers, scales, self._panels, self._width
        threads.run_parallel(cpu_search.pack_columns, centers.shape[1], len(centers) / 3, *args)

    def _scan_rows(self, table: CenterPanels, drifts: np.ndarray | None) -> np.ndarray:
        state, scan_range = self._state, cpu_search.make_scan_kernel(self._width)
        if drifts is None:
            state.margins.fill(0)
            drifts, self._scanned_fraction = np.empty((0, 2)), 1.0
        row_ns = self._n_panels * (ROW_NS + get_mean_length(self._X) * (0.5 + self._width / 32))
        args = self._X, state, table, drifts
        counts = threads.run_parallel(
            scan_range, len(state.labels), 2 + self._scanned_fraction * row_ns, *args
        )
        self._scanned_fraction = sum(counts) / len(state.labels)
        return (state.margins <= 0).nonzero()[0]
