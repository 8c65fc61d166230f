"""Selects the implementation of grid counting for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust._cluster.clique.protocol import Grid
from gpuclust._cluster.clique.reference import ReferenceGrid


def make_grid(backend: Backend, values: Array) -> Grid:
    if not isinstance(backend, CompiledBackend):
        return ReferenceGrid(values)
    backend.import_kernels("clique.cells")  # implements the portable kernels' stubs
    if backend.name == "cuda":
        from gpuclust._cluster.clique.cuda import CudaGrid

        return CudaGrid(backend, values)
    from gpuclust._cluster.clique.compiled import CompiledGrid

    return CompiledGrid(backend, values)
