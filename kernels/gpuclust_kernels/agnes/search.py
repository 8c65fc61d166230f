"""Finds the nearest cluster of a query in a `WideBVH`, as defined by a `SearchPolicy`.

The policy turns reduced distances (scores) into *keys*, and the exact distance to the best candidate into a
key *limit*. Every candidate at least as near has a key within the limit, and is refined exactly. A traversal
takes one query down the tree. Where boxes prune little, a brute-force scan tests several queries against
every leaf on the dense tile.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE, get_lane_bit, load_int
from gpuclust_kernels.agnes.wide_bvh import LANE_BITS, get_present_mask, make_score_functions
from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    is_in_mask,
    lane_min,
    shuffle,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

# Cost is counted in steps: one dimension of one leaf in a traversal, about a nanosecond on a CPU.
TRAVERSAL_OVERHEAD_LEAVES = 8  # the cost of a traversal's box tests, in leaves
LEAF_OVERHEAD_DIMS = 8  # the fixed cost of a leaf, in dimensions
SearchState = Any  # a policy's own named tuple, which has a `bvh` field


@portable
def ignore_keys(state: SearchState, query: int, leaf: int, keys: Lanes) -> None:
    pass


class SearchPolicy(NamedTuple):
    """Callbacks that specialize the search.

    A query is a position. It has one or more *points*: the positions whose scores make up its keys.
    """

    accumulate: Callable[..., Any]
    dtype: type
    # (state, query): the largest relevant distance, or NONE to skip the query
    get_search_radius: Callable[..., float]
    count_points: Callable[..., int]  # (state, query)
    get_next_point: Callable[..., int]  # (state, point); the first point is `query`
    add_scores: Callable[..., Lanes]  # (state, total, scores, point)
    compute_keys: Callable[..., Lanes]  # (state, query, total, group): infinite for excluded entries
    compute_key_limit: Callable[..., float]  # (state, query, distance): finite
    # (state, query, position, distance, nearest): the new distance and nearest, and the mask of lanes covered
    refine_candidate: Callable[..., tuple[float, int, int]]
    store_result: Callable[..., None]  # (state, query, distance, nearest, a lower bound on all keys)
    # (state, query, leaf, keys): called for each leaf of a scan
    observe_keys: Callable[..., None] = ignore_keys


class RowTile(NamedTuple):
    """``score(bvh, starts, offset, leaf)`` scores the `height` rows at ``starts[offset:]`` against a leaf."""

    score: Callable[..., Any]
    height: int
    n_queries: int  # per work item of a scan; at most LANES


@portable
def count_one_point(state: SearchState, query: int) -> int:
    return 1


@portable
def get_no_next_point(state: SearchState, point: int) -> int:
    return NONE


@portable
def keep_scores(state: SearchState, total: Lanes, scores: Lanes, point: int) -> Lanes:
    return scores


@portable
def get_infinite_radius(state: SearchState, query: int) -> float:
    return math.inf


@cache
def make_lane_selector(dtype: type) -> Callable[..., int]:
    @portable
    def find_min_lane(keys: Lanes, lanes: int) -> int:
        if lanes & (lanes - 1) != 0:
            lanes &= ballot(keys == lane_min(select(is_in_mask(lanes), keys, dtype(math.inf))))
        return find_lowest_bit(lanes)

    return find_min_lane


@cache
def make_leaf_refiner(policy: SearchPolicy) -> Callable[..., tuple[float, int, float]]:
    find_min_lane = make_lane_selector(policy.dtype)
    refine_candidate = policy.refine_candidate
    compute_key_limit = policy.compute_key_limit

    @portable
    def refine_leaf(
        state: SearchState, query: int, leaf: int, keys: Lanes, distance: float, nearest: int, limit: float
    ) -> tuple[float, int, float]:
        """Refine the rows of `leaf` whose keys are within `limit`, in ascending order of key."""
        remaining = ballot(keys <= limit) & get_present_mask(state.bvh, leaf)
        remaining &= ~(get_lane_bit(query) if query >> LANE_BITS == leaf else 0)
        while remaining != 0:
            lane = find_min_lane(keys, remaining)
            distance, nearest, done_mask = refine_candidate(
                state, query, leaf * LANES + lane, distance, nearest
            )
            limit = compute_key_limit(state, query, distance)
            remaining &= ~(done_mask | get_lane_bit(lane)) & ballot(keys <= limit)
        return distance, nearest, limit

    return refine_leaf


def _make_key_function(policy: SearchPolicy, score: Callable[..., Lanes]) -> Callable[..., Lanes]:
    dtype, add_scores, compute_keys = policy.dtype, policy.add_scores, policy.compute_keys
    count_points, get_next_point = policy.count_points, policy.get_next_point

    @portable
    def compute_group_keys(state: SearchState, query: int, group: int) -> Lanes:
        total, point = broadcast(dtype(0)), query
        for _ in range(count_points(state, query)):
            total = add_scores(state, total, score(state.bvh, point, group), point)
            point = get_next_point(state, point)
        return compute_keys(state, query, total, group)

    return compute_group_keys


@cache
def make_key_functions(policy: SearchPolicy) -> tuple[Callable[..., Lanes], ...]:
    """Two functions ``(state, query, group)`` that compute the keys of a leaf and of a group of boxes."""
    return tuple(
        _make_key_function(policy, score) for score in make_score_functions(policy.accumulate, policy.dtype)
    )


@cache
def make_traversal(policy: SearchPolicy) -> Callable[..., tuple[float, int, float, int]]:
    dtype = policy.dtype
    compute_key_limit = policy.compute_key_limit
    refine_leaf = make_leaf_refiner(policy)
    find_min_lane = make_lane_selector(policy.dtype)
    compute_row_keys, compute_box_keys = make_key_functions(policy)

    @portable
    def traverse_tree(
        state: SearchState, query: int, distance: float, leaf_mask: int
    ) -> tuple[float, int, float, int]:
        """Search the leaf of `query`, and then the leaves in `leaf_mask` of each group, nearest box first.

        Return the distance, the nearest position, a lower bound on all keys, and the number of leaves
        visited. Each loop clears one bit of a mask per iteration.
        """
        bvh, home_leaf, infinity = state.bvh, query >> LANE_BITS, dtype(math.inf)
        bottom, middle, top, end = bvh.level_starts
        min_keys, n_visited = compute_row_keys(state, query, home_leaf), 1
        distance, nearest, limit = refine_leaf(
            state, query, home_leaf, min_keys, distance, NONE, compute_key_limit(state, query, distance)
        )
        for root in range(end - top):
            high_keys = compute_box_keys(state, query, top + root)
            high_mask = get_present_mask(bvh, top + root)
            while high_mask & ballot(high_keys <= limit) != 0:
                branch = root * LANES + find_min_lane(high_keys, high_mask & ballot(high_keys <= limit))
                high_mask ^= get_lane_bit(branch)
                mid_keys = compute_box_keys(state, query, middle + branch)
                mid_mask = get_present_mask(bvh, middle + branch)
                while mid_mask & ballot(mid_keys <= limit) != 0:
                    leaf_parent = branch * LANES + find_min_lane(
                        mid_keys, mid_mask & ballot(mid_keys <= limit)
                    )
                    mid_mask ^= get_lane_bit(leaf_parent)
                    low_keys = compute_box_keys(state, query, bottom + leaf_parent)
                    low_mask = get_present_mask(bvh, bottom + leaf_parent) & leaf_mask
                    low_mask &= ~(get_lane_bit(home_leaf) if home_leaf >> LANE_BITS == leaf_parent else 0)
                    near_mask = low_mask & ballot(low_keys <= limit)
                    while near_mask != 0:
                        leaf = leaf_parent * LANES + find_lowest_bit(near_mask)
                        keys = compute_row_keys(state, query, leaf)
                        low_mask = low_mask ^ get_lane_bit(leaf)
                        near_mask = near_mask & (near_mask - 1)
                        if ballot(keys <= limit) != 0:
                            distance, nearest, limit = refine_leaf(
                                state, query, leaf, keys, distance, nearest, limit
                            )
                            near_mask &= ballot(low_keys <= limit)
                        min_keys, n_visited = min(min_keys, keys), n_visited + 1
                    min_keys = min(min_keys, select(is_in_mask(low_mask), low_keys, infinity))
                min_keys = min(min_keys, select(is_in_mask(mid_mask), mid_keys, infinity))
            min_keys = min(min_keys, select(is_in_mask(high_mask), high_keys, infinity))
        return distance, nearest, lane_min(min_keys), n_visited

    return traverse_tree


@cache
def make_traversal_kernel(policy: SearchPolicy) -> Callable[..., None]:
    traverse_tree = make_traversal(policy)
    get_search_radius = policy.get_search_radius
    store_result = policy.store_result

    @portable
    def search_by_traversal(i: int, state: SearchState, queries: Array, n_visited: Array) -> None:
        """One item is an entry of `queries`. `n_visited` receives its number of leaves visited."""
        query, n_leaves = load_int(queries, i), 0
        distance = get_search_radius(state, query)
        if distance != NONE:
            distance, nearest, min_key, n_leaves = traverse_tree(state, query, distance, ALL_LANES)
            store_result(state, query, distance, nearest, min_key)
        n_visited[np.uint64(i)] = n_leaves

    return search_by_traversal


@cache
def make_scan_kernel(policy: SearchPolicy, tile: RowTile) -> Callable[..., None]:
    dtype, add_scores, compute_keys = policy.dtype, policy.add_scores, policy.compute_keys
    get_search_radius, compute_key_limit = policy.get_search_radius, policy.compute_key_limit
    store_result, observe_keys = policy.store_result, policy.observe_keys
    (score, height, n_queries), refine_leaf = tile, make_leaf_refiner(policy)

    @portable
    def search_by_scan(
        item: int, state: SearchState, queries: Array, ends: Array, points: Array, starts: Array
    ) -> None:
        """One item is `n_queries` entries of `queries`, tested against every leaf.

        Query i has ``points[ends[i]:ends[i + 1]]``. `starts` holds the offset of each point in ``bvh.rows``.
        """
        first_query, n_leaves = item * n_queries, state.bvh.level_starts[0]
        n_active = min(n_queries, queries.shape[0] - first_query)
        home_leaf = queries[np.uint64(first_query)] >> LANE_BITS
        distances = broadcast(0.0)
        nearest_lanes = broadcast(np.int64(NONE))
        limits = broadcast(dtype(-math.inf))
        for lane in range(n_active):
            query = load_int(queries, first_query + lane)
            distance = get_search_radius(state, query)
            distances = select(is_in_mask(1 << lane), distance, distances)
            if distance != NONE:
                limits = select(is_in_mask(1 << lane), compute_key_limit(state, query, distance), limits)
        for leaf_offset in range(n_leaves):
            leaf, lane, total = (home_leaf + leaf_offset) % n_leaves, 0, broadcast(dtype(0))
            for offset in range(
                ends[np.uint64(first_query)], ends[np.uint64(first_query + n_active)], height
            ):
                scores = score(state.bvh, starts, offset, leaf)
                for r in range(height):
                    total = add_scores(state, total, scores[r], load_int(points, offset + r))
                    if lane < n_active and offset + r + 1 == ends[np.uint64(first_query + lane + 1)]:
                        query, limit = load_int(queries, first_query + lane), shuffle(limits, lane)
                        keys = compute_keys(state, query, total, leaf)
                        observe_keys(state, query, leaf, keys)
                        if ballot(keys <= limit) != 0:
                            distance, nearest = shuffle(distances, lane), shuffle(nearest_lanes, lane)
                            distance, nearest, limit = refine_leaf(
                                state, query, leaf, keys, distance, nearest, limit
                            )
                            is_lane = is_in_mask(1 << lane)
                            distances = select(is_lane, distance, distances)
                            nearest_lanes = select(is_lane, nearest, nearest_lanes)
                            limits = select(is_lane, limit, limits)
                        lane, total = lane + 1, broadcast(dtype(0))
        for lane in range(n_active):
            if shuffle(distances, lane) != NONE:
                query = load_int(queries, first_query + lane)
                store_result(state, query, shuffle(distances, lane), shuffle(nearest_lanes, lane), dtype(0))

    return search_by_scan
