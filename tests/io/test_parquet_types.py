"""INTERVAL, TIMETZ and VARIANT columns, which Arrow lacks, in files that differ in schema or writer."""

import datetime
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuclust._io.write import write_labels
from tests.cli.helpers import read_csv_rows, read_input, run_kmeans, run_kmeans_expecting_error

pytestmark = pytest.mark.usefixtures("temp_working_directory")

SPECIAL_COLUMNS = "to_days(i::INT) AS span, [to_hours(i)] AS spans, '10:00:00+00'::TIMETZ AS clock"


def write_with_duckdb(name, columns, start=0, stop=3):
    Path(name).parent.mkdir(exist_ok=True)
    duckdb.sql(f"COPY (SELECT {columns} FROM range({start}, {stop}) t(i)) TO '{name}'")


def fetch_columns(name, columns):
    relation = duckdb.sql(f"SELECT {columns} FROM '{name}'")
    return relation.types, relation.project("COLUMNS(*)::VARCHAR").fetchall()


def test_types_are_kept_when_another_column_differs():
    others = "TIMESTAMPTZ '2024-01-01 00:00:00+00' AS seen, 'a' AS note, TIME '10:00' AS local"
    write_with_duckdb("in/a.parquet", f"i::INT AS x, {SPECIAL_COLUMNS}, {{'a': i}}::VARIANT AS v, {others}")
    write_with_duckdb("in/b.parquet", f"{others}, 'b'::VARIANT AS v, {SPECIAL_COLUMNS}, i / 2 AS x", 3, 6)
    run_kmeans("in", "-o", "out.parquet")
    columns = "span, spans, clock, v, seen, note, local"
    (types, first_rows), (_, last_rows) = (fetch_columns(f"in/{name}.parquet", columns) for name in "ab")
    assert fetch_columns("out.parquet", columns) == (types, first_rows + last_rows)
    assert pq.read_table("out.parquet")["x"].to_pylist() == [0, 1, 2, 1.5, 2, 2.5]
    run_kmeans("in", "-o", "out.csv")
    assert read_csv_rows("out.csv")[5][:5] == ["2.0", "4 days", "['04:00:00']", "10:00:00+00", "b"]


def test_rows_stay_aligned_across_row_groups():
    write_with_duckdb("in/a.parquet", "i::INT AS x, to_days(i::INT) AS span", 0, 300_000)
    write_with_duckdb("in/b.parquet", "i AS x, to_days(i::INT) AS span", 300_000, 600_000)
    write_labels(Path("out.parquet"), read_input("in", ["x"]), np.arange(600_000))
    query = "SELECT count(*) FROM read_parquet('out.parquet', file_row_number = true) "
    assert duckdb.sql(query + "WHERE day(span) = x AND x = file_row_number AND x = cluster").fetchall() == [
        (600_000,)
    ]


def test_utc_times_from_arrow_are_kept_beside_durations():
    table = pa.table(
        {"x": [0.5, 1, 9], "clock": [datetime.time(10)] * 3, "wait": [datetime.timedelta(1)] * 3}
    )
    pq.write_table(table, "in.parquet", write_time_adjusted_to_utc=True)
    run_kmeans("in.parquet", "-o", "out.parquet")
    assert pq.read_table("out.parquet").drop_columns("cluster").equals(table)
    assert fetch_columns("out.parquet", "clock") == fetch_columns("in.parquet", "clock")


def test_a_null_column_from_another_writer_takes_the_type():
    write_with_duckdb("in/a.parquet", "i / 2 AS x, to_days(i::INT) AS span")
    pq.write_table(pa.table({"x": [9.5], "span": pa.nulls(1)}), "in/b.parquet")
    run_kmeans("in", "-o", "out.parquet")
    types, rows = fetch_columns("in/a.parquet", "span")
    assert fetch_columns("out.parquet", "span") == (types, [*rows, (None,)])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"clock": [datetime.time(9)], "other": pa.nulls(1)},
            "TIME WITH TIME ZONE in in/a.parquet and time64",
        ),
        ({"clock": pa.nulls(1), "other": [datetime.timedelta(1)]}, "type duration[us] of column 'other'"),
    ],
)
def test_types_that_no_writer_keeps_are_an_error_with_working_advice(columns, expected):
    write_with_duckdb(
        "in/a.parquet", "i / 2 AS x, '10:00:00+00'::TIMETZ AS clock, NULL AS other, to_days(1) AS s"
    )
    pq.write_table(pa.table({"x": [9.5], **columns, "s": pa.nulls(1)}), "in/b.parquet")
    message = run_kmeans_expecting_error("in", "-c", "x", "-o", "out.parquet")
    assert expected in message
    assert "ends in .csv" in message
    run_kmeans("in", "-c", "x", "-o", "out.csv")
    assert read_csv_rows("out.csv")[1][1] == "10:00:00+00"
