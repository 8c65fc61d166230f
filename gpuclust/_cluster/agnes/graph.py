"""Converts `connectivity` to the edges of a connected graph."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, PrecomputedDistances, Rows
from gpuclust._backends.host_memory import get_available_host_bytes
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._nearest_center.dispatch import make_center_search
from gpuclust._neighbors.dispatch import find_k_nearest
from gpuclust._utils.arrays import as_numeric_array, to_host
from gpuclust._utils.validation import check_memory

EDGE_BYTES = 96  # its ends, its two list entries, its lengths and its entries in a heap and a hash table
MAX_EDGES = 2**30 - 1  # half-edges are numbered in int32
MIN_ROWS_FOR_TREE = 2048  # a smaller component is scanned faster than the queries are sorted into a BVH


class Graph(NamedTuple):
    edges: np.ndarray  # (n_edges, 2) int32: the higher row and the lower one, in lexicographic order
    n_components: int  # before they were joined


def _to_coordinates(connectivity: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each nonzero entry."""
    if type(connectivity).__module__.startswith("cupyx."):
        connectivity = connectivity.get()
    if not scipy.sparse.issparse(connectivity):
        dense = to_host(as_numeric_array(connectivity, "connectivity"))
        connectivity = dense.astype(np.float32) if dense.dtype == np.float16 else dense
    matrix = scipy.sparse.coo_array(connectivity)
    if matrix.shape != (n_rows, n_rows):
        raise ValueError(
            f"connectivity must have shape {(n_rows, n_rows)}, for X's rows; got {matrix.shape}."
        )
    if not np.isfinite(matrix.data).all():
        raise ValueError("connectivity contains NaN or infinity. Mark a pair that is not adjacent with 0.")
    is_edge = (matrix.data != 0) & (matrix.row != matrix.col)
    return matrix.row[is_edge], matrix.col[is_edge]


def _to_sorted_edges(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    keys = np.sort(np.maximum(firsts, seconds).astype(np.int64) << 32 | np.minimum(firsts, seconds))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.column_stack([(keys >> 32).astype(np.int32), keys.astype(np.int32)])


def read_precomputed_pairs(xp: Any, X: PrecomputedDistances, firsts: Array, seconds: Array) -> Array:
    """Return the distances of distinct rows, from above the diagonal."""
    return X.values[X.starts[xp.minimum(firsts, seconds)] + xp.maximum(firsts, seconds)]


def _find_nearest_precomputed(
    backend: Backend, X: PrecomputedDistances, queries: Array, members: Array
) -> tuple[Array, Array]:
    xp = backend.xp
    nearest, distances = xp.zeros(len(queries), np.int64), xp.full(len(queries), np.inf)
    for index in range(len(members)):
        candidates = backend.cast(
            read_precomputed_pairs(xp, X, queries, members[index : index + 1]), np.float64
        )
        nearest[candidates < distances] = index
        distances = xp.minimum(distances, candidates)
    return nearest, distances


def _find_nearest_rows(
    backend: Backend, metric: Metric, queries: Array, members: Array
) -> tuple[Array, Array]:
    query_rows, member_rows = backend.make_rows(queries, metric), backend.make_rows(members, metric)
    if len(members) >= MIN_ROWS_FOR_TREE:
        nearest, distances = find_k_nearest(backend, query_rows, member_rows, metric, 1)
        return nearest[:, 0], distances[:, 0]
    nearest = make_center_search(backend, query_rows, member_rows, metric, repeated=False).assign(members)
    return nearest, compute_center_distances(backend, query_rows, members, nearest, metric, exact=True)


def _find_bridges(
    backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, components: np.ndarray
) -> np.ndarray:
    """Return the closest pair of rows of every two components, as (n_pairs, 2). Lower rows win ties."""
    order, sizes = components.argsort(kind="stable"), np.bincount(components)
    starts, bridges = np.append(0, sizes.cumsum()), []
    items = backend.to_device(order)
    items = backend.take(X.values, items) if isinstance(X, Rows) else items
    for component in range(len(sizes) - 1):
        start, stop = starts[component : component + 2].tolist()
        nearest, distances = map(
            backend.to_host,
            _find_nearest_rows(backend, metric, items[stop:], items[start:stop])
            if isinstance(X, Rows)
            else _find_nearest_precomputed(backend, X, items[stop:], items[start:stop]),
        )
        offsets = starts[component + 1 : -1] - stop
        minima = np.minimum.reduceat(distances, offsets).repeat(sizes[component + 1 :])
        tied = np.flatnonzero(distances == minima)
        queries = tied[tied.searchsorted(offsets)]
        bridges.append(np.column_stack([order[stop + queries], order[start + nearest[queries]]]))
    return np.concatenate(bridges)


def build_graph(backend: Backend, X: Rows | PrecomputedDistances, metric: Metric, connectivity: Any) -> Graph:
    """Two rows are adjacent if either of their entries is nonzero. Components are joined by an edge."""
    edges = _to_sorted_edges(*_to_coordinates(connectivity, len(X)))
    matrix = scipy.sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), (len(X), len(X)))
    n_components, components = connected_components(matrix, directed=False)
    n_edges = len(edges) + n_components * (n_components - 1) // 2
    check_memory(
        n_edges * EDGE_BYTES,
        min(get_available_host_bytes(), MAX_EDGES * EDGE_BYTES),
        f"connectivity, with {len(edges):,} edges and one for every two of its {n_components:,} components,",
        "Use a graph that is sparse and has few components.",
    )
    if n_components > 1:
        warnings.warn(
            f"connectivity has {n_components:,} connected components. Completing it to avoid stopping the "
            "tree early: every two components get an edge between their closest rows.",
            stacklevel=3,
        )
        edges = _to_sorted_edges(*np.concatenate([edges, _find_bridges(backend, X, metric, components)]).T)
    return Graph(edges, int(n_components))
