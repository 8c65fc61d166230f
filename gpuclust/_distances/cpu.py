"""Distance matrices on the CPU: from dot products where they are faster and accurate enough."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.compiled import make_matrix_operands
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.distances import cpu_pairwise
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cpu_products import ProductOperands, center_rows, count_roundings
from gpuclust_kernels.runtime.cpu.host import get_lane_count

MIN_FEATURES_FOR_PRODUCTS = 32  # with fewer, writing the matrix takes most of the time
# Of each side, of the matrix and of the job. With less, centering the rows costs more than products save.
MIN_ROWS_FOR_CENTERING, MIN_BYTES_FOR_CENTERING, MIN_PRODUCTS_FOR_CENTERING = 48, 2**19, 2**25
MIN_UNIT_SCORE = 2.0**-15  # above the score that rounding can give to equal unit rows in float32, 2e-5
TOLERANCES = {4: 0.98e-5, 8: 0.98e-12}  # by item size: the documented accuracy, less the final roundings
ORIGIN_ROWS, SAMPLE_VALUES, SAMPLE_PAIRS = 31, 2**15, (32, 256)
# Cycles for each pair: to recompute it (fixed, and per register of a row), and saved per register otherwise.
RECOMPUTE_CYCLES, SAVED_CYCLES = (45, 1.5), 0.35


def _make_unit_operands(operands: DistanceOperands) -> ProductOperands:
    """The documented error is absolute, so only rows that may be equal need their differences."""
    x_points, y_points, dtype = operands.x_points, operands.y_points, operands.x_points.dtype.type
    squares = np.ones(len(x_points), dtype), np.ones(len(y_points), dtype)
    return ProductOperands(x_points, y_points, *squares, dtype(0), dtype(MIN_UNIT_SCORE))


def _choose_origin(points: Array) -> Array:
    """Each column's median in a sample. As a value of the column, it keeps the scores of integers exact."""
    sample = np.sort(points[np.arange(ORIGIN_ROWS) * len(points) // ORIGIN_ROWS].T)
    return sample[:, ORIGIN_ROWS // 2].copy()


def _estimate_short_fraction(operands: DistanceOperands, origin: Array, min_ratio: float) -> float:
    """Return the fraction of sampled pairs whose scores from products would be recomputed."""
    steps = np.arange(1, 1 + min(max(SAMPLE_VALUES // len(origin), SAMPLE_PAIRS[0]), SAMPLE_PAIRS[1]))
    x, y = (  # irrational strides spread the pairs evenly over the matrix
        points[(steps * stride % 1 * len(points)).astype(int)] - origin
        for points, stride in ((operands.x_points, 2**0.5), (operands.y_points, 3**0.5))
    )
    squares, dots = (np.einsum("ij,ij->i", *pair) for pair in ((np.hstack([x, y]),) * 2, (x, y)))
    return np.count_nonzero(squares - 2 * dots <= min_ratio * squares) / len(steps)


def _make_centered_operands(
    distance_filter: DistanceFilter, operands: DistanceOperands
) -> ProductOperands | None:
    """Return None if differences are faster: for a small job, or if too many pairs are close."""
    x_points, y_points, dtype = operands.x_points, operands.y_points, distance_filter.dtype
    n_features, info = x_points.shape[1], np.finfo(dtype)
    if (
        min(len(x_points), len(y_points)) < MIN_ROWS_FOR_CENTERING
        or len(x_points) * len(y_points) * dtype.itemsize < MIN_BYTES_FOR_CENTERING
        or x_points.size * len(y_points) < MIN_PRODUCTS_FOR_CENTERING
    ):
        return None
    tolerance = TOLERANCES[dtype.itemsize] * (2 if distance_filter.metric.name == "euclidean" else 1)
    min_ratio = count_roundings(n_features) * float(info.eps) / 2 / tolerance
    origin, n_registers = _choose_origin(x_points), n_features / get_lane_count(dtype)
    max_fraction = SAVED_CYCLES * n_registers / (RECOMPUTE_CYCLES[0] + RECOMPUTE_CYCLES[1] * n_registers)
    if _estimate_short_fraction(operands, origin, min_ratio) > max_fraction:
        return None
    x_centered, x_squares = centered = center_rows(x_points, origin)
    y_centered, y_squares = centered if y_points is x_points else center_rows(y_points, origin)
    min_score = 4 * n_features * info.tiny / info.eps  # underflow is negligible above it
    return ProductOperands(
        x_centered, y_centered, x_squares, y_squares, dtype.type(min_ratio), dtype.type(min_score)
    )


def fill_distances(
    backend: CompiledBackend, X: Rows, Y: Rows, metric: Metric, out: Array, is_whole: bool
) -> None:
    distance_filter, products = DistanceFilter(backend, X, Y, metric, "store"), None
    operands, accurate_range = make_matrix_operands(distance_filter, Y)
    if is_whole and operands.x_points.shape[1] >= MIN_FEATURES_FOR_PRODUCTS:
        if metric.is_angular:
            products = _make_unit_operands(operands)
        elif distance_filter.metric_ops.is_euclidean:
            products = _make_centered_operands(distance_filter, operands)
    cpu_pairwise.fill_distances(distance_filter.metric_ops, operands, accurate_range, out, products=products)
