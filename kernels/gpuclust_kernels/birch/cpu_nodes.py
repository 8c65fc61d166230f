"""Searches within one node of the CF tree: a float32 sketch of its means filters, and exact distances refine.

A node's sketch is split into blocks of BLOCK entries. A block stores one quad (TRANSPOSE_WIDTH columns) of
each entry at a time, so a search fills its vectors for any `n_features`, and an update takes one store per
quad.

Rounding to float32 moves a row ``q`` by at most ``u |q|``, with ``u = 2**-24``, and an entry at distance
``r`` from it by at most ``u (|q| + r)``. The root of their score is therefore ``r`` to within ``2 u |q|`` and
a relative error. ABS_ERROR_PER_NORM covers the first term twice over, and `Sketch.rel_factor` the second.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gpuclust_kernels.distances.exact import compute_sqeuclidean
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    get_item,
    load_partial,
    load_vector,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import (
    IntrinsicDefinition,
    Vector,
    ballot,
    bitcast_vector,
    cast_vector,
    emit_shuffle,
    lane_max,
    lane_min,
    make_reduction,
    splat,
)
from gpuclust_kernels.runtime.primitives import Array, Number, fma

BLOCK = 16
TILE = BLOCK * TRANSPOSE_WIDTH
ABS_ERROR_PER_NORM = 5 * 2.0**-24  # times the norm of the sketched row
MIN_ABS_ERROR = 1e-17  # covers what underflows in float32
MAX_SCORE = 1e37  # a sum above this may have overflowed
AMBIGUITY_SLACK = 2.0**-11  # two best scores within this relative difference need exact distances
MAX_KEY = 2**31 - 1


class GrowableTree(NamedTuple):
    """`CFTreeArrays` with spare capacity. `means` is zero-padded to a multiple of TRANSPOSE_WIDTH columns."""

    counts: Array
    means: Array
    deviations: Array
    children: Array
    node_entries: Array
    sizes: Array  # (n_nodes,): the number of entries in each node
    counters: Array  # the root, and the numbers of nodes, of entries and of levels


class Sketch(NamedTuple):
    values: Array  # float32, a row for each node: (mean - origin) * scale, and infinity in empty slots
    origin: Array
    scale: float
    rel_factor: float
    slots: Array  # int32 slot indices: 0, 1, 2 and so on
    slot_mask: int  # the low bits of a score, which are replaced by its slot index
    query: Array  # scratch: the sketch of the query row
    scores: Array  # scratch: the score of each slot of the last node searched


@intrinsic
def _repeat_quad(_: Any, quad: Any) -> IntrinsicDefinition:
    lane_indices = [lane % TRANSPOSE_WIDTH for lane in range(BLOCK)]
    return Vector(quad.dtype, BLOCK)(quad), lambda c, b, s, args: emit_shuffle(
        b, args[0], args[0], lane_indices
    )


@intrinsic
def _sum_adjacent_lanes(_: Any, first: Any, second: Any) -> IntrinsicDefinition:
    """Return the sums of adjacent lane pairs of `first`, followed by those of `second`."""

    def emit_sums(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        evens, odds = (
            emit_shuffle(builder, args[0], args[1], range(offset, 2 * BLOCK, 2)) for offset in (0, 1)
        )
        return builder.fadd(evens, odds)

    return first(first, second), emit_sums


@intrinsic
def _sum_lanes(_: Any, vector: Any) -> IntrinsicDefinition:
    return make_reduction(ir.IRBuilder.fadd)(vector)


@inline
def _transform_quad(sketch: Sketch, quad: Number, column: int) -> Number:
    return (quad - load_vector(sketch.origin, column, TRANSPOSE_WIDTH)) * sketch.scale


@inline
def get_slot_offset(tree: GrowableTree, sketch: Sketch, node: int, slot: int) -> int:
    """Return the offset of a slot's first quad in `sketch.values`. Column ``c`` is ``c * BLOCK`` further."""
    slot_in_block = slot & (BLOCK - 1)
    return (
        node * sketch.values.shape[1]
        + (slot - slot_in_block) * tree.means.shape[1]
        + slot_in_block * TRANSPOSE_WIDTH
    )


@inline
def sketch_quad(sketch: Sketch, start: int, column: int, quad: Number) -> None:
    store_vector(
        sketch.values, start + column * BLOCK, cast_vector(_transform_quad(sketch, quad, column), np.float32)
    )


