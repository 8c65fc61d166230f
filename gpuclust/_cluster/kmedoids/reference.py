"""The medoid search in NumPy, one candidate at a time."""

import numpy as np

from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._cluster.kmedoids.host_swap import HostSwapSearch
from gpuclust._cluster.kmedoids.protocol import ANGULAR_MIN_COST, NO_MEDOID, TIE_TOLERANCE, SwapCandidates
from gpuclust._distances.reference import compute_exact_distance


class ReferenceMedoidSearch(HostSwapSearch):
    def __init__(self, X: Rows | PrecomputedDistances, metric: Metric, weights: np.ndarray) -> None:
        self._X, self._metric, self._weights = X, metric, np.broadcast_to(weights, len(X))

    def _compute_distances(self, row: int) -> np.ndarray:
        if row == NO_MEDOID:
            return np.full(len(self._X), np.inf)
        if isinstance(self._X, PrecomputedDistances):
            return self._X.values[row :: len(self._X)].astype(np.float64)
        return compute_exact_distance(self._X.values, self._X.values[row], self._metric)

    def set_medoids(self, medoids: np.ndarray) -> None:
        self._medoids = medoids.copy()
        table = np.column_stack([self._compute_distances(row) for row in [*medoids, NO_MEDOID]])
        self._slots, (self._nearest, self._second) = table.argmin(axis=1), np.sort(table)[:, :2].T
        offset = ANGULAR_MIN_COST if self._metric.is_angular else 0
        self._tolerance = TIE_TOLERANCE * (self._weights * (self._nearest + offset)).sum()

    def compute_changes(self, rows: np.ndarray, exact: bool) -> np.ndarray:
        table = np.full((len(rows), len(self._medoids) + 1), (self._weights * self._nearest).sum() * exact)
        for row, changes in zip(rows, table[:, :-1], strict=True):
            deltas = self._weights * (np.minimum(self._compute_distances(row), self._second) - self._nearest)
            changes[:] = np.minimum(deltas, 0).sum() + np.bincount(
                self._slots, np.maximum(deltas, 0), len(changes)
            )
        return table

    def _get_slot_changes(self, candidates: SwapCandidates, position: int, slots: np.ndarray) -> np.ndarray:
        if self._metric.is_zero_transitive and self._nearest[candidates.rows[position]] == 0:
            return np.zeros(len(slots))
        return self.compute_changes(candidates.rows[position, None], exact=True)[0, slots]

    def _apply_swap(self, candidates: SwapCandidates, position: int, slot: int) -> None:
        self._medoids[slot] = candidates.rows[position]
        self.set_medoids(self._medoids)
