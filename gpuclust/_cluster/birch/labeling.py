"""Labels the fitted rows. With a small threshold, most of them are the center of a subcluster."""

import numpy as np

from gpuclust._backends.data import EUCLIDEAN, Array
from gpuclust._cluster.base import find_nearest_labels
from gpuclust._cluster.birch.protocol import ClusteringFeatures

MIN_CENTER_VALUES_FOR_HASHING = 2**13  # comparing a row with fewer takes little longer than hashing it
MIN_MATCHING_FRACTION = 1 / 4  # of the rows
MIN_ABS_VALUE = 1e-140  # no squared difference underflows, so only equal centers are at distance 0
CHUNK_VALUES = 2**22  # of the rows that are hashed together, if the centers have fewer


def _should_hash_rows(leaves: ClusteringFeatures, centers: Array, X: Array, backend: str) -> bool:
    if backend != "cpu" or not isinstance(X, np.ndarray) or centers.size < MIN_CENTER_VALUES_FOR_HASHING:
        return False
    n_matching = leaves.counts[leaves.deviations == 0].sum()
    if n_matching < MIN_MATCHING_FRACTION * leaves.counts.sum():
        return False
    return centers.dtype == np.float32 or not ((abs(centers) < MIN_ABS_VALUE) & (centers != 0)).any()


def label_fitted_rows(
    leaves: ClusteringFeatures, centers: Array, center_labels: Array, X: Array, backend: str
) -> Array:
    """Return `find_nearest_labels`, without a search for the rows that equal a center or an earlier row."""
    if not _should_hash_rows(leaves, centers, X, backend):
        return find_nearest_labels(centers, EUCLIDEAN, center_labels, X, backend)
    from gpuclust_kernels.agnes.cpu_duplicates import find_first_duplicates

    labels, n_centers = np.empty(len(X), center_labels.dtype), len(centers)
    chunk_size = max(CHUNK_VALUES // X.shape[1], n_centers)
    for start in range(0, len(X), chunk_size):
        rows = np.concatenate([centers, X[start : start + chunk_size]])
        first_duplicates = find_first_duplicates(rows)[n_centers:]
        new_rows = first_duplicates[first_duplicates == np.arange(n_centers, len(rows))]
        row_labels = np.resize(center_labels, len(rows))
        if len(new_rows):
            row_labels[new_rows] = find_nearest_labels(
                centers, EUCLIDEAN, center_labels, rows[new_rows], backend
            )
        labels[start : start + chunk_size] = row_labels[first_duplicates]
    return labels
