"""The steps of k-means on in-memory data."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, LimbPlan, Metric, Rows
from gpuclust._centroids.dispatch import make_cluster_sums, try_sum_squared_distances
from gpuclust._centroids.protocol import CenterUpdate, ClusterSums
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._nearest_center.dispatch import make_center_search
from gpuclust._nearest_center.protocol import Iterations, ResidentSearch

# The mean of equal rows can differ from them by rounding. A cost below these limits counts as 0.
SQUARED_ROUNDING_ERROR = (4 * np.finfo(float).eps) ** 2  # relative to the center's squared norm
COSINE_ROUNDING_ERROR = 1e-12
MIN_BUCKETS = 4096  # enough that few rows besides the farthest reach the threshold

Relocations = tuple[np.ndarray, np.ndarray]  # row indices, and the empty clusters to which they are moved


def get_cost_metric(metric: Metric) -> Metric:
    """Return the metric whose weighted sum k-means minimizes."""
    return metric if metric.is_angular else Metric("sqeuclidean")


def compute_seeding_weights(weights: Array, zero_mask: Array | None) -> Array:
    """Under cosine a zero row has no direction, so it is a seed only if no other row has weight."""
    if zero_mask is None or not (masked_weights := weights * ~zero_mask).any():
        return weights
    return masked_weights


class InMemoryKMeansData(NamedTuple):
    backend: Backend
    X: Rows
    weights: Array  # one for each row, or one for all
    metric: Metric  # euclidean, or cosine for spherical k-means
    limbs: LimbPlan | None = None  # of the whole dataset, if `X` is a partition

    def compute_inertia(self, centers: Array, labels: Array) -> float:
        backend, X, weights, metric, _ = self
        if not metric.is_angular:
            inertia = try_sum_squared_distances(backend, X, weights, centers, labels)
            if inertia is not None:
                return inertia
        # Cosine has cancellation, so on nearly parallel rows a reordered sum could change the best run.
        costs = compute_center_distances(
            backend, X, centers, labels, get_cost_metric(metric), exact=metric.is_angular
        )
        if len(weights) == 1:
            return float(costs.sum()) * float(weights[0])
        costs *= weights
        return float(costs.sum())

    def compute_mean_cost(self, sums: ClusterSums | None = None) -> float:
        backend, X, weights, *_ = self
        labels = backend.xp.zeros(len(X), np.int32)
        mean = (
            (sums or make_cluster_sums(backend, X, weights, 1)).update_centers(labels, X.values[:1]).centers
        )
        return self.compute_inertia(mean, labels) / (float(weights.sum()) * len(X) / len(weights))

    def compute_labels_and_inertia(self, centers: Array) -> tuple[Array, float]:
        backend, X, _, metric, _ = self
        search = make_center_search(backend, X, backend.make_rows(centers, metric), metric, repeated=False)
        labels = search.assign(centers)
        return labels, self.compute_inertia(centers, labels)

    def sum_cluster_costs(self, centers: Array, labels: Array | None, rounding_constant: float) -> np.ndarray:
        backend, X, weights, metric, _ = self
        assert labels is not None
        # For sparse rows, an exact Euclidean cost would take a pass over the whole center.
        costs = compute_center_distances(
            backend, X, centers, labels, get_cost_metric(metric), not X.is_sparse
        )
        costs *= weights
        costs += rounding_constant
        costs -= rounding_constant
        return backend.to_host(backend.xp.bincount(labels, costs, len(centers)))

    def take_rows(self, indices: np.ndarray) -> Array:
        """Return the few rows at the host array `indices`, as a dense array on the backend."""
        return self.X.values[self.backend.to_device(indices)]

    def start_run(self, centers: Array, repeated: bool = True) -> "InMemoryLloydState":
        return InMemoryLloydState(self, centers, repeated)


class InMemoryLloydState:
    """Each row's nearest center, with the bounds and sums that the next iteration reuses."""

    def __init__(
        self, data: InMemoryKMeansData, centers: Array, repeated: bool, sums: ClusterSums | None = None
    ) -> None:
        self.data, (backend, X, weights, metric, limbs) = data, data
        self.sums = sums or make_cluster_sums(backend, X, weights, len(centers), limbs)
        center_rows = backend.make_rows(centers, metric)
        self._search = make_center_search(backend, X, center_rows, metric, repeated, self.sums)
        self._is_resident = isinstance(self._search, ResidentSearch)
        self.centers: Array = centers
        self.assign(centers, None)

    def iterate(
        self, max_count: int, tolerance: float, on_iteration: Callable[[], None]
    ) -> Iterations | None:
        if not self._is_resident:
            return None
        search = cast(ResidentSearch, self._search)
        result = search.iterate(self.sums, self.centers, max_count, tolerance, on_iteration)
        self.centers = result.centers
        return result

    def assign(self, centers: Array, shifts: np.ndarray | None) -> None:
        self.centers, self._labels = centers, self._search.assign(centers, shifts)

    def get_labels(self, relocations: Relocations | None = None) -> Array:
        if relocations is None:
            return self._labels
        labels, to_device = self._labels.copy(), self.data.backend.to_device
        labels[to_device(relocations[0])] = to_device(relocations[1].astype(np.int32))
        return labels

    def update_centers(self, relocations: Relocations | None = None) -> CenterUpdate:
        return self.sums.update_centers(self.get_labels(relocations), self.centers)

    def find_farthest(self, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
        backend, X, weights, metric, _ = self.data
        centers, labels = self.centers, self._labels
        xp = backend.xp
        costs = compute_center_distances(backend, X, centers, labels, get_cost_metric(metric), exact=True)
        if metric.is_angular:
            tolerances = xp.full(len(centers), COSINE_ROUNDING_ERROR)
        else:
            max_abs = abs(backend.cast(centers, np.float64)).max(axis=1)
            tolerances = SQUARED_ROUNDING_ERROR * centers.shape[1] * max_abs**2
        close = xp.flatnonzero(costs <= tolerances.max())
        costs[close] = costs[close] * (costs[close] > tolerances[labels[close]])
        if len(weights) > 1:
            costs *= weights > 0
        if X.zero_mask is not None:  # it would give an empty cluster no direction
            costs *= ~X.zero_mask
        # At least `max_rows` rows reach the `max_rows`-th highest of the strided buckets' maxima.
        n_buckets = min(len(X), max(max_rows, MIN_BUCKETS))
        maxima = costs[: len(X) - len(X) % n_buckets].reshape(-1, n_buckets).max(axis=0)
        threshold = xp.sort(maxima)[max(0, n_buckets - max_rows)]
        rows = xp.flatnonzero((costs >= threshold) & (costs > 0))
        rows, costs = backend.to_host(rows), backend.to_host(costs[rows])
        order = np.argsort(-costs, kind="stable")[:max_rows]
        return rows[order], costs[order]

    def get_labels_and_inertia(self) -> tuple[Array, float]:
        del self._search, self.sums  # free their memory for the distances
        return self._labels, self.data.compute_inertia(self.centers, self._labels)
