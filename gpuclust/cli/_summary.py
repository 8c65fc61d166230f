"""The summary fields that all algorithms share."""

from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._backends.data import Array
from gpuclust._evaluation.description import format_row_count
from gpuclust._io.summary import MAX_LISTED_ITEMS, SummaryField, format_list
from gpuclust._utils.arrays import get_float_dtype
from gpuclust._utils.sparse import is_sparse
from gpuclust.cli._dataset import Dataset, accepts_option
from gpuclust.cli._features import TEXT
from gpuclust.cli._options import Settings
from gpuclust.cli._preprocessing import find_scaler

# A column whose standard deviation is this many times another's dominates it in every distance.
_MAX_STD_RATIO = 30
_STD_SAMPLE_SIZE = 2000
_ONE_HOT_STD = 0.5  # its maximum
# Standardizing would change the angles between embeddings, and does not apply to the other metrics.
_METRICS_WITHOUT_SCALING_HINT = "cosine", "correlation", "hamming", "haversine", "gower", "precomputed"


def describe_input(
    dataset: Dataset, settings: Settings | None, is_scale_sensitive: bool = True
) -> list[SummaryField]:
    """`settings` is None for `predict`, which takes its preprocessing from the model."""
    table, features, path = dataset.table, dataset.features, str(dataset.inputs.path)
    skipped_numbers = table.skipped_indices + 1
    exclusions = format_list([f"{name} ({reason})" for name, reason in table.exclusions.items()]) or "none"
    return [
        SummaryField(
            "Input",
            ", ".join(
                [path, *table.notes, f"{len(dataset.X):,} rows", get_float_dtype(features.values).name]
            ),
            {"input": path, "rows": len(dataset.X)},
        ),
        SummaryField(
            "Skipped" * bool(len(skipped_numbers)),
            f"{len(skipped_numbers):,} (data rows {_format_row_numbers(skipped_numbers)})",
            {"skipped": len(skipped_numbers)},
        ),
        SummaryField("Columns used", format_list(features.names), {"columns": features.names}),
        SummaryField("Left out", exclusions, {"left_out": table.exclusions}),
        *([_describe_categories(dataset, settings)] if settings else []),
        _describe_missing_values(dataset),
        _describe_scaling(dataset, is_scale_sensitive and settings is not None),
    ]


def _format_row_numbers(numbers: np.ndarray) -> str:
    return format_list([str(number) for number in numbers[:5]]) + " and more" * (len(numbers) > 5)


def _describe_categories(dataset: Dataset, settings: Settings) -> SummaryField:
    features = dataset.features
    categories = {features.names[index]: items for index, items in features.categories.items()}
    text = format_list([f"{name} ({len(items):,} values)" for name, items in categories.items()])
    if (
        not text
        and TEXT in dataset.table.exclusions.values()
        and accepts_option("categorical", settings, dataset.metric)
    ):
        text = "none; to cluster on a text column, name it in --categorical"
    json_values = {"categories": categories, "encoded_columns": dataset.get_encoded_names()}
    return SummaryField("Categorical" * bool(text), text, json_values if categories else {})


def _describe_missing_values(dataset: Dataset) -> SummaryField:
    values = dataset.features.values
    if not isinstance(values, np.ndarray) or not np.isnan(values.min()):
        return SummaryField("", "")
    missing_mask = np.isnan(values)
    counts = {
        name: count
        for name, count in zip(dataset.features.names, missing_mask.sum(axis=0), strict=True)
        if count
    }
    action = "ignored by the distance" if dataset.metric == "gower" else "imputed"
    text = f"{action} in {format_row_count(int(missing_mask.any(axis=1).sum()))}: "
    text += format_list([f"{name} ({count:,})" for name, count in counts.items()])
    empty_numbers = dataset.table.to_row_numbers(np.flatnonzero(missing_mask.all(axis=1)))
    if len(empty_numbers):  # such as a footnote
        text += f"; no value supports the label of data rows {_format_row_numbers(empty_numbers)}"
    return SummaryField("Missing", text, {"missing": counts, "rows_without_values": len(empty_numbers)})


def _describe_scaling(dataset: Dataset, is_scale_sensitive: bool) -> SummaryField:
    standardized = find_scaler(dataset.steps) is not None
    text = "standardized, and so are the distances below" if standardized else ""
    is_scale_sensitive = is_scale_sensitive and not is_sparse(dataset.X)  # it cannot be standardized
    if is_scale_sensitive and not standardized and dataset.metric not in _METRICS_WITHOUT_SCALING_HINT:
        with np.errstate(all="ignore"):
            stds = np.asarray(dataset.X[:: -(-len(dataset.X) // _STD_SAMPLE_SIZE)]).std(
                axis=0, dtype=np.float64
            )
        # --standardize leaves one-hot columns as they are, so a rare category is no reason for it.
        numeric_count = len(dataset.features.get_numeric_indices())
        stds[numeric_count:] = _ONE_HOT_STD
        max_index, min_index = stds.argmax(), np.where(stds > 0, stds, np.inf).argmin()
        if stds[max_index] > _MAX_STD_RATIO * stds[min_index]:
            names = dataset.get_encoded_names()
            text = f"none, so {names[max_index]} outweighs {names[min_index]}; see --standardize"
    return SummaryField("Scaling" * bool(text), text, {"standardized": standardized})


def describe_sizes(labels: Array, n_clusters: int = 0) -> list[SummaryField]:
    counts = np.asarray(np.bincount(labels + 1, minlength=max(n_clusters + 1, int(labels.max()) + 2)))
    noise_count, sizes = int(counts[0]), counts[1:]
    if len(sizes) > MAX_LISTED_ITEMS:
        text = f"{len(sizes):,} clusters of {sizes.min()} to {sizes.max()} rows, median {np.median(sizes):g}"
    else:
        text = ", ".join(f"{cluster}: {size}" for cluster, size in enumerate(sizes)) or "no clusters"
    return [
        SummaryField("Cluster sizes", text, {"clusters": int(np.count_nonzero(sizes)), "sizes": sizes}),
        SummaryField(
            "Noise" * bool(noise_count),
            f"{noise_count:,} ({noise_count / len(labels):.1%}), labeled -1",
            {"noise": noise_count},
        ),
    ]


def describe_time(seconds: float, fit_seconds: float | None = None) -> SummaryField:
    if fit_seconds is None:
        return SummaryField("Time", f"{seconds:.2f} s in all", {"seconds": seconds})
    text = f"{fit_seconds:.2f} s to fit, {seconds:.2f} s in all"
    return SummaryField("Time", text, {"fit_seconds": fit_seconds, "seconds": seconds})


def describe_plot(path: Path) -> SummaryField:
    return SummaryField("Plot", str(path), {"plot": str(path)})


def count_clusters(model: BaseEstimator) -> int:
    """Return the number of non-negative labels that `model` can assign, including unused ones."""
    if (centers := getattr(model, "cluster_centers_", None)) is not None:
        return len(centers)
    labels = model.subcluster_labels_ if hasattr(model, "subcluster_labels_") else model.labels_
    return int(labels.max()) + 1