@inline
def get_entry(tree: GrowableTree, node: int, slot: int) -> Number:
    return np.int64(get_item(tree.node_entries, node * tree.node_entries.shape[1] + slot))


@inline
def sketch_slot(tree: GrowableTree, sketch: Sketch, node: int, slot: int) -> None:
    n_features, start = tree.means.shape[1], get_slot_offset(tree, sketch, node, slot)
    entry = get_entry(tree, node, slot)
    for column in range(0, n_features, TRANSPOSE_WIDTH):
        sketch_quad(
            sketch, start, column, load_vector(tree.means, entry * n_features + column, TRANSPOSE_WIDTH)
        )


@inline
def clear_slot(tree: GrowableTree, sketch: Sketch, node: int, slot: int) -> None:
    store_vector(
        sketch.values, get_slot_offset(tree, sketch, node, slot), splat(math.inf, np.float32, TRANSPOSE_WIDTH)
    )


@inline
def sketch_node(tree: GrowableTree, sketch: Sketch, node: int) -> None:
    for offset in range(0, sketch.values.shape[1], BLOCK):
        store_vector(
            sketch.values, node * sketch.values.shape[1] + offset, splat(math.inf, np.float32, BLOCK)
        )
    for slot in range(get_item(tree.sizes, node)):
        sketch_slot(tree, sketch, node, slot)


@inline
def set_query(tree: GrowableTree, sketch: Sketch, entry: int) -> float:
    """Make `entry` the query, and return the square of its absolute error bound."""
    n_features, squares = tree.means.shape[1], splat(0, np.float64, TRANSPOSE_WIDTH)
    for column in range(0, n_features, TRANSPOSE_WIDTH):
        quad = _transform_quad(
            sketch, load_vector(tree.means, entry * n_features + column, TRANSPOSE_WIDTH), column
        )
        store_vector(sketch.query, column, cast_vector(quad, np.float32))
        squares = fma(quad, quad, squares)
    return ABS_ERROR_PER_NORM * ABS_ERROR_PER_NORM * _sum_lanes(squares) + MIN_ABS_ERROR * MIN_ABS_ERROR


@inline
def _add_squares(total: Number, values: Array, offset: int, query: Number) -> Number:
    diffs = load_vector(values, offset, BLOCK) - query
    return fma(diffs, diffs, total)


@inline
def _score_block(sketch: Sketch, node: int, first: int) -> Number:
    """Return the query's squared distances to the BLOCK slots from `first`, and store them in `scores`."""
    values, n_features = sketch.values, len(sketch.query)
    a = b = c = d = splat(0, np.float32, BLOCK)
    column, offset = 0, node * values.shape[1] + first * n_features
    while True:
        query = _repeat_quad(load_vector(sketch.query, column, TRANSPOSE_WIDTH))
        a = _add_squares(a, values, offset, query)
        b = _add_squares(b, values, offset + BLOCK, query)
        c = _add_squares(c, values, offset + 2 * BLOCK, query)
        d = _add_squares(d, values, offset + 3 * BLOCK, query)
        column, offset = column + TRANSPOSE_WIDTH, offset + TILE
        if column >= n_features:
            break
    scores = _sum_adjacent_lanes(_sum_adjacent_lanes(a, b), _sum_adjacent_lanes(c, d))
    store_vector(sketch.scores, first, scores)
    return scores


@inline
def _compute_candidate_threshold(sketch: Sketch, score: Number, abs_error: float) -> float:
    """Return the score above which a pair is certainly farther apart than a pair with `score`."""
    root = (math.sqrt(np.float64(score)) + math.sqrt(abs_error)) * sketch.rel_factor
    return root * root


@inline
def compute_sq_distance(tree: GrowableTree, entry: int, other: int) -> float:
    first: Number = np.uint64(entry)
    second: Number = np.uint64(other)
    return compute_sqeuclidean(tree.means, first, tree.means, second, 2.0)


@inline
def compute_sq_distance_by_quads(tree: GrowableTree, entry: int, other: int) -> float:
    """Return the squared distance, summed in the order that `MergeLimits` specifies for a cost."""
    n_features, squares = tree.means.shape[1], splat(0, np.float64, TRANSPOSE_WIDTH)
    for column in range(0, n_features, TRANSPOSE_WIDTH):
        diffs = load_vector(tree.means, entry * n_features + column, TRANSPOSE_WIDTH) - load_vector(
            tree.means, other * n_features + column, TRANSPOSE_WIDTH
        )
        squares += diffs * diffs
    return _sum_lanes(squares)


