"""The BIRCH estimator."""

import math
import warnings
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from gpuclust._backends.data import EUCLIDEAN, Array
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import ReferenceCost, estimate_pass_cost, estimate_reference_cost
from gpuclust._backends.host_memory import get_available_host_bytes
from gpuclust._cluster.agnes.estimator import AGNES
from gpuclust._cluster.base import RESULT_BYTES, find_nearest_labels, predict_labels, transform_to_distances
from gpuclust._cluster.birch.algorithm import CFTreeBuilder, make_empty_tree
from gpuclust._cluster.birch.dispatch import select_tree_class
from gpuclust._cluster.birch.labeling import label_fitted_rows
from gpuclust._cluster.birch.partitioned import grow_tree_over_partitions
from gpuclust._cluster.birch.protocol import CFTreeArrays, ClusteringFeatures, MergeLimits
from gpuclust._cluster.hierarchy.estimator import TreeCost
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.partition import PartitionedData
from gpuclust._execution.plan import apply_to_partition, plan_execution
from gpuclust._utils.arrays import as_float_array, as_numeric_or_dask, is_on_device, to_host, to_output_array
from gpuclust._utils.progress import show_progress
from gpuclust._utils.validation import (
    check_columns,
    check_memory,
    check_rows,
    offset_row_errors,
    warn_if_distance_matrix,
)

MIN_BRANCHING_FACTOR = 3  # with 2, every split leaves a full node, and the tree's height can be linear
COLUMN_BYTES = 48  # per subcluster and column: the mean in two trees, their sketches and the attributes
OVERHEAD_COLUMNS = 4  # the fixed memory of a subcluster, in columns


