"""Parquet output preserves the input's columns, for any types and file paths."""

from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.helpers import (
    POINTS,
    read_csv_rows,
    read_input,
    run_json,
    run_kmeans,
    run_kmeans_expecting_error,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")


LONG_DECIMAL = "1" * 50 + ".25"


def write_parquet(path, rows=slice(None), options=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"x": POINTS[rows, 0], "y": POINTS[rows, 1], **columns})
    pq.write_table(table, path, **options or {})
    return table


def read_output():
    return pq.ParquetFile("out.parquet").read()


@pytest.mark.parametrize(
    ("arguments", "years"),
    [
        (["y=7/ds"], ["2020", "2021"]),
        (["y=7/ds/*/*.parquet"], ["2020", "2021"]),
        (["y=7/ds/year=2020/a.parquet", "y=7/ds/year=2021/a.parquet"], ["2020", "2021"]),
        (["y=7/ds/year=2020", "y=7/ds/year=2021"], None),
        (["."], ["2020", "2021"]),
    ],
)
def test_only_directories_below_the_argument_add_columns(arguments, years, tmp_path_factory):
    write_parquet("y=7/ds/year=2020/a.parquet", slice(3))
    write_parquet("y=7/ds/year=2021/a.parquet", slice(3, None))
    output_path = tmp_path_factory.mktemp("output") / "out.parquet"
    centers = run_json("pam", *arguments, "-k", "6", "-o", str(output_path))["centers"]
    output = pq.ParquetFile(output_path).read().drop_columns("cluster").to_pydict()
    assert output.pop("year", None) == (years and np.repeat(years, 3).tolist())
    assert centers == POINTS.tolist()
    assert output == {"x": POINTS[:, 0].tolist(), "y": POINTS[:, 1].tolist()}


def test_partition_values_are_decoded_and_never_replace_a_column():
    write_parquet("in/x=0/city=S%C3%A3o%20Paulo/a.parquet", slice(3))
    write_parquet("in/x=1/city=__HIVE_DEFAULT_PARTITION__/a.parquet", slice(3, None))
    run_kmeans("in", "-o", "out.csv")
    assert [row[:-1] for row in read_csv_rows("out.csv")[::3]] == [
        ["x", "y", "city"],
        ["1.0", "-1.0", "São Paulo"],
        ["9.0", "8.0", ""],
    ]


def test_linked_directories_are_read_and_no_file_twice():
    write_parquet("in/a.parquet", slice(3))
    write_parquet("elsewhere/b.parquet", slice(3, None))
    Path("in/linked").symlink_to("../elsewhere")
    assert run_json("kmeans", "in", "in/../in/a.parquet", "-k", "2")["rows"] == 6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([123456789, 123456790, 123456791]), pa.array([1, 2, 3], pa.float32())),
        (pa.array([-1, 0, 1], pa.int8()), pa.array([2**31, 5, 7], pa.uint32())),
        (pa.nulls(3), pa.array([2**62 + 1, 5, 7])),
        (pa.array(["a", "b", "a"]).dictionary_encode(), pa.array(["c", "d", None])),
        (pa.array([timedelta(1)] * 3, pa.duration("s")), pa.array([timedelta(2)] * 3, pa.duration("us"))),
    ],
)
def test_differing_types_keep_every_value(first, second):
    write_parquet("in/a.parquet", slice(3), id=first)
    write_parquet("in/b.parquet", slice(3, None), id=second)
    assert run_kmeans("in", "-o", "out.parquet")["Columns used"] == "x, y"
    assert read_output()["id"].to_pylist() == first.to_pylist() + second.to_pylist()


