"""Chooses and computes the lower bounds on distances that the table search reads."""

from dataclasses import replace

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, Rows
from gpuclust._cluster.kmedoids.data import MATRIX_MEMORY_FRACTION, should_store_scores
from gpuclust._distances.cpu_packing import RowPacker, can_quantize
from gpuclust._distances.filter import DistanceFilter
from gpuclust._distances.packed_rows import pad_to_leaves
from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM
from gpuclust_kernels.distances.cpu_panels import ERROR, Panels, pack_panels
from gpuclust_kernels.distances.cpu_tile import estimate_pair_ns
from gpuclust_kernels.kmedoids.cpu_matrix import make_matrix_kernel
from gpuclust_kernels.kmedoids.cpu_pairs import ExactRows, PairBounds, ScoreError, make_spacing_kernel
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.memory import empty_aligned
from gpuclust_kernels.runtime.lanes import LANES

# Of the distance to the nearest of `k` medoids; a larger error would need too many exact evaluations.
MAX_ERROR_FRACTION = 2e-3
N_QUERIES, MIN_SAMPLE_ROWS = 5, 32  # sample sizes of `_is_precise`
# Of pairs and columns. With fewer, preparing rounded or quantized rows takes longer than it saves.
MIN_PRODUCTS_FOR_ROUNDING, OVERHEAD_COLUMNS = 4e6, 16
MIN_FEATURES_FOR_QUANTIZATION = 32  # with fewer, looser bounds cost more than int16 products save
MIN_PASSES_FOR_TABLE = 4  # a search of fewer passes over all pairs uses too little of the table
CACHED_MATRIX_BYTES = 2**23  # reading a matrix of this size is faster than computing any bound
MAX_FEATURES_WITHOUT_MATRIX = 8  # with more, reading a matrix from memory is faster too
MAX_NARROW_MATRIX_BYTES = 2**28  # a larger matrix is stored only if `should_store_scores`
STORE_NS = 1.0  # for each pair of the matrix
MIN_PARALLEL_FILL_NS = 3e5  # a smaller matrix is faster in the cache of the thread that reads it

_NO_VALUES = np.empty(0, np.float32)


def _pack_rows(distance_filter: DistanceFilter, bits: int) -> tuple[Panels, ScoreError]:
    """Pack whole leaves, in which the last row repeats."""
    packer, n_rows = RowPacker(distance_filter, bits), len(distance_filter.X)
    order = np.minimum(np.arange(pad_to_leaves(n_rows)), n_rows - 1)
    panels = pack_panels(packer.layout, packer.source._replace(order=order), packer.error_bound)
    has_errors = packer.layout.stat_count > 0
    errors = panels.stats[:, ERROR].ravel() if has_errors else np.zeros(len(order), distance_filter.dtype)
    offsets = errors + packer.error_bound.abs_error
    return panels, ScoreError(1 / packer.error_bound.rel_factor, offsets, distance_filter.p)


def _is_precise(distance_filter: DistanceFilter, rows: ExactRows, error: ScoreError, k: int) -> bool:
    """Whether the error of a typical row is small beside its distance to the nearest of `k` medoids."""
    metric_ops, n_rows, spacings = distance_filter.metric_ops, len(rows.X), np.empty(N_QUERIES)
    query_step, sample_step = (n_rows - 1) // (N_QUERIES - 1), max(1, n_rows // max(MIN_SAMPLE_ROWS, k))
    threads.for_each(make_spacing_kernel(metric_ops), N_QUERIES, 0, rows, query_step, sample_step, spacings)
    n_precise = sum(
        error.offsets.item(index * query_step)
        <= MAX_ERROR_FRACTION * metric_ops.to_approx_distance(spacing, 0)
        for index, spacing in enumerate(spacings.tolist())
    )
    return 2 * n_precise > N_QUERIES


