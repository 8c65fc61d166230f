"""DuckDB connections and SQL quoting, shared by the readers and the writers."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb

type Connection = duckdb.DuckDBPyConnection


def open_database() -> Connection:
    import duckdb

    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute("SET enable_progress_bar = false")
    return db


@contextmanager
def convert_duckdb_errors() -> Iterator[None]:
    """Reraise a DuckDB error as ValueError with its first line. The rest suggests SQL options."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def make_sql_names(column_count: int) -> list[str]:
    """The columns of the view `input` are named by index, because DuckDB treats `x` and `X` as one name."""
    return [f"c{index}" for index in range(column_count)]


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def quote_path(path: Path) -> str:
    """Escape glob characters and make `path` absolute, so DuckDB cannot take it for a URL or expand `~`."""
    return quote_literal(glob.escape(str(path.absolute())))


def make_parquet_scan(paths: Iterable[Path], column_count: int) -> str:
    """SQL for the rows of Parquet files with equal schemas. Nothing is inferred from the paths."""
    return f"""
        FROM read_parquet([{", ".join(map(quote_path, paths))}], hive_partitioning = false)
        AS file({", ".join(make_sql_names(column_count))})
    """
