"""Exact cluster sums of sparse rows, with the atomic additions of CUDA. `cpu_sparse` extends them."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, LimbPlan, Rows
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust._distances.sparse import compress_rows, get_mean_length
from gpuclust_kernels.sparse.centers import LimbSums, blend_center, move_row, update_center


class SparseSums:
    """Keeps the sums between center updates, and moves only the rows that changed cluster."""

    def __init__(
        self, backend: CompiledBackend, X: Rows, weights: Array, n_clusters: int, limbs: LimbPlan
    ) -> None:
        self._backend, self._is_spherical, xp = backend, X.squares is not None, backend.xp
        n_features = X.values.shape[1]
        self._sums = xp.zeros((n_clusters, n_features + 1, len(limbs.rounding_constants)))
        rounding_constants = backend.to_device(limbs.rounding_constants)
        self._state = LimbSums(self._sums.reshape(-1), n_features, limbs.unit, rounding_constants)
        self.load_rows(X, weights)

    def load_rows(self, X: Rows, weights: Array) -> None:
        """Replace the rows, while the sums are zero: at first, or after `blend_centers`."""
        xp, self._X = self._backend.xp, compress_rows(self._backend, X.values)
        self._factors = weights / (xp.sqrt(X.squares) if self._is_spherical else xp.ones(len(X)))
        self._counted_labels = xp.full(len(X), -1, np.int32)

    def _accumulate_sums(self, labels: Array) -> None:
        args = self._X, self._factors, labels, self._counted_labels, self._state
        self._backend.for_each_leaf(move_row, len(labels), get_mean_length(self._X), *args)
        self._counted_labels[...] = labels

    def get_limb_sums(self, labels: Array) -> np.ndarray:
        self._accumulate_sums(labels)
        return self._backend.to_host(self._sums).swapaxes(1, 2).copy()

    def update_centers(self, labels: Array, centers: Array) -> CenterUpdate:
        backend = self._backend
        self._accumulate_sums(labels)
        new_centers, stats = backend.xp.empty_like(centers), backend.xp.empty((2, len(centers)))
        args = self._state, self._is_spherical, centers, new_centers, stats
        backend.for_each_leaf(update_center, len(centers), centers.shape[1], *args)
        return CenterUpdate(new_centers, *backend.to_host(stats))

    def blend_centers(self, labels: Array, centers: Array, counts: Array) -> None:
        """Add the rows to the running means `centers` and to their weights `counts`, in place."""
        self._accumulate_sums(labels)
        args = self._state, self._is_spherical, bool(centers.dtype == np.float32), centers, counts
        self._backend.for_each_leaf(blend_center, len(centers), centers.shape[1], *args)
        self._counted_labels.fill(-1)
