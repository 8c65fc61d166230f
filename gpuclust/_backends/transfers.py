"""Copies large arrays between the host and the GPU through pinned memory, on streams beside the caller's."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np

from gpuclust._backends.data import Array

CHUNK_BYTES = 2**23  # long enough to amortize the latency of a copy; each thread pins this much
N_UPLOAD_THREADS = 4  # one thread fills pinned memory at a fraction of the bus's rate
N_DOWNLOAD_THREADS = 8  # most of their time goes to the page faults of a new array


def is_large_on_host(array: Any) -> bool:
    """Whether to use `Upload`. CuPy would fill a pinned copy of all of `array` before transferring any."""
    is_contiguous = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.isnative
    return is_contiguous and array.nbytes > CHUNK_BYTES


class Upload:
    """Asynchronous host-to-device copy.

    Each of N_UPLOAD_THREADS threads copies chunks of CHUNK_BYTES through its own pinned buffer and stream.
    """

    def __init__(self, cupy: ModuleType, array: np.ndarray) -> None:
        self._cupy, self._bytes = cupy, array.reshape(-1).view(np.uint8)
        self._device, self._target = cupy.cuda.Device(), cupy.empty(array.shape, array.dtype)
        # The pool may have handed out memory that kernels on the caller's stream are still using.
        self._buffer_free_event = cupy.cuda.get_current_stream().record()
        starts, pool = range(0, array.nbytes, CHUNK_BYTES), ThreadPoolExecutor(N_UPLOAD_THREADS)
        self._futures = [
            pool.submit(self._copy_chunks, starts[i::N_UPLOAD_THREADS])
            for i in range(len(starts[:N_UPLOAD_THREADS]))
        ]
        pool.shutdown(wait=False)

    def _copy_chunks(self, starts: range) -> None:
        cuda = self._cupy.cuda
        self._device.use()
        stream, pinned = cuda.Stream(non_blocking=True), cuda.alloc_pinned_memory(CHUNK_BYTES)
        stream.wait_event(self._buffer_free_event)
        for start in starts:
            chunk = self._bytes[start : start + CHUNK_BYTES]
            np.frombuffer(pinned, np.uint8, len(chunk))[:] = chunk
            target, kind = self._target.data.ptr + start, cuda.runtime.memcpyHostToDevice
            cuda.runtime.memcpyAsync(target, pinned.ptr, len(chunk), kind, stream.ptr)
            stream.synchronize()

    def result(self) -> Array:
        for future in self._futures:
            future.result()
        return self._target


def download_array(cupy: ModuleType, array: Any, out: np.ndarray | None = None) -> np.ndarray:
    """Copy a device array to a new host array, or to `out`, which may be strided."""
    if (
        array.nbytes <= CHUNK_BYTES
        or not array.flags.c_contiguous
        or array.nbytes // len(array) > CHUNK_BYTES
    ):
        if out is None:
            return cupy.asnumpy(array)
        out[...] = cupy.asnumpy(array)
        return out
    target, cuda = np.empty(array.shape, array.dtype) if out is None else out, cupy.cuda
    row_bytes = array.nbytes // len(array)
    device = cuda.Device()
    ready_event = cuda.get_current_stream().record()
    step = CHUNK_BYTES // row_bytes

    def copy_chunks(starts: range) -> None:
        device.use()
        stream, pinned = cuda.Stream(non_blocking=True), cuda.alloc_pinned_memory(CHUNK_BYTES)
        stream.wait_event(ready_event)
        for start in starts:
            chunk, source = target[start : start + step], array.data.ptr + start * row_bytes
            cuda.runtime.memcpyAsync(
                pinned.ptr, source, chunk.nbytes, cuda.runtime.memcpyDeviceToHost, stream.ptr
            )
            stream.synchronize()
            chunk[...] = np.frombuffer(pinned, chunk.dtype, chunk.size).reshape(chunk.shape)

    starts = range(0, len(array), step)
    with ThreadPoolExecutor(N_DOWNLOAD_THREADS) as pool:
        list(
            pool.map(
                copy_chunks, [starts[i::N_DOWNLOAD_THREADS] for i in range(len(starts[:N_DOWNLOAD_THREADS]))]
            )
        )
    return target


def iter_device_chunks(xp: ModuleType, array: Array, size: int) -> Iterator[Array]:
    """Yield chunks of `size` rows. For a GPU, the next large chunk is uploaded while one is in use."""
    chunks = [array[start : start + size] for start in range(0, len(array), size)]
    if xp is np or len(chunks) == 1 or not is_large_on_host(chunks[0]):
        yield from chunks
        return
    upload = Upload(xp, chunks[0])
    for chunk in chunks[1:]:
        device_chunk = upload.result()
        upload = Upload(xp, chunk)
        yield device_chunk
    yield upload.result()
