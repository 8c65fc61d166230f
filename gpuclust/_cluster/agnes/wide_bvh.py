"""Builds a `WideBVH`, and searches it by traversal or by brute-force scan, whichever is faster."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust._neighbors.ordering import compute_leaf_order
from gpuclust_kernels.agnes.search import (
    LEAF_OVERHEAD_DIMS,
    TRAVERSAL_OVERHEAD_LEAVES,
    SearchPolicy,
    SearchState,
    make_scan_kernel,
    make_traversal_kernel,
)
from gpuclust_kernels.agnes.wide_bvh import N_BOX_LEVELS, WideBVH, make_refit_kernel
from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_LEAF_EXTENT_IN_ERRORS = 256  # in a smaller leaf, the filter distinguishes few rows
MAX_AMBIGUOUS_PAIRS_PER_ROW = 64  # rebuild in float64 if n_ambiguous_rows**2 / n_rows exceeds this
MIN_DIMS_FOR_SCAN = 12  # below this, a traversal of every leaf is as fast as a scan
MIN_LEAF_FRACTION_FOR_SCAN = 0.25  # about the ratio of a scan's cost per leaf to a traversal's
N_TRIAL_TRAVERSALS = 16
SCAN_STEPS = 0.5  # per dimension of a leaf


def _count_groups(entries: int) -> int:
    return -(-entries // LANES)


def pad_array(backend: CompiledBackend, values: Array, length: int, fill: float) -> Array:
    out = backend.empty_aligned(length, values.dtype)
    out[: len(values)], out[len(values) :] = values, fill
    return out


@mark_phase("AGNES tree build")
def build_bvh(
    backend: CompiledBackend, distance_filter: DistanceFilter, points: Array, abs_errors: Array
) -> tuple[WideBVH, Array]:
    """Return a BVH of the preprocessed `points`, and the row index at each position."""
    xp, (n_rows, n_dims) = backend.xp, points.shape
    order = compute_leaf_order(
        backend, points, 1.0 if distance_filter.metric.is_angular else distance_filter.X.max_abs
    )
    rows, n_leaves = backend.take(points, order), _count_groups(n_rows)
    panels = backend.empty_aligned(rows.size, rows.dtype)
    panels.reshape(n_leaves, n_dims, LANES)[...] = rows.reshape(n_leaves, LANES, n_dims).transpose(0, 2, 1)
    level_starts = tuple(accumulate(-(-n_leaves // LANES**level) for level in range(N_BOX_LEVELS + 1)))
    boxes = backend.empty_aligned((level_starts[-1] - n_leaves) * n_dims * 2 * LANES, rows.dtype)
    boxes.fill(0)
    abs_errors = backend.take(abs_errors, order)
    present, order = pad_array(backend, xp.ones(n_rows, np.int8), level_starts[-1] * LANES, 0), order[:n_rows]
    arrays = rows.reshape(-1), panels, boxes, present, abs_errors
    bvh = WideBVH(
        *arrays, level_starts, n_dims, distance_filter.get_error_bound().rel_factor, distance_filter.p
    )
    refit_bvh(backend, bvh)
    return bvh, order


def _list_levels(bvh: WideBVH) -> list[tuple[int, int]]:
    """For each level except the top, its first group and that of the level above."""
    return list(pairwise((0, *bvh.level_starts[:N_BOX_LEVELS])))


def refit_bvh(backend: CompiledBackend, bvh: WideBVH) -> None:
    """Recompute every box from the rows that are present."""
    for first, parent_start in _list_levels(bvh):
        kernel = make_refit_kernel(bvh.rows.dtype.type)
        backend.for_each_leaf(kernel, parent_start - first, 5 * bvh.n_dims, bvh, first, parent_start)


def reduce_levels(
    bvh: WideBVH, entries: Array, reduce_groups: Callable[[Array], Array], start: int = 0
) -> None:
    """Fill the `entries` above level `start`. `reduce_groups` reduces each row of a (groups, LANES) array."""
    for first, parent_start in _list_levels(bvh)[start:]:
        groups = entries[first * LANES : parent_start * LANES].reshape(-1, LANES)
        entries[parent_start * LANES : parent_start * LANES + len(groups)] = reduce_groups(groups)


class BVHBuildResult(NamedTuple):
    distance_filter: DistanceFilter
    bvh: WideBVH
    order: Array  # int32: the row at each position
    abs_error_per_norm: float

    @property
    def dtype(self) -> Any:
        """The scalar type of the scores."""
        return self.distance_filter.dtype.type


def _build_filtered_bvh(
    backend: CompiledBackend, distance_filter: DistanceFilter, rows_move: bool
) -> BVHBuildResult:
    xp, dtype = backend.xp, distance_filter.dtype
    points = distance_filter.preprocess_rows(distance_filter.X)[0]
    min_abs_error = distance_filter.get_error_bound().abs_error
    abs_error_per_norm = ABS_ERROR_PER_NORM * float(np.finfo(dtype).eps / np.finfo(np.float32).eps)
    abs_errors = xp.full(len(points), min_abs_error, dtype)
    if rows_move or distance_filter.is_rounded:
        abs_errors += xp.sqrt(xp.einsum("ij,ij->i", points, points)) * dtype.type(abs_error_per_norm)
    bvh, order = build_bvh(backend, distance_filter, points, abs_errors)
    return BVHBuildResult(distance_filter, bvh, order, abs_error_per_norm)


def has_ambiguous_leaves(bvh: WideBVH, abs_errors: Array) -> bool:
    """Whether so many leaves are about as small as their `abs_errors` that refinement would dominate."""
    n_rows = len(bvh.rows) // bvh.n_dims
    boxes, n_full_leaves = bvh.boxes.reshape(-1, bvh.n_dims, 2, LANES), n_rows // LANES
    extents = (boxes[:, :, 1] - boxes[:, :, 0]).max(axis=1).reshape(-1)[:n_full_leaves]
    n_ambiguous_rows = LANES * int(
        (extents < MIN_LEAF_EXTENT_IN_ERRORS * abs_errors[::LANES][:n_full_leaves]).sum()
    )
    return n_ambiguous_rows**2 > MAX_AMBIGUOUS_PAIRS_PER_ROW * n_rows


def build_row_bvh(
    backend: CompiledBackend, X: Rows, metric: Metric, rows_move: bool = False
) -> BVHBuildResult:
    """Build in float32, unless rounding makes close rows ambiguous. `rows_move` means later rounding too."""
    distance_filter = DistanceFilter(backend, X, X, metric, "rank_float32")
    build_result = _build_filtered_bvh(backend, distance_filter, rows_move)
    if distance_filter.dtype == np.float64 or not has_ambiguous_leaves(
        build_result.bvh, build_result.bvh.abs_errors
    ):
        return build_result
    del build_result
    in_float64 = Rows(X.values[:1].astype(np.float64), X.min_abs, X.max_abs)
    return _build_filtered_bvh(backend, DistanceFilter(backend, X, in_float64, metric, "rank"), rows_move)


class NearestSearcher:
    """Runs the searches of a policy. Trial traversals measure whether the boxes prune enough."""

    def __init__(self, backend: CompiledBackend, policy: SearchPolicy, tensor_search: Any = None) -> None:
        self._backend, self._policy, self.traversal_kernel = backend, policy, make_traversal_kernel(policy)
        self._tensor_search = tensor_search  # from `make_filtered_search`
        self._uses_scan: bool | None = None
        self._uses_tensor_cores: bool | None = None

    def reset_choice(self, keeps_tensor_cores: bool = False) -> None:
        self._uses_scan, self._uses_tensor_cores = (
            None,
            (keeps_tensor_cores and self._uses_tensor_cores) or None,
        )

    @property
    def uses_scan(self) -> bool:
        return bool(self._uses_scan)

    def should_scan(self, state: SearchState, queries: Array, scan_benefit: float = 1) -> bool:
        """Decided once until `reset_choice`. One scan replaces `scan_benefit` rounds of traversals."""
        if (
            self._uses_scan is None
            and state.bvh.n_dims >= MIN_DIMS_FOR_SCAN
            and len(queries) > N_TRIAL_TRAVERSALS
        ):
            self._uses_scan = (
                self._measure_visited_fraction(state, queries) * scan_benefit > MIN_LEAF_FRACTION_FOR_SCAN
            )
        return self.uses_scan

    def search_on_tensor_cores(self, state: SearchState, queries: Array) -> Array:
        """Resolve queries on tensor cores where that is faster than traversal, and return the others."""
        if not (self._tensor_search and self._tensor_search.is_effective and len(queries)):
            return queries
        if self._uses_tensor_cores is None and len(queries) > N_TRIAL_TRAVERSALS:
            self._uses_tensor_cores = (
                self.uses_scan
                or self._measure_visited_fraction(state, queries) > self._tensor_search.min_leaf_fraction
            )
        return self._tensor_search.search_nearest(state, queries) if self._uses_tensor_cores else queries

    def search_few(self, state: SearchState, queries: Array) -> None:
        """Search without a trial, for too few queries to decide between the methods."""
        self._run_traversal(
            state, self.search_on_tensor_cores(state, queries) if self._uses_tensor_cores else queries
        )

    def _measure_visited_fraction(self, state: SearchState, queries: Array) -> float:
        trial_queries = queries[:: len(queries) // N_TRIAL_TRAVERSALS].copy()
        return float(self._run_traversal(state, trial_queries).mean()) / state.bvh.level_starts[0]

    def _run_traversal(self, state: SearchState, queries: Array) -> Array:
        n_visited = self._backend.xp.empty(len(queries), np.int32)
        self._backend.for_each_leaf(
            self.traversal_kernel, len(queries), 15 * state.bvh.n_dims, state, queries, n_visited
        )
        return n_visited

    def _run_scan(self, state: SearchState, queries: Array, ends: Array, points: Array) -> None:
        backend, bvh = self._backend, state.bvh
        tile = backend.import_kernels("agnes.linkage").make_row_tile(
            self._policy.accumulate, self._policy.dtype
        )
        points = pad_array(backend, points, len(points) + tile.height, 0)
        starts, min_item_ns = points.astype(np.int64) * bvh.n_dims, SCAN_STEPS * bvh.panels.size
        kernel = make_scan_kernel(self._policy, tile)
        backend.for_each_leaf(
            kernel, -(-len(queries) // tile.n_queries), min_item_ns, state, queries, ends, points, starts
        )

    def search_nearest(
        self, state: SearchState, queries: Array, list_points: Callable[[Array], Any] | None = None
    ) -> Array | None:
        """Return the leaves visited per query, or None for a scan. `list_points` expands queries."""
        if not self.should_scan(state, queries):
            return self._run_traversal(state, queries)
        ends, points = (
            list_points(queries) if list_points else (self._backend.xp.arange(len(queries) + 1), queries)
        )
        self._run_scan(state, queries, ends, points)
        return None


def estimate_point_steps(bvh: WideBVH, n_visited: Array | None) -> Any:
    """The approximate cost of each query point, from the result of `search_nearest`."""
    n_leaves = (
        bvh.level_starts[0] * SCAN_STEPS if n_visited is None else n_visited + TRAVERSAL_OVERHEAD_LEAVES
    )
    return n_leaves * float(bvh.n_dims + LEAF_OVERHEAD_DIMS)
