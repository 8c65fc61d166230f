"""The CPU's nearest-center search, which adapts its precision and row order between iterations."""

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._centroids.compiled import ExactSums
from gpuclust._distances.compiled import estimate_exact_distance_ns
from gpuclust._distances.cpu_packing import RowPacker
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.cpu_lloyd import LloydSearch, try_make_lloyd_search
from gpuclust._nearest_center.cpu_packing import CenterTiles, choose_quantization_bits
from gpuclust_kernels.centroids.sums import bound_drift
from gpuclust_kernels.common.cpu_sort import sort_by_label
from gpuclust_kernels.distances.cpu_panels import count_rows
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.distances.rows import make_exact_assign_kernel
from gpuclust_kernels.nearest_center import cpu_search, cpu_small_k
from gpuclust_kernels.nearest_center.cpu_state import (
    GROUP_BATCH_SIZE,
    CenterGroups,
    SearchState,
    allocate_search_buffers,
    update_group_maxima,
)
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.memory import zeros_aligned

BOUND_BYTES_PER_ROW = 16  # groups grow when the bounds would take more
MIN_PRODUCTS_FOR_BOUNDS = 200  # per row; below this, bounds cost more than they save
MIN_ROWS_FOR_BOUNDS = 1024  # amortizes initializing the bounds
MAX_CENTERS_UNSORTED = 2 * TILE_ROWS  # with so few groups, sorting saves less than repacking the rows costs
MIN_SCORED_FRACTION_FOR_INT8 = 0.5  # below this, the tighter bounds of int16 save more
CANDIDATE_CYCLES = (43, 1 / 3)  # cost of one exact distance: fixed, and per feature
SPLIT_STEPS = 2  # power iterations for the principal direction of a run of centers
MIN_NS_FOR_PANELS = 50e3  # the setup cost of a pass over panels
# Per pass; below this, estimating an origin costs more than float32 saves.
MIN_PRODUCTS_FOR_FLOAT32 = 2**19
PANEL_ROW_NS, PANEL_BYTE_NS = 6, 0.135  # cost of validation and packing, which the fused pass avoids
PANEL_SETUP_NS, PANEL_PRODUCT_NS = 300e3, 0.02  # of a search that runs once; and of a product, in int16
ADDITIVE_METRICS = "euclidean", "sqeuclidean", "manhattan"  # their scores expose a NaN or a huge value
MAX_ABS_FOR_FUSED = 1e139  # a row within this distance of such a center is within MAX_ABS_VALUE


