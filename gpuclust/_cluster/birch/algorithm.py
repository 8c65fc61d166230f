"""BIRCH's first phase: summarize a stream of rows as a CF tree with a bounded number of subclusters.

Zhang, Ramakrishnan and Livny, "BIRCH: An Efficient Data Clustering Method for Very Large Databases", SIGMOD
1996. The numerically stable clustering features are from Lang and Schubert, "BETULA: Numerically Stable
CF-Trees for BIRCH Clustering", SISAP 2020.
"""

import math
import sys

import numpy as np

from gpuclust._cluster.birch.protocol import (
    CFTree,
    CFTreeArrays,
    CFTreeFactory,
    ClusteringFeatures,
    MergeLimits,
)

# A rebuild allows this fraction of the subclusters to merge with their nearest neighbor. A lower value needs
# more rebuilds, and a higher one leaves the tree further below `max_subclusters`.
MERGED_FRACTION = 0.4
SQ_THRESHOLD_MARGIN = 1.2  # factor over those merges' squared radii, to allow a third row in high dimensions
MIN_LIMIT_GROWTH = 1.01  # factor per rebuild, which bounds the number of rebuilds


def make_empty_tree(n_features: int, branching_factor: int) -> CFTreeArrays:
    node_entries = np.full((1, branching_factor + 1), -1, np.int32)
    return CFTreeArrays(
        np.empty(0), np.empty((0, n_features)), np.empty(0), np.empty(0, np.int32), node_entries, 0
    )


def raise_limits(limits: MergeLimits, sq_radii: np.ndarray, costs: np.ndarray) -> MergeLimits:
    """Return limits that allow the cheapest MERGED_FRACTION of the merges that `limits` rejects.

    `sq_radii` and `costs` describe each subcluster's merge with its nearest neighbor.
    """
    is_rejected = (sq_radii > limits.threshold * limits.threshold) | (costs > limits.cost)
    sq_threshold = cost = sys.float_info.min
    if is_rejected.any():
        cost = float(np.sort(costs[is_rejected])[int(MERGED_FRACTION * is_rejected.sum())])
        sq_threshold = SQ_THRESHOLD_MARGIN * float(sq_radii[costs <= cost].max())
    threshold = max(math.nextafter(math.sqrt(sq_threshold), math.inf), limits.threshold * MIN_LIMIT_GROWTH)
    return MergeLimits(
        threshold, cost if limits.cost == math.inf else max(cost, limits.cost * MIN_LIMIT_GROWTH)
    )


def _sort_subclusters_by_count(tree: CFTreeArrays) -> ClusteringFeatures:
    """Return the subclusters by descending count, so that small ones merge into large ones."""
    leaves = np.flatnonzero(tree.children < 0)
    return tree.get_features(leaves[np.argsort(-tree.counts[leaves], kind="stable")])


class CFTreeBuilder:
    """Builds a tree of at most `max_subclusters` subclusters, independent of how the rows are batched."""

    def __init__(
        self, make_tree: CFTreeFactory, initial_tree: CFTreeArrays, limits: MergeLimits, max_subclusters: int
    ) -> None:
        self._make_tree, self._initial_tree = make_tree, initial_tree
        self.limits, self._max_subclusters = limits, max_subclusters
        self._tree: CFTree | None = None

    def add_rows(self, rows: np.ndarray) -> None:
        self._insert_features(ClusteringFeatures(np.ones(1), rows, np.zeros(1)))

    def add_tree(self, other: CFTreeArrays) -> None:
        """Insert the subclusters of the tree `other`."""
        self._insert_features(_sort_subclusters_by_count(other))

    def _insert_features(self, features: ClusteringFeatures) -> None:
        if self._tree is None:
            sample_rows = self._initial_tree.means if len(self._initial_tree.means) > 1 else features.means
            self._tree = self._make_tree(self._initial_tree, sample_rows)
        while len(features.means):
            n_inserted = self._tree.insert_features(features, self.limits, self._max_subclusters)
            features = features.slice_from(n_inserted)
            while len(self._tree) > self._max_subclusters:
                self.limits = raise_limits(self.limits, *self._tree.compute_nearest_merges())
                self._tree = self._rebuild_tree(self._tree.to_arrays())

    def _rebuild_tree(self, old: CFTreeArrays) -> CFTree:
        features = _sort_subclusters_by_count(old)
        tree = self._make_tree(
            make_empty_tree(old.means.shape[1], old.node_entries.shape[1] - 1), features.means
        )
        tree.insert_features(features, self.limits, sys.maxsize)
        return tree

    def to_arrays(self) -> CFTreeArrays:
        """Return a copy of the tree without its spare capacity."""
        *arrays, root = self._initial_tree if self._tree is None else self._tree.to_arrays()
        return CFTreeArrays._make([*map(np.array, arrays), root])
