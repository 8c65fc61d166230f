"""The steps of k-means on partitioned data. The sums are exact, so the centers equal those in memory."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuclust._backends.data import Array, Metric
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust._cluster.kmeans.data import InMemoryKMeansData, InMemoryLloydState, Relocations
from gpuclust._cluster.kmeans.lloyd import LloydState
from gpuclust._execution.partition import Partition, PartitionedData, select_lowest_keys
from gpuclust._execution.stats import DatasetStats, compute_dataset_stats


class SharedConfig(NamedTuple):
    metric: Metric
    stats: DatasetStats


def get_local_data(partition: Partition, config: SharedConfig) -> InMemoryKMeansData:
    metric, (scale, _, limbs) = config

    def make_data() -> InMemoryKMeansData:
        backend, X = partition.backend, partition.get_rows(metric)
        weights = backend.to_device(partition.get_weights() / scale)
        return InMemoryKMeansData(backend, X, weights, metric, limbs)

    return partition.get_or_compute("kmeans_data", make_data)


def _get_local_state(
    partition: Partition, config: SharedConfig, run_id: int, centers: np.ndarray
) -> InMemoryLloydState:
    """Return the partition's assignment to `centers`, reusing the cached bounds of this run if any."""
    data, cached = get_local_data(partition, config), partition.cache.pop("assignment", None)
    if cached is None or cached[0] != run_id:
        state = data.start_run(data.backend.to_device(centers), repeated=partition.is_persistent)
    else:
        _, old_centers, state = cached
        if not np.array_equal(old_centers, centers):
            shifts = np.square(centers - old_centers.astype(np.float64)).sum(axis=1)
            state.assign(data.backend.to_device(centers), shifts)
    partition.cache["assignment"] = run_id, centers, state
    return state


def _compute_limb_sums(
    partition: Partition,
    config: SharedConfig,
    run_id: int,
    centers: np.ndarray,
    relocations: Relocations | None,
) -> np.ndarray:
    state = _get_local_state(partition, config, run_id, centers)
    if relocations is not None:
        is_local = partition.contains_rows(relocations[0])
        relocations = relocations[0][is_local] - partition.first_row, relocations[1][is_local]
    return state.sums.get_limb_sums(state.get_labels(relocations))


def _find_farthest(
    partition: Partition, config: SharedConfig, run_id: int, centers: np.ndarray, max_rows: int
) -> np.ndarray:
    rows, costs = _get_local_state(partition, config, run_id, centers).find_farthest(max_rows)
    return np.column_stack([-costs, rows + partition.first_row])


def _compute_inertia(partition: Partition, config: SharedConfig, run_id: int, centers: np.ndarray) -> float:
    state = _get_local_state(partition, config, run_id, centers)
    return state.data.compute_inertia(state.data.backend.to_device(centers), state.get_labels())


def _sum_cluster_costs(
    partition: Partition, config: SharedConfig, run_id: int, centers: np.ndarray, rounding_constant: float
) -> np.ndarray:
    state = _get_local_state(partition, config, run_id, centers)
    local_centers = state.data.backend.to_device(centers)
    return state.data.sum_cluster_costs(local_centers, state.get_labels(), rounding_constant)


def _sum_squares(rows: np.ndarray) -> np.ndarray:
    """Left to right, as the kernels do. `np.sum` would reorder the terms."""
    return np.square(rows).cumsum(axis=1)[:, -1]


def _compute_center_update(
    totals: np.ndarray, unit: float, is_spherical: bool, centers: np.ndarray
) -> CenterUpdate:
    """`totals` has shape (n_clusters, n_limbs, n_features + 1). An empty cluster's center is unchanged."""
    sums = totals[:, ::-1].cumsum(axis=1)[:, -1]
    sums, weights = sums[:, :-1], sums[:, -1] / unit
    divisors = (np.sqrt(_sum_squares(sums)) if is_spherical else weights)[:, None]
    new_centers = np.divide(sums, divisors, out=centers.astype(np.float64), where=divisors > 0)
    new_centers = new_centers.astype(centers.dtype)
    shifts = _sum_squares(np.subtract(new_centers, centers, dtype=np.float64))
    return CenterUpdate(new_centers, shifts, weights)


class _PartitionedLloydState:
    """Assigns rows lazily, in the task that needs the labels, so that an iteration is one pass."""

    def __init__(
        self, partitions: PartitionedData, config: SharedConfig, run_id: int, centers: np.ndarray
    ) -> None:
        self._partitions, self._config, self._run_id, self._centers = partitions, config, run_id, centers

    def _reduce_partitions(self, join: Any, task: Any, *args: Any) -> Any:
        return self._partitions.reduce(join, task, self._config, self._run_id, self._centers, *args)

    def assign(self, centers: np.ndarray, shifts: np.ndarray) -> None:
        self._centers = centers

    def update_centers(self, relocations: Relocations | None = None) -> CenterUpdate:
        totals = self._reduce_partitions(operator.add, _compute_limb_sums, relocations)
        metric, stats = self._config
        return _compute_center_update(totals, stats.limbs.unit, metric.is_angular, self._centers)

    def iterate(self, max_count: int, tolerance: float, on_iteration: Callable[[], None]) -> None:
        """Return None: the host reduces the partitions' sums in every iteration."""

    def find_farthest(self, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
        result = self._reduce_partitions(partial(select_lowest_keys, max_rows), _find_farthest, max_rows)
        return result[:, 1].astype(np.int64), -result[:, 0]

    def get_labels_and_inertia(self) -> tuple[None, float]:
        return None, self._reduce_partitions(operator.add, _compute_inertia)


class PartitionedKMeansData:
    def __init__(self, partitions: PartitionedData, metric: Metric) -> None:
        self.partitions = partitions
        self.metric = metric
        self.config = SharedConfig(metric, compute_dataset_stats(partitions, metric))
        self._run_count = 0

    def compute_mean_cost(self) -> float:
        state = self.start_run(self.partitions.take(np.zeros(1, np.int64)))
        _, inertia = self.compute_labels_and_inertia(state.update_centers().centers)
        return inertia / self.config.stats.weight

    def compute_labels_and_inertia(self, centers: np.ndarray) -> tuple[Array | None, float]:
        return self.start_run(centers).get_labels_and_inertia()

    def sum_cluster_costs(
        self, centers: np.ndarray, labels: Array | None, rounding_constant: float
    ) -> np.ndarray:
        args = self.config, self._run_count, centers, rounding_constant
        return self.partitions.reduce(operator.add, _sum_cluster_costs, *args)

    def start_run(self, centers: np.ndarray) -> LloydState:
        self._run_count += 1
        return _PartitionedLloydState(self.partitions, self.config, self._run_count, centers)
