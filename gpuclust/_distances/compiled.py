"""Distances on the compiled backends."""

import math

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.distances.rows import make_center_distance_kernel


def estimate_exact_distance_ns(metric: Metric, n_features: int) -> float:
    """Return the approximate CPU time of one exact distance, in nanoseconds."""
    return 1.5 + n_features * {"minkowski": 20, "haversine": 20, "gower": 1}.get(metric.name, 0.4)


def make_center_rows(distance_filter: DistanceFilter, centers: Array) -> Rows:
    """Return `centers` with their moments. Their range is unset: `distance_filter` already covers it."""
    return distance_filter.backend.add_row_moments(Rows(centers, math.nan, math.nan), distance_filter.metric)


def make_matrix_operands(
    distance_filter: DistanceFilter, Y: Rows
) -> tuple[DistanceOperands, tuple[float, float]]:
    """Return the operands of a matrix kernel, and the range of scores that need no exact distance."""
    low, high = map(distance_filter.dtype.type, distance_filter.get_accurate_range())
    x_points = distance_filter.preprocess_rows(distance_filter.X)[0]
    return distance_filter.make_operands(x_points, Y), (low, high)


def fill_distances(backend: CompiledBackend, X: Rows, Y: Rows, metric: Metric, out: Array) -> None:
    distance_filter = DistanceFilter(backend, X, Y, metric, "store")
    backend.import_kernels("distances.pairwise").fill_distances(
        distance_filter.metric_ops, *make_matrix_operands(distance_filter, Y), out
    )


def compute_center_distances(
    backend: CompiledBackend, X: Rows, centers: Array, labels: Array, metric: Metric, exact: bool
) -> Array:
    item, out = make_center_distance_kernel(METRIC_OPS[metric.name].exact_distance), backend.xp.empty(len(X))
    item_ns = estimate_exact_distance_ns(metric, centers.shape[1])
    backend.for_each(item, len(X), item_ns, X.values, centers, labels, metric.p, out, reorder=not exact)
    return out
