"""The merge loop shared by all linkages except single.

Under a reducible linkage, mutual nearest neighbors merge regardless of other merges, so a round merges all
such pairs at once. When rounds yield too few pairs, and always for non-reducible linkages, one kernel merges
the closest pair repeatedly.

Sumengen et al., "Scaling hierarchical agglomerative clustering to billion-sized datasets", 2021. Müllner,
"Modern hierarchical, agglomerative clustering algorithms", 2011.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust._cluster.agnes.protocol import ReportProgress
from gpuclust._cluster.agnes.wide_bvh import pad_array
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.agnes.clusters import (
    CENTROID,
    Clusters,
    MergeLog,
    MergeStrategy,
    is_stale,
    make_pair_merge_kernel,
    make_sequential_merge_kernel,
    starts_pair,
)
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.search import SearchPolicy, SearchState
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

ROUND_STEPS, SLOT_STEPS = 150_000, 10  # the cost of a round: fixed, and per cluster
# Of the remaining merges; rounds may fall this far short of break-even, since a slow start often recovers.
MAX_DEFICIT_FRACTION = 0.25
SEARCHES_PER_PAIR = 2.5  # typical for low-dimensional rows; fewer would shrink the next round
STEPS_PER_CALL = 2**25  # about 0.1 s on a CPU, so that Ctrl-C is handled promptly


class NoProgressError(RuntimeError):
    """A search found no other cluster, which valid input cannot cause. Its argument is the cluster count."""

    def __str__(self) -> str:
        return (
            f"AGNES found no pair to merge among {self.args[0]:,} clusters: a distance is not finite. "
            "X was modified during the fit, or this is a bug in gpuclust."
        )


def allocate_merge_log(backend: CompiledBackend, n_slots: int) -> MergeLog:
    xp = backend.xp
    return MergeLog(xp.empty(n_slots, np.int32), xp.empty(n_slots), xp.empty(n_slots, np.int64))


def allocate_clusters(
    backend: CompiledBackend, ids: Array, weights: Array, linkage: int, last_merges: Array | None = None
) -> Clusters:
    """`ids` is padded, so that it can be loaded LANES entries at a time."""
    xp, n_slots = backend.xp, len(ids)
    return Clusters(
        pad_array(backend, ids, n_slots + LANES, NONE),
        weights,
        xp.full(n_slots, NONE, np.int32) if last_merges is None else last_merges,
        xp.full(n_slots, NONE, np.int32),
        xp.zeros(n_slots),
        xp.zeros(n_slots, np.int64),
        xp.zeros(n_slots, np.int32),
        xp.zeros(n_slots, np.int32),
        linkage,
    )


def select_clusters(backend: CompiledBackend, clusters: Clusters, slots: Array) -> Clusters:
    """The clusters in `slots`, without the results of their searches."""
    ids, weights, last_merges = (array.take(slots) for array in clusters[:3])
    return allocate_clusters(backend, ids, weights, clusters.linkage, last_merges)


class LinkageSolver(ABC):
    def __init__(
        self,
        backend: CompiledBackend,
        state: SearchState,
        merge_log: MergeLog,
        strategy: MergeStrategy,
        join_pair: Callable[..., None],
    ) -> None:
        """`join_pair` is the portable function by which one thread merges a pair during a round."""
        self.backend, self.kernels = backend, backend.import_kernels("agnes.linkage")
        self.state = state
        self.merge_log = merge_log
        self._strategy = strategy
        self._join_pair = join_pair
        self.n_clusters, self.clock, self._search_steps = len(state.clusters.distances), 0, 0.0

    @abstractmethod
    def search_nearest(self, queries: Array) -> float:
        """Find the nearest cluster of each query slot. Return the cost of doing so sequentially."""

    def merge_pairs(self, first_slots: Array) -> None:
        """Merge each of `first_slots` with its nearest."""
        args = self.state, self.merge_log, first_slots, self.clock
        self.backend.for_each(make_pair_merge_kernel(self._join_pair), len(first_slots), 50, *args)

    def prepare_sequential(self) -> None:  # noqa: B027
        """Update the state that rounds did not need and sequential merging does."""

    def get_compaction_threshold(self) -> int:
        """The number of clusters at which to call `compact_slots`."""
        return 1

    def compact_slots(self) -> None:  # noqa: B027
        """Move the clusters into fewer slots."""

    def get_step_budget(self) -> int:
        """The steps of sequential merging between calls of `should_continue`."""
        return STEPS_PER_CALL

    def should_continue(self, n_merged: int, steps: int) -> bool:
        """Called after each round with `steps` 0, and after each run of sequential merging."""
        return self.n_clusters > 1

    def find_live_slots(self) -> Array:
        return self.backend.xp.flatnonzero(self.state.clusters.ids != NONE).astype(np.int32)

    def find_stale_slots(self) -> Array:
        clusters = self.state.clusters
        arrays = clusters.ids, clusters.nearest, clusters.changed_at, clusters.searched_at
        return self.kernels.find_indices(is_stale, len(clusters.nearest), *arrays)

    def _run_search(self, queries: Array) -> None:
        self._search_steps = self.search_nearest(queries) / max(1, len(queries))
        self.state.clusters.searched_at[queries] = self.clock

    def _run_round(self) -> int:
        nearest = self.state.clusters.nearest
        first_slots = self.kernels.find_indices(starts_pair, len(nearest), nearest)
        self.merge_pairs(first_slots)
        self.n_clusters, self.clock = self.n_clusters - len(first_slots), self.clock + len(first_slots)
        return len(first_slots)

    def _select_queries(self, n_merged: int) -> Array:
        """The stale slots or, if there are many, only the closest and those that are another slot's nearest.

        In high dimensions many clusters share a few nearest hubs, and would search again after each hub's
        merge.
        """
        xp, clusters = self.backend.xp, self.state.clusters
        stale, max_searches = self.find_stale_slots(), int(SEARCHES_PER_PAIR * n_merged)
        if len(stale) <= max_searches:
            return stale
        clusters.nearest[stale] = NONE
        is_nearest = xp.zeros(len(clusters.nearest) + 1, bool)  # the last entry is for NONE
        is_nearest[clusters.nearest] = True
        distances = clusters.distances.take(stale)
        is_close = distances <= xp.partition(distances, max_searches)[max_searches]
        return stale.take(xp.flatnonzero(is_nearest.take(stale) | is_close))

    def _estimate_break_even_pairs(self) -> float:
        """The pairs for which a round costs as much as sequential merging, at one extra search each."""
        saved_steps = self.kernels.SEQUENTIAL_MERGE_STEPS + self._search_steps
        return (ROUND_STEPS + SLOT_STEPS * self.n_clusters) / saved_steps

    def _merge_in_rounds(self, on_progress: ReportProgress) -> bool:
        """Return whether sequential merging must continue."""
        deficit = 0.0
        while self.should_continue(n_merged := self._run_round(), 0):
            on_progress(self.n_clusters)
            if self.n_clusters <= self.get_compaction_threshold():
                self.compact_slots()
            deficit = max(0, deficit + self._estimate_break_even_pairs() - n_merged)
            if deficit > MAX_DEFICIT_FRACTION * self.n_clusters:
                return True
            self._run_search(self._select_queries(n_merged))
        return False

    def _allocate_queue(self) -> Array:
        xp, slots = self.backend.xp, len(self.state.clusters.distances)
        return xp.arange(-slots, slots, dtype=np.int32)

    def _merge_sequentially(self, on_progress: ReportProgress) -> None:
        kernels, queue = self.kernels, self._allocate_queue()
        scratch = self.backend.xp.empty((kernels.TEAM_WARPS, 3))
        while True:
            if self.n_clusters <= self.get_compaction_threshold():
                self.compact_slots()
                queue = self._allocate_queue()
            stop = self.clock + self.n_clusters - self.get_compaction_threshold()
            steps = self.get_step_budget()
            args = self.state, self.merge_log, queue, scratch, self.clock, stop, steps
            kernels.for_each_team(make_sequential_merge_kernel(self._strategy), 1, 0, *args)
            clock, remaining_steps, nearest = map(int, self.backend.to_host(scratch[0]))
            if nearest == NONE and clock < stop:
                raise NoProgressError(self.n_clusters)
            n_merged = clock - self.clock
            self.n_clusters, self.clock = self.n_clusters - n_merged, clock
            on_progress(self.n_clusters)
            if not self.should_continue(n_merged, steps - remaining_steps):
                return

    def merge_all(self, on_progress: ReportProgress) -> None:
        with mark_phase("AGNES first search"):
            self._run_search(self.find_live_slots())
        with mark_phase("AGNES merge in rounds"):
            has_more = self.state.clusters.linkage >= CENTROID or self._merge_in_rounds(on_progress)
        if has_more:
            with mark_phase("AGNES merge sequentially"):
                self.prepare_sequential()
                self._merge_sequentially(on_progress)


def make_filtered_search(
    backend: CompiledBackend, distance_filter: DistanceFilter, policy: SearchPolicy
) -> Any:
    """Return a tensor-core search for nearest clusters, or None if the backend or the data allows none."""
    if backend.name != "cuda":
        return None
    from gpuclust._cluster.agnes.cuda import make_tile_search

    return make_tile_search(distance_filter, policy)
