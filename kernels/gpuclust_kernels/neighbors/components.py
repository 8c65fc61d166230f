"""Connected components of the core rows, by union-find during the traversal and without an edge list.

Each leaf is first linked internally, and then to the subtrees on its left, a few levels in each stage.
Between stages, every node gets a *component*: a member of the one set that holds all its core rows, if there
is such a set. A traversal skips a node of its own component, and needs only one edge to any other. The work
therefore depends on the number of remaining sets, not on the number of pairs within `eps`.

`is_core` (int8) and `parent` (int32) have an entry for each position, and `node_components` for each node.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.common.union_find import find_root, union_sets
from gpuclust_kernels.neighbors.bvh import BinaryBVH
from gpuclust_kernels.neighbors.node_tests import NodeTests, RadiusThresholds, make_scope
from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    Lanes,
    ballot,
    find_lowest_bit,
    get_lane_value,
    get_thread_mask,
    is_in_mask,
    lane_or,
    load_lanes,
    shuffle,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

NO_CORE, MIXED = -1, -2  # special values of a node's component


@portable
def _get_core_mask(is_core: Array, leaf: int) -> int:
    return ballot(load_lanes(is_core, leaf * LANES) != 0)


@portable
def _replace_with_roots(parent: Array, members: Lanes, lanes: int) -> Lanes:
    """Replace the `members` in the mask `lanes` by their roots, in every lane that holds them."""
    roots = members
    while lanes != 0:
        member = shuffle(members, find_lowest_bit(lanes))
        roots = select(members == member, np.int32(find_root(parent, member)), roots)
        lanes &= ballot(members != member)
    return roots


@portable
def update_leaf_component(leaf: int, is_core: Array, parent: Array, node_components: Array) -> None:
    """Point one leaf's core rows at their roots, and write its component. No union runs concurrently."""
    core_mask, component = _get_core_mask(is_core, leaf), NO_CORE
    if core_mask != 0:
        roots = _replace_with_roots(parent, load_lanes(parent, leaf * LANES), core_mask)
        store_lanes(parent, leaf * LANES, roots)
        component = int(shuffle(roots, find_lowest_bit(core_mask)))
        component = MIXED if core_mask & ballot(roots != component) != 0 else component
    node_components[node_components.shape[0] // 2 + leaf] = component


@portable
def merge_components(i: int, first: int, node_components: Array) -> None:
    """Compute the component of node ``first + i`` from its children."""
    left, right = int(node_components[2 * (first + i)]), int(node_components[2 * (first + i) + 1])
    is_mixed = left != right and left != NO_CORE and right != NO_CORE
    node_components[first + i] = MIXED if is_mixed else right if left == NO_CORE else left


@cache
def make_leaf_link_kernel(node_tests: NodeTests) -> Callable[..., None]:
    find_neighbors = node_tests.find_neighbors

    @portable
    def link_within_leaf(
        leaf: int, tree: BinaryBVH, thresholds: RadiusThresholds, is_core: Array, parent: Array
    ) -> None:
        """Link one leaf's core rows by breadth-first search on lane masks, before any other union."""
        unreached, roots = _get_core_mask(is_core, leaf), load_lanes(parent, leaf * LANES)
        while unreached != 0:
            first = find_lowest_bit(unreached)
            members = frontier = 1 << first
            while frontier != 0 and unreached & ~members != 0:
                neighbor_masks, frontier = find_neighbors(tree, leaf, frontier, tree, leaf, thresholds)
                reached = int(lane_or(neighbor_masks)) & unreached & ~members
                members, frontier = members | reached, frontier | reached
            roots = select(is_in_mask(members), np.int32(leaf * LANES + first), roots)
            unreached &= ~members
        store_lanes(parent, leaf * LANES, roots)

    return link_within_leaf


@portable
def _union_neighbors(
    parent: Array, members: Lanes, neighbor_masks: Lanes, first: int, is_one_component: bool
) -> Lanes:
    """Union each lane's set with its `neighbor_masks` in the leaf that starts at position `first`."""
    hit_mask = ballot(neighbor_masks != 0)
    lanes = get_thread_mask(hit_mask)
    while lanes != 0:
        root = int(get_lane_value(members, find_lowest_bit(lanes)))
        remaining = int(get_lane_value(neighbor_masks, find_lowest_bit(lanes))) & ALL_LANES
        while remaining != 0:
            neighbor_parent = int(parent[np.uint64(first + find_lowest_bit(remaining))])
            if neighbor_parent != root:
                root = union_sets(parent, root, neighbor_parent)
            remaining = 0 if is_one_component else remaining & (remaining - 1)
        lanes &= lanes - 1
    return _replace_with_roots(parent, members, hit_mask)


@cache
def make_tree_link_kernel(node_tests: NodeTests) -> Callable[..., None]:
    get_first_node, get_next_node, test_near_box, _, find_neighbors = node_tests

    @portable
    def link_across_leaves(
        leaf: int,
        tree: BinaryBVH,
        thresholds: RadiusThresholds,
        is_core: Array,
        parent: Array,
        node_components: Array,
        start: int,
        stop: int,
    ) -> None:
        """Link one leaf to the subtrees on its left at the levels from `start` to `stop`.

        `members` holds a member of each row's set. If another thread's union makes it stale, the only effect
        is redundant work.
        """
        core_mask, members = _get_core_mask(is_core, leaf), load_lanes(parent, leaf * LANES)
        if core_mask == 0:
            return
        scope, n_failed_tests = make_scope(tree, leaf, tree, (tree.first_leaf + leaf, start, stop, True)), 0
        node, cursor = get_first_node(scope, thresholds.outer, thresholds.p)
        while node != 0:
            component, other_leaf = int(node_components[np.uint64(node)]), node - tree.first_leaf
            near_mask = 0 if component == NO_CORE else core_mask
            if component >= 0:
                members = _replace_with_roots(parent, members, core_mask & -core_mask)
                near_mask &= ballot(members != find_root(parent, component))
            near_mask, n_failed_tests = test_near_box(
                tree, leaf, near_mask, tree, node, thresholds.outer, thresholds.p, n_failed_tests
            )
            while near_mask != 0 and other_leaf >= 0:
                neighbor_masks, near_mask = find_neighbors(
                    tree, leaf, near_mask, tree, other_leaf, thresholds
                )
                neighbor_masks = neighbor_masks & _get_core_mask(is_core, other_leaf)
                if ballot(neighbor_masks != 0) != 0:
                    members = _union_neighbors(
                        parent, members, neighbor_masks, other_leaf * LANES, component >= 0
                    )
                    if component >= 0 and near_mask != 0:
                        near_mask &= ballot(members != find_root(parent, component))
            node, cursor = get_next_node(scope, thresholds.outer, thresholds.p, node, cursor, near_mask != 0)

    return link_across_leaves
