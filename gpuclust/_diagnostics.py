"""Checks whether the CUDA backend can run here, and whether it gives the reference's answers."""

import importlib.metadata
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import gpuclust
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import CudaUnavailableError, get_cuda_backend
from gpuclust._distances.filter import DistanceFilter

BASE_PACKAGES = ("numpy", "numba", "scipy", "scikit-learn")
CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy-cuda11x", "cupy")  # the last is conda's, or from source
COMPILER_PACKAGE = "numba-cuda-mlir"
MIN_CUDA_VERSION, MAX_CUDA_VERSION = 12, 13  # that have an extra
DRIVER_TIMEOUT_SECONDS = 20
N_SAMPLE_ROWS, N_SAMPLE_FEATURES = 4100, 16  # the minimum at which every primitive uses tensor cores


class CheckResult(NamedTuple):
    title: str
    text: str
    ok: bool = True


def _find_installed(*names: str) -> list[str]:
    return [
        f"{name} {package.version}"
        for name in names
        for package in importlib.metadata.distributions(name=name)
    ]


def _run_nvidia_smi() -> str | None:
    """Return nvidia-smi's output, even if it fails, or None if there is no driver."""
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    try:
        process = subprocess.run(
            [program], capture_output=True, text=True, errors="replace", timeout=DRIVER_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return process.stdout + process.stderr


def _check_driver() -> tuple[CheckResult, int | None]:
    """Also returns the major CUDA version to install packages for, if there is one."""
    if (output := _run_nvidia_smi()) is None:
        return CheckResult("Driver", "none found (no nvidia-smi)"), None
    cuda = re.search(r"CUDA (?:UMD )?Version: *((\d+)\.\d+)", output)
    if cuda is None:
        reason = output.strip().partition("\n")[0]
        return CheckResult("Driver", f"nvidia-smi failed: {reason} Reinstall the NVIDIA driver.", False), None
    driver = re.search(r"(?:Driver|KMD) Version: *(\S+)", output)
    text = f"{driver[1] if driver else 'installed'}, for CUDA up to {cuda[1]}"
    if int(cuda[2]) < MIN_CUDA_VERSION:
        return CheckResult(
            "Driver", f"{text}. Update it to one for CUDA {MIN_CUDA_VERSION} or newer.", False
        ), None
    return CheckResult("Driver", text), min(int(cuda[2]), MAX_CUDA_VERSION)


def _check_cuda_packages(cuda: int | None) -> CheckResult:
    builds, compiler = sorted(set(_find_installed(*CUPY_BUILDS))), _find_installed(COMPILER_PACKAGE)[:1]
    text, names = ", ".join(builds + compiler) or "none", [build.split()[0] for build in builds]
    if cuda is None:
        return CheckResult("CUDA packages", text)
    install = f"pip install '.[cuda{cuda}]' (in your clone of gpuclust)"
    if len(builds) > 1 or any(
        name not in ("cupy", f"cupy-cuda{MIN_CUDA_VERSION}x", f"cupy-cuda{cuda}x") for name in names
    ):
        hint = (
            f"CuPy needs one build that matches the driver. Run: pip uninstall {' '.join(names)} && {install}"
        )
        return CheckResult("CUDA packages", f"{text}. {hint}", False)
    if not (builds and compiler):
        return CheckResult("CUDA packages", f"{text}. Run: {install}", False)
    return CheckResult("CUDA packages", text)


def _describe_device(backend: Any) -> CheckResult:
    device = backend.xp.cuda.Device()
    properties = backend.xp.cuda.runtime.getDeviceProperties(device.id)
    memory = f"{backend.get_free_bytes() / 2**30:.1f} of {properties['totalGlobalMem'] / 2**30:.1f} GiB free"
    capability = f"compute capability {int(device.compute_capability) / 10}"
    return CheckResult("GPU", f"{properties['name'].decode()} (device {device.id}), {capability}, {memory}")


def _make_sample() -> np.ndarray:
    rng = np.random.default_rng(0)
    return (
        3 * rng.normal(size=(8, N_SAMPLE_FEATURES))[rng.integers(8, size=N_SAMPLE_ROWS)]
        + rng.normal(size=(N_SAMPLE_ROWS, N_SAMPLE_FEATURES))
    ).astype("f4")


def _fit_centers(X: np.ndarray, backend: str) -> np.ndarray:
    return gpuclust.KMeans(5, max_iter=2, random_state=0, backend=backend).fit(X[:500]).cluster_centers_


# A function of the rows and a backend's name, and its relative tolerance.
PRIMITIVES: dict[str, tuple[Callable[[np.ndarray, str], Any], float]] = {
    "pairwise_distances": (lambda X, name: gpuclust.pairwise_distances(X[:150], X[-70:], backend=name), 1e-5),
    "nearest_centers": (lambda X, name: gpuclust.nearest_centers(X[:500], X[-200:], backend=name)[0], 0),
    "count_neighbors": (lambda X, name: gpuclust.count_neighbors(X, 4.0, backend=name), 0),
    "k_distances": (lambda X, name: gpuclust.k_distances(X[:300], 5, backend=name), 0),
    "grid_histogram": (lambda X, name: gpuclust.grid_histogram(X[:, :3], 7, backend=name)[1], 0),
    "KMeans": (_fit_centers, 0),
}


def _check_parity(name: str) -> tuple[str, bool]:
    (compute, tolerance), X = PRIMITIVES[name], _make_sample()
    actual, expected = compute(X, "cuda"), compute(X, "reference")
    if actual.shape == expected.shape and np.allclose(actual, expected, rtol=tolerance, atol=0):
        return "agrees with the reference", True
    return "differs from the reference. Use backend='cpu', and report this output.", False


def _check_tensor_cores(backend: Any) -> tuple[str, bool]:
    """NVIDIA does not document how tensor cores round, so test the error bound on worst-case sums."""
    from gpuclust._distances import cuda_float16

    if int(backend.xp.cuda.Device().compute_capability) < cuda_float16.MIN_MMA_COMPUTE_CAPABILITY:
        return f"not used: they need compute capability {cuda_float16.MIN_MMA_COMPUTE_CAPABILITY / 10}", True
    error_fraction = max(
        cuda_float16.measure_error_bound_usage(_make_distance_filter(backend, X))
        for X in (cuda_float16.make_worst_case_rows(512), _make_sample()[:128])
    )
    if error_fraction <= 1:
        return f"errors reach {error_fraction:.0%} of their bound", True
    return "errors exceed their bound. Use backend='cpu', and report this output.", False


def _make_distance_filter(backend: Any, X: np.ndarray) -> DistanceFilter:
    rows = backend.make_rows(backend.to_device(X), metric := Metric("euclidean"))
    return DistanceFilter(backend, rows, rows, metric, "rank")


def _run_check(title: str, check: Callable[[Any], tuple[str, bool]], subject: Any) -> CheckResult:
    try:
        return CheckResult(title, *check(subject))
    except (
        Exception
    ) as error:  # a broken installation can fail in any way, and the other checks must still run
        first_line = str(error).strip().partition("\n")[0]
        return CheckResult(title, f"failed with {type(error).__name__}: {first_line}", False)


def run_diagnostics() -> Iterator[CheckResult]:
    """Yield the result of each check as it completes. A machine without an NVIDIA driver passes.

    Examples
    --------
    >>> next(run_diagnostics()).title
    'Packages'
    """
    versions = [f"gpuclust {gpuclust.__version__}", f"Python {platform.python_version()}"]
    yield CheckResult("Packages", ", ".join(versions + list(dict.fromkeys(_find_installed(*BASE_PACKAGES)))))
    driver, cuda = _check_driver()
    yield driver
    yield _check_cuda_packages(cuda)
    try:
        backend = get_cuda_backend()
    except CudaUnavailableError as error:
        has_no_gpu = driver.ok and cuda is None
        yield CheckResult("GPU", "none, so jobs run on the CPU" if has_no_gpu else str(error), has_no_gpu)
        return
    yield _describe_device(backend)
    yield _run_check("Tensor cores", _check_tensor_cores, backend)
    for name in PRIMITIVES:
        yield _run_check(name, _check_parity, name)
