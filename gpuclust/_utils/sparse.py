"""Converts SciPy's and CuPy's sparse matrices: to `CsrMatrix` where a job takes it, and else to dense."""

from typing import Any

import numpy as np
import scipy.sparse

from gpuclust._backends.data import Array, Metric
from gpuclust._backends.dispatch import get_cuda_backend
from gpuclust._backends.host_memory import check_memory, get_available_host_bytes
from gpuclust._backends.sparse import CsrMatrix, get_array_module

SPARSE_METRICS = ("euclidean", "sqeuclidean", "cosine")
MAX_SPARSE_COLUMNS = 2**31 - 1
MIN_VALUES_FOR_RANK_SORT = 2**18  # with fewer, loading the kernel takes longer than SciPy's sort
MAX_LENGTH_FOR_RANK_SORT = 500  # of a typical value's row, since that sort is quadratic


def is_device_sparse(array: object) -> bool:
    return type(array).__module__.startswith("cupyx.scipy.sparse")


def is_sparse(array: object) -> bool:
    """Whether `array` is SciPy's or CuPy's sparse matrix."""
    return scipy.sparse.issparse(array) or is_device_sparse(array)


def count_rows(array: Any) -> int:
    return array.shape[0] if is_sparse(array) else len(array)


def _check_structure(matrix: Any, name: str) -> None:
    """Neither library validates the indices of a CSR matrix, and kernels do not check them."""
    columns, starts = matrix.indices, matrix.indptr
    if (starts[1:] < starts[:-1]).any() or int(starts[0]) or int(starts[-1]) > len(columns):
        raise ValueError(f"{name}.indptr must ascend from 0 to the number of stored values.")
    if len(columns) and not 0 <= int(columns.min()) <= int(columns.max()) < matrix.shape[1]:
        raise ValueError(
            f"{name}.indices must be from 0 to {matrix.shape[1] - 1}, for its number of columns."
        )


def _wrap_arrays(matrix: Any) -> CsrMatrix:
    xp, count = get_array_module(matrix.data), int(matrix.indptr[-1])
    return CsrMatrix(
        xp.ascontiguousarray(matrix.data[:count], np.float32 if matrix.dtype == np.float32 else np.float64),
        xp.ascontiguousarray(matrix.indices[:count], np.int32),
        matrix.indptr.astype(np.int64),
        (int(matrix.shape[0]), int(matrix.shape[1])),
    )


def _try_sort_rows(matrix: Any) -> CsrMatrix | None:
    """scikit-learn's vectorizers leave rows unsorted, and SciPy's sort takes as long as ten iterations.

    Return None if `matrix` is on a device, is small, or has long rows or duplicates.
    """
    if is_device_sparse(matrix) or matrix.nnz < MIN_VALUES_FOR_RANK_SORT:
        return None
    if np.square(np.diff(matrix.indptr), dtype=np.float64).sum() > MAX_LENGTH_FOR_RANK_SORT * matrix.nnz:
        return None
    from gpuclust_kernels.sparse.cpu_sort import sort_rows

    result = _wrap_arrays(matrix)
    result.data, result.columns = sort_rows(result.data, result.columns, result.starts)
    return result if result.columns.min() >= 0 else None


def as_csr_matrix(array: Any, name: str) -> CsrMatrix:
    """Convert a sparse matrix of any format, without a copy if it is canonical CSR of floats."""
    if len(array.shape) != 2 or 0 in array.shape or array.dtype.kind not in "fiub":
        raise ValueError(
            f"{name} must be a non-empty 2-D array of real numbers; got sparse {array.dtype} {array.shape}."
        )
    if array.shape[1] > MAX_SPARSE_COLUMNS:
        raise ValueError(f"{name} has {array.shape[1]:,} columns; the limit is {MAX_SPARSE_COLUMNS:,}.")
    matrix = array.tocsr()
    _check_structure(matrix, name)
    if not matrix.has_canonical_format:
        if (sorted_matrix := _try_sort_rows(matrix)) is not None:
            return sorted_matrix
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return _wrap_arrays(matrix)


def densify_matrix(matrix: CsrMatrix, name: str) -> Array:
    """Return `matrix` as a dense array, or raise MemoryError with the bytes that it needs."""
    n_rows, n_features = matrix.shape
    check_memory(
        n_rows * n_features * matrix.itemsize,
        get_available_host_bytes() if matrix.xp is np else get_cuda_backend().get_free_bytes(),
        f"This call takes dense rows, and {name}, a sparse {n_rows:,} x {n_features:,} matrix,",
        "KMeans, MiniBatchKMeans, DBSCAN and HDBSCAN keep X sparse under Euclidean and cosine distances. "
        "Otherwise reduce the columns, as with sklearn.decomposition.TruncatedSVD.",
    )
    return matrix.to_dense()


def reject_sparse_distances(array: Any, name: str, metric: Metric) -> None:
    """A distance that is not stored is unknown, so densifying would make it a wrong 0."""
    if metric.name == "precomputed" and is_sparse(array):
        raise TypeError(
            f"With metric='precomputed', this call needs every distance, so {name} must be dense, not sparse."
        )


def convert_sparse(array: Any, name: str, metric: Metric) -> Any:
    """Return a sparse `array` as a `CsrMatrix` if `metric` has sparse kernels, and any other unchanged."""
    reject_sparse_distances(array, name, metric)
    return as_csr_matrix(array, name) if metric.name in SPARSE_METRICS and is_sparse(array) else array
