"""Installs the fake CuPy in `sys.modules`, and connects the launcher to the PTX interpreter."""

import contextlib
import functools
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.cuda_emulator.assembler import AssemblyError, assemble
from tests.support.cuda_emulator.fake_cupy.cuda import BINARIES
from tests.support.cuda_emulator.fake_cupy.hardware import DEVICE
from tests.support.cuda_emulator.fake_cupy.namespace import MODULES
from tests.support.cuda_emulator.ptx import Kernel

CACHE = Path(__file__).parents[3] / ".emulator_cache"
MIN_CAPABILITY, MIN_MMA_CAPABILITY = (7, 5), (8, 0)

# The launcher's loaded kernels, separate from any that it has loaded on a real GPU.
_loaded = {}


@contextlib.contextmanager
def open_device():
    """A real GPU if one works, else an emulated one. The result's `real` says which."""
    if has_real_gpu():
        yield SimpleNamespace(real=True)
    else:
        with emulate_device() as emulated:
            yield emulated


@contextlib.contextmanager
def emulate_device():
    """Emulate a GPU, with its counters at zero. Its memory size and capability are restored on exit."""
    from numba_cuda_mlir.numba_cuda.cudadrv import devices

    from gpuclust_kernels.runtime.cuda import binaries, launcher

    # The compiler asks the driver for the device's capability even when it is told.
    context = SimpleNamespace(device=SimpleNamespace(compute_capability=DEVICE.capability))
    with pytest.MonkeyPatch.context() as patch:
        if sys.modules.get("cupy") is not MODULES["cupy"]:
            for name, module in MODULES.items():
                patch.setitem(sys.modules, name, module)
            patch.setattr(devices, "get_context", lambda devnum=None: context)
            patch.setattr(binaries, "get_cache_directory", lambda: CACHE / "binaries")
            patch.setattr(launcher, "_loaded", _loaded)
            patch.setattr(launcher, "build", functools.partial(_build_and_register, launcher.build))
        patch.setattr(DEVICE, "memory_size", DEVICE.memory_size)
        patch.setattr(DEVICE, "capability", DEVICE.capability)
        DEVICE.traffic, DEVICE.history, DEVICE.uploads, DEVICE.pool_limit = None, [], [], 0
        DEVICE.launches = DEVICE.kernel_runs = DEVICE.read_backs = DEVICE.pooled_bytes = 0
        DEVICE.ranges, DEVICE.foreign_releases, DEVICE.allocator = [], [], None
        DEVICE.peak_bytes = DEVICE.used_bytes
        yield DEVICE


def has_real_gpu():
    try:
        import cupy
    except ImportError:
        return False
    return cupy is not MODULES["cupy"] and _has_device(cupy)


@functools.cache
def _has_device(cupy):
    try:
        return cupy.cuda.runtime.getDeviceCount() > 0
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


def _build_and_register(build, kernel, signature, capability):
    """Build as the launcher would, assemble the result, and tell the fake CuPy what its cubin does."""
    binary, log_directory = build(kernel, signature, capability), CACHE / "ptxas"
    target = re.search(r"\.target\s+(\w+)", binary.ptx)[1]
    if target.endswith("a"):  # architecture-specific, so it runs on no other GPU
        assemblies = {target: assemble(binary.ptx, target, log_directory)}
    else:
        min_capability = MIN_MMA_CAPABILITY if "mma.sync" in binary.ptx else MIN_CAPABILITY
        newest, oldest = ("sm_{}{}".format(*pair) for pair in (capability, min_capability))
        assemblies = {newest: assemble(binary.ptx, newest, log_directory)}
        try:
            assemblies[oldest] = assemble(binary.ptx, oldest, log_directory)
        except AssemblyError:  # the compiler may have chosen a newer instruction only because it could
            assemblies[oldest] = assemble(build(kernel, signature, min_capability).ptx, oldest, log_directory)
    BINARIES[binary.cubin] = binary.name, kernel.__qualname__, Kernel(binary.ptx), assemblies
    DEVICE.assemblies[kernel.__qualname__] = assemblies
    return binary
