"""Exact cluster sums and the center update in NumPy."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from gpuclust._backends.data import LimbPlan, Metric, Rows
from gpuclust._backends.reference import sum_columns
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust._distances.reference import compute_exact_distance, split_row_blocks


def compute_center_update(
    totals: np.ndarray, unit: float, is_spherical: bool, centers: np.ndarray
) -> CenterUpdate:
    """`totals` has shape (n_clusters, n_limbs, n_features + 1). The least significant limb is added first."""
    sums = sum(reversed(totals.swapaxes(0, 1)), np.zeros_like(totals[:, 0]))
    sums, weights = sums[:, :-1], sums[:, -1] / unit
    divisors = np.sqrt(sum_columns(np.multiply, sums, sums)) if is_spherical else weights
    new_centers = centers.copy()
    new_centers[divisors > 0] = sums[divisors > 0] / divisors[divisors > 0, None]
    return CenterUpdate(
        new_centers, compute_exact_distance(new_centers, centers, Metric("sqeuclidean")), weights
    )


def _iter_columns(values: Any) -> Iterator[np.ndarray]:
    transpose = values.inverted_index if isinstance(values, CsrMatrix) else values.T
    for block in split_row_blocks(len(transpose), 1, len(values)):
        yield from transpose[block]


class ReferenceSums:
    def __init__(self, X: Rows, weights: np.ndarray, n_clusters: int, limbs: LimbPlan) -> None:
        self._X, self._n_clusters, self._limbs = X, n_clusters, limbs
        self._factors = np.broadcast_to(
            weights if X.squares is None else weights / np.sqrt(X.squares), len(X)
        )

    def get_limb_sums(self, labels: np.ndarray) -> np.ndarray:
        totals = np.empty(
            (self._n_clusters, len(self._limbs.rounding_constants), self._X.values.shape[1] + 1)
        )
        for column, values in enumerate(chain(_iter_columns(self._X.values), [self._limbs.unit])):
            terms = self._factors * values
            for limb, rounding_constant in enumerate(self._limbs.rounding_constants):
                part = (terms + rounding_constant) - rounding_constant
                terms, totals[:, limb, column] = terms - part, np.bincount(labels, part, self._n_clusters)
        return totals

    def update_centers(self, labels: np.ndarray, centers: np.ndarray) -> CenterUpdate:
        return compute_center_update(
            self.get_limb_sums(labels), self._limbs.unit, self._X.squares is not None, centers
        )
