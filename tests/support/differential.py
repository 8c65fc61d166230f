"""Seeded jobs on adversarial rows, each run by a compiled backend and by the reference.

``NUMBA_BOUNDSCHECK=1 python -m tests.support.differential FIRST LAST`` runs a range of seeds on the CPU.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuclust
from tests.cluster.agnes.naive import verify_linkage
from tests.conftest import CPU_PATHS
from tests.support.datasets import DATASET_KINDS, assert_distances, compute_exact_matrix, make_dataset

METRICS = ["euclidean"] * 6 + [
    "sqeuclidean",
    "manhattan",
    "chebyshev",
    "cosine",
    "correlation",
    "hamming",
    "haversine",
    "minkowski",
]
# Their math libraries may differ in the last bits, so that a tie can fall either way.
INEXACT = "minkowski", "haversine"
LINKAGES = "single", "complete", "average", "weighted", "ward", "centroid", "median"


class RandomCase(NamedTuple):
    rng: np.random.Generator
    X: np.ndarray
    metric: dict  # and p
    k: int
    weights: np.ndarray | None
    backend: str

    @property
    def is_exact(self):
        return self.metric["metric"] not in INEXACT

    def run_both(self, call):
        return call(self.backend), call("reference")

    def fit_both(self, cls, *args, weighted=True, **options):
        extra = {"sample_weight": self.weights} if weighted else {}
        return self.run_both(lambda backend: cls(*args, backend=backend, **options).fit(self.X, **extra))

    def compute_matrix(self):
        return compute_exact_matrix(self.X, **self.metric)

    def draw_radius(self):
        """Draw one of the pairwise distances, so that ties with the radius occur."""
        return self.rng.choice(np.sort(self.compute_matrix())[:, :12].ravel()) * (
            1 if self.is_exact else 1 + 1e-9
        )


def assert_same_attributes(models, *names):
    for name in names:
        assert_array_equal(*(getattr(model, name) for model in models), err_msg=name, strict=True)


def check_distances(case):
    others = case.X[: case.k] if case.k % 2 else None
    actual = gpuclust.pairwise_distances(case.X, others, backend=case.backend, **case.metric)
    assert_distances(actual, case.compute_matrix()[:, : actual.shape[1]], case.metric["metric"])


def check_nearest(case):
    rows = case.rng.integers(len(case.X), size=case.k)
    labels, actual = gpuclust.nearest_centers(case.X, case.X[rows], backend=case.backend, **case.metric)
    expected = case.compute_matrix()[:, rows]
    assert_distances(actual, expected.min(axis=1), case.metric["metric"])
    assert not case.is_exact or (labels == expected.argmin(axis=1)).all()


def check_neighbors(case):
    D, eps, options = case.compute_matrix(), case.draw_radius(), case.metric | {"backend": case.backend}
    assert_array_equal(gpuclust.count_neighbors(case.X, eps, **options), (eps >= D).sum(axis=1))
    actual = gpuclust.k_distances(case.X, case.k, **options)
    assert_allclose(actual, np.sort(D)[:, case.k - 1], rtol=0 if case.is_exact else 1e-12)
    rows = case.rng.integers(len(case.X), size=case.k + 40) if case.k % 2 else slice(None)
    others = case.X[rows] if case.k % 2 else None
    indices, actual = gpuclust.nearest_neighbors(case.X, case.k, others, **options)
    assert_allclose(actual, np.sort(D[:, rows])[:, : case.k], rtol=0 if case.is_exact else 1e-12)
    assert not case.is_exact or (indices == D[:, rows].argsort(kind="stable")[:, : case.k]).all()


def check_dbscan(case):
    models = case.fit_both(gpuclust.DBSCAN, case.draw_radius(), min_samples=1 + case.k % 7, **case.metric)
    assert_same_attributes(models, "labels_", "core_sample_indices_")
    assert_array_equal(*(model.predict(case.X[::-2]) for model in models))


def check_hdbscan(case):
    total_weight = len(case.X) if case.weights is None else case.weights.sum()
    if len(case.X) == 1:
        return
    options = case.metric | {
        "min_samples": min(case.k, int(total_weight)),
        "alpha": float(case.rng.choice([1, 1, 0.7, 1.4])),
        "cluster_selection_method": str(case.rng.choice(["eom", "leaf"])),
        "allow_single_cluster": bool(case.k % 2),
    }
    models = case.fit_both(gpuclust.HDBSCAN, 2 + case.k % 5, **options)
    if case.is_exact:
        assert_same_attributes(models, "labels_", "probabilities_", "outlier_scores_", "linkage_matrix_")
        assert_array_equal(*(model.predict(case.X[::-2]) for model in models))
    else:
        assert_allclose(*(model.linkage_matrix_[:, 2] for model in models), rtol=1e-12)


def check_kmeans(case):
    metric = "cosine" if case.metric["metric"] == "cosine" else "euclidean"
    init = case.rng.choice(["k-means++", "random"])
    models = case.fit_both(
        gpuclust.KMeans, case.k, metric=metric, init=str(init), n_init=1, max_iter=8, random_state=0
    )
    assert_same_attributes(models, "labels_", "cluster_centers_", "n_iter_")


def check_medoids(case):
    cls, options = [
        (gpuclust.PAM, {}),
        (gpuclust.PAM, {"method": "pam"}),
        (gpuclust.CLARANS, {"numlocal": 1, "maxneighbor": 30}),
    ][case.rng.integers(3)]
    models = case.fit_both(cls, case.k, random_state=0, **options, **case.metric)
    if case.is_exact:
        assert_same_attributes(models, "medoid_indices_", "labels_")
        assert_allclose(*(model.inertia_ for model in models), rtol=1e-12)
    else:
        assert_allclose(models[0].inertia_, -models[0].score(case.X, sample_weight=case.weights), rtol=1e-5)


def check_agnes(case):
    """Sums can tie but for rounding, so the tree is verified where it is not the reference's."""
    linkage = str(case.rng.choice(LINKAGES[: None if case.metric["metric"] == "euclidean" else 4]))
    weights = None if case.weights is None else case.weights + 0.5
    models = case._replace(weights=weights).fit_both(gpuclust.AGNES, case.k, linkage=linkage, **case.metric)
    actual, expected = (model.linkage_matrix_ for model in models)
    assert models[0].labels_.max() == case.k - 1
    if not np.allclose(actual, expected, rtol=1e-12, atol=0):
        assert linkage != "single" or not case.is_exact
        floor = 1e-12 * (case.metric["metric"] in ("cosine", "correlation"))
        verify_linkage(actual, linkage, case.compute_matrix(), case.X, weights, floor)


