"""Device arrays of other libraries, whose allocators do not know CuPy's streams."""

import weakref
from functools import cached_property

import numpy as np

from tests.support.cuda_emulator.fake_cupy.array import DLPACK_CUDA, Capsule
from tests.support.cuda_emulator.fake_cupy.hardware import DEVICE
from tests.support.cuda_emulator.fake_cupy.streams import get_current_stream


def _record_release():
    stream = get_current_stream()
    DEVICE.foreign_releases.append(stream.completed_count == stream.queued_count)


class InterfaceArray:
    """Has only `__cuda_array_interface__`, like Numba's arrays.

    When it is freed after an export, `DEVICE.foreign_releases` records whether the host had waited for the
    current stream. If not, a real allocator could reuse the memory before a queued kernel has read it.
    """

    def __init__(self, values):
        self._values = np.array(values)
        self.shape, self.ndim = self._values.shape, self._values.ndim

    @cached_property
    def __cuda_array_interface__(self):
        weakref.finalize(self._values, _record_release)
        return self._values.__array_interface__ | {"version": 3, "stream": None}


class Tensor:
    """Like PyTorch's tensor. `values` has a NumPy dtype even if `dtype` is "bfloat16"."""

    is_cuda = True

    def __init__(self, values, dtype=None, requires_grad=False):
        self._array = values if isinstance(values, InterfaceArray) else InterfaceArray(values)
        self.dtype, self.requires_grad = f"torch.{dtype or self._array._values.dtype}", requires_grad
        self.shape, self.ndim = self._array.shape, self._array.ndim

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if self.requires_grad or self.dtype == "torch.bfloat16":
            raise BufferError(f"cannot export a tensor of {self.dtype} with {self.requires_grad=}")
        return Capsule(self._array)

    def detach(self):
        return Tensor(self._array, self.dtype.removeprefix("torch."))

    def float(self):
        return Tensor(self._array._values.astype(np.float32), requires_grad=self.requires_grad)


class DataFrame:
    """Like cuDF's."""

    def __init__(self, values):
        self._array, self.shape = InterfaceArray(values), values.shape

    def to_cupy(self):
        import cupy

        return cupy.asarray(self._array)
