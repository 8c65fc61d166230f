"""Exact distances between the rows of one input, from a vectorized loop over their columns."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust_kernels.agnes.cosines import convert_dot_products
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.exact import add_exact_product, add_exact_square
from gpuclust_kernels.distances.metric_ops import METRIC_OPS, keep_score


def make_exact_points(backend: CompiledBackend, X: Rows) -> Array:
    """The rows in float64. For cosine and correlation they are centered, and end with their squared norm."""
    values = backend.cast(X.values, np.float64)
    if X.squares is None:
        return values
    centered = values if X.means is None else values - X.means[:, None]
    return backend.xp.concatenate([centered, X.squares[:, None]], axis=1)


def fill_exact_matrix(backend: CompiledBackend, points: Array, metric: Metric, matrix: Array) -> None:
    """Write the distances among `make_exact_points` on the CPU. Not for Minkowski, haversine or Gower."""
    metric_ops, squares = METRIC_OPS[metric.name], points[:, -1].copy()
    if metric.is_angular:
        metric_ops = metric_ops._replace(accumulate=add_exact_product, finalize=keep_score)
        points = points[:, :-1].copy()
    elif metric_ops.is_euclidean:
        metric_ops = metric_ops._replace(accumulate=add_exact_square)
    n_features = np.float64(points.shape[1])
    operands = DistanceOperands(points, points, points, points, n_features)  # only Hamming reads `p`
    backend.import_kernels("distances.pairwise").fill_distances(
        metric_ops, operands, (-math.inf, math.inf), matrix, summation="sequential"
    )
    if metric.is_angular:
        backend.for_each(convert_dot_products, len(points), len(points), matrix, squares)
