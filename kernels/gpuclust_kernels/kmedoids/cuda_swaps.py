"""The medoid search on CUDA: the panel tile with the swaps' losses and gains fused in.

One work item is a few leaves of candidates against one run of rows, so that even the candidates between two
swaps fill the GPU. The items of a chunk add to its `approx_sums` atomically. Their order affects no result:
the bound covers the rounding of any order, and only selects the candidates to evaluate. The exact sums have a
fixed order.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.distances.cuda_panel_tile import make_panel_tile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.kmedoids import state
from gpuclust_kernels.kmedoids.bounds import count_chunks, make_bound_functions
from gpuclust_kernels.kmedoids.state import Layout, MedoidData, NearestMedoids, SwapBatch, SwapConfig
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental, implements
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, load_lanes, shuffle
from gpuclust_kernels.runtime.primitives import Array, select

# About the warps that an H100 keeps resident; a constant, so that the exact sums are the same on any GPU.
BUSY_ITEMS = 1584
MAX_SLOTS_PER_LEAF = 128  # of an exact chunk, which keeps its sums smaller than its rows' state
WINDOW_BYTES = 2**24


def plan_layout(step: Callable[..., Any], dtype: type, leaf_count: int, chunk: int, k: int) -> Layout:
    tile = make_panel_tile(step, dtype)
    exact_chunk = max(-(-leaf_count // BUSY_ITEMS), -(-k // MAX_SLOTS_PER_LEAF))
    group_items = leaf_count * LANES // tile.run_length
    min_window = -(-BUSY_ITEMS // group_items) * tile.leaf_count
    return Layout(exact_chunk, min_window, WINDOW_BYTES, tile.leaf_count, group_items, 1)


def estimate_store_bytes(row_bytes: int) -> float:
    """The cost of storing a pair's score, in bytes of a row that the tile could compare instead."""
    return 2 * row_bytes + 250


@implements(state.add_in_lane_order)
def _add_in_lane_order(array: Array, index: int, value: float) -> None:
    """The last lane with each index adds the values of all of them."""
    own_index, total, last = np.int32(index), 0.0, 0
    for other in range(LANES):
        is_same = shuffle(own_index, other) == own_index
        total, last = total + select(is_same, shuffle(value, other), 0.0), select(is_same, other, last)
    if last == get_lane_id():
        array[np.uint64(index)] += total
    cuda.syncwarp(ALL_LANES)


@implements(state.gather_column)
def _gather_column(array: Array, column: int, pitch: int) -> None:
    total, first = 0.0, column + get_lane_id() * pitch
    load_count = (array.shape[0] - first + LANES * pitch - 1) // (LANES * pitch)
    for i in experimental.unroll(range(load_count), 8):
        total += array[np.uint64(first + i * LANES * pitch)]
    total = reduce_sum(total, LANES)
    for i in range(load_count):
        array[np.uint64(first + i * LANES * pitch)] = select(i + get_lane_id() == 0, total, 0.0)


def make_accumulate_kernel(metric_ops: MetricOps, dtype: type, n_dims: int) -> Callable[..., None]:
    return _make_cached_kernel(metric_ops, dtype)


@cache
def _make_cached_kernel(metric_ops: MetricOps, dtype: type) -> Callable[..., None]:
    accumulate_tile, leaf_count, run_length, _ = make_panel_tile(metric_ops.accumulate, dtype)
    compute_delta = make_bound_functions(metric_ops, dtype).compute_delta
    smallest_normal = float(np.finfo(dtype).tiny)

    @device_function
    def load_stored(
        data: MedoidData, batch: SwapBatch, first_leaf: int, first_row: int, scores: Array
    ) -> None:
        members, row_count = batch.candidates.members, data.X.shape[0]
        for leaf in experimental.unroll(range(leaf_count)):
            member = load_lanes(members, min((first_leaf + leaf) * LANES, members.shape[0] - LANES))
            for i in experimental.unroll(range(run_length)):
                scores[leaf, i] = data.matrix[
                    np.uint64(min(first_row + i, row_count - 1) * row_count + member)
                ]

    @device_function
    def accumulate_swaps(
        item: int,
        first_leaf: int,
        window: int,
        data: MedoidData,
        neighbors: NearestMedoids,
        batch: SwapBatch,
        config: SwapConfig,
    ) -> None:
        """A float32 atomic flushes subnormals. That only lowers a loss; a gain is rounded down first."""
        scores, gains = cuda.local.array((leaf_count, run_length), dtype), cuda.local.array(leaf_count, dtype)
        index, first_row = item // config.group_items * leaf_count, item % config.group_items * run_length
        if data.matrix.shape[0] > 0:
            load_stored(data, batch, first_leaf + index, first_row, scores)
        else:
            panels, n_dims = data.rows.panels, data.n_dims
            accumulate_tile(
                batch.candidates.panels, first_leaf + index, panels, first_row, n_dims, n_dims, data.p, scores
            )
        chunk_size = (neighbors.k + 1) * LANES
        leaf_size = count_chunks(data, neighbors.chunk_leaves) * chunk_size
        offset = index * leaf_size + (first_row >> 5) // neighbors.chunk_leaves * chunk_size + get_lane_id()
        for leaf in experimental.unroll(range(leaf_count)):
            gains[leaf] = dtype(0)
            for i in experimental.unroll(range(run_length)):
                delta, weight = compute_delta(data, neighbors, first_row + i, scores[leaf, i])
                scores[leaf, i] = max(delta, dtype(0)) * weight
                gains[leaf] += min(delta, dtype(0)) * weight
        for i in experimental.unroll(range(run_length)):
            slot_offset = offset + int(neighbors.nearest_slots[np.uint64(first_row + i)]) * LANES
            for leaf in experimental.unroll(range(leaf_count)):
                if (index + leaf < window) & (scores[leaf, i] > 0):
                    cuda.atomic.add(
                        batch.approx_sums, np.uint64(slot_offset + leaf * leaf_size), scores[leaf, i]
                    )
        for leaf in experimental.unroll(range(leaf_count)):
            if (index + leaf < window) & (gains[leaf] < 0):
                gain_offset = offset + leaf * leaf_size + neighbors.k * LANES
                cuda.atomic.add(
                    batch.approx_sums, np.uint64(gain_offset), min(gains[leaf], dtype(-smallest_normal))
                )

    return accumulate_swaps
