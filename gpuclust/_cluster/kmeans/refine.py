"""Improves a local optimum of k-means by moving centers from where they are least useful.

This is breathing k-means (Fritzke, "Breathing K-Means", 2020), with Ward's merges in place of its removals.
A merge needs only centers and weights, so no step needs a row's second-nearest center.
"""

import math
from collections.abc import Callable

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._cluster.kmeans.init import normalize_centers
from gpuclust._cluster.kmeans.lloyd import INERTIA_REL_TOLERANCE, KMeansData, KMeansResult, run_lloyd
from gpuclust._utils.limbs import compute_rounding_constant

MAX_CYCLES = 8
MAX_FAILED_CYCLES = 3
MIN_CYCLE_GAIN = 1e-3  # of the inertia; a cycle that gains less is kept, but counts as failed
SPLIT_FRACTION, MIN_SPLITS = 0.2, 3  # of the clusters, in the first cycle
SPLIT_ITERATIONS = 5  # enough for the halves of a cluster to separate, and for their neighbors to yield
SPLIT_OFFSET = 0.01  # of the cluster's root-mean-square radius
MAX_PAIR_BLOCK_SIZE = 2**22


def _split_clusters(
    centers: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
    priorities: np.ndarray,
    split_count: int,
    rng: np.random.RandomState,
) -> np.ndarray:
    """Replace each center of the `split_count` clusters of highest priority by two, slightly apart."""
    clusters = np.argsort(-priorities, kind="stable")[: min(split_count, np.count_nonzero(costs))]
    scales = SPLIT_OFFSET * np.sqrt(costs[clusters] / weights[clusters] / centers.shape[1])
    offsets = rng.uniform(-1, 1, (len(clusters), centers.shape[1])) * scales[:, None]
    centers = np.concatenate([centers, centers[clusters] + offsets])
    centers[clusters] -= offsets
    return centers


def _find_nearest_others(centers: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest other center to each of ``centers[queries]``, and their squared distance.

    A matrix product only lists the candidates, so the result does not depend on the BLAS library.
    """
    points = centers - centers.mean(axis=0)
    squares = np.einsum("ij,ij->i", points, points)
    errors = 4 * (centers.shape[1] + 4) * np.finfo(float).eps * squares
    partners, distances = np.empty(len(queries), np.int64), np.empty(len(queries))
    block_size = max(1, MAX_PAIR_BLOCK_SIZE // len(centers))
    for first in range(0, len(queries), block_size):
        block = queries[first : first + block_size]
        scores = squares - 2 * points[block] @ points.T
        scores[np.arange(len(block)), block] = math.inf
        is_candidate = scores - errors <= ((scores + errors).min(axis=1) + 2 * errors[block])[:, None]
        nearest = is_candidate.argmax(axis=1)
        for index in np.flatnonzero(is_candidate.sum(axis=1) > 1):
            candidates = is_candidate[index].nonzero()[0]
            exact = np.square(centers[candidates] - centers[block[index]]).sum(axis=1)
            nearest[index] = candidates[exact.argmin()]
        partners[first : first + block_size] = nearest
        distances[first : first + block_size] = np.square(centers[nearest] - centers[block]).sum(axis=1)
    return partners, distances


def _merge_clusters(centers: np.ndarray, weights: np.ndarray, n_clusters: int) -> np.ndarray:
    """Merge neighbors until `n_clusters` remain, first those whose union adds the least inertia."""
    weights, clusters = weights + np.finfo(float).tiny, np.arange(len(centers))
    partners, distances = _find_nearest_others(centers, clusters)
    while True:
        costs = distances * weights * (weights[partners] / (weights + weights[partners]))
        pairs = clusters[(partners[partners] != clusters) | (clusters < partners)]
        is_changed, is_kept = np.zeros(len(centers), bool), np.ones(len(centers), bool)
        for i in pairs[np.argsort(costs[pairs], kind="stable")[: len(centers) - n_clusters]]:
            if not is_changed[i] and not is_changed[j := partners[i]]:  # else the next round retries it
                weights[i] += weights[j]
                centers[i] += (centers[j] - centers[i]) * (weights[j] / weights[i])
                is_changed[i], is_changed[j], is_kept[j] = True, True, False
        stale = np.flatnonzero((is_changed | is_changed[partners])[is_kept])
        centers, weights, distances = centers[is_kept], weights[is_kept], distances[is_kept]
        if len(centers) == n_clusters:
            return centers
        partners, clusters = (is_kept.cumsum() - 1)[partners[is_kept]], clusters[: len(centers)]
        partners[stale], distances[stale] = _find_nearest_others(centers, stale)


def refine_result(
    data: KMeansData,
    backend: Backend,
    best: KMeansResult,
    max_iter: int,
    tolerance: float,
    rng: np.random.RandomState,
    on_progress: Callable[[], None],
) -> KMeansResult:
    """Repeat a cycle of splits, merges and Lloyd's algorithm, and keep each that lowers the inertia.

    `backend` holds the centers. The result has the `n_iter` of the run that produced it.
    """
    n_clusters, dtype = len(best.centers), best.centers.dtype

    def get_host_centers(result: KMeansResult) -> np.ndarray:
        return backend.to_host(result.centers).astype(np.float64)

    def run_from(centers: np.ndarray, iteration_count: int) -> KMeansResult:
        start = normalize_centers(backend, backend.to_device(centers.astype(dtype)), data.metric)
        return run_lloyd(data, start, iteration_count, tolerance, lambda: None)

    split_count, failure_count, costs = max(MIN_SPLITS, math.ceil(SPLIT_FRACTION * n_clusters)), 0, None
    has_failed = False  # then the next cycle tries other clusters
    for _ in range(MAX_CYCLES):
        if n_clusters == 1 or best.inertia == 0 or failure_count == MAX_FAILED_CYCLES:
            break
        if costs is None:
            rounding_constant = compute_rounding_constant(2 * best.inertia)
            costs = data.sum_cluster_costs(best.centers, best.labels, rounding_constant)
        priorities = costs * (1 - rng.uniform(size=n_clusters)) if has_failed else costs
        split_centers = _split_clusters(
            get_host_centers(best), best.weights, costs, priorities, split_count, rng
        )
        grown = run_from(split_centers, min(SPLIT_ITERATIONS, max_iter))
        result = run_from(_merge_clusters(get_host_centers(grown), grown.weights, n_clusters), max_iter)
        if has_failed := result.inertia > best.inertia * (1 - MIN_CYCLE_GAIN):
            split_count, failure_count = max(MIN_SPLITS, split_count // 2), failure_count + 1
        if result.inertia < best.inertia * (1 - INERTIA_REL_TOLERANCE):
            best, costs = result, None
        on_progress()
    return best
