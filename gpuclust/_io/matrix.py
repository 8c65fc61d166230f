"""Extract the feature matrix from the selected columns, and report invalid cells."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import batched

import numpy as np

from gpuclust._io.columns import ColumnSelection, describe_non_numeric
from gpuclust._io.notation import (
    MISSING_PATTERN,
    NUMBER_PATTERN,
    NotationError,
    is_number,
    suggest_notation_options,
)
from gpuclust._io.sql import quote_literal
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.summary import format_list
from gpuclust._io.table import Table
from gpuclust_kernels.runtime.cpu.thread_count import get_thread_count

# Columns are interleaved this many rows at a time, so that the rows being filled stay in cache.
_INTERLEAVE_BATCH_SIZE = 8192
# DuckDB copies each result, so fetching the columns in this many groups adds half the matrix's size.
_FETCH_COUNT = 4
_MIN_TRIANGLE_SIZE = 3  # rows, columns and missing cells; fewer form a triangle by chance
_SKIP_HINT = "pass --skip-bad-rows to leave such rows unlabeled"


class InvalidCellsError(ValueError):
    """Some features have missing or invalid values. The message counts the rows with any."""

    def __init__(self, message: str, has_missing_values: bool = False, is_triangular: bool = False) -> None:
        super().__init__(message)
        self.has_missing_values, self.is_triangular = has_missing_values, is_triangular


class NonNumericColumnError(ValueError):
    """The feature `name` holds text, dates or another type that is not a number."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def extract_array_features(
    array: np.ndarray, names: list[str], selection: ColumnSelection, skip_bad_rows: bool
) -> Table:
    feature_names, exclusions, nullable_names = selection
    indices = {name: index for index, name in enumerate(names)}
    X = array if feature_names == names else array.take([indices[name] for name in feature_names], axis=1)
    table = Table(X, feature_names, exclusions, names, None, array)
    if not X.size or np.isfinite([X.min(), X.max()]).all():
        return table
    invalid_mask = np.isinf(X) | (np.isnan(X) & [name not in nullable_names for name in feature_names])
    if not skip_bad_rows and invalid_mask.any():
        row, column = divmod(int(invalid_mask.argmax()), len(feature_names))
        raise InvalidCellsError(
            f"column {feature_names[column]!r}, row {row} (counting from 0): {X[row, column]} is not a "
            f"finite number. Correct it, {_SKIP_HINT}, or select other columns with --columns. "
            + _format_row_count(invalid_mask.any(axis=1)),
            bool(np.isnan(X[invalid_mask]).any()),
            _is_triangular(X),
        )
    return _drop_invalid_rows(table, dict(zip(feature_names, invalid_mask.T, strict=True)))


def extract_sql_features(
    cells: SqlInput, selection: ColumnSelection, skip_bad_rows: bool, empty_row_sql: str = "false"
) -> Table:
    """Rows that meet the condition `empty_row_sql` are skipped even without `skip_bad_rows`."""
    feature_names, exclusions, nullable_names = selection
    X, invalid_columns = _fetch_matrix(cells, feature_names)
    table = Table(X, feature_names, exclusions, cells.names, cells.header, cells.db)
    if feature_names and not invalid_columns:
        return table
    [empty_mask] = cells.fetch_arrays([empty_row_sql])
    invalid_masks, has_missing_values = {}, False
    for column_index in invalid_columns:
        name, values = feature_names[column_index], X[:, column_index]
        if np.isnan(values).all() and cells.detect_boolean(name):
            [values[:]] = cells.fetch_numbers([name])
        missing_mask, misread_mask = _classify_cells(cells, name)
        if misread_mask.any():  # even with `skip_bad_rows`
            _check_numeric(cells, name)
            raise NotationError(_describe_cell(cells, name, misread_mask) + _format_row_count(misread_mask))
        invalid_mask = ~np.isfinite(values) & ~empty_mask
        if name in nullable_names:
            invalid_mask &= ~missing_mask
        if invalid_mask.any():
            invalid_masks[name] = invalid_mask
            has_missing_values |= bool((invalid_mask & missing_mask).any())
            if (invalid_mask & ~missing_mask).any() and not (skip_bad_rows and np.isfinite(values).any()):
                _check_numeric(cells, name)
    if invalid_masks and not skip_bad_rows:
        unit_row_text = _describe_unit_row(cells, table)
        raise InvalidCellsError(
            (unit_row_text or _describe_cell(cells, *next(iter(invalid_masks.items()))))
            + _format_row_count(reduce(np.logical_or, invalid_masks.values())),
            has_missing_values and not unit_row_text,
            _is_triangular(X),
        )
    return _drop_invalid_rows(table, invalid_masks, empty_mask)


