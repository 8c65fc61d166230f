"""The steps of an iteration, in one kernel, so that a small job runs many without returning to Python.

A cluster's *reach* is at least ``lower + upper`` for each of its rows: the bounds on the distance to any
other center, and to its own. A center at distance ``s`` from the cluster's is at least ``s - upper`` from
such a row, so whatever its drift, it lowers ``lower`` by at most ``reach - s``. The drift of a distant center
therefore does not advance the cluster's clock.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.centroids.cpu_sums import SUM_LANES
from gpuclust_kernels.centroids.sums import add_limbs, bound_drift
from gpuclust_kernels.distances.cpu_panels import ERROR, SQUARE
from gpuclust_kernels.distances.exact import compute_sqeuclidean
from gpuclust_kernels.lloyd.cpu_formats import (
    ABS_ERRORS_PER_CENTER,
    RowFormat,
    bound_below,
    get_row_packer,
    get_statistic,
    make_empty_ranking,
    make_gatherer,
    make_list_scorer,
)
from gpuclust_kernels.lloyd.cpu_search import list_all_centers, make_row_searcher, pad_indices
from gpuclust_kernels.lloyd.cpu_state import (
    ACTIVE_ROWS,
    CONVERGED,
    EMPTY_CLUSTER,
    ERROR_PER_NORM,
    EXACT_PAIRS,
    IMPRECISE,
    IS_PRUNING,
    LANES,
    LASTING_SLACK,
    OUTCOME,
    PASS_COUNT,
    RUNNING,
    STATUS_SIZE,
    LloydArrays,
    LloydBuffers,
    LloydSettings,
)
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, set_item, store_partial, store_vector
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, lane_max, splat
from gpuclust_kernels.runtime.lanes import count_bits

STEP_COUNT = 7
CHECK_CLUSTERS, UPDATE_CENTERS, PACK_CENTERS, MEASURE_CENTERS, ADVANCE_CLOCKS, SEARCH_ROWS, FINISH_PASS = (
    range(STEP_COUNT)
)
PRUNING_CYCLES = 20  # per active row: the cost of sorting, and of listing the near centers
LASTING_DRIFTS = 2.5  # LASTING_SLACK over the largest drift; an update takes two drifts from a slack at most
PRUNING_SAMPLES = 24  # rows; each costs an exact distance in every pass
SAMPLE_RADII = 2.6  # PRUNING_RADII, times the ratio of a panel's radius to a typical row's
PANEL_SCORED_FRACTION = 0.6  # the pairs that the panels' bounds leave, weighted by their extra cost
ROUND_UP = 1 + 2.0**-21  # offsets a few float32 roundings
ERROR_MARGIN = 1.05  # e / (1 - e) <= e * ERROR_MARGIN for a relative quantization error e
TOLERANCE_MARGIN = 1 + 1e-9  # the host adds the shifts in another order, and decides


@inline
def _check_clusters(arrays: LloydArrays) -> None:
    for j in range(len(arrays.is_stale)):
        if get_item(arrays.is_stale, j) > 0 and add_limbs(arrays.sums, j, arrays.rows.values.shape[1]) == 0:
            set_item(arrays.status, OUTCOME, EMPTY_CLUSTER)


@inline
def _update_center(j: int, arrays: LloydArrays, buffers: LloydBuffers) -> float:
    """`centroids.sums.update_center` in place and by vectors. Return the squared shift."""
    sums, centers, (n_copies, n_centers, n_limbs, width) = (
        arrays.sums,
        arrays.centers.values,
        arrays.sums.shape,
    )
    n_features = centers.shape[1]
    weight = add_limbs(sums, j, n_features) / arrays.terms.unit
    for column in range(0, n_features, SUM_LANES):
        total = splat(0, np.float64, SUM_LANES)
        for limb in range(n_limbs - 1, -1, -1):
            limb_total = splat(0, np.float64, SUM_LANES)
            for copy in range(n_copies):
                offset = ((copy * n_centers + j) * n_limbs + limb) * width + column
                limb_total = limb_total + load_vector(sums, offset, SUM_LANES)
            total = total + limb_total
        store_vector(buffers.center, column, cast_vector(total / weight, centers.dtype))
    shift = compute_sqeuclidean(centers, j, buffers.center, 0, 2.0)
    for column in range(n_features):
        set_item(centers, j * n_features + column, get_item(buffers.center, column))
    return shift


@inline
def _measure_center_error(arrays: LloydArrays, settings: LloydSettings) -> None:
    words, error_per_norm = arrays.centers.words, 0.0
    for j in range(len(arrays.shifts)):
        error = get_statistic(words, j, ERROR) - ABS_ERRORS_PER_CENTER * settings.error_bound.abs_error
        if error > 0:
            error_per_norm = max(error_per_norm, error / math.sqrt(get_statistic(words, j, SQUARE)))
    set_item(arrays.summary, ERROR_PER_NORM, error_per_norm * ERROR_MARGIN)


@inline
def _advance_clocks(arrays: LloydArrays) -> None:
    """Charge each cluster with its center's drift, and the most by which another center can have neared."""
    drifts, reaches, width = arrays.drifts, arrays.reaches, arrays.separations.shape[1]
    largest = runner_up = np.float32(0)
    for j in range(len(arrays.shifts)):
        drift = np.float32(bound_drift(math.sqrt(get_item(arrays.shifts, j))))
        set_item(drifts, j, drift)
        set_item(arrays.path_lengths, j, (get_item(arrays.path_lengths, j) + drift) * np.float32(ROUND_UP))
        runner_up, largest = max(runner_up, min(largest, drift)), max(largest, drift)
        set_item(arrays.is_stale, j, 0)
    set_item(arrays.summary, LASTING_SLACK, LASTING_DRIFTS * largest)
    for j in range(len(arrays.shifts)):
        drift, reach = get_item(drifts, j), np.float32(0)
        approach = runner_up if drift == largest else largest
        if width > 0:
            for offset in range(j, reaches.size, reaches.shape[1]):
                reach = max(reach, get_item(reaches, offset))
            reach, approaches = (reach + drift) * np.float32(ROUND_UP), splat(0, np.float32, LANES)
            for offset in range(j, reaches.size, reaches.shape[1]):
                set_item(reaches, offset, reach)
            set_item(drifts, j, 0)
            for other in range(0, width, LANES):
                overlaps = reach - load_vector(arrays.separations, j * width + other, LANES)
                approaches = max(min(load_vector(drifts, other, LANES), overlaps), approaches)
            set_item(drifts, j, drift)
            approach = lane_max(approaches)
        set_item(arrays.clocks, j, (get_item(arrays.clocks, j) + drift + approach) * np.float32(ROUND_UP))


