"""Read a text file. Its cells are kept as text, so that the output repeats them unchanged."""

import csv
import mmap
import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuclust._io import arff
from gpuclust._io.cell_table import extract_table
from gpuclust._io.columns import Selector
from gpuclust._io.compression import get_uncompressed_name
from gpuclust._io.csv_layout import CsvLayout, detect_layout
from gpuclust._io.notation import Notation, is_number
from gpuclust._io.options import InputOptions
from gpuclust._io.paths import COMPRESSION_MODULES
from gpuclust._io.sql import Connection, make_sql_names, open_database, quote_literal, quote_path
from gpuclust._io.sql_input import TextHints
from gpuclust._io.table import Table, describe_title
from gpuclust._io.text_file import copy_text, make_decoding_error, open_text
from gpuclust._io.text_input import TextInput

_SCAN_BLOCK_BYTES = 1 << 17  # fits in the L2 cache with its masks
_MAX_LINE_BYTES = 1 << 21  # DuckDB rejects a longer record


class _ParserStateError(ValueError):
    """DuckDB met mixed line endings or a stray quote. It reports neither the cause nor the line."""


def read_text_table(options: InputOptions, selector: Selector) -> Table:
    suffix = Path(get_uncompressed_name(options.path)).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson", ".xml", ".html"):
        raise ValueError(f"{suffix} files are not supported. Save the table as CSV, .xlsx or Parquet.")
    with open_text(options) as file:
        layout = (arff.parse_layout if suffix == ".arff" else detect_layout)(file, options)
    has_detected_comma = options.decimal_comma is None and layout.decimal_comma
    if has_detected_comma:
        options = replace(options, decimal_comma=True)
    try:
        cells = _load_text(options, layout, convert_newlines=layout.dialect.min_gap > 0)
    except _ParserStateError:
        cells = _load_text(options, layout, convert_newlines=True)
    exclusions = {cells.names[index]: reason for index, reason in layout.exclusions.items()}
    separator = "," if suffix == ".arff" else layout.dialect.separator
    table = extract_table(cells, options, selector, separator, exclusions)
    return table._replace(
        decimal_mark="," if has_detected_comma else table.decimal_mark,
        notes=tuple(describe_title(layout.title_line_count)),
        is_text=True,
        notation=cells.notation,
    )


def _load_text(options: InputOptions, layout: CsvLayout, convert_newlines: bool) -> TextInput:
    is_plain = options.encoding in (None, "utf-8") and options.path.suffix.lower() not in COMPRESSION_MODULES
    if is_plain and not (layout.skipped_line_count or convert_newlines):
        return _load_utf8_file(options.path, options, layout)
    with TemporaryDirectory() as temp_directory:
        path, newline = Path(temp_directory, "input"), None if convert_newlines else ""
        copy_text(options, path, layout.skipped_line_count, layout.dialect.min_gap, newline)
        return _load_utf8_file(path, options, layout)


