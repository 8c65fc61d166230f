"""Distances from sparse queries to all rows of a sparse matrix, through its inverted index.

The work is proportional to the columns that pairs of rows share, plus one step for each pair.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.sparse.rows import (
    COSINE,
    EUCLIDEAN,
    SparseRows,
    compute_merged_distance,
    convert_dot_to_cosine,
    convert_dot_to_square,
    get_column,
    get_entry_range,
    get_value,
)
from gpuclust_kernels.sparse.teams import get_rank, get_size, synchronize_team


class DistanceBlock(NamedTuple):
    X: SparseRows
    queries: Array  # int64: rows of `X`
    Y: SparseRows
    metric_id: int
    distances: Array  # flat float64, (n_queries, len(Y))


@portable
def _find_first_entry(index: SparseRows, start: int, stop: int, min_row: int) -> int:
    """Return the first entry from `start` to `stop` whose row is at least `min_row`, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        is_below = get_column(index, middle) < min_row
        start, stop = select(is_below, middle + 1, start), select(is_below, stop, middle)
    return start


@portable
def _add_products(block: DistanceBlock, index: SparseRows, i: int, offset: int, low: int, high: int) -> None:
    """Add query `i`'s dot products with rows `low` to `high`, column by column as the definition does."""
    out = block.distances
    first, last = get_entry_range(block.X.starts, i)
    for entry in range(first, last):
        value = get_value(block.X, entry)
        start, stop = get_entry_range(index.starts, get_column(block.X, entry))
        start = _find_first_entry(index, start, min(stop, start + low), low)
        stop = _find_first_entry(index, start, min(stop, start + high - low), high)
        synchronize_team()
        if stop - start == high - low:  # every row stores the column, so the loop can be vectorized
            for j in range(get_rank(), high - low, get_size()):
                out[np.uint64(offset + low + j)] += multiply_unfused(value, get_value(index, start + j))
        else:
            for posting in range(start + get_rank(), stop, get_size()):
                position = np.uint64(offset + get_column(index, posting))
                out[position] += multiply_unfused(value, get_value(index, posting))
    synchronize_team()


@portable
def fill_segment(item: int, block: DistanceBlock, index: SparseRows, segment_rows: int) -> None:
    """One team: fill the distances from one query to `segment_rows` consecutive rows of `block.Y`.

    `index` is the transpose of `block.Y`. Cosine distances are exact. A Euclidean distance comes from the dot
    product unless that cancels, so equal rows give exactly 0.
    """
    n_queries, n_rows, out = block.queries.shape[0], block.Y.squares.shape[0], block.distances
    low, query = item // n_queries * segment_rows, item % n_queries
    high, offset, i = min(low + segment_rows, n_rows), query * n_rows, block.queries[np.uint64(query)]
    for j in range(low + get_rank(), high, get_size()):
        out[np.uint64(offset + j)] = 0.0
    _add_products(block, index, i, offset, low, high)
    xx, squares = block.X.squares[np.uint64(i)], block.Y.squares
    if block.metric_id == COSINE:
        for j in range(low + get_rank(), high, get_size()):
            position = np.uint64(offset + j)
            out[position] = convert_dot_to_cosine(out[position], xx, squares[np.uint64(j)])
        return
    merge_count = 0
    for j in range(low + get_rank(), high, get_size()):
        position = np.uint64(offset + j)
        square = convert_dot_to_square(out[position], xx, squares[np.uint64(j)])
        merge_count += select(square < 0.0, 1, 0)
        out[position] = square
    if block.metric_id == EUCLIDEAN:
        for j in range(low + get_rank(), high, get_size()):
            square = out[np.uint64(offset + j)]
            out[np.uint64(offset + j)] = select(square < 0.0, square, math.sqrt(abs(square)))
    if merge_count > 0:
        for j in range(low + get_rank(), high, get_size()):
            if out[np.uint64(offset + j)] < 0.0:
                out[np.uint64(offset + j)] = compute_merged_distance(block.X, i, block.Y, j, block.metric_id)
