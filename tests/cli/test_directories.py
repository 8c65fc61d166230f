"""Several Parquet files as one table, read locally or by Dask workers."""

import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import calinski_harabasz_score

from tests.cli.helpers import invoke_expecting_error, read_input, run_json, write_file
from tests.support.datasets import make_dataset

pytestmark = pytest.mark.usefixtures("temp_working_directory")

X = make_dataset("blobs", 400, 2, np.float64)
FRAME = pd.DataFrame({"name": [f"{row:03}x" for row in range(len(X))], "x": X[:, 0], "y": 9 * X[:, 1]})
PARTS = {"p1": slice(150), "p2": slice(0), "p3": slice(150, 151), "p10": slice(151, None)}


def write_dataset(frame=FRAME):
    """Write files whose row numbers restart, an empty file, and Spark's marker and temporary files."""
    write_file("", "in/_SUCCESS")
    write_file("unfinished", "in/.p0.parquet")
    for name, rows in PARTS.items():
        frame[rows].reset_index(drop=True).reset_index().to_parquet(f"in/{name}.parquet")
    return "in"


def read_labeled_output(name):
    return pd.concat([pd.read_parquet(f"{name}/{part}.parquet") for part in PARTS], ignore_index=True)


@pytest.mark.parametrize("names", [["in"], ["in/p*.parquet"], [f"in/{part}.parquet" for part in PARTS]])
def test_multiple_files_form_one_table(names):
    write_dataset()
    FRAME.to_parquet("whole.parquet")
    result, expected = run_json("kmeans", *names, "-o", "out.parquet"), run_json("kmeans", "whole.parquet")
    assert (result["columns"], result["centers"]) == (["x", "y"], expected["centers"])
    assert result["left_out"] == {"index": "identifier", "name": "text"}
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[FRAME.columns], FRAME)


def test_a_column_that_one_file_leaves_empty_is_not_dropped():
    assert "the value is missing" in invoke_expecting_error(
        "kmeans", write_dataset(FRAME.assign(y=FRAME["y"][150:]))
    )


def test_partition_directories_add_columns():
    FRAME.assign(year=np.arange(len(X)) // 300 + 2020).to_parquet("in", partition_cols=["year"], index=False)
    assert read_input("in").feature_names == ["x", "y"]
    run_json("kmeans", "in", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet")["year"].value_counts().to_dict() == {"2020": 300, "2021": 100}


def test_error_messages():
    assert "would become part of the input" in invoke_expecting_error(
        "kmeans", write_dataset(), "-o", "in/out.parquet"
    )
    assert "is the input file" in invoke_expecting_error("kmeans", "in/p*", "-o", "in/p3.parquet")
    assert "only Parquet files" in invoke_expecting_error("kmeans", "in/p1.parquet", write_file("1,2"))
    assert "does not exist" in invoke_expecting_error("kmeans", "in/q*")
    assert "contains no Parquet files" in invoke_expecting_error(
        "kmeans", str(Path(write_file("", "empty/a.txt")).parent)
    )
    FRAME.to_parquet("in/p4.parquet")
    assert "in/p4.parquet has the column 'index'" in invoke_expecting_error("kmeans", "in")


@pytest.mark.parametrize(
    "arguments",
    [
        "dbscan --eps 0.1 --standardize",
        "clarans -k 3 --numlocal 1 --maxneighbor 3",
        "clique --intervals 5 --density-threshold 0.05",
    ],
)
def test_dask_matches_local_result(cluster, arguments):
    arguments = (
        *arguments.split(),
        write_dataset(FRAME.assign(x=FRAME["x"].drop([3, 150, 151]))),
        "--skip-bad-rows",
    )
    scheduler_arguments = "--scheduler", cluster.scheduler_address
    result = run_json(
        *arguments, *scheduler_arguments, "-o", "out", "--plot", "out.png", "--save-model", "model"
    )
    expected = run_json(*arguments, "-o", "out.parquet")
    for name in set(expected) - {"seconds", "fit_seconds", "output", "criteria", "cost"}:
        assert result[name] == expected[name]
    assert_allclose([*result["criteria"].values()], [*expected["criteria"].values()])
    pd.testing.assert_frame_equal(
        read_labeled_output("out"), pd.read_parquet("out.parquet"), check_dtype=False
    )
    run_json("predict", "model", "in", "--skip-bad-rows", *scheduler_arguments, "-o", "again")
    assert_array_equal(read_labeled_output("again")["cluster"], read_labeled_output("out")["cluster"])


@pytest.mark.parametrize("name", ["kmeans", "birch"])
def test_dask_labels_every_row(cluster, name):
    result = run_json(name, write_dataset(), "-k", "3", "--scheduler", cluster.scheduler_address, "-o", "out")
    assert np.bincount(read_labeled_output("out")["cluster"]).tolist() == result["sizes"]
    assert result["criteria"]["silhouette"] > 0.4


@pytest.mark.parametrize("arguments", ["kmeans -k 3", "dbscan --eps 0.1 --standardize"])
def test_dask_calinski_harabasz_uses_all_rows(cluster, arguments, monkeypatch):
    monkeypatch.setattr("gpuclust.cli._dataset.DASK_SAMPLE_SIZE", 100)
    summary = run_json(
        *arguments.split(), write_dataset(), "--scheduler", cluster.scheduler_address, "-o", "out"
    )
    labels, values = read_labeled_output("out")["cluster"], FRAME[["x", "y"]]
    values = values / values.std() if "--standardize" in arguments else values
    expected = calinski_harabasz_score(values[labels >= 0], labels[labels >= 0])
    assert summary["criteria"]["calinski_harabasz"] == pytest.approx(expected, rel=1e-9)


def test_dask_error_messages(cluster, monkeypatch):
    scheduler_arguments = "--scheduler", cluster.scheduler_address
    invalid_input = write_dataset(FRAME.assign(x=FRAME["x"].drop(153)))
    assert "p10.parquet: column 'x', data row 3 " in invoke_expecting_error(
        "kmeans", invalid_input, *scheduler_arguments, "-o", "out"
    )
    assert "Use clarans" in invoke_expecting_error("pam", invalid_input, *scheduler_arguments)
    assert "needs a number for --eps" in invoke_expecting_error("dbscan", invalid_input, *scheduler_arguments)
    assert "requires Parquet" in invoke_expecting_error("kmeans", write_file("1,2"), *scheduler_arguments)
    assert "new or empty directory" in invoke_expecting_error(
        "kmeans", invalid_input, *scheduler_arguments, "-o", "."
    )
    assert sorted(path.name for path in Path().iterdir()) == ["in", "in.csv"]
    monkeypatch.setattr("gpuclust.cli._dask.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unconnected_socket.getsockname()[1]}"
        assert "cannot connect to a Dask scheduler" in invoke_expecting_error(
            "kmeans", invalid_input, "--scheduler", address
        )
