"""The state of k-means++ in NumPy."""

import numpy as np

from gpuclust._backends.data import Metric
from gpuclust._distances.reference import compute_exact_distance
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE


class ReferenceSeeding:
    def __init__(self, X: np.ndarray, weights: np.ndarray, metric: Metric, first: int) -> None:
        self._X, self._weights, self._metric = X, weights, metric
        self.closest = compute_exact_distance(X, X[first], metric)

    def sum_potentials(self) -> np.ndarray:
        potentials = np.pad(self._weights * self.closest, (0, -len(self._X) % POTENTIAL_CHUNK_SIZE))
        return potentials.reshape(-1, POTENTIAL_CHUNK_SIZE).cumsum(axis=1)[:, -1]

    def compute_gains(self, candidates: np.ndarray, rounding_constant: float) -> np.ndarray:
        self._candidate_costs = np.minimum(
            self.closest, compute_exact_distance(self._X, self._X[candidates, None], self._metric)
        )
        return (
            ((self.closest - self._candidate_costs) * self._weights + rounding_constant) - rounding_constant
        ).sum(axis=1)

    def add_center(self, candidate: int) -> None:
        self.closest = self._candidate_costs[candidate]
