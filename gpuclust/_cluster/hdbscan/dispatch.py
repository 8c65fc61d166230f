"""Selects the implementation of HDBSCAN for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._cluster.hdbscan import compiled, reference, sparse
from gpuclust._cluster.hdbscan.protocol import Neighbors, ReachabilityGraph, TreePasses
from gpuclust._distances.zero_rows import embed_zero_rows
from gpuclust._neighbors.dispatch import find_k_nearest


def make_reachability_graph(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric
) -> ReachabilityGraph:
    if not isinstance(backend, CompiledBackend):
        return reference.ReferenceGraph(X, metric)
    if isinstance(X, PrecomputedDistances):
        return compiled.PrecomputedGraph(backend, X)
    if X.is_sparse:
        return sparse.SparseGraph(backend, X, metric)
    return compiled.RowGraph(backend, embed_zero_rows(X, X)[0], metric)


def make_tree_passes(backend: Backend) -> TreePasses:
    if isinstance(backend, CompiledBackend):
        return compiled.CompiledTreePasses()
    return reference.ReferenceTreePasses()


def find_graph_neighbors(backend: Backend, graph: ReachabilityGraph, metric: Metric, k: int) -> Neighbors:
    """Each position's `k` nearest positions. Ties may fall either way."""
    neighbors = graph.try_find_neighbors(k) if isinstance(graph, compiled.RowGraph) else None
    return neighbors or Neighbors(*find_k_nearest(backend, graph.X, graph.X, metric, k))
