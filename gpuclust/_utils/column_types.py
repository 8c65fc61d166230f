"""Rejects columns that are not numeric, before a conversion turns them into arbitrary numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_NUMERIC_OBJECT_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


def _is_numeric_pandas_column(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    values = getattr(column.dtype, "categories", column)
    return values.dtype.kind in "fiubc" or infer_dtype(values) in _NUMERIC_OBJECT_TYPES


def _find_non_numeric_columns(table: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the name and dtype of each such column. A NumPy array is checked for dates and durations only."""
    library = type(table).__module__.partition(".")[0]
    if library in ("pandas", "polars") and hasattr(table, "to_frame"):
        table = table.to_frame()
    if library == "pandas" and hasattr(table, "columns"):
        for index, (name, dtype) in enumerate(table.dtypes.items()):
            if dtype.kind not in "fiub" and not _is_numeric_pandas_column(table.iloc[:, index]):
                yield name, dtype
    elif library == "polars" and hasattr(table, "to_numpy"):
        yield from ((name, dtype) for name, dtype in table.schema.items() if not _is_polars_number(dtype))
    elif library == "pyarrow" and hasattr(table, "schema"):
        yield from _find_non_numeric_arrow_columns(table.schema)
    elif isinstance(table, np.ndarray) and table.dtype.kind in "mM":
        yield 0, table.dtype
    elif isinstance(table, list | tuple) and table:
        first_row = table[0] if isinstance(table[0], list | tuple | np.ndarray) else table[:1]
        for index, value in enumerate(np.atleast_1d(first_row) if hasattr(first_row, "ndim") else first_row):
            if isinstance(value, np.datetime64 | np.timedelta64):
                yield index, value.dtype


def _is_polars_number(dtype: Any) -> bool:
    return dtype.is_numeric() or dtype.to_python() is bool


def _find_non_numeric_arrow_columns(schema: Any) -> Iterator[tuple[Any, Any]]:
    from pyarrow import types

    predicates = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    for field in schema:
        dtype = field.type.value_type if types.is_dictionary(field.type) else field.type
        if not any(predicate(dtype) for predicate in predicates):
            yield field.name, dtype


def check_column_types(table: Any, name: str) -> None:
    """Raise ValueError for the first date, duration or text column of a pandas, Polars or Arrow `table`."""
    for column, dtype in _find_non_numeric_columns(table):
        raise ValueError(
            f"{name} has dtype {dtype} in column {column!r}, which is not numeric. Drop the column or "
            "convert it to numbers, for example a date to the days since a start date. "
            "PAM(metric='gower') takes a data frame of mixed types as it is."
        )
