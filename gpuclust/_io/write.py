"""Write the input's rows with their labels."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

import duckdb
import numpy as np

from gpuclust._io.notation import NUMBER_PATTERN, is_number
from gpuclust._io.paths import PARQUET_SUFFIXES
from gpuclust._io.sql import Connection, make_sql_names, open_database, quote_identifier, quote_literal
from gpuclust._io.table import SKIPPED_LABEL, AddedColumns, Table
from gpuclust._utils.sparse import is_sparse

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet evaluates a cell that starts like this, unless it is a number. A lone sign is text.
_FORMULA_PATTERN = r"^\s*[-=+@]\s*\S"


def _replace_sparse_cells(table: Table) -> Table:
    """A sparse matrix could be terabytes as a table, so the output has each row's index instead."""
    if not is_sparse(table.X):
        return table
    indices = np.arange(len(table.X) + len(table.skipped_indices))[:, None]
    return table._replace(names=["row"], feature_names=["row"], cells=indices)


def write_labels(
    path: Path, table: Table, labels: np.ndarray, extra_columns: Mapping[str, np.ndarray] | None = None
) -> str:
    """Write the input's rows, `labels`, then `extra_columns`, each of which has a number per row of X.

    A name that is taken gets a suffix. Return the name of the column that holds the labels, which is empty
    for .npy. That format has the labels alone.
    """
    table, insertion_indices = _replace_sparse_cells(table), table.get_insertion_indices()
    if path.suffix == ".npy":
        np.save(path, np.insert(labels, insertion_indices, SKIPPED_LABEL))
        return ""
    skipped_mask = np.insert(np.zeros(len(labels), bool), insertion_indices, True)
    added_columns: AddedColumns = {}
    for stem, values in {"cluster": labels, **(extra_columns or {})}.items():
        values = np.insert(values, insertion_indices, 0)
        name = find_unused_name(stem, [*table.names, *added_columns])
        added_columns[name] = np.ma.masked_array(values, skipped_mask | np.isnan(values))
    if path.suffix.lower() == ".xlsx":
        from gpuclust._io.workbook_writer import write_workbook

        write_workbook(path, load_rows(table), table, added_columns)
    elif path.suffix.lower() in PARQUET_SUFFIXES:
        _write_parquet(path, table, added_columns)
    else:
        _write_text(path, table, added_columns)
    return next(iter(added_columns))


def check_output_size(path: Path, table: Table) -> None:
    """Raise before the fit if the format of `path` cannot hold the rows or the column types of `table`."""
    table = _replace_sparse_cells(table)
    if path.suffix.lower() == ".xlsx":
        from gpuclust._io.workbook_writer import check_size

        check_size(table.X.shape[0] + len(table.skipped_indices), len(table.names) + 1)
    elif path.suffix.lower() in PARQUET_SUFFIXES and not table.is_text:
        from gpuclust._io.parquet_dataset import ParquetDataset
        from gpuclust._io.parquet_view import check_duckdb_output

        if isinstance(table.cells, ParquetDataset):
            check_duckdb_output(table.cells)


def find_unused_name(stem: str, names: Iterable[str]) -> str:
    existing_names = {name.lower() for name in names}  # SQL engines ignore case
    candidates = (f"{stem}_{suffix}" if suffix > 1 else stem for suffix in count(1))
    return next(name for name in candidates if name.lower() not in existing_names)


def load_rows(table: Table) -> Connection:
    """A connection whose view `input` has all the cells."""
    if isinstance(table.cells, duckdb.DuckDBPyConnection):
        return table.cells
    if not isinstance(array := table.cells, np.ndarray):
        from gpuclust._io.parquet_dataset import ParquetDataset
        from gpuclust._io.parquet_view import load_dataset

        assert isinstance(table.cells, ParquetDataset)
        return load_dataset(table.cells)
    # DuckDB supports neither float16 nor a non-native byte order.
    dtype = np.dtype(np.float32) if array.dtype.char == "e" else array.dtype.newbyteorder("=")
    db = open_database()
    db.register(
        "input", dict(zip(make_sql_names(array.shape[1]), np.ascontiguousarray(array.T, dtype), strict=True))
    )
    return db


