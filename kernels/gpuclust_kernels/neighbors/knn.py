"""The k nearest rows of each query in a BVH. Scores filter the rows, and a heap holds exact distances.

In few dimensions, an approximate pass finds the k smallest scores without per-row branches, so that the exact
pass computes about k distances for each query. For the k-th distance alone, it computes only those whose
scores are within the error bound of the k-th score, usually one.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound, compute_candidate_threshold, compute_lower_bound
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.neighbors.bvh import BinaryBVH, get_filled_mask
from gpuclust_kernels.neighbors.node_tests import NodeTests, make_full_scope
from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    get_lane_value,
    get_thread_mask,
    is_in_mask,
    lane_max,
    load_lanes,
    shuffle,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

NO_INDEX = 2**31 - 1  # above every row index
MAX_INSERTION_SORT_K = 256  # up to here, k / 4 predictable moves cost less than sifting twice


class Heaps(NamedTuple):
    """A max-heap of (distance, index) pairs in each row. They start as (infinity, NO_INDEX).

    A heap of up to MAX_INSERTION_SORT_K pairs is kept in descending order, and fills from its end. Until it
    is full, its first index is NO_INDEX plus the number of pairs.
    """

    distances: Array
    indices: Array  # unused by a search for the k-th distance alone


@portable
def _replace_largest_distance(heaps: Heaps, row: int, size: int, distance: float, index: int) -> None:
    heap, slot, distances = np.uint64(row), 0, heaps.distances
    while 2 * slot + 1 < size:
        left = distances[heap, np.uint64(2 * slot + 1)]
        right = distances[heap, np.uint64(min(2 * slot + 2, size - 1))]
        if max(left, right) <= distance:
            break
        distances[heap, np.uint64(slot)] = max(left, right)
        slot = 2 * slot + 1 + int(right > left)
    distances[heap, np.uint64(slot)] = distance


@portable
def is_before(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@portable
def _replace_largest_pair(heaps: Heaps, row: int, size: int, distance: float, index: int) -> None:
    heap, slot, (distances, indices) = np.uint64(row), 0, heaps
    while 2 * slot + 1 < size:
        left, right = np.uint64(2 * slot + 1), np.uint64(min(2 * slot + 2, size - 1))
        is_right_larger = is_before(
            distances[heap, left], indices[heap, left], distances[heap, right], indices[heap, right]
        )
        child = 2 * slot + 1 + int(is_right_larger)
        child_distance, child_index = distances[heap, np.uint64(child)], indices[heap, np.uint64(child)]
        if not is_before(distance, index, child_distance, child_index):
            break
        distances[heap, np.uint64(slot)], indices[heap, np.uint64(slot)] = child_distance, child_index
        slot = child
    distances[heap, np.uint64(slot)], indices[heap, np.uint64(slot)] = distance, index


@portable
def _insert_pair(heaps: Heaps, row: int, size: int, distance: float, index: int) -> None:
    heap, slot, (distances, indices) = np.uint64(row), 0, heaps
    if indices[heap, 0] >= NO_INDEX:
        indices[heap, 0] += 1
        slot = size - (indices[heap, 0] - NO_INDEX)
    while slot + 1 < size:
        next_distance, next_index = distances[heap, np.uint64(slot + 1)], indices[heap, np.uint64(slot + 1)]
        if distance > next_distance or (distance == next_distance and index > next_index):
            break
        distances[heap, np.uint64(slot)], indices[heap, np.uint64(slot)] = next_distance, next_index
        slot += 1
    distances[heap, np.uint64(slot)], indices[heap, np.uint64(slot)] = distance, index


@portable
def offer_pair(heaps: Heaps, row: int, size: int, distance: float, index: int) -> None:
    """Keep the `size` smallest pairs in heap `row`."""
    if is_before(distance, index, heaps.distances[np.uint64(row), 0], heaps.indices[np.uint64(row), 0]):
        if size <= MAX_INSERTION_SORT_K:
            _insert_pair(heaps, row, size, distance, index)
        else:
            _replace_largest_pair(heaps, row, size, distance, index)


@portable
def offer_distance(heaps: Heaps, row: int, size: int, distance: float, index: int) -> None:
    """As `offer_pair`, for a heap that keeps no indices."""
    if distance < heaps.distances[np.uint64(row), 0]:
        _replace_largest_distance(heaps, row, size, distance, index)


@portable
def sort_heap(row: int, heaps: Heaps) -> None:
    """Sort the pairs of heap `row` in ascending order."""
    heap, k, (distances, indices) = np.uint64(row), heaps.distances.shape[1], heaps
    is_descending = k <= MAX_INSERTION_SORT_K
    for step in range(k // 2 if is_descending else k - 1):
        first, last = np.uint64(step if is_descending else 0), np.uint64(k - 1 - step)
        distance, index = distances[heap, last], indices[heap, last]
        distances[heap, last], indices[heap, last] = distances[heap, first], indices[heap, first]
        if is_descending:
            distances[heap, first], indices[heap, first] = distance, index
        else:
            _replace_largest_pair(heaps, row, k - 1 - step, distance, index)


@portable
def _insert_scores(min_scores: Array, first: int, k: int, scores: Lanes) -> Lanes:
    """Insert `scores` into each lane's k smallest, which are in order, and return the k-th.

    LLVM would turn a store of ``min(stored, scores)`` into a masked store, which is slow on AMD's AVX2.
    """
    previous = load_lanes(min_scores, first)
    kept = min(previous, scores)
    for slot in range(1, k):
        store_lanes(min_scores, first + (slot - 1) * LANES, kept)
        stored = load_lanes(min_scores, first + slot * LANES)
        kept, previous = max(previous, min(stored, scores)), stored
    store_lanes(min_scores, first + (k - 1) * LANES, kept)
    return kept


@portable
def find_home_leaf(leaf: int, queries: BinaryBVH, tree: BinaryBVH, home_leaves: Array) -> None:
    """Descend `tree` toward the middle row of one query leaf. The result affects only the search order."""
    node, n_dims = 1, tree.n_dims
    for _ in range(tree.height):
        difference = 0.0
        for column in range(n_dims):
            x = queries.points[(leaf * n_dims + column) * LANES + LANES // 2]
            left, right = 4 * node * n_dims + column, (4 * node + 2) * n_dims + column
            to_left = abs(x - min(max(x, tree.boxes[left]), tree.boxes[left + n_dims]))
            to_right = abs(x - min(max(x, tree.boxes[right]), tree.boxes[right + n_dims]))
            difference += to_right - to_left
        node = 2 * node + (1 if difference < 0 else 0)
    home_leaves[leaf] = node - tree.first_leaf


@cache
def make_approximate_pass(tile: LeafTile, node_tests: NodeTests) -> Callable[..., None]:
    (score, height, dtype), (get_first_node, get_next_node, test_near_box, _, _) = tile, node_tests

    @portable
    def find_min_scores(
        item: int,
        first_leaf: int,
        queries: BinaryBVH,
        home_leaves: Array,
        tree: BinaryBVH,
        p: float,
        k: int,
        min_scores: Array,
    ) -> None:
        """Write one leaf's k smallest scores to `min_scores`: flat (items, k, LANES), initially infinite."""
        leaf, n_dims, size = first_leaf + item, tree.n_dims, tree.n_dims * LANES
        kth, n_failed_tests = broadcast(dtype(math.inf)), 0
        scope = make_full_scope(queries, leaf, tree, home_leaves[leaf])
        node, cursor = get_first_node(scope, kth, p)
        while node != 0:
            near_mask, n_failed_tests = test_near_box(
                queries, leaf, ballot(kth > dtype(0)), tree, node, kth, p, n_failed_tests
            )
            other_leaf = node - tree.first_leaf
            remaining = get_filled_mask(tree, other_leaf) if near_mask != 0 and other_leaf >= 0 else 0
            while remaining != 0:
                points, offset, cutoff = queries.points, other_leaf * size, dtype(math.inf)
                rows, scores = score(tree.points, offset, remaining, points, leaf * size, n_dims, p, cutoff)
                for r in range(height):
                    if (remaining >> rows[r]) & 1 != 0 and ballot(scores[r] < kth) != 0:
                        kth = _insert_scores(min_scores, item * k * LANES, k, scores[r])
                    remaining &= ~(1 << rows[r])
            node, cursor = get_next_node(scope, kth, p, node, cursor, near_mask != 0 and other_leaf < 0)

    return find_min_scores


