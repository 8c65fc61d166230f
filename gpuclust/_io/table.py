"""The parsed input: its feature matrix, its columns, and the mapping back to the file's rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuclust._backends.data import Array
from gpuclust._io.notation import Notation

if TYPE_CHECKING:
    from gpuclust._io.parquet_dataset import ParquetDataset, ParquetFile
    from gpuclust._io.sql import Connection

SKIPPED_LABEL = -2  # the label of a skipped row in .npy output; a table has an empty cell for it

AddedColumns = dict[str, np.ma.MaskedArray]  # output columns by name, with an entry for each row of the file


class WorkerFiles(NamedTuple):
    """Parquet files that Dask workers read, each with `read_file`."""

    files: "list[ParquetFile]"
    read_file: "Callable[[ParquetFile], Table]"


class Table(NamedTuple):
    X: Array  # (rows that were not skipped, len(feature_names)); a Dask array with --scheduler
    feature_names: list[str]
    exclusions: dict[str, str]  # by column name, the reason why it is not a feature
    names: list[str]  # a unique name for every column, in file order
    header: list[str] | None  # the names as written in the file, or None if it has no header
    # All input cells, for the output. A connection has them in its view `input`.
    cells: "Connection | np.ndarray | ParquetDataset | WorkerFiles | None"
    skipped_indices: np.ndarray = np.empty(0, np.int64)  # of the file's rows that are not in X, ascending
    most_invalid_column: str = ""  # the feature with the most invalid cells
    decimal_mark: str | None = None  # if detected in a text file whose separator allows either
    notes: tuple[str, ...] = ()  # for the summary: the sheet that was read, and the title that was skipped
    is_text: bool = False  # whether every cell is text, in which numbers are written in `notation`
    notation: Notation = Notation()
    # By index, the values of each worksheet column that has several types, and so is text in `cells`.
    mixed_columns: Mapping[int, Sequence[object]] = {}

    def get_insertion_indices(self) -> np.ndarray:
        """For each skipped row, the number of rows of X that precede it."""
        return self.skipped_indices - np.arange(len(self.skipped_indices))

    def to_row_numbers(self, indices: ArrayLike) -> np.ndarray:
        """Convert row indices of X to the file's data row numbers, which count from 1."""
        indices = np.asarray(indices)
        return 1 + indices + np.searchsorted(self.get_insertion_indices(), indices, "right")

    def skip_rows(self, mask: np.ndarray) -> "Table":
        """Move the rows of X where `mask` is true to `skipped_indices`."""
        if not mask.any():
            return self
        indices = self.to_row_numbers(np.flatnonzero(mask)) - 1
        return self._replace(X=self.X[~mask], skipped_indices=np.union1d(self.skipped_indices, indices))


def describe_title(line_count: int) -> list[str]:
    """The entries of `Table.notes` for a title that was detected above the header."""
    return [f"below a title of {line_count} line{'s' * (line_count > 1)}"] if line_count else []


def make_unique_names(header: Sequence[str]) -> list[str]:
    """Name blank columns by index and add a suffix to repeated names, avoiding every name in `header`."""
    reserved, names = {name.strip() for name in header}, dict[str, None]()
    for index, name in enumerate(map(str.strip, header)):
        unique = stem = name or f"column{index}"
        suffix = 1
        while unique in names or (unique != name and unique in reserved):
            suffix += 1
            unique = f"{stem}_{suffix}"
        names[unique] = None
    return list(names)
