"""The fake `cupy.ndarray`."""

import operator

import numpy as np

from tests.support.cuda_emulator.fake_cupy.cuda import Device, PooledMemory
from tests.support.cuda_emulator.fake_cupy.hardware import DEVICE, is_pooled
from tests.support.cuda_emulator.fake_cupy.streams import MemoryPointer, get_current_stream, is_pinned
from tests.support.cuda_emulator.fake_cupy.subnormals import call_flushing, cast_flushing, flush_subnormals

DLPACK_CUDA = 2

# Methods that act as NumPy's do, each with the keywords that CuPy's takes.
_METHODS = {
    "all any max min": "axis out keepdims",
    "argmax argmin": "axis out keepdims",
    "mean prod sum": "axis dtype out keepdims",
    "std var": "axis dtype out ddof keepdims",
    "astype": "dtype order copy",
    "clip": "min max out",
    "cumsum": "axis dtype out",
    "dot": "out",
    "fill swapaxes transpose": "",
    "copy flatten ravel reshape": "order",
    "sort squeeze": "axis",
    "take": "axis out",
    "view": "dtype",
}
_VIEW_FUNCTIONS = {"asarray", "ravel", "reshape", "squeeze", "swapaxes", "transpose", "view"}
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "lt le eq ne gt ge neg pos abs invert"


class Capsule:
    """What `__dlpack__` gives. Only the fake CuPy can open it, so NumPy cannot take it for host memory."""

    def __init__(self, array):
        self.array = array


class ndarray:
    __slots__ = ("__weakref__", "_host")
    __hash__ = None
    __array_ufunc__ = None  # makes NumPy's operators defer to this class, and its ufuncs raise

    def __init__(self, *args, **kwargs):
        raise TypeError("use cupy.empty to make an array")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    T = property(lambda self: wrap_array(self._host.T))
    device = property(lambda self: Device(0))
    data = property(
        lambda self: MemoryPointer(self._host.ctypes.data, PooledMemory() if is_pooled(self._host) else None)
    )

    @property
    def flags(self):
        return _Flags(self._host.flags)

    @property
    def __cuda_array_interface__(self):
        interface = {
            key: self._host.__array_interface__[key] for key in ("shape", "typestr", "strides", "data")
        }
        return interface | {"version": 3, "stream": get_current_stream().ptr or 1}

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return Capsule(self)

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0

    def _read_back(self, stream=None):
        (stream or get_current_stream()).synchronize()
        return self._host

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            return self._read_back(stream).copy(order)
        _check_same_layout(self, out)
        if not blocking and is_pinned(out.ctypes.data, out.nbytes) and out.strides == self.strides:
            self.data.copy_to_host_async(out.ctypes.data, out.nbytes, stream)
        else:
            out[...] = self._read_back(stream)
        return out

    def set(self, arr, stream=None):
        _check_same_layout(self, arr)
        (stream or get_current_stream()).begin_operation("a copy")
        self._host[...] = arr

    def item(self):
        return self._read_back().item()

    def tolist(self):
        return self._read_back().tolist()

    def argsort(self, axis=-1):
        return wrap_array(self._host.argsort(axis, kind="stable"))

    def nonzero(self):
        return wrap_array(flush_subnormals(self._read_back()).nonzero())

    def __bool__(self):
        return bool(self._read_back())

    def __int__(self):
        return int(self._read_back())

    def __float__(self):
        return float(self._read_back())

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return f"device {self._host!r}"

    def __format__(self, spec):
        return format(self._read_back(), spec)

    def __reduce__(self):
        return wrap_array, (self.get(),)

    def __getitem__(self, key):
        key = _unwrap_key(key)
        if any(isinstance(part, np.ndarray) and part.dtype == bool for part in key):
            self._read_back()  # for the size of the result
        # With an ellipsis NumPy gives a 0-d view, as CuPy does, where it would give a scalar.
        return wrap_array(self._host[key if any(part is ... for part in key) else (*key, ...)])

    def __setitem__(self, key, value):
        get_current_stream().begin_operation("an assignment")
        self._host[_unwrap_key(key)] = cast_flushing(unwrap_operand(value), self.dtype)


class _Flags:
    def __init__(self, flags):
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous

    def __getitem__(self, name):
        return {"C_CONTIGUOUS": self.c_contiguous, "F_CONTIGUOUS": self.f_contiguous}[name]


def _check_same_layout(array, host):
    if not isinstance(host, np.ndarray) or host.dtype != array.dtype:
        raise TypeError(f"expected a numpy.ndarray of {array.dtype}")
    if host.shape != array.shape or not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError(f"expected contiguous arrays of shape {array.shape}")


def _unwrap_key(key):
    return tuple(unwrap_argument(part) for part in (key if isinstance(key, tuple) else (key,)))


def wrap_array(result):
    """Wrap a NumPy result as a device array. Scalars become 0-d arrays."""
    if isinstance(result, tuple | list):
        return type(result)(wrap_array(item) for item in result)
    if result is None:
        return None
    host = np.asarray(result)
    if host.dtype.kind not in "biufc" or host.dtype.char in "gG" or not host.dtype.isnative:
        raise ValueError(f"Unsupported dtype {host.dtype}")
    if DEVICE.register_allocation(host):
        get_current_stream().reject_capture("an allocation")
    array = object.__new__(ndarray)
    array._host = host
    return array


def unwrap_argument(value):
    """The NumPy form of an argument, which must hold no host array."""
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}: host and device arrays do not mix")
    if isinstance(value, tuple | list):
        return type(value)(unwrap_argument(item) for item in value)
    return value


def unwrap_operand(value):
    """The NumPy form of something that must be a device array or a scalar."""
    if not isinstance(value, ndarray | int | float | complex | np.generic):
        raise TypeError(f"Unsupported type {type(value)}: host and device arrays do not mix")
    return unwrap_argument(value)


def adapt_function(function, keywords="", convert=unwrap_argument):
    """`function` for device arrays. Like a GPU, it never warns about overflow or NaN."""
    allowed = set(keywords.split())

    def call(*args, **kwargs):
        if unknown := kwargs.keys() - allowed:
            raise TypeError(f"{function.__name__}() got unexpected keyword arguments {sorted(unknown)}")
        host_args = [convert(arg) for arg in args]
        if function.__name__ not in _VIEW_FUNCTIONS:
            get_current_stream().begin_operation(function.__name__)
        with np.errstate(all="ignore"):
            result = call_flushing(
                function, host_args, {key: unwrap_argument(value) for key, value in kwargs.items()}
            )
        aliased_inputs = (
            arg for arg in (*args, kwargs.get("out")) if isinstance(arg, ndarray) and arg._host is result
        )
        aliased_input = next(aliased_inputs, None)
        return wrap_array(result) if aliased_input is None else aliased_input

    call.__name__ = function.__name__
    return call


def _add_methods():
    for names, keywords in _METHODS.items():
        for name in names.split():
            setattr(ndarray, name, adapt_function(getattr(np.ndarray, name), keywords))
    for name in _BINARY.split():
        forward, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        setattr(ndarray, f"__{name}__", adapt_function(forward, convert=unwrap_operand))
        setattr(
            ndarray, f"__r{name}__", adapt_function(lambda a, b, f=forward: f(b, a), convert=unwrap_operand)
        )
        setattr(ndarray, f"__i{name}__", adapt_function(in_place, convert=unwrap_operand))
    for name in _OTHER_OPERATORS.split():
        setattr(ndarray, f"__{name}__", adapt_function(getattr(operator, name), convert=unwrap_operand))


_add_methods()
