"""Write rows as an .xlsx workbook. Text never becomes a formula, a link, a date or a number."""

import datetime
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from xlsxwriter import Workbook

from gpuclust._io.sql import Connection
from gpuclust._io.sql_input import NUMERIC_TYPE, SqlInput
from gpuclust._io.table import AddedColumns, Table
from gpuclust._io.worksheet import Cell, format_cell

MAX_ROW_COUNT, MAX_COLUMN_COUNT, MAX_TEXT_LENGTH = 1_048_576, 16_384, 32_767  # Excel's limits
_MAX_DIGITS = 15  # Excel rounds a longer number
_BATCH_ROW_COUNT = 4096
_COLUMN_WIDTHS = 12, 40  # the range, in characters. A date in a column that is too narrow shows as ####.
_FIRST_DATE = datetime.date(1900, 3, 1)  # Excel's calendar is wrong before it
_NATIVE_TYPE = re.compile(rf"{NUMERIC_TYPE.pattern}|BOOLEAN|DATE|TIME|TIMESTAMP(_M?S)?")
_NUMBER_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
# The spelling that a number has once it is stored as one, unlike 007, 1.10, 1e5 or +49.
_CANONICAL_NUMBER = r"0|-?[1-9][0-9]*(\.0)?|0\.0|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]"
_OTHER_FORMATS = "Give --output a name that ends in .csv or .parquet."


def check_size(row_count: int, column_count: int) -> None:
    for count, limit, unit in (
        (row_count + 1, MAX_ROW_COUNT, "rows"),
        (column_count, MAX_COLUMN_COUNT, "columns"),
    ):
        if count > limit:
            raise ValueError(
                f"the output has {count:,} {unit}, and a worksheet holds at most {limit:,}. {_OTHER_FORMATS}"
            )


def write_workbook(path: Path, db: Connection, table: Table, added_columns: AddedColumns) -> None:
    """`db` has the cells of `table` in its view `input`."""
    header = [*(table.header or table.names), *added_columns]
    check_size(len(next(iter(added_columns.values()))), len(header))
    options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
    with Workbook(path, options) as workbook:
        _write_sheet(workbook, header, _fetch_rows(db, table, added_columns))


def _fetch_rows(db: Connection, table: Table, added_columns: AddedColumns) -> Iterator[Sequence[Cell]]:
    cells = SqlInput(db, table.header, table.notation)
    expressions = [
        f"{column}::VARCHAR::DOUBLE"  # 0.1, not 0.10000000149
        if sql_type == "FLOAT"
        else column
        if _NATIVE_TYPE.fullmatch(sql_type)
        else f"{column}::VARCHAR"
        for column, sql_type in zip(cells.sql_names.values(), cells.types.values(), strict=True)
    ]
    number_names = _find_number_columns(cells, table) if table.is_text else []
    number_indices = [cells.names.index(name) for name in number_names]
    expressions += map(cells.make_number_sql, number_names)
    result, offset = db.execute(f"SELECT {', '.join(expressions)} FROM input"), 0
    while rows := result.fetchmany(_BATCH_ROW_COUNT):
        columns: list[Sequence[Cell]] = list(zip(*rows, strict=True))
        batch = slice(offset, offset := offset + len(rows))
        for index, numbers in zip(number_indices, columns[len(cells.names) :], strict=True):
            columns[index] = [
                number if abs(number) < 10**_MAX_DIGITS else text
                for number, text in zip(numbers, columns[index], strict=True)
            ]
        for index, values in table.mixed_columns.items():
            columns[index] = values[batch]
        added = [column[batch].tolist() for column in added_columns.values()]
        yield from zip(*columns[: len(cells.names)], *added, strict=True)


def _find_number_columns(cells: SqlInput, table: Table) -> list[str]:
    """The features of a text file, and the columns in which every cell looks the same as a number."""
    pattern = "0|-?[1-9][0-9]*" if table.notation.decimal_comma else _CANONICAL_NUMBER
    text_names = cells.find_columns(
        {
            name: f"{column} <> '' AND NOT (regexp_full_match({column}, '{pattern}') "
            f"AND length({column}) <= {_MAX_DIGITS})"
            for name, column in cells.sql_names.items()
            if name not in table.feature_names
        }
    )
    return [name for name in cells.names if name not in text_names]


def _write_sheet(workbook: Workbook, header: list[str], rows: Iterable[Sequence[Cell]]) -> None:
    sheet = workbook.add_worksheet("Clusters")
    formats = {kind: workbook.add_format({"num_format": code}) for kind, code in _NUMBER_FORMATS.items()}
    widths = [_COLUMN_WIDTHS[0]] * len(header)

    def write_text(row: int, column: int, text: str) -> None:
        if len(text) > MAX_TEXT_LENGTH:
            raise ValueError(
                f"column {header[column][:60]!r}, data row {row} (counting from 1) has {len(text):,} "
                f"characters, and a worksheet cell holds at most {MAX_TEXT_LENGTH:,}. {_OTHER_FORMATS}"
            )
        widths[column] = max(widths[column], len(text))
        if text.startswith("<r>") and text.endswith("</r>"):  # write_string would insert it as raw XML
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        elif text:
            sheet.write_string(row, column, text)

    for column, name in enumerate(header):
        write_text(0, column, name)
    for row, values in enumerate(rows, 1):
        for column, value in enumerate(values):
            if _is_exact_number(value):
                sheet.write_number(row, column, value)
            elif isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif type(value) in formats and not _is_early_date(value):
                sheet.write_datetime(row, column, value, formats[type(value)])
                widths[column] = max(widths[column], len(_NUMBER_FORMATS[type(value)]))
            elif value is not None:
                write_text(row, column, format_cell(value))
    for column, width in enumerate(widths):
        sheet.set_column(column, column, min(width + 1, _COLUMN_WIDTHS[1]))
    sheet.freeze_panes(1, 0)


def _is_exact_number(value: Cell) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is int:
        return abs(value) < 10**_MAX_DIGITS
    return type(value) is Decimal and Decimal(f"{value:.{_MAX_DIGITS}g}") == value


def _is_early_date(value: Cell) -> bool:
    return isinstance(value, datetime.date) and value.toordinal() < _FIRST_DATE.toordinal()
