"""Parsing of cells: identifier columns, number notation, and rows that must not be dropped."""

import numpy as np
import pandas as pd
import pytest

from gpuclust._io.identifiers import is_identifier_name
from gpuclust._io.sql_input import TextHints
from tests.cli.helpers import (
    POINTS,
    read_csv_rows,
    read_input,
    run_json,
    run_kmeans,
    run_kmeans_expecting_error,
    write_file,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")


FRAME = pd.DataFrame(POINTS, columns=["x", "y"])
DISTINCT_INTEGERS = [1000, 1002, 1007, 1003, 2050, 1999]


def write_frame(frame, suffix, index=False):
    getattr(frame, f"to_{suffix}")(path := f"in.{suffix}", index=index)
    return path


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "id,ID,customer_id,CustomerID,userid,EMPLOYEEID,id_client,Order No.,invoice number,id2,#,index",
            True,
        ),
        ("Zip Code,zip,sku,row_index,acct-nr,Kunden-Nr,product_key,RowNumber", True),
        (
            "x,paid,grid,humid,Lipid,idle,num_orders,no_of_items,atomic_number,price_index,rows,phone_calls",
            False,
        ),
    ],
)
def test_identifier_names(names, expected):
    assert [name for name in names.split(",") if is_identifier_name(name) != expected] == []


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("customer_id", DISTINCT_INTEGERS, "identifier"),
        ("customer_id", [*DISTINCT_INTEGERS[:5], None], "identifier"),
        ("tweetId", [2**62 + offset for offset in DISTINCT_INTEGERS], "identifier"),
        ("area", ["94110", "02139", "10001", "94110", "60601", "73301"], "identifier with leading zeros"),
        ("Unnamed: 0", DISTINCT_INTEGERS, "pandas index"),
        ("income", DISTINCT_INTEGERS, None),
        ("dose", [1, 2, 3, 4, 5, 6], None),
        ("zone_id", [1, 1, 2, 2, 3, 3], None),
        ("id", [0.5, 1, 2.5, 3, 7, 9], None),
        ("depth", ["00.5", "01", "10.5", "07", "11", "12"], None),
        ("count", ["0", "10", "0", "100", "7", "12"], None),
    ],
)
def test_identifiers_are_excluded_unless_requested(suffix, name, values, reason):
    path = write_frame(FRAME.assign(**{name: values}), suffix)
    assert read_input(path).exclusions == ({name: reason} if reason else {})
    assert read_input(path, [f"{name},y"], skip_bad_rows=True).feature_names == [name, "y"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "index", [[3, 8, 1, 40, 8, 2], np.arange(6) / 4, [[1, 1, 2, 2, 3, 3], DISTINCT_INTEGERS]]
)
def test_pandas_index_is_excluded_and_preserved_in_output(suffix, index):
    frame = FRAME.set_index(index if len(index) == 2 else [index])
    summary = run_json("kmeans", write_frame(frame, suffix, index=True), "-k", "2", "-o", f"out.{suffix}")
    assert (summary["columns"], set(summary["left_out"].values())) == (["x", "y"], {"pandas index"})
    if suffix == "csv":
        assert [row[:-1] for row in read_csv_rows("out.csv")] == read_csv_rows("in.csv")
    else:
        pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").drop(columns="cluster"), frame)


def test_other_forms_of_a_pandas_index():
    frame = FRAME.set_axis(pd.Index(DISTINCT_INTEGERS, name="shop"))
    assert read_input(write_frame(frame, "parquet", index=True)).exclusions == {"shop": "pandas index"}
    np.testing.assert_array_equal(read_input(write_frame(pd.DataFrame(POINTS), "csv", index=True)).X, POINTS)


def test_row_numbers_are_detected_only_in_long_tables():
    array = np.c_[1:201, np.sin(np.arange(200))]
    for row_count, expected in [(100, {}), (200, {"column0": "row numbers"})]:
        np.save("in.npy", array[:row_count])
        np.savetxt("in.csv", array[:row_count], delimiter=",")
        assert read_input("in.npy").exclusions == read_input("in.csv").exclusions == expected


