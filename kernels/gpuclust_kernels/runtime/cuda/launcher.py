"""Runs kernels on CuPy's current device and stream, one at a time or replayed as a CUDA graph.

CuPy loads and launches the binaries. The compiler's own launcher is not used: it waits for the
stream of every array that it is given, silently copies host arrays, and warns about small grids.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.runtime.cuda.binaries import build
from gpuclust_kernels.runtime.cuda.compiler import (
    ArrayType,
    Kernel,
    TupleType,
    cuda,
    get_options,
)

# Few enough that a block fits any GPU even at the limit of 255 registers a thread.
THREADS_PER_BLOCK = 128
MAX_GRID_STRIDE_BLOCKS = 1024  # about as many as the largest GPUs keep resident
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # the driver's number for that function attribute
MIN_RESIDENT_BLOCKS = 3  # on a multiprocessor, which leaves each thread 168 registers


class Launch(NamedTuple):
    """A loaded kernel with its arguments bound. It keeps their arrays alive."""

    function: Any
    block_count: int
    thread_count: int
    parameters: tuple[Any, ...]
    shared_bytes: int

    def enqueue(self) -> None:
        self.function(
            (self.block_count,), (self.thread_count,), self.parameters, shared_mem=self.shared_bytes
        )


_loaded: dict[tuple[Kernel, tuple[Any, ...], int], Any] = {}
_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def launch_kernel(kernel: Kernel, blocks: int, threads: int, *args: Any) -> None:
    """Queue `blocks` blocks of `threads` threads that each run ``kernel(*args)``.

    An argument is a CuPy array in C order, a Python or NumPy scalar, or a tuple, plain or named, of
    arguments. The kernel is compiled once for each combination of their types.
    """
    if blocks == 0:
        return
    if blocks < 0 or threads < 1:  # CuPy would round these up to 1
        raise ValueError(f"cannot launch {blocks} blocks of {threads} threads")
    import cupy

    device, shared_bytes = cupy.cuda.runtime.getDevice(), get_options(kernel).shared_bytes
    parameters: list[Any] = []
    signature = tuple([_flatten_argument(arg, cupy.ndarray, device, parameters) for arg in args])
    if (function := _loaded.get(key := (kernel, signature, device))) is None:
        capability = divmod(int(cupy.cuda.Device(device).compute_capability), 10)
        binary = build(kernel, signature, capability)
        module = cupy.cuda.Module()
        module.load(binary.cubin)
        function = module.get_function(binary.name)
        if shared_bytes:
            cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        _loaded[key] = function
    bound = Launch(function, int(blocks), int(threads), tuple(parameters), shared_bytes)
    if (recorded := _recording.get()) is None:
        bound.enqueue()
    else:
        recorded.append(bound)


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches of the `with` block instead of queueing them.

    CuPy's own operations are not collected: they run once, immediately.
    """
    launches: list[Launch] = []
    token = _recording.set(launches)
    try:
        yield launches
    finally:
        _recording.reset(token)


class LaunchGraph:
    """A sequence of launches that the driver queues as one CUDA graph, at about 1 us each."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        import cupy

        self._launches = tuple(launches)  # the graph holds only the addresses of their arrays
        with cupy.cuda.Stream(non_blocking=True) as stream:  # the default stream cannot be captured
            stream.begin_capture()
            try:
                for bound in self._launches:
                    bound.enqueue()
            finally:
                self._graph = stream.end_capture()

    def replay(self) -> None:
        """Queue the launches on the current stream."""
        self._graph.launch()


@functools.cache
def _count_multiprocessors(cupy: Any, device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])


def get_multiprocessor_count() -> int:
    import cupy

    return _count_multiprocessors(cupy, cupy.cuda.runtime.getDevice())


def for_each(item: Kernel, count: int, *args: Any) -> None:
    """Queue ``item(i, *args)`` for each i below `count`, one thread each."""
    launch_kernel(
        _make_item_kernel(item), -(-count // THREADS_PER_BLOCK), THREADS_PER_BLOCK, int(count), args
    )


def empty_aligned(size: int, dtype: np.dtype[Any]) -> Any:
    """Every allocation on a GPU starts on a cache line."""
    import cupy

    return cupy.empty(size, dtype)


def get_grid_stride_blocks(count: int, per_block: int) -> int:
    """The grid of a kernel whose blocks stride over `count` items, `per_block` at a time."""
    return min(-(-count // per_block), MAX_GRID_STRIDE_BLOCKS)


@functools.cache
def _make_item_kernel(item: Kernel) -> Kernel:
    def run_item(count: int, args: tuple[Any, ...]) -> None:
        i = cuda.grid(1)
        if i < count:
            item(i, *args)

    run_item.__qualname__ = f"for_each({item.__qualname__})"
    return run_item


_get_array_type = functools.cache(ArrayType)


@functools.lru_cache(maxsize=1024)
def _describe_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The extents of a C-ordered array, followed by its strides in elements."""
    return *shape, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _flatten_argument(arg: Any, array_class: type[Any], device: int, parameters: list[Any]) -> Any:
    """Append the kernel parameters that represent `arg`, and return its type."""
    if isinstance(arg, array_class):
        if arg.data.device_id != device and arg.size:
            raise ValueError(f"an array is on device {arg.data.device_id}, not the current device {device}")
        if arg.ndim == 0 or not arg.flags.c_contiguous:
            raise ValueError("a kernel's arrays must be in C order and have at least one axis")
        # An MLIR memref: allocation, data, offset, shape, and strides counted in elements.
        parameters += (arg, arg, 0, *_describe_shape(arg.shape))
        return _get_array_type(arg.dtype, arg.ndim)
    if isinstance(arg, tuple):
        return TupleType(
            type(arg), tuple([_flatten_argument(item, array_class, device, parameters) for item in arg])
        )
    if isinstance(arg, bool | np.bool_):
        arg = np.bool_(arg)
    elif isinstance(arg, int):
        arg = np.int64(arg)
    elif isinstance(arg, float):
        arg = np.float64(arg)
    elif not isinstance(arg, np.integer | np.floating):
        type_name = f"{type(arg).__module__}.{type(arg).__name__}"
        raise TypeError(f"a kernel takes CuPy arrays, scalars and tuples of them, not {type_name}")
    parameters.append(arg)
    return arg.dtype
