"""Orders rows so that each run of a power of two of leaves has a small bounding box.

Both targets split runs by sorting float32 keys, with ties in the order of the rows. A sample detects two
kinds of input for which that alone leaves boxes that prune nothing: duplicates, as among one-hot vectors, and
*saturated* rows such as (1, 1e-80, 1e-200). Those are first grouped, so that a tie splits few groups.
"""

import math
from types import ModuleType

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_ROWS_FOR_SAMPLE = 4096  # with fewer, comparing all pairs takes milliseconds
SAMPLE_ROWS = 256
MIN_SAMPLE_FRACTION = 1 / 16  # of rows that are repeated or saturated; fewer cost less than grouping them
MIN_DIMS_FOR_GROUPING = 5  # with fewer, every column is split often enough to separate the distinct rows
KEY_EXPONENT = 100  # of the largest key, which uses most of float32's range
# Relative to a typical large distance: rows are saturated if they agree when rounded to the first, and have
# nonzero values below the second.
SATURATION_QUANTUM, MAX_SATURATED_VALUE = 2.0**-20, 2.0**-64
DISTANCE_QUANTILE = 0.9  # of the distances between sampled rows; outliers do not reach it


def sample_rows(backend: CompiledBackend, values: Array) -> np.ndarray:
    """Evenly spaced rows on the host, or none if there are too few rows to matter."""
    if len(values) < MIN_ROWS_FOR_SAMPLE:
        return np.empty((0, values.shape[1]), values.dtype)
    return backend.to_host(backend.xp.ascontiguousarray(values[:: len(values) // SAMPLE_ROWS]))


def compute_repeated_fraction(sample: np.ndarray) -> float:
    return (len(sample) - len({row.tobytes() for row in sample})) / max(len(sample), 1)


def _find_saturation_quantum(sample: np.ndarray) -> float:
    """The spacing of a grid on whose points many sampled rows converge at ever smaller scales, or 0."""
    if not len(sample) or not (magnitudes := abs(sample[sample != 0])).size:
        return 0.0
    if float(magnitudes.min()) > 2 * MAX_SATURATED_VALUE * float(magnitudes.max()):
        return 0.0
    sample = sample.astype(np.float64)
    scale = float(np.quantile(abs(np.diff(sample, axis=0)).max(axis=1), DISTANCE_QUANTILE))
    is_saturated = ((sample != 0) & (abs(sample) < MAX_SATURATED_VALUE * scale)).any(axis=1)
    if is_saturated.mean() < MIN_SAMPLE_FRACTION:
        return 0.0
    quantum = math.ldexp(SATURATION_QUANTUM, math.frexp(scale)[1])
    return quantum * (compute_repeated_fraction(_round_to_grid(np, sample, quantum)) >= MIN_SAMPLE_FRACTION)


def _round_to_grid(xp: ModuleType, points: Array, quantum: float) -> Array:
    return xp.rint(points / quantum) * quantum + 0.0  # without negative zeros


def project_rows(backend: CompiledBackend, points: Array) -> Array:
    """One number for each row, which distinct rows seldom share."""
    direction = np.random.default_rng(0).uniform(0.5, 1, points.shape[1]).astype(points.dtype)
    return backend.xp.einsum("ij,j->i", points, backend.to_device(direction))


def _group_saturated_rows(backend: CompiledBackend, points: Array, quantum: float) -> tuple[Array, Array]:
    """Return `points` rounded to a grid, and an order by grid point and then by the largest residual.

    Residuals that span many orders of magnitude lie along the axes, so a row's neighbors are those with a
    similar largest residual in the same column. Splits at quantiles of each column would scatter them.
    """
    xp, points = backend.xp, backend.cast(points, np.float64)
    rounded = _round_to_grid(xp, points, quantum)
    residuals = points - rounded
    columns = abs(residuals).argmax(axis=1)
    order = residuals[xp.arange(len(points)), columns].argsort()
    for key in (columns, project_rows(backend, rounded)):
        order = order[xp.argsort(key[order], kind="stable")]
    return rounded, order


def _sort_rows(backend: CompiledBackend, points: Array, max_abs: float) -> tuple[Array, Array, Array | None]:
    scale = math.ldexp(1, min(KEY_EXPONENT - math.frexp(max_abs)[1], 1000))
    if backend.name == "cuda":
        return backend.import_kernels("common.sort").order_rows(points, scale), points, None
    from gpuclust._neighbors import cpu_ordering

    return cpu_ordering.order_rows(backend, points, scale)


def _resolve_order(backend: CompiledBackend, order: Array, _: Array, moved_rows: Array | None) -> Array:
    return order if moved_rows is None else backend.take(moved_rows, order)


@mark_phase("order rows")
def order_rows(backend: CompiledBackend, points: Array, max_abs: float) -> tuple[Array, Array, Array | None]:
    """Return the int32 order of a tree's rows, the points that it indexes, and their row indices if moved."""
    keys = points
    if not math.isfinite(max_abs):  # Gower's rows: missing values sort first, and False as 1
        keys = backend.xp.where(points == points, points, -1.0)
        keys[keys == math.inf] = 1.0
        max_abs = float(abs(keys).max())
    sample, grouped_rows = sample_rows(backend, keys), None
    if quantum := _find_saturation_quantum(sample):
        keys, grouped_rows = _group_saturated_rows(backend, keys, quantum)
    elif (
        points.shape[1] >= MIN_DIMS_FOR_GROUPING and compute_repeated_fraction(sample) >= MIN_SAMPLE_FRACTION
    ):
        grouped_rows = project_rows(backend, keys).argsort()
    if grouped_rows is not None:
        grouped_rows = grouped_rows.astype(np.int32)
        order = _resolve_order(backend, *_sort_rows(backend, backend.take(keys, grouped_rows), max_abs))
        return backend.take(grouped_rows, order), points, None
    result = _sort_rows(backend, keys, max_abs)
    return result if keys is points else (_resolve_order(backend, *result), points, None)


def compute_leaf_order(backend: CompiledBackend, points: Array, max_abs: float) -> Array:
    """Return the row index at each position of a BVH over `points`; the last repeats to fill its leaf."""
    return _resolve_order(backend, *order_rows(backend, points, max_abs))
