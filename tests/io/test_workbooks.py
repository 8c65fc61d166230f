"""Workbooks in and out. openpyxl writes the inputs and reads the outputs, independently of the product."""

import datetime
import struct
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from gpuclust._io.frame import fetch_columns
from gpuclust._io.write import check_output_size, write_labels
from tests.cli.helpers import POINTS, read_csv_rows, read_input, write_file

pytestmark = pytest.mark.usefixtures("temp_working_directory")

XY_ROWS = [["x", "y"], *POINTS.tolist()]
DAY = datetime.datetime(2024, 1, 31)


def write_workbook(rows=None, merged=(), hidden=(), **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, sheet_rows in (sheets or {"Data": rows}).items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in sheet_rows:
            sheet.append(row)
        for cell_range in merged:
            sheet.merge_cells(cell_range)
    workbook.save("in.xlsx")
    return "in.xlsx"


def write_output(table, name="out.xlsx"):
    write_labels(Path(name), table, np.arange(len(table.X)))
    return name


def read_workbook_columns(name):
    columns = list(openpyxl.load_workbook(name).active.columns)
    assert not any(cell.data_type == "f" or cell.hyperlink for column in columns for cell in column)
    return {header.value: [cell.value for cell in cells] for header, *cells in columns}


@pytest.mark.parametrize(
    ("rows", "merged"),
    [
        (XY_ROWS, []),
        ([[], *([None, *row] for row in XY_ROWS), [], [None, " "]], []),
        ([["Survey 2024"], [], *([None, *row] for row in XY_ROWS)], ["A1:C1"]),
        ([["Exported", DAY], ["Rows", 6], *([*row, "a", "b"] for row in XY_ROWS)], []),
        (
            [["a", "b", "Size"], [None, None, "x", "y"], *(["p", "q", *row] for row in XY_ROWS[1:])],
            ["A1:A2", "B1:B2", "C1:D1"],
        ),
        ([list(map(str, row)) for row in XY_ROWS], []),
        ([*XY_ROWS[:3], [" 1.0", "-1"], *XY_ROWS[4:]], []),
    ],
    ids=["plain", "offset", "title", "metadata", "grouped-header", "numbers-as-text", "some-text"],
)
def test_ordinary_sheets_need_no_option(rows, merged):
    table = read_input(write_workbook(rows, merged))
    assert (table.feature_names, table.X.tolist()) == (["x", "y"], POINTS.tolist())
    assert "column0" not in table.names


def test_header_and_skip_lines_options():
    np.testing.assert_array_equal(
        read_input(write_workbook([[], [7, 7], *XY_ROWS[1:]]), skip_lines=2).X, POINTS
    )
    name = write_workbook([["Sales"], [2019, 2020], *XY_ROWS[1:]])
    with pytest.raises(ValueError, match="--header or --no-header"):
        read_input(name)
    assert read_input(name, header=True).feature_names == ["2019", "2020"]


TYPED_COLUMNS = {
    "x": [0.5, 1, 9],
    "count": [3, 1, 12],
    "day": [DAY, None, DAY],
    "seen": [DAY, DAY.replace(hour=9), DAY],
    "due": [DAY, "unknown", DAY],
    "clock": [datetime.time(9, 30)] * 3,
    "wait": [datetime.timedelta(hours=30)] * 3,
    "active": [True, False, None],
    "zip": ["02139", "94110", "00501"],
    "note": ["a", 5, "b"],
}


def write_typed_workbook():
    return write_workbook([list(TYPED_COLUMNS), *zip(*TYPED_COLUMNS.values(), strict=True)])


def test_dates_and_times_are_not_numbers():
    table = read_input(write_typed_workbook())
    assert (table.feature_names, table.exclusions["day"]) == (["x", "count"], "date")
    assert fetch_columns(table, ["active", "note"]).to_pydict() == {
        "active": [True, False, None],
        "note": ["a", "5", "b"],
    }
    with pytest.raises(ValueError, match="column 'day' holds date values"):
        read_input("in.xlsx", ["x,day"], skip_bad_rows=True)


def test_cells_keep_their_types_in_the_output():
    table = read_input(write_typed_workbook())
    assert read_workbook_columns(write_output(table)) == TYPED_COLUMNS | {"cluster": [0, 1, 2]}
    assert ",".join(read_csv_rows(write_output(table, "out.csv"))[1]) == (
        "0.5,3,2024-01-31,2024-01-31 00:00:00,2024-01-31,09:30:00,30:00:00,true,02139,a,0"
    )
    assert pq.read_schema(write_output(table, "out.parquet")).types[:3] == [
        pa.float64(),
        pa.int64(),
        pa.date32(),
    ]


def test_notation_applies_only_to_text_cells():
    name = write_workbook([["x"], [1.234], ["2,5"], [950]])
    with pytest.raises(ValueError, match=r"'2,5' is not a plain number\. Pass --decimal-comma"):
        read_input(name)
    assert read_input(name, decimal_comma=True).X.ravel().tolist() == [1.234, 2.5, 950]
    name = write_workbook([["x"], [1.234], ["n/a"], ["950"]])
    assert read_input(name, skip_bad_rows=True).X.ravel().tolist() == [1.234, 950]
    with pytest.raises(ValueError, match=r"'1\.200' is ambiguous"):
        read_input(write_workbook([["x"], [0.5], ["1.200"], [950]]))


def test_a_value_merged_down_applies_to_each_row():
    name = write_workbook([["x", "y"], [7, 1], [None, 2], [None, 4], [3, 8]], ["A2:A4"])
    assert read_input(name).X.tolist() == [[7, 1], [7, 2], [7, 4], [3, 8]]


def test_formulas_give_their_stored_results():
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["x", 1, 2, 0, 8])
        sheet.write(0, 1, "y")
        for row, result in enumerate([1, 0.5, "#DIV/0!", 0.125], 1):
            sheet.write_formula(row, 1, f"=1/A{row + 1}", None, result)
    with pytest.raises(ValueError, match=r"data row 3 .* '#DIV/0!' is not a finite number"):
        read_input("in.xlsx")
    table = read_input("in.xlsx", skip_bad_rows=True)
    assert (table.X[:, 1].tolist(), table.notes) == ([1, 0.5, 0.125], ("sheet 'Sheet1'",))


