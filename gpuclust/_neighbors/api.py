"""Neighbor counts, nearest neighbors and the k-dist graph."""

import math
import sys
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.utils import check_scalar

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._backends.dispatch import DispatchCost
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._execution.backend_selection import select_backend_for_job
from gpuclust._neighbors.dispatch import find_k_nearest, find_kth_distances, make_neighborhoods
from gpuclust._neighbors.precomputed import find_precomputed_kth, find_precomputed_nearest
from gpuclust._neighbors.protocol import NO_LABEL
from gpuclust._utils.arrays import as_float_array, is_on_device, to_output_array
from gpuclust._utils.gower import encode_input, encode_operands
from gpuclust._utils.precomputed import check_square_distances, compute_zero_tolerance
from gpuclust._utils.sparse import convert_sparse, count_rows, is_sparse
from gpuclust._utils.validation import (
    check_memory,
    check_metric,
    check_radius,
    check_rows,
    check_same_n_features,
    warn_if_distance_matrix,
)

MAX_ROWS = NO_LABEL - 64  # positions are int32, and the last leaf is padded
ROW_STATE_BYTES = 48
MAX_ROW_COPIES = 3  # preprocessed, reordered, and packed in the leaves
TREE_VALUE_SECONDS = 4.5e-8  # CPU time for each input value, if the BVH prunes well
MAX_FEATURES_FOR_PRUNING = 8
NEIGHBOR_BYTES = 16  # an int64 index and a float64 distance


class NeighborInput(NamedTuple):
    """Validated rows or precomputed distances, on their backend."""

    backend: Backend
    data: Rows | PrecomputedDistances
    shape: tuple[int, int]
    on_device: bool


def check_eps(eps: object, metric: Metric) -> float:
    radius = check_radius(eps, metric, "eps")
    # A precomputed distance of infinity means unreachable, even at eps=inf.
    return min(radius, sys.float_info.max) if metric.name == "precomputed" else radius


def estimate_search_cost(n_features: int, n_others: int) -> tuple[float, float]:
    """For ``backend="auto"``: return the products for each value, and the CPU seconds for each row."""
    return (0, TREE_VALUE_SECONDS * n_features) if n_features <= MAX_FEATURES_FOR_PRUNING else (n_others, 0)


class SearchJob(NamedTuple):
    """What follows the validation of the input, for "auto"."""

    name: str
    reference_passes: float  # over all pairs of rows, one row at a time


SINGLE_SEARCH = SearchJob("neighbor search", 3)  # one pass, and sorting its distances


def _select_backend(
    X: Any,
    input_bytes: int,
    metric: Metric,
    backend_name: str | None,
    n_others: int,
    Y: Array | None = None,
    result_bytes: int = 0,
    job: SearchJob = SINGLE_SEARCH,
) -> Backend:
    """`Y` holds the `n_others` rows if they are a second input. `result_bytes` counts a large result."""
    n_rows, n_features = X.shape
    if max(n_rows, n_others) > MAX_ROWS:
        subject = f"X has {n_rows:,}" if n_rows >= n_others else f"Y has {n_others:,}"
        raise ValueError(f"{subject} rows, and neighbor searches take at most {MAX_ROWS:,}.")
    is_precomputed, on_device = metric.name == "precomputed", is_on_device(X)
    state_bytes, upload_bytes = n_rows * ROW_STATE_BYTES + result_bytes, 0 if on_device else input_bytes
    if Y is not None:
        state_bytes, input_bytes = state_bytes + n_others * ROW_STATE_BYTES, input_bytes + Y.nbytes
        upload_bytes += 0 if is_on_device(Y) else Y.nbytes
        on_device |= is_on_device(Y)
    state_bytes += 0 if is_precomputed else MAX_ROW_COPIES * input_bytes
    products_per_value, row_seconds = (0, 0) if is_precomputed else estimate_search_cost(n_features, n_others)
    device_bytes = state_bytes + upload_bytes
    n_steps = float(job.reference_passes * n_rows)
    cost = DispatchCost(
        on_device,
        float(X.size) * products_per_value,
        input_bytes,
        device_bytes,
        cpu_seconds=n_rows * row_seconds,
        reference=estimate_reference_cost(job.name, X, metric, n_steps * n_others, n_steps),
    )
    hint = "Use fewer rows, or a backend with more memory."
    return select_backend_for_job(backend_name, cost, state_bytes, "A neighbor search", hint)


