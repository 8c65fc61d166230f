"""Packet traversal for the early Boruvka rounds on low-dimensional rows, when nearly every row searches.

Each lane is a row of one leaf and tracks its two smallest scores without branching. A row whose best score is
unambiguous is resolved; the others are left to the single-query traversal.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.agnes.common import NONE, get_max_key
from gpuclust_kernels.agnes.packet_traversal import make_packet_ops, make_packet_traversal
from gpuclust_kernels.agnes.single_linkage import BoruvkaState, store_edge
from gpuclust_kernels.agnes.wide_bvh import get_present_mask
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.lanes import (
    LANES,
    ballot,
    broadcast,
    find_lowest_bit,
    get_lane_value,
    get_thread_mask,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import select
from gpuclust_kernels.runtime.registry import portable


@cache
def make_packet_search_kernel(metric_ops: MetricOps, dtype: type, n_dims: int) -> Callable[..., None]:
    exact_distance, max_key = metric_ops.exact_distance, get_max_key(dtype)
    ops = make_packet_ops(metric_ops, dtype, n_dims)
    score_row, compute_limits = ops.score_row, ops.compute_limits

    @portable
    def scan_leaf(state: BoruvkaState, home_leaf: int, leaf: int, packet: Any) -> Any:
        _, best, second, nearest, active_mask = packet
        roots = load_lanes(state.components.roots, home_leaf * LANES)
        for other in range(leaf * LANES, min((leaf + 1) * LANES, state.X.shape[0])):
            score = min(score_row(state.bvh, home_leaf, other), dtype(max_key))
            score = select(roots == state.components.roots[np.uint64(other)], dtype(math.inf), score)
            nearest = select(score < best, np.int32(other), nearest)
            best, second = min(best, score), min(second, max(best, score))
        active_mask &= ballot(best < dtype(math.inf))
        return compute_limits(state.bvh, home_leaf, best, active_mask), best, second, nearest, active_mask

    traverse_tree = make_packet_traversal(ops, scan_leaf)

    @portable
    def search_packet(home_leaf: int, state: BoruvkaState) -> None:
        """One item is a leaf. It searches for its rows that have no nearest and share it with another
        component.
        """
        bvh, infinity = state.bvh, broadcast(dtype(math.inf))
        active_mask = ballot(load_lanes(state.components.nearest, home_leaf * LANES) == NONE)
        active_mask &= get_present_mask(bvh, home_leaf)
        packet = infinity, infinity, infinity, broadcast(np.int32(NONE)), active_mask
        packet = scan_leaf(state, home_leaf, home_leaf, packet)
        limits, _, second, nearest, active_mask = traverse_tree(state, home_leaf, packet)
        lanes = get_thread_mask(active_mask & ballot(second > limits) & ballot(limits < dtype(max_key)))
        while lanes != 0:
            query = home_leaf * LANES + find_lowest_bit(lanes)
            other = int(get_lane_value(nearest, find_lowest_bit(lanes)))
            store_edge(
                state.components,
                query,
                exact_distance(state.X, np.uint64(query), state.X, np.uint64(other), bvh.p),
                other,
            )
            lanes &= lanes - 1

    return search_packet
