"""`describe_clusters`, against pandas."""

import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import describe_clusters
from gpuclust._evaluation import features
from tests.cli.tables import make_customers

CUSTOMERS, SEGMENTS = make_customers()


@pytest.mark.parametrize("seed", range(8))
def test_moments_match_pandas(seed, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_SIZE", 64)
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rng.integers(60, 200), 4)) * [1, 1e-3, 50, 1] + [0, 0, 1e4, -3]
    X[rng.random(X.shape) < 0.1 * (seed % 2)] = np.nan
    labels = rng.choice([-1, 0, 2, 7], len(X))
    original, description = X.copy(), describe_clusters(X, labels)
    frame = pandas.DataFrame(X)[labels >= 0]
    groups = frame.groupby(labels[labels >= 0])
    assert (description.labels.tolist(), description.noise_count) == ([0, 2, 7], (labels < 0).sum())
    assert_array_equal(description.sizes, groups.size())
    assert_allclose(description.centers, groups.mean(), rtol=1e-10)
    assert_allclose(description.effects, (groups.mean() - frame.mean()) / frame.std(ddof=0), atol=1e-10)
    assert_array_equal(X, original)


def test_effects_do_not_depend_on_the_offset_and_a_constant_has_none():
    X = np.c_[[0, 1, 8, 9], [0.1] * 4]
    description = describe_clusters(X + np.array([1e15, 0]), [0, 0, 1, 1])
    assert_allclose(description.effects, np.array([[-4, 0], [4, 0]]) / X[:, 0].std(), atol=0.01)
    assert [[item.column for item in items] for items in description.distinguishing] == [["x0"], ["x0"]]


@pytest.mark.parametrize("convert", [pandas.DataFrame, pa.table, polars.from_pandas])
def test_mixed_frame(convert):
    description = describe_clusters(convert(CUSTOMERS.drop(columns="customer_id")), SEGMENTS, max_columns=9)
    assert description.columns == ["age", "spend", "visits", "plan", "region", "has_app"]
    assert description.centers[:, 3].tolist() == ["basic", "premium", "plus"]
    differences = {item.column: item for item in description.distinguishing[1]}
    assert list(differences)[:2] in (["spend", "plan"], ["plan", "spend"])
    assert "age" not in differences
    is_premium = (CUSTOMERS["plan"] == "premium")[CUSTOMERS["plan"].notna()]
    expected = is_premium[SEGMENTS[is_premium.index] == 1].mean(), is_premium.mean()
    assert differences["plan"].category == "premium"
    assert (differences["plan"].value, differences["plan"].overall) == pytest.approx(expected)
    assert f"plan = premium ({expected[0]:.0%} vs {expected[1]:.0%} overall)" in str(description)


@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("int64",) * 2, ("uint8", "float64"), ("Int64", "int8")]
)
def test_a_numeric_frame_equals_its_array(dtypes):
    X, labels = np.random.default_rng(0).integers(100, size=(50, 2)), np.arange(50) % 3 - 1
    actual = describe_clusters(
        pandas.DataFrame(X, columns=["a", 7]).astype(dict(zip(["a", 7], dtypes, strict=True))), labels
    )
    assert actual.columns == ["a", "7"]
    assert_allclose(actual.effects, describe_clusters(X, labels).effects, rtol=1e-12)


def test_a_missing_value_in_a_noise_row_is_ignored():
    description = describe_clusters(np.array([[1], [np.nan], [3], [8]]), [0, -1, 0, 1])
    assert_array_equal(description.means, [[2], [8]])
    assert description.variables[0].mean == 4


def test_weights_equal_repeated_rows():
    frame, weights = CUSTOMERS[["age", "spend", "plan"]], np.arange(len(CUSTOMERS)) % 4
    weighted = describe_clusters(frame, SEGMENTS, sample_weight=weights)
    repeated = describe_clusters(frame.loc[frame.index.repeat(weights)], SEGMENTS.repeat(weights))
    order = [
        [variable.name for variable in repeated.variables].index(item.name) for item in weighted.variables
    ]
    assert_allclose(weighted.effects, repeated.effects[:, order])


def test_a_large_cluster_is_compared_with_the_other_rows():
    description = describe_clusters(np.r_[np.zeros(98), 5, 5][:, None], ["many"] * 98 + ["few"] * 2)
    assert description.labels.tolist() == ["few", "many"]
    assert [items[0].effect > 0 for items in description.distinguishing] == [True, False]


def test_coordinates_have_their_center_on_the_sphere():
    description = describe_clusters(
        [[0, 179], [0, -177], [80, 10], [80, -170]], [0, 0, 1, 1], coordinates=True
    )
    assert_allclose(description.centers[0], [0, -179], atol=1e-9)
    assert description.centers[1, 0] == pytest.approx(90)
    assert description.distinguishing == [[], []]


def test_dates_are_printed_as_dates():
    dates = pandas.to_datetime(["2026-01-01", "2026-01-03", None, "2026-07-01"])
    assert "Center 0   joined 2026-01-02\n" in str(
        describe_clusters(dates.to_frame(name="joined"), [0, 0, 1, 1])
    )


def test_degenerate_labels():
    frame = CUSTOMERS[["age", "plan"]]
    assert str(describe_clusters(frame, np.full(len(frame), -1))) == "Noise  120 rows"
    assert describe_clusters(frame, np.zeros(len(frame), int)).distinguishing == [[]]
    text = str(describe_clusters(frame, np.arange(len(frame))))
    assert "plan missing" in str(describe_clusters(frame, frame["plan"].isna()))
    assert text.endswith("100 smaller clusters")
    assert "Center 0 " in str(describe_clusters(frame[["plan"]], SEGMENTS))


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[0], [1], [2]], {}, "one entry for each"),
        ([[0], [np.inf]], {}, "inf in row 1, column 'x0'"),
        ([[0], [1]], {"names": ["a", "b"]}, "1 different column names"),
        ([[0, 0], [91, 0]], {"coordinates": True}, "latitude and longitude in degrees"),
        ([[0], [1]], {"sample_weight": [1, -1]}, "not negative"),
        ([[0], [1]], {"max_columns": -1}, "max_columns"),
    ],
)
def test_invalid_input(X, options, message):
    with pytest.raises(ValueError, match=message):
        describe_clusters(X, [0, 1], **options)
