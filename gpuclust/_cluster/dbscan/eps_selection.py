"""Selects DBSCAN's `eps` from the data."""

import math
from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.utils import check_scalar

from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._cluster.dbscan.algorithm import compute_neighbor_weights, run_dbscan
from gpuclust._cluster.dbscan.eps_search import EpsSearch, find_knee
from gpuclust._neighbors.api import NeighborInput, SearchJob, check_input, compute_kth_distances
from gpuclust._neighbors.dispatch import make_neighborhoods
from gpuclust._utils.arrays import to_host
from gpuclust._utils.gower import encode_input
from gpuclust._utils.precomputed import estimate_short_distance
from gpuclust._utils.validation import check_metric, get_max_distance

SQUARED_METRICS = ("sqeuclidean", "cosine", "correlation")  # they grow as the square of a displacement
# The power of a difference in one column that is the distance, for the metrics where it is one.
STEP_EXPONENTS = {"euclidean": 1, "manhattan": 1, "chebyshev": 1, "minkowski": 1, "sqeuclidean": 2}
STEP_SAMPLE_ROWS = 2048
MIN_ROUNDED_LEVELS, MIN_ROWS_PER_LEVEL = 5, 8
STEP_SLACK = 1.01  # multiples of a step such as 0.1 are not evenly spaced in floating point
DUPLICATE_FRACTION = 1e-5  # of a short precomputed distance: below it, a distance is a rounded zero
MAX_VALUES_AS_CLUSTERS = 12  # of so few distinct rows, repeated, each may be a cluster of its own
MIN_MULTIPLICITY_FOR_WEIGHTS = 8  # below it, counting each copy is cheap and needs no other kernel
MIN_SMOOTH_K = 5  # with fewer distinct neighbors at the knee, chance alone splits a dense region
ONE_COLUMN_K_FACTOR = 4  # on a line, no path leads around a gap
EPS_FOR_EQUAL_ROWS = float(np.finfo(np.float64).eps)
EPS_SEARCH = SearchJob("eps search", 40)  # about a dozen trials of DBSCAN


def _sort_finite_distances(checked: NeighborInput, metric: Metric, k: int) -> np.ndarray:
    """The k-dist graph on the host, without rows whose k-th neighbor is unreachable."""
    backend, max_distance = checked.backend, np.finfo(checked.data.values.dtype).max
    distances = backend.to_host(
        backend.xp.sort(compute_kth_distances(checked, metric, min(k, checked.shape[0])))
    )
    return distances[distances < (max_distance if metric.name == "precomputed" else math.inf)]


def _select_rows(checked: NeighborInput, metric: Metric, rows: np.ndarray) -> NeighborInput:
    backend, data, shape, _ = checked
    indices = backend.to_device(rows)
    if isinstance(data, Rows):
        subset = backend.make_rows(backend.take(data.values, indices), metric)
        return checked._replace(data=subset, shape=subset.values.shape)
    if data.is_dense:
        matrix = data.values.reshape(shape)[indices[:, None], indices]
        return checked._replace(data=PrecomputedDistances.from_dense(backend.xp, matrix), shape=matrix.shape)
    arrays = tuple(map(backend.to_host, (data.values, data.columns, data.starts)))
    return check_input(scipy.sparse.csr_array(arrays, shape)[rows][:, rows], metric, backend.name)


def _iter_column_levels(sample: Any) -> Iterator[np.ndarray]:
    """Yield each column's distinct values in float64. Sparse columns that store too few are skipped."""
    if not isinstance(sample, CsrMatrix):
        yield from map(np.unique, sample.astype(np.float64).T)
        return
    index = sample.inverted_index
    for column in np.flatnonzero(np.diff(index.starts) >= MIN_ROUNDED_LEVELS - 1):
        yield np.unique(index[column].astype(np.float64))


def _find_rounding_step(checked: NeighborInput, metric: Metric) -> float:
    """The distance between adjacent levels of the most coarsely rounded column, or 0 if none is rounded."""
    if metric.name not in STEP_EXPONENTS:
        return 0.0
    backend, n_rows = checked.backend, checked.shape[0]
    rows = np.random.default_rng(0).choice(n_rows, min(n_rows, STEP_SAMPLE_ROWS), replace=False)
    step = 0.0
    for levels in _iter_column_levels(to_host(backend.take(checked.data.values, backend.to_device(rows)))):
        if MIN_ROUNDED_LEVELS <= len(levels) <= len(rows) / MIN_ROWS_PER_LEVEL:
            diffs = np.diff(levels)
            if np.median(diffs) <= STEP_SLACK * diffs.min():
                step = max(step, STEP_SLACK * float(diffs.min()))
    return step ** STEP_EXPONENTS[metric.name]


class DistinctRows(NamedTuple):
    indices: np.ndarray
    counts: np.ndarray  # the multiplicity of each
    inverse: np.ndarray  # each row's position in `indices`
    tolerance: float  # the largest distance that counts as 0


