"""Bounds on an exact distance from a low-precision score (filter and refine).

Let ``r`` be a pair's approximate distance and ``D`` the same quantity in exact arithmetic. Then
``r / rel_factor - abs_error <= D <= r * rel_factor + abs_error``. `rel_factor` covers the rounding of the
sum, in the tile and in the exact distance. `abs_error` covers preprocessing and underflow. A center is the
nearest if its upper bound is below the lower bound of every other. Otherwise the exact distance decides among
the centers whose intervals overlap.
"""

from typing import NamedTuple

from gpuclust_kernels.runtime.primitives import Array, Number
from gpuclust_kernels.runtime.registry import portable

ROUND_DOWN = 1 - 2.0**-22  # offsets the rounding of a float32 subtraction and of the multiplication by it

# Rounding to float32 moves a row x by at most u|x|, with u = 2**-24, and a center at distance D by at most
# u(|x| + D). `rel_factor` covers the term in D; this constant covers the rest, with a safety margin.
ABS_ERROR_PER_NORM = 2.5 * 2.0**-24


class DistanceOperands(NamedTuple):
    """Two sets of rows: unmodified for the exact distance, and preprocessed (`*_points`) for the tile."""

    X: Array
    Y: Array
    x_points: Array
    y_points: Array
    p: float


class ErrorBound(NamedTuple):
    rel_factor: float
    abs_error: float  # common to all rows; each row's own rounding error adds to it


@portable
def compute_upper_bound(approx_distance: Number, rel_factor: float, abs_error: Number) -> Number:
    return approx_distance * rel_factor + abs_error


@portable
def compute_lower_bound(approx_distance: Number, rel_factor: float, abs_error: Number) -> Number:
    return approx_distance / rel_factor - abs_error


@portable
def compute_candidate_threshold(approx_distance: Number, rel_factor: float, abs_error: Number) -> Number:
    """Return the largest approximate distance of a center that may be as near as `approx_distance`."""
    return (compute_upper_bound(approx_distance, rel_factor, abs_error) + abs_error) * rel_factor
