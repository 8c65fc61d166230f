"""Converts input to NumPy or CuPy arrays, and moves arrays between the caller and a backend."""

import sys
from typing import Any, cast

import numpy as np
from sklearn.utils import check_array

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._backends.transfers import download_array
from gpuclust._utils.column_types import check_column_types
from gpuclust._utils.foreign_arrays import convert_tensor, import_to_cupy
from gpuclust._utils.sparse import as_csr_matrix, densify_matrix, is_device_sparse, is_sparse

_DLPACK_CUDA = (2, 13)  # device and managed memory
CONVERSION_NS = 0.7  # for each value
CONVERSION_BLOCK_SIZE = 2**17  # values, so that a block which is being transposed stays in cache
MIN_CONVERSION_ROWS = 16  # and takes whole cache lines of each column
MIN_VALUES_FOR_IMPORT = 2**25  # NumPy converts fewer in less time than importing the kernels takes
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_on_device(array: object) -> bool:
    if isinstance(array, np.ndarray):
        return False
    if isinstance(array, CsrMatrix):
        return array.xp is not np
    if is_device_sparse(array):
        return True
    if hasattr(type(array), "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_CUDA  # type: ignore[attr-defined]
    return hasattr(type(array), "to_cupy") or hasattr(array, "__cuda_array_interface__")


def is_dask(array: object) -> bool:
    return type(array).__module__.startswith("dask")


def get_float_dtype(array: Array) -> np.dtype[Any]:
    """float32 for float32 and for float16, which it holds exactly. float64 for every other dtype."""
    return _FLOAT32 if array.dtype == _FLOAT32 or array.dtype == np.float16 else _FLOAT64


def as_numeric_or_dask(X: Any) -> Any:
    """`as_numeric_array`, or a Dask collection as it is."""
    return X if is_dask(X) else as_numeric_array(X, "X")


def as_float_array(array: Any, name: str, ndim: int = 2) -> Array:
    """A C-ordered float32 or float64 array, CuPy's if `array` is on a GPU. Copies only if necessary."""
    array = as_numeric_array(array, name, ndim)
    return (
        array
        if is_contiguous_float(array)
        else convert_into(array, np.empty(array.shape, get_float_dtype(array)))
    )


def is_contiguous_float(array: Array) -> bool:
    """Whether an array from `as_numeric_array` needs no conversion."""
    if isinstance(array, CsrMatrix):
        return True
    return array.dtype == get_float_dtype(array) and array.flags.c_contiguous


def convert_into(array: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy `array` to the C-ordered floats `out`, on all threads if it is large, and return `out`."""
    if array.size <= (CONVERSION_BLOCK_SIZE if "numba" in sys.modules else MIN_VALUES_FOR_IMPORT):
        out[:] = array
        return out
    from gpuclust_kernels.common.cpu_transpose import can_transpose, transpose_into
    from gpuclust_kernels.runtime.cpu import threads

    if can_transpose(array):
        transpose_into(array, out)
        return out
    n_features = array[0].size
    step = (
        len(array)
        if array.flags.c_contiguous
        else max(MIN_CONVERSION_ROWS, CONVERSION_BLOCK_SIZE // n_features)
    )

    def convert_range(start: int, stop: int) -> None:
        for first_row in range(start, stop, step):
            out[first_row : min(first_row + step, stop)] = array[first_row : min(first_row + step, stop)]

    threads.run_parallel(convert_range, len(array), n_features * CONVERSION_NS)
    return out


def is_pandas_frame(array: object) -> bool:
    return type(array).__name__ == "DataFrame" and type(array).__module__.startswith("pandas")


def try_convert_frame(frame: Any, kinds: str) -> np.ndarray | None:
    """Return a pandas `frame` as an array, or None unless each column has a NumPy dtype of these `kinds`."""
    dtypes = set(frame.dtypes.to_numpy())
    is_numeric = dtypes and all(isinstance(dtype, np.dtype) and dtype.kind in kinds for dtype in dtypes)
    return frame.to_numpy(np.result_type(*dtypes)) if is_numeric else None


def as_numeric_array(array: Any, name: str, ndim: int = 2) -> Array:
    """Like `as_float_array`, but a host array keeps its dtype and order, to be converted in chunks.

    A `CsrMatrix` from `convert_sparse` stays as it is. Any other sparse matrix becomes dense, if that fits.
    """
    if isinstance(array, CsrMatrix):
        return cast(Array, array)
    if is_pandas_frame(array):
        if (values := try_convert_frame(array, "fiub")) is not None:  # scikit-learn is slow to check columns
            array = values
    elif type(array) is not np.ndarray or array.dtype.kind not in "fiub":
        if ndim == 2 and is_sparse(array):
            return densify_matrix(as_csr_matrix(array, name), name)
        array = convert_tensor(array)
    if (
        type(array) in (np.ndarray, np.memmap)
        and array.dtype.kind in "fiub"
        and array.ndim == ndim
        and array.size
    ):
        return np.asarray(array)
    if is_dask(array):
        raise TypeError(
            f"{name} is a Dask collection, and this call needs all rows in memory. KMeans, DBSCAN, "
            "CLIQUE, BIRCH and CLARANS take one, unless it holds distances. Use CLARANS for PAM, and BIRCH "
            "for AGNES or DIANA, or pass a computed sample."
        )
    if is_on_device(array):
        import cupy

        array = import_to_cupy(array)
        if array.ndim != ndim or array.size == 0 or array.dtype.kind not in "fiub":
            raise ValueError(
                f"{name} must be a non-empty {ndim}-D array of real numbers; got {array.dtype} {array.shape}."
            )
        return cupy.ascontiguousarray(array, get_float_dtype(array))
    check_column_types(array, name)
    if np.ma.is_masked(array):
        raise ValueError(f"{name} has masked values. Fill them or drop their rows.")
    try:
        array = check_array(
            array,
            dtype=[np.float64, np.float32, np.float16],
            ensure_all_finite=False,
            ensure_2d=ndim == 2,
            input_name=name,
        )
    except ValueError as error:
        raise ValueError(f"{name} is not valid: {error}") from None
    if array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D; got shape {array.shape}.")
    return array


def to_host(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, CsrMatrix):
        return array.map_arrays(to_host)
    import cupy

    return download_array(cupy, import_to_cupy(array))


def to_backend(backend: Backend, array: Array) -> Array:
    if isinstance(array, CsrMatrix):
        return array.map_arrays(lambda part: to_backend(backend, part))
    return backend.to_device(to_host(array) if backend.xp is np else array)


def to_output_array(array: Array, on_device: bool) -> Array:
    """NumPy in gives NumPy out, and a device array gives CuPy. A `CsrMatrix` gives their sparse types."""
    if isinstance(array, CsrMatrix):
        return array.map_arrays(lambda part: to_output_array(part, on_device)).to_library_matrix()
    if not on_device:
        return to_host(array)
    import cupy

    return cupy.asarray(array)
