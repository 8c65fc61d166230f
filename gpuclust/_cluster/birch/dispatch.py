"""Selects the implementation of the CF tree for a backend."""

from gpuclust._backends.base import Backend
from gpuclust._cluster.birch.protocol import CFTreeFactory
from gpuclust._cluster.birch.reference import ReferenceCFTree


def select_tree_class(backend: Backend) -> CFTreeFactory:
    """Insertion is sequential, so the CUDA backend uses the CPU kernels too."""
    if backend.name == "reference":
        return ReferenceCFTree
    from gpuclust._cluster.birch.compiled import CompiledCFTree

    return CompiledCFTree
