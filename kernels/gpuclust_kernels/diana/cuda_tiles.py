"""DIANA's distances on the panel tile: stored for a batch of moves, or reduced to per-row statistics."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import get_range_mask
from gpuclust_kernels.diana.batches import POOL_COUNT, MoveBatch
from gpuclust_kernels.diana.distances import (
    ACCUMULATORS,
    compute_leaf_distances,
    count_accumulated_dims,
    finalize_distances,
)
from gpuclust_kernels.diana.moves import accumulate_stats, needs_stats, store_stats
from gpuclust_kernels.diana.state import DianaState, count_leaves
from gpuclust_kernels.distances.cuda_panel_tile import launch_tile_items, make_panel_tile, plan_segments
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.launcher import empty_aligned
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, load_lanes, store_lanes
from gpuclust_kernels.runtime.primitives import Array

N_STATS_FIELDS = 3  # CLUSTER_SUM, CLUSTER_MIN and MAX_BOUND


class DistanceTile(NamedTuple):
    """``fill(state, first_leaf, run_start, out)`` is `PanelTile.accumulate` with finalized distances."""

    fill: Callable[..., None]
    leaf_count: int
    run_length: int


class StatsTask(NamedTuple):
    start: int
    stop: int
    with_sums: bool
    segment_count: int
    length: int  # of a segment. The first begins at the cluster's first leaf
    partials: Array  # flat (leaves, segment_count, N_STATS_FIELDS, LANES)


@device_function
def _fill_one_leaf(state: DianaState, leaf: int, position: int, pair_distances: Array) -> None:
    pair_distances[0, 0] = compute_leaf_distances(state, position, leaf, ALL_LANES)


@cache
def _make_distance_tile(metric: int) -> DistanceTile:
    if metric not in ACCUMULATORS:  # the math library or the precomputed matrix limits these metrics
        return DistanceTile(_fill_one_leaf, 1, 1)
    accumulate_tile, leaf_count, run_length, _ = make_panel_tile(ACCUMULATORS[metric], np.float64)

    @device_function
    def fill_distances(state: DianaState, first_leaf: int, run_start: int, pair_distances: Array) -> None:
        panels, n_dims = state.packed_rows.panels, state.points.shape[1]
        accumulate_tile(
            panels,
            first_leaf,
            panels,
            run_start,
            n_dims,
            count_accumulated_dims(state),
            state.p,
            pair_distances,
        )
        for leaf in experimental.unroll(range(leaf_count)):
            for i in experimental.unroll(range(run_length)):
                pair_distances[leaf, i] = finalize_distances(
                    state, pair_distances[leaf, i], run_start + i, first_leaf + leaf
                )

    return DistanceTile(fill_distances, leaf_count, run_length)


def _get_distance_tile(state: DianaState) -> DistanceTile:
    return _make_distance_tile(len(state.metric) - 1)


@cache
def _make_store_item(tile: DistanceTile) -> Callable[..., None]:
    fill, leaf_count, run_length = tile

    @device_function
    def store_distances(
        item: int,
        state: DianaState,
        batch: MoveBatch,
        leaves: tuple[int, int],
        start: int,
        run_count: int,
        count_entry: int,
    ) -> None:
        """One item is `leaf_count` leaves against one run."""
        pair_distances = cuda.local.array((leaf_count, run_length), np.float64)
        first_leaf, first = item // run_count * leaf_count, item % run_count * run_length
        if batch.progress[POOL_COUNT] == 0 or first >= batch.progress[count_entry]:
            return
        fill(state, leaves[0] + first_leaf, start + first, pair_distances)
        pitch = run_count * run_length
        for leaf in experimental.unroll(range(leaf_count)):
            if first_leaf + leaf < leaves[1] - leaves[0]:
                offset = ((first_leaf + leaf) * pitch + first) * LANES
                for i in experimental.unroll(range(run_length)):
                    store_lanes(batch.distances, offset + i * LANES, pair_distances[leaf, i])

    return store_distances


def store_distances(
    state: DianaState, batch: MoveBatch, leaves: tuple[int, int], start: int, capacity: int, count_entry: int
) -> None:
    """Fill `MoveBatch.distances`, as (leaves, capacity, LANES), for the positions from `start`.

    The number of those positions is ``batch.progress[count_entry]``. Nothing is done unless the batch is new.
    """
    tile = _get_distance_tile(state)
    run_count = capacity // tile.run_length
    item_count = -(-(leaves[1] - leaves[0]) // tile.leaf_count) * run_count
    launch_tile_items(_make_store_item(tile), item_count, state, batch, leaves, start, run_count, count_entry)


@cache
def _make_stats_item(tile: DistanceTile) -> Callable[..., None]:
    fill, leaf_count, run_length = tile

    @device_function
    def accumulate_segment(item: int, state: DianaState, task: StatsTask) -> None:
        """One item is `leaf_count` leaves against one segment."""
        pair_distances = cuda.local.array((leaf_count, run_length), np.float64)
        fields = cuda.local.array((leaf_count, N_STATS_FIELDS), np.float64)
        group, segment = item // task.segment_count, item % task.segment_count
        first_leaf, is_needed = (task.start >> 5) + group * leaf_count, False
        for leaf in experimental.unroll(range(leaf_count)):
            is_needed |= needs_stats(state, first_leaf + leaf, task.start, task.stop, task.with_sums)
            fields[leaf, 0], fields[leaf, 1], fields[leaf, 2] = 0.0, math.inf, 0.0
        if not is_needed:
            return
        first = (task.start & -LANES) + segment * task.length
        stop = min(first + task.length, task.stop)
        run_start = first if task.with_sums else max(first, first_leaf * LANES)
        while run_start < stop:
            fill(state, first_leaf, run_start, pair_distances)
            for i in experimental.unroll(range(run_length)):
                if (task.start <= run_start + i) & (run_start + i < stop):
                    for leaf in experimental.unroll(range(leaf_count)):
                        total, nearest, max_bound = fields[leaf, 0], fields[leaf, 1], fields[leaf, 2]
                        fields[leaf, 0], fields[leaf, 1], fields[leaf, 2] = accumulate_stats(
                            pair_distances[leaf, i],
                            run_start + i,
                            first_leaf + leaf,
                            total,
                            nearest,
                            max_bound,
                        )
            run_start += run_length
        for leaf in experimental.unroll(range(leaf_count)):
            offset = ((group * leaf_count + leaf) * task.segment_count + segment) * N_STATS_FIELDS
            for field in experimental.unroll(range(N_STATS_FIELDS)):
                store_lanes(task.partials, (offset + field) * LANES, fields[leaf, field])

    return accumulate_segment


@device_function
def _merge_stats(item: int, state: DianaState, task: StatsTask) -> None:
    leaf, total, nearest, max_bound = (task.start >> 5) + item, 0.0, math.inf, 0.0
    if needs_stats(state, leaf, task.start, task.stop, task.with_sums):
        for segment in range(task.segment_count):
            offset = (item * task.segment_count + segment) * N_STATS_FIELDS * LANES
            total += load_lanes(task.partials, offset)
            nearest = min(nearest, load_lanes(task.partials, offset + LANES))
            max_bound = max(max_bound, load_lanes(task.partials, offset + 2 * LANES))
        store_stats(
            state,
            leaf,
            get_range_mask(leaf, task.start, task.stop),
            task.with_sums,
            total,
            nearest,
            max_bound,
        )


def compute_stats_by_tile(state: DianaState, start: int, stop: int, with_sums: bool) -> None:
    """Do what `compute_leaf_stats` does for each leaf that `needs_stats`, summing by segment."""
    tile, leaf_count = _get_distance_tile(state), count_leaves(stop) - (start >> 5)
    group_count = -(-leaf_count // tile.leaf_count)
    segment_count, length = plan_segments(group_count, leaf_count * LANES)
    size = group_count * tile.leaf_count * segment_count * N_STATS_FIELDS * LANES
    task = StatsTask(start, stop, with_sums, segment_count, length, empty_aligned(size, np.dtype(np.float64)))
    launch_tile_items(_make_stats_item(tile), group_count * segment_count, state, task)
    for_each_leaf(_merge_stats, leaf_count, 0, state, task)
