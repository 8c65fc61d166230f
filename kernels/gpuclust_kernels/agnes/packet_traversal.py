"""Traverses a `WideBVH` for a whole leaf of queries at once, with a query in each lane, nearest box first."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.agnes.common import get_lane_bit
from gpuclust_kernels.agnes.search import SearchState, make_lane_selector
from gpuclust_kernels.agnes.wide_bvh import LANE_BITS, WideBVH, get_box_offset, get_present_mask
from gpuclust_kernels.distances.bounds import compute_candidate_threshold
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.lanes import LANES, Lanes, ballot, broadcast, is_in_mask, lane_max, load_lanes
from gpuclust_kernels.runtime.primitives import select
from gpuclust_kernels.runtime.registry import portable


class PacketOps(NamedTuple):
    score_row: Callable[..., Lanes]  # (bvh, home_leaf, position)
    # (bvh, home_leaf, scores, active_mask): the largest score of a row that may be as near; -1 if inactive
    compute_limits: Callable[..., Lanes]
    score_boxes: Callable[..., Lanes]  # (bvh, home_leaf, group): from the box of `home_leaf` to each box
    is_box_in_range: Callable[..., bool]  # (bvh, home_leaf, entry, limits): for any lane
    dtype: type


@cache
def make_packet_ops(metric_ops: MetricOps, dtype: type, static_n_dims: int) -> PacketOps:
    """`static_n_dims` is the number of dimensions to specialize for, or 0."""
    accumulate, score_to_distance = metric_ops.accumulate, metric_ops.score_to_distance
    is_euclidean = metric_ops.is_euclidean

    @portable
    def score_row(bvh: WideBVH, home_leaf: int, position: int) -> Lanes:
        score, n_dims = broadcast(dtype(0)), static_n_dims if static_n_dims > 0 else bvh.n_dims
        for column in range(n_dims):
            x = load_lanes(bvh.panels, (home_leaf * n_dims + column) * LANES)
            score = accumulate(score, x, broadcast(bvh.rows[np.uint64(position * n_dims + column)]), bvh.p)
        return score

    @portable
    def compute_limits(bvh: WideBVH, home_leaf: int, scores: Lanes, active_mask: int) -> Lanes:
        root = compute_candidate_threshold(
            score_to_distance(scores, bvh.p), bvh.rel_factor, load_lanes(bvh.abs_errors, home_leaf * LANES)
        )
        return select(is_in_mask(active_mask), root * root if is_euclidean else root, dtype(-1))

    @portable
    def score_boxes(bvh: WideBVH, home_leaf: int, group: int) -> Lanes:
        score = zero = broadcast(dtype(0))
        home, first = (
            get_box_offset(bvh, bvh.level_starts[0] * LANES + home_leaf),
            get_box_offset(bvh, group * LANES),
        )
        for column in range(static_n_dims if static_n_dims > 0 else bvh.n_dims):
            offset = 2 * column * LANES
            below = load_lanes(bvh.boxes, first + offset) - bvh.boxes[np.uint64(home + offset + LANES)]
            above = bvh.boxes[np.uint64(home + offset)] - load_lanes(bvh.boxes, first + offset + LANES)
            score = accumulate(score, max(max(below, above), zero), zero, bvh.p)
        return score

    @portable
    def is_box_in_range(bvh: WideBVH, home_leaf: int, entry: int, limits: Lanes) -> bool:
        score, box = broadcast(dtype(0)), get_box_offset(bvh, entry)
        n_dims = static_n_dims if static_n_dims > 0 else bvh.n_dims
        for column in range(n_dims):
            x = load_lanes(bvh.panels, (home_leaf * n_dims + column) * LANES)
            offset = box + 2 * column * LANES
            nearest = min(max(x, bvh.boxes[np.uint64(offset)]), bvh.boxes[np.uint64(offset + LANES)])
            score = accumulate(score, x, nearest, bvh.p)
        return ballot(score <= limits) != 0

    return PacketOps(score_row, compute_limits, score_boxes, is_box_in_range, dtype)


def make_packet_traversal(ops: PacketOps, visit_leaf: Callable[..., Any]) -> Callable[..., Any]:
    """``visit_leaf(state, home_leaf, leaf, packet)`` returns the new `packet`: a tuple that starts with each
    lane's largest relevant score.
    """
    _, _, score_boxes, is_box_in_range, dtype = ops
    find_min_lane = make_lane_selector(dtype)

    @portable
    def find_next_box(
        bvh: WideBVH, home_leaf: int, group: int, scores: Lanes, mask: int, limits: Lanes
    ) -> tuple[int, int]:
        """Return the nearest lane of `mask` whose box is within `limits`, or -1, and the rest of `mask`."""
        mask &= ballot(scores <= lane_max(limits))
        while mask != 0:
            lane = find_min_lane(scores, mask)
            mask ^= get_lane_bit(lane)
            if is_box_in_range(bvh, home_leaf, group * LANES + lane, limits):
                return lane, mask
        return -1, mask

    @portable
    def traverse_tree(state: SearchState, home_leaf: int, packet: Any) -> Any:
        """Visit the leaves other than `home_leaf`, starting with its own top-level group."""
        bvh = state.bvh
        bottom, middle, top, end = bvh.level_starts
        for step in range(end - top):
            root = ((home_leaf >> (3 * LANE_BITS)) + step) % (end - top)
            high_scores, high_mask = (
                score_boxes(bvh, home_leaf, top + root),
                get_present_mask(bvh, top + root),
            )
            while True:
                lane, high_mask = find_next_box(bvh, home_leaf, top + root, high_scores, high_mask, packet[0])
                if lane < 0:
                    break
                branch = root * LANES + lane
                mid_scores = score_boxes(bvh, home_leaf, middle + branch)
                mid_mask = get_present_mask(bvh, middle + branch)
                while True:
                    lane, mid_mask = find_next_box(
                        bvh, home_leaf, middle + branch, mid_scores, mid_mask, packet[0]
                    )
                    if lane < 0:
                        break
                    parent = branch * LANES + lane
                    low_scores = score_boxes(bvh, home_leaf, bottom + parent)
                    low_mask = get_present_mask(bvh, bottom + parent)
                    low_mask &= ~(get_lane_bit(home_leaf) if home_leaf >> LANE_BITS == parent else 0)
                    while True:
                        lane, low_mask = find_next_box(
                            bvh, home_leaf, bottom + parent, low_scores, low_mask, packet[0]
                        )
                        if lane < 0:
                            break
                        packet = visit_leaf(state, home_leaf, parent * LANES + lane, packet)
        return packet

    return traverse_tree
