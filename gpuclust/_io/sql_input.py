"""A text file, a worksheet or a Parquet file in DuckDB, and the conversion of its cells to numbers."""

import re
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpuclust._io.notation import MISSING_PATTERN, Notation
from gpuclust._io.sql import Connection, make_sql_names, quote_literal
from gpuclust._io.table import make_unique_names

NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(\d+, ?\d+\)")


class TextHints(NamedTuple):
    """What the text cells may contain. False is a guarantee, which lets a per-cell check be skipped."""

    may_have_point: bool = True
    may_have_leading_zero: bool = True
    may_be_malformed: bool = True  # "_" or "+-", which DuckDB accepts in a number


class SqlInput:
    """The view `input` of `db`. `header` has the names in the file, or is None if there are none.

    A worksheet column with both numbers and text is text in the view. If that column is c3, the column
    number_c3 has the cells that are stored as numbers, to which no notation applies.
    """

    def __init__(
        self, db: Connection, header: list[str] | None, notation: Notation, hints: TextHints | None = None
    ) -> None:
        self.db, self.header, self.notation, self.hints = db, header, notation, hints or TextHints()
        view_types = {column: sql_type for column, sql_type, *_ in db.execute("DESCRIBE input").fetchall()}
        self._number_columns = {column for column in view_types if column.startswith("number_")}
        sql_types = [view_types[column] for column in view_types if column not in self._number_columns]
        self.names = make_unique_names(header or [""] * len(sql_types))
        self.types: dict[str, str] = dict(zip(self.names, sql_types, strict=True))
        self.sql_names = dict(zip(self.names, make_sql_names(len(sql_types)), strict=True))

    def count_rows(self) -> int:
        return self.db.execute("SELECT count(*) FROM input").fetchall()[0][0]

    def fill_plain_numbers(self, names: list[str], out: np.ndarray) -> set[int]:
        """Fill the columns of `out` that can be converted faster than in SQL. Return their indices."""
        return set()

    def can_hold_numbers(self, name: str) -> bool:
        return self.types[name] == "VARCHAR" or NUMERIC_TYPE.fullmatch(self.types[name]) is not None

    def make_missing_sql(self, name: str) -> str:
        """SQL that is true where a cell is null, NaN or a marker such as N/A."""
        pattern = quote_literal(MISSING_PATTERN)
        return f"coalesce(regexp_full_match({self.sql_names[name]}::VARCHAR, {pattern}), true)"

    def detect_boolean(self, name: str) -> bool:
        """Whether the column is boolean. A text column of true and false takes that type from here on."""
        if self.types[name] == "VARCHAR":
            is_boolean = f"lower(trim({self.sql_names[name]})) IN ('true', 'false')"
            has_other_value = self.has_row(f"NOT ({self.make_missing_sql(name)} OR {is_boolean})")
            if not has_other_value and self.has_row(is_boolean):
                self.types[name] = "BOOLEAN"
        return self.types[name] == "BOOLEAN"

    def make_boolean_sql(self, name: str) -> str:
        return f"TRY_CAST(trim({self.sql_names[name]}::VARCHAR) AS BOOLEAN)"

    def make_text_sql(self, name: str) -> str:
        """SQL for the cells of a text column that have to be parsed, and NULL for the others."""
        column = self.sql_names[name]
        if f"number_{column}" in self._number_columns:
            return f"CASE WHEN number_{column} IS NULL THEN {column} END"
        return column

    def make_number_sql(self, name: str) -> str:
        """SQL for a column as floats, with NaN wherever a cell is not a number."""
        column, sql_type = self.sql_names[name], self.types[name]
        if sql_type == "VARCHAR":
            cell = self.notation.make_normalize_sql(column, self.hints.may_be_malformed)
        else:
            cell = self.make_boolean_sql(name) if sql_type == "BOOLEAN" else column
        number = f"TRY_CAST({cell} AS {'FLOAT' if sql_type == 'FLOAT' else 'DOUBLE'})"
        if f"number_{column}" in self._number_columns:
            number = f"number_{column}, {number}"
        return f"coalesce({number}, 'NaN')"

    def fetch_numbers(self, names: list[str], row_limit: int | None = None) -> list[np.ndarray]:
        return self.fetch_arrays([self.make_number_sql(name) for name in names], row_limit)

    def fetch_arrays(self, expressions: list[str], row_limit: int | None = None) -> list[np.ndarray]:
        if not expressions:
            return []
        selected = ", ".join(f"{expression} AS v{index}" for index, expression in enumerate(expressions))
        # All threads materialize a relation, whereas `execute` streams its result through one.
        relation = self.db.sql(f"SELECT {selected} FROM input" + (f" LIMIT {row_limit}" if row_limit else ""))
        return list(map(np.asarray, relation.fetchnumpy().values()))

    def fetch_text(self, name: str, row_index: int) -> str | None:
        query = f"SELECT {self.sql_names[name]}::VARCHAR FROM input LIMIT 1 OFFSET {row_index}"
        return self.db.execute(query).fetchall()[0][0]

    def fetch_row(self, row_index: int) -> list[str]:
        columns = ", ".join(f"coalesce({column}::VARCHAR, '')" for column in self.sql_names.values())
        return list(self.db.execute(f"SELECT {columns} FROM input LIMIT 1 OFFSET {row_index}").fetchall()[0])

    def has_row(self, condition: str) -> bool:
        return bool(self.db.execute(f"SELECT 1 FROM input WHERE {condition} LIMIT 1").fetchall())

    def find_columns(self, conditions: dict[str, str]) -> list[str]:
        """The keys of the SQL `conditions` that some row meets. One query tests them all."""
        if not conditions:
            return []
        aggregates = ", ".join(f"bool_or({condition})" for condition in conditions.values())
        [results] = self.db.execute(f"SELECT {aggregates} FROM input").fetchall()
        return list(compress(conditions, results))
