"""Core distances under sample weights, and the edges by which other rows attach to a fitted tree.

A row's neighborhood is its nearest rows, up to the one at which their total weight reaches `min_samples`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.hdbscan.protocol import Neighbors
from gpuclust._neighbors.dispatch import find_k_nearest
from gpuclust._neighbors.precomputed import find_precomputed_nearest

NEIGHBOR_BYTES = 48  # an index, a distance and their temporaries
NEIGHBOR_GROWTH = 4  # of k, for the rows whose k nearest weigh less than `min_samples`


class Density(NamedTuple):
    """The parameters that define the mutual reachability ``max(distance, alpha * core) / alpha``."""

    metric: Metric
    min_samples: int
    alpha: float


def select_rows(backend: Backend, X: Rows, indices: Array, metric: Metric) -> Rows:
    """The rows at the distinct, ascending `indices`."""
    return X if len(indices) == len(X) else backend.make_rows(backend.take(X.values, indices), metric)


class NeighborhoodSearch:
    """Searches the rows of `X`, which have `weights`. If distances are precomputed, the queries hold them."""

    def __init__(
        self, backend: Backend, X: Rows | PrecomputedDistances | None, weights: Array, density: Density
    ) -> None:
        self._backend, self._X, self._weights, self._density = backend, X, weights, density
        self.typical_size = min(len(weights), math.ceil(density.min_samples / float(weights.mean())))

    def _find_neighbors(self, queries: Rows | PrecomputedDistances, rows: Array, k: int) -> Neighbors:
        backend, metric = self._backend, self._density.metric
        if isinstance(queries, PrecomputedDistances):
            indices, distances = find_precomputed_nearest(backend, queries, k, queries is self._X)
            return Neighbors(indices[rows], distances[rows])
        assert isinstance(self._X, Rows)
        selected = select_rows(backend, queries, rows, metric)
        return Neighbors(*find_k_nearest(backend, selected, self._X, metric, k))

    def _iterate_neighborhoods(
        self, queries: Rows | PrecomputedDistances, known: Neighbors | None = None
    ) -> Iterator[tuple[Array, Neighbors, Array]]:
        """Yield batches of queries, their neighbors, and the column at which each neighborhood ends.

        A query whose neighbors weigh too little is yielded again with more. `known` holds the first ones.
        """
        backend, xp = self._backend, self._backend.xp
        pending, k = xp.arange(len(queries)), known.indices.shape[1] if known else self.typical_size
        while len(pending):
            batch_size, unresolved = len(pending), []
            if isinstance(queries, Rows) and not known:
                chunk_bytes = backend.get_chunk_bytes(len(self._weights) * NEIGHBOR_BYTES)
                batch_size = max(1, chunk_bytes // (k * NEIGHBOR_BYTES))
            for start in range(0, len(pending), batch_size):
                rows = pending[start : start + batch_size]
                neighbors = known or self._find_neighbors(queries, rows, k)
                totals = xp.cumsum(self._weights[neighbors.indices], axis=1)
                ends = (totals < self._density.min_samples).sum(axis=1)
                unresolved.append(rows[(ends == k) & (neighbors.distances[:, -1] < np.inf)])
                yield rows, neighbors, xp.minimum(ends, k - 1)
            pending, known = xp.concatenate(unresolved), None
            k = min(len(self._weights), max(NEIGHBOR_GROWTH * k, self.typical_size))

    def compute_core_distances(self, known: Neighbors | None) -> Array:
        """The radius of the neighborhood of each row of `X`."""
        assert self._X is not None
        xp = self._backend.xp
        core_distances = xp.empty(len(self._X))
        for rows, neighbors, ends in self._iterate_neighborhoods(self._X, known):
            core_distances[rows] = neighbors.distances[xp.arange(len(rows)), ends]
        return core_distances

    def find_attachments(
        self, queries: Rows | PrecomputedDistances, core_distances: Array
    ) -> tuple[Array, Array]:
        """Return, for each query, the row of its neighborhood with the least reachability, and that value.

        `core_distances` are those of `X`, times alpha, and infinite for rows of weight 0. The result is not
        divided by alpha. The nearest row wins a tie.
        """
        xp = self._backend.xp
        targets, lengths = xp.empty(len(queries), np.int32), xp.empty(len(queries))
        for rows, (indices, distances), ends in self._iterate_neighborhoods(queries):
            entries = xp.arange(len(rows))
            radii = distances[entries, ends] * self._density.alpha
            candidates = xp.maximum(xp.maximum(core_distances[indices], distances), radii[:, None])
            candidates = xp.where(xp.arange(indices.shape[1]) <= ends[:, None], candidates, np.inf)
            best = candidates.argmin(axis=1)
            targets[rows], lengths[rows] = xp.maximum(indices[entries, best], 0), candidates[entries, best]
        return targets, lengths