def _is_triangular(X: np.ndarray) -> bool:
    """Whether exactly the cells on one side of a diagonal are missing, as in half a distance matrix."""
    if min(X.shape) < _MIN_TRIANGLE_SIZE or abs(X.shape[0] - X.shape[1]) > 1:
        return False
    missing_mask = np.isnan(X)
    triangles = (np.tri(len(X), X.shape[1], offset, bool) for offset in range(-2, 2))
    return missing_mask.sum() >= _MIN_TRIANGLE_SIZE and any(
        (missing_mask == triangle).all() or (missing_mask != triangle).all() for triangle in triangles
    )


def _describe_unit_row(cells: SqlInput, table: Table) -> str | None:
    """Describe the row below the header, if its features have text and no number."""
    if table.header is None or not np.isnan(table.X[0]).all():
        return None
    cell_by_name = dict(zip(cells.names, cells.fetch_row(0), strict=True))
    texts = [cell_by_name[name] for name in table.feature_names]
    # A dash marks a dimensionless column, unless the row has other values and so is a record.
    has_only_dashes = {cell.strip() for cell in cell_by_name.values()} - {""} == {"-"}
    units = [repr(text[:20]) for text in texts if has_only_dashes or not re.fullmatch(MISSING_PATTERN, text)]
    if not units:
        return None
    return (
        f"data row 1 (counting from 1) has no numbers, and looks like a row of units: {format_list(units)}. "
        f"Delete it, or {_SKIP_HINT}. "
    )


def _classify_cells(cells: SqlInput, name: str) -> list[np.ndarray]:
    """Return the masks of the missing cells, and of the numbers in another notation."""
    looks_numeric = f"regexp_full_match({cells.sql_names[name]}::VARCHAR, {quote_literal(NUMBER_PATTERN)})"
    return cells.fetch_arrays(
        [
            f"CASE WHEN isnan({cells.make_number_sql(name)}) THEN coalesce({condition}, false) ELSE false END"
            for condition in (cells.make_missing_sql(name), looks_numeric)
        ]
    )


def _check_numeric(cells: SqlInput, name: str) -> None:
    """Raise if the column has another type, so that --skip-bad-rows would skip most rows."""
    if reason := describe_non_numeric(cells, name):
        content = reason if cells.can_hold_numbers(name) else f"{cells.types[name].lower()} values"
        raise NonNumericColumnError(
            f"column {name!r} holds {content}, not numbers. Select other columns with --columns.", name
        )


def _describe_cell(cells: SqlInput, name: str, invalid_mask: np.ndarray) -> str:
    row_index = int(invalid_mask.argmax())
    cell = cells.fetch_text(name, row_index)
    if cell is None or re.fullmatch(MISSING_PATTERN, cell):
        problem = f"the value is missing. Fill it in, {_SKIP_HINT}"
    elif is_number(cell) and np.isnan(cells.fetch_numbers([name], row_index + 1)[0][-1]):
        problem = f"{cell!r} is not a plain number. {suggest_notation_options(cell)}"
    else:
        problem = f"{cell[:60]!r} is not a finite number. Correct it, {_SKIP_HINT}"
    return (
        f"column {name!r}, data row {row_index + 1} (counting from 1): {problem}, or select other columns "
        "with --columns. "
    )


def _format_row_count(row_mask: np.ndarray) -> str:
    return f"Rows affected: {row_mask.sum():,} of {len(row_mask):,}."


def _drop_invalid_rows(
    table: Table, invalid_masks: dict[str, np.ndarray], empty_mask: np.ndarray | None = None
) -> Table:
    initial_mask = np.zeros(len(table.X), bool) if empty_mask is None else empty_mask
    most_invalid_column = max(invalid_masks, key=lambda name: invalid_masks[name].sum(), default="")
    table = table.skip_rows(reduce(np.logical_or, invalid_masks.values(), initial_mask))
    return table._replace(most_invalid_column=most_invalid_column or "".join(table.feature_names[:1]))


def _fetch_matrix(cells: SqlInput, names: list[str]) -> tuple[np.ndarray, list[int]]:
    """Return the matrix, and the indices of its columns that have a non-finite value."""
    dtype = np.float32 if {cells.types[name] for name in names} == {"FLOAT"} else np.float64
    X = np.empty((cells.count_rows(), len(names)), dtype)
    filled_indices = cells.fill_plain_numbers(names, X)
    indices = [index for index in range(len(names)) if index not in filled_indices]
    for group in batched(indices, max(1, -(-len(names) // _FETCH_COUNT))):
        _interleave_columns(cells.fetch_numbers([names[index] for index in group]), X, group)
    if not X.size or np.isfinite([X.min(), X.max()]).all():
        return X, []
    return X, np.flatnonzero(~np.isfinite(X).all(axis=0)).tolist()


def _interleave_columns(columns: list[np.ndarray], out: np.ndarray, indices: Sequence[int]) -> None:
    def copy_block(start: int) -> None:
        block = slice(start, start + _INTERLEAVE_BATCH_SIZE)
        for index, column in zip(indices, columns, strict=True):
            out[block, index] = column[block]

    with ThreadPoolExecutor(get_thread_count()) as pool:
        list(pool.map(copy_block, range(0, len(out), _INTERLEAVE_BATCH_SIZE)))
