"""The nearest dense center of each sparse row, on the compiled backends."""

from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._distances.sparse import compress_rows, compute_center_squares, get_mean_length
from gpuclust_kernels.centroids.sums import bound_drift
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase
from gpuclust_kernels.sparse import search
from gpuclust_kernels.sparse.rows import METRIC_IDS, SparseRows

MIN_SCALED_SQUARE = 1e-280  # a smaller squared norm may have lost terms to underflow
MIN_PANEL_WIDTH = 4


class SparseSearch:
    """Launches a team for each row. `CpuSparseSearch` replaces the packing and the scan."""

    def __init__(self, backend: CompiledBackend, X: CsrMatrix, n_centers: int, metric: Metric) -> None:
        self._backend, self._metric, self._n_panels = backend, metric, -(-n_centers // LANES)
        self._width = min(LANES, max(MIN_PANEL_WIDTH, 1 << (n_centers - 1).bit_length()))
        panel_size = X.shape[1] * self._width
        self._panels = backend.empty_aligned(self._n_panels * panel_size + LANES, np.dtype(np.float32))
        self._panels[(self._n_panels - 1) * panel_size :] = 0
        self.center_squares: Array = backend.xp.empty(0)  # of the last call to `assign`
        self.load_rows(X)

    def load_rows(self, X: CsrMatrix) -> None:
        """Replace the rows, and keep the memory of the panels."""
        xp, self._X = self._backend.xp, self._backend.make_sparse_rows(X)
        (best, second, margins), labels = xp.empty((3, len(X))), xp.empty(len(X), np.int32)
        scales, norms = self._compute_scales(self._X.squares)
        self._state = search.RowState(scales, norms, best, second, labels, margins)

    def _compute_scales(self, squares: Array) -> tuple[Array, Array]:
        """Return the factors that give unit vectors, and the norms as they enter the score."""
        xp = self._backend.xp
        norms = xp.sqrt(squares)
        scales = 1 / xp.where(squares > MIN_SCALED_SQUARE, norms, np.inf)
        return scales, xp.ones(len(squares)) if self._metric.is_angular else norms

    def _fill_panels(self, centers: Array, scales: Array) -> None:
        item_count = self._n_panels * -(-centers.shape[1] // search.PACK_COLUMNS)
        args = centers, scales, self._panels, self._width
        self._backend.for_each_leaf(search.pack_columns, item_count, search.PACK_COLUMNS, *args)

    def _pack_centers(self, centers: Array) -> search.CenterPanels:
        backend, xp, (n_centers, n_features) = self._backend, self._backend.xp, centers.shape
        squares, rel_error = (
            compute_center_squares(backend, centers, self._metric),
            (n_features + 16) * 2.0**-51,
        )
        norms, biases = xp.zeros(self._n_panels * LANES), xp.full(self._n_panels * LANES, np.inf)
        scales, norms[:n_centers] = self._compute_scales(squares)
        biases[:n_centers] = 0 if self._metric.is_angular else squares * ((1 - rel_error) / 2)
        self._fill_panels(centers, scales)
        metric_id = METRIC_IDS[self._metric.name]
        return search.CenterPanels(
            centers, squares, self._panels, self._width, norms, biases, rel_error, metric_id
        )

    def _bound_drifts(self, table: search.CenterPanels, shifts: np.ndarray) -> Array:
        """Return the `drifts` of `shrink_margin`: each center's own, plus the largest of the others'."""
        old, new = self._backend.to_host(self.center_squares), self._backend.to_host(table.squares)
        drifts = np.zeros((len(new) + 1, 2))  # the last row gives a single center a second largest
        drifts[:-1, 0], drifts[:-1, 1] = bound_drift(np.sqrt(shifts)), 2 * table.rel_error * (old + new)
        if self._metric.is_angular:  # the scores are those of the normalized centers
            drifts[:-1, 0] += abs(1 - np.sqrt(old)) + abs(1 - np.sqrt(new))
        else:
            drifts[:-1, 1] += abs(new - old) / 2
        second_largest, largest = np.sort(drifts, axis=0)[-2:]
        return self._backend.to_device(drifts + np.where(drifts == largest, second_largest, largest))

    def _scan_rows(self, table: search.CenterPanels, drifts: Array | None) -> Array:
        """Bound the scores of the rows whose margin has expired. Return those that may be ambiguous."""
        backend, state = self._backend, self._state
        if drifts is None:
            rows = backend.xp.arange(len(state.labels))
        else:
            backend.for_each(search.shrink_margin, len(state.labels), 1, state, drifts)
            rows = backend.xp.flatnonzero(state.margins <= 0)
        for panel in range(self._n_panels):  # one panel at a time stays in cache
            args = rows, self._X, state, table, panel
            backend.for_each_leaf(search.scan_panel, len(rows), get_mean_length(self._X), *args)
        return rows

    @mark_phase("nearest centers")
    def assign(self, centers: Array, shifts: Any = None) -> Array:
        backend, X, state, table = self._backend, self._X, self._state, self._pack_centers(centers)
        rows = self._scan_rows(table, None if shifts is None else self._bound_drifts(table, shifts))
        self.center_squares = table.squares
        if len(rows):
            args = search.resolve_row, len(rows), 5 * get_mean_length(X), rows, X, state, table
            no_centers = SparseRows(centers[0, :0], X.columns[:0], X.starts[:0], X.squares[:0])
            backend.for_each_leaf(*args, no_centers)
            if int(state.labels.min()) == search.UNRESOLVED:
                backend.for_each_leaf(*args, compress_rows(backend, centers))
        return state.labels
