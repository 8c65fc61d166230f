"""Clusters as linked lists of rows, for average, weighted and complete linkage without a distance matrix.

The linkage distance is a weighted mean, or the maximum, of the distances between two clusters' rows. So some
row of the nearest cluster is within that distance of the query, by the same reduction over the query's rows.
The search finds such rows and computes the exact linkage distances of their clusters.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.clusters import (
    COMPLETE,
    Clusters,
    MergeStrategy,
    compute_merge_fraction,
    make_team_traversal,
    select_nearer,
    store_cluster_result,
)
from gpuclust_kernels.agnes.common import SLACK, get_max_key, load_int
from gpuclust_kernels.agnes.search import SearchPolicy, get_infinite_radius
from gpuclust_kernels.agnes.teams import get_team_rank
from gpuclust_kernels.agnes.wide_bvh import WideBVH
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.lanes import LANES, Lanes, ballot, broadcast, load_lanes
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable

REFINE_STEPS_PER_VALUE = 4  # per point and value of the nearest cluster; covers a few other candidates
REL_ERROR_PER_POINT = 2.0**-21  # bounds the error of adding one float32 term to a key


class MemberState(NamedTuple):
    """Indexed by position. A cluster's slot is the position of its first member."""

    bvh: WideBVH
    clusters: Clusters
    X: Array  # the input rows
    owners: Array  # int32, for each entry: the slot, or NONE for a box
    next_members: Array  # int32: the next member, or NONE
    fractions: Array  # of the member's cluster; they sum to 1
    sizes: Array  # int32: each slot's number of members


@portable
def _count_members(state: MemberState, slot: int) -> int:
    return load_int(state.sizes, slot)


@portable
def _get_next_member(state: MemberState, member: int) -> int:
    return load_int(state.next_members, member)


@cache
def make_member_policy(metric_ops: MetricOps, dtype: type) -> SearchPolicy:
    (exact_distance, accumulate, finalize, _), is_euclidean, max_key = (
        metric_ops,
        metric_ops.is_euclidean,
        get_max_key(dtype),
    )

    @portable
    def add_scores(state: MemberState, total: Lanes, scores: Lanes, point: int) -> Lanes:
        rel_factor, abs_error = state.bvh.rel_factor, state.bvh.abs_errors[np.uint64(point)]
        shrink = dtype(1) / (rel_factor * rel_factor * dtype(1 + 1 / SLACK) if is_euclidean else rel_factor)
        lower_bound = min(scores, dtype(max_key)) * shrink - (
            dtype(SLACK) * abs_error * abs_error if is_euclidean else abs_error
        )
        distance = finalize(max(lower_bound, dtype(0)), state.bvh.p)
        if state.clusters.linkage == COMPLETE:
            return max(total, distance)
        return total + distance * dtype(state.fractions[np.uint64(point)])

    @portable
    def compute_keys(state: MemberState, query: int, total: Lanes, group: int) -> Lanes:
        return select(load_lanes(state.owners, group * LANES) == query, broadcast(dtype(math.inf)), total)

    @portable
    def compute_key_limit(state: MemberState, query: int, distance: float) -> float:
        return dtype(
            min(distance * (1.0 + (state.sizes[np.uint64(query)] + 2) * REL_ERROR_PER_POINT), max_key)
        )

    @portable
    def compute_linkage_distance(state: MemberState, a: int, b: int, cutoff: float) -> float:
        """The linkage distance of slots `a` and `b`, or any value above `cutoff` if it exceeds that."""
        distance, i, is_complete = 0.0, a, state.clusters.linkage == COMPLETE
        for _ in range(_count_members(state, a)):
            if distance > cutoff:
                break
            row_total, j = 0.0, b
            for _ in range(_count_members(state, b)):
                pair_distance = exact_distance(state.X, np.uint64(i), state.X, np.uint64(j), state.bvh.p)
                row_total = (
                    max(row_total, pair_distance)
                    if is_complete
                    else row_total + multiply_unfused(pair_distance, state.fractions[np.uint64(j)])
                )
                j = _get_next_member(state, j)
            distance = (
                max(distance, row_total)
                if is_complete
                else distance + multiply_unfused(row_total, state.fractions[np.uint64(i)])
            )
            i = _get_next_member(state, i)
        return distance

    @portable
    def refine_candidate(
        state: MemberState, query: int, position: int, distance: float, nearest: int
    ) -> tuple[float, int, int]:
        other = load_int(state.owners, position)
        if other != nearest:  # in the order of the slots, so that both clusters get the same sum
            pair_distance = compute_linkage_distance(state, min(query, other), max(query, other), distance)
            distance, nearest = select_nearer(state.clusters, query, other, pair_distance, distance, nearest)
        return distance, nearest, ballot(load_lanes(state.owners, position & -LANES) == other)

    return SearchPolicy(
        accumulate,
        dtype,
        get_infinite_radius,
        _count_members,
        _get_next_member,
        add_scores,
        compute_keys,
        compute_key_limit,
        refine_candidate,
        store_cluster_result,
    )


@portable
def _reassign_members(state: MemberState, first: int, owner: int, factor: float) -> int:
    """Assign the list at `first` to `owner`, scale its fractions by `factor`, and return its last member."""
    member = last = first
    for _ in range(_count_members(state, first)):
        state.owners[np.uint64(member)] = owner
        state.fractions[np.uint64(member)] *= factor
        last, member = member, _get_next_member(state, member)
    return last


@portable
def join_members(state: MemberState, kept: int, removed: int) -> None:
    _reassign_members(state, removed, kept, compute_merge_fraction(state.clusters, kept, removed))
    state.next_members[
        np.uint64(_reassign_members(state, kept, kept, compute_merge_fraction(state.clusters, removed, kept)))
    ] = removed
    state.sizes[np.uint64(kept)] += state.sizes[np.uint64(removed)]


@portable
def _join_by_leader(state: MemberState, kept: int, removed: int, clock: int) -> None:
    if get_team_rank() == 0:
        join_members(state, kept, removed)


@cache
def make_member_strategy(policy: SearchPolicy) -> MergeStrategy:
    traverse_tree = make_team_traversal(policy)

    @portable
    def search(state: MemberState, query: int, clock: int) -> tuple[float, int, int]:
        distance, nearest, steps = traverse_tree(state, query, clock)
        steps += REFINE_STEPS_PER_VALUE * state.bvh.n_dims * load_int(state.sizes, max(nearest, 0))
        return distance, nearest, steps * load_int(state.sizes, query)

    return MergeStrategy(_join_by_leader, search)


@portable
def list_members(k: int, next_members: Array, slots: Array, ends: Array, out: Array) -> None:
    """One item writes the members of ``slots[k]`` to ``out[ends[k]:ends[k + 1]]``."""
    member = load_int(slots, k)
    for index in range(ends[np.uint64(k)], ends[np.uint64(k + 1)]):
        out[np.uint64(index)] = member
        member = load_int(next_members, member)
