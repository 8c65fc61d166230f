"""The silhouette's mean distances in NumPy, one row at a time."""

import numpy as np

from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._distances.reference import compute_exact_distance


def compute_mean_distances(
    X: Rows | PrecomputedDistances, metric: Metric, order: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    own, other, sizes = np.empty(len(order)), np.empty(len(order)), np.diff(starts)
    for position, row in enumerate(order):
        if isinstance(X, Rows):
            distances = compute_exact_distance(X.values[row], X.values, metric)[order]
        else:
            distances = X.values[X.starts[row] + order].astype(np.float64)
        distances[position] = 0
        sums, cluster = np.add.reduceat(distances, starts[:-1]), starts.searchsorted(position, "right") - 1
        own[position] = sums[cluster] / max(sizes[cluster] - 1, 1)
        other[position] = np.delete(sums / sizes, cluster).min(initial=np.inf)
    return own, other
