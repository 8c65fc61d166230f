"""Ward, centroid and median linkage in linear memory, with the centroids in a BVH."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.agnes.solver import LinkageSolver, allocate_clusters, make_filtered_search
from gpuclust._cluster.agnes.wide_bvh import (
    NearestSearcher,
    build_bvh,
    build_row_bvh,
    estimate_point_steps,
    has_ambiguous_leaves,
    pad_array,
    reduce_levels,
    refit_bvh,
)
from gpuclust_kernels.agnes.centroid_linkage import (
    CentroidState,
    make_center_join,
    make_centroid_policy,
    make_centroid_strategy,
    store_fine_bounds,
)
from gpuclust_kernels.agnes.clusters import LINKAGE_CODES, WARD, Clusters, MergeLog
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.wide_bvh import WideBVH

SEQUENTIAL_SEARCH_COST_RATIO = 8  # of single searches to the same queries in one scan
COMPACTION_FRACTION = 0.5  # of the slots in use; skipping empty ones then costs more than a rebuild
MIN_VALUES_FOR_COMPACTION = 2**14  # a smaller BVH is searched faster than it is rebuilt


def _compute_inverse_weights(
    backend: CompiledBackend, bvh: WideBVH, clusters: Clusters, total_weight: float
) -> Array:
    weights = clusters.weights
    leaf_values = total_weight / weights if clusters.linkage == WARD else backend.xp.ones(len(weights))
    inverse_weights = pad_array(backend, leaf_values.astype(bvh.rows.dtype), len(bvh.present), 1)
    reduce_levels(bvh, inverse_weights, lambda groups: groups.max(axis=1))
    return inverse_weights


class CentroidSolver(LinkageSolver):
    def __init__(
        self, backend: CompiledBackend, X: Rows, linkage: str, weights: Array, merge_log: MergeLog
    ) -> None:
        build_result = build_row_bvh(backend, X, Metric("euclidean"), rows_move=True)
        distance_filter, bvh, order, abs_error_per_norm = build_result
        clusters = allocate_clusters(backend, order, backend.take(weights, order), LINKAGE_CODES[linkage])
        total_weight = float(weights.sum()) if linkage == "ward" else 1.0
        min_abs_error = float(distance_filter.get_error_bound().abs_error)
        is_multiscale = build_result.dtype is np.float64 and has_ambiguous_leaves(bvh, bvh.abs_errors)
        # A centroid is a convex combination of rows, so its norm is at most their largest.
        max_abs_error = float(bvh.abs_errors.max()) if is_multiscale else 0.0
        if is_multiscale:
            bvh.abs_errors.fill(min_abs_error)  # the rows themselves are not rounded
        policy = make_centroid_policy(build_result.dtype, is_multiscale)
        join_centers = make_center_join(is_multiscale)
        state = CentroidState(
            bvh,
            clusters,
            backend.take(X.values, order),
            backend.xp.zeros(X.values.shape),
            _compute_inverse_weights(backend, bvh, clusters, total_weight),
            distance_filter.get_transform(X, distance_filter.is_rounded).origin,
            total_weight,
            min_abs_error,
            abs_error_per_norm,
            max_abs_error,
            backend.xp.empty((len(X) * is_multiscale, 2)),
        )
        if is_multiscale:
            backend.for_each(store_fine_bounds, len(X), 2 * bvh.n_dims, state)
        super().__init__(
            backend,
            state,
            merge_log,
            make_centroid_strategy(policy, join_centers, is_multiscale),
            join_centers,
        )
        self._distance_filter = distance_filter
        tensor_search = None if is_multiscale else make_filtered_search(backend, distance_filter, policy)
        self._searcher = NearestSearcher(backend, policy, tensor_search)

    def search_nearest(self, queries: Array) -> float:
        bvh, remaining = self.state.bvh, self._searcher.search_on_tensor_cores(self.state, queries)
        n_visited = self._searcher.search_nearest(self.state, remaining)
        if n_visited is not None and remaining is queries:
            return float(estimate_point_steps(bvh, n_visited).sum())
        return SEQUENTIAL_SEARCH_COST_RATIO * estimate_point_steps(bvh, None) * len(queries)

    def merge_pairs(self, first_slots: Array) -> None:
        super().merge_pairs(first_slots)
        if not self._searcher.uses_scan:
            refit_bvh(self.backend, self.state.bvh)

    def prepare_sequential(self) -> None:
        if self._searcher.uses_scan:
            refit_bvh(self.backend, self.state.bvh)

    def get_compaction_threshold(self) -> int:
        offsets = self.state.offsets
        if offsets.size < MIN_VALUES_FOR_COMPACTION:
            return 1
        return max(1, int(COMPACTION_FRACTION * len(offsets)))

    def _gather_clusters(self, slots: Array) -> Clusters:
        backend, clusters = self.backend, self.state.clusters
        new_slots = backend.xp.full(len(clusters.distances) + 1, NONE, np.int32)  # the last entry is for NONE
        new_slots[slots] = backend.xp.arange(len(slots), dtype=np.int32)
        clusters.nearest[self.find_stale_slots()] = NONE
        gathered = Clusters._make(
            [*(backend.take(array, slots) for array in clusters[:-1]), clusters.linkage]
        )
        return gathered._replace(nearest=new_slots.take(gathered.nearest))

    def compact_slots(self) -> None:
        backend, state, live = self.backend, self.state, self.find_live_slots()
        points = backend.take(state.bvh.rows.reshape(-1, state.bvh.n_dims), live)
        bvh, order = build_bvh(
            backend, self._distance_filter, points, backend.take(state.bvh.abs_errors, live)
        )
        clusters = self._gather_clusters(slots := live.take(order))
        self.state = state._replace(
            bvh=bvh,
            clusters=clusters,
            anchors=backend.take(state.anchors, slots),
            offsets=backend.take(state.offsets, slots),
            inverse_weights=_compute_inverse_weights(backend, bvh, clusters, state.total_weight),
            fine_bounds=backend.take(state.fine_bounds, slots)
            if len(state.fine_bounds)
            else state.fine_bounds,
        )
        self._searcher.reset_choice()
