"""Detect a text file's separator, comments and header from its first lines.

DuckDB's detection is not used, because it drops rows silently: it skips those above a row with an extra
field, and treats those that start with # as comments.
"""

import csv
import io
import re
from dataclasses import dataclass, field
from itertools import islice, pairwise, takewhile
from typing import TYPE_CHECKING, NamedTuple, TextIO

from gpuclust._io.header import (
    HEAD_ROW_COUNT,
    Rows,
    count_title_rows,
    detect_header,
    find_modal_field_count,
    find_numeric_indices,
    starts_with_names,
)
from gpuclust._io.notation import is_number
from gpuclust._io.options import InputOptions
from gpuclust._io.text_file import collapse_gaps, has_binary_data

if TYPE_CHECKING:
    from _csv import Reader

_HEAD_CHARACTERS = 1 << 20  # holds a hundred rows of a wide file
# In order of preference. The comma is last, because it also splits 1,5;2,5 consistently.
_SEPARATORS = "\t;|,"
_COMMENT_MARKERS = "#", "%"
_TRIANGLE_LINE_COUNT = 8


class Dialect(NamedTuple):
    separator: str
    min_gap: int = 0  # positive for aligned columns, which `collapse_gaps` converts to tab-separated ones
    quote: str = '"'
    escape: str = '"'
    comment: str = ""

    def make_reader(self, file: TextIO) -> "Reader":
        escape = None if self.escape == self.quote else self.escape
        return csv.reader(
            file, delimiter=self.separator, quotechar=self.quote, escapechar=escape, skipinitialspace=True
        )

    def parse_rows(self, text: str) -> dict[int, list[str]]:
        """Return the first rows that are not blank, keyed by the line number on which each ends."""
        if self.min_gap:
            text = collapse_gaps(text, self.min_gap).decode()
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        reader = self.make_reader(io.StringIO(text))
        rows = ((reader.line_num, row) for row in reader if "".join(row).strip())
        return dict(islice(rows, HEAD_ROW_COUNT))


# The second allows single spaces within a field, as in New York.
_ALIGNED_DIALECTS = Dialect("\t", min_gap=1), Dialect("\t", min_gap=2)


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    skipped_line_count: int  # titles, comments and declarations at the top
    header: list[str] | None
    has_header_row: bool  # False if `header` comes from the skipped lines
    column_count: int
    numeric_indices: list[int]  # of the columns that hold mostly numbers in the first rows
    decimal_comma: bool = False
    title_line_count: int = 0  # of the skipped lines, those that were detected as a title
    exclusions: dict[int, str] = field(default_factory=dict)  # by index, the declared non-numeric columns


def read_head(file: TextIO) -> list[str]:
    lines = file.readlines(_HEAD_CHARACTERS)
    if has_binary_data("".join(lines)):
        raise UnicodeError
    return lines


def detect_layout(file: TextIO, options: InputOptions) -> CsvLayout:
    skipped_count = sum(1 for _ in islice(file, options.skip_lines or 0))
    lines, separator = read_head(file), options.separator
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\1*\n?', lines[0], re.IGNORECASE)):  # written for Excel
        lines, separator, skipped_count = lines[1:], separator or hint[1], skipped_count + 1
    comments = list(takewhile(lambda line: not line.strip() or line.lstrip()[0] in _COMMENT_MARKERS, lines))
    if len(comments) == len(lines):  # the first column has values such as #ff0000
        comments = []
    body = "".join(lines[len(comments) :])
    dialect = detect_dialect(body, separator)
    body_rows = list(dialect.parse_rows(body).values())
    if _is_ragged_triangle(lines[len(comments) :], dialect):
        raise ValueError(
            f"{options.path} is a triangle: the number of fields changes by one from each line to the next. "
            "For --metric precomputed, fill its short lines with NA, so that the matrix is square."
        )
    comment_count, header = _classify_comments(comments, body_rows, dialect, options.header)
    rows_by_line = dialect.parse_rows("".join(lines[comment_count:]))
    if not (rows := list(rows_by_line.values())):
        raise ValueError(f"{options.path} has no rows.")
    skipped_count += comment_count

    title_row_count = count_title_rows(rows, options.header)
    title_line_count = list(rows_by_line)[title_row_count - 1] if title_row_count else 0
    rows = rows[title_row_count:]
    field_count, _ = find_modal_field_count(rows)
    if short_row_count := len(list(takewhile(lambda row: len(row) < field_count, rows))):
        first_line = (" " if dialect.min_gap else dialect.separator).join(rows[0])
        skip_lines = skipped_count + list(rows_by_line)[short_row_count - 1]
        raise ValueError(
            f"{options.path} starts with {first_line[:60]!r}, which has fewer than the {field_count} fields "
            f"that most lines have. If it is a title or a comment, pass --skip-lines {skip_lines}. If not, "
            "name every column, or pass --separator ';' for one column with decimal commas."
        )
    has_header_row = header is None and detect_header(rows, options.header)
    return CsvLayout(
        dialect,
        skipped_count + title_line_count,
        rows[0] if has_header_row else header,
        has_header_row,
        len(rows[0]),
        find_numeric_indices(rows[has_header_row:], len(rows[0])),
        dialect.separator == ";" and _has_decimal_commas(rows),
        title_line_count,
    )


