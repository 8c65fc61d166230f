"""Read a worksheet. Numbers, dates and booleans keep their types, and only text cells are parsed."""

import datetime
from collections.abc import Sequence
from types import NoneType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuclust._io.cell_table import extract_table
from gpuclust._io.columns import Selector
from gpuclust._io.header import count_title_rows, detect_header, starts_with_names
from gpuclust._io.notation import Notation
from gpuclust._io.options import InputOptions
from gpuclust._io.sql import open_database
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.table import Table, describe_title
from gpuclust._io.worksheet import Cell, CellRange, Worksheet, format_cell, format_head_rows, load_worksheet

_MAX_INTEGER = 2.0**53
_ARROW_TYPES = {
    frozenset[type](): pa.string(),
    frozenset({str}): pa.string(),
    frozenset({float}): pa.float64(),
    frozenset({int}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({bool}): pa.bool_(),
    frozenset({datetime.date}): pa.date32(),
    frozenset({datetime.time}): pa.time64("us"),
    frozenset({datetime.datetime}): pa.timestamp("us"),
}


def read_workbook_table(options: InputOptions, selector: Selector) -> Table:
    sheet = load_worksheet(options)
    notes = [f"sheet {sheet.name!r}"]
    header, columns, title_row_count = _split_table(sheet, options)
    notes += describe_title(title_row_count)
    arrays, mixed_columns = {}, {}
    for index, values in enumerate(columns):
        value_types = frozenset(map(type, values)) - {NoneType}
        if value_types == {datetime.date, datetime.datetime}:  # calamine returns midnight as a date
            arrays[f"c{index}"] = pa.array(np.array(values, "datetime64[us]"), from_pandas=True)
        elif (arrow_type := _ARROW_TYPES.get(value_types)) is not None:
            arrays[f"c{index}"] = _narrow_to_integers(pa.array(values, arrow_type))
        else:
            mixed_columns[index] = values
            arrays[f"c{index}"] = pa.array([format_cell(value) or None for value in values], pa.string())
            numbers = [value if type(value) in (float, int) else None for value in values]
            arrays[f"number_c{index}"] = pa.array(numbers, pa.float64())
    db = open_database()
    db.register("input", pa.table(arrays))
    cells = SqlInput(db, header, Notation.from_options(options))
    if sheet.uncalculated_count:
        notes.append(
            f"formulas without a stored result ({sheet.uncalculated_count:,}) are text until a spreadsheet "
            "program recalculates and saves the file"
        )
    try:
        table = extract_table(cells, options, selector, None, {})
    except ValueError as error:
        error.args = (f"{', '.join(notes)}: {error}",)
        raise
    return table._replace(mixed_columns=mixed_columns, notes=tuple(notes))


def _split_table(
    sheet: Worksheet, options: InputOptions
) -> tuple[list[str] | None, list[Sequence[Cell]], int]:
    """Return the header, the columns of data, and the number of title rows. This empties `sheet.rows`."""
    rows, start = sheet.rows, options.skip_lines or 0
    _fill_merged_rows(rows, sheet.merged_ranges)
    if not (head := format_head_rows(iter(rows[start:]))):
        raise ValueError(f"sheet {sheet.name!r} of {options.path} has no rows.")
    # Cells that are merged across columns name groups of columns, above the header.
    group_indices = {first[0] - start for first, last in sheet.merged_ranges if first[1] < last[1]}
    indices, head_rows = list(head), list(head.values())
    title_count = count_title_rows(head_rows, options.header)
    if (
        indices[title_count] in group_indices
        and options.header is not False
        and len(head_rows) > title_count + 2
        and starts_with_names(head_rows[title_count + 1 :])
    ):
        title_count += 1
    title_row_count = indices[title_count - 1] + 1 if title_count else 0
    start += indices[title_count]
    while not "".join(map(format_cell, rows[-1])).strip():
        rows.pop()
    columns = list(zip(*rows[start:], strict=True))
    rows.clear()
    used_indices = [index for index, values in enumerate(columns) if any(map(format_cell, values))]
    used = slice(used_indices[0], used_indices[-1] + 1)
    head_rows = [row[used] for row in head_rows[title_count:]]
    has_header = detect_header(head_rows, options.header)
    header = head_rows[0] if has_header else None
    return header, [values[has_header:] for values in columns[used]], title_row_count


def _fill_merged_rows(rows: list[list[Cell]], merged_ranges: list[CellRange]) -> None:
    """A value that is merged down a column applies to each of those rows, but is stored only in the first."""
    next_rows: dict[int, int] = {}  # by column; it bounds the work if a damaged file has overlapping ranges
    for (first_row, column), (last_row, _) in sorted(merged_ranges):
        if first_row >= next_rows.get(column, 0) and first_row < len(rows) and column < len(rows[0]):
            for row in rows[first_row + 1 : last_row + 1]:
                row[column] = rows[first_row][column]
            next_rows[column] = last_row + 1


def _narrow_to_integers(array: pa.Array) -> pa.Array:
    """A workbook stores 12 as a float, which the output would write as 12.0."""
    if array.type != pa.float64():
        return array
    is_integer = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), _MAX_INTEGER))
    return array.cast(pa.int64()) if pc.all(is_integer).as_py() else array
