"""Open an input file of any format as a `Table`."""

from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from gpuclust._io.columns import Columns, Selector, find_array_exclusions
from gpuclust._io.matrix import extract_array_features
from gpuclust._io.options import InputOptions
from gpuclust._io.paths import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, list_input_files
from gpuclust._io.table import Table, make_unique_names
from gpuclust._io.text_file import open_text


def read_table(options: InputOptions, selector: Selector) -> Table:
    files = list_input_files(options)
    path = next(iter(files))
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        from gpuclust._io.workbook_reader import read_workbook_table

        return read_workbook_table(replace(options, files=[path]), selector)
    if options.sheet is not None:
        raise ValueError(f"--sheet applies only to a workbook, and {path} is not one. Omit it.")
    if path.suffix.lower() in PARQUET_SUFFIXES:
        from gpuclust._io.parquet_reader import read_parquet_table

        return read_parquet_table(options, files, selector)
    if path.suffix.lower() == ".npy":
        array = _map_array(path)
        names = make_unique_names([""] * array.shape[1])
        selection = selector(Columns(names, False, partial(find_array_exclusions, array, names)))
        return extract_array_features(array, names, selection, options.skip_bad_rows)
    if path.suffix.lower() == ".npz":
        from gpuclust._io.sparse_reader import read_sparse_table

        return read_sparse_table(path, selector, options.skip_bad_rows)
    from gpuclust._io.csv_reader import read_text_table

    return read_text_table(replace(options, files=[path]), selector)


def read_first_lines(path: Path, options: InputOptions) -> list[str]:
    """The lines that --skip-lines skips in a text file, or those rows of a worksheet, separated by tabs."""
    options = replace(options, files=[path])
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        from gpuclust._io.worksheet import format_cell, load_worksheet

        return [
            "\t".join(map(format_cell, row)) for row in load_worksheet(options).rows[: options.skip_lines]
        ]
    with open_text(options) as file:
        return list(islice(file, options.skip_lines))


def _map_array(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not a complete .npy file of numbers: {error}") from None
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"{path} contains {array.dtype} of shape {array.shape}, but a non-empty 1-D or 2-D array of real "
            "numbers is required."
        )
    return np.asarray(array).reshape(len(array), -1)