def check_diana(case):
    options = {"split": str(case.rng.choice(["average", "nearest"])), "compute_full_tree": True}
    models = case.fit_both(gpuclust.DIANA, case.k, weighted=False, **options, **case.metric)
    assert_allclose(models[0].distances_.max(initial=0), case.compute_matrix().max(), rtol=1e-12)
    if case.is_exact:
        assert_same_attributes(models, "labels_", "linkage_matrix_")


def check_birch(case):
    threshold = case._replace(metric={"metric": "euclidean"}).draw_radius() / 2
    limits = {"branching_factor": 2 + case.k % 9, "max_subclusters": int(case.rng.choice([case.k, 1000]))}
    models = case.fit_both(gpuclust.BIRCH, weighted=False, threshold=threshold, n_clusters=None, **limits)
    assert_same_attributes(models, "labels_", "subcluster_centers_", "subcluster_counts_", "threshold_")


def check_clique(case):
    intervals, density = 1 + case.k % 11, case.rng.uniform(0.02, 0.4)
    for actual, expected in zip(
        *case.run_both(lambda name: gpuclust.grid_histogram(case.X, intervals, backend=name)), strict=True
    ):
        assert_array_equal(actual, expected)
    models = case._replace(X=case.X[:, :5]).fit_both(gpuclust.CLIQUE, intervals, density, weighted=False)
    assert_same_attributes(models, "labels_")
    assert_array_equal(*([cluster.rule for cluster in model.clusters_] for model in models))


def check_silhouette(case):
    if len(case.X) > 2:
        labels = case.rng.permutation(len(case.X)) % np.clip(case.k, 2, len(case.X) - 1)
        actual = case.run_both(
            lambda name: gpuclust.metrics.silhouette_samples(case.X, labels, backend=name, **case.metric)
        )
        D, tolerance = case.compute_matrix(), 1e-4 if case.X.dtype == np.float32 else 1e-9
        if case.metric["metric"] in ("cosine", "correlation"):  # the exact distance's own error is absolute
            others = np.where(
                labels[:, None] == np.unique(labels),
                np.inf,
                D @ np.eye(labels.max() + 1)[labels] / np.bincount(labels),
            )
            tolerance += 1e-13 / np.maximum(others.min(axis=1), 1e-300)
        assert (abs(actual[0] - actual[1]) <= tolerance).all()


JOBS = (
    check_distances,
    check_nearest,
    check_neighbors,
    check_dbscan,
    check_kmeans,
    check_medoids,
    check_agnes,
    check_diana,
    check_birch,
    check_clique,
    check_silhouette,
    check_hdbscan,
)


def check_random_case(
    seed, backend="cpu", metrics=METRICS, dtypes=("float32", "float64"), max_shape=(140, 40)
):
    """`max_shape` bounds the rows and the columns."""
    rng, job = np.random.default_rng(seed), JOBS[seed % len(JOBS)]
    metric, kind, dtype, path = (
        str(rng.choice(list(options))) for options in (metrics, DATASET_KINDS, dtypes, CPU_PATHS)
    )
    count, width = (int(rng.choice([1, 2, 3, *rng.integers(1, limit, 9)])) for limit in max_shape)
    X = make_dataset(kind, count, max(width, 1 + (metric == "correlation")), dtype, metric, seed)
    k = int(rng.choice([1, count, *rng.integers(1, count + 1, 2), *rng.integers(1, min(count, 8) + 1, 3)]))
    weights = np.append(1, rng.integers(4, size=count - 1) / 3) if rng.random() < 0.3 else None
    p = float(rng.choice([1.5, 3])) if metric == "minkowski" else None
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        for message in ("X is symmetric", "Number of distinct clusters"):
            warnings.filterwarnings("ignore", message)
        for name, value in CPU_PATHS[path].items():
            patch.setattr(f"gpuclust.{name}", value)
        try:
            job(RandomCase(rng, X, {"metric": metric, "p": p}, k, weights, backend))
        except Exception as error:
            error.add_note(f"Seed {seed}: {job.__name__}, {kind} {X.shape} {dtype}, {metric}, k={k}, {path}")
            raise


if __name__ == "__main__":
    seeds, n_failures = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            check_random_case(seed)
        except Exception as error:
            n_failures += 1
            print(error.__notes__[-1], f"{error!r:.300}", sep="\n  ", flush=True)
    print(f"{n_failures} failures in {len(seeds)} cases")
    sys.exit(bool(n_failures))
