"""The CLIQUE estimator."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from gpuclust._backends.data import EUCLIDEAN, Array
from gpuclust._backends.first_use import PASS_COMPILE_SECONDS, ReferenceCost, estimate_reference_cost
from gpuclust._cluster.clique.bounds import Bounds, list_candidate_bounds
from gpuclust._cluster.clique.clusters import Clusters, Lattice
from gpuclust._cluster.clique.dispatch import make_grid
from gpuclust._cluster.clique.edges import compute_equal_edges
from gpuclust._cluster.clique.histogram import check_intervals, estimate_grid_resources
from gpuclust._cluster.clique.input import InMemoryInput, PartitionedInput, label_rows
from gpuclust._cluster.clique.protocol import Cells
from gpuclust._cluster.clique.rules import compute_edge_tolerances
from gpuclust._cluster.clique.subspace_cluster import CodedTable, SubspaceCluster
from gpuclust._cluster.clique.tuning import (
    DEFAULT_THRESHOLD,
    INTERVALS,
    SAMPLE_ROWS,
    choose_grid,
    sample_rows,
    sample_rows_except,
)
from gpuclust._cluster.clique.units import (
    DenseUnitSearch,
    SearchLimitError,
    SearchLimits,
    compute_min_dense_count,
)
from gpuclust._execution.partition import PartitionedData
from gpuclust._execution.plan import map_rows, plan_execution
from gpuclust._utils.arrays import as_numeric_or_dask, is_dask
from gpuclust._utils.progress import AddProgressBar, show_progress
from gpuclust._utils.validation import check_columns, get_n_features

LIMITS = SearchLimits(
    units=2**20, pairs=2**30, candidates=2**26
)  # the units take a few hundred megabytes at most
MIN_ROWS_FOR_PILOT_SEARCH = 2**20  # with more rows, reaching a limit would take seconds
PILOT_ROWS, PILOT_SIGMAS = 2**14, 6  # a sample overestimates a density this much about once in 1e8 times
PRODUCTS_PER_PAIR = 14  # what a row costs in a pair of columns, in the terms of "auto"
COMPILE_SECONDS = 2.0
DISTANCES_PER_MEMBERSHIP_TEST = 0.25  # in time: a test reads bits, and only of some columns
BINNING_PASSES = 10  # of distances, that take as long as the reference's binning
MAX_ESTIMATED_FEATURES = 64  # keeps the number of subspaces finite


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _estimate_fit_cost(X: Any, threshold: float | None) -> ReferenceCost:
    """The number of units depends on the values, so this assumes the most that every subspace can have."""
    n_rows, n_features = X.shape[0], min(get_n_features(X), MAX_ESTIMATED_FEATURES)
    n_units = 2.0**n_features / max(DEFAULT_THRESHOLD if threshold is None else threshold, 1 / n_rows)
    n_distances = n_units * n_rows * DISTANCES_PER_MEMBERSHIP_TEST
    return estimate_reference_cost("CLIQUE", X, EUCLIDEAN, n_distances, compile_seconds=COMPILE_SECONDS)


def _get_column_names(X: Any, n_features: int) -> tuple[str, ...]:
    check_columns(blank := BaseEstimator(), X, reset=True)
    return tuple(getattr(blank, "feature_names_in_", (f"x{j}" for j in range(n_features))))


def _find_float32_columns(X: Any, dtype: np.dtype, n_features: int) -> np.ndarray:
    """Which columns the caller holds as float32. A data frame may mix them with others."""
    if dtype == np.float32 or not hasattr(X, "dtypes"):
        return np.full(n_features, dtype == np.float32)
    return np.array([str(kind).lower() in ("float32", "float[pyarrow]") for kind in X.dtypes])


def _prepare_tuning(
    rows: InMemoryInput | PartitionedInput, exclude_outliers: bool
) -> tuple[Array, list[Bounds]]:
    """The sample on which grids are tried, and the bounds that they may have."""
    sample = rows.take(sample_rows(rows.n_rows, SAMPLE_ROWS))
    if not exclude_outliers:
        return sample, [Bounds.from_ranges(rows.ranges)]
    candidates = list_candidate_bounds(rows.backend.to_host(sample), rows.ranges, rows.find_inlier_ranges)
    if all(bounds.has_outliers for bounds in candidates):  # too few to be a cluster, so the sample omits them
        sample = rows.take(sample_rows_except(rows.n_rows, rows.find_outlier_rows(candidates[0].fences)))
    return sample, candidates


def _run_pilot_search(search: DenseUnitSearch, sample: Cells, threshold: float) -> None:
    """Search `sample` for units that are certainly dense. If they exceed the limits, so would all rows."""
    n_rows = sample.bin_indices.shape[1]
    min_count = threshold * n_rows + PILOT_SIGMAS * (math.sqrt(threshold * n_rows) + 1)
    replace(search, cells=sample).find_levels([math.ceil(min_count)], lambda: None)


def _find_clusters(
    search: DenseUnitSearch, sample: Cells | None, threshold: float, add_progress_bar: AddProgressBar
) -> Clusters:
    n_intervals = search.cells.n_intervals
    min_count = compute_min_dense_count(threshold, search.cells.bin_indices.shape[1])
    try:
        if sample is not None:
            _run_pilot_search(search, sample, threshold)
        levels, _ = search.find_levels([min_count], add_progress_bar("Dimensions", search.max_dimensions))
    except SearchLimitError as error:
        hint = f"Set max_dimensions={error.dimensions - 1}" if error.dimensions > 1 else "Lower n_intervals"
        raise ValueError(
            f"With n_intervals={n_intervals} and density_threshold={threshold:g}, the search reaches "
            f"{error.description} at {error.dimensions} dimensions. {hint}, or raise density_threshold. "
            "Drop or transform columns that repeat others or have most rows in one interval: each doubles "
            "the units."
        ) from None
    return Lattice(levels, n_intervals, len(search.is_varying)).find_clusters(min_count)


def _list_clusters(clusters: Clusters, labels: np.ndarray, table: CodedTable) -> list[SubspaceCluster]:
    columns, intervals = divmod(clusters.units, table.edges.shape[1] - 1)
    starts = clusters.owners.searchsorted(np.arange(len(labels) + 1))
    fields = (array.tolist() for array in (columns[starts[:-1]], clusters.dimensions, clusters.sizes, labels))
    return [
        SubspaceCluster(tuple(subspace[:k]), intervals[start:stop, :k], size, label, table)
        for (start, stop), subspace, k, size, label in zip(pairwise(starts.tolist()), *fields, strict=True)
    ]


class CLIQUE(ClusterMixin, BaseEstimator):
    """Finds the dense regions of every subspace of a grid, and describes each by a rule.

    A unit is one interval in each of some columns. It is dense if its fraction of the rows is above
    `density_threshold`, and a cluster is the dense units of one subspace that are connected by shared faces.
    Constant columns are left out.

    Parameters
    ----------
    n_intervals : int or "auto", default="auto"
        How many equal intervals each column's range is cut into, as by `grid_histogram`. With "auto", distant
        outliers are left outside that range.
    density_threshold : float in [0, 1) or "auto", default="auto"
        For both, "auto" tries many values on a sample, and takes those whose labels describe it best.
    max_dimensions : int, optional
        The most columns that a cluster may have. A search that grows too large raises a ValueError with
        the value to try.
    prune : bool, default=False
        At each level, drop the subspaces that cover few rows, by minimum description length. It can lose
        clusters.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    clusters_ : list of SubspaceCluster
        Most dimensions first, then most rows. A row can be in several. Each has `dimensions`, `units`, `size`
        and `label`, and computes its `indices`, `boxes` and `rule` on access.
    labels_ : int64 array of shape (n,)
        The label of the first maximal cluster that holds each row, or -1. A cluster is maximal if it contains
        no projection of a higher one. One that fills its whole subspace labels nothing.
    n_intervals_ : int
    density_threshold_ : float
        The values that were used.
    edges_ : float64 NumPy array of shape (d, n_intervals_ + 1)
    backend_ : str
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names. Otherwise rules call the columns x0, x1 and so on.

    Examples
    --------
    >>> X = [[20, 1], [22, 2], [25, 1], [52, 8], [55, 9], [60, 8], [21, 9]]
    >>> model = CLIQUE(n_intervals=4, density_threshold=0.2).fit(X)
    >>> model.labels_
    array([ 0,  0,  0,  1,  1,  1, -1])
    >>> model.clusters_[1].rule
    '(50 <= x0 <= 60 and 7 <= x1 <= 9)'
    >>> model.predict([[58, 7], [40, 5]])
    array([ 1, -1])
    """

    def __init__(
        self,
        n_intervals: int | str = "auto",
        density_threshold: float | str = "auto",
        *,
        max_dimensions: int | None = None,
        prune: bool = False,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.n_intervals = n_intervals
        self.density_threshold = density_threshold
        self.max_dimensions = max_dimensions
        self.prune = prune
        self.verbose = verbose
        self.backend = backend

    def fit(self, X: Any, y: object = None) -> Self:
        """Find the clusters of `X`. `y` is ignored."""
        n_features = get_n_features(source := as_numeric_or_dask(X))
        n_intervals, threshold, max_dimensions = self._check_parameters(n_features)
        resources = estimate_grid_resources(
            n_features,
            n_intervals or max(INTERVALS),
            PRODUCTS_PER_PAIR * n_features,
            None if is_dask(source) else _estimate_fit_cost(source, threshold),
        )
        plan = plan_execution(source, self.backend, resources)
        rows = PartitionedInput(plan) if isinstance(plan, PartitionedData) else InMemoryInput(plan, source)
        bounds = Bounds.from_ranges(rows.ranges)
        with show_progress(self.verbose) as add_progress_bar:
            if n_intervals is None or threshold is None:
                sample, candidates = _prepare_tuning(rows, exclude_outliers=n_intervals is None)
                on_progress = add_progress_bar("Grids tried", len(candidates) * len(INTERVALS))
                bounds, n_intervals, threshold = choose_grid(
                    rows.backend, sample, candidates, (n_intervals, threshold), max_dimensions, on_progress
                )
            edges, is_varying = compute_equal_edges(bounds.ranges, n_intervals), np.less(*bounds.ranges.T)
            cells = rows.bin_values(edges)
            search = DenseUnitSearch(cells, is_varying, max_dimensions, LIMITS, bool(self.prune))
            clusters = _find_clusters(
                search, self._bin_pilot_sample(rows, edges), threshold, add_progress_bar
            )
        units, owners = clusters.get_labeling_units()
        labels, row_labels = rows.assign_labels(units, owners, len(clusters.sizes))
        tolerances = compute_edge_tolerances(
            edges,
            bounds.limit_edge_distances(edges, cells.get_edge_distances()),
            _find_float32_columns(X, rows.dtype, n_features),
        )
        cluster_list = _list_clusters(
            clusters,
            labels[:-1],
            CodedTable(rows.get_bin_indices(), edges, tolerances, _get_column_names(X, n_features)),
        )
        check_columns(self, X, reset=True)  # last, so that a failed fit keeps the previous state
        self.clusters_, self.labels_, self.edges_, self.backend_ = (
            cluster_list,
            row_labels,
            edges,
            rows.backend_name,
        )
        self.n_intervals_, self.density_threshold_ = n_intervals, threshold
        self._units, self._unit_labels = units[labels[owners] >= 0], labels[owners][labels[owners] >= 0]
        return self

    def predict(self, X: Any) -> Array:
        """Give each row the label of the first labeled cluster that contains it, or -1."""
        check_is_fitted(self)
        label = partial(label_rows, self.edges_, self._units, self._unit_labels)
        reference = estimate_reference_cost(
            "CLIQUE labels",
            self.edges_.T,
            EUCLIDEAN,
            len(self._units) + BINNING_PASSES,
            compile_seconds=PASS_COMPILE_SECONDS,
        )
        resources = estimate_grid_resources(len(self.edges_), self.n_intervals_, reference=reference)
        return map_rows(self, X, resources, label, np.int64)

    def _bin_pilot_sample(self, rows: InMemoryInput | PartitionedInput, edges: np.ndarray) -> Cells | None:
        """The sample for `_run_pilot_search`, or None. Pruning a sample would prove nothing."""
        if rows.n_rows < MIN_ROWS_FOR_PILOT_SEARCH or self.prune:
            return None
        return make_grid(rows.backend, rows.take(sample_rows(rows.n_rows, PILOT_ROWS))).bin_values(edges)

    def _check_parameters(self, n_features: int) -> tuple[int | None, float | None, int]:
        """`n_intervals` and `density_threshold`, with None for "auto", and the most dimensions."""
        n_intervals = None if _is_auto(self.n_intervals) else check_intervals(self.n_intervals, n_features)
        threshold: Any = self.density_threshold
        if not (_is_auto(threshold) or (isinstance(threshold, Real) and 0 <= float(threshold) < 1)):
            raise ValueError(f"density_threshold must be 'auto', or a fraction in [0, 1); got {threshold!r}.")
        max_dimensions = n_features if self.max_dimensions is None else self.max_dimensions
        check_scalar(max_dimensions, "max_dimensions", Integral, min_val=1)
        check_scalar(self.prune, "prune", (bool, np.bool_))
        return (
            n_intervals,
            None if _is_auto(threshold) else float(threshold),
            min(int(max_dimensions), n_features),
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
