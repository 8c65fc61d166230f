"""The DBSCAN estimator."""

from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._cluster.dbscan.algorithm import N_STEPS, mark_noise, run_dbscan
from gpuclust._cluster.dbscan.eps_selection import EPS_SEARCH, select_eps
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.plan import map_rows
from gpuclust._neighbors.api import (
    MAX_ROW_COPIES,
    ROW_STATE_BYTES,
    SINGLE_SEARCH,
    SearchJob,
    check_eps,
    check_input,
    estimate_search_cost,
)
from gpuclust._neighbors.dispatch import label_by_neighbors, make_neighborhoods
from gpuclust._neighbors.protocol import NO_LABEL
from gpuclust._utils.arrays import as_float_array, is_dask, to_backend, to_output_array
from gpuclust._utils.gower import GowerMixin, encode_input
from gpuclust._utils.progress import show_progress
from gpuclust._utils.sparse import as_csr_matrix, is_sparse
from gpuclust._utils.validation import (
    check_columns,
    check_metric_params,
    check_rows,
    check_weights,
    get_n_features,
)

TYPICAL_PARTITION_ROWS = 10**6  # used only by backend="auto"


def _estimate_resources(n_features: int, n_others: int) -> ResourceEstimate:
    products, row_seconds = estimate_search_cost(n_features, n_others)
    return ResourceEstimate(
        "A neighbor search", products, MAX_ROW_COPIES, ROW_STATE_BYTES, row_seconds=row_seconds
    )


def _label_rows(
    metric: Metric, eps: float, core_values: Array, labels: Array, X: Array, backend_name: str
) -> Array:
    """Return the minimum label of the core rows within `eps` of each row of `X`, or -1."""
    backend, queries, _, on_device = check_input(X, metric, backend_name, len(core_values))
    min_labels = backend.xp.full(len(X), NO_LABEL, np.int32)
    if len(core_values):
        rows, labels = check_rows(backend, core_values, metric, "components_"), to_backend(backend, labels)
        min_labels = label_by_neighbors(backend, queries, rows, labels.astype(np.int32), metric, eps)
    return to_output_array(mark_noise(min_labels).astype(np.int64), on_device)


