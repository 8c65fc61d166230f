"""The k nearest neighbors on the CPU: by a scan of int16 panels, unless a BVH prunes most pairs."""

import math
from collections.abc import Iterator

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.cpu_packing import RowPacker, can_quantize
from gpuclust._distances.filter import DistanceFilter
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust._neighbors.knn import find_nearest_in_tree
from gpuclust._neighbors.scan_knn import PILOT_QUERIES, find_nearest_by_scan, make_shuffled_order
from gpuclust_kernels.distances.bounds import compute_candidate_threshold
from gpuclust_kernels.distances.cpu_panels import ERROR, SQUARE, Panels, pack_panels
from gpuclust_kernels.distances.cpu_tile import estimate_pair_ns
from gpuclust_kernels.nearest_center.cpu_scores import NORM_REL_ERROR, QUANTIZED_REL_FACTOR
from gpuclust_kernels.neighbors import cpu_scan
from gpuclust_kernels.neighbors.cpu_scan import PANEL_LANES, Shortlists
from gpuclust_kernels.runtime.cpu import threads

MIN_FEATURES_FOR_SCAN = 8  # with fewer, a tree prunes well on any data
# Few rows for each neighbor make most pairs hits, which pays only if a tree's exact distances are slow.
MIN_ROWS_PER_NEIGHBOR, MIN_FEATURES_FOR_ANY_K = 8, 24
MAX_K_FOR_SCAN = 2048  # sorting a list of tied distances takes quadratic time
# Below this many products, the scan's setup costs more than it saves. They include a tree's build, which
# costs as much as scanning for TREE_BUILD_QUERIES queries, and its exact distances, in rows per neighbor.
MIN_PRODUCTS_FOR_SCAN, TREE_BUILD_QUERIES, TREE_ROWS_PER_NEIGHBOR = 2**24, 200, 48
# A long shortlist takes its limit from this rank in a sample of the rows, with a deviation of 18%. The number
# of scores below it has the given mean and capacity, relative to the length.
MIN_LENGTH_FOR_KEYS, SAMPLE_RANK, MEAN_KEY_RATIO, MAX_KEY_RATIO = 80, 32, 1.5, 2.3
# From this many queries, building a tree to test it costs a small fraction of the scan. With few features the
# tree is likely to win, so the test is worth a larger fraction.
MIN_QUERIES_FOR_PILOT, PILOT_QUERIES_PER_FEATURE = 4000, 64
SCAN_SPEEDUP = 3  # a pair costs the tree this many times what it costs the scan
# A shortlist has room for this many rows that the error bound cannot separate from the k-th nearest.
MIN_SPARE_CANDIDATES, SPARE_CANDIDATE_FRACTION = 3, 0.125
RETRY_LENGTH_FACTOR = 6  # a query that overflows gets one more scan, with a shortlist this many times as long
# If more than this fraction of a sample overflows, as among duplicates, the tree is faster than two scans.
MAX_OVERFLOW_FRACTION, MIN_QUERIES_FOR_SAMPLE = 0.25, 1024
BLOCK_BYTES = 2**17  # two blocks of panels stay in the L2 cache
MAX_BLOCK_PANELS = 32  # and so do the shortlists of their rows
BLOCKS_PER_THREAD = 4  # so that threads finish a round together
ROW_BLOCK_RATIO = 16  # rows that are not queries are only streamed, so their blocks are this much longer
MIN_SHORTLIST_BYTES = 2**26  # a batch of queries may take this, or twice the size of the rows or the result
# A row's quantization error is about 2**-15 of its norm, so this factor turns an absolute error into a norm.
NORM_PER_ERROR = 2.0**15


def _split_panels(n_panels: int, max_size: int) -> Array:
    """Return the (start, stop) of nearly equal blocks of at most `max_size` panels."""
    bounds = np.arange((n_blocks := math.ceil(n_panels / max_size)) + 1) * n_panels // n_blocks
    return np.column_stack([bounds[:-1], bounds[1:]])


