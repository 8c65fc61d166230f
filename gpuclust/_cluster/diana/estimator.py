"""The DIANA estimator."""

from typing import Any, Self

import numpy as np
from sklearn.utils import check_scalar

from gpuclust._cluster.diana.algorithm import SPLIT_RULES, splits_to_labels, splits_to_linkage
from gpuclust._cluster.diana.dispatch import make_divisive_solver
from gpuclust._cluster.hierarchy.dendrogram import compute_structure_coefficient
from gpuclust._cluster.hierarchy.estimator import (
    HierarchyEstimator,
    TreeCost,
    check_stop_criterion,
    check_tree_input,
)
from gpuclust._utils.arrays import to_host
from gpuclust._utils.progress import show_progress
from gpuclust._utils.validation import check_metric

ROW_STATE_BYTES, ROW_COPIES = 450, 3
COST = TreeCost(pair_factor=30, name="DIANA", reference_passes=10)


class DIANA(HierarchyEstimator):
    """Divisive clustering: start from one cluster, and keep splitting the one of largest diameter.

    The row with the largest mean distance to the rest starts a splinter group, which others then join one at
    a time. Time is quadratic in the number of rows, and memory linear. Clusters are numbered by their lowest
    row.

    Parameters
    ----------
    n_clusters : int or None, default=2
        Must be None if `distance_threshold` is set.
    split : {"average", "nearest"}, default="average"
        "average" is Kaufman and Rousseeuw's rule, as in R: move the row whose mean distance to the remainder
        most exceeds its mean distance to the splinter group, while that excess is positive. "nearest" sweeps
        the rows in order, and moves each that is at least as near to a splinter row as to any other that
        remains. It tends to peel off outliers.
    metric : str, default="euclidean"
        Any metric of `pairwise_distances`. With "precomputed", `X` is a symmetric matrix of distances, or
        its upper triangle condensed as by SciPy's `pdist`.
    distance_threshold : float, optional
        Split until every cluster's diameter is below this.
    compute_full_tree : bool, default=False
        Go on splitting down to single rows, which the tree's attributes and `cut` need.
    p : float, optional
        The order of minkowski.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    labels_ : int64 array of shape (n,)
    linkage_matrix_, children_, distances_ : arrays
        With the full tree, the splits from last to first as the merges of `AGNES`. Heights are diameters.
    divisive_coefficient_ : float
        With the full tree, the mean over the rows of one minus the diameter of the row's last cluster over
        the diameter of all.
    n_clusters_, n_leaves_ : int
    backend_ : str
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    Examples
    --------
    >>> model = DIANA(2, compute_full_tree=True).fit([[0], [1], [5], [7], [20]])
    >>> model.labels_
    array([0, 0, 0, 0, 1])
    >>> model.distances_
    array([ 1.,  2.,  7., 20.])
    >>> model.cut(3)
    array([0, 0, 1, 1, 2])
    """

    _NO_TREE = "Fit again with compute_full_tree=True."

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        split: str = "average",
        metric: str = "euclidean",
        distance_threshold: float | None = None,
        compute_full_tree: bool = False,
        p: float | None = None,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.split = split
        self.metric = metric
        self.distance_threshold = distance_threshold
        self.compute_full_tree = compute_full_tree
        self.p = p
        self.verbose = verbose
        self.backend = backend

    def fit(self, X: Any, y: object = None) -> Self:
        """Split the rows of `X`. `y` is ignored."""
        if not isinstance(self.split, str) or self.split not in SPLIT_RULES:
            raise ValueError(f"split must be one of {', '.join(SPLIT_RULES)}; got {self.split!r}.")
        is_full_tree = check_scalar(self.compute_full_tree, "compute_full_tree", (bool, np.bool_))
        metric = check_metric(self.metric, self.p)
        checked = check_tree_input(X, metric, self.backend, ROW_STATE_BYTES, ROW_COPIES, COST)
        backend, data, (n_rows, _), _ = checked
        stop = check_stop_criterion(self.n_clusters, self.distance_threshold, n_rows, metric)
        n_clusters, min_diameter = (
            (n_rows, 0.0) if is_full_tree else (stop.n_clusters or n_rows, stop.distance_threshold or 0.0)
        )
        with show_progress(self.verbose) as add_progress_bar:
            on_progress = add_progress_bar("Splits", n_clusters - 1)
            splits = make_divisive_solver(backend, data, metric).split(
                self.split == "nearest", min_diameter, n_clusters - 1, on_progress
            )
        if is_full_tree:
            self._publish_tree(X, checked, splits_to_linkage(splits), stop)
        else:
            labels = splits_to_labels(splits)
            self._publish_labels(X, checked, labels, int(labels.max()) + 1)
        return self

    @property
    def divisive_coefficient_(self) -> float:
        return compute_structure_coefficient(to_host(self._get_full_tree("divisive_coefficient_")[0]))
