"""The fake `cupy.cuda`: one device, its memory pool, and loaded binaries."""

import weakref
from types import SimpleNamespace

import numpy as np

from tests.support.cuda_emulator.fake_cupy import streams
from tests.support.cuda_emulator.fake_cupy.hardware import DEVICE, OutOfMemoryError, get_allocation
from tests.support.cuda_emulator.fake_cupy.streams import CUDARuntimeError, get_current_stream

MAX_THREADS_PER_BLOCK = 1024
MAX_BLOCKS = 2**31 - 1
MAX_STATIC_SHARED_BYTES = 48 * 1024
MAX_PARAMETER_BYTES = 4096
REGISTERS_PER_BLOCK = 65536
MAX_DYNAMIC_SHARED_ATTRIBUTE = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
MAX_OPT_IN_SHARED_KB = {(7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}  # 99 on the other GPUs

# cubin -> (its entry's name, its function's, the interpreter's kernel, ptxas's reports)
BINARIES = {}


class CUDADriverError(RuntimeError):
    pass


class Device:
    compute_capability = property(lambda self: "{}{}".format(*DEVICE.capability))

    def __init__(self, device=None):
        self.id = 0 if device is None else int(device)

    def use(self):
        if self.id != 0:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        return self

    __enter__ = use

    def __exit__(self, *exception):
        return None

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def synchronize(self):
        streams.synchronize_device()

    @property
    def mem_info(self):
        return _get_memory_info()

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": _PROPERTIES["multiProcessorCount"],
            "MaxSharedMemoryPerBlock": MAX_STATIC_SHARED_BYTES,
            "MaxSharedMemoryPerBlockOptin": _get_max_shared_bytes(),
            "MaxSharedMemoryPerMultiprocessor": _get_max_shared_bytes()
            + 1024 * (DEVICE.capability >= (8, 0)),
            "WarpSize": 32,
        }


def _get_max_shared_bytes():
    return 1024 * MAX_OPT_IN_SHARED_KB.get(DEVICE.capability, 99)


class PooledMemory:
    pass


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError("use cupy.empty to allocate")

    def used_bytes(self):
        return DEVICE.used_bytes

    def free_bytes(self):
        return DEVICE.pool_free_bytes

    def total_bytes(self):
        return DEVICE.used_bytes + DEVICE.pool_free_bytes

    def get_limit(self):
        return DEVICE.pool_limit

    def free_all_blocks(self):
        DEVICE.pooled_bytes = 0


DEFAULT_POOL = MemoryPool()


def _get_memory_info():
    return max(0, DEVICE.memory_size - DEVICE.used_bytes - DEVICE.pool_free_bytes), DEVICE.memory_size


class Module:
    def load(self, cubin):
        self._name, *self._parts = BINARIES[cubin]

    def get_function(self, name):
        if name != self._name:
            raise CUDADriverError("CUDA_ERROR_NOT_FOUND: named symbol not found")
        return Function(*self._parts)


