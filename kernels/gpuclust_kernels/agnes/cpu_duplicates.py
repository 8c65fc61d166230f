"""Finds duplicate rows with a hash table."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpuclust_kernels.agnes.common import LOW_31, hash_index, load_int
from gpuclust_kernels.agnes.duplicates import LOW_32
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, set_item
from gpuclust_kernels.runtime.cpu.vectors import IntrinsicDefinition
from gpuclust_kernels.runtime.primitives import Array

GOLDEN_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # 2**64 over the golden ratio, as an int64


@intrinsic
def _get_bits(_: Any, value: Any) -> IntrinsicDefinition:
    return types.int64(types.float64), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(types.int64))


@inline
def _hash_row(X: Array, row: int) -> int:
    """A sum of products of the halves of each value, offset by column. Both zeros hash equally."""
    total: Any = np.int64(0)
    n_features = X.shape[1]
    for column in range(n_features):
        bits = _get_bits(get_item(X, row * n_features + column) + 0.0)
        bits += (column + 1) * GOLDEN_MULTIPLIER
        total += (bits & LOW_32) * ((bits >> 32) & LOW_32)
    return hash_index(hash_index(total >> 31) + total + (total >> 62))


@inline
def _compare_rows(X: Array, i: int, j: int) -> bool:
    n_mismatches, n_features = 0, X.shape[1]
    for column in range(n_features):
        n_mismatches += get_item(X, i * n_features + column) != get_item(X, j * n_features + column)
    return n_mismatches == 0


@kernel
def _insert_rows(start: int, stop: int, X: Array, table: Array, first_duplicates: Array) -> None:
    """`table` is probed linearly. An entry is 0, or the hash of a row above its index plus 1."""
    for row in range(start, stop):
        set_item(first_duplicates, row, _hash_row(X, row))  # apart from the probes, so that those overlap
    mask = len(table) - 1
    for row in range(start, stop):
        row_hash = np.int64(get_item(first_duplicates, row))
        index = row_hash & mask
        while True:
            entry = get_item(table, index)
            if entry == 0:
                entry = (row_hash << 31) | (row + 1)
                set_item(table, index, entry)
                break
            if entry >> 31 == row_hash and _compare_rows(X, row, (entry & LOW_31) - 1):
                break
            index = (index + 1) & mask
        set_item(first_duplicates, row, (entry & LOW_31) - 1)


def find_first_duplicates(X: np.ndarray) -> np.ndarray:
    """For each row of `X`, the lowest index of an equal row, as int32."""
    n_rows, n_features = X.shape
    table, first_duplicates = np.zeros(2 << n_rows.bit_length(), np.int64), np.empty(n_rows, np.int32)
    threads.run_parallel(_insert_rows, n_rows, 5 + n_features / 4, X, table, first_duplicates, max_threads=1)
    return first_duplicates


@kernel
def group_duplicates(first_duplicates: Array, weights: Array, indices: Array, totals: Array) -> int:
    """Write the fields of `DistinctRows`, and return their number. `weights` has one for each row or for all.

    `totals` receives the weights. The rows of `indices`, int32 of shape (4, n_rows), receive the distinct
    rows, the originals, the duplicates and scratch values.
    """
    distinct, originals, duplicates, cursors = indices[0], indices[1], indices[2], indices[3]
    n_rows, n_distinct, n_duplicates = len(first_duplicates), 0, 0
    for row in range(n_rows):
        first, weight = load_int(first_duplicates, row), get_item(weights, min(row, len(weights) - 1))
        set_item(totals, first, weight if first == row else get_item(totals, first) + weight)
        set_item(cursors, first, 0 if first == row else get_item(cursors, first) + 1)
    for row in range(n_rows):
        first = load_int(first_duplicates, row)
        count = load_int(cursors, first)
        if first == row:
            total = get_item(weights, 0) * (count + 1) if len(weights) == 1 else get_item(totals, row)
            set_item(distinct, n_distinct, row)
            set_item(totals, n_distinct, total)
            set_item(cursors, row, n_duplicates)
            n_distinct, n_duplicates = n_distinct + 1, n_duplicates + count
        else:
            set_item(originals, count, first)
            set_item(duplicates, count, row)
            set_item(cursors, first, count + 1)
    return n_distinct