def _find_distinct_rows(checked: NeighborInput, metric: Metric) -> DistinctRows:
    backend, data, shape, _ = checked
    tolerance = 0.0
    if isinstance(data, PrecomputedDistances) and data.is_dense:
        tolerance = DUPLICATE_FRACTION * estimate_short_distance(data.values.reshape(shape))
    groups = run_dbscan(backend, make_neighborhoods(backend, data, metric, tolerance), None, 1, lambda: None)
    inverse = backend.to_host(groups.labels)
    _, indices, counts = np.unique(inverse, return_index=True, return_counts=True)
    return DistinctRows(indices, counts, inverse, tolerance)


def _find_dense_rows(
    checked: NeighborInput, metric: Metric, distinct: DistinctRows, eps: float, min_count: int
) -> np.ndarray:
    """The mask of the rows that have at least `min_count` neighbors within `eps`.

    Repeated rows count as one weighted row. `min_count` grows with their multiplicity, and each pair at
    exactly `eps` needs an exact distance, so counting the copies would take quadratic time.
    """
    backend, weights = checked.backend, None
    if metric.is_zero_transitive and np.median(distinct.counts) >= MIN_MULTIPLICITY_FOR_WEIGHTS:
        checked = _select_rows(checked, metric, distinct.indices)
        weights = backend.to_device(distinct.counts.astype(np.float64))
    graph = make_neighborhoods(backend, checked.data, metric, eps)
    totals = backend.to_host(compute_neighbor_weights(backend, graph, weights, min_count))
    mask = np.empty(len(totals), bool)
    mask[backend.to_host(graph.order)] = totals >= min_count
    return mask if weights is None else mask[distinct.inverse]


def select_eps(checked: NeighborInput, metric: Metric, min_samples: int) -> float:
    """`suggest_eps` for checked input."""
    backend, data, (n_rows, n_features), _ = checked
    distances = _sort_finite_distances(checked, metric, max(2, min_samples))
    if not len(distances):
        raise ValueError(f"No row of X stores min_samples={min_samples} distances, so none can suggest eps.")
    distinct_rows, counts, _, zero_tolerance = distinct = _find_distinct_rows(checked, metric)
    multiplicity, start_eps = float(np.median(counts)), find_knee(distances)
    k = max(2, math.ceil(min_samples / multiplicity))

    def sort_distinct_distances(k: int) -> np.ndarray:
        return _sort_finite_distances(_select_rows(checked, metric, distinct_rows), metric, k)

    if start_eps <= zero_tolerance:
        has_few_values = len(distinct_rows) <= MAX_VALUES_AS_CLUSTERS
        if not (distances := sort_distinct_distances(2 if has_few_values else k)).any():
            return max(zero_tolerance, EPS_FOR_EQUAL_ROWS)
        start_eps = float(distances[0]) / 2 if has_few_values else find_knee(distances)

    growth = 2 if metric.name in SQUARED_METRICS else math.sqrt(2)
    build_graph = partial(make_neighborhoods, backend, data, metric)
    find_dense_rows = partial(_find_dense_rows, checked, metric, distinct)
    search = EpsSearch(backend, build_graph, find_dense_rows, min(min_samples, n_rows), multiplicity, growth)
    # Below a column's rounding step, each of its levels looks like a well-separated cluster.
    step = _find_rounding_step(checked, metric)
    if step > start_eps and (result := search.find_eps(step, k)).is_separated:
        return result.eps
    result = search.find_eps(start_eps, k)
    # The peaks that ended the search may have been pieces of one cluster. A smoother scale joins those.
    smooth_k = max(min_samples, MIN_SMOOTH_K) * (ONE_COLUMN_K_FACTOR if n_features == 1 else 1)
    if not result.is_separated and smooth_k > k and (distances := sort_distinct_distances(smooth_k)).any():
        smooth_result = search.find_eps(find_knee(distances), smooth_k)
        result = smooth_result if smooth_result.is_separated else result
    return min(result.eps, get_max_distance(metric))


def suggest_eps(
    X: Any,
    min_samples: int = 5,
    metric: str = "euclidean",
    *,
    p: float | None = None,
    backend: str | None = None,
) -> float:
    """An `eps` for DBSCAN, always above 0.

    The search starts at the knee of the k-dist graph, and runs DBSCAN at growing radii. It returns one at
    which the clusters are well separated if there is one, and otherwise stays close to the knee.

    Parameters
    ----------
    X, metric, p, backend
        As for `count_neighbors`.
    min_samples : int, default=5

    Examples
    --------
    >>> suggest_eps([[0], [1], [2], [3], [50]], min_samples=2)
    1.0
    """
    checked_metric = check_metric(metric, p)
    check_scalar(min_samples, "min_samples", Integral, min_val=1)
    checked = check_input(encode_input(X, checked_metric).rows, checked_metric, backend, job=EPS_SEARCH)
    return select_eps(checked, checked_metric, int(min_samples))
