"""HDBSCAN's spanning tree of sparse rows, on the compiled backends."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.agnes.single_linkage import Boruvka
from gpuclust._cluster.hdbscan.compiled import run_rounds
from gpuclust._cluster.hdbscan.protocol import Edges, Neighbors
from gpuclust._distances.sparse import SparseDistances
from gpuclust_kernels.hdbscan.reachability import NeighborLists, search_neighbor_list
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.sparse.reachability import find_shortest_edge


class _SparseBoruvka(Boruvka):
    """A row that its neighbor list leaves unresolved is compared with every other."""

    def __init__(self, distances: SparseDistances, core_distances: Array, neighbors: Neighbors) -> None:
        backend, xp, n_rows = distances.backend, distances.backend.xp, len(core_distances)
        super().__init__(backend, xp.arange(n_rows, dtype=np.int32))
        self._distances, self._lists = distances, NeighborLists(*neighbors, xp.zeros(n_rows, np.int8))
        self._core_distances = xp.concatenate([core_distances, xp.full(LANES, np.inf)])

    def search_nearest(self) -> None:
        backend, xp, components = self.backend, self.backend.xp, self.components
        backend.for_each(search_neighbor_list, self.n_rows, 10, components, self._core_distances, self._lists)
        if len(self.live_roots) == self.n_rows:  # as on dense rows, the lists alone serve the first round
            return
        args = 2 * self._distances.tolerance, components.roots, self._core_distances
        for _, block in self._distances.iter_blocks(self.find_queries().astype(np.int64)):
            rows = block.queries
            nearest, lengths = xp.empty(len(rows), np.int32), xp.empty(len(rows))
            backend.for_each_leaf(
                find_shortest_edge, len(rows), self.n_rows / 4, block, *args, nearest, lengths
            )
            components.nearest[rows], components.distances[rows] = nearest, lengths
            xp.minimum.at(components.bounds, components.roots[rows], lengths)


class SparseGraph:
    def __init__(self, backend: CompiledBackend, X: Rows, metric: Metric) -> None:
        self.X, self.order = X, backend.xp.arange(len(X), dtype=np.int32)
        self._distances = SparseDistances(backend, X.values, X.values, metric)

    def build_forest(self, core_distances: Array, neighbors: Neighbors | None) -> tuple[Edges, Array]:
        assert neighbors is not None
        return run_rounds(_SparseBoruvka(self._distances, core_distances, neighbors), core_distances)
