"""Exact distances in NumPy, which define the result of every backend."""

from typing import Any

import numpy as np

from gpuclust._backends.data import Metric, Rows
from gpuclust._backends.reference import compute_row_means, sum_columns
from gpuclust._backends.sparse import CsrMatrix

PAIR_BATCH_SIZE = 2**18  # limits the temporaries to a few megabytes
VALUE_BATCH_SIZE = 2**21  # of a block of sparse rows, once it is dense


def _compute_minkowski(x: np.ndarray, y: np.ndarray, p: float) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        total = sum_columns(lambda a, b: abs(a - b) ** p, x, y)
        max_diff = compute_exact_distance(x, y, Metric("chebyshev"))
        scale = np.where(max_diff > 0, max_diff, 1)
        rescaled = scale * sum_columns(lambda a, b: (abs(a - b) / scale) ** p, x, y) ** (1 / p)
    return np.where((total > 1e-290) & (total < 1e300), total ** (1 / p), rescaled)


def _compute_gower(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For rows from `GowerEncoder.scale_codes`. A column whose difference is NaN does not count."""
    with np.errstate(invalid="ignore"):
        total = sum_columns(lambda a, b: np.minimum(np.fmax(abs(a - b), 0), 1), x, y)
        count = sum_columns(lambda a, b: ~np.isnan(a - b), x, y)
        return np.where(count > 0, total / count, 1.0)


def _compare_with_sparse(x: Any, Y: CsrMatrix, metric: Metric) -> np.ndarray:
    """Densify one block of `Y` at a time, and skip the columns in which every term is 0."""
    x_columns, parts = x.reshape(-1, Y.shape[1]).any(axis=0), []
    for block in split_row_blocks(len(Y), 1, Y.shape[1]):
        y = Y[block]
        is_used = x_columns | y.any(axis=0)
        is_used[0] = True  # a sum needs a term
        parts.append(compute_exact_distance(x[..., is_used], y[:, is_used], metric))
    return np.concatenate(parts, axis=-1)


def compute_exact_distance(x: np.ndarray, y: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the float64 distances of rows along the last axis, broadcast over the other axes.

    Either may be a `CsrMatrix`. The other is then one row, or has shape (n, 1, n_features).
    """
    if isinstance(x, CsrMatrix) or isinstance(y, CsrMatrix):
        return (
            _compare_with_sparse(x, y, metric)
            if isinstance(y, CsrMatrix)
            else _compare_with_sparse(y, x, metric)
        )
    match metric.name:
        case "sqeuclidean":
            return sum_columns(lambda a, b: (a - b) * (a - b), x, y)
        case "euclidean":
            return np.sqrt(compute_exact_distance(x, y, Metric("sqeuclidean")))
        case "manhattan":
            return sum_columns(lambda a, b: abs(a - b), x, y)
        case "chebyshev":
            max_diff: Any = 0.0
            for column in range(x.shape[-1]):
                max_diff = np.maximum(max_diff, abs(x[..., column].astype(np.float64) - y[..., column]))
            return max_diff
        case "minkowski":
            return _compute_minkowski(x, y, metric.p)
        case "hamming":
            return sum_columns(np.not_equal, x, y) / x.shape[-1]
        case "gower":
            return _compute_gower(x, y)
        case "cosine":
            xx, yy = sum_columns(np.multiply, x, x), sum_columns(np.multiply, y, y)
            with np.errstate(invalid="ignore"):
                distances = np.clip(1 - sum_columns(np.multiply, x, y) / np.sqrt(xx * yy), 0, 2)
            return np.where(xx * yy > 0, distances, xx != yy)  # only a zero row is near a zero row
        case "correlation":
            return compute_exact_distance(
                x - compute_row_means(x)[..., None], y - compute_row_means(y)[..., None], Metric("cosine")
            )
    assert metric.name == "haversine"
    x, y = x.astype(np.float64), y.astype(np.float64)
    lat_sine, lon_sine = (np.sin(0.5 * (x[..., column] - y[..., column])) for column in (0, 1))
    haversine = lat_sine * lat_sine + np.cos(x[..., 0]) * np.cos(y[..., 0]) * (lon_sine * lon_sine)
    return 2 * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))


def split_row_blocks(n_rows: int, n_others: int, n_features: int = 1) -> list[slice]:
    size = max(1, min(PAIR_BATCH_SIZE // n_others, VALUE_BATCH_SIZE // n_features))
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def fill_distances(X: Rows, Y: Rows, metric: Metric, out: np.ndarray) -> None:
    with np.errstate(over="ignore"):  # a distance beyond float32 is infinite there
        for block in split_row_blocks(len(X), len(Y), X.values.shape[1]):
            out[block] = compute_exact_distance(X.values[block, None], Y.values, metric)


def compute_center_distances(X: Rows, centers: np.ndarray, labels: np.ndarray, metric: Metric) -> np.ndarray:
    blocks = split_row_blocks(len(X), centers.shape[1], centers.shape[1])
    return np.concatenate(
        [compute_exact_distance(X.values[block], centers[labels[block]], metric) for block in blocks]
    )
