"""A binary bounding volume hierarchy (BVH) over leaves of LANES rows, and the kernels that build it.

Nodes are numbered as in a binary heap: the root is 1, node ``n`` has the children ``2n`` and ``2n + 1``, and
the leaves start at a power of two. The tree therefore stores no pointers. A row's *position* is its index in
the tree's order.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.runtime.lanes import (
    ALL_LANES,
    LANES,
    ballot,
    find_lowest_bit,
    get_thread_mask,
    lane_max,
    lane_min,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable

MIN_SAMPLES, MAX_SAMPLES = 8, 128  # rows sampled from a run to choose its split dimension


class BinaryBVH(NamedTuple):
    X: Array  # (n_rows, n_features): the unmodified rows, for exact distances
    order: Array  # int32: the row index at each position; the last repeats to fill its leaf
    points: Array  # flat (n_leaves, n_dims, LANES): the preprocessed rows
    tile_values: Array  # flat (n_leaves, n_words, LANES): `points`, or their quantized copy
    boxes: Array  # flat (n_nodes, 2, n_dims): the minimum and maximum coordinates
    sizes: Array  # (n_nodes,) int32: the number of rows under each node
    n_dims: int
    n_words: int
    first_leaf: int  # the node number of leaf 0
    height: int  # the number of levels above the leaves


@portable
def get_filled_mask(tree: BinaryBVH, leaf: int) -> int:
    """Return the mask of the lanes of `leaf` that are not padding."""
    return (1 << int(tree.sizes[np.uint64(tree.first_leaf + leaf)])) - 1


@portable
def _sample_column(run: int, column: int, points: Array, keys: Array, span: int) -> tuple[float, float]:
    """Return a run's sampled sum of squared deviations in `column`, and its sample nearest to zero.

    A run is `span` positions. `keys` is the int32 view of the sort keys, with each row index at an even
    offset.
    """
    first = run * span
    n_rows = min(span, keys.shape[0] // 2 - first)
    n_samples = min(n_rows, max(MIN_SAMPLES, min(MAX_SAMPLES, n_rows // 16)))
    base = origin = np.float64(points[keys[2 * first], column])
    stride, total, sum_of_squares = n_rows // n_samples, 0.0, 0.0
    for sample in range(n_samples):
        row = np.uint64(keys[np.uint64(2 * (first + sample * stride))])
        value = np.float64(points[row, np.uint64(column)])
        total += value - base
        sum_of_squares += (value - base) * (value - base)
        origin = value if abs(value) < abs(origin) else origin
    return sum_of_squares - total * total / n_samples, origin


@portable
def choose_split(run: int, points: Array, keys: Array, span: int, columns: Array, origins: Array) -> None:
    """For one run, write the dimension of largest variance to `columns`, and a key origin to `origins`."""
    max_spread = -1.0
    for column in range(points.shape[1]):
        spread, origin = _sample_column(run, column, points, keys, span)
        if spread > max_spread:
            max_spread, columns[run], origins[run] = spread, column, origin


@portable
def write_sort_key(
    i: int,
    points: Array,
    shift: int,
    columns: Array,
    origins: Array,
    scale: float,
    floats: Array,
    words: Array,
) -> None:
    """Write position `i`'s coordinate to the high word of its int64 key, encoded to sort as an integer.

    `floats` and `words` are the float32 and int32 views of the keys. Subtracting the run's origin preserves
    precision far from zero.
    """
    run, row, high_word = np.uint64(i >> shift), np.uint64(words[np.uint64(2 * i)]), np.uint64(2 * i + 1)
    floats[high_word] = (np.float64(points[row, np.uint64(columns[run])]) - origins[run]) * scale
    word = int(words[high_word])
    words[high_word] = word ^ ((word >> 31) & 0x7FFFFFFF)


@portable
def fill_leaf(leaf: int, tree: BinaryBVH, points: Array) -> None:
    """Copy one leaf's rows from `points` (n_rows, n_dims) and fit its box, which is empty for padding."""
    n_dims, size = tree.n_dims, min(max(points.shape[0] - leaf * LANES, 0), LANES)
    box, lanes = (tree.first_leaf + leaf) * 2 * n_dims, get_thread_mask(ALL_LANES if size > 0 else 0)
    tree.sizes[tree.first_leaf + leaf] = size
    while lanes != 0:
        lane = find_lowest_bit(lanes)
        row = np.uint64(tree.order[np.uint64(leaf * LANES + lane)])
        for column in range(n_dims):
            tree.points[np.uint64((leaf * n_dims + column) * LANES + lane)] = points[row, np.uint64(column)]
        lanes &= lanes - 1
    for column in range(n_dims):
        if size > 0:
            values = load_lanes(tree.points, (leaf * n_dims + column) * LANES)
            tree.boxes[box + column], tree.boxes[box + n_dims + column] = lane_min(values), lane_max(values)
            if ballot(values == values) != ALL_LANES:  # a missing value matches any other
                tree.boxes[box + column], tree.boxes[box + n_dims + column] = -math.inf, math.inf
        else:
            tree.boxes[box + column], tree.boxes[box + n_dims + column] = math.inf, -math.inf


@portable
def merge_boxes(i: int, first: int, boxes: Array, sizes: Array, n_dims: int) -> None:
    """Compute the box and size of node ``first + i`` from its children."""
    node = first + i
    sizes[node] = sizes[2 * node] + sizes[2 * node + 1]
    for column in range(n_dims):
        index = 2 * node * n_dims + column
        left = 4 * node * n_dims + column
        right = (4 * node + 2) * n_dims + column
        boxes[index] = min(boxes[left], boxes[right])
        boxes[index + n_dims] = max(boxes[left + n_dims], boxes[right + n_dims])


@portable
def find_leaf_minimum(leaf: int, values: Array, minima: Array) -> None:
    """Reduce one leaf of `values` (n_positions,) into its node of `minima` (n_nodes,)."""
    minima[minima.shape[0] // 2 + leaf] = lane_min(load_lanes(values, leaf * LANES))


@portable
def merge_minima(i: int, first: int, minima: Array) -> None:
    minima[first + i] = min(minima[2 * (first + i)], minima[2 * (first + i) + 1])


@portable
def merge_sums(i: int, first: int, sums: Array) -> None:
    sums[first + i] = sums[2 * (first + i)] + sums[2 * (first + i) + 1]


@cache
def make_compactness_kernel(accumulate: Callable[..., Any], dtype: type) -> Callable[..., None]:
    @portable
    def flag_compact_node(i: int, tree: BinaryBVH, limit: float, p: float, is_compact: Array) -> None:
        """Flag node ``i + 1`` if half of its box's diagonal scores at most `limit`.

        Only such a node can lie entirely within `limit` of a row.
        """
        node = i + 1
        score, box = dtype(0), 2 * node * tree.n_dims
        for column in range(tree.n_dims):
            extent = tree.boxes[box + tree.n_dims + column] - tree.boxes[box + column]
            score = accumulate(score, extent * dtype(0.5), dtype(0), p)
        is_compact[node] = 1 if score <= limit else 0

    return flag_compact_node
