"""The CPU's side of `gpuclust_kernels.silhouette.means`: one work item for each leaf."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.common.packed_rows import PackedRows, get_range_mask
from gpuclust_kernels.distances.cpu_leaf_tile import make_leaf_tile
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.cpu.lanes import for_each_leaf
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast
from gpuclust_kernels.runtime.primitives import as_double
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.silhouette.means import MeanDistances, add_cluster, store_means


@cache
def _make_item(metric_ops: MetricOps, tile: LeafTile) -> Callable[..., None]:
    finalize, (score_leaf, height, dtype) = metric_ops.finalize, tile

    @portable
    def sum_distances(
        leaf: int, rows: PackedRows, n_dims: int, p: float, start: int, stop: int
    ) -> tuple[Lanes, Lanes]:
        """The sum of the distances to a run of positions, and the largest score among them."""
        total, max_seen, size = broadcast(np.float64(0)), broadcast(dtype(0)), n_dims * LANES
        for other in range(start >> 5, (stop + LANES - 1) >> 5):
            partial, remaining = broadcast(dtype(0)), get_range_mask(other, start, stop)
            while remaining != 0:
                _, scores = score_leaf(
                    rows.panels, other * size, remaining, rows.panels, leaf * size, n_dims, p, dtype(math.inf)
                )
                for r in range(height):
                    if remaining != 0:
                        partial, max_seen = partial + finalize(scores[r], p), max(max_seen, scores[r])
                    remaining &= remaining - 1
            total = total + as_double(partial)
        return total, max_seen

    @portable
    def compute_leaf_means(
        leaf: int,
        rows: PackedRows,
        n_dims: int,
        p: float,
        min_mean: float,
        max_score: float,
        means: MeanDistances,
    ) -> None:
        own, other, max_seen = broadcast(np.float64(0)), broadcast(np.float64(math.inf)), broadcast(dtype(0))
        for cluster in range(means.starts.shape[0] - 1):
            start, stop = means.starts[cluster], means.starts[cluster + 1]
            total, largest = sum_distances(leaf, rows, n_dims, p, start, stop)
            own, other = add_cluster(total, leaf, start, stop, own, other)
            max_seen = max(max_seen, largest)
        store_means(means, leaf, own, other, min_mean, as_double(max_seen) > max_score)

    return compute_leaf_means


def fill_cluster_means(
    metric_ops: MetricOps,
    rows: PackedRows,
    row_count: int,
    p: float,
    accurate_range: tuple[float, float],
    means: MeanDistances,
) -> None:
    """Fill `means`. `accurate_range` is the minimum accurate mean and the maximum accurate score."""
    n_dims = len(rows.panels) // len(rows.members)
    item = _make_item(metric_ops, make_leaf_tile(metric_ops.accumulate, rows.panels.dtype.type, n_dims))
    for_each_leaf(
        item,
        len(rows.members) // LANES,
        row_count * (n_dims + 4) / 4,
        rows,
        n_dims,
        p,
        *accurate_range,
        means,
    )
