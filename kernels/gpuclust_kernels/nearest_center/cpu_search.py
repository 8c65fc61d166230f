"""The CPU's nearest-center search, with rows in SIMD lanes and centers broadcast.

``slack[panel, group]`` is a lower bound, over the panel's rows, on the distance to the group's centers minus
the distance to the assigned center. These are the group bounds of Yinyang k-means (Ding et al., 2015), kept
per panel instead of per row. By the triangle inequality, a center update reduces the slack by at most the
group's maximum drift plus that of the groups of the assigned centers. Only those groups and the groups whose
slack has expired are scored: a small fraction, if a panel's rows are similar and a group's centers are close
together.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.bounds import (
    ROUND_DOWN,
    ErrorBound,
    compute_candidate_threshold,
    compute_upper_bound,
)
from gpuclust_kernels.distances.cpu_panels import PanelFormat, Panels, count_rows, get_row_index, make_packer
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS, estimate_pair_ns
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.nearest_center.cpu_refine import make_refine_kernel
from gpuclust_kernels.nearest_center.cpu_scores import make_bounds_loader, make_scorer
from gpuclust_kernels.nearest_center.cpu_state import (
    GROUP_BATCH_SIZE,
    CenterGroups,
    SearchBuffers,
    SearchState,
    get_group_size,
)
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    CACHE_LINE_BYTES,
    get_item,
    load_vector,
    prefetch_line,
    prefetch_row,
    set_item,
    store_partial,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, find_lowest_bit, lane_max, lane_min, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select


@inline
def _list_groups_to_scan(
    panel: int, search: SearchState, groups: CenterGroups, group_count: int, scan_groups: Array
) -> int:
    """Subtract the drift from the slack of `panel`, fill `scan_groups`, and return its length."""
    slack, index = search.slack, panel * search.slack.shape[1]
    own_drift = splat(0, slack.dtype, GROUP_BATCH_SIZE)
    for g in range(0, group_count, GROUP_BATCH_SIZE):
        is_own = load_vector(search.has_own_center, index + g, GROUP_BATCH_SIZE) != 0
        own_drift = select(is_own, max(own_drift, load_vector(groups.drift, g, GROUP_BATCH_SIZE)), own_drift)
    max_own_drift, n_listed, any_expired = lane_max(own_drift), 0, 0
    for g in range(0, group_count, GROUP_BATCH_SIZE):
        drift = load_vector(groups.drift, g, GROUP_BATCH_SIZE) + max_own_drift
        remaining = (load_vector(slack, index + g, GROUP_BATCH_SIZE) - drift) * ROUND_DOWN
        store_vector(slack, index + g, remaining)
        valid_mask = (1 << min(GROUP_BATCH_SIZE, group_count - g)) - 1
        expired_mask = ~ballot(remaining > 0) & valid_mask
        any_expired |= expired_mask
        scan_mask = expired_mask | ballot(
            load_vector(search.has_own_center, index + g, GROUP_BATCH_SIZE) != 0
        )
        while scan_mask:
            set_item(scan_groups, n_listed, g + find_lowest_bit(scan_mask))
            n_listed += 1
            scan_mask &= scan_mask - 1
    return n_listed if any_expired else 0


@cache
def _make_search_kernel(metric_ops: MetricOps, layout: PanelFormat) -> Callable[..., tuple[int, int]]:
    dtype = layout.dtype
    lanes = layout.lanes
    is_quantized = layout.bits != 0
    is_euclidean = metric_ops.is_euclidean
    pack = make_packer(layout)
    score = make_scorer(metric_ops, layout)
    load_bounds = make_bounds_loader(layout)
    refine_pairs = make_refine_kernel(metric_ops, layout)

    is_int8 = layout.bits == 8

    @inline
    def score_groups(
        panel: int,
        panels: Panels,
        slot: int,
        n_scanned: int,
        search: SearchState,
        groups: CenterGroups,
        buffers: SearchBuffers,
    ) -> tuple[Number, Number, Number]:
        """Return each row's minimum score, and bounds on the error and norm of the center that has it."""
        best = splat(np.inf, dtype, lanes)
        error = norm = splat(0, dtype, lanes)
        for n in range(n_scanned):
            if is_int8 and n < lanes:  # most rows will need exact distances
                prefetch_row(search.X, get_row_index(search.source, panel * lanes + n))
            g, min_score = get_item(buffers.scan_groups, n), splat(np.inf, dtype, lanes)
            for tile_start in range(0, get_group_size(groups, g), TILE_ROWS):
                index = (n * groups.size + tile_start) * lanes
                position = g * groups.size + tile_start
                tile_min = score(panels, slot, groups.tiles, position, search.p, buffers.scores, index)
                min_score = min(min_score, tile_min)
            store_vector(buffers.min_scores, n * lanes, min_score)
            if is_quantized:
                error = select(min_score < best, get_item(groups.error, g), error)
                norm = select(min_score < best, get_item(groups.max_norm, g), norm)
            best = min(min_score, best)
        return best, error, norm

    @inline
    def count_candidates(
        n: int, best_center: Number, n_candidates: Number, groups: CenterGroups, buffers: SearchBuffers
    ) -> tuple[Number, Number]:
        """Count the centers of scanned group `n` within the limit; store the others' minimum score."""
        g = get_item(buffers.scan_groups, n)
        limit = load_vector(buffers.limits, n * lanes, lanes)
        min_other = splat(np.inf, dtype, lanes)
        for tile_start in range(0, get_group_size(groups, g), TILE_ROWS):
            for c in range(TILE_ROWS):
                scores = load_vector(buffers.scores, (n * groups.size + tile_start + c) * lanes, lanes)
                within = scores <= limit
                best_center = select(
                    within, get_item(groups.center_indices, g * groups.size + tile_start + c), best_center
                )
                n_candidates = select(within, n_candidates + 1, n_candidates)
                min_other = min(min_other, select(within, splat(np.inf, dtype, lanes), scores))
        store_vector(buffers.min_scores, n * lanes, min_other)
        return best_center, n_candidates

    @inline
    def label_panel(
        panel: int,
        panels: Panels,
        slot: int,
        n_scanned: int,
        search: SearchState,
        groups: CenterGroups,
        error_bound: ErrorBound,
        buffers: SearchBuffers,
    ) -> int:
        """Store each row's nearest center in `buffers.best_centers`. Return the number of exact distances.

        For quantized rows, let ``t`` be a center's distance from the quantized row, which is within ``e`` of
        the original row, and ``a`` the center with the minimum score. A center ``c`` can be as near as ``a``
        only if ``t_c**2 <= t_a**2 + 2e min(|a - c|, 2 t_a + 2e)``. The first argument of the minimum is
        tighter on unstructured data, whose centers are all near the origin.
        """
        best, error, norm = score_groups(panel, panels, slot, n_scanned, search, groups, buffers)
        low, high, abs_error, rel_factor = load_bounds(panels, slot, error_bound)
        distance = math.sqrt(max(best + high, 0)) if is_euclidean else best
        best_bound = compute_upper_bound(distance, rel_factor, error)
        upper, limit = best_bound + abs_error, compute_candidate_threshold(distance, rel_factor, abs_error)
        limit = limit * limit if is_euclidean else limit
        n_ambiguous = 0
        for n in range(n_scanned):
            if is_quantized:
                g = get_item(buffers.scan_groups, n)
                center_distance = min(norm + get_item(groups.max_norm, g), upper + upper)
                square = fma(abs_error + abs_error, center_distance, best_bound * best_bound)
                square = fma(
                    (upper + abs_error) * 2 + get_item(groups.error, g), get_item(groups.error, g), square
                )
                limit = square * (rel_factor * rel_factor) - low
            store_vector(buffers.limits, n * lanes, limit)
            set_item(buffers.ambiguous_groups, n_ambiguous, n)
            n_ambiguous += ballot(load_vector(buffers.min_scores, n * lanes, lanes) <= limit) != 0
        best_center = n_candidates = splat(0, np.int32, lanes)
        for index in range(n_ambiguous):
            best_center, n_candidates = count_candidates(
                get_item(buffers.ambiguous_groups, index), best_center, n_candidates, groups, buffers
            )
        store_vector(buffers.best_centers, 0, best_center)
        if is_euclidean and len(search.slack):
            row_offset = panel * search.slack.shape[1]
            own_bound = upper + abs_error
            shrink = np.float32(ROUND_DOWN) / rel_factor
            for n in range(n_scanned):
                g = get_item(buffers.scan_groups, n)
                min_other = load_vector(buffers.min_scores, n * lanes, lanes)
                separation = math.sqrt(max(min_other + low, 0)) * shrink - own_bound
                set_item(search.slack, row_offset + g, lane_min(separation) - get_item(groups.error, g))
                set_item(search.has_own_center, row_offset + g, 0)
            for index in range(n_ambiguous):
                g = get_item(buffers.scan_groups, get_item(buffers.ambiguous_groups, index))
                set_item(search.has_own_center, row_offset + g, 1)
        ambiguous_mask = ballot(n_candidates > 1)
        return (
            refine_pairs(panel, ambiguous_mask, n_ambiguous, search, groups, buffers) if ambiguous_mask else 0
        )

    def find_nearest(
        start: int,
        stop: int,
        search: SearchState,
        groups: CenterGroups,
        error_bound: ErrorBound,
        buffers: SearchBuffers,
    ) -> tuple[int, int]:
        """Label panels `start` to `stop`. Return the counts of scored groups and of exact distances."""
        n_scanned = group_count = (len(groups.center_indices) + groups.size - 1) // groups.size
        has_panels, n_rows, n_scored, n_exact = len(search.panels.words) > 0, count_rows(search.source), 0, 0
        panels = search.panels if has_panels else buffers.pack_buffers.panel
        for panel in range(start, stop):
            slot, first = panel if has_panels else 0, panel * lanes
            if not search.is_packed:
                pack(search.source, first, error_bound, buffers.pack_buffers, panels, slot)
            if len(search.slack):
                n_scanned = _list_groups_to_scan(panel, search, groups, group_count, buffers.scan_groups)
                if n_scanned == 0:
                    continue
            n_scored += n_scanned
            if len(search.sorted_labels):  # reassigned rows will need their indices
                for index in range(first, first + lanes, CACHE_LINE_BYTES // 8):
                    prefetch_line(search.source.order, index)
            n_exact += label_panel(panel, panels, slot, n_scanned, search, groups, error_bound, buffers)
            best_center = load_vector(buffers.best_centers, 0, lanes)
            if len(search.sorted_labels) == 0:
                store_partial(search.labels, first, n_rows - first, best_center)
                continue
            changed = ballot(best_center != load_vector(search.sorted_labels, first, lanes))
            store_vector(search.sorted_labels, first, best_center)
            while changed:
                lane = find_lowest_bit(changed)
                i = get_row_index(search.source, first + lane)
                set_item(search.labels, i, get_item(buffers.best_centers, lane))
                changed &= changed - 1
        return n_scored, n_exact

    return kernel(find_nearest)


def update_labels(
    metric_ops: MetricOps,
    layout: PanelFormat,
    search: SearchState,
    groups: CenterGroups,
    error_bound: ErrorBound,
    scored_fraction: float,
    max_refined: float,
    pool: threads.WorkspacePool,
) -> float | None:
    """Assign each row to its nearest center, and return the fraction of pairs that were scored.

    `scored_fraction` is an estimate of that result, for load balancing. Returns None as soon as more than
    `max_refined` exact distances have been computed. The bounds are then valid, but some labels are stale.
    """
    n_rows, n_features = count_rows(search.source), search.source.values.shape[1]
    n_positions = len(groups.center_indices)
    n_panels, group_count = -(-n_rows // layout.lanes), -(-n_positions // groups.size)
    find_nearest, n_refined = _make_search_kernel(metric_ops, layout), 0

    def label_range(start: int, stop: int, buffers: SearchBuffers) -> int:
        nonlocal n_refined
        if n_refined > max_refined:
            return 0
        n_scored, n_exact = find_nearest(start, stop, search, groups, error_bound, buffers)
        n_refined += n_exact  # a lost update only delays the early exit
        return n_scored

    pair_ns = estimate_pair_ns(metric_ops, groups.tiles.words.shape[1], layout.dtype)
    panel_ns = layout.lanes * (
        0.5 + scored_fraction * n_positions * pair_ns + (0 if search.is_packed else 1 + n_features / 6)
    )
    n_scored = threads.run_parallel(label_range, n_panels, panel_ns, scratch=pool.acquire())
    return None if n_refined > max_refined else sum(n_scored) / (n_panels * group_count)
