"""The command line against a script with the same steps, each in a new process."""

import subprocess
import sys

import numpy as np
import pytest

from bench.helpers import print_row
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._benchmark.harness import time_rounds

COMMAND = sys.executable, "-m", "gpuclust.cli"
SCRIPT = """
import duckdb, gpuclust, numpy
columns = duckdb.sql("FROM 'in.parquet'").fetchnumpy()
labels = gpuclust.KMeans(8, random_state=0).fit_predict(numpy.stack(list(columns.values()), axis=1))
labeled = columns | {"cluster": labels}
duckdb.sql("COPY (FROM labeled) TO 'script.parquet'")
"""


def time_command(*command, directory=None):
    def run_command():
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    run_command()  # warm-up
    return time_rounds(run_command, 3)[1]


def test_parquet_to_parquet(scale, tmp_path):
    X = make_blobs(int(10_000_000 * scale), 8)
    connection = pytest.importorskip("duckdb").connect()
    connection.register("rows", dict(zip("abcdefgh", X.T.copy(), strict=True)))
    connection.table("rows").write_parquet(str(tmp_path / "in.parquet"))
    script_seconds = time_command(sys.executable, "-c", SCRIPT, directory=tmp_path)
    command_seconds = time_command(*COMMAND, "kmeans", "in.parquet", "-o", "out.parquet", directory=tmp_path)
    print_row("`gpuclust --help`", f"{time_command(*COMMAND, '--help'):.2g} s")
    print_row(f"`gpuclust kmeans`, {len(X):,} x 8, Parquet to Parquet", f"{command_seconds:.3g} s")
    print_row("A script with the same read, fit and write", f"{script_seconds:.3g} s")
    actual, expected = (
        connection.read_parquet(str(tmp_path / name)).fetchnumpy()["cluster"]
        for name in ("out.parquet", "script.parquet")
    )
    np.testing.assert_array_equal(actual, expected)