def _load_utf8_file(path: Path, options: InputOptions, layout: CsvLayout) -> TextInput:
    db, dialect = open_database(), layout.dialect
    types = ", ".join(f"{column}: 'VARCHAR'" for column in make_sql_names(layout.column_count))
    try:
        rows = db.sql(f"""
            FROM read_csv(
                {quote_path(path)}, columns = {{{types}}}, delim = {quote_literal(dialect.separator)},
                quote = {quote_literal(dialect.quote)}, escape = {quote_literal(dialect.escape)},
                comment = {quote_literal(dialect.comment)}, header = false, auto_detect = false,
                compression = 'none', hive_partitioning = false, allow_quoted_nulls = false,
                store_rejects = true
            )
        """).to_arrow_table()
    except duckdb.InvalidInputException as error:
        if "state machine" not in str(error):
            raise
        raise _ParserStateError(f"{options.path} has a stray quote. Save it again.") from None
    _check_rejected_lines(db, options, layout)
    with path.open("rb") as raw_file, mmap.mmap(raw_file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        has_quote, hints = content.find(dialect.quote.encode()) >= 0, _scan_content(content, layout)
    cells = TextInput(
        db, _select_data_rows(rows, layout), layout.header, Notation.from_options(options), hints
    )
    if has_quote and _has_multiline_cell(rows):
        _check_multiline_records(path, options.path, layout)
    return cells


def _scan_content(content: mmap.mmap, layout: CsvLayout) -> TextHints:
    """Search the bytes below the header, which is much faster than testing each cell in SQL."""
    line_break = re.search(rb"[^\r\n][\r\n]", content) if layout.has_header_row else None
    start = line_break.start() + 1 if line_break else 0
    return TextHints(
        may_have_point=content.find(b".", start) >= 0,
        may_have_leading_zero=_may_have_leading_zero(content, start, layout.dialect.separator),
        may_be_malformed=content.find(b"_", start) >= 0
        or (content.find(b"+", start) >= 0 and content.find(b"+-", start) >= 0),
    )


def _may_have_leading_zero(content: mmap.mmap, start: int, separator: str) -> bool:
    """Whether "0" and a digit follow a byte that is not part of a number, at or after offset `start`."""
    if separator in "0123456789.":
        return True
    for offset in range(start, len(content), _SCAN_BLOCK_BYTES):
        # Blocks overlap by two bytes, so that no match spans a boundary.
        prefix = b"\n" if offset == start else b""
        block = np.frombuffer(prefix + content[offset : offset + _SCAN_BLOCK_BYTES + 2], np.uint8)
        is_digit = (block >= ord("0")) & (block <= ord("9"))
        is_boundary = ~is_digit & (block != ord("."))
        if (is_boundary[:-2] & (block[1:-1] == ord("0")) & is_digit[2:]).any():
            return True
    return False


def _select_data_rows(rows: pa.Table, layout: CsvLayout) -> pa.Table:
    """Return the rows below the header, including those in which every cell is empty.

    DuckDB omits blank lines unless the file has one column. Then they are null, and each is a missing value
    unless it is above or below all other lines.
    """
    if layout.column_count == 1:
        indices = pc.indices_nonzero(rows.column(0).is_valid().combine_chunks())
        rows = rows[indices[0].as_py() : indices[-1].as_py() + 1] if len(indices) else rows[:0]
    if layout.header and layout.has_header_row:
        # The header is the first row that is not empty, so one of its named columns locates it.
        column = rows.column(next(index for index, name in enumerate(layout.header) if name.strip()))
        rows = rows[
            next((index for index, cell in enumerate(column, 1) if (cell.as_py() or "").strip()), 0) :
        ]
    return rows


def _has_multiline_cell(rows: pa.Table) -> bool:
    """Search the buffer in which each chunk stores its strings, which is faster than testing each cell."""
    contents = (bytes(chunk.buffers()[2] or b"") for column in rows.columns for chunk in column.chunks)
    return any(b"\n" in content or b"\r" in content for content in contents)


def _check_multiline_records(path: Path, display_path: Path, layout: CsvLayout) -> None:
    """Raise if a quoted cell spans data rows, as happens between two stray quotes, which is valid CSV."""

    def is_data_row(line: str) -> bool:
        fields = line.split(layout.dialect.separator)
        if len(fields) != layout.column_count:
            return False
        number_count = sum(is_number(fields[index]) for index in layout.numeric_indices)
        return 2 * number_count >= max(1, len(layout.numeric_indices))

    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_BYTES))
    merged_spans, multiline_count = [], 0
    with path.open(encoding="utf-8-sig") as file:
        reader, first_line = layout.dialect.make_reader(file), 1
        for record in reader:
            if reader.line_num > first_line:
                multiline_count += 1
                lines = list(filter(None, layout.dialect.separator.join(record).split("\n")))
                data_row_count = sum(map(is_data_row, lines))
                if data_row_count >= min(2, layout.column_count) and 2 * data_row_count > len(lines):
                    merged_spans.append((first_line, reader.line_num))
            first_line = reader.line_num + 1
    # If most cells with line breaks are free text, the file's writer quotes correctly.
    if merged_spans and 2 * len(merged_spans) >= multiline_count:
        first_line, last_line = merged_spans[0]
        raise ValueError(
            f"line {first_line} of {display_path} opens a quote that closes on line {last_line}, which would "
            'merge the data rows between them. Remove the quote, or escape it as in "5"" disk". If one cell '
            "does hold those lines, save the table as Parquet."
        )


def _check_rejected_lines(db: Connection, options: InputOptions, layout: CsvLayout) -> None:
    rejected = db.execute(r"""
        SELECT line, csv_line, error_type, error_message FROM reject_errors
        WHERE NOT regexp_full_match(csv_line, '\s*') ORDER BY line, column_idx DESC LIMIT 1
    """).fetchall()
    for line, text, error_type, error_message in rejected:
        if error_type in ("INVALID ENCODING", "INVALID UNICODE"):
            raise make_decoding_error(options)
        text = text.strip().replace("\t", " ") if layout.dialect.min_gap else text.strip()
        hint = "" if layout.dialect.comment else ", or see --separator and --skip-lines"
        raise ValueError(
            f"line {line} of {options.path} ({text[:60]!r}) cannot be read. {error_message.rstrip('.')}. "
            f"Correct the line{hint}."
        )
