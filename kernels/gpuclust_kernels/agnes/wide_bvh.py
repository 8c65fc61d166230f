"""A bounding volume hierarchy with LANES children per node, so one query tests a node in one vector or warp.

A *group* is LANES entries: the rows of a leaf, or the bounding boxes of LANES groups of the level below.
Groups are numbered level by level from the leaves up. Entry ``group * LANES + lane`` of a leaf is a
*position*. There are three levels of boxes, and the top one may have any number of groups.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    is_in_mask,
    lane_max,
    lane_min,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

LANE_BITS, N_BOX_LEVELS = 5, 3


class WideBVH(NamedTuple):
    rows: Array  # flat (positions, n_dims): the preprocessed rows, read as queries
    panels: Array  # flat (leaves, n_dims, LANES): the same values, read as targets
    boxes: Array  # flat (groups above the leaves, depth, 2, LANES): the lowest and highest coordinates
    present: Array  # int8 per entry: 1 if it contains a live row
    abs_errors: Array  # per position: the absolute distance error from rounding the row
    level_starts: tuple[int, int, int, int]  # the first group of each level of boxes, and the end of the last
    n_dims: int
    rel_factor: float
    p: float


@portable
def get_present_mask(bvh: WideBVH, group: int) -> int:
    return ballot(load_lanes(bvh.present, group * LANES) != 0)


@portable
def get_box_offset(bvh: WideBVH, entry: int) -> int:
    """The index in `boxes` of the lower bound of dimension 0 of `entry`."""
    return ((entry >> LANE_BITS) - bvh.level_starts[0]) * bvh.n_dims * 2 * LANES + (entry & (LANES - 1))


@cache
def make_refit_kernel(dtype: type) -> Callable[..., None]:
    @portable
    def refit_group(i: int, bvh: WideBVH, first: int, parent_start: int) -> None:
        """One item is group ``first + i``. Write its bounding box as entry `i` of the level at
        `parent_start`.
        """
        group, entry, n_dims = first + i, parent_start * LANES + i, bvh.n_dims
        present_mask, box = get_present_mask(bvh, group), get_box_offset(bvh, entry)
        bvh.present[np.uint64(entry)] = 1 if present_mask != 0 else 0
        for column in range(n_dims):
            if first == 0:
                values = load_lanes(bvh.panels, (group * n_dims + column) * LANES)
                is_known = values == values  # a missing value matches any other
                low = select(is_known, values, dtype(-math.inf))
                high = select(is_known, values, dtype(math.inf))
            else:
                offset = get_box_offset(bvh, group * LANES) + 2 * column * LANES
                low, high = load_lanes(bvh.boxes, offset), load_lanes(bvh.boxes, offset + LANES)
            offset = box + 2 * column * LANES
            bvh.boxes[np.uint64(offset)] = lane_min(select(is_in_mask(present_mask), low, dtype(math.inf)))
            bvh.boxes[np.uint64(offset + LANES)] = lane_max(
                select(is_in_mask(present_mask), high, dtype(-math.inf))
            )

    return refit_group


@portable
def _expand_box(bvh: WideBVH, entry: int, position: int) -> None:
    box = get_box_offset(bvh, entry)
    for column in range(bvh.n_dims):
        x, offset = bvh.rows[np.uint64(position * bvh.n_dims + column)], box + 2 * column * LANES
        bvh.boxes[np.uint64(offset)] = min(bvh.boxes[np.uint64(offset)], x)
        bvh.boxes[np.uint64(offset + LANES)] = max(bvh.boxes[np.uint64(offset + LANES)], x)


@portable
def _get_ancestor(bvh: WideBVH, position: int, level: int) -> int:
    """The entry above `position` in a level of boxes, counted from 0."""
    first = bvh.level_starts[0] if level == 0 else bvh.level_starts[1] if level == 1 else bvh.level_starts[2]
    return first * LANES + (position >> (LANE_BITS * (level + 1)))


@portable
def expand_boxes(bvh: WideBVH, position: int) -> None:
    """Expand the boxes above `position` to contain its row, which has moved."""
    for level in range(N_BOX_LEVELS):
        _expand_box(bvh, _get_ancestor(bvh, position, level), position)


@portable
def hide_empty_groups(bvh: WideBVH, position: int) -> None:
    """One thread clears `present` for the boxes above `position` that contain no live row."""
    entry = position
    for level in range(N_BOX_LEVELS):
        n_present: Any = 0
        for lane in range(LANES):
            n_present += np.int64(bvh.present[np.uint64((entry & -LANES) + lane)])
        if n_present > 0:
            break
        entry = _get_ancestor(bvh, position, level)
        bvh.present[np.uint64(entry)] = 0


@cache
def make_score_functions(
    accumulate: Callable[..., Any], dtype: type
) -> tuple[Callable[..., Lanes], Callable[..., Lanes]]:
    @portable
    def score_rows(bvh: WideBVH, point: int, leaf: int) -> Lanes:
        """The reduced distances from the row at position `point` to the rows of `leaf`."""
        score, n_dims = broadcast(dtype(0)), bvh.n_dims
        for column in range(n_dims):
            x = broadcast(bvh.rows[np.uint64(point * n_dims + column)])
            score = accumulate(score, load_lanes(bvh.panels, (leaf * n_dims + column) * LANES), x, bvh.p)
        return score

    @portable
    def score_boxes(bvh: WideBVH, point: int, group: int) -> Lanes:
        """The reduced distances from the row at position `point` to the boxes of `group`."""
        score, box = broadcast(dtype(0)), get_box_offset(bvh, group * LANES)
        for column in range(bvh.n_dims):
            x, offset = broadcast(bvh.rows[np.uint64(point * bvh.n_dims + column)]), box + 2 * column * LANES
            nearest = min(max(x, load_lanes(bvh.boxes, offset)), load_lanes(bvh.boxes, offset + LANES))
            score = accumulate(score, nearest, x, bvh.p)
        return score

    return score_rows, score_boxes
