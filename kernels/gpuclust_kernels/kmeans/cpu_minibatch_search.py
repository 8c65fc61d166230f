"""The nearest center of each row of a mini-batch. Each row is read once, so it is not transposed.

The filter compares *points*: rows and centers in float32, less an origin, and normalized for cosine. The SIMD
lanes hold centers, or features if there are few centers and many features.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound, compute_candidate_threshold
from gpuclust_kernels.distances.cpu_tile import PANEL_REGISTERS, make_dense_tile
from gpuclust_kernels.distances.metric_ops import METRIC_OPS, add_square
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    get_item,
    load_partial,
    load_vector,
    prefetch_line,
    set_item,
    store_vector,
    zeros_aligned,
)
from gpuclust_kernels.runtime.cpu.vectors import (
    ballot,
    cast_vector,
    find_lowest_bit,
    lane_min,
    lane_sum,
    splat,
)
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

FEATURE_LANES = get_lane_count(np.float32)
CENTER_LANES = PANEL_REGISTERS * FEATURE_LANES
BLOCK_ROWS = 4  # rows that share each load of a center
REDUCTION_STEPS = 6  # summing the lanes of a tile takes as long as this many of its steps
STEP_NS, VALUE_NS, ROW_NS = 0.5, 0.25, 20  # per row, for load balancing

_accumulate_tile = make_dense_tile(add_square, BLOCK_ROWS, CENTER_LANES)


class PointSpace(NamedTuple):
    origin: Array  # padded with zeros to whole vectors; float64 for cosine, and else in the dtype of the rows
    error_bound: ErrorBound
    error_per_norm: float  # ABS_ERROR_PER_NORM if points are rounded, else 0
    center_points: Array  # (n_panels, n_features, CENTER_LANES) or (n_centers, 1, padded width), inf-padded


class SearchWorkspace(NamedTuple):
    points: Array  # (BLOCK_ROWS, padded width)
    abs_errors: Array
    scores: Array  # (BLOCK_ROWS, centers padded to whole panels)


def _count_steps(n_centers: int, n_features: int) -> tuple[int, int]:
    """Return the steps of a tile for all centers: with centers in the lanes, and with features."""
    vector_count = -(-n_features // FEATURE_LANES)
    return -(-n_centers // CENTER_LANES) * n_features, -(-n_centers // 2) * (vector_count + REDUCTION_STEPS)


def estimate_row_ns(n_centers: int, n_features: int) -> float:
    return ROW_NS + VALUE_NS * n_features + STEP_NS * min(_count_steps(n_centers, n_features))


def get_point_width(n_features: int) -> int:
    return n_features + -n_features % FEATURE_LANES


def allocate_center_points(n_centers: int, n_features: int) -> np.ndarray:
    by_centers, by_features = _count_steps(n_centers, n_features)
    shape = -(-n_centers // CENTER_LANES), n_features, CENTER_LANES
    if by_features < by_centers:  # never with one feature, so the middle axis tells the layouts apart
        shape = n_centers + n_centers % 2, 1, get_point_width(n_features)
    points = zeros_aligned(shape, np.float32)
    points[-1] = np.inf
    return points


def allocate_workspace(n_centers: int, n_features: int) -> SearchWorkspace:
    scores = zeros_aligned((BLOCK_ROWS, n_centers + -n_centers % CENTER_LANES), np.float32)
    scores.fill(np.inf)
    points = zeros_aligned((BLOCK_ROWS, get_point_width(n_features)), np.float32)
    return SearchWorkspace(points, np.empty(BLOCK_ROWS, np.float32), scores)


@inline
def _score_by_centers(center_points: Array, workspace: SearchWorkspace) -> None:
    points, _, scores = workspace
    n_features, width = center_points.shape[1], points.shape[1]
    starts = width * 0, width, width * 2, width * 3
    for first in range(0, scores.shape[1], CENTER_LANES):
        totals = _accumulate_tile(center_points, first * n_features, points, starts, 0, n_features, 2.0, None)
        for r in range(BLOCK_ROWS):
            store_vector(scores, r * scores.shape[1] + first, totals[r])


@inline
def _add_squares(totals: tuple[Number, Number], points: Array, offset: int, y: Number, z: Number) -> Number:
    x = load_vector(points, offset, FEATURE_LANES)
    return add_square(totals[0], x, y, 2.0), add_square(totals[1], x, z, 2.0)


@inline
def _store_scores(totals: tuple[Number, Number], scores: Array, r: int, j: int) -> None:
    set_item(scores, r * scores.shape[1] + j, lane_sum(totals[0]))
    set_item(scores, r * scores.shape[1] + j + 1, lane_sum(totals[1]))


@inline
def _score_by_features(center_points: Array, workspace: SearchWorkspace) -> None:
    points, _, scores = workspace
    width = points.shape[1]
    for j in range(0, len(center_points), 2):
        a = b = c = d = splat(0, np.float32, FEATURE_LANES), splat(0, np.float32, FEATURE_LANES)
        for column in range(0, width, FEATURE_LANES):
            y = load_vector(center_points, j * width + column, FEATURE_LANES)
            z = load_vector(center_points, (j + 1) * width + column, FEATURE_LANES)
            a = _add_squares(a, points, column, y, z)
            b = _add_squares(b, points, width + column, y, z)
            c = _add_squares(c, points, 2 * width + column, y, z)
            d = _add_squares(d, points, 3 * width + column, y, z)
        _store_scores(a, scores, 0, j)
        _store_scores(b, scores, 1, j)
        _store_scores(c, scores, 2, j)
        _store_scores(d, scores, 3, j)


@cache
def _make_point_writer(is_cosine: bool) -> Callable[..., float]:
    @inline
    def store_point(values: Array, i: int, next_i: int, origin: Array, out: Array, offset: int) -> float:
        """Write the point of row `i` to `out`, and return its squared norm. Prefetch row `next_i`."""
        n_features, squares = values.shape[1], splat(0, np.float32, FEATURE_LANES)
        if is_cosine:
            row_squares = splat(0, np.float64, FEATURE_LANES)
            for column in range(0, n_features, FEATURE_LANES):
                raw = load_partial(values, i * n_features + column, n_features - column, FEATURE_LANES, 0)
                row_squares = fma(cast_vector(raw, np.float64), cast_vector(raw, np.float64), row_squares)
            inverse_norm = 1.0 / math.sqrt(lane_sum(row_squares))
        for column in range(0, n_features, FEATURE_LANES):
            prefetch_line(values, next_i * n_features + column)
            raw = load_partial(values, i * n_features + column, n_features - column, FEATURE_LANES, 0)
            row = cast_vector(raw, np.float64) * inverse_norm if is_cosine else raw
            point = cast_vector(row - load_vector(origin, column, FEATURE_LANES), np.float32)
            store_vector(out, offset + column, point)
            squares = fma(point, point, squares)
        return lane_sum(squares)

    return store_point


@cache
def make_center_packer(is_cosine: bool) -> Callable[..., None]:
    store_point = _make_point_writer(is_cosine)

    def pack_centers(centers: Array, origin: Array, center_points: Array, scratch: Array) -> None:
        n_features = centers.shape[1]
        is_transposed = center_points.shape[1] == n_features
        for j in range(len(centers)):
            store_point(centers, j, j, origin, scratch, 0)
            if is_transposed:
                offset = (j & -CENTER_LANES) * n_features + (j & (CENTER_LANES - 1))
                for column in range(n_features):
                    set_item(center_points, offset + column * CENTER_LANES, get_item(scratch, column))
            else:
                for column in range(0, len(origin), FEATURE_LANES):
                    store_vector(
                        center_points, j * len(origin) + column, load_vector(scratch, column, FEATURE_LANES)
                    )

    return kernel(pack_centers)


@cache
def make_search_kernel(is_cosine: bool) -> Callable[..., None]:
    store_point = _make_point_writer(is_cosine)
    exact_distance = METRIC_OPS["cosine" if is_cosine else "euclidean"].exact_distance

    @inline
    def choose_center(
        X: Array, i: int, centers: Array, space: PointSpace, workspace: SearchWorkspace, r: int
    ) -> int:
        """Return the only candidate of the block's row `r`, or else the nearest by the exact distance."""
        scores, offset = workspace.scores, r * workspace.scores.shape[1]
        lowest = load_vector(scores, offset, CENTER_LANES)
        for first in range(CENTER_LANES, len(centers), CENTER_LANES):
            lowest = min(lowest, load_vector(scores, offset + first, CENTER_LANES))
        args = space.error_bound.rel_factor, get_item(workspace.abs_errors, r)
        limit = compute_candidate_threshold(math.sqrt(lane_min(lowest)), *args)
        label, seen, repeated = 0, 0, 0
        for first in range(0, len(centers), CENTER_LANES):
            mask = ballot(load_vector(scores, offset + first, CENTER_LANES) <= limit * limit)
            label = select(mask != 0, first + find_lowest_bit(mask | 1 << CENTER_LANES), label)
            seen, repeated = seen | mask, repeated | (seen & mask)
        if (repeated | (seen & (seen - 1))) != 0:
            min_distance = math.inf
            for j in range(len(centers)):
                if get_item(scores, offset + j) <= limit * limit:
                    distance = exact_distance(X, i, centers, j, 2.0)
                    if distance < min_distance:
                        min_distance, label = distance, j
        return label

    def label_rows(
        start: int,
        stop: int,
        X: Array,
        indices: Array,
        centers: Array,
        space: PointSpace,
        labels: Array,
        workspace: SearchWorkspace,
    ) -> None:
        """Set ``labels[start:stop]`` to the nearest centers of the rows at ``indices[start:stop]``."""
        points, error_bound = workspace.points, space.error_bound
        for first in range(start, stop, BLOCK_ROWS):
            count = min(BLOCK_ROWS, stop - first)
            for r in range(count):
                rows = get_item(indices, first + r), get_item(indices, min(first + r + BLOCK_ROWS, stop - 1))
                norm = math.sqrt(store_point(X, rows[0], rows[1], space.origin, points, r * points.shape[1]))
                rounding_error = norm * error_bound.rel_factor * space.error_per_norm
                set_item(workspace.abs_errors, r, rounding_error + error_bound.abs_error)
            if space.center_points.shape[1] == X.shape[1]:
                _score_by_centers(space.center_points, workspace)
            else:
                _score_by_features(space.center_points, workspace)
            for r in range(count):
                i = get_item(indices, first + r)
                set_item(labels, first + r, choose_center(X, i, centers, space, workspace, r))

    return kernel(label_rows)
