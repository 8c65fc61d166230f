"""The MiniBatchKMeans estimator."""

import math
import warnings
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, LimbPlan, Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._cluster.kmeans.base import CENTER_BYTES, ROW_STATE_BYTES, SUM_PASSES, BaseKMeans
from gpuclust._cluster.kmeans.data import InMemoryKMeansData
from gpuclust._cluster.kmeans.input import InMemoryInput, PartitionedInput
from gpuclust._cluster.kmeans.lloyd import INERTIA_REL_TOLERANCE, KMeansResult, compute_tolerance
from gpuclust._cluster.kmeans.minibatch import (
    Batch,
    InertiaMonitor,
    LloydBatch,
    MiniBatchState,
    RowSampler,
    run_step,
)
from gpuclust._cluster.kmeans.sparse_minibatch import SparseBatch
from gpuclust._distances.zero_rows import has_zero_rows
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._utils.arrays import as_float_array, as_numeric_array, is_on_device, to_host, to_output_array
from gpuclust._utils.limbs import plan_limbs
from gpuclust._utils.progress import AddProgressBar, show_progress
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.validation import check_columns, check_enough_rows, check_weights, get_n_features

TYPICAL_STEPS = 100  # an estimate for backend="auto"
INIT_SIZE_FACTOR = 3  # the default `init_size`, in batches or in clusters


def _take_rows(source: Any, indices: np.ndarray) -> Any:
    if isinstance(source, CsrMatrix):
        return source.take(indices)
    return source[to_output_array(indices, is_on_device(source))]


def _load_data(
    backend: Backend, metric: Metric, source: Any, limbs: LimbPlan | None, indices: np.ndarray
) -> InMemoryKMeansData:
    return InMemoryInput(backend, _take_rows(source, indices), metric, None).data._replace(limbs=limbs)


def _load_sample(
    backend: Backend,
    source: Any,
    weights: np.ndarray,
    metric: Metric,
    indices: np.ndarray,
    rng: np.random.RandomState,
) -> InMemoryInput:
    """Return the weighted rows at `indices`. If they have no weight, as many are drawn by weight instead."""
    sample_weight = weights[indices] if len(weights) > 1 else None
    if sample_weight is not None and not sample_weight.any():
        indices, sample_weight = RowSampler(len(weights), weights, rng).sample_indices(len(indices)), None
    return InMemoryInput(backend, _take_rows(source, indices), metric, sample_weight)


def _make_batch(data: InMemoryKMeansData, centers: np.ndarray, batch_size: int) -> Batch:
    """`data` holds every row that the batch may load. If those are `batch_size` rows, they are loaded."""
    backend, X, _, metric, limbs = data
    if X.is_sparse and backend.name != "reference":
        return SparseBatch(data, centers, batch_size)
    has_zeros = metric.is_angular and (has_zero_rows(X) or not centers.any(axis=1).all())
    if backend.name == "cpu" and not has_zeros:
        from gpuclust._cluster.kmeans.cpu_minibatch import FusedBatch

        return FusedBatch(data, centers, batch_size)
    return LloydBatch(data, partial(_load_data, backend, metric, X.values, limbs))


def _make_fit_batch(
    fit_input: InMemoryInput | PartitionedInput, backend: Backend, source: Any, centers: np.ndarray, size: int
) -> Batch:
    """`fit` draws its rows by weight, so they have none. The limbs are those of the weighted dataset."""
    if isinstance(fit_input, PartitionedInput):
        load_data = partial(
            _load_data, backend, fit_input.data.metric, source, fit_input.data.config.stats.limbs
        )
        return LloydBatch(load_data(np.arange(size)), load_data)
    data = fit_input.data
    limbs = plan_limbs(data.X, data.weights)
    return _make_batch(data._replace(weights=backend.xp.ones(1), limbs=limbs), centers, size)


