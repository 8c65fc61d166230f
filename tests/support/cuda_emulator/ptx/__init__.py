"""A PTX interpreter in which each GPU thread is one lane of a NumPy array.

To add an instruction, write a decoder with `decoding.register_decoder` and import its module in `flow`.
"""

from tests.support.cuda_emulator.ptx.faults import BarrierError, KernelError, MemoryAccessError, RaceError
from tests.support.cuda_emulator.ptx.kernel import Kernel
from tests.support.cuda_emulator.ptx.traffic import Traffic

__all__ = ["BarrierError", "Kernel", "KernelError", "MemoryAccessError", "RaceError", "Traffic"]
