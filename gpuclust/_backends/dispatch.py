"""Chooses the backend for a job, and logs the reason."""

import logging
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from gpuclust._backends.base import Backend
from gpuclust._backends.first_use import JobHistory, ReferenceCost
from gpuclust_kernels.runtime.cpu.thread_count import get_thread_count

logger = logging.getLogger("gpuclust")

BACKEND_NAMES = ("auto", "cuda", "cpu", "reference")

# The cost model of "auto", fitted to an H200 beside 16 Xeon cores. Each algorithm adds its own terms to a
# `DispatchCost`.
CPU_PRODUCTS_PER_SECOND = 5e10  # for each thread
TRANSFER_BYTES_PER_SECOND = 2e10
COLD_START_SECONDS, WARM_START_SECONDS = 2.0, 0.01
STEP_SECONDS = 1e-4  # the GPU's minimum latency for a step that depends on the previous one
MIN_LATENCY_BOUND_STEPS = 1000  # with fewer, copying the data to the host costs more than it saves

_cuda_process: int | None = None  # the process that started CUDA
_history = JobHistory()
_requires_kernels = ContextVar("requires_kernels", default=False)


class DispatchCost(NamedTuple):
    on_device: bool
    products: float  # rows x other rows x columns x passes, counting only work that can fill a GPU
    transfer_bytes: int  # to the GPU and back
    device_bytes: int = 0  # peak memory on the GPU
    steps: int = 0  # sequential steps, at any degree of parallelism
    cpu_seconds: float = 0  # in addition to the products; memory-bound, so independent of the thread count
    reference: ReferenceCost | None = None  # None if the reference's time cannot be predicted


class CudaUnavailableError(RuntimeError):
    """The CUDA backend cannot run. The message gives the cause and the fix."""


@cache
def _get_host_backend(name: str) -> Backend:
    if name == "reference":
        from gpuclust._backends.reference import ReferenceBackend

        return ReferenceBackend()
    from gpuclust._backends.cpu import CpuBackend

    return CpuBackend()


def get_cuda_backend() -> Backend:
    global _cuda_process
    if _cuda_process not in (None, os.getpid()):
        raise CudaUnavailableError(
            "CUDA does not survive a fork, and this process's parent used it. "
            "Start worker processes with the 'spawn' method, or pass backend='cpu'."
        )
    try:
        import cupy

        cupy.cuda.runtime.memGetInfo()  # needs the driver, a GPU and a context
        from gpuclust._backends.cuda import MIN_COMPUTE_CAPABILITY, CudaBackend
    except ImportError as error:
        raise CudaUnavailableError(
            f"The CUDA packages did not load ({error}). Install gpuclust with its cuda12 or cuda13 extra, "
            "whichever matches the CUDA version that nvidia-smi shows."
        ) from error
    except RuntimeError as error:
        raise CudaUnavailableError(
            f"CUDA found no usable GPU ({error}). Check that nvidia-smi lists one and that "
            "CUDA_VISIBLE_DEVICES does not hide it, or pass backend='cpu'."
        ) from error
    _cuda_process = os.getpid()
    if (capability := int(cupy.cuda.Device().compute_capability)) < MIN_COMPUTE_CAPABILITY:
        raise CudaUnavailableError(
            f"This GPU has compute capability {capability / 10}, and gpuclust needs "
            f"{MIN_COMPUTE_CAPABILITY / 10} or newer. Pass backend='cpu'."
        )
    return CudaBackend(cupy)


def _is_gpu_present() -> bool:
    is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and shutil.which("nvidia-smi") is not None


def _is_cpu_slower_than(cost: DispatchCost, seconds: float) -> bool:
    serial_seconds, seconds = cost.products / CPU_PRODUCTS_PER_SECOND, seconds - cost.cpu_seconds
    return serial_seconds > seconds and serial_seconds / get_thread_count() > seconds


def _is_gpu_faster(cost: DispatchCost) -> bool:
    start = COLD_START_SECONDS if _cuda_process is None else WARM_START_SECONDS
    return _is_cpu_slower_than(
        cost, start + cost.transfer_bytes / TRANSFER_BYTES_PER_SECOND + cost.steps * STEP_SECONDS
    )


def _is_latency_bound(cost: DispatchCost) -> bool:
    """Whether the CPU, including any download, is faster than the latency of the GPU's steps alone."""
    download_seconds = cost.transfer_bytes / TRANSFER_BYTES_PER_SECOND if cost.on_device else 0
    return cost.steps >= MIN_LATENCY_BOUND_STEPS and not _is_cpu_slower_than(
        cost, cost.steps * STEP_SECONDS - download_seconds
    )


@contextmanager
def require_kernels() -> Iterator[None]:
    """Keep "auto" off the reference, for timings that exclude compilation."""
    token = _requires_kernels.set(True)
    try:
        yield
    finally:
        _requires_kernels.reset(token)


def _choose_automatically(cost: DispatchCost) -> tuple[Backend, str]:
    reference = None if cost.on_device or _requires_kernels.get() else cost.reference
    if reference and _history.choose_reference(reference):
        return _get_host_backend("reference"), "NumPy finishes the job before its kernels would be ready"
    if _is_latency_bound(cost):
        return _get_host_backend("cpu"), "the job has many small sequential steps"
    if not (cost.on_device or _is_gpu_faster(cost)):
        return _get_host_backend("cpu"), "the job is too small to offset the cost of starting a GPU"
    try:
        backend = get_cuda_backend()
    except CudaUnavailableError as error:
        reason, is_present = str(error), cost.on_device or _is_gpu_present()
    else:
        if cost.device_bytes <= (free := backend.get_free_bytes()):
            return backend, "the data is on the GPU" if cost.on_device else "the job is large"
        reason = f"The job needs {cost.device_bytes:,} bytes on the GPU, which has {free:,} free."
        is_present = True
    if is_present:
        warnings.warn(f"Running on the CPU although there is a GPU. {reason}", RuntimeWarning, stacklevel=4)
    return _get_host_backend("cpu"), reason


def resolve_backend_name(name: str | None) -> str:
    """`name`, or if that is None, the one in GPUCLUST_BACKEND, or else "auto"."""
    source = "backend"
    if name is None:
        name, source = os.getenv("GPUCLUST_BACKEND") or "auto", "GPUCLUST_BACKEND"
    if name not in BACKEND_NAMES:
        raise ValueError(f"{source} must be one of {', '.join(BACKEND_NAMES)}; got {name!r}.")
    return name


def choose_backend(name: str | None, cost: DispatchCost) -> Backend:
    """The backend that `resolve_backend_name` names, or for "auto", the fastest for `cost`."""
    if (name := resolve_backend_name(name)) == "auto":
        backend, reason = _choose_automatically(cost)
        logger.info("Chose the %s backend: %s", backend.name, reason)
    else:
        backend = get_cuda_backend() if name == "cuda" else _get_host_backend(name)
    if cost.reference and backend.name == "cpu":
        _history.record_compilation(cost.reference.job_kind)
    return backend
