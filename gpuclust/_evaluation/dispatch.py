"""Selects the implementation of the silhouette's distances for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._evaluation import compiled, reference, sparse


def compute_mean_distances(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, order: Array, starts: Array
) -> tuple[Array, Array]:
    """Return each listed row's mean distance to the rest of its cluster, and to the nearest other cluster.

    `order` (int32) lists any of the rows, cluster by cluster. `starts` (int64) holds the offset of each
    cluster, none empty, and the end of the last. A singleton is at distance 0 from its own cluster.
    Precomputed distances must be dense.
    """
    if not isinstance(backend, CompiledBackend):
        return reference.compute_mean_distances(X, metric, order, starts)
    if isinstance(X, Rows) and X.is_sparse:
        return sparse.compute_mean_distances(backend, X, metric, order, starts)
    return compiled.compute_mean_distances(backend, X, metric, order, starts)
