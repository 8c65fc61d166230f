"""The files that the command reads and writes."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.cli.helpers import (
    HEADERLESS_CSV,
    POINTS,
    SAMPLE_CSV,
    read_csv_rows,
    read_input,
    run_json,
    run_kmeans,
    run_kmeans_expecting_error,
    write_file,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + SAMPLE_CSV, id="bom"),
        pytest.param(SAMPLE_CSV.replace("\n", "\r\n"), id="crlf"),
        pytest.param(SAMPLE_CSV.replace("\n", "\r"), id="cr"),
        pytest.param(SAMPLE_CSV.replace(",", ";"), id="semicolons"),
        pytest.param(SAMPLE_CSV.replace(",", "\t"), id="tabs"),
        pytest.param(SAMPLE_CSV.replace(",", ", "), id="spaces"),
        pytest.param("\n,,,\n" + SAMPLE_CSV.replace("008", "\n  \n,,,\n008") + "\n\n", id="blank-rows"),
        pytest.param(SAMPLE_CSV.replace("\n", ",\n"), id="empty-last-column"),
        pytest.param(SAMPLE_CSV.replace("dog", '"two\nlines"'), id="line-break-in-cell"),
        pytest.param(SAMPLE_CSV.partition("\n")[2], id="no-header"),
        pytest.param(SAMPLE_CSV.removeprefix("id"), id="unnamed-index"),
        pytest.param(SAMPLE_CSV.replace("x,y", "x,X"), id="repeated-name"),
        pytest.param(SAMPLE_CSV.replace(",", ";").replace(".", ","), id="decimal-commas"),
        pytest.param(HEADERLESS_CSV.replace(",", " "), id="savetxt"),
        pytest.param(SAMPLE_CSV.replace("id,", "rowid,"), id="duckdb-reserved-name"),
        pytest.param(SAMPLE_CSV.rstrip(), id="no-final-newline"),
        pytest.param("Survey 2024\n" + SAMPLE_CSV, id="title"),
        pytest.param(('A 5" survey\n\n# by Ann\n' + SAMPLE_CSV).replace("\n", "\r\n"), id="title-with-quote"),
        pytest.param("Survey 2024,,,\n,,,\nSpring,,,\n" + SAMPLE_CSV, id="padded-title"),
    ],
)
def test_csv_dialects_are_detected(text):
    np.testing.assert_array_equal(read_input(write_file(text)).X, POINTS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SAMPLE_CSV.replace("9.25", "9.2x"), "column 'x', data row 5 (counting from 1): '9.2x'"),
        (SAMPLE_CSV.replace("9.25", "inf"), "'inf' is not a finite number"),
        (SAMPLE_CSV.replace("9.25", ""), "column 'x', data row 5 (counting from 1): the value is missing"),
        ("x,y\n1,NA\n5,NA\n3,NA\n9,4\n", "column 'y', data row 1 (counting from 1): the value is missing"),
        ("x;y\n1,200;1\n3,400;7\n", "--thousands ',' if it is over 999, or else --decimal-comma"),
        ("x;y\n1,5;1\n3,5;7.5\n", "column 'x', data row 1 (counting from 1): '1,5'"),
        ("x\n1 200\n3 400\n", "--thousands ' '"),
        ("x\n1,5\n3,5\n", "--separator ';' for one column with decimal commas"),
        ("x,y\n(3),1\n4,7\n", "plain minus"),
        (SAMPLE_CSV.replace("y\n", "y\n4,,cm,kg\n"), "a row of units: 'cm', 'kg'"),
        ("Survey 2024\n" + HEADERLESS_CSV, "--skip-lines 1"),
        (SAMPLE_CSV.replace("dog", "dog,extra"), "line 5 "),
        (SAMPLE_CSV.replace("dog,", ""), "line 5 "),
        ("0,1\n" + HEADERLESS_CSV, "--header or --no-header"),
        ("2010,2020\n" + HEADERLESS_CSV, "--header or --no-header"),
        ("1.5,NA\n" + HEADERLESS_CSV, "--header or --no-header"),
        (SAMPLE_CSV.encode("cp1252"), "--encoding"),
        (SAMPLE_CSV.encode("utf-16"), "--encoding"),
        (SAMPLE_CSV.encode("utf-16-le"), "--encoding"),
        ("", "no rows"),
        ("x,y\n", "no rows"),
        ("a,b\nc,d\ne,f\n", "no numbers to cluster"),
        ("x,y\n1.5,2\n", "more clusters than the file has rows"),
    ],
)
def test_invalid_or_ambiguous_file_reports_the_cause(text, expected):
    assert expected in run_kmeans_expecting_error(write_file(text))


def _make_csv_with_thousands(mark, point="."):
    rows = (f'"{x * 1000:,.1f}";{y * 1000:.0f}\n' for x, y in POINTS)
    return "x;y\n" + "".join(rows).translate({ord(","): mark, ord("."): point})


@pytest.mark.parametrize(
    ("text", "factor"),
    [
        (SAMPLE_CSV.replace("y\n", "y\n,,cm,kg\n"), 1),
        (SAMPLE_CSV + "011,gnu,?,3\n", 1),
        (SAMPLE_CSV.replace(",", "\t").replace(".", ","), 1),
        (SAMPLE_CSV.encode("cp1252"), 1),
        ("x,y\n" + "".join(f"${x},{y}\n" for x, y in POINTS), 1),
        (_make_csv_with_thousands(","), 1000),
        (_make_csv_with_thousands(".", ","), 1000),
        (_make_csv_with_thousands("\u00a0", ","), 1000),
        (_make_csv_with_thousands("'"), 1000),
    ],
)
def test_suggested_option_parses_the_file(text, factor):
    name, message = write_file(text), run_kmeans_expecting_error(write_file(text))
    options = re.search(
        r"(?:[Pp]ass|as in) (--.*?)(?: to leave| or --|, or select|, or save|\. If)", message
    )[1]
    result = run_json("pam", name, "-k", "6", *shlex.split(options))
    assert (result["columns"], result["centers"]) == (["x", "y"], (factor * POINTS).tolist())


@pytest.mark.parametrize(
    ("cell", "options"),
    [("1,5", ["--thousands", ","]), ("1.500", ["--decimal-comma"]), ("1,500", ["--skip-bad-rows"])],
)
def test_no_option_misreads_or_skips_a_number(cell, options):
    assert f"data row 3 (counting from 1): {cell!r}" in run_kmeans_expecting_error(
        write_file(f"x|y\n1|2\n5|3\n{cell}|9\n"), *options
    )


def test_encoding_error_in_a_late_row_and_transcoded_output():
    assert "--encoding" in run_kmeans_expecting_error(
        write_file(("x,y,z\n" + f"1,2,{'a' * 2000}\n" * 600 + "3,4,é\n").encode("cp1252"))
    )
    run_kmeans(write_file(SAMPLE_CSV.encode("utf-16")), "--encoding", "utf-16", "--output", "out.csv")
    assert read_csv_rows("out.csv")[5][1] == "élan"


def test_skipped_rows_stay_in_the_output():
    name = write_file(SAMPLE_CSV.replace("1.25", "=A1"))
    assert run_kmeans(name, "--skip-bad-rows", "--output", "out.csv")["Skipped"] == "1 (data rows 2)"
    assert read_csv_rows("out.csv")[2] == ["006", "#bee", "'=A1", "-2", ""]
    assert run_json("pam", name, "-k", "5", "--skip-bad-rows")["medoid_rows"] == [1, 3, 4, 5, 6]
    np.save("in.npy", np.where(POINTS == 1.25, np.nan, POINTS))
    assert re.search("'column0', row 1 .* --skip-bad-rows", run_kmeans_expecting_error("in.npy"))
    run_kmeans("in.npy", "--skip-bad-rows", "--output", "out.npy")
    assert np.load("out.npy").tolist() in ([0, -2, 0, 1, 1, 1], [1, -2, 1, 0, 0, 0])
    assert "every row" in run_kmeans_expecting_error(
        write_file("x,y\n1,\n,2\n"), "--skip-bad-rows", "--header"
    )


@pytest.mark.parametrize(
    "option",
    [
        ("--encoding", "klingon"),
        ("--separator", "ab"),
        ("--thousands", "."),
        ("--thousands", "x"),
        ("--strip", "-"),
    ],
)
def test_invalid_parsing_options(option):
    assert option[0] in run_kmeans_expecting_error(write_file(SAMPLE_CSV), *option)


def test_invalid_cell_in_a_late_row_is_reported():
    assert "data row 300001 " in run_kmeans_expecting_error(
        write_file("x,y\n" + HEADERLESS_CSV * 50_000 + "1,oops\n")
    )


def test_header_option_resolves_ambiguity():
    name = write_file("2010,2020\n" + HEADERLESS_CSV)
    assert run_kmeans(name, "--header")["Columns used"] == "2010, 2020"
    assert "7 rows" in run_kmeans(name, "--no-header")["Input"]


def test_columns_option():
    name = write_file(SAMPLE_CSV.replace("x,y", '"x, cm",y').replace("-2", "?"))
    assert run_kmeans(name, "--columns", "x, cm")["Columns used"] == "x, cm"
    np.testing.assert_array_equal(read_input(write_file(SAMPLE_CSV), ["y,id"]).X, np.c_[POINTS[:, 1], 5:11])
    assert "no column 'z'" in run_kmeans_expecting_error(name, "--columns", "x,z")
    assert "'name' holds text, not numbers" in run_kmeans_expecting_error(name, "--columns", "name")


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
def test_output_repeats_the_rows(name, separator):
    run_kmeans(write_file(SAMPLE_CSV), "--output", name)
    rows = read_csv_rows(name, separator)
    assert [row[:-1] for row in rows] == read_csv_rows("in.csv")
    assert "".join(row[-1] for row in rows) in ("cluster000111", "cluster111000")
    assert {path.name for path in Path().iterdir()} == {"in.csv", name}


@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_rows_and_labels_stay_aligned_across_threads(source, output):
    import duckdb

    from gpuclust._io import write

    duckdb.sql(f"COPY (SELECT i, sin(i) AS x FROM range(400000) t(i)) TO '{source}'")
    table = read_input(source)
    np.testing.assert_allclose(table.X[:, 0], np.sin(np.arange(400_000)), atol=1e-12)
    write.write_labels(Path(output), table, np.arange(400_000, dtype=np.int32))
    for column in duckdb.execute(f"SELECT i::INT, cluster FROM '{output}'").fetchnumpy().values():
        np.testing.assert_array_equal(column, np.arange(400_000))


def test_formulas_stay_text_in_csv_only():
    import duckdb

    notes = ["=1+1", "@SUM(A1)", "-2+3", " +A1", "-4.5", "-"]
    name = write_file(
        "=note,x\n" + "".join(f"{note},{-x}\n" for note, x in zip(notes, POINTS[:, 0], strict=True))
    )
    run_kmeans(name, "--output", "out.csv")
    header, *rows = read_csv_rows("out.csv")
    assert header == ["'=note", "x", "cluster"]
    assert [row[0] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "' +A1", "-4.5", "-"]
    assert rows[0][1] == "-1.5"
    run_kmeans(name, "--output", "out.parquet")
    assert [row[0] for row in duckdb.sql("FROM 'out.parquet'").fetchall()] == notes


def test_existing_label_column_is_excluded():
    run_kmeans(write_file(SAMPLE_CSV), "--output", "once.csv")
    summary = run_kmeans("once.csv", "--output", "twice.csv")
    assert summary["Columns used"] == "x, y"
    assert read_csv_rows("twice.csv")[0][-2:] == ["cluster", "cluster_2"]


def test_parquet_keeps_its_types():
    import duckdb

    duckdb.sql("""
        COPY (SELECT i, sin(i)::FLOAT AS x, cos(i)::FLOAT AS y, i * i AS square, DATE '2024-01-01' AS day,
        to_days(i::INT) AS span, '10:00:00+00'::TIMETZ AS clock FROM range(200) t(i)) TO 'in.parquet'
    """)
    assert read_input("in.parquet", ["x,y"]).X.dtype == np.float32
    assert read_input("in.parquet").X.dtype == np.float64
    assert run_kmeans("in.parquet", "--output", "out.parquet")["Columns used"] == "x, y, square"
    run_kmeans("in.parquet", "--output", "out.csv")
    assert read_csv_rows("out.csv")[4][4:6] == ["2024-01-01", "3 days"]
    before, after = duckdb.sql("FROM 'in.parquet'"), duckdb.sql("SELECT * EXCLUDE cluster FROM 'out.parquet'")
    assert after.types == before.types
    assert after.project("COLUMNS(*)::VARCHAR").fetchall() == before.project("COLUMNS(*)::VARCHAR").fetchall()


def test_parquet_null_is_reported():
    import duckdb

    duckdb.sql("COPY (SELECT nullif(i * i, 4) AS x FROM range(9) t(i)) TO 'in.parquet'")
    assert "column 'x', data row 3 " in run_kmeans_expecting_error("in.parquet")


def test_npy_is_mapped_not_copied():
    np.save("in.npy", POINTS.astype(np.float32))
    X = read_input("in.npy").X
    assert (X.dtype, X.flags.owndata, X.flags.writeable) == (np.float32, False, False)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i2"])
def test_npy_to_csv(dtype):
    array = np.c_[0:6, 4 * POINTS].astype(dtype)
    np.save("in.npy", array)
    assert run_kmeans("in.npy", "--output", "out.csv")["Left out"] == "none"
    np.testing.assert_array_equal(np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, :-1], array)


@pytest.mark.parametrize("array", [np.zeros((2, 2, 2)), np.zeros((0, 2)), np.array(["a"]), np.array([{}])])
def test_unsupported_npy_array_is_rejected(array):
    np.save("in.npy", array)
    assert run_kmeans_expecting_error("in.npy").startswith("Error: in.npy ")


@pytest.mark.parametrize("name", ["in.npy", "in.parquet"])
@pytest.mark.parametrize("content", ["", SAMPLE_CSV])
def test_corrupt_binary_files(name, content):
    assert name in run_kmeans_expecting_error(write_file(content, name))


@pytest.mark.parametrize("stem", ["it's", "a[bc]", "a*", "a?", "[bold]a", "key=1/a", "~/a"])
def test_special_characters_in_file_names(stem):
    write_file("x\n1\n", "ab.csv")
    summary = run_kmeans(write_file(SAMPLE_CSV, f"{stem}.csv"), "--output", f"{stem}.parquet")
    assert summary["Input"].startswith(f"{stem}.csv, 6 rows")
    assert read_input(f"{stem}.parquet").names == ["id", "name", "x", "y", "cluster"]


def test_special_characters_in_column_names():
    name = write_file('"[/bold] ""x"" :smile:",it\'s *\x1b\n' + HEADERLESS_CSV)
    assert run_kmeans(name, "--output", "out.csv")["Columns used"] == '[/bold] "x" :smile:, it\'s *\\x1b'
    assert read_csv_rows("out.csv")[0][:2] == read_csv_rows(name)[0]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("in.csv", "is the input file"),
        ("link.csv", "is the input file"),
        ("out.json", "must be a file ending in"),
        ("absent/out.csv", "cannot be written in absent"),
    ],
)
def test_invalid_output_path(output, expected):
    Path("link.csv").symlink_to(write_file(SAMPLE_CSV))
    assert expected in run_kmeans_expecting_error("in.csv", "--output", output)
    assert Path("in.csv").read_bytes() == SAMPLE_CSV.encode()


def test_failed_write_leaves_the_old_output(monkeypatch):
    def raise_disk_full(path, *_):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr("gpuclust._io.write._copy_rows", raise_disk_full)
    assert "No space left" in run_kmeans_expecting_error(
        write_file(SAMPLE_CSV), "--output", write_file("old", "out.csv")
    )
    assert Path("out.csv").read_text() == "old"
    assert {path.name for path in Path().iterdir()} == {"in.csv", "out.csv"}


def test_totals_row_is_not_clustered():
    file = write_file(SAMPLE_CSV + ",Total,31.5,21\n")
    assert "data row 7 (counting from 1) contains the totals" in run_kmeans_expecting_error(file)
    assert run_kmeans(file, "--skip-bad-rows")["Cluster sizes"] == "0: 3, 1: 3"
    assert "contains the totals" in run_kmeans_expecting_error(write_file(2 * HEADERLESS_CSV + "63,42\n"))
    assert len(read_input(write_file("1,1\n1,2\n2,1\n4,4\n")).X) == 4
