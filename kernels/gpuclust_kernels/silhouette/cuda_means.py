"""CUDA's side of `gpuclust_kernels.silhouette.means`: the panel tile with sums by cluster fused in.

The positions are cut into segments of equal length, whatever the clusters' sizes, so that the warps have
equal work. A segment completes the clusters that it contains. A second kernel adds up, in order, the partial
sums of the clusters that cross segments.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import PackedRows
from gpuclust_kernels.distances.cuda_panel_tile import (
    PanelTile,
    launch_tile_items,
    make_panel_tile,
    plan_segments,
)
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.launcher import empty_aligned
from gpuclust_kernels.runtime.lanes import LANES, load_lanes, store_lanes
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.silhouette.means import MeanDistances, add_cluster, store_means

(  # The fields of `Segments.partials`.
    HEAD,  # the sum of distances up to the first end of a cluster; unset if no cluster ends in the segment
    TAIL,  # the sum of distances after the last end of a cluster
    OWN,  # the two means, from the clusters between those ends; OTHER is -inf after a score that overflowed
    OTHER,
    FIELD_COUNT,
) = range(5)


class Segments(NamedTuple):
    segment_count: int
    length: int
    row_count: int
    starts: Array  # as in `MeanDistances`
    partials: Array  # float64, flat (leaves, segment_count, FIELD_COUNT, LANES)


@device_function
def _find_cluster(starts: Array, position: int) -> int:
    """The cluster that contains `position`, by binary search."""
    low, high = 0, starts.shape[0] - 1
    while high - low > 1:
        middle = (low + high) >> 1
        is_later = starts[np.uint64(middle)] <= position
        low, high = select(is_later, middle, low), select(is_later, high, middle)
    return low


@device_function
def _get_offset(segments: Segments, leaf: int, segment: int, field: int) -> int:
    return ((leaf * segments.segment_count + segment) * FIELD_COUNT + field) * LANES


@cache
def _make_segment_item(metric_ops: MetricOps, tile: PanelTile) -> Callable[..., None]:
    finalize, (accumulate_tile, leaf_count, run_length, dtype) = metric_ops.finalize, tile

    @device_function
    def end_cluster(segments: Segments, leaf: int, segment: int, cluster: int, total: float) -> None:
        start, stop = segments.starts[np.uint64(cluster)], segments.starts[np.uint64(cluster + 1)]
        offset, partials = _get_offset(segments, leaf, segment, 0), segments.partials
        if start <= segment * segments.length:
            store_lanes(partials, offset + HEAD * LANES, total)
        else:
            own = load_lanes(partials, offset + OWN * LANES)
            other = load_lanes(partials, offset + OTHER * LANES)
            own, other = add_cluster(total, leaf, start, stop, own, other)
            store_lanes(partials, offset + OWN * LANES, own)
            store_lanes(partials, offset + OTHER * LANES, other)

    @device_function
    def sum_segment(
        item: int, panels: Array, n_dims: int, p: float, max_score: float, segments: Segments
    ) -> None:
        """One item is `leaf_count` leaves against one segment."""
        scores = cuda.local.array((leaf_count, run_length), dtype)
        totals = cuda.local.array(leaf_count, np.float64)
        first_leaf, segment = item // segments.segment_count * leaf_count, item % segments.segment_count
        position = segment * segments.length
        stop = min(position + segments.length, segments.row_count)
        cluster = _find_cluster(segments.starts, position)
        for leaf in experimental.unroll(range(leaf_count)):
            totals[leaf] = 0.0
            store_lanes(segments.partials, _get_offset(segments, first_leaf + leaf, segment, OWN), 0.0)
            store_lanes(segments.partials, _get_offset(segments, first_leaf + leaf, segment, OTHER), math.inf)
        for run_start in range(position, stop, run_length):
            accumulate_tile(panels, first_leaf, panels, run_start, n_dims, n_dims, p, scores)
            for leaf in experimental.unroll(range(leaf_count)):
                max_seen = dtype(0)
                for i in experimental.unroll(range(run_length)):
                    max_seen = max(max_seen, scores[leaf, i])
                    scores[leaf, i] = finalize(scores[leaf, i], p)
                if max_seen > max_score:
                    offset = _get_offset(segments, first_leaf + leaf, segment, OTHER)
                    store_lanes(segments.partials, offset, -math.inf)
            while position < min(run_start + run_length, stop):  # each iteration ends the run or a cluster
                cluster_stop = segments.starts[np.uint64(cluster + 1)]
                piece_stop = min(cluster_stop, run_start + run_length)
                mask = np.int32((1 << (piece_stop - run_start)) - (1 << (position - run_start)))
                for leaf in experimental.unroll(range(leaf_count)):
                    part = dtype(0)
                    for i in experimental.unroll(range(run_length)):
                        if mask & np.int32(1 << i) != 0:
                            part += scores[leaf, i]
                    totals[leaf] += np.float64(part)
                if piece_stop == cluster_stop:
                    for leaf in experimental.unroll(range(leaf_count)):
                        end_cluster(segments, first_leaf + leaf, segment, cluster, totals[leaf])
                        totals[leaf] = 0.0
                    cluster += 1
                position = piece_stop
        for leaf in experimental.unroll(range(leaf_count)):
            store_lanes(
                segments.partials, _get_offset(segments, first_leaf + leaf, segment, TAIL), totals[leaf]
            )

    return sum_segment


@device_function
def _merge_segments(leaf: int, segments: Segments, min_mean: float, means: MeanDistances) -> None:
    own, other, total = 0.0, math.inf, 0.0
    for segment in range(segments.segment_count):
        offset, partials = _get_offset(segments, leaf, segment, 0), segments.partials
        cluster = _find_cluster(means.starts, segment * segments.length)
        start, stop = means.starts[np.uint64(cluster)], means.starts[np.uint64(cluster + 1)]
        if stop <= (segment + 1) * segments.length:
            total += load_lanes(partials, offset + HEAD * LANES)
            own, other = add_cluster(total, leaf, start, stop, own, other)
            total = 0.0
        total += load_lanes(partials, offset + TAIL * LANES)
        own = max(own, load_lanes(partials, offset + OWN * LANES))
        other = min(other, load_lanes(partials, offset + OTHER * LANES))
    store_means(means, leaf, own, other, min_mean, other < 0)


def fill_cluster_means(
    metric_ops: MetricOps,
    rows: PackedRows,
    row_count: int,
    p: float,
    accurate_range: tuple[float, float],
    means: MeanDistances,
) -> None:
    """Fill `means`. `accurate_range` is the minimum accurate mean and the maximum accurate score."""
    tile = make_panel_tile(metric_ops.accumulate, rows.panels.dtype.type)
    leaf_count = len(rows.members) // LANES
    group_count, n_dims = -(-leaf_count // tile.leaf_count), len(rows.panels) // len(rows.members)
    segment_count, length = plan_segments(group_count, row_count)
    size = group_count * tile.leaf_count * segment_count * FIELD_COUNT * LANES
    segments = Segments(
        segment_count, length, row_count, means.starts, empty_aligned(size, np.dtype(np.float64))
    )
    min_mean, max_score = accurate_range
    item = _make_segment_item(metric_ops, tile)
    launch_tile_items(
        item, group_count * segment_count, rows.panels, n_dims, p, tile.dtype(max_score), segments
    )
    for_each_leaf(_merge_segments, leaf_count, 0, segments, min_mean, means)
