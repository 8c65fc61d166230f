"""`gpuclust compare`: run every algorithm on the input and tabulate the results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from gpuclust._io.options import InputOptions
from gpuclust._io.summary import SummaryField, describe_eps
from gpuclust.cli import _console, _dataset, _summary
from gpuclust.cli._criteria import SILHOUETTE_SAMPLE_SIZE, compute_criteria, format_score
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._features import ColumnRoles, encode_categories, fetch_cells
from gpuclust.cli._measurement import TimeLimitError, measure_fit
from gpuclust.cli._options import MetricOptions, OutputOptions, Settings
from gpuclust.cli._outputs import check_outputs

DEFAULT_CLUSTER_COUNT = 8
_HEADER = "Algorithm", "Time", "Peak memory", "Clusters", "Noise"
_CRITERION_TITLES = {"silhouette": "Silhouette", "davies_bouldin": "Davies-Bouldin"}
_TRUTH_TITLES = {"adjusted_rand": "ARI", "normalized_mutual_information": "NMI"}


def run_comparison(
    make_models: Callable[[int], dict[str, BaseEstimator | str]],
    cluster_count: int | None,
    truth_column: str | None,
    inputs: InputOptions,
    settings: Settings,
    metric_options: MetricOptions,
    time_limit: float,
    plot_path: Path | None,
) -> None:
    """`make_models` takes the number of clusters."""
    check_outputs(OutputOptions(plot=plot_path), inputs)
    dataset = _dataset.load_dataset(inputs, settings, *metric_options, ColumnRoles(truth=truth_column))
    truth = None if truth_column is None else _read_classes(dataset, truth_column)
    cluster_count = cluster_count or (DEFAULT_CLUSTER_COUNT if truth is None else int(truth.max()) + 1)
    results, labels = [], {}
    for name, model in make_models(cluster_count).items():
        try:
            with _console.show_spinner(f"Running {name}"), _console.translate_errors(dataset.table):
                result, labels[name] = _evaluate_model(model, dataset, settings, metric_options, time_limit)
            result |= {} if truth is None else _score_against_truth(truth, labels[name])
        except (TimeLimitError, *_console.USER_ERRORS) as error:
            result = {"skipped": str(error)}
        results.append({"algorithm": name} | result)
    if not labels:
        raise ValueError(
            "no algorithm ran. "
            + " ".join(f"{result['algorithm']}: {result['skipped']}" for result in results)
        )
    explanation = "high silhouette and low Davies-Bouldin are good; both favor convex clusters and omit noise"
    explanation += (
        f" (silhouette of {SILHOUETTE_SAMPLE_SIZE:,} sampled rows)"
        if len(dataset.X) > SILHOUETTE_SAMPLE_SIZE
        else ""
    )
    fields = [
        *_summary.describe_input(dataset, settings),
        SummaryField("Quality", explanation, {"results": results}),
    ]
    titles = _CRITERION_TITLES
    if truth is not None:
        fields.append(_describe_truth(truth, truth_column))
        titles = _CRITERION_TITLES | _TRUTH_TITLES
    if plot_path:
        from gpuclust.cli._plots import draw_comparison

        draw_comparison(
            plot_path, dataset, labels if truth is None else {f"truth: {truth_column}": truth} | labels
        )
        fields.append(_summary.describe_plot(plot_path))
    table_rows = [
        [*_HEADER, *titles.values(), "Remark"],
        *(_format_row(result, list(titles)) for result in results),
    ]
    _console.print_summary(fields, settings.json, table_rows)


def _read_classes(dataset: Dataset, name: str) -> np.ndarray:
    """Return the index of each row's class, or -1 if its cell is empty."""
    codes, classes = encode_categories(fetch_cells(dataset.table, [name])[name], [])
    if not classes:
        raise ValueError(f"--truth column {name!r} has no values.")
    return np.nan_to_num(codes, nan=-1).astype(np.int64)


def _score_against_truth(truth: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Rows without a class are omitted. Noise counts as one more cluster, as in scikit-learn's examples."""
    truth, labels = truth[truth >= 0], labels[truth >= 0]
    return {
        "adjusted_rand": adjusted_rand_score(truth, labels),
        "normalized_mutual_information": normalized_mutual_info_score(truth, labels),
    }


def _describe_truth(truth: np.ndarray, name: str | None) -> SummaryField:
    class_count, row_count = int(truth.max()) + 1, int((truth >= 0).sum())
    text = (
        f"{name}, {class_count:,} classes in {row_count:,} rows; the adjusted Rand index (ARI) and "
        "normalized mutual information (NMI) are 1 for a perfect match, and count noise as a cluster"
    )
    return SummaryField("Truth", text, {"truth": name, "classes": class_count})


def _evaluate_model(
    model: BaseEstimator,
    dataset: Dataset,
    settings: Settings,
    metric_options: MetricOptions,
    time_limit: float,
) -> tuple[dict, np.ndarray]:
    if isinstance(model, str):
        raise ValueError(model)
    _dataset.check_cluster_count("-k", getattr(model, "n_clusters", None), dataset)
    _dataset.check_takes_weights("it", model, settings)
    _dataset.apply_settings(model, settings)
    fitted, seconds, peak_bytes = measure_fit(model, dataset.X, time_limit, dataset.weights)
    labels = fitted.labels_
    result = {"seconds": seconds, "peak_bytes": peak_bytes, "backend": fitted.backend_}
    result |= {
        "clusters": int(np.count_nonzero(np.bincount(labels + 1)[1:])),
        "noise": float((labels < 0).mean()),
    }
    if hasattr(fitted, "eps_"):
        eps = describe_eps("", fitted.eps_, fitted.metric, "")
        result |= {**eps.json_values, "options": f"--eps {eps.text}"}
    return result | compute_criteria(dataset.X, labels, metric_options, settings), labels


def _format_row(result: dict[str, Any], score_names: list[str]) -> list[str]:
    if "skipped" in result:
        return [
            result["algorithm"],
            *[""] * (len(_HEADER) + len(score_names) - 1),
            f"skipped: {result['skipped']}",
        ]
    return [
        result["algorithm"],
        f"{result['seconds']:.3f} s",
        f"{result['peak_bytes'] / 1e6:,.1f} MB",
        f"{result['clusters']:,}",
        f"{result['noise']:.1%}",
        *(format_score(result[name]) if name in result else "-" for name in score_names),
        ", ".join(filter(None, [result["backend"], result.get("options")])),
    ]
