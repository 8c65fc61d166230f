"""Kernels whose work item is one row `i` of `X`, of shape (n_rows, n_features)."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM
from gpuclust_kernels.distances.exact import average_row
from gpuclust_kernels.runtime.primitives import Array, Number, multiply_unfused
from gpuclust_kernels.runtime.registry import portable


class RowTransform(NamedTuple):
    """Maps a row to ``(row - mean) / sqrt(square) - origin``, the form in which the tiles compare rows."""

    means: Array  # per row, or one for all
    squares: Array  # per row, or one for all
    origin: Array  # per column


@portable
def get_row_value(array: Array, i: int) -> Number:
    """Return row `i`'s value in an `array` of shape (n_rows,), or (1,) if all rows share it."""
    return array[np.uint64(min(i, array.shape[0] - 1))]


@portable
def transform_value(value: Number, mean: float, scale: float, origin: Number) -> Number:
    return multiply_unfused(value - mean, scale) - origin


@portable
def compute_row_sq_norm(i: int, X: Array, means: Array, squares: Array) -> None:
    """Set `squares[i]` to the squared norm of row `i` minus its mean."""
    mean, total = get_row_value(means, i), 0.0
    for column in range(X.shape[1]):
        value = np.float64(X[i, column]) - mean
        total += multiply_unfused(value, value)
    squares[i] = total


@portable
def compute_row_mean(i: int, X: Array, means: Array) -> None:
    """Set `means[i]` to the mean of row `i`. It is exact for a constant row, unlike a rounded sum."""
    means[i] = X[i, 0]
    for column in range(X.shape[1]):
        if X[i, column] != X[i, 0]:
            means[i] = average_row(X, i)
            break


@portable
def preprocess_row(i: int, X: Array, transform: RowTransform, points: Array, abs_error: Array) -> None:
    """Set `points[i]` to the transformed row, and `abs_error[i]` to its float32 distance error bound."""
    mean, scale = get_row_value(transform.means, i), 1.0 / math.sqrt(get_row_value(transform.squares, i))
    total = 0.0
    for column in range(X.shape[1]):
        value = transform_value(np.float64(X[i, column]), mean, scale, transform.origin[column])
        points[i, column] = value
        total += value * value
    abs_error[i] = math.sqrt(total) * ABS_ERROR_PER_NORM


@cache
def make_center_distance_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    """Return a kernel that sets `out[i]` to the distance from row `i` to `centers[labels[i]]`."""

    @portable
    def compute_distance(i: int, X: Array, centers: Array, labels: Array, p: float, out: Array) -> None:
        out[i] = exact_distance(X, i, centers, np.int64(labels[i]), p)

    return compute_distance


@cache
def make_exact_assign_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    """Return a kernel that sets `labels[i]` to row `i`'s nearest center, the first of any that tie."""

    @portable
    def assign_row(i: int, X: Array, centers: Array, p: float, labels: Array) -> None:
        min_distance, best_index = math.inf, 0
        for j in range(centers.shape[0]):
            distance = exact_distance(X, i, centers, j, p)
            if distance < min_distance:
                min_distance, best_index = distance, j
        labels[i] = best_index

    return assign_row
