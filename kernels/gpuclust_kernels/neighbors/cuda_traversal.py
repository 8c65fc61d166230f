"""A warp's traversal of the tree, TIER_LEVELS levels at a time. See `node_tests.TreeOps`.

A node has LANES descendants TIER_LEVELS levels below it. Each lane tests the box of one against the box of
the query leaf, so one step replaces up to 62 dependent steps of a binary traversal. The stack is a register:
bit `level` of a lane's `pending` word is set while its descendant at that level remains to be visited.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.distances.metric_ops import add_gower_bound
from gpuclust_kernels.neighbors.bvh import BinaryBVH, get_filled_mask
from gpuclust_kernels.neighbors.node_tests import RadiusThresholds, Scope, TreeOps, make_tile_comparison
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_max
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes, load_lanes, shuffle
from gpuclust_kernels.runtime.primitives import Array, Number, select

TIER_LEVELS = 5  # log2(LANES)
MAX_UNROLLED_DIMS = 4  # up to this many columns, a kernel is compiled for their exact number
_BLOCK_LEVELS = 10  # of one launch of `for_each_node`: 512 threads start at its lowest level

Cursor = tuple[Number, Number]  # the level of the current node, and `pending`
LINK_STAGE_LEVELS = TIER_LEVELS  # tree levels that DBSCAN links in one stage, for rows of few columns


@device_function
def _ballot_int32(condition: bool) -> Number:
    return np.int32(cuda.ballot_sync(ALL_LANES, condition))


@device_function
def _find_highest_bit(word: Number) -> Number:
    return np.int32(31 - cuda.clz(word))


@device_function
def _get_descendant(parent: Number, level: Number, home: int, lane_index: int) -> Number:
    """The highest lane comes first: the ancestor of `home` if `parent` has it, else the leftmost node."""
    ancestor = np.int32(home) >> level
    first = select(ancestor >> TIER_LEVELS == parent, ancestor, parent << TIER_LEVELS)
    return np.int32(first ^ (LANES - 1) ^ lane_index)


def _make_traversal(
    accumulate: Callable[..., Any], dtype: type, static_n_dims: int
) -> tuple[Callable[..., Any], ...]:
    @device_function
    def is_candidate(scope: Scope, node: int, level: Number, limit: float, p: float) -> bool:
        """Whether `node` overlaps the leaves in `scope`, and its box is within `limit` of the query box."""
        (query_boxes, query_node, boxes, tree_n_dims), (home, start_level, stop_level, is_left_only) = scope
        first = home >> stop_level << stop_level
        stop = home >> start_level << start_level if is_left_only else first + (1 << stop_level)
        if node << level >= stop or (node + 1) << level <= first:
            return False
        n_dims, score = static_n_dims if static_n_dims > 0 else tree_n_dims, dtype(0)
        box, query_box = 2 * node * n_dims, 2 * query_node * n_dims
        for column in range(n_dims):
            above = boxes[np.uint64(box + column)] - query_boxes[np.uint64(query_box + n_dims + column)]
            below = query_boxes[np.uint64(query_box + column)] - boxes[np.uint64(box + n_dims + column)]
            score = accumulate(score, max(max(above, below), dtype(0)), dtype(0), p)
        return score <= limit

    @device_function
    def get_next_node(
        scope: Scope, limit: Lanes, p: float, node: Number, cursor: Cursor, should_descend: bool
    ) -> tuple[int, Cursor]:
        (level, pending), home, parent = cursor, scope[1][0], np.int32(node >> TIER_LEVELS)
        if should_descend:
            level, parent = np.int32(level - TIER_LEVELS), np.int32(node)
            descendant = _get_descendant(parent, level, home, get_lane_id())
            if is_candidate(scope, descendant, level, reduce_max(limit, LANES), p):
                pending = np.int32(pending | 1 << level)
        has_node, lanes = _ballot_int32(pending != 0) != 0, _ballot_int32((pending >> level) & 1 != 0)
        while has_node and lanes == 0:
            level, parent = np.int32(level + TIER_LEVELS), np.int32(parent >> TIER_LEVELS)
            lanes = _ballot_int32((pending >> level) & 1 != 0)
        chosen = _find_highest_bit(lanes)
        pending = select(get_lane_id() == chosen, np.int32(pending ^ 1 << level), pending)
        return select(has_node, np.int64(_get_descendant(parent, level, home, chosen)), 0), (level, pending)

    @device_function
    def get_first_node(scope: Scope, limit: Lanes, p: float) -> tuple[int, Cursor]:
        """Starts at or above the level of the scope's root. Above the tree's root, the ancestor is node 0."""
        level = np.int32((max(scope[1][2], 1) + TIER_LEVELS - 1) // TIER_LEVELS * TIER_LEVELS)
        return get_next_node(scope, limit, p, scope[1][0] >> level, (level, np.int32(0)), True)

    return get_first_node, get_next_node


def _make_register_comparison(
    accumulate: Callable[..., Any], dtype: type, static_n_dims: int
) -> Callable[..., Any]:
    @device_function
    def load_row(points: Array, leaf: int) -> tuple[Number, ...]:
        """This lane's row, padded to MAX_UNROLLED_DIMS columns with copies that the compiler removes."""
        offset = leaf * static_n_dims * LANES
        return (
            load_lanes(points, offset),
            load_lanes(points, offset + min(1, static_n_dims - 1) * LANES),
            load_lanes(points, offset + min(2, static_n_dims - 1) * LANES),
            load_lanes(points, offset + min(3, static_n_dims - 1) * LANES),
        )

    @device_function
    def compare_leaves(
        queries: BinaryBVH,
        leaf: int,
        active_mask: int,
        tree: BinaryBVH,
        other_leaf: int,
        thresholds: RadiusThresholds,
    ) -> tuple[Lanes, Lanes, bool, int]:
        """Score all of `active_mask`. A row that is ambiguous for one query counts as ambiguous for all."""
        query, row = load_row(queries.points, leaf), load_row(tree.points, other_leaf)
        remaining, within, max_score = np.int32(active_mask), np.int32(0), dtype(-math.inf)
        while remaining != 0:
            source = _find_highest_bit(remaining)
            remaining = np.int32(remaining ^ 1 << source)
            score = accumulate(dtype(0), row[0], shuffle(query[0], source), thresholds.p)
            if static_n_dims > 1:
                score = accumulate(score, row[1], shuffle(query[1], source), thresholds.p)
            if static_n_dims > 2:
                score = accumulate(score, row[2], shuffle(query[2], source), thresholds.p)
            if static_n_dims > 3:
                score = accumulate(score, row[3], shuffle(query[3], source), thresholds.p)
            within = select(get_lane_id() == source, _ballot_int32(score <= thresholds.outer), within)
            max_score = select(score <= thresholds.outer, max(max_score, score), max_score)
        ambiguous = _ballot_int32(max_score > thresholds.inner)
        return np.int32(within & get_filled_mask(tree, other_leaf)), ambiguous, ambiguous != 0, 0

    return compare_leaves


