"""Mean distances from sparse rows to clusters, on the compiled backends."""

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.sparse import SparseDistances
from gpuclust_kernels.sparse.reductions import average_by_cluster


def compute_mean_distances(
    backend: CompiledBackend, X: Rows, metric: Metric, order: Array, starts: Array
) -> tuple[Array, Array]:
    ordered = backend.take(X.values, order)
    own, other = backend.xp.empty((2, len(order)))
    for _, block in SparseDistances(backend, ordered, ordered, metric).iter_blocks():
        backend.for_each_leaf(average_by_cluster, len(block.queries), len(order), block, starts, own, other)
    return own, other
