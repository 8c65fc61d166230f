"""The command-line options that select and parse the input. Imported by --help, so it must stay light."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

type OptionValue = bool | int | str


def find_common_directory(files: list[Path]) -> Path:
    return Path(os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files]))


@dataclass(frozen=True)
class InputOptions:
    """The input files and the options for parsing them. Each field is a command-line option."""

    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE",
            help="A text, .xlsx, ARFF, Parquet or .npy file, or several Parquet files or their directory.",
        ),
    ]
    columns: Annotated[
        list[str] | None,
        Option("--columns", "-c", metavar="A,B", help="Feature columns. Default: all numeric columns."),
    ] = None
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Leave rows with a missing or invalid value unlabeled.")
    ] = False
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="A workbook's sheet. Default: the one with a table.")
    ] = None
    header: Annotated[
        bool | None,
        Option("--header/--no-header", help="Whether the table has a header. Default: detected."),
    ] = None
    skip_lines: Annotated[
        int | None, Option(min=0, max=10**6, metavar="N", help="Lines above the header to ignore.")
    ] = None
    separator: Annotated[str | None, Option(metavar="CHAR", help="Field separator. Default: detected.")] = (
        None
    )
    encoding: Annotated[str | None, Option(metavar="NAME", help="Text encoding. Default: utf-8.")] = None
    decimal_comma: Annotated[
        bool | None, Option("--decimal-comma/--decimal-point", help="The decimal mark: 0,5 or 0.5.")
    ] = None
    thousands: Annotated[str | None, Option(metavar="CHAR", help="Thousands separator, as in 1,200.")] = None
    strip: Annotated[
        str | None, Option(metavar="CHARS", help="Symbols to remove from numbers, such as '$%'.")
    ] = None

    @property
    def path(self) -> Path:
        """The name of the input in messages: its only path, or the common directory of several."""
        return self.files[0] if len(self.files) == 1 else find_common_directory(self.files)

    def get_parsing_options(self) -> dict[str, OptionValue]:
        """The `PARSING_OPTIONS` that were given."""
        return {name: value for name in PARSING_OPTIONS if (value := getattr(self, name)) is not None}


# The fields of `InputOptions` that say how a file is parsed.
NOTATION_OPTIONS = "decimal_comma", "thousands", "strip"
PARSING_OPTIONS = "sheet", "header", "skip_lines", "separator", "encoding", *NOTATION_OPTIONS
_NEGATED_FLAGS = {"header": "--no-header", "decimal_comma": "--decimal-point"}


def format_arguments(options: Mapping[str, object]) -> list[str]:
    """The command-line arguments that set the parameters in `options`. None selects the default."""
    arguments = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif value is False:
            arguments += [_NEGATED_FLAGS[name]] if name in _NEGATED_FLAGS else []
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                arguments += [flag, str(item).replace("\t", r"\t") if name == "separator" else str(item)]
    return arguments
