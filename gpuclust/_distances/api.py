"""Distance matrices: in memory, streamed through a GPU, or in row blocks."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import estimate_pass_cost
from gpuclust._backends.host_memory import get_available_host_bytes
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._backends.transfers import download_array, iter_device_chunks
from gpuclust._distances.dispatch import fill_distances
from gpuclust._utils.arrays import (
    as_float_array,
    convert_into,
    get_float_dtype,
    is_contiguous_float,
    is_on_device,
    to_host,
    to_output_array,
)
from gpuclust._utils.gower import encode_operands
from gpuclust._utils.sparse import convert_sparse, count_rows
from gpuclust._utils.validation import (
    check_memory,
    check_metric,
    check_rows,
    check_same_n_features,
    offset_row_errors,
    warn_if_distance_matrix,
)

ROW_STATE_BYTES = 48  # search state per row, besides the row and its preprocessed copy
# A row block's size limits: bytes, and a divisor of free memory.
MAX_BLOCK_BYTES, MIN_BLOCKS_IN_MEMORY = 2**27, 8


def iterate_row_blocks(backend: Backend, array: Array, size: int) -> Iterator[tuple[slice, Array]]:
    """Yield (slice, float rows) of `array`. Chunks that need conversion reuse one buffer."""
    if isinstance(array, CsrMatrix):
        for start in range(0, len(array), size):
            row_slice = slice(start, start + size)
            yield row_slice, array if size >= len(array) else array.take(row_slice)
        return
    buffer = None if is_contiguous_float(array) else np.empty(array[:size].shape, get_float_dtype(array))
    chunks = iter_device_chunks(backend.xp if buffer is None else np, array, size)
    for start, chunk in zip(range(0, len(array), size), chunks, strict=True):
        row_slice = slice(start, start + size)
        yield row_slice, chunk if buffer is None else convert_into(chunk, buffer[: len(chunk)])


def _iter_checked_chunks(
    backend: Backend, array: Array, metric: Metric, name: str, size: int
) -> Iterator[tuple[slice, Rows]]:
    for row_slice, values in iterate_row_blocks(backend, array, size):
        with offset_row_errors(row_slice.start):
            rows = check_rows(backend, values, metric, name)
        yield row_slice, rows


def _get_row_bytes(X: Array, itemsize: int) -> int:
    return (X.nbytes // len(X) if isinstance(X, CsrMatrix) else X.shape[1] * itemsize) + ROW_STATE_BYTES


def compute_chunk_size(backend: Backend, X: Array, shared_bytes: int) -> int:
    if isinstance(X, CsrMatrix) and X.xp is backend.xp:  # the kernels make no copy of it
        return len(X)
    return max(1, backend.get_chunk_bytes(shared_bytes) // _get_row_bytes(X, get_float_dtype(X).itemsize))


def _stream_distances(
    backend: Backend, X: np.ndarray, Y: np.ndarray, metric: Metric, out: np.ndarray
) -> None:
    """Fill the host matrix `out` from blocks that fit on the GPU. If `Y` is `X`, they are square."""
    budget, row_bytes = backend.get_chunk_bytes(0), max(_get_row_bytes(side, out.itemsize) for side in (X, Y))
    block_columns = max(1, min(math.isqrt(budget // out.itemsize), budget // row_bytes))
    max_rows = max(1, budget // max(row_bytes, min(block_columns, len(Y)) * out.itemsize))
    block_rows, y_name = (block_columns, "X") if Y is X else (max_rows, "Y")
    for row_slice, rows in _iter_checked_chunks(backend, X, metric, "X", block_rows):
        for column_slice, others in _iter_checked_chunks(backend, Y, metric, y_name, block_columns):
            block = backend.xp.empty((len(rows), len(others)), out.dtype)
            fill_distances(backend, rows, others, metric, block)
            download_array(backend.xp, block, out[row_slice, column_slice])


def check_precomputed(X: Array, others: Any, name: str, backend: str | None) -> tuple[Backend, Array]:
    if others is not None and (row_count := count_rows(others)) != X.shape[1]:
        raise ValueError(
            f"Precomputed X needs a column for each of the {row_count} rows of {name}; it has {X.shape[1]}."
        )
    metric = Metric("precomputed")
    reference = estimate_pass_cost("validation", X, metric, X.shape[1])
    selected = choose_backend(backend, DispatchCost(is_on_device(X), 0, X.nbytes, reference=reference))
    return selected, check_rows(selected, X, metric, "X").values


def _select_backend(
    X: Array, Y: Array, metric: Metric, backend: str | None, on_device: bool, transfer_bytes: int
) -> Backend:
    reference = estimate_pass_cost("distance matrix", X, metric, len(Y))
    return choose_backend(
        backend, DispatchCost(on_device, X.size * len(Y), transfer_bytes, reference=reference)
    )


def compute_distance_matrix(
    X: Array, Y: Array, metric: Metric, backend: str | None, on_device: bool, is_whole: bool = True
) -> Array:
    """`pairwise_distances` for `X` from `as_numeric_array` and `Y` from `as_float_array`.

    `is_whole` is False if `X` is one row block of a larger matrix.
    """
    shape, dtype = (len(X), len(Y)), np.result_type(get_float_dtype(X), Y.dtype)
    size = math.prod(shape) * dtype.itemsize
    selected = _select_backend(X, Y, metric, backend, on_device, size + X.nbytes + Y.nbytes)
    is_streamed = selected.xp is not np and not on_device
    hint = "Pass a memory map as out, or use pairwise_distances_chunked or nearest_centers."
    free_bytes = get_available_host_bytes() if is_streamed else selected.get_free_bytes()
    check_memory(size, free_bytes, f"A {shape[0]:,} x {shape[1]:,} matrix", hint)
    if is_streamed:
        _stream_distances(selected, X, Y, metric, out := np.empty(shape, dtype))
        return out
    others, out = check_rows(selected, Y, metric, "X" if Y is X else "Y"), selected.xp.empty(shape, dtype)
    chunks = _iter_checked_chunks(selected, X, metric, "X", compute_chunk_size(selected, X, Y.nbytes))
    for row_slice, rows in [(slice(None), others)] if Y is X else chunks:
        fill_distances(selected, rows, others, metric, out[row_slice], is_whole)
    return to_output_array(out, on_device)


def check_operands(X: Any, Y: Any, metric: Metric, backend: str | None) -> tuple[Array, Array]:
    """Return `X` and `Y` as validated float arrays. For "precomputed", they are `X` and its transpose."""
    X, Y = encode_operands(X, Y, metric)
    is_symmetric, X = Y is None or Y is X, as_float_array(convert_sparse(X, "X", metric), "X")
    if metric.name == "precomputed":
        check_precomputed(X, X if is_symmetric else Y, "X" if is_symmetric else "Y", backend)
        return X, X.T
    Y = X if is_symmetric else as_float_array(convert_sparse(Y, "Y", metric), "Y")
    check_same_n_features(X, Y, "Y")
    if is_symmetric:
        warn_if_distance_matrix(X, "Pass metric='precomputed' if it holds distances.")
    return X, Y


def iter_matrix_blocks(
    X: Array, Y: Array, metric: Metric, backend: str | None, size: int | None = None
) -> Iterator[tuple[int, Array]]:
    """Validate all rows, then yield (first row, row block of the matrix) in blocks of about `size` bytes."""
    size = size or min(MAX_BLOCK_BYTES, get_available_host_bytes() // MIN_BLOCKS_IN_MEMORY)
    block_rows = max(1, size // (len(Y) * max(X.itemsize, Y.itemsize)))
    on_device = is_on_device(X) or is_on_device(Y)
    take_rows = X.take if isinstance(X, CsrMatrix) else X.__getitem__
    blocks = ((first, take_rows(slice(first, first + block_rows))) for first in range(0, len(X), block_rows))
    if metric.name == "precomputed":
        return blocks
    selected = _select_backend(X, Y, metric, backend, on_device, len(X) * len(Y) * X.itemsize)
    for array, name in [(X, "X")] if Y is X else [(X, "X"), (Y, "Y")]:
        deque(_iter_checked_chunks(selected, array, metric, name, compute_chunk_size(selected, array, 0)), 0)
    args = Y, metric, selected.name, on_device
    return ((first, compute_distance_matrix(rows, *args, is_whole=False)) for first, rows in blocks)


def _fill_output(out: np.ndarray, X: Array, Y: Array, metric: Metric, backend: str | None) -> np.ndarray:
    shape, dtype = (len(X), len(Y)), np.result_type(X.dtype, Y.dtype)
    if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (shape, dtype) or not out.flags.writeable:
        raise ValueError(f"out must be a writable NumPy array or memory map of {dtype}, of shape {shape}.")
    inputs = (array.data if isinstance(array, CsrMatrix) else array for array in (X, Y))
    if any(not is_on_device(array) and np.may_share_memory(out, array) for array in inputs):
        raise ValueError("out shares memory with X or Y, so writing the result would overwrite the input.")
    for first, block in iter_matrix_blocks(X, Y, metric, backend):
        out[first : first + len(block)] = to_host(block)
    return out


def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: str = "euclidean",
    *,
    p: float | None = None,
    backend: str | None = None,
    out: np.ndarray | None = None,
) -> Array:
    """The distance from every row of `X` to every row of `Y`.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
    Y : array or sparse matrix of shape (m, d), optional
        Defaults to `X`, and the result is then exactly symmetric.
    metric : str, default="euclidean"
        euclidean, sqeuclidean, manhattan, chebyshev, minkowski, cosine, correlation, hamming, haversine
        (latitude and longitude in radians), or one of SciPy's aliases. precomputed checks and returns `X`.
        gower takes data frames of numeric, boolean, categorical and missing values, and returns float64.
    p : float, optional
        The order of minkowski, at least 1. Defaults to 2.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".
    out : NumPy array or memory map of shape (n, m), optional
        Of the result's type. It is filled in blocks of rows, so it can be larger than memory.

    Returns
    -------
    array of shape (n, m)
        float32 if the input is, else float64; CuPy if the input is on a GPU, else NumPy. Accurate to
        1e-5 or 1e-12 relative (absolute, for cosine and correlation). Equal rows give exactly 0.

    Examples
    --------
    >>> pairwise_distances([[0, 0], [3, 4]])
    array([[0., 5.],
           [5., 0.]])
    """
    checked_metric = check_metric(metric, p)
    X, Y = check_operands(X, Y, checked_metric, backend)
    if out is not None:
        return _fill_output(out, X, Y, checked_metric, backend)
    if checked_metric.name == "precomputed":
        return X
    return compute_distance_matrix(X, Y, checked_metric, backend, is_on_device(X) or is_on_device(Y))
