"""Cluster sums that do not depend on the order of their terms.

Each term is split into limbs, which are integer multiples of successively smaller powers of two (the
pre-rounding of Demmel and Nguyen, "Fast Reproducible Floating-Point Summation", 2013). A limb has so few bits
that its sum over all rows is exact in float64. So every schedule gives the same sums, and moving a row
between clusters leaves no rounding residue.

`sums` has shape (n_copies, n_clusters, n_limbs, n_features + 1), with the last axis padded. Its last column
is the cluster's weight times `unit`. Different threads add to different copies.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.primitives import Array, Number, multiply_unfused
from gpuclust_kernels.runtime.registry import portable


class SumTerms(NamedTuple):
    X: Array
    weights: Array  # per row, or one for all
    squares: Array  # per row, or one for all: the squared norm by whose root the row is divided
    unit: float
    rounding_constants: Array  # per limb, coarsest first: see `round_to_multiple`


@portable
def get_row_factor(terms: SumTerms, i: int) -> float:
    weight = get_row_value(terms.weights, i)
    sq_norm = get_row_value(terms.squares, i)
    return weight if sq_norm == 1.0 else weight / math.sqrt(sq_norm)


@portable
def merge_sum_copies(i: int, sums: Array) -> None:
    """One work item: move element `i` of every copy in `sums` (n_copies, size) to the first copy."""
    for copy in range(1, sums.shape[0]):
        sums[0, i] += sums[copy, i]
        sums[copy, i] = 0.0


@portable
def add_limbs(sums: Array, j: int, column: int) -> float:
    """Return one sum of cluster `j`: each limb over all copies, which is exact, then the limbs upward."""
    total = 0.0
    for index in range(sums.shape[2]):
        limb_total, limb = 0.0, np.uint64(sums.shape[2] - 1 - index)
        for copy in range(sums.shape[0]):
            limb_total += sums[copy, j, limb, column]
        total += limb_total
    return total


@portable
def bound_drift(norm: Number) -> Number:
    """Return an upper bound on a center's displacement in tile coordinates, from its computed `norm`."""
    return norm * (1 + 1e-5) + 1e-150


@portable
def update_center(
    j: int, sums: Array, unit: float, is_spherical: bool, old: Array, new: Array, stats: Array
) -> None:
    """One work item: set `new[j]` to cluster `j`'s mean or mean direction, or else to `old[j]`.

    `old` and `new` have shape (n_clusters, n_features). ``stats[0, j]`` receives the center's squared shift
    and ``stats[1, j]`` the cluster's weight.
    """
    n_features = old.shape[1]
    weight = divisor = add_limbs(sums, j, n_features) / unit
    if is_spherical:
        sq_norm = 0.0
        for column in range(n_features):
            value = add_limbs(sums, j, column)
            sq_norm += multiply_unfused(value, value)
        divisor = math.sqrt(sq_norm)
    shift = 0.0
    for column in range(n_features):
        new[j, column] = add_limbs(sums, j, column) / divisor if divisor > 0.0 else np.float64(old[j, column])
        diff = np.float64(new[j, column]) - np.float64(old[j, column])
        shift += multiply_unfused(diff, diff)
    stats[0, j] = shift
    stats[1, j] = weight
