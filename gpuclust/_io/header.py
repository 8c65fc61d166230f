"""Find the header among the first rows of a text file or a worksheet."""

import re
from collections import Counter

from gpuclust._io.notation import MISSING_PATTERN, is_number

HEAD_ROW_COUNT = 100  # enough that a few irregular rows do not change the majority
_MAX_TITLE_ROW_COUNT = 20  # more are as likely another table

Rows = list[list[str]]  # none of which is blank


def find_modal_field_count(rows: Rows) -> tuple[int, int]:
    """Return the most common field count, and the number of rows that have it."""
    return Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)


def find_numeric_indices(rows: Rows, column_count: int) -> list[int]:
    """The indices of the columns in which at least half of the cells are numbers."""
    columns = zip(*(row for row in rows if len(row) == column_count), strict=True)
    return [index for index, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) >= len(cells)]


def count_title_rows(rows: Rows, header: bool | None) -> int:
    """Count the short or mostly empty rows at the top, if a header follows, which proves they are no data."""
    field_count, _ = find_modal_field_count(rows)
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    max_count = max(count for count, row in zip(filled_counts, rows, strict=True) if len(row) == field_count)
    min_count = min(max_count, max(3, max_count // 2 + 1))
    index = next(
        index
        for index, row in enumerate(rows)
        if len(row) == field_count and filled_counts[index] >= min_count
    )
    if header is False or not 0 < index <= _MAX_TITLE_ROW_COUNT:
        return 0
    if headings := _get_numeric_column_headings(rows[index:]):
        return index if _are_names(headings) or _could_be_header(headings) else 0
    return index if max(filled_counts[:index]) == 1 and _are_names(rows[index]) else 0


def starts_with_names(rows: Rows) -> bool:
    """Whether the first row has text in the columns that are numeric in the others."""
    return _are_names(_get_numeric_column_headings(rows) or rows[0])


def detect_header(rows: Rows, header: bool | None) -> bool:
    """Whether the first row is a header, unless `header` says so. Raise if that is ambiguous."""
    if header is not None:
        return header
    first_row = rows[0]
    has_pandas_default_names = first_row == ["", *map(str, range(len(first_row) - 1))]
    if starts_with_names(rows) or has_pandas_default_names:
        return True
    headings = _get_numeric_column_headings(rows) or first_row
    if all(map(is_number, headings)) and not _could_be_header(headings):
        return False
    raise ValueError(
        f"cannot tell whether the first line ({', '.join(first_row)[:60]}) is a header or data. "
        "Pass --header or --no-header."
    )


def _get_numeric_column_headings(rows: Rows) -> list[str]:
    return [rows[0][index] for index in find_numeric_indices(rows[1:], len(rows[0]))]


def _are_names(cells: list[str]) -> bool:
    are_missing_values = all(re.fullmatch(rf"{MISSING_PATTERN}|\s*[-+]?inf\s*", cell) for cell in cells)
    return not are_missing_values and not any(map(is_number, cells))


def _could_be_header(cells: list[str]) -> bool:
    """Whether `cells` are years or consecutive integers, which are common column names."""
    if len(cells) < 2 or not all(re.fullmatch(r"\s*[0-9]{1,9}\s*", cell) for cell in cells):
        return False
    values = [int(cell) for cell in cells]
    are_consecutive = values == list(range(values[0], values[0] + len(values)))
    return are_consecutive or all(1800 <= value <= 2100 for value in values)
