"""The base class of PAM and CLARANS: input checks, fitted attributes and prediction."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._cluster import base as centers
from gpuclust._cluster.kmedoids.dispatch import make_swap_search
from gpuclust._cluster.kmedoids.partitioned import PartitionedSwapSearch, WeightedRows
from gpuclust._cluster.kmedoids.protocol import ANGULAR_MIN_COST, TIE_TOLERANCE, AssigningSearch, SwapSearch
from gpuclust._distances.api import check_precomputed
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._execution.partition import Partition, PartitionedData
from gpuclust._execution.plan import apply_to_partition, compute_weighted_sum, plan_execution
from gpuclust._nearest_center.api import assign_to_centers, nearest_centers
from gpuclust._nearest_center.dispatch import make_center_search
from gpuclust._neighbors.api import MAX_ROWS
from gpuclust._utils.arrays import as_float_array, as_numeric_or_dask, is_dask, is_on_device, to_output_array
from gpuclust._utils.gower import GowerMixin, encode_input
from gpuclust._utils.precomputed import check_square_distances
from gpuclust._utils.progress import AddProgressBar, show_progress
from gpuclust._utils.sparse import reject_sparse_distances
from gpuclust._utils.validation import (
    check_columns,
    check_enough_rows,
    check_metric,
    check_rows,
    check_weights,
    compute_weight_scale,
    get_n_features,
    warn_if_distance_matrix,
)

SWAPS_PER_MEDOID = 5  # an estimate for backend="auto"
ROW_STATE_BYTES = 128
ROW_COPIES = 3  # preprocessed, packed, and packed in candidate order


class Solution(NamedTuple):
    medoids: Array
    centers: Array | None
    labels: Array  # empty until the labels of partitioned data are computed
    cost: float
    n_occupied: int


Evaluate = Callable[[np.ndarray], Solution]


def _find_labels(backend: Backend, X: Rows, centers: Array, metric: Metric) -> Array:
    center_rows = backend.make_rows(centers, metric)
    return make_center_search(backend, X, center_rows, metric, repeated=False).assign(centers)


def _read_assignment(
    backend: Backend, X: Rows, centers: Array, metric: Metric, search: AssigningSearch
) -> tuple[Array, Array]:
    """Return the labels and the distances that `search` holds. The exact distances decide ties."""
    slots, costs, is_tied = search.get_assignment()
    labels = search.get_medoids().argsort().argsort().astype(np.int32)[slots]
    if len(tied_rows := is_tied.nonzero()[0]):
        labels[tied_rows] = _find_labels(
            backend, backend.make_rows(X.values[tied_rows], metric), centers, metric
        )
    return labels, costs


def _evaluate_in_memory(
    backend: Backend, X: Rows, metric: Metric, weights: Array, search: SwapSearch, medoids: np.ndarray
) -> Solution:
    index, values = backend.to_device(medoids), None
    if metric.name == "precomputed":
        distances = backend.cast(X.values[:, index], np.float64)
        labels, costs = distances.argmin(axis=1).astype(np.int32), distances.min(axis=1)
    else:
        values, costs = X.values[index], None
        if hasattr(search, "get_assignment"):
            labels, costs = _read_assignment(backend, X, values, metric, cast(AssigningSearch, search))
        else:
            labels = _find_labels(backend, X, values, metric)
        # The search's angular distances have an absolute error, which would show in a small cost.
        if costs is None or (metric.is_angular and ((costs - ANGULAR_MIN_COST) * weights).sum() < 0):
            costs = compute_center_distances(backend, X, values, labels, metric, exact=metric.is_angular)
    occupied = int(backend.xp.count_nonzero(backend.xp.bincount(labels)))
    return Solution(medoids, values, labels, float((costs * weights).sum()), occupied)


def _evaluate_partition(
    partition: Partition, metric: Metric, scale: float, medoids: np.ndarray
) -> np.ndarray:
    """Return the partition's cost, followed by the size of each cluster in it."""
    labels, costs = assign_to_centers(
        partition.values, medoids, metric, partition.backend.name, False, metric
    )
    return np.append(
        compute_weighted_sum(costs, partition.get_weights() / scale),
        np.bincount(labels, minlength=len(medoids)),
    )


