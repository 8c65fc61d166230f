"""The base class of AGNES and DIANA, with their input validation and stop criterion."""

import math
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances
from gpuclust._backends.dispatch import DispatchCost
from gpuclust._backends.first_use import ReferenceCost, estimate_reference_cost
from gpuclust._cluster.hierarchy.dendrogram import count_clusters_below, cut_labels
from gpuclust._execution.backend_selection import select_backend_for_job
from gpuclust._neighbors.api import MAX_FEATURES_FOR_PRUNING, NeighborInput
from gpuclust._utils.arrays import as_float_array, is_on_device, to_backend, to_output_array
from gpuclust._utils.gower import encode_input
from gpuclust._utils.precomputed import check_symmetric, compute_zero_tolerance, widen_subnormals
from gpuclust._utils.sparse import reject_sparse_distances
from gpuclust._utils.validation import (
    MAX_ABS_VALUE,
    check_columns,
    check_metric,
    check_radius,
    check_rows,
    warn_if_distance_matrix,
)

MAX_ROWS = 2**30 - 64  # nodes are numbered in int32
MAX_REFERENCE_ROWS = 2000  # for "auto": the reference may store a matrix, and takes cubic time on ties


class TreeCost(NamedTuple):
    """What building a tree takes on the CPU, for "auto"."""

    pair_factor: float = 0  # products for each column of each pair of rows
    low_dim_row_seconds: float = 0  # instead, where a spatial index prunes well; 0 if none is used
    is_serial: bool = False  # a step for each row, which a GPU cannot parallelize
    name: str = "tree"  # trees of one name run the same kernels
    reference_passes: float = 3  # over all pairs of rows, one row at a time

    def estimate_reference_cost(self, X: Array, metric: Metric, n_rows: int) -> ReferenceCost:
        n_steps = self.reference_passes * n_rows if n_rows <= MAX_REFERENCE_ROWS else math.inf
        return estimate_reference_cost(self.name, X, metric, n_steps * n_rows, n_steps)


class StopCriterion(NamedTuple):
    """Where a tree is cut. Exactly one field is None."""

    n_clusters: int | None
    distance_threshold: float | None

    def count_clusters(self, heights: Array) -> int:
        if self.distance_threshold is None:
            assert self.n_clusters is not None
            return self.n_clusters
        return count_clusters_below(heights, self.distance_threshold)


def check_stop_criterion(
    n_clusters: object, distance_threshold: object, n_rows: int, metric: Metric
) -> StopCriterion:
    if (n_clusters is None) == (distance_threshold is None):
        raise ValueError(
            "Exactly one of n_clusters and distance_threshold must be set, and the other must be None; "
            f"got n_clusters={n_clusters!r} and distance_threshold={distance_threshold!r}."
        )
    if n_clusters is None:
        return StopCriterion(None, check_radius(distance_threshold, metric, "distance_threshold"))
    if not isinstance(n_clusters, Integral) or isinstance(n_clusters, bool) or int(n_clusters) < 1:
        raise ValueError(f"n_clusters must be an integer of at least 1; got {n_clusters!r}.")
    if int(n_clusters) > n_rows:
        raise ValueError(f"n_clusters={n_clusters} is more than the number of rows, n_samples={n_rows}.")
    return StopCriterion(int(n_clusters), None)


def compute_condensed_starts(rows: Array, n_rows: int) -> Array:
    """For int64 `rows`, the `starts` of `PrecomputedDistances` that hold a condensed matrix of `n_rows`
    rows."""
    return rows * (2 * n_rows - 3 - rows) // 2 - 1


def _count_condensed_rows(length: int) -> int:
    n_rows = (1 + math.isqrt(1 + 8 * length)) // 2
    if n_rows * (n_rows - 1) // 2 != length:
        raise ValueError(f"A condensed X must hold n (n - 1) / 2 distances for some n; got {length:,}.")
    return n_rows


def _check_condensed(backend: Backend, values: Array, n_rows: int) -> PrecomputedDistances:
    xp, rows = backend.xp, backend.make_rows(to_backend(backend, values)[None], Metric("precomputed"))
    values = widen_subnormals(backend, rows).values[0]
    starts = compute_condensed_starts(xp.arange(n_rows + 1, dtype=np.int64), n_rows)
    min_value, max_value = float(values.min()), float(values.max())
    tolerance = compute_zero_tolerance(max_value)
    if not -tolerance <= min_value <= max_value <= MAX_ABS_VALUE:
        index = int((~((values >= -tolerance) & (values <= np.float64(MAX_ABS_VALUE)))).argmax())
        row = int((starts[:n_rows] + xp.arange(n_rows) < index).sum()) - 1
        raise ValueError(
            f"X contains {float(values[index])} as the distance of row {row} to row "
            f"{index - int(starts[row])}. Distances must lie between 0 and {MAX_ABS_VALUE:g}."
        )
    return PrecomputedDistances(
        xp.maximum(values, 0) if min_value < 0 else values, starts, xp.empty(0, np.int32)
    )


def _check_square(backend: Backend, matrix: Array, metric: Metric) -> PrecomputedDistances:
    matrix = check_rows(backend, matrix, metric, "X").values
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"Precomputed X must be square or condensed; got shape {matrix.shape}.")
    check_symmetric(matrix, backend.get_chunk_bytes(0))
    return PrecomputedDistances.from_dense(backend.xp, matrix)


