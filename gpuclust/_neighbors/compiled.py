"""Radius searches on the compiled backends: in a `SpatialIndex`, or in precomputed distances."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, PrecomputedDistances, Rows
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust._neighbors.protocol import NO_LABEL
from gpuclust_kernels.common.union_find import reduce_set_minimum
from gpuclust_kernels.neighbors import components, precomputed
from gpuclust_kernels.neighbors.bvh import BinaryBVH, make_compactness_kernel, merge_sums
from gpuclust_kernels.neighbors.node_tests import RadiusThresholds
from gpuclust_kernels.neighbors.radius import make_label_kernel, make_weight_kernel
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

MAX_DIMS_FOR_LONG_STAGES = 4  # linking is then so cheap that a stage covers several levels


def pad_array(backend: CompiledBackend, values: Array, length: int, fill: float, dtype: type) -> Array:
    padded = backend.xp.empty(length, dtype)
    padded[: len(values)], padded[len(values) :] = values, fill
    return padded


def compute_set_minima(backend: CompiledBackend, parent: Array, values: Array) -> Array:
    """Return, for each member of the union-find `parent`, the minimum of `values` over its set."""
    minima = values.copy()
    backend.for_each(reduce_set_minimum, len(values), 2, parent, values, minima)
    return backend.take(minima, parent[: len(values)])


def _find_min_labels(
    index: SpatialIndex, thresholds: RadiusThresholds, queries: BinaryBVH, query_mask: Array, labels: Array
) -> Array:
    backend, tree = index.backend, index.tree
    labels = pad_array(backend, labels, len(tree.order), NO_LABEL, np.int32)
    padded_mask = pad_array(backend, query_mask, len(queries.order), 0, np.int8)
    out = backend.xp.empty(len(queries.order), np.int32)
    args = queries, padded_mask, tree, thresholds, labels, index.compute_node_minima(labels)
    index.traverse_tree(make_label_kernel(index.node_tests), len(out) // LANES, *args, out)
    return out[: len(query_mask)]


class TreeNeighborhoods:
    def __init__(self, index: SpatialIndex) -> None:
        self._index, self._n_leaves = index, len(index.tree.order) // LANES
        self.order, self._thresholds = index.tree.order[: len(index.tree.X)], index.compute_thresholds()

    @mark_phase("count neighbors")
    def sum_neighbor_weights(self, weights: Array | None, early_exit_weight: float) -> Array:
        index, tree, thresholds = self._index, self._index.tree, self._thresholds
        backend, xp, n_nodes = index.backend, index.backend.xp, len(tree.sizes)
        is_compact, metric_ops = xp.zeros(n_nodes, np.int8), index.distance_filter.metric_ops
        if not metric_ops.is_ratio:  # a box gives no upper bound on a ratio
            kernel = make_compactness_kernel(metric_ops.accumulate, index.tile.dtype)
            backend.for_each(
                kernel, n_nodes - 1, tree.n_dims, tree, thresholds.inner, thresholds.p, is_compact
            )
        if weights is None:
            padded = node_weights = tree.sizes
            early_exit_weight = min(early_exit_weight, NO_LABEL)
        else:
            padded = pad_array(backend, weights, len(tree.order), 0, np.float64)
            node_weights = xp.zeros(n_nodes)
            node_weights[tree.first_leaf :][: self._n_leaves] = padded.reshape(-1, LANES).sum(axis=1)
            index.merge_nodes(merge_sums, tree.height, node_weights)
        out = xp.empty(len(tree.order), node_weights.dtype)
        args = tree, thresholds, is_compact, padded, node_weights, out.dtype.type(early_exit_weight), out
        index.traverse_tree(make_weight_kernel(index.node_tests, weights is not None), self._n_leaves, *args)
        return out[: len(self.order)]

    @mark_phase("link core rows")
    def find_components(self, is_core: Array) -> Array:
        index, tree, backend, n_leaves = self._index, self._index.tree, self._index.backend, self._n_leaves
        is_core = pad_array(backend, is_core, len(tree.order), 0, np.int8)
        parent = backend.xp.arange(len(tree.order), dtype=np.int32)
        node_components = backend.xp.full(len(tree.sizes), components.NO_CORE, np.int32)
        args = tree, self._thresholds, is_core, parent
        index.traverse_tree(components.make_leaf_link_kernel(index.node_tests), n_leaves, *args)
        link_kernel = components.make_tree_link_kernel(index.node_tests)
        stage_levels = index.traversal.LINK_STAGE_LEVELS if tree.n_dims <= MAX_DIMS_FOR_LONG_STAGES else 1
        for start in range(0, tree.height, stage_levels):
            stop = min(start + stage_levels, tree.height)
            backend.for_each_leaf(
                components.update_leaf_component, n_leaves, 30, is_core, parent, node_components
            )
            index.merge_nodes(components.merge_components, stop - 1, node_components)
            index.traverse_tree(link_kernel, n_leaves, *args, node_components, start, stop)
        return compute_set_minima(backend, parent, self.order)

    @mark_phase("label border rows")
    def find_min_neighbor_label(self, labels: Array, query_mask: Array) -> Array:
        return _find_min_labels(self._index, self._thresholds, self._index.tree, query_mask, labels)


def label_queries(index: SpatialIndex, queries: Rows, labels: Array) -> Array:
    xp, n_rows = index.backend.xp, len(queries)
    tree = index.build_query_tree(queries)
    query_mask, labels = xp.ones(n_rows, bool), labels[index.tree.order]
    min_labels = _find_min_labels(index, index.compute_thresholds(), tree, query_mask, labels)
    return index.backend.scatter_to_rows(tree.order, min_labels, np.int32)


class PrecomputedNeighborhoods:
    def __init__(self, backend: CompiledBackend, distances: PrecomputedDistances, eps: float) -> None:
        self._backend = backend
        self._graph = precomputed.DistanceGraph(distances.values, distances.starts, distances.columns, eps)
        self.order = backend.xp.arange(len(distances), dtype=np.int32)

    def _for_each_row(self, kernel: Callable[..., None], *args: Any) -> None:
        n_rows = len(self.order)
        self._backend.for_each(kernel, n_rows, 2 + len(self._graph.distances) / n_rows, self._graph, *args)

    @mark_phase("count neighbors")
    def sum_neighbor_weights(self, weights: Array | None, early_exit_weight: float) -> Array:
        out = self._backend.xp.empty(len(self.order))
        self._for_each_row(
            precomputed.sum_row_weights, self._backend.xp.ones(1) if weights is None else weights, out
        )
        return out

    @mark_phase("link core rows")
    def find_components(self, is_core: Array) -> Array:
        parent = self.order.copy()
        self._for_each_row(precomputed.link_row, is_core.astype(np.int8), parent)
        return compute_set_minima(self._backend, parent, self.order)

    @mark_phase("label border rows")
    def find_min_neighbor_label(self, labels: Array, query_mask: Array | None) -> Array:
        """If `query_mask` is None, the distances are from other rows to the labeled rows."""
        out = self._backend.xp.full(len(self.order), NO_LABEL, np.int32)
        self._for_each_row(precomputed.label_row, labels, query_mask is not None, out)
        return out
