"""Turns Python functions into CUDA binaries. This is the only import of the CUDA compiler."""

import functools
import importlib.metadata
import re
import threading
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba_cuda_mlir import cuda, extending, types
from numba_cuda_mlir._mlir import ir
from numba_cuda_mlir.compiler import CompileResult
from numba_cuda_mlir.cuda import experimental, libdevice
from numba_cuda_mlir.descriptor import MLIRDispatcher, mlir_target
from numba_cuda_mlir.mlir_compiler import compile_mlir
from numba_cuda_mlir.mlir_optimization import optimize
from numba_cuda_mlir.numba_cuda.np.numpy_support import from_dtype
from numba_cuda_mlir.tools import generate_mangled_name, get_cuda_runtime_version, resolve_target_options

from gpuclust_kernels.runtime import primitives, registry
from gpuclust_kernels.runtime.compile_time import compile_timer
from gpuclust_kernels.runtime.registry import Function

__all__ = [
    "ArrayType",
    "Binary",
    "KernelOptions",
    "TupleType",
    "allow_reassociation",
    "compile_kernel",
    "cuda",
    "device_function",
    "experimental",
    "get_implementation",
    "get_options",
    "get_tool_versions",
    "implements",
    "inline_device",
    "kernel_options",
    "libdevice",
    "pointer",
]

Kernel = Callable[..., None]
Capability = tuple[int, int]


class ArrayType(NamedTuple):
    """The type of an array in C order. A scalar's type is just its dtype."""

    dtype: np.dtype[Any]
    ndim: int


class TupleType(NamedTuple):
    """The type of a plain or named tuple."""

    cls: type
    items: tuple[Any, ...]


class Binary(NamedTuple):
    """A kernel compiled for one compute capability."""

    name: str
    ptx: str
    cubin: bytes


class KernelOptions(NamedTuple):
    shared_bytes: int = 0  # of dynamic shared memory, which ``cuda.shared.array(0, dtype)`` refers to
    max_threads: int = 0  # for each block; 0 sets no launch bounds
    min_blocks: int = 1  # resident on each multiprocessor, which caps the registers of a thread
    needs_hopper: bool = False  # compile for sm_90a, the only target with `wgmma`


pointer = types.ptr  # in a kernel, to an array's first element

_lock = threading.RLock()
# By default, the compiler rewrites the source of any function whose module names `experimental`.
_jit = functools.partial(cuda.jit, experimental_ast_transforms=False)
_overload = functools.partial(
    extending.overload,
    typing_registry=extending.typing_registry,
    jit_options={"inline": "always"},
    strict=False,
)


_bodies: dict[Callable[..., Any], Callable[..., Any]] = {}
_inlined_by_front_end: set[Callable[..., Any]] = set()
_options: dict[Kernel, KernelOptions] = {}
_DEFAULT_OPTIONS = KernelOptions()


def kernel_options(**options: Any) -> Callable[[Function], Function]:
    """Give the decorated kernel these `KernelOptions`."""

    def register(kernel: Function) -> Function:
        _options[kernel] = KernelOptions(**options)
        return kernel

    return register


def get_options(kernel: Kernel) -> KernelOptions:
    return _options.get(kernel, _DEFAULT_OPTIONS)


def get_implementation(function: Callable[..., Any]) -> Any:
    """The function that calls to `function` compile to."""
    return _bodies.get(function, function)


class _CalleeDispatcher(MLIRDispatcher):
    def _compile_device_callee(self, signature: Any, abi_name: str | None = None) -> Any:
        """Type inference gives no `abi_name`, so by default lowering compiles the callee again with one."""
        default_name = generate_mangled_name(f"{self.py_func.__qualname__}_{id(self)}", signature)
        with compile_timer.measure():
            return super()._compile_device_callee(signature, abi_name or default_name)


@functools.cache
def _compile_callee(function: Callable[..., Any]) -> Any:
    """Inlining is left to MLIR by default, because the front end cannot inline a call with ``*args``."""
    default = _jit(_link_callees(_bodies[function]), device=True)
    # "never" also stops MLIR's inliner, and a callable makes the front end parse the callee at each call.
    inline = "always" if function in _inlined_by_front_end else None
    return _CalleeDispatcher(default.py_func, targetoptions=default.targetoptions | {"inline": inline})


