"""Decides whether a backend solves problems together, and selects the implementation."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._cluster.kmeans.batched.compiled import make_problems
from gpuclust._cluster.kmeans.batched.protocol import BatchSolver

# Products in one iteration of one problem. Beyond these, the bounds of a separate fit save more time than its
# launches or Python calls take.
MAX_GPU_PRODUCTS = 2**33
MAX_CPU_PRODUCTS = 2**24


def should_solve_together(backend: Backend, n_rows: int, n_features: int, n_clusters: int) -> bool:
    max_products = MAX_GPU_PRODUCTS if backend.name == "cuda" else MAX_CPU_PRODUCTS
    return isinstance(backend, CompiledBackend) and n_rows * n_features * n_clusters <= max_products


def make_batch_solver(
    backend: Backend, X: Rows, n_problems: int, metric: Metric, given_centers: Array | None
) -> BatchSolver:
    assert isinstance(backend, CompiledBackend)
    problems = make_problems(backend, X, n_problems, metric, given_centers)
    if backend.name == "cuda":
        from gpuclust._cluster.kmeans.batched.cuda import DeviceBatchSolver

        return DeviceBatchSolver(backend, problems, metric)
    from gpuclust._cluster.kmeans.batched.cpu import CpuBatchSolver

    return CpuBatchSolver(problems, metric)
