"""CPU primitives of AGNES. A team is one thread, and a sequential union-find builds the linkage matrix."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from gpuclust_kernels.agnes import teams
from gpuclust_kernels.agnes.common import load_int
from gpuclust_kernels.agnes.search import RowTile
from gpuclust_kernels.agnes.wide_bvh import WideBVH
from gpuclust_kernels.distances.cpu_leaf_tile import get_max_tile_height
from gpuclust_kernels.distances.cpu_tile import make_dense_tile
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, prefetch_line, set_item
from gpuclust_kernels.runtime.cpu.vectors import implements
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array

TEAM_WARPS = 1
SEQUENTIAL_MERGE_STEPS = 400  # the fixed cost of one sequential merge, mostly queue updates
BLOCK_SIDE = 1024  # a square block of distances stays in the last-level cache until it is reduced
MAX_MATRIX_BYTES = 2**31  # a matrix up to this size is used as soon as it is faster
MATRIX_ENTRY_STEPS = 8  # what filling and merging spend on an entry of the matrix
MAX_ROWS_FOR_DIRECT_MATRIX = 1024  # a matrix this small takes less time than building and searching a tree
MIN_FEATURES_FOR_DIRECT_MATRIX = 65  # searching such rows costs more than the matrix entries that it saves
PREFETCH_DISTANCE = 16  # in merges; enough to hide a cache miss

implements(teams.get_team_rank)(
    lambda: (types.int64(), lambda c, b, signature, args: c.get_constant(types.int64, 0))
)
implements(teams.get_team_size)(
    lambda: (types.int64(), lambda c, b, signature, args: c.get_constant(types.int64, 1))
)
implements(teams.sync_team)(lambda: (types.none(), lambda c, b, signature, args: c.get_dummy_value()))

for_each_team = threads.for_each


@cache
def _make_flag_item(predicate: Callable[..., bool]) -> Callable[..., None]:
    @inline
    def set_flag(i: int, flags: Array, args: tuple[Any, ...]) -> None:
        flags[np.uint64(i)] = predicate(i, *args)

    return set_flag


def find_indices(predicate: Callable[..., bool], n_items: int, *args: Any) -> np.ndarray:
    """The int32 indices i below `n_items` for which ``predicate(i, *args)`` holds, ascending."""
    flags = np.empty(n_items, bool)
    threads.for_each(_make_flag_item(predicate), n_items, 2, flags, args)
    return np.flatnonzero(flags).astype(np.int32)


@cache
def make_row_tile(accumulate: Callable[..., Any], dtype: type) -> RowTile:
    height = get_max_tile_height(dtype)
    fold = make_dense_tile(accumulate, height, LANES)

    @inline
    def score_rows(bvh: WideBVH, starts: Array, offset: int, leaf: int) -> Any:
        panel = leaf * bvh.n_dims * LANES
        return fold(bvh.panels, panel, bvh.rows, starts[offset:], 0, bvh.n_dims, bvh.p, None)

    return RowTile(score_rows, height, LANES)


@inline
def _find_root(sets: Array, row: int) -> int:
    parent = int(get_item(sets, 2 * row))
    while parent >= 0:
        grandparent = int(get_item(sets, 2 * parent))
        set_item(sets, 2 * row, grandparent if grandparent >= 0 else parent)
        row, parent = parent, grandparent
    return row


@kernel
def _assign_nodes(
    start: int, stop: int, firsts: Array, seconds: Array, heights: Array, sets: Array, matrix: Array
) -> None:
    """One item is a merge. `sets` is (n_rows, 2): a row's parent, or a root's negated size and node."""
    for row in range(len(sets) if start == 0 else 0):
        set_item(sets, 2 * row, -1)
        set_item(sets, 2 * row + 1, row)
    for i in range(start, stop):
        prefetch_index = min(i + PREFETCH_DISTANCE, stop - 1)
        prefetch_line(sets, 2 * get_item(firsts, prefetch_index))
        prefetch_line(sets, 2 * get_item(seconds, prefetch_index))
        a, b = _find_root(sets, load_int(firsts, i)), _find_root(sets, load_int(seconds, i))
        first_node = get_item(sets, 2 * a + 1)
        second_node = get_item(sets, 2 * b + 1)
        size = get_item(sets, 2 * a) + get_item(sets, 2 * b)
        large, small = (a, b) if get_item(sets, 2 * a) <= get_item(sets, 2 * b) else (b, a)
        set_item(sets, 2 * small, large)
        set_item(sets, 2 * large, size)
        set_item(sets, 2 * large + 1, len(sets) + i)
        set_item(matrix, 4 * i, min(first_node, second_node))
        set_item(matrix, 4 * i + 1, max(first_node, second_node))
        set_item(matrix, 4 * i + 2, get_item(heights, i))
        set_item(matrix, 4 * i + 3, -size)


def build_linkage_matrix(firsts: np.ndarray, seconds: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The linkage matrix of sorted merges, each given by one row of either cluster."""
    n_merges = len(heights)
    sets, matrix = np.empty((n_merges + 1, 2), np.int32), np.empty((n_merges, 4))
    heights = np.ascontiguousarray(heights, np.float64)
    threads.run_parallel(_assign_nodes, n_merges, 20, firsts, seconds, heights, sets, matrix, max_threads=1)
    return matrix
