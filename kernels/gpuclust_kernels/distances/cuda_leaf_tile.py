"""CUDA's distance tile for leaves of LANES rows."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.distances.leaf_tile import COLUMNS_BETWEEN_CHECKS, LeafTile
from gpuclust_kernels.distances.metric_ops import RATIO_ACCUMULATORS, add_gower_bound, divide_sums
from gpuclust_kernels.runtime.cuda.compiler import device_function
from gpuclust_kernels.runtime.lanes import LANES, Lanes, ballot, find_lowest_bit, load_lanes
from gpuclust_kernels.runtime.primitives import Array


@device_function
def _next_lane(remaining_mask: int, active_mask: int) -> tuple[int, int]:
    return find_lowest_bit(remaining_mask if remaining_mask != 0 else active_mask), remaining_mask & (
        remaining_mask - 1
    )


def make_leaf_tile(accumulate: Callable[..., Any], dtype: type, n_dims: int) -> LeafTile:
    return _make_ratio_tile(dtype) if accumulate is add_gower_bound else _leaf_tile(accumulate, dtype)


@cache
def _make_ratio_tile(dtype: type) -> LeafTile:
    sum_terms, count_terms = (_leaf_tile(step, dtype).score for step in RATIO_ACCUMULATORS)

    @device_function
    def compute_ratios(
        queries: Array,
        offset: int,
        active_mask: int,
        rows: Array,
        rows_offset: int,
        n_dims: int,
        p: float,
        cutoff: float,
    ) -> tuple[Any, Lanes]:
        lanes, totals = sum_terms(queries, offset, active_mask, rows, rows_offset, n_dims, p, dtype(math.inf))
        _, counts = count_terms(queries, offset, active_mask, rows, rows_offset, n_dims, p, dtype(math.inf))
        return lanes, (
            divide_sums(totals[0], counts[0]),
            divide_sums(totals[1], counts[1]),
            divide_sums(totals[2], counts[2]),
            divide_sums(totals[3], counts[3]),
        )

    return LeafTile(compute_ratios, 4, dtype)


@cache
def _leaf_tile(accumulate: Callable[..., Any], dtype: type) -> LeafTile:
    @device_function
    def score_queries(
        queries: Array,
        offset: int,
        active_mask: int,
        rows: Array,
        rows_offset: int,
        n_dims: int,
        p: float,
        cutoff: float,
    ) -> tuple[Any, Lanes]:
        """A column of the leaf is one coalesced load, and the four queries' values share one cache line."""
        first, remaining_mask = _next_lane(active_mask, active_mask)
        second, remaining_mask = _next_lane(remaining_mask, active_mask)
        third, remaining_mask = _next_lane(remaining_mask, active_mask)
        fourth, remaining_mask = _next_lane(remaining_mask, active_mask)
        a = b = c = d = dtype(0)
        for start in range(0, n_dims, COLUMNS_BETWEEN_CHECKS):
            if start > 0 and ballot(min(min(a, b), min(c, d)) <= cutoff) == 0:
                break
            for column in range(start, min(start + COLUMNS_BETWEEN_CHECKS, n_dims)):
                x, line = load_lanes(rows, rows_offset + column * LANES), offset + column * LANES
                a = accumulate(a, x, queries[np.uint64(line + first)], p)
                b = accumulate(b, x, queries[np.uint64(line + second)], p)
                c = accumulate(c, x, queries[np.uint64(line + third)], p)
                d = accumulate(d, x, queries[np.uint64(line + fourth)], p)
        return (first, second, third, fourth), (a, b, c, d)

    return LeafTile(score_queries, 4, dtype)
