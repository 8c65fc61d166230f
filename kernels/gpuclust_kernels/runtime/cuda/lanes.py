"""The CUDA implementation of `gpuclust_kernels.runtime.lanes`: each thread of a warp holds one lane."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.runtime import lanes, primitives
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, implements
from gpuclust_kernels.runtime.cuda.launcher import for_each
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_max, reduce_min, reduce_or
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes
from gpuclust_kernels.runtime.primitives import Array

_LOG2_LANES = 5


implements(lanes.broadcast)(lambda value: value)
implements(lanes.load_lanes)(lambda array, offset: array[np.uint64(offset + get_lane_id())])
implements(lanes.gather_lanes)(lambda array, indices: array[np.uint64(indices)])
implements(lanes.ballot)(lambda condition: np.int64(cuda.ballot_sync(ALL_LANES, condition)) & ALL_LANES)
implements(lanes.is_in_mask)(lambda mask: (mask >> get_lane_id()) & 1 != 0)
implements(lanes.shuffle)(lambda values, lane: cuda.shfl_sync(ALL_LANES, values, np.int32(lane)))
implements(lanes.get_thread_mask)(lambda mask: mask & (1 << get_lane_id()))
implements(lanes.get_lane_value)(lambda values, lane: values)
implements(lanes.count_bits)(lambda words: np.int64(cuda.popc(np.int64(words) & ALL_LANES)))
implements(lanes.find_lowest_bit)(lambda mask: np.int64(cuda.popc((mask & -mask) - 1)))
implements(primitives.compare_and_swap)(
    lambda array, i, expected, new: np.int64(cuda.atomic.cas(array, i, np.int32(expected), np.int32(new)))
)


@implements(lanes.store_lanes)
def _store_lanes(array: Array, offset: int, values: Lanes) -> None:
    array[np.uint64(offset + get_lane_id())] = values


implements(lanes.lane_min)(lambda values: reduce_min(values, LANES))
implements(lanes.lane_max)(lambda values: reduce_max(values, LANES))
implements(lanes.lane_or)(lambda words: reduce_or(words, LANES))


@cache
def _make_warp_item(item: Callable[..., None]) -> Callable[..., None]:
    @device_function
    def run_warp_item(thread: int, args: tuple[Any, ...]) -> None:
        item(int(thread) >> _LOG2_LANES, *args)

    run_warp_item.__qualname__ = item.__qualname__
    return run_warp_item


def for_each_leaf(item: Callable[..., None], count: int, item_ns: float, *args: Any) -> None:
    """Queue the portable ``item(leaf, *args)``, with a warp for each leaf."""
    for_each(_make_warp_item(item), count * LANES, args)
