"""The weighted sum of squared distances from rows to their centers, in one pass."""

import numpy as np

from gpuclust_kernels.centroids.cpu_sums import PREFETCH_BYTES, SUM_LANES
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, load_partial, load_vector, prefetch_line, set_item
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, lane_sum, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma

CHUNK_VALUES = 4096  # chunks are summed separately, so the result does not depend on the thread count
WIDE_LANES = 2 * SUM_LANES


@inline
def _subtract(a: Number, b: Number) -> Number:
    return cast_vector(a, np.float64) - cast_vector(b, np.float64)


@kernel
def _sum_chunks(
    start: int,
    stop: int,
    chunk_size: int,
    X: Array,
    weights: Array,
    centers: Array,
    labels: Array,
    totals: Array,
) -> None:
    n_rows, n_features = X.shape
    tail_start = n_features & -WIDE_LANES
    for chunk in range(start, stop):
        total, tail_total = splat(0, np.float64, WIDE_LANES), splat(0, np.float64, SUM_LANES)
        for i in range(chunk * chunk_size, min((chunk + 1) * chunk_size, n_rows)):
            row, center, weight = i * n_features, get_item(labels, i) * n_features, get_row_value(weights, i)
            for column in range(0, tail_start, WIDE_LANES):
                prefetch_line(X, row + column + PREFETCH_BYTES // X.itemsize)
                diffs = _subtract(
                    load_vector(X, row + column, WIDE_LANES),
                    load_vector(centers, center + column, WIDE_LANES),
                )
                total = fma(diffs * weight, diffs, total)
            for column in range(tail_start, n_features, SUM_LANES):
                tail_diffs = _subtract(
                    load_partial(X, row + column, n_features - column, SUM_LANES, 0),
                    load_partial(centers, center + column, n_features - column, SUM_LANES, 0),
                )
                tail_total = fma(tail_diffs * weight, tail_diffs, tail_total)
        set_item(totals, chunk, lane_sum(total) + lane_sum(tail_total))


def compute_inertia(X: np.ndarray, weights: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> float:
    """`weights` holds one weight per row, or one for all."""
    chunk_size = -(-CHUNK_VALUES // X.shape[1])
    totals = np.empty(-(-len(X) // chunk_size))
    chunk_ns = chunk_size * (2 + X.shape[1] / 4)
    threads.run_parallel(_sum_chunks, len(totals), chunk_ns, chunk_size, X, weights, centers, labels, totals)
    return float(totals.sum())
