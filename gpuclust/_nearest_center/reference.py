"""The nearest center of each row, by brute force in NumPy."""

from typing import Any

import numpy as np

from gpuclust._backends.data import Metric
from gpuclust._distances.reference import compute_exact_distance, split_row_blocks


class ReferenceSearch:
    def __init__(self, X: np.ndarray, metric: Metric) -> None:
        self._X, self._metric = X, metric

    def assign(self, centers: np.ndarray, shifts: Any = None) -> np.ndarray:
        labels = np.empty(len(self._X), np.int32)
        for block in split_row_blocks(len(labels), len(centers), centers.shape[1]):
            labels[block] = compute_exact_distance(self._X[block, None], centers, self._metric).argmin(axis=1)
        return labels
