"""The CPU's distance tile for leaves of LANES rows."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuclust_kernels.distances.cpu_tile import PANEL_REGISTERS, TILE_ROWS, make_dense_tile
from gpuclust_kernels.distances.leaf_tile import COLUMNS_BETWEEN_CHECKS, MAX_LOW_DIM_FEATURES, LeafTile
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.vectors import IntrinsicDefinition
from gpuclust_kernels.runtime.lanes import LANES, Lanes
from gpuclust_kernels.runtime.primitives import Array

MAX_LOW_DIM_TILE_HEIGHT = 4  # in low dimensions few lanes are active, and a taller tile would repeat them


def make_leaf_tile(accumulate: Callable[..., Any], dtype: type, n_dims: int) -> LeafTile:
    return _make_cached_tile(accumulate, dtype, n_dims > MAX_LOW_DIM_FEATURES)


def get_max_tile_height(dtype: type) -> int:
    """Return the number of query rows whose accumulators for one leaf fit in registers."""
    return max(1, TILE_ROWS * PANEL_REGISTERS * get_lane_count(dtype) // LANES)


@cache
def _make_cached_tile(accumulate: Callable[..., Any], dtype: type, is_high_dim: bool) -> LeafTile:
    height = (
        get_max_tile_height(dtype)
        if is_high_dim
        else min(get_max_tile_height(dtype), MAX_LOW_DIM_TILE_HEIGHT)
    )
    fold = make_dense_tile(
        accumulate, height, LANES, stride=LANES, check_interval=COLUMNS_BETWEEN_CHECKS if is_high_dim else 0
    )

    @intrinsic
    def find_first_lanes(_: Any, mask: Any) -> IntrinsicDefinition:
        result = types.UniTuple(types.int64, height)

        def emit_search(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            remaining, lane_indices = args[0], []
            for _ in range(height):
                lane_indices.append(
                    builder.cttz(
                        builder.select(cgutils.is_null(builder, remaining), args[0], remaining),
                        cgutils.true_bit,
                    )
                )
                remaining = builder.and_(remaining, builder.sub(remaining, remaining.type(1)))
            return context.make_tuple(builder, result, lane_indices)

        return result(types.int64), emit_search

    @inline
    def score_leaf(
        queries: Array,
        offset: int,
        active_mask: int,
        rows: Array,
        rows_offset: int,
        n_dims: int,
        p: float,
        cutoff: float,
    ) -> tuple[Any, Lanes]:
        query_lanes = find_first_lanes(active_mask)
        return query_lanes, fold(rows, rows_offset, queries, query_lanes, offset, n_dims, p, cutoff)

    return LeafTile(score_leaf, height, dtype)
