"""Compiles kernels with Numba and keeps the machine code on disk."""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from gpuclust_kernels.runtime.cache import (
    get_cache_directory,
    get_kernel_key,
    make_entry_name,
    read_entry,
    write_entry,
)
from gpuclust_kernels.runtime.cpu.pipeline import HelperCompiler, KernelCompiler
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import Function, subscribe

# Kernels get their scratch space from the caller, so they need no allocator and no reference counts.
_KERNEL_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": KernelCompiler,
}
# Of a function that only kernels call.
OPTIONS = _KERNEL_OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": HelperCompiler}


_PACKAGE_PATTERN = re.compile(r"gpuclust_kernels\.(\w+)")


@cache
def _scan_package(package: str) -> tuple[bytes, set[str]]:
    """Return the digest of a kernel package's CPU sources, and the kernel packages that they name."""
    root = Path(__file__).parents[2]
    paths = [path for path in (root / package).rglob("*.py") if "cuda" not in str(path.relative_to(root))]
    source = b"".join(path.read_bytes() for path in sorted(paths))
    return hashlib.sha256(source).digest(), set(_PACKAGE_PATTERN.findall(source.decode()))


def _hash_sources(description: str) -> str:
    """Hash the kernel packages that `description` names, and those that they import.

    A kernel inlines helpers from other files, so an edit to any of them must invalidate it.
    """
    digests: dict[str, bytes] = {}
    pending = {"runtime", *_PACKAGE_PATTERN.findall(description)}
    while pending:
        package = pending.pop()
        digests[package], imported = _scan_package(package)
        pending |= imported - digests.keys()
    return hashlib.sha256(repr((sys.version, sorted(digests.items()))).encode()).hexdigest()


def _describe_fields(argument_type: Any) -> Any:
    """Return the field names of nested named tuples, which Numba's type names omit."""
    items = getattr(argument_type, "types", ())
    return getattr(argument_type, "fields", ()), [_describe_fields(item) for item in items]


class _DiskCache(caching.NullCache):
    """One entry of the kernel cache for each compiled signature.

    Numba's own cache raises on a truncated file, and its shared index can point at another
    signature's code when two processes write at once.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def _make_entry_name(self, arguments: Any, codegen: Any) -> str:
        key = (
            _hash_sources(self._name),
            self._name,
            [(argument, _describe_fields(argument)) for argument in arguments],
            codegen.magic_tuple(),
            numba.__version__,
            numba.config.BOUNDSCHECK,
        )
        return make_entry_name(repr(key), "nbc")

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        payload = read_entry(get_cache_directory(), self._make_entry_name(sig, target_context.codegen()))
        if payload is None:
            return None
        rtsys.initialize(target_context)  # Numba's own cache also imports all of the compiler here
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, sig: Any, result: Any) -> None:
        name = self._make_entry_name(sig, result.codegen)
        write_entry(get_cache_directory(), name, serialize.dumps(result._reduce()))


def kernel(function: Callable[..., Any], reorder: bool = False) -> Callable[..., Any]:
    """Make `function` callable from Python without the GIL. `reorder` lets LLVM vectorize its sums."""
    name = f"{get_kernel_key(function)}{reorder}"
    assert isinstance(function, FunctionType)
    # Symbols are named after the function, and closures cached by different processes must not share one.
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    compiled = numba.njit(nogil=True, fastmath={"reassoc"} if reorder else False, **_KERNEL_OPTIONS)(function)
    compiled._cache = _DiskCache(name)
    return compiled


def inline(function: Function) -> Function:
    """Make `function` callable from CPU kernels."""
    return register_jitable(forceinline=True, **OPTIONS)(function)


@cache
def allow_reassociation(exact_distance: Callable[..., float]) -> Callable[..., float]:
    """Compile `exact_distance` with its sums open to reassociation, so that LLVM vectorizes them."""

    def compute_distance(X: Array, i: int, Y: Array, j: int, p: float) -> float:
        return exact_distance(X, i, Y, j, p)

    return register_jitable(fastmath={"reassoc"}, **OPTIONS)(compute_distance)


subscribe(inline)
