"""Neighbor searches by brute force in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._distances.reference import compute_exact_distance, split_row_blocks
from gpuclust._neighbors.protocol import NO_LABEL


class ReferenceNeighborhoods:
    """``find_within(i)`` returns the mask of the rows within `eps` of row `i`."""

    def __init__(self, n_rows: int, find_within: Callable[[int], np.ndarray]) -> None:
        self.order, self._find_within = np.arange(n_rows, dtype=np.int32), find_within

    def _find_neighbors(self, i: int) -> np.ndarray:
        return self._find_within(i) | (self.order == i)

    def sum_neighbor_weights(self, weights: np.ndarray | None, early_exit_weight: float) -> np.ndarray:
        weights = np.ones(len(self.order)) if weights is None else weights
        return np.array([weights[self._find_neighbors(i)].sum() for i in range(len(self.order))])

    def find_components(self, is_core: np.ndarray) -> np.ndarray:
        min_labels = self.order.copy()
        for i in self.order[is_core]:
            neighbor_components = min_labels[self._find_neighbors(i) & is_core]
            renamed = self.order.copy()
            renamed[neighbor_components] = neighbor_components.min()
            min_labels = renamed[min_labels]
        return min_labels

    def find_min_neighbor_label(self, labels: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
        min_labels = np.full(len(labels), NO_LABEL, np.int32)
        for i in range(len(self.order)):
            is_neighbor = self._find_neighbors(i)
            min_labels[i] = min(min_labels[i], labels[is_neighbor].min())
            min_labels[is_neighbor] = np.minimum(min_labels[is_neighbor], labels[i])
        return min_labels


def find_within_radius(
    queries: Rows | PrecomputedDistances, X: Any, n_rows: int, metric: Metric, eps: float, i: int
) -> np.ndarray:
    """Return the mask of the `n_rows` rows of `X` that are within `eps` of query `i`."""
    if isinstance(queries, Rows):
        return compute_exact_distance(queries.values[i], X.values, metric) <= eps
    entries = slice(*queries.starts[i : i + 2])
    is_within = queries.values[entries].astype(np.float64) <= eps
    return is_within if queries.is_dense else np.isin(np.arange(n_rows), queries.columns[entries][is_within])


def find_k_nearest(queries: Rows, X: Rows, metric: Metric, k: int) -> tuple[np.ndarray, np.ndarray]:
    indices, distances = np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
    for block in split_row_blocks(len(queries), len(X), X.values.shape[1]):
        matrix = compute_exact_distance(queries.values[block, None], X.values, metric)
        indices[block] = matrix.argsort(axis=1, kind="stable")[:, :k]
        distances[block] = np.take_along_axis(matrix, indices[block], axis=1)
    return indices, distances


def find_kth_distances(X: Rows, metric: Metric, k: int) -> np.ndarray:
    blocks = (
        compute_exact_distance(X.values[block, None], X.values, metric)
        for block in split_row_blocks(len(X), len(X), X.values.shape[1])
    )
    return np.concatenate([np.partition(block, k - 1)[:, k - 1].copy() for block in blocks])
