"""Prepares a batch of k-means problems for the kernels: each problem's limbs, origin and scale."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.kmeans.data import COSINE_ROUNDING_ERROR, SQUARED_ROUNDING_ERROR
from gpuclust._distances.filter import DistanceFilter
from gpuclust._utils.limbs import plan_limbs
from gpuclust_kernels.kmeans.batch import ORIGIN_SAMPLE_SIZE, Problems, estimate_origin, measure_range

# With a larger scale, the underflow of an exact squared distance would exceed the filter's absolute error.
MAX_SCALE_EXPONENT = 400
GPU_VALUES_PER_ITEM = 256


def _measure_ranges(backend: CompiledBackend, values: Array, n_problems: int) -> np.ndarray:
    """Return each problem's `Rows.min_abs` and `Rows.max_abs`, as a host array of shape (n_problems, 2)."""
    values = values.reshape(n_problems, -1)
    if backend.name == "cuda":
        minima, maxima = backend.xp.empty((2, n_problems, -(-values.shape[1] // GPU_VALUES_PER_ITEM)))
        backend.for_each(measure_range, minima.size, GPU_VALUES_PER_ITEM, values, minima, maxima)
        low, high = backend.to_host(backend.xp.stack([minima.min(axis=1), maxima.max(axis=1)]))
    else:
        from gpuclust._cluster.kmeans.batched.cpu import measure_ranges

        low, high = measure_ranges(values).T
    return np.column_stack([np.minimum(low, high), high])


def _plan_problem_limbs(X: Array, n_rows: int, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each problem's unit and rounding constants. They depend only on the exponents in `ranges`.

    A row of `ranges` holds the range of a problem's magnitudes, and for cosine that of its squared norms.
    """
    exponents = np.frexp(np.column_stack([ranges[:, :2], np.sqrt(ranges[:, 2:])]))[1].astype(np.int64)
    keys = np.ravel_multi_index((exponents - exponents.min(axis=0)).T, np.ptp(exponents, axis=0) + 1)
    _, representatives, plan_indices = np.unique(keys, return_index=True, return_inverse=True)
    values = np.broadcast_to(X.dtype.type(0), (n_rows, X.shape[1]))
    plans = [
        plan_limbs(Rows(values, row[0], row[1], squares=row[2:] if len(row) > 2 else None), np.ones(1))
        for row in ranges[representatives]
    ]
    limbs = np.arange(max(len(plan.rounding_constants) for plan in plans))
    constants = np.array([plan.rounding_constants.take(limbs, mode="clip") for plan in plans])
    return np.array([plan.unit for plan in plans])[plan_indices], constants[plan_indices]


def make_problems(
    backend: CompiledBackend, X: Rows, n_problems: int, metric: Metric, given_centers: Array | None
) -> Problems:
    """`X` holds the problems' rows in order. Centers lie within their range, or that of `given_centers`."""
    xp, n_rows, n_features = backend.xp, len(X) // n_problems, X.values.shape[1]
    ranges, weights = _measure_ranges(backend, X.values, n_problems), xp.ones(1)
    max_abs = np.ones(n_problems)
    if X.squares is not None:
        ranges = np.column_stack([ranges, _measure_ranges(backend, X.squares, n_problems)])
    elif given_centers is None:
        max_abs = ranges[:, 1]
    else:
        max_abs = np.maximum(ranges[:, 1], _measure_ranges(backend, given_centers, n_problems)[:, 1])
    scales = np.ldexp(0.5, np.minimum(-np.frexp(max_abs)[1], MAX_SCALE_EXPONENT))
    units, rounding_constants = _plan_problem_limbs(X.values, n_rows, ranges)
    points = Rows(X.values, 1.0, 1.0)
    problems = Problems(
        X.values,
        n_rows,
        weights,
        weights if X.squares is None else X.squares,
        backend.to_device(units),
        backend.to_device(rounding_constants),
        xp.empty((n_problems, n_features)),
        backend.to_device(scales),
        DistanceFilter(backend, points, points, metric, "rank_float32").get_error_bound(),
        (0.0, COSINE_ROUNDING_ERROR)
        if metric.is_angular
        else (float(SQUARED_ROUNDING_ERROR * n_features), 0.0),
    )
    backend.for_each(estimate_origin, n_problems * n_features, ORIGIN_SAMPLE_SIZE, problems)
    return problems
