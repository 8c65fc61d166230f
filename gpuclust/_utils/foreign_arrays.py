"""Turns other libraries' arrays into NumPy or CuPy arrays, without a copy where the dtype allows."""

from typing import Any

import numpy as np

from gpuclust._backends.data import Array


def convert_tensor(array: Any) -> Any:
    """Detach a PyTorch tensor from its gradient. Widen bfloat16, which NumPy and CuPy lack, to float32."""
    is_bfloat16 = str(getattr(array, "dtype", "")).endswith("bfloat16")
    if hasattr(type(array), "detach"):
        array = array.detach().float() if is_bfloat16 else array.detach()
        return array if array.is_cuda else array.numpy()
    if is_bfloat16:  # the upper half of a float32
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array


class _SynchronizingOwner:
    """Keeps foreign device memory alive until the kernels queued on the importing stream have ended.

    Its allocator does not know CuPy's streams, and would reuse the memory as soon as it was released.
    """

    def __init__(self, array: Any, stream: Any) -> None:
        self._array, self._stream = array, stream
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": None}

    def __del__(self) -> None:
        self._stream.synchronize()


def import_to_cupy(array: Any) -> Array:
    """A CuPy view of a device array. Releasing a view of foreign memory waits for the current stream."""
    import cupy

    array = convert_tensor(array)
    if hasattr(type(array), "to_cupy"):
        array = array.to_cupy()
    elif not isinstance(array, cupy.ndarray):
        array = cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)
    if isinstance(array.data.mem, cupy.cuda.memory.PooledMemory) or array.size == 0:
        return array
    return cupy.asarray(_SynchronizingOwner(array, cupy.cuda.get_current_stream()))
