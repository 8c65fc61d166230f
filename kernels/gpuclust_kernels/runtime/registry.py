"""Marks functions as portable without importing either compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Compiler = Callable[[Callable[..., Any]], object]

_functions: list[Callable[..., Any]] = []
_compilers: list[Compiler] = []


def portable[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from the kernels of every target."""
    _functions.append(function)
    for register in _compilers:
        register(function)
    return function


def subscribe(register: Compiler) -> None:
    """Call `register` on every portable function, including those that are defined later."""
    _compilers.append(register)
    for function in _functions:
        register(function)
