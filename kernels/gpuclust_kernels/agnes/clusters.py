"""The cluster state shared by all linkage solvers, and the kernels that apply merges.

A cluster occupies a *slot*, and its ID is its lowest row index. A logical clock counts the merges. A slot's
nearest cluster is valid if that cluster has not changed since the slot's last search.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import NONE, hash_index, load_int
from gpuclust_kernels.agnes.search import (
    LEAF_OVERHEAD_DIMS,
    TRAVERSAL_OVERHEAD_LEAVES,
    SearchPolicy,
    SearchState,
    make_traversal,
)
from gpuclust_kernels.agnes.teams import get_team_rank, get_team_warps, sync_team
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

COMPLETE, AVERAGE, WEIGHTED, WARD, CENTROID, MEDIAN = range(6)  # the last two are not reducible
LINKAGE_CODES = {"complete": COMPLETE, "average": AVERAGE, "weighted": WEIGHTED, "ward": WARD}
LINKAGE_CODES |= {"centroid": CENTROID, "median": MEDIAN}


class Clusters(NamedTuple):
    ids: Array  # int32; NONE in an empty slot
    weights: Array
    last_merges: Array  # int32: the index in the `MergeLog` of the merge that created it, or NONE
    nearest: Array  # int32, or NONE
    distances: Array
    ranks: Array  # int64: the tie-breaking rank of the pair with its nearest
    changed_at: Array  # int32: the clock at its last merge
    searched_at: Array  # int32: the clock at its last search
    linkage: int


class MergeLog(NamedTuple):
    """The merges, each stored at the higher of its two cluster IDs, which no later merge has."""

    partners: Array  # int32
    distances: Array
    ranks: Array  # int64: breaks ties; for a non-reducible linkage, the order of all merges


class MergeStrategy(NamedTuple):
    """The team-wide steps of one solver, whose state has a `clusters` field."""

    join_clusters: Callable[..., None]  # (state, kept, removed, clock): called before `apply_merge`
    # (state, query, clock): one warp's distance, nearest slot and cost in steps
    search_nearest: Callable[..., tuple[float, int, int]]


@portable
def compute_pair_rank(clusters: Clusters, i: int, j: int) -> int:
    """A unique rank that breaks ties: by lowest IDs, or for a reducible linkage by a hash of the IDs."""
    a, b = load_int(clusters.ids, i), load_int(clusters.ids, j)
    low, high = min(a, b), max(a, b)
    if clusters.linkage >= CENTROID:
        return (low << 31) | high
    return (hash_index(hash_index(low) + high) << 31) | low


@portable
def select_nearer(
    clusters: Clusters, query: int, other: int, other_distance: float, distance: float, nearest: int
) -> tuple[float, int]:
    """The distance and slot of whichever of `other` and `nearest` is nearer to `query`."""
    if other_distance < distance or (
        other_distance == distance
        and nearest != NONE
        and compute_pair_rank(clusters, query, other) < compute_pair_rank(clusters, query, nearest)
    ):
        return other_distance, other
    return distance, nearest


@portable
def set_nearest(clusters: Clusters, query: int, distance: float, nearest: int) -> None:
    clusters.distances[np.uint64(query)], clusters.nearest[np.uint64(query)] = distance, nearest
    clusters.ranks[np.uint64(query)] = compute_pair_rank(clusters, query, max(nearest, 0))


@portable
def store_cluster_result(state: SearchState, query: int, distance: float, nearest: int, least: float) -> None:
    set_nearest(state.clusters, query, distance, nearest)


@portable
def order_by_weight(clusters: Clusters, a: int, b: int) -> tuple[int, int]:
    """The slot that a merge keeps and the one that it removes. Keeping the heavier minimizes rounding."""
    weight_a, weight_b = clusters.weights[np.uint64(a)], clusters.weights[np.uint64(b)]
    if weight_a > weight_b or (
        weight_a == weight_b and clusters.ids[np.uint64(a)] < clusters.ids[np.uint64(b)]
    ):
        return a, b
    return b, a


@portable
def compute_merge_fraction(clusters: Clusters, kept: int, removed: int) -> float:
    """The fraction of the merged cluster that slot `removed` contributes."""
    weight = clusters.weights[np.uint64(removed)]
    return (
        0.5
        if clusters.linkage == WEIGHTED or clusters.linkage == MEDIAN
        else weight / (clusters.weights[np.uint64(kept)] + weight)
    )


@portable
def _order_after_child(merge_log: MergeLog, child: int, distance: float, rank: int) -> tuple[float, int]:
    """Adjust `distance` and `rank` so that rounding cannot sort a merge before its `child` merge."""
    if child != NONE:
        child_distance, child_rank = merge_log.distances[np.uint64(child)], merge_log.ranks[np.uint64(child)]
        if distance < child_distance or (distance == child_distance and rank <= child_rank):
            return child_distance, child_rank + 1
    return distance, rank


@portable
def apply_merge(
    clusters: Clusters, merge_log: MergeLog, kept: int, removed: int, distance: float, clock: int
) -> None:
    a, b, rank = np.uint64(kept), np.uint64(removed), clock
    if clusters.linkage < CENTROID:
        distance, rank = _order_after_child(
            merge_log,
            load_int(clusters.last_merges, kept),
            distance,
            compute_pair_rank(clusters, kept, removed),
        )
        distance, rank = _order_after_child(
            merge_log, load_int(clusters.last_merges, removed), distance, rank
        )
    low, high = min(clusters.ids[a], clusters.ids[b]), max(clusters.ids[a], clusters.ids[b])
    index = np.uint64(high)
    merge_log.partners[index], merge_log.distances[index], merge_log.ranks[index] = low, distance, rank
    clusters.ids[a], clusters.ids[b], clusters.last_merges[a] = low, NONE, high
    clusters.weights[a] += clusters.weights[b]
    clusters.changed_at[a] = clusters.changed_at[b] = clock
    clusters.distances[b], clusters.nearest[a], clusters.nearest[b] = math.inf, NONE, NONE


@portable
def starts_pair(slot: int, nearest: Array) -> bool:
    """Whether `slot` is the lower of two mutual nearest neighbors. No entry of `nearest` may be stale."""
    other = load_int(nearest, slot)
    return (other > slot) & (load_int(nearest, max(other, 0)) == slot)


@portable
def is_stale(slot: int, ids: Array, nearest: Array, changed_at: Array, searched_at: Array) -> bool:
    """Whether `slot` holds a cluster whose nearest is unknown or has changed since its last search."""
    other = load_int(nearest, slot)
    has_changed = load_int(changed_at, max(other, 0)) > load_int(searched_at, slot)
    return (load_int(ids, slot) != NONE) & ((other == NONE) | has_changed)


@cache
def make_pair_merge_kernel(join_clusters: Callable[..., None]) -> Callable[..., None]:
    @portable
    def merge_pair(k: int, state: SearchState, merge_log: MergeLog, first_slots: Array, clock: int) -> None:
        """One item merges slot ``first_slots[k]`` with its nearest. The pairs are disjoint."""
        clusters, first = state.clusters, load_int(first_slots, k)
        kept, removed = order_by_weight(clusters, first, load_int(clusters.nearest, first))
        join_clusters(state, kept, removed)
        apply_merge(clusters, merge_log, kept, removed, clusters.distances[np.uint64(first)], clock + k + 1)

    return merge_pair


@cache
def make_team_traversal(policy: SearchPolicy) -> Callable[..., tuple[float, int, int]]:
    traverse_tree = make_traversal(policy)

    @portable
    def search_nearest(state: SearchState, query: int, clock: int) -> tuple[float, int, int]:
        """Each warp of the team visits its own subset of the leaves."""
        warp, n_warps = get_team_warps()
        distance, nearest, _, n_visited = traverse_tree(
            state, query, math.inf, (0xFFFFFFFF // ((1 << n_warps) - 1)) << warp
        )
        steps = (n_visited + TRAVERSAL_OVERHEAD_LEAVES) * (state.bvh.n_dims + LEAF_OVERHEAD_DIMS)
        return distance, nearest, steps

    return search_nearest


@portable
def reduce_team_nearest(
    clusters: Clusters, query: int, distance: float, nearest: int, steps: int, scratch: Array, index: int
) -> tuple[float, int, int]:
    """Reduce the warps' results and sum their steps, through the rows of `scratch` from `index` on."""
    warp, n_warps = get_team_warps()
    if n_warps > 1:
        own_row = index + warp
        scratch[own_row, 0], scratch[own_row, 1], scratch[own_row, 2] = distance, nearest, steps
        sync_team()
        distance, nearest, steps = math.inf, NONE, 0
        for row in range(index, index + n_warps):
            distance, nearest = select_nearer(
                clusters, query, int(scratch[row, 1]), scratch[row, 0], distance, nearest
            )
            steps += int(scratch[row, 2])
    return distance, nearest, steps