@cache
def make_nearest_search(
    metric_ops: MetricOps, tile: LeafTile, node_tests: NodeTests, has_indices: bool
) -> Callable[..., None]:
    """With `has_indices`, query i uses heap i. Otherwise heaps are by position in the batch.

    In the second case, only the top of each heap is meaningful.
    """
    exact_distance = metric_ops.exact_distance
    to_approx_distance = metric_ops.to_approx_distance
    score_to_distance = metric_ops.score_to_distance
    (score, height, dtype), (get_first_node, get_next_node, test_near_box, _, _) = tile, node_tests
    is_euclidean, offer_candidate = metric_ops.is_euclidean, offer_pair if has_indices else offer_distance

    @portable
    def compute_score_range(
        min_scores: Array, item: int, k: int, error_bound: ErrorBound, p: float
    ) -> tuple[Lanes, Lanes, Lanes]:
        """Return the range of scores that need exact distances, and the k-th nearest's rank in it."""
        inner, outer, ranks = broadcast(dtype(0)), broadcast(dtype(math.inf)), broadcast(np.int32(k))
        if min_scores.shape[0] > 0:
            approx_distance = score_to_distance(load_lanes(min_scores, (item * k + k - 1) * LANES), p)
            rel_factor, abs_error = error_bound.rel_factor, error_bound.abs_error
            outer = compute_candidate_threshold(approx_distance, rel_factor, abs_error)
            if not has_indices:
                min_distance = compute_lower_bound(approx_distance, rel_factor, abs_error)
                inner = max(compute_lower_bound(min_distance - abs_error, rel_factor, dtype(0)), dtype(0))
            if is_euclidean:
                inner, outer = inner * inner, outer * outer
            for slot in range(0 if has_indices else k - 1):
                ranks = select(load_lanes(min_scores, (item * k + slot) * LANES) < inner, ranks - 1, ranks)
        return inner, outer, ranks

    @portable
    def offer_rows(
        queries: BinaryBVH,
        leaf: int,
        tree: BinaryBVH,
        other_leaf: int,
        neighbor_masks: Lanes,
        state: tuple[Lanes, Lanes, Lanes],
        error_bound: ErrorBound,
        p: float,
        heaps: Heaps,
        first: int,
    ) -> tuple[Lanes, Lanes]:
        """Offer each lane's heap its `neighbor_masks`, and return the new score and index limits.

        Once the k-th distance is 0, only a row of lower index can enter the heap.
        """
        (ranks, limits, index_limits), lanes = state, get_thread_mask(ballot(neighbor_masks != 0))
        while lanes != 0:
            lane = find_lowest_bit(lanes)
            i = int(queries.order[np.uint64(leaf * LANES + lane)])
            remaining = int(get_lane_value(neighbor_masks, lane)) & ALL_LANES
            heap = i if has_indices else first + lane
            while remaining != 0:
                j = int(tree.order[np.uint64(other_leaf * LANES + find_lowest_bit(remaining))])
                if not has_indices or j < get_lane_value(index_limits, lane):
                    distance = exact_distance(queries.X, i, tree.X, j, p)
                    offer_candidate(heaps, heap, get_lane_value(ranks, lane), distance, j)
                remaining &= remaining - 1
            kth, is_own_lane = heaps.distances[np.uint64(heap), 0], is_in_mask(1 << lane)
            radius = (to_approx_distance(kth, np.float64(p)) + error_bound.abs_error) * error_bound.rel_factor
            limit = dtype(radius * radius if is_euclidean else radius)
            limits = select(is_own_lane, min(limits, limit), limits)
            if kth == 0:
                index_limit = np.int32(heaps.indices[np.uint64(heap), 0] if has_indices else 0)
                index_limits = select(is_own_lane, index_limit, index_limits)
            lanes &= lanes - 1
        return limits, index_limits

    @portable
    def find_nearest(
        item: int,
        first_leaf: int,
        queries: BinaryBVH,
        home_leaves: Array,
        tree: BinaryBVH,
        node_min_rows: Array,
        error_bound: ErrorBound,
        p: float,
        min_scores: Array,
        heaps: Heaps,
    ) -> None:
        """Fill the heaps of one leaf's queries. `min_scores` is empty without an approximate pass.

        With `has_indices`, `node_min_rows` holds the lowest row index under each node.
        """
        leaf, size, n_failed_tests = first_leaf + item, tree.n_words * LANES, 0
        inner, limits, ranks = compute_score_range(min_scores, item, heaps.distances.shape[1], error_bound, p)
        is_query = is_in_mask(get_filled_mask(queries, leaf))
        limits = select(is_query, limits, dtype(0))
        index_limits = select(is_query, broadcast(np.int32(NO_INDEX)), np.int32(0))
        scope = make_full_scope(queries, leaf, tree, home_leaves[leaf])
        node, cursor = get_first_node(scope, limits, p)
        while node != 0:
            min_row = node_min_rows[np.uint64(node)] if has_indices else np.int32(0)
            active_mask = ballot(index_limits > min_row)
            near_mask, n_failed_tests = test_near_box(
                queries, leaf, active_mask, tree, node, limits, p, n_failed_tests
            )
            other_leaf = node - tree.first_leaf
            if near_mask != 0 and other_leaf >= 0:
                neighbor_masks, cutoff = broadcast(np.int32(0)), lane_max(limits)
                while near_mask != 0:
                    query_values, values, offset = queries.tile_values, tree.tile_values, other_leaf * size
                    lanes, scores = score(
                        query_values, leaf * size, near_mask, values, offset, tree.n_words, p, cutoff
                    )
                    for r in range(height):
                        low, high = shuffle(inner, lanes[r]), shuffle(limits, lanes[r])
                        mask = ballot((scores[r] >= low) & (scores[r] <= high))
                        mask &= get_filled_mask(tree, other_leaf)
                        neighbor_masks = select(is_in_mask(1 << lanes[r]), np.int32(mask), neighbor_masks)
                        near_mask &= ~(1 << lanes[r])
                state, first = (ranks, limits, index_limits), item * LANES
                limits, index_limits = offer_rows(
                    queries, leaf, tree, other_leaf, neighbor_masks, state, error_bound, p, heaps, first
                )
            node, cursor = get_next_node(scope, limits, p, node, cursor, near_mask != 0)

    return find_nearest
