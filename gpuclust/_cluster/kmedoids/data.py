"""Prepares the input of the medoid search: its precision, its error bound, and an optional score matrix."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust._distances.packed_rows import make_packed_rows
from gpuclust_kernels.common.packed_rows import read_precomputed_distance
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.metric_ops import METRIC_OPS, MetricOps
from gpuclust_kernels.kmedoids.gower import MAX_FLOAT32_COLUMNS, make_packed_ops
from gpuclust_kernels.kmedoids.state import MedoidData

MAX_ERROR_FRACTION = 1e-4  # of the spacing; a larger error would need too many exact evaluations
MAX_GOWER_ERROR_FRACTION = 3e-4  # likewise; its float32 tile has more to gain, so it may lose more
N_QUERIES, MIN_SAMPLE_ROWS, OTHERS_PER_MEDOID = 5, 32, 1  # sample sizes of `_estimate_spacing`
MATRIX_MEMORY_FRACTION = 1 / 4  # of the free memory
READ_BYTES = 100  # the cost of reading a stored score, in row bytes that the tile compares in the same time
POWER_COST = 20  # the cost of Minkowski's accumulator relative to the others


def _estimate_spacing(backend: CompiledBackend, points: Array, k: int) -> float:
    """Estimate the distance from a typical row to the nearest of `k` medoids. It affects only the time."""
    sample = backend.to_host(points[:: max(1, len(points) // max(MIN_SAMPLE_ROWS, OTHERS_PER_MEDOID * k))])
    diffs = (sample - row for row in sample[:: -(-len(sample) // N_QUERIES)])
    squares = (np.einsum("ij,ij->i", diff, diff) for diff in diffs)
    return math.sqrt(np.median([square.min(where=square > 0, initial=np.inf) for square in squares]))


def _preprocess_rows(
    backend: CompiledBackend, X: Rows, metric: Metric, k: int
) -> tuple[DistanceFilter, Array, float, float]:
    """Return the filter, the preprocessed rows, and the scale and offset that make a score a lower bound."""
    for purpose in ("rank_float32", "rank"):
        distance_filter = DistanceFilter(backend, X, X, metric, purpose)
        (points, abs_errors), (rel_factor, abs_error) = (
            distance_filter.preprocess_rows(X),
            map(float, distance_filter.get_error_bound()),
        )
        if not distance_filter.metric_ops.is_euclidean:
            return distance_filter, points, 1 / rel_factor, abs_error
        abs_error += float(abs_errors.max()) if len(abs_errors) else 0
        spacing = (
            _estimate_spacing(backend, points, k)
            if distance_filter.is_rounded or metric.is_angular
            else math.inf
        )
        if abs_error <= MAX_ERROR_FRACTION * spacing or distance_filter.input_dtype == distance_filter.dtype:
            break
    # For any s in (0, 1), (r - e)**2 >= (1 - s) * r**2 - e**2 / s. This s is tightest at r = spacing.
    fraction = min(max(abs_error / spacing, float(np.finfo(distance_filter.dtype).eps)), 0.5)
    return distance_filter, points, (1 - fraction) / rel_factor**2, abs_error * abs_error / fraction


def should_store_scores(distance_filter: DistanceFilter, n_dims: int, n_pairs: float) -> bool:
    """Whether a score matrix fits, and is faster for `n_pairs` pairs."""
    backend, n_rows, itemsize = (
        distance_filter.backend,
        len(distance_filter.X),
        distance_filter.dtype.itemsize,
    )
    row_bytes = n_dims * itemsize * (POWER_COST if distance_filter.metric.name == "minkowski" else 1)
    store_bytes = backend.import_kernels("kmedoids.swaps").estimate_store_bytes(row_bytes)
    is_faster = n_rows**2 * store_bytes + n_pairs * READ_BYTES < n_pairs * row_bytes
    return is_faster and n_rows**2 * itemsize <= backend.get_free_bytes() * MATRIX_MEMORY_FRACTION


def _compute_score_matrix(
    backend: CompiledBackend, distance_filter: DistanceFilter, points: Array, n_pairs: float
) -> Array:
    """Return the flat score matrix, or an empty array unless `should_store_scores`."""
    n_rows, n_dims = points.shape
    if not should_store_scores(distance_filter, n_dims, n_pairs):
        return backend.xp.empty(0, points.dtype)
    matrix = backend.empty_aligned(n_rows * n_rows, points.dtype)
    metric_ops = METRIC_OPS["sqeuclidean"]._replace(accumulate=distance_filter.metric_ops.accumulate)
    accurate_range = points.dtype.type(0), points.dtype.type(math.inf)
    backend.import_kernels("distances.pairwise").fill_distances(
        metric_ops,
        DistanceOperands(points, points, points, points, distance_filter.p),
        accurate_range,
        matrix.reshape(n_rows, n_rows),
    )
    return matrix


def _choose_gower_dtype(backend: CompiledBackend, X: Array, k: int) -> type:
    """float32, if it holds every category index and its error is small beside a sample's distances."""
    sample = backend.to_host(X[:: max(1, len(X) // max(MIN_SAMPLE_ROWS, OTHERS_PER_MEDOID * k))].copy())
    with np.errstate(invalid="ignore"):
        terms = np.minimum(abs(sample - sample[:: -(-len(sample) // N_QUERIES), None]), 1)
    n_columns, counts = X.shape[1], np.maximum((terms >= 0).sum(axis=2), 1)
    distances = np.nansum(terms, axis=2) / counts
    spacing = np.median(distances.min(axis=1, where=distances > 0, initial=1))
    error = np.median((n_columns - counts) / counts) * n_columns**2 * np.finfo(np.float32).eps
    if n_columns > MAX_FLOAT32_COLUMNS or error > MAX_GOWER_ERROR_FRACTION * spacing:
        return np.float64
    return np.float32 if float(backend.xp.where(np.inf > X, X, 0).max()) <= 2**24 else np.float64


def _prepare_gower_rows(backend: CompiledBackend, X: Rows, k: int) -> tuple[MedoidData, Array, MetricOps]:
    dtype, n_columns = _choose_gower_dtype(backend, X.values, k), X.values.shape[1]
    points, no_matrix = backend.cast(X.values, dtype), backend.xp.empty(0, dtype)
    rows = make_packed_rows(backend, points, backend.xp.arange(len(X), dtype=np.int32))
    scalars = dtype(n_columns), dtype(1), dtype(0), float(np.finfo(dtype).eps)
    return MedoidData(X.values, rows, no_matrix, n_columns, *scalars), points, make_packed_ops(dtype)


def prepare_rows(
    backend: CompiledBackend, X: Rows, metric: Metric, k: int, n_pairs: float
) -> tuple[MedoidData, Array, MetricOps]:
    if metric.name == "gower":
        return _prepare_gower_rows(backend, X, k)
    distance_filter, points, scale, offset = _preprocess_rows(backend, X, metric, k)
    matrix = _compute_score_matrix(backend, distance_filter, points, n_pairs)
    dtype = distance_filter.dtype.type
    if len(matrix):
        points = backend.xp.empty((len(X), 0), dtype)
    rows = make_packed_rows(backend, points, backend.xp.arange(len(X), dtype=np.int32))
    rounding = float(np.finfo(dtype).eps)
    data = MedoidData(
        X.values, rows, matrix, points.shape[1], distance_filter.p, dtype(scale), dtype(2 * offset), rounding
    )
    return data, points, distance_filter.metric_ops


def prepare_precomputed(
    backend: CompiledBackend, X: PrecomputedDistances
) -> tuple[MedoidData, Array, MetricOps]:
    dtype, points = X.values.dtype.type, backend.xp.empty((len(X), 0), X.values.dtype)
    rows = make_packed_rows(backend, points, backend.xp.arange(len(X), dtype=np.int32))
    data = MedoidData(X.values.reshape(len(X), -1), rows, X.values, 0, dtype(0), dtype(1), dtype(0), 0.0)
    return data, points, METRIC_OPS["manhattan"]._replace(exact_distance=read_precomputed_distance)
