"""Reduce two photos to a palette, with gpuclust and with scikit-learn."""

import time

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans as SklearnKMeans
from sklearn.datasets import load_sample_images

import gpuclust
from gpuclust._backends.dispatch import require_kernels
from gpuclust._io.summary import SummaryField
from gpuclust.cli import _console

# Longer than OpenMP and BLAS threads busy-wait after a fit, which would slow the next one.
_IDLE_SECONDS = 0.3


def load_photo_pixels() -> np.ndarray:
    return np.concatenate([photo.reshape(-1, 3) for photo in load_sample_images().images]).astype(np.float32)


def _time_fit(model: BaseEstimator, X: np.ndarray) -> float:
    time.sleep(_IDLE_SECONDS)
    start_time = time.perf_counter()
    model.fit(X)
    return time.perf_counter() - start_time


def _describe_result(name: str, model: BaseEstimator, X: np.ndarray, seconds: float) -> SummaryField:
    # scikit-learn sums float32 data in float32, so its own inertia_ is not comparable.
    inertia = np.square(X - model.cluster_centers_.astype(np.float64)[model.labels_]).sum()
    text = f"{seconds:.3f} s, inertia {inertia:,.0f}, {model.n_iter_} iterations"
    return SummaryField(
        name, text, {name: {"seconds": seconds, "inertia": inertia, "iterations": model.n_iter_}}
    )


@require_kernels()
def run_demo(n_clusters: int, backend: str | None, seed: int, as_json: bool) -> None:
    X = load_photo_pixels()
    model = gpuclust.KMeans(n_clusters, random_state=seed, backend=backend)
    baseline = SklearnKMeans(n_clusters, random_state=seed)
    _console.print_notice("Warming up both libraries, untimed.")
    with _console.translate_errors():
        # Use all rows, because a smaller input might select another backend or other kernels.
        model.fit(X)
    SklearnKMeans(n_clusters, init="random", n_init=1, max_iter=2, random_state=seed).fit(X)
    _console.print_notice("Timing a default fit of each.")
    seconds, baseline_seconds = _time_fit(model, X), _time_fit(baseline, X)
    job = f"k-means, {n_clusters} colors for the {len(X):,} pixels of scikit-learn's sample photos"
    speedup = baseline_seconds / seconds
    fields = [
        SummaryField("Job", job, {"rows": len(X), "clusters": n_clusters}),
        SummaryField("Backend", model.backend_, {"backend": model.backend_}),
        _describe_result("gpuclust", model, X, seconds),
        _describe_result("scikit-learn", baseline, X, baseline_seconds),
        SummaryField("Speed", f"{speedup:.1f} times scikit-learn's", {"speed_up": speedup}),
    ]
    _console.print_summary(fields, as_json)
