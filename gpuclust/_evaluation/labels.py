"""Validates the rows and labels passed to a criterion."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from gpuclust._backends.base import Backend
from gpuclust._backends.data import EUCLIDEAN, Array, Metric, PrecomputedDistances, Rows
from gpuclust._backends.first_use import (
    PASS_COMPILE_SECONDS,
    ReferenceCost,
    estimate_pass_cost,
    estimate_reference_cost,
)
from gpuclust._evaluation.criteria import Labeling, Moments
from gpuclust._evaluation.silhouette import compute_silhouettes
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._neighbors.api import MAX_ROWS
from gpuclust._utils.arrays import as_float_array, is_on_device, to_backend, to_output_array
from gpuclust._utils.foreign_arrays import import_to_cupy
from gpuclust._utils.gower import encode_input
from gpuclust._utils.precomputed import check_square_distances, compute_zero_tolerance
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.validation import check_rows, warn_if_distance_matrix

ROW_STATE_BYTES = 64
REFERENCE_PASSES = 8  # over the values, for the limbs of the cluster sums and the distances to the means
PRODUCTS_PER_VALUE = 50  # the cost of computing the means, in the units of backend="auto"
MIN_SAMPLED_ROWS_PER_CLUSTER = 10  # enough to estimate a mean distance to the cluster


def encode_labels(labels: Any, n_rows: int) -> tuple[Array, np.ndarray, np.ndarray]:
    """Return each row's index in an array of classes, then that array and its counts on the host."""
    if on_device := is_on_device(labels):
        import cupy as xp

        labels = import_to_cupy(labels)
    else:
        xp, labels = np, np.asarray(labels)
    if labels.shape != (n_rows,):
        raise ValueError(
            f"labels must have one entry for each of the {n_rows} rows; got shape {labels.shape}."
        )
    if labels.dtype.kind in "iu" and -n_rows <= (low := int(labels.min())) and int(labels.max()) <= n_rows:
        codes = xp.subtract(labels, low, dtype=np.int64, casting="unsafe")
        sizes = xp.bincount(codes)
        classes = xp.arange(len(sizes)) + low
    else:
        try:
            if (missing := labels != labels).any():
                raise ValueError(f"labels contains NaN in row {int(missing.argmax())}. Mark noise with -1.")
            classes, codes, sizes = xp.unique(labels, return_inverse=True, return_counts=True)
        except TypeError as error:
            raise TypeError(f"labels must be all numbers or all strings, none missing: {error}") from None
    return (codes, classes.get(), sizes.get()) if on_device else (codes, classes, sizes)


def check_labels(backend: Backend, labels: Any, n_rows: int, noise: object) -> Labeling:
    if np.ndim(noise):  # type: ignore[arg-type]
        raise TypeError(f"noise must be one label, or None; got {noise!r}.")
    codes, classes, sizes = encode_labels(labels, n_rows)
    is_cluster = (sizes > 0) & (classes != noise)
    if not is_cluster.any():
        raise ValueError(f"labels marks every row as noise ({noise!r}), so there is no cluster to evaluate.")
    mapping = np.where(is_cluster, is_cluster.cumsum() - 1, is_cluster.sum()).astype(np.int32)
    return Labeling(backend.to_device(mapping).take(to_backend(backend, codes)), sizes[is_cluster])


def check_comparable(labeling: Labeling) -> Labeling:
    if not labeling.can_be_compared:
        left_out = len(labeling.labels) - labeling.n_rows
        raise ValueError(
            f"labels must give at least 2 clusters, and fewer than rows; got {len(labeling.sizes)} for "
            f"{labeling.n_rows} rows" + (f", besides {left_out} left out as noise." if left_out else ".")
        )
    return labeling


def check_sample_size(sample_size: object, n_rows: int) -> int:
    if sample_size is None:
        return n_rows
    return min(n_rows, int(check_scalar(sample_size, "sample_size", Integral, min_val=3)))


class Sample(NamedTuple):
    """A sample of each cluster. All other rows are noise in `labeling`."""

    labeling: Labeling
    cluster_weights: np.ndarray | None = None  # of one sampled row of each cluster; None if all are equal


