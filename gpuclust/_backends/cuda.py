"""The CUDA backend: CuPy arrays and Numba CUDA kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.cuda_memory import measure_free_bytes
from gpuclust._backends.data import Array
from gpuclust._backends.host_memory import apply_memory_limit
from gpuclust._backends.transfers import Upload, download_array, is_large_on_host
from gpuclust_kernels.common.cuda_casts import cast_floats
from gpuclust_kernels.runtime.cuda import compiler, lanes, launcher, state_machine

MIN_COMPUTE_CAPABILITY = 75  # 7.5, the oldest that CUDA 13 compiles for
# Three chunks, their preprocessed copies, their results and the pool's slack fit at this fraction.
CHUNK_MEMORY_FRACTION = 0.1
MAX_CHUNK_BYTES = 2**30  # a larger chunk is no faster


class CudaBackend(CompiledBackend):
    name = "cuda"
    empty_aligned = staticmethod(launcher.empty_aligned)
    for_each_leaf = staticmethod(lanes.for_each_leaf)
    run_state_machine = staticmethod(state_machine.run_state_machine)
    allow_reassociation = staticmethod(compiler.allow_reassociation)

    def __init__(self, cupy: ModuleType) -> None:
        self.xp = cupy

    def to_device(self, array: Any) -> Array:
        return (
            Upload(self.xp, array).result() if is_large_on_host(array) else self.xp.asarray(array, order="C")
        )

    def to_host(self, array: Array) -> np.ndarray:
        return download_array(self.xp, array)

    def cast(self, values: Array, dtype: Any) -> Array:
        return values if values.dtype == dtype else cast_floats(values, dtype)

    def get_free_bytes(self) -> int:
        return apply_memory_limit(measure_free_bytes(self.xp))

    def get_chunk_bytes(self, shared_bytes: int) -> int:
        return min(int((self.get_free_bytes() - shared_bytes) * CHUNK_MEMORY_FRACTION), MAX_CHUNK_BYTES)

    def for_each(
        self, item: Callable[..., None], count: int, item_ns: float, *args: Any, reorder: bool = False
    ) -> None:
        launcher.for_each(item, count, *args)
