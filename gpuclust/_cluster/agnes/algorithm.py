"""AGNES: merge duplicate rows, then the closest pair of clusters until one remains.

Kaufman and Rousseeuw, "Finding Groups in Data", 1990, chapter 5.
"""

import math
from types import ModuleType

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.dispatch import build_linkage_matrix, make_agglomeration
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, Agglomeration, Merges, ReportProgress

LINKAGES = ("ward", "single", "complete", "average", "weighted", "centroid", "median")
MAX_FLUSHED_VALUE = 2.0**-539  # the square of a difference of two smaller values rounds to 0
MIN_WEIGHT_FRACTION = 2.0**-60  # of the largest weight; smaller weights, including zero, are raised to this


def _merge_distinct(
    xp: ModuleType, agglomeration: Agglomeration, linkage: str, weights: Array, on_progress: ReportProgress
) -> Merges:
    if len(weights) == 1:
        return Merges(xp.empty(0, np.int32), xp.empty(0, np.int32), xp.empty(0), xp.empty(0, np.int64))
    if linkage == "single":
        return agglomeration.build_spanning_tree(on_progress)
    return agglomeration.merge_clusters(linkage, weights, on_progress)


def _select_rows(backend: Backend, X: Rows, distinct: Array) -> Rows:
    """The `distinct` rows of `X`, which have the same range of magnitudes."""
    means, squares, zero_mask = (
        None if array is None else array.take(distinct) for array in (X.means, X.squares, X.zero_mask)
    )
    return Rows(backend.take(X.values, distinct), X.min_abs, X.max_abs, means, squares, zero_mask)


def _normalize_weights(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return positive weights near 1, and the power of two that restores Ward's heights."""
    if len(weights) == 1 and weights[0] == 1:
        return weights, 1.0
    height_scale = math.ldexp(1, (math.frexp(weights.max())[1] - 1) // 2)
    weights = weights / height_scale / height_scale
    return np.maximum(weights, MIN_WEIGHT_FRACTION * weights.max()), height_scale


def run_agnes_on_graph(
    backend: Backend,
    X: Rows | PrecomputedDistances,
    metric: Metric,
    linkage: str,
    weights: np.ndarray,
    edges: np.ndarray,
    on_progress: ReportProgress,
) -> Array:
    """As `run_agnes`, but only clusters that one of `edges` joins may merge, even if their rows are equal."""
    weights, height_scale = _normalize_weights(np.broadcast_to(weights, len(X)))
    agglomeration = make_agglomeration(backend, X, metric)
    firsts, seconds, distances, _ = agglomeration.merge_along_edges(linkage, weights, edges, on_progress)
    heights = backend.xp.sqrt(distances) if linkage in CENTROID_LINKAGES else distances
    return build_linkage_matrix(
        backend, firsts, seconds, heights * height_scale if linkage == "ward" else heights
    )


def _flush_underflow(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric
) -> Rows | PrecomputedDistances:
    """Make duplicates of rows whose distance underflows to 0. No index can prune their ties."""
    is_squared = metric.name in ("euclidean", "sqeuclidean")
    if not (is_squared and isinstance(X, Rows) and 0 < X.min_abs < MAX_FLUSHED_VALUE):
        return X
    return backend.make_rows(X.values * (abs(X.values) >= MAX_FLUSHED_VALUE), metric)


def run_agnes(
    backend: Backend,
    X: Rows | PrecomputedDistances,
    metric: Metric,
    linkage: str,
    weights: np.ndarray,
    on_progress: ReportProgress,
) -> Array:
    """The linkage matrix, on the backend. `weights` is on the host: one for each row, or one for all."""
    weights, height_scale = _normalize_weights(weights)
    X = _flush_underflow(backend, X, metric)
    agglomeration = make_agglomeration(backend, X, metric)
    distinct = agglomeration.collapse_duplicates(weights)
    if len(distinct.duplicates):
        assert isinstance(X, Rows)
        agglomeration = make_agglomeration(backend, _select_rows(backend, X, distinct.rows), metric)
    merges = _merge_distinct(backend.xp, agglomeration, linkage, distinct.weights, on_progress)
    firsts, seconds, heights = agglomeration.order_merges(
        merges, distinct, linkage, height_scale if linkage == "ward" else 1.0
    )
    return build_linkage_matrix(backend, firsts, seconds, heights)
