"""Selects the implementation of neighbor searches for a backend."""

from functools import partial

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._distances.zero_rows import embed_zero_rows
from gpuclust._neighbors import reference, sparse
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust._neighbors.compiled import PrecomputedNeighborhoods, TreeNeighborhoods, label_queries
from gpuclust._neighbors.duplicates import (
    GroupedNeighborhoods,
    find_nearest_by_groups,
    find_row_groups,
    reduce_minima,
)
from gpuclust._neighbors.protocol import NO_LABEL, Neighborhoods
from gpuclust_kernels.distances.leaf_tile import MAX_LOW_DIM_FEATURES


def _build_radius_index(
    backend: CompiledBackend, X: Rows, queries: Rows, metric: Metric, eps: float
) -> SpatialIndex:
    if backend.name == "cpu" and X.values.shape[1] > MAX_LOW_DIM_FEATURES:
        from gpuclust._neighbors.cpu_radius import HighDimIndex

        return HighDimIndex(backend, X, queries, metric, eps)
    return SpatialIndex(backend, X, queries, metric, eps)


def make_neighborhoods(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, eps: float
) -> Neighborhoods:
    """Rows within `eps` are neighbors. A precomputed distance counts for its own row, and links both ways."""
    if not isinstance(backend, CompiledBackend):
        return reference.ReferenceNeighborhoods(
            len(X), partial(reference.find_within_radius, X, X, len(X), metric, eps)
        )
    if isinstance(X, PrecomputedDistances):
        return PrecomputedNeighborhoods(backend, X, eps)
    if X.is_sparse:
        return sparse.SparseNeighborhoods(backend, X.values, metric, eps)
    if groups := find_row_groups(backend, X, metric, len(X)):
        X = groups.distinct
    index = _build_radius_index(backend, *embed_zero_rows(X, X), metric, eps)
    if backend.name == "cuda":
        from gpuclust._neighbors.cuda import make_cuda_neighborhoods

        return make_cuda_neighborhoods(index)
    return GroupedNeighborhoods(groups, TreeNeighborhoods(index)) if groups else TreeNeighborhoods(index)


def label_by_neighbors(
    backend: Backend,
    queries: Rows | PrecomputedDistances,
    X: Rows | None,
    labels: Array,
    metric: Metric,
    eps: float,
) -> Array:
    """Return, for each query, the lowest of the `labels` of the rows of `X` within `eps`, or NO_LABEL."""
    if not isinstance(backend, CompiledBackend):
        within = partial(reference.find_within_radius, queries, X, len(labels), metric, eps)
        return np.array([labels[within(i)].min(initial=NO_LABEL) for i in range(len(queries))], np.int32)
    if isinstance(queries, PrecomputedDistances):
        return PrecomputedNeighborhoods(backend, queries, eps).find_min_neighbor_label(labels, None)
    assert X is not None
    if queries.is_sparse or X.is_sparse:
        return sparse.label_queries(backend, queries.values, X.values, labels, metric, eps)
    groups = find_row_groups(backend, X, metric, len(queries))
    if query_groups := find_row_groups(backend, queries, metric, len(X)):
        queries = query_groups.distinct
    if groups:
        X, labels = groups.distinct, reduce_minima(labels, groups.group_indices, len(groups.distinct))
    queries, X = embed_zero_rows(queries, X)
    min_labels = label_queries(_build_radius_index(backend, X, queries, metric, eps), queries, labels)
    return min_labels[query_groups.group_indices] if query_groups else min_labels


def _search_dense_rows(
    backend: CompiledBackend, queries: Rows, X: Rows, metric: Metric, k: int, has_indices: bool
) -> tuple[Array, Array]:
    queries, X = embed_zero_rows(queries, X)
    if backend.name == "cuda":
        from gpuclust._neighbors import cuda_knn

        return cuda_knn.find_nearest(backend, queries, X, metric, k, has_indices)
    from gpuclust._neighbors import cpu_knn

    return cpu_knn.find_nearest(backend, queries, X, metric, k, has_indices)


def _search_k_nearest(
    backend: CompiledBackend, queries: Rows, X: Rows, metric: Metric, k: int, has_indices: bool
) -> tuple[Array, Array]:
    """Without `has_indices`, return an empty array and each query's k-th distance."""
    if queries.is_sparse or X.is_sparse:
        return sparse.find_nearest(backend, queries.values, X.values, metric, k, has_indices)
    return find_nearest_by_groups(_search_dense_rows, backend, queries, X, metric, k, has_indices)


def find_k_nearest(backend: Backend, queries: Rows, X: Rows, metric: Metric, k: int) -> tuple[Array, Array]:
    """Return the int64 indices of each query's `k` nearest rows of `X`, and their float64 distances.

    They are in ascending order of distance and then of index. `queries` may be `X` itself.
    """
    if isinstance(backend, CompiledBackend):
        return _search_k_nearest(backend, queries, X, metric, k, has_indices=True)
    return reference.find_k_nearest(queries, X, metric, k)


def find_kth_distances(backend: Backend, X: Rows, metric: Metric, k: int) -> Array:
    """Return each row's float64 distance to its k-th nearest row, itself included."""
    if isinstance(backend, CompiledBackend):
        return _search_k_nearest(backend, X, X, metric, k, has_indices=False)[1]
    return reference.find_kth_distances(X, metric, k)