@inline
def _should_prune(arrays: LloydArrays, settings: LloydSettings) -> bool:
    """Estimate from a few rows whether the separations would save more than sorting by label costs."""
    (n_centers, width), X = arrays.separations.shape, arrays.rows.values
    if n_centers * settings.pair_cycles <= PRUNING_CYCLES:
        return False
    n_near = 0
    for sample in range(PRUNING_SAMPLES):
        i = len(X) * sample // PRUNING_SAMPLES
        label = get_item(arrays.labels, i)
        limit = math.sqrt(compute_sqeuclidean(X, i, arrays.centers.values, label, 2.0)) * SAMPLE_RADII
        for j in range(0, width, LANES):
            n_near += count_bits(ballot(load_vector(arrays.separations, label * width + j, LANES) <= limit))
    active_fraction = (get_item(arrays.status, ACTIVE_ROWS) + 1) / len(X)
    labels_per_panel = 1 + LANES * n_centers / (active_fraction * settings.block_rows)
    n_unpruned = n_centers * (
        PANEL_SCORED_FRACTION if len(arrays.panel_bounds) and active_fraction > 0.5 else 1.0
    )
    return (n_unpruned - n_near / PRUNING_SAMPLES * labels_per_panel) * settings.pair_cycles > PRUNING_CYCLES