def _check_sparse_input(X: Any, metric: Metric, backend_name: str | None, job: SearchJob) -> NeighborInput:
    X = scipy.sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    X.check_format(full_check=True)
    values = X.data if X.dtype == np.float32 else X.data.astype(np.float64, copy=False)
    if not X.shape[0]:
        raise ValueError("X has no rows.")
    if (invalid_mask := ~(values >= -compute_zero_tolerance(float(values.max(initial=0))))).any():
        entry = invalid_mask.argmax()
        row = X.indptr.searchsorted(entry, side="right") - 1
        raise ValueError(
            f"X contains {values[entry]} in row {row}, column {X.indices[entry]}. "
            "Distances cannot be negative or NaN."
        )
    values = values.clip(0) if values.min(initial=0) < 0 else values
    backend = _select_backend(X, values.nbytes + X.indices.nbytes, metric, backend_name, X.shape[1], job=job)
    return NeighborInput(
        backend,
        PrecomputedDistances(*map(backend.to_device, (values, X.indptr.astype(np.int64), X.indices))),
        X.shape,
        False,
    )


def check_input(
    X: Any,
    metric: Metric,
    backend_name: str | None,
    n_others: int | None = None,
    job: SearchJob = SINGLE_SEARCH,
) -> NeighborInput:
    """Validate `X` for a search among its own rows or, if `n_others` is set, among that many others."""
    is_precomputed = metric.name == "precomputed"
    if is_precomputed and is_sparse(X):
        on_device = is_on_device(X)
        checked = _check_sparse_input(X.get() if on_device else X, metric, backend_name, job)
        checked = checked._replace(on_device=on_device)
    else:
        X = as_float_array(convert_sparse(X, "X", metric), "X")
        backend = _select_backend(
            X, X.nbytes, metric, backend_name, len(X) if n_others is None else n_others, job=job
        )
        data: Rows | PrecomputedDistances = check_rows(backend, X, metric, "X", allow_infinity=is_precomputed)
        if is_precomputed:
            if n_others is None:
                check_square_distances(data.values)
            data = PrecomputedDistances.from_dense(backend.xp, data.values)
        elif n_others is None:
            warn_if_distance_matrix(X, "Pass metric='precomputed' if it holds distances.")
        checked = NeighborInput(backend, data, X.shape, is_on_device(X))
    if is_precomputed and n_others is None and checked.shape[0] != checked.shape[1]:
        raise ValueError(f"Precomputed X must be square; got shape {checked.shape}.")
    return checked


def compute_kth_distances(checked: NeighborInput, metric: Metric, k: int) -> Array:
    backend, data, _, _ = checked
    return (
        find_kth_distances(backend, data, metric, k)
        if isinstance(data, Rows)
        else find_precomputed_kth(backend, data, k)
    )


def count_neighbors(
    X: Any, eps: float, metric: str = "euclidean", *, p: float | None = None, backend: str | None = None
) -> Array:
    """How many rows lie within `eps` of each row, itself included.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        With ``metric="precomputed"``, an (n, n) array or sparse matrix of distances.
    eps : float
        A row at exactly this float64 distance counts.
    metric, p, backend
        As for `pairwise_distances`.

    Returns
    -------
    int64 array of shape (n,)

    Examples
    --------
    >>> count_neighbors([[0, 0], [3, 4], [6, 8]], eps=5)
    array([2, 3, 2])
    """
    checked_metric = check_metric(metric, p)
    eps = check_eps(eps, checked_metric)
    checked = check_input(encode_input(X, checked_metric).rows, checked_metric, backend)
    graph = make_neighborhoods(checked.backend, checked.data, checked_metric, eps)
    counts = checked.backend.scatter_to_rows(
        graph.order, graph.sum_neighbor_weights(None, math.inf), np.int64
    )
    return to_output_array(counts, checked.on_device)


