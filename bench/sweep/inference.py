"""Benchmarks that only the sweep runs. Each implementation fits a model and returns the function to time."""

from functools import partial

import numpy as np
from scipy.spatial import cKDTree
from sklearn import cluster
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors

import gpuclust
from bench.algorithms.test_nearest_center import fit_to_centers, prepare_argmin
from gpuclust._benchmark.checks import get_metric_options
from gpuclust._benchmark.datasets import sample_distinct_rows
from gpuclust._benchmark.hardware import N_THREADS
from gpuclust._benchmark.harness import Benchmark, Implementation, is_euclidean
from gpuclust._benchmark.results import GPUCLUST

N_CHECKED_ROWS = 200
MIN_MATCH_FRACTION = 0.9  # of the values: rounding and tie-breaking differ by library
_expected_outputs = {}  # by case, from gpuclust, which runs first


def measure_inference(run):
    X = run.case.load_input()
    output = np.asarray(run.time_call(run.implementation.function(X, run.case), X))[:N_CHECKED_ROWS]
    expected = _expected_outputs.setdefault(run.case, output)
    is_close = np.isclose(output, expected, rtol=1e-2, atol=1e-3 * np.median(expected) * (output.ndim > 1))
    assert is_close.mean() >= MIN_MATCH_FRACTION, "the output differs from gpuclust's"


def make_benchmark(title, prepare_gpuclust, prepare_sklearn, *other_implementations):
    implementations = [
        Implementation(GPUCLUST, "gpuclust", prepare_gpuclust),
        Implementation("scikit-learn", "sklearn", prepare_sklearn),
    ]
    return Benchmark(title, measure_inference, [*implementations, *other_implementations])


def sample_centers(X, case):
    return sample_distinct_rows(X, case.k).astype(np.result_type(X.dtype, np.float32))


def make_kmeans_benchmark(method):
    def prepare_model(estimator_class, X, case):
        return getattr(fit_to_centers(estimator_class, sample_centers(X, case)), method)

    def prepare_intelex(X, case):
        from sklearnex.cluster import KMeans

        return prepare_model(KMeans, X, case)

    functions = partial(prepare_model, gpuclust.KMeans), partial(prepare_model, cluster.KMeans)
    return make_benchmark(
        f"KMeans.{method}", *functions, Implementation("intelex", "sklearnex", prepare_intelex)
    )


def make_birch_benchmark(method):
    def prepare_model(estimator_class, X, case):
        # No node splits with this branching factor, so the subclusters keep the order of the centers.
        model = estimator_class(threshold=1e-9, n_clusters=None, branching_factor=10_000)
        return getattr(model.fit(sample_centers(X, case)), method)

    functions = partial(prepare_model, gpuclust.BIRCH), partial(prepare_model, cluster.Birch)
    return make_benchmark(f"BIRCH.{method}", *functions)


def fit_medoids(estimator_class, X, case):
    centers = sample_centers(X, case)
    return estimator_class(len(centers), **get_metric_options(case.metric)).fit(centers)


def prepare_gpuclust_counts(X, case):
    return lambda X: gpuclust.count_neighbors(X, case.eps, **get_metric_options(case.metric))


def prepare_sklearn_counts(X, case):
    model = NearestNeighbors(radius=case.eps, n_jobs=N_THREADS, **get_metric_options(case.metric))
    return lambda X: list(map(len, model.fit(X).radius_neighbors(X, return_distance=False)))


def prepare_kdtree_counts(X, case):
    return lambda X: cKDTree(X).query_ball_point(X, case.eps, workers=N_THREADS, return_length=True)


def fit_dbscan(X, case):
    return gpuclust.DBSCAN(case.eps, min_samples=2, **get_metric_options(case.metric)).fit(X)


def prepare_nearest_core(X, case):
    """No baseline has `DBSCAN.predict`. This is the usual substitute, and like it builds a tree per call."""
    model = fit_dbscan(X, case)

    def predict_labels(X):
        search = NearestNeighbors(n_neighbors=1, n_jobs=N_THREADS, **get_metric_options(case.metric))
        distances, indices = search.fit(model.components_).kneighbors(X)
        core_labels = model.labels_[model.core_sample_indices_[indices[:, 0]]]
        return np.where(distances[:, 0] <= case.eps, core_labels, -1)

    return predict_labels


# The baselines of these two are the scikit-learn functions that the `kmedoids` package's estimator calls.
PAM_PREDICT = make_benchmark(
    "PAM.predict",
    lambda X, case: fit_medoids(gpuclust.PAM, X, case).predict,
    lambda X, case: prepare_argmin(sample_centers(X, case), case),
)
CLARANS_TRANSFORM = make_benchmark(
    "CLARANS.transform",
    lambda X, case: fit_medoids(gpuclust.CLARANS, X, case).transform,
    lambda X, case: partial(pairwise_distances, Y=sample_centers(X, case), **get_metric_options(case.metric)),
)
COUNT_NEIGHBORS = make_benchmark(
    "count_neighbors",
    prepare_gpuclust_counts,
    prepare_sklearn_counts,
    Implementation(
        "cKDTree",
        "scipy",
        prepare_kdtree_counts,
        supports=lambda case: is_euclidean(case) and case.n_features < 16,
    ),
)
DBSCAN_PREDICT = make_benchmark(
    "DBSCAN.predict", lambda X, case: fit_dbscan(X, case).predict, prepare_nearest_core
)
