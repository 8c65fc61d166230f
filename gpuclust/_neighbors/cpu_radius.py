"""Radius searches among high-dimensional rows on the CPU, which quantize the rows and cache their pairs."""

from typing import cast

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.neighbors import cpu_pair_cache
from gpuclust_kernels.neighbors.bvh import BinaryBVH
from gpuclust_kernels.neighbors.node_tests import RadiusThresholds
from gpuclust_kernels.runtime.lanes import LANES

# Limits on the cache: in bytes, as a multiple of the size of the rows, and as a fraction of the free memory.
MAX_CACHE_BYTES, MAX_CACHE_RATIO, MAX_CACHE_FRACTION = 2**27, 8, 1 / 8


class HighDimIndex(SpatialIndex):
    """It serves one tree of queries: its own if `queries` is `X`, or else that of `build_query_tree`."""

    def __init__(self, backend: CompiledBackend, X: Rows, queries: Rows, metric: Metric, eps: float) -> None:
        self._points: list[Array] = []  # of each tree, until the thresholds are set
        super().__init__(backend, X, queries, metric, eps)
        if queries is X:
            self._prepare_search(self.tree)

    def _set_tile(self, tile: LeafTile) -> None:
        super()._set_tile(tile)
        find_neighbors = cpu_pair_cache.make_cached_search(self.distance_filter.metric_ops, tile)
        self.node_tests = self.node_tests._replace(find_neighbors=find_neighbors)

    def build_tree(self, rows: Rows, points: Array) -> BinaryBVH:
        self._points.append(points)
        return super().build_tree(rows, points)

    def build_query_tree(self, queries: Rows) -> BinaryBVH:
        return self._prepare_search(super().build_query_tree(queries))

    def _prepare_search(self, queries: BinaryBVH) -> BinaryBVH:
        float_tile, (_, inner, outer, _) = self.tile, super().compute_thresholds()
        queries = self.quantize_trees(queries, self._compute_distance_thresholds()[1])
        points = [np.empty((0, 0), each.dtype) if self.tile is float_tile else each for each in self._points]
        self._points.clear()
        n_leaves, free_bytes = len(queries.order) // LANES, self.backend.get_free_bytes()
        max_bytes = min(
            MAX_CACHE_BYTES, MAX_CACHE_RATIO * queries.points.nbytes, MAX_CACHE_FRACTION * free_bytes
        )
        self._thresholds = cpu_pair_cache.attach_pair_cache(
            super().compute_thresholds(),
            cpu_pair_cache.FloatPoints(points[-1], points[0], inner, outer),
            n_leaves,
            keeps_pairs=queries is self.tree and n_leaves**2 * cpu_pair_cache.ENTRY_BYTES <= max_bytes,
        )
        return queries

    def compute_thresholds(self) -> RadiusThresholds:
        return cast(RadiusThresholds, self._thresholds)  # kernels read its fields by name
