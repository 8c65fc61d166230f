"""Initial centers for k-means. Every random number is generated on the host, so all backends agree."""

import math
from collections.abc import Callable

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric
from gpuclust._cluster.kmeans.protocol import ResidentSeeding, Seeding
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE, compute_rounding_constant


def _sample_candidates(
    backend: Backend, state: Seeding, weights: Array, cumulative: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Sample one row per entry of `uniforms`, in proportion to its potential: the chunk, then the row."""
    targets = np.minimum(uniforms * cumulative[-1], np.nextafter(cumulative[-1], 0))
    chunks = cumulative.searchsorted(targets, side="right")
    rows = np.minimum(
        chunks[:, None] * POTENTIAL_CHUNK_SIZE + np.arange(POTENTIAL_CHUNK_SIZE), len(state.closest) - 1
    )
    index = backend.to_device(rows)
    potentials = backend.to_host(state.closest[index] * (weights if len(weights) == 1 else weights[index]))
    chunk_offsets = np.where(chunks > 0, cumulative[chunks - 1], 0)
    exceeds_target = chunk_offsets[:, None] + potentials.cumsum(axis=1) > targets[:, None]
    return chunks * POTENTIAL_CHUNK_SIZE + exceeds_target.argmax(axis=1)


def _sample_first_center(backend: Backend, n_rows: int, weights: Array, uniform: float) -> int:
    if len(weights) == 1:
        return int(uniform * n_rows)
    cumulative = backend.to_host(weights).cumsum()
    return int((cumulative / cumulative[-1]).searchsorted(uniform, side="right"))


def count_candidates(n_clusters: int) -> int:
    """Return the number of rows that a round of greedy k-means++ compares."""
    return 2 + int(math.log(n_clusters))


def run_kmeans_plus_plus(
    backend: Backend,
    make_state: Callable[[int], Seeding | ResidentSeeding],
    n_rows: int,
    weights: Array,
    n_clusters: int,
    rng: np.random.RandomState,
    on_progress: Callable[[], None],
) -> np.ndarray:
    """Return the seeds' row indices by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    Each round samples a few candidates in proportion to their potential, and keeps the one that reduces the
    total potential most. `make_state` takes the index of the first seed.
    """
    seeds = [_sample_first_center(backend, n_rows, weights, rng.uniform())]
    state = make_state(seeds[0])
    n_candidates = count_candidates(n_clusters)
    if isinstance(state, ResidentSeeding):
        rng_state = rng.get_state()
        rows = state.choose_seeds(rng.uniform(size=(n_clusters - 1, n_candidates)), on_progress)
        if len(rows) < n_clusters:  # advance `rng` only as far as the loop below would
            rng.set_state(rng_state)
            rng.uniform(size=(len(rows) - 1, n_candidates))
        return np.resize(rows, n_clusters)
    while len(seeds) < n_clusters:
        cumulative = backend.to_host(state.sum_potentials()).cumsum()
        if cumulative[-1] == 0:  # every row of nonzero weight equals a seed
            break
        candidates = _sample_candidates(backend, state, weights, cumulative, rng.uniform(size=n_candidates))
        best = int(state.compute_gains(candidates, compute_rounding_constant(cumulative[-1])).argmax())
        state.add_center(best)
        seeds.append(candidates[best])
        on_progress()
    return np.resize(seeds, n_clusters)


def sample_uniform_indices(n_rows: int, n_clusters: int, rng: np.random.RandomState) -> np.ndarray:
    """Return the sample of `RandomState.choice` with equal probabilities, in O(n_clusters) memory."""
    indices = np.empty(0, np.int64)
    while len(indices) < n_clusters:
        ranks = (rng.uniform(size=n_clusters - len(indices)) * (n_rows - len(indices))).astype(np.int64)
        rows = ranks + (np.sort(indices) - np.arange(len(indices))).searchsorted(ranks, side="right")
        indices = np.array([*indices.tolist(), *dict.fromkeys(rows.tolist())], np.int64)
    return indices


def sample_weighted_indices(
    backend: Backend, n_rows: int, weights: Array, n_clusters: int, rng: np.random.RandomState
) -> np.ndarray:
    """Sample rows by weight without replacement. They repeat only if too few have nonzero weight."""
    if len(weights) == 1:
        return sample_uniform_indices(n_rows, n_clusters, rng)
    probabilities = backend.to_host(weights)
    probabilities = probabilities / probabilities.sum()
    size = min(n_clusters, int(np.count_nonzero(probabilities)))
    return np.resize(rng.choice(n_rows, size, replace=False, p=probabilities), n_clusters)


def normalize_centers(backend: Backend, centers: Array, metric: Metric) -> Array:
    """Scale `centers` to unit norm if `metric` is angular, as spherical k-means requires."""
    if not metric.is_angular:
        return centers
    lengths = backend.xp.sqrt(backend.make_rows(centers, metric).squares)
    return backend.cast(backend.cast(centers, np.float64) / lengths[:, None], centers.dtype)
