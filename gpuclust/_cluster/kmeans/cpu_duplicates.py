"""Lloyd's algorithm on the distinct rows of an input that repeats them, with exactly the same result."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust._centroids.compiled import ExactSums
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust._cluster.kmeans.data import InMemoryKMeansData, InMemoryLloydState, Relocations
from gpuclust._nearest_center.protocol import Iterations
from gpuclust._utils.limbs import plan_limbs
from gpuclust_kernels.lloyd.cpu_duplicates import count_slots, try_hash_rows

MIN_MULTIPLICITY = 4  # on average; with less, grouping the rows costs about what it saves
MIN_ROWS, MIN_PRODUCTS = 256, 2**18  # of a pass; below these, sampling costs more than grouping could save
SAMPLE_FACTOR = 4  # times the root of the row count: the sample has 8 equal pairs per unit of multiplicity
ESTIMATE_MARGIN = 3  # a sample underestimates the distinct rows if some are more frequent than others
_SAMPLE_POSITIONS = np.random.default_rng(0).random(2**13)


class DistinctRowsData:
    """The `KMeansData` of `full`, whose rows have equal weights. Row `i` is `table[slots[i]]`'s duplicate."""

    def __init__(
        self, backend: CompiledBackend, full: InMemoryKMeansData, table: Array, slots: Array
    ) -> None:
        self.full, self.metric, self._backend = full, full.metric, backend
        self.compute_labels_and_inertia = full.compute_labels_and_inertia
        self.sum_cluster_costs = full.sum_cluster_costs
        counts = np.zeros(len(table), np.int32)
        count_slots(slots, counts)
        self._table_size, self._slots, self._occupied = len(table), slots, np.flatnonzero(counts)
        self._multiplicities = counts[self._occupied].astype(np.float64)
        X, rows = full.X, table[self._occupied]
        distinct_rows = replace(
            X,
            values=X.values.take(rows, axis=0),
            squares=None if X.squares is None else X.squares[rows],
            zero_mask=None if X.zero_mask is None else X.zero_mask[rows],
            embedded=None,
        )
        # These weights are for costs. A term of the sums must be rounded before it is multiplied.
        self.distinct = full._replace(X=distinct_rows, weights=full.weights * self._multiplicities)

    def make_sums(self, n_clusters: int) -> ExactSums:
        X, weights = self.full.X, self.full.weights
        limbs = plan_limbs(X, weights)
        return ExactSums(self._backend, self.distinct.X, weights, n_clusters, limbs, self._multiplicities)

    def expand_labels(self, labels: Array) -> Array:
        slot_labels = np.empty(self._table_size, np.int32)
        slot_labels[self._occupied] = labels
        return self._backend.take(slot_labels, self._slots)

    def compute_mean_cost(self) -> float:
        return self.distinct.compute_mean_cost(self.make_sums(1))

    def start_run(self, centers: Array) -> "DistinctRowsState":
        return DistinctRowsState(self, centers)


class DistinctRowsState:
    """Continues on all rows once one is relocated to an empty cluster, which separates it from its copies."""

    def __init__(self, data: DistinctRowsData, centers: Array) -> None:
        self._data = data
        self._state = InMemoryLloydState(data.distinct, centers, True, data.make_sums(len(centers)))

    def assign(self, centers: Array, shifts: np.ndarray) -> None:
        self._state.assign(centers, shifts)

    def update_centers(self, relocations: Relocations | None = None) -> CenterUpdate:
        return self._state.update_centers(relocations)

    def iterate(
        self, max_count: int, tolerance: float, on_iteration: Callable[[], None]
    ) -> Iterations | None:
        return self._state.iterate(max_count, tolerance, on_iteration)

    def find_farthest(self, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
        farthest = self._state.find_farthest(max_rows)
        if self._state.data is self._data.full or len(farthest[0]) == 0:
            return farthest
        self._state = self._data.full.start_run(self._state.centers)
        return self._state.find_farthest(max_rows)

    def get_labels_and_inertia(self) -> tuple[Array, float]:
        labels, inertia = self._state.get_labels_and_inertia()
        return labels if self._state.data is self._data.full else self._data.expand_labels(labels), inertia


def _estimate_distinct_rows(X: np.ndarray) -> float:
    """From the duplicates in a random sample. `m` rows drawn from `k` distinct ones have ``m**2 / (2 k)``."""
    size = min(SAMPLE_FACTOR * math.isqrt(len(X)), len(_SAMPLE_POSITIONS))
    hashed = try_hash_rows(X.take((_SAMPLE_POSITIONS[:size] * len(X)).astype(np.int64), axis=0), size)
    n_duplicates = size - np.count_nonzero(hashed[0] >= 0) if hashed else 0
    return size**2 / (2 * n_duplicates) if n_duplicates else math.inf


def try_group_duplicates(
    backend: CompiledBackend, data: InMemoryKMeansData, n_clusters: int
) -> DistinctRowsData | None:
    """Return None unless the rows have equal weights, and most of them are duplicates."""
    X = data.X.values
    n_products = len(X) * (X.shape[1] + 8) * (n_clusters + 8)
    if len(data.weights) > 1 or not MIN_ROWS <= len(X) < 2**31 or n_products < MIN_PRODUCTS:
        return None
    if (estimate := _estimate_distinct_rows(X)) > len(X) / MIN_MULTIPLICITY:
        return None
    hashed = try_hash_rows(X, int(min(ESTIMATE_MARGIN * estimate, len(X) / MIN_MULTIPLICITY)))
    return hashed and DistinctRowsData(backend, data, *hashed)
