"""`gpuclust predict`: read the input as the model's training file was read, and label it."""

import re
import shlex
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gpuclust
from gpuclust._evaluation.features import Features
from gpuclust._io.columns import Columns, ColumnSelection, describe_unknown_column, select_columns
from gpuclust._io.notation import NotationError, is_number
from gpuclust._io.options import InputOptions, format_arguments
from gpuclust._io.paths import get_applicable_options, list_input_files
from gpuclust._io.read import read_first_lines
from gpuclust._io.summary import SummaryField, format_list
from gpuclust._io.table import Table
from gpuclust.cli import _console, _dataset, _profiles, _summary
from gpuclust.cli._centers import compute_distances_to_centers
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._features import FeatureSelection, read_features
from gpuclust.cli._novelty import report_far_values, report_unseen_categories
from gpuclust.cli._options import FitSettings, OutputOptions, Settings
from gpuclust.cli._outputs import check_outputs, check_table_size, write_outputs
from gpuclust.cli._saved_model import SavedModel, inspect_model


def run_predict(
    model_path: Path, inputs: InputOptions, settings: FitSettings, outputs: OutputOptions
) -> None:
    check_outputs(outputs, inputs, model_path, use_dask=bool(settings.scheduler))
    with _dataset.connect_if_requested(settings.scheduler):
        _console.print_summary(_predict_and_write(model_path, inputs, settings, outputs), settings.json)


def _predict_and_write(
    model_path: Path, inputs: InputOptions, settings: FitSettings, outputs: OutputOptions
) -> list[SummaryField]:
    start_time = time.perf_counter()
    loaded = gpuclust.load(model_path, backend=settings.backend)
    with _convert_step_errors(model_path):
        saved = inspect_model(loaded)
    model = saved.estimator
    if not hasattr(model, "predict"):
        raise ValueError(f"{type(model).__name__} cannot label new rows. birch gives a hierarchy that can.")
    _profiles.check_profile_options(outputs, model)
    table, features, inherited_options = _read_model_input(inputs, settings, saved)
    check_table_size(outputs, table)
    if "radians" in saved.steps:
        _dataset.check_degrees(table, features)
    unseen_categories = report_unseen_categories(features, saved.categories)
    with _console.translate_errors(table), _ignore_matching_warnings(saved, settings):
        with _console.show_spinner("Labeling"):
            names = saved.names or features.names
            with _convert_step_errors(model_path):
                X = _dataset.make_model_input(
                    features._replace(names=names), saved.steps, saved.metric, names
                )
            labels = _dataset.persist_labels(model.predict(X))
        dataset, distances = Dataset(inputs, table, features, X, saved.steps, saved.metric), None
        if outputs.distance_column:
            distances = compute_distances_to_centers(dataset, labels, model, settings.backend)
        local_dataset, local_labels = dataset.get_local_rows(labels, settings.seed)
    quantiles = getattr(model, "input_summary_", {}).get("quantiles")
    far_values = report_far_values(local_dataset.features, quantiles)
    description = None
    if outputs.profile_plot:
        description = _profiles.describe_dataset(dataset, local_dataset, labels, local_labels)
    output_fields = write_outputs(
        outputs,
        dataset,
        labels,
        distances,
        description,
        save_model=None,
        draw_plot=lambda plots, path: plots.draw_labels(path, local_dataset, local_labels),
    )
    return [
        SummaryField("Model", f"{model_path}, {type(model).__name__}", {"algorithm": type(model).__name__}),
        *_summary.describe_input(dataset, None),
        inherited_options,
        unseen_categories,
        far_values,
        *_summary.describe_sizes(labels, _summary.count_clusters(model)),
        _summary.describe_time(time.perf_counter() - start_time),
        *output_fields,
    ]


