"""The output files: validated before the work starts, and replaced together after it."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._evaluation.description import ClusterDescription
from gpuclust._io.atomic import atomic_write_all
from gpuclust._io.options import InputOptions
from gpuclust._io.paths import OUTPUT_SUFFIXES, PARQUET_SUFFIXES, list_input_files
from gpuclust._io.sql import convert_duckdb_errors
from gpuclust._io.summary import SummaryField, get_display_unit
from gpuclust._io.table import Table
from gpuclust._io.write import check_output_size, find_unused_name, write_labels
from gpuclust._utils.arrays import is_dask
from gpuclust.cli import _console, _summary
from gpuclust.cli._center_files import write_centers
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._options import OutputOptions

DISTANCE_COLUMN = "cluster_distance"
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"
_SUFFIXES = {
    "--output": OUTPUT_SUFFIXES,
    "--centers": OUTPUT_SUFFIXES,
    "--plot": _PLOT_SUFFIXES,
    "--profile-plot": _PLOT_SUFFIXES,
}


def check_outputs(
    outputs: OutputOptions, inputs: InputOptions, *other_inputs: Path, use_dask: bool = False
) -> None:
    """Raise if an output is unwritable or overwrites an input. With `use_dask`, --output is a directory."""
    for option, path in outputs.get_paths().items():
        if _is_inside_input(path, inputs, use_dask and option == "--output"):
            raise ValueError(f"{option} {path} would become part of the input. Choose a path outside it.")
    if outputs.distance_column and use_dask:
        raise ValueError("--distance-column needs the table in memory. Omit it or --scheduler.")
    if outputs.distance_column and (outputs.output is None or outputs.output.suffix.lower() == ".npy"):
        raise ValueError("--distance-column needs a table to write to, such as --output out.csv.")
    if use_dask and outputs.output:
        _check_output_directory(outputs.output)
        outputs = replace(outputs, output=None)
    option_by_path: dict[Path, str] = {}
    for option, path in outputs.get_paths().items():
        if path.exists() and any(
            path.samefile(file) for file in (*list_input_files(inputs), *other_inputs) if file.exists()
        ):
            raise ValueError(f"{option} {path} is the input file. Choose another name.")
        _check_output_file(option, path)
        if (other_option := option_by_path.setdefault(path.resolve(), option)) != option:
            raise ValueError(f"{other_option} and {option} both name {path}. Choose different names.")
    if outputs.plot or outputs.profile_plot:
        try:
            import_module("gpuclust.plot")
        except ImportError as error:
            raise ValueError(str(error)) from None


def _check_output_file(option: str, path: Path) -> None:
    if (suffixes := _SUFFIXES.get(option)) and path.suffix.lower() not in suffixes:
        raise ValueError(
            f"{option} {path} must be a file ending in {', '.join(suffixes[:-1])} or {suffixes[-1]}."
        )
    if not suffixes and path.suffix.lower() in _SUFFIXES["--output"]:
        raise ValueError(f"{option} {path} would not be a table. Choose a name such as model.gpuclust.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{option} {path} must be a file, not a directory or a device.")
    _check_writable(option, path)


def _is_inside_input(path: Path, inputs: InputOptions, use_dask: bool) -> bool:
    """Whether `path` is a Parquet output inside an input directory, where the next run would read it."""
    is_parquet = use_dask or path.suffix.lower() in PARQUET_SUFFIXES
    return is_parquet and any(
        input_path.is_dir() and path.resolve().is_relative_to(input_path.resolve())
        for input_path in inputs.files
    )


def _check_output_directory(path: Path) -> None:
    if path.suffix.lower() in set(OUTPUT_SUFFIXES) - set(PARQUET_SUFFIXES):
        raise ValueError(f"with --scheduler, --output names a new directory for Parquet files, not {path}.")
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise ValueError(f"--output {path} exists. With --scheduler it must name a new or empty directory.")
    _check_writable("--output", path)


def _check_writable(option: str, path: Path) -> None:
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"{option} cannot be written in {path.parent}: {error.strerror}.") from None


def check_table_size(outputs: OutputOptions, table: Table) -> None:
    """Raise before the fit if the format of --output cannot hold `table`."""
    if outputs.output:
        check_output_size(outputs.output, table)


def write_outputs(
    outputs: OutputOptions,
    dataset: Dataset,
    labels: Array,
    distances: np.ndarray | None,
    description: ClusterDescription | None,
    save_model: Callable[[Path], None] | None,
    draw_plot: Callable[[ModuleType, Path], None],
    centers: np.ndarray | None = None,
) -> list[SummaryField]:
    """Replace all the outputs or none, so that a table and a model always come from the same run.

    `draw_plot` receives the module `_plots`, which imports matplotlib and so is loaded only for a plot.
    """
    fields = [SummaryField("Output", "none; use --output", {"output": None})]
    with atomic_write_all(outputs.get_paths().values()) as temp_paths:
        if path := outputs.output:
            with _console.show_spinner(f"Writing {path}"), convert_duckdb_errors():
                column = _write_table(temp_paths[path], dataset.table, labels, distances)
            text = f"{path}, labels in column {column}" if column else f"{path}, labels only"
            json_values = {"output": str(path), "label_column": column or None}
            if distances is not None:
                json_values["distance_column"] = find_unused_name(DISTANCE_COLUMN, dataset.table.names)
                unit = get_display_unit(dataset.metric)[1]
                text += f", distances{unit and f' ({unit})'} in {json_values['distance_column']}"
            fields = [SummaryField("Output", text, json_values)]
        if centers is not None and (path := outputs.get_paths().get("--centers")):
            with convert_duckdb_errors():
                write_centers(temp_paths[path], dataset, centers)
            fields.append(SummaryField("Centers", str(path), {"centers_file": str(path)}))
        if save_model and (path := outputs.save_model):
            save_model(temp_paths[path])
            fields.append(SummaryField("Model", str(path), {"model": str(path)}))
        if path := outputs.plot:
            draw_plot(import_module("gpuclust.cli._plots"), temp_paths[path])
            fields.append(_summary.describe_plot(path))
        if description and (path := outputs.profile_plot):
            from gpuclust.cli._plots import draw_profile

            draw_profile(temp_paths[path], dataset, description)
            fields.append(SummaryField("Profile plot", str(path), {"profile_plot": str(path)}))
    return fields


def _write_table(path: Path, table: Table, labels: Array, distances: np.ndarray | None) -> str:
    if not is_dask(labels):
        return write_labels(path, table, labels, None if distances is None else {DISTANCE_COLUMN: distances})
    from gpuclust.cli._dask import write_directory

    return write_directory(path, table, labels)
