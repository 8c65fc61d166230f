"""Mini-batch k-means (Sculley, "Web-scale k-means clustering", 2010), with scikit-learn's heuristics.

Random numbers are drawn in scikit-learn's order, so a seed selects the same batches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuclust._backends.data import Array, Metric
from gpuclust._cluster.kmeans.data import InMemoryKMeansData
from gpuclust._cluster.kmeans.lloyd import INERTIA_REL_TOLERANCE

ROWS_PER_CENTER_BETWEEN_REASSIGNMENTS = 10


@dataclass
class MiniBatchState:
    """The running means, on the host. `partial_fit` continues from them."""

    centers: np.ndarray
    counts: np.ndarray  # float64: the weight that each center has absorbed
    rng: np.random.RandomState
    rows_since_reassignment: int = 0


class Batch(Protocol):
    """The rows of one step. Centers and counts are host arrays."""

    def load_rows(self, indices: np.ndarray) -> None:
        """Replace the rows by as many others of the dataset, each of weight 1."""

    def get_rows(self, positions: np.ndarray) -> np.ndarray: ...

    def update_centers(self, centers: np.ndarray, counts: np.ndarray) -> float:
        """Assign the rows, add them to `centers` and `counts` in place, and return their previous inertia."""

    def get_labels_and_inertia(self, centers: np.ndarray) -> tuple[Array, float]:
        """For a batch that is the whole dataset, as in `partial_fit`."""


def _blend_centers(centers: np.ndarray, means: np.ndarray, ratios: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the weighted averages, in float64. `ratios` holds the share of each of `centers`."""
    blended = means + np.subtract(centers, means, dtype=np.float64) * ratios[:, None]
    if not metric.is_angular:
        return blended
    norms = np.sqrt(np.square(blended).cumsum(axis=1)[:, -1:])
    return np.divide(blended, norms, out=centers.astype(np.float64), where=norms > 0)


class LloydBatch:
    """A step on any backend, as one iteration of Lloyd's algorithm that is blended in on the host."""

    def __init__(
        self, data: InMemoryKMeansData, load_data: Callable[[np.ndarray], InMemoryKMeansData]
    ) -> None:
        self._data, self._load_data = data, load_data

    def load_rows(self, indices: np.ndarray) -> None:
        self._data = self._load_data(indices)

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        return self._data.backend.to_host(self._data.take_rows(positions))

    def update_centers(self, centers: np.ndarray, counts: np.ndarray) -> float:
        backend = self._data.backend
        state = self._data.start_run(backend.to_device(centers), repeated=False)
        means, _, weights = state.update_centers()
        _, inertia = state.get_labels_and_inertia()
        changed = np.flatnonzero(weights)
        ratios = counts[changed] / (counts + weights)[changed]
        means = backend.to_host(means)[changed]
        centers[changed] = _blend_centers(centers[changed], means, ratios, self._data.metric)
        counts += weights
        return inertia

    def get_labels_and_inertia(self, centers: np.ndarray) -> tuple[Array, float]:
        return self._data.compute_labels_and_inertia(self._data.backend.to_device(centers))


def _reassign_centers(
    state: MiniBatchState, batch: Batch, positions: np.ndarray, ratio: float, metric: Metric
) -> None:
    """Move the centers whose count is below `ratio` times the largest to random rows among `positions`."""
    counts = state.counts
    if not len(rare := np.flatnonzero(counts < ratio * counts.max())):
        return
    max_count = min(len(positions) // 2, len(counts) - 1)
    if len(rare) > max_count:
        rare = np.sort(np.argsort(counts, kind="stable")[:max_count])
    if not len(rare):
        return
    rows = batch.get_rows(positions[state.rng.permutation(len(positions))[: len(rare)]])
    if metric.is_angular:  # a zero row has no direction
        rare, rows = rare[rows.any(axis=1)], rows[rows.any(axis=1)]
    state.centers[rare] = _blend_centers(rows, rows, np.zeros(len(rare)), metric)  # normalizes for cosine
    counts[rare] = math.inf
    counts[rare] = counts.min()  # a lower count would have them reassigned again at once


def run_step(
    state: MiniBatchState, batch: Batch, positions: np.ndarray, reassignment_ratio: float, metric: Metric
) -> float:
    """Update `state` with `batch`, whose rows of nonzero weight are at `positions`. Return its inertia."""
    state.rows_since_reassignment += len(positions)
    interval = ROWS_PER_CENTER_BETWEEN_REASSIGNMENTS * len(state.counts)
    should_reassign = state.rows_since_reassignment >= interval or not state.counts.all()
    inertia = batch.update_centers(state.centers, state.counts)
    if should_reassign:
        state.rows_since_reassignment = 0
        _reassign_centers(state, batch, positions, reassignment_ratio, metric)
    return inertia


class RowSampler:
    """Draws row indices with replacement, in proportion to `weights`: one per row, or one for all."""

    def __init__(self, n_rows: int, weights: np.ndarray, rng: np.random.RandomState) -> None:
        self._n_rows, self._rng = n_rows, rng
        self._cumulative = None if weights.min() == weights.max() else (weights / weights.max()).cumsum()

    def sample_indices(self, count: int) -> np.ndarray:
        uniforms = self._rng.random_sample(count)
        if self._cumulative is None:
            return (uniforms * self._n_rows).astype(np.int64)
        return self._cumulative.searchsorted(uniforms * self._cumulative[-1], side="right")


class InertiaMonitor:
    """An exponentially weighted average of the batches' mean costs, and the steps since its minimum."""

    def __init__(self, batch_size: int, n_rows: int) -> None:
        self._rate, self._minimum = min(2 * batch_size / (n_rows + 1), 1), math.inf
        self.average, self.steps_without_improvement = math.nan, 0

    def add_cost(self, cost: float) -> None:
        is_first = math.isnan(self.average)
        self.average = cost if is_first else self.average * (1 - self._rate) + cost * self._rate
        if self.average < self._minimum * (1 - INERTIA_REL_TOLERANCE):
            self._minimum, self.steps_without_improvement = self.average, 0
        else:
            self.steps_without_improvement += 1
