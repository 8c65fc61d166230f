"""HDBSCAN on the compiled backends: single linkage's Boruvka rounds, under mutual reachability."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.single_linkage import Boruvka, RowBoruvka
from gpuclust._cluster.agnes.wide_bvh import reduce_levels
from gpuclust._cluster.hdbscan.protocol import Edges, Neighbors
from gpuclust_kernels.agnes.common import get_max_key
from gpuclust_kernels.hdbscan import reachability
from gpuclust_kernels.hdbscan.packet_neighbors import NeighborSearch, make_neighbor_kernel
from gpuclust_kernels.runtime.lanes import LANES

MAX_DIMS_FOR_PACKETS = 7  # above this, a leaf has many more neighbors than one row
SCRATCH_CHUNK_FRACTION = 1 / 8  # of the backend's chunk size, so that a CPU's scratch space stays in cache


def run_rounds(boruvka: Boruvka, core_distances: Array) -> tuple[Edges, Array]:
    boruvka.components.distances[: boruvka.n_rows] = core_distances
    firsts, seconds, lengths, _ = boruvka.build_forest(lambda n_components: None)
    return Edges(firsts, seconds, lengths), boruvka.components.ids.take(boruvka.live_roots)


class _ReachabilityBoruvka(RowBoruvka):
    def __init__(self, backend: CompiledBackend, X: Rows, metric: Metric) -> None:
        backend.import_kernels("agnes.linkage")  # implements the portable kernels' stubs
        super().__init__(backend, X, metric, reachability.make_reachability_policy)
        self.values: Array = self._state.X

    def try_find_neighbors(self, k: int) -> Neighbors | None:
        """Search the tree that is already built, in few dimensions and if scores give upper bounds."""
        backend, xp, bvh = self.backend, self.backend.xp, self._state.bvh
        if bvh.n_dims > MAX_DIMS_FOR_PACKETS or self._kernel_key[0].is_ratio:
            return None
        item_size = (k + 1) * LANES
        scratch_bytes = backend.get_chunk_bytes(0) * SCRATCH_CHUNK_FRACTION
        batch_size = min(self.n_leaves, math.ceil(scratch_bytes / (item_size * (bvh.rows.itemsize + 4))))
        scratch = (
            backend.empty_aligned(batch_size * item_size, dtype) for dtype in (bvh.rows.dtype, np.int32)
        )
        neighbors = Neighbors(xp.empty((self.n_rows, k), np.int64), xp.empty((self.n_rows, k)))
        search = NeighborSearch._make((bvh, self.values, *scratch, *neighbors))
        kernel = make_neighbor_kernel(*self._kernel_key)
        for first in range(0, self.n_leaves, batch_size):
            backend.for_each_leaf(kernel, min(batch_size, self.n_leaves - first), 2000, first, search)
        return neighbors

    def set_core_distances(self, core_distances: Array, neighbors: Neighbors) -> None:
        backend, bvh, dtype = self.backend, self._state.bvh, self._policy.dtype
        core_keys = backend.empty_aligned(len(bvh.present), dtype)
        core_keys[self.n_rows :] = get_max_key(dtype)
        kernel = reachability.make_core_key_kernel(*self._kernel_key)
        backend.for_each(kernel, self.n_rows, 2, core_distances, bvh.p, core_keys)
        reduce_levels(bvh, core_keys, lambda groups: groups.min(axis=1))
        self._state = reachability.ReachabilityState._make((*self._state, core_distances, core_keys))
        self._lists = reachability.NeighborLists(*neighbors, backend.xp.zeros(self.n_rows, np.int8))

    def search_nearest(self) -> None:
        """In the first round the lists resolve all rows but the density peaks, which add no edge."""
        args = self.components, self._state.core_distances, self._lists
        self.backend.for_each(reachability.search_neighbor_list, self.n_rows, 10, *args)
        if len(self.live_roots) < self.n_rows:
            self._search_tree(1, keeps_tensor_cores=True)  # later rounds have larger radii, and prune less


class RowGraph:
    def __init__(self, backend: CompiledBackend, X: Rows, metric: Metric) -> None:
        self._boruvka = _ReachabilityBoruvka(backend, X, metric)
        self.order, self.try_find_neighbors = self._boruvka.components.ids, self._boruvka.try_find_neighbors
        self.X = backend.add_row_moments(Rows(self._boruvka.values, X.min_abs, X.max_abs), metric)

    def build_forest(self, core_distances: Array, neighbors: Neighbors | None) -> tuple[Edges, Array]:
        assert neighbors is not None
        self._boruvka.set_core_distances(core_distances, neighbors)
        return run_rounds(self._boruvka, core_distances)


class _PrecomputedBoruvka(Boruvka):
    def __init__(self, backend: CompiledBackend, X: PrecomputedDistances, core_distances: Array) -> None:
        super().__init__(backend, backend.xp.arange(len(X), dtype=np.int32))
        self._args = core_distances, X.values, X.starts, X.columns
        self._row_ns = 2 + len(X.values) / len(X)

    def search_nearest(self) -> None:
        queries = self.find_queries()
        self.backend.for_each(
            reachability.search_precomputed, len(queries), self._row_ns, self.components, queries, *self._args
        )


class PrecomputedGraph:
    def __init__(self, backend: CompiledBackend, X: PrecomputedDistances) -> None:
        self._backend, self.X, self.order = backend, X, backend.xp.arange(len(X), dtype=np.int32)

    def build_forest(self, core_distances: Array, neighbors: Neighbors | None) -> tuple[Edges, Array]:
        return run_rounds(_PrecomputedBoruvka(self._backend, self.X, core_distances), core_distances)


class CompiledTreePasses:
    def __init__(self) -> None:
        from gpuclust_kernels.hdbscan import cpu_trees  # imports Numba, which a small job does not need

        self._kernels = cpu_trees

    def find_roots(self, parents: Array) -> Array:
        if isinstance(parents, np.ndarray):
            return self.propagate_maximum(parents, parents)
        for _ in range(len(parents).bit_length()):  # each pass doubles the reach, with no read-back
            parents = parents.take(parents)
        return parents

    def propagate_maximum(self, parents: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._kernels.run_pass(self._kernels.propagate_maximum, len(parents), parents, values)
        return values

    def reduce_subtrees(self, parents: np.ndarray, values: np.ndarray, operation: np.ufunc) -> np.ndarray:
        self._kernels.run_pass(
            self._kernels.reduce_subtrees, len(parents) - 1, parents, values, operation is np.add
        )
        return values

    def compare_stabilities(self, parents: np.ndarray, stabilities: np.ndarray, factor: float) -> np.ndarray:
        totals, is_stable = np.zeros(len(parents)), np.empty(len(parents), bool)
        self._kernels.run_pass(
            self._kernels.compare_stabilities, len(parents), parents, stabilities, factor, totals, is_stable
        )
        return is_stable
