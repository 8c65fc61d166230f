"""Distances of single pairs of sparse rows.

A column that is zero in both rows adds 0 to every sum of the dense definition. So a sum over the stored
columns, left to right and without FMA, equals the dense one in every bit. For cosine that takes only the
columns which both rows store. The Euclidean definition takes those of either, which is a merge.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.exact import add_exact_square, compute_cosine_from_dot
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable

SQEUCLIDEAN, EUCLIDEAN, COSINE = range(3)
METRIC_IDS = {"sqeuclidean": SQEUCLIDEAN, "euclidean": EUCLIDEAN, "cosine": COSINE}

# ``xx + yy - 2 xy`` is used while it keeps this fraction of ``xx + yy``, so it loses at most four bits.
MIN_REMAINING_FRACTION = 1 / 16
UNDERFLOW_ERROR = 1e-250  # bounds the absolute error from squares and products that underflow
NEEDS_MERGE = -1.0  # in place of a distance that its dot product cannot give accurately
_END_COLUMN = 2**31


class SparseRows(NamedTuple):
    values: Array
    columns: Array  # int32, ascending within each row
    starts: Array  # int64: the offset of each row, and the end of the last
    squares: Array  # float64: each row's squared norm


@portable
def get_entry_range(starts: Array, i: int) -> tuple[int, int]:
    return starts[np.uint64(i)], starts[np.uint64(i + 1)]


@portable
def get_value(X: SparseRows, entry: int) -> float:
    return np.float64(X.values[np.uint64(entry)])


@portable
def get_column(X: SparseRows, entry: int) -> int:
    return np.int64(X.columns[np.uint64(entry)])  # type: ignore[return-value]


@portable
def compute_row_square(i: int, X: SparseRows) -> None:
    """One work item: set ``X.squares[i]``."""
    start, stop = get_entry_range(X.starts, i)
    total = 0.0
    for entry in range(start, stop):
        total += multiply_unfused(get_value(X, entry), get_value(X, entry))
    X.squares[i] = total


@portable
def compute_merged_distance(X: SparseRows, i: int, Y: SparseRows, j: int, metric_id: int) -> float:
    """Return the exact Euclidean or squared Euclidean distance."""
    a, a_stop = get_entry_range(X.starts, i)
    b, b_stop = get_entry_range(Y.starts, j)
    total = 0.0
    while (a < a_stop) | (b < b_stop):
        x_column, y_column, x, y = _END_COLUMN, _END_COLUMN, 0.0, 0.0
        if a < a_stop:
            x_column, x = get_column(X, a), get_value(X, a)
        if b < b_stop:
            y_column, y = get_column(Y, b), get_value(Y, b)
        has_x, has_y = x_column <= y_column, y_column <= x_column
        total = add_exact_square(total, select(has_x, x, 0.0), select(has_y, y, 0.0), 2.0)
        a, b = select(has_x, a + 1, a), select(has_y, b + 1, b)
    return math.sqrt(total) if metric_id == EUCLIDEAN else total


@portable
def merge_pair(
    pair: int, X: SparseRows, x_rows: Array, Y: SparseRows, y_rows: Array, metric_id: int, out: Array
) -> None:
    """One work item: set ``out[pair]`` to the exact distance of that pair of `x_rows` and `y_rows`."""
    out[pair] = compute_merged_distance(X, x_rows[pair], Y, y_rows[pair], metric_id)


@portable
def compute_dense_dot(X: SparseRows, i: int, centers: Array, j: int) -> float:
    start, stop = get_entry_range(X.starts, i)
    total = 0.0
    for entry in range(start, stop):
        center_value = np.float64(centers[np.uint64(j), np.uint64(get_column(X, entry))])
        total += multiply_unfused(get_value(X, entry), center_value)
    return total


@portable
def convert_dot_to_cosine(dot: float, xx: float, yy: float) -> float:
    """Return the exact cosine distance. A zero row is at distance 1 from every row but a zero row."""
    return select(xx * yy > 0.0, compute_cosine_from_dot(dot, xx * yy), select(xx == yy, 0.0, 1.0))


@portable
def convert_dot_to_square(dot: float, xx: float, yy: float) -> float:
    """Return the squared Euclidean distance, or NEEDS_MERGE after cancellation or underflow."""
    square = (xx + yy) - 2.0 * dot
    is_accurate = square > (xx + yy) * MIN_REMAINING_FRACTION + UNDERFLOW_ERROR
    return select(is_accurate, square, NEEDS_MERGE)


@portable
def compute_center_distance(
    i: int, X: SparseRows, centers: Array, squares: Array, labels: Array, metric_id: int, out: Array
) -> None:
    """One work item: set ``out[i]`` to row `i`'s distance to its dense center, or to NEEDS_MERGE."""
    j = np.int64(labels[i])
    dot = compute_dense_dot(X, i, centers, j)  # type: ignore[arg-type]
    if metric_id == COSINE:
        out[i] = convert_dot_to_cosine(dot, X.squares[i], squares[j])
    else:
        square = convert_dot_to_square(dot, X.squares[i], squares[j])
        out[i] = math.sqrt(square) if (metric_id == EUCLIDEAN) & (square > 0.0) else square
