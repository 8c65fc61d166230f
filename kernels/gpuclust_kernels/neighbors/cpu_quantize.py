"""Quantizes a BVH's high-dimensional rows to int16, which the tile processes faster than float32.

A sum of squared differences can end once it exceeds a radius, and with VNNI it may saturate beyond it. In
other cases, the step is large enough for every squared distance to fit int32. Then
``|a|**2 + |b|**2 - 2 * a.b`` is exact even if its terms wrap around. For that form, each row's squared norm
is stored after its last dimension.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem

from gpuclust_kernels.distances.cpu_leaf_tile import get_max_tile_height, make_leaf_tile
from gpuclust_kernels.distances.cpu_quantized import (
    ADD_PRODUCTS,
    FLOAT32_ROUNDING_CONSTANT,
    HAS_INT16_DOT,
    HAS_VNNI,
    add_squared_diffs,
)
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.distances.metric_ops import add_square
from gpuclust_kernels.neighbors.bvh import BinaryBVH
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import empty_aligned, get_item, load_vector, store_vector
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, lane_max, scale_vectors, splat
from gpuclust_kernels.runtime.lanes import LANES, Lanes
from gpuclust_kernels.runtime.primitives import Array

MIN_DIMS_FOR_QUANTIZATION = 32  # with fewer, most of the time is spent outside the tile
MAX_STEPS = 32000  # across any dimension, so that differences fit int16
MAX_STEPS_IN_RADIUS = 46000  # so that a sum reaches 2**31 only beyond the radius, or the rows' diameter
MAX_ERROR_FRACTION = 4e-3  # of the radius; a larger error leaves too many pairs ambiguous
# Without a radius, the error may be this fraction of the diagonal of all but the smallest leaves' boxes.
MAX_DIAGONAL_FRACTION, DIAGONAL_QUANTILE = 2e-3, 0.02
# Without VNNI, products take two instructions and differences three. Differences are faster if the radius is
# below this fraction of the typical distance, because most of their sums then end early.
MAX_RADIUS_FRACTION, SAMPLE_LEAVES = 0.5, 32
_MAX_INT32 = 2**31 - 1
_add_products = ADD_PRODUCTS[16]


@kernel
def _round_leaves(start: int, stop: int, tree: BinaryBVH, origin: Array, inverse_step: float) -> None:
    n_dims, n_words = tree.n_dims, tree.n_words
    for leaf in range(start, stop):
        for word_index in range((n_dims + 1) // 2):
            word = splat(0, np.int32, LANES)
            for column in range(2 * word_index, min(2 * word_index + 2, n_dims)):
                values = load_vector(tree.points, (leaf * n_dims + column) * LANES, LANES)
                steps = (values - get_item(origin, column)) * inverse_step
                rounded = (steps + FLOAT32_ROUNDING_CONSTANT) - FLOAT32_ROUNDING_CONSTANT
                word = word | (cast_vector(rounded, np.int32) << (16 * (column & 1)))
            store_vector(tree.tile_values, (leaf * n_words + word_index) * LANES, word)


@kernel
def _find_max_square(start: int, stop: int, tree: BinaryBVH, center: Array) -> float:
    """Return the largest squared distance from `center` to a row of leaves `start` to `stop`."""
    max_squares = splat(0, np.float32, LANES)
    for leaf in range(start, stop):
        squares = splat(0, np.float32, LANES)
        for column in range(tree.n_dims):
            values = load_vector(tree.points, (leaf * tree.n_dims + column) * LANES, LANES)
            squares = add_square(squares, values, get_item(center, column), 2.0)
        max_squares = max(max_squares, squares)
    return lane_max(max_squares)


@kernel
def _write_squared_lengths(start: int, stop: int, tile_values: Array, n_words: int) -> None:
    for leaf in range(start, stop):
        total = splat(0, np.int32, LANES)
        for index in range(n_words - 1):
            word = load_vector(tile_values, (leaf * n_words + index) * LANES, LANES)
            total = _add_products(total, word, word, 0)
        store_vector(tile_values, (leaf * n_words + n_words - 1) * LANES, total)


@cache
def _make_product_tile() -> LeafTile:
    # A sum of products cannot end early, so the tile without that test is faster, unless it is shorter.
    multiply, height, _ = make_leaf_tile(_add_products, np.int32, 1)
    if height < get_max_tile_height(np.int32):
        multiply, height, _ = make_leaf_tile(_add_products, np.int32, MIN_DIMS_FOR_QUANTIZATION)

    @inline
    def score_rows(
        queries: Array,
        query_offset: int,
        active_mask: int,
        rows: Array,
        row_offset: int,
        n_words: int,
        p: float,
        cutoff: float,
    ) -> tuple[Any, Lanes]:
        """`p` is the squared quantization step."""
        lanes, totals = multiply(
            queries, query_offset, active_mask, rows, row_offset, n_words - 1, p, np.int32(_MAX_INT32)
        )
        lengths_offset = (n_words - 1) * LANES
        lengths = load_vector(rows, row_offset + lengths_offset, LANES)
        for r in range(height):
            query_length = get_item(queries, query_offset + lengths_offset + lanes[r])
            totals = tuple_setitem(totals, r, lengths + query_length - totals[r] - totals[r])
        return lanes, scale_vectors(totals, p)

    return LeafTile(score_rows, height, np.float32)


@cache
def _make_difference_tile() -> LeafTile:
    sum_squares, height, _ = make_leaf_tile(add_squared_diffs, np.int32, MIN_DIMS_FOR_QUANTIZATION)

    @inline
    def score_rows(
        queries: Array,
        query_offset: int,
        active_mask: int,
        rows: Array,
        row_offset: int,
        n_words: int,
        p: float,
        cutoff: float,
    ) -> tuple[Any, Lanes]:
        """`p` is the squared quantization step."""
        lanes, totals = sum_squares(
            queries, query_offset, active_mask, rows, row_offset, n_words, p, np.int32(cutoff / p * 1.00001)
        )
        return lanes, scale_vectors(totals, p)

    return LeafTile(score_rows, height, np.float32)


def _compute_diagonals(boxes: np.ndarray) -> np.ndarray:
    return np.linalg.norm(boxes[..., 1, :] - boxes[..., 0, :].astype(np.float64), axis=-1)


def _compute_max_distance(tree: BinaryBVH, center: np.ndarray) -> float:
    n_leaves = len(tree.order) // LANES
    return math.sqrt(max(threads.run_parallel(_find_max_square, n_leaves, 2 * tree.n_dims, tree, center)))


def _can_exit_early(tree: BinaryBVH, radius: float) -> bool:
    """Whether the distances of sampled pairs are far enough beyond `radius` to abandon most sums."""
    leaves = tree.points.reshape(-1, tree.n_dims, LANES)
    sample = leaves[:: -(-len(leaves) // SAMPLE_LEAVES)]
    return radius < MAX_RADIUS_FRACTION * np.median(
        np.linalg.norm(sample[..., 0] - sample[::-1, :, -1], axis=1)
    )


def quantize_tree(
    trees: list[BinaryBVH], radius: float | None
) -> tuple[list[BinaryBVH], LeafTile, float, float] | None:
    """Return the quantized `trees`, their tile, its `p`, and a bound on the absolute distance error.

    With `radius` None, the leaves of the first tree set the required resolution. The result is None if the
    CPU lacks the instructions, or if the rows' range is too large for that resolution.
    """
    first, n_dims = trees[0], trees[0].n_dims
    if not HAS_INT16_DOT or n_dims < MIN_DIMS_FOR_QUANTIZATION or first.points.dtype != np.float32:
        return None
    roots = np.array([tree.boxes.reshape(-1, 2, n_dims)[1] for tree in trees])
    low, high = roots[:, 0].min(axis=0), roots[:, 1].max(axis=0)
    if radius is None:
        boxes = first.boxes.reshape(-1, 2, n_dims)[first.first_leaf :][: max(1, len(first.X) // LANES)]
        max_error = MAX_DIAGONAL_FRACTION * float(np.quantile(_compute_diagonals(boxes), DIAGONAL_QUANTILE))
    else:
        max_error = MAX_ERROR_FRACTION * radius
    max_distance = radius or 0.0
    if radius is None or not HAS_VNNI:
        max_distance = max(
            max_distance, *(2 * _compute_max_distance(tree, (low + high) / 2) for tree in trees)
        )
    uses_products = radius is None or (not HAS_VNNI and not _can_exit_early(first, radius))
    step = max(float((high - low).max()) / MAX_STEPS, max_distance / MAX_STEPS_IN_RADIUS)
    error = 1.02 * step * math.sqrt(n_dims)  # half a step in each column of each row, and float32's roundings
    if not (error <= max_error and 2.0**-50 < step < 2.0**40):
        return None
    tile = _make_product_tile() if uses_products else _make_difference_tile()
    return [_round_tree(tree, low, step, uses_products) for tree in trees], tile, step * step, error


def _round_tree(tree: BinaryBVH, origin: np.ndarray, step: float, has_lengths: bool) -> BinaryBVH:
    n_leaves, n_words = len(tree.order) // LANES, (tree.n_dims + 1) // 2 + has_lengths
    tree = tree._replace(tile_values=empty_aligned(n_leaves * n_words * LANES, np.int32), n_words=n_words)
    threads.run_parallel(_round_leaves, n_leaves, 5 * tree.n_dims, tree, origin, np.float32(1 / step))
    if has_lengths:
        threads.run_parallel(_write_squared_lengths, n_leaves, tree.n_dims, tree.tile_values, n_words)
    return tree
