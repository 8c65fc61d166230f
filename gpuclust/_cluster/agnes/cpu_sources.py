"""Chooses between computing each row of distances on demand and storing the matrix, and allocates either."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.agnes.matrix_linkage import to_float64_rows
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, NON_REDUCIBLE_LINKAGES
from gpuclust._cluster.hierarchy.exact_rows import fill_exact_matrix, make_exact_points
from gpuclust._distances.dispatch import fill_distances
from gpuclust_kernels.agnes.cpu_chain import N_VALUE_ROWS
from gpuclust_kernels.agnes.cpu_prim import N_SCRATCH_ROWS
from gpuclust_kernels.agnes.cpu_row_source import METRIC_CODES, SQEUCLIDEAN, STORED, RowSource
from gpuclust_kernels.runtime.cpu.memory import empty_aligned
from gpuclust_kernels.runtime.lanes import LANES

# Storing the matrix has a fixed cost and one for each pair, in columns of a distance computed on demand.
MATRIX_FIXED_COLUMNS, MATRIX_PAIR_COLUMNS = 1.8e6, 24
# Of the slots still occupied. Cached rows are copied too, which pays later if their distances are stored.
COMPACTION_FRACTION, STORED_COMPACTION_FRACTION = 0.75, 0.5
ROW_PADDING = 8  # one cache line, so that a column does not fall into one cache set


def _should_store_matrix(n_rows: int, n_saved_columns: float) -> bool:
    """For each pair, the threads and the tile of a matrix save the time of `n_saved_columns`."""
    return n_rows * (n_rows / 2 + LANES) * (n_saved_columns - MATRIX_PAIR_COLUMNS) > MATRIX_FIXED_COLUMNS


def _allocate_source(
    points: Array | None, code: int, n_rows: int, n_spare_rows: int, compaction_fraction: float
) -> tuple[RowSource, Array]:
    """Return a source of `points` or of an unfilled matrix, and `n_spare_rows` uninitialized rows by slot.

    One allocation holds both, because glibc would return two such blocks to the system after every fit.
    """
    stride = n_rows + -n_rows % LANES + ROW_PADDING
    first_spare = 1 + (n_rows if points is None else points.shape[1])
    block = empty_aligned((first_spare + n_spare_rows, stride), np.float64)
    panels, indices = block[1:first_spare].ravel(), np.empty((2, stride), np.int32)
    values = panels[: n_rows**2].reshape(n_rows, n_rows) if points is None else points
    source = RowSource(code, values, panels, indices[0], block[0], indices[1], compaction_fraction)
    return source, block[first_spare:]


def make_exact_source(backend: CompiledBackend, X: Rows, metric: Metric) -> tuple[RowSource, Array]:
    """The source and the scratch space of `grow_spanning_tree`. `metric` must be in METRIC_CODES."""
    points = make_exact_points(backend, X)
    n_rows, n_features = points.shape
    if not _should_store_matrix(n_rows, n_features / 1.5):  # an exact matrix cannot use dot products
        return _allocate_source(
            points, METRIC_CODES[metric.name], n_rows, N_SCRATCH_ROWS, COMPACTION_FRACTION
        )
    source, scratch = _allocate_source(None, STORED, n_rows, N_SCRATCH_ROWS, COMPACTION_FRACTION)
    fill_exact_matrix(backend, points, metric, source.values)
    return source, scratch


def make_cluster_source(
    backend: CompiledBackend, X: Rows, metric: Metric, linkage: str
) -> tuple[RowSource, Array, Array]:
    """The `source`, `values` and `anchors` of `merge_cached_rows`."""
    (n_rows, n_features), has_centroids = X.values.shape, linkage in CENTROID_LINKAGES
    metric, n_spare_rows = Metric("sqeuclidean") if has_centroids else metric, N_VALUE_ROWS + n_rows
    n_passes = 2 if linkage in NON_REDUCIBLE_LINKAGES else 1
    if metric.name not in METRIC_CODES or _should_store_matrix(n_rows, n_passes * n_features):
        source, values = _allocate_source(None, STORED, n_rows, n_spare_rows, STORED_COMPACTION_FRACTION)
        rows = to_float64_rows(backend, X, metric, X.values)
        fill_distances(backend, rows, rows, metric, source.values, is_whole=True)
        return source, values, rows.values
    points, code = make_exact_points(backend, X), METRIC_CODES[metric.name]
    if X.squares is not None:  # differences of scaled rows save a root and a division for each pair
        points, code = points[:, :-1] / np.sqrt(2 * points[:, -1:]), SQEUCLIDEAN
    return *_allocate_source(points, code, n_rows, n_spare_rows, COMPACTION_FRACTION), points
