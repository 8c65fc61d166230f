"""Aligned columns, comments, line endings, compressed text and ARFF."""

import gzip
import re
import zipfile
from importlib import import_module

import numpy as np
import pytest

from gpuclust._io.paths import COMPRESSION_MODULES
from gpuclust._io.text_file import collapse_gaps
from tests.cli.helpers import (
    HEADERLESS_CSV,
    POINTS,
    SAMPLE_CSV,
    read_csv_rows,
    read_input,
    run_kmeans,
    write_file,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")

XY, UNNAMED = ["x", "y"], ["column0", "column1"]
ARFF = """\
% It's a comment, with a "quote
@RELATION 'points'

@ATTRIBUTE 'sepal length'\tREAL
@attribute y numeric
@attribute note string
@attribute seen date "yyyy"
@attribute class{1, 2}
@DATA
1.5,-1,'a, b',2020,1
% a comment between rows
1.25, -2, 'it\\'s',2021,1
1,-1,?,2020,1
9.5,8,'5% off',2022,2
9.25,9,c,2020,2
9,8,d,2020,2
%
"""


def format_rows(template):
    return "".join(template.format(x=x, y=y, index=index) for index, (x, y) in enumerate(POINTS))


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        (format_rows("{x:8}{y:8}\n"), UNNAMED),
        (format_rows("{x:<8}{y:<8}\r\n"), UNNAMED),
        (format_rows(" {x} \t {y}\t\n").rstrip("\n"), UNNAMED),
        ("       x       y\n\n" + format_rows("{x:8}{y:8}\n"), XY),
        ("x\ty\n" + format_rows("{x}\t\t{y}\n"), XY),
        ("city\tx\ty\n" + format_rows("New York\t\t{x}\t{y}\n"), XY),
        ("the city     x  y\n" + format_rows("New York  {x:6} {y:6}\n"), XY),
        ('"name" "x" "y"\n' + format_rows('"a  {index}" {x} {y}\n'), XY),
        ("day x y\n" + format_rows("mon {x} {y}\n"), XY),
        ("# x y\n" + format_rows("{x} {y}\n"), XY),
        ("# six points, by Ann\n#\n\n" + format_rows("{x:8}{y:8}\n"), UNNAMED),
        ("# 6 2\n" + format_rows("{x} {y}\n"), UNNAMED),
        ("% 6\n% 2\n" + format_rows("{x}\t{y}\n"), UNNAMED),
        ("# one, two, three\n# by Ann\n" + HEADERLESS_CSV, UNNAMED),
        ("#7,7\n" + HEADERLESS_CSV, UNNAMED),
        ("# a,b\nx,y\n" + HEADERLESS_CSV, XY),
        ("# note\n% change,y\n" + HEADERLESS_CSV, ["% change", "y"]),
        ("#,x,y\n" + format_rows("{index},{x},{y}\n"), XY),
        (format_rows("#ff000{index},{x},{y}\n"), ["column1", "column2"]),
        (format_rows("#ff000{index},{x},{y}\n").replace("#ff0003", "red"), ["column1", "column2"]),
        ("sep=,\nx,y\n" + HEADERLESS_CSV, XY),
        ("\ufeffsep=:\r\n" + format_rows("{x}:{y}\r\n"), UNNAMED),
        ("x,y\r\n" + HEADERLESS_CSV, XY),
        ("x,y\n" + HEADERLESS_CSV.replace("\n", "\r\n", 2).replace("9.0\n", "9.0\r"), XY),
        ("Exported,2024-01-01,,\nRows,6,,\n" + SAMPLE_CSV, XY),
        (SAMPLE_CSV.replace("dog", "dog\0"), XY),
    ],
)
def test_ordinary_text_needs_no_option(text, expected_names):
    table = read_input(write_file(text, "in.txt"))
    assert (table.feature_names, table.X.tolist()) == (expected_names, POINTS.tolist())


def test_decimal_commas_in_aligned_columns_are_not_separators():
    name = write_file(format_rows("{x}   {y}\n").replace(".", ","))
    with pytest.raises(ValueError, match="Pass --decimal-comma"):
        read_input(name)
    np.testing.assert_array_equal(read_input(name, decimal_comma=True).X, POINTS)


def test_adjacent_tabs_in_a_tsv_file_are_a_missing_value():
    table = read_input(write_file("x\ty\tz\n1\t\t3\n4\t5\t6\n7\t9\t8\n"), skip_bad_rows=True)
    assert (table.X.tolist(), table.skipped_indices.tolist()) == ([[4, 5, 6], [7, 9, 8]], [0])


def test_an_aligned_row_with_a_blank_cell_names_its_line():
    with pytest.raises(ValueError, match=r"line 8 of in.csv \('4'\)"):
        read_input(write_file("# note\n" + format_rows("{x:8}{y:8}\n") + "               4\n"))


def test_a_title_is_reported_and_keeps_line_numbers():
    assert read_input(write_file("Survey\nSpring\n\n" + SAMPLE_CSV)).notes == ("below a title of 2 lines",)
    with pytest.raises(ValueError, match="line 6 of"):
        read_input(write_file("Survey\n" + SAMPLE_CSV.replace("dog", "dog,extra")))


