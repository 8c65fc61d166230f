"""Mean distances to clusters on the compiled backends."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust._distances.packed_rows import make_packed_rows, pad_to_leaves
from gpuclust_kernels.common.packed_rows import read_precomputed_distance
from gpuclust_kernels.silhouette.means import MeanDistances, make_exact_means_kernel


def _get_accurate_range(distance_filter: DistanceFilter) -> tuple[float, float]:
    """Return the minimum mean that underflow cannot affect, and the maximum score without overflow."""
    if distance_filter.metric.name == "haversine":
        return 0.0, math.inf  # a short chord's error is within the rounding of the rows
    low, high = distance_filter.get_accurate_range()
    min_distance = distance_filter.metric_ops.finalize(low, distance_filter.metric.p)
    return min_distance / float(np.finfo(distance_filter.dtype).eps), high


def compute_mean_distances(
    backend: CompiledBackend, X: Rows | PrecomputedDistances, metric: Metric, order: Array, starts: Array
) -> tuple[Array, Array]:
    n_rows, size, xp = len(order), pad_to_leaves(len(order)), backend.xp
    means = MeanDistances(starts, xp.full(size, -1.0), xp.empty(size))
    if isinstance(X, PrecomputedDistances):
        values = X.values.reshape(len(X), -1)
        backend.for_each(
            make_exact_means_kernel(read_precomputed_distance), n_rows, n_rows, values, order, metric.p, means
        )
        return means.own[:n_rows], means.other[:n_rows]
    distance_filter = DistanceFilter(backend, X, X, metric, "store")
    rows = make_packed_rows(backend, distance_filter.preprocess_rows(X)[0], order)
    accurate_range = _get_accurate_range(distance_filter)
    n_dims = len(rows.panels) // size
    backend.import_kernels("silhouette.means").fill_cluster_means(
        distance_filter.metric_ops, rows, n_rows, distance_filter.p, accurate_range, means
    )
    if accurate_range != (0, math.inf) and means.own[:n_rows].min() < 0:
        item = make_exact_means_kernel(distance_filter.metric_ops.exact_distance)
        backend.for_each(item, n_rows, n_rows * n_dims * 5, X.values, order, metric.p, means)
    return means.own[:n_rows], means.other[:n_rows]
