"""Reading a table into a matrix, against the underlying library told the format and the types."""

import gzip
from functools import partial

import duckdb
import numpy as np
import pytest

from bench.helpers import print_row
from gpuclust._benchmark.harness import time_rounds
from gpuclust._io.columns import select_columns
from gpuclust._io.options import InputOptions
from gpuclust._io.read import read_table

NAMES = [f"x{index}" for index in range(20)]
ARFF_HEADER = "@relation rows\n" + "".join(f"@attribute {name} numeric\n" for name in NAMES) + "@data\n"
FILE_NAMES = "in.csv", "in.tsv", "in.csv.gz", "in.csv.zst", "in.arff", "aligned.txt"


def write_table(path, row_count):
    db = duckdb.connect()
    db.register(
        "rows",
        dict(zip(NAMES, np.random.default_rng(0).normal(0, 50, (20, row_count)).round(3), strict=True)),
    )
    if path.name == "aligned.txt":
        line = f"printf('{'%10.3f' * len(NAMES)}', {', '.join(NAMES)})"
        db.execute(f"COPY (SELECT {line} FROM rows) TO '{path}' (FORMAT csv, HEADER false)")
    elif path.suffix == ".arff":
        db.execute(f"COPY rows TO '{path}' (FORMAT csv, HEADER false, PREFIX '{ARFF_HEADER}', SUFFIX '\n')")
    elif path.suffix == ".gz":
        db.execute(f"COPY rows TO '{path.with_suffix('')}'")
        path.write_bytes(gzip.compress(path.with_suffix("").read_bytes(), 1))
    else:
        db.execute(f"COPY rows TO '{path}' (FORMAT csv, DELIMITER '{get_separator(path)}')")


def get_separator(path):
    return "\t" if path.suffix == ".tsv" else ","


def read_with_library(path):
    if path.name == "aligned.txt":  # DuckDB cannot split at runs of spaces
        return np.loadtxt(path)
    skipped_line_count = ARFF_HEADER.count("\n") if path.suffix == ".arff" else 1
    columns = (
        duckdb.connect()
        .sql(f"""
        FROM read_csv('{path}', columns = {dict.fromkeys(NAMES, "DOUBLE")}, delim = '{get_separator(path)}',
            skip = {skipped_line_count}, header = false, auto_detect = false)
    """)
        .fetchnumpy()
    )
    return np.stack(list(columns.values()), axis=1)


def read_with_gpuclust(path):
    return read_table(InputOptions([path]), partial(select_columns, None)).X


@pytest.mark.parametrize("name", FILE_NAMES)
def test_read(name, scale, tmp_path):
    write_table(path := tmp_path / name, int(1_000_000 * scale))
    (actual, seconds), (expected, library_seconds) = (
        time_rounds(partial(read, path), 2) for read in (read_with_gpuclust, read_with_library)
    )
    np.testing.assert_array_equal(actual, expected)
    print_row(f"`{name}`", f"{seconds:.2f} s", f"{library_seconds:.2f} s", f"{seconds / library_seconds:.2f}")
