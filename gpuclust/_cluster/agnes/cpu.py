"""AGNES on the CPU. Up to some thousands of rows, one kernel call merges them from rows of distances."""

import math

import numpy as np

from gpuclust._backends.data import Array, Rows
from gpuclust._cluster.agnes.compiled import CompiledAgglomeration, list_merges
from gpuclust._cluster.agnes.cpu_sources import make_cluster_source, make_exact_source
from gpuclust._cluster.agnes.member_linkage import compute_max_sides
from gpuclust._cluster.agnes.protocol import (
    CENTROID_LINKAGES,
    NON_REDUCIBLE_LINKAGES,
    DistinctRows,
    Merges,
    ReportProgress,
)
from gpuclust._cluster.agnes.solver import STEPS_PER_CALL, NoProgressError, allocate_merge_log
from gpuclust_kernels.agnes.clusters import LINKAGE_CODES
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.cpu_chain import N_INDEX_ROWS, N_WORD_ROWS, merge_cached_rows
from gpuclust_kernels.agnes.cpu_duplicates import find_first_duplicates, group_duplicates
from gpuclust_kernels.agnes.cpu_merge_order import gather_merges
from gpuclust_kernels.agnes.cpu_prim import grow_spanning_tree
from gpuclust_kernels.agnes.cpu_row_source import METRIC_CODES

MAX_ROWS = 8192  # with more, the threads of the rounds and the search in low precision gain more
# For each linkage, a search in a BVH is faster above this many rows, plus so many for each column.
ROW_LIMITS = {"single": (1200, 6), "ward": (900, 24), "centroid": (500, 28), "median": (500, 28)}
ROW_LIMITS |= dict.fromkeys(("complete", "average", "weighted"), (3500, 100))
MAX_UNCHECKED_ROWS = 256  # these need about 1 MB, which is not compared with the free memory


class CpuAgglomeration(CompiledAgglomeration):
    def find_first_duplicates(self) -> Array:
        return find_first_duplicates(self._get_comparable_values())

    def collapse_duplicates(self, weights: np.ndarray) -> DistinctRows:
        X = self._X
        first_duplicates = (
            self.find_first_duplicates() if isinstance(X, Rows) else np.arange(len(X), dtype=np.int32)
        )
        n_rows = len(first_duplicates)
        indices, totals = np.empty((4, n_rows), np.int32), np.empty(n_rows)
        n_distinct = group_duplicates(first_duplicates, weights, indices, totals)
        n_duplicates = n_rows - n_distinct
        return DistinctRows(
            indices[0, :n_distinct], totals[:n_distinct], indices[1, :n_duplicates], indices[2, :n_duplicates]
        )

    def order_merges(
        self, merges: Merges, distinct: DistinctRows, linkage: str, height_scale: float
    ) -> tuple[Array, Array, Array]:
        is_by_distance = linkage not in NON_REDUCIBLE_LINKAGES
        order = (merges.distances if is_by_distance else merges.ranks).argsort()
        n_merges = len(order) + len(distinct.duplicates)
        out = np.empty(n_merges, np.int32), np.empty(n_merges, np.int32), np.empty(n_merges)
        height_scale = height_scale if linkage in CENTROID_LINKAGES else 0.0
        gather_merges(tuple(merges), order, tuple(distinct), is_by_distance, height_scale, out)
        return out

    def _prefers_all_pairs(self, linkage: str) -> bool:
        """Whether computing all distances takes less time than searching a BVH, and they fit in memory."""
        if not isinstance(self._X, Rows) or (linkage == "single" and self._metric.name not in METRIC_CODES):
            return False
        (n_rows, n_features), (max_rows, rows_per_feature) = self._X.values.shape, ROW_LIMITS[linkage]
        return n_rows <= min(MAX_ROWS, max_rows + rows_per_feature * n_features) and (
            n_rows <= MAX_UNCHECKED_ROWS or math.sqrt(2) * n_rows <= compute_max_sides(self._backend)[0]
        )

    def build_spanning_tree(self, on_progress: ReportProgress) -> Merges:
        if not self._prefers_all_pairs("single"):
            return super().build_spanning_tree(on_progress)
        assert isinstance(self._X, Rows)
        source, scratch = make_exact_source(self._backend, self._X, self._metric)
        merge_log = allocate_merge_log(self._backend, len(source.values))
        if (n_components := grow_spanning_tree(source, merge_log, scratch)) > 1:
            raise NoProgressError(n_components)
        on_progress(n_components)
        return list_merges(self._backend, merge_log)

    def merge_clusters(self, linkage: str, weights: Array, on_progress: ReportProgress) -> Merges:
        if not self._prefers_all_pairs(linkage):
            return super().merge_clusters(linkage, weights, on_progress)
        backend, X, has_centroids = self._backend, self._X, linkage in CENTROID_LINKAGES
        assert isinstance(X, Rows)
        source, values, points = make_cluster_source(backend, X, self._metric, linkage)
        n_rows, n_features = points.shape
        merge_log = allocate_merge_log(backend, n_rows)
        offsets = np.zeros((n_rows, n_features * has_centroids))
        indices, words = np.empty(N_INDEX_ROWS * n_rows, np.int32), np.empty((N_WORD_ROWS, n_rows), np.int64)
        args = source, LINKAGE_CODES[linkage], weights, points, offsets, merge_log, values, indices, words
        cursor = n_rows, n_rows, NONE
        while cursor[0] > 1:
            n_clusters, _, query = cursor = merge_cached_rows(*args, cursor, STEPS_PER_CALL)
            if query == NONE:
                raise NoProgressError(n_clusters)
            on_progress(n_clusters)
        return list_merges(backend, merge_log)
