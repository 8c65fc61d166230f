"""The update of a mini-batch step. One work item is a cluster, whose exact sums stay in the L1 cache."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.centroids.cpu_sums import SUM_LANES, get_padded_width
from gpuclust_kernels.centroids.sums import SumTerms, get_row_factor
from gpuclust_kernels.distances.exact import compute_cosine
from gpuclust_kernels.distances.metric_ops import add_square
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    empty_aligned,
    get_item,
    load_partial,
    load_vector,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, lane_sum, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma, multiply_unfused
from gpuclust_kernels.runtime.rounding import round_to_multiple

CHUNK_ROWS = 4  # rows that share each load and store of the sums
UNROLLED_LIMB_COUNTS = 2, 3  # the usual ones


class DistinctRows(NamedTuple):
    """A batch is drawn with replacement, so from a small dataset up to 37% of its rows are repeats."""

    indices: Array  # int64, ascending
    multiplicities: Array  # float64


@kernel
def collapse_repeats(sorted_indices: Array, out: DistinctRows) -> int:
    """Fill the start of `out`, and return the number of distinct indices."""
    count, previous, multiplicity = 0, -1, 0
    for position in range(len(sorted_indices)):
        i = get_item(sorted_indices, position)
        count, multiplicity, previous = count + (i != previous), 1 + multiplicity * (i == previous), i
        set_item(out.indices, count - 1, i)
        set_item(out.multiplicities, count - 1, multiplicity)
    return count


class RowChunk(NamedTuple):
    starts: Array  # the offsets of the rows
    factors: Array
    multiplicities: Array
    cost_weights: Array


class Workspace(NamedTuple):
    heads: Array  # per cluster: the position of its first row, or -1
    links: Array  # per position: that of the next row of its cluster, or -1
    sums: Array  # (n_limbs, padded width), of the current cluster
    blended: Array  # float64, per feature
    chunk: RowChunk


def make_workspace_pool(terms: SumTerms, batch_size: int, n_clusters: int) -> threads.WorkspacePool:
    n_features, n_limbs = terms.X.shape[1], len(terms.rounding_constants)
    return threads.WorkspacePool(
        lambda: Workspace(
            np.empty(n_clusters, np.int64),
            np.empty(batch_size, np.int64),
            empty_aligned((n_limbs, get_padded_width(n_features + 1)), np.float64),
            empty_aligned(n_features, np.float64),
            RowChunk(empty_aligned(CHUNK_ROWS, np.int64), *empty_aligned((3, CHUNK_ROWS), np.float64)),
        )
    )


@inline
def _get_chunk_values(values: Array) -> tuple[Number, ...]:
    """In a tuple they stay in registers, where a store to the sums would force a reload."""
    return get_item(values, 0), get_item(values, 1), get_item(values, 2), get_item(values, 3)


@inline
def _load_values(X: Array, offset: int, count: int, unit: float) -> Number:
    """Return up to `count` values in float64, followed by `unit`, which is summed as the weight column."""
    return cast_vector(load_partial(X, offset, count, SUM_LANES, unit), np.float64)


@inline
def _add_limb(values: Number, constant: float, multiplicity: float, total: Number) -> tuple[Number, Number]:
    """Return the remainder and the new total. A multiple of a limb is exact, as any sum of limbs is."""
    part = round_to_multiple(values, constant)
    return values - part, fma(part, multiplicity, total)


@cache
def _make_chunk_adder(unweighted_limbs: int) -> Callable[..., float]:
    """`unweighted_limbs` is the number of limbs if every factor is 1, or 0 for any number and any factors.

    The limbs of unweighted rows hold every bit, so the last one needs no rounding.
    """

    @inline
    def add_columns(
        terms: SumTerms,
        rows: tuple[Any, ...],
        column: int,
        count: int,
        center: Number,
        sums: Array,
        costs: Any,
    ) -> tuple[Number, ...]:
        """Add one vector of each row to `sums`. Return each row's `costs` plus its squared differences."""
        starts, factors, multiplicities = rows
        a = _load_values(terms.X, starts[0] + column, count, terms.unit)
        b = _load_values(terms.X, starts[1] + column, count, terms.unit)
        c = _load_values(terms.X, starts[2] + column, count, terms.unit)
        d = _load_values(terms.X, starts[3] + column, count, terms.unit)
        new_costs = (
            add_square(costs[0], a, center, 2.0),
            add_square(costs[1], b, center, 2.0),
            add_square(costs[2], c, center, 2.0),
            add_square(costs[3], d, center, 2.0),
        )
        if not unweighted_limbs:
            a, b = multiply_unfused(a, factors[0]), multiply_unfused(b, factors[1])
            c, d = multiply_unfused(c, factors[2]), multiply_unfused(d, factors[3])
        for limb in range(unweighted_limbs - 1 if unweighted_limbs else len(sums)):
            constant, offset = get_item(terms.rounding_constants, limb), limb * sums.shape[1] + column
            a, total = _add_limb(a, constant, multiplicities[0], load_vector(sums, offset, SUM_LANES))
            b, total = _add_limb(b, constant, multiplicities[1], total)
            c, total = _add_limb(c, constant, multiplicities[2], total)
            d, total = _add_limb(d, constant, multiplicities[3], total)
            store_vector(sums, offset, total)
        if unweighted_limbs:
            offset = (unweighted_limbs - 1) * sums.shape[1] + column
            total = fma(b, multiplicities[1], fma(a, multiplicities[0], load_vector(sums, offset, SUM_LANES)))
            store_vector(sums, offset, fma(d, multiplicities[3], fma(c, multiplicities[2], total)))
        return new_costs

    @inline
    def add_chunk(terms: SumTerms, chunk: RowChunk, centers: Array, j: int, sums: Array) -> float:
        """Add the rows of `chunk` to `sums`, and return their weighted squared distance to center `j`."""
        starts, factors = _get_chunk_values(chunk.starts), _get_chunk_values(chunk.factors)
        rows, zeros = (
            (starts, factors, _get_chunk_values(chunk.multiplicities)),
            splat(0, np.float64, SUM_LANES),
        )
        offset, tail_start = j * centers.shape[1], sums.shape[1] - SUM_LANES
        count = centers.shape[1] - tail_start
        center = _load_values(centers, offset + tail_start, count, terms.unit)
        costs = add_columns(terms, rows, tail_start, count, center, sums, (zeros, zeros, zeros, zeros))
        for column in range(0, tail_start, SUM_LANES):
            center = _load_values(centers, offset + column, SUM_LANES, terms.unit)
            costs = add_columns(terms, rows, column, SUM_LANES, center, sums, costs)
        weights = _get_chunk_values(chunk.cost_weights)
        return lane_sum(
            costs[0] * weights[0] + costs[1] * weights[1] + costs[2] * weights[2] + costs[3] * weights[3]
        )

    return add_chunk


