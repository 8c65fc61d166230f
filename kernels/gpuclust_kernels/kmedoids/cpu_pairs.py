"""The distances of the table search: float32 lower bounds for a leaf of rows, and float64 for one pair."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances import exact
from gpuclust_kernels.distances.metric_ops import (
    MetricOps,
    add_power,
    halve_score,
    keep_max_abs_diff,
)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, lane_max, lane_sum, splat
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, load_lanes
from gpuclust_kernels.runtime.primitives import Array, Number, fma
from gpuclust_kernels.runtime.registry import portable

ROUNDOFF = 2.0**-24  # of float32
ROUND_DOWN, ROUND_UP = np.float32(1 - 8 * ROUNDOFF), np.float32(1 + 8 * ROUNDOFF)  # offset up to 7 roundings
FLOAT32_TINY = float(np.finfo(np.float32).tiny)
LONG_STEP, SHORT_STEP = 16, 4  # columns in an iteration of the first and the second loop of a distance


class ExactRows(NamedTuple):
    X: Array
    means: Array  # of each row, for correlation; otherwise empty
    scales: Array  # the reciprocal norm of each centered row, for cosine and correlation; otherwise empty
    p: float  # of `MetricOps.finalize`


class ScoreError(NamedTuple):
    """An approximate distance from `row`, times `factor`, minus ``offsets[row]``, is a lower bound."""

    factor: Number
    offsets: Array
    p: Number  # for the tile


class PairBounds(NamedTuple):
    """Lower bounds on all distances. Either `matrix` stores them, or they are computed from `leaves`."""

    matrix: Array  # flat (n_leaves, n_leaves * LANES, LANES), or empty
    leaves: Array  # flat (n_leaves, n_dims, LANES): the preprocessed rows, or empty
    n_dims: int
    padded_size: int  # n_leaves * LANES
    error: ScoreError


@cache
def make_score_bound(metric_ops: MetricOps, dtype: type) -> Callable[..., Number]:
    """Return the function that converts a vector of scores to float32 lower bounds on distances."""
    finalize, is_euclidean, is_float64 = metric_ops.finalize, metric_ops.is_euclidean, dtype is np.float64
    needs_finalize, may_overflow = (
        finalize is not metric_ops.score_to_distance,
        metric_ops.accumulate is add_power,
    )

    @inline
    def bound_scores(scores: Number, factor: float, offset: Number, p: float) -> Number:
        if may_overflow:
            scores = min(scores, exact.MAX_POWER_SUM)
        if is_euclidean:
            bounds = fma(math.sqrt(scores), factor, offset * np.float32(-1))
        else:
            bounds = fma(scores, factor, offset * np.float32(-1))
        if needs_finalize:  # otherwise a bound may be negative
            bounds = max(bounds, 0)
            if is_euclidean:
                bounds = bounds * bounds
            bounds = finalize(bounds, p)
        if is_float64:
            return cast_vector(max(fma(bounds, ROUND_DOWN, -FLOAT32_TINY), 0), np.float32)
        return bounds

    return bound_scores


@inline
def _load_stored_bounds(pairs: PairBounds, row: int, leaf: int) -> Lanes:
    return load_lanes(pairs.matrix, (leaf * pairs.padded_size + row) * LANES)


@cache
def make_leaf_bound(metric_ops: MetricOps, is_stored: bool) -> Callable[..., Lanes]:
    """Return ``bound_leaf(pairs, row, leaf)``: lower bounds on the distances from `row` to a leaf of rows."""
    if is_stored:
        return _load_stored_bounds
    accumulate, bound_scores = metric_ops.accumulate, make_score_bound(metric_ops, np.float32)

    @inline
    def compute_bounds(pairs: PairBounds, row: int, leaf: int) -> Lanes:
        leaves, error, leaf_size = pairs.leaves, pairs.error, pairs.n_dims * LANES
        scores, start, offset = broadcast(np.float32(0)), (row >> 5) * leaf_size + (row & (LANES - 1)), 0
        while True:
            values = load_lanes(leaves, leaf * leaf_size + offset)
            scores = accumulate(scores, values, get_item(leaves, start + offset), error.p)
            offset += LANES
            if offset >= leaf_size:
                break
        return bound_scores(scores, error.factor, get_item(error.offsets, row), error.p)

    return compute_bounds


@cache
def make_pair_distance(metric_ops: MetricOps) -> Callable[..., float]:
    """Return ``compute_distance(rows, i, j)``: the exact distance, up to the rounding of a reordered sum."""
    exact_distance, accumulate, finalize, _ = metric_ops
    is_angular, is_maximum = finalize is halve_score, accumulate is keep_max_abs_diff
    is_centered, may_overflow = exact_distance is exact.compute_correlation, accumulate is add_power

    @inline
    def compute_scalar_distance(rows: ExactRows, i: int, j: int) -> float:
        return exact_distance(rows.X, i, rows.X, j, rows.p)

    if exact_distance is exact.compute_haversine:
        return compute_scalar_distance

    @inline
    def add_columns(total: Number, a: Number, b: Number, rows: ExactRows, i: int, j: int) -> Number:
        if is_centered:
            a, b = a - get_item(rows.means, i), b - get_item(rows.means, j)
        if is_angular:
            a, b = a * get_item(rows.scales, i), b * get_item(rows.scales, j)
        return accumulate(total, a, b, rows.p)

    def make_column_loop(step: int) -> Callable[..., float]:
        @inline
        def extend_score(score: float, rows: ExactRows, i: int, j: int, start: int, stop: int) -> float:
            X, totals = rows.X, splat(0, np.float64, step)
            for column in range(start, stop, step):
                a = cast_vector(load_vector(X, i * X.shape[1] + column, step), np.float64)
                b = cast_vector(load_vector(X, j * X.shape[1] + column, step), np.float64)
                totals = add_columns(totals, a, b, rows, i, j)
            return max(score, lane_max(totals)) if is_maximum else score + lane_sum(totals)

        return extend_score

    add_long_steps, add_short_steps = make_column_loop(LONG_STEP), make_column_loop(SHORT_STEP)

    @inline
    def compute_distance(rows: ExactRows, i: int, j: int) -> float:
        X, n_features, score = rows.X, rows.X.shape[1], 0.0
        long_stop, short_stop = n_features & -LONG_STEP, n_features & -SHORT_STEP
        if long_stop > 0:
            score = add_long_steps(score, rows, i, j, 0, long_stop)
        if short_stop > long_stop:
            score = add_short_steps(score, rows, i, j, long_stop, short_stop)
        for column in range(n_features & (SHORT_STEP - 1)):
            a = np.float64(get_item(X, i * n_features + short_stop + column))
            b = np.float64(get_item(X, j * n_features + short_stop + column))
            score = add_columns(score, a, b, rows, i, j)
        if may_overflow:  # noqa: SIM102  (Numba removes only a branch whose whole condition is constant)
            if not exact.MIN_POWER_SUM < score < exact.MAX_POWER_SUM:
                return compute_scalar_distance(rows, i, j)
        return finalize(score, rows.p)

    return compute_distance


@cache
def make_spacing_kernel(metric_ops: MetricOps) -> Callable[..., None]:
    compute_distance = make_pair_distance(metric_ops)

    @portable
    def measure_spacing(item: int, rows: ExactRows, query_step: int, sample_step: int, out: Array) -> None:
        """Set ``out[item]`` to the least positive distance from row ``item * query_step`` to a sample."""
        spacing = math.inf
        for row in range(0, len(rows.X), sample_step):
            distance = compute_distance(rows, item * query_step, row)
            if distance > 0:
                spacing = min(spacing, distance)
        out[item] = spacing

    return measure_spacing
