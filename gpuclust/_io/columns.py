"""Feature selection: which columns are clustered, and why the others are excluded."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from gpuclust._io import identifiers
from gpuclust._io.notation import MISSING_PATTERN, NUMBER_PATTERN
from gpuclust._io.sql import quote_literal
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.summary import MAX_LISTED_ITEMS, format_list

HEAD_ROW_COUNT = 8192  # the first rows rule out most reasons to exclude a column, without a full scan
LEADING_ZEROS, PANDAS_INDEX = "identifier with leading zeros", "pandas index"
EARLIER_LABELS = "earlier labels"
_ROW_NUMBERS = "row numbers"

Exclusions = dict[str, str]  # by column name, the reason why it is not clustered on


class ColumnSelection(NamedTuple):
    feature_names: list[str]  # the columns of X, which hold numbers or booleans
    exclusions: Exclusions  # all the others
    nullable_names: frozenset[str] = frozenset()  # the features whose missing values become NaN in X


class Columns(NamedTuple):
    """The columns of an input, before its values are converted."""

    names: list[str]
    has_header: bool
    find_exclusions: Callable[[], Exclusions]  # scans the values, so it is called only if needed


Selector = Callable[[Columns], ColumnSelection]


def select_columns(requested: list[str] | None, columns: Columns) -> ColumnSelection:
    """Select the `requested` values of --columns, or without any, the columns that hold measurements."""
    if selected := _parse_requested(requested or [], columns.names):
        selected_names = set(selected)
        return ColumnSelection(
            selected, {name: "not chosen" for name in columns.names if name not in selected_names}
        )
    exclusions = columns.find_exclusions()
    if len(exclusions) == len(columns.names):
        reasons = ", ".join(f"{name!r} ({reason})" for name, reason in exclusions.items())
        raise ValueError(
            f"found no numbers to cluster in {reasons}. "
            "--separator sets the field separator, and --columns overrides the selection."
        )
    return ColumnSelection([name for name in columns.names if name not in exclusions], exclusions)


def _parse_requested(requested: list[str], names: list[str]) -> list[str]:
    """Split --columns at commas, except where the whole value is a column's name."""
    known_names = set(names)
    selected = [
        name
        for value in requested
        for name in ([value] if value in known_names else map(str.strip, value.split(",")))
    ]
    for name in selected:
        if name not in known_names:
            raise ValueError(describe_unknown_column(name, names))
    return list(dict.fromkeys(selected))


def describe_unknown_column(name: str, names: list[str]) -> str:
    """A long list of `names` is truncated, so those most similar to `name` come first."""
    if len(names) > MAX_LISTED_ITEMS:
        names = list(dict.fromkeys([*get_close_matches(name, names), *names]))
    return f"there is no column {name!r}. The file has {format_list(list(map(repr, names)))}."


def find_array_exclusions(array: np.ndarray, names: list[str]) -> Exclusions:
    if len(array) < identifiers.MIN_ROWS_FOR_ROW_NUMBERS:
        return {}
    return {
        name: _ROW_NUMBERS
        for name, values in zip(names, array.T, strict=True)
        if identifiers.are_row_numbers(values[:HEAD_ROW_COUNT]) and identifiers.are_row_numbers(values)
    }


def find_sql_exclusions(cells: SqlInput, index_columns: set[int], detect_row_numbers: bool) -> Exclusions:
    """`index_columns` are the indices of the columns that hold a pandas index."""
    candidates = [name for name in cells.types if cells.can_hold_numbers(name)]
    heads = dict(zip(candidates, cells.fetch_numbers(candidates, HEAD_ROW_COUNT), strict=True))
    integer_columns = {name for name, head in heads.items() if identifiers.are_integers(head)}
    with_leading_zeros = cells.find_columns(
        {
            # The comparisons skip the regular expression for most cells.
            name: f"CASE WHEN {column} < '1' AND {column} <> '0' "
            f"THEN regexp_full_match({column}, ' *0[0-9]+ *') END"
            for name, column in cells.sql_names.items()
            if cells.hints.may_have_leading_zero
            and name in integer_columns
            and cells.types[name] == "VARCHAR"
        }
    )

    def find_reason(index: int, name: str) -> str | None:
        if name not in heads:
            return cells.types[name].lower()
        if re.fullmatch(r"cluster(_\d+)?(_distance(_\d+)?)?", name):
            return EARLIER_LABELS
        if not np.isfinite(heads[name]).all() and (reason := describe_non_numeric(cells, name)):
            return reason
        if index in index_columns:
            return PANDAS_INDEX
        if identifiers.are_dates(name, heads[name]):
            return "date"
        if name not in integer_columns:
            return None
        if name in with_leading_zeros and _is_zero_padded(cells, name):
            return LEADING_ZEROS
        if identifiers.is_identifier_name(name) and _has_distinct_integers(cells, name):
            return "identifier"
        if detect_row_numbers and identifiers.are_row_numbers(heads[name]):
            return _ROW_NUMBERS if identifiers.are_row_numbers(cells.fetch_numbers([name])[0]) else None
        return None

    return {name: reason for index, name in enumerate(cells.types) if (reason := find_reason(index, name))}


def describe_non_numeric(cells: SqlInput, name: str) -> str | None:
    """A column counts as numeric if at least half of the values that it has look like numbers."""
    if cells.types[name] != "VARCHAR" and cells.can_hold_numbers(name):
        return None if cells.has_row(f"NOT isnan({cells.make_number_sql(name)})") else "empty"
    is_number = f"regexp_full_match({cells.notation.make_strip_sql('cell')}, {quote_literal(NUMBER_PATTERN)})"
    [(present_count, number_count)] = cells.db.execute(f"""
        SELECT count(*), count(*) FILTER ({is_number})
        FROM (SELECT {cells.sql_names[name]}::VARCHAR AS cell FROM input)
        WHERE NOT regexp_full_match(cell, {quote_literal(MISSING_PATTERN)})
    """).fetchall()
    if not present_count:
        return "empty"
    if 2 * number_count >= present_count:
        return None
    return "boolean" if cells.detect_boolean(name) else "text"


def _is_zero_padded(cells: SqlInput, name: str) -> bool:
    """Whether the column has only digits, and either a fixed width or many cells with leading zeros."""
    is_padded = "regexp_full_match(cell, '0[0-9]+')"
    [(padded_fraction, has_fixed_width, has_only_digits)] = cells.db.execute(f"""
        SELECT avg({is_padded}::INTEGER), min(length(cell)) FILTER ({is_padded}) = min(length(cell)),
            bool_and(regexp_full_match(cell, '[0-9]+'))
        FROM (SELECT trim({cells.sql_names[name]}) AS cell FROM input)
        WHERE regexp_full_match(cell, {quote_literal(NUMBER_PATTERN)})
    """).fetchall()
    return has_only_digits and (has_fixed_width or padded_fraction >= identifiers.MIN_PADDED_FRACTION)


def _has_distinct_integers(cells: SqlInput, name: str) -> bool:
    """Compares the cells rather than their float64 values, which are equal for close 19-digit integers."""
    [(distinct_fraction, all_integers)] = cells.db.execute(f"""
        SELECT count(DISTINCT cell) / count(*), bool_and(number = floor(number))
        FROM (SELECT {cells.sql_names[name]} AS cell, {cells.make_number_sql(name)} AS number FROM input)
        WHERE isfinite(number)
    """).fetchall()
    return all_integers and distinct_fraction >= identifiers.MIN_DISTINCT_FRACTION
