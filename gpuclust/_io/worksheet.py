"""Open a workbook with calamine, and select the worksheet that holds the table."""

import copy
import datetime
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from gpuclust._io.compression import SizeLimit, convert_archive_errors
from gpuclust._io.formulas import CANDIDATE_PATTERN, find_uncalculated_formulas
from gpuclust._io.header import HEAD_ROW_COUNT, find_numeric_indices
from gpuclust._io.options import InputOptions

_BLOCK_BYTES = 1 << 20
_MIN_TABLE_ROW_COUNT = 3
_MAX_EXACT_INTEGER = 2**53
_OVERLAP_BYTES = 16  # more than a match of CANDIDATE_PATTERN, which may span two blocks

Cell = Any  # None, str, float, bool, a type of `datetime`, or `CellError`
CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and the last (row, column), counting from 0


class Worksheet(NamedTuple):
    name: str
    rows: list[list[Cell]]  # from cell A1
    merged_ranges: list[CellRange]
    uncalculated_count: int  # the formulas without a result, which `rows` has as text


def format_cell(value: Cell) -> str:
    match value:
        case None:
            return ""
        case float() if value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
            return str(int(value))
        case bool():
            return str(value).lower()
        case CellError():
            return value.value
        case datetime.timedelta():
            minutes, seconds = divmod(abs(value).total_seconds(), 60)
            sign = "-" if value.days < 0 else ""
            return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return str(value)


def format_head_rows(rows: Iterator[list[Cell]]) -> dict[int, list[str]]:
    """The first rows that are not blank, as text, by index."""
    text_rows = ((index, list(map(format_cell, row))) for index, row in enumerate(rows))
    return dict(islice(((index, row) for index, row in text_rows if "".join(row).strip()), HEAD_ROW_COUNT))


def load_worksheet(options: InputOptions) -> Worksheet:
    path = options.path
    may_have_uncalculated_formulas = zipfile.is_zipfile(path) and _scan_archive(path)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _select_sheet(workbook, options)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
            merged_ranges = sheet.merged_cell_ranges if _has_merged_ranges(path) else []
    except PasswordError:
        raise ValueError(f"{path} is protected by a password. Save a copy without one.") from None
    except CalamineError as error:
        advice = (
            "Delete the stray cells far from the table, or save the sheet as CSV."
            if "limit" in str(error)
            else "Save it again as .xlsx, or if it is text, rename it to end in .csv."
        )
        raise ValueError(f"{path} cannot be read as a workbook: {error}. {advice}") from None
    uncalculated_count = _restore_formulas(path, sheet.name, rows) if may_have_uncalculated_formulas else 0
    return Worksheet(sheet.name, rows, merged_ranges, uncalculated_count)


def _restore_formulas(path: Path, sheet_name: str, rows: list[list[Cell]]) -> int:
    """Put the text of each uncalculated formula in `rows`, so that it is neither used as 0 nor imputed."""
    with convert_archive_errors(path):
        formulas = find_uncalculated_formulas(path, sheet_name)
    for (row, column), text in formulas.items():
        if row < len(rows) and column < len(rows[row]):  # calamine omits empty rows and columns at the end
            rows[row][column] = text
    return len(formulas)


def _scan_archive(path: Path) -> bool:
    """Enforce the limit on the decompressed size. Return whether some formula may be uncalculated."""
    limit, has_candidate = SizeLimit(path, "If that is expected, save the sheet as CSV."), False
    with convert_archive_errors(path), zipfile.ZipFile(path) as archive:
        for member in map(copy.copy, archive.infolist()):
            member.file_size = limit.max_bytes + 1  # zipfile would stop at the declared size, even if false
            tail = b""
            with archive.open(member) as file:
                while block := file.read(_BLOCK_BYTES):
                    limit.add_bytes(len(block))
                    if not has_candidate and member.filename.startswith("xl/worksheets/"):
                        has_candidate = CANDIDATE_PATTERN.search(tail + block) is not None
                        tail = block[-_OVERLAP_BYTES:]
    return has_candidate


def _has_merged_ranges(path: Path) -> bool:
    return path.suffix.lower() != ".ods"  # calamine does not read them


def _select_sheet(workbook: CalamineWorkbook, options: InputOptions) -> CalamineSheet:
    """Load the sheet that --sheet names, or else the only visible one with a table of numbers."""

    def load_sheet(name: str) -> CalamineSheet:
        return workbook.get_sheet_by_name(name, load_merged_cells=_has_merged_ranges(options.path))

    metadata = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in metadata]
    if options.sheet is not None:
        name_by_key = {str(number): name for number, name in enumerate(names, 1)}
        name_by_key |= {name.strip().casefold(): name for name in names}
        if (name := name_by_key.get(options.sheet.strip().casefold())) is None:
            raise ValueError(
                f"{options.path} has no sheet {options.sheet!r}. Pass --sheet with one of "
                f"{', '.join(map(repr, names))}."
            )
        return load_sheet(name)
    visible_names = [sheet.name for sheet in metadata if sheet.visible == SheetVisibleEnum.Visible]
    sheets = [sheet for sheet in map(load_sheet, visible_names) if sheet.height]
    if not sheets:
        raise ValueError(f"{options.path} has no rows in a visible sheet.")
    tables = list(filter(_has_numeric_table, sheets)) if len(sheets) > 1 else sheets
    if len(tables) > 1:
        raise ValueError(
            f"{options.path} has tables in several sheets. Pass --sheet with one of "
            f"{', '.join(repr(sheet.name) for sheet in tables)}."
        )
    return max(tables or sheets, key=lambda sheet: sheet.height * sheet.width)


def _has_numeric_table(sheet: CalamineSheet) -> bool:
    rows = list(format_head_rows(sheet.iter_rows()).values())
    return len(rows) >= _MIN_TABLE_ROW_COUNT and bool(
        find_numeric_indices(rows[len(rows) // 2 :], len(rows[0]))
    )