def k_distances(
    X: Any, k: int, metric: str = "euclidean", *, p: float | None = None, backend: str | None = None
) -> Array:
    """The distance from each row to its k-th nearest row. The row itself is the first, as in `min_samples`.

    Sorted, they are the k-dist graph. With its own value as `eps` and `k` as `min_samples`, a row is core.

    Parameters
    ----------
    X, metric, p, backend
        As for `count_neighbors`.
    k : int
        From 1 to the number of rows.

    Returns
    -------
    float64 array of shape (n,)
        Exact distances, in the order of the rows.

    Examples
    --------
    >>> k_distances([[0], [1], [5]], k=2)
    array([1., 1., 4.])
    """
    checked_metric = check_metric(metric, p)
    checked = check_input(encode_input(X, checked_metric).rows, checked_metric, backend)
    check_scalar(k, "k", Integral, min_val=1, max_val=checked.shape[0])
    return to_output_array(compute_kth_distances(checked, checked_metric, int(k)), checked.on_device)


def _check_k(k: int, n_rows: int, name: str) -> None:
    if k > n_rows:
        raise ValueError(f"k={k} exceeds the number of rows of {name}, {n_rows}.")


def _search_precomputed(
    X: Any, k: int, Y: Any, metric: Metric, backend_name: str | None
) -> tuple[Array, Array]:
    backend, precomputed, shape, on_device = check_input(
        X, metric, backend_name, None if Y is None else count_rows(Y)
    )
    if Y is not None and count_rows(Y) != shape[1]:
        raise ValueError(
            f"Precomputed X needs a column for each of the {count_rows(Y)} rows of Y; it has {shape[1]}."
        )
    _check_k(k, shape[1], "X" if Y is None else "Y")
    check_memory(
        shape[0] * k * NEIGHBOR_BYTES, backend.get_free_bytes(), f"The result for k={k}", "Use a smaller k."
    )
    assert isinstance(precomputed, PrecomputedDistances)
    indices, distances = find_precomputed_nearest(backend, precomputed, k, has_diagonal=Y is None)
    return to_output_array(indices, on_device), to_output_array(distances, on_device)


def nearest_neighbors(
    X: Any,
    k: int,
    Y: Any = None,
    metric: str = "euclidean",
    *,
    p: float | None = None,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """The exact `k` nearest rows of `Y` to each row of `X`, nearest first. Ties go to the lowest index.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        With ``metric="precomputed"``, an (n, m) array or sparse matrix of distances to the rows of `Y`.
    k : int
        From 1 to the number of rows of `Y`.
    Y : array or sparse matrix of shape (m, d), optional
        Defaults to `X`. Each row is then its own neighbor at distance 0, after any equal rows of lower index.
    metric, p, backend
        As for `pairwise_distances`.

    Returns
    -------
    indices : int64 array of shape (n, k)
        Rows of `Y`. A sparse row that stores too few distances is padded with -1.
    distances : float64 array of shape (n, k)
        Exact distances, and infinity where the index is -1.

    Examples
    --------
    >>> indices, distances = nearest_neighbors([[0], [4]], k=2, Y=[[1], [5], [3]])
    >>> indices
    array([[0, 2],
           [1, 2]])
    >>> distances
    array([[1., 3.],
           [1., 1.]])
    """
    checked_metric, k = check_metric(metric, p), int(check_scalar(k, "k", Integral, min_val=1))
    X, Y = encode_operands(X, None if Y is X else Y, checked_metric)
    if checked_metric.name == "precomputed":
        return _search_precomputed(X, k, Y, checked_metric, backend)
    X = as_float_array(convert_sparse(X, "X", checked_metric), "X")
    if Y is None:
        warn_if_distance_matrix(X, "Pass metric='precomputed' if it holds distances.")
    else:
        Y = as_float_array(convert_sparse(Y, "Y", checked_metric), "Y")
        check_same_n_features(X, Y, "Y")
    n_rows, on_device = len(X if Y is None else Y), is_on_device(X) or is_on_device(Y)
    _check_k(k, n_rows, "X" if Y is None else "Y")
    selected_backend = _select_backend(
        X, X.nbytes, checked_metric, backend, n_rows, Y, len(X) * k * NEIGHBOR_BYTES
    )
    queries = check_rows(selected_backend, X, checked_metric, "X")
    rows = queries if Y is None else check_rows(selected_backend, Y, checked_metric, "Y")
    indices, distances = find_k_nearest(selected_backend, queries, rows, checked_metric, k)
    return to_output_array(indices, on_device), to_output_array(distances, on_device)
