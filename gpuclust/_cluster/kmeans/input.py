"""The input of `KMeans.fit`, in memory or partitioned, and the initial centers for each `init`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._cluster.base import find_nearest_labels
from gpuclust._cluster.kmeans.data import InMemoryKMeansData, compute_seeding_weights, get_cost_metric
from gpuclust._cluster.kmeans.dispatch import make_seeding
from gpuclust._cluster.kmeans.init import normalize_centers, run_kmeans_plus_plus, sample_weighted_indices
from gpuclust._cluster.kmeans.lloyd import KMeansData, KMeansResult
from gpuclust._cluster.kmeans.partitioned import PartitionedKMeansData
from gpuclust._cluster.kmeans.partitioned_init import OutOfCoreSeeding
from gpuclust._cluster.kmeans.scalable_init import (
    N_SAMPLING_ROUNDS,
    InMemoryBlocks,
    PartitionedBlocks,
    run_scalable_init,
    sample_candidates,
)
from gpuclust._execution.out_of_core import OutOfCoreData
from gpuclust._execution.partition import Partition, PartitionedData
from gpuclust._execution.plan import apply_to_partition
from gpuclust._utils.arrays import as_float_array, is_on_device, to_host, to_output_array
from gpuclust._utils.progress import AddProgressBar
from gpuclust._utils.validation import (
    check_rows,
    check_weights,
    compute_weight_scale,
    warn_if_distance_matrix,
)

RandomState = np.random.RandomState
# k-means++ streams the input twice for each cluster, so beyond both of these limits k-means|| replaces it.
# The rule reads only the shape, so that the result does not depend on whether the input fits in memory.
MAX_CLUSTERS_FOR_PLUS_PLUS, MAX_VALUES_FOR_PLUS_PLUS = 32, 2**29


def _is_too_large_for_plus_plus(shape: tuple[int, ...], k: int) -> bool:
    return k > MAX_CLUSTERS_FOR_PLUS_PLUS and shape[0] * shape[1] > MAX_VALUES_FOR_PLUS_PLUS


class KMeansInput(ABC):
    data: KMeansData
    scale: float  # the divisor of the sample weights
    backend: Backend  # holds the centers
    _X: Any  # the argument of a callable `init`
    _dtype: np.dtype[Any]

    @abstractmethod
    def _init_plus_plus(self, k: int, rng: RandomState, on_progress: Callable[[], None]) -> Array: ...

    @abstractmethod
    def _init_scalable(self, k: int, rng: RandomState, on_progress: Callable[[], None]) -> Array: ...

    @abstractmethod
    def _init_random(self, k: int, rng: RandomState) -> Array: ...

    @abstractmethod
    def get_results(self, best: KMeansResult) -> tuple[Array, Array, str]:
        """Return the centers and labels in the caller's array type, and the backend's name."""

    @abstractmethod
    def _prefers_scalable_init(self, k: int) -> bool:
        """Whether init="k-means++" means k-means||."""

    def iter_initial_centers(
        self, init: Any, k: int, n_runs: int, rng: RandomState, add_bar: AddProgressBar
    ) -> Iterator[Array]:
        method = init if isinstance(init, str) else None
        if method == "k-means++" and self._prefers_scalable_init(k):
            method = "k-means||"
        step_counts = {"k-means++": k - 1, "k-means||": N_SAMPLING_ROUNDS}
        on_progress = (
            add_bar("Seeds", n_runs * step_counts[method]) if method in step_counts else lambda: None
        )
        for _ in range(n_runs):
            if method == "k-means++":
                centers = self._init_plus_plus(k, rng, on_progress)
            elif method == "k-means||":
                centers = self._init_scalable(k, rng, on_progress)
            elif method == "random":
                centers = self._init_random(k, rng)
            else:
                centers = self._check_init(self._call_init(init, k, rng) if callable(init) else init, k)
            yield normalize_centers(self.backend, centers, self.data.metric)

    def _call_init(self, init: Callable[..., Any], k: int, rng: RandomState) -> Any:
        X = self._X.to_library_matrix() if isinstance(self._X, CsrMatrix) else self._X
        return init(X, k, random_state=rng)

    def _check_init(self, init: Any, k: int) -> Array:
        centers, shape = to_host(as_float_array(init, "init")), (k, self._X.shape[1])
        if centers.shape != shape:
            axis = "clusters" if len(centers) != k else "features of the data"
            raise ValueError(
                f"The shape of the initial centers {centers.shape} does not match the number of {axis}: "
                f"init must have shape (n_clusters, n_features) = {shape}."
            )
        return check_rows(self.backend, centers.astype(self._dtype), self.data.metric, "init").values


class InMemoryInput(KMeansInput):
    data: InMemoryKMeansData

    def __init__(self, backend: Backend, source: Any, metric: Metric, sample_weight: Any) -> None:
        self.backend, self._X = backend, as_float_array(source, "X")
        warn_if_distance_matrix(self._X, "KMeans needs coordinates, and cannot take metric='precomputed'.")
        weights, self._dtype = check_weights(sample_weight, len(source)), self._X.dtype
        self.scale = compute_weight_scale(weights.max())
        rows = check_rows(backend, self._X, metric, "X")
        self.data = InMemoryKMeansData(backend, rows, backend.to_device(weights / self.scale), metric)

    def _init_plus_plus(self, k: int, rng: RandomState, on_progress: Callable[[], None]) -> Array:
        backend, X, weights, metric, _ = self.data
        weights = compute_seeding_weights(weights, X.zero_mask)
        make_state = partial(make_seeding, backend, X, weights, get_cost_metric(metric), n_clusters=k)
        indices = run_kmeans_plus_plus(backend, make_state, len(X), weights, k, rng, on_progress)
        return self.data.take_rows(indices)

    def _prefers_scalable_init(self, k: int) -> bool:
        return not self.data.X.is_sparse and _is_too_large_for_plus_plus(self._X.shape, k)

    def _init_scalable(self, k: int, rng: RandomState, on_progress: Callable[[], None]) -> Array:
        backend, X, _, metric, _ = self.data
        if X.is_sparse:
            raise ValueError("init='k-means||' needs dense rows. For a sparse X, use init='k-means++'.")
        return backend.to_device(
            run_scalable_init(InMemoryBlocks(self.data), backend, metric, k, rng, on_progress)
        )

    def _init_random(self, k: int, rng: RandomState) -> Array:
        backend, X, weights, *_ = self.data
        weights = compute_seeding_weights(weights, X.zero_mask)
        return self.data.take_rows(sample_weighted_indices(backend, len(X), weights, k, rng))

    def get_results(self, best: KMeansResult) -> tuple[Array, Array, str]:
        assert best.labels is not None
        on_device, name = is_on_device(self._X), self.backend.name
        return to_output_array(best.centers, on_device), to_output_array(best.labels, on_device), name


def _find_zero_rows(partition: Partition) -> np.ndarray:
    return ~partition.values.any(axis=1)


class PartitionedInput(KMeansInput):
    """Out-of-core data samples the same rows as in-memory data. Dask data never uses k-means++."""

    data: PartitionedKMeansData

    def __init__(self, partitions: PartitionedData, source: Any, metric: Metric) -> None:
        self.backend = choose_backend("cpu", DispatchCost(False, 0, 0))
        self._X = source
        self._dtype = partitions.dtype
        self.data = PartitionedKMeansData(partitions, metric)
        self.scale = self.data.config.stats.scale
        self._weights = partitions.weights / self.scale if isinstance(partitions, OutOfCoreData) else None
        self._zero_mask = None
        if self._weights is not None and metric.is_angular:
            zero_mask = partitions.map_to_array(_find_zero_rows, dtype=bool)
            self._zero_mask = zero_mask if zero_mask.any() else None
            self._weights = compute_seeding_weights(self._weights, self._zero_mask)

    def _prefers_scalable_init(self, k: int) -> bool:
        return self._weights is None or _is_too_large_for_plus_plus(self.data.partitions.shape, k)

    def _init_scalable(self, k: int, rng: RandomState, on_progress: Callable[[], None]) -> np.ndarray:
        backend = self.backend
        if self._weights is not None:  # the candidates are clustered where the partitions are
            backend = choose_backend(self.data.partitions.get_backend_name(), DispatchCost(False, 0, 0))
        return run_scalable_init(PartitionedBlocks(self.data), backend, self.data.metric, k, rng, on_progress)

    def _init_plus_plus(self, k: int, rng: RandomState, on_progress: Callable[[], None]) -> np.ndarray:
        assert self._weights is not None
        partitions, make_state = self.data.partitions, partial(OutOfCoreSeeding, self.data, self._zero_mask)
        return partitions.take(
            run_kmeans_plus_plus(
                self.backend, make_state, len(partitions), self._weights, k, rng, on_progress
            )
        )

    def _init_random(self, k: int, rng: RandomState) -> np.ndarray:
        partitions = self.data.partitions
        if self._weights is None:
            rows = sample_candidates(PartitionedBlocks(self.data), [], rng.randint(2**31), k)
            return np.resize(rows, (k, partitions.shape[1]))
        return partitions.take(sample_weighted_indices(self.backend, len(partitions), self._weights, k, rng))

    def get_results(self, best: KMeansResult) -> tuple[Array, Array, str]:
        partitions = self.data.partitions
        find_labels = partial(find_nearest_labels, best.centers, self.data.metric, None)
        labels = partitions.map_to_array(apply_to_partition, find_labels, dtype=np.int32)
        return best.centers, labels, partitions.get_backend_name()
