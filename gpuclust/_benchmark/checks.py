"""Float64 checks of benchmark outputs. Most use a sample of rows, to cost less than the timed call."""

from typing import NotRequired, TypedDict

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.metrics.pairwise import haversine_distances

from gpuclust._backends.data import Array
from gpuclust._benchmark.hardware import to_host

MINKOWSKI_P = 3
# Baselines guarantee no accuracy, and their norm expansion cancels. This detects only gross errors.
BASELINE_TOLERANCE = 1e-2


class MetricOptions(TypedDict):
    metric: str
    p: NotRequired[float]


def get_metric_options(metric: str) -> MetricOptions:
    return {"metric": metric, "p": MINKOWSKI_P} if metric == "minkowski" else {"metric": metric}


def get_scipy_options(metric: str) -> MetricOptions:
    return get_metric_options("cityblock" if metric == "manhattan" else metric)


def sample_indices(n_rows: int, n_samples: int) -> Array:
    return np.random.default_rng(2).permutation(n_rows)[:n_samples]


def compute_expected_distances(X: Array, Y: Array, metric: str) -> Array:
    X, Y = X.astype(np.float64), Y.astype(np.float64)
    return haversine_distances(X, Y) if metric == "haversine" else cdist(X, Y, **get_scipy_options(metric))


def check_labels(X: Array, centers: Array, labels: Array, metric: str, is_exact: bool = True) -> None:
    """Assert that each sampled row of X is labeled with its nearest center."""
    indices = sample_indices(len(X), 1000)
    distances = compute_expected_distances(X[indices], to_host(centers), metric)
    expected, actual = distances.min(axis=1), distances[np.arange(len(indices)), to_host(labels)[indices]]
    # SciPy's summation order differs from gpuclust's, which can change the last bits.
    exact_tolerance = 1e-14 * np.maximum(expected, metric == "cosine")
    tolerance = exact_tolerance if is_exact else BASELINE_TOLERANCE * distances.mean()
    n_errors = (actual - expected > tolerance).sum()
    assert n_errors == 0, f"{n_errors} of {len(indices)} sampled labels are not the nearest center"


def compute_inertia(X: Array, centers: Array) -> float:
    """Recompute the inertia in float64, because some libraries sum it in float32 and others omit it."""
    _, distances = pairwise_distances_argmin_min(X.astype(np.float64), to_host(centers).astype(np.float64))
    return np.square(distances).sum()
