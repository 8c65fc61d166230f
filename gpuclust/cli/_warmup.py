"""Fill the kernel cache by running a sample of each job, in parallel processes."""

import contextlib
import io
import warnings
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np

import gpuclust
from gpuclust._backends.dispatch import CudaUnavailableError, get_cuda_backend, resolve_backend_name
from gpuclust._benchmark.datasets import make_blobs
from gpuclust._registry import ALGORITHMS
from gpuclust.cli import _console
from gpuclust.cli._algorithms import make_estimators
from gpuclust.cli._options import parse_only_option
from gpuclust_kernels.runtime.cache import get_cache_directory, make_entry_name, read_entry, write_entry
from gpuclust_kernels.runtime.compile_time import compile_timer
from gpuclust_kernels.runtime.cpu.thread_count import get_thread_count

FUNCTIONS = "functions"  # the job of distance matrices, neighbor searches and criteria
DTYPES = "float64", "float32"
MINKOWSKI_P = 3.0  # orders other than 1, 2 and infinity share their kernels
MAX_PROCESSES = 8  # each takes a few hundred megabytes, and as much of the GPU's memory for CUDA
# (rows, columns, clusters). The backends choose other kernels for high-dimensional rows, and for more rows or
# centers in a nearest-center search. AGNES has kernels of its own for few rows.
SHAPES = (3000, 3, 8), (3000, 64, 8)
EXTRA_SHAPES = {
    "kmeans": ((100_000, 3, 8), (100_000, 3, 64), (30_000, 64, 8), (30_000, 64, 256)),
    "agnes": ((800, 8, 8), (800, 128, 8)),
}


class WarmupTask(NamedTuple):
    job_name: str
    dtype: str
    backend: str


def _make_rows(n_rows: int, n_features: int, metric: str, dtype: str) -> np.ndarray:
    if metric == "haversine":
        return np.radians(make_blobs(n_rows, 2), dtype=dtype)
    X = make_blobs(n_rows, n_features).astype(dtype)
    return gpuclust.pairwise_distances(X, backend="reference") if metric == "precomputed" else X


def _run_functions(X: np.ndarray, metric: str, p: float | None, backend: str) -> None:
    labels = np.arange(len(X)) % 8
    gpuclust.pairwise_distances(X, metric=metric, p=p, backend=backend)
    gpuclust.nearest_neighbors(X, 5, metric=metric, p=p, backend=backend)
    gpuclust.metrics.silhouette_score(X, labels, metric=metric, p=p, backend=backend)
    if metric == "euclidean":
        gpuclust.metrics.calinski_harabasz_score(X, labels, backend=backend)


def _run_task(task: WarmupTask, metric: str, p: float | None) -> str:
    """Return a line that reports the result."""
    title, start_seconds = f"{task.job_name}, {task.dtype}, {task.backend}", compile_timer.seconds
    # Standard error would get each process's notice about compilation.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        for n_rows, n_features, k in SHAPES + EXTRA_SHAPES.get(task.job_name, ()):
            make_rows = partial(_make_rows, n_rows, n_features, metric, task.dtype)
            if task.job_name == FUNCTIONS:
                _run_functions(make_rows(), metric, p, task.backend)
                continue
            model = make_estimators(task.job_name, k, "auto", 5, metric, p)[task.job_name]
            if isinstance(model, str):
                return f"{title}: {model}"
            model.set_params(backend=task.backend).fit(X := make_rows())
            if hasattr(model, "predict"):
                model.predict(X)
    seconds = compile_timer.seconds - start_seconds
    return f"{title}: " + (f"compiled in {seconds:.1f} s" if seconds else "already cached")


def _list_backends(name: str | None) -> list[str]:
    match resolve_backend_name(name):
        case "reference":
            raise ValueError("The reference backend has no kernels. Pass --backend cpu or --backend cuda.")
        case "auto":
            with contextlib.suppress(CudaUnavailableError):
                return ["cpu", get_cuda_backend().name]
        case "cuda":
            return [get_cuda_backend().name]
    return ["cpu"]


def _check_cache_is_writable() -> None:
    directory, name, payload = get_cache_directory(), make_entry_name("write test", "nbc"), np.random.bytes(8)
    write_entry(directory, name, payload)
    if read_entry(directory, name) != payload:
        raise ValueError(
            f"Cannot write to the kernel cache {directory}. Set NUMBA_CACHE_DIR to a directory of your own."
        )


def run_warmup(only: str | None, metric: str, backend: str | None) -> None:
    p = MINKOWSKI_P if metric == "minkowski" else None
    job_names, backends = parse_only_option(only, [*ALGORITHMS, FUNCTIONS]), _list_backends(backend)
    _check_cache_is_writable()
    # Neighboring tasks differ in dtype or backend, so that few processes compile the same kernel at once.
    tasks = [WarmupTask(name, dtype, target) for name in job_names for target in backends for dtype in DTYPES]
    n_processes = min(get_thread_count(), MAX_PROCESSES, len(tasks))
    run_tasks = joblib.Parallel(n_processes, return_as="generator_unordered", batch_size=1)
    with _console.translate_errors():
        for line in run_tasks(joblib.delayed(_run_task)(task, metric, p) for task in tasks):
            print(line, flush=True)
    print(f"The kernels are in {get_cache_directory()}.")