def _order_by_locality(points: np.ndarray, group_size: int) -> np.ndarray:
    """Return an order in which each run of `group_size` points is compact, by recursive bisection."""
    order = positions = np.arange(len(points))
    for level in range((-(-len(points) // group_size) - 1).bit_length(), 0, -1):
        run_starts, run = positions[:: group_size << level], positions // (group_size << level)
        diffs = points[order]
        diffs -= (np.add.reduceat(diffs, run_starts) / np.bincount(run)[:, None].astype(diffs.dtype))[run]
        projection = np.einsum("ij,ij->i", diffs, diffs[run_starts][run])
        for _ in range(SPLIT_STEPS):
            projection = np.einsum(
                "ij,ij->i", diffs, np.add.reduceat(diffs * np.sign(projection)[:, None], run_starts)[run]
            )
        order = order[np.lexsort((projection, run))]
    return order


class DirectSearch:
    """Computes the exact distance of every pair, which for a tiny job is faster than packing panels."""

    def __init__(self, X: np.ndarray, metric: Metric) -> None:
        self._X, self._p, self._labels = X, metric.p, np.empty(len(X), np.int32)
        self._item = make_exact_assign_kernel(METRIC_OPS[metric.name].exact_distance)
        self._pair_ns = estimate_exact_distance_ns(metric, X.shape[1])

    def assign(self, centers: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
        row_ns = len(centers) * self._pair_ns
        threads.for_each(self._item, len(self._X), row_ns, self._X, centers, self._p, self._labels)
        return self._labels


class PanelSearch:
    """The first pass scores every pair. The second sorts the rows by label and initializes the bounds.

    The panels go from int8 to int16 to floats whenever refining the candidates costs more than the lower
    precision saves.
    """

    def __init__(self, distance_filter: DistanceFilter, n_centers: int, repeated: bool) -> None:
        n_rows, n_features = distance_filter.X.values.shape
        self._filter, self._n_centers, self._scored_fraction = distance_filter, n_centers, 1.0
        self._group_size, self._order = TILE_ROWS, np.arange(n_centers)
        self._has_buffers = False
        self._needs_bounds = (
            repeated
            and n_centers * (n_features + 4) >= MIN_PRODUCTS_FOR_BOUNDS
            and n_rows >= MIN_ROWS_FOR_BOUNDS
        )
        self._packer = packer = RowPacker(
            distance_filter, choose_quantization_bits(distance_filter, n_centers, repeated)
        )
        self._search = SearchState(
            distance_filter.X.values,
            distance_filter.p,
            packer.source,
            packer.allocate_panels(n_rows if repeated and not self._needs_bounds else 0),
            is_packed=False,
            labels=np.empty(n_rows, np.int32),
            sorted_labels=np.empty(0, np.int32),
            slack=np.empty((0, 0), distance_filter.dtype),
            has_own_center=np.empty((0, 0), np.int8),
        )

    def assign(self, centers: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
        if self._needs_bounds and (shifts is not None or self._n_centers <= MAX_CENTERS_UNSORTED):
            self._init_bounds(centers)
        elif self._packer.layout.bits == 8 and self._scored_fraction < MIN_SCORED_FRACTION_FOR_INT8:
            self._raise_precision()
        while (scored_fraction := self._run_pass(centers, shifts)) is None:
            self._raise_precision()
        self._scored_fraction = scored_fraction
        if not self._search.is_packed and len(self._search.panels.words):
            self._search = self._search._replace(is_packed=True)
        return self._search.labels

    def assign_rows(self, centers: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Like `assign` for the rows at the int64 `indices`, in a search that is not `repeated`."""
        self._search = self._search._replace(source=self._search.source._replace(order=indices))
        return self.assign(centers)[: len(indices)]

    def _run_pass(self, centers: np.ndarray, shifts: np.ndarray | None) -> float | None:
        packer, n_rows, n_features = self._packer, count_rows(self._search.source), self._search.X.shape[1]
        # Cycles per row that this format saves over the next more precise one. Loading a row costs 16 pairs.
        saved_cycles = (self._scored_fraction * self._n_centers + 16) * n_features * packer.layout.bits / 1024
        pair_cycles = CANDIDATE_CYCLES[0] + CANDIDATE_CYCLES[1] * n_features
        max_refined = n_rows * saved_cycles / pair_cycles if saved_cycles else np.inf
        if not self._has_buffers:
            self._allocate_buffers(centers)
        self._tiles.fill(centers)
        groups = self._groups._replace(values=centers)
        drifts = np.zeros(self._n_centers) if shifts is None else bound_drift(np.sqrt(shifts))
        update_group_maxima(groups, drifts, packer.error_bound.rel_factor)
        args = self._filter.metric_ops, packer.layout, self._search, groups, packer.error_bound
        return cpu_search.update_labels(*args, self._scored_fraction, max_refined, self._pool)

    def _raise_precision(self) -> None:
        """Switch to the next more precise panel format, keeping the row order and the bounds."""
        self._packer = packer = RowPacker(self._filter, 16 if self._packer.layout.bits == 8 else 0)
        self._has_buffers = False
        n_rows = len(self._filter.X) if len(self._search.panels.words) else 0
        source = packer.source._replace(order=self._search.source.order)
        self._search = self._search._replace(source=source, panels=packer.allocate_panels(0), is_packed=False)
        # A second step, so that the old panels are freed first.
        self._search = self._search._replace(panels=packer.allocate_panels(n_rows))

    def _init_bounds(self, centers: np.ndarray) -> None:
        search, layout = self._search, self._packer.layout
        panels = self._packer.allocate_panels(len(search.X))
        max_groups = BOUND_BYTES_PER_ROW * layout.lanes // (search.slack.itemsize + 1)
        self._group_size = TILE_ROWS * -(-self._n_centers // (TILE_ROWS * max_groups))
        self._order, self._needs_bounds = _order_by_locality(centers, self._group_size), False
        self._has_buffers = False
        if self._n_centers > MAX_CENTERS_UNSORTED:
            source = search.source._replace(order=sort_by_label(search.labels, self._order))
            search = search._replace(
                source=source, sorted_labels=np.full(len(panels.words) * layout.lanes, -1, np.int32)
            )
        shape = len(panels.words), self._count_padded_groups()
        self._search = search._replace(
            panels=panels, slack=zeros_aligned(shape, layout.dtype), has_own_center=np.zeros(shape, np.int8)
        )

    def _count_padded_groups(self) -> int:
        return -(-self._n_centers // (self._group_size * GROUP_BATCH_SIZE)) * GROUP_BATCH_SIZE

    def _allocate_buffers(self, centers: np.ndarray) -> None:
        """Allocate the arrays that every pass refills, for the current format and groups."""
        layout, self._has_buffers = self._packer.layout, True
        group_size = self._group_size
        n_features = self._search.source.values.shape[1]
        self._tiles = CenterTiles(self._packer, centers.dtype, self._order)
        center_indices = np.full(len(self._tiles.tiles.squares), -1, np.int32)
        center_indices[: self._n_centers] = self._order
        maxima: np.ndarray = np.zeros((3, self._count_padded_groups()), layout.dtype)
        self._groups = CenterGroups(group_size, centers, self._tiles.tiles, center_indices, *maxima)
        group_count = -(-self._n_centers // group_size)
        self._pool = threads.WorkspacePool(
            lambda: allocate_search_buffers(layout, n_features, group_count, group_size)
        )


def try_assign_fused(
    backend: Backend, X: Array, centers: Rows, metric: Metric, labels: Array, distances: Array
) -> bool:
    if metric.name not in ADDITIVE_METRICS or not centers.max_abs < MAX_ABS_FOR_FUSED:
        return False
    fused_ns = cpu_small_k.estimate_row_ns(
        len(centers), X.shape[1], np.result_type(X.dtype, centers.values.dtype).type
    )
    panel_ns = PANEL_ROW_NS + PANEL_BYTE_NS * X[0].nbytes + PANEL_SETUP_NS / len(X)
    panel_ns += len(centers) * (X.shape[1] + 8) * PANEL_PRODUCT_NS
    args = backend.to_device(X), centers.values, labels, distances
    return fused_ns < panel_ns and cpu_small_k.try_label_rows(METRIC_OPS[metric.name], *args)


def make_center_search(
    backend: CompiledBackend, X: Rows, centers: Rows, metric: Metric, repeated: bool, sums: ExactSums | None
) -> DirectSearch | PanelSearch | LloydSearch:
    if repeated and sums is not None and (search := try_make_lloyd_search(backend, X, centers, metric, sums)):
        return search
    if len(X) * len(centers) * estimate_exact_distance_ns(metric, X.values.shape[1]) < MIN_NS_FOR_PANELS:
        return DirectSearch(X.values, metric)
    purpose = "rank_float32" if X.values.size * len(centers) >= MIN_PRODUCTS_FOR_FLOAT32 else "rank"
    return PanelSearch(DistanceFilter(backend, X, centers, metric, purpose), len(centers), repeated)
