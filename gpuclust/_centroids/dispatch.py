"""Selects the implementation of cluster sums for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, LimbPlan, Rows
from gpuclust._centroids.compiled import ExactSums
from gpuclust._centroids.protocol import ClusterSums
from gpuclust._centroids.reference import ReferenceSums
from gpuclust._centroids.sparse import SparseSums
from gpuclust._utils.limbs import plan_limbs


def make_cluster_sums(
    backend: Backend, X: Rows, weights: Array, n_clusters: int, limbs: LimbPlan | None = None
) -> ClusterSums:
    """`weights` holds one weight per row, or one for all rows. The partitions of a dataset share `limbs`."""
    limbs = limbs or plan_limbs(X, weights)
    if isinstance(backend, CompiledBackend):
        if X.is_sparse and backend.name == "cpu":
            from gpuclust._centroids.cpu_sparse import CpuSparseSums

            return CpuSparseSums(backend, X, weights, n_clusters, limbs)
        return (SparseSums if X.is_sparse else ExactSums)(backend, X, weights, n_clusters, limbs)
    return ReferenceSums(X, weights, n_clusters, limbs)


def try_sum_squared_distances(
    backend: Backend, X: Rows, weights: Array, centers: Array, labels: Array
) -> float | None:
    """Return the Euclidean inertia, or None unless `backend` has a kernel that needs no array of costs."""
    if backend.name != "cpu" or X.is_sparse:
        return None
    from gpuclust_kernels.centroids.cpu_inertia import compute_inertia

    return compute_inertia(X.values, weights, centers, labels)
