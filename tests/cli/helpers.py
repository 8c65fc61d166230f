"""Sample files, and helpers that run the command in this process."""

import csv
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from gpuclust._io.columns import select_columns
from gpuclust._io.options import InputOptions
from gpuclust.cli._app import app

SAMPLE_CSV = """\
id,name,x,y
005,ant,1.50,-1
006,#bee,1.25,-2
007,"cat, wild",1.0,-1
008,dog,9.5,8
009,élan,9.25,9
010,"fox ""red\"\"",9.0,8
"""
COORDINATES_CSV = """\
town,lon,lat
Paris,2.3522,48.8566
Versailles,2.1301,48.8049
London,-0.1276,51.5072
Croydon,-0.0982,51.3762
Suva,178.4419,-18.1416
"""
POINTS = np.array([[1.5, -1], [1.25, -2], [1, -1], [9.5, 8], [9.25, 9], [9, 8]])
HEADERLESS_CSV = "".join(f"{x},{y}\n" for x, y in POINTS)


def write_file(text, name="in.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def invoke(*args):
    return CliRunner().invoke(app, args, catch_exceptions=False)


def parse_summary(result):
    assert result.exit_code == 0, result.stderr
    return dict(re.split(r"  +", line, maxsplit=1) for line in result.stdout.splitlines())


def run_kmeans(file, *args):
    return parse_summary(invoke("kmeans", file, "-k", "2", "--backend", "reference", *args))


def run_kmeans_expecting_error(file, *args):
    return invoke_expecting_error("kmeans", file, "-k", "2", "--backend", "reference", *args)


def read_csv_rows(name, separator=","):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def read_input(name, columns=None, **options):
    from gpuclust._io.read import read_table

    return read_table(InputOptions([Path(name)], columns, **options), partial(select_columns, columns))


def run_json(*args):
    """Run a subcommand on the reference backend, and return its parsed --json output."""
    result = invoke(*args, "--backend", "reference", "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def invoke_expecting_error(*args):
    result = invoke(*args)
    assert result.exit_code != 0
    assert result.stdout == ""
    return result.stderr


@pytest.fixture
def temp_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
