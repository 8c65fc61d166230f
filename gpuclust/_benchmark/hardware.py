"""Thread count, GPU detection and array transfer, independent of the backends under test."""

import os
import platform
import re
from functools import cache
from pathlib import Path

import joblib

from gpuclust._backends.data import Array

N_THREADS = int(os.environ.get("OMP_NUM_THREADS") or joblib.cpu_count())


@cache
def get_gpu_name() -> str | None:
    """Return the name of the current CUDA device, or None if none is usable."""
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    except (ImportError, RuntimeError):
        return None


def to_device(array: Array, device: str) -> Array:
    if device != "cuda":
        return array
    import cupy

    return cupy.asarray(array)


def to_host(array: Array) -> Array:
    """Convert a PyTorch tensor or CuPy array to NumPy."""
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def synchronize_device(device: str) -> None:
    if device == "cuda":
        import cupy

        cupy.cuda.runtime.deviceSynchronize()


def set_thread_count() -> None:
    """Give every library N_THREADS. By default scikit-learn counts physical cores, and others logical."""
    os.environ["OMP_NUM_THREADS"] = str(N_THREADS)


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return match[1] if match else platform.processor() or platform.machine()


def describe_hardware() -> str:
    description = f"{_get_cpu_name()}, {N_THREADS} threads; {get_gpu_name() or 'no GPU'}."
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        if variable in os.environ:
            description += f" Warning: {variable} is set, which can slow the baselines. Unset it."
    return description
