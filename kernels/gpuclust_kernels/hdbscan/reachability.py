"""Extends the searches of Boruvka's algorithm to the mutual reachability ``max(distance, core_i, core_j)``.

Many edges tie at a core distance, and every minimum spanning tree gives the same hierarchy. So a search
accepts only an edge strictly below its component's bound, and ends at the row's own core distance.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE, get_lane_bit, get_max_key, load_int
from gpuclust_kernels.agnes.search import SearchPolicy
from gpuclust_kernels.agnes.single_linkage import (
    Components,
    make_boruvka_policy,
    store_edge,
    tighten_bound_above,
)
from gpuclust_kernels.agnes.wide_bvh import WideBVH
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, load_lanes, shuffle
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable


class ReachabilityState(NamedTuple):
    """The fields of `BoruvkaState`, and the core distances."""

    bvh: WideBVH
    X: Array
    components: Components
    cached_bounds: Array
    n_leaf_blocks: int
    leaf_block_bits: int
    core_distances: Array  # per position
    core_keys: Array  # per BVH entry: the smallest core distance in it, on the scale of the scores


class NeighborLists(NamedTuple):
    """Each position's nearest positions, in ascending order of distance."""

    indices: Array  # (positions, k)
    distances: Array
    is_internal: Array  # int8 per position: 1 once all its neighbors are in its own component


@cache
def make_core_key_kernel(metric_ops: MetricOps, dtype: type) -> Callable[..., None]:
    to_approx_distance, is_euclidean = metric_ops.to_approx_distance, metric_ops.is_euclidean
    max_key = get_max_key(dtype)

    @portable
    def compute_core_key(i: int, core_distances: Array, p: float, core_keys: Array) -> None:
        """One item is a position. The key's rounding error is within that of a score."""
        distance = to_approx_distance(core_distances[np.uint64(i)], np.float64(p))
        core_keys[np.uint64(i)] = dtype(min(distance * distance if is_euclidean else distance, max_key))

    return compute_core_key


@portable
def _get_search_radius(state: ReachabilityState, query: int) -> float:
    """Other warps may be writing these entries, so all lanes use the values that lane 0 read."""
    components, index = state.components, np.uint64(query)
    bound = shuffle(broadcast(components.bounds[np.uint64(components.roots[index])]), 0)
    return bound if shuffle(broadcast(components.distances[index]), 0) < bound else np.float64(NONE)


@cache
def make_reachability_policy(metric_ops: MetricOps, dtype: type) -> SearchPolicy:
    policy, exact_distance = make_boruvka_policy(metric_ops, dtype), metric_ops.exact_distance
    compute_distance_keys, compute_distance_limit = policy.compute_keys, policy.compute_key_limit

    @portable
    def compute_keys(state: ReachabilityState, query: int, scores: Lanes, group: int) -> Lanes:
        keys = compute_distance_keys(state, query, scores, group)
        return max(keys, load_lanes(state.core_keys, group * LANES))

    @portable
    def compute_key_limit(state: ReachabilityState, query: int, distance: float) -> float:
        limit = compute_distance_limit(state, query, distance)
        return limit if distance > state.core_distances[np.uint64(query)] else dtype(-1)

    @portable
    def refine_candidate(
        state: ReachabilityState, query: int, other: int, distance: float, nearest: int
    ) -> tuple[float, int, int]:
        length = max(state.core_distances[np.uint64(query)], state.core_distances[np.uint64(other)])
        if length < distance:
            pair_distance = exact_distance(state.X, np.uint64(query), state.X, np.uint64(other), state.bvh.p)
            length = max(length, pair_distance)
        if length < distance:
            return length, other, get_lane_bit(other)
        return distance, nearest, get_lane_bit(other)

    return policy._replace(
        get_search_radius=_get_search_radius,
        compute_keys=compute_keys,
        compute_key_limit=compute_key_limit,
        refine_candidate=refine_candidate,
    )


@portable
def search_neighbor_list(i: int, components: Components, core_distances: Array, lists: NeighborLists) -> None:
    """One item is a position. Store its shortest listed edge to another component, if no other is shorter.

    An unlisted edge is at least as long as the last listed distance. If one may be shorter, the component's
    bound is set just above the listed edge, so that a search of the tree accepts that edge too.
    """
    row = np.uint64(i)
    if lists.is_internal[row] != 0 or components.nearest[row] != NONE:
        return
    root, lower_bound = components.roots[row], components.distances[row]
    if lower_bound >= components.bounds[np.uint64(root)]:
        return
    shortest, nearest, k = math.inf, np.int64(NONE), lists.indices.shape[1]
    for slot in range(k):
        j = np.int64(lists.indices[row, np.uint64(slot)])
        length = max(core_distances[np.uint64(j)], lists.distances[row, np.uint64(slot)])
        length = select(components.roots[np.uint64(j)] != root, length, math.inf)
        nearest = select(length < shortest, j, nearest)
        shortest = min(shortest, length)
    lower_bound = max(lower_bound, lists.distances[row, np.uint64(k - 1)])
    if shortest <= lower_bound:
        store_edge(components, i, max(shortest, core_distances[row]), int(nearest))
    else:
        components.distances[row] = lower_bound
        if nearest == NONE:
            lists.is_internal[row] = 1
        else:
            tighten_bound_above(components, i, shortest)


@portable
def search_precomputed(
    k: int,
    components: Components,
    queries: Array,
    core_distances: Array,
    values: Array,
    starts: Array,
    columns: Array,
) -> None:
    """One item searches row ``queries[k]`` of a symmetric sparse matrix or, without `columns`, a dense one.

    A dense matrix may be asymmetric by rounding, and the larger entry of a pair counts.
    """
    i, shortest, nearest = load_int(queries, k), math.inf, NONE
    root, lower_bound = components.roots[np.uint64(i)], components.distances[np.uint64(i)]
    start, is_dense = load_int(starts, i), columns.shape[0] == 0
    for entry in range(start, load_int(starts, i + 1)):
        j = entry - start if is_dense else load_int(columns, entry)
        length = max(np.float64(values[np.uint64(entry)]), core_distances[np.uint64(j)])
        if length < shortest and components.roots[np.uint64(j)] != root:
            if is_dense:
                length = max(length, np.float64(values[np.uint64(load_int(starts, j) + i)]))
            if length < shortest:
                shortest, nearest = length, j
            if shortest <= lower_bound:
                break
    shortest = max(shortest, core_distances[np.uint64(i)])
    store_edge(components, i, shortest, nearest if shortest < math.inf else NONE)
