"""The nearest center of each row."""

from typing import Any

import numpy as np

from gpuclust._backends.data import Array, Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import estimate_pass_cost
from gpuclust._distances.api import check_precomputed, compute_chunk_size, iterate_row_blocks
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._nearest_center.dispatch import make_center_search, try_assign_fused
from gpuclust._utils.arrays import (
    as_float_array,
    as_numeric_array,
    get_float_dtype,
    is_on_device,
    to_output_array,
)
from gpuclust._utils.gower import encode_operands
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.validation import (
    check_memory,
    check_metric,
    check_rows,
    check_same_n_features,
    offset_row_errors,
)


def assign_to_centers(
    X: Array,
    centers: Array,
    metric: Metric,
    backend: str | None,
    on_device: bool,
    output_metric: Metric | None,
    dtype: Any = None,
) -> tuple[Array, Array]:
    """Return each row's nearest center, and its distance in `output_metric` unless that is None."""
    reference = estimate_pass_cost("nearest center", X, metric, len(centers) + 1)
    selected = choose_backend(
        backend,
        DispatchCost(on_device, X.size * len(centers), X.nbytes, 2 * centers.nbytes, reference=reference),
    )
    check_memory(2 * centers.nbytes, selected.get_free_bytes(), "Holding the centers", "Use another backend.")
    center_rows = check_rows(selected, centers, metric, "centers")
    xp = selected.xp if on_device else np
    labels, distances = xp.empty(len(X), np.int32), xp.empty(len(X) if output_metric else 0, dtype)
    can_fuse = not on_device and output_metric in (None, metric)
    for row_slice, values in iterate_row_blocks(selected, X, compute_chunk_size(selected, X, centers.nbytes)):
        if can_fuse and try_assign_fused(
            selected, values, center_rows, metric, labels[row_slice], distances[row_slice]
        ):
            continue
        with offset_row_errors(row_slice.start):
            rows = check_rows(selected, values, metric, "X")
        chunk_labels = make_center_search(selected, rows, center_rows, metric, repeated=False).assign(
            center_rows.values
        )
        labels[row_slice] = to_output_array(chunk_labels, xp is not np)
        if output_metric:
            chunk_distances = compute_center_distances(
                selected, rows, center_rows.values, chunk_labels, output_metric, exact=False
            )
            with np.errstate(over="ignore"):  # a distance beyond float32 is infinite there
                distances[row_slice] = to_output_array(
                    selected.cast(chunk_distances, distances.dtype), xp is not np
                )
    return to_output_array(labels, on_device), to_output_array(distances, on_device)


def nearest_centers(
    X: Any, centers: Any, metric: str = "euclidean", *, p: float | None = None, backend: str | None = None
) -> tuple[Array, Array]:
    """The nearest of `centers` to each row of `X`, found without a distance matrix.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        With ``metric="precomputed"``, the (n, k) distances to the centers, which may then be None.
    centers : array of shape (k, d)
    metric, p, backend
        As for `pairwise_distances`.

    Returns
    -------
    labels : int32 array of shape (n,)
        The argmin of the float64 distances, with ties going to the lowest index.
    distances : array of shape (n,)
        In the type and to the accuracy of `pairwise_distances`.

    Examples
    --------
    >>> nearest_centers([[1], [9], [5]], [[0], [10]])
    (array([0, 1, 0], dtype=int32), array([1., 1., 5.]))
    """
    checked_metric = check_metric(metric, p)
    X, centers = encode_operands(X, centers, checked_metric, "centers")
    X = as_numeric_array(convert_sparse(X, "X", checked_metric), "X")
    if checked_metric.name == "precomputed":
        selected, values = check_precomputed(as_float_array(X, "X"), centers, "centers", backend)
        labels = values.argmin(axis=1).astype(np.int32)
        distances = selected.cast(values.min(axis=1), get_float_dtype(X))
        return to_output_array(labels, is_on_device(X)), to_output_array(distances, is_on_device(X))
    centers = as_float_array(centers, "centers")
    check_same_n_features(X, centers, "centers")
    on_device = is_on_device(X) or is_on_device(centers)
    dtype = np.result_type(get_float_dtype(X), centers.dtype)
    return assign_to_centers(X, centers, checked_metric, backend, on_device, checked_metric, dtype)