def check_tree_input(
    X: Any, metric: Metric, backend_name: str | None, row_bytes: int, n_copies: int, cost: TreeCost
) -> NeighborInput:
    """Rows, or square or condensed distances, on the selected backend. `shape[0]` counts the rows.

    The job needs `row_bytes` per row and, unless X is precomputed, `n_copies` float64 copies of X.
    """
    reject_sparse_distances(X, "X", metric)
    is_precomputed, on_device = metric.name == "precomputed", is_on_device(X)
    if is_precomputed and len(X.shape if hasattr(X, "shape") else np.shape(X)) == 1:
        X = as_float_array(X, "X", ndim=1)
        n_rows = n_features = _count_condensed_rows(len(X))
    else:
        X = as_float_array(encode_input(X, metric).rows, "X")
        n_rows, n_features = X.shape
    if n_rows > MAX_ROWS:
        raise ValueError(f"X has {n_rows:,} rows, and a tree takes at most {MAX_ROWS:,}.")
    state_bytes = n_rows * (row_bytes + (0 if is_precomputed else 8 * n_copies * n_features))
    device_bytes = state_bytes + (0 if on_device else X.nbytes)
    products = float(n_rows) ** 2 * (1 if is_precomputed else n_features)
    products, steps = (0, n_rows) if cost.is_serial else (products * cost.pair_factor, 0)
    cpu_seconds = 0.0
    if cost.low_dim_row_seconds and n_features <= MAX_FEATURES_FOR_PRUNING and not is_precomputed:
        products, cpu_seconds = 0, n_rows * cost.low_dim_row_seconds
    reference = cost.estimate_reference_cost(X, metric, n_rows)
    job = DispatchCost(on_device, products, X.nbytes, device_bytes, steps, cpu_seconds, reference)
    backend = select_backend_for_job(
        backend_name, job, state_bytes, "A tree", "Use fewer rows, or a backend with more memory."
    )
    if is_precomputed:
        data = _check_condensed(backend, X, n_rows) if X.ndim == 1 else _check_square(backend, X, metric)
        return NeighborInput(backend, data, (n_rows, n_features), on_device)
    rows = check_rows(backend, X, metric, "X")
    warn_if_distance_matrix(X, "Pass metric='precomputed' if it holds distances.")
    return NeighborInput(backend, rows, (n_rows, n_features), on_device)


def _cut_tree(children: Array, n_clusters: int) -> Array:
    return cut_labels(children, n_clusters, import_module("cupy") if is_on_device(children) else np)


class HierarchyEstimator(ClusterMixin, BaseEstimator):
    """An estimator with a tree. `fit` ends with `_publish_tree`, or without a full tree `_publish_labels`."""

    metric: str
    _tree: tuple[Array, Array, Array] | None = None
    _NO_TREE = "Fit it first."  # the hint in the error for a missing tree

    def _publish_labels(self, X: Any, checked: NeighborInput, labels: Array, n_clusters: int) -> None:
        """Call this last, so that a failed fit keeps the previous state."""
        output_labels = to_output_array(labels, checked.on_device)
        if (
            isinstance(checked.data, PrecomputedDistances)
            and len(checked.data.values) < checked.shape[0] ** 2
        ):
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_ = checked.shape[0]
        else:
            check_columns(self, X, reset=True)
        self.labels_, self.n_clusters_, self.n_leaves_ = output_labels, n_clusters, len(labels)
        self.backend_, self._tree = checked.backend.name, None

    def _publish_tree(self, X: Any, checked: NeighborInput, matrix: Array, stop: StopCriterion) -> None:
        """`matrix` may be on the host or the device, and is cut where it is."""
        children, heights = matrix[:, :2].astype(np.int64, order="C"), matrix[:, 2].copy()
        tree: Any = matrix, children, heights
        if checked.on_device or not isinstance(matrix, np.ndarray):
            tree = tuple(to_output_array(array, checked.on_device) for array in tree)
        backend, n_clusters = checked.backend, stop.count_clusters(heights)
        if isinstance(backend, CompiledBackend) and backend.name == "cpu":
            labels = backend.import_kernels("agnes.cut").cut_labels(children, n_clusters)
        else:
            labels = _cut_tree(children, n_clusters)
        self._publish_labels(X, checked, labels, n_clusters)
        self._tree = tree

    def _get_full_tree(self, attribute_name: str) -> tuple[Array, Array, Array]:
        """Without a tree, raise an AttributeError for `attribute_name`, so that `hasattr` works."""
        if self._tree is None:
            check_is_fitted(self)
            raise AttributeError(f"{attribute_name} needs the full tree. {self._NO_TREE}")
        return self._tree

    @property
    def linkage_matrix_(self) -> Array:
        return self._get_full_tree("linkage_matrix_")[0]

    @property
    def children_(self) -> Array:
        return self._get_full_tree("children_")[1]

    @property
    def distances_(self) -> Array:
        return self._get_full_tree("distances_")[2]

    def cut(self, n_clusters: int | None = None, *, distance_threshold: float | None = None) -> Array:
        """The labels for another `n_clusters` or `distance_threshold`, without fitting again.

        `n_clusters` gives exactly that many clusters, even where heights tie or decrease.
        """
        _, children, heights = self._get_full_tree("cut()")
        stop = check_stop_criterion(n_clusters, distance_threshold, self.n_leaves_, check_metric(self.metric))
        return _cut_tree(children, stop.count_clusters(heights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = self.metric != "precomputed"
        tags.input_tags.allow_nan = tags.input_tags.string = self.metric == "gower"
        return tags
