"""--init, --centers and --no-refine of `gpuclust kmeans`."""

from pathlib import Path

import numpy as np
import pandas
import pytest

import gpuclust
from tests.cli.helpers import POINTS, SAMPLE_CSV, invoke_expecting_error, run_json, write_file

pytestmark = pytest.mark.usefixtures("temp_working_directory")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npy", ".xlsx"])
def test_exported_centers_are_in_input_units_and_restart_the_fit(suffix):
    path = f"centers{suffix}"
    first = run_json("kmeans", write_file(SAMPLE_CSV), "-k", "2", "--standardize", "--centers", path)
    assert first["centers_file"] == path
    second = run_json("kmeans", "in.csv", "--standardize", "--init", path)
    np.testing.assert_allclose(second["centers"], first["centers"])
    np.testing.assert_allclose(sorted(first["centers"]), [POINTS[:3].mean(axis=0), POINTS[3:].mean(axis=0)])
    assert second["iterations"] == 1


def test_exported_table_has_the_column_names_and_the_cluster():
    result = run_json("kmeans", write_file(SAMPLE_CSV), "-k", "2", "--centers", "centers.csv")
    table = pandas.read_csv("centers.csv")
    assert (table.columns.tolist(), table["cluster"].tolist()) == (["x", "y", "cluster"], [0, 1])
    np.testing.assert_allclose(table[["x", "y"]], result["centers"])


@pytest.mark.parametrize("text", ["y,note,x\n8,a,9\n-1,b,1\n", "9,8\n1,-1\n", "9,9\n0,1\n"])
def test_initial_centers_are_matched_by_name_or_else_by_position(text):
    run_json("kmeans", write_file(SAMPLE_CSV), "--init", write_file(text, "init.csv"), "-o", "labels.npy")
    assert np.load("labels.npy").tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ([], {"refine": True}),
        (["--no-refine"], {}),
        (["--init", "k-means||", "--no-refine"], {"init": "k-means||"}),
        (["--init", "random", "--no-refine"], {"init": "random", "n_init": 1}),
    ],
)
def test_options_configure_the_estimator(options, parameters):
    np.save("in.npy", X := np.random.default_rng(0).normal(size=(300, 2)))
    expected = gpuclust.KMeans(12, random_state=0, backend="reference", **parameters).fit(X)
    assert run_json("kmeans", "in.npy", "-k", "12", *options)["inertia"] == expected.inertia_


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n3,4\n", ["-k", "3"], "-k is 3, but --init init.csv has 2 centers"),
        ("x,z\n1,2\n3,4\n", [], "no column 'y'"),
        ("1,2,3\n4,5,6\n", [], "3 unnamed columns, and the fit uses 2"),
        ("x,y\n1,2\n", ["--init", "kmeans++"], "random or a file of centers"),
        ("x,y\n1,2\n", ["--centers", "in.csv"], "is the input file"),
        ("x,y\n1,2\n", ["--centers", "centers.txt"], "must be a file ending in"),
    ],
)
def test_invalid_centers_are_reported_and_nothing_is_written(text, options, message):
    arguments = write_file(SAMPLE_CSV), "--init", write_file(text, "init.csv"), "-o", "out.csv", *options
    assert message in " ".join(invoke_expecting_error("kmeans", *arguments).split())
    assert not Path("out.csv").exists()
