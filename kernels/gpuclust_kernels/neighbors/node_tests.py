"""Tests of a leaf of queries against a BVH node: against its box or, for a leaf, against its rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.distances.leaf_tile import MAX_LOW_DIM_FEATURES, LeafTile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.neighbors.bvh import BinaryBVH, get_filled_mask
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
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

MAX_FAILED_BOX_TESTS = (
    # After this many consecutive box tests of high-dimensional rows prune nothing, only one box in this many
    # is tested.
    16
)


class RadiusThresholds(NamedTuple):
    """A pair with a score of at most `inner` is within `eps`, and one above `outer` is beyond it."""

    eps: float
    inner: float
    outer: float
    p: float  # the tile's parameter: Minkowski's order, or the squared quantization step


# A scope is what one query leaf traverses: (query boxes, query node, boxes, n_dims) and a level range. That
# is (home, start_level, stop_level, is_left_only): the siblings of the ancestors of the leaf node `home`,
# from `start_level` up to `stop_level`, where level -1 stands for `home` itself. With `is_left_only` a
# traversal skips right siblings; without, it starts at level -1.
LevelRange = tuple[int, int, int, bool]
Scope = tuple[tuple[Array, int, Array, int], LevelRange]


class TreeOps(NamedTuple):
    """The traversal primitives of one compilation target.

    ``get_first_node(scope, limit, p)`` and ``get_next_node(scope, limit, p, node, cursor, should_descend)``
    return a node, or 0 at the end, and a cursor. Nodes near the scope's home come first, and descendants of
    `node` only if `should_descend`. A target may skip levels, and nodes beyond `limit` in every lane.

    ``compare_leaves(queries, leaf, active_mask, tree, other_leaf, thresholds)`` scores at least one lane of
    `active_mask` against `other_leaf`. It returns each lane's mask of rows within `thresholds.outer`, a
    superset of those that are beyond `thresholds.inner`, whether any such row exists, and the lanes that
    remain.
    """

    get_first_node: Callable[..., tuple[int, Any]]
    get_next_node: Callable[..., tuple[int, Any]]
    compare_leaves: Callable[..., tuple[Lanes, Lanes, bool, int]]
    static_n_dims: int  # the number of dimensions if the kernels are specialized for it, else 0


class NodeTests(NamedTuple):
    """The traversal and the tests that the search kernels call, specialized for a metric and a target."""

    get_first_node: Callable[..., tuple[int, Any]]
    get_next_node: Callable[..., tuple[int, Any]]
    test_near_box: Callable[..., tuple[int, int]]
    test_within_box: Callable[..., int]
    find_neighbors: Callable[..., tuple[Lanes, int]]


@portable
def make_scope(queries: BinaryBVH, leaf: int, tree: BinaryBVH, level_range: LevelRange) -> Scope:
    return (queries.boxes, queries.first_leaf + leaf, tree.boxes, tree.n_dims), level_range


@portable
def make_full_scope(queries: BinaryBVH, leaf: int, tree: BinaryBVH, home_leaf: int) -> Scope:
    return make_scope(queries, leaf, tree, (tree.first_leaf + home_leaf, -1, tree.height, False))


def make_tile_comparison(tile: LeafTile) -> Callable[..., tuple[Lanes, Lanes, bool, int]]:
    score, height, _ = tile

    @portable
    def compare_leaves(
        queries: BinaryBVH,
        leaf: int,
        active_mask: int,
        tree: BinaryBVH,
        other_leaf: int,
        thresholds: RadiusThresholds,
    ) -> tuple[Lanes, Lanes, bool, int]:
        """`TreeOps.compare_leaves` for the first `height` lanes of `active_mask`."""
        size, filled_mask, n_words = tree.n_words * LANES, get_filled_mask(tree, other_leaf), tree.n_words
        lanes, scores = score(
            queries.tile_values,
            leaf * size,
            active_mask,
            tree.tile_values,
            other_leaf * size,
            n_words,
            thresholds.p,
            thresholds.outer,
        )
        within, ambiguous, ambiguous_rows = broadcast(np.int32(0)), broadcast(np.int32(0)), 0
        for r in range(height):
            near_mask = ballot(scores[r] <= thresholds.outer) & filled_mask
            within = select(is_in_mask(1 << lanes[r]), np.int32(near_mask), within)
            ambiguous_rows |= near_mask & ballot(scores[r] > thresholds.inner)
            active_mask &= ~(1 << lanes[r])
        if ambiguous_rows != 0:
            for r in range(height):
                beyond = np.int32(ballot(scores[r] > thresholds.inner))
                ambiguous = select(is_in_mask(1 << lanes[r]), beyond, ambiguous)
        return within, ambiguous, ambiguous_rows != 0, active_mask

    return compare_leaves


def _make_box_test(
    metric_ops: MetricOps, dtype: type, static_n_dims: int, uses_farthest_point: bool
) -> Callable[..., int]:
    accumulate = metric_ops.accumulate

    @portable
    def test_box(queries: BinaryBVH, leaf: int, tree: BinaryBVH, node: int, limit: Lanes, p: float) -> int:
        """Return the mask of lanes whose score to the box's nearest, or farthest, point is within `limit`."""
        n_dims, zero = static_n_dims if static_n_dims > 0 else tree.n_dims, broadcast(dtype(0))
        score, box = zero, 2 * node * n_dims
        for column in range(n_dims):
            x = load_lanes(queries.points, (leaf * n_dims + column) * LANES)
            low, high = tree.boxes[np.uint64(box + column)], tree.boxes[np.uint64(box + n_dims + column)]
            if uses_farthest_point:
                score = accumulate(score, max(high - x, x - low), zero, p)
            else:
                score = accumulate(score, x, min(max(x, low), high), p)
        return ballot(score <= limit)

    return test_box


