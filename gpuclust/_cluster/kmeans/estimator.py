"""The KMeans estimator."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from gpuclust._backends.data import Metric
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._cluster.kmeans.base import CENTER_BYTES, ROW_STATE_BYTES, SUM_PASSES, BaseKMeans
from gpuclust._cluster.kmeans.dispatch import group_duplicates
from gpuclust._cluster.kmeans.lloyd import compute_tolerance, run_kmeans
from gpuclust._cluster.kmeans.refine import MAX_CYCLES, refine_result
from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._utils.arrays import as_numeric_or_dask
from gpuclust._utils.progress import show_progress
from gpuclust._utils.random_state import borrow_random_state
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.validation import check_columns, get_n_features

TYPICAL_ITERATIONS = 20  # per run; an estimate for backend="auto"
SLOW_ITERATIONS = 100  # on rows without clusters; bounds the time for which "auto" runs the reference
ROW_PASS_SECONDS = 9e-9  # CPU time per row for an iteration or a seed, besides its products
TYPICAL_REFINEMENT_RUNS = 4


class KMeans(BaseKMeans):
    """k-means clustering with exactly Lloyd's result, the same on every backend and thread count.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "k-means||", "random"}, array of shape (n_clusters, d) or callable
        Greedy k-means++ (the default), its variant of seven passes, distinct random rows, the given centers,
        or those that ``init(X, n_clusters, random_state=random_state)`` returns. "k-means++" means
        "k-means||" for over 32 clusters of a dense `X` of over 2**29 values, and for a Dask collection.
    n_init : int or "auto", default="auto"
        The number of runs; the one with the lowest inertia is kept. "auto" is 10 for "random"
        and for a callable, else 1. Given centers are run once.
    max_iter : int, default=300
    tol : float, default=1e-4
        A run ends when the centers' squared shifts sum to at most `tol` times the mean of the
        columns' weighted variances. With 0, it ends when no center moves.
    metric : {"euclidean", "cosine"}, default="euclidean"
        "cosine" is spherical k-means: each center is the mean direction of its rows, at length 1.
    refine : bool, default=False
        After the best run, move the least useful centers to the clusters of highest inertia, and keep
        what lowers the inertia. This finds clusters that a run misses, in less time than ``n_init=10``.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    random_state : int, RandomState or None, default=None
    copy_x, algorithm
        Accepted as scikit-learn's are, with no effect: the input is never modified, and "lloyd" and
        "elkan" name the same result.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, d)
        float32 if the input is, else float64.
    labels_ : int32 array of shape (n,)
        Each row's nearest center in float64, with ties going to the lowest index.
    inertia_ : float
        The weighted sum of squared distances, or of cosine distances, from rows to their centers.
    n_iter_ : int
    backend_ : str
        The backend that ran the fit.
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    References
    ----------
    S. Lloyd, "Least squares quantization in PCM", 1982.
    D. Arthur and S. Vassilvitskii, "k-means++: the advantages of careful seeding", 2007.
    B. Fritzke, "Breathing K-Means", 2020.

    Examples
    --------
    >>> model = KMeans(2, random_state=0).fit([[0, 0], [0, 2], [10, 0], [10, 2]])
    >>> model.cluster_centers_
    array([[10.,  1.],
           [ 0.,  1.]])
    >>> model.predict([[1, 1], [9, 1]])
    array([1, 0], dtype=int32)
    """

    _auto_n_init = 10

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        metric: str = "euclidean",
        refine: bool = False,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        backend: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.metric = metric
        self.refine = refine
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.backend = backend

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored, and weights must not be negative."""
        if (n_occupied := self._fit_without_warning(X, sample_weight)) < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({n_occupied}) found smaller than n_clusters "
                f"({self.n_clusters}). X may have too few distinct rows.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _fit_without_warning(self, X: Any, sample_weight: Any) -> int:
        """Return the number of clusters that are not empty."""
        metric = self._check_parameters()
        source = as_numeric_or_dask(convert_sparse(X, "X", metric))
        fit_input = self._load_input(source, sample_weight, metric, self._estimate_resources(source, metric))
        data = group_duplicates(fit_input.data, int(self.n_clusters))
        # A callable `init` may keep the generator, or run another fit.
        rng = (check_random_state if callable(self.init) else borrow_random_state)(self.random_state)
        max_iter = self.max_iter
        tolerance = compute_tolerance(data, self.tol, get_n_features(source))
        with show_progress(self.verbose) as add_bar:
            starts = fit_input.iter_initial_centers(
                self.init, int(self.n_clusters), self._n_init, rng, add_bar
            )
            best = run_kmeans(
                data, starts, max_iter, tolerance, add_bar("Iterations", self._n_init * max_iter)
            )
            if self.refine:
                on_progress = add_bar("Refinement", MAX_CYCLES)
                best = refine_result(data, fit_input.backend, best, max_iter, tolerance, rng, on_progress)
        results = fit_input.get_results(best)
        check_columns(self, X, reset=True)  # last, so that a failed fit leaves the model unchanged
        self.cluster_centers_, self.labels_, self.backend_ = results
        self.inertia_, self.n_iter_ = best.inertia * fit_input.scale, best.n_iter
        self._n_features_out, self._metric = self.n_clusters, metric.name
        return int(np.count_nonzero(best.weights))

    def _check_parameters(self) -> Metric:
        if self.algorithm not in ("lloyd", "elkan"):
            raise ValueError(f"algorithm must be 'lloyd' or 'elkan'; got {self.algorithm!r}.")
        if not isinstance(self.refine, bool | np.bool_):
            raise TypeError(f"refine must be True or False; got {self.refine!r}.")
        return super()._check_parameters()

    def _estimate_resources(self, source: Any, metric: Metric) -> ResourceEstimate:
        n_runs = self._n_init + TYPICAL_REFINEMENT_RUNS * self.refine
        k, iteration_count = int(self.n_clusters), min(self.max_iter, TYPICAL_ITERATIONS)
        pass_count = iteration_count + (k if isinstance(self.init, str) and self.init == "k-means++" else 0)
        products = float(k) * n_runs * iteration_count
        center_bytes = k * get_n_features(source) * CENTER_BYTES
        # A seed compares each row with a few candidates. The sums take a few NumPy calls for each column.
        slow_iteration_count = min(self.max_iter, SLOW_ITERATIONS)
        row_distances = n_runs * (slow_iteration_count * (k + SUM_PASSES) + k * (2 + math.log(k)))
        n_steps = n_runs * (pass_count * SUM_PASSES + iteration_count * get_n_features(source))
        reference = estimate_reference_cost(
            "KMeans", source, metric, row_distances * source.shape[0], n_steps
        )
        return ResourceEstimate(
            "KMeans",
            products,
            1,
            ROW_STATE_BYTES,
            center_bytes,
            n_runs * pass_count * ROW_PASS_SECONDS,
            reference,
        )
