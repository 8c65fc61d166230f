"""Lower bounds on the change in cost of every swap, for a leaf of candidates.

Let a row have weight w, distances `nearest` and `second` to its two nearest medoids, and distance d to a
candidate. Its delta is ``w * (min(d, second) - nearest)``. A negative delta is a gain whichever medoid is
replaced. A positive delta is a loss only if the row's own medoid is. So one pass over the rows scores all k
swaps. The change increases with d and `second` and decreases with `nearest`, so directed rounding leaves only
the relative error of the two sums.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import PackedRows, get_panel_offset
from gpuclust_kernels.distances.exact import MAX_POWER_SUM
from gpuclust_kernels.distances.metric_ops import MetricOps, add_power
from gpuclust_kernels.kmedoids.state import MedoidData, NearestMedoids, SwapBatch, SwapConfig
from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    get_thread_mask,
    is_in_mask,
    lane_min,
    load_lanes,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import as_double, fma, select
from gpuclust_kernels.runtime.registry import portable


class BoundFunctions(NamedTuple):
    """Each target's `make_accumulate_kernel` sums `compute_delta` into `SwapBatch.approx_sums`."""

    bound_leaf_distances: Callable[..., Lanes]
    compute_delta: Callable[..., tuple[Lanes, float]]
    reduce_chunks: Callable[..., None]


@portable
def count_chunks(data: MedoidData, chunk_leaves: int) -> int:
    return (data.rows.members.shape[0] // LANES + chunk_leaves - 1) // chunk_leaves


@portable
def get_chunk_leaves(data: MedoidData, chunk_leaves: int, chunk: int) -> tuple[int, int]:
    return chunk * chunk_leaves, min((chunk + 1) * chunk_leaves, data.rows.members.shape[0] // LANES)


@portable
def find_run_start(data: MedoidData, packed_rows: PackedRows, leaf: int) -> int:
    """The first member of a leaf if all of them are consecutive rows, else -1."""
    first = int(packed_rows.members[np.uint64(leaf * LANES)])
    steps = load_lanes(packed_rows.members, leaf * LANES) - load_lanes(data.rows.members, 0)
    return (
        first
        if ballot(steps == first) == ALL_LANES and first >= 0 and first + LANES <= data.X.shape[0]
        else -1
    )


@portable
def load_stored_scores(
    data: MedoidData, row: int, packed_rows: PackedRows, leaf: int, run_start: int
) -> Lanes:
    """The matrix's scores from `row` to a leaf."""
    offset = row * data.X.shape[0]
    if run_start >= 0:
        return load_lanes(data.matrix, offset + run_start)
    scores, lanes = broadcast(data.score_offset), get_thread_mask(ALL_LANES)
    while lanes != 0:
        lane = find_lowest_bit(lanes)
        member = max(int(packed_rows.members[np.uint64(leaf * LANES + lane)]), 0)
        scores = select(is_in_mask(1 << lane), data.matrix[np.uint64(offset + member)], scores)
        lanes &= lanes - 1
    return scores


@cache
def make_bound_functions(metric_ops: MetricOps, dtype: type) -> BoundFunctions:
    accumulate, finalize = metric_ops.accumulate, metric_ops.finalize
    may_overflow, max_value = accumulate is add_power, float(np.finfo(dtype).max)

    @portable
    def bound_distances(data: MedoidData, scores: Lanes) -> Lanes:
        if may_overflow:
            scores = min(scores, dtype(MAX_POWER_SUM))
        return finalize(max(fma(scores, data.scale, -data.score_offset), dtype(0)), data.p)

    @portable
    def bound_leaf_distances(data: MedoidData, row: int, packed_rows: PackedRows, leaf: int) -> Lanes:
        """Return float64 lower bounds on the distances from `row` to a leaf."""
        scores = broadcast(dtype(0))
        if data.matrix.shape[0] > 0:
            scores = load_stored_scores(data, row, packed_rows, leaf, find_run_start(data, packed_rows, leaf))
        else:
            for column in range(data.n_dims):
                values = load_lanes(packed_rows.panels, (leaf * data.n_dims + column) * LANES)
                scores = accumulate(
                    scores, values, data.rows.panels[get_panel_offset(row, column, data.n_dims)], data.p
                )
        return as_double(bound_distances(data, scores))

    @portable
    def compute_delta(
        data: MedoidData, neighbors: NearestMedoids, row: int, scores: Lanes
    ) -> tuple[Lanes, float]:
        """Return lower bounds on a row's unweighted deltas for these `scores`, and its weight."""
        offset = row + 2 * (row & -LANES)
        weight, nearest = neighbors.approx[np.uint64(offset)], neighbors.approx[np.uint64(offset + LANES)]
        return min(
            bound_distances(data, scores), neighbors.approx[np.uint64(offset + 2 * LANES)]
        ) - nearest, weight

    @portable
    def reduce_chunks(
        item: int, data: MedoidData, neighbors: NearestMedoids, batch: SwapBatch, config: SwapConfig
    ) -> None:
        """One item sums `slots_per_item` slots of one leaf's `approx_sums` into `totals`, and clears them."""
        width, chunk_count = neighbors.k + 1, count_chunks(data, neighbors.chunk_leaves)
        leaf_items = (width + config.slots_per_item - 1) // config.slots_per_item
        leaf, first = item // leaf_items, item % leaf_items * config.slots_per_item
        for slot in range(first, min(first + config.slots_per_item, width)):
            total, offset = broadcast(np.float64(0)), (leaf * chunk_count * width + slot) * LANES
            for chunk in range(chunk_count):
                partial = load_lanes(batch.approx_sums, offset + chunk * width * LANES)
                total = total + as_double(min(partial, dtype(max_value)))
            for chunk in range(chunk_count):  # a store in the loop above would serialize its loads
                store_lanes(batch.approx_sums, offset + chunk * width * LANES, broadcast(dtype(0)))
            store_lanes(batch.totals, (leaf * width + slot) * LANES, total)

    return BoundFunctions(bound_leaf_distances, compute_delta, reduce_chunks)


@portable
def combine_bounds(
    item: int, leaf: int, neighbors: NearestMedoids, batch: SwapBatch, config: SwapConfig
) -> None:
    """Bound a `leaf` of candidates, which has the index `item` in the window."""
    loss, offset = broadcast(np.float64(math.inf)), item * (neighbors.k + 1) * LANES
    for slot in range(neighbors.k):
        loss = min(loss, load_lanes(batch.totals, offset + slot * LANES))
    gain = load_lanes(batch.totals, offset + neighbors.k * LANES)
    bound = loss * (1 - config.sum_error) + gain * (1 + config.sum_error) - config.underflow
    store_lanes(batch.bounds, leaf * LANES, bound)
    store_lanes(batch.changes, leaf * LANES, broadcast(np.float64(math.inf)))
    batch.leaf_bounds[np.uint64(leaf)] = lane_min(bound)