def _evaluate_partitioned(
    partitions: PartitionedData, metric: Metric, scale: float, medoids: np.ndarray
) -> Solution:
    """Evaluate `medoids` without labels, which are computed only for the best search."""
    values = partitions.take(medoids)
    totals = partitions.reduce(np.add, _evaluate_partition, metric, scale, values)
    return Solution(
        medoids, values, np.empty(0, np.int32), float(totals[0]), int(np.count_nonzero(totals[1:]))
    )


class KMedoids(
    GowerMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator, ABC
):
    n_clusters: int
    metric: str
    p: float | None
    verbose: int
    backend: str | None
    cluster_centers_: Any  # an array, or None for "precomputed"
    _supports_partitions = False

    @abstractmethod
    def _estimate_candidate_count(self, n_rows: int) -> tuple[float, float]:
        """Validate the search parameters, and estimate the number of candidate rows.

        Return that number, which decides whether to store a matrix, and the number of rows whose distances
        would take as long as the whole search on the CPU, which decides the backend.
        """

    @abstractmethod
    def _run_searches(self, search: SwapSearch, rows: Any, add_progress_bar: AddProgressBar) -> Iterator[int]:
        """Run each search over `rows`, which have positive weight, and yield its number of swaps."""

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored. A row without weight is not chosen as a medoid."""
        metric = check_metric(self.metric, self.p, strict=False)
        k = int(check_scalar(self.n_clusters, "n_clusters", Integral, min_val=1))
        table = encode_input(X, metric)
        source, executor = self._plan_execution(table.rows, metric, sample_weight)
        check_enough_rows(len(executor if isinstance(executor, PartitionedData) else source), k)
        if isinstance(executor, PartitionedData):
            (best, swaps), name = self._fit_partitioned(executor, metric), executor.get_backend_name()
        else:
            (best, swaps), name = (
                self._fit_in_memory(executor, as_float_array(source, "X"), metric, sample_weight),
                executor.name,
            )
        check_columns(self, X, reset=True)  # last, so that a failed fit does not modify the model
        self.medoid_indices_, medoid_rows, self.labels_, self.inertia_, n_occupied = best
        self.cluster_centers_, self._encoder = table.get_public_rows(best.medoids, medoid_rows), table.encoder
        self.n_swaps_, self.backend_, self._n_features_out, self._metric = swaps, name, k, tuple(metric)
        if n_occupied < k:
            message = f"Number of distinct clusters ({n_occupied}) found smaller than n_clusters ({k})."
            warnings.warn(f"{message} X has too few distinct rows.", ConvergenceWarning, stacklevel=2)
        return self

    def _plan_execution(
        self, X: Any, metric: Metric, sample_weight: Any
    ) -> tuple[Any, Backend | PartitionedData]:
        reject_sparse_distances(X, "X", metric)
        is_precomputed = metric.name == "precomputed"
        source = (
            as_numeric_or_dask(X)
            if self._supports_partitions and not is_precomputed
            else as_float_array(X, "X")
        )
        n_rows = MAX_ROWS if is_dask(source) else len(source)
        n_candidates, products = self._estimate_candidate_count(n_rows)
        products /= get_n_features(source) if is_precomputed else 1
        n_passes = n_candidates + SWAPS_PER_MEDOID * float(self.n_clusters) ** 2  # k for each swap
        reference = estimate_reference_cost("k-medoids", source, metric, n_passes * n_rows, 2 * n_passes)
        estimate = ResourceEstimate(
            type(self).__name__,
            products,
            0 if is_precomputed else ROW_COPIES,
            ROW_STATE_BYTES,
            reference=reference,
        )
        if self._supports_partitions and not is_precomputed:
            return source, plan_execution(source, self.backend, estimate, sample_weight)
        return source, select_backend_checked(
            source, self.backend, estimate, "Fit a sample and predict the rest, or use CLARANS."
        )

    def _find_best_solution(
        self, search: SwapSearch, rows: Any, evaluate: Evaluate, min_cost: float
    ) -> tuple[Solution, int]:
        """Return the best solution and its swap count. A later search must win by more than the tolerance."""
        best = None
        with show_progress(self.verbose) as add_progress_bar:
            for swaps in self._run_searches(search, rows, add_progress_bar):
                solution = evaluate(np.sort(search.get_medoids()))
                if best is None or solution.cost < best[0].cost - TIE_TOLERANCE * (best[0].cost + min_cost):
                    best = solution, swaps
        assert best is not None
        return best

    def _fit_in_memory(
        self, backend: Backend, X: Array, metric: Metric, sample_weight: Any
    ) -> tuple[Solution, int]:
        if len(X) > MAX_ROWS:
            raise ValueError(f"X has {len(X):,} rows, and one search takes at most {MAX_ROWS:,}.")
        weights, rows = check_weights(sample_weight, len(X)), check_rows(backend, X, metric, "X")
        if metric.name != "precomputed":
            warn_if_distance_matrix(X, "Pass metric='precomputed' if it holds distances.")
        else:
            check_square_distances(rows.values)
        scale = compute_weight_scale(weights.max())
        row_weights, weights = np.full(len(X), weights / scale), backend.to_device(weights / scale)
        data = (
            PrecomputedDistances.from_dense(backend.xp, rows.values) if metric.name == "precomputed" else rows
        )
        search = make_swap_search(
            backend,
            data,
            metric,
            weights,
            int(self.n_clusters),
            self._estimate_candidate_count(len(X))[0] * len(X),
        )
        evaluate = partial(_evaluate_in_memory, backend, rows, metric, weights, search)
        min_cost = ANGULAR_MIN_COST * metric.is_angular
        best, swaps = self._find_best_solution(
            search, row_weights.nonzero()[0], evaluate, min_cost and min_cost * row_weights.sum()
        )
        medoids, labels = (to_output_array(array, is_on_device(X)) for array in (best.medoids, best.labels))
        values = None if best.centers is None else to_output_array(best.centers, is_on_device(X))
        return Solution(medoids, values, labels, best.cost * scale, best.n_occupied), swaps

    def _fit_partitioned(self, partitions: PartitionedData, metric: Metric) -> tuple[Solution, int]:
        search = PartitionedSwapSearch(partitions, metric)
        evaluate = partial(_evaluate_partitioned, partitions, metric, search.scale)
        min_cost = ANGULAR_MIN_COST * metric.is_angular
        best, swaps = self._find_best_solution(
            search, WeightedRows(partitions), evaluate, min_cost * search.weight
        )
        assert best.centers is not None
        labels = partitions.map_to_array(
            apply_to_partition,
            partial(centers.find_nearest_labels, best.centers, metric, None),
            dtype=np.int32,
        )
        return best._replace(labels=labels, cost=best.cost * search.scale), swaps

    def predict(self, X: Any) -> Array:
        """The nearest medoid of each row. For "precomputed", pass their distances to the fitted rows."""
        if (metric := self._get_fitted_metric()).name == "precomputed":
            return nearest_centers(self._select_medoid_columns(X), None, "precomputed", backend=self.backend)[
                0
            ]
        return centers.predict_labels(self, X, self._scale_fitted_rows(self.cluster_centers_), metric)

    def transform(self, X: Any) -> Array:
        """The distance from each row to each medoid."""
        if (metric := self._get_fitted_metric()).name == "precomputed":
            return self._select_medoid_columns(X)
        return centers.transform_to_distances(self, X, self._scale_fitted_rows(self.cluster_centers_), metric)

    def score(self, X: Any, y: object = None, sample_weight: Any = None) -> float:
        """Minus the cost of `X` against the fitted medoids."""
        if (metric := self._get_fitted_metric()).name == "precomputed":
            costs = self._select_medoid_columns(X).min(axis=1)
            return -compute_weighted_sum(costs, check_weights(sample_weight, len(costs)))
        medoid_rows = self._scale_fitted_rows(self.cluster_centers_)
        return centers.compute_score(self, X, sample_weight, medoid_rows, metric, metric)

    def _get_fitted_metric(self) -> Metric:
        check_is_fitted(self)
        return Metric(*self._metric)  # type: ignore[arg-type]

    def _select_medoid_columns(self, X: Any) -> Array:
        """The medoids' columns of precomputed distances."""
        reject_sparse_distances(X, "X", Metric("precomputed"))
        values = as_float_array(X, "X")
        check_columns(self, X, reset=False)
        backend, checked = check_precomputed(values, None, "X", self.backend)
        columns = checked[:, to_output_array(self.medoid_indices_, is_on_device(checked))]
        return to_output_array(backend.cast(columns, values.dtype), is_on_device(values))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = (
            ["float64"] if self.metric == "gower" else ["float64", "float32"]
        )
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = self.metric != "precomputed"
        tags.input_tags.allow_nan = tags.input_tags.string = self.metric == "gower"
        return tags
