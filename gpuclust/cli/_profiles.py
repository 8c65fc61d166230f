"""The summary's description of each cluster."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._backends.data import Array
from gpuclust._evaluation.description import ClusterDescription, describe_features
from gpuclust._io.summary import SummaryField
from gpuclust.cli._centers import METRICS_WITHOUT_MEANS
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._options import OutputOptions


def check_profile_options(outputs: OutputOptions, model: BaseEstimator) -> None:
    """Reject --profile-plot and --distance-column where the metric gives them no meaning."""
    metric = getattr(model, "metric", "euclidean")
    if outputs.profile_plot and metric == "precomputed":
        raise ValueError("--profile-plot draws columns, which a distance matrix lacks. Omit it.")
    if outputs.distance_column and metric in METRICS_WITHOUT_MEANS and not hasattr(model, "transform"):
        raise ValueError(f"--distance-column needs centers. With --metric {metric}, use pam or clarans.")


def describe_dataset(
    dataset: Dataset,
    local_dataset: Dataset,
    labels: Array,
    local_labels: np.ndarray,
    fitted_model: BaseEstimator | None = None,
) -> ClusterDescription | None:
    """`local_dataset` is `dataset` or a sample of it. The medoids of `fitted_model` replace the means."""
    if dataset.metric == "precomputed":
        return None
    description = describe_features(
        local_dataset.features, local_labels, dataset.weights, dataset.metric == "haversine"
    )
    if local_dataset is not dataset:
        counts = np.asarray(np.bincount(labels + 1))
        description = replace(description, sizes=counts[description.labels + 1], noise_count=int(counts[0]))
    if (medoid_indices := getattr(fitted_model, "medoid_indices_", None)) is not None:
        description = replace(description, centers=dataset.get_input_rows(medoid_indices)[description.labels])
    return description


def format_profiles(
    description: ClusterDescription | None, dataset: Dataset, local_dataset: Dataset
) -> list[SummaryField]:
    if description is None:
        return []
    sample_size = len(local_dataset.X)
    text = f"from a sample of {sample_size:,} rows" if sample_size < len(dataset.X) else ""
    return [
        SummaryField("Profiles" * bool(text), text, {"profiles": _iter_profiles(description)}),
        *(SummaryField(title, line) for title, line in description.format_lines()),
    ]


def _iter_profiles(description: ClusterDescription) -> Iterator[dict[str, object]]:
    """Lazy, since only --json needs every cluster."""
    for index, label in enumerate(description.labels):
        yield {
            "cluster": label,
            "size": description.sizes[index],
            "center": dict(zip(description.columns, description.centers[index].tolist(), strict=True)),
            "distinguishing": [difference._asdict() for difference in description.distinguishing[index]],
        }
