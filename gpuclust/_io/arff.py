"""The declarations of a Weka ARFF file. Its data section is parsed like any other text."""

import re
from typing import TextIO

from gpuclust._io.csv_layout import CsvLayout, Dialect, detect_dialect, read_head
from gpuclust._io.options import InputOptions

_ATTRIBUTE = re.compile(
    r"""@attribute\s+(?:(?P<quote>['"])(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)|(?P<plain>[^\s{]+))
    \s*(?P<type>\{|[a-z]+)""",
    re.IGNORECASE | re.VERBOSE,
)
# By attribute type, the reason to exclude the column. A nominal class is no measurement, even as {1,2,3}.
_EXCLUSIONS = {"numeric": None, "real": None, "integer": None, "{": "text", "string": "text", "date": "date"}


def parse_layout(file: TextIO, options: InputOptions) -> CsvLayout:
    names, reasons, line_count = _parse_declarations(file, options)
    lines = [line for line in read_head(file) if not line.lstrip().startswith("%")]
    head = "".join(lines)
    if head.lstrip().startswith("{"):
        raise ValueError(
            f"{options.path} is a sparse ARFF file, which is not supported. Save it in the dense form, as "
            "Weka's SparseToNonSparse filter does."
        )
    first_quote = re.search(r"""(?:^|[,\s])(['"])""", head)
    quote = first_quote[1] if first_quote else "'"
    # Weka also accepts spaces and tabs between values.
    is_aligned = len(names) > 1 and "," not in re.sub(r"""(['"]).*?\1""", "", head)
    dialect = detect_dialect(head, " ") if is_aligned else Dialect(",")
    return CsvLayout(
        dialect._replace(quote=quote, escape="\\", comment="%"),
        skipped_line_count=line_count,
        header=names,
        has_header_row=False,
        column_count=len(names),
        numeric_indices=[index for index, reason in enumerate(reasons) if not reason],
        exclusions={index: reason for index, reason in enumerate(reasons) if reason},
    )


def _parse_declarations(file: TextIO, options: InputOptions) -> tuple[list[str], list[str | None], int]:
    """Return each attribute's name and reason for exclusion, and the line number of @data."""
    names: list[str] = []
    reasons: list[str | None] = []
    for line_number, line in enumerate(map(str.strip, file), 1):
        if names and line.lower().startswith("@data"):
            return names, reasons, line_number
        if line.lower().startswith("@attribute"):
            if not (match := _ATTRIBUTE.match(line)) or match["type"].lower() not in _EXCLUSIONS:
                raise ValueError(
                    f"line {line_number} of {options.path} ({line[:60]!r}) must declare a name and one of "
                    "the types numeric, real, integer, string, date or {a,b}."
                )
            names.append(match["plain"] or re.sub(r"\\(.)", r"\1", match["quoted"]))
            reasons.append(_EXCLUSIONS[match["type"].lower()])
    raise ValueError(f"{options.path} is not an ARFF file: it has no @attribute lines followed by @data.")
