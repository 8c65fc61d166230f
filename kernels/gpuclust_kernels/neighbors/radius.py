"""Radius searches in a BVH. One work item traverses the tree for one leaf of queries.

The search stores no neighbors and stops counting early, as in FDBSCAN (Prokopenko, Lebrun-Grandie and Arndt,
"Fast tree-based algorithms for DBSCAN for low-dimensional data on GPUs", 2023).
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.neighbors.bvh import BinaryBVH, get_filled_mask
from gpuclust_kernels.neighbors.node_tests import NodeTests, RadiusThresholds, make_full_scope
from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    count_bits,
    find_lowest_bit,
    is_in_mask,
    load_lanes,
    shuffle,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

NO_LABEL = 2**31 - 1


@portable
def _add_count(sums: Lanes, neighbor_masks: Lanes, weights: Array, first: int) -> Lanes:
    return sums + count_bits(neighbor_masks)


@portable
def _add_weight(sums: Lanes, neighbor_masks: Lanes, weights: Array, first: int) -> Lanes:
    for lane in range(LANES):
        sums = select((neighbor_masks >> lane) & 1 != 0, sums + weights[np.uint64(first + lane)], sums)
    return sums


@cache
def make_weight_kernel(node_tests: NodeTests, is_weighted: bool) -> Callable[..., None]:
    get_first_node, get_next_node, test_near_box, test_within_box, find_neighbors = node_tests
    add_neighbors, dtype = (_add_weight, np.float64) if is_weighted else (_add_count, np.int32)

    @portable
    def sum_neighbor_weights(
        leaf: int,
        tree: BinaryBVH,
        thresholds: RadiusThresholds,
        is_compact: Array,
        weights: Array,
        node_weights: Array,
        early_exit_weight: float,
        out: Array,
    ) -> None:
        """Sum each row's neighbor weights into `out`, nearest nodes first, up to `early_exit_weight`.

        `weights` and `out` have an entry for each position, `is_compact` and `node_weights` for each node. A
        node that lies entirely within `eps` contributes its entry in `node_weights`.
        """
        sums, active_mask, n_failed_tests = broadcast(dtype(0)), get_filled_mask(tree, leaf), 0
        scope = make_full_scope(tree, leaf, tree, leaf)
        node, cursor = get_first_node(scope, thresholds.outer, thresholds.p)
        while node != 0:
            near_mask, n_failed_tests = test_near_box(
                tree, leaf, active_mask, tree, node, thresholds.outer, thresholds.p, n_failed_tests
            )
            other_leaf = node - tree.first_leaf
            if near_mask != 0 and is_compact[np.uint64(node)] != 0:
                inside_mask = (
                    test_within_box(tree, leaf, tree, node, thresholds.inner, thresholds.p) & near_mask
                )
                if inside_mask == near_mask or other_leaf >= 0:
                    sums = select(is_in_mask(inside_mask), sums + node_weights[np.uint64(node)], sums)
                    near_mask ^= inside_mask
            if near_mask != 0 and other_leaf >= 0:
                neighbor_masks = broadcast(np.int32(0))
                while near_mask != 0:
                    batch_neighbors, near_mask = find_neighbors(
                        tree, leaf, near_mask, tree, other_leaf, thresholds
                    )
                    neighbor_masks = neighbor_masks | batch_neighbors
                sums = add_neighbors(sums, neighbor_masks, weights, other_leaf * LANES)
            if near_mask == 0:
                active_mask &= ballot(sums < early_exit_weight)
                if active_mask == 0:
                    break
            node, cursor = get_next_node(scope, thresholds.outer, thresholds.p, node, cursor, near_mask != 0)
        store_lanes(out, leaf * LANES, sums)

    return sum_neighbor_weights


@cache
def make_label_kernel(node_tests: NodeTests) -> Callable[..., None]:
    get_first_node, get_next_node, test_near_box, _, find_neighbors = node_tests

    @portable
    def find_min_labels(
        leaf: int,
        queries: BinaryBVH,
        query_mask: Array,
        tree: BinaryBVH,
        thresholds: RadiusThresholds,
        labels: Array,
        node_min_labels: Array,
        out: Array,
    ) -> None:
        """Write to `out` the minimum of the `labels` within `eps` of each query in `query_mask`.

        `query_mask` and `out` are indexed by position in `queries`, `labels` by position in `tree`, and
        `node_min_labels` by node.
        """
        min_labels = broadcast(np.int32(NO_LABEL))
        active_mask = ballot(load_lanes(query_mask, leaf * LANES) != 0)
        if active_mask == 0:
            store_lanes(out, leaf * LANES, min_labels)
            return
        scope, n_failed_tests = make_full_scope(queries, leaf, tree, leaf & (tree.first_leaf - 1)), 0
        node, cursor = get_first_node(scope, thresholds.outer, thresholds.p)
        while node != 0:
            open_mask = active_mask & ballot(min_labels > node_min_labels[np.uint64(node)])
            other_leaf = node - tree.first_leaf
            near_mask, n_failed_tests = test_near_box(
                queries, leaf, open_mask, tree, node, thresholds.outer, thresholds.p, n_failed_tests
            )
            while near_mask != 0 and other_leaf >= 0:
                neighbor_masks, near_mask = find_neighbors(
                    queries, leaf, near_mask, tree, other_leaf, thresholds
                )
                leaf_labels = load_lanes(labels, other_leaf * LANES)
                remaining = ballot(leaf_labels != NO_LABEL)
                while remaining != 0:
                    label = shuffle(leaf_labels, find_lowest_bit(remaining))
                    label_mask = ballot(leaf_labels == label)
                    min_labels = select(
                        (neighbor_masks & label_mask) != 0, min(min_labels, label), min_labels
                    )
                    remaining &= ~label_mask
            node, cursor = get_next_node(scope, thresholds.outer, thresholds.p, node, cursor, near_mask != 0)
        store_lanes(out, leaf * LANES, min_labels)

    return find_min_labels
