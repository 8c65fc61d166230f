"""Linkage on a square distance matrix, filled from precomputed distances or from the clusters' rows."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.solver import LinkageSolver, allocate_clusters, select_clusters
from gpuclust._distances.dispatch import fill_distances
from gpuclust_kernels.agnes import matrix_linkage
from gpuclust_kernels.agnes.clusters import CENTROID, LINKAGE_CODES, Clusters, MergeLog
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

COMPACTION_FRACTION = 0.25  # of the slots still in use; the compacted copy takes its square in memory
MIN_SIDE_FOR_COMPACTION = 2048  # shorter rows are searched faster than they are copied


def to_float64_rows(backend: CompiledBackend, X: Rows, metric: Metric, values: Array) -> Rows:
    """Distances computed in float32 are not accurate enough for heights."""
    return backend.add_row_moments(Rows(backend.cast(values, np.float64), X.min_abs, X.max_abs), metric)


def _create_matrix(backend: CompiledBackend, clusters: Clusters) -> matrix_linkage.MatrixState:
    """The rows start as if changed from last to first, so only the upper triangle must be filled."""
    xp, side = backend.xp, len(clusters.distances)
    clusters.changed_at[:] = xp.arange(side, 0, -1)
    distances, history = xp.zeros(side * side + LANES), xp.arange(side, -side, -1, dtype=np.int32)
    return matrix_linkage.MatrixState(clusters, distances, history, clusters.changed_at.copy(), side)


class MatrixSolver(LinkageSolver):
    def __init__(self, backend: CompiledBackend, clusters: Clusters, merge_log: MergeLog) -> None:
        state = _create_matrix(backend, clusters)
        super().__init__(backend, state, merge_log, matrix_linkage.MATRIX_STRATEGY, matrix_linkage.skip_join)
        self.clock = state.side
        # Compaction restarts the clock, which orders the merges of a linkage that is not reducible.
        self._can_compact = clusters.linkage < CENTROID

    @classmethod
    def from_singletons(
        cls, backend: CompiledBackend, linkage: str, weights: Array, merge_log: MergeLog
    ) -> Self:
        ids = backend.xp.arange(len(weights), dtype=np.int32)
        return cls(backend, allocate_clusters(backend, ids, weights, LINKAGE_CODES[linkage]), merge_log)

    @classmethod
    def from_precomputed(
        cls,
        backend: CompiledBackend,
        X: PrecomputedDistances,
        linkage: str,
        weights: Array,
        merge_log: MergeLog,
    ) -> Self:
        self = cls.from_singletons(backend, linkage, weights, merge_log)
        self._for_each_team(matrix_linkage.copy_precomputed, len(X), X.values, X.starts)
        return self

    def _for_each_team(self, kernel: Callable[..., None], n_items: int, *args: Any) -> None:
        self.kernels.for_each_team(kernel, n_items, self.state.side, self.state, *args)

    @mark_phase("AGNES matrix fill")
    def fill_from_rows(self, X: Rows, metric: Metric) -> None:
        state, rows = self.state, to_float64_rows(self.backend, X, metric, X.values)
        fill_distances(
            self.backend, rows, rows, metric, state.distances[: state.side**2].reshape(state.side, state.side)
        )
        state.refreshed_at.fill(state.side)

    @mark_phase("AGNES matrix fill")
    def fill_from_members(
        self, X: Rows, metric: Metric, members: Array, ends: Array, fractions: Array
    ) -> None:
        """Cluster i has the rows ``members[ends[i]:ends[i + 1]]``, weighted by their `fractions`."""
        backend, bounds = self.backend, self.backend.to_host(ends)
        block_side = min(len(members), self.kernels.BLOCK_SIDE)
        scratch, starts = backend.xp.empty(block_side * block_side), range(0, len(members), block_side)

        def get_row_block(start: int) -> tuple[Rows, int, int]:
            rows = to_float64_rows(
                backend, X, metric, backend.take(X.values, members[start : start + block_side])
            )
            first, last = (bounds.searchsorted([start, start + len(rows) - 1], side="right") - 1).tolist()
            return rows, first, last + 1

        for i, top in enumerate(starts):
            rows, first, stop = get_row_block(top)
            for left in starts[i:]:
                others, *column_slots = get_row_block(left)
                block = scratch[: len(rows) * len(others)].reshape(len(rows), -1)
                fill_distances(backend, rows, others, metric, block)
                args = self.state, block, ends, fractions, (top, left), (first, *column_slots)
                self.kernels.for_each_team(
                    matrix_linkage.add_block, stop - first, block.size / (stop - first), *args
                )

    def _process_rows(self, slots: Array, only_refresh: bool) -> None:
        scratch = self.backend.xp.empty((len(slots) * self.kernels.TEAM_WARPS, 3))
        self._for_each_team(
            matrix_linkage.search_row, len(slots), slots, scratch, self.clock, int(only_refresh)
        )

    def search_nearest(self, queries: Array) -> float:
        self._process_rows(queries, only_refresh=False)
        return len(queries) * self.state.side

    def merge_pairs(self, first_slots: Array) -> None:
        pair_slots = self.backend.xp.concatenate([first_slots, self.state.clusters.nearest.take(first_slots)])
        self._process_rows(pair_slots, only_refresh=True)
        self._for_each_team(matrix_linkage.combine_pair, len(first_slots), first_slots, self.clock)
        super().merge_pairs(first_slots)

    def get_compaction_threshold(self) -> int:
        side = self.state.side
        is_compactable = self._can_compact and side >= MIN_SIDE_FOR_COMPACTION
        return max(1, int(COMPACTION_FRACTION * side)) if is_compactable else 1

    @mark_phase("AGNES matrix compaction")
    def compact_slots(self) -> None:
        backend, source, live = self.backend, self.state, self.find_live_slots()
        self._can_compact = 2 * source.distances.itemsize * self.n_clusters**2 <= backend.get_free_bytes()
        if self._can_compact:
            slots = live.take(source.clusters.changed_at.take(live).argsort()[::-1])
            self.state = _create_matrix(backend, select_clusters(backend, source.clusters, slots))
            self.clock = self.n_clusters
            self._for_each_team(matrix_linkage.copy_live_distances, self.n_clusters, source, slots)
            self._run_search(self.find_live_slots())
