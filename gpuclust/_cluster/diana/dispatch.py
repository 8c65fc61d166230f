"""Selects the implementation of DIANA for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._cluster.diana.compiled import CompiledDivisiveSolver
from gpuclust._cluster.diana.protocol import DivisiveSolver
from gpuclust._cluster.diana.reference import ReferenceDivisiveSolver
from gpuclust._distances.zero_rows import embed_zero_rows


def make_divisive_solver(backend: Backend, X: Rows | PrecomputedDistances, metric: Metric) -> DivisiveSolver:
    if not isinstance(backend, CompiledBackend):
        return ReferenceDivisiveSolver(X, metric)
    backend.import_kernels("diana.split")  # implements the portable kernels' stubs
    return CompiledDivisiveSolver(backend, embed_zero_rows(X, X)[0], metric)
