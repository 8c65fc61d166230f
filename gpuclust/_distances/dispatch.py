"""Selects the implementation of distances for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances import compiled, reference, sparse
from gpuclust._distances.zero_rows import embed_zero_rows


def fill_distances(
    backend: Backend, X: Rows, Y: Rows, metric: Metric, out: Array, is_whole: bool = False
) -> None:
    """Write the distance of every pair of rows to `out`, of shape (len(X), len(Y)).

    A pair gets the same value in every call and in either order, unless `is_whole` says that `out` need
    not agree with another block of a symmetric matrix.
    """
    if not isinstance(backend, CompiledBackend):
        reference.fill_distances(X, Y, metric, out)
    elif X.is_sparse or Y.is_sparse:
        sparse.fill_distances(backend, X.values, Y.values, metric, out)
    elif backend.name == "cuda":
        from gpuclust._distances import cuda

        cuda.fill_distances(backend, *embed_zero_rows(X, Y), metric, out, is_whole)
    else:
        from gpuclust._distances import cpu

        cpu.fill_distances(backend, *embed_zero_rows(X, Y), metric, out, is_whole)


def compute_center_distances(
    backend: Backend, X: Rows, centers: Array, labels: Array, metric: Metric, exact: bool
) -> Array:
    """Return each row's float64 distance to `centers[label]`. Unless `exact`, the sums may be reordered."""
    if not isinstance(backend, CompiledBackend):
        return reference.compute_center_distances(X, centers, labels, metric)
    if X.is_sparse:
        return sparse.compute_center_distances(backend, X.sparse_values, centers, labels, metric, exact)
    if metric.name == "cosine":
        X, center_rows = embed_zero_rows(X, backend.make_rows(centers, metric))
        centers = center_rows.values
    if backend.name == "cuda":
        from gpuclust._distances import cuda

        return cuda.compute_center_distances(backend, X, centers, labels, metric, exact)
    return compiled.compute_center_distances(backend, X, centers, labels, metric, exact)
