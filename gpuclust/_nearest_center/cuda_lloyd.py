"""Runs Lloyd iterations on the device, replayed from a CUDA graph, with a look at their status now and
then."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.cuda_replay import replay_steps
from gpuclust._backends.data import Array
from gpuclust._centroids.compiled import ExactSums
from gpuclust._nearest_center.protocol import Iterations
from gpuclust_kernels.centroids import cuda_iteration, cuda_sums
from gpuclust_kernels.runtime.cuda.launcher import LaunchGraph, record_launches
from gpuclust_kernels.runtime.profiling import mark_phase

BATCH_SIZES = 4, 16  # the first and the maximum number of iterations between two read-backs

# ``(centers, shifts, sums, status)``: queues a search, and moves the rows that changed cluster between the
# sums.
QueueSearch = Callable[[Array, Array, Any, Array], None]


class DeviceLoop:
    def __init__(
        self,
        backend: CompiledBackend,
        queue_search: QueueSearch,
        totals: ExactSums,
        centers: Array,
        tolerance: float,
    ) -> None:
        self._backend, self._totals, xp = backend, totals, backend.xp
        self._centers, self._previous = xp.empty_like(centers), xp.empty_like(centers)
        self._report, self._status = xp.empty((2, len(centers))), xp.empty(2, np.int32)
        outputs = self._centers, self._previous, self._report
        with record_launches() as launches:
            cuda_iteration.update_centers(
                totals.limb_sums, totals.terms.unit, totals.is_spherical, *outputs, tolerance, self._status
            )
            state = totals.terms, totals.counted_labels, totals.limb_sums
            queue_search(self._centers, self._report[0], state, self._status)
        self._graph = LaunchGraph(launches)

    @mark_phase("k-means iterations")
    def run(
        self, labels: Array, centers: Array, max_count: int, on_iteration: Callable[[], None]
    ) -> Iterations:
        """See `ResidentSearch.iterate`. `labels` is the array that the search updates."""
        cuda_sums.move_rows(self._totals.terms, labels, self._totals.counted_labels, self._totals.limb_sums)
        self._centers[...] = centers
        self._status.fill(0)
        state = cuda_iteration.RUNNING

        def read_status() -> tuple[int, bool]:
            nonlocal state
            state, completed = self._backend.to_host(self._status).tolist()
            return completed, state != cuda_iteration.RUNNING

        count = replay_steps(self._graph, read_status, max_count, BATCH_SIZES, on_iteration)
        if state == cuda_iteration.EMPTY_CLUSTER:
            return Iterations(self._previous.copy(), count, None)
        return Iterations(self._centers.copy(), count, self._backend.to_host(self._report[0]))
