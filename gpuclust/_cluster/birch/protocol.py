"""The interface of BIRCH's CF tree. Every array is a NumPy array, whatever the backend."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

# A tree is sparse, and its nodes split evenly, once the nodes beyond the first number hold more slots per
# subcluster than the second.
MAX_NODES_BEFORE_EVEN_SPLITS = 32
MAX_SLOTS_PER_SUBCLUSTER = 8


class ClusteringFeatures(NamedTuple):
    """Clustering features. Unlike sums and sums of squares, these do not cancel far from the origin."""

    counts: np.ndarray  # float64
    means: np.ndarray
    deviations: np.ndarray  # the sum of squared distances from the mean

    def slice_from(self, first: int) -> "ClusteringFeatures":
        """Return the features from index `first` on. A count or deviation shared by all of them is kept."""
        return ClusteringFeatures._make(
            array[first:] if len(array) == len(self.means) else array for array in self
        )


class MergeLimits(NamedTuple):
    """The conditions under which two clustering features may merge.

    A cost's squared distance is summed as ``(a + c) + (b + d)``, where each term covers every fourth column.
    """

    threshold: float  # on the radius: the root of the mean squared distance from the mean
    cost: float  # on the increase of the summed deviations, which is Ward's criterion


class CFTreeArrays(NamedTuple):
    """The entries (clustering features) and the nodes that list them, both indexed in order of creation."""

    counts: np.ndarray
    means: np.ndarray
    deviations: np.ndarray  # zero for inner entries
    children: np.ndarray  # int32: the node that each entry summarizes, or -1 for a subcluster
    # int32 (n_nodes, branching_factor + 1), padded with -1; full only during a split
    node_entries: np.ndarray
    root: int

    def get_features(self, entries: np.ndarray) -> ClusteringFeatures:
        return ClusteringFeatures(self.counts[entries], self.means[entries], self.deviations[entries])


class CFTree(Protocol):
    def __len__(self) -> int:
        """Return the number of subclusters."""

    def insert_features(self, features: ClusteringFeatures, limits: MergeLimits, max_subclusters: int) -> int:
        """Insert `features` in order until the tree exceeds `max_subclusters`. Return the number inserted.

        `counts` and `deviations` hold one value per mean, or one for all.

        A feature descends through the nearest entries; ties go to the first. It merges with the subcluster
        that it reaches if `limits` allow, and is otherwise appended to that leaf. An overfull node splits
        around its first farthest pair of entries: a new node takes the second of the pair, and every entry
        that is not nearer to the first. That could move a single entry per level for every row, so a sparse
        tree's nodes split in half instead, ordered by the difference of the two squared distances.
        """

    def compute_nearest_merges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared radius and cost of each subcluster's merge with its nearest sibling, or 0."""

    def to_arrays(self) -> CFTreeArrays:
        """Return the current tree, in arrays that the next insertion may overwrite."""


# (arrays, sample_rows) -> a growable copy of the tree, which is fastest for rows that resemble `sample_rows`
CFTreeFactory = Callable[[CFTreeArrays, np.ndarray], CFTree]
