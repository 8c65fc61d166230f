"""Decide whether a point in a number such as 1.200 is a decimal mark or a thousands separator."""

from collections.abc import Iterable
from itertools import compress

from gpuclust._io.notation import AMBIGUOUS_POINT_HINT, NotationError
from gpuclust._io.options import InputOptions
from gpuclust._io.sql import quote_literal
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.table import Table

_HEAD_ROW_COUNT = 16
_AMBIGUOUS = r"\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{3}\s*"
_AMBIGUOUS_WITH_TRAILING_ZERO = r"\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{2}0\s*"
_DECIMAL = r"\s*[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*"
_INTEGER = r"\s*[-+]?[0-9]+\s*"


def check_decimal_point(cells: SqlInput, table: Table, options: InputOptions, separator: str | None) -> bool:
    """Return whether a feature value in `table`, such as 0.5, proves that the decimal mark is a point.

    Without proof, raise if a number such as 1.200 could be over 999. That depends on the field `separator`:

    - Semicolons are written where the decimal mark is a comma, so any such number is ambiguous.
    - Commas imply a decimal point, unless a column mixes 950 with 12.000, as no format for floats does.
    - Otherwise the number is ambiguous if there are integers too. Without any, the format is "%.3f".

    Nothing is checked if the options in `options` determine the notation.
    """
    if options.decimal_comma is not None or options.thousands or not cells.hints.may_have_point:
        return False
    texts = {
        name: cells.notation.make_strip_sql(cells.make_text_sql(name))
        for name in table.feature_names
        if cells.types[name] == "VARCHAR"
    }

    def make_match_sql(name: str, pattern: str) -> str:
        # A worksheet's stored numbers count as integers, but prove nothing about the notation of its text.
        text = cells.notation.make_strip_sql(cells.sql_names[name]) if pattern == _INTEGER else texts[name]
        return f"regexp_full_match({text}, {quote_literal(pattern)})"

    def find_matching_columns(names: Iterable[str], pattern: str) -> list[str]:
        return cells.find_columns({name: make_match_sql(name, pattern) for name in names})

    def has_unambiguous_decimal(names: list[str]) -> bool:
        return bool(names) and cells.has_row(
            " OR ".join(
                f"({make_match_sql(name, _DECIMAL)} AND NOT {make_match_sql(name, _AMBIGUOUS)})"
                for name in names
            )
        )

    # Fast path: one column with a fraction in its first rows almost always proves it, without a full scan.
    has_fraction = (table.X[:_HEAD_ROW_COUNT] % 1 > 0).any(axis=0)
    if has_unambiguous_decimal(
        [name for name in compress(table.feature_names, has_fraction) if name in texts][:1]
    ):
        return True
    columns_with_point = cells.find_columns({name: f"contains({text}, '.')" for name, text in texts.items()})
    if has_unambiguous_decimal(columns_with_point):
        return True
    ambiguous = find_matching_columns(
        columns_with_point, _AMBIGUOUS_WITH_TRAILING_ZERO if separator == "," else _AMBIGUOUS
    )
    if separator == ",":
        ambiguous = find_matching_columns(ambiguous, _INTEGER)
    if not ambiguous or (separator != ";" and not find_matching_columns(texts, _INTEGER)):
        return False
    name = ambiguous[0]
    [mask] = cells.fetch_arrays([f"coalesce({make_match_sql(name, _AMBIGUOUS)}, false)"])
    row_index = int(mask.argmax())
    raise NotationError(
        f"column {name!r}, data row {row_index + 1} (counting from 1): "
        f"{cells.fetch_text(name, row_index)!r} is ambiguous. {AMBIGUOUS_POINT_HINT}."
    )
