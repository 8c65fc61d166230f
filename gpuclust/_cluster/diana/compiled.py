"""DIANA on the compiled backends.

A cluster's split does not depend on other clusters. So each round assigns every cluster that may be needed to
a work item, and `_sort_splits` orders the splits afterwards. In that order no child precedes its parent.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.diana.cpu_matrix import should_store_matrix
from gpuclust._cluster.diana.protocol import TIE_TOLERANCE, Splits
from gpuclust._cluster.hierarchy.exact_rows import fill_exact_matrix, make_exact_points
from gpuclust._distances.filter import MAX_SQUARED_CHORD
from gpuclust._distances.packed_rows import make_packed_rows, pad_to_leaves
from gpuclust_kernels.diana import state as fields
from gpuclust_kernels.diana.batches import N_PROGRESS_FIELDS, MoveBatch
from gpuclust_kernels.diana.clusters import SplitTasks
from gpuclust_kernels.diana.distances import METRIC_IDS, STORED
from gpuclust_kernels.diana.state import DIAMETER, MIN_ROW, N_CLUSTER_FIELDS, PHASE, STOP, DianaState
from gpuclust_kernels.distances.exact import MAX_POWER_SUM, MIN_POWER_SUM
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

SAMPLE_ROWS = 64  # distances to this many rows identify the outlying rows
BATCH_MEMORY_FRACTION = 1 / 8  # of the free memory, for the stored distances of a batch of moves
MIN_POSITIVE_DIAMETER = math.ulp(0.0)  # `_split_duplicates` handles clusters of equal rows


def _preprocess_rows(backend: CompiledBackend, X: Rows, metric: Metric) -> tuple[Array, tuple[float, float]]:
    """Return `DianaState.points`, and the range in which a vectorized score is accurate."""
    xp, values = backend.xp, make_exact_points(backend, X)
    if metric.name == "haversine":
        return xp.concatenate([values, xp.cos(values[:, :1])], axis=1), (-math.inf, MAX_SQUARED_CHORD)
    return values, (MIN_POWER_SUM, MAX_POWER_SUM)  # only Minkowski reads these


def _estimate_pair_ns(metric: Metric, n_dims: int) -> float:
    """Return the approximate CPU time of one distance, in nanoseconds."""
    slow = {"precomputed": 3.0, "haversine": 2.0, "minkowski": 1.0 + n_dims / 2}
    return slow.get(metric.name, 0.2 + n_dims / 30)


def _sort_splits(
    starts: np.ndarray, stops: np.ndarray, min_row: np.ndarray, diameters: np.ndarray
) -> np.ndarray:
    """Return the order of splits: by decreasing diameter, then by lowest row, then by decreasing size."""
    return np.lexsort((starts - stops, min_row, -diameters))


def _split_duplicates(
    rows: np.ndarray, starts: np.ndarray, stops: np.ndarray, by_nearest: bool
) -> np.ndarray:
    """Sort the runs of `rows` that have diameter 0, in place, and return all their splits.

    Under the average rule the lowest row moves alone. Under the nearest rule all rows but the highest move.
    """
    sizes = stops - starts
    run = np.repeat(np.arange(len(sizes)), sizes)
    first, last = starts[run], stops[run]
    positions = np.arange(len(run)) - (sizes.cumsum() - sizes)[run] + first
    rows[positions] = rows[positions][np.lexsort((rows[positions], run))]
    first, last, cuts = (array[positions > first] for array in (first, last, positions))
    first, last = (first, cuts + 1) if by_nearest else (cuts - 1, last)
    return np.stack([cuts, first, last, rows[first], np.zeros(len(cuts))], axis=1)


def _allocate_batches(backend: CompiledBackend, row_count: int) -> list[MoveBatch]:
    """Return a batch for each cluster that can move rows concurrently. The pools follow the last leaf."""
    xp, kernels, first_pool = backend.xp, backend.import_kernels("diana.split"), pad_to_leaves(row_count)
    pool_size = min(kernels.POOL_SIZE, first_pool)
    max_length = min(kernels.MAX_BATCH_LENGTH, pool_size)
    if kernels.STORES_DISTANCES:
        affordable_length = int(backend.get_free_bytes() * BATCH_MEMORY_FRACTION) // (8 * first_pool)
        max_length = min(max_length, max(LANES, affordable_length & -LANES))
        pool_size = min(pool_size, LANES + 2 * max_length)
    batches, pitch = [], pool_size + max_length
    for index in range(min(max(row_count // pitch, 1), kernels.MAX_CONCURRENT_CLUSTERS)):
        progress, *moves = map(xp.zeros, (N_PROGRESS_FIELDS, max_length, max_length, max_length))
        leaf_max_keys, rejected_counts = xp.zeros((2, pad_to_leaves(first_pool // LANES) + LANES))
        pool = first_pool + index * pitch, xp.zeros(pool_size, np.int64)
        policy = kernels.MIN_POOL_COUNT, kernels.LENGTH_INCREMENT
        batches.append(
            MoveBatch._make((progress, *moves, *pool, leaf_max_keys, rejected_counts, xp.empty(0), *policy))
        )
    return batches


class CompiledDivisiveSolver:
    def __init__(self, backend: CompiledBackend, X: Rows | PrecomputedDistances, metric: Metric) -> None:
        self._backend, xp, n_rows = backend, backend.xp, len(X)
        metric_id = METRIC_IDS[metric.name]
        if isinstance(X, Rows):
            points, accurate_range = _preprocess_rows(backend, X, metric)
            precomputed = xp.empty(0), xp.empty(0, np.int64)
            if should_store_matrix(backend, points, metric):
                fill_exact_matrix(backend, points, metric, matrix := xp.empty((n_rows, n_rows)))
                X = PrecomputedDistances.from_dense(xp, matrix)
                metric, metric_id = Metric("precomputed"), STORED
        if isinstance(X, PrecomputedDistances):
            points, accurate_range, precomputed = xp.empty((n_rows, 0)), (0.0, math.inf), (X.values, X.starts)
        self._kernels = backend.import_kernels("diana.split")
        self._batches = _allocate_batches(backend, n_rows)
        last_batch = self._batches[-1]
        n_positions = last_batch.pool_start + len(last_batch.source_positions) + len(last_batch.positions)
        table = backend.empty_aligned(fields.N_ROW_FIELDS * n_positions, np.dtype(np.float64))
        table.fill(0)
        packed_rows = make_packed_rows(backend, points, xp.minimum(xp.arange(n_positions), n_rows - 1))
        settings: tuple[Any, ...] = (
            self._kernels.encode_metric(metric_id),
            float(metric.p),
            *accurate_range,
            False,
        )
        self._state = DianaState(
            table,
            n_positions,
            xp.zeros(n_rows * N_CLUSTER_FIELDS),
            n_rows,
            packed_rows,
            points,
            *precomputed,
            *settings,
        )
        self._clusters = self._state.clusters.reshape(n_rows, N_CLUSTER_FIELDS)
        self._splits = xp.zeros((n_rows, 4))
        self._pair_ns = _estimate_pair_ns(metric, points.shape[1])
        self._max_pairs = max(1, int(self._kernels.ITEM_NS / self._pair_ns))
        self._max_small_rows = self._kernels.get_max_small_rows(n_rows, self._pair_ns)

    def split(
        self, by_nearest: bool, min_diameter: float, max_splits: int, on_progress: Callable[[], None]
    ) -> Splits:
        self._state, n_reported = self._state._replace(by_nearest=by_nearest), 0
        self._init_root()
        while max_splits and self._run_round(max(min_diameter, MIN_POSITIVE_DIAMETER), max_splits):
            n_made = min(max_splits, int((self._splits[:, 1] > 0).sum()))
            for _ in range(n_made - n_reported):
                on_progress()
            n_reported = n_made
        rows = self._backend.to_host(self._state.table[: self._state.n_rows]).astype(np.int64)
        splits = self._read_splits()
        if min_diameter <= 0:
            starts, records = self._read_clusters()
            is_duplicate = records[:, DIAMETER] == 0
            copies = _split_duplicates(
                rows, starts[is_duplicate], records[is_duplicate, STOP].astype(np.int64), by_nearest
            )
            splits = np.concatenate([splits, copies])
        splits = splits[_sort_splits(*splits[:, 1:].T)[:max_splits]]
        cuts, starts, stops = splits[:, :3].T.astype(np.int64)
        return Splits(rows, starts, cuts, stops, splits[:, 4])

    def _init_root(self) -> None:
        """Create the cluster of all rows, ordered with the outlying rows first.

        Those tend to move early. MAX_BOUND covers only later rows, so their removal loosens few bounds.
        """
        backend, state, xp = self._backend, self._state, self._backend.xp
        n_rows, root, order = state.n_rows, np.zeros(N_CLUSTER_FIELDS), xp.arange(state.n_rows)
        root[[STOP, DIAMETER, fields.SUM_SCALE]] = n_rows, math.inf, math.inf
        if n_rows * n_rows > self._max_pairs:
            with mark_phase("DIANA order"):
                stride = max(1, n_rows // SAMPLE_ROWS)
                self._kernels.compute_cluster_stats(
                    state, self._batches[0], 0, n_rows, stride, True, self._pair_ns
                )
            order = xp.argsort(-state.table[fields.CLUSTER_SUM * state.n_positions :][:n_rows], kind="stable")
            padded = order[xp.minimum(xp.arange(state.n_positions), n_rows - 1)]
            self._state = state._replace(packed_rows=make_packed_rows(backend, state.points, padded))
        root[PHASE] = fields.NEW if n_rows > 1 else fields.ABSENT
        self._clusters[0], state.table[:n_rows] = backend.to_device(root), order

    def _read_clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the fields of each cluster that has more than one row."""
        starts = self._backend.xp.flatnonzero(self._clusters[:, PHASE] > 0)
        return self._backend.to_host(starts), self._backend.to_host(self._clusters[starts])

    def _read_splits(self) -> np.ndarray:
        """Return the cut, start, stop, lowest row and diameter of each completed split."""
        cuts = self._backend.xp.flatnonzero(self._splits[:, 1] > 0)
        return np.column_stack([self._backend.to_host(cuts), self._backend.to_host(self._splits[cuts])])

    def _count_needed_splits(
        self, starts: np.ndarray, records: np.ndarray, max_splits: int
    ) -> tuple[np.ndarray, float]:
        """Return each cluster's limit on further splits, and the least diameter that can need a split."""
        n_made = self._read_splits()[:, 1:]
        nodes = np.concatenate([np.column_stack([starts, records[:, [STOP, MIN_ROW, DIAMETER]]]), n_made])
        has_diameter = np.isin(records[:, PHASE], (fields.HAS_DIAMETER, fields.NEEDS_MOVES))
        order = _sort_splits(*nodes.T)
        is_known = np.r_[has_diameter, np.ones(len(n_made), bool)][order]
        n_earlier = np.empty(len(nodes), np.int64)
        n_earlier[order] = is_known.cumsum() - is_known
        diameters = nodes[order[is_known], 3]
        return max_splits - n_earlier[: len(starts)], float(diameters[max_splits - 1]) if len(
            diameters
        ) >= max_splits else 0.0

    def _run_round(self, min_diameter: float, max_splits: int) -> bool:
        """Advance the clusters that may need a split, and return whether there were any."""
        backend, (starts, records) = self._backend, self._read_clusters()
        if (records[:, PHASE] == fields.FAILED).any():
            raise ValueError("The sums of the distances in X are not finite in float64. Rescale X.")
        split_limits, is_partial = np.full(len(starts), max_splits), max_splits < self._state.n_rows - 1
        if is_partial:
            split_limits, needed_diameter = self._count_needed_splits(starts, records, max_splits)
            min_diameter = max(min_diameter, needed_diameter)
        sizes = records[:, STOP].astype(np.int64) - starts
        is_waiting = records[:, PHASE] >= fields.NEEDS_STATS
        chosen = np.flatnonzero((split_limits > 0) & (records[:, DIAMETER] >= min_diameter))
        chosen = chosen[np.lexsort((-sizes[chosen], -split_limits[chosen]))]
        if (is_large := sizes[chosen] > self._max_small_rows).any():
            chosen = chosen[is_large]  # defer the small clusters, so that they share one launch
        large = chosen[is_waiting[chosen]][
            : self._kernels.MAX_LARGE_CLUSTERS_PER_ROUND if is_partial else None
        ]
        needs_moves = records[large, PHASE] == fields.NEEDS_MOVES
        for i in large[~needs_moves]:
            self._compute_stats(
                int(starts[i]), int(starts[i] + sizes[i]), bool(records[i, PHASE] == fields.NEEDS_STATS)
            )
        self._move_rows([(int(starts[i]), int(starts[i] + sizes[i])) for i in large[needs_moves]])
        chosen = np.r_[large, chosen[~is_waiting[chosen]]]
        if len(chosen):
            queue = backend.to_device(starts[chosen]), backend.to_device(split_limits[chosen])
            tasks = SplitTasks(
                *queue,
                min_diameter,
                self._max_pairs,
                self._max_small_rows,
                TIE_TOLERANCE,
                self._splits.reshape(-1),
            )
            with mark_phase("DIANA split clusters"):
                self._kernels.split_clusters(self._state, tasks, sizes[chosen], self._pair_ns)
        return len(chosen) > 0

    def _compute_stats(self, start: int, stop: int, with_sums: bool) -> None:
        """Bound a large cluster's diameter. If `with_sums`, also recompute its sums of distances."""
        with mark_phase("DIANA sum distances"):
            self._kernels.compute_cluster_stats(
                self._state, self._batches[0], start, stop, 1, with_sums, self._pair_ns
            )
        self._clusters[start, PHASE] = fields.HAS_BOUNDS
        if with_sums:
            self._clusters[start, fields.SUM_SCALE] = 0

    def _move_rows(self, runs: list[tuple[int, int]]) -> None:
        """Complete the splinter groups of large clusters, each given by its start and stop."""
        for first in range(0, len(runs), len(self._batches)):
            group = runs[first : first + len(self._batches)]
            tasks = [(batch, *run) for batch, run in zip(self._batches, group, strict=False)]
            with mark_phase("DIANA move rows"):
                self._kernels.make_moves(self._state, tasks, self._pair_ns)
            for start, _ in group:
                self._clusters[start, PHASE] = fields.SPLITTING
