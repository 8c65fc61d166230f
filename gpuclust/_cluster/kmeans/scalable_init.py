"""k-means|| (Bahmani et al., "Scalable K-Means++", 2012): initial centers in a fixed number of passes.

The result does not depend on how the rows are split into blocks, so it is the same in memory, streamed and
on Dask.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric
from gpuclust._cluster.kmeans.data import InMemoryKMeansData, compute_seeding_weights, get_cost_metric
from gpuclust._cluster.kmeans.dispatch import make_seeding
from gpuclust._cluster.kmeans.init import normalize_centers, run_kmeans_plus_plus
from gpuclust._cluster.kmeans.lloyd import run_kmeans
from gpuclust._cluster.kmeans.partitioned import PartitionedKMeansData, SharedConfig, get_local_data
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._execution.partition import Partition, select_lowest_keys
from gpuclust._nearest_center.dispatch import make_center_search
from gpuclust._utils.limbs import compute_rounding_constant
from gpuclust._utils.validation import check_rows

N_SAMPLING_ROUNDS, OVERSAMPLING_FACTOR = 5, 2
RECLUSTER_N_INIT, RECLUSTER_MAX_ITER = 3, 30  # of the k-means run on the candidates
# SplitMix64 (Steele, Lea and Flood, 2014): its increment, and the shift and multiplier of each mixing step.
_INCREMENT, _MIX_STEPS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class RowBlock(NamedTuple):
    data: InMemoryKMeansData
    first_row: int
    cache: dict[str, Any]  # only saves time, and may be dropped between tasks


class RowBlocks(Protocol):
    @property
    def n_rows(self) -> int: ...

    def reduce(self, join: Callable[[Any, Any], Any], task: Callable[..., Any], *args: Any) -> Any:
        """Fold ``task(block, *args)`` over the blocks."""

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return a few rows on the host."""


class InMemoryBlocks:
    def __init__(self, data: InMemoryKMeansData) -> None:
        self._block, self.n_rows = RowBlock(data, 0, {}), len(data.X)

    def reduce(self, join: Callable[[Any, Any], Any], task: Callable[..., Any], *args: Any) -> Any:
        return task(self._block, *args)

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        return self._block.data.backend.to_host(self._block.data.take_rows(indices))


def _run_on_partition(
    partition: Partition, config: SharedConfig, task: Callable[..., Any], *args: Any
) -> Any:
    return task(RowBlock(get_local_data(partition, config), int(partition.first_row), partition.cache), *args)


class PartitionedBlocks:
    def __init__(self, data: PartitionedKMeansData) -> None:
        self._data, self.n_rows = data, len(data.partitions)

    def reduce(self, join: Callable[[Any, Any], Any], task: Callable[..., Any], *args: Any) -> Any:
        return self._data.partitions.reduce(join, _run_on_partition, self._data.config, task, *args)

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        return self._data.partitions.take(indices)


def _assign_to_candidates(block: RowBlock, rounds: list[np.ndarray], version: int) -> tuple[Array, Array]:
    """Return each row's nearest candidate in `rounds` and its cost, searching only uncached rounds."""
    backend, X, _, metric, _ = block.data
    cached, xp = block.cache.pop("nearest", None), backend.xp
    labels: Any
    _, n_done, labels, costs = (
        cached if cached and cached[0] == version else (version, 0, 0, xp.full(len(X), math.inf))
    )
    if n_done < len(rounds):
        centers = backend.make_rows(backend.to_device(np.concatenate(rounds[n_done:])), metric)
        nearest = make_center_search(backend, X, centers, metric, repeated=False).assign(centers.values)
        new_costs = compute_center_distances(
            backend, X, centers.values, nearest, get_cost_metric(metric), exact=True
        )
        # The search compares distances, which can tie where their squares do not.
        is_closer = new_costs < costs if metric.is_angular else xp.sqrt(new_costs) < xp.sqrt(costs)
        labels = xp.where(is_closer, nearest + sum(map(len, rounds[:n_done])), labels)
        costs = xp.where(is_closer, new_costs, costs)
    block.cache["nearest"] = version, len(rounds), labels, costs
    return labels, costs


