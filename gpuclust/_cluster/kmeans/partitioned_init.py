"""k-means++ on out-of-core data."""

import math
import operator

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._cluster.kmeans.data import InMemoryKMeansData, get_cost_metric
from gpuclust._cluster.kmeans.partitioned import PartitionedKMeansData, SharedConfig, get_local_data
from gpuclust._distances.dispatch import compute_center_distances, fill_distances
from gpuclust._execution.out_of_core import allocate_spillable
from gpuclust._execution.partition import Partition
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE

DISTANCE_TOLERANCE = 2e-5  # twice the error bound of `fill_distances`


def _compute_costs(data: InMemoryKMeansData, seed: np.ndarray, rows: Array | None = None) -> Array:
    backend, X, _, metric, _ = data
    X = X if rows is None else backend.make_rows(backend.take(X.values, rows), metric)
    labels = backend.xp.zeros(len(X), np.int32)
    return compute_center_distances(
        backend, X, backend.to_device(seed[None]), labels, get_cost_metric(metric), exact=True
    )


def _add_center(
    partition: Partition, config: SharedConfig, closest: np.ndarray, seed: np.ndarray
) -> np.ndarray:
    """Update the partition's entries of `closest` for `seed`, and return the potential of each chunk."""
    data = get_local_data(partition, config)
    local_costs = closest[partition.first_row : partition.first_row + len(partition)]
    np.minimum(local_costs, data.backend.to_host(_compute_costs(data, seed)), out=local_costs)
    potentials = np.pad(
        data.backend.to_host(data.weights) * local_costs, (0, -len(local_costs) % POTENTIAL_CHUNK_SIZE)
    )
    return potentials.reshape(-1, POTENTIAL_CHUNK_SIZE).cumsum(axis=1)[:, -1].copy()


def _compute_gains(
    partition: Partition,
    config: SharedConfig,
    closest: np.ndarray,
    candidates: np.ndarray,
    rounding_constant: float,
) -> np.ndarray:
    backend, X, weights, metric, _ = data = get_local_data(partition, config)
    local_costs = backend.to_device(closest[partition.first_row : partition.first_row + len(partition)])
    gains = np.zeros(len(candidates))
    approx_costs = backend.xp.empty((len(candidates), len(X)), X.values.dtype)
    candidate_rows = backend.make_rows(backend.to_device(candidates), metric)
    fill_distances(backend, candidate_rows, X, get_cost_metric(metric), approx_costs)
    limit = local_costs * (1 + DISTANCE_TOLERANCE) + (
        DISTANCE_TOLERANCE if metric.is_angular else float(np.finfo(approx_costs.dtype).tiny)
    )
    limit[limit > np.finfo(approx_costs.dtype).max / 2] = math.inf
    for index, candidate in enumerate(candidates):
        if len(rows := backend.xp.flatnonzero(approx_costs[index] <= limit)):
            reductions = backend.xp.maximum(local_costs[rows] - _compute_costs(data, candidate, rows), 0)
            reductions *= weights if len(weights) == 1 else weights[rows]
            gains[index] = float(((reductions + rounding_constant) - rounding_constant).sum())
    return gains


class OutOfCoreSeeding:
    """The state of k-means++ for out-of-core data. Each seed takes two passes."""

    def __init__(self, data: PartitionedKMeansData, zero_mask: np.ndarray | None, first: int) -> None:
        self._partitions = data.partitions
        self._config = data.config
        self.closest = allocate_spillable((len(data.partitions),), np.float64)
        self.closest.fill(math.inf)
        if zero_mask is not None:  # without a cost, these rows are neither sampled nor counted
            self.closest[zero_mask] = 0
        self._candidates = self._partitions.take(np.array([first]))
        self.add_center(0)

    def sum_potentials(self) -> np.ndarray:
        return np.concatenate(self._partitions.map(_add_center, self._config, self.closest, self._seed))

    def compute_gains(self, candidates: np.ndarray, rounding_constant: float) -> np.ndarray:
        self._candidates = self._partitions.take(candidates)
        return self._partitions.reduce(
            operator.add, _compute_gains, self._config, self.closest, self._candidates, rounding_constant
        )

    def add_center(self, candidate: int) -> None:
        self._seed = self._candidates[candidate]
