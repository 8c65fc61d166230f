"""What KMeans and MiniBatchKMeans share: parameter checks, input planning and inference."""

import math
from numbers import Integral, Real
from typing import Any, ClassVar

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.data import Array, Metric
from gpuclust._cluster import base
from gpuclust._cluster.kmeans.data import get_cost_metric
from gpuclust._cluster.kmeans.input import InMemoryInput, PartitionedInput
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.partition import PartitionedData
from gpuclust._execution.plan import plan_execution
from gpuclust._utils.validation import check_enough_rows, check_metric

SUM_PASSES = 4  # the reference's cluster sums take as long as the distances to this many more centers
ROW_STATE_BYTES = 64
CENTER_BYTES = 48  # per feature of each center: its sums, and its old, new and preprocessed values


class BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    _auto_n_init: ClassVar[int]  # of n_init="auto", for init="random" or a callable
    n_clusters: int
    init: Any
    n_init: int | str
    max_iter: int
    tol: float
    metric: str
    backend: str | None
    cluster_centers_: Array
    _metric: str

    def predict(self, X: Any) -> Array:
        """The nearest center of each row."""
        check_is_fitted(self)
        return base.predict_labels(self, X, self.cluster_centers_, Metric(self._metric))

    def transform(self, X: Any) -> Array:
        """The distance from each row to each center."""
        check_is_fitted(self)
        return base.transform_to_distances(self, X, self.cluster_centers_, Metric(self._metric))

    def score(self, X: Any, y: object = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X` against the fitted centers."""
        check_is_fitted(self)
        metric = Metric(self._metric)
        return base.compute_score(
            self, X, sample_weight, self.cluster_centers_, metric, get_cost_metric(metric)
        )

    def _check_parameters(self) -> Metric:
        check_scalar(self.n_clusters, "n_clusters", Integral, min_val=1)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        if self.n_init != "auto":
            check_scalar(self.n_init, "n_init", Integral, min_val=1)
        if not isinstance(self.tol, Real) or not 0 <= self.tol < math.inf:
            raise ValueError(f"tol must be a finite number of at least 0; got {self.tol!r}.")
        metric = check_metric(self.metric)
        if metric.name not in ("euclidean", "cosine"):
            raise ValueError(
                f"KMeans takes metric 'euclidean' or 'cosine', which a mean minimizes; got {self.metric!r}."
            )
        if isinstance(self.init, str) and self.init not in ("k-means++", "k-means||", "random"):
            raise ValueError(
                f"init must be 'k-means++', 'k-means||', 'random', an array or a callable; got {self.init!r}."
            )
        return metric

    @property
    def _has_given_centers(self) -> bool:
        return not (isinstance(self.init, str) or callable(self.init))

    @property
    def _n_init(self) -> int:
        if self._has_given_centers:
            return 1
        if self.n_init == "auto":
            return 1 if self.init in ("k-means++", "k-means||") else self._auto_n_init
        return int(self.n_init)

    def _load_input(
        self, source: Any, sample_weight: Any, metric: Metric, estimate: ResourceEstimate
    ) -> InMemoryInput | PartitionedInput:
        plan = plan_execution(source, self.backend, estimate, sample_weight)
        if isinstance(plan, PartitionedData):
            check_enough_rows(len(plan), self.n_clusters)
            return PartitionedInput(plan, source, metric)
        check_enough_rows(source.shape[0], self.n_clusters)
        return InMemoryInput(plan, source, metric, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags
