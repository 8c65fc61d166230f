"""CuPy compiles its kernels with `-ftz=true`: they read and write float32 subnormals as zeros.

That holds for arithmetic, comparisons, reductions and casts. A copy to the same dtype keeps the bits.
"""

import numpy as np

# These move values without computing on them. Sorting is Thrust's, which is compiled without the flag.
_COPYING_NAMES = """
    ascontiguousarray asfortranarray asarray astype atleast_1d atleast_2d broadcast_to column_stack
    concatenate copy expand_dims fill fill_diagonal flatten flip full full_like hstack lexsort ones_like ravel
    repeat reshape sort squeeze stack swapaxes take take_along_axis tile transpose vstack where zeros_like
"""
COPYING_FUNCTIONS = frozenset(_COPYING_NAMES.split())
_MIN_NORMAL = np.finfo(np.float32).tiny


def _is_float32(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype == np.float32


def _find_subnormals(values):
    return (np.abs(values) < _MIN_NORMAL) & (values != 0)


def flush_subnormals(value):
    """`value`, or a copy in which float32 subnormals are zeros of the same sign."""
    if isinstance(value, tuple | list):
        return type(value)(map(flush_subnormals, value))
    if _is_float32(value) and (subnormal := _find_subnormals(value)).any():
        return np.where(subnormal, np.copysign(np.float32(0), value), value)
    return value


def cast_flushing(value, dtype):
    """`value` as a CuPy kernel stores it to an array of `dtype`."""
    if not isinstance(value, np.ndarray) or value.dtype == dtype:
        return value
    with np.errstate(all="ignore"):
        return flush_subnormals(flush_subnormals(value).astype(dtype))


def _flush_in_place(value):
    if isinstance(value, np.ndarray) and (flushed := flush_subnormals(value)) is not value:
        value[...] = flushed
        return value
    return flush_subnormals(value)


def _find_float_dtypes(values):
    for value in values:
        if isinstance(value, tuple | list):
            yield from _find_float_dtypes(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            yield value.dtype


def call_flushing(function, args, kwargs):
    """``function(*args, **kwargs)`` on NumPy arrays, with the subnormals that CuPy would flush."""
    name = function.__name__
    if name == "copyto":
        return function(args[0], cast_flushing(args[1], args[0].dtype), *args[2:], **kwargs)
    if name == "view" or name in COPYING_FUNCTIONS:
        result = function(*args, **kwargs)
        if name in ("view", "lexsort") or result is None or set(_find_float_dtypes(args)) <= {result.dtype}:
            return result
    if name == "at" or (name.startswith("i") and hasattr(np.ndarray, f"__{name}__") and name != "invert"):
        result = function(_flush_in_place(args[0]), *flush_subnormals(args[1:]))
    else:
        result = function(*flush_subnormals(args), **kwargs)
    return _flush_in_place(result)
