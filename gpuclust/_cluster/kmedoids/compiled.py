"""The medoid search on the compiled backends."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.kmedoids.data import prepare_precomputed, prepare_rows
from gpuclust._cluster.kmedoids.protocol import (
    ANGULAR_MIN_COST,
    MIN_GAIN,
    NO_MEDOID,
    NO_PROGRESS_MESSAGE,
    TIE_TOLERANCE,
    SwapCandidates,
)
from gpuclust._distances.packed_rows import make_packed_rows, pad_to_leaves
from gpuclust_kernels.kmedoids import state
from gpuclust_kernels.kmedoids.bounds import make_bound_functions
from gpuclust_kernels.kmedoids.search import plan_next_step
from gpuclust_kernels.kmedoids.swaps import make_step_item
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase
from gpuclust_kernels.runtime.state_machine import STEP

CHUNK_LEAVES = 32  # larger chunks loosen the bounds, whose rounding error grows with the length of a sum
CHUNK_ROWS_PER_SLOT = 8  # the minimum, so that reducing a chunk's sums is a small part of its work
MAX_WINDOW_NS = 1e9  # CPU time of one step, which delays Ctrl-C
SUMS_PADDING = 16  # keeps the sums of different chunks in different cache lines


class CompiledMedoidSearch:
    def __init__(
        self,
        backend: CompiledBackend,
        X: Rows | PrecomputedDistances,
        metric: Metric,
        weights: Array,
        k: int,
        n_pairs: float,
    ) -> None:
        self._backend, xp, n_rows = backend, backend.xp, len(X)
        self._data, self._points, metric_ops = (
            prepare_rows(backend, X, metric, k, n_pairs)
            if isinstance(X, Rows)
            else prepare_precomputed(backend, X)
        )
        self._accumulate = metric_ops.accumulate
        dtype: type = self._points.dtype.type
        bounds, kernels = make_bound_functions(metric_ops, dtype), backend.import_kernels("kmedoids.swaps")
        accumulate_swaps = kernels.make_accumulate_kernel(metric_ops, dtype, self._data.n_dims)
        exact_distance = backend.allow_reassociation(metric_ops.exact_distance)
        self._run_item = make_step_item(exact_distance, bounds, accumulate_swaps, isinstance(X, Rows))
        self._is_precomputed = isinstance(X, PrecomputedDistances)
        self._allows_duplicates = not metric.is_zero_transitive
        self._weights = xp.zeros(pad_to_leaves(n_rows))
        self._weights[:n_rows] = weights
        self._min_weight = float(weights[weights > 0].min())
        self._is_weighted = bool(((weights != 1) & (weights != 0)).any())
        self._min_cost = ANGULAR_MIN_COST * float(self._weights.sum()) if metric.is_angular else 0.0
        self._leaves_between_swaps = self._planned_k = 0
        self._cached_candidates: tuple[np.ndarray, state.PackedRows] | None = None

    def set_medoids(self, medoids: np.ndarray) -> None:
        backend, xp, size, k = self._backend, self._backend.xp, len(self._weights), len(medoids)
        packed_rows = make_packed_rows(
            backend, self._points, backend.to_device(np.where(medoids == NO_MEDOID, 0, medoids))
        )
        packed_rows.members[:k] = backend.to_device(medoids)
        approx = xp.zeros((size // LANES, 3, LANES), self._points.dtype)
        approx[:, 0] = self._weights.reshape(-1, LANES)
        if k != self._planned_k:
            self._plan_steps(k)
        nearest, second, nearest_slots, second_slots = (xp.zeros(size, dtype) for dtype in "ddii")
        chunk, exact_chunk = self._chunks
        self._neighbors = state.NearestMedoids(
            packed_rows,
            k,
            chunk,
            exact_chunk,
            self._weights,
            nearest,
            second,
            nearest_slots,
            second_slots,
            approx.reshape(-1),
        )
        self._leaves_between_swaps, self._scalars = 0, backend.to_device(np.array([math.inf, 0, 0, math.inf]))
        with mark_phase("k-medoids rank medoids"):
            self._run_steps(
                self._make_batch(packed_rows, self._make_candidates(medoids)),
                {state.SINGLE_STEP: state.RESET},
            )

    def _plan_steps(self, k: int) -> None:
        """Choose the sizes of the steps, and allocate their sums."""
        backend, data, size, dtype = self._backend, self._data, len(self._weights), self._points.dtype
        leaf_count, info = size // LANES, np.finfo(dtype)
        chunk = max(CHUNK_LEAVES, CHUNK_ROWS_PER_SLOT * k // LANES)
        layout = backend.import_kernels("kmedoids.swaps").plan_layout(
            self._accumulate, dtype.type, leaf_count, chunk, k
        )
        row_bytes = (0 if len(data.matrix) else data.n_dims) * dtype.itemsize
        leaf_ns, evaluate_ns = 100 + 3 * row_bytes, 60 + row_bytes + 2 * data.n_dims * 4 // k
        leaf_sums = -(-leaf_count // chunk) * (k + 1) * LANES
        affordable = min(
            layout.window_bytes // (leaf_sums * dtype.itemsize), int(MAX_WINDOW_NS / leaf_ns / leaf_count)
        )
        max_window = min(max(1, affordable // layout.min_window) * layout.min_window, leaf_count)
        is_rounded = self._is_weighted or not self._is_precomputed
        underflow = (
            math.inf if self._min_weight < info.tiny else is_rounded * size * float(info.smallest_subnormal)
        )
        sum_error = (chunk * LANES + 8) * float(info.eps) / 2 + TIE_TOLERANCE
        self._planned_k, self._chunks = k, (chunk, layout.exact_chunk)
        self._approx_sums = backend.empty_aligned(max_window * leaf_sums, dtype)
        self._approx_sums.fill(0)
        self._totals = backend.xp.empty(max_window * (k + 1) * LANES)
        self._sums = backend.xp.zeros(-(-leaf_count // layout.exact_chunk) * (k + SUMS_PADDING))
        self._config = state.SwapConfig(
            layout.min_window,
            max_window,
            layout.group_leaves,
            layout.group_items,
            layout.slots_per_item,
            -(-leaf_ns * leaf_count * layout.group_leaves // layout.group_items),
            evaluate_ns,
            sum_error,
            underflow,
            TIE_TOLERANCE,
            self._min_cost,
            float(MIN_GAIN),
            self._allows_duplicates,
        )

    def _make_candidates(self, rows: np.ndarray) -> SwapCandidates:
        return SwapCandidates(rows, 1, True, np.zeros(1, int), 0, 0)

    def _pack_rows(self, rows: np.ndarray) -> state.PackedRows:
        return make_packed_rows(self._backend, self._points, self._backend.to_device(rows))

    def _make_batch(self, candidates: state.PackedRows, swaps: SwapCandidates) -> state.SwapBatch:
        backend, xp, size = self._backend, self._backend.xp, len(candidates.members)
        return state.SwapBatch(
            candidates,
            len(swaps.rows),
            swaps.group_size,
            swaps.first_improvement,
            backend.to_device(swaps.first_slots.astype(np.int32)),
            swaps.n_slots,
            swaps.max_failed_swaps,
            xp.empty(size),
            xp.empty(size // LANES),
            xp.empty(size),
            xp.empty(size, np.int32),
            self._approx_sums,
            self._totals,
            self._sums,
            self._scalars,
        )

    def _run_steps(self, batch: state.SwapBatch, settings: dict[int, int]) -> Array:
        backend, control = self._backend, np.zeros(state.CONTROL_SIZE, np.int64)
        control[list(settings)] = list(settings.values())
        control = backend.to_device(control)
        backend.run_state_machine(
            self._run_item, plan_next_step, control, self._data, self._neighbors, batch, self._config
        )
        return control

    def run_swap_pass(self, candidates: SwapCandidates, n_failures: int) -> tuple[int, int]:
        if self._cached_candidates is None or self._cached_candidates[0] is not candidates.rows:
            self._cached_candidates = candidates.rows, self._pack_rows(candidates.rows)
        settings = {state.LEAVES_BETWEEN_SWAPS: self._leaves_between_swaps, state.N_FAILURES: n_failures}
        with mark_phase("k-medoids try swaps"):
            control = self._backend.to_host(
                self._run_steps(self._make_batch(self._cached_candidates[1], candidates), settings)
            )
        if control[STEP] == state.NO_PROGRESS:
            raise ValueError(NO_PROGRESS_MESSAGE)
        self._leaves_between_swaps, swaps, n_failures = control[
            [state.LEAVES_BETWEEN_SWAPS, state.N_SWAPS, state.N_FAILURES]
        ].tolist()
        return swaps, n_failures

    def _compute_bounds(self, rows: np.ndarray) -> np.ndarray:
        k, config = self._neighbors.k, self._config
        self._run_steps(
            self._make_batch(self._pack_rows(rows), self._make_candidates(rows)),
            {state.SINGLE_STEP: state.BOUND},
        )
        sums = self._backend.to_host(self._totals[: pad_to_leaves(len(rows)) * (k + 1)]).reshape(
            -1, k + 1, LANES
        )
        sums = sums.swapaxes(1, 2).reshape(-1, k + 1)[: len(rows)]
        bounds = (
            sums[:, :k] * (1 - config.sum_error) + sums[:, k:] * (1 + config.sum_error) - config.underflow
        )
        return np.pad(bounds, [(0, 0), (0, 1)])

    def _evaluate_candidate(self, batch: state.SwapBatch, position: int) -> np.ndarray:
        k = self._neighbors.k
        self._run_steps(batch, {state.SINGLE_STEP: state.EVALUATE, state.ROW: position})
        sums = np.array(self._backend.to_host(self._sums[: k + 2]))
        self._sums[: k + 2] = 0
        return np.append(sums[:k] + sums[k], sums[k + 1])

    def compute_changes(self, rows: np.ndarray, exact: bool) -> np.ndarray:
        if exact:
            batch = self._make_batch(self._pack_rows(rows), self._make_candidates(rows))
            return np.array([self._evaluate_candidate(batch, position) for position in range(len(rows))])
        step = self._config.max_window * LANES
        return np.concatenate(
            [self._compute_bounds(rows[offset : offset + step]) for offset in range(0, len(rows), step)]
        )

    def get_medoids(self) -> np.ndarray:
        return self._backend.to_host(self._neighbors.medoids.members[: self._neighbors.k]).astype(np.int64)
