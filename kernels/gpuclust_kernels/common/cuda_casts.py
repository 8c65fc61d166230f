"""Casts that keep float32 subnormals, which CuPy's kernels flush to zero."""

from typing import Any

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import device_function
from gpuclust_kernels.runtime.cuda.launcher import for_each
from gpuclust_kernels.runtime.primitives import Array


@device_function
def _cast_value(index: int, values: Array, out: Array) -> None:
    out[np.uint64(index)] = values[np.uint64(index)]


def cast_floats(values: Array, dtype: Any) -> Array:
    """A C-ordered copy of `values` in `dtype`, rounded to nearest."""
    import cupy

    out = cupy.empty(values.shape, dtype)
    for_each(_cast_value, values.size, values.ravel(), out.ravel())
    return out
