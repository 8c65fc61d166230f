"""The rows of Parquet files as a DuckDB view, for output that Arrow cannot write.

Only DuckDB has the types INTERVAL, TIMETZ and VARIANT, and only Arrow has durations, decimal256 and named
time zones. So each column is read by the library that has its type.
"""

import re
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb import Error as DuckDBError

from gpuclust._io.parquet_dataset import ParquetDataset, ParquetFile
from gpuclust._io.sql import Connection, make_parquet_scan, make_sql_names, open_database

_TIMETZ = "TIME WITH TIME ZONE"
_ADVICE = "Give --output a name that ends in .csv or .npy."


def needs_duckdb(dataset: ParquetDataset) -> bool:
    """Whether DuckDB has to write the Parquet output. Arrow can write TIMETZ, if no column is TIME."""
    if _is_from_duckdb(dataset):
        return True
    names = _get_duckdb_names(dataset)
    return bool(names) and not all(
        _get_sql_types(dataset, field.name).keys() == {_TIMETZ} and field.type != pa.null()
        for field in dataset.schema
        if field.name in names or re.search(r"time\d\d\[", str(field.type))
    )


def _is_from_duckdb(dataset: ParquetDataset) -> bool:
    duckdb_types = dataset.files[0].duckdb_types
    return all(
        file.is_from_duckdb and file.schema.equals(dataset.schema) and file.duckdb_types == duckdb_types
        for file in dataset.files
    )


def _get_duckdb_names(dataset: ParquetDataset) -> list[str]:
    return [name for name in dataset.schema.names if any(name in file.duckdb_types for file in dataset.files)]


def _get_sql_types(dataset: ParquetDataset, name: str) -> dict[str, ParquetFile]:
    """A file for each type that the column `name` has, without the files in which it has no values."""
    return {
        file.duckdb_types.get(name) or str(file.schema.field(name).type): file
        for file in dataset.files
        if file.row_count and file.schema.field(name).type != pa.null()
    }


def load_dataset(dataset: ParquetDataset, convert_to_text: bool = True) -> Connection:
    """Make the view `input`, with the partition columns last. It can be scanned only once.

    With `convert_to_text`, a type that DuckDB would alter becomes text.
    """
    db, partition_arrays = open_database(), dataset.make_partition_arrays()
    sql_names = make_sql_names(len(dataset.schema) + len(partition_arrays))
    file_sql_names, partition_sql_names = sql_names[: len(dataset.schema)], sql_names[len(dataset.schema) :]
    duckdb_columns = {
        column: name
        for column, name in zip(file_sql_names, dataset.schema.names, strict=True)
        if name in _get_duckdb_names(dataset)
    }

    def convert_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = batch.rename_columns(file_sql_names).drop_columns(list(duckdb_columns))
        columns = list(map(_convert_column, batch.columns)) if convert_to_text else batch.columns
        return pa.record_batch(columns, names=batch.schema.names)

    if _is_from_duckdb(dataset):
        scan = make_parquet_scan([file.path for file in dataset.files], len(dataset.schema))
    else:
        schema = convert_batch(_make_empty_batch(dataset.schema)).schema
        db.register(
            "batches", pa.RecordBatchReader.from_batches(schema, map(convert_batch, dataset.read_batches()))
        )
        scan = "FROM batches"
        if duckdb_columns:
            scan += f" POSITIONAL JOIN ({_make_duckdb_scan(dataset, duckdb_columns)})"
    if partition_arrays:
        db.register("partitions", pa.table(list(partition_arrays.values()), names=partition_sql_names))
        scan += " POSITIONAL JOIN partitions"
    db.execute(f"CREATE VIEW input AS SELECT {', '.join(sql_names)} {scan}")
    return db


def _make_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names)


def _make_duckdb_scan(dataset: ParquetDataset, names_by_column: dict[str, str]) -> str:
    """SQL for some columns of all files. A column whose type differs between files becomes text."""
    casts = {
        name: "::VARCHAR" * (len(_get_sql_types(dataset, name)) > 1) for name in names_by_column.values()
    }
    scans, files = [], [file for file in dataset.files if file.row_count]
    for (schema, _), group in groupby(files, key=lambda file: (file.schema, file.duckdb_types)):
        selected = [
            f"NULL AS {column}"
            if schema.field(name).type == pa.null()
            else f"file.c{schema.get_field_index(name)}{casts[name]} AS {column}"
            for column, name in names_by_column.items()
        ]
        scan = make_parquet_scan([file.path for file in group], len(schema))
        scans.append(f"SELECT {', '.join(selected)} {scan}")
    return " UNION ALL ".join(scans)


def _convert_column(column: pa.Array) -> pa.Array:
    if pa.types.is_duration(column.type):
        return pc.binary_join_element_wise(column.cast(pa.string()), column.type.unit, "")
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    if pa.types.is_decimal256(column.type) or getattr(column.type, "tz", None):
        return column.cast(pa.string())
    return column


def check_duckdb_output(dataset: ParquetDataset) -> None:
    """Raise if DuckDB has to write the Parquet output, and would alter a column's type or name."""
    if _is_from_duckdb(dataset) or not needs_duckdb(dataset):
        return
    names = _get_duckdb_names(dataset)
    for name in names:
        if len(file_by_type := _get_sql_types(dataset, name)) > 1:
            types = " and ".join(f"{sql_type} in {file.path}" for sql_type, file in file_by_type.items())
            raise ValueError(f"column {name!r} is {types}, and no Parquet type holds both. {_ADVICE}")
    lower_names = [name.lower() for name in dataset.schema.names]
    for field in dataset.schema:
        is_renamed = not field.name or lower_names.count(field.name.lower()) > 1
        if is_renamed or (field.name not in names and not _is_type_kept(field)):
            raise ValueError(
                f"no Parquet writer keeps both the type of column {names[0]!r} and the "
                f"{'name' if is_renamed else f'type {field.type}'} of column {field.name!r}. {_ADVICE}"
            )


def _is_type_kept(field: pa.Field) -> bool:
    """Write an empty column with DuckDB, and compare the types without regard to their memory layout."""

    def normalize_type(arrow_type: pa.DataType) -> str:
        value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
        return re.sub(r"large_|_view| not null|\b(item|element): ", "", str(value_type))

    with TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "empty.parquet")
        try:
            open_database().from_arrow(pa.table({"c0": pa.nulls(0, field.type)})).write_parquet(str(path))
        except DuckDBError:
            return False
        return field.type == pa.null() or normalize_type(pq.read_schema(path).types[0]) == normalize_type(
            field.type
        )
