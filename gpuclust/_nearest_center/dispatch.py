"""Selects the implementation of the nearest-center search for a backend."""

from typing import Any

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._distances.zero_rows import embed_zero_rows, has_zero_rows
from gpuclust._nearest_center.protocol import CenterSearch
from gpuclust._nearest_center.reference import ReferenceSearch
from gpuclust._nearest_center.sparse import SparseSearch
from gpuclust._nearest_center.zero_rows import EmbeddedSearch


def make_center_search(
    backend: Backend, X: Rows, centers: Rows, metric: Metric, repeated: bool, sums: Any = None
) -> CenterSearch:
    """Return a search for `centers` and, if `repeated`, for any others within their range and that of `X`.

    `sums` are the `ClusterSums` of `X`, if there are any. The search may keep them up to date.
    """
    if not isinstance(backend, CompiledBackend):
        return ReferenceSearch(X.values, metric)
    if X.is_sparse and backend.name == "cpu":
        from gpuclust._nearest_center.cpu_sparse import CpuSparseSearch

        return CpuSparseSearch(backend, X.sparse_values, len(centers), metric)
    if X.is_sparse:
        return SparseSearch(backend, X.sparse_values, len(centers), metric)
    if has_zero_rows(X, centers):
        search = make_center_search(backend, *embed_zero_rows(X, centers), metric, repeated)
        return EmbeddedSearch(backend, search)
    if backend.name == "cuda":
        from gpuclust._nearest_center import cuda

        return cuda.make_center_search(backend, X, centers, metric, repeated)
    from gpuclust._nearest_center import cpu

    if metric.name == "gower":  # a tile pads the centers with infinity, which encodes False
        return cpu.DirectSearch(X.values, metric)
    return cpu.make_center_search(backend, X, centers, metric, repeated, sums)


def try_assign_fused(
    backend: Backend, X: Array, centers: Rows, metric: Metric, labels: Array, distances: Array
) -> bool:
    """Return whether one fused pass validated `X` and filled `labels`, and `distances` unless it is empty."""
    if backend.name != "cpu" or isinstance(X, CsrMatrix):
        return False
    from gpuclust._nearest_center import cpu

    return cpu.try_assign_fused(backend, X, centers, metric, labels, distances)
