"""Greedy k-means++ as a state machine, for rows whose float32 panels stay in cache. One item is a chunk.

A round scores its candidates in float32, which bounds their gains. Usually one candidate's lower bound is
above the others' upper bounds, and only its costs are computed exactly. Otherwise exact gains decide.

In the units of the scores, let ``c`` be a row's cost to its closest seed. A score above
``limit = ((sqrt(c) + abs_error) * rel_factor)**2`` belongs to a candidate that is no closer. Any other is
within ``error = (sqrt(limit) * rel_factor + abs_error)**2 - limit`` of that candidate's cost.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.cpu_panels import PanelFormat, Panels
from gpuclust_kernels.distances.cpu_tile import make_dense_tile
from gpuclust_kernels.distances.exact import add_exact_product, add_exact_square, compute_cosine_from_dot
from gpuclust_kernels.distances.metric_ops import add_square
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.kmeans.seeding import (
    compute_gain_rounding_constant,
    compute_rounded_gain,
    sample_row,
    sum_chunk_potential,
    sum_in_order,
)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    gather_vector,
    get_item,
    load_columns,
    load_partial,
    load_vector,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit, lane_sum, splat
from gpuclust_kernels.runtime.lanes import shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select
from gpuclust_kernels.runtime.state_machine import FIRST_USER_SLOT, STEP, set_next_step

LANES = PanelFormat(np.float32).lanes
EXACT_LANES = 8  # rows whose exact costs are computed together
# Entries of `control`, after those of every state machine. CONTENDERS has a bit for each candidate.
SEED_COUNT, MAX_SEED_COUNT, CONTENDERS, CONTROL_SIZE = range(FIRST_USER_SLOT, FIRST_USER_SLOT + 4)
START, SCORE, COMPARE, ADD, PAUSED = range(5)
COST, LIMIT, ERROR, WEIGHT = range(4)
# Of `limit`: covers the rounding of `error`, and of a chunk's float32 sums of at most 40 terms in any lane.
SUM_REL_ERROR = 2.0**-18
SCORE_NS, EXACT_NS = 0.04, 0.5  # per value, for load balancing


class SeedingArrays(NamedTuple):
    X: Array
    weights: Array  # this and the next: per row, or one for all
    squares: Array
    panels: Panels
    error_bound: ErrorBound
    uniforms: Array  # (n_clusters - 1, n_candidates)
    seeds: Array
    chunk_size: int  # a multiple of LANES
    closest: Array
    totals: Array  # the potential of each chunk
    row_terms: Array  # float32, (n_panels, 4, LANES): COST, LIMIT, ERROR and WEIGHT. Padding has weight 0
    candidates: Array  # row indices
    points: Array  # (n_slots, n_features): those of the candidates, padded to whole tiles
    point_starts: Array  # the offset of each point within a tile
    lane_sums: Array  # float32, (n_chunks, 2 * n_slots * LANES): `gains` before the lanes are summed
    marks: Array  # (n_panels, n_slots): the mask of rows whose score is within their limit
    gains: Array  # (n_chunks, n_slots, 2): an estimate and its error, or the exact gain
    row_lists: Array  # (n_chunks, 2, chunk_size + EXACT_LANES): row indices, and their offsets in `X`
    underflow_error: float  # bounds that of a row's float32 weight and term
    rounding_constant: Array  # (1,)


def choose_tile_height(n_candidates: int) -> int:
    """Return the height that needs less padding. A lower tile than 4 is no faster, because of its latency."""
    return 6 if -n_candidates % 6 < -n_candidates % 4 else 4


@inline
def _get_panel_range(chunk: int, arrays: SeedingArrays) -> tuple[int, int]:
    panel_count = arrays.chunk_size // LANES
    return chunk * panel_count, min((chunk + 1) * panel_count, len(arrays.marks))


@inline
def _load_row_terms(arrays: SeedingArrays, panel: int, index: int) -> Number:
    return load_vector(arrays.row_terms, (4 * panel + index) * LANES, LANES)


@inline
def _update_row_terms(panel: int, cost_scale: float, arrays: SeedingArrays) -> None:
    first, (rel_factor, common_error) = panel * LANES, arrays.error_bound
    closest = load_partial(arrays.closest, first, len(arrays.X) - first, LANES, 0)
    costs = cast_vector(closest * cost_scale, np.float32)
    abs_errors = splat(common_error, np.float32, LANES)
    if arrays.panels.stats.size > 0:
        abs_errors = abs_errors + load_vector(arrays.panels.stats, first, LANES)
    roots = (math.sqrt(costs) + abs_errors) * rel_factor
    uppers = roots * rel_factor + abs_errors
    errors = uppers * uppers - roots * roots * (1 - SUM_REL_ERROR)
    store_vector(arrays.row_terms, (4 * panel + COST) * LANES, costs)
    store_vector(arrays.row_terms, (4 * panel + LIMIT) * LANES, roots * roots)
    store_vector(
        arrays.row_terms, (4 * panel + ERROR) * LANES, errors * _load_row_terms(arrays, panel, WEIGHT)
    )


@inline
def _list_marked_rows(chunk: int, slot: int, arrays: SeedingArrays) -> int:
    """Fill the chunk's `row_lists`, padded with row 0 to whole vectors. Return the number of rows."""
    lists, count, (start, stop) = arrays.row_lists, 0, _get_panel_range(chunk, arrays)
    offset = chunk * 2 * lists.shape[2]
    for panel in range(start, stop):
        mask = get_item(arrays.marks, panel * arrays.marks.shape[1] + slot)
        mask &= (1 << min(LANES, len(arrays.X) - panel * LANES)) - 1
        while mask:
            i = panel * LANES + find_lowest_bit(mask)
            set_item(lists, offset + count, i)
            set_item(lists, offset + lists.shape[2] + count, i * arrays.X.shape[1])
            mask, count = mask & (mask - 1), count + 1
    store_vector(lists, offset + count, splat(0, np.int64, EXACT_LANES))
    store_vector(lists, offset + lists.shape[2] + count, splat(0, np.int64, EXACT_LANES))
    return count


