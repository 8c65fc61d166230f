"""Gower's distance against R, and the handling of each kind of column."""

import datetime
import json
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import squareform
from sklearn.metrics import adjusted_rand_score

import gpuclust
from gpuclust import AGNES, DBSCAN, DIANA, HDBSCAN, PAM, KMeans
from gpuclust.metrics import silhouette_score
from tests.gower.tables import SIZES, compute_naive_gower, make_table

DATA = Path(__file__).with_name("data")
R_RESULTS = {
    name: np.array(values, float) for name, values in json.loads((DATA / "daisy.json").read_text()).items()
}
R_TABLE = pd.read_csv(
    DATA / "table.csv",
    dtype={"size": pd.CategoricalDtype(SIZES, True), "smoker": "boolean", "member": "boolean"},
)


@pytest.fixture(autouse=True)
def _use_reference_backend(_clear_environment_settings, monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")


def compute_gower(X, Y=None):
    return gpuclust.pairwise_distances(X, Y, "gower")


R_INPUTS = {
    "pandas": lambda: R_TABLE,
    "pandas-arrow": lambda: R_TABLE.convert_dtypes(dtype_backend="pyarrow"),
    "pandas-object": lambda: R_TABLE.astype({name: object for name in R_TABLE if name != "size"}),
    "polars": lambda: pl.read_csv(DATA / "table.csv", schema_overrides={"size": pl.Enum(SIZES)}),
    "arrow": lambda: pa.concat_tables([pa.table(R_TABLE)[:9], pa.table(R_TABLE)[9:]]),
}


@pytest.mark.parametrize("library", R_INPUTS)
@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
def test_distances_equal_daisy(library, backend_name):
    matrix = gpuclust.pairwise_distances(R_INPUTS[library](), metric="gower", backend=backend_name)
    assert_allclose(squareform(matrix), R_RESULTS["daisy"], rtol=1e-12, atol=0)


def test_a_numeric_array_equals_daisy_and_gives_1_where_r_gives_na():
    X = R_TABLE[["income", "children"]].to_numpy()
    assert np.isnan(R_RESULTS["numeric_daisy"]).any()
    is_empty = np.isnan(X).all(axis=1)
    expected = squareform(np.nan_to_num(R_RESULTS["numeric_daisy"], nan=1)) * ~np.outer(is_empty, is_empty)
    assert_allclose(compute_gower(X), expected, rtol=1e-12, atol=0)


def test_clusterings_equal_those_of_r():
    labels = PAM(3, metric="gower", method="pam", init="build").fit_predict(R_TABLE)
    assert adjusted_rand_score(labels, R_RESULTS["pam_labels"]) == 1
    assert_allclose(silhouette_score(R_TABLE, labels, metric="gower"), R_RESULTS["pam_silhouette"], 1e-12)
    tree = AGNES(linkage="average", metric="gower").fit(R_TABLE)
    assert_allclose(tree.distances_, R_RESULTS["average_heights"], 1e-12)
    tree = DIANA(metric="gower", compute_full_tree=True).fit(R_TABLE)
    assert_allclose(tree.distances_, R_RESULTS["diana_heights"], 1e-12)


def test_rows_without_a_shared_column():
    rows = [[1, None, False], [None, "a", False], [None, None, False], [None, None, None]]
    assert compute_gower(rows).tolist() == [[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]]


def test_booleans_are_asymmetric_unless_categorical():
    X = np.array([[1, 0, 0, 1], [1, 0, 0, 0]], bool)
    assert compute_gower(X)[0, 1] == 1 / 2
    assert compute_gower(pd.DataFrame(X).astype("category"))[0, 1] == 1 / 4


@pytest.mark.parametrize(
    "column",
    [
        pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05", None]),
        pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05", None], utc=True).tz_convert("Asia/Tokyo"),
        [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), datetime.date(2020, 1, 5), None],
        pd.to_timedelta([0, 1, 4, None], "ms"),
        [Decimal("0.5"), Decimal(1), Decimal("2.5"), None],
        pd.array([2**60, 2**60 + 2**58, 2**61, None], "Int64"),
        np.array([0, 1, 4, np.nan], np.float32),
        pd.cut([0.5, 1.5, 4.5, np.nan], range(7)),
    ],
)
def test_other_types_with_a_range(column):
    assert_allclose(compute_gower(pd.DataFrame({"x": column}))[0], [0, 0.25, 1, 1], 1e-12)


def test_two_tables_share_their_ranges_and_categories():
    table = make_table(40)
    assert_array_equal(compute_gower(table[:3], table[3:]), compute_naive_gower(table)[:3, 3:])
    blocks = gpuclust.pairwise_distances_chunked(table, metric="gower", working_memory=0.001)
    assert_array_equal(np.vstack(list(blocks)), compute_naive_gower(table))
    with pytest.raises(ValueError, match="X has the column 'income0' where Y has 'smoker0'"):
        compute_gower(table, table.iloc[:, ::-1])
    with pytest.raises(ValueError, match="Y has 2 columns, and must have 5"):
        compute_gower(table, table.iloc[:, :2])


