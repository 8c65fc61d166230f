"""Runs the CUDA backend without a GPU.

The product's launcher compiles each kernel just as it would for an H100. `assembler` checks the PTX
with ptxas, `ptx` runs it on the CPU, and `fake_cupy` replaces CuPy.

It does not model time, overlap between streams, or weak memory ordering. A race in shared memory
raises. One in global memory shows only through its result: the threads of a wave run in lockstep, so an
update that is not atomic loses all but one of their contributions.
"""

from tests.support.cuda_emulator.assembler import AssemblyError
from tests.support.cuda_emulator.emulation import emulate_device, has_real_gpu, open_device
from tests.support.cuda_emulator.ptx import BarrierError, KernelError, MemoryAccessError, RaceError

__all__ = [
    "AssemblyError",
    "BarrierError",
    "KernelError",
    "MemoryAccessError",
    "RaceError",
    "emulate_device",
    "has_real_gpu",
    "open_device",
]
