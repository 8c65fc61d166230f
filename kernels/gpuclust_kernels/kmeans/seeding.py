"""The per-row state of k-means++: each row's cost to its closest seed so far."""

from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.primitives import Array, Number, multiply_unfused
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.rounding import round_to_multiple


class SeedingState(NamedTuple):
    X: Array
    weights: Array  # per row, or one for all
    closest: Array  # the cost of each row to its closest seed
    marks: Array  # int32 per row: bit c is set if this round's candidate c would be closer


@portable
def compute_rounded_gain(cost_reduction: Number, weight: float, rounding_constant: float) -> Number:
    """Return a row's term of a candidate's gain, rounded so that the terms sum exactly in any order."""
    return round_to_multiple(multiply_unfused(cost_reduction, weight), rounding_constant)


@portable
def sum_chunk_potential(chunk: int, chunk_size: int, weights: Array, closest: Array, totals: Array) -> None:
    """One work item: set `totals[chunk]` to the left-to-right sum of weight times cost over its rows."""
    total = 0.0
    for i in range(chunk * chunk_size, min((chunk + 1) * chunk_size, closest.shape[0])):
        total += multiply_unfused(get_row_value(weights, i), closest[i])
    totals[chunk] = total


@portable
def sum_in_order(values: Array, start: int, stop: int) -> float:
    total = 0.0
    for index in range(start, stop):
        total += values[np.uint64(index)]
    return total


@portable
def compute_gain_rounding_constant(total: float) -> float:
    """The host's `compute_rounding_constant`, from Rump's formula for the leading bit of a float."""
    scaled = multiply_unfused(total, 2.0**52 + 1)
    return 1.5 * max(4.0 * (scaled - multiply_unfused(scaled, 1 - 2.0**-53)), 2.0**-1022)


@portable
def sample_row(
    closest: Array, weights: Array, chunk_totals: Array, chunk_size: int, total: float, uniform: float
) -> int:
    """Draw a row in proportion to its potential, with the arithmetic of `run_kmeans_plus_plus`."""
    target, chunk, offset = multiply_unfused(uniform, total), 0, 0.0
    while offset + chunk_totals[chunk] <= target and offset + chunk_totals[chunk] < total:
        offset, chunk = offset + chunk_totals[chunk], chunk + 1
    row = chunk * chunk_size
    running = multiply_unfused(closest[row], get_row_value(weights, row))
    while offset + running <= target and offset + running < total:
        row += 1
        running += multiply_unfused(closest[row], get_row_value(weights, row))
    return row