@cache
def make_node_tests(metric_ops: MetricOps, dtype: type, ops: TreeOps) -> NodeTests:
    exact_distance = metric_ops.exact_distance
    compare_leaves = ops.compare_leaves
    static_n_dims = ops.static_n_dims
    test_nearest_point = _make_box_test(metric_ops, dtype, static_n_dims, False)

    @portable
    def test_near_box(
        queries: BinaryBVH,
        leaf: int,
        active_mask: int,
        tree: BinaryBVH,
        node: int,
        limit: Lanes,
        p: float,
        n_failed_tests: int,
    ) -> tuple[int, int]:
        """Return the active lanes that may have a row within `limit` under `node`, and `n_failed_tests`.

        `n_failed_tests` counts the boxes since one last pruned a lane, which high-dimensional boxes rarely
        do.
        """
        if active_mask == 0 or tree.sizes[np.uint64(node)] == 0:
            return 0, n_failed_tests
        if (
            static_n_dims == 0
            and tree.n_dims > MAX_LOW_DIM_FEATURES
            and n_failed_tests >= MAX_FAILED_BOX_TESTS
            and n_failed_tests % MAX_FAILED_BOX_TESTS != 0
        ):
            return active_mask, n_failed_tests + 1
        near_mask = active_mask & test_nearest_point(queries, leaf, tree, node, limit, p)
        return near_mask, n_failed_tests + 1 if near_mask == active_mask else 0

    @portable
    def refine_pairs(
        queries: BinaryBVH,
        leaf: int,
        tree: BinaryBVH,
        other_leaf: int,
        neighbor_masks: Lanes,
        ambiguous: Lanes,
        thresholds: RadiusThresholds,
    ) -> Lanes:
        """Compute exact distances for `ambiguous`, and clear those beyond `eps` in `neighbor_masks`."""
        lanes = get_thread_mask(ballot(ambiguous != 0))
        while lanes != 0:
            lane = find_lowest_bit(lanes)
            i = int(queries.order[leaf * LANES + lane])
            remaining = int(get_lane_value(ambiguous, lane)) & ALL_LANES
            while remaining != 0:
                j = int(tree.order[other_leaf * LANES + find_lowest_bit(remaining)])
                if exact_distance(queries.X, i, tree.X, j, thresholds.p) > thresholds.eps:
                    neighbor_masks = select(
                        is_in_mask(1 << lane), neighbor_masks ^ (remaining & -remaining), neighbor_masks
                    )
                remaining &= remaining - 1
            lanes &= lanes - 1
        return neighbor_masks

    @portable
    def find_neighbors(
        queries: BinaryBVH,
        leaf: int,
        active_mask: int,
        tree: BinaryBVH,
        other_leaf: int,
        thresholds: RadiusThresholds,
    ) -> tuple[Lanes, int]:
        """Return the neighbors in `other_leaf` of some lanes of `active_mask`, and the other lanes."""
        neighbor_masks, ambiguous, has_ambiguous, active_mask = compare_leaves(
            queries, leaf, active_mask, tree, other_leaf, thresholds
        )
        if has_ambiguous:
            neighbor_masks = refine_pairs(
                queries, leaf, tree, other_leaf, neighbor_masks, ambiguous & neighbor_masks, thresholds
            )
        return neighbor_masks, active_mask

    test_within_box = _make_box_test(metric_ops, dtype, static_n_dims, True)
    return NodeTests(ops.get_first_node, ops.get_next_node, test_near_box, test_within_box, find_neighbors)
