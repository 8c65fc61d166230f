"""The step of mini-batch k-means on sparse rows, for the compiled backends."""

from typing import cast

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Rows
from gpuclust._centroids.dispatch import make_cluster_sums
from gpuclust._centroids.sparse import SparseSums
from gpuclust._cluster.kmeans.data import InMemoryKMeansData, get_cost_metric
from gpuclust._distances.sparse import compute_center_distances
from gpuclust._nearest_center.dispatch import make_center_search
from gpuclust._nearest_center.sparse import SparseSearch
from gpuclust._utils.limbs import plan_limbs


class SparseBatch:
    """The centers are far larger than a batch, so they are updated in place, with reused buffers."""

    def __init__(self, data: InMemoryKMeansData, centers: np.ndarray, batch_size: int) -> None:
        backend, X, weights, metric, limbs = data
        self._backend, self._all_rows = cast(CompiledBackend, backend), X
        self._backend.make_sparse_rows(X.sparse_values)  # caches the squared norms, for every batch
        X = X if batch_size == len(X) else self._take_rows(np.arange(batch_size))
        self._data, limbs = data._replace(X=X), limbs or plan_limbs(data.X, weights)
        center_rows = Rows(centers, 0.0, np.inf)  # a sparse search needs no range
        self._search = cast(SparseSearch, make_center_search(backend, X, center_rows, metric, repeated=False))
        self._sums = cast(SparseSums, make_cluster_sums(backend, X, weights, len(centers), limbs))

    def _take_rows(self, indices: np.ndarray) -> Rows:
        all_rows, index = self._all_rows, self._backend.to_device(indices)
        squares = None if all_rows.squares is None else all_rows.squares[index]
        return Rows(
            self._backend.take(all_rows.values, index), all_rows.min_abs, all_rows.max_abs, squares=squares
        )

    def load_rows(self, indices: np.ndarray) -> None:
        self._data = self._data._replace(X=self._take_rows(indices))
        self._search.load_rows(self._data.X.sparse_values)
        self._sums.load_rows(self._data.X, self._data.weights)

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        return self._backend.to_host(self._data.take_rows(positions))

    def _assign_rows(self, centers: Array) -> tuple[Array, float]:
        """Return the labels and the inertia, for which the search has the centers' squared norms."""
        _, X, weights, metric, _ = self._data
        labels = self._search.assign(centers)
        args = X.sparse_values, centers, labels, get_cost_metric(metric), metric.is_angular
        costs = compute_center_distances(self._backend, *args, self._search.center_squares)
        return labels, float((costs * weights).sum())

    def update_centers(self, centers: np.ndarray, counts: np.ndarray) -> float:
        backend = self._backend
        new_centers, new_counts = backend.to_device(centers), backend.to_device(counts)
        labels, inertia = self._assign_rows(new_centers)
        self._sums.blend_centers(labels, new_centers, new_counts)
        if new_centers is not centers:
            centers[...], counts[...] = backend.to_host(new_centers), backend.to_host(new_counts)
        return inertia

    def get_labels_and_inertia(self, centers: np.ndarray) -> tuple[Array, float]:
        return self._assign_rows(self._backend.to_device(centers))
