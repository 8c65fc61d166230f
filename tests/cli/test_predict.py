"""`predict` reads a file as the model's own file was read, and matches its columns."""

import shlex

import numpy as np
import pandas as pd
import pytest

import gpuclust
from tests.cli.helpers import (
    HEADERLESS_CSV,
    POINTS,
    SAMPLE_CSV,
    invoke,
    invoke_expecting_error,
    parse_summary,
    run_json,
    write_file,
)
from tests.serialization.fixtures import FIXTURE_DIRECTORY

pytestmark = pytest.mark.usefixtures("temp_working_directory")


GERMAN_CSV = "sales;n\n1.200;3\n950;5\n12.000;4\n"
GERMAN_OPTIONS = "--decimal-comma --thousands ."


def fit_model(path, options=""):
    run_json("kmeans", path, "-k", "2", *shlex.split(options), "--save-model", "model", "-o", "fit.npy")
    return np.load("fit.npy").tolist()


def predict_labels(path, options="", model_path="model"):
    run_json("predict", model_path, path, *shlex.split(options), "-o", "predicted.npy")
    return np.load("predicted.npy").tolist()


def predict_expecting_error(path, model_path="model"):
    return invoke_expecting_error("predict", model_path, path, "--backend", "reference")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (GERMAN_CSV, GERMAN_OPTIONS),
        (GERMAN_CSV, f"{GERMAN_OPTIONS} --standardize"),
        (GERMAN_CSV, "--decimal-point"),
        ("x;y\n$1,200;3\n$950;5\n$12,000;4\n", "--thousands , --strip $"),
        (("Title\n" + SAMPLE_CSV).encode("cp1252"), "--skip-lines 1 --encoding cp1252"),
        (HEADERLESS_CSV.replace(",", ":"), "--separator :"),
        ("Survey 2024\n" + HEADERLESS_CSV, "--skip-lines 1"),
        ("2019,2020\n" + HEADERLESS_CSV, "--header"),
        ("0,1\n" + HEADERLESS_CSV, "--no-header"),
    ],
)
def test_predict_repeats_the_read_options(text, options):
    assert fit_model(path := write_file(text), options) == predict_labels(path)


def test_inherited_options_are_listed_and_can_be_overridden():
    small, _, large = fit_model(write_file(GERMAN_CSV), GERMAN_OPTIONS)
    summary = parse_summary(invoke("predict", "model", "in.csv", "--backend", "reference"))
    assert summary["Read with"].startswith(GERMAN_OPTIONS)
    path = write_file("sales,n\n1200.5,3\n11999.5,4\n", "new.csv")
    assert f"The model supplied {GERMAN_OPTIONS}." in predict_expecting_error(path)
    assert predict_labels(path, "--decimal-point") == [small, large]
    assert predict_labels(write_file("sales;n\n11,999.5;4\n"), "--thousands ,") == [large]
    pd.read_csv(path).to_parquet("new.parquet")
    assert predict_labels("new.parquet") == [small, large]


@pytest.mark.parametrize("mark", ".,")
def test_detected_decimal_mark_applies_only_to_ambiguous_numbers(mark):
    small, _, large = fit_model(write_file("x;y\n1.5;3\n2;5\n900;4\n".replace(".", mark)))
    assert predict_labels(write_file(f"x;y\n1{mark}250;3\n899;4\n")) == [small, large]
    assert predict_labels(write_file("x,y\n1.5,3\n")) == predict_labels(write_file("x;y\n1,5;3\n")) == [small]


def test_inherited_skip_lines_never_drops_a_data_row():
    expected = fit_model(write_file("Title\n" + HEADERLESS_CSV), "--skip-lines 1")
    assert "line 1 of in.csv ('1.5,-1.0') looks like a data row" in predict_expecting_error(
        write_file(HEADERLESS_CSV)
    )
    assert predict_labels("in.csv", "--skip-lines 0") == expected


@pytest.mark.parametrize("path", ["new.csv", "new.npy"])
@pytest.mark.parametrize("column_count", [1, 3])
def test_unnamed_columns_need_the_fitted_count(path, column_count):
    expected = fit_model(write_file(HEADERLESS_CSV))
    array = np.c_[np.full(6, 50.5), POINTS][:, :column_count]
    np.save("new.npy", array)
    np.savetxt("new.csv", array, delimiter=",")
    assert f"had 2 columns, and this one has {column_count}" in predict_expecting_error(path)
    if column_count == 3:
        assert predict_labels(path, "-c column1,column2") == expected
    gpuclust.save(gpuclust.KMeans(2, backend="reference").fit(POINTS), "model")
    assert f"takes 2 columns, not {column_count}" in predict_expecting_error(path)


def test_chosen_unnamed_columns_need_the_fitted_count():
    expected = fit_model(write_file(HEADERLESS_CSV.replace("\n", ",7\n")), "-c column0,column1")
    assert predict_labels("in.csv") == expected
    assert "had 3 columns, and this one has 2" in predict_expecting_error(write_file(HEADERLESS_CSV))


def test_a_last_column_of_text_may_be_absent():
    assert fit_model(write_file(HEADERLESS_CSV.replace("\n", ",setosa\n"))) == predict_labels(
        write_file(HEADERLESS_CSV)
    )


def test_version_1_model_from_the_command_predicts():
    """It was fitted to the first file."""
    model_path = str(FIXTURE_DIRECTORY / "command" / "v1-no-header.gpuclust")
    path = write_file("1,1,a\n1,2,a\n2,1,a\n9,9,b\n9,8,b\n8,9,b\n")
    assert predict_labels(path, model_path=model_path) == [1, 1, 1, 0, 0, 0]
    assert predict_labels(write_file("9,9\n1,1\n"), model_path=model_path) == [0, 1]
    assert "had 2 columns, and this one has 3" in predict_expecting_error(
        write_file("9,9,4\n1,1,7\n"), model_path
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "kmeans -k 4",
        "pam -k 4",
        "birch -k 4",
        "dbscan --eps 1 --min-samples 2",
        "clique --intervals 7 --density-threshold 0.2",
    ],
)
def test_predict_lists_clusters_that_get_no_row(arguments):
    values = ["0.5", "10.5", "20.5", "30.5"]
    run_json(
        *arguments.split(),
        write_file("\n".join(["x", *values * 2])),
        "--save-model",
        "model",
        "-o",
        "fit.npy",
    )
    value = values[np.load("fit.npy").argmin()]
    assert run_json("predict", "model", write_file(f"x\n{value}\n"))["sizes"] == [1, 0, 0, 0]