class BIRCH(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Summarize the rows in one pass as a CF tree of small subclusters, and then cluster the subclusters.

    The tree is the same on every backend, and for any split of the rows into calls of `partial_fit`. On a
    Dask cluster each block grows its own, and those are merged.

    Parameters
    ----------
    threshold : float, default=0.5
        The largest radius of a subcluster: the root of its rows' mean squared distance from its center.
        With 0, `max_subclusters` alone sets the level of detail.
    branching_factor : int, default=50
        The maximum number of entries in a node. 2 acts as 3.
    n_clusters : int, clusterer or None, default=3
        The global step. A number runs Ward's linkage on the subclusters, weighted by their counts. A
        clusterer is cloned, and gets the counts if it takes `sample_weight`. None keeps the subclusters.
    max_subclusters : int, default=100_000
        A tree that outgrows this is rebuilt from its subclusters with a higher threshold.
    compute_labels : bool, default=True
        Whether a fit labels its rows, which can take longer than building the tree.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto". The tree is built on the
        CPU even with "cuda".

    Attributes
    ----------
    labels_ : int64 array of shape (n,)
        For the rows of the last call, the label of the nearest subcluster.
    subcluster_centers_ : array of shape (m, d)
        float32 if the first rows were, else float64.
    subcluster_labels_ : int64 array of shape (m,)
    subcluster_counts_, subcluster_linear_sums_, subcluster_squared_sums_ : arrays of m rows
        The clustering features N, LS and SS.
    subcluster_radii_ : float64 array of shape (m,)
        Accurate even where computing them from LS and SS would cancel.
    threshold_ : float
        The final threshold, after any rebuilds.
    backend_ : str
        The backend of the global step and the labeling.
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    Examples
    --------
    >>> model = BIRCH(threshold=0.5, n_clusters=2).fit([[0], [0.25], [2], [8], [8.25]])
    >>> model.subcluster_centers_.ravel(), model.subcluster_counts_
    (array([0.125, 2.   , 8.125]), array([2, 1, 2]))
    >>> model.partial_fit([[9.5]]).predict([[1], [9]])
    array([0, 1])
    """

    def __init__(
        self,
        *,
        threshold: float = 0.5,
        branching_factor: int = 50,
        n_clusters: Any = 3,
        max_subclusters: int = 100_000,
        compute_labels: bool = True,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.threshold = threshold
        self.branching_factor = branching_factor
        self.n_clusters = n_clusters
        self.max_subclusters = max_subclusters
        self.compute_labels = compute_labels
        self.verbose = verbose
        self.backend = backend

    def fit(self, X: Any, y: object = None) -> Self:
        """Build a new tree from the rows of `X`, and cluster its subclusters. `y` is ignored."""
        self._check_parameters()
        rows = self._plan_input(as_numeric_or_dask(X))
        if not isinstance(rows, PartitionedData):
            warn_if_distance_matrix(rows, "BIRCH needs coordinates, and cannot take metric='precomputed'.")
        tree, limits = self._grow_tree(rows, None, MergeLimits(float(self.threshold), math.inf))
        fitted = self._cluster_subclusters(tree, limits, rows.dtype, rows, is_on_device(rows))
        check_columns(self, X, reset=True)  # last, so that a failed fit leaves the model unchanged
        return self._set_fitted_attributes(fitted)

    def partial_fit(self, X: Any = None, y: object = None) -> Self:
        """Add the rows of `X` to the tree and repeat the global step. Without `X`, only repeat that step."""
        if X is not None and not hasattr(self, "_tree"):
            return self.fit(X)
        check_is_fitted(self)
        self._check_parameters()
        tree, limits = CFTreeArrays(*self._tree), MergeLimits(self.threshold_, self._cost)
        values, on_device = None, is_on_device(self.subcluster_centers_ if X is None else X)
        if X is not None:
            source = as_numeric_or_dask(X)
            check_columns(self, X, reset=False)
            values = self._plan_input(source)
            limits = limits._replace(threshold=max(float(self.threshold), limits.threshold))
            tree, limits = self._grow_tree(values, tree, limits)
        return self._set_fitted_attributes(
            self._cluster_subclusters(tree, limits, self.subcluster_centers_.dtype, values, on_device)
        )

    def fit_predict(self, X: Any, y: object = None) -> Array:
        """Fit, and return the labels of `X` whatever `compute_labels` is."""
        self.fit(X)
        return self.labels_ if self.compute_labels else self.predict(X)

    def predict(self, X: Any) -> Array:
        """Return the label of each row's nearest subcluster."""
        check_is_fitted(self)
        return predict_labels(self, X, self.subcluster_centers_, EUCLIDEAN, self.subcluster_labels_)

    def transform(self, X: Any) -> Array:
        """Return the distance from each row to each subcluster's center."""
        check_is_fitted(self)
        return transform_to_distances(self, X, self.subcluster_centers_, EUCLIDEAN)

    def _check_parameters(self) -> None:
        if not isinstance(self.threshold, Real) or not float(self.threshold) >= 0:
            raise ValueError(f"threshold must be a number of at least 0; got {self.threshold!r}.")
        check_scalar(self.branching_factor, "branching_factor", Integral, min_val=2)
        check_scalar(self.max_subclusters, "max_subclusters", Integral, min_val=1)
        check_scalar(self.compute_labels, "compute_labels", (bool, np.bool_))
        if isinstance(self.n_clusters, Integral):
            check_scalar(self.n_clusters, "n_clusters", Integral, min_val=1)
        elif self.n_clusters is not None and not hasattr(self.n_clusters, "fit_predict"):
            raise TypeError(f"n_clusters must be an integer, a clusterer or None; got {self.n_clusters!r}.")

    def _estimate_reference_cost(self, job_name: str, X: Any) -> ReferenceCost:
        n_steps = float(TYPICAL_TREE_DEPTH * X.shape[0])
        return estimate_reference_cost(job_name, X, EUCLIDEAN, n_steps * int(self.branching_factor), n_steps)

    def _plan_input(self, source: Any) -> Array | PartitionedData:
        reference = self._estimate_reference_cost("BIRCH input", source)
        plan = plan_execution(
            source, self.backend, ResourceEstimate("BIRCH", 0, 0, RESULT_BYTES, reference=reference)
        )
        return plan if isinstance(plan, PartitionedData) else as_float_array(source, "X")

    def _grow_tree(
        self, X: Array | PartitionedData, tree: CFTreeArrays | None, limits: MergeLimits
    ) -> tuple[CFTreeArrays, MergeLimits]:
        """Insert the rows of `X` into a copy of `tree`, or into a new tree if it is None."""
        max_subclusters = min(int(self.max_subclusters), len(X) + (len(tree.counts) if tree else 0))
        branching_factor = max(int(self.branching_factor), MIN_BRANCHING_FACTOR)
        required_bytes = (max_subclusters + branching_factor) * (X.shape[1] + OVERHEAD_COLUMNS) * COLUMN_BYTES
        check_memory(
            required_bytes,
            get_available_host_bytes(),
            "BIRCH's tree",
            "Lower max_subclusters or branching_factor.",
        )
        tree = tree or make_empty_tree(X.shape[1], branching_factor)
        if isinstance(X, PartitionedData):
            return grow_tree_over_partitions(X, self.backend, (tree, limits), max_subclusters)
        # The reference also converts an existing tree, whose entries are rows of the same width.
        reference = self._estimate_reference_cost("CF tree", max(X, tree.means, key=len))
        backend = choose_backend(
            self.backend, DispatchCost(is_on_device(X), 0, X.nbytes, reference=reference)
        )
        builder = CFTreeBuilder(select_tree_class(backend), tree, limits, max_subclusters)
        chunk_size = max(1, backend.get_chunk_bytes(0) // X[0].nbytes)
        with show_progress(self.verbose) as add_progress_bar:
            on_progress = add_progress_bar("Chunks of rows", -(-len(X) // chunk_size))
            for start in range(0, len(X), chunk_size):
                with offset_row_errors(start):
                    rows = check_rows(backend, X[start : start + chunk_size], EUCLIDEAN, "X")
                builder.add_rows(backend.to_host(rows.values))
                on_progress()
        return builder.to_arrays(), builder.limits

    def _cluster_subclusters(
        self,
        tree: CFTreeArrays,
        limits: MergeLimits,
        dtype: Any,
        X: Array | PartitionedData | None,
        on_device: bool,
    ) -> dict[str, Any]:
        """Run the global step, label `X`, and return the fitted attributes by name."""
        leaves, X = tree.get_features(tree.children < 0), X if self.compute_labels else None
        fitted = {
            name: to_output_array(array, on_device)
            for name, array in _get_subcluster_attributes(leaves, dtype).items()
        }
        centers = fitted["subcluster_centers_"]
        n_local_rows = 0 if X is None or isinstance(X, PartitionedData) else len(X)
        n_compared_rows = len(centers) * (self.n_clusters is not None) + n_local_rows
        reference = TreeCost(name="BIRCH labels").estimate_reference_cost(
            centers, EUCLIDEAN, len(centers) if self.n_clusters is not None else 0
        )
        n_labeled_rows = 0 if X is None else len(X)
        seconds = reference.seconds + estimate_pass_cost("labels", centers, EUCLIDEAN, n_labeled_rows).seconds
        job = DispatchCost(
            on_device,
            float(centers.size) * n_compared_rows,
            n_compared_rows * centers[0].nbytes,
            reference=reference._replace(seconds=seconds),
        )
        backend = choose_backend(self.backend, job).name
        labels = to_output_array(self._run_global_step(centers, leaves.counts, backend), on_device)
        if isinstance(X, PartitionedData):
            find_labels = partial(find_nearest_labels, centers, EUCLIDEAN, labels)
            fitted["labels_"] = X.map_to_array(apply_to_partition, find_labels, dtype=np.int64)
        elif X is not None:
            fitted["labels_"] = label_fitted_rows(leaves, centers, labels, X, backend)
        state = {"_tree": tuple(tree), "_cost": limits.cost, "_n_features_out": len(centers)}
        return (
            fitted
            | state
            | {"subcluster_labels_": labels, "threshold_": limits.threshold, "backend_": backend}
        )

    def _run_global_step(self, centers: Array, counts: np.ndarray, backend: str) -> np.ndarray:
        step: Any = self.n_clusters
        if isinstance(step, Integral) and len(counts) < int(step):
            message = (
                f"Number of subclusters found ({len(counts)}) by BIRCH is less than n_clusters ({step})."
            )
            warnings.warn(
                f"{message} Lower threshold or raise max_subclusters.", ConvergenceWarning, stacklevel=4
            )
            step = None
        if step is None:
            return np.arange(len(counts), dtype=np.int64)
        if isinstance(step, Integral):
            step = AGNES(int(step), linkage="ward", verbose=self.verbose, backend=backend)
        else:
            step, centers = clone(step), to_host(centers)
        weights = {"sample_weight": counts} if has_fit_parameter(step, "sample_weight") else {}
        return to_host(step.fit_predict(centers, **weights)).astype(np.int64)

    def _set_fitted_attributes(self, fitted: dict[str, Any]) -> Self:
        self.__dict__.pop("labels_", None)
        self.__dict__.update(fitted)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags


TYPICAL_TREE_DEPTH = 3  # an estimate for backend="auto"


def _get_subcluster_attributes(leaves: ClusteringFeatures, dtype: Any) -> dict[str, np.ndarray]:
    counts, means, deviations = leaves
    return {
        "subcluster_centers_": means.astype(dtype, copy=False),
        "subcluster_counts_": counts.astype(np.int64),
        "subcluster_linear_sums_": means * counts[:, None],
        "subcluster_squared_sums_": deviations + counts * np.einsum("ij,ij->i", means, means),
        "subcluster_radii_": np.sqrt(deviations / counts),
    }


class Birch(BIRCH):
    """`BIRCH` under scikit-learn's class name, from which `make_pipeline` derives the name of its step.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> list(make_pipeline(Birch()).named_steps)
    ['birch']
    """
