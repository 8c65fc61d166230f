"""Builds the BVH of a set of rows on the backend's device, and computes the error bounds of its scores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust._neighbors.ordering import (
    MIN_SAMPLE_FRACTION,
    compute_repeated_fraction,
    order_rows,
    sample_rows,
)
from gpuclust._neighbors.protocol import NO_LABEL
from gpuclust_kernels.common.gather import gather_value
from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.exact import MAX_POWER_SUM
from gpuclust_kernels.distances.leaf_tile import LeafTile
from gpuclust_kernels.neighbors.bvh import BinaryBVH, fill_leaf, find_leaf_minimum, merge_boxes, merge_minima
from gpuclust_kernels.neighbors.node_tests import RadiusThresholds, make_node_tests
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_FEATURES_FOR_FLOAT32 = (
    8  # with this many, the tile dominates and a float32 copy of float64 rows is faster
)
MAX_ERROR_FRACTION = 1e-4  # of the radius; a larger rounding error needs too many exact distances
MAX_ERROR_RATIO = 100  # without a radius: of the largest rounding error to the mean


def _merges_distinct_rows(backend: CompiledBackend, X: Rows, points: Array) -> bool:
    """Whether rounding `X` to `points` makes many rows equal. A k-NN search would refine all their pairs."""
    rounded_fraction = compute_repeated_fraction(sample_rows(backend, points))
    return (
        rounded_fraction >= MIN_SAMPLE_FRACTION
        and rounded_fraction - compute_repeated_fraction(sample_rows(backend, X.values))
        >= MIN_SAMPLE_FRACTION
    )


class SpatialIndex:
    """A BVH over `X`, preprocessed so as to be comparable with `queries`. `eps` is None for a k-NN search."""

    def __init__(
        self, backend: CompiledBackend, X: Rows, queries: Rows, metric: Metric, eps: float | None
    ) -> None:
        self.backend, self._eps, self.traversal = backend, eps, backend.import_kernels("neighbors.traversal")
        prefers_float32 = X.values.shape[1] >= MIN_FEATURES_FOR_FLOAT32
        for purpose in ["rank_float32", "rank"] if prefers_float32 else ["rank"]:
            self.distance_filter = distance_filter = DistanceFilter(backend, X, queries, metric, purpose)
            points, abs_errors = distance_filter.preprocess_rows(X)
            self._abs_error = float(abs_errors.max()) if len(abs_errors) else 0.0
            if self._abs_error == 0 or distance_filter.input_dtype == np.float32:
                break
            if eps is None and _merges_distinct_rows(backend, X, points):
                continue
            if self._abs_error <= (
                MAX_ERROR_RATIO * float(abs_errors.mean())
                if eps is None
                else MAX_ERROR_FRACTION * self._convert_radius(eps)
            ):
                break
        self.tree, self.p = self.build_tree(X, points), distance_filter.p
        del points
        accumulate, dtype = distance_filter.metric_ops.accumulate, distance_filter.dtype.type
        tile_kernels = backend.import_kernels("distances.leaf_tile")
        self._set_tile(tile_kernels.make_leaf_tile(accumulate, dtype, self.tree.n_dims))

    def _set_tile(self, tile: LeafTile) -> None:
        metric_ops = self.distance_filter.metric_ops
        ops = self.traversal.make_tree_ops(metric_ops.accumulate, tile, self.tree.n_dims)
        self.tile, self.node_tests = tile, make_node_tests(metric_ops, tile.dtype, ops)

    def quantize_trees(self, queries: BinaryBVH, radius: float | None) -> BinaryBVH:
        """Switch to the target's quantized tile if it is accurate enough, and return `queries` to match."""
        trees = [self.tree] if queries is self.tree else [self.tree, queries]
        can_quantize = self.backend.name == "cpu" and self.distance_filter.metric_ops.is_euclidean
        if can_quantize and (
            quantization := self.backend.import_kernels("neighbors.quantize").quantize_tree(trees, radius)
        ):
            trees, tile, p, error = quantization
            self.tree, self.p, self._abs_error = trees[0], np.float32(p), self._abs_error + error
            self._set_tile(tile)
        return trees[-1]

    def _convert_radius(self, eps: float) -> float:
        metric_ops, p = self.distance_filter.metric_ops, float(self.distance_filter.p)
        with np.errstate(over="ignore"):
            return float(metric_ops.to_approx_distance(np.float64(eps), p))

    def get_error_bound(self) -> ErrorBound:
        """A query's rounding error is about that of its neighbors, so the bound of `X` covers any query."""
        rel_factor, floor = self.distance_filter.get_error_bound()
        return ErrorBound(rel_factor, self.distance_filter.dtype.type(floor + self._abs_error))

    def _compute_distance_thresholds(self) -> tuple[float, float]:
        """Return the inner and outer `RadiusThresholds` as approximate distances."""
        assert self._eps is not None
        radius, (rel_factor, abs_error) = self._convert_radius(self._eps), map(float, self.get_error_bound())
        return (min(radius, MAX_POWER_SUM) - abs_error) / rel_factor, (radius + abs_error) * rel_factor

    def compute_thresholds(self) -> RadiusThresholds:
        assert self._eps is not None
        distance_filter, (inner, outer) = self.distance_filter, self._compute_distance_thresholds()
        if distance_filter.metric_ops.is_euclidean:
            inner, outer = inner * abs(inner), outer * outer
        if distance_filter.zero_is_exact and self._abs_error == 0:
            inner = max(inner, 0)
        with np.errstate(over="ignore"):
            return RadiusThresholds(
                self._eps, distance_filter.dtype.type(inner), distance_filter.dtype.type(outer), self.p
            )

    def build_tree(self, rows: Rows, points: Array) -> BinaryBVH:
        backend, xp, (n_rows, n_dims) = self.backend, self.backend.xp, points.shape
        n_leaves = -(-n_rows // LANES)
        height = (n_leaves - 1).bit_length()
        max_abs = 1.0 if self.distance_filter.metric.is_angular else rows.max_abs
        order, points, moved_rows = order_rows(backend, points, max_abs)
        boxes, sizes = xp.empty((2 << height) * 2 * n_dims, points.dtype), xp.empty(2 << height, np.int32)
        panels = backend.empty_aligned(n_leaves * n_dims * LANES, points.dtype)
        tree = BinaryBVH(
            rows.values, order, panels, panels, boxes, sizes, n_dims, n_dims, 1 << height, height
        )
        with mark_phase("fit boxes"):
            backend.for_each_leaf(fill_leaf, tree.first_leaf, LANES * n_dims, tree, points)
            if moved_rows is not None:
                backend.for_each(gather_value, len(order), 1, moved_rows, order, order)
            self.traversal.for_each_node(
                merge_boxes, tree.first_leaf, height, 2 * n_dims, boxes, sizes, n_dims
            )
        return tree

    def build_query_tree(self, queries: Rows) -> BinaryBVH:
        return self.build_tree(queries, self.distance_filter.preprocess_rows(queries)[0])

    def traverse_tree(self, kernel: Callable[..., None], n_leaves: int, *args: Any) -> None:
        """Run ``kernel(leaf, *args)`` for each of `n_leaves` leaves of queries."""
        self.backend.for_each_leaf(kernel, n_leaves, 100 * self.tree.n_dims, *args)

    def merge_nodes(self, kernel: Callable[..., None], n_levels: int, node_values: Array) -> Array:
        """Fill `n_levels` levels of `node_values` above the leaves, and return that array."""
        self.traversal.for_each_node(kernel, self.tree.first_leaf, n_levels, 2, node_values)
        return node_values

    def compute_node_minima(self, values: Array) -> Array:
        """Return each node's minimum of the int32 `values`, which are indexed by position, or NO_LABEL."""
        minima = self.backend.xp.full(len(self.tree.sizes), NO_LABEL, np.int32)
        self.backend.for_each_leaf(find_leaf_minimum, len(values) // LANES, 5, values, minima)
        return self.merge_nodes(merge_minima, self.tree.height, minima)
