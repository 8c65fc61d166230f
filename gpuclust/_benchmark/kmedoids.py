"""PAM. Each implementation takes a seed and returns the row indices of the medoids."""

from functools import partial
from importlib.util import find_spec

import numpy as np
from sklearn.metrics import pairwise_distances

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._benchmark.checks import compute_expected_distances, get_metric_options
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.hardware import N_THREADS, to_host
from gpuclust._benchmark.harness import ALL_DEVICES, Benchmark, BenchmarkRun, Case, Implementation, is_float32
from gpuclust._benchmark.results import GPUCLUST

N_CHECKED_ROWS = 40


def run_gpuclust(X: Array, case: Case, seed: int = 0) -> Array:
    model = gpuclust.PAM(case.k, **get_metric_options(case.metric), random_state=seed, backend=case.device)
    return model.fit(X).medoid_indices_


def _compute_matrix(X: Array, case: Case) -> Array:
    """Compute the distance matrix with the fastest installed baseline for the case."""
    if case.metric in ("euclidean", "manhattan") and is_float32(case) and find_spec("faiss"):
        import faiss

        if case.metric == "manhattan":
            return faiss.pairwise_distances(X, X, faiss.METRIC_L1)
        squares = faiss.pairwise_distances(X, X)
        return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)
    return pairwise_distances(X, **get_metric_options(case.metric))


def run_fasterpam(X: Array, case: Case, seed: int = 0, n_threads: int = N_THREADS) -> Array:
    import kmedoids

    return kmedoids.fasterpam(_compute_matrix(X, case), case.k, random_state=seed, n_cpu=n_threads).medoids


def compute_best_swap_gain(X: Array, medoids: Array, metric: str) -> float:
    """Return the largest relative cost reduction from swapping a medoid with a sampled row."""
    distances = compute_expected_distances(X, X[medoids], metric)
    labels, (nearest, second_nearest) = distances.argmin(axis=1), np.sort(distances)[:, :2].T
    candidates = np.random.default_rng(0).choice(len(X), N_CHECKED_ROWS)
    deltas = np.minimum(compute_expected_distances(X[candidates], X, metric), second_nearest) - nearest
    cost_changes = (
        delta.clip(max=0).sum() + np.bincount(labels, delta.clip(min=0), len(medoids)).min()
        for delta in deltas
    )
    return -min(cost_changes) / nearest.sum()


def measure_pam(run: BenchmarkRun[Array]) -> None:
    X = run.case.load_input()
    gain = compute_best_swap_gain(X, to_host(run.time_implementation(X)), run.case.metric)
    assert gain < (1e-4 if run.is_baseline else 1e-9), f"a swap reduces the cost by a fraction of {gain:.2g}"


BENCHMARK = Benchmark(
    "PAM",
    measure_pam,
    [
        Implementation(GPUCLUST, "gpuclust", run_gpuclust, ALL_DEVICES),
        Implementation(
            "kmedoids",
            "kmedoids",
            run_fasterpam,
            note="is `fasterpam` plus its distance matrix, from faiss if possible",
        ),
        Implementation(
            "kmedoids, one thread",
            "kmedoids",
            partial(run_fasterpam, n_threads=1),
            supports=lambda case: case.n_rows <= 5000,
        ),
    ],
    [Case(make_blobs, 6000, 8, k=20)],
)
