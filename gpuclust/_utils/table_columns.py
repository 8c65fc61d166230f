"""Reads the columns of a table of mixed types as float64 values or category indices."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuclust._utils.arrays import as_numeric_array, is_dask, to_host

NUMERIC, BOOLEAN, NOMINAL, ORDINAL = COLUMN_KINDS = "numeric", "boolean", "nominal", "ordinal"

Category = str | int | float | bool


class Column(NamedTuple):
    """`values` is NaN where missing. A boolean is 0 or 1, and a date or a duration is in seconds."""

    name: Any  # the index, if the table has no names
    kind: str
    values: np.ndarray
    categories: list[Category] | None = None  # which `values` index, for a nominal or ordinal column
    is_date: bool = False  # whether the seconds count from 1970


def _to_category(label: object) -> Category:
    """Return a label that JSON can hold. Any other, such as an interval, is identified by its text."""
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    if isinstance(label, str | int) or (isinstance(label, float) and math.isfinite(label)):
        return label
    return str(label)


def _make_categorical_column(name: Any, indices: np.ndarray, labels: list[Any], is_ordered: bool) -> Column:
    """`indices` is -1 where missing. A label of None or NaN is missing too."""
    categories: dict[Category, int] = {}
    codes = [
        math.nan
        if label is None or label != label
        else categories.setdefault(_to_category(label), len(categories))
        for label in labels
    ]
    return Column(
        name, ORDINAL if is_ordered else NOMINAL, np.array([*codes, math.nan])[indices], list(categories)
    )


def _read_arrow_column(name: Any, array: Any) -> Column:
    """Raise TypeError for an unsupported type."""
    import pyarrow as pa
    from pyarrow import types

    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    dtype = array.type
    if types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype):
        array = array.cast(pa.large_string()).dictionary_encode()
    if types.is_dictionary(array.type):
        indices = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return _make_categorical_column(name, indices, array.dictionary.to_pylist(), array.type.ordered)
    if types.is_date(dtype) or types.is_timestamp(dtype) or types.is_duration(dtype):
        times = array.to_numpy(zero_copy_only=False)
        durations = times if types.is_duration(dtype) else times - np.datetime64(0, "s")
        return Column(name, NUMERIC, durations / np.timedelta64(1, "s"), is_date=not types.is_duration(dtype))
    predicates = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null
    if not any(predicate(dtype) for predicate in predicates):
        raise TypeError(f"its type is {dtype}")
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return Column(name, BOOLEAN if types.is_boolean(dtype) else NUMERIC, values)


def _read_column(name: Any, values: Any) -> Column:
    """`values` is a pandas series, an Arrow array or a NumPy vector."""
    import pyarrow as pa

    if isinstance(values, pa.ChunkedArray):
        return _read_arrow_column(name, values)
    if hasattr(values.dtype, "categories"):
        categorical = values.array
        return _make_categorical_column(
            name, categorical.codes, categorical.categories.tolist(), categorical.ordered
        )
    return _read_arrow_column(name, pa.array(values, from_pandas=True))


def _iter_named_columns(table: Any, name: str) -> Iterator[tuple[Any, Any]]:
    import pyarrow as pa

    if hasattr(table, "iloc") and table.ndim == 2:
        return table.items()
    if hasattr(table, "columns") and hasattr(table, "__arrow_c_stream__"):
        table = pa.table(table)
        return zip(table.column_names, table.columns, strict=True)
    array = table if isinstance(table, np.ndarray) else np.array(table, object)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a data frame or a 2-D array; got shape {array.shape}.")
    return enumerate(array.T)


def _has_mixed_columns(table: Any) -> bool:
    if isinstance(table, np.ndarray):
        return table.dtype.kind in "bOUTmM"
    return isinstance(table, list | tuple) or (hasattr(table, "columns") and not hasattr(table, "to_cupy"))


def read_columns(table: Any, name: str) -> list[Column]:
    """Read a pandas, Polars or Arrow table, or a 2-D array or nested list whose columns may differ in type.

    None, NaN, NA and NaT are missing. `name` is the argument's name in errors.
    """
    if is_dask(table):
        raise TypeError(f"{name} is a Dask collection, and a table of mixed types must be in memory.")
    if not _has_mixed_columns(table):
        array = to_host(as_numeric_array(table, name))
        return [Column(index, NUMERIC, values.astype(np.float64)) for index, values in enumerate(array.T)]
    columns = []
    for column_name, values in _iter_named_columns(table, name):
        try:
            columns.append(_read_column(column_name, values))
        except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
            raise ValueError(
                f"Column {column_name!r} of {name} must hold only numbers, booleans, dates, text or "
                f"categories, one type to a column: {error}. Convert it or drop it."
            ) from None
    if not columns or not len(columns[0].values):
        raise ValueError(f"{name} must have at least one row and one column.")
    return columns