class Function:
    def __init__(self, qualified_name, kernel, assemblies):
        self._qualified_name, self._kernel = qualified_name, kernel
        self._static_shared_bytes = max(report.shared_bytes for report in assemblies.values())
        self._max_dynamic_bytes = MAX_STATIC_SHARED_BYTES - self._static_shared_bytes
        # Registers go to whole warps, eight a thread at a time.
        self._register_count = max(-(-report.registers // 8) * 8 for report in assemblies.values())
        self.ptr = id(self)
        _functions_by_pointer[self.ptr] = self

    def set_attribute(self, attribute, value):
        if attribute != MAX_DYNAMIC_SHARED_ATTRIBUTE:
            raise NotImplementedError(f"function attribute {attribute}")
        if self._static_shared_bytes + value > _get_max_shared_bytes():
            raise CUDADriverError(f"CUDA_ERROR_INVALID_VALUE: {value} bytes of dynamic shared memory")
        self._max_dynamic_bytes = value

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        (blocks,), (threads,), stream = grid, block, stream or get_current_stream()
        self._check_limits(blocks, threads, shared_mem)
        parameters = [_convert_parameter(arg) for arg in args]
        if stream.is_capturing():
            weak_arrays = {id(arg): _WeakArray(arg) for arg in parameters if isinstance(arg, np.ndarray)}
            parameters = [weak_arrays.get(id(arg), arg) for arg in parameters]
        else:
            DEVICE.launches += 1

        def run(stream):
            arrays = {id(arg): arg.resolve() for arg in parameters if isinstance(arg, _WeakArray)}
            values = [arrays.get(id(arg), arg) for arg in parameters]
            DEVICE.kernel_runs += 1
            DEVICE.history.append((self._qualified_name, stream))
            traffic = None if DEVICE.traffic is None else DEVICE.traffic[self._qualified_name]
            self._kernel.run(
                blocks,
                threads,
                *values,
                traffic=traffic,
                dynamic_shared_bytes=shared_mem,
                register_count=self._register_count,
            )

        stream.submit(run)

    def _check_limits(self, blocks, threads, dynamic_shared_bytes):
        parameter_bytes = 0
        for parameter in self._kernel.parameters:
            parameter_bytes += -parameter_bytes % parameter.align + parameter.size
        registers = self._register_count * -(-threads // 32) * 32
        for description, amount, limit in [
            ("blocks", blocks, MAX_BLOCKS),
            ("threads per block", threads, self._kernel.max_threads or MAX_THREADS_PER_BLOCK),
            ("registers per block", registers, REGISTERS_PER_BLOCK),
            ("bytes of shared memory", self._static_shared_bytes, MAX_STATIC_SHARED_BYTES),
            ("bytes of dynamic shared memory", dynamic_shared_bytes, self._max_dynamic_bytes),
            ("bytes of parameters", parameter_bytes, MAX_PARAMETER_BYTES),
        ]:
            if amount > limit:
                raise CUDADriverError(
                    f"CUDA_ERROR_INVALID_VALUE: {amount} {description}, above the limit of {limit}"
                )


_functions_by_pointer = weakref.WeakValueDictionary()


class _WeakArray:
    """An argument of a captured launch. A graph holds only addresses, and keeps no array alive."""

    def __init__(self, array):
        allocation = get_allocation(array)
        self._allocation, self._shape, self._dtype = weakref.ref(allocation), array.shape, array.dtype
        self._offset = array.ctypes.data - allocation.ctypes.data if array.size else 0

    def resolve(self):
        if (allocation := self._allocation()) is None:
            raise CUDADriverError(f"a graph uses a freed array ({self._dtype}, shape {self._shape})")
        return np.ndarray(self._shape, self._dtype, allocation.ravel("K"), self._offset)


def _push_range(message, id_color=-1):
    DEVICE.open_ranges.append(message)
    DEVICE.ranges.append(message)


def _pop_range():
    DEVICE.open_ranges.pop()


def _convert_parameter(arg):
    if hasattr(arg, "_host"):
        return arg._host
    if isinstance(arg, np.generic):
        return arg
    if type(arg) in (int, float):
        return np.int64(arg) if isinstance(arg, int) else np.float64(arg)
    raise TypeError(f"Unsupported type {type(arg)}")


_PROPERTIES = {
    "name": b"PTX emulator",
    "major": DEVICE.capability[0],
    "minor": DEVICE.capability[1],
    "multiProcessorCount": 2,
}

NAMES = {
    "Device": Device,
    "Module": Module,
    "Event": streams.Event,
    "Graph": streams.Graph,
    "Stream": streams.Stream,
    "alloc_pinned_memory": streams.alloc_pinned_memory,
    "get_allocator": lambda: DEVICE.allocator or DEFAULT_POOL.malloc,
    "get_current_stream": get_current_stream,
    "is_available": lambda: True,
    "driver": SimpleNamespace(
        CUDADriverError=CUDADriverError,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=MAX_DYNAMIC_SHARED_ATTRIBUTE,
        funcSetAttribute=lambda pointer, *setting: _functions_by_pointer[pointer].set_attribute(*setting),
    ),
    "nvtx": SimpleNamespace(RangePush=_push_range, RangePop=_pop_range),
    "memory": SimpleNamespace(OutOfMemoryError=OutOfMemoryError, PooledMemory=PooledMemory),
    "runtime": SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceSynchronize=streams.synchronize_device,
        driverGetVersion=lambda: 13000,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda device: _PROPERTIES | {"totalGlobalMem": DEVICE.memory_size},
        memcpyAsync=streams.copy_async,
        memcpyHostToDevice=streams.HOST_TO_DEVICE,
        memcpyDeviceToHost=streams.DEVICE_TO_HOST,
        memcpyDeviceToDevice=streams.DEVICE_TO_DEVICE,
        memsetAsync=streams.set_bytes_async,
        streamCaptureModeGlobal=0,
        streamCaptureModeThreadLocal=1,
        streamCaptureModeRelaxed=2,
        memGetInfo=_get_memory_info,
        runtimeGetVersion=lambda: 13000,
    ),
}
