"""The k nearest rows by brute force, on int16 panels.

The scan keeps each query's smallest scores, which are squared distances between quantized rows. It keeps more
than k, and computes no exact distance. `refine_queries` then decides among those that the error bound allows.

A short list is kept sorted, and its last score limits the next. An insertion into a long list would be slow,
so that gets a fixed limit, collects the scores below it, and is sorted once.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.cpu_panels import SQUARE, STEP, PanelFormat, Panels
from gpuclust_kernels.distances.cpu_quantized import ADD_PRODUCTS
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS, make_dense_tile
from gpuclust_kernels.distances.exact import (
    add_exact_product,
    add_exact_square,
    compute_correlation,
    compute_cosine,
    compute_cosine_from_dot,
)
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.distances.rows import RowTransform, get_row_value
from gpuclust_kernels.neighbors.knn import is_before
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    empty_aligned,
    gather_vector,
    get_item,
    load_columns,
    load_vector,
    prefetch_row,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma, select

_LAYOUT = PanelFormat(np.float32, 16)
PANEL_LANES, _STAT_COUNT = _LAYOUT.lanes, _LAYOUT.stat_count
INSERTION_LANES = 16  # entries of a shortlist that one step of an insertion moves
REFINE_LANES = 8  # candidates whose exact distances are summed together
MAX_PENDING_HITS = 64  # more would test too many pairs against outdated limits
_INFINITE_KEY = int(np.float32(np.inf).view(np.int32)) << 32

_multiply_panels = make_dense_tile(ADD_PRODUCTS[16], TILE_ROWS, PANEL_LANES, stride=PANEL_LANES)


class Shortlists(NamedTuple):
    """The `length` smallest scores of each query position, ascending from column 1 of `scores`."""

    length: int
    scores: Array  # column 0 is -infinity, which ends an insertion; unfilled entries are infinity
    positions: Array  # int32: the row position of each score
    limits: Array  # a contiguous copy of column `length` of `scores`; -infinity for padding
    # If `keys` is not empty, the scan appends to it instead, and leaves the three arrays above unchanged.
    keys: Array  # int64 (n_queries, capacity): the bits of a nonnegative score, above its position
    counts: Array  # of the scores below each limit, which may exceed the capacity


class Hits(NamedTuple):
    """Score vectors that have a lane below a limit. Deferring them keeps branches out of the tile."""

    scores: Array  # (n_hits, PANEL_LANES)
    records: Array  # (n_hits, 3): the mask of lanes, the first query position and the row position


def allocate_shortlists(n_queries: int, length: int) -> Shortlists:
    shape = n_queries, 1 + math.ceil(length / INSERTION_LANES) * INSERTION_LANES
    scores = np.full(shape, np.inf, np.float32)
    limits = empty_aligned(math.ceil(n_queries / PANEL_LANES) * PANEL_LANES, np.float32)
    scores[:, 0], limits[:n_queries], limits[n_queries:] = -np.inf, np.inf, -np.inf
    no_keys = np.empty((0, 0), np.int64)
    return Shortlists(length, scores, np.empty(shape, np.int32), limits, no_keys, np.empty(0, np.int64))


def attach_keys(shortlists: Shortlists, capacity: int) -> Shortlists:
    n_queries = len(shortlists.scores)
    keys = np.full((n_queries, capacity), _INFINITE_KEY, np.int64)
    return shortlists._replace(keys=keys, counts=np.zeros(n_queries, np.int64))


def sort_keys(shortlists: Shortlists) -> None:
    """Move the smallest keys to the scores and positions. A query that lost a key gets no valid limit."""
    length, scores, positions, limits, keys, counts = shortlists

    def sort_range(start: int, stop: int) -> None:
        keys[start:stop].sort()
        words = keys[start:stop, :length].view(np.int32)
        positions[start:stop, 1 : length + 1] = words[:, ::2]
        scores[start:stop, 1 : length + 1] = words[:, 1::2].view(np.float32)

    threads.run_parallel(sort_range, len(keys), 8 * keys.shape[1])
    limits[: len(keys)] = np.where(
        counts > keys.shape[1], -np.inf, np.minimum(limits[: len(keys)], scores[:, length])
    )


def allocate_hits() -> Hits:
    capacity = MAX_PENDING_HITS + PANEL_LANES
    return Hits(empty_aligned((capacity, PANEL_LANES), np.float32), empty_aligned((capacity, 3), np.int64))


@inline
def _insert_score(shortlists: Shortlists, query: int, score: float, position: int) -> None:
    length, scores, positions, limits, keys, counts = shortlists
    if len(keys) > 0:
        count, bits = get_item(counts, query), np.float32(max(score, 0.0)).view(np.int32)
        set_item(keys, query * keys.shape[1] + min(count, keys.shape[1] - 1), np.int64(bits) << 32 | position)
        set_item(counts, query, count + 1)
        return
    first = query * scores.shape[1]
    offset = first + scores.shape[1] - INSERTION_LANES
    while get_item(scores, offset + INSERTION_LANES - 1) > score:
        stored, previous = (
            load_vector(scores, offset, INSERTION_LANES),
            load_vector(scores, offset - 1, INSERTION_LANES),
        )
        kept = select(stored > score, np.int32(position), load_vector(positions, offset, INSERTION_LANES))
        store_vector(
            positions,
            offset,
            select(previous > score, load_vector(positions, offset - 1, INSERTION_LANES), kept),
        )
        store_vector(scores, offset, max(previous, min(stored, score)))
        offset -= INSERTION_LANES
    set_item(limits, query, get_item(scores, first + length))


@inline
def _insert_hits(hits: Hits, n_hits: int, is_mutual: bool, shortlists: Shortlists) -> None:
    for hit in range(n_hits):
        mask, row = get_item(hits.records, 3 * hit), get_item(hits.records, 3 * hit + 2)
        while mask:
            lane = find_lowest_bit(mask)
            mask &= mask - 1
            query, score = (
                get_item(hits.records, 3 * hit + 1) + lane,
                get_item(hits.scores, hit * PANEL_LANES + lane),
            )
            # Usually just one side accepts the pair, and a branch on which would be unpredictable.
            is_swapped = is_mutual & (score >= get_item(shortlists.limits, query))
            target, other = select(is_swapped, row, query), select(is_swapped, query, row)
            while score < get_item(shortlists.limits, target):
                _insert_score(shortlists, target, score, other)
                if not is_mutual or other != row:
                    break
                target, other = other, target


@kernel
def scan_blocks(
    start: int,
    stop: int,
    block_pairs: Array,
    queries: Panels,
    rows: Panels,
    is_symmetric: bool,
    shortlists: Shortlists,
    hits: Hits,
) -> None:
    """Score `block_pairs[start:stop]`, each a range of panels of `queries` and a range of panels of `rows`.

    With `is_symmetric`, two different blocks update each other's shortlists. Concurrent calls must not share
    a block that they update. The padding of `rows` and `queries` must have an infinite SQUARE.
    """
    n_words = rows.words.shape[1]
    for pair in range(4 * start, 4 * stop, 4):
        first_panel, n_hits = get_item(block_pairs, pair), 0
        is_mutual = is_symmetric and first_panel != get_item(block_pairs, pair + 2)
        for row_panel in range(get_item(block_pairs, pair + 2), get_item(block_pairs, pair + 3)):
            row_stats = row_panel * _STAT_COUNT * PANEL_LANES
            for panel in range(first_panel, get_item(block_pairs, pair + 1)):
                stats = panel * _STAT_COUNT * PANEL_LANES
                for top in range(0, PANEL_LANES, TILE_ROWS):
                    dots = _multiply_panels(
                        queries.words,
                        panel * n_words * PANEL_LANES,
                        rows.words,
                        None,
                        row_panel * n_words * PANEL_LANES + top,
                        n_words,
                        0.0,
                        None,
                    )
                    factors = load_vector(queries.stats, stats + STEP * PANEL_LANES, PANEL_LANES) * -2
                    squares = load_vector(queries.stats, stats + SQUARE * PANEL_LANES, PANEL_LANES)
                    limits = load_vector(shortlists.limits, panel * PANEL_LANES, PANEL_LANES)
                    for r in range(TILE_ROWS):
                        row = row_panel * PANEL_LANES + top + r
                        scores = fma(
                            cast_vector(dots[r], np.float32) * factors,
                            get_item(rows.stats, row_stats + STEP * PANEL_LANES + top + r),
                            squares + get_item(rows.stats, row_stats + SQUARE * PANEL_LANES + top + r),
                        )
                        row_limit = get_item(shortlists.limits, row) if is_mutual else np.float32(-math.inf)
                        mask = ballot(scores < max(limits, row_limit))
                        store_vector(hits.scores, n_hits * PANEL_LANES, scores)
                        set_item(hits.records, 3 * n_hits, mask)
                        set_item(hits.records, 3 * n_hits + 1, panel * PANEL_LANES)
                        set_item(hits.records, 3 * n_hits + 2, row)
                        n_hits += mask != 0
                if n_hits >= MAX_PENDING_HITS:
                    _insert_hits(hits, n_hits, is_mutual, shortlists)
                    n_hits = 0
        _insert_hits(hits, n_hits, is_mutual, shortlists)


def allocate_refine_buffers(length: int) -> tuple[Array, Array, Array]:
    size = length + 2 * REFINE_LANES
    return (
        empty_aligned(size, np.float64),
        empty_aligned(size, np.int64),
        empty_aligned(REFINE_LANES, np.int64),
    )


@inline
def _sort_pairs(distances: Array, indices: Array, n_pairs: int) -> None:
    """An insertion sort, because the order of the scores is nearly that of the exact distances."""
    for end in range(1, n_pairs):
        slot, distance, index = end, get_item(distances, end), get_item(indices, end)
        while slot > 0 and is_before(
            distance, index, get_item(distances, slot - 1), get_item(indices, slot - 1)
        ):
            set_item(distances, slot, get_item(distances, slot - 1))
            set_item(indices, slot, get_item(indices, slot - 1))
            slot -= 1
        set_item(distances, slot, distance)
        set_item(indices, slot, index)


@cache
def _make_exact_sum(is_angular: bool) -> Callable[..., Number]:
    add_term = add_exact_product if is_angular else add_exact_square

    @inline
    def add_column(total: Number, value: float, column: Number, means: tuple[float, Number]) -> Number:
        x, y = np.float64(value), cast_vector(column, np.float64)
        return add_term(total, x - means[0], y - means[1], 0.0) if is_angular else add_term(total, x, y, 0.0)

    @inline
    def sum_terms(queries: Array, i: int, X: Array, starts: Array, means: tuple[float, Number]) -> Number:
        """An exact distance's sum for REFINE_LANES rows at once: one sum is bound by the adder's latency."""
        n_features, total = X.shape[1], splat(0, np.float64, REFINE_LANES)
        first, n_grouped = i * n_features, n_features - n_features % TRANSPOSE_WIDTH
        for column in range(0, n_grouped, TRANSPOSE_WIDTH):
            columns = load_columns(X, starts, column, REFINE_LANES)
            for c in range(TRANSPOSE_WIDTH):
                total = add_column(total, get_item(queries, first + column + c), columns[c], means)
        for column in range(n_grouped, n_features):
            values = gather_vector(X, starts, column, REFINE_LANES)
            total = add_column(total, get_item(queries, first + column), values, means)
        return total

    return sum_terms


@cache
def make_refine_kernel(metric_ops: MetricOps) -> Callable[..., None]:
    finalize, is_angular = (
        metric_ops.finalize,
        metric_ops.exact_distance in (compute_cosine, compute_correlation),
    )
    sum_terms = _make_exact_sum(is_angular)

    def refine_queries(
        start: int,
        stop: int,
        shortlists: Shortlists,
        thresholds: Array,
        queries: Array,
        query_order: Array,
        X: Array,
        row_order: Array,
        transforms: tuple[RowTransform, RowTransform],
        k: int,
        result: tuple[Array, Array],
        distances: Array,
        indices: Array,
        starts: Array,
    ) -> None:
        """For query positions `start` to `stop`, write the `k` nearest shortlisted rows within `thresholds`.

        `result` is the indices and distances of `find_k_nearest`, or no indices and the k-th distances. A
        query with fewer candidates is skipped. The last three arguments are from `allocate_refine_buffers`.
        `transforms` holds the moments of `queries` and of `X`.
        """
        (length, scores, positions, _, _, _), (out_indices, out_distances) = shortlists, result
        for query in range(start, stop):
            i, first, n_pairs = get_item(query_order, query), query * scores.shape[1] + 1, 0
            while n_pairs < length and get_item(scores, first + n_pairs) <= get_item(thresholds, query):
                set_item(indices, n_pairs, get_item(row_order, get_item(positions, first + n_pairs)))
                prefetch_row(X, get_item(indices, n_pairs))
                n_pairs += 1
            if n_pairs < k:
                continue
            for batch in range(0, n_pairs, REFINE_LANES):
                for lane in range(REFINE_LANES):
                    j = get_item(indices, min(batch + lane, n_pairs - 1))
                    set_item(starts, lane, j * X.shape[1])
                    if is_angular:  # entries that have no distance yet hold the moments
                        set_item(distances, batch + lane, get_row_value(transforms[1].means, j))
                        set_item(distances, batch + REFINE_LANES + lane, get_item(transforms[1].squares, j))
                means = get_row_value(transforms[0].means, i), load_vector(distances, batch, REFINE_LANES)
                total = sum_terms(queries, i, X, starts, means)
                if is_angular:
                    squares = load_vector(distances, batch + REFINE_LANES, REFINE_LANES)
                    total = compute_cosine_from_dot(total, squares * get_item(transforms[0].squares, i))
                else:
                    total = finalize(total, 2.0)
                store_vector(distances, batch, total)
            _sort_pairs(distances, indices, n_pairs)
            if len(out_indices) == 0:
                set_item(out_distances, i, get_item(distances, k - 1))
                continue
            for slot in range(k):
                set_item(out_distances, i * k + slot, get_item(distances, slot))
                set_item(out_indices, i * k + slot, get_item(indices, slot))

    return kernel(refine_queries)
