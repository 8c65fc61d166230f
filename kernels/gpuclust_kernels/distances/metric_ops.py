"""The operations that specialize the dense tiles for a metric, on scalars or vectors, in float32 or float64.

A tile applies `accumulate` to each dimension of two preprocessed rows. The result is a *score*, or reduced
distance, which `finalize` converts to a distance. `accumulate` uses the difference of two values, never a dot
product, so the score's error is relative at any distance from the origin, and equal rows score exactly 0.

Gower's distance is a ratio of two sums, which no single accumulator yields. Its `accumulate`,
`add_gower_bound`, gives a lower bound, as a box test needs. A tile that is given it makes one pass with each
of RATIO_ACCUMULATORS instead, and returns their `divide_sums`, which equals the exact distance.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.distances import exact
from gpuclust_kernels.runtime.primitives import Number, fma, select
from gpuclust_kernels.runtime.registry import portable

# Rounding error grows with the length of a sum. Summing SUM_BLOCK_DIMS terms at a time, and then the partial
# sums, keeps float32 within 1e-5 up to MAX_FLOAT32_FEATURES: (128 + 32 + 3) / 2**24 < 1e-5.
SUM_BLOCK_DIMS = 128
MAX_FLOAT32_FEATURES = 32 * SUM_BLOCK_DIMS


@portable
def add_square(total: Number, a: Number, b: Number, p: float) -> Number:
    diff = a - b
    return fma(diff, diff, total)


@portable
def add_abs_diff(total: Number, a: Number, b: Number, p: float) -> Number:
    return total + abs(a - b)


@portable
def keep_max_abs_diff(total: Number, a: Number, b: Number, p: float) -> Number:
    return max(total, abs(a - b))


@portable
def add_power(total: Number, a: Number, b: Number, p: float) -> Number:
    return total + abs(a - b) ** p


@portable
def add_mismatch(total: Number, a: Number, b: Number, p: float) -> Number:
    return select(a != b, total + np.float32(1), total)


@portable
def _compute_gower_term(a: Number, b: Number) -> Number:
    """A difference of NaN gives 0. `select` is used because the targets' `min` and `max` differ on NaN."""
    diff = abs(a - b)
    term = select(diff > np.float32(0), diff, np.float32(0))
    return select(term < np.float32(1), term, np.float32(1))


@portable
def add_gower_bound(total: Number, a: Number, b: Number, p: float) -> Number:
    """Gower's `p` is at most the reciprocal of the number of columns."""
    return fma(_compute_gower_term(a, b), p, total)


@portable
def add_gower_term(total: Number, a: Number, b: Number, p: float) -> Number:
    return total + _compute_gower_term(a, b)


@portable
def add_shared_column(total: Number, a: Number, b: Number, p: float) -> Number:
    diff = a - b
    return select(diff == diff, total + np.float32(1), total)


RATIO_ACCUMULATORS = add_gower_term, add_shared_column


@portable
def divide_sums(total: Number, count: Number) -> Number:
    return select(count > np.float32(0), total / count, np.float32(1))


@portable
def keep_score(score: Number, p: float) -> Number:
    return score


@portable
def take_sqrt(score: Number, p: float) -> Number:
    return math.sqrt(score)


@portable
def take_pth_root(score: Number, p: float) -> Number:
    return score ** (1.0 / p)


@portable
def halve_score(score: Number, p: float) -> Number:
    """Between unit vectors, the squared chord is twice the cosine distance."""
    return score * np.float32(0.5)


@portable
def divide_by_features(score: Number, p: float) -> Number:
    """Hamming's `p` is the number of columns."""
    return score / p


@portable
def chord_to_angle(score: Number, p: float) -> Number:
    """Return the angle subtended by a chord of the unit sphere whose squared length is `score`."""
    return math.asin(math.sqrt(score) * 0.5) * 2.0


@portable
def raise_to_power(distance: float, p: float) -> float:
    return distance**p


@portable
def cosine_to_chord(distance: float, p: float) -> float:
    return math.sqrt(2.0 * distance)


@portable
def count_mismatches(distance: float, p: float) -> float:
    return distance * p


@portable
def angle_to_chord(distance: float, p: float) -> float:
    return 2.0 * math.sin(0.5 * min(distance, math.pi))


class MetricOps(NamedTuple):
    exact_distance: Callable[..., float]
    accumulate: Callable[..., Any]
    finalize: Callable[..., Any]
    to_approx_distance: Callable[..., float]  # converts a distance to the scale of `score_to_distance`

    @property
    def is_euclidean(self) -> bool:
        """Whether the score is a squared Euclidean distance between the preprocessed rows."""
        return self.accumulate is add_square

    @property
    def is_ratio(self) -> bool:
        """Whether `accumulate` gives only a lower bound, and the rows may hold NaN and infinity."""
        return self.accumulate is add_gower_bound

    @property
    def sum_block_dims(self) -> int:
        """The number of columns of a partial score. A ratio cannot be split."""
        return 2**30 if self.is_ratio else SUM_BLOCK_DIMS

    @property
    def score_to_distance(self) -> Callable[..., Any]:
        """The function that converts a score to the approximate distance to which `ErrorBound` applies."""
        return take_sqrt if self.is_euclidean else keep_score

    @property
    def merge_partial(self) -> Callable[..., Any]:
        """The accumulator that merges a partial score, passed as ``a`` with ``b = 0``, into the total."""
        return keep_max_abs_diff if self.accumulate is keep_max_abs_diff else add_abs_diff


METRIC_OPS = {
    "euclidean": MetricOps(exact.compute_euclidean, add_square, take_sqrt, keep_score),
    "sqeuclidean": MetricOps(exact.compute_sqeuclidean, add_square, keep_score, take_sqrt),
    "manhattan": MetricOps(exact.compute_manhattan, add_abs_diff, keep_score, keep_score),
    "chebyshev": MetricOps(exact.compute_chebyshev, keep_max_abs_diff, keep_score, keep_score),
    "minkowski": MetricOps(exact.compute_minkowski, add_power, take_pth_root, raise_to_power),
    "hamming": MetricOps(exact.compute_hamming, add_mismatch, divide_by_features, count_mismatches),
    "gower": MetricOps(exact.compute_gower, add_gower_bound, keep_score, keep_score),
    "cosine": MetricOps(exact.compute_cosine, add_square, halve_score, cosine_to_chord),
    "correlation": MetricOps(exact.compute_correlation, add_square, halve_score, cosine_to_chord),
    "haversine": MetricOps(exact.compute_haversine, add_square, chord_to_angle, angle_to_chord),
}