@inline
def _draw_candidates(round_index: int, total: float, arrays: SeedingArrays) -> None:
    n_features, words = arrays.X.shape[1], arrays.panels.words
    for slot in range(len(arrays.candidates)):
        uniform = arrays.uniforms[round_index, slot]
        i = sample_row(arrays.closest, arrays.weights, arrays.totals, arrays.chunk_size, total, uniform)
        arrays.candidates[slot], offset = i, (i & -LANES) * n_features + (i & (LANES - 1))
        for column in range(n_features):
            set_item(arrays.points, slot * n_features + column, get_item(words, offset + column * LANES))
    arrays.rounding_constant[0] = compute_gain_rounding_constant(total)


@inline
def _sum_gains(gains: Array, slot: int, index: int) -> float:
    total = 0.0
    for chunk in range(len(gains)):
        total += get_item(gains, (chunk * gains.shape[1] + slot) * 2 + index)
    return total


@inline
def _find_contenders(arrays: SeedingArrays) -> int:
    """Return the mask of the candidates that may have the highest exact gain.

    The slack covers the pre-rounding of the exact terms, and underflow.
    """
    gains, total = arrays.gains, sum_in_order(arrays.totals, 0, len(arrays.totals))
    max_lower, mask = -math.inf, 0
    for slot in range(len(arrays.candidates)):
        max_lower = max(max_lower, _sum_gains(gains, slot, 0) - _sum_gains(gains, slot, 1))
    slack = len(arrays.X) * (total * 2.0**-47 + arrays.underflow_error)
    for slot in range(len(arrays.candidates)):
        mask |= select(
            _sum_gains(gains, slot, 0) + _sum_gains(gains, slot, 1) + slack < max_lower, 0, 1 << slot
        )
    return mask


@inline
def plan_step(control: Array, arrays: SeedingArrays) -> None:
    """Halts after MAX_SEED_COUNT seeds, or once the potential is 0. It can resume from the first."""
    step, contenders, n_features = control[STEP], control[CONTENDERS], arrays.X.shape[1]
    if (step == ADD) | (step == PAUSED):
        total = sum_in_order(arrays.totals, 0, len(arrays.totals))
        if total == 0.0 or control[SEED_COUNT] >= control[MAX_SEED_COUNT]:
            set_next_step(control, PAUSED, 0, 0)
            return
        _draw_candidates(control[SEED_COUNT] - 1, total, arrays)
        row_ns = len(arrays.points) * (n_features + 4) * SCORE_NS
        set_next_step(control, SCORE, len(arrays.totals), int(arrays.chunk_size * row_ns))
        return
    if step == SCORE:
        contenders = _find_contenders(arrays)
    elif step == COMPARE:
        best = find_lowest_bit(contenders)
        for slot in range(best, len(arrays.candidates)):
            if (contenders >> slot) & 1 != 0 and _sum_gains(arrays.gains, slot, 0) > _sum_gains(
                arrays.gains, best, 0
            ):
                best = slot
        contenders = 1 << best
    control[CONTENDERS], step = contenders, select(contenders & (contenders - 1) != 0, COMPARE, ADD)
    row_ns = 2 + n_features * EXACT_NS / (control[SEED_COUNT] + 1)
    set_next_step(control, step, len(arrays.totals), int(arrays.chunk_size * row_ns))
    if step == ADD:
        arrays.seeds[control[SEED_COUNT]] = arrays.candidates[find_lowest_bit(contenders)]
        control[SEED_COUNT] += 1


