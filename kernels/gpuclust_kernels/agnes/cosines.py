"""Converts a matrix of dot products to exact cosine distances."""

import numpy as np

from gpuclust_kernels.distances.exact import compute_cosine_from_dot
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


@portable
def convert_dot_products(i: int, matrix: Array, squares: Array) -> None:
    """One item converts row `i` of the square `matrix` in place. `squares` holds the squared norms."""
    row, square = matrix[i], squares[i]
    for j in range(len(row)):
        row[np.uint64(j)] = compute_cosine_from_dot(row[np.uint64(j)], square * squares[np.uint64(j)])
