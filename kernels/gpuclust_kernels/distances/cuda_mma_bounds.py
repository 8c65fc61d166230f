"""Bounds on the exact distance of two float32 points from their tensor-core score.

Packing maps a row to ``x`` and another point to ``y``, and the tile computes the score ``x.y - |y|**2 / 2``,
where higher is closer. In exact arithmetic ``q = |x|**2 - 2 * score`` is ``|x - y|**2``. There are two
sources of error.

*Rounding and underflow of the operands.* By the triangle inequality the distance changes by at most the sum
of the two points' `abs_errors`. Packing measures each, including the values that it flushes to zero. It is at
most 2**-11 of the point's norm, plus 2**-14 times the root of the number of features.

*Accumulation.* A product of two float16 values is exact in float32. Tensor cores do not round to nearest:
they align a few products and the accumulator to the largest, truncate each to 24 bits or slightly more, and
truncate their sum. A truncation loses under 2**-23 of ``|x||y| + |y|**2 / 2``, which bounds every term and
partial sum. 16 products take 20 truncations in groups of four, and fewer in larger groups; the bound allows
24. The squared norms are float32 sums of ``n_features / PACK_TEAM_SIZE`` terms. Together these change ``q``
by at most the accumulation error.

The other point's norm and error are bounded, not loaded: its norm is at most ``|x|`` plus their distance, and
neither exceeds the maximum of its set. So a distant outlier does not loosen the bounds of other pairs.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.cuda_mma_packing import MIN_NORMAL_FLOAT16, PACK_TEAM_SIZE, Float16Rows
from gpuclust_kernels.runtime.cuda.compiler import device_function
from gpuclust_kernels.runtime.cuda.ptx import approximate_sqrt
from gpuclust_kernels.runtime.primitives import Number, select

TRUNCATIONS_PER_PRODUCT = 24 / 16
# Up to here `truncation_error + norm_error` is below 0.04**2, which `compute_error_bounds` assumes.
MAX_MMA_FEATURES = 8192
FLOAT16_ERROR_PER_NORM = 1.01 * 2.0**-11
# No two packed points are this far apart, and padding scores as if it were farther.
MAX_PACKED_DISTANCE = 2.0**24


class MmaErrorModel(NamedTuple):
    truncation_error: Number
    norm_error: Number  # with 16 roundings to spare for the arithmetic on the bounds; a root counts as 8
    min_abs_error: Number  # from flushing subnormals
    unit: Number  # the length that packing scales to 1


def make_error_model(n_features: int, scale: float) -> MmaErrorModel:
    product_count = -(-n_features // 16) * 16
    truncation_error, norm_error = (
        TRUNCATIONS_PER_PRODUCT * product_count * 2.0**-23,
        (product_count / PACK_TEAM_SIZE + 20) * 2.0**-24,
    )
    return MmaErrorModel(
        *map(
            np.float32,
            (truncation_error, norm_error, 1.01 * MIN_NORMAL_FLOAT16 * math.sqrt(n_features), 1 / scale),
        )
    )


@device_function
def compute_error_bounds(
    error_model: MmaErrorModel, rows: Float16Rows, i: int, others: Float16Rows, distance: Number
) -> tuple[float, float]:
    """Return the accumulation error of ``q`` and the sum of both rounding errors, for row `i` and any point
    whose distance, exact or as scored, is within `distance`.

    Such a point is packed within ``1.1 * (distance + abs_error + min_abs_error) + 0.1 * |x|`` of the row.
    """
    row_norm = approximate_sqrt(np.float32(-2) * rows.biases[np.uint64(i)])
    abs_error = rows.abs_errors[np.uint64(i)]
    other_norm = min(
        others.maxima[0], np.float32(1.1) * (row_norm + distance + abs_error + error_model.min_abs_error)
    )
    accumulation_error = error_model.truncation_error * other_norm * (
        row_norm + row_norm + other_norm
    ) + error_model.norm_error * (row_norm + other_norm) * (row_norm + other_norm)
    return accumulation_error, abs_error + min(
        others.maxima[1], np.float32(FLOAT16_ERROR_PER_NORM) * other_norm + error_model.min_abs_error
    )


@device_function
def compute_distance_bounds(
    error_model: MmaErrorModel, rows: Float16Rows, i: int, others: Float16Rows, score: float
) -> tuple[float, float]:
    """Return a lower bound on the distance of any point that scores at most `score`, and an upper bound for a
    point that scores at least that.
    """
    sq_distance = max(np.float32(-2) * (score + rows.biases[np.uint64(i)]), np.float32(0))
    accumulation_error, abs_error = compute_error_bounds(
        error_model, rows, i, others, approximate_sqrt(sq_distance)
    )
    lower = approximate_sqrt(max(sq_distance - accumulation_error, np.float32(0))) - abs_error
    upper = approximate_sqrt(sq_distance + accumulation_error) + abs_error
    return lower * error_model.unit, upper * error_model.unit


@device_function
def compute_similarity_thresholds(
    error_model: MmaErrorModel, rows: Float16Rows, i: int, others: Float16Rows, distance: Number
) -> tuple[float, float]:
    """The score that every point within `distance` reaches, and the score that only such points reach."""
    radius = min(distance / error_model.unit, np.float32(MAX_PACKED_DISTANCE))
    bias = rows.biases[np.uint64(i)]
    accumulation_error, abs_error = compute_error_bounds(
        error_model, rows, i, others, max(radius, np.float32(0))
    )
    outer, inner = radius + abs_error, radius - abs_error
    accept_threshold = select(
        inner > np.float32(0), np.float32(-0.5) * (inner * inner - accumulation_error), np.float32(math.inf)
    )
    return np.float32(-0.5) * (outer * outer + accumulation_error) - bias, accept_threshold - bias
