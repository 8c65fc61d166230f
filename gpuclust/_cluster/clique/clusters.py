"""Connects dense units into clusters, and selects the clusters that label rows."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from gpuclust._cluster.clique.units import Level


class Clusters(NamedTuple):
    """Sorted by most dimensions, then most rows, then columns and first unit."""

    units: np.ndarray  # grouped by cluster; a unit of fewer dimensions is padded with its last item
    owners: np.ndarray  # each unit's cluster
    dimensions: np.ndarray  # the number of columns of each cluster
    sizes: np.ndarray  # in rows
    can_label: np.ndarray  # whether it is maximal and does not fill its subspace

    def get_labeling_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The units that may label rows, and their owners."""
        selected = self.can_label[self.owners]
        return self.units[selected, : self.dimensions.max(initial=1)], self.owners[selected]


def _find_successors(
    level: Level, lower_successors: np.ndarray, n_intervals: int, n_items: int
) -> np.ndarray:
    """Per dimension, the index in `level` of the unit one interval further, or -1.

    `lower_successors` is the result for the level below.
    """
    last = level.units[:, -1]
    keys = [np.where((last + 1) % n_intervals, level.keys + 1, -1)]
    # Negative where there is none.
    keys[:0] = (row[level.faces[:, -1]] * n_items + last for row in lower_successors)
    return np.array([level.find_keys(row) for row in keys])


class Lattice:
    """The units of all levels with their adjacency, which give the clusters at any higher threshold."""

    def __init__(self, levels: list[Level], n_intervals: int, n_features: int) -> None:
        self._n_intervals, starts = n_intervals, np.cumsum([0, *(len(level.keys) for level in levels)])
        self._units = np.empty((starts[-1], max(1, len(levels))), np.int32)
        self._dimensions, self._subspaces, self._counts, self._max_parent_counts = np.zeros(
            (4, starts[-1]), np.int64
        )
        successors, links = np.empty((0, 0), np.int64), [np.empty((2, 0), np.int32)]
        for level_index, level in enumerate(levels):
            part = slice(*starts[level_index : level_index + 2])
            self._units[part] = level.units[:, -1:]
            self._units[part, : level_index + 1], self._dimensions[part] = level.units, level_index + 1
            self._subspaces[part], self._counts[part] = level.subspaces, level.counts
            # The largest count among the units that project onto it.
            for faces in level.faces.T if level_index else ():
                np.maximum.at(self._max_parent_counts[starts[level_index - 1] :], faces, level.counts)
            successors = _find_successors(level, successors, n_intervals, n_features * n_intervals)
            is_linked = successors >= 0
            links.append(
                np.array([is_linked.nonzero()[1], successors[is_linked]], np.int32) + np.int32(part.start)
            )
        self._links = np.concatenate(links, axis=1)

    def _find_components(self, is_dense: np.ndarray) -> np.ndarray:
        """The connected component of each dense unit."""
        ends = (is_dense.cumsum(dtype=np.int32) - 1)[self._links[:, is_dense[self._links].all(axis=0)]]
        graph = scipy.sparse.csr_array(
            (np.ones(ends.shape[1]), tuple(ends)), (np.count_nonzero(is_dense),) * 2
        )
        return connected_components(graph, directed=False)[1]

    def find_clusters(self, min_count: int) -> Clusters:
        """The clusters of the units with at least `min_count` rows."""
        is_dense = self._counts >= min_count
        members, components = np.flatnonzero(is_dense), self._find_components(is_dense)
        volumes = np.bincount(components)
        first = np.full(len(volumes), len(is_dense))
        np.minimum.at(first, components, members)
        dimensions = self._dimensions[first]
        sizes = np.bincount(components, self._counts[members]).astype(np.int64)
        is_maximal = np.bincount(components, self._max_parent_counts[members] >= min_count) == 0
        with np.errstate(over="ignore"):
            can_label = is_maximal & (volumes < float(self._n_intervals) ** dimensions)
        order = np.lexsort((first, self._subspaces[first], -sizes, -dimensions))
        owners = order.argsort()[components]
        by_owner = owners.argsort(kind="stable")
        units = self._units.take(members[by_owner], axis=0)
        return Clusters(units, owners[by_owner], dimensions[order], sizes[order], can_label[order])


def assign_consecutive_labels(has_rows: np.ndarray) -> np.ndarray:
    """Number the clusters that have rows. The last entry of the argument and the result is for owner -1."""
    return np.append(np.where(has_rows, has_rows.cumsum() - 1, -1)[:-1], -1)