@inline
def _set_chunk_row(terms: SumTerms, i: int, multiplicity: float, chunk: RowChunk, r: int) -> None:
    set_item(chunk.starts, r, i * terms.X.shape[1])
    set_item(chunk.factors, r, get_row_factor(terms, i))
    set_item(chunk.multiplicities, r, multiplicity)
    set_item(chunk.cost_weights, r, multiplicity * get_row_value(terms.weights, i))


@inline
def _compute_norm(values: Array, count: int) -> float:
    total = 0.0
    for index in range(count):
        total += multiply_unfused(get_item(values, index), get_item(values, index))
    return math.sqrt(total)


@cache
def _make_update_kernel(is_spherical: bool, unweighted_limbs: int, dtype: type) -> Callable[..., float]:
    add_chunk = _make_chunk_adder(unweighted_limbs)

    @inline
    def blend_center(j: int, unit: float, centers: Array, counts: Array, workspace: Workspace) -> None:
        """The arithmetic of `update_center`, and then of the host's `_blend_centers`."""
        sums, blended, n_features = workspace.sums, workspace.blended, centers.shape[1]
        for limb in range(len(sums) - 2, -1, -1):
            for column in range(n_features + 1):
                index = limb * sums.shape[1] + column
                set_item(sums, index, get_item(sums, index + sums.shape[1]) + get_item(sums, index))
        weight = get_item(sums, n_features) / unit
        if weight == 0.0:
            return
        divisor = _compute_norm(sums, n_features) if is_spherical else weight
        ratio, counts[j] = counts[j] / (counts[j] + weight), counts[j] + weight
        for column in range(n_features):
            old = np.float64(get_item(centers, j * n_features + column))
            mean = np.float64(dtype(get_item(sums, column) / divisor)) if divisor > 0.0 else old
            set_item(blended, column, mean + multiply_unfused(old - mean, ratio))
        norm = _compute_norm(blended, n_features) if is_spherical else 1.0
        for column in range(n_features if norm > 0.0 else 0):
            value = get_item(blended, column)
            set_item(centers, j * n_features + column, dtype(value / norm if is_spherical else value))

    def update_range(
        start: int,
        stop: int,
        terms: SumTerms,
        rows: DistinctRows,
        labels: Array,
        centers: Array,
        counts: Array,
        workspace: Workspace,
    ) -> float:
        """Add their rows to clusters `start` to `stop`, and return the rows' inertia before that."""
        heads, links, sums, _, chunk = workspace
        for j in range(len(heads)):
            set_item(heads, j, -1)
        for position in range(len(labels) - 1, -1, -1):
            set_item(links, position, get_item(heads, get_item(labels, position)))
            set_item(heads, get_item(labels, position), position)
        inertia = 0.0
        for j in range(start, stop):
            position = get_item(heads, j)
            if position < 0:
                continue
            for index in range(0, sums.size, SUM_LANES):
                store_vector(sums, index, splat(0, np.float64, SUM_LANES))
            while position >= 0:
                i = get_item(rows.indices, position)
                for r in range(CHUNK_ROWS):
                    multiplicity = 0.0  # pads the last chunk
                    if position >= 0:
                        i, multiplicity = (
                            get_item(rows.indices, position),
                            get_item(rows.multiplicities, position),
                        )
                        position = get_item(links, position)
                    _set_chunk_row(terms, i, multiplicity, chunk, r)
                    if is_spherical and multiplicity > 0.0:
                        inertia += compute_cosine(terms.X, i, centers, j, 2.0) * get_item(
                            chunk.cost_weights, r
                        )
                cost = add_chunk(terms, chunk, centers, j, sums)
                inertia += 0.0 if is_spherical else cost
            blend_center(j, terms.unit, centers, counts, workspace)
        return inertia

    return kernel(update_range)


def update_centers(
    terms: SumTerms,
    is_spherical: bool,
    rows: DistinctRows,
    labels: Array,
    centers: Array,
    counts: Array,
    pool: threads.WorkspacePool,
) -> float:
    """Add the rows to the running means `centers`, of weights `counts`. Return their previous inertia.

    `labels` has the cluster of each of the first ``len(labels)`` entries of `rows`.
    """
    n_limbs = len(terms.rounding_constants)
    is_unweighted = not is_spherical and len(terms.weights) == 1 and terms.weights.item() == 1
    unweighted_limbs = n_limbs if is_unweighted and n_limbs in UNROLLED_LIMB_COUNTS else 0
    update_range = _make_update_kernel(is_spherical, unweighted_limbs, centers.dtype.type)
    cluster_ns = (len(labels) / len(centers) + 1) * (5 + centers.shape[1] / 3)
    args = terms, rows, labels, centers, counts
    return sum(threads.run_parallel(update_range, len(centers), cluster_ns, *args, scratch=pool.acquire()))
