"""The steps of every algorithm's subcommand: validate, read, fit, write and summarize."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

import gpuclust
from gpuclust._io.options import InputOptions, OptionValue
from gpuclust._io.summary import FitInput, SummaryField
from gpuclust._io.table import Table
from gpuclust._registry import ALGORITHMS_BY_CLASS_NAME, Algorithm
from gpuclust.cli import _centers, _console, _dataset, _profiles, _summary
from gpuclust.cli._center_files import read_centers
from gpuclust.cli._criteria import describe_criteria
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._features import ColumnRoles, fetch_row_names
from gpuclust.cli._novelty import compute_quantiles
from gpuclust.cli._options import FitSettings, OutputOptions
from gpuclust.cli._outputs import check_outputs, check_table_size, write_outputs
from gpuclust.cli._preprocessing import attach_steps
from gpuclust.cli._tree_steps import describe_steps


def run_fit(
    model: BaseEstimator, inputs: InputOptions, settings: FitSettings, outputs: OutputOptions
) -> None:
    algorithm = ALGORITHMS_BY_CLASS_NAME[type(model).__name__]
    check_outputs(outputs, inputs, use_dask=bool(settings.scheduler))
    _profiles.check_profile_options(outputs, model)
    if settings.scheduler:
        _check_dask_support(algorithm, model)
    _dataset.check_takes_weights(algorithm.name, model, settings)
    with _dataset.connect_if_requested(settings.scheduler):
        fields, table_rows = _fit_and_write(algorithm, model, inputs, settings, outputs)
        _console.print_summary(fields, settings.json, table_rows)


def _check_dask_support(algorithm: Algorithm, model: BaseEstimator) -> None:
    if algorithm.dask_alternative:
        raise ValueError(
            f"{algorithm.name} compares all pairs of rows and does not support --scheduler. "
            f"Use {algorithm.dask_alternative}."
        )
    if getattr(model, "eps", None) == "auto":
        raise ValueError("--scheduler needs a number for --eps. kdist on a region of the data suggests one.")


def _fit_and_write(
    algorithm: Algorithm,
    model: BaseEstimator,
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
) -> tuple[list[SummaryField], list[list[str]]]:
    """Return the summary, and the rows of the table below it."""
    start_time = time.perf_counter()
    if algorithm.is_scale_invariant and settings.standardize:
        _console.print_notice(f"{algorithm.class_name} is scale-invariant, so --standardize is ignored.")
        settings = replace(settings, standardize=False)
    metric, p = getattr(model, "metric", "euclidean"), getattr(model, "p", None)
    roles = ColumnRoles(name=getattr(outputs, "name_column", None))
    dataset = _dataset.load_dataset(inputs, settings, metric, p, roles)
    check_table_size(outputs, dataset.table)
    if isinstance(getattr(model, "init", None), Path):
        _load_initial_centers(model, dataset)
    fit_seconds = _fit_model(model, dataset, settings)
    local_dataset, local_labels = dataset.get_local_rows(model.labels_, settings.seed)
    if outputs.save_model or outputs.distance_column:
        model.input_summary_ = _summarize_input(local_dataset, local_labels, model)
    distances = None
    if outputs.distance_column:
        distances = _centers.compute_distances_to_centers(dataset, model.labels_, model, settings.backend)
    description = _profiles.describe_dataset(dataset, local_dataset, model.labels_, local_labels, model)
    get_row_names = partial(_get_row_names, dataset, roles.name)
    output_fields = write_outputs(
        outputs,
        dataset,
        model.labels_,
        distances,
        description,
        save_model=partial(_save_model, model, dataset),
        draw_plot=lambda plots, path: plots.draw_model(
            path, local_dataset, local_labels, model, get_row_names
        ),
        centers=getattr(model, "cluster_centers_", None),
    )
    criteria = describe_criteria(
        dataset.X, model.labels_, local_dataset.X, local_labels, (metric, p), settings
    )
    fit_input = FitInput(dataset.table, dataset.to_input_units, dataset.get_input_rows)
    fields = [
        SummaryField("", "", {"algorithm": algorithm.class_name, "metric": metric, "seed": settings.seed}),
        *_summary.describe_input(dataset, settings, is_scale_sensitive=not algorithm.is_scale_invariant),
        *_summary.describe_sizes(model.labels_, _summary.count_clusters(model)),
        *_profiles.format_profiles(description, dataset, local_dataset),
        *algorithm.import_module("summary").describe_fit(model, fit_input),
        *criteria,
        SummaryField("Backend", model.backend_, {"backend": model.backend_}),
        _summary.describe_time(time.perf_counter() - start_time, fit_seconds),
        *output_fields,
    ]
    if not getattr(outputs, "steps", False):
        return fields, []
    steps, table_rows = describe_steps(
        model.linkage_matrix_, get_row_names()[1], metric, algorithm.name == "diana"
    )
    return [*fields, steps], table_rows


def _load_initial_centers(model: BaseEstimator, dataset: Dataset) -> None:
    """Replace the path in `model.init` by its centers. They set `n_clusters`, unless -k did."""
    centers = read_centers(model.init, dataset)
    if model.n_clusters not in (None, len(centers)):
        raise ValueError(
            f"-k is {model.n_clusters}, but --init {model.init} has {len(centers)} centers. Omit -k."
        )
    model.set_params(init=centers, n_clusters=len(centers))


def _fit_model(model: BaseEstimator, dataset: Dataset, settings: FitSettings) -> float:
    """Return the seconds that the fit took."""
    _dataset.check_cluster_count("-k", getattr(model, "n_clusters", None), dataset)
    parameters = {} if dataset.weights is None else {"sample_weight": dataset.weights}
    with _console.translate_errors(dataset.table):
        start_time = time.perf_counter()
        _dataset.apply_settings(model, settings, _console.is_stderr_terminal()).fit(dataset.X, **parameters)
        seconds = time.perf_counter() - start_time
        if hasattr(model, "clusters_"):
            _set_rule_column_names(model, dataset.get_encoded_names())
        model.labels_ = _dataset.persist_labels(model.labels_)
    model.set_params(verbose=0)
    return seconds


def _summarize_input(dataset: Dataset, labels: np.ndarray, model: BaseEstimator) -> dict[str, np.ndarray]:
    """The `input_summary_` of `model`, with which `predict` checks and measures new rows."""
    summary = {} if dataset.metric == "precomputed" else {"quantiles": compute_quantiles(dataset.features)}
    if not hasattr(model, "cluster_centers_") and dataset.metric not in _centers.METRICS_WITHOUT_MEANS:
        summary["centers"] = _centers.compute_cluster_means(dataset, labels, _summary.count_clusters(model))
    return summary


def _save_model(model: BaseEstimator, dataset: Dataset, path: Path) -> None:
    model.read_options_ = record_read_options(dataset.inputs, dataset.table)
    gpuclust.save(attach_steps(dataset.steps, model, dataset.features.names), path)


def _get_row_names(dataset: Dataset, name_column: str | None) -> tuple[str, list]:
    """Return a title, and the name of each fitted row. The header of a distance matrix names its rows."""
    if name_column is not None:
        return name_column, fetch_row_names(dataset.table, name_column)
    if dataset.metric == "precomputed" and dataset.table.header is not None:
        return "row", dataset.features.names
    return "data row from 1", dataset.table.to_row_numbers(np.arange(len(dataset.X))).tolist()


def record_read_options(inputs: InputOptions, table: Table) -> dict[str, OptionValue]:
    """The `read_options_` of a model that was fitted to `table`."""
    options = inputs.get_parsing_options() | {"decimal_mark": table.decimal_mark}
    if table.header is None:
        options |= {"column_count": len(table.names), "has_chosen_columns": bool(inputs.columns)}
    return {name: value for name, value in options.items() if value is not None}


def _set_rule_column_names(model: BaseEstimator, names: list[str]) -> None:
    """Put the file's column names in CLIQUE's rules. The model was fitted to an array, which has none."""
    if model.clusters_:
        table = model.clusters_[0].table._replace(names=tuple(names))
        model.clusters_ = [cluster._replace(table=table) for cluster in model.clusters_]
