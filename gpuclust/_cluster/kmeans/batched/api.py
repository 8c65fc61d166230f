"""`batched_kmeans`."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import estimate_reference_cost
from gpuclust._cluster.kmeans.base import CENTER_BYTES, ROW_STATE_BYTES, SUM_PASSES
from gpuclust._cluster.kmeans.batched.algorithm import BatchResult, BatchSettings, run_batch
from gpuclust._cluster.kmeans.batched.dispatch import should_solve_together
from gpuclust._cluster.kmeans.estimator import TYPICAL_ITERATIONS, KMeans
from gpuclust._utils.arrays import (
    as_float_array,
    as_numeric_array,
    get_float_dtype,
    is_on_device,
    to_host,
    to_output_array,
)
from gpuclust._utils.foreign_arrays import convert_tensor
from gpuclust._utils.validation import RowError, check_enough_rows, check_rows

ROW_COPIES = 4  # of a problem's input: itself, its points, and their packed or transposed form
MIN_PADDED_CLUSTERS = 128  # the tensor tile pads each problem's centers
MAX_GROUP_MEMORY_FRACTION = 0.5
MAX_HOST_GROUP_BYTES = 2**28  # a larger group is no faster
MAX_PRODUCTS_FOR_CONCURRENT_FITS = 2**28  # per iteration; a larger fit keeps every thread busy by itself


def _as_array(array: Any, name: str, shape_text: str, ndims: tuple[int, ...]) -> Array:
    array = convert_tensor(array)
    if not is_on_device(array):
        array = np.asanyarray(array)
    if len(array.shape) not in ndims or 0 in array.shape:
        raise ValueError(f"{name} must be a non-empty array of shape {shape_text}; got {tuple(array.shape)}.")
    return as_numeric_array(array, name, len(array.shape)) if is_on_device(array) else array


def _check_init(init: Any, X: Array, n_clusters: int) -> np.ndarray:
    """Return the given centers on the host, with one set for each problem."""
    shape = len(X), n_clusters, X.shape[2]
    shape_text = f"(n_problems, n_clusters, n_features) = {shape}, or {shape[1:]}"
    centers = to_host(_as_array(init, "init", shape_text, (2, 3)))
    if centers.shape not in (shape, shape[1:]):
        raise ValueError(f"init must have shape {shape_text}; got {centers.shape}.")
    rows = as_float_array(centers.reshape(-1, shape[2]), "init").astype(get_float_dtype(X), copy=False)
    return np.broadcast_to(rows.reshape(centers.shape), shape)


@contextmanager
def _name_problem_in_errors(first_problem: int, n_rows: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        problem, row = divmod(error.row_index, n_rows)
        raise RowError(f"{error.prefix}problem {first_problem + problem}, ", row, error.suffix) from None


class _BatchJob:
    """Fills `result`, for groups of problems that are solved together or for single problems."""

    def __init__(self, X: Array, model: KMeans, settings: BatchSettings, backend: Backend) -> None:
        self._X, self._model, self._settings, self._backend = X, model, settings, backend
        self._centers = _check_init(model.init, X, settings.n_clusters) if model._has_given_centers else None
        self.rng = check_random_state(model.random_state)
        self._initial_state = self.rng.get_state()
        xp, (n_problems, n_rows, n_features) = backend.xp if is_on_device(X) else np, X.shape
        self.result = BatchResult(
            xp.empty((n_problems, settings.n_clusters, n_features), get_float_dtype(X)),
            xp.empty((n_problems, n_rows), np.int32),
            xp.empty(n_problems),
        )

    def _store_result(self, index: int | slice, result: BatchResult) -> None:
        for out, values in zip(self.result, result, strict=True):
            out[index] = to_output_array(values, not isinstance(out, np.ndarray))

    def solve_together(self, problems: slice) -> np.ndarray:
        """Return the indices of the problems that still need `solve_separately`."""
        backend, metric, X = self._backend, self._settings.metric, self._X[problems]
        with _name_problem_in_errors(problems.start, X.shape[1]):
            rows = check_rows(backend, as_float_array(X.reshape(-1, X.shape[2]), "X"), metric, "X")
        init, operands = self._model.init, [rows]
        if self._centers is not None:
            with _name_problem_in_errors(problems.start, self._settings.n_clusters):
                centers = np.ascontiguousarray(self._centers[problems]).reshape(-1, X.shape[2])
                operands.append(check_rows(backend, centers, metric, "init"))
            init = operands[-1].values
        if any(operand.zero_mask is not None for operand in operands):
            return np.arange(len(X)) + problems.start  # a zero row has no point on the unit sphere
        self.rng.set_state(self._initial_state)
        result, needs_own_fit = run_batch(backend, rows, len(X), init, self._settings, self.rng)
        self._store_result(problems, result)
        return np.flatnonzero(needs_own_fit) + problems.start

    def solve_separately(self, problem: int) -> np.random.RandomState:
        """Return the random state after the fit. Several threads may call this."""
        model, rng = copy.copy(self._model), np.random.RandomState(0)
        rng.set_state(self._initial_state)
        model.random_state, model.backend = rng, self._backend.name
        if self._centers is not None:
            model.init = self._centers[problem]
        with _name_problem_in_errors(problem, self._X.shape[1]):
            model._fit_without_warning(self._X[problem], None)
        self._store_result(
            problem, BatchResult(model.cluster_centers_, model.labels_, np.array(model.inertia_))
        )
        return rng


def _solve_all_separately(job: _BatchJob, problems: np.ndarray, backend: Backend, products: int) -> None:
    """`products` is the work of one iteration. Concurrent fits overlap each other's Python code."""

    def solve_range(start: int, stop: int) -> None:
        for problem in problems[start:stop].tolist():
            job.rng.set_state(job.solve_separately(problem).get_state())

    if backend.name != "cpu" or products > MAX_PRODUCTS_FOR_CONCURRENT_FITS or len(problems) < 2:
        solve_range(0, len(problems))
        return
    from gpuclust_kernels.runtime.cpu import threads

    threads.run_parallel(solve_range, len(problems) - 1, threads.MAX_RANGE_NS)
    solve_range(len(problems) - 1, len(problems))  # last, so that `job.rng` does not depend on scheduling


