"""The HDBSCAN estimator."""

import copy
import math
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._cluster.hdbscan.algorithm import build_spanning_tree
from gpuclust._cluster.hdbscan.centers import compute_centroids, find_medoids
from gpuclust._cluster.hdbscan.condensed_tree import (
    CondensedTree,
    Selection,
    condense_hierarchy,
    renumber_clusters,
    select_clustering,
)
from gpuclust._cluster.hdbscan.hierarchy import Hierarchy, build_hierarchy, cut_hierarchy, to_linkage_matrix
from gpuclust._cluster.hdbscan.input import check_fit_input, check_fit_weights
from gpuclust._cluster.hdbscan.neighborhoods import Density
from gpuclust._cluster.hdbscan.predict import FittedRows, predict_labels
from gpuclust._utils.arrays import is_on_device, to_backend, to_host, to_output_array
from gpuclust._utils.gower import GowerEncoder, GowerMixin, encode_input
from gpuclust._utils.progress import show_progress
from gpuclust._utils.validation import check_columns, check_metric_params, check_radius

N_STEPS = 3  # core distances, spanning tree, clusters
SELECTION_PARAMETERS = (
    "max_cluster_size",
    "cluster_selection_method",
    "cluster_selection_epsilon",
    "allow_single_cluster",
    "store_centers",
)