@pytest.mark.parametrize("min_gap", [1, 2])
def test_collapse_gaps_matches_splitting_each_line(min_gap):
    rng = np.random.default_rng(min_gap)
    gap = r"[ \t]+" if min_gap == 1 else r"[ \t]{2,}|\t"
    for _ in range(200):
        text = "".join(rng.choice(list("aé1   \t\n"), 30))
        expected = "\n".join("\t".join(filter(None, re.split(gap, line))) for line in text.split("\n"))
        assert collapse_gaps(text, min_gap).decode() == expected


def test_block_boundaries_do_not_change_the_rows(monkeypatch):
    monkeypatch.setattr("gpuclust._io.text_file._BLOCK_CHARACTERS", 5)
    np.testing.assert_array_equal(read_input(write_file(format_rows("{x:8}{y:8} \r\n"))).X, POINTS)


def write_compressed(text, name):
    suffix = "." + name.rpartition(".")[2].lower()
    if suffix != ".zip":
        return write_file(import_module(COMPRESSION_MODULES[suffix]).compress(text.encode()), name)
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name.removesuffix(".zip"), text)
        archive.writestr("__MACOSX/._in.csv", "metadata")
    return name


@pytest.mark.parametrize("suffix", COMPRESSION_MODULES)
def test_compressed_text_is_read(suffix):
    np.testing.assert_array_equal(read_input(write_compressed(SAMPLE_CSV, f"in.csv{suffix}")).X, POINTS)
    np.testing.assert_array_equal(read_input(write_compressed(ARFF, f"in.arff{suffix}")).X, POINTS)


@pytest.mark.parametrize("suffix", COMPRESSION_MODULES)
def test_a_truncated_or_false_archive_is_an_error(suffix):
    name = write_compressed(SAMPLE_CSV, f"in.csv{suffix}")
    with open(name, "rb") as file:
        truncated = file.read()[:-12]
    for content in truncated, SAMPLE_CSV:
        with pytest.raises(ValueError, match=f"is not a complete {suffix} file"):
            read_input(write_file(content, name))


@pytest.mark.parametrize("line", ["1.5,2\n", "1"])
@pytest.mark.parametrize("suffix", [".gz", ".zip"])
def test_decompressed_size_is_limited(suffix, line, monkeypatch):
    monkeypatch.setattr("gpuclust._io.compression.MIN_SIZE_LIMIT", 1 << 20)
    with pytest.raises(ValueError, match="more than 1 MiB and more than 100 times its size"):
        read_input(write_compressed(line * (1 << 21), f"in.csv{suffix}"))


def test_a_zip_archive_must_hold_one_file():
    with zipfile.ZipFile(write_compressed(SAMPLE_CSV, "in.csv.zip"), "a") as archive:
        archive.writestr("other.csv", SAMPLE_CSV)
    with pytest.raises(ValueError, match="contains 2 files"):
        read_input("in.csv.zip")


def test_compressed_text_takes_an_encoding():
    name = write_file(gzip.compress(SAMPLE_CSV.encode("utf-16")), "in.CSV.GZ")
    np.testing.assert_array_equal(read_input(name, encoding="utf-16").X, POINTS)


@pytest.mark.parametrize("text", [ARFF, ARFF.replace("\n", "\r\n"), ARFF.replace("'", '"')], ids=range(3))
def test_arff_attributes_decide_the_columns(text):
    table = read_input(write_file(text, "in.arff"))
    assert (table.feature_names, table.X.tolist()) == (["sepal length", "y"], POINTS.tolist())
    assert table.exclusions == {"note": "text", "seen": "date", "class": "text"}


def test_arff_output_has_the_values_without_quotes():
    run_kmeans(write_file(ARFF, "in.arff"), "-o", "out.csv")
    assert [row[2] for row in read_csv_rows("out.csv")] == ["note", "a, b", "it's", "?", "5% off", "c", "d"]


def test_arff_values_may_be_separated_by_spaces():
    text = "@relation r\n@attribute x real\n@attribute y real\n@data\n% note\n" + format_rows("{x}\t {y}\n")
    np.testing.assert_array_equal(read_input(write_file(text, "in.arff")).X, POINTS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ARFF.replace("9.25", "?"), "data row 5 .* the value is missing"),
        (ARFF.replace(",c,", ","), "line 15 of in.arff"),
        (ARFF.replace("string", "relational"), "line 6 of in.arff"),
        (ARFF.partition("1.5,")[0], "no rows"),
        (ARFF.partition("1.5,")[0] + "{0 1, 4 2}\n", "sparse ARFF"),
        (SAMPLE_CSV, "not an ARFF file"),
    ],
    ids=range(6),
)
def test_invalid_arff_reports_the_cause(text, expected):
    with pytest.raises(ValueError, match=expected):
        read_input(write_file(text, "in.arff"))


@pytest.mark.parametrize(
    ("name", "start", "is_date"),
    [
        ("order_date", 45300, True),
        ("Created At", 20240101, True),
        ("sales_to_date", 45300, False),
        ("day", 3, False),
    ],
)
def test_dates_written_as_numbers_are_excluded(name, start, is_date):
    text = f"{name},x\n" + "".join(f"{start + 3 * index},{index / 2}\n" for index in range(6))
    assert read_input(write_file(text)).exclusions == ({name: "date"} if is_date else {})
