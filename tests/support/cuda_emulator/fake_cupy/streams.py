"""The fake CuPy's streams, events, graphs and asynchronous copies.

A kernel has run by the time its launch returns. An asynchronous copy takes effect as late as CUDA allows:
an upload when later work depends on it, and a download when the host waits for it.
"""

import ctypes
import threading
import weakref

import numpy as np

from tests.support.cuda_emulator.fake_cupy.hardware import DEVICE

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3


class CUDARuntimeError(RuntimeError):
    pass


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.awaited = 0 if null else id(self), []
        self.captured = None  # the graph's nodes, during a capture
        self.pending_uploads = []  # arguments of memmove
        self.pending_downloads = []  # arguments of memmove, with the source as bytes
        self.queued_count = self.completed_count = 0  # operations; the host has waited for the completed ones
        _streams_by_pointer[self.ptr] = self

    def __enter__(self):
        _thread_state.stack.append(self)
        return self

    def __exit__(self, *exception):
        _thread_state.stack.pop()

    def use(self):
        _thread_state.stack[-1] = self
        return self

    def reject_capture(self, operation):
        if self.captured is not None:
            raise CUDARuntimeError(f"cudaErrorStreamCaptureUnsupported: {operation} during stream capture")

    def begin_operation(self, operation):
        """Queue work that cannot be captured and that is ordered after the stream's uploads."""
        self.reject_capture(operation)
        self.complete_uploads()
        self.queued_count += 1

    def submit(self, node):
        """Run ``node(stream)``, or add it to the graph that is being captured."""
        if self.captured is not None:
            self.captured.append(node)
        else:
            self.begin_operation("a launch")
            node(self)

    def complete_uploads(self):
        while self.pending_uploads:
            ctypes.memmove(*self.pending_uploads.pop(0))

    def complete(self, operation_count):
        """Make the stream's first `operation_count` operations visible to the host."""
        self.complete_uploads()
        self.completed_count = max(self.completed_count, operation_count)
        while self.pending_downloads and self.pending_downloads[0][0] <= operation_count:
            ctypes.memmove(*self.pending_downloads.pop(0)[1:])

    def synchronize(self):
        self.reject_capture("synchronization or a read-back")
        DEVICE.read_backs += 1
        self.complete(self.queued_count)

    def record(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        self.awaited.append(event)
        event.stream.complete_uploads()

    def is_capturing(self):
        return self.captured is not None

    def begin_capture(self, mode=None):
        if self.ptr == 0:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.reject_capture("begin_capture")
        self.captured = []

    def end_capture(self):
        if self.captured is None:
            raise CUDARuntimeError("cudaErrorIllegalState: end_capture without begin_capture")
        nodes, self.captured = self.captured, None
        return Graph(nodes)


_streams_by_pointer = weakref.WeakValueDictionary()
Stream.null = Stream(null=True)


class _ThreadState(threading.local):
    def __init__(self):
        self.stack = [Stream.null]


_thread_state = _ThreadState()


def get_current_stream(device_id=-1):
    return _thread_state.stack[-1]


def synchronize_device():
    DEVICE.read_backs += 1
    for stream in list(_streams_by_pointer.values()):
        stream.reject_capture("device synchronization")
        stream.complete(stream.queued_count)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream, self.operation_count, self.launches = Stream.null, 0, 0

    def record(self, stream=None):
        self.stream = stream or get_current_stream()
        self.stream.reject_capture("recording an event")
        self.operation_count, self.launches = self.stream.queued_count, DEVICE.launches

    def synchronize(self):
        DEVICE.read_backs += 1
        self.stream.complete(self.operation_count)

    @property
    def done(self):
        """The GPU is as slow as it may be: work is unfinished until the host has waited for it."""
        return self.stream.completed_count >= self.operation_count


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes

    def upload(self, stream=None):
        (stream or get_current_stream()).reject_capture("a graph upload")

    def launch(self, stream=None):
        stream = stream or get_current_stream()
        stream.begin_operation("a graph launch")
        DEVICE.launches += 1
        for node in self._nodes:
            node(stream)


class PinnedMemory(bytearray):
    ptr = property(lambda self: np.frombuffer(self, np.uint8).ctypes.data)


_pinned_by_pointer = weakref.WeakValueDictionary()


def alloc_pinned_memory(size):
    memory = PinnedMemory(size)
    _pinned_by_pointer[memory.ptr] = memory
    return memory


def is_pinned(pointer, size):
    return any(
        start <= pointer and pointer + size <= start + len(memory)
        for start, memory in list(_pinned_by_pointer.items())
    )


def copy_async(target, source, size, kind, stream):
    """`cudaMemcpyAsync`. Pageable host memory, with which it would block, is rejected."""
    stream = _streams_by_pointer[stream]
    if kind != DEVICE_TO_DEVICE and not is_pinned(source if kind == HOST_TO_DEVICE else target, size):
        raise CUDARuntimeError(f"an asynchronous copy of {size} bytes is not within pinned host memory")
    stream.begin_operation("a copy")
    if kind == HOST_TO_DEVICE:
        stream.pending_uploads.append((target, source, size))
        DEVICE.uploads.append((size, stream))
    elif kind == DEVICE_TO_HOST:
        stream.pending_downloads.append((stream.queued_count, target, ctypes.string_at(source, size), size))
    else:
        ctypes.memmove(target, source, size)


def set_bytes_async(pointer, value, size, stream):
    """`cudaMemsetAsync`."""
    _streams_by_pointer[stream].submit(lambda stream: ctypes.memset(pointer, value, size))


class MemoryPointer:
    """`ndarray.data`."""

    device_id = 0

    def __init__(self, pointer, memory):
        self.ptr, self.mem = pointer, memory

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self.mem)

    def memset_async(self, value, size, stream=None):
        set_bytes_async(self.ptr, value, size, (stream or get_current_stream()).ptr)

    def copy_to_host_async(self, mem, size, stream=None):
        copy_async(mem, self.ptr, size, DEVICE_TO_HOST, (stream or get_current_stream()).ptr)

    def copy_from_host_async(self, mem, size, stream=None):
        copy_async(self.ptr, mem, size, HOST_TO_DEVICE, (stream or get_current_stream()).ptr)

    def copy_from_device_async(self, src, size, stream=None):
        copy_async(self.ptr, src.ptr, size, DEVICE_TO_DEVICE, (stream or get_current_stream()).ptr)