def test_formulas_without_results_are_reported():
    table = read_input(write_workbook([["x", "y"], *([x, "=A2*2"] for x, _ in POINTS)]))
    assert table.exclusions == {"y": "text"}
    assert "formulas without a stored result (6)" in table.notes[-1]


def write_formula_workbook(formulas_by_cell, name="in.xlsx"):
    """XlsxWriter stores 0 as each result. The table is in the second sheet."""
    with xlsxwriter.Workbook(name) as workbook:
        workbook.add_worksheet("Notes").write_formula("A2", "=1-1")
        sheet = workbook.add_worksheet("R&D")
        for index, row in enumerate(XY_ROWS):
            sheet.write_row(index, 0, row)
        for cell, formula in formulas_by_cell.items():
            sheet.write_formula(cell, formula)
    return name


def test_a_column_of_placeholder_results_is_not_read_as_zeros():
    table = read_input(write_formula_workbook({f"B{row}": f"=A{row}*2" for row in range(2, 8)}))
    assert table.exclusions == {"y": "text"}
    assert "formulas without a stored result (6)" in table.notes[-1]
    assert read_csv_rows(write_output(table, "out.csv"))[1] == ["1.5", "'=A2*2", "0"]


def test_one_placeholder_result_is_an_invalid_value():
    name = write_formula_workbook({"B4": "=A4*2"})
    with pytest.raises(ValueError, match=r"recalculates .* data row 3 .* '=A4\*2' is not a finite number"):
        read_input(name)
    assert read_input(name, skip_bad_rows=True).skipped_indices.tolist() == [2]


def test_a_calculated_result_of_zero_is_a_number():
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["x", 1, 3, 7])
        sheet.write(0, 1, "y")
        for row, result in enumerate([0, 2, 6], 1):
            sheet.write_formula(row, 1, f"=A{row + 1}-1", None, result)
    assert read_input("in.xlsx").X[:, 1].tolist() == [0, 2, 6]
    # A spreadsheet program saves the file without fullCalcOnLoad.
    with (
        zipfile.ZipFile(write_formula_workbook({"B4": "=A4-1"})) as source,
        zipfile.ZipFile("saved.xlsx", "w") as target,
    ):
        for member in source.namelist():
            target.writestr(member, source.read(member).replace(b' fullCalcOnLoad="1"', b""))
    table = read_input("saved.xlsx")
    assert (table.X[2, 1], table.notes) == (0, ("sheet 'R&D'",))


@pytest.mark.parametrize("suffix", [".ods", ".xls"])
def test_other_workbook_formats(suffix):
    """odfpy and xlwt wrote these files, each with a sheet of notes and a table below a title."""
    table = read_input(Path(__file__).parent / "data" / f"points{suffix}")
    np.testing.assert_array_equal(table.X, POINTS)
    assert (table.notes[0], table.exclusions) == (
        "sheet 'Data'",
        {"code": "identifier with leading zeros", "day": "date"},
    )
    rows = read_csv_rows(write_output(table, "out.csv"))
    assert rows[:2] == [["code", "day", "x", "y", "cluster"], ["005", "2024-01-31", "1.5", "-1", "0"]]


@pytest.mark.parametrize("totals", [[31.5, 21], [31.5, 3.5]], ids=["sums", "sum-and-mean"])
def test_a_totals_row_is_not_clustered(totals):
    name = write_workbook([*(["a", *row] for row in XY_ROWS), [], ["Total", *totals]])
    with pytest.raises(ValueError, match=r"data row 8 .* contains the totals"):
        read_input(name)
    np.testing.assert_array_equal(read_input(name, skip_bad_rows=True).X, POINTS)