def _draw_uniforms(xp: ModuleType, state: int, first_row: int, count: int) -> Array:
    """Return numbers in (0, 1) that depend only on `state` and the row index, without a transfer."""
    words = xp.arange(first_row, first_row + count, dtype=np.uint64)
    words *= np.uint64(_INCREMENT)
    words += np.uint64(state)
    for shift, multiplier in _MIX_STEPS:
        words ^= words >> np.uint64(shift)
        words *= np.uint64(multiplier)
    return ((words >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _sample_by_exponential_keys(
    block: RowBlock, rounds: list[np.ndarray], seed: int, n_samples: int
) -> np.ndarray:
    """Return the lowest (key, row) pairs. A row's key is exponential, with its potential as the rate."""
    backend, X, weights, *_ = block.data
    potentials = weights * _assign_to_candidates(block, rounds, seed)[1] if rounds else weights
    state = int(np.random.SeedSequence([seed, len(rounds)]).generate_state(1, np.uint64)[0])
    with np.errstate(divide="ignore", over="ignore"):
        keys = -backend.xp.log(_draw_uniforms(backend.xp, state, block.first_row, len(X))) / potentials
    rows = backend.xp.argpartition(keys, min(n_samples, len(X)) - 1)[:n_samples]
    pairs = np.column_stack([backend.to_host(keys[rows]), backend.to_host(rows) + block.first_row])
    return select_lowest_keys(n_samples, pairs)


def sample_candidates(blocks: RowBlocks, rounds: list[np.ndarray], seed: int, n_samples: int) -> np.ndarray:
    """Sample up to `n_samples` distinct rows, by weight times cost to the candidates in `rounds`."""
    pairs = blocks.reduce(
        partial(select_lowest_keys, n_samples), _sample_by_exponential_keys, rounds, seed, n_samples
    )
    indices = pairs[pairs[:, 0] < math.inf, 1].astype(np.int64)
    return blocks.take_rows(indices) if len(indices) else np.empty(0)


def _compute_candidate_weights(
    block: RowBlock, rounds: list[np.ndarray], seed: int, rounding_constant: float
) -> np.ndarray:
    labels, _ = _assign_to_candidates(block, rounds, seed)
    del block.cache["nearest"]
    backend, X, weights, *_ = block.data
    terms = (backend.xp.full(len(X), rounding_constant) + weights) - rounding_constant
    return backend.to_host(backend.xp.bincount(labels, terms, sum(map(len, rounds))))


def _recluster_candidates(
    backend: Backend,
    candidates: np.ndarray,
    candidate_weights: np.ndarray,
    metric: Metric,
    k: int,
    rng: np.random.RandomState,
) -> np.ndarray:
    X = check_rows(backend, candidates, metric, "X")
    weights = compute_seeding_weights(
        backend.to_device(candidate_weights / candidate_weights.max()), X.zero_mask
    )
    data = InMemoryKMeansData(backend, X, weights, metric)
    make_state = partial(make_seeding, backend, X, weights, get_cost_metric(metric), n_clusters=k)
    seeds = (
        run_kmeans_plus_plus(backend, make_state, len(X), weights, k, rng, lambda: None)
        for _ in range(RECLUSTER_N_INIT)
    )
    starts = (normalize_centers(backend, data.take_rows(rows), metric) for rows in seeds)
    return backend.to_host(run_kmeans(data, starts, RECLUSTER_MAX_ITER, 0.0, lambda: None).centers)


def run_scalable_init(
    blocks: RowBlocks,
    backend: Backend,
    metric: Metric,
    k: int,
    rng: np.random.RandomState,
    on_progress: Callable[[], None],
) -> np.ndarray:
    """Oversample candidates in rounds, and cluster them by weight on `backend`. Return a host array."""
    seed = rng.randint(2**31)
    rounds = [sample_candidates(blocks, [], seed, 1)]
    for _ in range(N_SAMPLING_ROUNDS):
        if not len(sampled := sample_candidates(blocks, rounds, seed, OVERSAMPLING_FACTOR * k)):
            break
        rounds.append(sampled)
        on_progress()
    rounding_constant = compute_rounding_constant(2.0 * blocks.n_rows)  # every scaled weight is below 2
    candidate_weights = blocks.reduce(
        operator.add, _compute_candidate_weights, rounds, seed, rounding_constant
    )
    candidates = np.concatenate(rounds)
    if len(candidates) <= k:
        return np.resize(candidates, (k, candidates.shape[1]))
    return _recluster_candidates(backend, candidates, candidate_weights, metric, k, rng)
