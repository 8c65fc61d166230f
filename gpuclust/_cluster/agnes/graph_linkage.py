"""Linkage along the edges of a graph on the compiled backends. The CPU makes the sequential merges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.graph import read_precomputed_pairs
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, Merges, ReportProgress
from gpuclust._distances.compiled import estimate_exact_distance_ns
from gpuclust_kernels.agnes import cpu_connectivity as kernels
from gpuclust_kernels.agnes.clusters import LINKAGE_CODES
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.agnes.edges import make_edge_length_kernel
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.profiling import mark_phase

MERGE_BATCH_SIZE = 2**10  # between progress reports and checks for Ctrl-C


def _allocate_heap(capacity: int) -> kernels.Heap:
    return kernels.Heap(np.empty(capacity), np.empty(capacity, np.int32), np.zeros(1, np.int64))


def _link_edges(edges: np.ndarray, n_clusters: int) -> kernels.Adjacency:
    graph = kernels.Adjacency(
        np.full(n_clusters, NONE, np.int32), np.empty(edges.size, np.int32), edges.flatten()
    )
    kernels.link_half_edges(graph)
    return graph


def _measure_edges(
    backend: CompiledBackend, X: Rows | PrecomputedDistances, metric: Metric, host_edges: np.ndarray
) -> np.ndarray:
    edges = backend.to_device(host_edges)
    if isinstance(X, PrecomputedDistances):
        lengths = read_precomputed_pairs(backend.xp, X, edges[:, 0], edges[:, 1])
        return backend.to_host(lengths).astype(np.float64)
    item, lengths = (
        make_edge_length_kernel(METRIC_OPS[metric.name].exact_distance),
        backend.xp.empty(len(edges)),
    )
    item_ns = estimate_exact_distance_ns(metric, X.values.shape[1])
    backend.for_each(item, len(edges), item_ns, X.values, edges, metric.p, lengths)
    return backend.to_host(lengths)


def _make_edge_state(
    edges: np.ndarray, lengths: np.ndarray, weights: np.ndarray, linkage: int
) -> kernels.EdgeState:
    order, n_edges = lengths.argsort(kind="stable"), len(edges)
    lengths = lengths.take(order)
    state = kernels.EdgeState(
        _link_edges(edges.take(order, axis=0), len(weights)),
        lengths,
        lengths.copy(),
        np.zeros(1, np.int64),
        _allocate_heap(n_edges),
        np.full(1 << n_edges.bit_length(), NONE, np.int32),
        np.empty(n_edges, np.int32),
        np.bincount(edges.ravel()),
        weights,
        linkage,
    )
    kernels.index_edges(state)
    return state


def _make_centroid_state(
    edges: np.ndarray, X: np.ndarray, weights: np.ndarray, linkage: int
) -> kernels.CentroidState:
    n_nodes = 2 * len(X) - 1
    state = kernels.CentroidState(
        _link_edges(edges, n_nodes),
        np.empty(edges.size),
        _allocate_heap(n_nodes),
        np.empty(n_nodes, np.int32),
        np.arange(n_nodes, dtype=np.int32),
        np.full(n_nodes, NONE, np.int32),
        np.arange(n_nodes, dtype=np.int32),
        X,
        np.zeros(X.shape),
        weights,
        linkage,
    )
    threads.run_parallel(kernels.measure_edges, len(edges), 5 + X.shape[1], state)
    kernels.queue_rows(state)
    return state


@mark_phase("AGNES merge along edges")
def merge_along_edges(
    backend: CompiledBackend,
    X: Rows | PrecomputedDistances,
    metric: Metric,
    linkage: str,
    weights: np.ndarray,
    edges: np.ndarray,
    on_progress: ReportProgress,
) -> Merges:
    """See `Agglomeration.merge_along_edges`."""
    n_merges, code, weights = len(X) - 1, LINKAGE_CODES.get(linkage, kernels.SINGLE), weights.copy()
    state: Any
    merge: Callable[..., None]
    if linkage in CENTROID_LINKAGES:
        state, merge = (
            _make_centroid_state(edges, backend.to_host(X.values), weights, code),
            kernels.merge_by_centroids,
        )
    else:
        lengths = _measure_edges(backend, X, metric, edges)
        state, merge = _make_edge_state(edges, lengths, weights, code), kernels.merge_by_edges
    log = kernels.MergeLog(np.empty(n_merges, np.int32), np.empty(n_merges, np.int32), np.empty(n_merges))
    for start in range(0, n_merges, MERGE_BATCH_SIZE):
        merge(start, stop := min(start + MERGE_BATCH_SIZE, n_merges), state, log)
        on_progress(len(X) - stop)
    firsts, seconds, distances = map(backend.to_device, log)
    return Merges(firsts, seconds, distances, backend.xp.arange(n_merges))
