"""Compares leaves of wide rows, and records which pairs are neighbors so that each is compared only once.

Without the cache, DBSCAN compares a pair in both directions when it counts, and again when it links.

The entry of (leaf, other leaf) holds each lane's mask of neighbors in the other leaf, and the mask of the
lanes for which that is known. Only the work item of `leaf` writes it, and a known lane never changes. The
work item of the other leaf reads the transpose, so a fence orders the known lanes after their neighbors.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpuclust_kernels.distances.exact import compute_sqeuclidean
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.neighbors.bvh import BinaryBVH, get_filled_mask
from gpuclust_kernels.neighbors.node_tests import RadiusThresholds
from gpuclust_kernels.runtime.cpu.compiler import allow_reassociation, inline
from gpuclust_kernels.runtime.cpu.memory import empty_aligned, get_item, load_vector, set_item, store_vector
from gpuclust_kernels.runtime.cpu.vectors import IntrinsicDefinition, ballot, find_lowest_bit
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES, Lanes, broadcast, is_in_mask
from gpuclust_kernels.runtime.primitives import Array, select

ENTRY_BYTES = 4 * (LANES + 1)
_compute_score = allow_reassociation(compute_sqeuclidean)


class FloatPoints(NamedTuple):
    """The rows before quantization and their thresholds, which decide most of the ambiguous pairs."""

    queries: Array  # empty if the tile is not quantized
    rows: Array
    inner: float
    outer: float


class CachedThresholds(NamedTuple):
    """`RadiusThresholds`, and the pairs that they have decided."""

    eps: float
    inner: float
    outer: float
    p: float
    floats: FloatPoints
    known_lanes: Array  # int32 (n_leaves, n_leaves), or empty to keep no pair
    neighbor_masks: Array  # int32 (n_entries, LANES): those of `known_lanes`, then a spare one for each leaf


def attach_pair_cache(
    thresholds: RadiusThresholds, floats: FloatPoints, n_leaves: int, keeps_pairs: bool
) -> CachedThresholds:
    """`n_leaves` counts the leaves of queries, which with `keeps_pairs` must be those of the tree."""
    known_lanes = np.zeros((n_leaves * keeps_pairs, n_leaves), np.int32)
    neighbor_masks = empty_aligned((known_lanes.size + n_leaves, LANES), np.int32)
    return CachedThresholds(*thresholds, floats, known_lanes, neighbor_masks)


@intrinsic
def _fence_memory(_: Any) -> IntrinsicDefinition:
    def emit_fence(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("acq_rel")
        return context.get_dummy_value()

    return types.none(), emit_fence


@intrinsic
def _count_lanes(_: Any, mask: Any) -> IntrinsicDefinition:
    return types.int64(types.int64), lambda c, b, s, args: b.ctpop(args[0])


@inline
def _read_masks(neighbor_masks: Array, entry: int, lanes: int) -> Lanes:
    """Return the masks of `entry` in `lanes`, and 0 in the other lanes."""
    return select(is_in_mask(lanes), load_vector(neighbor_masks, entry * LANES, LANES), np.int32(0))


@cache
def make_cached_search(metric_ops: MetricOps, tile: LeafTile) -> Callable[..., tuple[Lanes, int]]:
    """Return a `NodeTests.find_neighbors` for `CachedThresholds`, which leaves no lane undecided."""
    (score, height, _), exact_distance, is_euclidean = (
        tile,
        metric_ops.exact_distance,
        metric_ops.is_euclidean,
    )

    @inline
    def is_neighbor(
        queries: BinaryBVH, i: int, tree: BinaryBVH, j: int, thresholds: CachedThresholds
    ) -> bool:
        floats = thresholds.floats
        if is_euclidean and len(floats.queries) > 0:
            float_score = _compute_score(floats.queries, i, floats.rows, j, 2.0)
            if float_score <= floats.inner or float_score > floats.outer:
                return float_score <= floats.inner
        return exact_distance(queries.X, i, tree.X, j, thresholds.p) <= thresholds.eps

    @inline
    def write_masks(
        queries: BinaryBVH,
        leaf: int,
        active_mask: int,
        tree: BinaryBVH,
        other_leaf: int,
        thresholds: CachedThresholds,
        out: Array,
        offset: int,
    ) -> None:
        """Write the neighbors in `other_leaf` of each lane of `active_mask` to ``out[offset + lane]``."""
        size, filled_mask = tree.n_words * LANES, get_filled_mask(tree, other_leaf)
        while active_mask != 0:
            lanes, scores = score(
                queries.tile_values,
                leaf * size,
                active_mask,
                tree.tile_values,
                other_leaf * size,
                tree.n_words,
                thresholds.p,
                thresholds.outer,
            )
            ambiguous_rows = 0
            for r in range(height):
                near_mask = ballot(scores[r] <= thresholds.outer) & filled_mask
                ambiguous_rows |= near_mask & ballot(scores[r] > thresholds.inner)
                set_item(out, offset + lanes[r], near_mask)
            for r in range(height if ambiguous_rows != 0 else 0):
                mask = np.int64(get_item(out, offset + lanes[r])) & ALL_LANES
                ambiguous = mask & ballot(scores[r] > thresholds.inner)
                while ambiguous != 0:
                    i = int(get_item(queries.order, leaf * LANES + lanes[r]))
                    j = int(get_item(tree.order, other_leaf * LANES + find_lowest_bit(ambiguous)))
                    if not is_neighbor(queries, i, tree, j, thresholds):
                        mask ^= ambiguous & -ambiguous
                    ambiguous &= ambiguous - 1
                set_item(out, offset + lanes[r], mask)
            for _ in range(height):
                active_mask &= active_mask - 1

    @inline
    def find_neighbors(
        queries: BinaryBVH,
        leaf: int,
        active_mask: int,
        tree: BinaryBVH,
        other_leaf: int,
        thresholds: CachedThresholds,
    ) -> tuple[Lanes, int]:
        known_lanes, neighbor_masks = thresholds.known_lanes, thresholds.neighbor_masks
        n_leaves, entry, known, mirror_known, missing = len(known_lanes), leaf, 0, 0, ALL_LANES
        if n_leaves > 0:
            entry = leaf * n_leaves + other_leaf
            known = np.int64(get_item(known_lanes, entry)) & ALL_LANES
            mirror_known = np.int64(get_item(known_lanes, other_leaf * n_leaves + leaf)) & ALL_LANES
            missing = get_filled_mask(tree, other_leaf) & ~mirror_known
            _fence_memory()
        # Completing the transpose may be less work. It goes to the leaf's spare entry, which no other reads.
        is_mirrored = _count_lanes(missing) < _count_lanes(active_mask & ~known)
        spare_entry = n_leaves * n_leaves + leaf
        first, second, lanes, target = (
            (other_leaf, leaf, missing, spare_entry)
            if is_mirrored
            else (leaf, other_leaf, active_mask & ~known, entry)
        )
        write_masks(queries, first, lanes, tree, second, thresholds, neighbor_masks, target * LANES)
        if is_mirrored:
            masks = _read_masks(neighbor_masks, other_leaf * n_leaves + leaf, mirror_known)
            masks = masks | _read_masks(neighbor_masks, spare_entry, missing)
            if ballot(masks != 0) == 0:
                store_vector(neighbor_masks, entry * LANES, broadcast(np.int32(0)))
            else:
                for lane in range(LANES):
                    set_item(neighbor_masks, entry * LANES + lane, ballot(masks << (LANES - 1 - lane) < 0))
        if n_leaves > 0:
            _fence_memory()
            set_item(known_lanes, entry, ALL_LANES if is_mirrored else known | active_mask)
        return _read_masks(neighbor_masks, entry, active_mask), 0

    return find_neighbors
