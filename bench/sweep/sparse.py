"""k-means on sparse rows, which only the sweep runs."""

from functools import partial

import numpy as np
from sklearn.cluster import KMeans

import gpuclust
from gpuclust._benchmark.harness import Benchmark, Implementation
from gpuclust._benchmark.kmeans import DEFAULT_MAX_INERTIA_RATIO, N_ITERATIONS, run_estimator
from gpuclust._benchmark.results import GPUCLUST

_expected_inertia = {}  # by case, from scikit-learn, which runs first


def compute_inertia(X, centers):
    X, centers = X.astype(float), centers.astype(float)
    return X.power(2).sum() + (np.square(centers).sum(axis=1) - 2 * (X @ centers.T)).min(axis=1).sum()


def measure_kmeans(run):
    """The harness slices a dense input, so it gets the row indices."""
    case = run.case
    X = case.dataset(case.n_rows, case.n_features).astype(case.dtype)
    fit = partial(run.implementation.function, case=case, init=X[: case.k].toarray(), max_iter=N_ITERATIONS)
    output = run.time_call(
        lambda rows: fit(X if len(rows) == case.n_rows else X[rows]), np.arange(case.n_rows)
    )
    inertia = compute_inertia(X, output.centers)
    ratio = inertia / _expected_inertia.setdefault(case, inertia)
    assert ratio <= DEFAULT_MAX_INERTIA_RATIO, f"the inertia is {ratio:.3f} times scikit-learn's"


KMEANS = Benchmark(
    f"Sparse k-means, {N_ITERATIONS} iterations",
    measure_kmeans,
    [
        Implementation("scikit-learn", "sklearn", partial(run_estimator, KMeans)),
        Implementation(GPUCLUST, "gpuclust", partial(run_estimator, gpuclust.KMeans)),
    ],
)
