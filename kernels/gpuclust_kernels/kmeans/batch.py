"""The arrays of a batch of k-means problems, and the steps that both targets share.

The problems' rows are concatenated: row ``r`` of problem ``b`` is row ``b * n_rows + r`` of `X`. The filter
compares *points*, which are rows in float32 after each problem's own centering and scaling. Their magnitudes
are at most 1, so one error bound serves every problem and dtype.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.runtime.primitives import Array, Number, multiply_unfused
from gpuclust_kernels.runtime.registry import portable

ORIGIN_SAMPLE_SIZE = 64


class Problems(NamedTuple):
    X: Array
    n_rows: int  # of each problem
    weights: Array  # (1,), equal to 1
    squares: Array  # for cosine, each row's squared norm; otherwise `weights`
    units: Array  # per problem: `SumTerms.unit`
    rounding_constants: Array  # (n_problems, n_limbs). A repeated constant gives a limb of zeros
    origins: Array  # (n_problems, n_features)
    scales: Array  # per problem: a power of two
    error_bound: ErrorBound
    zero_cost: tuple[
        float, float
    ]  # a cost counts as 0 up to a factor of the center's max square, plus a term


@portable
def measure_range(item: int, values: Array, minima: Array, maxima: Array) -> None:
    """One work item: the smallest nonzero and the largest magnitude of a strided part of one problem.

    `values` has shape (n_problems, size), and `minima` and `maxima` (n_problems, n_parts).
    """
    b, part, low, high = item // minima.shape[1], item % minima.shape[1], math.inf, 0.0
    for index in range(part, values.shape[1], minima.shape[1]):
        magnitude = abs(np.float64(values[np.uint64(b), np.uint64(index)]))
        low, high = magnitude if 0.0 < magnitude < low else low, max(high, magnitude)
    minima[b, part], maxima[b, part] = low, high


@portable
def estimate_origin(item: int, problems: Problems) -> None:
    """One work item: one feature's mean over a sample of one problem's normalized rows."""
    b, column = item // problems.X.shape[1], item % problems.X.shape[1]
    count, total = min(problems.n_rows, ORIGIN_SAMPLE_SIZE), 0.0
    for index in range(count):
        i = b * problems.n_rows + index * (problems.n_rows // count)
        value = np.float64(problems.X[np.uint64(i), np.uint64(column)])
        total += value if problems.squares.shape[0] == 1 else value / math.sqrt(problems.squares[i])
    problems.origins[b, column] = total / count


@portable
def to_point_value(problems: Problems, b: int, column: int, value: Number, inverse_norm: Number) -> Number:
    origin = problems.origins[np.uint64(b), np.uint64(column)]
    return (multiply_unfused(value, inverse_norm) - origin) * problems.scales[np.uint64(b)]


@portable
def store_center_point(
    problems: Problems, b: int, centers: Array, j: int, is_spherical: bool, points: Array
) -> None:
    """Set `points[j]` from `centers[j]`, a center of problem `b`."""
    inverse_norm = 1.0
    if is_spherical:
        square = 0.0
        for column in range(centers.shape[1]):
            square += np.float64(centers[j, column]) * np.float64(centers[j, column])
        inverse_norm = 1.0 / math.sqrt(square)
    for column in range(centers.shape[1]):
        points[j, column] = to_point_value(problems, b, column, np.float64(centers[j, column]), inverse_norm)


@cache
def make_relocation_cost(compute_cost: Callable[..., float]) -> Callable[..., float]:
    @portable
    def compute_relocation_cost(problems: Problems, i: int, centers: Array, j: int) -> float:
        """The cost of row `i` to center `j`, or 0 if the rounding of a mean of equal rows explains it."""
        cost, max_abs = compute_cost(problems.X, i, centers, j, 2.0), 0.0
        for column in range(centers.shape[1]):
            max_abs = max(max_abs, abs(np.float64(centers[j, column])))
        return cost if cost > problems.zero_cost[0] * (max_abs * max_abs) + problems.zero_cost[1] else 0.0

    return compute_relocation_cost
