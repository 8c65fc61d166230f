"""The CPU distance matrix: the dense tile with every distance stored."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import numpy as np

from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cpu_panels import PanelFormat, pack_preprocessed
from gpuclust_kernels.distances.cpu_products import PRODUCT_BLOCK_DIMS, ProductOperands, make_product_scorer
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS, estimate_pair_ns, make_dense_tile
from gpuclust_kernels.distances.metric_ops import MetricOps
from gpuclust_kernels.runtime.cpu import functions, threads  # noqa: F401  (functions gives vectors `**` and asin)
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    empty_aligned,
    get_item,
    load_columns,
    load_vector,
    prefetch_line,
    set_item,
    store_partial,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array, Number, fma

COLUMN_BLOCK_BYTES = 256 * 1024  # the panels that a range of rows scans at a time stay in the L2 cache
MIN_RANGE_TILES = 8  # amortizes loading a block of panels
MIN_PAIR_NS_FOR_MIRROR = 0.5  # above this cost per pair, copying across the diagonal is faster than computing
MIRROR_STRIP_ROWS, MIRROR_LANES = 64, 8  # the rows and columns that are written together
# A product needs no temporary register, and more sums hide its latency.
PRODUCT_TILE_ROWS = 3 * TILE_ROWS // 2
# If one register holds all of Y, a tile is one register wide. Few values of X do not repay compiling it.
NARROW_TILE_ROWS, MIN_VALUES_FOR_NARROW_TILE = 8, 2**20
MAX_BLOCK_DIMS = 2**62

# "blocked" sums blocks of columns, which limits the rounding error. "sequential" sums from left to right, as
# an exact distance does.
type Summation = Literal["blocked", "sequential"]


@inline
def _add_product(total: Number, a: Number, b: Number, p: float) -> Number:
    return fma(a, b, total)


@inline
def _add_partial(total: Number, a: Number, b: Number, p: float) -> Number:
    return total + a


def _make_scorer(
    accumulate: Callable[..., Number], merge: Callable[..., Number], height: int, lanes: int, block_dims: int
) -> Callable[..., None]:
    accumulate_tile = make_dense_tile(accumulate, height, lanes)

    @inline
    def score_tile(points: Array, starts: Array, panels: Array, j: int, p: float, scores: Array) -> None:
        """Store one vector of `scores` for each row at `starts`, against the panel of row `j`."""
        n_features = points.shape[1]
        for column in range(0, n_features, block_dims):
            n_dims, offset = min(block_dims, n_features - column), j * n_features + column * lanes
            partials = accumulate_tile(panels, offset, points, starts, column, n_dims, p, None)
            for r in range(height):
                total = partials[r]
                if column:
                    total = merge(load_vector(scores, r * lanes, lanes), total, 0, p)
                store_vector(scores, r * lanes, total)

    return score_tile


@cache
def _make_store_kernel(
    metric_ops: MetricOps, lanes: int, height: int, summation: Summation, uses_products: bool
) -> Callable[..., None]:
    exact_distance, accumulate, finalize, _ = metric_ops
    block_dims = MAX_BLOCK_DIMS if summation == "sequential" else metric_ops.sum_block_dims
    score_tile = (
        _make_scorer(_add_product, _add_partial, height, lanes, PRODUCT_BLOCK_DIMS)
        if uses_products
        else _make_scorer(accumulate, metric_ops.merge_partial, height, lanes, block_dims)
    )
    score_products = make_product_scorer(lanes)

    def store_distances(
        start: int,
        stop: int,
        operands: DistanceOperands,
        products: ProductOperands,
        panels: Array,
        accurate: tuple[float, float],
        upper_only: bool,
        out: Array,
        starts: Array,
        scores: Array,
    ) -> None:
        """Fill rows `start` to `stop` of `out`, of shape (len(X), len(Y)).

        `panels` holds Y. A pair whose score is outside the range `accurate` gets its exact distance. `starts`
        (height,) and `scores` (height * lanes,) are per-thread buffers. `products` is read only if
        `uses_products`.
        """
        n_features, n_others, p = operands.x_points.shape[1], out.shape[1], operands.p
        points = products.x_points if uses_products else operands.x_points
        block_size = max(1, COLUMN_BLOCK_BYTES // (n_features * lanes * panels.itemsize)) * lanes
        for left in range(0, n_others, block_size):
            for top in range(start, stop, height):
                for r in range(height):
                    set_item(starts, r, min(top + r, stop - 1) * n_features)
                first = max(left, top - top % lanes) if upper_only else left
                for j in range(first, min(left + block_size, n_others), lanes):
                    score_tile(points, starts, panels, j, p, scores)
                    for i in range(top, min(top + height, stop)):
                        if uses_products:
                            score = score_products(operands, products, i, j, scores, (i - top) * lanes)
                        else:
                            score = load_vector(scores, (i - top) * lanes, lanes)
                        # A masked store is slow, so a short row spills into those that are yet to be written.
                        count = (stop - i) * n_others if n_others < lanes else n_others - j
                        store_partial(
                            out, i * n_others + j, count, cast_vector(finalize(score, p), out.dtype)
                        )
                        inexact_mask = ballot((score < accurate[0]) | (score > accurate[1]))
                        while inexact_mask:
                            other = min(j + find_lowest_bit(inexact_mask), n_others - 1)
                            distance = exact_distance(operands.X, i, operands.Y, other, p)
                            set_item(out, i * n_others + other, distance)
                            inexact_mask &= inexact_mask - 1

    return kernel(store_distances)


@kernel
def _mirror_rows(start: int, stop: int, row_starts: Array, out: Array) -> None:
    """Fill the lower triangle of rows `start` to `stop` of the square `out` from its upper triangle.

    `start` is a multiple of MIRROR_LANES, and `row_starts` holds the offsets of the first MIRROR_LANES rows.
    """
    n_others = len(out)
    for top in range(start, stop, MIRROR_STRIP_ROWS):
        bottom = min(top + MIRROR_STRIP_ROWS, stop)
        vector_bottom = bottom - (bottom - top) % TRANSPOSE_WIDTH
        for left in range(0, top, MIRROR_LANES):
            for i in range(top, vector_bottom, TRANSPOSE_WIDTH):
                for lane in range(MIRROR_LANES // 2):  # two steps cover a cache line of each row
                    row = left + 2 * MIRROR_LANES + lane + (i & TRANSPOSE_WIDTH)
                    prefetch_line(out, row * n_others + i)
                rows = load_columns(out, row_starts, left * n_others + i, MIRROR_LANES)
                for r in range(TRANSPOSE_WIDTH):
                    store_vector(out, (i + r) * n_others + left, rows[r])
        for i in range(top, bottom):
            for j in range(top if i < vector_bottom else 0, i):
                set_item(out, i * n_others + j, get_item(out, j * n_others + i))


def mirror_upper_triangle(out: np.ndarray) -> None:
    """Copy the upper triangle of the square `out` to its lower triangle."""
    row_starts = np.arange(MIRROR_LANES) * len(out)
    threads.run_parallel(_mirror_rows, len(out), len(out) / 2, row_starts, out, multiple=MIRROR_STRIP_ROWS)


def fill_distances(
    metric_ops: MetricOps,
    operands: DistanceOperands,
    accurate: tuple[float, float],
    out: np.ndarray,
    summation: Summation = "blocked",
    products: ProductOperands | None = None,
) -> None:
    """Write the distance of every pair of rows to `out`, of shape (len(X), len(Y)).

    With `products`, a Euclidean score comes from their dot product unless it is below their limit.
    """
    points, (n_rows, n_others) = (products or operands).y_points, out.shape
    lanes, height = get_lane_count(points.dtype), NARROW_TILE_ROWS
    if n_others <= lanes and operands.x_points.size >= MIN_VALUES_FOR_NARROW_TILE:
        panels = np.ascontiguousarray(points[np.minimum(np.arange(lanes), n_others - 1)].T)[None]
    else:
        lanes, height = PanelFormat(points.dtype.type).lanes, PRODUCT_TILE_ROWS if products else TILE_ROWS
        panels = pack_preprocessed(points)
    pair_ns = estimate_pair_ns(metric_ops, points.shape[1], points.dtype)
    is_mirrored = operands.x_points is operands.y_points and pair_ns > MIN_PAIR_NS_FOR_MIRROR
    threads.run_parallel(
        _make_store_kernel(metric_ops, lanes, height, summation, products is not None),
        n_rows,
        max(n_others, lanes) * (pair_ns + out.itemsize / 10),
        operands,
        products,
        panels,
        accurate,
        is_mirrored,
        out,
        scratch=lambda: (empty_aligned(height, np.int64), empty_aligned(height * lanes, points.dtype)),
        multiple=height * (MIN_RANGE_TILES if n_rows > 4 * MIN_RANGE_TILES * height else 1),
    )
    if is_mirrored:
        mirror_upper_triangle(out)
