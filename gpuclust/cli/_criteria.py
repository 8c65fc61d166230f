"""The quality criteria of a clustering, at a cost that is small relative to the fit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

import gpuclust
from gpuclust._backends.data import Array
from gpuclust._io.summary import SummaryField
from gpuclust._utils.arrays import is_dask
from gpuclust.cli import _console
from gpuclust.cli._options import MetricOptions, Settings

# The silhouette is quadratic in the rows. A sample of this size estimates it within about 0.01.
SILHOUETTE_SAMPLE_SIZE = 10_000
# With fewer rows per cluster, a sample does not represent the clusters' shapes.
MIN_SAMPLE_ROWS_PER_CLUSTER = 5
CRITERION_TITLES = {
    "silhouette": "silhouette",
    "calinski_harabasz": "Calinski-Harabasz",
    "davies_bouldin": "Davies-Bouldin",
}


@contextmanager
def _ignore_distance_matrix_warning() -> Iterator[None]:
    """The fit has warned already, with the advice that suits its algorithm."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X is symmetric with a zero diagonal")
        yield


@_ignore_distance_matrix_warning()
def compute_criteria(
    X: np.ndarray, labels: np.ndarray, metric_options: MetricOptions, settings: Settings
) -> dict[str, float]:
    """Compute the criteria that apply to the metric, excluding noise. Only the silhouette is sampled."""
    sizes = np.bincount(labels + 1)[1:]
    row_count, cluster_count = sizes.sum(), np.count_nonzero(sizes)
    if not 1 < cluster_count < row_count:
        return {}
    (metric, p), metrics, backend, scores = metric_options, gpuclust.metrics, settings.backend, {}
    if (
        row_count <= SILHOUETTE_SAMPLE_SIZE
        or cluster_count * MIN_SAMPLE_ROWS_PER_CLUSTER < SILHOUETTE_SAMPLE_SIZE
    ):
        scores["silhouette"] = metrics.silhouette_score(
            X,
            labels,
            metric=metric,
            p=p,
            sample_size=SILHOUETTE_SAMPLE_SIZE,
            random_state=settings.seed,
            backend=backend,
        )
    if metric in ("euclidean", "sqeuclidean"):
        scores["calinski_harabasz"] = metrics.calinski_harabasz_score(X, labels, backend=backend)
        if cluster_count <= SILHOUETTE_SAMPLE_SIZE:  # it compares every pair of clusters
            scores["davies_bouldin"] = metrics.davies_bouldin_score(X, labels, backend=backend)
    return scores


def describe_criteria(
    X: Array,
    labels: Array,
    local_X: np.ndarray,
    local_labels: np.ndarray,
    metric_options: MetricOptions,
    settings: Settings,
) -> list[SummaryField]:
    """`local_X` and `local_labels` are `X` and `labels`, or a sample of them if those are Dask arrays."""
    if is_dask(X):
        settings = replace(settings, backend="cpu")  # the GPUs belong to the workers
    local_count = int((local_labels >= 0).sum())
    with _console.translate_errors(), _console.show_spinner("Computing the criteria"):
        scores = compute_criteria(local_X, local_labels, metric_options, settings)
        is_local_sample = len(local_X) < len(X)
        if is_local_sample and "calinski_harabasz" in scores:  # it grows with the number of rows
            from gpuclust.cli._dask import compute_calinski_harabasz

            scores["calinski_harabasz"] = compute_calinski_harabasz(X, labels)
    if not scores:
        return [
            SummaryField(
                "Criteria", "none: they need two clusters or more, of several rows each", {"criteria": {}}
            )
        ]
    sample_sizes = {"silhouette": local_count, "davies_bouldin": local_count} if is_local_sample else {}
    if local_count > SILHOUETTE_SAMPLE_SIZE:
        sample_sizes["silhouette"] = SILHOUETTE_SAMPLE_SIZE
    text = ", ".join(
        f"{CRITERION_TITLES[name]} {format_score(value)}"
        + (f" (on a sample of {sample_sizes[name]:,} rows)" if name in sample_sizes else "")
        for name, value in scores.items()
    )
    text += "; all without noise" if local_count < len(local_labels) else ""
    return [
        SummaryField(
            "Criteria", text, {"criteria": scores, "criteria_sample": sample_sizes.get("silhouette")}
        )
    ]


def format_score(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 100 else f"{value:,.0f}" if abs(value) < 1e9 else f"{value:.3g}"
