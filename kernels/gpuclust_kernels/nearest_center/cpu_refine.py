"""Exact refinement of the rows whose scores leave more than one candidate for the nearest center."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.distances.cpu_panels import PanelFormat, get_row_index
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.nearest_center.cpu_state import CenterGroups, SearchBuffers, SearchState, get_group_size
from gpuclust_kernels.runtime.cpu.compiler import allow_reassociation, inline
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, prefetch_row, set_item, store_vector
from gpuclust_kernels.runtime.cpu.vectors import ballot, find_lowest_bit, splat
from gpuclust_kernels.runtime.primitives import Array, select


def _make_comparer(compute_distance: Callable[..., float], lanes: int) -> Callable[..., int]:
    @inline
    def find_two_nearest(
        active_mask: int, n_candidates: int, X: Array, centers: Array, p: float, buffers: SearchBuffers
    ) -> int:
        """Find the two nearest candidates of each lane in `active_mask`. Return the pair count."""
        store_vector(buffers.best, 0, splat(np.inf, np.float64, lanes))
        store_vector(buffers.second, 0, splat(np.inf, np.float64, lanes))
        n_pairs = 0
        for index in range(n_candidates):
            j = get_item(buffers.candidates, 2 * index)
            within = get_item(buffers.candidates, 2 * index + 1) & active_mask
            while within:
                lane = find_lowest_bit(within)
                within &= within - 1
                distance = compute_distance(X, get_item(buffers.rows, lane), centers, j, p)
                best, best_center = get_item(buffers.best, lane), get_item(buffers.best_centers, lane)
                is_better = (distance < best) | ((distance == best) & (j < best_center))
                set_item(buffers.best_centers, lane, select(is_better, j, np.int64(best_center)))
                set_item(buffers.second, lane, min(get_item(buffers.second, lane), max(best, distance)))
                set_item(buffers.best, lane, min(best, distance))
                n_pairs += 1
        return n_pairs

    return find_two_nearest


@cache
def make_candidate_comparer(
    exact_distance: Callable[..., float], lanes: int, is_quantized: bool, abs_term: float
) -> Callable[..., int]:
    """Return ``compare_candidates(active_mask, n_candidates, X, centers, p, buffers)``.

    It sets `buffers.best_centers` in the lanes of `active_mask`, and returns the count of exact distances.
    Quantized rows have enough candidates to amortize a first pass with reordered sums. Reordering changes a
    distance by at most ``2 (d + 2) u`` times the distance plus `abs_term`, which is 1 for angular metrics.
    """
    compare_reordered = _make_comparer(allow_reassociation(exact_distance), lanes)
    compare_exact = _make_comparer(exact_distance, lanes)

    @inline
    def compare_candidates(
        active_mask: int, n_candidates: int, X: Array, centers: Array, p: float, buffers: SearchBuffers
    ) -> int:
        n_pairs = 0
        if is_quantized:
            n_pairs = compare_reordered(active_mask, n_candidates, X, centers, p, buffers)
            best = load_vector(buffers.best, 0, lanes)
            tolerance = (best + abs_term) * ((X.shape[1] + 8) * 2.0**-50) + 1e-150
            active_mask &= ballot(load_vector(buffers.second, 0, lanes) <= best + tolerance)
        if active_mask:
            n_pairs += compare_exact(active_mask, n_candidates, X, centers, p, buffers)
        return n_pairs

    return compare_candidates


@cache
def make_refine_kernel(metric_ops: MetricOps, layout: PanelFormat) -> Callable[..., int]:
    dtype = layout.dtype
    lanes = layout.lanes
    compare_candidates = make_candidate_comparer(
        metric_ops.exact_distance, lanes, layout.bits != 0, float(layout.is_scaled)
    )

    @inline
    def list_candidates(
        panel: int,
        ambiguous_mask: int,
        n_ambiguous: int,
        search: SearchState,
        groups: CenterGroups,
        buffers: SearchBuffers,
    ) -> int:
        """List each center within the limit of a row in `ambiguous_mask`, with the mask of such rows."""
        n_candidates = 0
        for index in range(n_ambiguous):
            n, n_before = get_item(buffers.ambiguous_groups, index), n_candidates
            g, limit = get_item(buffers.scan_groups, n), load_vector(buffers.limits, n * lanes, lanes)
            for k in range(get_group_size(groups, g)):
                j = get_item(groups.center_indices, g * groups.size + k)
                scores = load_vector(buffers.scores, (n * groups.size + k) * lanes, lanes)
                within = ballot(scores <= limit) & ambiguous_mask
                set_item(buffers.candidates, 2 * n_candidates, j)
                set_item(buffers.candidates, 2 * n_candidates + 1, within)
                n_candidates += (within != 0) & (j >= 0)
            if len(search.slack):  # the slack does not cover a rejected candidate
                slack_offset = panel * search.slack.shape[1] + g
                slack = get_item(search.slack, slack_offset)
                set_item(search.slack, slack_offset, select(n_candidates > n_before, dtype(0), slack))
        return n_candidates

    @inline
    def refine_pairs(
        panel: int,
        ambiguous_mask: int,
        n_ambiguous: int,
        search: SearchState,
        groups: CenterGroups,
        buffers: SearchBuffers,
    ) -> int:
        """Compute exact distances to the candidates of each lane in `ambiguous_mask`; return their count."""
        remaining = ambiguous_mask
        while remaining:
            i = get_row_index(search.source, panel * lanes + find_lowest_bit(remaining))
            set_item(buffers.rows, find_lowest_bit(remaining), i)
            prefetch_row(search.X, i)
            remaining &= remaining - 1
        n_candidates = list_candidates(panel, ambiguous_mask, n_ambiguous, search, groups, buffers)
        return compare_candidates(ambiguous_mask, n_candidates, search.X, groups.values, search.p, buffers)

    return refine_pairs
