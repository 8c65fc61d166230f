"""The nearest-center search for few centers, or for few rows.

One pass validates each row, labels it and computes its distance, with no preprocessing. Wide rows have their
features in the SIMD lanes. Narrow rows are transposed, which costs less than the sums across lanes.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.distances.cpu_tile import PANEL_REGISTERS, make_dense_tile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.distances.rows import make_exact_assign_kernel
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import allow_reassociation, inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    empty_aligned,
    gather_vector,
    get_elements_per_line,
    get_item,
    load_columns,
    load_partial,
    load_vector,
    prefetch_line,
    set_item,
    store_partial,
    store_vector,
    zeros_aligned,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit, lane_sum, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

CENTER_BATCH_SIZE = 4  # centers that share each load of the row
BATCH_VECTOR_NS = 1.0  # to compare one vector of values with a batch of centers
PREFETCH_BYTES = 2048  # prefetch distance
# A row that scores below this is finite, is within 1e139 of a center, and is nearer to it than to any center
# whose score overflowed.
MAX_SCORE = {4: 1e30, 8: 1e139}  # by item size


def _estimate_layout_ns(n_centers: int, n_features: int, dtype: type) -> tuple[float, float]:
    """Return a row's time with its features in the lanes, and transposed."""
    n_batches, n_vectors = -(-n_centers // CENTER_BATCH_SIZE), n_features / get_lane_count(dtype)
    batch_ns = (n_vectors + 3 / get_lane_count(dtype)) * BATCH_VECTOR_NS
    return n_batches * (6 + 1.4 * n_vectors * BATCH_VECTOR_NS), 1.5 + n_vectors + n_batches * batch_ns


def estimate_row_ns(n_centers: int, n_features: int, dtype: type) -> float:
    """Return the approximate time in nanoseconds to compare one row with `n_centers` centers."""
    return min(_estimate_layout_ns(n_centers, n_features, dtype))


@cache
def _make_search_kernel(metric_ops: MetricOps, dtype: type) -> Callable[..., bool]:
    accumulate = metric_ops.accumulate
    lanes = get_lane_count(dtype)
    max_score = MAX_SCORE[np.dtype(dtype).itemsize]
    assign_exact = make_exact_assign_kernel(metric_ops.exact_distance)
    compute_distance = allow_reassociation(metric_ops.exact_distance)

    @inline
    def score_centers(X: Array, i: int, padded: Array, first: int) -> tuple[Number, ...]:
        n_features, stride, offset = X.shape[1], padded.shape[1], first * padded.shape[1]
        a = b = c = d = splat(0, dtype, lanes)
        for column in range(0, n_features, lanes):
            prefetch_line(X, i * n_features + column + PREFETCH_BYTES // X.itemsize)
            x = cast_vector(load_partial(X, i * n_features + column, n_features - column, lanes, 0), dtype)
            a = accumulate(a, x, load_vector(padded, offset + column, lanes), 0.0)
            b = accumulate(b, x, load_vector(padded, offset + stride + column, lanes), 0.0)
            c = accumulate(c, x, load_vector(padded, offset + 2 * stride + column, lanes), 0.0)
            d = accumulate(d, x, load_vector(padded, offset + 3 * stride + column, lanes), 0.0)
        return lane_sum(a), lane_sum(b), lane_sum(c), lane_sum(d)

    def label_range(
        start: int,
        stop: int,
        X: Array,
        centers: Array,
        padded: Array,
        error_bound: tuple[float, float],
        labels: Array,
        distances: Array,
    ) -> bool:
        """Label rows `start` to `stop`. `padded` is `centers` padded to whole batches and vectors."""
        for i in range(start, stop):
            best, second, best_center = dtype(math.inf), dtype(math.inf), 0
            for first in range(0, len(centers), CENTER_BATCH_SIZE):
                scores = score_centers(X, i, padded, first)
                for r in range(CENTER_BATCH_SIZE):
                    best_center = select(scores[r] < best, first + r, best_center)
                    second, best = min(second, max(best, scores[r])), min(best, scores[r])
            if not best < max_score:
                return False
            labels[i] = best_center
            if second <= best * error_bound[0] + error_bound[1]:
                assign_exact(i, X, centers, 0.0, labels)
            if len(distances):
                distances[i] = compute_distance(X, i, centers, np.int64(labels[i]), 0.0)
        return True

    return kernel(label_range)


@cache
def _make_transposing_kernel(metric_ops: MetricOps, dtype: type) -> Callable[..., bool]:
    lanes = PANEL_REGISTERS * get_lane_count(dtype)
    accumulate_tile = make_dense_tile(metric_ops.accumulate, CENTER_BATCH_SIZE, lanes)
    max_score = MAX_SCORE[np.dtype(dtype).itemsize]
    exact_distance = metric_ops.exact_distance
    compute_distance = allow_reassociation(exact_distance)

    @inline
    def transpose_rows(X: Array, offset: int, starts: Array, panel: Array) -> None:
        n_features = X.shape[1]
        for column in range(0, n_features - TRANSPOSE_WIDTH + 1, TRANSPOSE_WIDTH):
            for index in range(0, TRANSPOSE_WIDTH * lanes, get_elements_per_line(X)):
                prefetch_line(X, offset + (2 * n_features + column) * lanes + index)
            columns = load_columns(X, starts, offset + column, lanes)
            for c in range(TRANSPOSE_WIDTH):
                store_vector(panel, (column + c) * lanes, cast_vector(columns[c], dtype))
        for column in range(n_features & -TRANSPOSE_WIDTH, n_features):
            store_vector(
                panel, column * lanes, cast_vector(gather_vector(X, starts, offset + column, lanes), dtype)
            )

    def label_range(
        start: int,
        stop: int,
        X: Array,
        centers: Array,
        padded: Array,
        error_bound: tuple[float, float],
        labels: Array,
        distances: Array,
        starts: Array,
        panel: Array,
    ) -> bool:
        """Like the other `label_range`. `panel` has room for the transposed rows, then for their scores."""
        n_features, stride, score_offset = X.shape[1], padded.shape[1], X.shape[1] * lanes
        for first in range(start, stop, lanes):
            count = min(lanes, stop - first)
            if first == start or count < lanes:
                for lane in range(lanes):
                    set_item(starts, lane, min(lane, count - 1) * n_features)
            transpose_rows(X, first * n_features, starts, panel)
            best = second = splat(np.inf, dtype, lanes)
            best_center = splat(0, np.int32, lanes)
            for j in range(0, len(centers), CENTER_BATCH_SIZE):
                rows = j * stride, (j + 1) * stride, (j + 2) * stride, (j + 3) * stride
                scores = accumulate_tile(panel, 0, padded, rows, 0, n_features, 0.0, None)
                for r in range(CENTER_BATCH_SIZE):
                    store_vector(panel, score_offset + (j + r) * lanes, scores[r])
                    best_center = select(scores[r] < best, j + r, best_center)
                    second, best = min(max(best, scores[r]), second), min(scores[r], best)
            if ballot(best >= max_score) != 0:  # `best` stays infinite if the scores are NaN
                return False
            store_partial(labels, first, count, best_center)
            limits = fma(best, error_bound[0], error_bound[1])
            ambiguous_mask = ballot(second <= limits) & ((1 << count) - 1)
            store_vector(panel, 0, limits)
            while ambiguous_mask:
                lane, min_distance = find_lowest_bit(ambiguous_mask), math.inf
                ambiguous_mask &= ambiguous_mask - 1
                for j in range(len(centers)):
                    if get_item(panel, score_offset + j * lanes + lane) <= get_item(panel, lane):
                        distance = exact_distance(X, first + lane, centers, j, 0.0)
                        if distance < min_distance:
                            min_distance = distance
                            set_item(labels, first + lane, j)
            for i in range(first, first + count if len(distances) else first):
                set_item(distances, i, compute_distance(X, i, centers, np.int64(get_item(labels, i)), 0.0))
        return True

    return kernel(label_range)


def try_label_rows(metric_ops: MetricOps, X: Array, centers: Array, labels: Array, distances: Array) -> bool:
    """Fill `labels`, and `distances` unless it is empty. Return False if a row is too large or not finite.

    The metric must be a sum of nonnegative terms. Its score and its exact distance then each have a relative
    error of at most (d + 2) u, apart from underflow, so a center beyond that margin cannot be the nearest.
    """
    dtype: Any = np.result_type(X.dtype, centers.dtype).type
    n_centers, n_features = centers.shape
    info, lanes = np.finfo(dtype), get_lane_count(dtype)
    padded = zeros_aligned(
        (-(-n_centers // CENTER_BATCH_SIZE) * CENTER_BATCH_SIZE, -(-n_features // lanes) * lanes), dtype
    )
    padded[:n_centers, :n_features], padded[n_centers:] = centers, np.inf
    error_bound = math.exp(min(2 * (n_features + 8) * float(info.eps), 80)), 4 * n_features * float(info.tiny)
    args = X, centers, padded, error_bound, labels, distances
    plain_ns, transposed_ns = _estimate_layout_ns(n_centers, n_features, dtype)
    row_ns, panel_rows = min(plain_ns, transposed_ns) + X[0].nbytes / 20, PANEL_REGISTERS * lanes
    if plain_ns < transposed_ns:
        return all(threads.run_parallel(_make_search_kernel(metric_ops, dtype), len(X), row_ns, *args))

    def allocate_scratch() -> tuple[np.ndarray, np.ndarray]:
        return np.empty(panel_rows, np.int64), empty_aligned((n_features + len(padded), panel_rows), dtype)

    label_range = _make_transposing_kernel(metric_ops, dtype)
    return all(threads.run_parallel(label_range, len(X), row_ns, *args, scratch=allocate_scratch))
