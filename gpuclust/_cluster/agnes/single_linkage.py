"""Single linkage: the rounds of Boruvka's minimum spanning tree algorithm."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.protocol import Merges, ReportProgress
from gpuclust._cluster.agnes.separation import Separation, count_max_parts
from gpuclust._cluster.agnes.solver import NoProgressError, make_filtered_search
from gpuclust._cluster.agnes.wide_bvh import NearestSearcher, build_row_bvh, pad_array, reduce_levels
from gpuclust_kernels.agnes import single_linkage
from gpuclust_kernels.agnes.cached_bounds import make_cached_search_kernel
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.packet_search import make_packet_search_kernel
from gpuclust_kernels.agnes.search import SearchPolicy
from gpuclust_kernels.agnes.single_linkage import BoruvkaState, Components
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

ROOT_SAMPLE_SIZE = 32  # enough rows to detect a large component
# Per row; between these, the bounds take twice the memory of its values.
MIN_LEAF_BLOCKS, MAX_LEAF_BLOCKS = 64, 512
ROUNDS_SAVED_BY_SCAN = 2.5  # rounds of traversals that a scan in the first round replaces
MAX_DIMS_FOR_PACKET_SEARCH = 4  # above this, a leaf has many more neighbors than one row
MAX_SIZE_FOR_PACKET_SEARCH = 16  # of the mean component; in larger ones, most rows do not search


class Boruvka(ABC):
    """`ids` is the row at each position, and `n_entries` the number of entries of a BVH over them, if any."""

    def __init__(self, backend: CompiledBackend, ids: Array, n_entries: int | None = None) -> None:
        xp, n_rows = backend.xp, len(ids)
        self.backend, self.n_rows, self.n_leaves = backend, n_rows, -(-n_rows // LANES)
        self.live_roots = xp.arange(n_rows, dtype=np.int32)
        self._parent, self._best_positions = self.live_roots.copy(), xp.empty(n_rows, np.int32)
        self._flags, length = xp.empty(self.n_leaves * LANES, np.int8), self.n_leaves * LANES
        roots = pad_array(backend, self.live_roots, n_entries or length + self.n_leaves, NONE)
        nearest = xp.full(length, NONE, np.int32)
        self.components = Components(ids, roots, nearest, xp.zeros(length), xp.full(n_rows, np.inf))

    @abstractmethod
    def search_nearest(self) -> None:
        """Find the nearest row in another component, for at least the rows of `find_queries`."""

    def find_queries(self) -> Array:
        self.backend.for_each_leaf(
            single_linkage.flag_queries, self.n_leaves, 15, self.components, self._flags
        )
        return self.backend.xp.flatnonzero(self._flags[: self.n_rows].view(bool)).astype(np.int32)

    def _estimate_largest_root(self) -> int:
        sample = self.backend.to_host(
            self.components.roots[: self.n_rows : 1 + self.n_rows // ROOT_SAMPLE_SIZE]
        )
        return Counter(sample.tolist()).most_common(1)[0][0]

    def run_round(self) -> tuple[Array, Array]:
        """Return the ranks and lengths of the edges added.

        The largest component does not search: it has the most rows, and other components find edges to it.
        """
        backend, xp, components, live_roots = self.backend, self.backend.xp, self.components, self.live_roots
        if len(live_roots) < self.n_rows:
            components.bounds[self._estimate_largest_root()] = NONE
        self.search_nearest()
        self._best_positions.fill(NONE)
        backend.for_each(
            single_linkage.select_component_edge, self.n_rows, 2, components, self._best_positions
        )
        ranks, lengths, is_root = (
            xp.empty(len(live_roots), dtype) for dtype in (np.int64, np.float64, np.int8)
        )
        args = components, live_roots, self._best_positions, self._parent, ranks, lengths
        backend.for_each(single_linkage.add_component_edge, len(live_roots), 20, *args)
        backend.for_each(single_linkage.compress_root, len(live_roots), 3, live_roots, self._parent, is_root)
        self.live_roots = live_roots.take(xp.flatnonzero(is_root.view(bool)))
        components.bounds[self.live_roots] = np.inf
        leaf_args = components, self._parent, self.n_leaves * LANES
        backend.for_each_leaf(single_linkage.update_leaf_roots, self.n_leaves, 30, *leaf_args)
        return ranks, lengths

    def build_forest(self, on_progress: ReportProgress) -> Merges:
        """Run rounds until one component remains or none has an edge. There must be two rows or more."""
        xp, edges, n_components = self.backend.xp, [], 0
        while len(self.live_roots) not in (1, n_components):
            n_components = len(self.live_roots)
            with mark_phase("Boruvka round"):
                edges.append(self.run_round())
            on_progress(len(self.live_roots))
        ranks, lengths = (xp.concatenate(arrays) for arrays in zip(*edges, strict=True))
        taken = xp.flatnonzero(ranks != NONE)
        ranks, lengths = ranks.take(taken), lengths.take(taken)
        row_pairs = ranks.view(np.int32)
        return Merges(row_pairs[1::2], row_pairs[::2], lengths, ranks)


class RowBoruvka(Boruvka):
    def __init__(
        self,
        backend: CompiledBackend,
        X: Rows,
        metric: Metric,
        make_policy: Callable[..., SearchPolicy] = single_linkage.make_boruvka_policy,
    ) -> None:
        distance_filter, bvh, order, _ = build_result = build_row_bvh(backend, X, metric)
        self._kernel_key = distance_filter.metric_ops, build_result.dtype
        super().__init__(backend, order, len(bvh.present))
        max_blocks = min(max(MIN_LEAF_BLOCKS, 2 * bvh.n_dims), MAX_LEAF_BLOCKS)
        leaf_block_bits = ((self.n_leaves - 1) // max_blocks).bit_length()
        n_leaf_blocks = -(-self.n_leaves // (LANES << leaf_block_bits)) * LANES
        cached_bounds = backend.xp.empty(0, distance_filter.dtype)
        self._policy = make_policy(*self._kernel_key)
        self._state: Any = BoruvkaState(
            bvh, backend.take(X.values, order), self.components, cached_bounds, n_leaf_blocks, leaf_block_bits
        )
        self._separation: Separation | None = None
        self._max_parts = count_max_parts(bvh) if distance_filter.metric_ops.is_euclidean else 0
        self._searcher = NearestSearcher(
            backend, self._policy, make_filtered_search(backend, distance_filter, self._policy)
        )

    def _reset_cached_bounds(self, queries: Array) -> None:
        """Reset the bounds that a scan will write, and make later rounds use them."""
        state = self._state
        if not len(state.cached_bounds):
            self._state = state = state._replace(
                cached_bounds=self.backend.xp.zeros(
                    self.n_rows * state.n_leaf_blocks, state.cached_bounds.dtype
                )
            )
            self._searcher.traversal_kernel = make_cached_search_kernel(self._policy)
        state.cached_bounds.reshape(self.n_rows, -1)[queries] = np.inf

    def _get_common_root(self, groups: Array) -> Array:
        return self.backend.xp.where((groups == groups[:, :1]).all(axis=1), groups[:, 0], NONE)

    def search_nearest(self) -> None:
        state, mean_size = self._state, self.n_rows / len(self.live_roots)
        is_small = mean_size <= MAX_SIZE_FOR_PACKET_SEARCH and state.bvh.n_dims <= MAX_DIMS_FOR_PACKET_SEARCH
        if is_small and not self._kernel_key[0].is_ratio:  # a packet search needs upper bounds
            kernel = make_packet_search_kernel(*self._kernel_key, state.bvh.n_dims)
            self.backend.for_each_leaf(kernel, self.n_leaves, 500, state)
        self._search_tree(ROUNDS_SAVED_BY_SCAN if mean_size == 1 else 1)

    def _prune_queries(self, queries: Array) -> Array:
        """Bound each component by a search from its query of least lower bound, and return those left."""
        xp, components = self.backend.xp, self.components
        roots, lower_bounds = components.roots.take(queries), components.distances.take(queries)
        minima, pilots = xp.full(self.n_rows, np.inf), xp.full(self.n_rows, NONE, np.int32)
        xp.minimum.at(minima, roots, lower_bounds)
        best = xp.flatnonzero(lower_bounds == minima.take(roots))
        pilots[roots.take(best)] = queries.take(best)
        pilots = pilots.take(self.live_roots)
        self._searcher.search_few(self._state, pilots[pilots != NONE])
        return self.find_queries()

    def _search_tree(self, scan_benefit: float, keeps_tensor_cores: bool = False) -> None:
        """Search for each row of `find_queries`. A scan would replace `scan_benefit` rounds of traversals."""
        state = self._state
        # Otherwise no component fills a group of leaves.
        if self.n_rows - len(self.live_roots) >= LANES**2 - 1:
            reduce_levels(state.bvh, self.components.roots, self._get_common_root, start=1)
        self._searcher.reset_choice(keeps_tensor_cores)
        queries = self.find_queries()
        if self._separation is None and len(self.live_roots) <= self._max_parts:
            self._separation = Separation(self.backend, self._policy, state, self.live_roots)
        if self._separation and self._separation.is_worthwhile(len(queries)):
            self._separation.raise_lower_bounds(state, queries)
            queries = self._prune_queries(queries)
        queries = self._searcher.search_on_tensor_cores(state, queries)
        if self._searcher.should_scan(state, queries, scan_benefit):
            self._reset_cached_bounds(queries)
        self._searcher.search_nearest(self._state, queries)


class _PrecomputedBoruvka(Boruvka):
    def __init__(self, backend: CompiledBackend, X: PrecomputedDistances) -> None:
        super().__init__(backend, backend.xp.arange(len(X), dtype=np.int32))
        self._distances = X.values, X.starts

    def search_nearest(self) -> None:
        queries = self.find_queries()
        self.backend.for_each(
            single_linkage.search_precomputed,
            len(queries),
            self.n_rows,
            self.components,
            queries,
            *self._distances,
        )


def build_spanning_tree(
    backend: CompiledBackend, X: Rows | PrecomputedDistances, metric: Metric, on_progress: ReportProgress
) -> Merges:
    boruvka = RowBoruvka(backend, X, metric) if isinstance(X, Rows) else _PrecomputedBoruvka(backend, X)
    merges = boruvka.build_forest(on_progress)
    if len(boruvka.live_roots) > 1:
        raise NoProgressError(len(boruvka.live_roots))
    return merges
