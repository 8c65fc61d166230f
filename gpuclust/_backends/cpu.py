"""The CPU backend: Numba kernels on a pool of threads."""

from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust._backends.host_memory import get_available_host_bytes
from gpuclust._backends.sparse import CsrMatrix
from gpuclust_kernels.runtime.cpu import compiler, lanes, memory, state_machine, threads

CHUNK_BYTES_PER_THREAD = 16 * 2**20  # with less, the setup of each pass over a chunk is measurable
MIN_CHUNK_RATIO = 32  # of a chunk to the shared rows, which are preprocessed for each chunk


class CpuBackend(CompiledBackend):
    name = "cpu"
    xp = np
    empty_aligned = staticmethod(memory.empty_aligned)
    for_each_leaf = staticmethod(lanes.for_each_leaf)
    run_state_machine = staticmethod(state_machine.run_state_machine)
    allow_reassociation = staticmethod(compiler.allow_reassociation)
    for_each = staticmethod(threads.for_each)

    def to_device(self, array: Any) -> np.ndarray:
        if type(array) is np.ndarray and array.flags.carray:
            return array
        array = np.require(array, requirements=["C", "A"])
        if array.flags.writeable:
            return array
        # Numba would compile every kernel again for a read-only array, though none writes to its input.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def take(self, values: Array, index: Array) -> Array:
        if not isinstance(values, CsrMatrix):
            return super().take(values, index)
        from gpuclust_kernels.sparse.cpu_gather import gather_rows

        arrays = gather_rows(values.data, values.columns, values.starts, index)
        squares = None if values.squares is None else values.squares[index]
        return cast(Array, CsrMatrix(*arrays, (len(index), values.shape[1]), squares))

    def get_free_bytes(self) -> int:
        return get_available_host_bytes()

    def get_chunk_bytes(self, shared_bytes: int) -> int:
        return max(CHUNK_BYTES_PER_THREAD * threads.get_thread_count(), MIN_CHUNK_RATIO * shared_bytes)
