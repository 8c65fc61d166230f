"""Stream compaction: the indices at which a portable predicate holds, in two launches and one read-back."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.lanes import for_each_leaf
from gpuclust_kernels.runtime.cuda.warps import count_lower_lanes, get_lane_id, reduce_sum
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, ballot
from gpuclust_kernels.runtime.primitives import Array, Number

MAX_WARPS = 2048  # each warp adds up the counts of those before it


@cache
def _make_mask_item(predicate: Callable[..., bool]) -> Callable[..., None]:
    @device_function
    def compute_masks(
        warp: int, n_items: int, words_per_warp: int, masks: Array, counts: Array, args: tuple[Any, ...]
    ) -> None:
        """Write a bit for each item of one warp's range to `masks`, and the set bits' count to `counts`."""
        count: Number = 0
        for word in range(warp * words_per_warp, (warp + 1) * words_per_warp):
            item = word * LANES + get_lane_id()
            holds = predicate(min(item, n_items - 1), *args)
            mask = ballot(holds & (item < n_items))
            masks[np.uint64(word)], count = mask, count + np.int64(cuda.popc(mask))
        counts[np.uint64(warp)] = count

    compute_masks.__qualname__ = f"compute_masks({predicate.__qualname__})"
    return compute_masks


@device_function
def _write_indices(warp: int, words_per_warp: int, masks: Array, counts: Array, indices: Array) -> None:
    """The last warp leaves the number of indices in the last entry of `indices`."""
    offset = 0
    for earlier in range(get_lane_id(), warp, LANES):
        offset += counts[np.uint64(earlier)]
    offset = reduce_sum(offset, LANES)
    for word in range(warp * words_per_warp, (warp + 1) * words_per_warp):
        mask = np.int64(masks[np.uint64(word)]) & ALL_LANES
        if (mask >> get_lane_id()) & 1 != 0:
            indices[np.uint64(offset + count_lower_lanes(mask))] = word * LANES + get_lane_id()
        offset += np.int64(cuda.popc(mask))
    if warp == counts.shape[0] - 1:
        indices[np.uint64(indices.shape[0] - 1)] = offset


def find_indices(predicate: Callable[..., bool], n_items: int, *args: Any) -> Array:
    """The int32 indices i below `n_items` for which ``predicate(i, *args)`` holds, ascending.

    `n_items` must be positive.
    """
    import cupy

    words_per_warp = -(-n_items // (LANES * MAX_WARPS))
    n_warps = -(-n_items // (LANES * words_per_warp))
    masks, counts = cupy.empty(n_warps * words_per_warp, np.int32), cupy.empty(n_warps, np.int32)
    indices = cupy.empty(n_items + 1, np.int32)
    for_each_leaf(_make_mask_item(predicate), n_warps, 0, n_items, words_per_warp, masks, counts, args)
    for_each_leaf(_write_indices, n_warps, 0, words_per_warp, masks, counts, indices)
    return indices[: int(indices[-1])]