@cache
def make_item_runner(is_cosine: bool, tile_height: int) -> Callable[..., None]:
    accumulate = add_exact_product if is_cosine else add_exact_square
    accumulate_tile = make_dense_tile(add_square, tile_height, LANES)
    cost_scale = 2.0 if is_cosine else 1.0  # converts a cost to a squared distance of points

    @inline
    def score_chunk(chunk: int, arrays: SeedingArrays) -> None:
        """Set the chunk's `marks`, and the estimates and errors of its gains."""
        (n_slots, n_features), (start, stop) = arrays.points.shape, _get_panel_range(chunk, arrays)
        zeros, sums = splat(0, np.float32, LANES), arrays.lane_sums[chunk]
        for offset in range(0, 2 * n_slots * LANES, LANES):
            store_vector(sums, offset, zeros)
        for panel in range(start, stop):
            for first in range(0, n_slots, tile_height):
                args = arrays.points, arrays.point_starts, first * n_features, n_features, 2.0, None
                scores = accumulate_tile(arrays.panels.words, panel * LANES * n_features, *args)
                costs, limits = _load_row_terms(arrays, panel, COST), _load_row_terms(arrays, panel, LIMIT)
                errors, weights = (
                    _load_row_terms(arrays, panel, ERROR),
                    _load_row_terms(arrays, panel, WEIGHT),
                )
                for r in range(tile_height):
                    is_marked, offset = scores[r] <= limits, 2 * (first + r) * LANES
                    set_item(arrays.marks, panel * n_slots + first + r, ballot(is_marked))
                    gains = fma(max(costs - scores[r], zeros), weights, load_vector(sums, offset, LANES))
                    store_vector(sums, offset, gains)
                    gain_errors = load_vector(sums, offset + LANES, LANES) + select(is_marked, errors, zeros)
                    store_vector(sums, offset + LANES, gain_errors)
        for index in range(2 * n_slots):
            set_item(
                arrays.gains, chunk * 2 * n_slots + index, lane_sum(load_vector(sums, index * LANES, LANES))
            )

    @inline
    def compute_exact_costs(arrays: SeedingArrays, rows: Array, starts: Array, j: int) -> Number:
        """Return the costs to row `j` of the first EXACT_LANES `rows`, which are at the offsets `starts`."""
        X, n_features, totals = arrays.X, arrays.X.shape[1], splat(0, np.float64, EXACT_LANES)
        tail_start = n_features - n_features % TRANSPOSE_WIDTH
        for column in range(0, tail_start, TRANSPOSE_WIDTH):
            columns = load_columns(X, starts, column, EXACT_LANES)
            for c in range(TRANSPOSE_WIDTH):
                value = np.float64(get_item(X, j * n_features + column + c))
                totals = accumulate(totals, cast_vector(columns[c], np.float64), value, 2.0)
        for column in range(tail_start, n_features):
            values = cast_vector(gather_vector(X, starts, column, EXACT_LANES), np.float64)
            totals = accumulate(totals, values, np.float64(get_item(X, j * n_features + column)), 2.0)
        if is_cosine:
            squares = gather_vector(arrays.squares, rows, 0, EXACT_LANES) * get_item(arrays.squares, j)
            return compute_cosine_from_dot(totals, squares)
        return totals

    @inline
    def refine_chunk(chunk: int, slot: int, is_seed: bool, arrays: SeedingArrays) -> bool:
        """Lower the costs of the marked rows if `is_seed`, or else set the exact gain. Return if any is."""
        count, gain, lists = _list_marked_rows(chunk, slot, arrays), 0.0, arrays.row_lists
        for first in range(0, count, EXACT_LANES):
            rows = lists[chunk, 0, first:]
            costs = compute_exact_costs(arrays, rows, lists[chunk, 1, first:], arrays.candidates[slot])
            for lane in range(min(EXACT_LANES, count - first)):
                i = get_item(rows, lane)
                old_cost = get_item(arrays.closest, i)
                cost = min(shuffle(costs, lane), old_cost)
                if is_seed:
                    set_item(arrays.closest, i, cost)
                else:
                    weight = get_row_value(arrays.weights, i)
                    gain += compute_rounded_gain(old_cost - cost, weight, arrays.rounding_constant[0])
        arrays.gains[chunk, slot, 0] = gain
        return count > 0

    @inline
    def run_item(chunk: int, control: Array, arrays: SeedingArrays) -> None:
        if control[STEP] == SCORE:
            score_chunk(chunk, arrays)
            return
        contenders, is_seed = control[CONTENDERS], control[STEP] == ADD
        while contenders:
            slot, contenders = find_lowest_bit(contenders), contenders & (contenders - 1)
            if refine_chunk(chunk, slot, is_seed, arrays) and is_seed:
                sum_chunk_potential(chunk, arrays.chunk_size, arrays.weights, arrays.closest, arrays.totals)
                start, stop = _get_panel_range(chunk, arrays)
                for panel in range(start, stop):
                    if get_item(arrays.marks, panel * arrays.marks.shape[1] + slot) != 0:
                        _update_row_terms(panel, cost_scale, arrays)

    return run_item
