"""Silhouettes, from each row's mean distance to the rest of its cluster and to the nearest other."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from math import isqrt

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._centroids.dispatch import make_cluster_sums
from gpuclust._distances.dispatch import fill_distances
from gpuclust._distances.zero_rows import embed_zero_rows
from gpuclust._evaluation.criteria import Labeling, iter_row_blocks
from gpuclust._evaluation.dispatch import compute_mean_distances
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_ROWS_PER_CLUSTER_FOR_COSINE = 16  # with fewer, computing all pairs is as fast as using cluster sums
MIN_COSINE_MEAN = {4: 1e-8, 8: 1e-4}  # by item size; a smaller mean would show the sums' error of 1e-15
MIN_FLOAT32_COSINE_MEAN = 2e-4  # float32 unit rows have an error of 1e-7, over 1e-5 of a shorter chord
MIN_BLOCK_ROWS = 64  # amortizes one read of the cluster sums
MIN_ROW_BYTES_FOR_SYMMETRY = 768  # smaller rows are faster to compare twice than to store and sum
BYTES_PER_DISTANCE = 16  # of a chunk, so that a block is still in cache when it is added up
MAX_FLOAT32_MAGNITUDE = 1e25  # magnitudes between this and its inverse give accurate float32 sums


def _sums_to_means(backend: Backend, sums: Array, labels: Array, sizes: Array) -> Array:
    """Return the two means, shape (2, n), from `sums` of distances of shape (n, n_clusters)."""
    xp = backend.xp
    own_indices, means = (xp.arange(len(labels)), labels), sums / sizes
    means[own_indices] = np.inf
    return xp.stack([sums[own_indices] / xp.maximum(sizes[labels] - 1, 1), means.min(axis=1)])


def _compute_cosine_means(backend: Backend, X: Rows, labeling: Labeling, order: Array) -> Array:
    """Cosine is linear in the unit rows, so a row's sum over a cluster is one product with their sum."""
    xp, (labels, sizes), n_features = backend.xp, labeling, X.values.shape[1]
    assert X.squares is not None
    scales, k = 1 / xp.sqrt(X.squares), len(sizes)
    sums = make_cluster_sums(backend, Rows(X.values, X.min_abs, X.max_abs), scales, k + 1)
    centers, _, weights = sums.update_centers(labels, xp.zeros((k + 1, n_features)))
    directions, counts = (centers * backend.to_device(weights)[:, None])[:k], backend.to_device(sizes)
    result = xp.empty((2, len(order)))
    for row_block in iter_row_blocks(backend, len(order), n_features + k, MIN_BLOCK_ROWS):
        rows = order[row_block]
        unit_rows = backend.cast(backend.take(X.values, rows), np.float64) * scales[rows][:, None]
        totals = counts - unit_rows @ directions.T
        result[:, row_block] = _sums_to_means(backend, xp.maximum(totals, 0), labels[rows], counts)
    return result


def _iter_cluster_runs(starts: np.ndarray, row_block: slice) -> Iterator[tuple[int, slice]]:
    """Yield each cluster that intersects `row_block`, with its slice relative to the block."""
    bounds = np.clip(starts, row_block.start, row_block.stop) - row_block.start
    return ((int(j), slice(*bounds[j : j + 2].tolist())) for j in np.flatnonzero(np.diff(bounds)))


def _compute_symmetric_means(
    backend: Backend, X: Rows, metric: Metric, labeling: Labeling, order: Array
) -> Array:
    """Compute each distance once, and add it to the sums of both its rows."""
    xp, n_rows, starts = backend.xp, len(order), np.append(0, labeling.sizes.cumsum())
    n_blocks = -(-n_rows // isqrt(backend.get_chunk_bytes(0) // BYTES_PER_DISTANCE))
    row_blocks = [slice(n_rows * i // n_blocks, n_rows * (i + 1) // n_blocks) for i in range(n_blocks)]
    operands = [
        (row_block, backend.make_rows(backend.take(X.values, order[row_block]), metric))
        for row_block in row_blocks
    ]
    sums = xp.zeros((len(labeling.sizes), n_rows))
    buffer = xp.empty((n_rows // n_blocks + 1) ** 2, X.values.dtype)
    for (row_slice, rows), (column_slice, others) in combinations_with_replacement(operands, 2):
        block = buffer[: len(rows) * len(others)].reshape(len(rows), -1)
        fill_distances(backend, rows, others, metric, block)
        for cluster, run in _iter_cluster_runs(starts, column_slice):
            sums[cluster, row_slice] += block[:, run].sum(axis=1)
        for cluster, run in _iter_cluster_runs(starts, row_slice) if row_slice != column_slice else ():
            sums[cluster, column_slice] += block[run].sum(axis=0, dtype=np.float64)
    return _sums_to_means(backend, sums.T, labeling.labels[order], backend.to_device(labeling.sizes))


def _should_use_symmetry(X: Rows, k: int) -> bool:
    """Whether the rows are large, and their `k` sums take at most half as much memory."""
    row_bytes = X.values[0].nbytes
    in_range = (
        X.values.dtype == np.float64
        or 1 / MAX_FLOAT32_MAGNITUDE < X.min_abs <= X.max_abs < MAX_FLOAT32_MAGNITUDE
    )
    return row_bytes >= max(MIN_ROW_BYTES_FOR_SYMMETRY, 16 * k) and in_range


def _compute_means(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, labeling: Labeling, order: Array
) -> Array:
    k, starts = len(labeling.sizes), backend.to_device(np.append(0, labeling.sizes.cumsum()))
    if isinstance(X, Rows) and X.is_sparse:
        return backend.xp.stack(compute_mean_distances(backend, X, metric, order, starts))
    X = embed_zero_rows(X, X)[0]
    if isinstance(X, Rows) and metric.name == "cosine" and k * MIN_ROWS_PER_CLUSTER_FOR_COSINE <= len(order):
        result = _compute_cosine_means(backend, X, labeling, order)
        if result.max(axis=0).min() >= MIN_COSINE_MEAN[X.values.itemsize]:
            return result
    if isinstance(X, Rows) and _should_use_symmetry(X, k):
        result = _compute_symmetric_means(backend, X, metric, labeling, order)
    else:
        result = backend.xp.stack(compute_mean_distances(backend, X, metric, order, starts))
    is_rounded = metric.is_angular and X.values.dtype == np.float32
    if is_rounded and backend.xp.maximum(result[0], result[1]).min() < MIN_FLOAT32_COSINE_MEAN:
        return _compute_means(
            backend, backend.make_rows(backend.cast(X.values, np.float64), metric), metric, labeling, order
        )
    return result


@mark_phase("silhouette")
def compute_silhouettes(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, labeling: Labeling
) -> tuple[Array, Array]:
    """Return the rows that are not noise, ordered by cluster, and their silhouettes."""
    xp, (labels, sizes) = backend.xp, labeling
    order = xp.argsort(labels, kind="stable")[: labeling.n_rows].astype(np.int32)
    own, other = _compute_means(backend, X, metric, labeling, order)
    larger = xp.maximum(own, other)
    defined = (larger > 0) & backend.to_device(np.repeat(sizes > 1, sizes))
    return order, xp.where(defined, other - own, 0.0) / xp.where(defined, larger, 1.0)
