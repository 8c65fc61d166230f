"""Finds duplicate rows by sorting keys that hold a row's hash above its index."""

import numpy as np

from gpuclust_kernels.agnes.common import LOW_31, hash_index
from gpuclust_kernels.runtime.primitives import Array, select
from gpuclust_kernels.runtime.registry import portable

LOW_32 = 2**32 - 1


@portable
def _hash_row(X: Array, words: Array, i: int) -> int:
    """Hash row `i` of `X`, given as the int32 `words`. Positive and negative zero hash equally."""
    total, shift = 0, words.shape[1] // X.shape[1] - 1
    for index in range(words.shape[1]):
        word = np.int64(words[np.uint64(i), np.uint64(index)])
        word = select(X[np.uint64(i), np.uint64(index >> shift)] != 0, word, np.int64(0))
        total += hash_index(word + (word >> 16) + index * 0x3C6EF372)
    return total


@portable
def _compare_rows(X: Array, i: int, j: int) -> bool:
    column = 0
    while column < X.shape[1] and X[np.uint64(i), np.uint64(column)] == X[np.uint64(j), np.uint64(column)]:
        column += 1
    return column == X.shape[1]


@portable
def compute_row_key(i: int, X: Array, words: Array, keys: Array) -> None:
    """One item is a row of `X`. Write its sort key to `keys`, an int64 array of shape (n_rows,)."""
    keys[np.uint64(i)] = ((_hash_row(X, words, i) & LOW_32) << 31) | i


@portable
def find_first_duplicate(index: int, X: Array, keys: Array, first_duplicates: Array) -> None:
    """One item is an entry of the sorted `keys`. Store the lowest index of a row equal to its row.

    `first_duplicates` has shape (n_rows,) and starts as 0, 1, 2 and so on.
    """
    row, hash_bits = keys[np.uint64(index)] & LOW_31, keys[np.uint64(index)] & ~LOW_31
    if index > 0 and keys[np.uint64(index - 1)] >= hash_bits:
        start, stride = index - 1, 1
        while stride > 0:  # exponential search for the first key with the same hash
            if start >= stride and keys[np.uint64(start - stride)] >= hash_bits:
                start, stride = start - stride, 2 * stride
            else:
                stride >>= 1
        while start < index and not _compare_rows(X, row, keys[np.uint64(start)] & LOW_31):
            start += 1
        first_duplicates[np.uint64(row)] = keys[np.uint64(start)] & LOW_31
