"""Columns of the input as an Arrow table, for categories, class labels and row names."""

import numpy as np
import pyarrow as pa

from gpuclust._io.notation import Notation
from gpuclust._io.sql import make_sql_names, open_database, quote_literal
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.table import Table
from gpuclust._io.write import load_rows

# Unlike in a numeric column, "none" and "-" are values.
_MISSING_TEXT_PATTERN = r"(?i)|\?|n/?a|nan|null|#n/a"
_REDUNDANT_SUFFIX_PATTERN = r"^(?:(-?[0-9]+)\.0|([0-9]{4}-[0-9]{2}-[0-9]{2}) 00:00:00)$"


def fetch_columns(table: Table, names: list[str]) -> pa.Table:
    """Return the columns `names` for the rows of `table.X`. A missing value is null.

    A feature has its numbers in X. Another column is boolean if it holds only true and false, and otherwise
    is trimmed text. So that a category has one spelling in every format, 1.0 is written as 1, and a timestamp
    at midnight as its date.
    """
    feature_indices = {name: index for index, name in enumerate(table.feature_names)}
    other_names = [name for name in dict.fromkeys(names) if name not in feature_indices]
    columns = _fetch_cells(table, other_names) if other_names else {}
    for name in feature_indices.keys() & names:
        values = np.asarray(table.X[:, feature_indices[name]], np.float64)
        columns[name] = pa.array(values, mask=np.isnan(values))
    return pa.table([columns[name] for name in names], names=names)


def _fetch_cells(table: Table, names: list[str]) -> dict[str, pa.ChunkedArray]:
    sql_names = dict(zip(table.names, make_sql_names(len(table.names)), strict=True))
    selected = ", ".join(f"{sql_names[name]}::VARCHAR AS c{index}" for index, name in enumerate(names))
    db = open_database()  # the rows of a Parquet input can be scanned only once
    db.register("input", load_rows(table).sql(f"SELECT {selected} FROM input").to_arrow_table())
    cells = SqlInput(db, names, Notation())

    def make_value_sql(name: str) -> str:
        if cells.detect_boolean(name):
            return cells.make_boolean_sql(name)
        text = f"trim({cells.sql_names[name]})"
        return rf"""
            CASE WHEN NOT regexp_full_match({text}, {quote_literal(_MISSING_TEXT_PATTERN)})
            THEN regexp_replace({text}, {quote_literal(_REDUNDANT_SUFFIX_PATTERN)}, '\1\2') END
        """

    values = ", ".join(f"{make_value_sql(name)} AS v{index}" for index, name in enumerate(names))
    result = db.sql(f"SELECT {values} FROM input").to_arrow_table()
    if len(table.skipped_indices):
        result = result.take(table.to_row_numbers(np.arange(len(table.X))) - 1)
    return dict(zip(names, result.columns, strict=True))