def test_new_rows_use_the_fitted_ranges_and_categories():
    table, new = make_table(60), make_table(30, seed=1)
    new["income0"] *= 3
    new.loc[:5, "region0"] = "unseen"
    model = PAM(3, metric="gower", random_state=0).fit(table)
    expected = compute_naive_gower(new, table)[:, model.medoid_indices_]
    new["size0"] = new["size0"].astype("str")
    new["region0"] = new["region0"].astype("category")
    for rows in new, pl.from_pandas(new):
        assert_array_equal(model.transform(rows), expected)
    assert_array_equal(model.transform(new[7:8]), expected[7:8])
    assert_array_equal(model.predict(new), expected.argmin(axis=1))
    assert model.score(new) == pytest.approx(-expected.min(axis=1).sum())


def test_an_unseen_rank_and_a_new_value_of_a_constant_column_differ_by_1():
    table = pd.DataFrame({"size": pd.Categorical(["S", "L"], SIZES, True), "x": 5.0, "empty": None})
    model = PAM(2, metric="gower").fit(table)
    new = pd.DataFrame({"size": ["huge", None, "M"], "x": [None, 5.001, 5], "empty": "text"})
    assert model.transform(new).tolist() == [[1, 1], [1, 1], [0.25, 0.25]]


def test_centers_hold_numbers_and_category_indices():
    table = pd.DataFrame({"x": [1.5, None], "color": ["red", "blue"], "flag": [True, False]})
    model = PAM(2, metric="gower").fit(table)
    assert_array_equal(model.cluster_centers_, [[1.5, 0, 1], [np.nan, 1, 0]])
    assert model.categories_ == [None, ["red", "blue"], None]
    assert not hasattr(model.set_params(metric="euclidean").fit(np.eye(2, 3)), "categories_")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"x": [1, np.inf]}), "X contains inf in row 1, column 'x'"),
        (pd.DataFrame({"x": [1, "a"]}), "Column 'x' of X must hold only numbers"),
        (pl.DataFrame({"x": [[1], [2]]}), "Column 'x' of X must hold only numbers"),
        (pd.DataFrame({"x": []}), "at least one row"),
        (["a", "b"], "must be a data frame or a 2-D array"),
    ],
)
def test_invalid_tables(table, message):
    with pytest.raises(ValueError, match=message):
        compute_gower(table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age0": "old"}, "'old' in row 0, column 'age0'. That column must be numeric"),
        ({"smoker0": 2}, "2 in row 0, column 'smoker0'. That column must be boolean"),
        ({"region0": 1}, "1 in row 0, column 'region0'. That column holds categories such as"),
        ({"extra": 1}, "feature names should match"),
    ],
)
def test_new_rows_must_have_the_fitted_types(change, message):
    model = DBSCAN(0.2, metric="gower").fit(table := make_table(30))
    with pytest.raises(ValueError, match=message):
        model.predict(table.assign(**change))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DBSCAN(1.5), "eps=1.5 exceeds every distance"),
        (AGNES(), "needs Euclidean distances"),
        (KMeans(2), "gower"),
        (HDBSCAN(store_centers="both"), "Categories have no mean"),
    ],
)
def test_invalid_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(metric="gower").fit(make_table(30)[["income0", "age0"]].dropna())


@pytest.mark.parametrize("model", [PAM(3, random_state=0), DBSCAN(0.1), DBSCAN(0.0, min_samples=99)])
def test_a_saved_model_predicts_the_same(model, tmp_path):
    table, new = make_table(80), make_table(30, seed=1)
    for frame in table, new:
        frame["band"] = pd.cut(frame["age0"], [0, 30, 40, 50, 99])
    gpuclust.save(model.set_params(metric="gower").fit(table), tmp_path / "model")
    for copy in gpuclust.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.categories_ == model.categories_
        assert_array_equal(copy.predict(new), model.predict(new))


def test_choose_k_and_suggest_eps_find_separated_groups():
    rng, groups = np.random.default_rng(0), np.arange(150) % 3
    table = pd.DataFrame({"x": groups + rng.normal(0, 0.05, 150), "color": np.array(list("rgb"))[groups]})
    table["y"] = np.where(rng.random(150) < 0.2, np.nan, rng.normal(groups, 0.05))
    assert gpuclust.choose_k(table, range(2, 6), metric="gower", random_state=0).k == 3
    model = DBSCAN("auto", metric="gower").fit(table)
    assert model.eps_ == gpuclust.suggest_eps(table, metric="gower")
    assert adjusted_rand_score(groups, model.labels_) > 0.95
