"""Missing values, booleans and text columns for mixed tables, and added output columns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpuclust._io.columns import ColumnSelection
from gpuclust._io.frame import fetch_columns
from gpuclust._io.matrix import InvalidCellsError, NonNumericColumnError
from gpuclust._io.options import InputOptions
from gpuclust._io.read import read_table
from gpuclust._io.write import write_labels
from tests.cli.helpers import read_input, write_file

pytestmark = pytest.mark.usefixtures("temp_working_directory")

MIXED = pd.DataFrame(
    {
        "x": [1.5, None, 3, 4],
        "y": [1, 2, None, 5.5],
        "plan": ["none", None, "b", "a"],
        "tier": [1, 2, None, 1],
        "active": [True, False, None, True],
    }
)


@pytest.fixture(params=["csv", "parquet"])
def mixed_file(request):
    getattr(MIXED, f"to_{request.param}")(name := f"in.{request.param}", index=False)
    return name


def read_nullable(name, feature_names, **options):
    selection = ColumnSelection(feature_names, {}, frozenset(feature_names))
    return read_table(InputOptions([Path(name)], **options), lambda _: selection)


def test_columns_keep_text_booleans_and_nulls(mixed_file):
    table = read_nullable(mixed_file, ["x", "y"])
    assert fetch_columns(table, ["plan", "x", "tier", "active"]).to_pydict() == {
        "plan": ["none", None, "b", "a"],
        "x": [1.5, None, 3, 4],
        "tier": ["1", "2", None, "1"],
        "active": [True, False, None, True],
    }


def test_columns_omit_skipped_rows(mixed_file):
    table = read_input(mixed_file, ["x,y"], skip_bad_rows=True)
    assert fetch_columns(table, ["plan"]).to_pydict() == {"plan": ["none", "a"]}


def test_a_selection_may_have_no_features(mixed_file):
    table = read_nullable(mixed_file, [])
    assert table.X.shape == (4, 0)
    assert len(fetch_columns(table, ["plan"])) == 4


def test_a_boolean_feature_is_0_or_1(mixed_file):
    np.testing.assert_array_equal(read_nullable(mixed_file, ["active"]).X[:, 0], [1, 0, np.nan, 1])
    assert read_input(mixed_file, skip_bad_rows=True).exclusions == {"plan": "text", "active": "boolean"}


def test_the_error_counts_rows_over_all_columns(mixed_file):
    with pytest.raises(InvalidCellsError, match="Rows affected: 2 of 4") as raised:
        read_input(mixed_file)
    assert raised.value.has_missing_values


@pytest.mark.parametrize("skip_bad_rows", [False, True])
def test_a_text_feature_is_named(mixed_file, skip_bad_rows):
    with pytest.raises(NonNumericColumnError, match="'plan' holds text") as raised:
        read_input(mixed_file, ["x,plan"], skip_bad_rows=skip_bad_rows)
    assert raised.value.name == "plan"


def test_a_nullable_feature_follows_the_notation_and_rejects_words():
    write_file("x;y\n1,5;1\nN/A;2\nabc;3\n2,5;4\n")
    with pytest.raises(InvalidCellsError, match="'abc' is not a finite number") as raised:
        read_nullable("in.csv", ["x"])
    assert not raised.value.has_missing_values
    table = read_nullable("in.csv", ["x"], skip_bad_rows=True)
    np.testing.assert_array_equal(table.X[:, 0], [1.5, np.nan, 2.5])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_extra_columns_follow_the_labels(mixed_file, suffix):
    table = read_input(mixed_file, ["x"], skip_bad_rows=True)
    write_labels(Path(f"out.{suffix}"), table, np.array([0, -1, 1]), {"Y": np.array([0.5, np.nan, 2])})
    output = getattr(pd, f"read_{suffix}")(f"out.{suffix}")
    assert list(output) == [*MIXED, "cluster", "Y_2"]
    np.testing.assert_array_equal(
        output[["cluster", "Y_2"]].T, [[0, np.nan, -1, 1], [0.5, np.nan, np.nan, 2]]
    )
