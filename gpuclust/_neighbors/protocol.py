"""The interface of a radius search."""

from typing import Protocol

from gpuclust._backends.data import Array

NO_LABEL = 2**31 - 1  # above every label


class Neighborhoods(Protocol):
    """The graph of the rows within `eps` of each other. Every array is indexed by position, not by row."""

    order: Array  # int32: the row index at each position

    def sum_neighbor_weights(self, weights: Array | None, early_exit_weight: float) -> Array:
        """Return each row's number of neighbors, or their weight, itself included.

        A sum may stop once it reaches `early_exit_weight`. Up to there, `weights` must sum exactly in any
        order.
        """

    def find_components(self, is_core: Array) -> Array:
        """Return the lowest row index in each core row's connected component, and other rows' own."""

    def find_min_neighbor_label(self, labels: Array, query_mask: Array) -> Array:
        """Return, for each row in `query_mask`, the minimum of its neighbors' int32 `labels`, or NO_LABEL.

        Other rows get that minimum or NO_LABEL. With precomputed distances, every row gets the minimum.
        """