@inline
def _finish_pass(arrays: LloydArrays, settings: LloydSettings) -> None:
    """Add up the threads' counters, and set the outcome."""
    status, n_centers = arrays.status, len(arrays.shifts)
    for counter in range(ACTIVE_ROWS, EXACT_PAIRS + 1):
        total = 0
        for offset in range(counter, arrays.counters.size, STATUS_SIZE):
            total += get_item(arrays.counters, offset)
            set_item(arrays.counters, offset, 0)
        set_item(status, counter, total)
    set_item(status, PASS_COUNT, get_item(status, PASS_COUNT) + 1)
    total_shift = 0.0
    for j in range(n_centers):
        total_shift += get_item(arrays.shifts, j)
    if get_item(status, EXACT_PAIRS) > settings.max_exact_pairs * len(arrays.labels):
        set_item(status, OUTCOME, IMPRECISE)
    elif total_shift <= settings.tolerance * TOLERANCE_MARGIN:
        set_item(status, OUTCOME, CONVERGED)


@cache
def make_step_kernel(row_format: RowFormat) -> Callable[..., None]:
    is_quantized = row_format.is_quantized
    pack_row, gather_panel = get_row_packer(row_format), make_gatherer(row_format)
    score_listed, search_rows = make_list_scorer(row_format), make_row_searcher(row_format)

    @inline
    def measure_centers(
        first: int, arrays: LloydArrays, settings: LloydSettings, buffers: LloydBuffers
    ) -> None:
        """Fill the columns of `separations` from `first`, for one panel of centers."""
        n_centers, width = arrays.separations.shape
        count = min(LANES, n_centers - first)
        for lane in range(count):
            set_item(buffers.active, lane, first + lane)
        pad_indices(buffers.active, count)
        centers, error_per_norm = arrays.centers, get_item(arrays.summary, ERROR_PER_NORM)
        bounds = gather_panel(centers, buffers.active, 0, arrays.origin, settings, error_per_norm, buffers)
        list_all_centers(n_centers, buffers.listed)
        score_listed(0, n_centers, make_empty_ranking(), centers, centers, settings.is_transposed, buffers)
        for j in range(n_centers):
            distances = bound_below(load_vector(buffers.scores, j * LANES, LANES), bounds)
            store_partial(arrays.separations, j * width + first, count, distances)

    def run_steps(
        start: int,
        stop: int,
        n_parts: int,
        first_step: int,
        stop_step: int,
        arrays: LloydArrays,
        settings: LloydSettings,
        buffers: LloydBuffers,
    ) -> None:
        """Do parts `start` to `stop` of each step's work, until `stop_step` or an outcome other than RUNNING.

        Steps count modulo STEP_COUNT. Threads can share UPDATE_CENTERS with PACK_CENTERS, MEASURE_CENTERS, or
        SEARCH_ROWS.
        """
        n_rows, n_centers, n_panels = (
            len(arrays.labels),
            len(arrays.shifts),
            arrays.separations.shape[1] // LANES,
        )
        for index in range(first_step, stop_step):
            step = index % STEP_COUNT
            if step == CHECK_CLUSTERS:
                _check_clusters(arrays)
            elif step <= PACK_CENTERS:
                for j in range(n_centers * start // n_parts, n_centers * stop // n_parts):
                    is_stale = get_item(arrays.is_stale, j) > 0
                    if step == UPDATE_CENTERS:
                        set_item(arrays.shifts, j, _update_center(j, arrays, buffers) if is_stale else 0.0)
                    elif is_stale:
                        pack_row(arrays.centers, j, arrays.origin, settings.error_bound, buffers.panel)
            elif step == SEARCH_ROWS:
                n_row_panels = (n_rows + LANES - 1) // LANES
                first, last = n_row_panels * start // n_parts * LANES, n_row_panels * stop // n_parts * LANES
                search_rows(first, min(last, n_rows), arrays, settings, buffers)
            elif step == FINISH_PASS:
                _finish_pass(arrays, settings)
            else:
                if is_quantized:  # threads that share the step store the same value
                    _measure_center_error(arrays, settings)
                if get_item(arrays.status, PASS_COUNT) == 0:
                    continue
                if step == ADVANCE_CLOCKS:
                    _advance_clocks(arrays)
                    set_item(arrays.status, IS_PRUNING, _should_prune(arrays, settings))
                    continue
                for panel in range(n_panels * start // n_parts, n_panels * stop // n_parts):
                    measure_centers(panel * LANES, arrays, settings, buffers)
            if get_item(arrays.status, OUTCOME) != RUNNING:
                break

    return kernel(run_steps)
