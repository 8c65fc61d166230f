"""The AGNES estimator."""

import math
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.data import Array, Metric
from gpuclust._cluster.agnes.algorithm import LINKAGES, run_agnes, run_agnes_on_graph
from gpuclust._cluster.agnes.graph import build_graph
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, NON_REDUCIBLE_LINKAGES, ReportProgress
from gpuclust._cluster.hierarchy.dendrogram import compute_structure_coefficient
from gpuclust._cluster.hierarchy.estimator import (
    HierarchyEstimator,
    StopCriterion,
    TreeCost,
    check_stop_criterion,
    check_tree_input,
)
from gpuclust._utils.arrays import to_host
from gpuclust._utils.progress import AddProgressBar, show_progress
from gpuclust._utils.validation import check_memory, check_metric, check_weights

ROW_STATE_BYTES = 200
# In float64: sorted rows, centroids, two preprocessed layouts, and half of each for compaction.
ROW_COPIES = 4
COSTS = {linkage: TreeCost(pair_factor=40, name=f"{linkage} linkage") for linkage in LINKAGES} | {
    "single": TreeCost(pair_factor=5, low_dim_row_seconds=4e-7, name="single linkage"),
    "ward": TreeCost(pair_factor=8, low_dim_row_seconds=1.2e-6, name="ward linkage"),
    **{linkage: TreeCost(is_serial=True, name=f"{linkage} linkage") for linkage in NON_REDUCIBLE_LINKAGES},
}
# The reference visits every edge at each merge, and the number of edges is not yet known.
GRAPH_COST = TreeCost(is_serial=True, name="graph linkage", reference_passes=math.inf)
PERCENT = 100
MIN_CLUSTERS_FOR_EARLY_STOP, EARLY_STOP_FRACTION = 100, 0.02  # scikit-learn's compute_full_tree="auto"


def _make_progress_reporter(add_progress_bar: AddProgressBar, n_rows: int) -> ReportProgress:
    advance, shown_percent = add_progress_bar("Merged, %", PERCENT), 0

    def on_progress(n_clusters: int) -> None:
        nonlocal shown_percent
        while shown_percent < PERCENT * (n_rows - n_clusters) // (n_rows - 1):
            advance()
            shown_percent += 1

    return on_progress


def _ignore_progress(n_clusters: int) -> None:
    pass


def _to_graph_stop(stop: StopCriterion, heights: Array) -> StopCriterion:
    """Heights can decrease along a graph. As in scikit-learn, undo as many merges as reach the threshold."""
    if stop.distance_threshold is None:
        return stop
    return StopCriterion(1 + int((heights >= stop.distance_threshold).sum()), None)


