"""Exact distances: each metric's direct formula in float64, summed left to right without FMA.

Each `compute_<metric>` returns the distance from row ``i`` of ``X`` to row ``j`` of ``Y``. Only Minkowski
reads ``p``.
"""

import math

import numpy as np

from gpuclust_kernels.runtime.primitives import Array, Number, multiply_unfused
from gpuclust_kernels.runtime.registry import portable

# A sum of powers outside this range has overflowed, or has lost digits to underflow.
MIN_POWER_SUM, MAX_POWER_SUM = 1e-290, 1e300


@portable
def _get_diff(X: Array, i: int, Y: Array, j: int, column: int) -> float:
    return np.float64(X[i, column]) - np.float64(Y[j, column])


@portable
def add_exact_square(total: Number, a: Number, b: Number, p: float) -> Number:
    """Add one feature's term of `compute_sqeuclidean`, with the signature of `MetricOps.accumulate`."""
    return total + multiply_unfused(a - b, a - b)


@portable
def add_exact_product(total: Number, a: Number, b: Number, p: float) -> Number:
    return total + multiply_unfused(a, b)


@portable
def compute_cosine_from_dot(dot: Number, squares: Number) -> Number:
    """`squares` is the product of the squared norms: sqrt(xx * xx) is exactly xx, so equal rows give 0."""
    return min(max(1.0 - dot / math.sqrt(squares), 0.0), 2.0)


@portable
def compute_sqeuclidean(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    total = 0.0
    for column in range(X.shape[1]):
        total = add_exact_square(total, np.float64(X[i, column]), np.float64(Y[j, column]), p)
    return total


@portable
def compute_euclidean(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    return math.sqrt(compute_sqeuclidean(X, i, Y, j, p))


@portable
def compute_manhattan(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    total = 0.0
    for column in range(X.shape[1]):
        total += abs(_get_diff(X, i, Y, j, column))
    return total


@portable
def compute_chebyshev(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    max_diff = 0.0
    for column in range(X.shape[1]):
        max_diff = max(max_diff, abs(_get_diff(X, i, Y, j, column)))
    return max_diff


@portable
def _sum_powers(X: Array, i: int, Y: Array, j: int, p: float, scale: float) -> float:
    total = 0.0
    for column in range(X.shape[1]):
        total += (abs(_get_diff(X, i, Y, j, column)) / scale) ** p
    return total


@portable
def compute_minkowski(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    total = _sum_powers(X, i, Y, j, p, 1.0)
    if total > MIN_POWER_SUM and total < MAX_POWER_SUM:
        return total ** (1.0 / p)
    scale = compute_chebyshev(X, i, Y, j, p)
    return scale * _sum_powers(X, i, Y, j, p, scale) ** (1.0 / p) if scale > 0.0 else 0.0


@portable
def compute_hamming(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    total = 0.0
    for column in range(X.shape[1]):
        if _get_diff(X, i, Y, j, column) != 0.0:
            total += 1.0
    return total / X.shape[1]


@portable
def compute_gower(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    """The mean of ``min(abs(x - y), 1)`` over the columns where it is not NaN, or 1 if there are none."""
    total = count = 0.0
    for column in range(X.shape[1]):
        diff = abs(_get_diff(X, i, Y, j, column))
        total += min(diff if diff > 0.0 else 0.0, 1.0)
        count += 1.0 if diff >= 0.0 else 0.0
    return total / count if count > 0.0 else 1.0


@portable
def average_row(X: Array, i: int) -> float:
    total = 0.0
    for column in range(X.shape[1]):
        total += np.float64(X[i, column])
    return total / X.shape[1]


@portable
def _compute_angular(X: Array, i: int, x_mean: float, Y: Array, j: int, y_mean: float) -> float:
    xy = xx = yy = 0.0
    for column in range(X.shape[1]):
        x, y = np.float64(X[i, column]) - x_mean, np.float64(Y[j, column]) - y_mean
        xy += multiply_unfused(x, y)
        xx += multiply_unfused(x, x)
        yy += multiply_unfused(y, y)
    return compute_cosine_from_dot(xy, xx * yy)


@portable
def compute_cosine(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    return _compute_angular(X, i, 0.0, Y, j, 0.0)


@portable
def compute_correlation(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    return _compute_angular(X, i, average_row(X, i), Y, j, average_row(Y, j))


@portable
def compute_haversine(X: Array, i: int, Y: Array, j: int, p: float) -> float:
    lat_sine, lon_sine = math.sin(0.5 * _get_diff(X, i, Y, j, 0)), math.sin(0.5 * _get_diff(X, i, Y, j, 1))
    cos_product = math.cos(np.float64(X[i, 0])) * math.cos(np.float64(Y[j, 0]))
    haversine = multiply_unfused(lat_sine, lat_sine) + multiply_unfused(cos_product, lon_sine * lon_sine)
    return 2.0 * math.asin(math.sqrt(min(max(haversine, 0.0), 1.0)))
