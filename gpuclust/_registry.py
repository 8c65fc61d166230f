"""One record per algorithm. The records name modules without importing them, so `--help` stays fast."""

from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple


def import_public_class(class_name: str) -> Any:
    return getattr(import_module("gpuclust"), class_name)


class Algorithm(NamedTuple):
    name: str  # its subcommand
    class_name: str  # its estimator, a public name of `gpuclust`
    package: str  # its directory in `gpuclust/_cluster`
    aliases: tuple[str, ...] = ()  # other public classes that share the estimator's saved format
    dask_alternative: str | None = None  # the subcommand to suggest, if this algorithm has no Dask support
    is_scale_invariant: bool = False  # whether scaling a column leaves the labels unchanged

    def import_module(self, module_name: str) -> ModuleType:
        """Import a module of the algorithm's package, such as "serialization"."""
        return import_module(f"gpuclust._cluster.{self.package}.{module_name}")

    def import_estimator(self) -> Any:
        return import_public_class(self.class_name)


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("kmeans", "KMeans", "kmeans", aliases=("MiniBatchKMeans",)),
        Algorithm("pam", "PAM", "kmedoids", dask_alternative="clarans"),
        Algorithm("clarans", "CLARANS", "kmedoids"),
        Algorithm("agnes", "AGNES", "agnes", aliases=("AgglomerativeClustering",), dask_alternative="birch"),
        Algorithm("diana", "DIANA", "diana", dask_alternative="birch"),
        Algorithm("birch", "BIRCH", "birch", aliases=("Birch",)),
        Algorithm("dbscan", "DBSCAN", "dbscan"),
        Algorithm("hdbscan", "HDBSCAN", "hdbscan", dask_alternative="dbscan"),
        Algorithm("clique", "CLIQUE", "clique", is_scale_invariant=True),
    )
}
ALGORITHMS_BY_CLASS_NAME = {
    class_name: algorithm
    for algorithm in ALGORITHMS.values()
    for class_name in (algorithm.class_name, *algorithm.aliases)
}