class DBSCAN(GowerMixin, ClusterMixin, BaseEstimator):
    """Density-based clustering with scikit-learn's labels, in memory that does not depend on `eps`.

    A row is core if the rows within `eps` of it, itself included, have a total weight of at least
    `min_samples`. Core rows within `eps` of each other share a cluster, and clusters are numbered by their
    lowest core row. Any other row takes the lowest label of the core rows within `eps`, or is noise.

    Parameters
    ----------
    eps : float or "auto", default=0.5
        "auto" takes `suggest_eps`, which ignores the weights.
    min_samples : int, default=5
    metric : str, default="euclidean"
        Any metric of `pairwise_distances`. With "precomputed", `X` is a square array or sparse matrix of
        distances; in a sparse one only the stored entries, zeros included, can be neighbors. Infinity
        marks a pair that is unreachable.
    metric_params : dict, optional
        Can hold `p`, and nothing else.
    algorithm, leaf_size, n_jobs
        Accepted as scikit-learn's are, with no effect.
    p : float, optional
        The order of minkowski. Other metrics ignore it.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    labels_ : int64 array of shape (n,)
        -1 marks noise.
    core_sample_indices_ : int64 array
    components_ : array, or sparse matrix if `X` stayed sparse
        A copy of the core rows. For "precomputed" it has no columns, as a copy could be quadratic in size.
        For "gower" it is float64, with each category as its index in `categories_`.
    categories_ : list
        Set for "gower": each column's categories, or None if it is numeric or boolean.
    eps_ : float
        The radius that was used.
    backend_ : str
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    Examples
    --------
    >>> model = DBSCAN(eps=1.5, min_samples=2).fit([[0, 0], [1, 1], [8, 8], [8, 9], [30, 0]])
    >>> model.labels_
    array([ 0,  0,  1,  1, -1])
    >>> model.predict([[9, 9], [5, 5]])
    array([ 1, -1])
    """

    def __init__(
        self,
        eps: float | str = 0.5,
        *,
        min_samples: int = 5,
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.backend = backend

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored, and weights must not be negative."""
        metric = check_metric_params(self.metric, self.p, self.metric_params)
        is_auto = isinstance(self.eps, str) and self.eps == "auto"
        eps = 0.0 if is_auto else check_eps(self.eps, metric)
        min_samples = int(check_scalar(self.min_samples, "min_samples", Integral, min_val=1))
        table = encode_input(X, metric)
        if is_dask(X) and metric.name != "precomputed":
            return self._fit_dask(X, metric, None if is_auto else eps, min_samples, sample_weight)
        job = EPS_SEARCH if is_auto else SearchJob("DBSCAN", N_STEPS)
        backend, data, (n_rows, _), on_device = checked = check_input(
            table.rows, metric, self.backend, job=job
        )
        weights = None
        if sample_weight is not None:
            weights = backend.to_device(np.broadcast_to(check_weights(sample_weight, n_rows), n_rows))
        with show_progress(self.verbose) as start_stage:
            on_progress = start_stage("Steps", N_STEPS + is_auto)
            if is_auto:
                eps = select_eps(checked, metric, min_samples)
                on_progress()
            labels, core_rows = run_dbscan(
                backend, make_neighborhoods(backend, data, metric, eps), weights, min_samples, on_progress
            )
        components = (
            backend.take(data.values, core_rows) if isinstance(data, Rows) else np.empty((len(core_rows), 0))
        )
        check_columns(self, X, reset=True)  # last, so that a failed fit leaves the model unchanged
        self.labels_, self.core_sample_indices_ = (
            to_output_array(labels, on_device),
            to_output_array(core_rows, on_device),
        )
        self.components_ = table.get_public_rows(core_rows, to_output_array(components, on_device))
        self._encoder = table.encoder
        self.eps_, self.backend_, self._metric = eps, backend.name, tuple(metric)
        return self

    def _fit_dask(
        self, X: Any, metric: Metric, eps: float | None, min_samples: int, sample_weight: Any
    ) -> Self:
        from gpuclust._cluster.dbscan import partitioned as distributed
        from gpuclust._execution import dask_data

        if eps is None:
            raise ValueError(
                "eps='auto' needs X in memory. Call suggest_eps on a region of X, and pass the result as eps."
            )
        resources = _estimate_resources(get_n_features(X), TYPICAL_PARTITION_ROWS)
        data = dask_data.DaskData(X, get_n_features(X), sample_weight, self.backend, resources)
        with show_progress(self.verbose) as start_stage:
            config = distributed.DbscanConfig(metric, eps, min_samples, data.backend, resources)
            results = distributed.run_partitioned_dbscan(data, config, start_stage("Steps", 2))
            backend_name = data.get_backend_name()
        check_columns(self, X, reset=True)
        self.labels_, self.core_sample_indices_, self.components_ = results
        self._encoder = None
        self.eps_, self.backend_, self._metric = eps, backend_name, tuple(metric)
        return self

    def fit_predict(self, X: Any, y: object = None, sample_weight: Any = None) -> Array:
        """Cluster the rows of `X` and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def predict(self, X: Any) -> Array:
        """Label new rows as if border rows. For "precomputed", pass their distances to the fitted rows."""
        check_is_fitted(self)
        metric = Metric(*self._metric)  # type: ignore[arg-type]
        if metric.name == "precomputed":
            return self._predict_precomputed(X, metric)
        core_values = self._scale_fitted_rows(self.components_)
        if is_sparse(core_values):
            shape = core_values.shape
            core_values = as_csr_matrix(core_values, "components_") if shape[0] else np.empty(shape)
        label_rows = partial(_label_rows, metric, self.eps_)
        resources = _estimate_resources(core_values.shape[1], len(core_values))
        if is_dask(core_values):
            from gpuclust._cluster.dbscan.partitioned_predict import predict_by_block

            check_columns(self, X, reset=False)
            return predict_by_block(self, X, label_rows, resources)
        resources = resources._replace(
            shared_bytes=resources.get_state_bytes(len(core_values), core_values.nbytes) + core_values.nbytes,
            reference=estimate_reference_cost(SINGLE_SEARCH.name, core_values, metric, len(core_values), 1),
        )
        return map_rows(
            self,
            X,
            resources,
            partial(label_rows, core_values, self.labels_[self.core_sample_indices_]),
            np.int64,
        )

    def _predict_precomputed(self, X: Any, metric: Metric) -> Array:
        values = X if is_sparse(X) else as_float_array(X, "X")
        check_columns(self, X, reset=False)
        backend, queries, _, on_device = check_input(values, metric, self.backend, len(self.components_))
        core_rows = to_backend(backend, self.core_sample_indices_)
        labels = backend.xp.full(len(self.labels_), NO_LABEL, np.int32)
        labels[core_rows] = to_backend(backend, self.labels_)[core_rows].astype(np.int32)
        min_labels = label_by_neighbors(backend, queries, None, labels, metric, self.eps_)
        return to_output_array(mark_noise(min_labels).astype(np.int64), on_device)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = tags.input_tags.string = self.metric == "gower"
        return tags