def _warn_if_clusters_are_empty(labels: Array, n_clusters: int, xp: Any) -> None:
    is_occupied = xp.zeros((len(labels), n_clusters), bool)
    is_occupied[xp.arange(len(labels))[:, None], labels] = True
    if len(problems := np.flatnonzero(~to_host(is_occupied).all(axis=1))):
        warnings.warn(
            f"{len(problems)} of {len(labels)} problems, first problem {problems[0]}, have fewer distinct "
            f"clusters than n_clusters ({n_clusters}). They may have too few distinct rows.",
            ConvergenceWarning,
            stacklevel=3,
        )


def batched_kmeans(
    X: Any,
    n_clusters: int,
    *,
    init: Any = "k-means++",
    n_init: int | str = "auto",
    max_iter: int = 300,
    tol: float = 1e-4,
    metric: str = "euclidean",
    random_state: Any = None,
    backend: str | None = None,
) -> tuple[Array, Array, Array]:
    """Solve many k-means problems of one shape, such as the codebooks of a product quantizer.

    The result of problem ``b`` is that of ``KMeans(n_clusters, ...).fit(X[b])`` with the same parameters.

    Parameters
    ----------
    X : array of shape (n_problems, n, d)
    n_clusters : int
    init : {"k-means++", "k-means||", "random"}, array or callable, default="k-means++"
        As for `KMeans`. An array has shape (n_problems, n_clusters, d), or (n_clusters, d) for all problems.
    n_init, max_iter, tol, metric, backend
        As for `KMeans`. Each problem converges, and keeps its best run, by itself.
    random_state : int, RandomState or None, default=None
        Every problem starts from this state.

    Returns
    -------
    centers : array of shape (n_problems, n_clusters, d)
        float32 if `X` is, else float64.
    labels : int32 array of shape (n_problems, n)
    inertia : float64 array of shape (n_problems,)

    Examples
    --------
    >>> centers, labels, inertia = batched_kmeans([[[0], [2], [9]], [[0], [7], [8]]], 2, random_state=0)
    >>> labels
    array([[0, 0, 1],
           [1, 0, 0]], dtype=int32)
    >>> inertia
    array([2. , 0.5])
    """
    model = KMeans(
        n_clusters,
        init=init,
        n_init=n_init,
        max_iter=max_iter,
        tol=tol,
        metric=metric,
        random_state=random_state,
    )
    checked_metric, X = model._check_parameters(), _as_array(X, "X", "(n_problems, n_rows, n_features)", (3,))
    settings = BatchSettings(int(n_clusters), model._n_init, int(max_iter), tol, checked_metric)
    (n_problems, n_rows, n_features), k = X.shape, settings.n_clusters
    check_enough_rows(n_rows, k)
    products, input_bytes = n_rows * n_features * k, X[0].size * get_float_dtype(X).itemsize
    total_products = float(n_problems) * products * settings.n_runs * min(max_iter, TYPICAL_ITERATIONS)
    n_steps = n_problems * settings.n_runs * (k + TYPICAL_ITERATIONS) * (SUM_PASSES + n_features)
    reference = estimate_reference_cost(
        "batched_kmeans", X, checked_metric, total_products / n_features, n_steps
    )
    cost = DispatchCost(is_on_device(X), total_products, n_problems * input_bytes, reference=reference)
    selected = choose_backend(backend, cost)
    job, remaining = _BatchJob(X, model, settings, selected), np.arange(n_problems)
    center_bytes = (k + MIN_PADDED_CLUSTERS) * (n_features + 4) * CENTER_BYTES
    group_bytes = MAX_GROUP_MEMORY_FRACTION * selected.get_free_bytes()
    if selected.xp is np:
        group_bytes = min(group_bytes, MAX_HOST_GROUP_BYTES)
    group_size = int(group_bytes // (ROW_COPIES * input_bytes + n_rows * ROW_STATE_BYTES + center_bytes))
    has_batched_init = init != "k-means||" if isinstance(init, str) else not callable(init)
    if group_size and has_batched_init and should_solve_together(selected, n_rows, n_features, k):
        starts = range(0, n_problems, group_size)
        remaining = np.concatenate([job.solve_together(slice(start, start + group_size)) for start in starts])
    _solve_all_separately(job, remaining, selected, products)
    _warn_if_clusters_are_empty(job.result.labels, k, selected.xp if is_on_device(X) else np)
    centers, labels, inertia = (to_output_array(values, is_on_device(X)) for values in job.result)
    return centers, labels, inertia