def test_differing_types_and_column_orders_keep_the_features():
    pq.write_table(pa.table({"a": [123456789, 123456791], "b": [1, 5]}), "1.parquet")
    pq.write_table(pa.table({"b": [7, 2], "a": pa.array([0.5, 2], pa.float32())}), "2.parquet")
    expected = [[123456789, 1], [123456791, 5], [0.5, 7], [2, 2]]
    assert read_input("*.parquet").X.tolist() == expected
    run_kmeans("?.parquet", "-o", "out.csv")
    assert np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, :2].tolist() == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([2**60 + 1] * 3), pa.array([0.5] * 3)),
        (pa.array([2**63 + 1] * 3, pa.uint64()), pa.array([-1] * 3)),
        (pa.array([Decimal("123456789.01")] * 3), pa.array([0.5] * 3, pa.float32())),
        (pa.array([0] * 3, pa.timestamp("us", "UTC")), pa.array([0] * 3, pa.timestamp("us"))),
        (pa.array([True] * 3), pa.array([5] * 3)),
    ],
)
def test_types_without_an_exact_common_type_name_both_files(first, second):
    write_parquet("in/a.parquet", slice(3), id=first)
    write_parquet("in/b.parquet", slice(3, None), id=second)
    message = run_kmeans_expecting_error("in")
    assert all(part in message for part in ("column 'id'", "in/a.parquet", "in/b.parquet"))


def test_unclustered_columns_keep_their_names_types_and_values():
    table = write_parquet(
        "in.parquet",
        X=pa.array(list("abcdef")).dictionary_encode(),
        amount=pa.array([Decimal(LONG_DECIMAL)] * 6, pa.decimal256(60, 2)),
        wait=pa.array([1500] * 6, pa.duration("ms")),
        seen=pa.array([1] * 6, pa.timestamp("ns", "Asia/Tokyo")),
        half=pa.array(np.full(6, 0.5, np.float16)),
        tags=pa.array([[{"a": 1}]] * 6),
        nothing=pa.nulls(6),
    )
    assert read_input("in.parquet").exclusions["wait"] == "duration"
    assert "'wait' holds duration values" in run_kmeans_expecting_error("in.parquet", "-c", "wait")
    run_kmeans("in.parquet", "-c", "x,y", "-o", "out.parquet")
    assert read_output().drop_columns("cluster").equals(table)
    run_kmeans("in.parquet", "-c", "x,y", "-o", "out.csv")
    header, first_row, *_ = read_csv_rows("out.csv")
    assert header == [*table.column_names, "cluster"]
    assert first_row[2:7] == ["a", LONG_DECIMAL, "1500ms", "1970-01-01 09:00:00.000000001+0900", "0.5"]


def test_metadata_does_not_hide_the_added_column():
    table = pa.Table.from_pandas(pd.DataFrame(POINTS))
    metadata = table.schema.metadata | {b"org.apache.spark.sql.parquet.row.metadata": b"{}"}
    pq.write_table(table.replace_schema_metadata(metadata), "in.parquet")
    run_kmeans("in.parquet", "-o", "out.parquet")
    assert list(pd.read_parquet("out.parquet")) == ["0", "1", "cluster"]
    assert list(read_output().schema.metadata) == [b"pandas"]


def test_distant_int96_timestamps_do_not_overflow():
    dates = [datetime(9999, 12, 31)] * 6
    write_parquet(
        "in.parquet", options={"use_deprecated_int96_timestamps": True, "store_schema": False}, end=dates
    )
    run_kmeans("in.parquet", "-o", "out.parquet")
    assert read_output()["end"].to_pylist() == dates


@pytest.mark.parametrize("output_path", ["out.csv", "out.parquet"])
def test_labels_stay_aligned_across_files_and_batches(output_path):
    import duckdb

    from gpuclust._io.write import write_labels

    for part, indices in enumerate(np.split(np.arange(400_000), [150_000, 150_001])):
        Path(f"in/part={part}").mkdir(parents=True)
        pq.write_table(pa.table({"i": indices, "x": np.sin(indices)}), f"in/part={part}/a.parquet")
    write_labels(Path(output_path), read_input("in"), np.arange(400_000))
    output = duckdb.sql(f"SELECT i, cluster, part::INT AS part FROM '{output_path}'").fetchnumpy()
    np.testing.assert_array_equal([output["i"], output["cluster"]], [np.arange(400_000)] * 2)
    np.testing.assert_array_equal(output["part"], np.repeat([0, 1, 2], [150_000, 1, 249_999]))
