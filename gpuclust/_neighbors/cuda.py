"""Radius searches on tensor cores, for high-dimensional rows whose boxes prune few pairs."""

import math
from typing import Any

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._distances import cuda_float16
from gpuclust._distances.cuda_mma_tiles import choose_tile
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust._neighbors.compiled import TreeNeighborhoods, compute_set_minima, pad_array
from gpuclust._neighbors.protocol import NO_LABEL, Neighborhoods
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, PADDING_BIAS
from gpuclust_kernels.neighbors import components, cuda_mma_density, cuda_mma_radius
from gpuclust_kernels.neighbors.cuda_traversal import for_each_node
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

# Estimates. With fewer features, the BVH's pruning outweighs its slower tile. With fewer rows either search
# is fast, and with more, the box tests of all pairs of tiles would take seconds.
MIN_FEATURES_FOR_TENSOR_CORES, TENSOR_ROWS = 12, range(2**12, 2**24)
TENSOR_ROW_BYTES = 64  # the thresholds and each reduction's arrays, with their temporaries
# The relative spread of squared distances is about 1 / sqrt(n_dims). A row is ambiguous if its tolerance
# exceeds MAX_TOLERANCE_FRACTION of that; above MAX_AMBIGUOUS_FRACTION of such rows, the BVH is faster.
MAX_TOLERANCE_FRACTION, MAX_AMBIGUOUS_FRACTION = 0.5, 1 / 8
# The first stage's index distance between linked tiles, and its growth.
FIRST_STAGE_TILES, STAGE_GROWTH = 2, 16
TILE_LEVELS = (MMA_TILE_SIZE // LANES).bit_length() - 1  # from a leaf up to the node of a tile


def make_cuda_neighborhoods(index: SpatialIndex) -> Neighborhoods:
    distance_filter, (n_rows, n_features) = index.distance_filter, index.tree.X.shape
    if (
        n_features >= MIN_FEATURES_FOR_TENSOR_CORES
        and n_rows in TENSOR_ROWS
        and cuda_float16.can_use_tensor_cores(distance_filter, TENSOR_ROW_BYTES + 8 * n_features)
    ):
        neighborhoods = TileNeighborhoods(index)
        if neighborhoods.is_accurate:
            return neighborhoods
    return TreeNeighborhoods(index)


class TileNeighborhoods:
    """Requires more than MMA_TILE_SIZE rows."""

    def __init__(self, index: SpatialIndex) -> None:
        self._backend = index.backend
        distance_filter = index.distance_filter
        tree = index.tree
        thresholds = index.compute_thresholds()
        xp = self._backend.xp
        packer = cuda_float16.Float16Packer(distance_filter)
        points = distance_filter.preprocess_rows(distance_filter.X)[0]
        self.order = tree.order[: len(tree.X)]
        self._exact_distance = distance_filter.metric_ops.exact_distance
        self._tile, self._first_leaf = choose_tile(xp, tree.n_dims), tree.first_leaf
        self._rows = packer.pack(points, self.order, with_tiles=self._tile.pipeline is not None)
        self._first_tile = tree.first_leaf * LANES // MMA_TILE_SIZE
        self._n_tiles = len(self._rows.biases) // MMA_TILE_SIZE
        boxes = tree.boxes.reshape(-1, 2 * tree.n_dims)[self._first_tile : self._first_tile + self._n_tiles]
        tile_thresholds = xp.empty((len(self.order), 2), np.float32)
        cuda_mma_radius.write_thresholds(packer.error_model, self._rows, thresholds, tile_thresholds)
        self._operands = cuda_mma_radius.RadiusOperands(
            tree.X, points, self.order, xp.ascontiguousarray(boxes.T), tile_thresholds, thresholds
        )
        sq_radius = float(thresholds.outer) / float(packer.error_model.unit) ** 2
        max_tolerance = MAX_TOLERANCE_FRACTION / math.sqrt(tree.n_dims) * sq_radius / 2
        is_ambiguous = tile_thresholds[:, 1] - tile_thresholds[:, 0] > max_tolerance
        self.is_accurate = float(is_ambiguous.mean()) <= MAX_AMBIGUOUS_FRACTION

    def _pad_to_tiles(self, values: Array, fill: float, dtype: type) -> Array:
        return pad_array(self._backend, values, self._n_tiles * MMA_TILE_SIZE, fill, dtype)

    def _reduce_neighbors(
        self, reduction: cuda_mma_radius.NeighborReduction, state: Any, neighbor_mask: Array | None = None
    ) -> None:
        rows = self._rows
        if neighbor_mask is not None:
            biases = self._backend.xp.where(neighbor_mask, rows.biases, np.float32(PADDING_BIAS))
            rows = rows._replace(biases=biases)
        cuda_mma_radius.reduce_neighbors(
            self._tile, reduction, self._exact_distance, self._operands, rows, state
        )

    @mark_phase("count neighbors")
    def sum_neighbor_weights(self, weights: Array | None, early_exit_weight: float) -> Array:
        out = self._backend.xp.zeros(len(self.order), np.int32 if weights is None else np.float64)
        if weights is None:
            state = cuda_mma_density.WeightState(out, np.int32(min(early_exit_weight, NO_LABEL)), out)
            self._reduce_neighbors(cuda_mma_density.COUNT_NEIGHBORS, state)
        else:
            state = cuda_mma_density.WeightState(weights, float(early_exit_weight), out)
            self._reduce_neighbors(cuda_mma_density.SUM_WEIGHTS, state)
        return out

    @mark_phase("link core rows")
    def find_components(self, is_core: Array) -> Array:
        """Link nearby tiles first, so that later stages skip the pairs within one dense component."""
        backend, xp, n_leaves = self._backend, self._backend.xp, self._n_tiles * MMA_TILE_SIZE // LANES
        is_core = self._pad_to_tiles(is_core, 0, np.int8)
        parent = xp.arange(self._n_tiles * MMA_TILE_SIZE, dtype=np.int32)
        node_components = xp.full(2 * self._first_leaf, components.NO_CORE, np.int32)
        start, stop = 0, FIRST_STAGE_TILES
        while start < self._n_tiles:
            backend.for_each_leaf(
                components.update_leaf_component, n_leaves, 30, is_core, parent, node_components
            )
            for_each_node(components.merge_components, self._first_leaf, TILE_LEVELS, 2, node_components)
            tiles, leaves = node_components[self._first_tile :], node_components[self._first_leaf :]
            state = cuda_mma_density.LinkState(is_core, parent, tiles, leaves, start, stop)
            self._reduce_neighbors(cuda_mma_density.LINK_CORE_ROWS, state, is_core != 0)
            start, stop = stop, stop * STAGE_GROWTH
        return compute_set_minima(backend, parent, self.order)

    @mark_phase("label border rows")
    def find_min_neighbor_label(self, labels: Array, query_mask: Array) -> Array:
        labels = self._pad_to_tiles(labels, NO_LABEL, np.int32)
        out = self._backend.xp.full(len(query_mask), NO_LABEL, np.int32)
        state = cuda_mma_density.LabelState(
            query_mask.astype(np.int8), labels, labels.reshape(-1, MMA_TILE_SIZE).min(axis=1), out
        )
        self._reduce_neighbors(cuda_mma_density.FIND_MIN_LABELS, state, labels != NO_LABEL)
        return out
