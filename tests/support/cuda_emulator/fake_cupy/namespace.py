"""The fake `cupy` module. Add a name only after checking it and its keywords against CuPy 14."""

import math
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np

from tests.support.cuda_emulator.fake_cupy import cuda, sparse
from tests.support.cuda_emulator.fake_cupy.array import (
    DLPACK_CUDA,
    adapt_function,
    ndarray,
    unwrap_argument,
    unwrap_operand,
    wrap_array,
)
from tests.support.cuda_emulator.fake_cupy.hardware import DEVICE
from tests.support.cuda_emulator.ptx.faults import make_poison_bytes

SAME_AS_NUMPY = """
    bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 float16 float32 float64
    dtype finfo iinfo floating integer issubdtype promote_types inf nan pi newaxis
"""
ELEMENTWISE = """
    abs absolute add arccos arcsin arctan2 bitwise_and bitwise_or bitwise_xor ceil copysign cos divide
    equal exp exp2 floor floor_divide fmax fmin frexp greater greater_equal hypot invert isfinite isinf
    isnan ldexp left_shift less less_equal log log2 logical_and logical_not logical_or logical_xor matmul
    maximum minimum multiply negative nextafter not_equal power reciprocal remainder right_shift rint sign
    signbit sin sqrt square subtract trunc
"""
# Functions whose first argument is a device array, each with the keywords that CuPy's takes.
ARRAY_FUNCTIONS = {
    "all any amax amin argmax argmin max min nanmax nanmin": "axis out keepdims",
    "mean prod sum": "axis dtype out keepdims",
    "std var": "axis dtype out ddof keepdims",
    "cumsum": "axis dtype out",
    "argpartition count_nonzero diff expand_dims flip partition sort squeeze take_along_axis": "axis",
    "array_equal": "equal_nan",
    "allclose isclose": "rtol atol equal_nan",
    "ascontiguousarray asfortranarray": "dtype",
    "atleast_1d atleast_2d broadcast_to fill_diagonal lexsort swapaxes tile transpose": "",
    "clip dot outer": "out",
    "copy ravel reshape": "order",
    "copyto": "casting",
    "full_like ones_like zeros_like": "dtype order shape",
    "isin": "invert",
    "searchsorted": "side",
    "take": "axis out",
}
# The same, but the size of the result must be read back from the device.
SYNCHRONIZING_FUNCTIONS = {
    "argwhere flatnonzero nonzero": "",
    "bincount": "weights minlength",
    "unique": "return_index return_inverse return_counts axis",
}
SEQUENCE_FUNCTIONS = {"concatenate": "axis out dtype", "stack": "axis out", "column_stack hstack vstack": ""}
CREATION_FUNCTIONS = {"arange eye linspace": "dtype", "full ones zeros": "dtype order"}


def _require_device(value):
    if not isinstance(value, ndarray):
        raise TypeError(f"Unsupported type {type(value)}: expected a device array")


def _adapt_array_function(function, keywords, synchronizes=False):
    call = adapt_function(function, keywords)

    def call_checked(array, *args, **kwargs):
        _require_device(array)
        if synchronizes:
            cuda.get_current_stream().synchronize()
        return call(array, *args, **kwargs)

    return call_checked


def _adapt_sequence_function(function, keywords):
    call = adapt_function(function, keywords)

    def call_checked(arrays, *args, **kwargs):
        for array in arrays:
            _require_device(array)
        return call(arrays, *args, **kwargs)

    return call_checked


def empty(shape, dtype=float, order="C"):
    dtype, shape = np.dtype(dtype), np.broadcast_shapes(shape)
    nbytes = math.prod(shape) * dtype.itemsize
    DEVICE.check_free_memory(nbytes)
    contents = (
        make_poison_bytes(nbytes) % 3 == 0 if dtype.kind == "b" else make_poison_bytes(nbytes).view(dtype)
    )
    return wrap_array(contents.reshape(shape, order=order))


def empty_like(prototype, dtype=None, shape=None):
    _require_device(prototype)
    order = "F" if prototype.flags.f_contiguous and not prototype.flags.c_contiguous else "C"
    return empty(prototype.shape if shape is None else shape, dtype or prototype.dtype, order)


