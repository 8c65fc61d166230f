"""Neighbor searches among sparse rows on the compiled backends, one block of distances at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric
from gpuclust._distances.sparse import SparseDistances
from gpuclust._neighbors.compiled import compute_set_minima
from gpuclust._neighbors.protocol import NO_LABEL
from gpuclust_kernels.runtime.profiling import mark_phase
from gpuclust_kernels.sparse.reductions import link_edge, select_nearest

MAX_CACHED_EDGES_PER_ROW = 64  # with more, each step recomputes the edges, so memory does not depend on eps

Edges = tuple[Array, Array]  # the int32 indices of the queries, and of their neighbors


def _iter_edges(distances: SparseDistances, eps: float, queries: Array | None = None) -> Iterator[Edges]:
    xp, n_rows = distances.backend.xp, len(distances.Y.squares)
    for _, block in distances.iter_blocks(queries):
        positions = xp.flatnonzero(distances.get_matrix(block) <= eps * (1 + distances.tolerance))
        if distances.tolerance:
            is_ambiguous = block.distances[positions] > eps * (1 - distances.tolerance)
            distances.refine_pairs(block, positions[is_ambiguous])
            positions = positions[block.distances[positions] <= eps]
        yield block.queries[positions // n_rows].astype(np.int32), (positions % n_rows).astype(np.int32)


def _find_min_labels(xp: Any, edges: Iterator[Edges], n_queries: int, labels: Array) -> Array:
    min_labels = xp.full(n_queries, NO_LABEL, np.int32)
    for queries, neighbors in edges:
        xp.minimum.at(min_labels, queries, labels[neighbors])
    return min_labels


class SparseNeighborhoods:
    def __init__(self, backend: CompiledBackend, X: Any, metric: Metric, eps: float) -> None:
        self._backend, self._distances, self._eps = backend, SparseDistances(backend, X, X, metric), eps
        self.order = backend.xp.arange(len(X), dtype=np.int32)
        self._cached_edges: list[Edges] | None = None

    def _iter_edges(self, query_mask: Array) -> Iterator[Edges]:
        """Yield at least the edges of the rows in `query_mask`."""
        if self._cached_edges is not None:
            return iter(self._cached_edges)
        return _iter_edges(self._distances, self._eps, self._backend.xp.flatnonzero(query_mask))

    @mark_phase("count neighbors")
    def sum_neighbor_weights(self, weights: Array | None, early_exit_weight: float) -> Array:
        xp, n_rows = self._backend.xp, len(self.order)
        totals, cache, edge_count = xp.zeros(n_rows), [], 0
        for queries, neighbors in self._iter_edges(xp.ones(n_rows, bool)):
            xp.add.at(totals, queries, 1.0 if weights is None else weights[neighbors])
            edge_count += len(queries)
            if edge_count <= MAX_CACHED_EDGES_PER_ROW * n_rows:
                cache.append((queries, neighbors))
        self._cached_edges = cache if edge_count <= MAX_CACHED_EDGES_PER_ROW * n_rows else None
        return totals

    @mark_phase("link core rows")
    def find_components(self, is_core: Array) -> Array:
        parent, core_flags = self.order.copy(), is_core.astype(np.int8)
        for queries, neighbors in self._iter_edges(is_core):
            self._backend.for_each(link_edge, len(queries), 3, queries, neighbors, core_flags, parent)
        return compute_set_minima(self._backend, parent, self.order)

    @mark_phase("label border rows")
    def find_min_neighbor_label(self, labels: Array, query_mask: Array) -> Array:
        return _find_min_labels(self._backend.xp, self._iter_edges(query_mask), len(labels), labels)


def label_queries(
    backend: CompiledBackend, queries: Any, X: Any, labels: Array, metric: Metric, eps: float
) -> Array:
    edges = _iter_edges(SparseDistances(backend, queries, X, metric), eps)
    return _find_min_labels(backend.xp, edges, len(queries), labels)


@mark_phase("nearest neighbors")
def find_nearest(
    backend: CompiledBackend, queries: Any, X: Any, metric: Metric, k: int, has_indices: bool
) -> tuple[Array, Array]:
    """Without `has_indices`, return an empty array and each query's k-th distance."""
    xp, distances = backend.xp, SparseDistances(backend, queries, X, metric)
    indices = xp.empty((len(queries) if has_indices else 0, k), np.int64)
    result = xp.empty((len(queries), k) if has_indices else len(queries))
    for row_slice, block in distances.iter_blocks():
        shape = len(block.queries), k
        heap = xp.zeros(shape, np.int64), xp.full(shape, np.inf)
        backend.for_each_leaf(select_nearest, shape[0], len(X) / 4, block, 2 * distances.tolerance, *heap)
        if has_indices:
            indices[row_slice] = heap[0]
        result[row_slice] = heap[1] if has_indices else heap[1][:, -1]
    return indices, result
