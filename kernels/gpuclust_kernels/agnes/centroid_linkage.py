"""Clusters as weighted centroids, for Ward, centroid and median linkage. Distances are squared heights.

A centroid is stored as one of its rows plus an offset, so its rounding error is relative to the cluster's
extent and not to its distance from the origin.

The BVH's rounded copy of a centroid ``x`` has an error relative to its norm, which hides the distances among
rows such as (1, 1e-100) and (1, 1e-90). For such *multiscale* data the BVH holds the nearest float64 to each
coordinate, and a second bound applies. Rounding moves a coordinate of another centroid by no more than its
distance to the query's rounded coordinate. So rounded centroids are at most ``2 (D + e)`` apart, where ``D``
is their true distance and ``e`` is the query's own error, which is at most the offset in each coordinate.

A third bound is tight. A score below the squared spacing of floats at the query's *large* coordinates gets
nothing from those, so only the rounding of its other coordinates matters.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.agnes.clusters import (
    WARD,
    Clusters,
    MergeStrategy,
    compute_merge_fraction,
    make_team_traversal,
    select_nearer,
    store_cluster_result,
)
from gpuclust_kernels.agnes.common import SLACK, get_lane_bit, get_max_key
from gpuclust_kernels.agnes.search import (
    SearchPolicy,
    count_one_point,
    get_infinite_radius,
    get_no_next_point,
    keep_scores,
)
from gpuclust_kernels.agnes.teams import get_team_rank
from gpuclust_kernels.agnes.wide_bvh import LANE_BITS, WideBVH, expand_boxes, hide_empty_groups
from gpuclust_kernels.distances.metric_ops import add_square
from gpuclust_kernels.runtime.lanes import LANES, Lanes, load_lanes
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable

MULTISCALE_SCORE_FACTOR = 0.2  # 1 / 2**2, with a margin for the rounding of exact distances
MIN_LARGE_FRACTION = 2.0**-20  # of a centroid's largest coordinate
MIN_RELATIVE_SPACING = 2.0**-55  # below the distance from a float64 to either neighbor


class CentroidState(NamedTuple):
    bvh: WideBVH
    clusters: Clusters
    anchors: Array  # (slots, n_dims): an input row
    offsets: Array  # (slots, depth)
    inverse_weights: Array  # per entry: `total_weight` over its least weight for Ward, otherwise 1
    origin: Array  # of the BVH's coordinates
    total_weight: float  # for Ward, otherwise 1
    min_abs_error: float
    abs_error_per_norm: float
    max_abs_error: float  # relative to the norm, for any centroid; read only for multiscale data
    fine_bounds: Array  # for multiscale data, (slots, 2): the largest score of the third bound, and its error


@portable
def compute_centroid_difference(state: Any, i: int, j: int, column: int) -> float:
    """One coordinate of centroid `i` minus centroid `j`. `state` has `anchors` and `offsets`."""
    a, b, index = np.uint64(i), np.uint64(j), np.uint64(column)
    return (np.float64(state.anchors[a, index]) - np.float64(state.anchors[b, index])) + (
        state.offsets[a, index] - state.offsets[b, index]
    )


@portable
def _refine_candidate(
    state: CentroidState, query: int, other: int, distance: float, nearest: int
) -> tuple[float, int, int]:
    clusters, sq_distance = state.clusters, 0.0
    for column in range(state.bvh.n_dims):
        difference = compute_centroid_difference(state, query, other, column)
        sq_distance += multiply_unfused(difference, difference)
    if clusters.linkage == WARD:
        query_weight, other_weight = clusters.weights[np.uint64(query)], clusters.weights[np.uint64(other)]
        sq_distance = multiply_unfused(
            sq_distance, 2.0 * (query_weight * other_weight) / (query_weight + other_weight)
        )
    distance, nearest = select_nearer(clusters, query, other, sq_distance, distance, nearest)
    return distance, nearest, get_lane_bit(other)


@cache
def make_centroid_policy(dtype: type, is_multiscale: bool) -> SearchPolicy:
    max_key = get_max_key(dtype)

    @portable
    def compute_keys(state: CentroidState, query: int, scores: Lanes, group: int) -> Lanes:
        """Ward's distance is ``2 * total_weight * score`` over the sum of the inverse weights."""
        abs_error = state.bvh.abs_errors[np.uint64(query)] * state.bvh.rel_factor
        inverse_weights = (
            load_lanes(state.inverse_weights, group * LANES) + state.inverse_weights[np.uint64(query)]
        )
        error_term = dtype(1 + SLACK) * abs_error * abs_error
        if is_multiscale:
            max_error = dtype(state.max_abs_error) * state.bvh.rel_factor
            coarse_keys = max(
                scores * dtype(MULTISCALE_SCORE_FACTOR) - error_term,
                scores - dtype(1 + SLACK) * max_error * max_error,
            )
            is_fine = scores < state.fine_bounds[np.uint64(query), 0]
            fine_keys = max(scores - state.fine_bounds[np.uint64(query), 1], coarse_keys)
            return select(is_fine, fine_keys, coarse_keys) / inverse_weights
        return (scores - error_term) / inverse_weights

    @portable
    def compute_key_limit(state: CentroidState, query: int, distance: float) -> float:
        rel_factor = np.float64(state.bvh.rel_factor)
        return dtype(
            min(distance * (rel_factor * rel_factor * (0.5 + 0.5 / SLACK) / state.total_weight), max_key)
        )

    return SearchPolicy(
        add_square,
        dtype,
        get_infinite_radius,
        count_one_point,
        get_no_next_point,
        keep_scores,
        compute_keys,
        compute_key_limit,
        _refine_candidate,
        store_cluster_result,
    )


