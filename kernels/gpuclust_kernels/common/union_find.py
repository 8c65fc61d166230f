"""Lock-free union-find with path splitting, in one int32 array of parents (Anderson and Woll, 1991).

A parent's index never exceeds its child's, so every loop here ends, and a set's root is its lowest member.
Only a root is ever linked, by compare-and-swap. Every other write replaces a parent by one of its ancestors,
so a lost write or a stale read only lengthens a path.
"""

import numpy as np

from gpuclust_kernels.runtime.primitives import Array, compare_and_swap
from gpuclust_kernels.runtime.registry import portable


@portable
def find_root(parent: Array, member: int) -> int:
    """Read-only, so that it can run concurrently with threads that point members at their roots."""
    i = np.int64(member)
    while parent[np.uint64(i)] != i:
        i = np.int64(parent[np.uint64(i)])
    return int(i)


@portable
def _find_and_split(parent: Array, member: int) -> int:
    """Return the root, and point each member of the path at its grandparent."""
    i, parent_index = int(member), int(parent[np.uint64(member)])
    while parent_index != i:
        grandparent = int(parent[np.uint64(parent_index)])
        if grandparent != parent_index:
            parent[np.uint64(i)] = grandparent
        i, parent_index = parent_index, grandparent
    return i


@portable
def union_sets(parent: Array, a: int, b: int) -> int:
    """Join the sets of `a` and `b`, and return their root at the time of the union."""
    low, high = _find_and_split(parent, a), _find_and_split(parent, b)
    while low != high:
        low, high = min(low, high), max(low, high)
        observed = compare_and_swap(parent, high, high, low)
        # Continue from the value that the swap read, which is current.
        high = low if observed == high else _find_and_split(parent, observed)
    return low


@portable
def atomic_min(array: Array, i: int, value: int) -> None:
    """Set ``array[i]`` to at most `value`. The common case of no change needs only a read."""
    current = int(array[np.uint64(i)])
    while value < current:
        observed = compare_and_swap(array, i, current, value)
        current = int(value) if observed == current else observed


@portable
def reduce_set_minimum(i: int, parent: Array, values: Array, minima: Array) -> None:
    """Point member `i` at its root, and reduce ``values[i]`` into the root's entry of `minima`."""
    root = find_root(parent, i)
    parent[i] = root
    atomic_min(minima, root, int(values[i]))