def _copy_rows(
    path: Path, db: Connection, cells: list[str], added_columns: AddedColumns, options: str
) -> None:
    arrays, added_cells = dict[str, np.ndarray](), []
    for index, (name, column) in enumerate(added_columns.items()):
        arrays |= {f"value{index}": column.data, f"mask{index}": np.ma.getmaskarray(column)}
        added_cells.append(f"CASE WHEN NOT mask{index} THEN value{index} END AS {quote_identifier(name)}")
    db.register("added", arrays)
    db.execute(f"""
        COPY (SELECT {", ".join(cells + added_cells)} FROM input POSITIONAL JOIN added)
        TO {quote_literal(path.absolute())} ({options})
    """)


def _write_parquet(path: Path, table: Table, added_columns: AddedColumns) -> None:
    """Write with DuckDB, which avoids a conversion to Arrow, unless it would alter a name or a type."""
    # Parquet readers reject a repeated name.
    names = table.header if table.header and len(set(table.header)) == len(table.header) else table.names
    sql_names = make_sql_names(len(names))
    if isinstance(table.cells, duckdb.DuckDBPyConnection | np.ndarray):
        db = load_rows(table)
        # DuckDB renames a blank name, and names that differ only in case.
        if not all(names) or len({name.lower() for name in names}) < len(names):
            from gpuclust._io.arrow_writer import write_relation

            write_relation(path, db.sql(f"SELECT {', '.join(sql_names)} FROM input"), names, added_columns)
            return
    else:
        from gpuclust._io import parquet_view
        from gpuclust._io.arrow_writer import write_dataset
        from gpuclust._io.parquet_dataset import ParquetDataset

        assert isinstance(table.cells, ParquetDataset)
        if not parquet_view.needs_duckdb(table.cells):
            write_dataset(path, table.cells, added_columns)
            return
        parquet_view.check_duckdb_output(table.cells)
        db = parquet_view.load_dataset(table.cells, convert_to_text=False)
    cells = [f"{column} AS {quote_identifier(name)}" for column, name in zip(sql_names, names, strict=True)]
    _copy_rows(path, db, cells, added_columns, "FORMAT parquet")


def _write_text(path: Path, table: Table, added_columns: AddedColumns) -> None:
    """The header is formatted here, because DuckDB would rename a blank or repeated name."""
    separator, header = _SEPARATORS[path.suffix], io.StringIO()
    column_names = map(escape_formula, table.header or table.names)
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow([*column_names, *added_columns])
    numeric_names = set(() if len(table.skipped_indices) else table.feature_names)
    cells = [
        column if name in numeric_names else _make_escaped_sql(column)
        for name, column in zip(table.names, make_sql_names(len(table.names)), strict=True)
    ]
    prefix = quote_literal(header.getvalue())
    options = f"FORMAT csv, DELIMITER '{separator}', HEADER false, PREFIX {prefix}, SUFFIX '\n'"
    _copy_rows(path, load_rows(table), cells, added_columns, options)


def escape_formula(text: str) -> str:
    return f"'{text}" if re.search(_FORMULA_PATTERN, text) and not is_number(text) else text


def _make_escaped_sql(column: str) -> str:
    """SQL for a column with an apostrophe before any cell that a spreadsheet would evaluate as a formula."""
    text = f"{column}::VARCHAR"
    return f"""
        CASE WHEN regexp_matches({text}, {quote_literal(_FORMULA_PATTERN)})
            AND NOT regexp_full_match({text}, {quote_literal(NUMBER_PATTERN)})
        THEN '''' || {text} ELSE {text} END AS {column}
    """
