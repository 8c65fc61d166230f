"""Squared Euclidean distances as ``|x|**2 + |y|**2 - 2 x.y``, with half the arithmetic of differences.

That form cancels between close rows, so a score below a limit is recomputed from the pair's differences.

Let the rows be centered on a common origin, and ``S = |x|**2 + |y|**2``. The terms of ``2 x.y`` have
magnitudes that sum to at most ``S``, so the score's error is at most `count_roundings` times ``u S``, where
``u`` is the unit roundoff. A limit in proportion to ``S`` therefore bounds the relative error.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.metric_ops import add_square
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, load_partial, load_vector, set_item, store_vector
from gpuclust_kernels.runtime.cpu.vectors import ballot, find_lowest_bit, lane_sum, splat
from gpuclust_kernels.runtime.primitives import Array, Number, fma

PRODUCT_BLOCK_DIMS = 64  # terms of a partial sum; fewer lower the limit, and store more partial sums
ROW_LANES = 32  # partial sums of one pair's differences, which keep its error within that of the tile


class ProductOperands(NamedTuple):
    """The rows to multiply and their squared norms. The limit is ``min_ratio * S + min_score``."""

    x_points: Array
    y_points: Array
    x_squares: Array
    y_squares: Array
    min_ratio: float
    min_score: float


def count_roundings(n_features: int) -> int:
    """In the product, in the norms and their 5 + 1 final roundings, in centering (4) and in the score (4)."""
    product_roundings = min(n_features, PRODUCT_BLOCK_DIMS) + math.ceil(n_features / PRODUCT_BLOCK_DIMS)
    return product_roundings + math.ceil(n_features / ROW_LANES) + 14


@inline
def _sum_squared_diffs(X: Array, i: int, Y: Array, j: int) -> float:
    n_features, total = X.shape[1], splat(0, X.dtype, ROW_LANES)
    for column in range(0, n_features, ROW_LANES):
        x = load_partial(X, i * n_features + column, n_features - column, ROW_LANES, 0)
        y = load_partial(Y, j * n_features + column, n_features - column, ROW_LANES, 0)
        total = add_square(total, x, y, 2.0)
    return lane_sum(total)


@kernel
def _center_range(start: int, stop: int, points: Array, origin: Array, out: Array, squares: Array) -> None:
    n_features = points.shape[1]
    for i in range(start, stop):
        for column in range(n_features):
            offset = i * n_features + column
            set_item(out, offset, get_item(points, offset) - get_item(origin, column))
        set_item(squares, i, _sum_squared_diffs(points, i, origin, 0))


def center_rows(points: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``points - origin`` and the squared norms of its rows."""
    out, squares = np.empty_like(points), np.empty(len(points), points.dtype)
    threads.run_parallel(_center_range, len(points), 10 + points[0].nbytes / 8, points, origin, out, squares)
    return out, squares


def make_product_scorer(lanes: int) -> Callable[..., Number]:
    @inline
    def score_products(
        operands: DistanceOperands, products: ProductOperands, i: int, j: int, dots: Array, offset: int
    ) -> Number:
        """Return the scores of row `i` against the panel of row `j`, from `dots` at `offset`."""
        n_filled = len(products.y_squares) - j
        squares = load_partial(products.y_squares, j, n_filled, lanes, np.nan)
        squares = squares + get_item(products.x_squares, i)
        score = min(fma(load_vector(dots, offset, lanes), -2, squares), squares + squares)
        short_mask = ballot(score < fma(squares, products.min_ratio, products.min_score))
        if short_mask == 0:
            return score
        store_vector(dots, offset, score)
        while short_mask:
            lane = find_lowest_bit(short_mask)
            set_item(
                dots, offset + lane, _sum_squared_diffs(operands.x_points, i, operands.y_points, j + lane)
            )
            short_mask &= short_mask - 1
        return load_vector(dots, offset, lanes)

    return score_products
