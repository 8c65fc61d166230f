"""The medoid search on partitioned data. A swap's change in cost is the sum over the partitions."""

import operator
from typing import NamedTuple

import numpy as np

from gpuclust._backends.data import Metric
from gpuclust._cluster.kmedoids.dispatch import make_medoid_search
from gpuclust._cluster.kmedoids.host_swap import HostSwapSearch
from gpuclust._cluster.kmedoids.protocol import ANGULAR_MIN_COST, TIE_TOLERANCE, MedoidSearch, SwapCandidates
from gpuclust._execution.partition import Partition, PartitionedData
from gpuclust._execution.stats import compute_dataset_stats
from gpuclust._utils.arrays import to_backend

FIRST_WINDOW = 128  # candidates bounded by the first pass after a swap; fewer would cost about the same
EXACT_BATCH_SIZE = 4


class BroadcastRows(NamedTuple):
    """Rows sent to every partition, which appends them to its own rows with weight 0."""

    version: int  # invalidates the partitions' cached searches
    values: np.ndarray
    metric: Metric
    scale: float


def _make_partition_search(partition: Partition, broadcast: BroadcastRows, k: int) -> MedoidSearch:
    backend = partition.backend
    values = backend.xp.concatenate(
        [to_backend(backend, partition.values), backend.to_device(broadcast.values)]
    )
    weights = np.zeros(len(values))
    weights[: len(partition)] = partition.get_weights() / broadcast.scale
    return make_medoid_search(
        backend,
        backend.make_rows(values, broadcast.metric),
        broadcast.metric,
        backend.to_device(weights),
        k,
        0,
    )


def _compute_partition_changes(
    partition: Partition, broadcast: BroadcastRows, medoids: np.ndarray, candidates: np.ndarray, exact: bool
) -> np.ndarray:
    """Return the partition's `compute_changes` for `candidates`, which index the broadcast rows."""
    if not partition.get_weights().any():
        return np.zeros((len(candidates), len(medoids) + 1))
    search = partition.get_or_compute(
        "search", lambda: _make_partition_search(partition, broadcast, len(medoids)), broadcast.version
    )
    partition.get_or_compute(
        "started",
        lambda: search.set_medoids(len(partition) + medoids),
        (broadcast.version, id(search), *medoids),
    )
    return search.compute_changes(len(partition) + candidates, exact)


def _find_weighted_rows(partition: Partition) -> np.ndarray:
    return np.flatnonzero(np.broadcast_to(partition.get_weights(), len(partition)))


def _find_rows_by_rank(partition: Partition, ranks: np.ndarray, rank_offsets: dict[int, int]) -> np.ndarray:
    rows, local_ranks = _find_weighted_rows(partition), ranks - rank_offsets[partition.first_row]
    return np.where(
        (local_ranks >= 0) & (local_ranks < len(rows)),
        partition.first_row + np.append(rows, 0).take(local_ranks, mode="clip"),
        0,
    )


class WeightedRows:
    """The indices of the rows with positive weight, fetched on demand."""

    def __init__(self, partitions: PartitionedData) -> None:
        firsts, counts = np.transpose(
            partitions.map(lambda partition: (partition.first_row, len(_find_weighted_rows(partition))))
        )
        self._partitions, self._count = partitions, int(counts.sum())
        self._rank_offsets = dict(zip(firsts.tolist(), (counts.cumsum() - counts).tolist(), strict=True))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, ranks: np.ndarray) -> np.ndarray:
        if self._count == len(self._partitions):
            return ranks
        return self._partitions.reduce(operator.add, _find_rows_by_rank, ranks, self._rank_offsets)


class PartitionedSwapSearch(HostSwapSearch):
    """Bounds a window of candidates in one pass, and evaluates the promising ones exactly in another."""

    def __init__(self, partitions: PartitionedData, metric: Metric) -> None:
        self._partitions, (self.scale, self.weight, _) = partitions, compute_dataset_stats(partitions, metric)
        self._broadcast, self._tolerance = BroadcastRows(0, np.empty(0), metric, self.scale), 0.0

    def set_medoids(self, medoids: np.ndarray) -> None:
        self._medoids, self._window = medoids.copy(), FIRST_WINDOW

    def run_swap_pass(self, candidates: SwapCandidates, n_failures: int) -> tuple[int, int]:
        values = self._partitions.take(np.concatenate([candidates.rows, self._medoids]))
        self._broadcast = self._broadcast._replace(version=self._broadcast.version + 1, values=values)
        self._medoid_positions = np.arange(len(candidates.rows), len(values))
        self._bounds: dict[int, np.ndarray] = {}
        self._exact_changes: dict[int, np.ndarray] = {}
        return super().run_swap_pass(candidates, n_failures)

    def _run_pass(self, positions: np.ndarray, exact: bool) -> dict[int, np.ndarray]:
        result = self._partitions.reduce(
            operator.add,
            _compute_partition_changes,
            self._broadcast,
            self._medoid_positions,
            positions,
            exact,
        )
        if exact:
            self._tolerance = TIE_TOLERANCE * (
                result[0, -1] + ANGULAR_MIN_COST * self.weight * self._broadcast.metric.is_angular
            )
        return dict(zip(positions.tolist(), result[:, :-1], strict=True))

    def _may_improve(self, position: int, slots: np.ndarray | slice) -> bool:
        values = self._broadcast.values
        return (
            self._bounds[position][slots].min() < 0
            and (values[self._medoid_positions] != values[position]).any(1).all()
        )

    def _get_slot_changes(self, candidates: SwapCandidates, position: int, slots: np.ndarray) -> np.ndarray:
        if position not in self._bounds:
            self._bounds = self._run_pass(
                np.arange(position, min(position + self._window, len(candidates.rows))), False
            )
            self._window = min(2 * self._window, len(candidates.rows))
        if not self._may_improve(position, slots):
            return np.zeros(len(slots))
        if position not in self._exact_changes:
            promising = [
                later for later in self._bounds if later >= position and self._may_improve(later, slice(None))
            ]
            self._exact_changes = self._run_pass(np.array(promising[:EXACT_BATCH_SIZE]), True)
        return self._exact_changes[position][slots]

    def _apply_swap(self, candidates: SwapCandidates, position: int, slot: int) -> None:
        self._medoids[slot], self._medoid_positions[slot] = candidates.rows[position], position
        self._bounds, self._exact_changes, self._window = {}, {}, max(FIRST_WINDOW, self._window // 4)
