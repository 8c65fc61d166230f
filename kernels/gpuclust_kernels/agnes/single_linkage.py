"""Boruvka's minimum spanning tree: in each round, every component adds its shortest edge to another.

Edges are ordered by length and then by row indices, so the tree is unique. Each row stores its nearest row in
another component, or a lower bound on that distance, and searches only if it could improve on the component's
best edge.

March, Ram and Gray, "Fast Euclidean minimum spanning tree", 2010.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE, get_lane_bit, get_max_key, load_int
from gpuclust_kernels.agnes.search import SearchPolicy, count_one_point, get_no_next_point, keep_scores
from gpuclust_kernels.agnes.wide_bvh import WideBVH
from gpuclust_kernels.common.union_find import find_root, union_sets
from gpuclust_kernels.distances.bounds import compute_lower_bound
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    gather_lanes,
    get_thread_mask,
    is_in_mask,
    lane_min,
    load_lanes,
    shuffle,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, compare_and_swap, select
from gpuclust_kernels.runtime.registry import portable

# ``x * ROUND_UP + MIN_SUBNORMAL`` exceeds every finite float64 x >= 0.
ROUND_UP, MIN_SUBNORMAL = 1 + 2.0**-52, 2.0**-1074


class Components(NamedTuple):
    """Indexed by position. A component is identified by its lowest position, its root."""

    ids: Array  # int32: the row index
    roots: Array  # int32 per BVH entry; NONE for a box that contains several components
    nearest: Array  # int32, or NONE
    distances: Array  # to the nearest, or a lower bound on all edges to other components
    bounds: Array  # per root: an upper bound on its shortest edge


class BoruvkaState(NamedTuple):
    bvh: WideBVH
    X: Array  # the input rows, by position
    components: Components
    cached_bounds: Array  # flat (positions, n_leaf_blocks); empty until the first scan
    n_leaf_blocks: int  # a multiple of LANES
    leaf_block_bits: int  # log2 of the leaves in a block


@portable
def _tighten_bound(components: Components, i: int, distance: float) -> None:
    """Lost updates are harmless: any value that remains is the length of an edge, and so an upper bound."""
    root = np.uint64(components.roots[np.uint64(i)])
    components.bounds[root] = min(components.bounds[root], distance)


@portable
def tighten_bound_above(components: Components, i: int, distance: float) -> None:
    """For an edge that is not stored, so that a search for edges strictly below the bound still finds it."""
    _tighten_bound(components, i, distance * ROUND_UP + MIN_SUBNORMAL)


@portable
def store_edge(components: Components, i: int, distance: float, nearest: int) -> None:
    components.distances[np.uint64(i)], components.nearest[np.uint64(i)] = distance, nearest
    _tighten_bound(components, i, distance)


@portable
def _get_search_radius(state: BoruvkaState, query: int) -> float:
    """Other warps may be writing these entries, so all lanes use the values that lane 0 read."""
    components, index = state.components, np.uint64(query)
    bound = shuffle(broadcast(components.bounds[np.uint64(components.roots[index])]), 0)
    return bound if shuffle(broadcast(components.distances[index]), 0) <= bound else np.float64(NONE)


@portable
def _cache_min_key(state: BoruvkaState, query: int, leaf: int, keys: Lanes) -> None:
    offset = np.uint64(query * state.n_leaf_blocks + (leaf >> state.leaf_block_bits))
    state.cached_bounds[offset] = min(state.cached_bounds[offset], lane_min(keys))


@cache
def make_boruvka_policy(metric_ops: MetricOps, dtype: type) -> SearchPolicy:
    exact_distance, accumulate, finalize, to_approx_distance = metric_ops
    score_to_distance = metric_ops.score_to_distance
    is_euclidean = metric_ops.is_euclidean
    max_key = get_max_key(dtype)

    @portable
    def compute_keys(state: BoruvkaState, query: int, scores: Lanes, group: int) -> Lanes:
        is_same_component = (
            load_lanes(state.components.roots, group * LANES) == state.components.roots[np.uint64(query)]
        )
        return select(is_same_component, dtype(math.inf), min(scores, dtype(max_key)))

    @portable
    def compute_key_limit(state: BoruvkaState, query: int, distance: float) -> float:
        approx_distance = (
            to_approx_distance(distance, np.float64(state.bvh.p)) + state.bvh.abs_errors[np.uint64(query)]
        ) * state.bvh.rel_factor
        return dtype(min(approx_distance * approx_distance if is_euclidean else approx_distance, max_key))

    @portable
    def refine_candidate(
        state: BoruvkaState, query: int, other: int, distance: float, nearest: int
    ) -> tuple[float, int, int]:
        pair_distance = exact_distance(state.X, np.uint64(query), state.X, np.uint64(other), state.bvh.p)
        ids = state.components.ids
        if pair_distance < distance or (
            pair_distance == distance and (nearest == NONE or ids[np.uint64(other)] < ids[np.uint64(nearest)])
        ):
            return pair_distance, other, get_lane_bit(other)
        return distance, nearest, get_lane_bit(other)

    @portable
    def store_result(state: BoruvkaState, query: int, distance: float, nearest: int, min_key: float) -> None:
        if nearest != NONE:
            store_edge(state.components, query, distance, nearest)
        else:
            p, abs_error = np.float64(state.bvh.p), state.bvh.abs_errors[np.uint64(query)]
            bound = score_to_distance(np.float64(min_key), p)
            bound = max(compute_lower_bound(bound, state.bvh.rel_factor, abs_error), 0.0)
            bound = finalize(bound * bound if is_euclidean else bound, p)
            state.components.distances[np.uint64(query)] = max(distance, bound)

    return SearchPolicy(
        accumulate,
        dtype,
        _get_search_radius,
        count_one_point,
        get_no_next_point,
        keep_scores,
        compute_keys,
        compute_key_limit,
        refine_candidate,
        store_result,
        _cache_min_key,
    )


@portable
def search_precomputed(k: int, components: Components, queries: Array, values: Array, starts: Array) -> None:
    """One item searches row ``queries[k]`` of a precomputed matrix, where positions are row indices."""
    i, distance, nearest = load_int(queries, k), math.inf, NONE
    root, start = components.roots[np.uint64(i)], starts[np.uint64(i)]
    for j in range(starts.shape[0] - 1):
        if components.roots[np.uint64(j)] != root:
            pair_distance = np.float64(values[np.uint64(starts[np.uint64(j)] + i if j < i else start + j)])
            if pair_distance < distance:
                distance, nearest = pair_distance, j
    store_edge(components, i, distance, nearest)


@portable
def _compute_edge_rank(components: Components, i: int) -> int:
    a, b = load_int(components.ids, i), load_int(components.ids, components.nearest[np.uint64(i)])
    return (min(a, b) << 32) | max(a, b)


@portable
def _is_shorter(components: Components, i: int, j: int) -> bool:
    distance_i, distance_j = components.distances[np.uint64(i)], components.distances[np.uint64(j)]
    return distance_i < distance_j or (
        distance_i == distance_j and _compute_edge_rank(components, i) < _compute_edge_rank(components, j)
    )


@portable
def select_component_edge(i: int, components: Components, best_positions: Array) -> None:
    """One item is a position. `best_positions` receives, per root, the position with the shortest edge.

    A swap fails only if another thread has stored a shorter edge, so there are fewer attempts than rows.
    """
    root = load_int(components.roots, i)
    if (
        components.distances[np.uint64(i)] <= components.bounds[np.uint64(root)]
        and components.nearest[np.uint64(i)] != NONE
    ):
        current = load_int(best_positions, root)
        while current != i and (current == NONE or _is_shorter(components, i, current)):
            observed = compare_and_swap(best_positions, root, current, i)
            current = i if observed == current else observed


@portable
def _try_union(parent: Array, a: int, b: int) -> bool:
    """Join the sets of `a` and `b`, and return whether this call did. ``union_sets(a, a)`` finds a root."""
    low, high = union_sets(parent, a, a), union_sets(parent, b, b)
    while low != high:
        low, high = min(low, high), max(low, high)
        observed = compare_and_swap(parent, high, high, low)
        if observed == high:
            return True
        high = union_sets(parent, observed, observed)
    return False


@portable
def add_component_edge(
    k: int,
    components: Components,
    live_roots: Array,
    best_positions: Array,
    parent: Array,
    ranks: Array,
    lengths: Array,
) -> None:
    """One item joins component ``live_roots[k]`` to another, and writes the edge's rank and length.

    The rank is NONE if the component has no edge, or if its edge would close a cycle. The edges of a cycle
    have equal lengths, so the tree is minimal without any one of them.
    """
    i, rank = load_int(best_positions, live_roots[np.uint64(k)]), NONE
    if i != NONE:
        j = load_int(components.nearest, i)
        if _try_union(parent, load_int(components.roots, i), load_int(components.roots, j)):
            rank = _compute_edge_rank(components, i)
            lengths[np.uint64(k)] = components.distances[np.uint64(i)]
    ranks[np.uint64(k)] = rank


@portable
def compress_root(k: int, live_roots: Array, parent: Array, is_root: Array) -> None:
    """One item points ``live_roots[k]`` at its new root, and sets ``is_root[k]`` if that is itself."""
    old_root = load_int(live_roots, k)
    root = find_root(parent, old_root)
    parent[np.uint64(old_root)], is_root[np.uint64(k)] = root, 1 if root == old_root else 0


@portable
def update_leaf_roots(leaf: int, components: Components, parent: Array, first_box: int) -> None:
    """One item updates the roots of a leaf. Edges that still leave their component bound the next round.

    Another leaf's root may be read before or after its update; both lead to the new root.
    """
    offset, zero, none = leaf * LANES, broadcast(np.int32(0)), np.int32(NONE)
    valid_mask = (1 << min(LANES, components.ids.shape[0] - offset)) - 1
    roots = gather_lanes(parent, max(load_lanes(components.roots, offset), zero))
    nearest = load_lanes(components.nearest, offset)
    external_mask = ballot(nearest != NONE)
    if external_mask != 0:
        external_mask &= ballot(
            gather_lanes(parent, gather_lanes(components.roots, max(nearest, zero))) != roots
        )
        store_lanes(components.nearest, offset, select(is_in_mask(external_mask), nearest, none))
    store_lanes(components.roots, offset, select(is_in_mask(valid_mask), roots, none))
    root = shuffle(roots, 0)
    components.roots[np.uint64(first_box + leaf)] = root if ballot(roots != root) & valid_mask == 0 else none
    lanes = get_thread_mask(external_mask)
    while lanes != 0:
        i = offset + find_lowest_bit(lanes)
        _tighten_bound(components, i, components.distances[np.uint64(i)])
        lanes &= lanes - 1


@portable
def flag_queries(leaf: int, components: Components, flags: Array) -> None:
    """One item is a leaf. Set the int8 `flags` of its rows that must search."""
    offset = leaf * LANES
    query_mask = ballot(load_lanes(components.nearest, offset) == NONE)
    if query_mask != 0:
        bounds = gather_lanes(components.bounds, max(load_lanes(components.roots, offset), np.int32(0)))
        query_mask &= ballot(load_lanes(components.distances, offset) <= bounds)
    store_lanes(flags, offset, select(is_in_mask(query_mask), broadcast(np.int8(1)), np.int8(0)))