def _check_option(value: object, name: str, options: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


class HDBSCAN(GowerMixin, ClusterMixin, BaseEstimator):
    """Density-based clustering at every radius at once, for clusters of different densities.

    The result is exact, and all links of equal length count as one event. So the partition depends on neither
    the order of the rows, the backend nor the number of threads. Clusters are numbered by their lowest row.

    Parameters
    ----------
    min_cluster_size : int, default=5
        The least number of rows in a cluster, or their total weight.
    min_samples : int, optional
        A row's core distance is that to its `min_samples`-th nearest row, itself included. Defaults to
        `min_cluster_size`.
    cluster_selection_epsilon : float, default=0.0
        Clusters that split below this distance stay merged.
    max_cluster_size : int, optional
        The largest cluster that "eom" may select.
    metric : str, default="euclidean"
        Any metric of `pairwise_distances`. With "precomputed", `X` is a symmetric array or a sparse matrix of
        distances. Infinity, or a pair that a sparse matrix stores in neither direction, is unreachable.
    metric_params : dict, optional
        Can hold `p`, and nothing else.
    alpha : float, default=1.0
        Divides the distances between rows, but not the core distances.
    algorithm, leaf_size, n_jobs, copy
        Accepted as scikit-learn's are, with no effect. `X` is never modified.
    cluster_selection_method : {"eom", "leaf"}, default="eom"
        Select the most stable clusters (excess of mass), or those that do not split.
    allow_single_cluster : bool, default=False
        Whether the root of the hierarchy may be selected.
    store_centers : {"centroid", "medoid", "both"}, optional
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
    probabilities_ : array of shape (n,)
        The strength of each row's membership, from 0 for noise to 1.
    outlier_scores_ : array of shape (n,)
        GLOSH: from 0 at a density peak to 1 for a row far less dense than the peak that it joins.
    n_clusters_ : int
    centroids_, medoids_ : arrays of shape (n_clusters, d)
        If `store_centers` asks for them. Rows count by their probability times their weight.
    categories_ : list
        Set for "gower": each column's categories, or None. `medoids_` holds indices into them.
    linkage_matrix_ : array of shape (n - 1, 4)
        The hierarchy in SciPy's format, computed on each access.
    condensed_tree_ : named tuple of NumPy arrays
        Every cluster, selected or not, computed on each access.
    backend_ : str
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    Examples
    --------
    >>> X = [[0], [1], [2], [3], [100], [110], [120], [500]]
    >>> model = HDBSCAN(min_cluster_size=3).fit(X)
    >>> model.labels_
    array([ 0,  0,  0,  0,  1,  1,  1, -1])
    >>> model.predict([[115], [300]])
    array([ 1, -1])
    """

    _hierarchy: Hierarchy
    _fitted_rows: FittedRows

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool = True,
        *,
        p: float | None = None,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.min_cluster_size = min_cluster_size
        self.min_samples = min_samples
        self.cluster_selection_epsilon = cluster_selection_epsilon
        self.max_cluster_size = max_cluster_size
        self.metric = metric
        self.metric_params = metric_params
        self.alpha = alpha
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.cluster_selection_method = cluster_selection_method
        self.allow_single_cluster = allow_single_cluster
        self.store_centers = store_centers
        self.copy = copy
        self.p = p
        self.verbose = verbose
        self.backend = backend

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored. A weight of 3 counts as three equal rows."""
        metric = check_metric_params(self.metric, self.p, self.metric_params)
        selection, density = self._check_selection(metric), self._check_density(metric)
        table = encode_input(X, metric)
        backend, data, (n_rows, _), on_device = check_fit_input(
            table.rows, metric, self.backend, density.min_samples
        )
        weights = check_fit_weights(sample_weight, n_rows, density.min_samples)
        weights = None if weights is None else backend.to_device(weights)
        publish = partial(to_output_array, on_device=on_device)
        with show_progress(self.verbose) as start_stage:
            on_progress = start_stage("Steps", N_STEPS)
            edges, core_distances = build_spanning_tree(backend, data, weights, density, on_progress)
            on_progress()
            hierarchy = build_hierarchy(backend, edges, core_distances, weights, density.alpha)
            del edges
            values = data.values if isinstance(data, Rows) else backend.xp.empty((n_rows, 0))
            if isinstance(values, CsrMatrix):
                values = values.map_arrays(lambda array: publish(array.copy()))
            else:
                values = publish(values.copy() if on_device or backend.xp is np else values)
            values = table.get_public_rows(np.arange(n_rows), values)
            rows = FittedRows(
                density, values, publish(core_distances), None if weights is None else publish(weights)
            )
            results = self._compute_results(backend, hierarchy, rows, selection, table.encoder)
            on_progress()
        check_columns(self, X, reset=True)  # last, so that a failed fit leaves the model unchanged
        self._hierarchy, self._fitted_rows = Hierarchy._make(map(publish, hierarchy)), rows
        self.backend_, self._encoder = backend.name, table.encoder
        self._set_results(results)
        return self

    def fit_predict(self, X: Any, y: object = None, sample_weight: Any = None) -> Array:
        """Cluster the rows of `X` and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def predict(self, X: Any) -> Array:
        """Label new rows as if they had been fitted with a weight of 0. A fitted row gets its own label.

        For "precomputed", pass their distances to the fitted rows.
        """
        check_is_fitted(self)
        fitted = self._fitted_rows._replace(values=self._scale_fitted_rows(self._fitted_rows.values))
        return predict_labels(self, X, fitted, self.labels_, self._max_distances)

    def recut(self, min_cluster_size: int | None = None, **parameters: Any) -> Self:
        """Return a fitted copy with other clusters from the same hierarchy, without searching again.

        The copy keeps the `min_samples` of the fit. `parameters` can set `max_cluster_size`,
        `cluster_selection_method`, `cluster_selection_epsilon`, `allow_single_cluster` and `store_centers`.
        """
        backend, hierarchy = self._get_hierarchy()
        if unknown := [name for name in parameters if name not in SELECTION_PARAMETERS]:
            raise ValueError(
                f"recut can set only min_cluster_size, {', '.join(SELECTION_PARAMETERS)}; got {unknown[0]}."
            )
        if min_cluster_size is not None:
            parameters["min_cluster_size"] = min_cluster_size
        density = self._fitted_rows.density
        model = copy.copy(self).set_params(min_samples=density.min_samples, **parameters)
        selection = model._check_selection(density.metric)
        model._set_results(
            model._compute_results(backend, hierarchy, self._fitted_rows, selection, self._encoder)
        )
        return model

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> Array:
        """The labels of DBSCAN without border rows, for links strictly shorter than `cut_distance`."""
        backend, hierarchy = self._get_hierarchy()
        distance = check_radius(cut_distance, self._fitted_rows.density.metric, "cut_distance")
        check_scalar(min_cluster_size, "min_cluster_size", Integral, min_val=1)
        labels = cut_hierarchy(backend, hierarchy, distance, int(min_cluster_size))
        return to_output_array(labels, is_on_device(self.labels_))

    @property
    def linkage_matrix_(self) -> Array:
        return to_output_array(to_linkage_matrix(*self._get_hierarchy()), is_on_device(self.labels_))

    @property
    def condensed_tree_(self) -> CondensedTree:
        backend, hierarchy = self._get_hierarchy()
        tree = condense_hierarchy(backend, hierarchy, self._selection.min_cluster_size)
        select_clustering(backend, tree, self._selection)
        return renumber_clusters(backend, tree)

    def _get_hierarchy(self) -> tuple[Backend, Hierarchy]:
        """The hierarchy on a backend for the memory that holds it."""
        check_is_fitted(self)
        on_device = is_on_device(self.labels_)
        name = "cuda" if on_device else "reference" if self.backend_ == "reference" else "cpu"
        backend = choose_backend(name, DispatchCost(on_device, 0, 0))
        return backend, Hierarchy._make(to_backend(backend, array) for array in self._hierarchy)

    def _compute_results(
        self,
        backend: Backend,
        hierarchy: Hierarchy,
        rows: FittedRows,
        selection: Selection,
        encoder: GowerEncoder | None,
    ) -> dict[str, Any]:
        """The attributes that depend on `selection`."""
        tree = condense_hierarchy(backend, hierarchy, selection.min_cluster_size)
        labels, probabilities, outlier_scores, max_distances = select_clustering(backend, tree, selection)
        arrays = {"labels_": labels, "probabilities_": probabilities, "outlier_scores_": outlier_scores}
        if self.store_centers is not None:
            values, labels, strengths = map(to_host, (rows.values, labels, probabilities))
            if rows.weights is not None:
                weights = to_host(rows.weights)
                labels, strengths = np.where(weights > 0, labels, -1), strengths * weights
            if self.store_centers != "medoid":
                arrays["centroids_"] = compute_centroids(values, labels, strengths)
            if self.store_centers != "centroid":
                points = values if encoder is None else encoder.scale_codes(values)
                medoids = find_medoids(points, labels, strengths, rows.density.metric, backend.name)
                arrays["medoids_"] = values[medoids].astype(np.float64)
        on_device = is_on_device(rows.core_distances)
        return {name: to_output_array(array, on_device) for name, array in arrays.items()} | {
            "n_clusters_": len(max_distances),
            "_max_distances": max_distances,
            "_selection": selection,
        }

    def _set_results(self, results: dict[str, Any]) -> None:
        for name in ("centroids_", "medoids_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(results)

    def _check_density(self, metric: Metric) -> Density:
        min_samples = self.min_cluster_size if self.min_samples is None else self.min_samples
        check_scalar(min_samples, "min_samples", Integral, min_val=1)
        if not isinstance(self.alpha, Real) or not 1e-6 <= self.alpha <= 1e6:
            raise ValueError(f"alpha must be a number from 1e-6 to 1e6; got {self.alpha!r}.")
        return Density(metric, int(min_samples), float(self.alpha))

    def _check_selection(self, metric: Metric) -> Selection:
        check_scalar(self.min_cluster_size, "min_cluster_size", Integral, min_val=2)
        if self.max_cluster_size is not None:
            check_scalar(self.max_cluster_size, "max_cluster_size", Integral, min_val=1)
        check_scalar(self.allow_single_cluster, "allow_single_cluster", (bool, np.bool_))
        _check_option(self.cluster_selection_method, "cluster_selection_method", ("eom", "leaf"))
        _check_option(self.store_centers, "store_centers", (None, "centroid", "medoid", "both"))
        if self.store_centers is not None and metric.name == "precomputed":
            raise ValueError("store_centers needs rows, so it must be None with metric='precomputed'.")
        if self.store_centers in ("centroid", "both") and metric.name == "gower":
            raise ValueError(
                "Categories have no mean, so store_centers can only be 'medoid' with metric='gower'."
            )
        return Selection(
            int(self.min_cluster_size),
            self.cluster_selection_method,
            check_radius(self.cluster_selection_epsilon, metric, "cluster_selection_epsilon"),
            float(self.max_cluster_size or math.inf),
            bool(self.allow_single_cluster),
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = tags.input_tags.string = self.metric == "gower"
        return tags