class MiniBatchKMeans(BaseKMeans):
    """k-means from small random batches of rows, with the same result on every backend and thread count.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "k-means||", "random"}, array or callable, default="k-means++"
        As for `KMeans`, applied to a sample of `init_size` rows.
    max_iter : int, default=100
        `fit` draws at most this many times as many rows as `X` has.
    batch_size : int, default=1024
    verbose : int or bool, default=0
        Show a progress bar on standard error, and print why the fit stopped early.
    compute_labels : bool, default=True
        Label every row at the end. Otherwise there is no `labels_`, and `inertia_` is an estimate.
    random_state : int, RandomState or None, default=None
    tol : float, default=0
        If positive, `fit` ends when a step's squared shifts sum to at most `tol` times the mean of the
        columns' weighted variances.
    max_no_improvement : int or None, default=10
        `fit` ends after this many consecutive steps that do not lower the smoothed inertia.
    init_size : int, optional
        Defaults to 3 * `batch_size`, or to 3 * `n_clusters` if that would be fewer than `n_clusters`.
    n_init : int or "auto", default="auto"
        The number of initializations; the best on a sample is run. "auto" is 3 for "random" and for a
        callable, else 1.
    reassignment_ratio : float, default=0.01
        A center moves to a random row if it has absorbed less than this fraction of the largest weight.
    metric : {"euclidean", "cosine"}, default="euclidean"
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, backend_, n_features_in_, feature_names_in_
        As for `KMeans`. After `partial_fit`, the labels and the inertia are those of the last batch.
    n_steps_ : int
        The number of batches.
    n_iter_ : int
        The rows that `fit` drew, as a multiple of those in `X`, rounded up.

    References
    ----------
    D. Sculley, "Web-scale k-means clustering", 2010.

    Examples
    --------
    >>> model = MiniBatchKMeans(2, random_state=0)
    >>> for batch in [[0, 0], [10, 0]], [[0, 2], [10, 2]]:
    ...     model = model.partial_fit(batch)
    >>> model.cluster_centers_
    array([[10.,  1.],
           [ 0.,  1.]])
    """

    _auto_n_init = 3

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        metric: str = "euclidean",
        backend: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.metric = metric
        self.backend = backend

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. Batches are drawn in proportion to `sample_weight`. `y` is ignored."""
        metric = self._check_parameters()
        source = as_numeric_array(convert_sparse(X, "X", metric), "X")
        fit_input = self._load_input(
            source, sample_weight, metric, self._estimate_resources(source, metric, TYPICAL_STEPS)
        )
        weights, n_rows = check_weights(sample_weight, source.shape[0]), source.shape[0]
        if isinstance(fit_input, PartitionedInput):
            backend = choose_backend(fit_input.data.partitions.get_backend_name(), DispatchCost(False, 0, 0))
            rows = source
        else:  # a callable gets its sample in the array type of `X`
            backend, rows = fit_input.backend, source if callable(self.init) else fit_input.data.X.values
        rng, batch_size = check_random_state(self.random_state), min(int(self.batch_size), n_rows)
        with show_progress(self.verbose) as add_bar:
            init_size = self._choose_init_size(n_rows)
            centers = self._init_centers(backend, rows, weights, metric, init_size, rng)
            state = MiniBatchState(centers, np.zeros(len(centers)), rng)
            batch = _make_fit_batch(fit_input, backend, source, centers, batch_size)
            tolerance = compute_tolerance(fit_input.data, self.tol, centers.shape[1])
            n_steps, mean_cost = self._run_steps(state, batch, n_rows, weights, metric, tolerance, add_bar)
        if self.compute_labels:
            start = centers if isinstance(fit_input, PartitionedInput) else backend.to_device(centers)
            labels, inertia = fit_input.data.compute_labels_and_inertia(start)
            _, labels, _ = fit_input.get_results(KMeansResult(start, labels, inertia, 0, state.counts))
            inertia *= fit_input.scale
        else:
            labels, inertia = None, mean_cost * float(weights.mean()) * n_rows
        check_columns(self, X, reset=True)  # last, so that a failed fit leaves the model unchanged
        self._set_results(state, labels, inertia, is_on_device(source), backend)
        self.n_steps_, self.n_iter_ = n_steps, -(-n_steps * batch_size // n_rows)
        self._metric, self._init_size = metric.name, init_size
        return self

    def partial_fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Update the centers with `X` as one batch. The first call needs at least `n_clusters` rows."""
        metric = self._check_parameters()
        source = as_float_array(convert_sparse(X, "X", metric), "X")
        if is_fitted := hasattr(self, "cluster_centers_"):
            check_columns(self, X, reset=False)
            metric, dtype = Metric(self._metric), np.result_type(source.dtype, self.cluster_centers_.dtype)
            centers = to_host(self.cluster_centers_).astype(dtype)
            state = MiniBatchState(centers, self._counts.copy(), self._rng, self._rows_since_reassignment)
        backend = select_backend_checked(source, self.backend, self._estimate_resources(source, metric, 1))
        weights, n_rows = check_weights(sample_weight, source.shape[0]), source.shape[0]
        if is_fitted and source.dtype != dtype and isinstance(source, CsrMatrix):
            cast = backend.cast if is_on_device(source) else np.asarray
            source = replace(source, data=cast(source.data, dtype))
        elif is_fitted and source.dtype != dtype:
            source = backend.cast(source, dtype) if is_on_device(source) else source.astype(dtype)
        batch_input = InMemoryInput(backend, source, metric, sample_weight)
        if not is_fitted:
            check_enough_rows(n_rows, self.n_clusters)
            rng, self._init_size = check_random_state(self.random_state), self._choose_init_size(n_rows)
            centers = self._sample_centers(backend, source, weights, metric, self._init_size, rng)
            state = MiniBatchState(centers, np.zeros(len(centers)), rng)
            check_columns(self, X, reset=True)
        batch = _make_batch(batch_input.data, centers, n_rows)
        positions = np.flatnonzero(weights) if len(weights) > 1 else np.arange(n_rows)
        state.counts /= batch_input.scale
        labels, inertia = None, run_step(state, batch, positions, self.reassignment_ratio, metric)
        state.counts *= batch_input.scale
        if self.compute_labels:
            labels, inertia = batch.get_labels_and_inertia(centers)
        self._set_results(state, labels, inertia * batch_input.scale, is_on_device(source), backend)
        self.n_steps_, self._metric = getattr(self, "n_steps_", 0) + 1, metric.name
        return self

    def fit_predict(self, X: Any, y: object = None, sample_weight: Any = None) -> Array:
        """Fit the model and return the label of each row, whatever `compute_labels` is."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if self.compute_labels else self.predict(X)

    def _check_parameters(self) -> Metric:
        check_scalar(self.batch_size, "batch_size", Integral, min_val=1)
        if self.max_no_improvement is not None:
            check_scalar(self.max_no_improvement, "max_no_improvement", Integral, min_val=0)
        if self.init_size is not None:
            check_scalar(self.init_size, "init_size", Integral, min_val=1)
        if not isinstance(ratio := self.reassignment_ratio, Real) or not 0 <= ratio < math.inf:
            raise ValueError(f"reassignment_ratio must be a finite number of at least 0; got {ratio!r}.")
        return super()._check_parameters()

    def _estimate_resources(self, source: Any, metric: Metric, n_steps: int) -> ResourceEstimate:
        """A GPU shortens only the final pass: the `n_steps` steps are sequential and small."""
        center_bytes = int(self.n_clusters) * get_n_features(source) * CENTER_BYTES
        n_rows, k = source.shape[0], float(self.n_clusters)
        n_distances = (n_steps * min(n_rows, int(self.batch_size)) + n_rows) * (k + SUM_PASSES)
        reference = estimate_reference_cost(
            "MiniBatchKMeans", source, metric, n_distances, n_steps * (SUM_PASSES + get_n_features(source))
        )
        return ResourceEstimate("MiniBatchKMeans", k, 1, ROW_STATE_BYTES, center_bytes, reference=reference)

    def _choose_init_size(self, n_rows: int) -> int:
        init_size = self.init_size or INIT_SIZE_FACTOR * min(self.batch_size, n_rows)
        if self.init_size and init_size < self.n_clusters:
            warnings.warn(
                f"init_size={init_size} should be larger than n_clusters={self.n_clusters}. "
                f"Using {INIT_SIZE_FACTOR} * n_clusters rows instead.",
                RuntimeWarning,
                stacklevel=3,
            )
        if self._has_given_centers and self.n_init not in ("auto", 1):
            warnings.warn(
                "Explicit initial center position passed: performing only one init instead of "
                f"n_init={self.n_init}.",
                RuntimeWarning,
                stacklevel=3,
            )
        return int(
            min(init_size if init_size >= self.n_clusters else INIT_SIZE_FACTOR * self.n_clusters, n_rows)
        )

    def _sample_centers(
        self,
        backend: Backend,
        source: Any,
        weights: np.ndarray,
        metric: Metric,
        init_size: int,
        rng: np.random.RandomState,
    ) -> np.ndarray:
        """Return one set of initial centers on the host, from `init_size` random rows."""
        n_rows = source.shape[0]
        if init_size < n_rows or callable(self.init):  # a callable gets a copy, which it may modify
            indices = rng.randint(0, n_rows, init_size) if init_size < n_rows else np.arange(n_rows)
            sample = _load_sample(backend, source, weights, metric, indices, rng)
        else:
            sample = InMemoryInput(backend, source, metric, weights if len(weights) > 1 else None)
        starts = sample.iter_initial_centers(self.init, int(self.n_clusters), 1, rng, lambda *_: lambda: None)
        return np.array(backend.to_host(next(starts)))

    def _init_centers(
        self,
        backend: Backend,
        source: Any,
        weights: np.ndarray,
        metric: Metric,
        init_size: int,
        rng: np.random.RandomState,
    ) -> np.ndarray:
        """Return the best of `n_init` sets of initial centers, by their inertia on one sample."""
        indices = rng.randint(0, source.shape[0], init_size)
        args = backend, source, weights, metric, init_size, rng
        if self._n_init == 1:
            return self._sample_centers(*args)
        validation_data = _load_sample(backend, source, weights, metric, indices, rng).data
        best_centers, best_inertia = np.empty(0), math.inf
        for _ in range(self._n_init):
            centers = self._sample_centers(*args)
            _, inertia = validation_data.compute_labels_and_inertia(backend.to_device(centers))
            if inertia < best_inertia * (1 - INERTIA_REL_TOLERANCE):
                best_centers, best_inertia = centers, inertia
        return best_centers

    def _run_steps(
        self,
        state: MiniBatchState,
        batch: Batch,
        n_rows: int,
        weights: np.ndarray,
        metric: Metric,
        tolerance: float,
        add_bar: AddProgressBar,
    ) -> tuple[int, float]:
        """Return the number of steps, and the smoothed mean cost of a row."""
        positions = np.arange(min(self.batch_size, n_rows))
        sampler, monitor = RowSampler(n_rows, weights, state.rng), InertiaMonitor(len(positions), n_rows)
        max_steps = int(self.max_iter) * n_rows // len(positions)
        max_stalled_steps = math.inf if self.max_no_improvement is None else self.max_no_improvement
        on_progress, reason, step = add_bar("Batches", max_steps), "", 0
        while step < max_steps and not reason:
            batch.load_rows(sampler.sample_indices(len(positions)))
            previous = state.centers.astype(np.float64) if tolerance else 0
            inertia, step = run_step(state, batch, positions, self.reassignment_ratio, metric), step + 1
            on_progress()
            if step == 1 < max_steps:  # this inertia is that of the initial centers
                continue
            monitor.add_cost(inertia / len(positions))
            if tolerance and np.square(state.centers - previous).sum() <= tolerance:
                reason = "small centers change"
            elif monitor.steps_without_improvement >= max_stalled_steps:
                reason = "lack of improvement in inertia"
        if self.verbose and reason:
            print(f"Converged ({reason}) at step {step}/{max_steps}")
        return step, monitor.average

    def _set_results(
        self, state: MiniBatchState, labels: Array | None, inertia: float, on_device: bool, backend: Backend
    ) -> None:
        self.cluster_centers_, self.inertia_ = to_output_array(state.centers, on_device), inertia
        if labels is None:
            self.__dict__.pop("labels_", None)
        else:
            self.labels_ = to_output_array(labels, on_device)
        self.backend_, self._n_features_out = backend.name, len(state.centers)
        self._counts, self._rng = state.counts, state.rng
        self._rows_since_reassignment = state.rows_since_reassignment
