"""Read the features of Parquet files. Each file is converted separately, so it keeps its own types."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpuclust._io import identifiers
from gpuclust._io.columns import (
    LEADING_ZEROS,
    PANDAS_INDEX,
    Columns,
    ColumnSelection,
    Exclusions,
    Selector,
    find_sql_exclusions,
)
from gpuclust._io.decimal_mark import check_decimal_point
from gpuclust._io.matrix import extract_sql_features
from gpuclust._io.notation import Notation
from gpuclust._io.options import InputOptions
from gpuclust._io.parquet_dataset import (
    MapFunction,
    ParquetDataset,
    ParquetFile,
    name_file_in_errors,
    open_dataset,
)
from gpuclust._io.paths import PartitionValues
from gpuclust._io.sql import Connection, make_parquet_scan, make_sql_names, open_database, quote_literal
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.table import Table, make_unique_names

_MIN_FILE_ROWS_FOR_ROW_NUMBERS = 3  # in smaller files, integers can be consecutive by chance


def read_parquet_table(
    options: InputOptions, partitions: dict[Path, PartitionValues], selector: Selector
) -> Table:
    dataset = open_dataset(partitions)
    selection = select_dataset_columns(options, dataset, selector)
    tables = [read_file(options, selection, file) for file in dataset.files if file.row_count]
    return merge_tables(tables, [len(table.X) for table in tables], dataset)._replace(X=_stack_blocks(tables))


def _stack_blocks(tables: list[Table]) -> np.ndarray:
    """Concatenate the matrices of `tables`, and empty that list so that each is freed once it is copied."""
    if len(tables) == 1:
        return tables.pop().X
    stop, dtype = sum(len(table.X) for table in tables), np.result_type(*{table.X.dtype for table in tables})
    X = np.empty((stop, len(tables[0].feature_names)), dtype)
    while tables:
        block = tables.pop().X
        X[stop - len(block) : stop] = block
        stop -= len(block)
    return X


def merge_tables(tables: list[Table], row_counts: list[int], dataset: ParquetDataset) -> Table:
    """Combine the results of `read_file`, except for X. `row_counts` has the length of each one's X."""
    offsets = np.cumsum(
        [0, *(count + len(table.skipped_indices) for count, table in zip(row_counts, tables, strict=True))]
    )
    header = [*dataset.schema.names, *dataset.partition_columns]
    return Table(
        X=tables[0].X[:0].copy(),
        feature_names=tables[0].feature_names,
        exclusions=tables[0].exclusions | dict.fromkeys(dataset.partition_columns, "in the directory names"),
        names=make_unique_names(header),
        header=header,
        cells=dataset,
        skipped_indices=np.concatenate(
            [offset + table.skipped_indices for offset, table in zip(offsets, tables, strict=False)]
        ),
        most_invalid_column=max(tables, key=lambda table: len(table.skipped_indices)).most_invalid_column,
    )


@cache
def _get_shared_database() -> Connection:
    """Opening a database takes longer than reading a small file. Each cursor has its own temporary views."""
    db = open_database()
    db.execute("SET enable_external_file_cache = false")
    return db


def _open_cells(options: InputOptions, file: ParquetFile) -> SqlInput:
    """A duration is not a number here. DuckDB would read it as a count, in a unit that varies by file."""
    sql_names = make_sql_names(len(file.schema))
    selected = [
        f"{column} || {quote_literal(field.type.unit)} AS {column}"
        if pa.types.is_duration(field.type)
        else column
        for column, field in zip(sql_names, file.schema, strict=True)
    ]
    db = _get_shared_database().cursor()
    db.execute("SET enable_progress_bar = false")
    scan = make_parquet_scan([file.path], len(sql_names))
    db.execute(f"CREATE TEMP VIEW input AS SELECT {', '.join(selected)} {scan}")
    cells = SqlInput(db, file.schema.names, Notation.from_options(options))
    for name, field in zip(cells.names, file.schema, strict=True):
        if pa.types.is_duration(field.type):
            cells.types[name] = "DURATION"
    return cells


def _find_file_exclusions(options: InputOptions, detect_row_numbers: bool, file: ParquetFile) -> Exclusions:
    header, index_names = file.schema.names, file.get_pandas_index_names()
    index_columns = {index for index, name in enumerate(header) if name in index_names}
    with name_file_in_errors(file.path):
        return find_sql_exclusions(
            _open_cells(options, file),
            index_columns | identifiers.find_index_columns(header),
            detect_row_numbers,
        )


def _find_exclusions(options: InputOptions, dataset: ParquetDataset, map_files: MapFunction) -> Exclusions:
    """Each file is examined separately, since row numbers may restart.

    A column is excluded if every file excludes it, or if one has leading zeros or a pandas index in it.
    """
    files = sorted((file for file in dataset.files if file.row_count), key=lambda file: -file.row_count)
    detect_row_numbers = (
        sum(file.row_count for file in files) >= identifiers.MIN_ROWS_FOR_ROW_NUMBERS
        and files[0].row_count >= _MIN_FILE_ROWS_FOR_ROW_NUMBERS
    )
    exclusions_by_file = list(map_files(partial(_find_file_exclusions, options, detect_row_numbers), files))
    exclusions = {}
    for name in make_unique_names(dataset.schema.names):
        reasons = [file_exclusions.get(name) for file_exclusions in exclusions_by_file]
        if conclusive := [reason for reason in (PANDAS_INDEX, LEADING_ZEROS) if reason in reasons]:
            exclusions[name] = conclusive[0]
        elif all(reasons):
            exclusions[name] = reasons[0]
    return exclusions


def select_dataset_columns(
    options: InputOptions, dataset: ParquetDataset, selector: Selector, map_files: MapFunction = map
) -> ColumnSelection:
    if not any(file.row_count for file in dataset.files):
        raise ValueError(f"{options.path} has no rows.")
    names = make_unique_names(dataset.schema.names)
    return selector(Columns(names, True, partial(_find_exclusions, options, dataset, map_files)))


def read_file(options: InputOptions, selection: ColumnSelection, file: ParquetFile) -> Table:
    """The result has no `cells`, so it can be pickled."""
    with name_file_in_errors(file.path):
        cells = _open_cells(options, file)
        table = extract_sql_features(cells, selection, options.skip_bad_rows)
        check_decimal_point(cells, table, options, separator=None)
    return table._replace(cells=None)
