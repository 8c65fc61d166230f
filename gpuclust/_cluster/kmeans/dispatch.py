"""Selects the implementation of k-means++ for a backend."""

from typing import cast

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.kmeans.data import InMemoryKMeansData
from gpuclust._cluster.kmeans.lloyd import KMeansData
from gpuclust._cluster.kmeans.protocol import ResidentSeeding, Seeding
from gpuclust._cluster.kmeans.reference import ReferenceSeeding
from gpuclust._cluster.kmeans.sparse import SparseSeeding
from gpuclust._distances.filter import DistanceFilter
from gpuclust._distances.zero_rows import embed_zero_rows


def make_seeding(
    backend: Backend, X: Rows, weights: Array, metric: Metric, first: int, n_clusters: int
) -> Seeding | ResidentSeeding:
    """Return the state of k-means++ with row `first` as its only center. `metric` gives the cost."""
    if not isinstance(backend, CompiledBackend):
        return ReferenceSeeding(X.values, weights, metric, first)
    if X.is_sparse:
        return SparseSeeding(backend, X, weights, metric, first)
    X = embed_zero_rows(X, X)[0]
    if backend.name == "cuda":
        from gpuclust._cluster.kmeans.cuda import DeviceSeeding

        return DeviceSeeding(
            DistanceFilter(backend, X, X, metric, "rank_float32"), weights, first, n_clusters
        )
    from gpuclust._cluster.kmeans.cpu import FilteredSeeding
    from gpuclust._cluster.kmeans.cpu_cached import CachedSeeding, fits_in_cache

    distance_filter = DistanceFilter(backend, X, X, metric, "rank_float32")
    if fits_in_cache(distance_filter):
        return CachedSeeding(distance_filter, weights, first)
    return FilteredSeeding(backend, X, weights, metric, first, n_clusters)


def group_duplicates(data: KMeansData, n_clusters: int) -> KMeansData:
    """Return `data`, or an equivalent that iterates over its distinct rows only."""
    if not isinstance(data, InMemoryKMeansData) or data.backend.name != "cpu" or data.X.is_sparse:
        return data
    from gpuclust._cluster.kmeans.cpu_duplicates import try_group_duplicates

    return try_group_duplicates(cast(CompiledBackend, data.backend), data, n_clusters) or data
