"""DIANA's distances from one row to a leaf of rows.

Diameters and nearest rows determine the tree, so these are the exact distances, one row per lane. Minkowski
and haversine use vectorized powers and sines, and the scalar formula where those lose accuracy.

`DianaState.points` holds the rows in float64. For cosine and correlation they are centered, and the last
column is the squared norm. For haversine, the third column is the cosine of the latitude.
"""

import math
from collections.abc import Callable

import numpy as np

from gpuclust_kernels.common.packed_rows import get_panel_offset
from gpuclust_kernels.diana.state import DianaState, fill_lanes, get_metric_id
from gpuclust_kernels.distances.exact import (
    add_exact_product,
    add_exact_square,
    compute_cosine_from_dot,
    compute_haversine,
    compute_minkowski,
)
from gpuclust_kernels.distances.metric_ops import (
    RATIO_ACCUMULATORS,
    add_abs_diff,
    add_gower_bound,
    add_mismatch,
    add_power,
    chord_to_angle,
    divide_sums,
    keep_max_abs_diff,
    take_pth_root,
)
from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    find_lowest_bit,
    gather_lanes,
    get_thread_mask,
    is_in_mask,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Number, as_double, fma, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.runtime.rounding import round_to_multiple

EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, HAMMING, ANGULAR, MINKOWSKI, HAVERSINE, PRECOMPUTED = range(9)
GOWER = PRECOMPUTED + 1
STORED = GOWER + 1  # precomputed, as a symmetric matrix with a zero diagonal and fewer than 2**31 entries
METRIC_IDS = {
    "euclidean": EUCLIDEAN,
    "sqeuclidean": SQEUCLIDEAN,
    "manhattan": MANHATTAN,
    "chebyshev": CHEBYSHEV,
    "hamming": HAMMING,
    "cosine": ANGULAR,
    "correlation": ANGULAR,
    "minkowski": MINKOWSKI,
    "haversine": HAVERSINE,
    "precomputed": PRECOMPUTED,
    "gower": GOWER,
}

ROUNDING_CONSTANT = 1.5 * 2.0**52  # adding and subtracting it rounds to an integer
PI_TAIL = math.sin(math.pi)  # pi minus its float64 value
SINE_TERMS = 10  # Taylor terms after the first; at pi / 2, the next term is 1e-18


def _make_column_loop(accumulate: Callable[..., Number]) -> Callable[..., Lanes]:
    @portable
    def accumulate_columns(panels: Number, leaf_offset: int, row_offset: int, n_dims: int, p: float) -> Lanes:
        total, offset = fill_lanes(0.0), 0
        while offset < n_dims * LANES:
            total = accumulate(
                total,
                load_lanes(panels, leaf_offset + offset),
                fill_lanes(panels[np.uint64(row_offset + offset)]),
                p,
            )
            offset += LANES
        return total

    return accumulate_columns


# The accumulator of each metric whose distances are `finalize_distances` of one loop over the dimensions.
ACCUMULATORS = {
    EUCLIDEAN: add_exact_square,
    SQEUCLIDEAN: add_exact_square,
    MANHATTAN: add_abs_diff,
    CHEBYSHEV: keep_max_abs_diff,
    HAMMING: add_mismatch,
    ANGULAR: add_exact_product,
    GOWER: add_gower_bound,  # the panel tile replaces it by the exact ratio
}
_sum_squares = _make_column_loop(add_exact_square)
_sum_products = _make_column_loop(add_exact_product)
_sum_abs_diffs = _make_column_loop(add_abs_diff)
_find_max_abs_diff = _make_column_loop(keep_max_abs_diff)
_count_mismatches = _make_column_loop(add_mismatch)
_sum_powers = _make_column_loop(add_power)
_sum_gower_terms, _count_shared_columns = map(_make_column_loop, RATIO_ACCUMULATORS)


@portable
def _compute_squared_sine(angles: Lanes) -> Lanes:
    """For angles within 2 pi of 0. The result is even in the angle, and accurate to a few ulps."""
    priorities = round_to_multiple(multiply_unfused(angles, fill_lanes(1 / math.pi)), ROUNDING_CONSTANT)
    remainder = angles - priorities * math.pi - priorities * PI_TAIL
    squares, series = remainder * remainder, fill_lanes(1.0)
    for term in range(SINE_TERMS, 0, -1):
        series = fma(squares * (-1.0 / (2 * term * (2 * term + 1))), series, fill_lanes(1.0))
    return squares * (series * series)