def test_row_numbers_may_count_or_omit_empty_rows():
    rows = [f"{index},{index % 7}\n" for index in range(150)]
    rows[20], rows[90] = ",\n", ",\n" + rows[90]
    assert read_input(write_file("t,x\n" + "".join(rows))).exclusions == {"t": "row numbers"}


def test_leading_zeros_are_detected_in_any_row_or_file():
    assert read_input(write_file("area,x\n" + "94110,0.5\n" * 9000 + "02139,2\n")).feature_names == ["x"]
    assert read_input(write_file("count,x\n" + "7,0.5\n120,1\n" * 50 + "05,2\n")).feature_names == [
        "count",
        "x",
    ]
    FRAME.assign(area="94110").to_parquet("a.parquet")
    FRAME.assign(area="02139").to_parquet("b.parquet")
    assert read_input(".").feature_names == ["x", "y"]


@pytest.mark.parametrize(
    "text",
    [
        "sales;n\n1.200;3\n950;5\n12.000;4\n",
        "sales;n\n1.200;3.100\n2.951;5.000\n",
        "sales\tn\n1.200\t3\n2.951\t5\n",
        "sales|n\n1.200|3\n950|5\n",
        "sales,n\n1.200,3\n950,5\n",
        "sales\n1.200\n950\n12.345\n",
    ],
)
def test_point_before_three_digits_is_ambiguous(text):
    message = run_kmeans_expecting_error(path := write_file(text), "--skip-bad-rows")
    assert "column 'sales', data row 1 (counting from 1): '1.200' is ambiguous" in message
    assert "--decimal-comma --thousands '.' if it is over 999, or else --decimal-point" in message
    assert read_input(path, decimal_comma=True, thousands=".").X[0, 0] == 1200
    assert read_input(path, decimal_comma=False).X[0, 0] == 1.2


@pytest.mark.parametrize(
    "text",
    [
        "a;n\n1.200;3\n0.950;5\n",
        "a;n\n1.200;3\n950;5.5\n",
        "a;n\n" + "1.200;3\n" * 9000 + "1234.567;5\n",
        "a,n\n1.200,3\n2.950,5\n",
        "a\tn\n1.200\t3.000\n2.950\t5.125\n",
    ],
    ids=range(5),
)
def test_unambiguous_number_proves_decimal_point(text):
    assert read_input(write_file(text)).X[0, 0] == 1.2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_digits_with_underscores_are_text(suffix):
    path = write_frame(FRAME.assign(month=[f"2023_0{month}" for month in (1, 2, 2, 5, 3, 9)]), suffix)
    assert read_input(path).exclusions == {"month": "text"}
    assert "'month' holds text, not numbers" in run_kmeans_expecting_error(path, "-c", "month")


@pytest.mark.parametrize("cell", ["1_000", "+-5", "1e1_0"])
def test_malformed_number_is_not_parsed(cell):
    assert f"data row 3 (counting from 1): {cell!r}" in run_kmeans_expecting_error(
        write_file(f"x,y\n1,2\n5,3\n{cell},9\n")
    )


@pytest.mark.parametrize("options", [(), ("--skip-bad-rows",)])
@pytest.mark.parametrize(
    ("text", "row_count", "skipped"),
    [
        ("x,y\n1,1\n,\n2,2\n10,10\n11,12\n", 5, [1]),
        ('x,y\n"",""\n1,1\n\n2,2\n10,10\n , \n\n', 5, [0, 4]),
        ("x\ty\r\n1\t1\r\n\t\r\n2\t2\r\n10\t10\r\n", 4, [1]),
        (",\n1,1\n2,2\n10,10\n", 4, [0]),
        (",\n\nx,y\n1,1\n2,2\n10,10\n", 3, []),
        ("x\n1\n\n2\n10\n11\n", 5, [1]),
        ('\nx\n\n1\n2\n10\n""\n\n\n', 5, [0, 4]),
        ("1\n \n2\n10\n", 4, [1]),
    ],
)
def test_empty_rows_keep_their_index_in_the_output(text, row_count, skipped, options):
    assert run_json("kmeans", write_file(text), "-k", "2", *options, "-o", "out.npy")["skipped"] == len(
        skipped
    )
    labels = np.load("out.npy")
    assert (len(labels), np.flatnonzero(labels == -2).tolist()) == (row_count, skipped)
    run_kmeans("in.csv", *options, "-o", "out.csv")
    assert [row[-1] for row in read_csv_rows("out.csv")[1:]] == [
        str(label) if label >= 0 else "" for label in labels
    ]


