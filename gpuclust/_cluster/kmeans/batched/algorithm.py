"""The steps of `KMeans.fit`, on all problems of a batch at once."""

from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.kmeans.batched.dispatch import make_batch_solver
from gpuclust._cluster.kmeans.data import get_cost_metric
from gpuclust._cluster.kmeans.init import count_candidates, normalize_centers, sample_uniform_indices
from gpuclust._cluster.kmeans.lloyd import INERTIA_REL_TOLERANCE
from gpuclust._distances.dispatch import compute_center_distances


class BatchResult(NamedTuple):
    centers: Array  # (n_problems, n_clusters, n_features)
    labels: Array  # (n_problems, n_rows)
    inertia: Array  # (n_problems,)


class BatchSettings(NamedTuple):
    n_clusters: int
    n_runs: int
    max_iter: int
    tol: float
    metric: Metric


def get_global_labels(backend: Backend, labels: Array, n_clusters: int) -> Array:
    """Return the flat indices of each row's center among the concatenated centers."""
    return (
        labels + backend.xp.arange(0, len(labels) * n_clusters, n_clusters, dtype=np.int32)[:, None]
    ).ravel()


def run_batch(
    backend: Backend,
    X: Rows,
    n_problems: int,
    init: str | Array,
    settings: BatchSettings,
    rng: np.random.RandomState,
) -> tuple[BatchResult, np.ndarray]:
    """Return each problem's best run, and a mask of those that need a separate fit instead.

    `X` holds the problems' rows in order, and an array `init` their centers. All problems get the same random
    numbers, so those whose k-means++ ended early, and would have drawn fewer, cannot share a later run.
    """
    (n_clusters, n_runs, max_iter, tol, metric), xp = settings, backend.xp
    n_rows, n_features = len(X) // n_problems, X.values.shape[1]
    solver = make_batch_solver(backend, X, n_problems, metric, None if isinstance(init, str) else init)
    first_rows, is_exhausted = np.arange(0, len(X), n_rows)[:, None], np.zeros(n_problems, bool)

    def run_from(centers: Array, iteration_count: int, tolerances: np.ndarray) -> BatchResult:
        centers = normalize_centers(backend, centers, metric).reshape(n_problems, -1, n_features)
        centers, labels = solver.run_lloyd(centers, iteration_count, tolerances)
        args = centers.reshape(-1, n_features), get_global_labels(backend, labels, centers.shape[1])
        costs = compute_center_distances(backend, X, *args, get_cost_metric(metric), exact=metric.is_angular)
        return BatchResult(centers, labels, costs.reshape(n_problems, n_rows).sum(axis=1))

    def take_rows(indices: np.ndarray) -> Array:
        return backend.take(X.values, backend.to_device(indices.ravel()))

    def choose_centers() -> Array:
        if not isinstance(init, str):
            return init
        if init == "random":
            return take_rows(first_rows + sample_uniform_indices(n_rows, n_clusters, rng))
        first_seed = int(rng.uniform() * n_rows)
        seeds, counts = solver.choose_seeds(
            first_seed, rng.uniform(size=(n_clusters - 1, count_candidates(n_clusters)))
        )
        is_exhausted[counts < n_clusters] = True
        return take_rows(np.take_along_axis(seeds, np.arange(n_clusters) % counts[:, None], axis=1))

    tolerances = np.zeros(n_problems)
    if tol:  # as `compute_tolerance`: one iteration moves a single center to the mean
        mean_costs = backend.to_host(run_from(take_rows(first_rows), 1, tolerances).inertia) / n_rows
        tolerances = tol * mean_costs * (2 if metric.is_angular else 1) / n_features
    best = run_from(choose_centers(), max_iter, tolerances)
    for _ in range(n_runs - 1):
        result = run_from(choose_centers(), max_iter, tolerances)
        improved = xp.flatnonzero(result.inertia < best.inertia * (1 - INERTIA_REL_TOLERANCE))
        for best_values, values in zip(best, result, strict=True):
            best_values[improved] = values[improved]
    return best, is_exhausted & (n_runs > 1)
