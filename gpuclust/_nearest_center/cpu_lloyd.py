"""The CPU's search for a run of Lloyd's algorithm on Euclidean rows. It also updates the sums and centers."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, Rows
from gpuclust._centroids.compiled import ExactSums
from gpuclust._distances.cpu_packing import can_quantize
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.cpu_packing import choose_quantization_bits
from gpuclust._nearest_center.protocol import Iterations
from gpuclust_kernels.centroids.cpu_sums import SINGLE_ROWS
from gpuclust_kernels.lloyd import cpu_iteration as steps
from gpuclust_kernels.lloyd.cpu_formats import (
    QUANTIZED_LANES,
    RowFormat,
    count_words,
)
from gpuclust_kernels.lloyd.cpu_state import (
    ACTIVE_ROWS,
    CONVERGED,
    EMPTY_CLUSTER,
    IMPRECISE,
    LANES,
    MOVES_ROWS,
    OUTCOME,
    PASS_COUNT,
    RUNNING,
    SCORED_PAIRS,
    STATUS_SIZE,
    LloydArrays,
    LloydSettings,
    PackedRows,
    allocate_buffers,
)
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.memory import empty_aligned, zeros_aligned

MAX_CENTERS = 1024  # with more, the distances between the centers outgrow the cache
MIN_FEATURES_FOR_INT16 = 12  # with fewer, a quantized row and its statistics are no shorter than floats
MIN_PRODUCTS_FOR_INT16 = 2**19  # per pass; below this, estimating an origin costs more than int16 saves
MIN_ROWS_PER_CENTER_FOR_SEPARATIONS = 8
MIN_CENTERS_FOR_PANELS, MIN_FEATURES_FOR_PANELS = 12, 5  # otherwise the other bounds save more
PANEL_BOUND_BYTES_PER_ROW = 24  # besides the part of the input's size that quantized rows leave
# Rows are not transposed from the first number of features plus the second per center, or from the third.
UNTRANSPOSED_FEATURES = 32, 2, 256
BLOCK_ROWS_PER_CENTER, MIN_BLOCK_ROWS = 128, 4096  # a sorted block has about a panel for each label
MIN_BLOCKS_PER_THREAD = 3  # limits the memory of the threads' row lists
ORIGIN_ROWS = 9  # enough for a median that ignores outliers
FIRST_BLOCK_BYTES = 2**16  # stays in the L2 cache until its rows are added to the sums
EXACT_PAIR_CYCLES = 43, 1 / 3  # fixed, and per feature
MIN_PARALLEL_NS = 150e3  # of a step; below this, waking the threads costs more than they save
CYCLE_NS, ROW_CYCLES, CENTER_VALUE_NS = 0.3, 15, 2.5  # for load balancing
PARTS_PER_STEP = 2**16  # into which `run_parallel` may divide a step


class LloydSearch:
    """A `ResidentSearch` that is bound to the `sums` of its rows."""

    def __init__(self, distance_filter: DistanceFilter, centers: np.ndarray, sums: ExactSums) -> None:
        self._filter, self._sums, X, n_centers = distance_filter, sums, distance_filter.X.values, len(centers)
        (n_rows, n_features), width = X.shape, n_centers + -n_centers % LANES
        self._are_sums_current = True
        self._thread_count = threads.get_thread_count()
        has_separations = n_centers > 2 and n_rows >= MIN_ROWS_PER_CENTER_FOR_SEPARATIONS * n_centers
        has_panels = (
            n_centers >= MIN_CENTERS_FOR_PANELS
            and n_features >= MIN_FEATURES_FOR_PANELS
            and 4 * width // LANES <= X[0].nbytes // 2 + PANEL_BOUND_BYTES_PER_ROW
        )
        no_words = np.empty((0, 0), np.float32)
        self._arrays = LloydArrays(
            PackedRows(X, no_words),
            PackedRows(centers.copy(), no_words),
            np.zeros(n_features + QUANTIZED_LANES, X.dtype),
            sums.terms,
            SINGLE_ROWS if sums.multiplicities is None else sums.multiplicities,
            sums.limb_sums,
            labels=np.empty(n_rows, np.int32),
            counted_labels=sums.counted_labels,
            expiries=np.empty(n_rows, np.float32),
            clocks=np.zeros(width, np.float32),
            drifts=np.zeros(width, np.float32),
            path_lengths=np.zeros(width, np.float32),
            panel_bounds=np.zeros((n_rows // LANES if has_panels else 0, width), np.float32),
            panel_radii=np.zeros(n_rows if has_panels else 0, np.float32),
            shifts=np.zeros(n_centers),
            is_stale=np.empty(n_centers, np.int8),
            separations=np.full((n_centers, width), np.inf, np.float32) if has_separations else no_words,
            reaches=np.zeros((self._thread_count, width + LANES), np.float32),
            counters=np.zeros((self._thread_count, STATUS_SIZE), np.int64),
            status=np.zeros(STATUS_SIZE, np.int64),
            summary=np.zeros(2, np.float32),
        )
        self._set_format(
            n_features >= MIN_FEATURES_FOR_INT16
            and X.size * n_centers >= MIN_PRODUCTS_FOR_INT16
            and can_quantize(distance_filter)
        )

    def _set_format(self, is_quantized: bool, tolerance: float = 0.0) -> None:
        arrays, (X, _), (centers, _) = self._arrays, self._arrays.rows, self._arrays.centers
        (n_rows, n_features), n_centers = X.shape, len(centers)
        row_format = RowFormat(is_quantized, self._filter.is_rounded)
        fixed, per_center, maximum = UNTRANSPOSED_FEATURES
        is_transposed = not is_quantized or n_features < min(fixed + per_center * n_centers, maximum)
        stride = count_words(row_format, n_features, is_transposed)
        self._kernel = steps.make_step_kernel(row_format)
        if is_quantized:
            arrays.origin[:n_features] = self._filter.origin
        elif row_format.is_rounded:  # float32 needs only a rough one: the median of a few rows
            sample = np.sort(X[:: 1 + n_rows // ORIGIN_ROWS], axis=0)
            arrays.origin[:n_features] = sample[len(sample) // 2]
        else:
            arrays.origin.fill(0)
        center_words = zeros_aligned((n_centers, stride), np.float32)
        row_words = empty_aligned((n_rows if is_quantized else 0, stride), np.float32)
        self._arrays = arrays._replace(
            rows=PackedRows(X, row_words), centers=PackedRows(centers, center_words)
        )
        arrays.is_stale.fill(1)
        saved_cycles = (n_centers + 16) * n_features / (2 * LANES)  # by int16. Loading a row costs 16 pairs
        exact_cycles = EXACT_PAIR_CYCLES[0] + EXACT_PAIR_CYCLES[1] * n_features
        max_block_rows = n_rows // (MIN_BLOCKS_PER_THREAD * self._thread_count)
        block_rows = min(n_rows, max(MIN_BLOCK_ROWS, min(BLOCK_ROWS_PER_CENTER * n_centers, max_block_rows)))
        block_rows += -block_rows % LANES
        self._settings = LloydSettings(
            self._filter.get_error_bound(),
            is_transposed,
            block_rows,
            min(block_rows, LANES * max(1, FIRST_BLOCK_BYTES // (LANES * n_features * X.itemsize))),
            (stride + 4) / LANES,
            saved_cycles / exact_cycles if is_quantized else math.inf,
            tolerance,
        )
        thread_indices, args = itertools.count(), (self._arrays, self._settings)
        self._pool = threads.WorkspacePool(lambda: allocate_buffers(*args, next(thread_indices)))

    def assign(self, centers: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
        arrays = self._arrays
        if shifts is not None:  # the caller may have relocated rows in the sums, to compute `centers`
            self._sums.move_rows(arrays.labels)
        arrays.centers.values[...], arrays.shifts[...] = centers, 0 if shifts is None else shifts
        arrays.is_stale.fill(1)
        self._run_iterations(steps.PACK_CENTERS, 1)
        arrays.is_stale.fill(1)
        return arrays.labels

    def iterate(
        self,
        sums: Any,
        centers: np.ndarray,
        max_count: int,
        tolerance: float,
        on_iteration: Callable[[], None],
    ) -> Iterations:
        self._settings = self._settings._replace(tolerance=float(tolerance))
        arrays, count, outcome = self._arrays, 0, RUNNING
        self._update_sums()
        while count < max_count and outcome not in (CONVERGED, EMPTY_CLUSTER):
            pass_count = arrays.status.item(PASS_COUNT)
            outcome = self._run_iterations(steps.CHECK_CLUSTERS, max_count - count)
            self._update_sums()
            for _ in range(arrays.status.item(PASS_COUNT) - pass_count):
                count += 1
                on_iteration()
        if outcome == EMPTY_CLUSTER:
            return Iterations(arrays.centers.values.copy(), count, None)
        limb_weights = arrays.sums[..., centers.shape[1]].sum(axis=0)
        weights = limb_weights[:, ::-1].cumsum(axis=1)[:, -1] / arrays.terms.unit
        return Iterations(arrays.centers.values.copy(), count, arrays.shifts.copy(), weights)

    def _update_sums(self) -> None:
        if not self._are_sums_current:
            self._sums.move_rows(self._arrays.labels)
            self._are_sums_current = True

    def _estimate_search_ns(self, is_full: bool) -> float:
        """Return the time of a pass over every row, or else of one like the last."""
        status, (n_rows, n_features) = self._arrays.status.tolist(), self._arrays.rows.values.shape
        n_active = n_rows if is_full else status[ACTIVE_ROWS]
        n_pairs = n_rows * len(self._arrays.shifts) if is_full else status[SCORED_PAIRS]
        row_cycles = ROW_CYCLES + n_features * (3 if is_full else 0.5)
        return CYCLE_NS * (2 * n_rows + n_active * row_cycles + n_pairs * self._settings.pair_cycles)

    def _run_iterations(self, first_step: int, max_count: int) -> int:
        """Run one iteration from `first_step`, or if no step needs threads, several. Return the outcome."""
        arrays, status = self._arrays, self._arrays.status
        status[OUTCOME], status[MOVES_ROWS], step = RUNNING, True, first_step
        full_ns, is_first = self._estimate_search_ns(is_full=True), status.item(PASS_COUNT) == 0
        center_ns = int(np.count_nonzero(arrays.is_stale)) * arrays.centers.values.shape[1] * CENTER_VALUE_NS
        separation_ns = 0 if is_first else arrays.separations.size * self._settings.pair_cycles * CYCLE_NS
        for start, stop, step_ns in (
            (steps.UPDATE_CENTERS, steps.MEASURE_CENTERS, center_ns),
            (steps.MEASURE_CENTERS, steps.ADVANCE_CLOCKS, separation_ns),
            (steps.SEARCH_ROWS, steps.FINISH_PASS, full_ns if is_first else self._estimate_search_ns(False)),
        ):
            if step_ns < MIN_PARALLEL_NS:
                continue
            self._run_steps(step, start, 0)
            if status[OUTCOME] != RUNNING:
                return status.item(OUTCOME)
            if start == steps.SEARCH_ROWS and len(arrays.sums) < self._thread_count:
                status[MOVES_ROWS] = self._are_sums_current = False
            self._run_steps(max(start, step), stop, step_ns)
            step, max_count = stop, 1
        count = max(1, min(max_count, int(threads.MAX_RANGE_NS / full_ns)))
        self._run_steps(step, count * steps.STEP_COUNT, 0)
        if (outcome := status.item(OUTCOME)) == IMPRECISE:
            self._set_format(False, self._settings.tolerance)
        return outcome

    def _run_steps(self, start: int, stop: int, total_ns: float) -> None:
        if start < stop:
            args = PARTS_PER_STEP, total_ns / PARTS_PER_STEP, PARTS_PER_STEP, start, stop
            threads.run_parallel(
                self._kernel,
                *args,
                self._arrays,
                self._settings,
                scratch=self._pool.acquire(),
                max_threads=self._thread_count,
            )


def try_make_lloyd_search(
    backend: CompiledBackend, X: Rows, centers: Rows, metric: Metric, sums: ExactSums
) -> LloydSearch | None:
    """Return None unless the rows are Euclidean, within the range of float32, and not better off as int8."""
    if metric.name != "euclidean" or len(centers) > MAX_CENTERS or centers.values.dtype != X.values.dtype:
        return None
    distance_filter = DistanceFilter(backend, X, centers, metric, "rank_float32")
    if (
        distance_filter.dtype != np.float32
        or choose_quantization_bits(distance_filter, len(centers), True) == 8
    ):
        return None
    return LloydSearch(distance_filter, centers.values, sums)