def _link_callees(function: Callable[..., Any]) -> FunctionType:
    """A copy of `function` that calls the compiled forms of its helpers.

    Registering the helpers as overloads would avoid the copy, but the compiler then recompiles one at each
    call, which takes time exponential in the depth of the calls. The copy also drops the annotations, which
    it would take as the only signature.
    """

    def resolve_callee(value: Any) -> Any:
        return _compile_callee(value) if isinstance(value, FunctionType) and value in _bodies else value

    code, names = function.__code__, function.__globals__
    used = {name: resolve_callee(names[name]) for name in code.co_names if name in names}
    cells = tuple(CellType(resolve_callee(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(code, names | used, None, function.__defaults__, cells)


def implements(stub: Callable[..., Any]) -> Callable[[Function], Function]:
    """Compile calls to `stub` as the decorated function, inlined."""

    def register(function: Function) -> Function:
        _bodies[stub] = function
        return function

    return register


def device_function(function: Function) -> Function:
    """Make `function` callable from CUDA kernels, into which it is inlined.

    It can be given shared arrays, but the compiler fails if it declares one.
    """
    return implements(function)(function)


def inline_device(function: Function) -> Function:
    """Like `device_function`, for a function that uses PTX registers which its caller declares by name.

    MLIR also emits each function that it inlines on its own, where those registers are undeclared.
    """
    _inlined_by_front_end.add(function)
    return device_function(function)


def allow_reassociation(exact_distance: Function) -> Function:
    """Return `exact_distance` unchanged: a CUDA thread has no SIMD lanes to gain from reassociation."""
    return exact_distance


def _fma_by_type(a: Any, b: Any, c: Any) -> Any:
    raise NotImplementedError


@_overload(_fma_by_type)
def _overload_fma(a: Any, b: Any, c: Any) -> Callable[..., Any]:
    if a == b == c == types.float32:
        return lambda a, b, c: libdevice.fmaf(a, b, c)
    if all(isinstance(operand, types.Integer) for operand in (a, b, c)):
        return lambda a, b, c: a * b + c
    return lambda a, b, c: libdevice.fma(np.float64(a), np.float64(b), np.float64(c))


# An overload is compiled to PTX at each of its calls, and a device function once for each signature.
implements(primitives.fma)(lambda a, b, c: _fma_by_type(a, b, c))
implements(primitives.multiply_unfused)(lambda a, b: libdevice.dmul_rn(np.float64(a), np.float64(b)))
implements(primitives.select)(lambda condition, then, otherwise: then if condition else otherwise)
implements(primitives.as_double)(lambda value: np.float64(value))
registry.subscribe(device_function)


def _to_compiler_type(argument_type: Any) -> Any:
    if isinstance(argument_type, ArrayType):
        return types.Array(from_dtype(argument_type.dtype), argument_type.ndim, "C")
    if isinstance(argument_type, TupleType):
        return types.BaseTuple.from_types(
            [_to_compiler_type(item) for item in argument_type.items], argument_type.cls
        )
    return from_dtype(argument_type)


def _make_helpers_private(module: Any) -> None:
    """Let MLIR delete each helper that it inlines. Public ones are most of what NVVM and ptxas compile."""
    for operation in module.body.operations[0].regions[0].blocks[0]:
        if operation.operation.name == "func.func":
            operation.attributes["sym_visibility"] = ir.StringAttr.get("private", module.context)


def compile_kernel(kernel: Kernel, signature: tuple[Any, ...], capability: Capability) -> Binary:
    """Compile `kernel` for arguments whose types are dtypes, `ArrayType` and `TupleType`."""
    options = get_options(kernel)
    settings: dict[str, Any] = {"chip": "sm_90a"} if options.needs_hopper else {"cc": capability}
    if options.max_threads:
        settings["launch_bounds"] = options.max_threads, options.min_blocks
    with _lock, compile_timer.measure():
        # Without LTO the code is relocatable, and ptxas serializes `wgmma` around its calls to library
        # routines.
        dispatcher = _jit(_link_callees(kernel), lto=options.needs_hopper, **settings)
        argument_types = tuple(_to_compiler_type(argument_type) for argument_type in signature)
        mlir_target.ensure_initialized()
        resolve_target_options(dispatcher.targetoptions)
        unoptimized = compile_mlir(dispatcher.py_func, None, argument_types, dispatcher.targetoptions)
        _make_helpers_private(unoptimized.metadata["mlir_module"])
        optimize(unoptimized)
        result = CompileResult(unoptimized)
    if result.signature.return_type != types.none:
        raise TypeError(f"kernel {kernel.__qualname__} must not return a value")
    if result.metadata.get("has_runtime_sized_shared_memory") and not options.shared_bytes:
        # The compiler would take it from dynamic shared memory, of which a launch provides none.
        raise TypeError(
            f"kernel {kernel.__qualname__} computes the shape of a shared array: "
            "give each extent as a literal or as the name of a constant"
        )
    (name,) = re.findall(r"\.entry\s+([\w$]+)", result.ptx)
    return Binary(name, result.ptx, bytes(result.metadata["cubin"]))


@functools.cache
def get_tool_versions() -> tuple[Any, ...]:
    """The versions of the tools on which a binary depends."""
    return importlib.metadata.version("numba-cuda-mlir"), get_cuda_runtime_version(), np.__version__
