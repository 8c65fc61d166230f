"""Columns that are not numeric are rejected by name, whichever library holds them."""

import datetime
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import AGNES, BIRCH, CLARANS, CLIQUE, DBSCAN, DIANA, PAM, KMeans, metrics, pairwise_distances

DATES = np.array(["2020-01-01", "NaT", "2021-06-01"], "datetime64[us]")
NUMBERS = [1.0, 2.0, 4.0]


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def pl():
    return pytest.importorskip("polars")


def assert_rejected(table, call=pairwise_distances, column="'when'"):
    with pytest.raises(ValueError, match=f"in column {column}, which is not numeric"):
        call(table)


@pytest.mark.parametrize("estimator_class", [KMeans, PAM, CLARANS, AGNES, DIANA, BIRCH, DBSCAN, CLIQUE])
def test_every_estimator_names_a_date_column(estimator_class, pd, pl):
    for library in (pd, pl):
        assert_rejected(library.DataFrame({"x": NUMBERS, "when": DATES}), estimator_class().fit)
        assert_rejected(library.DataFrame({"when": DATES}), estimator_class().fit)


def test_other_pandas_types(pd):
    dates = pd.Series(DATES)
    columns = [dates.dt.tz_localize("UTC"), dates - dates[0], dates.dt.to_period("M"), dates.dt.date]
    for column in [*columns, dates.astype("category"), ["2023_01", "2023_02", "2023_03"]]:
        assert_rejected(pd.DataFrame({"x": NUMBERS, "when": column}))
    assert_rejected(dates.rename("when"), lambda weights: KMeans(1).fit(np.eye(3), sample_weight=weights))


def test_other_polars_types(pl):
    dates = pl.Series(DATES)
    for column in [dates.dt.date(), dates.dt.time(), dates - dates, dates.cast(pl.String)]:
        assert_rejected(pl.DataFrame({"x": NUMBERS, "when": column}))


def test_arrow_and_dask_tables(pd):
    pa, dd = pytest.importorskip("pyarrow"), pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"x": NUMBERS, "when": DATES})
    assert_rejected(pa.table(frame))
    assert_rejected(frame.convert_dtypes(dtype_backend="pyarrow"))
    assert_rejected(dd.from_pandas(frame, npartitions=1), KMeans(1).fit)


def test_numpy_dates_and_durations():
    assert_rejected(DATES[:, None], column=0)
    assert_rejected((DATES - DATES[0])[:, None], lambda X: metrics.sse(X, [0, 0, 1]), column=0)
    assert_rejected([[1.0, date] for date in DATES], column=1)
    with pytest.raises(TypeError, match="date"):
        pairwise_distances([[datetime.date(2020, 1, 1)]])


def test_numeric_columns_of_every_type_are_accepted(pd, pl):
    columns = {"a": [1, 2, 4], "b": [True, False, True], "c": list(map(Decimal, NUMBERS))}
    expected = pairwise_distances(np.array(list(columns.values()), float).T, backend="reference")
    frame = pd.DataFrame(columns)
    for table in [pl.DataFrame(columns), frame, frame.convert_dtypes(), frame.astype({"a": "category"})]:
        assert_array_equal(pairwise_distances(table, backend="reference"), expected)
