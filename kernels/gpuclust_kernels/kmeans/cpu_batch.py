"""Whole k-means runs on the CPU. One work item is a problem, whose rows and sums stay in one core's cache."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.centroids.cpu_sums import get_padded_width, move_row
from gpuclust_kernels.centroids.sums import SumTerms, add_limbs, update_center
from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM, compute_candidate_threshold
from gpuclust_kernels.distances.cpu_tile import PANEL_REGISTERS, TILE_ROWS, make_dense_tile
from gpuclust_kernels.distances.exact import add_exact_product, add_exact_square, compute_cosine_from_dot
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmeans import batch
from gpuclust_kernels.kmeans.batch import Problems
from gpuclust_kernels.kmeans.seeding import compute_gain_rounding_constant, sample_row, sum_in_order
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    gather_vector,
    get_item,
    load_partial,
    load_vector,
    set_item,
    store_vector,
    zeros_aligned,
)
from gpuclust_kernels.runtime.cpu.vectors import (
    ballot,
    cast_vector,
    find_lowest_bit,
    lane_max,
    lane_min,
    lane_sum,
    splat,
)
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select
from gpuclust_kernels.runtime.rounding import round_to_multiple

POINT_LANES = PANEL_REGISTERS * get_lane_count(np.float32)
EXACT_LANES = PANEL_REGISTERS * get_lane_count(np.float64)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@kernel
def measure_ranges(start: int, stop: int, values: Array, ranges: Array) -> None:
    """Set ``ranges[b]`` to the smallest nonzero and the largest magnitude of ``values[b]``."""
    size = values.shape[1]
    for b in range(start, stop):
        high = load_partial(values, 0, 0, POINT_LANES, 0)
        low = high + np.inf
        for first in range(0, size, POINT_LANES):
            magnitudes = abs(load_partial(values, b * size + first, size - first, POINT_LANES, 0))
            low, high = select(magnitudes > 0, min(magnitudes, low), low), max(magnitudes, high)
        ranges[b, 0], ranges[b, 1] = lane_min(low), lane_max(high)


class SeedingWorkspace(NamedTuple):
    panels: Array  # the rows in float64: (n_panels, n_features, EXACT_LANES)
    squares: Array  # this and the next: per row, padded to whole panels
    closest: Array
    costs: Array  # (candidates, padded rows): `closest`, if that candidate became a seed
    chunk_totals: Array
    candidates: Array  # row indices, padded to whole tiles
    gains: Array
    values: Array  # the candidates in float64: (n_tiles, n_features, TILE_ROWS)


def allocate_seeding_workspace(problems: Problems, n_candidates: int, chunk_size: int) -> SeedingWorkspace:
    n_rows, n_features = _round_up(problems.n_rows, EXACT_LANES), problems.X.shape[1]
    n_slots = _round_up(n_candidates, TILE_ROWS)
    return SeedingWorkspace(
        zeros_aligned((n_rows // EXACT_LANES, n_features, EXACT_LANES), np.float64),
        np.ones(n_rows),
        zeros_aligned((n_rows,), np.float64),
        zeros_aligned((n_slots, n_rows), np.float64),
        np.empty(-(-problems.n_rows // chunk_size)),
        np.zeros(n_slots, np.int64),
        zeros_aligned((n_slots,), np.float64),
        zeros_aligned((n_slots // TILE_ROWS, n_features, TILE_ROWS), np.float64),
    )


@cache
def make_seeding_kernel(is_cosine: bool) -> Callable[..., None]:
    accumulate = add_exact_product if is_cosine else add_exact_square
    accumulate_tile = make_dense_tile(accumulate, TILE_ROWS, EXACT_LANES, stride=TILE_ROWS)

    @inline
    def score_tile(
        problems: Problems, first: int, rounding_constant: float, workspace: SeedingWorkspace
    ) -> None:
        """Set the costs and the gains of the TILE_ROWS candidates from slot `first`."""
        panels, squares, closest, costs, _, candidates, gains, values = workspace
        n_features, n_rows = panels.shape[1], len(closest)
        for slot in range(TILE_ROWS):
            for column in range(n_features):
                values[first // TILE_ROWS, column, slot] = problems.X[candidates[first + slot], column]
        for row in range(0, n_rows, EXACT_LANES):
            totals = accumulate_tile(
                panels, row * n_features, values, None, first * n_features, n_features, 2.0, None
            )
            for slot in range(TILE_ROWS):
                cost = totals[slot]
                if is_cosine:
                    square = get_item(problems.squares, get_item(candidates, first + slot))
                    cost = compute_cosine_from_dot(cost, load_vector(squares, row, EXACT_LANES) * square)
                store_vector(
                    costs, (first + slot) * n_rows + row, min(cost, load_vector(closest, row, EXACT_LANES))
                )
        for slot in range(first, first + TILE_ROWS):
            gain = splat(0, np.float64, EXACT_LANES)
            for row in range(0, n_rows, EXACT_LANES):
                reduction = load_vector(closest, row, EXACT_LANES) - load_vector(
                    costs, slot * n_rows + row, EXACT_LANES
                )
                gain = gain + round_to_multiple(reduction, rounding_constant)
            gains[slot] = lane_sum(gain)

    def choose_seeds(
        start: int,
        stop: int,
        problems: Problems,
        first_seed: int,
        uniforms: Array,
        chunk_size: int,
        seeds: Array,
        seed_counts: Array,
        workspace: SeedingWorkspace,
    ) -> None:
        """Greedy k-means++ on problems `start` to `stop`. `seeds` receives indices into `problems.X`."""
        panels, squares, closest, costs, chunk_totals, candidates, gains, _ = workspace
        n_rows = problems.n_rows
        for b in range(start, stop):
            for row in range(n_rows):
                closest[row], squares[row] = math.inf, get_row_value(problems.squares, b * n_rows + row)
                for column in range(panels.shape[1]):
                    panels[row // EXACT_LANES, column, row % EXACT_LANES] = problems.X[
                        b * n_rows + row, column
                    ]
            for slot in range(len(candidates)):
                candidates[slot] = b * n_rows + first_seed
            n_candidates, total = 1, 1.0
            for seed in range(seeds.shape[1]):
                for slot in range(0, n_candidates, TILE_ROWS):
                    score_tile(problems, slot, compute_gain_rounding_constant(total), workspace)
                best = 0
                for slot in range(1, n_candidates):
                    best = select(gains[slot] > gains[best], slot, best)
                seeds[b, seed], seed_counts[b] = candidates[best], seed + 1
                for row in range(0, len(closest), EXACT_LANES):
                    store_vector(closest, row, load_vector(costs, best * len(closest) + row, EXACT_LANES))
                for chunk in range(len(chunk_totals)):
                    first = chunk * chunk_size
                    chunk_totals[chunk] = sum_in_order(closest, first, min(first + chunk_size, n_rows))
                n_candidates, total = (
                    uniforms.shape[1],
                    sum_in_order(chunk_totals, 0, len(chunk_totals)),
                )
                if total == 0.0 or seed == len(uniforms):
                    break
                for slot in range(n_candidates):
                    row = sample_row(
                        closest, problems.weights, chunk_totals, chunk_size, total, uniforms[seed, slot]
                    )
                    candidates[slot] = b * n_rows + row

    return kernel(choose_seeds)


class LloydWorkspace(NamedTuple):
    panels: Array  # the points: (n_panels, n_features, POINT_LANES)
    abs_errors: Array  # this and the next two: per row, padded to whole panels
    labels: Array
    counted_labels: Array  # the cluster whose sums hold the row, or -1
    costs: Array
    center_points: Array  # padded to whole tiles with points at infinity
    tile_starts: Array  # the offset of each point within a tile
    scores: Array  # (padded centers, POINT_LANES)
    limits: Array  # per lane: the maximum score of a candidate
    sums: Array  # (1, n_clusters, n_limbs, padded width)
    previous: Array  # the centers before an update
    stats: Array  # of `update_center`
    is_stale: Array  # per cluster: whether its sums have changed since its point was stored
    row_starts: Array  # this and the next: per row of the panel that is being packed
    inverse_norms: Array


def allocate_lloyd_workspace(problems: Problems, n_clusters: int) -> LloydWorkspace:
    n_rows, n_features = _round_up(problems.n_rows, POINT_LANES), problems.X.shape[1]
    n_positions, n_limbs = _round_up(n_clusters, TILE_ROWS), problems.rounding_constants.shape[1]
    return LloydWorkspace(
        zeros_aligned((n_rows // POINT_LANES, n_features, POINT_LANES), np.float32),
        zeros_aligned((n_rows,), np.float32),
        zeros_aligned((n_rows,), np.int32),
        zeros_aligned((n_rows,), np.int32),
        np.empty(problems.n_rows),
        np.full((n_positions, n_features), np.inf, np.float32),
        np.arange(TILE_ROWS) * n_features,
        zeros_aligned((n_positions, POINT_LANES), np.float32),
        zeros_aligned((POINT_LANES,), np.float32),
        zeros_aligned((1, n_clusters, n_limbs, get_padded_width(n_features + 1)), np.float64),
        np.empty((n_clusters, n_features), problems.X.dtype),
        zeros_aligned((2, n_clusters), np.float64),
        zeros_aligned((n_clusters,), np.bool_),
        zeros_aligned((POINT_LANES,), np.int64),
        zeros_aligned((POINT_LANES,), np.float64),
    )


@inline
def _pack_points(problems: Problems, b: int, row: int, workspace: LloydWorkspace) -> None:
    """Pack the panel at `row` of problem `b`. The last row pads the last panel."""
    X, n_features, starts = problems.X, problems.X.shape[1], workspace.row_starts
    for lane in range(POINT_LANES):
        i = b * problems.n_rows + min(row + lane, problems.n_rows - 1)
        set_item(starts, lane, i * n_features)
        set_item(workspace.inverse_norms, lane, 1.0 / math.sqrt(get_row_value(problems.squares, i)))
    inverse_norms = load_vector(workspace.inverse_norms, 0, POINT_LANES)
    squares = splat(0, np.float32, POINT_LANES)
    for column in range(n_features):
        values = cast_vector(gather_vector(X, starts, column, POINT_LANES), np.float64)
        points = cast_vector(batch.to_point_value(problems, b, column, values, inverse_norms), np.float32)
        store_vector(workspace.panels, row * n_features + column * POINT_LANES, points)
        squares = fma(points, points, squares)
    norms = math.sqrt(squares) * problems.error_bound.rel_factor
    store_vector(workspace.abs_errors, row, norms * ABS_ERROR_PER_NORM + problems.error_bound.abs_error)


@inline
def _reset_workspace(problems: Problems, b: int, workspace: LloydWorkspace) -> None:
    """Pack the points of problem `b`, and empty its sums."""
    for row in range(0, problems.n_rows, POINT_LANES):
        _pack_points(problems, b, row, workspace)
        store_vector(workspace.counted_labels, row, splat(-1, np.int32, POINT_LANES))
    for j in range(len(workspace.is_stale)):
        workspace.is_stale[j] = True
    for index in range(workspace.sums.size):
        set_item(workspace.sums, index, 0.0)


@cache
def make_lloyd_kernel(is_cosine: bool) -> Callable[..., None]:
    exact_distance = METRIC_OPS["cosine" if is_cosine else "euclidean"].exact_distance
    compute_cost = batch.make_relocation_cost(
        METRIC_OPS["cosine" if is_cosine else "sqeuclidean"].exact_distance
    )
    accumulate_tile = make_dense_tile(METRIC_OPS["sqeuclidean"].accumulate, TILE_ROWS, POINT_LANES)

    @inline
    def find_two_nearest(row: int, workspace: LloydWorkspace) -> tuple[Number, Number, Number]:
        """Store the scores of the panel at `row`. Return the best, their centers, and the next best."""
        panels, points, n_features = workspace.panels, workspace.center_points, workspace.panels.shape[1]
        best = second = splat(np.inf, np.float32, POINT_LANES)
        labels, starts = splat(0, np.int32, POINT_LANES), workspace.tile_starts
        for first in range(0, len(points), TILE_ROWS):
            scores = accumulate_tile(
                panels, row * n_features, points, starts, first * n_features, n_features, 2.0, None
            )
            for c in range(TILE_ROWS):
                store_vector(workspace.scores, (first + c) * POINT_LANES, scores[c])
                labels = select(scores[c] < best, first + c, labels)
                best, second = min(scores[c], best), min(max(scores[c], best), second)
        return best, labels, second

    @inline
    def assign_rows(problems: Problems, b: int, centers: Array, workspace: LloydWorkspace) -> None:
        for j in range(len(centers)):
            if workspace.is_stale[j]:
                batch.store_center_point(problems, b, centers, j, is_cosine, workspace.center_points)
                workspace.is_stale[j] = False
        for row in range(0, problems.n_rows, POINT_LANES):
            best, labels, second = find_two_nearest(row, workspace)
            store_vector(workspace.labels, row, labels)
            abs_errors = load_vector(workspace.abs_errors, row, POINT_LANES)
            limits = compute_candidate_threshold(math.sqrt(best), problems.error_bound.rel_factor, abs_errors)
            ambiguous_mask = ballot(second <= limits * limits) & (
                (1 << min(POINT_LANES, problems.n_rows - row)) - 1
            )
            store_vector(workspace.limits, 0, limits * limits)
            while ambiguous_mask:
                lane, min_distance = find_lowest_bit(ambiguous_mask), math.inf
                ambiguous_mask &= ambiguous_mask - 1
                for j in range(len(centers)):
                    if get_item(workspace.scores, j * POINT_LANES + lane) <= get_item(workspace.limits, lane):
                        distance = exact_distance(
                            problems.X, b * problems.n_rows + row + lane, centers, j, 2.0
                        )
                        if distance < min_distance:
                            min_distance, workspace.labels[row + lane] = distance, j

    @inline
    def move_rows(problems: Problems, b: int, workspace: LloydWorkspace) -> None:
        limbs = problems.units[b], problems.rounding_constants[b]
        terms = SumTerms(problems.X, problems.weights, problems.squares, limbs[0], limbs[1])
        labels, counted = workspace.labels, workspace.counted_labels
        for first in range(0, problems.n_rows, POINT_LANES):
            changed = ballot(
                load_vector(labels, first, POINT_LANES) != load_vector(counted, first, POINT_LANES)
            )
            changed &= (1 << min(POINT_LANES, problems.n_rows - first)) - 1
            while changed:
                row = first + find_lowest_bit(changed)
                changed &= changed - 1
                move_row(terms, b * problems.n_rows + row, counted[row], labels[row], workspace.sums[0])
                workspace.is_stale[labels[row]] = workspace.is_stale[max(counted[row], 0)] = True
                counted[row] = labels[row]

    @inline
    def relocate_rows(problems: Problems, b: int, centers: Array, workspace: LloydWorkspace) -> bool:
        """Relabel one of the farthest rows to each empty cluster. Return whether any label changed."""
        costs, has_changed = workspace.costs, False
        for j in range(len(centers)):
            if add_limbs(workspace.sums, j, centers.shape[1]) != 0.0:
                continue
            farthest = 0
            for row in range(len(costs)):
                if not has_changed:
                    costs[row] = compute_cost(
                        problems, b * problems.n_rows + row, centers, workspace.labels[row]
                    )
                farthest = select(costs[row] > costs[farthest], row, farthest)
            if costs[farthest] == 0.0:
                break
            workspace.labels[farthest], costs[farthest], has_changed = j, 0.0, True
        return has_changed

    def run_lloyd(
        start: int,
        stop: int,
        problems: Problems,
        max_iter: int,
        tolerances: Array,
        all_centers: Array,
        all_labels: Array,
        workspace: LloydWorkspace,
    ) -> None:
        """Update `all_centers` of problems `start` to `stop` in place, and fill their `all_labels`."""
        previous, sums, stats = workspace.previous, workspace.sums, workspace.stats
        for b in range(start, stop):
            _reset_workspace(problems, b, workspace)
            centers, shift = all_centers[b], math.inf
            for iteration in range(max_iter + 1):
                assign_rows(problems, b, centers, workspace)
                if iteration == max_iter or shift <= tolerances[b]:
                    break
                for attempt in range(2):
                    move_rows(problems, b, workspace)
                    if attempt == 1 or not relocate_rows(problems, b, centers, workspace):
                        break
                shift = 0.0
                for j in range(len(centers)):
                    if workspace.is_stale[j]:
                        for index in range(j * centers.shape[1], (j + 1) * centers.shape[1]):
                            set_item(previous, index, get_item(centers, index))
                        update_center(j, sums, problems.units[b], is_cosine, previous, centers, stats)
                        shift += stats[0, j]
            for row in range(problems.n_rows):
                all_labels[b, row] = workspace.labels[row]

    return kernel(run_lloyd)