def sample_clusters(backend: Backend, labeling: Labeling, size: int, random_state: Any) -> Sample:
    """The `size` rows that scikit-learn would draw, plus rows of each cluster that they under-represent.

    A row's silhouette depends on its nearest other cluster however small that is, so none may be lost.
    """
    if size >= labeling.n_rows:
        return Sample(labeling)
    labels, sizes = backend.to_host(labeling.labels), labeling.sizes
    rows = np.flatnonzero(labels < len(sizes))
    rows, remaining = np.split(rows[check_random_state(random_state).permutation(len(rows))], [size])
    counts = np.bincount(labels[rows], minlength=len(sizes))
    min_count = np.clip(size // len(sizes), 2, MIN_SAMPLED_ROWS_PER_CLUSTER)
    deficits, weights = np.maximum(np.minimum(sizes, min_count) - counts, 0), None
    if deficits.any():
        remaining = remaining[deficits[labels[remaining]] > 0]
        remaining = remaining[labels[remaining].argsort(kind="stable")]
        owners = labels[remaining]
        ranks = np.arange(len(owners)) - owners.searchsorted(owners)
        rows, weights = np.append(rows, remaining[ranks < deficits[owners]]), sizes / (counts + deficits)
    sample_labels = np.full(len(labels), len(sizes), np.int32)
    sample_labels[rows] = labels[rows]
    return Sample(Labeling(backend.to_device(sample_labels), counts + deficits), weights)


def _select_backend(
    X: Array, name: str | None, n_products: float, state_bytes: int, reference: ReferenceCost
) -> Backend:
    if len(X) > MAX_ROWS:
        raise ValueError(f"X has {len(X):,} rows, and the criteria take at most {MAX_ROWS:,}.")
    return select_backend_checked(
        X,
        name,
        ResourceEstimate(
            "The criterion", n_products / X.size, 0, ROW_STATE_BYTES, state_bytes, reference=reference
        ),
    )


class MomentInput:
    """Validated rows for the criteria on means. `n_matrices` (d, d) matrices must fit in memory."""

    def __init__(self, X: Any, backend_name: str | None, n_matrices: int = 0) -> None:
        X = as_float_array(convert_sparse(X, "X", EUCLIDEAN), "X")
        products = X.size * float(PRODUCTS_PER_VALUE + (X.shape[1] if n_matrices else 0))
        reference = estimate_pass_cost("cluster moments", X, EUCLIDEAN, REFERENCE_PASSES)
        self.backend = _select_backend(X, backend_name, products, 8 * n_matrices * X.shape[1] ** 2, reference)
        self._rows, self.on_device = check_rows(self.backend, X, EUCLIDEAN, "X"), is_on_device(X)
        warn_if_distance_matrix(X, "Only the silhouette takes distances.")

    def compute_moments(self, labels: Any, noise: object, compared: bool = False) -> Moments:
        labeling = check_labels(self.backend, labels, len(self._rows), noise)
        return Moments(self.backend, self._rows, check_comparable(labeling) if compared else labeling)


class SilhouetteInput:
    """Validated rows or distances, for the silhouettes of `sample_size` rows."""

    def __init__(self, X: Any, metric: Metric, backend_name: str | None, sample_size: object = None) -> None:
        X = as_float_array(convert_sparse(encode_input(X, metric).rows, "X", metric), "X")
        is_precomputed = metric.name == "precomputed"
        self._metric = metric
        self._size = check_sample_size(sample_size, len(X))
        self._on_device = is_on_device(X)
        n_features = 0 if is_precomputed else X.size // len(X)
        state_bytes = (len(X) + self._size) * n_features * X.itemsize  # preprocessed and packed
        reference = estimate_reference_cost(
            "silhouette", X, metric, float(self._size) * len(X), self._size, PASS_COMPILE_SECONDS
        )
        self._backend = backend = _select_backend(
            X, backend_name, float(self._size) ** 2 * (n_features + 4), state_bytes, reference
        )
        self._data: Rows | PrecomputedDistances = check_rows(backend, X, metric, "X")
        if is_precomputed:
            check_square_distances(matrix := self._data.values)
            diagonal = matrix.reshape(-1)[:: len(X) + 1]
            if (invalid := diagonal > compute_zero_tolerance(self._data.max_abs)).any():
                raise ValueError(
                    f"Precomputed X must have zeros on its diagonal; row {int(invalid.argmax())} does not."
                )
            self._data = PrecomputedDistances.from_dense(backend.xp, matrix)
        else:
            warn_if_distance_matrix(X, "Pass metric='precomputed' if it holds distances.")

    def check_labels(self, labels: Any, noise: object) -> Labeling:
        return check_labels(self._backend, labels, len(self._data), noise)

    def compute_samples(self, labeling: Labeling) -> Array:
        rows, values = compute_silhouettes(
            self._backend, self._data, self._metric, check_comparable(labeling)
        )
        result = self._backend.xp.full(len(self._data), np.nan)
        result[rows] = values
        return to_output_array(result, self._on_device)

    def compute_score(self, labeling: Labeling, random_state: Any) -> float:
        backend = self._backend
        sample, weights = sample_clusters(backend, check_comparable(labeling), self._size, random_state)
        _, values = compute_silhouettes(backend, self._data, self._metric, sample)
        if weights is None:
            return float(values.mean())
        return float(np.average(backend.to_host(values), weights=weights.repeat(sample.sizes)))
