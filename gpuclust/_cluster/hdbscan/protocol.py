"""The backend primitives of HDBSCAN.

A tree is an int64 array of parents. Each parent has a higher index than its children, and a root is its own.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuclust._backends.data import Array


class Neighbors(NamedTuple):
    """Each row's nearest rows, in ascending order of distance. Both arrays have shape (n_rows, k)."""

    indices: Array
    distances: Array


class Edges(NamedTuple):
    firsts: Array  # int32 rows
    seconds: Array
    lengths: Array


class ReachabilityGraph(Protocol):
    """The complete graph of some rows, with edges of length ``max(distance, core_i, core_j)``."""

    order: Array  # int32: the row at each position
    X: Any  # the `Rows` by position, or the `PrecomputedDistances`

    def build_forest(self, core_distances: Array, neighbors: Neighbors | None) -> tuple[Edges, Array]:
        """Return any minimum spanning forest of the finite edges, and one row of each of its trees.

        The arguments are by position, and the results by row. `neighbors` is None for precomputed distances.
        """


class TreePasses(Protocol):
    """Each method may overwrite its last array. All but `find_roots` take host arrays."""

    def find_roots(self, parents: Array) -> Array:
        """Return the root of each node of a forest."""

    def propagate_maximum(self, parents: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return each node's maximum of the int64 `values` over itself and its ancestors."""

    def reduce_subtrees(self, parents: np.ndarray, values: np.ndarray, operation: np.ufunc) -> np.ndarray:
        """Reduce the float64 `values` over each subtree of a tree, by `numpy.add` or `numpy.minimum`."""

    def compare_stabilities(self, parents: np.ndarray, stabilities: np.ndarray, factor: float) -> np.ndarray:
        """Return whether `factor` times each stability reaches every sum over disjoint descendants."""
