"""The medoid search on the CPU: one work item is a leaf of candidates against a chunk of rows."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import overload

from gpuclust_kernels.distances.cpu_leaf_tile import make_leaf_tile
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.kmedoids import state
from gpuclust_kernels.kmedoids.bounds import (
    find_run_start,
    get_chunk_leaves,
    load_stored_scores,
    make_bound_functions,
)
from gpuclust_kernels.kmedoids.state import Layout, MedoidData, NearestMedoids, SwapBatch, SwapConfig
from gpuclust_kernels.runtime.cpu.compiler import OPTIONS, inline
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes, broadcast, load_lanes, store_lanes
from gpuclust_kernels.runtime.primitives import Array, fma

WINDOW_BYTES = 2**23


def plan_layout(step: Callable[..., Any], dtype: type, leaf_count: int, chunk: int, k: int) -> Layout:
    return Layout(chunk, 1, WINDOW_BYTES, 1, -(-leaf_count // chunk), k + 1)


def estimate_store_bytes(row_bytes: int) -> float:
    """The cost of storing a pair's score, in bytes of a row that the tile could compare instead."""
    return row_bytes / 2 + 500


@overload(state.add_in_lane_order, jit_options=OPTIONS | {"forceinline": True}, strict=False)
def _add_in_lane_order(array: Any, index: Any, value: Any) -> Callable[..., None]:
    def add_value(array: Array, index: int, value: float) -> None:
        array[np.uint64(index)] += value

    return add_value


@overload(state.gather_column, jit_options=OPTIONS | {"forceinline": True}, strict=False)
def _gather_column(array: Any, column: Any, pitch: Any) -> Callable[..., None]:
    def sum_column(array: Array, column: int, pitch: int) -> None:
        total, index = array[np.uint64(column)], column + pitch
        while index < array.shape[0]:
            total, array[np.uint64(index)] = total + array[np.uint64(index)], 0.0
            index += pitch
        array[np.uint64(column)] = total

    return sum_column


def make_accumulate_kernel(metric_ops: MetricOps, dtype: type, n_dims: int) -> Callable[..., None]:
    return _make_cached_kernel(metric_ops, make_leaf_tile(metric_ops.accumulate, dtype, n_dims))


@cache
def _make_cached_kernel(metric_ops: MetricOps, tile: LeafTile) -> Callable[..., None]:
    score_leaf, height, dtype = tile
    compute_delta = make_bound_functions(metric_ops, dtype).compute_delta

    @inline
    def add_row(
        data: MedoidData, neighbors: NearestMedoids, row: int, scores: Lanes, sums: Array, offset: int
    ) -> Lanes:
        """Add a row's loss to its slot's sum, and return its gain."""
        delta, weight = compute_delta(data, neighbors, row, scores)
        offset += int(neighbors.nearest_slots[np.uint64(row)]) * LANES
        store_lanes(sums, offset, fma(max(delta, dtype(0)), weight, load_lanes(sums, offset)))
        return min(delta, dtype(0)) * weight

    @inline
    def accumulate_swaps(
        item: int,
        first_leaf: int,
        leaf_count: int,
        data: MedoidData,
        neighbors: NearestMedoids,
        batch: SwapBatch,
        config: SwapConfig,
    ) -> None:
        index, chunk = item % leaf_count, item // leaf_count  # so that a chunk stays in the cache
        leaf, offset = first_leaf + index, (index * config.group_items + chunk) * (neighbors.k + 1) * LANES
        sums = batch.approx_sums
        candidates = batch.candidates
        size = data.n_dims * LANES
        gain = broadcast(dtype(0))
        start, stop = get_chunk_leaves(data, neighbors.chunk_leaves, chunk)
        if data.matrix.shape[0] > 0:
            run_start = find_run_start(data, candidates, leaf)
            for row in range(start * LANES, min(stop * LANES, data.X.shape[0])):
                stored = load_stored_scores(data, row, candidates, leaf, run_start)
                gain = gain + add_row(data, neighbors, row, stored, sums, offset)
        else:
            for other in range(start, stop):
                for first in range(0, LANES, height):
                    _, scores = score_leaf(
                        data.rows.panels,
                        other * size + first,
                        ALL_LANES,
                        candidates.panels,
                        leaf * size,
                        data.n_dims,
                        data.p,
                        dtype(math.inf),
                    )
                    for r in range(height):
                        gain = gain + add_row(
                            data, neighbors, other * LANES + first + r, scores[r], sums, offset
                        )
        store_lanes(sums, offset + neighbors.k * LANES, gain)

    return accumulate_swaps