def test_first_row_of_missing_values_is_not_a_header():
    assert "--header or --no-header" in run_kmeans_expecting_error(
        path := write_file("nan,nan\n1,1\n2,2\n9,9\n"), "--skip-bad-rows"
    )
    assert read_input(path, header=False, skip_bad_rows=True).skipped_indices.tolist() == [0]


def test_totals_above_empty_rows_are_found():
    assert "data row 4 (counting from 1) contains the totals" in run_kmeans_expecting_error(
        write_file("a,x\nb,1\nc,2\nd,9\nTotal,12\n,\n")
    )


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("template", ["{x},{y},{note}", "{note},{x},{y}", "{x};{note};{y}"])
@pytest.mark.parametrize(
    "notes", [{20: '"', 170: '"'}, {20: '"', 21: '"'}, {20: '"big', 170: '12"'}, {20: '"'}]
)
def test_stray_quotes_never_merge_rows(notes, template, line_ending):
    rows = [template.format(x=index % 7, y=index / 8, note=notes.get(index, "ok")) for index in range(200)]
    path = write_file(line_ending.join([template.format(x="x", y="y", note="note"), *rows, ""]))
    assert "line 22 of in.csv" in run_kmeans_expecting_error(path, "--skip-bad-rows")


def test_stray_quotes_in_a_single_column():
    assert "line 4 of in.csv" in run_kmeans_expecting_error(
        write_file('x\n1\n2\n"\n3\n4\n"\n5\n6\n'), "--skip-bad-rows"
    )


@pytest.mark.parametrize(
    "address", ["Main St\nSpringfield, 12345", "a\n\nb", "\n", [*["a\nb"] * 5, "Floor\n2, left"]]
)
def test_real_line_breaks_in_a_cell_are_read(address):
    frame = pd.DataFrame({"x": POINTS[:, 0], "address": address})
    np.testing.assert_array_equal(read_input(write_frame(frame, "csv"), ["x"]).X, POINTS[:, :1])


def test_output_repeats_the_header():
    path = write_file("x,X,,note,note,it's\n" + "".join(f"{x},{y},,a,b,c\n" for x, y in POINTS))
    assert run_kmeans(path, "-o", "out.csv")["Columns used"] == "x, X"
    assert [row[:-1] for row in read_csv_rows("out.csv")] == read_csv_rows(path)
    run_kmeans(path, "-o", "out.parquet")
    assert list(pd.read_parquet("out.parquet")) == ["x", "X", "column2", "note", "note_2", "it's", "cluster"]


@pytest.mark.parametrize("seed", range(8))
def test_byte_scan_skips_no_check_that_would_matter(seed, monkeypatch):
    """The result is the same as with every per-cell check enabled, wherever a scan block ends."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(1, 99, (5, 2)).astype(str).astype(object)
    rows[rng.integers(5), rng.integers(2)] = ["07", '"07"', " 07", "1_0", "+-5", "1.200", "0", "0.5"][seed]
    path = write_file("a_b;c.1\n" + "".join(";".join(row) + "\n" for row in rows))

    def read_outcome():
        try:
            table = read_input(path)
        except ValueError as error:
            return str(error)
        return table.X.tolist(), table.exclusions, table.decimal_mark

    monkeypatch.setattr("gpuclust._io.csv_reader._SCAN_BLOCK_BYTES", 1 + seed % 2)
    actual = read_outcome()
    monkeypatch.setattr("gpuclust._io.csv_reader._scan_content", lambda *_: TextHints())
    assert actual == read_outcome()
