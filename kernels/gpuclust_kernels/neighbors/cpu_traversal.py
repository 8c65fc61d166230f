"""Depth-first traversal of the binary tree, one node at a time. See `node_tests.TreeOps`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.neighbors.node_tests import LevelRange, Scope, TreeOps, make_tile_comparison
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.lanes import Lanes

Cursor = tuple[int, int]  # the root of the current subtree, and its level
LINK_STAGE_LEVELS = 3  # tree levels that DBSCAN links in one stage, for rows of few columns


@inline
def _find_subtree(span: LevelRange, level: int) -> tuple[int, Cursor]:
    """The first subtree in `span` from `level` up: the home leaf at -1, then its ancestors' siblings."""
    home, _, stop_level, is_left_only = span
    while level < stop_level:
        root = home if level < 0 else (home >> level) ^ 1
        if not is_left_only or root & 1 == 0:
            return root, (root, level)
        level += 1
    return 0, (0, level)


@inline
def _get_first_node(scope: Scope, limit: Lanes, p: float) -> tuple[int, Cursor]:
    return _find_subtree(scope[1], scope[1][1])


@inline
def _get_next_node(
    scope: Scope, limit: Lanes, p: float, node: int, cursor: Cursor, should_descend: bool
) -> tuple[int, Cursor]:
    if should_descend:
        return 2 * node, cursor
    root, level = cursor
    while node != root and node & 1 == 1:
        node >>= 1
    if node != root:
        return node + 1, cursor
    return _find_subtree(scope[1], level + 1)


@cache
def _make_tree_ops(tile: LeafTile) -> TreeOps:
    return TreeOps(_get_first_node, _get_next_node, make_tile_comparison(tile), 0)


def make_tree_ops(accumulate: Callable[..., Any], tile: LeafTile, n_dims: int) -> TreeOps:
    return _make_tree_ops(tile)


def for_each_node(
    item: Callable[..., None], first_leaf: int, n_levels: int, item_ns: float, *args: Any
) -> None:
    """Call ``item(i, first, *args)`` for node ``first + i`` of `n_levels` levels above the leaves."""
    for level in range(1, n_levels + 1):
        threads.for_each(item, first_leaf >> level, item_ns, first_leaf >> level, *args)
