"""Exact cluster sums of sparse rows, and their dense centers. `centroids.sums` explains the limbs.

`sums` is flat, of shape (n_clusters, n_features + 1, n_limbs), so that an entry updates one cache line. The
last column is the cluster's weight times `unit`.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.runtime.primitives import Array, multiply_unfused
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.rounding import round_to_multiple
from gpuclust_kernels.sparse.rows import SparseRows, get_column, get_entry_range, get_value
from gpuclust_kernels.sparse.teams import (
    add_in_order,
    add_to_element,
    get_rank,
    get_size,
    sum_over_team,
    synchronize_team,
)

CHUNK_COLUMNS = 256


class LimbSums(NamedTuple):
    sums: Array
    n_features: int
    unit: float
    rounding_constants: Array  # per limb, coarsest first


@portable
def get_offset(state: LimbSums, j: int, column: int) -> int:
    return (j * (state.n_features + 1) + column) * state.rounding_constants.shape[0]


@portable
def _add_limb(state: LimbSums, offset: int, limb: int, term: float, sign: float) -> float:
    """Add one limb of `term`, and return the remainder."""
    part = round_to_multiple(term, state.rounding_constants[np.uint64(limb)])
    add_to_element(state.sums, offset + limb, multiply_unfused(part, sign))
    return term - part


@portable
def _add_term(state: LimbSums, j: int, column: int, term: float, sign: float) -> None:
    offset = get_offset(state, j, column)
    if state.rounding_constants.shape[0] == 2:  # the usual count, without the overhead of a loop
        _add_limb(state, offset, 1, _add_limb(state, offset, 0, term, sign), sign)
    else:
        for limb in range(state.rounding_constants.shape[0]):
            term = _add_limb(state, offset, limb, term, sign)


@portable
def add_row(X: SparseRows, i: int, factor: float, sign: float, state: LimbSums, j: int) -> None:
    """One team: add row `i` times `factor` to cluster `j` if `sign` is 1, or subtract it if `sign` is -1."""
    start, stop = get_entry_range(X.starts, i)
    for entry in range(start + get_rank(), stop, get_size()):
        _add_term(state, j, get_column(X, entry), multiply_unfused(factor, get_value(X, entry)), sign)
    if get_rank() == 0:
        _add_term(state, j, state.n_features, multiply_unfused(factor, state.unit), sign)


@portable
def move_row(
    i: int, X: SparseRows, factors: Array, labels: Array, counted_labels: Array, state: LimbSums
) -> None:
    """One team, with atomic additions: move row `i` from cluster ``counted_labels[i]``, unless that is -1."""
    source, target = int(counted_labels[i]), int(labels[i])
    if source != target:
        add_row(X, i, factors[i], 1.0, state, target)
        if source >= 0:
            add_row(X, i, factors[i], -1.0, state, source)


@portable
def add_limbs(state: LimbSums, j: int, column: int) -> float:
    if state.rounding_constants.shape[0] == 2:  # the usual count, for which the caller's loop is vectorized
        offset = (j * (state.n_features + 1) + column) * 2
        return state.sums[np.uint64(offset + 1)] + state.sums[np.uint64(offset)]
    last, total = get_offset(state, j, column + 1) - 1, 0.0
    for limb in range(state.rounding_constants.shape[0]):
        total += state.sums[np.uint64(last - limb)]
    return total


@portable
def _compute_sum_norm(state: LimbSums, j: int) -> float:
    sq_norm = 0.0
    for first in range(0, state.n_features, get_size()):
        column = first + get_rank()
        value = add_limbs(state, j, column) if column < state.n_features else 0.0
        sq_norm = add_in_order(sq_norm, multiply_unfused(value, value))
    return math.sqrt(sq_norm)


@portable
def update_center(j: int, state: LimbSums, is_spherical: bool, old: Array, new: Array, stats: Array) -> None:
    """One team: as `centroids.sums.update_center`, except for the order in which the shift is summed."""
    n_features = state.n_features
    weight = add_limbs(state, j, n_features) / state.unit
    divisor = _compute_sum_norm(state, j) if is_spherical else weight
    shift = 0.0
    for column in range(get_rank(), n_features, get_size()):
        old_value = np.float64(old[np.uint64(j), np.uint64(column)])
        new[np.uint64(j), np.uint64(column)] = (
            add_limbs(state, j, column) / divisor if divisor > 0.0 else old_value
        )
        diff = np.float64(new[np.uint64(j), np.uint64(column)]) - old_value
        shift += diff * diff
    shift = sum_over_team(shift)
    if get_rank() == 0:
        stats[0, j], stats[1, j] = shift, weight


@portable
def blend_value(total: float, divisor: float, old: float, ratio: float, is_float32: bool) -> float:
    mean = total / divisor if divisor > 0.0 else old
    mean = np.float64(np.float32(mean)) if is_float32 else mean
    return mean + multiply_unfused(old - mean, ratio)


@portable
def blend_center(
    j: int, state: LimbSums, is_spherical: bool, is_float32: bool, centers: Array, counts: Array
) -> None:
    """One team: add cluster `j`'s sums to its running mean and count, as a mini-batch does; clear them."""
    n_features, row = state.n_features, np.uint64(j)
    weight, count = add_limbs(state, j, n_features) / state.unit, counts[row]
    if weight == 0.0:
        return
    ratio, divisor, norm = count / (count + weight), weight, 1.0
    if is_spherical:
        divisor, sq_norm = _compute_sum_norm(state, j), 0.0
        for first in range(0, n_features, get_size()):
            column, value = first + get_rank(), 0.0
            if column < n_features:
                old = np.float64(centers[row, np.uint64(column)])
                value = blend_value(add_limbs(state, j, column), divisor, old, ratio, is_float32)
            sq_norm = add_in_order(sq_norm, multiply_unfused(value, value))
        norm = math.sqrt(sq_norm)
    if norm > 0.0:
        for column in range(get_rank(), n_features, get_size()):
            old = np.float64(centers[row, np.uint64(column)])
            value = blend_value(add_limbs(state, j, column), divisor, old, ratio, is_float32)
            centers[row, np.uint64(column)] = value / norm if is_spherical else value
    synchronize_team()
    for offset in range(get_offset(state, j, 0) + get_rank(), get_offset(state, j + 1, 0), get_size()):
        state.sums[np.uint64(offset)] = 0.0
    if get_rank() == 0:
        counts[row] = count + weight


@portable
def compute_center_square(j: int, centers: Array, squares: Array) -> None:
    """One team: set ``squares[j]`` to the squared norm of a dense center, summed left to right."""
    total = 0.0
    for first in range(0, centers.shape[1], get_size()):
        column = first + get_rank()
        value = np.float64(centers[np.uint64(j), np.uint64(column)]) if column < centers.shape[1] else 0.0
        total = add_in_order(total, multiply_unfused(value, value))
    if get_rank() == 0:
        squares[j] = total


@portable
def sum_chunk_squares(item: int, centers: Array, parts: Array) -> None:
    """One work item: set an element of `parts`, (n_centers, n_chunks), to a sum over CHUNK_COLUMNS."""
    j, chunk, total = item // parts.shape[1], item % parts.shape[1], 0.0
    for column in range(chunk * CHUNK_COLUMNS, min((chunk + 1) * CHUNK_COLUMNS, centers.shape[1])):
        value = np.float64(centers[np.uint64(j), np.uint64(column)])
        total += value * value
    parts[j, chunk] = total
