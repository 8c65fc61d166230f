"""Write Parquet with Arrow, which keeps the names and types that DuckDB would alter."""

from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from duckdb import DuckDBPyRelation

from gpuclust._io.parquet_dataset import ParquetDataset
from gpuclust._io.table import AddedColumns

_CARDINALITY_SAMPLE_SIZE = 16_384
_MAX_DISTINCT_FRACTION = 0.9  # of that sample, for dictionary encoding


def write_relation(
    path: Path, relation: DuckDBPyRelation, names: list[str], added_columns: AddedColumns
) -> None:
    reader = relation.to_arrow_reader()
    schema = pa.schema(zip(names, reader.schema.types, strict=True))
    _write_batches(path, schema, reader, _to_arrow(added_columns))


def write_dataset(path: Path, dataset: ParquetDataset, added_columns: AddedColumns) -> None:
    arrays = dataset.make_partition_arrays() | _to_arrow(added_columns)
    has_utc_times = any(file.duckdb_types for file in dataset.files)  # `needs_duckdb` rules out other types
    _write_batches(path, dataset.schema, dataset.read_batches(), arrays, has_utc_times)


def _to_arrow(added_columns: AddedColumns) -> dict[str, pa.Array]:
    return {name: pa.array(column) for name, column in added_columns.items()}


def _write_batches(
    path: Path,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    added_columns: dict[str, pa.Array],
    has_utc_times: bool = False,
) -> None:
    """Write `batches` as Parquet. Each of `added_columns` has an entry for every row."""
    for name, array in added_columns.items():
        schema = schema.append(pa.field(name, getattr(array.type, "value_type", array.type)))
    batches = iter(batches)
    first_batches = list(islice(batches, 1))
    plain_names = {
        name
        for batch in first_batches
        for name, column in zip(schema.names, batch.columns, strict=False)
        if not _should_use_dictionary(column)
    }
    dictionary_columns = [name for name in schema.names if name not in plain_names]
    with (
        pa.OSFile(str(path), "w") as file,
        pq.ParquetWriter(
            file, schema, use_dictionary=dictionary_columns, write_time_adjusted_to_utc=has_utc_times
        ) as writer,
    ):
        offset = 0
        for batch in chain(first_batches, batches):
            added = [array.slice(offset, len(batch)) for array in added_columns.values()]
            writer.write_batch(pa.record_batch([*batch.columns, *added], schema=schema))
            offset += len(batch)


def _should_use_dictionary(column: pa.Array) -> bool:
    """Dictionary encoding dominates the write time, and rarely shrinks floats or mostly distinct values."""
    if column.type not in (pa.string(), pa.large_string(), pa.int32(), pa.int64()):
        return not pa.types.is_floating(column.type)
    sample = column[:_CARDINALITY_SAMPLE_SIZE]
    return len(sample.unique()) <= _MAX_DISTINCT_FRACTION * len(sample)