@portable
def store_fine_bounds(slot: int, state: CentroidState) -> None:
    """One item is a slot of multiscale data. Compute its `fine_bounds` from its row of the BVH."""
    rows, start, largest = state.bvh.rows, slot * state.bvh.n_dims, 0.0
    for column in range(state.bvh.n_dims):
        largest = max(largest, abs(rows[np.uint64(start + column)]))
    least_large, small_sum = largest, 0.0
    for column in range(state.bvh.n_dims):
        magnitude = abs(rows[np.uint64(start + column)])
        if magnitude >= MIN_LARGE_FRACTION * largest:
            least_large = min(least_large, magnitude)
        else:
            small_sum += magnitude
    spacing = least_large * MIN_RELATIVE_SPACING
    abs_error = (state.min_abs_error + small_sum * state.abs_error_per_norm) * state.bvh.rel_factor
    state.fine_bounds[np.uint64(slot), 0] = spacing * spacing
    state.fine_bounds[np.uint64(slot), 1] = (1 + SLACK) * abs_error * abs_error


@cache
def make_center_join(is_multiscale: bool) -> Callable[..., None]:
    @portable
    def join_centers(state: CentroidState, kept: int, removed: int) -> None:
        """Move the centroid of slot `kept`, including its copies in the BVH. The caller updates the boxes."""
        bvh, clusters, slot, sq_norm = state.bvh, state.clusters, np.uint64(kept), 0.0
        fraction = compute_merge_fraction(clusters, kept, removed)
        panel = (kept >> LANE_BITS) * bvh.n_dims * LANES + (kept & (LANES - 1))
        for column in range(bvh.n_dims):
            index = np.uint64(column)
            offset = state.offsets[slot, index] + multiply_unfused(
                compute_centroid_difference(state, removed, kept, column), fraction
            )
            value = (np.float64(state.anchors[slot, index]) - state.origin[index]) + offset
            state.offsets[slot, index] = offset
            bvh.rows[np.uint64(kept * bvh.n_dims + column)] = value
            bvh.panels[np.uint64(panel + column * LANES)] = value
            magnitude = min(abs(value), abs(offset) / state.abs_error_per_norm) if is_multiscale else value
            sq_norm += magnitude * magnitude
        bvh.abs_errors[slot] = state.min_abs_error + math.sqrt(sq_norm) * state.abs_error_per_norm
        bvh.present[np.uint64(removed)] = 0
        if is_multiscale:
            store_fine_bounds(kept, state)
        if clusters.linkage == WARD:
            state.inverse_weights[slot] = state.total_weight / (
                clusters.weights[slot] + clusters.weights[np.uint64(removed)]
            )

    return join_centers


@cache
def make_centroid_strategy(
    policy: SearchPolicy, join_centers: Callable[..., None], is_multiscale: bool
) -> MergeStrategy:
    @portable
    def join_and_expand(state: CentroidState, kept: int, removed: int, clock: int) -> None:
        if get_team_rank() == 0:
            join_centers(state, kept, removed)
            expand_boxes(state.bvh, kept)
            if is_multiscale:  # every later query is close to the leaves that the smaller scales have emptied
                hide_empty_groups(state.bvh, removed)

    return MergeStrategy(join_and_expand, make_team_traversal(policy))
