"""Distinguishes rounding errors in a precomputed distance matrix from wrong input."""

import math
from dataclasses import replace

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Rows
from gpuclust._utils.arrays import to_host

# scikit-learn accepts 100 epsilons on the diagonal. A float64 matrix may have been computed in float32.
MIN_ZERO_TOLERANCE, MAX_ZERO_TOLERANCE = (100 * float(np.finfo(dtype).eps) for dtype in ("f8", "f4"))
MAX_ZERO_TOLERANCE_FRACTION = 0.01  # of the largest distance
# The two entries of a pair may differ by these fractions of its own distance, or of a short distance.
SYMMETRY_TOLERANCE, SHORT_SYMMETRY_TOLERANCE = 1e-4, 1e-3
SAMPLE_ROW_COUNT = 64
MIN_ROWS_FOR_TRIANGULAR_CHECK = 4
MIN_TRIANGULAR_FRACTION = 0.75  # of the pairs; a random matrix of zeros and ones reaches 0.25


def compute_zero_tolerance(largest_distance: float) -> float:
    """How far rounding can move a distance of 0 in either direction, as in ``1 - cosine_similarity(X)``."""
    relative_tolerance = MAX_ZERO_TOLERANCE_FRACTION * largest_distance
    return max(MIN_ZERO_TOLERANCE, min(MAX_ZERO_TOLERANCE, relative_tolerance))


def widen_subnormals(backend: Backend, distances: Rows) -> Rows:
    """Float32 `distances` that include subnormals as float64, because CuPy compares those as zeros."""
    if not 0 < distances.min_abs < float(np.finfo(np.float32).tiny):
        return distances
    return replace(distances, values=backend.cast(distances.values, np.float64))


def _sample_submatrix(matrix: Array) -> tuple[np.ndarray, int]:
    """The distances among every `stride`-th row, on the host, and `stride`."""
    stride = math.ceil(len(matrix) / SAMPLE_ROW_COUNT)
    return to_host(matrix[::stride, ::stride].copy()), stride


def estimate_short_distance(matrix: Array) -> float:
    """The first decile of the distinct positive distances, unaffected by placeholders such as 999999."""
    sample, _ = _sample_submatrix(matrix)
    distances = np.unique(sample[(sample > 0) & (sample < np.inf)])
    return float(distances[len(distances) // 10]) if len(distances) else 0.0


def _describe_pair(matrix: Array, i: int, j: int) -> str:
    return (
        f"row {i}, column {j} holds {float(matrix[i, j]):g} and row {j}, column {i} holds "
        f"{float(matrix[j, i]):g}"
    )


def check_symmetric(matrix: Array, chunk_bytes: int) -> None:
    """Raise ValueError for the first pair of a square `matrix` whose two entries differ beyond rounding."""
    min_tolerance = SHORT_SYMMETRY_TOLERANCE * estimate_short_distance(matrix)
    tile_size = 1 + math.isqrt(chunk_bytes // 256)
    for top in range(0, len(matrix), tile_size):
        for left in range(top, len(matrix), tile_size):
            rows, columns = slice(top, top + tile_size), slice(left, left + tile_size)
            differences = abs(matrix[rows, columns] - matrix[columns, rows].T)
            if float(differences.max()) <= min_tolerance:
                continue
            invalid = (differences > min_tolerance) & (
                differences > SYMMETRY_TOLERANCE * matrix[rows, columns]
            )
            if invalid.any():
                i, j = divmod(int(invalid.argmax()), invalid.shape[1])
                pair = _describe_pair(matrix, top + i, left + j)
                raise ValueError(f"Precomputed X must be symmetric; {pair}.")


def check_square_distances(matrix: Array) -> None:
    """Raise ValueError unless `matrix` is square with both triangles filled in. It may be asymmetric."""
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"Precomputed X must be square; got shape {matrix.shape}.")
    if len(matrix) < MIN_ROWS_FOR_TRIANGULAR_CHECK:
        return
    sample, stride = _sample_submatrix(matrix)
    one_sided = (sample == 0) & (sample.T > 0)
    for triangle in (np.triu(one_sided), np.tril(one_sided)):
        if triangle.sum() > MIN_TRIANGULAR_FRACTION * math.comb(len(sample), 2):
            i, j = (stride * np.argwhere(triangle)[0]).tolist()
            raise ValueError(
                f"Precomputed X is triangular: {_describe_pair(matrix, i, j)}. "
                "Fill in both triangles, as with numpy.maximum(X, X.T)."
            )
