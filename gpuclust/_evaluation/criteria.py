"""The criteria that are defined on cluster means."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import EUCLIDEAN, Array, Metric, Rows
from gpuclust._centroids.dispatch import make_cluster_sums
from gpuclust._distances.dispatch import compute_center_distances, fill_distances

SQUARED = Metric("sqeuclidean")
MAX_MEAN_TO_SPREAD = 2.0**14  # in standard deviations; beyond it, a mean's rounding error exceeds 1e-12
MIN_DENSITY_FOR_REFINEMENT = 1 / 16  # of sparse rows, whose residuals are dense
BLOCKS_PER_CHUNK = 16  # a block and its temporaries stay in a CPU's level 2 cache
MIN_BLOCK_ROWS = 512  # with fewer, summing the blocks' products takes longer than computing them


class Labeling(NamedTuple):
    labels: Array  # int32 from 0, none unused; noise has the number after the last cluster's
    sizes: np.ndarray  # of the clusters, on the host

    @property
    def n_rows(self) -> int:
        """The rows that are not noise."""
        return int(self.sizes.sum())

    @property
    def can_be_compared(self) -> bool:
        return 2 <= len(self.sizes) < self.n_rows


def iter_row_blocks(backend: Backend, n_rows: int, n_features: int, min_rows: int) -> Iterator[slice]:
    """Yield slices of at least `min_rows` rows, sized for `n_features` float64 temporaries per row."""
    size = max(min_rows, backend.get_chunk_bytes(0) // BLOCKS_PER_CHUNK // (8 * n_features))
    return (slice(start, start + size) for start in range(0, n_rows, size))


class Moments:
    """The cluster means and the scatter about them, excluding noise."""

    def __init__(self, backend: Backend, X: Rows, labeling: Labeling) -> None:
        self._backend, self._X, self.labeling = backend, X, labeling
        self._centers = self._compute_means(X)
        means = backend.to_host(self._centers)[:-1]
        self._max_abs_means = abs(means).max(axis=0)
        # Shift the means by the point of their range nearest to 0. No magnitude grows, so no digits are lost.
        self._shifted_means = means - np.clip(0, means.min(axis=0), means.max(axis=0))
        # float64 means of float32 rows need no refinement. Nor do those of mostly zero columns, whose spread
        # is comparable to their mean.
        is_mostly_zero = X.values.size < MIN_DENSITY_FOR_REFINEMENT * len(X) * X.values.shape[1]
        self._is_accurate = X.values.dtype == np.float32 or is_mostly_zero

    def _compute_means(self, X: Rows) -> Array:
        xp, slots = self._backend.xp, len(self.labeling.sizes) + 1
        sums = make_cluster_sums(self._backend, X, xp.ones(1), slots)
        return sums.update_centers(self.labeling.labels, xp.zeros((slots, X.values.shape[1]))).centers

    def _compute_offsets(self) -> np.ndarray:
        """Return the cluster means minus the overall mean."""
        return self._shifted_means - np.einsum(
            "i,ij->j", self.labeling.sizes / self.labeling.n_rows, self._shifted_means
        )

    def _compute_residuals(self, rows: slice) -> Array:
        result = self._backend.take(self._centers, self.labeling.labels[rows])
        return self._backend.xp.subtract(
            self._backend.cast(self._X.values[rows], np.float64), result, out=result
        )

    def _refine_means(self, within: np.ndarray | float, between: np.ndarray | float) -> bool:
        """If the means' rounding error affects these sums, replace the rows by residuals and return True."""
        spread = np.sqrt(
            (np.minimum(within, between) if len(self._shifted_means) > 1 else within) / self.labeling.n_rows
        )
        if self._is_accurate or (self._max_abs_means <= MAX_MEAN_TO_SPREAD * spread).all():
            return False
        self._X = self._backend.make_rows(self._compute_residuals(slice(None)), SQUARED)
        self._centers, self._is_accurate = self._compute_means(self._X), True
        self._shifted_means += self._backend.to_host(self._centers)[:-1]
        return True

    def _compute_squares(self) -> Array:
        labels, sizes = self.labeling
        squares = compute_center_distances(
            self._backend, self._X, self._centers, labels, SQUARED, exact=False
        )
        return squares if self.labeling.n_rows == len(labels) else squares * (labels < len(sizes))

    def _compute_between(self) -> np.ndarray:
        """Return the between-cluster sum of squares of each feature."""
        return np.einsum("i,ij->j", self.labeling.sizes, self._compute_offsets() ** 2)

    @cached_property
    def _squared_distances(self) -> Array:
        """Each row's squared distance to its mean. Read it before the means, which it may refine."""
        squares = self._compute_squares()
        return (
            self._compute_squares()
            if self._refine_means(float(squares.sum()), self._compute_between().sum())
            else squares
        )

    def compute_sums_of_squares(self) -> tuple[float, float]:
        """Return the within-cluster and between-cluster sums of squares."""
        return float(self._squared_distances.sum()), float(self._compute_between().sum())

    def _compute_within(self) -> Array:
        (labels, sizes), (n_rows, n_features) = self.labeling, self._X.values.shape
        within = self._backend.xp.zeros((n_features, n_features))
        for rows in iter_row_blocks(self._backend, n_rows, n_features, max(MIN_BLOCK_ROWS, n_features)):
            block = self._compute_residuals(rows)
            if self.labeling.n_rows < n_rows:
                block *= (labels[rows] < len(sizes))[:, None]
            within += block.T @ block
        return within

    def compute_scatter_matrices(self) -> tuple[Array, Array]:
        """Return the within-cluster and between-cluster scatter matrices."""
        within = self._compute_within()
        if self._refine_means(
            self._backend.to_host(within.reshape(-1)[:: len(within) + 1]), self._compute_between()
        ):
            within = self._compute_within()
        weighted = self._backend.to_device(self._compute_offsets() * np.sqrt(self.labeling.sizes)[:, None])
        return within, weighted.T @ weighted

    def compute_calinski_harabasz(self) -> float:
        (within, between), k = self.compute_sums_of_squares(), len(self.labeling.sizes)
        return between / within * ((self.labeling.n_rows - k) / (k - 1)) if within else 1.0

    def compute_davies_bouldin(self) -> float:
        backend, xp, (labels, sizes) = self._backend, self._backend.xp, self.labeling
        radii = xp.bincount(labels, weights=xp.sqrt(self._squared_distances))[
            : len(sizes)
        ] / backend.to_device(sizes)
        means, total = backend.make_rows(backend.to_device(self._shifted_means), EUCLIDEAN), 0.0
        for rows in iter_row_blocks(backend, len(sizes), len(sizes), 1):
            block = Rows(means.values[rows], means.min_abs, means.max_abs)
            fill_distances(
                backend, block, means, EUCLIDEAN, separations := xp.empty((len(block), len(sizes)))
            )
            ratios = (radii[rows, None] + radii) / xp.where(separations > 0, separations, np.inf)
            total += float(ratios.max(axis=1).sum())
        return total / len(sizes)
