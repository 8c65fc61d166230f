"""The CPU's medoid search for rows that it visits several times: it keeps a bound for every swap."""

import math
from typing import Self

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, Rows
from gpuclust._cluster.kmedoids.cpu_matrix import make_pair_bounds
from gpuclust._cluster.kmedoids.data import MATRIX_MEMORY_FRACTION
from gpuclust._cluster.kmedoids.protocol import (
    ANGULAR_MIN_COST,
    MIN_GAIN,
    NO_PROGRESS_MESSAGE,
    TIE_TOLERANCE,
    SwapCandidates,
)
from gpuclust._distances.filter import FLOAT32_RANGE
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.kmedoids import cpu_search
from gpuclust_kernels.kmedoids.cpu_nearest import BLOCK_SLOTS, MAX_SLOTS, RowMedoids
from gpuclust_kernels.kmedoids.cpu_pairs import ExactRows, PairBounds
from gpuclust_kernels.kmedoids.cpu_search import SearchState, SwapGroups, make_search_steps
from gpuclust_kernels.kmedoids.cpu_table import ENTRY_SIZE, RECORD_SIZE, WEIGHT, SwapTable
from gpuclust_kernels.runtime.cpu.memory import empty_aligned
from gpuclust_kernels.runtime.cpu.state_machine import run_state_machine
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.state_machine import STEP

MAX_ROWS = MAX_SLOTS  # the error of a float32 sum over all rows is then at most 0.4%
MIN_WEIGHT = 1e-30  # float32 holds a smaller one with less than full precision
MIN_ABS_VALUE = 1e-100  # squared differences do not underflow, so they do not depend on the order of a sum
SWAP_BYTES = 8  # for each row and slot: the table, and the bound on their distance
MIN_PARALLEL_NS = 1e6
STORED_ROW_NS, COMPUTED_ROW_NS, COLUMN_NS = 6.0, 7.0, 1.0  # of `SearchState.row_ns`


def _make_exact_rows(X: Rows, metric: Metric) -> ExactRows:
    means = np.empty(0) if X.means is None else X.means
    scales = np.empty(0) if X.squares is None else 1 / np.sqrt(X.squares)
    return ExactRows(
        X.values, means, scales, float(X.values.shape[1] if metric.name == "hamming" else metric.p)
    )


class TableSwapSearch:
    def __init__(self, rows: ExactRows, pairs: PairBounds, metric: Metric, weights: np.ndarray) -> None:
        self._rows, self._pairs, self._is_angular = rows, pairs, metric.is_angular
        self._steps = make_search_steps(METRIC_OPS[metric.name], len(pairs.matrix) > 0)
        self._weights = np.zeros(pairs.padded_size)
        self._weights[: len(rows.X)] = weights
        self._min_cost = ANGULAR_MIN_COST * float(self._weights.sum()) if metric.is_angular else 0.0

    @classmethod
    def try_create(
        cls, backend: CompiledBackend, X: Rows, metric: Metric, weights: np.ndarray, k: int, n_pairs: float
    ) -> Self | None:
        """Return None unless the table fits, float32 holds its terms, and it is the faster search."""
        free_bytes = backend.get_free_bytes()
        if (
            max(len(X), k) > MAX_ROWS
            or len(X) * k * SWAP_BYTES > free_bytes * MATRIX_MEMORY_FRACTION
            or not (FLOAT32_RANGE[0] <= X.max_abs <= FLOAT32_RANGE[1] and X.min_abs >= MIN_ABS_VALUE)
            or (len(weights) > 1 and weights[weights > 0].min() < MIN_WEIGHT)
        ):
            return None
        rows = _make_exact_rows(X, metric)
        pairs = make_pair_bounds(backend, X, rows, metric, k, n_pairs, free_bytes)
        return None if pairs is None else cls(rows, pairs, metric, weights)

    def set_medoids(self, medoids: np.ndarray) -> None:
        (n_rows, n_features), size, k = self._rows.X.shape, len(self._weights), len(medoids)
        cached_others = np.empty(size, np.int32)
        cached_others.fill(-1)
        other_bounds = empty_aligned((-(-k // BLOCK_SLOTS), size, BLOCK_SLOTS), np.float32)
        other_bounds.fill(math.inf)
        row_medoids = RowMedoids(
            medoids.astype(np.int64),
            self._weights,
            np.zeros(size),
            np.zeros(size),
            np.zeros(size, np.int32),
            np.zeros(size, np.int32),
            other_bounds,
            cached_others,
            np.empty(size),
        )
        table = SwapTable(
            k,
            np.empty((n_rows, RECORD_SIZE), np.float32),
            np.empty((1 << (n_rows // 2).bit_length(), ENTRY_SIZE), np.float32),
            np.zeros(1, np.int64),
            np.full(size // LANES, -n_rows, np.int64),
            empty_aligned((k + 1) * size, np.float32),
            np.empty(size, np.float32),
        )
        table.records[:, WEIGHT] = self._weights[:n_rows]
        self._search = SearchState(
            self._rows,
            self._pairs,
            row_medoids,
            table,
            np.empty((size // LANES, 2), np.int64),
            np.empty(k, np.int64),
            np.empty(k),
            np.empty(1),
            TIE_TOLERANCE,
            self._min_cost,
            float(MIN_GAIN),
            STORED_ROW_NS if len(self._pairs.matrix) else COMPUTED_ROW_NS + COLUMN_NS * n_features,
            LANES * (40 + k + n_features // 2),
            MIN_PARALLEL_NS,
        )
        self._control = np.zeros(cpu_search.CONTROL_SIZE, np.int64)
        self._control[STEP] = cpu_search.BEGIN

    def run_swap_pass(self, candidates: SwapCandidates, n_failures: int) -> tuple[int, int]:
        control, size = self._control, len(candidates.rows)
        control[cpu_search.CURSOR] = control[cpu_search.N_SWAPS] = 0
        control[cpu_search.N_FAILURES] = n_failures
        self._search.swap_positions.fill(-1)
        groups = SwapGroups(*candidates, np.empty(size), np.empty(size), np.empty(size, np.int64))
        run_state_machine(*self._steps, control, self._search, groups)
        if control[STEP] == cpu_search.NO_PROGRESS:
            raise ValueError(NO_PROGRESS_MESSAGE)
        return int(control[cpu_search.N_SWAPS]), int(control[cpu_search.N_FAILURES])

    def get_medoids(self) -> np.ndarray:
        return self._search.medoids.medoids.copy()

    def get_swap_positions(self) -> np.ndarray:
        """Return the position of the candidate that each slot last received in the last pass, or -1."""
        return self._search.swap_positions

    def get_assignment(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """See `AssigningSearch`. The margin covers the rounding of this search's and the exact distances."""
        (n_rows, n_features), state = self._rows.X.shape, self._search.medoids
        nearest, margin = state.nearest[:n_rows], 1e-12 + 1e-15 * n_features
        is_tied = state.second[:n_rows] <= (nearest + margin if self._is_angular else nearest * (1 + margin))
        return state.nearest_slots[:n_rows], nearest, is_tied