@portable
def _select_closer_slot(clusters: Clusters, i: int, j: int) -> int:
    distance_i, distance_j = clusters.distances[np.uint64(i)], clusters.distances[np.uint64(j)]
    if distance_i == distance_j:
        return i if clusters.ranks[np.uint64(i)] < clusters.ranks[np.uint64(j)] else j
    return select(distance_i < distance_j, i, j)


@portable
def update_queue(clusters: Clusters, queue: Array, slot: int) -> None:
    """`queue` is a tournament tree: node n holds the winner of 2n and 2n + 1; its leaves are slots."""
    node, winner = queue.shape[0] // 2 + slot, slot
    while node > 1:
        winner, node = _select_closer_slot(clusters, winner, load_int(queue, node ^ 1)), node >> 1
        queue[np.uint64(node)] = winner


@portable
def build_queue(clusters: Clusters, queue: Array) -> None:
    for node in range(queue.shape[0] // 2 - 1, 0, -1):
        left, right = load_int(queue, 2 * node), load_int(queue, 2 * node + 1)
        queue[np.uint64(node)] = _select_closer_slot(clusters, left, right)


@cache
def make_sequential_merge_kernel(strategy: MergeStrategy) -> Callable[..., None]:
    join_clusters, search_nearest = strategy

    @portable
    def merge_sequentially(
        _: int,
        state: SearchState,
        merge_log: MergeLog,
        queue: Array,
        scratch: Array,
        clock: int,
        stop: int,
        budget: int,
    ) -> None:
        """One team merges the closest pair until `clock` reaches `stop` or `budget` steps are spent.

        Of any two clusters, the one that searched later stores a distance no larger than theirs. So the
        smallest stored distance is that of the closest pair if its nearest is valid; otherwise that slot
        searches again. `queue` has two entries per slot, and ``queue[0]`` is negative until it is built.

        Every iteration lowers `budget`. ``scratch[0]`` receives the clock, the budget and the result of the
        last search. That result is NONE before `stop` only if distances are not finite, which also ends the
        loop.
        """
        clusters, is_leader, other = state.clusters, get_team_rank() == 0, 0
        if is_leader and queue[0] < 0:
            build_queue(clusters, queue)
        sync_team()
        while clock < stop and budget > 0 and other != NONE:
            query = load_int(queue, 1)
            other, distance = load_int(clusters.nearest, query), clusters.distances[np.uint64(query)]
            if (
                other != NONE
                and clusters.changed_at[np.uint64(other)] <= clusters.searched_at[np.uint64(query)]
            ):
                query, removed = order_by_weight(clusters, query, other)
                clock += 1
                sync_team()
                join_clusters(state, query, removed, clock)
                if is_leader:
                    apply_merge(clusters, merge_log, query, removed, distance, clock)
                    update_queue(clusters, queue, removed)
                sync_team()
            distance, other, steps = search_nearest(state, query, clock)
            distance, other, steps = reduce_team_nearest(clusters, query, distance, other, steps, scratch, 0)
            budget -= max(steps, 1)
            if is_leader:
                set_nearest(clusters, query, distance, other)
                clusters.searched_at[np.uint64(query)] = clock
                update_queue(clusters, queue, query)
            sync_team()
        if is_leader:
            queue[0], scratch[0, 0], scratch[0, 1], scratch[0, 2] = 0, clock, budget, other

    return merge_sequentially
