"""The lengths of the edges of a connectivity graph."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


@cache
def make_edge_length_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    @portable
    def compute_edge_length(edge: int, X: Array, edges: Array, p: float, lengths: Array) -> None:
        """One item is a row of `edges`, an int32 array of shape (n_edges, 2) that indexes `X`."""
        lengths[edge] = exact_distance(X, np.int64(edges[edge, 0]), X, np.int64(edges[edge, 1]), p)

    return compute_edge_length