def test_the_only_visible_table_is_selected():
    notes = [["About"], ["Made by Ann"], ["In spring"], ["For the survey"]]
    name = write_workbook(Notes=notes, Old=XY_ROWS[:4], Data=XY_ROWS, Empty=[], hidden=["Old"])
    assert read_input(name).notes == ("sheet 'Data'",)
    assert len(read_input(name, sheet="old").X) == len(read_input(name, sheet="2").X) == 3
    with pytest.raises(ValueError, match=r"no sheet 'Jan'\. Pass --sheet with one of 'Notes', 'Old', 'Data'"):
        read_input(name, sheet="Jan")
    with pytest.raises(ValueError, match=r"sheet 'Empty' of in\.xlsx has no rows"):
        read_input(name, sheet="Empty")


def test_several_tables_need_the_sheet_option():
    name = write_workbook(**{"2": XY_ROWS, "1": XY_ROWS[:4]})
    with pytest.raises(ValueError, match="Pass --sheet with one of '2', '1'"):
        read_input(name)
    assert len(read_input(name, sheet="2").X) == 6
    with pytest.raises(ValueError, match="--sheet applies only to a workbook"):
        read_input(write_file("x\n1\n"), sheet="2")


@pytest.mark.parametrize("content", ["", "x,y\n1,2\n"])
def test_a_file_that_is_no_workbook_is_an_error(content):
    with pytest.raises(ValueError, match=r"in\.xlsx cannot be read as a workbook"):
        read_input(write_file(content, "in.xlsx"))


@pytest.mark.parametrize("declared_size", [None, 100])
def test_decompressed_size_is_limited(declared_size, monkeypatch):
    monkeypatch.setattr("gpuclust._io.compression.MIN_SIZE_LIMIT", 1 << 20)
    with zipfile.ZipFile(write_workbook(XY_ROWS), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * (1 << 22))
    if declared_size:
        content = Path("in.xlsx").read_bytes()
        write_file(content.replace(struct.pack("<I", 1 << 22), struct.pack("<I", declared_size)), "in.xlsx")
    with pytest.raises(ValueError, match="more than 100 times its size"):
        read_input("in.xlsx")


def test_a_stray_cell_in_the_far_corner_is_an_error():
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 1)
    with pytest.raises(ValueError, match="Delete the stray cells"):
        read_input("in.xlsx")


TEXTS = [
    "=1+1",
    "{=A1}",
    "@SUM(A1)",
    "https://example.com",
    "007",
    "1e5",
    "2024-01-31",
    "TRUE",
    "<r>a&b</r>",
    "12",
]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_text_stays_text_in_a_workbook(suffix):
    columns = {"=note": TEXTS, "x": [index / 2 for index in range(len(TEXTS))]}
    getattr(pa.table(columns).to_pandas(), f"to_{suffix}")(f"in.{suffix}", index=False)
    output = read_workbook_columns(write_output(read_input(f"in.{suffix}", ["x"])))
    assert output == columns | {"cluster": list(range(len(TEXTS)))}


def test_numbers_in_a_text_file_become_numbers_in_a_workbook():
    name = write_file("x;n;zip;card\n1.200,50;7;02139;4111111111111111\n?;-2;94110;1\n3,5;;10001;2\n")
    table = read_input(name, ["x"], decimal_comma=True, thousands=".", skip_bad_rows=True)
    assert read_workbook_columns(write_output(table)) == {
        "x": [1200.5, "?", 3.5],
        "n": [7, -2, None],
        "zip": ["02139", "94110", "10001"],
        "card": ["4111111111111111", "1", "2"],
        "cluster": [0, None, 1],
    }


def test_values_that_excel_would_change_become_text():
    columns = {
        "x": pa.array([0.1, 2], pa.float32()),
        "id": [2**62 + 1, 5],
        "price": [Decimal("1.25"), Decimal("12345678901234567.25")],
        "born": [datetime.date(1850, 1, 2), DAY.date()],
        "ratio": [np.inf, 0.5],
    }
    pq.write_table(pa.table(columns), "in.parquet")
    assert read_workbook_columns(write_output(read_input("in.parquet", ["x"]))) == {
        "x": [0.1, 2],
        "id": [str(2**62 + 1), 5],
        "price": [1.25, "12345678901234567.25"],
        "born": ["1850-01-02", DAY],
        "ratio": ["inf", 0.5],
        "cluster": [0, 1],
    }


def test_excel_limits_are_errors_rather_than_truncation():
    np.save("in.npy", np.zeros((1_048_576, 1), np.float32))
    table = read_input("in.npy")
    check_output_size(Path("out.xlsx"), table._replace(X=table.X[1:]))
    for write in (lambda: check_output_size(Path("out.xlsx"), table), lambda: write_output(table)):
        with pytest.raises(ValueError, match="1,048,577 rows, and a worksheet holds at most 1,048,576"):
            write()
    with pytest.raises(ValueError, match=r"column 'note', data row 2 .* at most 32,767"):
        write_output(read_input(write_file(f"x,note\n1,a\n2,{'a' * 32_768}\n")))