@portable
def _compute_squared_chords(panels: Number, leaf_offset: int, row_offset: Number) -> Lanes:
    """Use the haversine formula: points on the sphere would round short chords and break a grid's ties."""
    lat_diff = load_lanes(panels, leaf_offset) - panels[np.uint64(row_offset)]
    lon_diff = load_lanes(panels, leaf_offset + LANES) - panels[np.uint64(row_offset + LANES)]
    cos_product = load_lanes(panels, leaf_offset + 2 * LANES) * panels[np.uint64(row_offset + 2 * LANES)]
    return max(
        fma(cos_product, _compute_squared_sine(lon_diff * 0.5), _compute_squared_sine(lat_diff * 0.5)) * 4.0,
        0.0,
    )


@portable
def _compute_scalar_distance(state: DianaState, i: int, j: int) -> Number:
    if i == j:
        return np.float64(0)
    if get_metric_id(state.metric) == PRECOMPUTED:
        return np.float64(state.precomputed[np.uint64(state.row_offsets[np.uint64(min(i, j))] + max(i, j))])
    if get_metric_id(state.metric) == MINKOWSKI:
        return compute_minkowski(state.points, i, state.points, j, state.p)
    return compute_haversine(state.points, i, state.points, j, state.p)


@portable
def count_accumulated_dims(state: DianaState) -> int:
    return state.points.shape[1] - (1 if get_metric_id(state.metric) == ANGULAR else 0)


@portable
def finalize_distances(state: DianaState, scores: Lanes, position: int, leaf: int) -> Lanes:
    """Convert the totals of the metric's entry in ACCUMULATORS to distances."""
    panels, n_dims, metric = state.packed_rows.panels, state.points.shape[1], get_metric_id(state.metric)
    if metric == EUCLIDEAN:
        return math.sqrt(scores)
    if metric == HAMMING:
        return scores / np.float64(n_dims)
    if metric == ANGULAR:
        lengths = load_lanes(panels, ((leaf + 1) * n_dims - 1) * LANES)
        return compute_cosine_from_dot(
            scores, lengths * panels[get_panel_offset(position, n_dims - 1, n_dims)]
        )
    return scores


@portable
def compute_leaf_distances(state: DianaState, position: int, leaf: int, mask: int) -> Lanes:
    """Return the distances from the row at `position` to a leaf. Only lanes in `mask` are valid."""
    panels, n_dims, p = state.packed_rows.panels, state.points.shape[1], state.p
    metric = get_metric_id(state.metric)
    leaf_offset, row_offset = leaf * n_dims * LANES, np.int64(get_panel_offset(position, 0, n_dims))
    if metric <= ANGULAR:
        if metric <= SQEUCLIDEAN:
            totals = _sum_squares(panels, leaf_offset, row_offset, n_dims, p)
        elif metric == MANHATTAN:
            totals = _sum_abs_diffs(panels, leaf_offset, row_offset, n_dims, p)
        elif metric == CHEBYSHEV:
            totals = _find_max_abs_diff(panels, leaf_offset, row_offset, n_dims, p)
        elif metric == HAMMING:
            totals = _count_mismatches(panels, leaf_offset, row_offset, n_dims, p)
        else:
            totals = _sum_products(panels, leaf_offset, row_offset, count_accumulated_dims(state), p)
        return finalize_distances(state, totals, position, leaf)
    if metric == STORED:
        members = state.packed_rows.members
        row_start = np.int32(members[np.uint64(position)] * state.n_rows)
        return as_double(gather_lanes(state.precomputed, load_lanes(members, leaf * LANES) + row_start))
    if metric == GOWER:
        return divide_sums(
            _sum_gower_terms(panels, leaf_offset, row_offset, n_dims, p),
            _count_shared_columns(panels, leaf_offset, row_offset, n_dims, p),
        )
    scores = pair_distances = fill_lanes(-1.0)
    if metric == MINKOWSKI:
        scores = _sum_powers(panels, leaf_offset, row_offset, n_dims, p)
        pair_distances = take_pth_root(scores, p)
    elif metric == HAVERSINE:
        scores = _compute_squared_chords(panels, leaf_offset, row_offset)
        pair_distances = chord_to_angle(scores, p)
    inexact_mask = get_thread_mask(
        mask & ~(ballot(scores > state.min_score) & ballot(scores < state.max_score))
    )
    row: Number = np.int64(state.packed_rows.members[np.uint64(position)])
    while inexact_mask != 0:
        other: Number = np.int64(
            state.packed_rows.members[np.uint64(leaf * LANES + find_lowest_bit(inexact_mask))]
        )
        pair_distances = select(
            is_in_mask(inexact_mask & -inexact_mask),
            fill_lanes(_compute_scalar_distance(state, row, other)),
            pair_distances,
        )
        inexact_mask &= inexact_mask - 1
    return pair_distances
