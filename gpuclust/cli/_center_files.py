"""--init and --centers: tables of k-means centers, in the units of the input file."""

from functools import partial
from pathlib import Path

import numpy as np

from gpuclust._io.columns import Columns, ColumnSelection
from gpuclust._io.notation import is_number
from gpuclust._io.options import InputOptions
from gpuclust._io.paths import get_applicable_options
from gpuclust._io.read import read_table
from gpuclust._io.table import Table
from gpuclust._io.write import escape_formula, write_labels
from gpuclust._utils.arrays import as_numeric_array
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._preprocessing import find_scaler


class _NumericHeaderError(Exception):
    """The line that was read as a header is the first center."""


def _select_center_columns(names: list[str], columns: Columns) -> ColumnSelection:
    """Match `names` by name, or by position if the file has no header."""
    if not columns.has_header:
        if len(columns.names) != len(names):
            raise ValueError(f"it has {len(columns.names)} unnamed columns, and the fit uses {len(names)}.")
        return ColumnSelection(columns.names, {})
    known_names = set(columns.names)
    names = [escaped if (escaped := escape_formula(name)) in known_names else name for name in names]
    if missing := [name for name in names if name not in known_names]:
        if is_number(columns.names[0]):
            raise _NumericHeaderError
        raise ValueError(f"it has no column {missing[0]!r}, which the fit uses.")
    return ColumnSelection(names, dict.fromkeys(known_names - set(names), "not chosen"))


def read_centers(path: Path, dataset: Dataset) -> np.ndarray:
    """Return the rows of `path` in the columns and the scale of `dataset.X`."""
    if not path.is_file():
        raise ValueError(
            f"--init takes k-means++, k-means||, random or a file of centers, and {path} is not a file."
        )
    select = partial(_select_center_columns, dataset.get_encoded_names())
    try:
        try:  # the names show whether there is a header, so that no option has to
            header = True if "header" in get_applicable_options(path) else None
            table = read_table(InputOptions([path], header=header), select)
        except _NumericHeaderError:
            table = read_table(InputOptions([path], header=False), select)
    except ValueError as error:
        raise ValueError(f"--init {path}: {error}") from None
    centers = np.array(as_numeric_array(table.X, "--init"), np.float64)
    if (scaler := find_scaler(dataset.steps)) is not None:
        scaled = centers[:, : scaler.n_features_in_]
        scaled[:] = (scaled - (scaler.mean_ if scaler.with_mean else 0)) / scaler.scale_
    return centers


def write_centers(path: Path, dataset: Dataset, centers: np.ndarray) -> None:
    """Write one row for each of `centers`, with its cluster. A .npy file has the centers alone."""
    values, names = dataset.to_input_units(centers), dataset.get_encoded_names()
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
    else:
        write_labels(
            path, Table(values, names, {}, names, names, values), np.arange(len(values), dtype=np.int32)
        )
