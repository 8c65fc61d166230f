"""Each row's mean distance to the rest of its own cluster, and to the nearest other cluster.

These are a(i) and b(i) of Rousseeuw, "Silhouettes" (1987). Rows are ordered by cluster, so a sum is complete
when its cluster ends and need not be stored. Each target's `fill_cluster_means` uses its own tile.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, is_in_mask, store_lanes
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable


class MeanDistances(NamedTuple):
    starts: Array  # int64: the position of each cluster's first row, and the end of the last
    own: Array  # by position; negative until it is known
    other: Array


@portable
def add_cluster(
    total: Lanes, leaf: int, start: int, stop: int, own: Lanes, other: Lanes
) -> tuple[Lanes, Lanes]:
    """Update a leaf's two means with `total`, its sums of distances to the cluster from `start` to `stop`."""
    inside = is_in_mask(get_range_mask(leaf, start, stop))
    size = select(
        inside, broadcast(np.float64(max(stop - start - 1, 1))), broadcast(np.float64(stop - start))
    )
    mean = total / size
    return select(inside, mean, own), select(inside, other, min(other, mean))


@portable
def store_means(
    means: MeanDistances, leaf: int, own: Lanes, other: Lanes, min_mean: float, overflowed: Lanes
) -> None:
    """Leave unknown a row whose means are both below `min_mean`, or that has a score that `overflowed`."""
    is_unknown = (max(own, other) < min_mean) | overflowed
    store_lanes(means.own, leaf * LANES, select(is_unknown, broadcast(np.float64(-1)), own))
    store_lanes(means.other, leaf * LANES, other)


@cache
def make_exact_means_kernel(exact_distance: Callable[..., float]) -> Callable[..., None]:
    @portable
    def compute_row_means(position: int, X: Array, order: Array, p: float, means: MeanDistances) -> None:
        """One item computes the means of one position from exact distances, unless they are known."""
        if means.own[position] >= 0:
            return
        row, other = np.int64(order[position]), math.inf
        for cluster in range(means.starts.shape[0] - 1):
            start, stop, total = means.starts[cluster], means.starts[cluster + 1], 0.0
            for other_position in range(start, stop):
                if other_position != position:
                    total += exact_distance(X, row, X, np.int64(order[np.uint64(other_position)]), p)
            if start <= position and position < stop:
                means.own[position] = total / max(stop - start - 1, 1)
            else:
                other = min(other, total / (stop - start))
        means.other[position] = other

    return compute_row_means
