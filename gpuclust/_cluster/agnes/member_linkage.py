"""Average, weighted and complete linkage: without a matrix until that of the remaining clusters is faster."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.agnes.matrix_linkage import MatrixSolver
from gpuclust._cluster.agnes.protocol import ReportProgress
from gpuclust._cluster.agnes.solver import LinkageSolver, allocate_clusters, select_clusters
from gpuclust._cluster.agnes.wide_bvh import NearestSearcher, build_row_bvh, estimate_point_steps, pad_array
from gpuclust_kernels.agnes.clusters import LINKAGE_CODES, MergeLog
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.member_linkage import (
    REFINE_STEPS_PER_VALUE,
    MemberState,
    join_members,
    list_members,
    make_member_policy,
    make_member_strategy,
)

MAX_MATRIX_MEMORY_FRACTION = 0.5  # of the free memory
FALLBACK_COST_RATIO, ABORT_COST_RATIO = 4, 100  # relative to the cost of the whole fit with a matrix
MIN_STEPS_BEFORE_ABORT = 5e10  # about a minute


def compute_max_sides(backend: CompiledBackend) -> tuple[int, int]:
    """The largest matrix side to use when it is faster, and the largest to use as a fallback."""
    max_bytes = int(backend.get_free_bytes() * MAX_MATRIX_MEMORY_FRACTION)
    preferred_bytes = min(max_bytes, backend.import_kernels("agnes.linkage").MAX_MATRIX_BYTES)
    return math.isqrt(preferred_bytes // 8), math.isqrt(max_bytes // 8)


class MemberSolver(LinkageSolver):
    def __init__(
        self,
        backend: CompiledBackend,
        X: Rows,
        metric: Metric,
        linkage: str,
        weights: Array,
        merge_log: MergeLog,
    ) -> None:
        xp, n_rows = backend.xp, len(X)
        distance_filter, bvh, order, _ = build_result = build_row_bvh(backend, X, metric)
        state = MemberState(
            bvh,
            allocate_clusters(backend, order, backend.take(weights, order), LINKAGE_CODES[linkage]),
            backend.take(X.values, order),
            pad_array(backend, xp.arange(n_rows, dtype=np.int32), len(bvh.present), NONE),
            xp.full(n_rows, NONE, np.int32),
            xp.ones(n_rows),
            xp.ones(n_rows, np.int32),
        )
        policy = make_member_policy(distance_filter.metric_ops, build_result.dtype)
        super().__init__(backend, state, merge_log, make_member_strategy(policy), join_members)
        self._searcher, self._last_steps, self._cost_ratio = NearestSearcher(backend, policy), 0.0, 0.0
        self._entry_steps = self.kernels.MATRIX_ENTRY_STEPS
        self._matrix_steps = n_rows * (n_rows * self._entry_steps + estimate_point_steps(bvh, None))
        self._preferred_side, self._max_side = compute_max_sides(backend)

    def _list_members(self, slots: Array) -> tuple[Array, Array]:
        """Return `ends` and `members`, such that slot i has ``members[ends[i]:ends[i + 1]]``."""
        xp = self.backend.xp
        ends = xp.zeros(len(slots) + 1, np.int64)
        ends[1:] = self.state.sizes.take(slots).cumsum()
        members = xp.empty(int(ends[-1]), np.int32)
        self.backend.for_each(list_members, len(slots), 10, self.state.next_members, slots, ends, members)
        return ends, members

    def search_nearest(self, queries: Array) -> float:
        state, n_visited = self.state, self._searcher.search_nearest(self.state, queries, self._list_members)
        nearest_sizes = state.sizes.take(state.clusters.nearest.take(queries))
        refine_steps = nearest_sizes * float(REFINE_STEPS_PER_VALUE * state.bvh.n_dims)
        point_steps = estimate_point_steps(state.bvh, n_visited) + refine_steps
        self._last_steps = float((point_steps * state.sizes.take(queries)).sum())
        return self._last_steps

    def get_step_budget(self) -> int:
        return min(super().get_step_budget(), 1 + self.n_clusters**2 // 4)

    def should_continue(self, n_merged: int, steps: int) -> bool:
        spent_steps, n_clusters = steps or self._last_steps, self.n_clusters
        if n_clusters <= self._preferred_side:
            return n_clusters > 1 and spent_steps < self._entry_steps * n_merged * (2 * n_clusters + n_merged)
        self._cost_ratio += spent_steps / self._matrix_steps
        if (
            self._cost_ratio > ABORT_COST_RATIO
            and self._cost_ratio * self._matrix_steps > MIN_STEPS_BEFORE_ABORT
            and n_clusters > self._max_side
        ):
            raise MemoryError(
                "The rows of X join one growing cluster, which takes O(n**3) time without a distance matrix. "
                f"The matrix of the remaining {n_clusters:,} clusters needs {8 * n_clusters**2:,} bytes; "
                f"the limit is {8 * self._max_side**2:,}. Use fewer rows, linkage='single' or linkage='ward'."
            )
        return n_clusters > self._max_side or self._cost_ratio < FALLBACK_COST_RATIO

    def to_matrix_solver(self, X: Rows, metric: Metric) -> MatrixSolver:
        backend, state, live = self.backend, self.state, self.find_live_slots()
        # Sorting by size makes the branches of `add_block` predictable.
        slots = live.take(backend.xp.argsort(state.sizes.take(live), kind="stable"))
        solver = MatrixSolver(backend, select_clusters(backend, state.clusters, slots), self.merge_log)
        ends, members = self._list_members(slots)
        solver.fill_from_members(
            Rows(state.X, X.min_abs, X.max_abs), metric, members, ends, state.fractions.take(members)
        )
        return solver


def merge_members(
    backend: CompiledBackend,
    X: Rows,
    metric: Metric,
    linkage: str,
    weights: Array,
    merge_log: MergeLog,
    on_progress: ReportProgress,
) -> None:
    kernels, (n_rows, n_features) = backend.import_kernels("agnes.linkage"), X.values.shape
    prefers_matrix = (
        n_rows <= kernels.MAX_ROWS_FOR_DIRECT_MATRIX or n_features >= kernels.MIN_FEATURES_FOR_DIRECT_MATRIX
    )
    if prefers_matrix and n_rows <= compute_max_sides(backend)[0]:
        solver = MatrixSolver.from_singletons(backend, linkage, weights, merge_log)
        solver.fill_from_rows(X, metric)
    else:
        member_solver = MemberSolver(backend, X, metric, linkage, weights, merge_log)
        member_solver.merge_all(on_progress)
        if member_solver.n_clusters == 1:
            return
        solver = member_solver.to_matrix_solver(X, metric)
    solver.merge_all(on_progress)