def _schedule_rounds(queries: Panels, rows: Panels) -> Iterator[Array]:
    """Yield arrays of pairs of blocks, such that the pairs of one array update different queries.

    If `queries` is `rows`, this is a round-robin tournament, in which each unordered pair occurs once.
    """
    n_panels, max_size = len(queries.words), min(BLOCK_BYTES // rows.words[0].nbytes + 1, MAX_BLOCK_PANELS)
    size = min(max_size, math.ceil(n_panels / (BLOCKS_PER_THREAD * threads.get_thread_count())))
    blocks = _split_panels(n_panels, size)
    if queries is rows:
        first = np.arange(len(blocks))
        for round_index in range(len(blocks)):
            second = (round_index - first) % len(blocks)
            yield np.hstack([blocks, blocks[second]])[first <= second]
    else:
        for row_block in _split_panels(len(rows.words), ROW_BLOCK_RATIO * max_size**2 // size):
            yield np.hstack([blocks, np.broadcast_to(row_block, blocks.shape)])


def _get_stat(panels: Panels, stat: int, n_rows: int) -> Array:
    return panels.stats[:, stat].astype(np.float64).reshape(-1)[:n_rows]


class PanelScan:
    """Searches `distance_filter.X`, whose rows it shuffles so that no order makes most of them hits."""

    pilot_leaf_count = 64

    def __init__(self, distance_filter: DistanceFilter, k: int) -> None:
        self._distance_filter, self._k, self._packer = distance_filter, k, RowPacker(distance_filter, 16)
        self._order = make_shuffled_order(distance_filter).astype(np.int64)
        self._rows = self._pack_rows(distance_filter.X, self._order)
        self._norm_floor = NORM_PER_ERROR * float(self._packer.error_bound.abs_error)
        errors, squares = (_get_stat(self._rows, stat, len(self._order)) for stat in (ERROR, SQUARE))
        self._error_per_norm = (
            float((errors / (np.sqrt(squares) + self._norm_floor)).max()) * QUANTIZED_REL_FACTOR
        )

    def _pack_rows(self, rows: Rows, order: Array) -> Panels:
        packer = self._packer
        panels = pack_panels(
            packer.get_layout(rows.values.dtype), packer.make_source(rows, order), packer.error_bound
        )
        panels.stats[-1, SQUARE, (len(order) - 1) % PANEL_LANES + 1 :] = np.inf
        return panels

    def _compute_thresholds(self, queries: Panels, kth_scores: Array) -> Array:
        """Return the largest score of a row that may be among each query's k nearest.

        Let ``t`` be the distance between a quantized query ``x`` and a quantized row ``y``. The row's error
        is at most ``c (|y| + norm_floor)``, with ``c = error_per_norm`` and ``|y| <= |x| + t``. That is a
        relative error ``c`` plus an absolute one that depends on the query alone.
        """
        errors, squares = (_get_stat(queries, stat, len(kth_scores)) for stat in (ERROR, SQUARE))
        abs_errors = errors + self._error_per_norm * (np.sqrt(squares) + self._norm_floor)
        rel_factor, roundoff = QUANTIZED_REL_FACTOR / (1 - self._error_per_norm), NORM_REL_ERROR * squares
        kth_distances = np.sqrt(np.maximum(kth_scores + roundoff, 0))
        return (
            compute_candidate_threshold(kth_distances, rel_factor, abs_errors * QUANTIZED_REL_FACTOR) ** 2
            + roundoff
        )

    def _scan_rows(self, queries: Panels, rows: Panels, shortlists: Shortlists) -> Shortlists:
        pair_ns = estimate_pair_ns(self._distance_filter.metric_ops, queries.words.shape[1] + 8, np.float32)
        args = queries, rows, queries is rows, shortlists
        pool = threads.WorkspacePool(cpu_scan.allocate_hits)
        for pairs in _schedule_rounds(queries, rows):
            n_pairs = int(pairs[0, 1] - pairs[0, 0]) * int(pairs[0, 3] - pairs[0, 2]) * PANEL_LANES**2
            threads.run_parallel(
                cpu_scan.scan_blocks,
                len(pairs),
                n_pairs * pair_ns,
                pairs,
                *args,
                scratch=pool.acquire(),
            )
        return shortlists

    def _get_key_capacity(self, length: int) -> int:
        """Return 0 if insertions cost less than the scan of a sample."""
        is_long = length >= MIN_LENGTH_FOR_KEYS and length**3 >= self._distance_filter.X.values.size
        return min(math.ceil(MAX_KEY_RATIO * length), len(self._order)) if is_long else 0

    def _fill_shortlists(self, queries: Panels, n_queries: int, length: int) -> Shortlists:
        shortlists = cpu_scan.allocate_shortlists(n_queries, length)
        if not (capacity := self._get_key_capacity(length)):
            return self._scan_rows(queries, self._rows, shortlists)
        if capacity < len(self._order):
            n_panels = math.ceil(len(self._rows.words) * SAMPLE_RANK / (MEAN_KEY_RATIO * length))
            rank = round(MEAN_KEY_RATIO * length * n_panels / len(self._rows.words))
            sample = Panels(self._rows.words[:n_panels], self._rows.stats[:n_panels])
            shortlists.limits[:] = self._scan_rows(
                queries, sample, cpu_scan.allocate_shortlists(n_queries, rank)
            ).limits
        cpu_scan.sort_keys(self._scan_rows(queries, self._rows, cpu_scan.attach_keys(shortlists, capacity)))
        return shortlists

    def _search_batch(self, queries: Rows, order: Array, length: int, result: tuple[Array, Array]) -> Array:
        """Write the neighbors of the `queries` at `order` to `result`. Return those that overflowed."""
        X, k, length = self._distance_filter.X, self._k, min(length, len(self._order))
        is_symmetric = queries is X and len(order) == len(X)
        order, panels = (
            (self._order, self._rows) if is_symmetric else (order, self._pack_rows(queries, order))
        )
        shortlists = self._fill_shortlists(panels, len(order), length)
        thresholds = self._compute_thresholds(panels, shortlists.scores[:, k])
        has_overflowed = (shortlists.limits[: len(order)] <= thresholds) & (length < len(X))
        thresholds[has_overflowed] = -np.inf
        transforms = tuple(self._distance_filter.get_transform(rows, False) for rows in (queries, X))
        threads.run_parallel(
            cpu_scan.make_refine_kernel(self._distance_filter.metric_ops),
            len(order),
            k * (20 + X.values.shape[1] / 2),
            *(shortlists, thresholds, queries.values, order, X.values, self._order, transforms, k, result),
            scratch=lambda: cpu_scan.allocate_refine_buffers(length),
        )
        return order[has_overflowed]

    def find_nearest(self, queries: Rows, has_indices: bool) -> tuple[Array, Array, Array]:
        k, remaining = self._k, np.arange(len(queries))
        indices = np.empty((len(queries) if has_indices else 0, k), np.int64)
        result = indices, np.empty((len(queries), k if has_indices else 1))
        max_bytes = max(MIN_SHORTLIST_BYTES, 2 * self._distance_filter.X.values.nbytes, 4 * result[1].nbytes)
        first_length = k + MIN_SPARE_CANDIDATES + math.ceil(SPARE_CANDIDATE_FRACTION * k)
        lengths = [first_length, RETRY_LENGTH_FACTOR * first_length]
        if len(queries) >= MIN_QUERIES_FOR_SAMPLE:
            sample = remaining[:: math.ceil(len(queries) / PILOT_QUERIES)].copy()
            if len(self._search_batch(queries, sample, first_length, result)) > MAX_OVERFLOW_FRACTION * len(
                sample
            ):
                lengths.clear()
        for length in lengths:
            n_entries = length + cpu_scan.INSERTION_LANES + self._get_key_capacity(length)
            batch_size = max(PANEL_LANES, max_bytes // (8 * n_entries))
            batches = (
                remaining[start : start + batch_size] for start in range(0, len(remaining), batch_size)
            )
            remaining = np.concatenate(
                [remaining[:0], *(self._search_batch(queries, batch, length, result) for batch in batches)]
            )
        return indices, result[1] if has_indices else result[1][:, 0], remaining


def find_nearest(
    backend: CompiledBackend, queries: Rows, X: Rows, metric: Metric, k: int, has_indices: bool
) -> tuple[Array, Array]:
    """See `dispatch.find_k_nearest`."""
    distance_filter = DistanceFilter(backend, X, queries, metric, "rank_float32")
    n_features = X.values.shape[1]
    n_pairs = (len(queries) + TREE_BUILD_QUERIES) * len(X) + len(queries) * k * TREE_ROWS_PER_NEIGHBOR
    if not (
        n_features >= MIN_FEATURES_FOR_SCAN
        and k <= MAX_K_FOR_SCAN
        and (k * MIN_ROWS_PER_NEIGHBOR <= len(X) or n_features >= MIN_FEATURES_FOR_ANY_K)
        and n_pairs * n_features >= MIN_PRODUCTS_FOR_SCAN
        and can_quantize(distance_filter)
    ):
        return find_nearest_in_tree(SpatialIndex(backend, X, queries, metric, None), queries, k, has_indices)
    scan_speedup = SCAN_SPEEDUP * (2 if queries is X else 1)
    min_queries = min(MIN_QUERIES_FOR_PILOT, PILOT_QUERIES_PER_FEATURE * n_features)
    max_visited_fraction = 1 / scan_speedup if len(queries) >= min_queries else 0
    return find_nearest_by_scan(PanelScan, distance_filter, queries, k, has_indices, max_visited_fraction)
