"""Console output. Results go to standard output; notices and errors go to standard error."""

import json
import math
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import typer
from rich.console import Console
from rich.text import Text

from gpuclust._io.atomic import handle_termination_signals
from gpuclust._io.summary import SummaryField
from gpuclust._io.table import Table
from gpuclust._utils.validation import RowError

USER_ERRORS = ValueError, TypeError, OverflowError, MemoryError, RuntimeError, OSError
# The estimators' messages name parameters, for which the command has options.
_OPTION_BY_PARAMETER = {
    "n_clusters": "-k",
    "n_intervals": "--intervals",
    "density_threshold": "--density-threshold",
    "max_dimensions": "--max-dimensions",
    "max_subclusters": "--max-subclusters",
    "branching_factor": "--branching-factor",
    "min_samples": "--min-samples",
    "sample_weight": "--weight",
}


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a name from a file cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _to_json_value(value: object) -> object:
    """Convert arrays and iterators to lists, and infinity and NaN, which JSON lacks, to None."""
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list | tuple | Iterator):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_summary(
    fields: Sequence[SummaryField], as_json: bool = False, table_rows: Sequence[Sequence[str]] = ()
) -> None:
    """Print one field per line, without wrapping, so that scripts can parse the lines.

    `table_rows`, of which the first is the header, are printed below the fields.
    """
    if as_json:
        print(
            json.dumps(
                _to_json_value({key: value for field in fields for key, value in field.json_values.items()})
            )
        )
        return
    console, width = Console(soft_wrap=True), max(len(field.title) for field in fields) + 2
    for title, text, _ in fields:
        if title:
            console.print(Text.assemble((title.ljust(width), "bold"), escape_control_characters(text)))
    if table_rows:
        console.print()
    for row_index, cells in enumerate(zip(*map(_align_column, zip(*table_rows, strict=True)), strict=True)):
        console.print(Text(escape_control_characters("  ".join(cells).rstrip()), "" if row_index else "bold"))


def _align_column(column: Sequence[str]) -> list[str]:
    """Right-align a numeric column and left-align any other."""
    is_numeric = all(re.match(r"[-0-9]|$|nan|inf", cell) for cell in column[1:])
    return [(cell.rjust if is_numeric else cell.ljust)(max(map(len, column))) for cell in column]


def print_notice(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def is_stderr_terminal() -> bool:
    return sys.stderr.isatty()


def show_spinner(description: str) -> AbstractContextManager[object]:
    """A spinner on a terminal, for a step that has no progress bar of its own."""
    return (
        Console(stderr=True).status(Text(escape_control_characters(description)))
        if is_stderr_terminal()
        else nullcontext()
    )


def substitute_option_names(message: object) -> str:
    """Replace the estimator parameter names in `message` with the corresponding options."""
    names = rf"\b({'|'.join(_OPTION_BY_PARAMETER)})\b(=?)"
    text = re.sub(r"\bmetric='(\w+)'", r"--metric \1", str(message))
    return re.sub(names, lambda match: _OPTION_BY_PARAMETER[match[1]] + " " * len(match[2]), text)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return " ".join(str(error).splitlines()) or type(error).__name__


@contextmanager
def _exit_on_termination_signal() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C, removing temporary files. Exit with 128 + the signal."""
    received: list[int] = []

    def raise_interrupt(signal_number: int, _: object) -> None:
        received.append(signal_number)
        raise KeyboardInterrupt

    try:
        with handle_termination_signals(raise_interrupt):
            yield
    finally:
        if received:  # whichever exception a library has converted the KeyboardInterrupt to
            raise typer.Exit(128 + received[0]) from None


@contextmanager
def handle_user_errors() -> Iterator[None]:
    """Print each warning or error in `USER_ERRORS` as one line. Exit with status 1 after an error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_notice(
            f"Warning: {substitute_option_names(message)}"
        )
        try:
            with _exit_on_termination_signal():
                yield
        except (typer.Exit, BrokenPipeError):
            raise
        except USER_ERRORS as error:
            print_notice(f"Error: {_format_error(error)}")
            raise typer.Exit(1) from None


@contextmanager
def translate_errors(table: Table | None = None) -> Iterator[None]:
    """Reraise the library's errors with option names, and with the row numbers of the file of `table`."""
    try:
        yield
    except (ValueError, MemoryError) as error:
        message = str(error) or "There is not enough memory."
        if table is not None and isinstance(error, RowError):
            row_number = table.to_row_numbers(error.row_index)
            message = f"{error.prefix}data row {row_number} (counting from 1){error.suffix}"
        raise ValueError(substitute_option_names(message)) from None