def _fill_matrix(distance_filter: DistanceFilter, bits: int, panels: Panels, error: ScoreError) -> PairBounds:
    size, metric_ops = len(error.offsets), distance_filter.metric_ops
    dtype: type = distance_filter.dtype.type
    matrix = empty_aligned(size * size, np.float32)
    pair_ns = estimate_pair_ns(metric_ops, panels.words.shape[1], dtype) + STORE_NS
    fill_matrix = make_matrix_kernel(metric_ops, dtype, bits)
    item_ns, is_long = LANES * size / 2 * pair_ns, size * size / 2 * pair_ns >= MIN_PARALLEL_FILL_NS
    threads.run_parallel(fill_matrix, size // LANES, item_ns * is_long, panels, error, matrix)
    return PairBounds(matrix, _NO_VALUES, 0, size, ScoreError(np.float32(1), _NO_VALUES, np.float32(0)))


def _merge_panels(panels: Panels, error: ScoreError) -> PairBounds:
    """Return bounds that are computed on demand, from the panels regrouped as leaves."""
    (_, n_dims, lanes), size = panels.words.shape, len(error.offsets)
    leaves = empty_aligned((size // LANES, n_dims, LANES // lanes, lanes), np.float32)
    leaves[:] = panels.words.reshape(size // LANES, -1, n_dims, lanes).swapaxes(1, 2)
    return PairBounds(_NO_VALUES, leaves.reshape(-1), n_dims, size, error)


def _make_float32_filter(distance_filter: DistanceFilter) -> tuple[DistanceFilter, np.ndarray | float]:
    """Return a filter over rows rounded to float32, and each row's error, if the metric allows that.

    Rounding moves a row x by at most ``u |x|`` in the metric's own norm, as `distances.bounds` assumes.
    """
    X, metric = distance_filter.X, distance_filter.metric
    if distance_filter.dtype == np.float32 or metric.name not in ("manhattan", "chebyshev", "hamming"):
        return distance_filter, 0.0
    rounded = replace(X, values=X.values.astype(np.float32))
    if metric.name == "hamming":
        if not np.array_equal(rounded.values, X.values):
            return distance_filter, 0.0
        norms: np.ndarray | float = 0.0
    else:
        norms = np.linalg.norm(rounded.values, 1 if metric.name == "manhattan" else np.inf, axis=1)
    rounded_filter = DistanceFilter(distance_filter.backend, rounded, rounded, metric, "rank")
    return rounded_filter, norms * ABS_ERROR_PER_NORM


def _choose_storage(distance_filter: DistanceFilter, n_pairs: float, free_bytes: int) -> bool | None:
    """Return whether to store the matrix, or None if the table search does not suit either choice."""
    n_rows, n_features = distance_filter.X.values.shape
    matrix_bytes = 4 * pad_to_leaves(n_rows) ** 2
    fits = matrix_bytes <= free_bytes * MATRIX_MEMORY_FRACTION
    if n_pairs >= MIN_PASSES_FOR_TABLE * n_rows**2:
        if n_features <= MAX_FEATURES_WITHOUT_MATRIX and distance_filter.dtype == np.float32:
            return fits and matrix_bytes <= CACHED_MATRIX_BYTES
        if fits and matrix_bytes <= MAX_NARROW_MATRIX_BYTES:
            return True
    return True if fits and should_store_scores(distance_filter, n_features, n_pairs) else None


def make_pair_bounds(
    backend: CompiledBackend,
    X: Rows,
    rows: ExactRows,
    metric: Metric,
    k: int,
    n_pairs: float,
    free_bytes: int,
) -> PairBounds | None:
    """Return None if no bounds suit the table search, for `k` medoids and `n_pairs` distances."""
    n_rows, n_features = rows.X.shape
    may_round = n_rows**2 * (n_features + OVERHEAD_COLUMNS) >= MIN_PRODUCTS_FOR_ROUNDING
    distance_filter = DistanceFilter(backend, X, X, metric, "rank_float32" if may_round else "rank")
    distance_filter, row_errors = (
        _make_float32_filter(distance_filter) if may_round else (distance_filter, 0.0)
    )
    if (is_stored := _choose_storage(distance_filter, n_pairs, free_bytes)) is None:
        return None
    if (
        may_round
        and is_stored
        and n_features >= MIN_FEATURES_FOR_QUANTIZATION
        and can_quantize(distance_filter)
    ):
        panels, error = _pack_rows(distance_filter, 16)
        if _is_precise(distance_filter, rows, error, k):
            return _fill_matrix(distance_filter, 16, panels, error)
    panels, error = _pack_rows(distance_filter, 0)
    if is_copy := distance_filter.X is not X:
        error.offsets[:n_rows] += row_errors
    if (
        may_round
        and (is_copy or distance_filter.is_rounded)
        and not _is_precise(distance_filter, rows, error, k)
    ):
        return None
    return _fill_matrix(distance_filter, 0, panels, error) if is_stored else _merge_panels(panels, error)