def asarray(a, dtype=None, order=None, *, blocking=False):
    if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
        a = wrap_array(np.asarray(SimpleNamespace(__array_interface__=a.__cuda_array_interface__, owner=a)))
    if isinstance(a, ndarray):
        return adapt_function(np.asarray, "dtype order")(a, dtype=dtype, order=order)
    host = np.array(a, dtype, order=order or "K")
    return wrap_array(host.astype(host.dtype.newbyteorder("="), copy=False))


def array(obj, dtype=None, order="K"):
    return wrap_array(np.array(unwrap_argument(asarray(obj)), dtype, order=order))


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if hasattr(a, "__cuda_array_interface__"):
        return asarray(a).get(stream, order, out, blocking)
    return np.asarray(a, order=order)


def from_dlpack(x):
    if x.__dlpack_device__()[0] != DLPACK_CUDA:
        raise TypeError("from_dlpack needs an array that is on the device")
    return asarray(x.__dlpack__(stream=cuda.get_current_stream().ptr or 1).array)[...]


def argsort(a, axis=-1, kind=None):
    """CuPy's sorts are always stable."""
    _require_device(a)
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    return a.argsort(axis)


def where(condition, x, y):
    _require_device(condition)
    return adapt_function(np.where, convert=unwrap_operand)(condition, x, y)


def repeat(a, repeats, axis=None):
    if not isinstance(repeats, int):
        raise TypeError("repeats must be an int")
    return _adapt_array_function(np.repeat, "axis")(a, repeats, axis=axis)


def _add_scatter(ufunc, supported_types):
    """`ufunc.at`, which CuPy has only for the types with an atomic instruction."""
    scatter = adapt_function(getattr(np, ufunc.__name__).at)

    def at(a, indices, b):
        _require_device(a)
        if a.dtype.name not in supported_types.split():
            raise TypeError(f"cupy.{ufunc.__name__}.at only supports {supported_types}")
        scatter(a, indices, b)

    ufunc.at = at


def get_array_module(*args):
    return MODULES["cupy"] if any(isinstance(arg, ndarray) for arg in args) else sys.modules["numpy"]


def _adapt_functions(table, adapt, **options):
    pairs = ((name, keywords) for names, keywords in table.items() for name in names.split())
    return {name: adapt(getattr(np, name), keywords, **options) for name, keywords in pairs}


def _build_namespace():
    reimplemented = [
        empty,
        empty_like,
        asarray,
        array,
        asnumpy,
        from_dlpack,
        argsort,
        where,
        repeat,
        get_array_module,
    ]
    return {
        **{name: getattr(np, name) for name in SAME_AS_NUMPY.split()},
        **_adapt_functions({ELEMENTWISE: "out dtype casting"}, adapt_function, convert=unwrap_operand),
        **_adapt_functions(ARRAY_FUNCTIONS, _adapt_array_function),
        **_adapt_functions(SYNCHRONIZING_FUNCTIONS, _adapt_array_function, synchronizes=True),
        **_adapt_functions(SEQUENCE_FUNCTIONS, _adapt_sequence_function),
        **_adapt_functions(CREATION_FUNCTIONS, adapt_function),
        **{function.__name__: function for function in reimplemented},
        "__version__": "14.0.0",
        "ndarray": ndarray,
        "einsum": adapt_function(np.einsum, "dtype"),
        "get_default_memory_pool": lambda: cuda.DEFAULT_POOL,
        "is_available": lambda: True,
        "linalg": SimpleNamespace(norm=_adapt_array_function(np.linalg.norm, "ord axis keepdims")),
        "cuda": SimpleNamespace(**cuda.NAMES),
    }


MODULES = {}


def _add_module(name, contents):
    module = MODULES[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    for key, value in contents.items():
        is_submodule = isinstance(value, SimpleNamespace)
        setattr(module, key, _add_module(f"{name}.{key}", vars(value)) if is_submodule else value)
    return module


_add_module("cupy", _build_namespace())
_add_module("cupyx", {"scipy": SimpleNamespace(sparse=SimpleNamespace(csr_matrix=sparse.csr_matrix))})
for _name in ("add", "maximum", "minimum"):
    _add_scatter(getattr(MODULES["cupy"], _name), "int32 uint32 uint64 float32 float64")