def _is_ragged_triangle(lines: list[str], detected_dialect: Dialect) -> bool:
    """Whether the first rows after a header are numbers, with one field more, or fewer, in each.

    `detect_dialect` expects equal field counts, so it may have missed the separator of such rows.
    """
    head = "".join(lines[:_TRIANGLE_LINE_COUNT])
    for dialect in (detected_dialect, *map(Dialect, _SEPARATORS), _ALIGNED_DIALECTS[0]):
        rows = list(dialect.parse_rows(head).values())[1:]
        steps = {len(row) - len(previous) for previous, row in pairwise(rows)}
        if (
            len(rows) > 2
            and steps in ({1}, {-1})
            and all(is_number(cell) for row in rows for cell in row[1:])
        ):
            return True
    return False


def detect_dialect(head: str, separator: str | None) -> Dialect:
    """`separator` is the value of --separator. A space selects aligned columns."""

    def parse_rows(dialect: Dialect) -> Rows:
        return list(dialect.parse_rows(head).values())

    def score_dialect(dialect: Dialect) -> tuple[bool, int]:
        """Higher is better: the dialect splits the rows, and most of them into the same number of fields."""
        field_count, row_count = find_modal_field_count(parse_rows(dialect))
        return field_count > 1, row_count

    if separator == " ":
        return max(_ALIGNED_DIALECTS, key=score_dialect)
    if separator is not None:
        separator = separator.replace(r"\t", "\t")
        if len(separator) != 1 or separator in '"\r\n':
            raise ValueError(rf"--separator must be one character, or \t for a tab; got {separator!r}.")
        return Dialect(separator)
    delimited = max(map(Dialect, _SEPARATORS), key=score_dialect)
    aligned = max(_ALIGNED_DIALECTS, key=score_dialect)
    delimited_score, aligned_score = score_dialect(delimited), score_dialect(aligned)
    if not aligned_score[0] or aligned_score < delimited_score:
        return delimited
    # Spaces also occur in names, in dates and in 1 234.
    aligned_rows, delimited_rows = parse_rows(aligned), parse_rows(delimited)
    aligned_fraction, delimited_fraction = map(_compute_number_fraction, (aligned_rows, delimited_rows))
    if aligned_score > delimited_score:
        is_aligned = aligned_fraction > 0 and (delimited_score[0] or delimited_fraction < 1)
    else:  # as for 1,5  2,5
        is_aligned = aligned_fraction == 1 and delimited_fraction < 1
    return aligned if is_aligned else delimited


def _compute_number_fraction(rows: Rows) -> float:
    """The fraction of numbers among the cells that are not empty, in the second half of `rows`."""
    cells = [cell for row in rows[len(rows) // 2 :] for cell in row if cell.strip()]
    return sum(map(is_number, cells)) / max(1, len(cells))


def _classify_comments(
    lines: list[str], body_rows: Rows, dialect: Dialect, header: bool | None
) -> tuple[int, list[str] | None]:
    """Return how many of the leading `lines` with a comment marker to skip, and the names found in them.

    The last of them may be data rows, as in #ff0000,1,2, or the header, as in "# x,y" and "% change,x".
    """
    field_count, _ = find_modal_field_count(body_rows)
    numeric_indices = find_numeric_indices(body_rows, field_count)
    if not body_rows or (numeric_indices and starts_with_names(body_rows)):
        return len(lines), None
    comment_count = len(lines)
    for index in reversed(range(len(lines))):
        # In aligned columns, a marker on its own is not a field.
        line = re.sub(r"^\s*[#%]+\s", "", lines[index]) if dialect.min_gap else lines[index]
        for row in dialect.parse_rows(line).values():
            if len(row) != field_count or not all(cell.strip() for cell in row[1:2]):
                return comment_count, None
            if numeric_indices and line == lines[index] and not starts_with_names([row, *body_rows]):
                if not is_number(row[0].lstrip("#% ")) or row[0] in _COMMENT_MARKERS:
                    comment_count = index
                    continue
            elif header is not False and starts_with_names([row, *body_rows]):
                return (index, None) if line == lines[index] else (comment_count, row)
            return comment_count, None
    return comment_count, None


def _has_decimal_commas(rows: Rows) -> bool:
    """Whether some comma cannot be a thousands separator, and no number has a point."""
    numbers = [cell.strip() for row in rows for cell in row if is_number(cell)]
    has_unambiguous_comma = any(re.search(r",([0-9]{1,2}|[0-9]{4,})$", number) for number in numbers)
    return has_unambiguous_comma and not any("." in number for number in numbers)
