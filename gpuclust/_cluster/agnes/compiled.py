"""AGNES on the compiled backends: selects the solver for each linkage and input."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.bookkeeping import ArrayBookkeeping
from gpuclust._cluster.agnes.centroid_linkage import CentroidSolver
from gpuclust._cluster.agnes.matrix_linkage import MatrixSolver
from gpuclust._cluster.agnes.member_linkage import merge_members
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, Merges, ReportProgress
from gpuclust._cluster.agnes.single_linkage import build_spanning_tree
from gpuclust._cluster.agnes.solver import allocate_merge_log
from gpuclust_kernels.agnes.clusters import MergeLog
from gpuclust_kernels.agnes.duplicates import compute_row_key, find_first_duplicate
from gpuclust_kernels.runtime.profiling import mark_phase


def list_merges(backend: CompiledBackend, merge_log: MergeLog) -> Merges:
    partners, distances, ranks = merge_log
    return Merges(partners[1:], backend.xp.arange(1, len(ranks), dtype=np.int32), distances[1:], ranks[1:])


class CompiledAgglomeration(ArrayBookkeeping):
    _backend: CompiledBackend

    def __init__(self, backend: CompiledBackend, X: Rows | PrecomputedDistances, metric: Metric) -> None:
        self._backend, self._X, self._metric = backend, X, metric

    def _get_comparable_values(self) -> Array:
        values = self._X.values
        if self._metric.name == "gower":  # NaN must equal NaN
            return self._backend.xp.where(values == values, values, -np.inf)
        return values

    @mark_phase("AGNES duplicate rows")
    def find_first_duplicates(self) -> Array:
        backend, values = self._backend, self._get_comparable_values()
        n_rows, words = len(values), values.view(np.int32)
        keys, first_duplicates = backend.xp.empty(n_rows, np.int64), backend.xp.arange(n_rows, dtype=np.int32)
        backend.for_each(compute_row_key, n_rows, 1.5 * words.shape[1], values, words, keys)
        keys.sort()
        backend.for_each(find_first_duplicate, n_rows, 2, values, keys, first_duplicates)
        return first_duplicates

    def build_spanning_tree(self, on_progress: ReportProgress) -> Merges:
        return build_spanning_tree(self._backend, self._X, self._metric, on_progress)

    def merge_clusters(self, linkage: str, weights: Array, on_progress: ReportProgress) -> Merges:
        backend, X = self._backend, self._X
        merge_log, weights = allocate_merge_log(backend, len(X)), weights.copy()
        if isinstance(X, PrecomputedDistances):
            MatrixSolver.from_precomputed(backend, X, linkage, weights, merge_log).merge_all(on_progress)
        elif linkage in CENTROID_LINKAGES:
            CentroidSolver(backend, X, linkage, weights, merge_log).merge_all(on_progress)
        else:
            merge_members(backend, X, self._metric, linkage, weights, merge_log, on_progress)
        return list_merges(backend, merge_log)

    def merge_along_edges(
        self, linkage: str, weights: np.ndarray, edges: np.ndarray, on_progress: ReportProgress
    ) -> Merges:
        from gpuclust._cluster.agnes.graph_linkage import merge_along_edges  # imports Numba

        return merge_along_edges(self._backend, self._X, self._metric, linkage, weights, edges, on_progress)
