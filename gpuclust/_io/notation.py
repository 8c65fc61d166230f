"""Number notation: recognizing numeric cells, normalizing them in SQL, and suggesting parsing options."""

import re
from functools import lru_cache
from typing import NamedTuple, Self

from gpuclust._io.options import InputOptions
from gpuclust._io.sql import quote_literal

_SPACES = " \u00a0\u202f"
_PADDING = f"[{_SPACES}]*"
_THOUSANDS_SEPARATORS = f".,'\u2019{_SPACES}"
_GROUPED_DIGITS = f"[0-9]{{1,3}}([{_THOUSANDS_SEPARATORS}][0-9]{{2,3}})*[{_THOUSANDS_SEPARATORS}][0-9]{{3}}"
_DIGITS = f"([0-9]+|{_GROUPED_DIGITS})([.,][0-9]*)?|[.,][0-9]+"
# Such as 1,5 or 1 234.50 or $12 or 5% or (3). Valid in both Python and DuckDB. It only distinguishes numeric
# columns from text and never parses values.
NUMBER_PATTERN = (
    f"{_PADDING}[-+\u2212(']?[$€£¥]? ?-?({_DIGITS})([eE][-+]?[0-9]+)?{_PADDING}[%$€£)-]?{_PADDING}"
)
MISSING_PATTERN = r"(?i)\s*(|-|\?|n/?a|nan|null|none|#n/a)\s*"
AMBIGUOUS_POINT_HINT = "Pass --decimal-comma --thousands '.' if it is over 999, or else --decimal-point"


class NotationError(ValueError):
    """A number is ambiguous, or is written in a notation that the options do not select."""


@lru_cache(maxsize=1 << 17)  # layout detection tests each cell of the first rows several times
def is_number(cell: str) -> bool:
    return re.fullmatch(NUMBER_PATTERN, cell) is not None


class Notation(NamedTuple):
    decimal_comma: bool = False
    thousands: str | None = None
    strip: str | None = None

    @classmethod
    def from_options(cls, options: InputOptions) -> Self:
        notation = cls(bool(options.decimal_comma), options.thousands, options.strip)
        notation._validate()
        return notation

    def _validate(self) -> None:
        if self.thousands is not None and (
            len(self.thousands) != 1 or self.thousands not in _THOUSANDS_SEPARATORS
        ):
            raise ValueError(
                f"--thousands must be a comma, point, apostrophe or space; got {self.thousands!r}."
            )
        if self.thousands == ("," if self.decimal_comma else "."):
            raise ValueError(f"--thousands {self.thousands!r} equals the decimal mark. See --decimal-comma.")
        if re.search(r"[-0-9.,]", self.strip or ""):
            raise ValueError("--strip cannot contain digits, minus signs, points or commas. See --thousands.")

    def make_strip_sql(self, cell: str) -> str:
        """SQL for the text `cell` without the symbols of --strip."""
        return f"translate({cell}, {quote_literal(self.strip)}, '')" if self.strip else cell

    def make_normalize_sql(self, cell: str, may_be_malformed: bool) -> str:
        """SQL for the text `cell` in the form that DuckDB casts, or NULL if it is malformed.

        `may_be_malformed` is False if no cell contains "_" or "+-".
        """
        cell = self.make_strip_sql(cell)
        if not (self.decimal_comma or self.thousands):
            # DuckDB would cast 2023_01 to 202301, and +-1 to -1.
            rejected = f"WHEN contains({cell}, '_') THEN NULL WHEN contains({cell}, '+-') THEN NULL"
            return f"CASE {rejected} ELSE {cell} END" if may_be_malformed or self.strip else cell
        marks = _SPACES if self.thousands == " " else self.thousands or ""
        point = "," if self.decimal_comma else "."
        integer_part = (
            f"[0-9]{{1,3}}([{marks}][0-9]{{2,3}})*[{marks}][0-9]{{3}}|[0-9]*" if marks else "[0-9]*"
        )
        pattern = quote_literal(rf"\s*[-+]?({integer_part})([{point}][0-9]*)?([eE][-+]?[0-9]+)?\s*")
        translated = f"translate({cell}, {quote_literal(point + marks)}, '.')"
        return f"CASE WHEN regexp_full_match({cell}, {pattern}) THEN {translated} END"


def suggest_notation_options(cell: str) -> str:
    """Return a hint that names the options needed to parse `cell`, which matches `NUMBER_PATTERN`."""
    digits = re.sub(r"^[^0-9.,]+|([eE][-+]?[0-9]+)?[^0-9]*$", "", cell)
    marks, symbols = re.findall(r"[^0-9]", digits), "".join(re.findall(r"[$€£¥%]", cell))
    if re.search(r"[(\u2212]|-\s*$|^\s*('|[-+]-)", cell):
        return "Write negative numbers with a plain minus in front, and no apostrophe"
    options = [f"--strip '{symbols}'"] if symbols else []
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", digits):
        return f"Pass {' '.join([*options, '--thousands'])} ',' if it is over 999, or else --decimal-comma"
    if marks and marks[-1] in ".," and marks.count(marks[-1]) == 1:
        options.append("--decimal-comma" if marks.pop() == "," else "--decimal-point")
    elif marks[:1] == ["."]:
        options.append("--decimal-comma")
    if marks:
        options.append(f"--thousands {' ' if marks[0] in _SPACES else marks[0]!r}")
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", digits) and not symbols:
        return AMBIGUOUS_POINT_HINT
    return f"Pass {' '.join(options)}" if options else "Correct it"
