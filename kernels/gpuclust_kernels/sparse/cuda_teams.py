"""The CUDA implementation of `gpuclust_kernels.sparse.teams`: the members are the threads of a warp."""

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, implements
from gpuclust_kernels.runtime.cuda.warps import get_lane_id, reduce_sum
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes, ballot, find_lowest_bit, shuffle
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.sparse import teams

SEGMENT_ROWS = 1024  # so that the few queries of a k-means++ round still occupy every multiprocessor

implements(teams.get_rank)(lambda: get_lane_id())
implements(teams.get_size)(lambda: np.int64(LANES))
implements(teams.sum_over_team)(lambda value: reduce_sum(value, LANES))


@implements(teams.synchronize_team)
def _synchronize_team() -> None:
    cuda.syncwarp(ALL_LANES)


@implements(teams.add_in_order)
def _add_in_order(total: float, term: float) -> float:
    """Adding 0 changes no sum, so only the nonzero terms are exchanged."""
    mask = ballot(term != 0.0)
    while mask != 0:
        total += shuffle(term, find_lowest_bit(mask))
        mask &= mask - 1
    return total


@implements(teams.add_to_element)
def _add_to_element(array: Array, index: int, value: float) -> None:
    cuda.atomic.add(array, index, value)


@implements(teams.load_first_lanes)
def _load_first_lanes(array: Array, offset: int, width: int) -> Lanes:
    return array[np.uint64(offset + (get_lane_id() & (width - 1)))]