class AGNES(HierarchyEstimator):
    """Agglomerative clustering: start from single rows, and keep merging the two closest clusters.

    The whole tree is always built, so `cut` can give any other number of clusters. Clusters are numbered by
    their lowest row.

    Parameters
    ----------
    n_clusters : int or None, default=2
        Must be None if `distance_threshold` is set.
    linkage : {"ward", "single", "complete", "average", "weighted", "centroid", "median"}, default="ward"
        The distance of two clusters, as in SciPy. Ward, centroid and median need Euclidean distances.
    metric : str, default="euclidean"
        Any metric of `pairwise_distances`. With "precomputed", `X` is a symmetric matrix of distances, or
        its upper triangle condensed as by SciPy's `pdist`.
    distance_threshold : float, optional
        Stop before the first merge at this height or above.
    p : float, optional
        The order of minkowski.
    memory, compute_full_tree, compute_distances
        Accepted as scikit-learn's are, with no effect: every fit builds the full tree with its heights.
    connectivity : sparse matrix or array of shape (n, n), or callable, optional
        Merge only clusters that a nonzero entry joins. A callable gets `X` and returns the matrix. Linkages
        then measure as in scikit-learn: Ward, centroid and median by whole clusters, the others by edges.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    labels_ : int64 array of shape (n,)
    linkage_matrix_ : float64 array of shape (n - 1, 4)
        SciPy's format: the two nodes, the height and the number of rows of each merge.
    children_ : int64 array of shape (n - 1, 2)
    distances_ : float64 array of shape (n - 1,)
    agglomerative_coefficient_ : float
        The mean over the rows of one minus the height of the row's first merge over the largest height.
    n_clusters_, n_leaves_ : int
    n_connected_components_ : int
        Of `connectivity`, or 1 without it.
    backend_ : str
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    Examples
    --------
    >>> model = AGNES(2, linkage="average").fit([[0], [1], [5], [7], [20]])
    >>> model.labels_
    array([0, 0, 0, 0, 1])
    >>> model.distances_
    array([ 1.  ,  2.  ,  5.5 , 16.75])
    >>> model.cut(3)
    array([0, 0, 1, 1, 2])
    """

    _n_graph_components: int | None = None  # None without `connectivity`

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        linkage: str = "ward",
        metric: str = "euclidean",
        distance_threshold: float | None = None,
        p: float | None = None,
        memory: object = None,
        connectivity: Any = None,
        compute_full_tree: bool | str = "auto",
        compute_distances: bool = False,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.linkage = linkage
        self.metric = metric
        self.distance_threshold = distance_threshold
        self.p = p
        self.memory = memory
        self.connectivity = connectivity
        self.compute_full_tree = compute_full_tree
        self.compute_distances = compute_distances
        self.verbose = verbose
        self.backend = backend

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Build the tree of the rows of `X`. `y` is ignored.

        `sample_weight` gives each row's size as a cluster, which matters to average, Ward and centroid.
        """
        metric = self._check_parameters()
        has_graph = self.connectivity is not None
        cost = GRAPH_COST if has_graph else COSTS[self.linkage]
        checked = check_tree_input(X, metric, self.backend, ROW_STATE_BYTES, ROW_COPIES, cost)
        backend, data, (n_rows, _), _ = checked
        stop = check_stop_criterion(self.n_clusters, self.distance_threshold, n_rows, metric)
        if metric.name == "precomputed" and self.linkage != "single" and not has_graph:
            job = f"{self.linkage.capitalize()} linkage on precomputed distances"
            check_memory(
                8 * n_rows**2, backend.get_free_bytes(), job, "Pass the rows, which need no such matrix."
            )
        weights = check_weights(sample_weight, n_rows)
        connectivity = self.connectivity(X) if callable(self.connectivity) else self.connectivity
        graph = build_graph(backend, data, metric, connectivity) if has_graph else None
        with show_progress(self.verbose) as add_progress_bar:
            args = backend, data, metric, self.linkage, weights
            on_progress = (
                _make_progress_reporter(add_progress_bar, n_rows) if self.verbose else _ignore_progress
            )
            if graph is None:
                matrix = run_agnes(*args, on_progress)
            else:
                matrix = run_agnes_on_graph(*args, graph.edges, on_progress)
        self._publish_tree(X, checked, matrix, _to_graph_stop(stop, matrix[:, 2]) if has_graph else stop)
        self._n_graph_components = graph and graph.n_components
        return self

    def fit_predict(self, X: Any, y: object = None, sample_weight: Any = None) -> Array:
        """Build the tree of the rows of `X` and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def cut(self, n_clusters: int | None = None, *, distance_threshold: float | None = None) -> Array:
        """The labels for another `n_clusters` or `distance_threshold`, without fitting again."""
        if self._n_graph_components is not None:
            stop = check_stop_criterion(
                n_clusters, distance_threshold, self.n_leaves_, check_metric(self.metric)
            )
            n_clusters, distance_threshold = _to_graph_stop(stop, self.linkage_matrix_[:, 2])
        return super().cut(n_clusters, distance_threshold=distance_threshold)

    @property
    def agglomerative_coefficient_(self) -> float:
        return compute_structure_coefficient(to_host(self.linkage_matrix_))

    @property
    def n_connected_components_(self) -> int:
        check_is_fitted(self)
        return self._n_graph_components or 1

    def _check_parameters(self) -> Metric:
        if not isinstance(self.linkage, str) or self.linkage not in LINKAGES:
            raise ValueError(f"linkage must be one of {', '.join(LINKAGES)}; got {self.linkage!r}.")
        metric = check_metric(self.metric, self.p)
        if self.linkage in CENTROID_LINKAGES and metric.name not in ("euclidean", "precomputed"):
            raise ValueError(
                f"linkage={self.linkage!r} needs Euclidean distances; got metric={self.metric!r}. "
                "Use single, complete, average or weighted linkage with that metric."
            )
        if (
            self.linkage in CENTROID_LINKAGES
            and metric.name == "precomputed"
            and self.connectivity is not None
        ):
            raise ValueError(
                f"linkage={self.linkage!r} with connectivity needs the rows, not metric='precomputed'. "
                "Use single, complete, average or weighted linkage with distances."
            )
        return metric


class AgglomerativeClustering(AGNES):
    """`AGNES` under scikit-learn's class name, from which `make_pipeline` derives the name of its step.

    With `connectivity`, as in scikit-learn, `distances_` needs `compute_distances` or `distance_threshold`,
    and `compute_full_tree` can end `children_` and `distances_` at `n_clusters`.
    `linkage_matrix_` and `cut` always have the whole tree.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> list(make_pipeline(AgglomerativeClustering()).named_steps)
    ['agglomerativeclustering']
    """

    def _count_visible_merges(self) -> int:
        n_merges = len(self.linkage_matrix_)
        if self._n_graph_components is None or self.distance_threshold is not None:
            return n_merges
        is_full_tree = self.compute_full_tree
        if is_full_tree == "auto":
            is_full_tree = self.n_clusters_ < max(
                MIN_CLUSTERS_FOR_EARLY_STOP, EARLY_STOP_FRACTION * self.n_leaves_
            )
        return n_merges if is_full_tree else self.n_leaves_ - self.n_clusters_

    @property
    def children_(self) -> Array:
        return super().children_[: self._count_visible_merges()]

    @property
    def distances_(self) -> Array:
        if self._n_graph_components and not self.compute_distances and self.distance_threshold is None:
            raise AttributeError("With connectivity, distances_ needs compute_distances=True.")
        return super().distances_[: self._count_visible_merges()]
