"""Puts the merges of duplicates and of distinct rows in their final order."""

import math

from gpuclust_kernels.agnes.common import load_int
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, set_item
from gpuclust_kernels.runtime.primitives import Array


@inline
def _sort_by_rank(order: Array, start: int, stop: int, ranks: Array) -> None:
    """Shell sort of ``order[start:stop]``."""
    gap = stop - start
    while gap > 1:
        gap = max(1, gap * 5 // 11) | 1
        for unsorted in range(start + gap, stop):
            merge, index = get_item(order, unsorted), unsorted
            rank = get_item(ranks, merge)
            while index - gap >= start and get_item(ranks, get_item(order, index - gap)) > rank:
                set_item(order, index, get_item(order, index - gap))
                index -= gap
            set_item(order, index, merge)


@kernel
def gather_merges(
    merges: tuple[Array, Array, Array, Array],
    order: Array,
    distinct: tuple[Array, Array, Array, Array],
    is_by_distance: bool,
    height_scale: float,
    out: tuple[Array, Array, Array],
) -> None:
    """Fill `out` with one row of either cluster and the height, from `Merges` and `DistinctRows`.

    `order` sorts the merges. If `is_by_distance`, its ties are still to be sorted by rank. A height is the
    distance if `height_scale` is 0, and otherwise that multiple of its square root.
    """
    (firsts, seconds, distances, ranks), (rows, _, originals, duplicates) = merges, distinct
    (out_firsts, out_seconds, heights), run_start = out, 0
    for index in range(len(duplicates)):
        set_item(out_firsts, index, get_item(originals, index))
        set_item(out_seconds, index, get_item(duplicates, index))
        set_item(heights, index, 0)
    for stop in range(1, len(order) + 1):
        distance = get_item(distances, get_item(order, run_start))
        if is_by_distance and stop < len(order) and get_item(distances, get_item(order, stop)) == distance:
            continue
        _sort_by_rank(order, run_start, stop, ranks)
        for position in range(run_start, stop):
            merge, index = get_item(order, position), len(duplicates) + position
            set_item(out_firsts, index, get_item(rows, load_int(firsts, merge)))
            set_item(out_seconds, index, get_item(rows, load_int(seconds, merge)))
            set_item(heights, index, math.sqrt(distance) * height_scale if height_scale > 0 else distance)
        run_start = stop
