"""Parquet files as one Arrow table, whose columns keep their names, types and values."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuclust._io.paths import PartitionValues
from gpuclust._io.sql import make_parquet_scan, open_database

_BATCH_ROW_COUNT = 1 << 17  # also the size of a row group in the output
_DUCKDB_TYPE = re.compile(r'(?<!")\b(INTERVAL|VARIANT|TIME WITH TIME ZONE)\b(?![" ]\w)')

MapFunction = Callable[[Callable, list], Iterable]  # `map`, or its equivalent on a Dask cluster


class ParquetFile(NamedTuple):
    path: Path
    schema: pa.Schema
    row_count: int
    is_from_duckdb: bool
    duckdb_types: dict[str, str]  # by column name, the types that Arrow reads as bytes, a struct or TIME

    def get_pandas_index_names(self) -> list[str]:
        metadata = json.loads((self.schema.metadata or {}).get(b"pandas", "{}"))
        return [name for name in metadata.get("index_columns", []) if isinstance(name, str)]


class ParquetDataset(NamedTuple):
    files: list[ParquetFile]
    # Types that hold the values of every file. A column in `duckdb_types` is null if the files differ in it.
    schema: pa.Schema
    partition_columns: dict[str, list[str | None]]  # by name, the value for each file

    def read_batches(self) -> Iterator[pa.RecordBatch]:
        """The rows in order, with `schema`."""
        for file in self.files:
            with _open_file(file.path) as reader:
                for batch in reader.iter_batches(_BATCH_ROW_COUNT):
                    if batch.schema.names != self.schema.names:
                        batch = batch.select(self.schema.names)
                    columns = [
                        pa.nulls(len(batch)) if field.type == pa.null() else column
                        for field, column in zip(self.schema, batch.columns, strict=True)
                    ]
                    yield pa.record_batch(columns, schema=self.schema)

    def make_partition_arrays(self) -> dict[str, pa.DictionaryArray]:
        """The partition columns, with an entry for each row."""
        if not self.partition_columns:
            return {}
        file_indices = np.arange(len(self.files), dtype=np.int32).repeat(
            [file.row_count for file in self.files]
        )
        return {
            name: pa.array(values, pa.string()).dictionary_encode().take(file_indices)
            for name, values in self.partition_columns.items()
        }


@contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, pa.ArrowException) as error:
        if type(error).__module__.startswith("gpuclust."):  # callers rely on its type and attributes
            error.args = (f"{path}: {error}",)
            raise
        raise ValueError(f"{path}: {error}") from None


def _open_file(path: Path) -> pq.ParquetFile:
    # Spark's INT96 timestamps have microseconds. In nanoseconds, a date such as 9999-12-31 would overflow.
    return pq.ParquetFile(pa.OSFile(str(path.absolute())), coerce_int96_timestamp_unit="us")


def _read_footer(path: Path) -> ParquetFile:
    with name_file_in_errors(path), _open_file(path) as reader:
        metadata = reader.metadata
        schema, duckdb_types = reader.schema_arrow, {}
        if re.search(r"\((Interval|Variant|Time\(isAdjustedToUTC=true)", str(reader.schema)):
            sql_types = map(str, open_database().sql(make_parquet_scan([path], len(schema))).types)
            duckdb_types = {
                name: sql_type
                for name, sql_type in zip(schema.names, sql_types, strict=True)
                if _DUCKDB_TYPE.search(sql_type)
            }
        return ParquetFile(path, schema, metadata.num_rows, "DuckDB" in metadata.created_by, duckdb_types)


def open_dataset(partitions: dict[Path, PartitionValues], map_files: MapFunction = map) -> ParquetDataset:
    """A directory's name adds a column only if the files have none of that name."""
    files = list(map_files(_read_footer, list(partitions)))
    schema = _unify_schemas(files)
    keys = dict.fromkeys(key for partition in partitions.values() for key in partition)
    partition_columns = {
        key: [partition.get(key) for partition in partitions.values()]
        for key in keys
        if key not in schema.names
    }
    return ParquetDataset(files, schema, partition_columns)


def _unify_schemas(files: list[ParquetFile]) -> pa.Schema:
    first = files[0]
    for file in files:
        if differing := sorted(set(file.schema.names) ^ set(first.schema.names)):
            raise ValueError(f"only one of {first.path} and {file.path} has the column {differing[0]!r}.")
    if all(file.schema.equals(first.schema) for file in files):
        return first.schema.with_metadata(_select_metadata(first.schema.metadata or {}, len(files)))
    return pa.schema([(name, _unify_column_types(files, name)) for name in first.schema.names])


def _select_metadata(metadata: dict[bytes, bytes], file_count: int) -> dict[bytes, bytes]:
    """The entries that stay true once a column is added. Spark's copy of the schema would hide it."""
    selected = {}
    if b"pandas" in metadata:
        # With `column_indexes`, pandas would cast the added name to the type of the others, such as int64.
        selected[b"pandas"] = json.dumps(json.loads(metadata[b"pandas"]) | {"column_indexes": []}).encode()
    if b"geo" in metadata and file_count == 1:  # it has the bounding box of one file
        selected[b"geo"] = metadata[b"geo"]
    return selected


def _unify_column_types(files: list[ParquetFile], name: str) -> pa.DataType:
    """Return a type that holds every value of the column exactly, or raise."""
    file_by_type = {file.schema.field(name).type: file for file in reversed(files) if file.row_count}
    if len(file_by_type) < 2:
        return next(iter(file_by_type), pa.null())
    if any(name in file.duckdb_types for file in files):
        return pa.null()
    try:
        if {pa.string(), pa.large_string()} & set(file_by_type):
            common_type = pa.large_string()
        else:
            schemas = [pa.schema([(name, column_type)]) for column_type in file_by_type]
            common_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        if all(_is_cast_exact(file, name, common_type) for file in files if file.row_count):
            return common_type
    except pa.ArrowException:
        pass  # there is no common type, or a value is out of its range
    types = " and ".join(f"{column_type} in {file.path}" for column_type, file in file_by_type.items())
    raise ValueError(
        f"column {name!r} is {types}, and no type holds all its values exactly. "
        "Write the files with one type."
    )


def _is_cast_exact(file: ParquetFile, name: str, common_type: pa.DataType) -> bool:
    column_type = file.schema.field(name).type
    if column_type in (common_type, pa.null()):
        return True
    with _open_file(file.path) as reader:
        column = reader.read([name]).column(name)
    converted = column.cast(common_type)  # raises if an integer or a timestamp is out of range
    # Arrow does not check a cast from a decimal to a float. Other promotions only widen the type.
    return "decimal" not in str(column_type) or converted.cast(column_type).equals(column)
