"""The advice in an error about the input is parsed from the message and followed."""

import gzip
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.helpers import (
    HEADERLESS_CSV,
    POINTS,
    SAMPLE_CSV,
    invoke_expecting_error,
    read_input,
    run_json,
    write_file,
)

pytestmark = pytest.mark.usefixtures("temp_working_directory")

FRAME = pd.DataFrame(POINTS, columns=["x", "y"])
PAM = "pam", "-k", "6", "--backend", "reference"  # each row is a center, so the centers show what was read


def find_advice(pattern, *arguments):
    message = invoke_expecting_error(*PAM, *arguments)
    match = re.search(pattern, message)
    assert match, message
    return match[1]


def read_centers(*arguments):
    return run_json(*PAM, *arguments)["centers"]


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("in.csv", SAMPLE_CSV)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: FRAME.to_excel(path, index=False, engine="openpyxl"),
        lambda path: FRAME.to_parquet(path),
        lambda path: np.save(path, POINTS),
        lambda path: path.write(gzip.compress(SAMPLE_CSV.encode())),
        write_zip,
    ],
    ids=["xlsx", "parquet", "npy", "gz", "zip"],
)
def test_renaming_a_binary_file(write):
    with open("in.csv", "wb") as file:
        write(file)
    suffix = find_advice(r"Rename it to end in (\.\w+)", "in.csv")
    assert read_centers(str(Path("in.csv").rename(f"in{suffix}"))) == POINTS.tolist()


def test_renaming_text_that_is_named_as_a_workbook():
    suffix = find_advice(r"rename it to end in (\.\w+)", write_file(SAMPLE_CSV, "in.xls"))
    assert read_centers(str(Path("in.xls").rename(f"in{suffix}"))) == POINTS.tolist()


def test_other_binary_data_gets_no_encoding_advice():
    assert "--encoding" not in invoke_expecting_error(*PAM, write_file(POINTS.tobytes(), "in.bin"))


def test_extracting_an_npz_archive():
    np.savez("my points.npz", X=POINTS)
    _, *arguments = shlex.split(find_advice(r"(python -m zipfile .*)", "my points.npz"))
    subprocess.run([sys.executable, *arguments], check=True)
    assert read_centers("arrays/X.npy") == POINTS.tolist()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_suggested_encoding(encoding, suffix):
    content = SAMPLE_CSV.encode(encoding)
    name = write_file(gzip.compress(content) if suffix else content, f"in.csv{suffix}")
    assert find_advice(r"--encoding ([\w-]+)", name) == encoding
    assert read_centers(name, "--encoding", encoding) == POINTS.tolist()


@pytest.mark.parametrize("top", ["Survey\n", "# note\n\nSurvey\n\nSpring\n", "sep=,\nSurvey\n"])
def test_suggested_skip_lines(top):
    name = write_file(top + HEADERLESS_CSV)
    assert read_centers(name, *find_advice(r"(--skip-lines \d+)", name).split()) == POINTS.tolist()


def test_suggested_separator_for_one_column():
    name = write_file("x\n" + "".join(f"{x}\n" for x in POINTS[:, 0]).replace(".", ","))
    assert read_centers(name, *shlex.split(find_advice(r"(--separator '.')", name))) == POINTS[:, :1].tolist()


@pytest.mark.parametrize("title", ["", "Sales\n", "Sales,\n"])
def test_suggested_header_option(title):
    name = write_file(f"{title}2019,2020\n{HEADERLESS_CSV}")
    assert read_centers(name, find_advice(r"Pass (--header)", name)) == POINTS.tolist()


def test_suggested_sheet():
    with pd.ExcelWriter("in.xlsx") as writer:
        FRAME.to_excel(writer, sheet_name="Jan 2024", index=False)
        FRAME.add(1).to_excel(writer, sheet_name="Feb 2024", index=False)
    sheet = find_advice(r"--sheet with one of '(.*?)'", "in.xlsx")
    assert read_centers("in.xlsx", "--sheet", sheet) == POINTS.tolist()


@pytest.mark.parametrize("option", [[], ["--skip-bad-rows"]])
def test_a_text_column_gets_no_advice_to_skip_rows(option):
    message = invoke_expecting_error(*PAM, write_file(SAMPLE_CSV), "-c", "name,x", *option)
    assert "--skip-bad-rows" not in message
    assert "--columns" in message
    assert read_centers("in.csv", "--columns", "x") == POINTS[:, :1].tolist()


def test_suggested_output_format_for_long_text():
    name = write_file(SAMPLE_CSV.replace("dog", "a" * 40_000))
    suffix = find_advice(r"ends in (\.\w+)", name, "-o", "out.xlsx")
    assert {path.name for path in Path().iterdir()} == {name}
    assert read_centers(name, "-o", f"out{suffix}") == POINTS.tolist()


def test_decompressing_a_file_over_the_limit(monkeypatch):
    monkeypatch.setattr("gpuclust._io.compression.MIN_SIZE_LIMIT", 0)
    name = write_file(gzip.compress(HEADERLESS_CSV.encode() * 10_000), "in.csv.gz")
    find_advice("(decompress it first)", name)
    assert len(read_input(write_file(gzip.decompress(Path(name).read_bytes()))).X) == 60_000