@inline
def _find_nearest_exact(tree: GrowableTree, sketch: Sketch, node: int, entry: int, threshold: float) -> int:
    best, min_value = 0, math.inf
    for slot in range(get_item(tree.sizes, node)):
        other = get_entry(tree, node, slot)
        if other != entry and not (get_item(sketch.scores, slot) > threshold and threshold < MAX_SCORE):
            sq_distance = compute_sq_distance(tree, entry, other)
            if sq_distance < min_value:
                best, min_value = slot, sq_distance
    return best


@inline
def find_nearest_slot(tree: GrowableTree, sketch: Sketch, node: int, entry: int, abs_error: float) -> int:
    """Return the slot nearest to `entry`, the query. If `entry` is in `node`, its slot must be cleared.

    Non-negative floats order like their bit patterns, so the minimum of keys that end in the slot index also
    gives the slot. A square root would stall the next row, so the first test uses
    ``(a + b)**2 <= (1 + s) a**2 + (1 + 1 / s) b**2``, with ``s = AMBIGUITY_SLACK``.
    """
    best = second = splat(MAX_KEY, np.int32, BLOCK)
    first, size = 0, get_item(tree.sizes, node)
    while True:
        keys = bitcast_vector(_score_block(sketch, node, first), np.int32) & ~sketch.slot_mask
        keys |= load_vector(sketch.slots, first, BLOCK)
        best, second = min(best, keys), min(second, max(best, keys))
        first += BLOCK
        if first >= size:
            break
    min_value = lane_min(best)
    score, factor = np.int32(min_value).view(np.float32), sketch.rel_factor * sketch.rel_factor
    threshold = fma(
        score,
        np.float32(factor * (1 + AMBIGUITY_SLACK)),
        np.float32(factor * (1 + 1 / AMBIGUITY_SLACK) * abs_error),
    )
    limit = np.float32(threshold).view(np.int32)
    if (
        threshold < np.float32(MAX_SCORE)
        and ballot(((best <= limit) & (best != min_value)) | (second <= limit)) == 0
    ):
        return min_value & sketch.slot_mask
    return _find_nearest_exact(
        tree, sketch, node, entry, _compute_candidate_threshold(sketch, score, abs_error)
    )


@inline
def _score_later_slots(tree: GrowableTree, sketch: Sketch, node: int, slot: int) -> tuple[float, float]:
    """Score `slot` against at least the later slots. Return the maximum score and its squared error bound."""
    size, abs_error = get_item(tree.sizes, node), set_query(tree, sketch, get_entry(tree, node, slot))
    slot_max_scores = splat(0, np.float32, BLOCK)
    for first in range(slot & -BLOCK, size, BLOCK):
        _score_block(sketch, node, first)
        slot_max_scores = max(load_partial(sketch.scores, first, size - first, BLOCK, 0), slot_max_scores)
    return lane_max(slot_max_scores), abs_error


@inline
def find_farthest_slots(
    tree: GrowableTree, sketch: Sketch, node: int, slot_max_scores: Array
) -> tuple[int, int]:
    """Return the first pair of slots at the maximum distance. `slot_max_scores` is scratch."""
    size, max_score, abs_error = get_item(tree.sizes, node), 0.0, 0.0
    for slot in range(size):
        score, slot_sq_abs_error = _score_later_slots(tree, sketch, node, slot)
        set_item(slot_max_scores, slot, score)
        max_score, abs_error = max(max_score, min(score, MAX_SCORE)), max(abs_error, slot_sq_abs_error)
    first, second, max_sq_distance = 0, 1, -1.0
    for slot in range(size):
        if _compute_candidate_threshold(sketch, get_item(slot_max_scores, slot), abs_error) < max_score:
            continue
        _score_later_slots(tree, sketch, node, slot)
        for other in range(slot + 1, size):
            if (
                not _compute_candidate_threshold(sketch, get_item(sketch.scores, other), abs_error)
                < max_score
            ):
                sq_distance = compute_sq_distance(
                    tree, get_entry(tree, node, slot), get_entry(tree, node, other)
                )
                if sq_distance > max_sq_distance:
                    first, second, max_sq_distance = slot, other, sq_distance
    return first, second
