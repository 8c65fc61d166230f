"""The centroids and medoids of clusters, with each row weighted by its strength of membership."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from gpuclust._backends.data import Metric
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._distances.api import compute_distance_matrix

BLOCK_VALUES = 2**22  # distances or coordinates held at once
MEDOID_TOLERANCE = 1e-10  # sums this close are tied, so that no backend's rounding decides
MIN_ROWS_FOR_DEVICE = 2048  # a smaller cluster takes less time on the host than its transfers


def compute_centroids(X: np.ndarray, labels: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    members, n_clusters = np.flatnonzero(labels >= 0), int(labels.max()) + 1
    sums, block_size = np.zeros((n_clusters, X.shape[1])), max(n_clusters, BLOCK_VALUES // X.shape[1], 1)
    for start in range(0, len(members), block_size):
        rows = members[start : start + block_size]
        entries = strengths[rows], (labels[rows], np.arange(len(rows)))
        indicators = scipy.sparse.csr_array(entries, (n_clusters, len(rows)))
        if isinstance(X, CsrMatrix):
            sums += (indicators @ X.take(rows).to_library_matrix()).toarray()
        else:
            sums += indicators @ X[rows]
    return sums / np.bincount(labels[members], strengths[members])[:, None]


def _take_float64(X: Any, index: slice | np.ndarray) -> Any:
    if not isinstance(X, CsrMatrix):
        return X[index].astype(np.float64, copy=False)
    rows = X.take(index)
    return replace(rows, data=rows.data.astype(np.float64, copy=False))


def _find_medoid(rows: np.ndarray, strengths: np.ndarray, metric: Metric, backend_name: str) -> int:
    if backend_name == "cuda" and len(rows) < MIN_ROWS_FOR_DEVICE:
        backend_name = "cpu"
    block_size = max(1, BLOCK_VALUES // len(rows))
    costs = np.concatenate(
        [
            compute_distance_matrix(
                _take_float64(rows, slice(start, start + block_size)), rows, metric, backend_name, False
            )
            @ strengths
            for start in range(0, len(rows), block_size)
        ]
    )
    return int((costs <= costs.min() * (1 + MEDOID_TOLERANCE)).argmax())


def find_medoids(
    X: np.ndarray, labels: np.ndarray, strengths: np.ndarray, metric: Metric, backend_name: str
) -> np.ndarray:
    """The index of each cluster's first row with the least weighted sum of distances to its rows."""
    order = labels.argsort(kind="stable")
    clusters = np.split(order, labels[order].searchsorted(np.arange(labels.max() + 1)))[1:]
    medoids = np.empty(len(clusters), np.int64)
    for label, rows in enumerate(clusters):
        medoids[label] = rows[_find_medoid(_take_float64(X, rows), strengths[rows], metric, backend_name)]
    return medoids