@cache
def _make_tree_ops(accumulate: Callable[..., Any], tile: LeafTile, n_dims: int) -> TreeOps:
    get_first_node, get_next_node = _make_traversal(accumulate, tile.dtype, n_dims)
    compare_leaves = (
        _make_register_comparison(accumulate, tile.dtype, n_dims) if n_dims else make_tile_comparison(tile)
    )
    return TreeOps(get_first_node, get_next_node, compare_leaves, n_dims)


def make_tree_ops(accumulate: Callable[..., Any], tile: LeafTile, n_dims: int) -> TreeOps:
    is_unrolled = n_dims <= MAX_UNROLLED_DIMS and accumulate is not add_gower_bound
    return _make_tree_ops(accumulate, tile, n_dims if is_unrolled else 0)


@cache
def _make_level_kernel(item: Callable[..., None]) -> Callable[..., None]:
    def visit_levels(first_node: int, n_levels: int, args: tuple[Any, ...]) -> None:
        """A block takes one subtree of `n_levels` levels, with a barrier after each level."""
        for level in range(n_levels):
            n_nodes = 1 << (n_levels - 1 - level)
            if cuda.threadIdx.x < n_nodes:
                item(cuda.blockIdx.x * n_nodes + cuda.threadIdx.x, first_node >> level, *args)
            cuda.syncthreads()

    visit_levels.__qualname__ = f"for_each_node({item.__qualname__})"
    return visit_levels


def for_each_node(
    item: Callable[..., None], first_leaf: int, n_levels: int, item_ns: float, *args: Any
) -> None:
    """Queue ``item(i, first, *args)`` for node ``first + i`` of `n_levels` levels above the leaves."""
    for level in range(0, n_levels, _BLOCK_LEVELS):
        first_node, block_levels = first_leaf >> (level + 1), min(_BLOCK_LEVELS, n_levels - level)
        threads = 1 << (block_levels - 1)
        launch_kernel(
            _make_level_kernel(item), first_node // threads, threads, first_node, block_levels, args
        )
