"""Orders rows for the BVH on the CPU, with NumPy's sorts."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust_kernels.common.cpu_sort import sort_runs
from gpuclust_kernels.common.gather import write_index
from gpuclust_kernels.neighbors.bvh import choose_split, write_sort_key
from gpuclust_kernels.runtime.lanes import LANES

MAX_SPLIT_BITS = 3  # an aspect ratio of up to 8 costs less than the sorts that would reduce it
# The last two are half of a level 2 cache and a core's part of a last-level cache.
CACHE_LINE_BYTES, CACHED_RUN_BYTES, MAX_CACHED_BYTES = 64, 2**19, 2**22


def _choose_split_bits(n_dims: int, level: int, stop: int, is_first: bool) -> int:
    """Return log2 of the number of parts into which one sort splits a run of ``2**level`` leaves.

    More parts save sorts but elongate the boxes, which matters only near the leaves. High-dimensional rows
    need the splits for their other dimensions. The first split is a partition at the median, which is faster
    than a full sort on one thread.
    """
    max_bits = level - stop if stop else MAX_SPLIT_BITS
    return 1 if is_first else min(max_bits, -(-level // n_dims))


def _split_runs(
    backend: CompiledBackend, points: Array, scale: float, keys: Array, height: int, stop: int
) -> None:
    """From level `height` down to `stop`, split each run at quantiles of its highest-variance dimension.

    Unlike a grid or a space-filling curve, quantiles are robust to outliers and uneven density.
    """
    xp, (n_rows, n_dims) = backend.xp, points.shape
    level, floats, words = height, keys.view(np.float32), keys.view(np.int32)
    while level > stop:
        span = LANES << level
        bits = _choose_split_bits(n_dims, level, stop, is_first=n_rows <= span)
        n_runs = -(-n_rows // span)
        splits = xp.empty(n_runs, np.int32), xp.empty(n_runs)
        backend.for_each(choose_split, n_runs, 16 * n_dims, points, words, span, *splits)
        backend.for_each(
            write_sort_key, n_rows, 2, points, span.bit_length() - 1, *splits, scale, floats, words
        )
        sort_runs(keys, span, span >> bits)
        level -= bits


def order_rows(backend: CompiledBackend, points: Array, scale: float) -> tuple[Array, Array, Array | None]:
    """Return the int32 order of a tree's rows, the points that it indexes, and their row indices if moved.

    The last entry repeats to fill its leaf. `scale` brings coordinates into the range of float32.
    """
    xp, (n_rows, n_dims) = backend.xp, points.shape
    n_leaves = -(-n_rows // LANES)
    height = (n_leaves - 1).bit_length()
    keys, moved_rows, level = xp.arange(n_rows, dtype=np.int64), None, height
    if points.nbytes > MAX_CACHED_BYTES and n_dims * points.itemsize < CACHE_LINE_BYTES:
        # Random reads would dominate, so gather the rows once each run fits a cache.
        level = (CACHED_RUN_BYTES // (LANES * n_dims * points.itemsize)).bit_length() - 1
        _split_runs(backend, points, scale, keys, height, level)
        moved_rows = keys.astype(np.int32)
        points = backend.take(points, moved_rows)
        backend.for_each(write_index, n_rows, 0.5, keys)
    _split_runs(backend, points, scale, keys, level, 0)
    order = xp.empty(n_leaves * LANES, np.int32)
    order[:n_rows], order[n_rows:] = keys.view(np.int32)[::2], keys.view(np.int32)[-2]
    return order, points, moved_rows
