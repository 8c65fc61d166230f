"""Histograms that store only their occupied cells."""

from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from gpuclust._backends.base import Backend
from gpuclust._backends.data import EUCLIDEAN, Array
from gpuclust._backends.first_use import ReferenceCost, estimate_pass_cost
from gpuclust._cluster.clique.dispatch import make_grid
from gpuclust._cluster.clique.edges import compute_equal_edges
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._utils.arrays import as_float_array, is_on_device, to_backend, to_host, to_output_array
from gpuclust._utils.validation import MAX_ABS_VALUE, check_rows, offset_row_errors

MAX_ITEMS = 2**26  # intervals in all columns; each has an edge, two edge distances and a count
VALUE_SECONDS = 1e-9  # what binning a value takes on the CPU
ROW_STATE_BYTES = 40  # keys and their sorted copies, or labels
REFERENCE_PASSES = 100  # of distances, that take as long as the reference's sort of the rows


def check_intervals(n_intervals: object, n_features: int) -> int:
    count = int(check_scalar(n_intervals, "n_intervals", Integral, min_val=1))
    if count * n_features > MAX_ITEMS:
        raise ValueError(
            f"n_intervals={count:,} in {n_features:,} columns is more than the {MAX_ITEMS:,} intervals "
            "that a grid can have in all. Lower n_intervals."
        )
    return count


def estimate_grid_resources(
    n_features: int, n_intervals: int, products_per_value: float = 0, reference: ReferenceCost | None = None
) -> ResourceEstimate:
    """The time and memory of binning `n_features` columns."""
    bin_bytes = 2 * n_features * np.min_scalar_type(n_intervals).itemsize
    return ResourceEstimate(
        "A grid",
        products_per_value,
        0,
        bin_bytes + ROW_STATE_BYTES,
        row_seconds=n_features * VALUE_SECONDS,
        reference=reference,
    )


def find_checked_ranges(backend: Backend, values: Array, columns: np.ndarray | None = None) -> np.ndarray:
    """Each column's (min, max). Raise for an invalid value, naming it by its index in `columns`."""
    n_features, ranges = values.shape[1], make_grid(backend, values).find_ranges()
    if (is_invalid := ~(abs(ranges) <= MAX_ABS_VALUE).all(axis=1)).any():
        row = int((~(abs(values[:, int(is_invalid.argmax())].astype(np.float64)) <= MAX_ABS_VALUE)).argmax())
        input_columns = np.arange(n_features) if columns is None else columns
        invalid_row = np.zeros((1, input_columns.max() + 1))
        invalid_row[0, input_columns] = to_host(values[row])
        with offset_row_errors(row):
            check_rows(backend, invalid_row, EUCLIDEAN, "X")
    return ranges


def _check_dimensions(dimensions: Any, n_features: int) -> np.ndarray:
    columns = np.atleast_1d(dimensions)
    if columns.ndim != 1 or columns.dtype.kind not in "iu" or not columns.size:
        raise ValueError(f"dimensions must be a non-empty list of column indices; got {dimensions!r}.")
    if not -n_features <= int(columns.min()) <= int(columns.max()) < n_features:
        raise ValueError(f"dimensions must be among the {n_features} columns of X; got {dimensions!r}.")
    return columns.astype(np.int64) % n_features


def _check_bounds(bounds: Any, n_features: int) -> np.ndarray:
    try:
        pairs = np.asarray(to_host(bounds) if is_on_device(bounds) else bounds, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be pairs of numbers; got {bounds!r}.") from None
    if pairs.shape not in [(2,), (n_features, 2)]:
        raise ValueError(
            f"bounds must be one (low, high) pair, or one for each of the {n_features} dimensions; "
            f"got shape {pairs.shape}."
        )
    pairs = np.broadcast_to(pairs, (n_features, 2))
    if (is_invalid := ~((abs(pairs) <= MAX_ABS_VALUE).all(axis=1) & (pairs[:, 0] <= pairs[:, 1]))).any():
        raise ValueError(
            f"bounds must have low <= high, both within ±{MAX_ABS_VALUE:g}; "
            f"got {pairs[is_invalid][0].tolist()}."
        )
    return pairs


def grid_histogram(
    X: Any, n_intervals: int, dimensions: Any = None, bounds: Any = None, *, backend: str | None = None
) -> tuple[Array, Array, Array]:
    """Count the rows of `X` in the cells of a regular grid, in any number of dimensions.

    Each column's range is cut into equal half-open intervals, with the maximum in the last. The edges and
    counts are those of `numpy.histogramdd` for float64 input, but only occupied cells are stored.

    Parameters
    ----------
    X : array of shape (n, d)
    n_intervals : int
    dimensions : sequence of k ints, optional
        The columns to use. Defaults to all.
    bounds : array of shape (k, 2) or (2,), optional
        The (low, high) of each dimension, or of all, so that chunks of a table can share one grid. Rows
        outside are not counted. Defaults to each column's range. An empty range is widened by 0.5 each way.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Returns
    -------
    cells : int32 array of shape (m, k)
        The intervals of each occupied cell, in lexicographic order.
    counts : int64 array of shape (m,)
    edges : float64 array of shape (k, n_intervals + 1)

    Examples
    --------
    >>> cells, counts, edges = grid_histogram([[0, 0], [1, 5], [4, 40]], 2)
    >>> cells.tolist(), counts.tolist(), edges.tolist()
    ([[0, 0], [1, 1]], [2, 1], [[0.0, 2.0, 4.0], [0.0, 20.0, 40.0]])
    """
    X, columns = as_float_array(X, "X"), None
    on_device = is_on_device(X)
    if dimensions is not None:
        columns = _check_dimensions(dimensions, X.shape[1])
        X = X.take(to_output_array(columns, on_device), axis=1)
    n_intervals = check_intervals(n_intervals, X.shape[1])
    bounds = None if bounds is None else _check_bounds(bounds, X.shape[1])
    reference = estimate_pass_cost("grid histogram", X, EUCLIDEAN, REFERENCE_PASSES)
    resources = estimate_grid_resources(X.shape[1], n_intervals, reference=reference)
    selected_backend = select_backend_checked(X, backend, resources)
    values = to_backend(selected_backend, X)
    get_ranges = cache(lambda: find_checked_ranges(selected_backend, values, columns))
    edges = compute_equal_edges(get_ranges() if bounds is None else bounds, n_intervals)
    cells, counts = make_grid(selected_backend, values).count_cells(edges, validate=get_ranges)
    return (
        to_output_array(cells, on_device),
        to_output_array(counts, on_device),
        to_output_array(edges, on_device),
    )