@contextmanager
def _convert_step_errors(model_path: Path) -> Iterator[None]:
    """`load` checks what could corrupt memory, but not every private attribute of scikit-learn's steps."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"the preprocessing steps of {model_path} failed with {error!r}. If the file was edited or "
            "damaged, fit the model again."
        ) from None


@contextmanager
def _ignore_matching_warnings(saved: SavedModel, settings: FitSettings) -> Iterator[None]:
    """The command matches columns and reports unseen categories itself. scikit-learn would warn of both."""
    if settings.scheduler:  # the filters below do not reach the workers
        vars(next(iter(saved.steps.values()), saved.estimator)).pop("feature_names_in_", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names|Found unknown categories")
        yield


def _read_model_input(
    inputs: InputOptions, settings: Settings, saved: SavedModel
) -> tuple[Table, Features, SummaryField]:
    """Return the input, and a summary of the options inherited from the model. Explicit options win."""
    saved_options = getattr(saved.estimator, "read_options_", {})
    path = next(iter(list_input_files(inputs)))
    inherited = _select_inherited_options(saved_options, inputs, path)
    select = partial(_select_model_columns, inputs.columns, saved, saved_options)
    read = partial(read_features, settings=settings, select=select, allow_missing=saved.allows_missing)
    try:
        try:
            table, features = read(replace(inputs, **inherited))
        except NotationError:
            # A detected decimal mark applies only if the new file is ambiguous.
            if "decimal_mark" not in saved_options or inputs.decimal_comma is not None or inputs.thousands:
                raise
            inherited["decimal_comma"] = saved_options["decimal_mark"] == ","
            table, features = read(replace(inputs, **inherited))
        if inherited.get("skip_lines") and table.header is None:
            _check_skipped_lines(path, replace(inputs, **inherited), len(table.feature_names) or 1)
    except ValueError as error:
        if not inherited:
            raise
        arguments = shlex.join(format_arguments(inherited))
        raise ValueError(
            f"{error} (The model supplied {arguments}. Options given here override them.)"
        ) from None
    text = f"{shlex.join(format_arguments(inherited))}, as the model's file was"
    return table, features, SummaryField("Read with" * bool(inherited), text, {"read_options": inherited})


def _select_inherited_options(
    saved_options: dict[str, Any], inputs: InputOptions, path: Path
) -> dict[str, Any]:
    applicable = get_applicable_options(path)
    explicit_options = inputs.get_parsing_options()
    options = {name: saved_options[name] for name in applicable if name in saved_options} | explicit_options
    if options.get("thousands") == ("," if options.get("decimal_comma") else "."):
        # An explicit notation option contradicts a saved one.
        options.pop("thousands" if "decimal_comma" in explicit_options else "decimal_comma", None)
    return {name: value for name, value in options.items() if name not in explicit_options}


def _check_skipped_lines(path: Path, inputs: InputOptions, feature_count: int) -> None:
    """Without a header, nothing else would show that the model's --skip-lines dropped a data row."""
    for line_number, line in enumerate(read_first_lines(path, inputs), 1):
        fields = re.split(r'[\s,;|:"]+', line.replace(inputs.separator or " ", " "))
        if sum(map(is_number, fields)) >= feature_count:
            raise ValueError(
                f"line {line_number} of {path} ({line.strip()[:60]!r}) looks like a data row. Pass "
                f"--skip-lines {line_number - 1} if it is one, or else --skip-lines {inputs.skip_lines}."
            )


def _select_model_columns(
    requested: list[str] | None, saved: SavedModel, saved_options: dict[str, Any], columns: Columns
) -> FeatureSelection:
    """Match columns by name. If the file has no names, match them by index, which needs the fitted layout."""
    feature_names, feature_count, column_count = saved.names, saved.column_count, len(columns.names)
    if requested:
        selection = select_columns(requested, columns)
    elif not feature_names:
        is_exact_match = not columns.has_header and column_count == feature_count
        selection = select_columns(columns.names if is_exact_match else None, columns)
    elif columns.has_header or not all(re.fullmatch(r"column\d+", name) for name in feature_names):
        known_names = set(columns.names)
        if missing := [name for name in feature_names if name not in known_names]:
            raise ValueError(
                f"{describe_unknown_column(missing[0], columns.names)} "
                f"Pass --columns with the new names of {format_list(feature_names)}, in that order."
            )
        selection = select_columns(feature_names, columns)
    else:
        selection = _select_unnamed_columns(feature_names, saved_options, columns)
    if len(selection[0]) != feature_count:
        raise ValueError(
            f"the model takes {feature_count} columns, not {len(selection[0])} ({', '.join(selection[0])}). "
            "See --columns."
        )
    names = selection.feature_names
    categorical = {names[index]: categories for index, categories in saved.categories.items()}
    return FeatureSelection(names, selection.exclusions, categorical)


def _select_unnamed_columns(
    feature_names: list[str], saved_options: dict[str, Any], columns: Columns
) -> ColumnSelection:
    # A model in format version 1 does not record the count, but its last column gives a lower bound.
    min_count = 1 + max(int(name.removeprefix("column")) for name in feature_names)
    fitted_count = saved_options.get("column_count", min_count)
    if len(columns.names) == fitted_count:
        return select_columns(feature_names, columns)
    # Text columns after the last feature may differ, such as a class label that new rows lack.
    if (
        not saved_options.get("has_chosen_columns")
        and (selection := select_columns(None, columns))[0] == feature_names
    ):
        return selection
    raise ValueError(
        f"the model's file had {fitted_count} columns, and this one has {len(columns.names)}, without names "
        f"to match them by. Pass --columns with the {len(feature_names)} to use, of column0 to "
        f"{columns.names[-1]}."
    )
