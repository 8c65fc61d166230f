"""Selects the implementation of the medoid search for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.kmedoids.compiled import CompiledMedoidSearch
from gpuclust._cluster.kmedoids.protocol import MedoidSearch, SwapSearch
from gpuclust._cluster.kmedoids.reference import ReferenceMedoidSearch
from gpuclust._distances.zero_rows import embed_zero_rows


def make_medoid_search(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, weights: Array, k: int, n_pairs: float
) -> MedoidSearch:
    """Plan for `k` medoids and `n_pairs` distances. `weights` (per row, or one for all) are below 2."""
    if not isinstance(backend, CompiledBackend):
        return ReferenceMedoidSearch(X, metric, weights)
    backend.import_kernels("kmedoids.swaps")  # implements the portable kernels' stubs
    return CompiledMedoidSearch(backend, embed_zero_rows(X, X)[0], metric, weights, k, n_pairs)


def make_swap_search(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, weights: Array, k: int, n_pairs: float
) -> SwapSearch:
    """Like `make_medoid_search`, for a search that runs whole in memory."""
    if isinstance(backend, CompiledBackend) and backend.name == "cpu" and isinstance(X, Rows):
        from gpuclust._cluster.kmedoids.cpu_distinct import make_table_search

        if search := make_table_search(backend, embed_zero_rows(X, X)[0], metric, weights, k, n_pairs):
            return search
    return make_medoid_search(backend, X, metric, weights, k, n_pairs)
