"""Builds CUDA binaries and keeps them on disk, each under a description of the code that went into it."""

import functools
import hashlib
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gpuclust_kernels.runtime.cache import get_cache_directory, make_entry_name, read_entry, write_entry
from gpuclust_kernels.runtime.cuda import compiler
from gpuclust_kernels.runtime.cuda.compiler import (
    Binary,
    Capability,
    Kernel,
    compile_kernel,
    get_tool_versions,
    pointer,
)

# Code that `get_tool_versions` already identifies.
_VERSIONED_MODULES = {"numba_cuda_mlir", "numpy", *sys.stdlib_module_names}


def build(kernel: Kernel, signature: tuple[Any, ...], capability: Capability) -> Binary:
    """The kernel's binary, from the disk cache if it is there."""
    try:
        key = "\n".join(
            _describe_value((kernel, signature, capability, get_tool_versions(), _hash_compiler()), {})
        )
    except _OpaqueValueError:
        return compile_kernel(kernel, signature, capability)
    directory, name = get_cache_directory(), make_entry_name(key, "cuda")
    if (payload := read_entry(directory, name)) is not None:
        return Binary(*pickle.loads(payload))
    binary = compile_kernel(kernel, signature, capability)
    write_entry(directory, name, pickle.dumps(tuple(binary)))
    return binary


class _OpaqueValueError(Exception):
    """A kernel refers to a value that has no stable description."""


def _describe_value(value: Any, seen: dict[FunctionType, int]) -> Iterator[str]:
    """Yield tokens that identify `value` in every process, including a closure's captured values."""
    if value is None or isinstance(value, int | float | str | bytes | np.generic | np.dtype):
        yield f"{type(value).__name__} {value.item() if isinstance(value, np.generic) else value!r}"
    elif isinstance(value, tuple):
        yield f"tuple {len(value)} {getattr(value, '_fields', '')}"
        for item in value:
            yield from _describe_value(item, seen)
    elif isinstance(value, CodeType):
        yield from _describe_value((value.co_code, value.co_consts, value.co_names, value.co_varnames), seen)
    elif isinstance(value, type) and issubclass(value, tuple):
        yield f"{value.__qualname__} {getattr(value, '_fields', '')} {getattr(value, '_field_defaults', '')}"
    elif isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _VERSIONED_MODULES:
        yield f"module {value.__name__}"
    elif value is pointer:
        yield "pointer"
    elif isinstance(value, FunctionType):
        yield from _describe_function(value, seen)
    elif isinstance(value, type | BuiltinFunctionType | np.ufunc) and _is_from_versioned_module(value):
        yield f"{value.__module__} {value.__name__}"
    else:
        raise _OpaqueValueError


def _is_from_versioned_module(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _VERSIONED_MODULES


def _describe_function(function: FunctionType, seen: dict[FunctionType, int]) -> Iterator[str]:
    if function in seen:
        yield f"function {seen[function]}"
        return
    seen[function] = len(seen)
    yield f"{function.__module__} {function.__qualname__}"
    if _is_from_versioned_module(function):
        return
    body = compiler.get_implementation(function)
    captured = tuple(cell.cell_contents for cell in body.__closure__ or ())
    names = _find_global_names(body.__code__)
    used = tuple(
        (name, _get_used_part(body.__globals__[name], names))
        for name in sorted(names & body.__globals__.keys())
    )
    options = compiler.get_options(function)
    yield from _describe_value((body.__code__, body.__defaults__, captured, used, options), seen)


def _get_used_part(value: Any, names: set[str]) -> Any:
    """`value`, or for a module of this package, its attributes that are among `names`."""
    if isinstance(value, ModuleType) and value.__name__.startswith("gpuclust_kernels"):
        return tuple((name, getattr(value, name)) for name in sorted(names & vars(value).keys()))
    return value


@functools.cache
def _hash_compiler() -> str:
    """Identifies the compiler's options and overloads, which no kernel's description includes."""
    return hashlib.sha256(sys.version.encode() + Path(compiler.__file__).read_bytes()).hexdigest()


def _find_global_names(code: CodeType) -> set[str]:
    inner = (_find_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
