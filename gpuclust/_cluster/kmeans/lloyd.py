"""Lloyd's algorithm (Lloyd, "Least squares quantization in PCM", 1982), on in-memory or partitioned data."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from gpuclust._backends.data import Array, Metric
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust._cluster.kmeans.data import Relocations
from gpuclust._nearest_center.protocol import Iterations

INERTIA_REL_TOLERANCE = 1e-12  # a later run must improve by more than summation order can explain


class LloydState(Protocol):
    """The assignment of every row to its nearest center, during one run."""

    def assign(self, centers: Array, shifts: np.ndarray) -> None: ...

    def update_centers(self, relocations: Relocations | None = None) -> CenterUpdate: ...

    def iterate(
        self, max_count: int, tolerance: float, on_iteration: Callable[[], None]
    ) -> Iterations | None:
        """Like `ResidentSearch.iterate`. Return None if the host must drive each iteration."""

    def find_farthest(self, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return indices and costs of up to `max_rows` rows of nonzero weight and cost, farthest first."""

    def get_labels_and_inertia(self) -> tuple[Array | None, float]:
        """End the run. The labels are None for partitioned data, where only the best run needs them."""


class KMeansData(Protocol):
    @property
    def metric(self) -> Metric: ...

    def compute_mean_cost(self) -> float:
        """Return the weighted mean cost of a row to the mean of all rows."""

    def start_run(self, centers: Array) -> LloydState: ...

    def compute_labels_and_inertia(self, centers: Array) -> tuple[Array | None, float]:
        """Like `LloydState.get_labels_and_inertia`, without the state for further iterations."""

    def sum_cluster_costs(self, centers: Array, labels: Array | None, rounding_constant: float) -> np.ndarray:
        """Return each cluster's inertia, from terms that are rounded to sum exactly in any order."""


class KMeansResult(NamedTuple):
    centers: Array
    labels: Array | None
    inertia: float
    n_iter: int
    weights: np.ndarray  # of each cluster


def _update_centers(state: LloydState) -> CenterUpdate:
    """Move the centers to their means, after relocating one of the farthest rows to each empty cluster."""
    update = state.update_centers()
    empty = np.flatnonzero(update.weights == 0)
    if len(empty) and len(rows := state.find_farthest(len(empty))[0]):
        return state.update_centers((rows, empty[: len(rows)]))
    return update


def run_lloyd(
    data: KMeansData, centers: Array, max_iter: int, tolerance: float, on_progress: Callable[[], None]
) -> KMeansResult:
    state, n_iter, shift, weights = data.start_run(centers), 0, math.inf, None
    while n_iter < max_iter and shift > tolerance:
        if batch := state.iterate(max_iter - n_iter, tolerance, on_progress):
            centers, n_iter, weights = batch.centers, n_iter + batch.iteration_count, batch.weights
            if batch.shifts is not None:
                shift = batch.shifts.sum()
                continue
        centers, shifts, _ = _update_centers(state)
        state.assign(centers, shifts)
        n_iter, shift = n_iter + 1, shifts.sum()
        on_progress()
    if weights is None:
        weights = state.update_centers().weights
    return KMeansResult(centers, *state.get_labels_and_inertia(), n_iter, weights)


def compute_tolerance(data: KMeansData, tol: float, n_features: int) -> float:
    """Return `tol` times the mean variance of the features.

    For cosine, that is the variance of the normalized rows about their mean direction.
    """
    return tol * data.compute_mean_cost() * (2 if data.metric.is_angular else 1) / n_features if tol else 0.0


def run_kmeans(
    data: KMeansData,
    initial_centers: Iterable[Array],
    max_iter: int,
    tolerance: float,
    on_progress: Callable[[], None],
) -> KMeansResult:
    """Run Lloyd's algorithm from each of `initial_centers`, and return the result of lowest inertia.

    A run ends when the centers' squared shifts sum to at most `tolerance`.
    """
    best = None
    for centers in initial_centers:
        result = run_lloyd(data, centers, max_iter, tolerance, on_progress)
        if best is None or result.inertia < best.inertia * (1 - INERTIA_REL_TOLERANCE):
            best = result
    assert best is not None
    return best
