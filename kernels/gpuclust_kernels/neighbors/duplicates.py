"""Groups equal rows, and turns a query's nearest groups into its nearest rows."""

import numpy as np

from gpuclust_kernels.neighbors.knn import Heaps, is_before, offer_pair, sort_heap
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


@portable
def flag_group_start(position: int, X: Array, order: Array, is_start: Array) -> None:
    """Set `is_start[position]` to whether the row at that position of `order` differs from the one before."""
    row, previous = np.uint64(order[position]), np.uint64(order[max(position - 1, 0)])
    differs = position == 0
    for column in range(X.shape[1]):
        differs |= X[row, np.uint64(column)] != X[previous, np.uint64(column)]
    is_start[position] = differs


@portable
def expand_groups(
    query: int, nearest_groups: tuple[Array, Array], starts: Array, members: Array, heaps: Heaps
) -> None:
    """Fill and sort one query's heap. Group `g` has the ascending rows ``members[starts[g]:starts[g + 1]]``.

    `nearest_groups` holds the indices and the distances of each query's nearest groups.
    """
    group_indices, distances = nearest_groups
    for slot in range(distances.shape[1]):
        group, distance = group_indices[query, slot], distances[query, slot]
        for position in range(starts[group], starts[group + 1]):
            if not is_before(distance, members[position], heaps.distances[query, 0], heaps.indices[query, 0]):
                break
            offer_pair(heaps, query, heaps.distances.shape[1], distance, members[position])
    sort_heap(query, heaps)
