"""Fast clustering with the same exact answer on a GPU and on a laptop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuclust._version import __version__ as __version__

if TYPE_CHECKING:
    from gpuclust._cluster.agnes.estimator import AGNES, AgglomerativeClustering
    from gpuclust._cluster.birch.estimator import BIRCH, Birch
    from gpuclust._cluster.clique.estimator import CLIQUE
    from gpuclust._cluster.clique.histogram import grid_histogram
    from gpuclust._cluster.dbscan.eps_selection import suggest_eps
    from gpuclust._cluster.dbscan.estimator import DBSCAN
    from gpuclust._cluster.diana.estimator import DIANA
    from gpuclust._cluster.hdbscan.estimator import HDBSCAN
    from gpuclust._cluster.kmeans.batched.api import batched_kmeans
    from gpuclust._cluster.kmeans.estimator import KMeans
    from gpuclust._cluster.kmeans.minibatch_estimator import MiniBatchKMeans
    from gpuclust._cluster.kmedoids.estimator import CLARANS, PAM
    from gpuclust._distances.api import pairwise_distances
    from gpuclust._distances.chunked import pairwise_distances_chunked
    from gpuclust._evaluation.description import describe_clusters
    from gpuclust._model_selection import choose_k
    from gpuclust._nearest_center.api import nearest_centers
    from gpuclust._neighbors.api import count_neighbors, k_distances, nearest_neighbors
    from gpuclust._serialization import load, save

__all__ = [
    "AGNES",
    "BIRCH",
    "CLARANS",
    "CLIQUE",
    "DBSCAN",
    "DIANA",
    "HDBSCAN",
    "PAM",
    "AgglomerativeClustering",
    "Birch",
    "KMeans",
    "MiniBatchKMeans",
    "batched_kmeans",
    "choose_k",
    "count_neighbors",
    "describe_clusters",
    "grid_histogram",
    "k_distances",
    "load",
    "nearest_centers",
    "nearest_neighbors",
    "pairwise_distances",
    "pairwise_distances_chunked",
    "save",
    "suggest_eps",
]

# Each name is imported on first use: scikit-learn and Numba take about a second to load.
_DEFINING_MODULES = {
    "AGNES": "gpuclust._cluster.agnes.estimator",
    "AgglomerativeClustering": "gpuclust._cluster.agnes.estimator",
    "BIRCH": "gpuclust._cluster.birch.estimator",
    "Birch": "gpuclust._cluster.birch.estimator",
    "CLARANS": "gpuclust._cluster.kmedoids.estimator",
    "CLIQUE": "gpuclust._cluster.clique.estimator",
    "DBSCAN": "gpuclust._cluster.dbscan.estimator",
    "DIANA": "gpuclust._cluster.diana.estimator",
    "HDBSCAN": "gpuclust._cluster.hdbscan.estimator",
    "KMeans": "gpuclust._cluster.kmeans.estimator",
    "MiniBatchKMeans": "gpuclust._cluster.kmeans.minibatch_estimator",
    "PAM": "gpuclust._cluster.kmedoids.estimator",
    "batched_kmeans": "gpuclust._cluster.kmeans.batched.api",
    "choose_k": "gpuclust._model_selection",
    "count_neighbors": "gpuclust._neighbors.api",
    "describe_clusters": "gpuclust._evaluation.description",
    "grid_histogram": "gpuclust._cluster.clique.histogram",
    "k_distances": "gpuclust._neighbors.api",
    "load": "gpuclust._serialization",
    "nearest_centers": "gpuclust._nearest_center.api",
    "nearest_neighbors": "gpuclust._neighbors.api",
    "pairwise_distances": "gpuclust._distances.api",
    "pairwise_distances_chunked": "gpuclust._distances.chunked",
    "save": "gpuclust._serialization",
    "suggest_eps": "gpuclust._cluster.dbscan.eps_selection",
}
_SUBMODULES = "metrics", "plot"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"gpuclust.{name}")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'gpuclust' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_DEFINING_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "metrics"})
