"""The backend primitives of AGNES."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gpuclust._backends.data import Array

CENTROID_LINKAGES = ("ward", "centroid", "median")  # their distances are squared heights
NON_REDUCIBLE_LINKAGES = ("centroid", "median")  # a merge can bring a cluster closer than both its parts were

ReportProgress = Callable[[int], None]  # receives the number of remaining clusters


class Merges(NamedTuple):
    """Arrays on the backend, in any order. A merge is given by one row of either cluster."""

    firsts: Array  # int32
    seconds: Array
    distances: Array
    ranks: Array  # int64: breaks ties; for a non-reducible linkage, the order of all merges


class DistinctRows(NamedTuple):
    """Arrays on the backend. The indices are int32."""

    rows: Array  # the lowest of each set of equal rows, ascending
    weights: Array  # the total of each set; may be a view
    originals: Array  # for each of `duplicates`, its entry of `rows`
    duplicates: Array  # the other rows, sorted by their original and then their index


class Agglomeration(Protocol):
    def find_first_duplicates(self) -> Array:
        """For each row, the lowest index of an equal row, as int32. Not for precomputed distances."""

    def collapse_duplicates(self, weights: np.ndarray) -> DistinctRows:
        """`weights` is on the host: one for each row, or one for all. Precomputed rows are all distinct."""

    def order_merges(
        self, merges: Merges, distinct: DistinctRows, linkage: str, height_scale: float
    ) -> tuple[Array, Array, Array]:
        """One input row of either cluster and the height, for the duplicates and then the sorted `merges`.

        `merges` index `distinct.rows`. Under a centroid linkage, the heights are multiplied by
        `height_scale`.
        """

    def build_spanning_tree(self, on_progress: ReportProgress) -> Merges:
        """The minimum spanning tree, with edges of equal length ranked by their lower and then higher row."""

    def merge_clusters(self, linkage: str, weights: Array, on_progress: ReportProgress) -> Merges:
        """Merge the closest pair until one cluster remains. `weights` are positive, and may be a view.

        Ties are ranked by the two clusters' lowest rows, or by a hash of those if the linkage is reducible.
        """

    def merge_along_edges(
        self, linkage: str, weights: np.ndarray, edges: np.ndarray, on_progress: ReportProgress
    ) -> Merges:
        """Merge the closest adjacent pair until one cluster remains, and return the merges in that order.

        `weights` and the `Graph.edges` are on the host. Under a centroid linkage, ties are ranked by the two
        clusters' higher and then lower node. Under the others, edges are ranked by their initial length and
        then their index, and of two that become parallel, the shorter gives its rank to their combination.
        """
