"""The command on a sparse matrix in SciPy's .npz format."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from tests.cli.helpers import invoke_expecting_error, run_json
from tests.sparse.datasets import make_documents

DOCUMENTS = make_documents()


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")
    scipy.sparse.save_npz("sparse.npz", DOCUMENTS.tocsc())
    np.save("dense.npy", DOCUMENTS.toarray())


@pytest.mark.parametrize(
    "command",
    [
        "kmeans -k 3 --metric cosine",
        "kmeans -k 3 --columns column3,column1,column2",
        "dbscan --eps 0.9 --min-samples 3",
        "pam -k 3 --metric manhattan",
        "birch -k 3",
    ],
)
def test_fit_and_predict_equal_those_of_the_dense_file(command):
    name, *options = command.split()
    outputs = {}
    for path in "sparse.npz", "dense.npy":
        arguments = "--seed", "0", "-o", "fit.csv", "--distance-column", "--save-model", "model.gpuclust"
        summary = run_json(name, path, *options, *arguments)
        run_json("predict", "model.gpuclust", path, "-o", "labels.npy")
        outputs[path] = summary, pd.read_csv("fit.csv"), np.load("labels.npy")
    (summary, table, labels), (expected_summary, expected_table, expected_labels) = outputs.values()
    assert list(table) == ["row", "cluster", "cluster_distance"]
    assert_array_equal(table["row"], np.arange(70))
    assert_allclose(table.iloc[:, -2:], expected_table.iloc[:, -2:], atol=1e-12)
    assert_array_equal(labels, expected_labels)
    assert summary["criteria"] == pytest.approx(expected_summary["criteria"])
    assert summary["profiles"][0]["center"] == pytest.approx(expected_summary["profiles"][0]["center"])


def test_rows_with_invalid_values_are_located_or_skipped():
    X = DOCUMENTS.copy()
    X.data[X.indptr[2]] = np.nan
    scipy.sparse.save_npz("sparse.npz", X)
    assert "row 2 (counting from 0): nan" in invoke_expecting_error("kmeans", "sparse.npz", "-k", "2")
    run_json("kmeans", "sparse.npz", "-k", "2", "--skip-bad-rows", "-o", "out.csv")
    assert pd.read_csv("out.csv")["cluster"].isna().to_numpy().nonzero()[0].tolist() == [2]


@pytest.mark.parametrize("option", ["--standardize", "--impute", "--weight=column0", "--categorical=column0"])
def test_options_that_need_dense_columns(option):
    assert "sparse matrix" in invoke_expecting_error("kmeans", "sparse.npz", "-k", "2", option)


def test_damaged_files():
    np.savez("damaged.npz", **{**np.load("sparse.npz"), "indices": np.full(DOCUMENTS.nnz, 70)})
    with open("sparse.npz", "r+b") as file:
        file.truncate(500)
    for path in "damaged.npz", "sparse.npz":
        assert "not a complete .npz file" in invoke_expecting_error("kmeans", path, "-k", "2")


@pytest.mark.parametrize("command", ["choose-k --max-k 3", "kdist", "hdbscan", "kmeans -k 2 --plot rows.png"])
def test_other_commands_equal_those_of_the_dense_file(command):
    name, *options = command.split()
    actual, expected = (run_json(name, path, *options) for path in ("sparse.npz", "dense.npy"))
    keys = expected.keys() & {"k", "eps", "sizes"}
    assert keys
    assert all(actual[key] == expected[key] for key in keys)


def test_the_decompressed_size_is_limited(monkeypatch):
    monkeypatch.setattr("gpuclust._io.compression.MIN_SIZE_LIMIT", 0)
    monkeypatch.setattr("gpuclust._io.compression.MAX_COMPRESSION_RATIO", 1)
    assert "compressed=False" in invoke_expecting_error("kmeans", "sparse.npz", "-k", "2")
    scipy.sparse.save_npz("sparse.npz", DOCUMENTS, compressed=False)
    assert run_json("kmeans", "sparse.npz", "-k", "2")
