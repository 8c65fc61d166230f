"""Exact cluster sums of sparse rows on the CPU, where a thread owns whole clusters."""

from functools import cached_property

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import LimbPlan, Rows
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust._centroids.sparse import SparseSums
from gpuclust._distances.sparse import get_mean_length
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.sparse import cpu_centers

ENTRY_NS = 3  # to add an entry to the sums, or to update a column of a center's support


class CpuSparseSums(SparseSums):
    """Writes only the support of each center, so `update_centers` alternates between two arrays."""

    def __init__(
        self, backend: CompiledBackend, X: Rows, weights: np.ndarray, n_clusters: int, limbs: LimbPlan
    ) -> None:
        super().__init__(backend, X, weights, n_clusters, limbs)
        self._center_buffers: list[np.ndarray] = []

    def load_rows(self, X: Rows, weights: np.ndarray) -> None:
        super().load_rows(X, weights)
        starts, self._changed_rows = np.empty(len(self._sums) + 2, np.int64), np.empty(len(X), np.int64)
        self._events = cpu_centers.MoveEvents(np.empty(2 * len(X), np.int64), starts, self._factors)

    def _allocate_flags(self, n_clusters: int) -> np.ndarray:
        n_columns = self._state.n_features + 1
        return np.zeros((n_clusters, n_columns + -n_columns % cpu_centers.MASK_BITS), np.int8)

    def _allocate_columns(self) -> np.ndarray:
        return np.empty(self._state.n_features + 1, np.int64)

    @cached_property
    def _flags(self) -> np.ndarray:
        return self._allocate_flags(len(self._sums))

    @cached_property
    def _blend_pool(self) -> threads.WorkspacePool:
        # The closure must not refer to `self`, or the sums would outlive the fit until a garbage collection.
        state, flags, columns = self._state, self._allocate_flags(1), self._allocate_columns()
        size = self._sums[0].size
        return threads.WorkspacePool(
            lambda: cpu_centers.BlendWorkspace(
                state._replace(sums=np.zeros(size)),
                flags.copy(),
                columns.copy(),
                *np.empty((2, state.n_features)),
            )
        )

    def _list_events(self, labels: np.ndarray) -> float:
        """Return the estimated time to apply the events of one cluster, in nanoseconds."""
        event_count = cpu_centers.list_events(labels, self._counted_labels, self._changed_rows, self._events)
        return ENTRY_NS * get_mean_length(self._X) * event_count / len(self._sums)

    def _accumulate_sums(self, labels: np.ndarray) -> None:
        self._list_events(labels)
        cpu_centers.accumulate_sums(self._X, self._events, self._state, self._flags)

    def update_centers(self, labels: np.ndarray, centers: np.ndarray) -> CenterUpdate:
        n_clusters, n_features = centers.shape
        others = [buffer for buffer in self._center_buffers if buffer is not centers]
        if len(others) == len(self._center_buffers):
            self._flags[:, :n_features] |= centers != 0
        if not others:
            others.append(np.zeros(centers.shape, centers.dtype))
            self._center_buffers += others
        new_centers, stats = others[0], np.empty((2, n_clusters))
        support_size = min(n_features, len(self._X.values) / n_clusters)
        threads.run_parallel(
            cpu_centers.update_centers,
            n_clusters,
            self._list_events(labels) + ENTRY_NS * support_size / 2 + n_features / 32,
            *(
                self._X,
                self._events,
                self._state,
                self._flags,
                self._is_spherical,
                centers,
                new_centers,
                stats,
            ),
            scratch=lambda: (self._allocate_columns(),),
        )
        return CenterUpdate(new_centers, stats[0], stats[1])

    def blend_centers(self, labels: np.ndarray, centers: np.ndarray, counts: np.ndarray) -> None:
        cluster_ns = 2 * self._list_events(labels) + centers.shape[1] / 3
        args = self._X, self._events, self._is_spherical, centers, counts
        scratch = self._blend_pool.acquire()
        threads.run_parallel(cpu_centers.blend_centers, len(centers), cluster_ns, *args, scratch=scratch)
        self._counted_labels.fill(-1)
