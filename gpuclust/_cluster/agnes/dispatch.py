"""Selects the implementation of AGNES for a backend."""

from functools import cache

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes import reference
from gpuclust._cluster.agnes.compiled import CompiledAgglomeration
from gpuclust._cluster.agnes.protocol import Agglomeration
from gpuclust._distances.zero_rows import embed_zero_rows
from gpuclust_kernels.runtime.profiling import mark_phase


@cache
def _import_agglomeration(backend_name: str) -> type[CompiledAgglomeration]:
    if backend_name == "cuda":
        return CompiledAgglomeration
    from gpuclust._cluster.agnes.cpu import CpuAgglomeration

    return CpuAgglomeration


def make_agglomeration(backend: Backend, X: Rows | PrecomputedDistances, metric: Metric) -> Agglomeration:
    if not isinstance(backend, CompiledBackend):
        return reference.ReferenceAgglomeration(backend, X, metric)
    backend.import_kernels("agnes.linkage")  # implements the portable kernels' stubs
    return _import_agglomeration(backend.name)(backend, embed_zero_rows(X, X)[0], metric)


@mark_phase("linkage matrix")
def build_linkage_matrix(backend: Backend, firsts: Array, seconds: Array, heights: Array) -> Array:
    """The linkage matrix, in SciPy's format, of sorted merges, each given by one row of either cluster."""
    if not isinstance(backend, CompiledBackend):
        return reference.build_linkage_matrix(firsts, seconds, heights)
    return backend.import_kernels("agnes.linkage").build_linkage_matrix(firsts, seconds, heights)
