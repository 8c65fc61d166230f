"""Gather and scatter, one entry or row for each work item. Unlike NumPy's, they run on every thread."""

import numpy as np

from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


@portable
def gather_value(i: int, values: Array, index: Array, out: Array) -> None:
    out[np.uint64(i)] = values[np.uint64(index[np.uint64(i)])]


@portable
def gather_row(i: int, values: Array, index: Array, out: Array) -> None:
    for column in range(values.shape[1]):
        out[np.uint64(i), np.uint64(column)] = values[np.uint64(index[np.uint64(i)]), np.uint64(column)]


@portable
def scatter_value(i: int, values: Array, index: Array, out: Array) -> None:
    out[np.uint64(index[np.uint64(i)])] = values[np.uint64(i)]


@portable
def write_index(i: int, out: Array) -> None:
    out[np.uint64(i)] = i
