"""One round of k-means++: list the rows that a candidate may bring closer, then compute their exact costs."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.cpu_panels import PanelFormat, Panels
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS, make_dense_tile
from gpuclust_kernels.distances.exact import add_exact_product, add_exact_square, compute_cosine_from_dot
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmeans.seeding import (
    SeedingState,
    compute_gain_rounding_constant,
    compute_rounded_gain,
    sample_row,
    sum_chunk_potential,
    sum_in_order,
)
from gpuclust_kernels.nearest_center.cpu_centers import CenterTileArrays
from gpuclust_kernels.nearest_center.cpu_scores import make_bounds_loader, make_scorer
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    get_item,
    load_partial,
    load_vector,
    prefetch_row,
    set_item,
    store_partial,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit, splat
from gpuclust_kernels.runtime.primitives import Array

CANDIDATE_BATCH_SIZE = get_lane_count(np.float64)
MARK_BATCH_SIZE = 64  # one 64-bit mask


class CandidatePanels(NamedTuple):
    panels: Array  # float64, one candidate per lane; the last candidate pads the last panel
    squares: Array  # the candidates' squared norms, for cosine
    row_squares: Array  # the squared norms of all rows


@kernel
def draw_candidates(
    seeds: SeedingState, totals: Array, chunk_size: int, uniforms: Array, rows: Array
) -> float:
    """Fill `rows`. Return the rounding constant of their gains, or 0 if every row with weight is a seed."""
    total = sum_in_order(totals, 0, len(totals))
    if total == 0.0:
        return 0.0
    for slot in range(len(rows)):
        rows[slot] = sample_row(seeds.closest, seeds.weights, totals, chunk_size, total, uniforms[slot])
    return compute_gain_rounding_constant(total)


@kernel
def pack_candidates(X: Array, rows: Array, candidates: CandidatePanels) -> None:
    for slot in range(len(candidates.squares)):
        i = rows[min(slot, len(rows) - 1)]
        candidates.squares[slot] = get_row_value(candidates.row_squares, i)
        for column in range(X.shape[1]):
            candidates.panels[slot // CANDIDATE_BATCH_SIZE, column, slot % CANDIDATE_BATCH_SIZE] = X[
                i, column
            ]


@cache
def make_filter_kernel(metric_ops: MetricOps, layout: PanelFormat) -> Callable[..., int]:
    dtype = layout.dtype
    lanes = layout.lanes
    score = make_scorer(metric_ops, layout)
    load_bounds = make_bounds_loader(layout)
    cost_scale = 2.0 if layout.is_scaled else 1.0  # converts a cost to a squared distance of panel rows

    def filter_rows(
        start: int,
        stop: int,
        seeds: SeedingState,
        panels: Panels,
        candidates: CenterTileArrays,
        error_bound: ErrorBound,
        error: float,
        scores: Array,
        row_list: Array,
    ) -> int:
        """Write the rows of `start` to `stop` that may gain to ``row_list[start:end]``, and return `end`."""
        end = start
        for first in range(start, stop, lanes):
            min_score = splat(np.inf, dtype, lanes)
            for tile in range(len(candidates.words)):
                min_score = min(
                    min_score, score(panels, first // lanes, candidates, tile * TILE_ROWS, 2.0, scores, 0)
                )
            low, _, abs_error, rel_factor = load_bounds(panels, first // lanes, error_bound)
            distance = math.sqrt(
                cast_vector(load_partial(seeds.closest, first, stop - first, lanes, 0) * cost_scale, dtype)
            )
            threshold = (distance + abs_error + error) * rel_factor
            valid_mask = (1 << min(lanes, stop - first)) - 1
            near_mask = ballot(min_score <= threshold * threshold - low) & valid_mask
            while near_mask:
                set_item(row_list, end, first + find_lowest_bit(near_mask))
                end += 1
                near_mask &= near_mask - 1
        return end

    return kernel(filter_rows)


@cache
def make_gain_kernel(is_cosine: bool) -> Callable[..., None]:
    accumulate_tile = make_dense_tile(
        add_exact_product if is_cosine else add_exact_square, TILE_ROWS, CANDIDATE_BATCH_SIZE
    )

    def add_gains(
        start: int,
        stop: int,
        seeds: SeedingState,
        candidates: CandidatePanels,
        row_list: Array,
        rounding_constant: float,
        gains: Array,
        starts: Array,
    ) -> None:
        """For ``row_list[start:stop]``, set the marks and add each candidate's cost reduction to `gains`."""
        n_features = seeds.X.shape[1]
        for first in range(start, stop, TILE_ROWS):
            for r in range(TILE_ROWS):
                set_item(starts, r, get_item(row_list, min(first + r, stop - 1)) * n_features)
                prefetch_row(seeds.X, get_item(row_list, min(first + r + 2 * TILE_ROWS, stop - 1)))
            for candidate in range(0, len(gains), CANDIDATE_BATCH_SIZE):
                totals = accumulate_tile(
                    candidates.panels, candidate * n_features, seeds.X, starts, 0, n_features, 2.0, None
                )
                gain = load_vector(gains, candidate, CANDIDATE_BATCH_SIZE)
                for r in range(TILE_ROWS):
                    if first + r < stop:
                        i, cost = get_item(row_list, first + r), totals[r]
                        if is_cosine:
                            squares = load_vector(candidates.squares, candidate, CANDIDATE_BATCH_SIZE)
                            cost = compute_cosine_from_dot(
                                cost, squares * get_item(candidates.row_squares, i)
                            )
                        reduction = max(get_item(seeds.closest, i) - cost, 0.0)
                        weight = get_row_value(seeds.weights, i)
                        gain = gain + compute_rounded_gain(reduction, weight, rounding_constant)
                        marks = ballot(reduction > 0.0) << candidate
                        set_item(seeds.marks, i, get_item(seeds.marks, i) | marks)
                store_vector(gains, candidate, gain)

    return kernel(add_gains)


@cache
def make_add_center_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    def add_center(
        start: int, stop: int, chunk_size: int, seeds: SeedingState, candidate: int, row: int, totals: Array
    ) -> None:
        """In chunks `start` to `stop`, lower the costs of the rows that `candidate` marked.

        `row` is the candidate's index in X. Clears the marks and updates `totals`, of shape (n_chunks,).
        """
        n_rows = len(seeds.X)
        for chunk in range(start, stop):
            changed = 0
            for first in range(chunk * chunk_size, min((chunk + 1) * chunk_size, n_rows), MARK_BATCH_SIZE):
                marks = load_partial(seeds.marks, first, n_rows - first, MARK_BATCH_SIZE, 0)
                store_partial(seeds.marks, first, n_rows - first, marks & 0)
                marked = ballot((marks & (1 << candidate)) != 0)
                changed |= marked
                while marked:
                    i = first + find_lowest_bit(marked)
                    set_item(seeds.closest, i, exact_distance(seeds.X, i, seeds.X, row, 2.0))
                    marked &= marked - 1
            if changed:
                sum_chunk_potential(chunk, chunk_size, seeds.weights, seeds.closest, totals)

    return kernel(add_center)
