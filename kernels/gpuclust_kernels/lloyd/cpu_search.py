"""One pass over the rows: skip those whose bound holds, label the others, and update the sums."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.centroids.cpu_sums import PREFETCH_BYTES, move_row
from gpuclust_kernels.centroids.sums import SumTerms
from gpuclust_kernels.distances.bounds import ROUND_DOWN
from gpuclust_kernels.distances.cpu_panels import ERROR
from gpuclust_kernels.distances.exact import compute_euclidean
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.lloyd.cpu_bounds import (
    append_set_bits,
    count_expired_centers,
    find_expired_rows,
    list_expired_centers,
    list_near_centers,
    list_own_centers,
    look_up_clusters,
    sort_rows_by_label,
    store_panel_bounds,
)
from gpuclust_kernels.lloyd.cpu_formats import (
    NORM,
    STAT_COUNT,
    RowFormat,
    ScoreBounds,
    bound_above,
    bound_below,
    get_row_packer,
    get_statistic,
    load_statistic,
    make_empty_ranking,
    make_gatherer,
    make_list_scorer,
)
from gpuclust_kernels.lloyd.cpu_intrinsics import gather_lanes, scatter_lanes
from gpuclust_kernels.lloyd.cpu_state import (
    ACTIVE_ROWS,
    ERROR_PER_NORM,
    EXACT_PAIRS,
    IS_PRUNING,
    LANES,
    LASTING_SLACK,
    MOVES_ROWS,
    PASS_COUNT,
    SCORED_PAIRS,
    LloydArrays,
    LloydBuffers,
    LloydSettings,
    PackedRows,
)
from gpuclust_kernels.nearest_center.cpu_refine import make_candidate_comparer
from gpuclust_kernels.nearest_center.cpu_scores import QUANTIZED_REL_FACTOR
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import (
    CACHE_LINE_BYTES,
    gather_vector,
    get_item,
    load_vector,
    prefetch_row,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import (
    ballot,
    cast_vector,
    find_lowest_bit,
    lane_max,
    splat,
)
from gpuclust_kernels.runtime.lanes import count_bits
from gpuclust_kernels.runtime.primitives import Array, Number, fma

MASK_ROWS = 64
# With at least this many expired rows, scoring a whole panel under its own bounds is cheaper.
MIN_EXPIRED_FOR_PANEL = LANES // 2
MAX_REFRESH_COST = 4  # of scoring all centers, relative to the expired ones
PANEL_PAIR_COST = 2  # relative to a pair without a bound. It also leaves the rows less slack
MAX_GROWTH = np.float32(1e30)  # expires every finite bound
ALL_CENTERS, NEAR_CENTERS, EXPIRED_CENTERS = range(3)  # against which a panel is scored


@inline
def pad_indices(indices: Array, count: int) -> None:
    """Repeat the last of `count` entries, for a partial panel and for the prefetch of the next one."""
    for index in range(count, count + 2 * LANES):
        set_item(indices, index, get_item(indices, count - 1))


@inline
def list_all_centers(n_centers: int, listed: Array) -> None:
    for j in range(n_centers):
        set_item(listed, j, j)


@cache
def _make_refiner(row_format: RowFormat) -> Callable[..., int]:
    is_quantized = row_format.is_quantized
    compare_candidates = make_candidate_comparer(compute_euclidean, LANES, is_quantized, 0.0)

    @inline
    def refine_labels(
        ambiguous_mask: int,
        n_listed: int,
        best: Number,
        bounds: ScoreBounds,
        X: Array,
        centers: PackedRows,
        buffers: LloydBuffers,
    ) -> int:
        """Correct `buffers.best_centers` in the lanes of `ambiguous_mask`. Return the count of exact pairs.

        For quantized rows, the limit of each center is that of `nearest_center.cpu_search`.
        """
        words, stride = centers.words, centers.words.shape[1]
        limit = (bound_above(best, bounds) + bounds.abs_error) * bounds.rel_factor
        limit = limit * limit
        if is_quantized:
            best_centers = cast_vector(load_vector(buffers.best_centers, 0, LANES) + 1, np.int64)
            store_vector(buffers.starts, 0, best_centers * stride - STAT_COUNT)
            best_norm = gather_vector(words, buffers.starts, NORM, LANES)
            best_error = gather_vector(words, buffers.starts, ERROR, LANES)
            row_error, factor = load_statistic(buffers.panel, ERROR), np.float32(QUANTIZED_REL_FACTOR)
            best_bound = bound_above(best, ScoreBounds(bounds.low, bounds.high, best_error, factor))
            upper = best_bound + row_error
        n_candidates = seen_mask = repeated_mask = 0
        for n in range(n_listed):
            j = get_item(buffers.listed, n)
            if is_quantized:
                error = get_statistic(words, j, ERROR)
                center_distance = min(best_norm + get_statistic(words, j, NORM), upper + upper)
                square = fma(row_error + row_error, center_distance, best_bound * best_bound)
                limit = fma((upper + row_error) * 2 + error, error, square) * (factor * factor) - bounds.low
            within = ballot(load_vector(buffers.scores, n * LANES, LANES) <= limit) & ambiguous_mask
            set_item(buffers.candidates, 2 * n_candidates, j)
            set_item(buffers.candidates, 2 * n_candidates + 1, within)
            n_candidates += within != 0
            repeated_mask |= seen_mask & within
            seen_mask |= within
        if repeated_mask == 0:
            return 0
        return compare_candidates(repeated_mask, n_candidates, X, centers.values, 2.0, buffers)

    return refine_labels


@inline
def _move_rows(
    n_moved: int, moved: Array, terms: SumTerms, multiplicities: Array, sums: Array, counted_labels: Array
) -> None:
    lookahead = 1 + PREFETCH_BYTES // (terms.X.shape[1] * terms.X.itemsize + CACHE_LINE_BYTES)
    for index in range(n_moved):
        i, source, target = (
            get_item(moved, 3 * index),
            get_item(moved, 3 * index + 1),
            get_item(moved, 3 * index + 2),
        )
        if source >= 0:  # the first pass has just read the rows
            prefetch_row(terms.X, get_item(moved, 3 * min(index + lookahead, n_moved - 1)))
        move_row(terms, i, source, target, sums, get_row_value(multiplicities, i))
        set_item(counted_labels, i, target)


@inline
def _prefers_whole_panel(first: int, n_expired: int, arrays: LloydArrays) -> bool:
    """Whether to score the rows from `first` against expired centers, not `n_expired` of them against all."""
    if n_expired == 0 or n_expired >= MIN_EXPIRED_FOR_PANEL:
        return n_expired > 0
    n_listed = count_expired_centers(
        first // LANES, len(arrays.shifts), arrays.panel_bounds, arrays.path_lengths
    )
    return n_listed * LANES * PANEL_PAIR_COST < n_expired * len(arrays.shifts)


@inline
def _list_active_rows(
    start: int, stop: int, has_panels: bool, arrays: LloydArrays, active: Array, whole: Array
) -> tuple[int, int]:
    """List the expired rows in `active`. With `has_panels`, list panels that have many in `whole` instead."""
    n_active = n_whole = 0
    for offset in range(start, stop, MASK_ROWS):
        mask = 0
        for first in range(offset, min(offset + MASK_ROWS, stop), LANES):
            expired = find_expired_rows(
                first, arrays.labels, arrays.expiries, arrays.clocks, len(arrays.shifts)
            )
            if (
                has_panels
                and first + LANES <= stop
                and _prefers_whole_panel(first, count_bits(expired), arrays)
            ):
                for lane in range(LANES):
                    set_item(whole, n_whole + lane, first + lane)
                n_whole += LANES
            else:
                mask |= expired << (first - offset)
        n_active = append_set_bits(mask, offset, active, n_active)
    return n_active, n_whole


@inline
def _store_labels(
    rows: Number,
    valid_mask: int,
    old_labels: Number,
    n_moved: int,
    arrays: LloydArrays,
    buffers: LloydBuffers,
) -> int:
    """Store the results of a panel, and append the `rows` that changed cluster to `buffers.moved`."""
    labels, n_centers = load_vector(buffers.best_centers, 0, LANES), len(arrays.shifts)
    expiries = look_up_clusters(arrays.clocks, labels, n_centers) + load_vector(buffers.lane_values, 0, LANES)
    if len(arrays.separations):
        reaches, lane_reaches = (
            arrays.reaches[buffers.thread_index],
            load_vector(buffers.lane_values, LANES, LANES),
        )
        extended = ballot(lane_reaches > look_up_clusters(reaches, labels, n_centers))
        while extended:
            lane = find_lowest_bit(extended)
            label, reach = get_item(buffers.best_centers, lane), get_item(buffers.lane_values, LANES + lane)
            set_item(reaches, label, max(reach, get_item(reaches, label)))
            extended &= extended - 1
    scatter_lanes(arrays.expiries, rows, expiries * ROUND_DOWN)
    changed = ballot(labels != old_labels) & valid_mask
    store_vector(buffers.rows, 0, rows)
    store_vector(buffers.starts, 0, cast_vector(old_labels, np.int64))
    while changed:
        lane = find_lowest_bit(changed)
        set_item(buffers.moved, 3 * n_moved, get_item(buffers.rows, lane))
        set_item(buffers.moved, 3 * n_moved + 1, get_item(buffers.starts, lane))
        set_item(buffers.moved, 3 * n_moved + 2, get_item(buffers.best_centers, lane))
        n_moved += 1
        changed &= changed - 1
    return n_moved


@inline
def _apply_moves(n_moved: int, moved: Array, labels: Array, is_stale: Array) -> None:
    for index in range(n_moved):
        source, target = max(get_item(moved, 3 * index + 1), 0), get_item(moved, 3 * index + 2)
        set_item(labels, get_item(moved, 3 * index), target)
        # A write on every move would pass the cache line back and forth between the threads.
        if get_item(is_stale, source) & get_item(is_stale, target) == 0:
            set_item(is_stale, source, 1)
            set_item(is_stale, target, 1)


@cache
def make_row_searcher(row_format: RowFormat) -> Callable[..., None]:
    """Return ``search_rows(start, stop, arrays, settings, buffers)``. `start` is a multiple of LANES."""
    is_quantized = row_format.is_quantized
    pack_row, gather_panel = get_row_packer(row_format), make_gatherer(row_format)
    score_listed, refine_labels = make_list_scorer(row_format), _make_refiner(row_format)

    @inline
    def label_panel(
        indices: Array,
        first: int,
        old_labels: Number,
        scope: int,
        arrays: LloydArrays,
        settings: LloydSettings,
        buffers: LloydBuffers,
    ) -> tuple[int, int]:
        """Store each row's label in `buffers.best_centers`, and its slack and reach in `lane_values`.

        Unless `scope` is ALL_CENTERS, the scores of a first list of centers decide which others need them.
        Return the counts of listed centers and of exact distances.
        """
        rows, centers, listed, scores = arrays.rows, arrays.centers, buffers.listed, buffers.scores
        error_per_norm = get_item(arrays.summary, ERROR_PER_NORM)
        bounds = gather_panel(rows, indices, first, arrays.origin, settings, error_per_norm, buffers)
        n_listed = n_centers = len(arrays.shifts)
        n_scored, ranking, rest_bound = 0, make_empty_ranking(), splat(np.inf, np.float32, LANES)
        first_row, panel_bounds, path_lengths = (
            get_item(indices, first),
            arrays.panel_bounds,
            arrays.path_lengths,
        )
        panel = first_row // LANES
        if scope == NEAR_CENTERS:
            n_listed = list_own_centers(old_labels, buffers.best_centers, listed)
        elif scope == EXPIRED_CENTERS:
            n_listed = list_expired_centers(
                panel, np.float32(0), n_centers, panel_bounds, path_lengths, listed, 0
            )[0]
        while n_scored < n_listed:
            ranking = score_listed(
                n_scored, n_listed, ranking, rows, centers, settings.is_transposed, buffers
            )
            is_first_list, n_scored = n_scored == 0, n_listed
            if is_first_list and scope == NEAR_CENTERS:
                n_listed, rest_bound = list_near_centers(
                    n_listed, old_labels, bounds, arrays.separations, scores, buffers.counts, listed
                )
            elif is_first_list and scope == EXPIRED_CENTERS:
                radii = bound_above(ranking.best, bounds)
                growth = lane_max(radii - load_vector(arrays.panel_radii, first_row, LANES))
                margins = bound_below(ranking.second, bounds) - radii
                n_lasting = count_bits(ballot(margins > get_item(arrays.summary, LASTING_SLACK)))
                if n_lasting > MIN_EXPIRED_FOR_PANEL and n_listed * MAX_REFRESH_COST >= n_centers:
                    growth = MAX_GROWTH  # with all scores, most rows can skip the next passes
                n_listed, gap = list_expired_centers(
                    panel, growth, n_centers, panel_bounds, path_lengths, listed, n_listed
                )
                rest_bound = (radii + gap) * ROUND_DOWN
        upper, lower = bound_above(ranking.best, bounds), bound_below(ranking.second, bounds)
        if scope == EXPIRED_CENTERS:
            store_vector(arrays.panel_radii, first_row, upper)
            store_panel_bounds(panel, upper, bounds, listed[:n_listed], scores, path_lengths, panel_bounds)
        store_vector(buffers.best_centers, 0, ranking.best_center)
        store_vector(buffers.lane_values, 0, min(lower, rest_bound) - upper)
        store_vector(buffers.lane_values, LANES, min(lower, rest_bound) + upper)
        ambiguous_mask = ballot(lower <= upper)
        if ambiguous_mask == 0:
            return n_listed, 0
        store_vector(buffers.rows, 0, load_vector(indices, first, LANES))
        return n_listed, refine_labels(
            ambiguous_mask, n_listed, ranking.best, bounds, rows.values, centers, buffers
        )

    @inline
    def search_rows(
        start: int, stop: int, arrays: LloydArrays, settings: LloydSettings, buffers: LloydBuffers
    ) -> None:
        status, counters = arrays.status, arrays.counters[buffers.thread_index]
        is_first, is_pruning = get_item(status, PASS_COUNT) == 0, get_item(status, IS_PRUNING) > 0
        has_panels = len(arrays.panel_bounds) > 0 and not is_pruning
        block_rows = settings.first_block_rows if is_first else settings.block_rows
        for block in range(start, stop, block_rows):
            n_active, n_ordered, n_moved = min(block_rows, stop - block), 0, 0
            if is_first:
                for index in range(n_active):
                    set_item(buffers.active, index, block + index)
                    if is_quantized:
                        pack_row(
                            arrays.rows, block + index, arrays.origin, settings.error_bound, buffers.panel
                        )
            else:
                n_active, n_ordered = _list_active_rows(
                    block, block + n_active, has_panels, arrays, buffers.active, buffers.ordered
                )
            if is_pruning:
                sort_rows_by_label(buffers.active, n_active, arrays.labels, buffers.counts, buffers.ordered)
                n_active, n_ordered = 0, n_active
            for scope in range(ALL_CENTERS, EXPIRED_CENTERS + 1):
                indices, count = (
                    (buffers.active, n_active) if scope == ALL_CENTERS else (buffers.ordered, n_ordered)
                )
                if count == 0 or scope == (EXPIRED_CENTERS if is_pruning else NEAR_CENTERS):
                    continue
                pad_indices(indices, count)
                list_all_centers(len(arrays.shifts), buffers.listed)
                n_listed = n_exact = 0
                for first in range(0, count, LANES):
                    rows, old_labels = load_vector(indices, first, LANES), splat(-1, np.int32, LANES)
                    if not is_first:
                        old_labels = gather_lanes(arrays.labels, rows)
                    counts = label_panel(indices, first, old_labels, scope, arrays, settings, buffers)
                    n_listed, n_exact = n_listed + counts[0], n_exact + counts[1]
                    valid_mask = (1 << min(LANES, count - first)) - 1
                    n_moved = _store_labels(rows, valid_mask, old_labels, n_moved, arrays, buffers)
                set_item(counters, ACTIVE_ROWS, get_item(counters, ACTIVE_ROWS) + count)
                set_item(counters, SCORED_PAIRS, get_item(counters, SCORED_PAIRS) + n_listed * LANES)
                set_item(counters, EXACT_PAIRS, get_item(counters, EXACT_PAIRS) + n_exact)
            _apply_moves(n_moved, buffers.moved, arrays.labels, arrays.is_stale)
            if get_item(status, MOVES_ROWS) > 0:
                sums = arrays.sums[
                    min(buffers.thread_index, len(arrays.sums) - 1)
                ]  # a serial pass has any index
                _move_rows(
                    n_moved, buffers.moved, arrays.terms, arrays.multiplicities, sums, arrays.counted_labels
                )

    return search_rows
