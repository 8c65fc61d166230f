"""Later Boruvka rounds on high-dimensional rows, pruned by the bounds that a brute-force scan cached.

The leaves are divided into blocks, and each row stores its smallest key in each block. Keys only increase as
components grow, so they remain lower bounds where boxes give none.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuclust_kernels.agnes.common import NONE, get_lane_bit, load_int
from gpuclust_kernels.agnes.search import (
    SearchPolicy,
    make_key_functions,
    make_lane_selector,
    make_leaf_refiner,
)
from gpuclust_kernels.agnes.single_linkage import BoruvkaState
from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    ballot,
    broadcast,
    is_in_mask,
    lane_min,
    load_lanes,
    store_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable


@cache
def make_cached_search_kernel(policy: SearchPolicy) -> Callable[..., None]:
    dtype = policy.dtype
    get_search_radius = policy.get_search_radius
    compute_key_limit = policy.compute_key_limit
    store_result = policy.store_result
    compute_row_keys = make_key_functions(policy)[0]
    refine_leaf = make_leaf_refiner(policy)
    find_min_lane = make_lane_selector(dtype)

    @portable
    def find_best_blocks(state: BoruvkaState, query: int) -> int:
        """The first of the LANES leaf blocks that contain the smallest key of `query`."""
        best, min_key = 0, dtype(math.inf)
        for first in range(0, state.n_leaf_blocks, LANES):
            key = lane_min(load_lanes(state.cached_bounds, query * state.n_leaf_blocks + first))
            best, min_key = first if key < min_key else best, min(min_key, key)
        return best

    @portable
    def search_with_cached_bounds(i: int, state: BoruvkaState, queries: Array, n_visited: Array) -> None:
        """One item is an entry of `queries`. It visits the blocks whose bounds are within its limit."""
        query, n_leaf_blocks, n_leaves, nearest = load_int(queries, i), state.n_leaf_blocks, 0, NONE
        distance, lower_bound = get_search_radius(state, query), dtype(math.inf)
        if distance != NONE:
            limit, start = compute_key_limit(state, query, distance), find_best_blocks(state, query)
            for offset in range(0, n_leaf_blocks, LANES):
                first, remaining = (start + offset) % n_leaf_blocks, ALL_LANES
                cached_bounds = load_lanes(state.cached_bounds, query * n_leaf_blocks + first)
                while remaining & ballot(cached_bounds <= limit) != 0:
                    leaf_block = first + find_min_lane(
                        cached_bounds, remaining & ballot(cached_bounds <= limit)
                    )
                    min_key = broadcast(dtype(math.inf))
                    for leaf in range(
                        leaf_block << state.leaf_block_bits,
                        min((leaf_block + 1) << state.leaf_block_bits, state.bvh.level_starts[0]),
                    ):
                        keys = compute_row_keys(state, query, leaf)
                        distance, nearest, limit = refine_leaf(
                            state, query, leaf, keys, distance, nearest, limit
                        )
                        min_key, n_leaves = min(min_key, keys), n_leaves + 1
                    cached_bounds = select(
                        is_in_mask(get_lane_bit(leaf_block)), lane_min(min_key), cached_bounds
                    )
                    remaining = remaining ^ get_lane_bit(leaf_block)
                store_lanes(state.cached_bounds, query * n_leaf_blocks + first, cached_bounds)
                lower_bound = min(lower_bound, lane_min(cached_bounds))
            store_result(state, query, distance, nearest, lower_bound)
        n_visited[np.uint64(i)] = n_leaves

    return search_with_cached_bounds
