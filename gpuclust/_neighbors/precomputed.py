"""The k smallest precomputed distances of each row. A square matrix's diagonal counts as 0."""

from collections.abc import Iterator

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, PrecomputedDistances

BYTES_PER_ENTRY = 32  # of a block of dense rows: its keys and their temporaries


def _iterate_keys(
    backend: Backend, precomputed: PrecomputedDistances, has_diagonal: bool
) -> Iterator[tuple[slice, Array]]:
    """Blocks of dense rows as integers in the same order, because CuPy flushes float32 subnormals to zero."""
    words = precomputed.values.reshape(len(precomputed), -1).view(f"i{precomputed.values.itemsize}")
    n_features = words.shape[1]
    block_size = max(1, backend.get_chunk_bytes(0) // (BYTES_PER_ENTRY * n_features))
    for start in range(0, len(words), block_size):
        keys = backend.xp.maximum(words[start : start + block_size], 0)  # -0.0 is negative as an integer
        if has_diagonal:
            keys.reshape(-1)[start :: n_features + 1] = 0
        yield slice(start, start + block_size), keys


def _decode_keys(backend: Backend, keys: Array) -> Array:
    return backend.cast(keys.view(f"f{keys.itemsize}"), np.float64)


def _find_dense_nearest(
    backend: Backend, precomputed: PrecomputedDistances, k: int, has_diagonal: bool
) -> tuple[Array, Array]:
    xp = backend.xp
    indices, distances = xp.empty((len(precomputed), k), np.int64), xp.empty((len(precomputed), k))
    for block, keys in _iterate_keys(backend, precomputed, has_diagonal):
        kth = xp.partition(keys, k - 1, axis=1)[:, k - 1 : k]
        is_closer, is_tied = keys < kth, keys == kth
        is_tied &= xp.cumsum(is_tied, axis=1) <= k - is_closer.sum(axis=1, keepdims=True)
        columns = xp.nonzero(is_closer | is_tied)[1].reshape(-1, k)
        order = xp.argsort(xp.take_along_axis(keys, columns, axis=1), axis=1, kind="stable")
        indices[block] = xp.take_along_axis(columns, order, axis=1)
        distances[block] = _decode_keys(backend, xp.take_along_axis(keys, indices[block], axis=1))
    return indices, distances


def _sort_entries(
    backend: Backend, precomputed: PrecomputedDistances, has_diagonal: bool
) -> tuple[np.ndarray, ...]:
    """On the host: a sparse matrix's entries by row, distance and column, and each one's rank in its row."""
    values, starts, columns = map(
        backend.to_host, (precomputed.values, precomputed.starts, precomputed.columns)
    )
    every_row = np.arange(len(precomputed))
    rows = np.repeat(every_row, np.diff(starts))
    if has_diagonal:
        is_kept = columns != rows
        values = np.append(values[is_kept], np.zeros(len(precomputed)))
        rows, columns = np.append(rows[is_kept], every_row), np.append(columns[is_kept], every_row)
    order = np.lexsort((columns, values, rows))
    rows = rows[order]
    return rows, np.arange(len(rows)) - rows.searchsorted(every_row)[rows], columns[order], values[order]


def find_precomputed_nearest(
    backend: Backend, precomputed: PrecomputedDistances, k: int, has_diagonal: bool
) -> tuple[Array, Array]:
    """As `dispatch.find_k_nearest`. A sparse row with too few entries is padded with -1 and infinity."""
    if precomputed.is_dense:
        return _find_dense_nearest(backend, precomputed, k, has_diagonal)
    rows, ranks, columns, values = _sort_entries(backend, precomputed, has_diagonal)
    indices, distances = np.full((len(precomputed), k), -1, np.int64), np.full((len(precomputed), k), np.inf)
    is_kept = ranks < k
    slots = rows[is_kept], ranks[is_kept]
    indices[slots], distances[slots] = columns[is_kept], values[is_kept]
    return backend.to_device(indices), backend.to_device(distances)


def find_precomputed_kth(backend: Backend, precomputed: PrecomputedDistances, k: int) -> Array:
    """For a square matrix. A sparse row with too few entries gets infinity."""
    if precomputed.is_dense:
        kth_keys = backend.xp.empty(len(precomputed), f"i{precomputed.values.itemsize}")
        for block, keys in _iterate_keys(backend, precomputed, True):
            kth_keys[block] = backend.xp.partition(keys, k - 1, axis=1)[:, k - 1]
        return _decode_keys(backend, kth_keys)
    rows, ranks, _, values = _sort_entries(backend, precomputed, True)
    distances = np.full(len(precomputed), np.inf)
    distances[rows[ranks == k - 1]] = values[ranks == k - 1]
    return backend.to_device(distances)
