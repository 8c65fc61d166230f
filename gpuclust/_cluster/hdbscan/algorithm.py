"""The spanning tree of HDBSCAN: core distances, then a minimum spanning tree under mutual reachability.

Campello, Moulavi and Sander, "Density-based clustering based on hierarchical density estimates", 2013.
"""

from collections.abc import Callable

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.dispatch import make_agglomeration
from gpuclust._cluster.hdbscan.dispatch import find_graph_neighbors, make_reachability_graph
from gpuclust._cluster.hdbscan.neighborhoods import Density, NeighborhoodSearch, select_rows
from gpuclust._cluster.hdbscan.protocol import Edges
from gpuclust._neighbors.dispatch import find_kth_distances
from gpuclust._neighbors.precomputed import find_precomputed_kth

# Listed neighbors resolve most edges without a search. The limit keeps memory independent of `min_samples`.
MIN_LISTED_NEIGHBORS, LISTED_NEIGHBOR_LIMITS = 4, (32, 256)
N_LISTED_FOR_LARGE_NEIGHBORHOODS = 8


def count_max_listed(n_features: int) -> int:
    """Wide rows get longer lists, since a separate search for their core distances would double the time."""
    return min(max(n_features, LISTED_NEIGHBOR_LIMITS[0]), LISTED_NEIGHBOR_LIMITS[1])


def _count_listed_neighbors(neighborhood_size: int, X: Rows) -> int:
    is_large = neighborhood_size > count_max_listed(X.values.shape[1])
    k = N_LISTED_FOR_LARGE_NEIGHBORHOODS if is_large else max(neighborhood_size, MIN_LISTED_NEIGHBORS)
    return min(k, len(X))


def _concatenate_edges(backend: Backend, *parts: Edges) -> Edges:
    return Edges(*(backend.xp.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _span_distinct_rows(
    backend: Backend,
    X: Rows,
    weights: Array | None,
    core_distances: Array | None,
    density: Density,
    on_progress: Callable[[], None],
) -> tuple[Edges, Array]:
    """As `build_spanning_tree`, for distinct rows of positive weight. `core_distances` may be known."""
    xp, (metric, min_samples, alpha) = backend.xp, density
    if len(X) == 1:
        on_progress()
        return Edges(xp.empty(0, np.int32), xp.empty(0, np.int32), xp.empty(0)), xp.zeros(1)
    graph, search = make_reachability_graph(backend, X, metric), None
    if weights is not None and core_distances is None:
        search = NeighborhoodSearch(backend, graph.X, backend.take(weights, graph.order), density)
    k = _count_listed_neighbors(search.typical_size if search else min_samples, X)
    neighbors = find_graph_neighbors(backend, graph, metric, k)
    if core_distances is not None:
        core_distances = backend.take(core_distances, graph.order) * alpha
    elif search:
        core_distances = search.compute_core_distances(neighbors) * alpha
    else:
        core_distances = neighbors.distances[:, min_samples - 1] * alpha
    on_progress()
    edges, _ = graph.build_forest(core_distances, neighbors)
    return edges, backend.scatter_to_rows(graph.order, core_distances, np.float64)


def _span_rows(
    backend: Backend, X: Rows, weights: Array | None, density: Density, on_progress: Callable[[], None]
) -> tuple[Edges, Array]:
    """Equal rows count as one heavier row, since their ties would make the searches quadratic."""
    xp, (metric, min_samples, _), known_distances = backend.xp, density, None
    if weights is None and min_samples > count_max_listed(X.values.shape[1]):
        known_distances = find_kth_distances(backend, X, metric, min_samples)
    if X.is_sparse:  # its searches are quadratic with or without ties
        first_duplicates = xp.arange(len(X), dtype=np.int32)
    else:
        first_duplicates = make_agglomeration(backend, X, metric).find_first_duplicates()
    is_first = first_duplicates == xp.arange(len(X), dtype=np.int32)
    if weights is None and is_first.all():
        return _span_distinct_rows(backend, X, None, known_distances, density, on_progress)

    totals = xp.bincount(first_duplicates, weights, len(X)).astype(np.float64)
    members, unweighted, duplicates = (
        xp.flatnonzero(mask).astype(np.int32) for mask in (totals > 0, is_first & (totals == 0), ~is_first)
    )
    distinct, totals = select_rows(backend, X, members, metric), totals[members]
    known_distances = None if known_distances is None else known_distances[members]
    edges, member_distances = _span_distinct_rows(
        backend, distinct, totals, known_distances, density, on_progress
    )
    parts = [Edges(members[edges.firsts], members[edges.seconds], edges.lengths)]
    core_distances = xp.empty(len(X))
    core_distances[members] = member_distances
    if len(unweighted):
        targets, core_distances[unweighted] = NeighborhoodSearch(
            backend, distinct, totals, density
        ).find_attachments(select_rows(backend, X, unweighted, metric), member_distances)
        parts.append(Edges(members[targets], unweighted, core_distances[unweighted]))
    core_distances = backend.take(core_distances, first_duplicates)
    parts.append(Edges(first_duplicates[duplicates], duplicates, core_distances[duplicates]))
    return _concatenate_edges(backend, *parts), core_distances


def _span_precomputed(
    backend: Backend,
    X: PrecomputedDistances,
    weights: Array | None,
    density: Density,
    on_progress: Callable[[], None],
) -> tuple[Edges, Array]:
    """Trees that no finite edge connects are joined at infinity."""
    xp, parts = backend.xp, []
    if weights is None:
        core_distances = find_precomputed_kth(backend, X, density.min_samples) * density.alpha
    else:
        search = NeighborhoodSearch(backend, X, weights, density)
        core_distances = xp.where(weights > 0, search.compute_core_distances(None) * density.alpha, np.inf)
    on_progress()
    edges, roots = make_reachability_graph(backend, X, density.metric).build_forest(core_distances, None)
    if weights is not None and len(unweighted := xp.flatnonzero(weights == 0).astype(np.int32)):
        targets, lengths = (array[unweighted] for array in search.find_attachments(X, core_distances))
        roots = roots[weights[roots] > 0]
        parts.append(Edges(xp.where(lengths < np.inf, targets, roots[:1]), unweighted, lengths))
    parts.append(Edges(roots[:-1], roots[1:], xp.full(len(roots) - 1, np.inf)))
    return _concatenate_edges(backend, edges, *parts), core_distances


def build_spanning_tree(
    backend: Backend,
    X: Rows | PrecomputedDistances,
    weights: Array | None,
    density: Density,
    on_progress: Callable[[], None],
) -> tuple[Edges, Array]:
    """Return the edges and each row's core distance, both times alpha.

    Sums of `weights` must be exact. A row of weight 0 links no others: it is a leaf, attached as a new row
    would be, and its core distance is unspecified. `on_progress` is called once the core distances are known.
    """
    if isinstance(X, Rows):
        return _span_rows(backend, X, weights, density, on_progress)
    return _span_precomputed(backend, X, weights, density, on_progress)
