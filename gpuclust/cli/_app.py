"""The Typer application. Each subcommand imports its dependencies on use, so that --help is fast."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import typer

import gpuclust
from gpuclust.cli import _algorithms, _commands

app = typer.Typer(
    help="Fast clustering with the same exact answer on a GPU and on a laptop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpuclust {gpuclust.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that precede a subcommand."""


def _register_command(function: Callable[..., None]) -> None:
    """Add `function` as a subcommand. A dataclass parameter expands to one option for each field."""
    parameters = inspect.signature(function).parameters
    groups = {
        name: group_type
        for name, parameter in parameters.items()
        if is_dataclass(group_type := parameter.annotation)
    }
    own_parameters = [parameter for name, parameter in parameters.items() if name not in groups]
    group_parameters = [
        parameter
        for name in groups
        for parameter in inspect.signature(parameters[name].annotation).parameters.values()
    ]
    signature = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own_parameters + group_parameters]
    )

    def run_command(**arguments: Any) -> None:
        from gpuclust.cli._console import handle_user_errors

        for name, group_type in groups.items():
            arguments[name] = parameters[name].annotation(
                *(arguments.pop(field.name) for field in fields(group_type))
            )
        with handle_user_errors():
            function(**arguments)

    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        name: parameter.annotation for name, parameter in signature.parameters.items()
    }
    app.command(function.__name__.replace("_", "-"), help=function.__doc__)(run_command)


for _function in (*_algorithms.COMMANDS, *_commands.COMMANDS):
    _register_command(_function)
