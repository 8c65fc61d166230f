"""Nearest-cluster search on tensor cores, for Boruvka's algorithm and the centroid linkages."""

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._distances import cuda_float16
from gpuclust._distances.cuda_mma_tiles import choose_tile
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.agnes import cuda_mma_search
from gpuclust_kernels.agnes.centroid_linkage import CentroidState
from gpuclust_kernels.agnes.common import SLACK
from gpuclust_kernels.agnes.search import SearchPolicy, SearchState
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE
from gpuclust_kernels.distances.cuda_mma_tiles import MMA_TILE

TENSOR_ROWS = range(2**12, cuda_mma_search.MAX_POSITIONS)  # fewer rows are fast either way
TENSOR_ROW_BYTES = 128  # a shortlist, and the state of each query and target
MIN_FEATURES_FOR_TENSOR_CORES = 12  # with fewer, a traversal of every leaf is as fast
MIN_FEATURES_FOR_HOPPER_TILE = 128  # with fewer, computing the keys takes longer than the products
MAX_UNRESOLVED_FRACTION = 0.5  # of a search's queries; above this, float16 is too coarse for these rows


class TensorCoreSearch:
    # An estimate of its cost per leaf relative to a traversal, which loads each leaf for a single query.
    min_leaf_fraction = 0.04

    def __init__(self, distance_filter: DistanceFilter, policy: SearchPolicy) -> None:
        self._xp = distance_filter.backend.xp
        self._policy = policy
        self._packer = cuda_float16.Float16Packer(distance_filter)
        n_features = distance_filter.X.values.shape[1]
        self._tile = (
            choose_tile(self._xp, n_features) if n_features >= MIN_FEATURES_FOR_HOPPER_TILE else MMA_TILE
        )
        self.is_effective = True

    def _make_key_terms(self, state: SearchState, n_rows: int) -> cuda_mma_search.KeyTerms:
        no_floors = self._xp.empty(0, np.float32)
        if not isinstance(state, CentroidState):
            halves, floors = self._xp.full(n_rows, 0.5, np.float32), getattr(state, "core_keys", no_floors)
            return cuda_mma_search.KeyTerms(state.components.roots, halves, np.float32(0), floors[:n_rows])
        error_factor = np.float32((1 + SLACK) * state.bvh.rel_factor**2)
        return cuda_mma_search.KeyTerms(
            self._xp.arange(n_rows, dtype=np.int32), state.inverse_weights[:n_rows], error_factor, no_floors
        )

    def search_nearest(self, state: SearchState, queries: Array) -> Array:
        """Return the queries that need float32. Centroids move, so each search packs them again."""
        points = state.bvh.rows.reshape(-1, state.bvh.n_dims)
        keys = self._make_key_terms(state, len(points))
        rows = self._packer.pack(points, with_tiles=self._tile.pipeline is not None)
        unresolved = cuda_mma_search.search_nearest(
            self._tile, self._policy, state, keys, self._packer.error_model, rows, queries
        )
        # Under mutual reachability, rounds of a few queries precede the large ones.
        n_counted = max(len(queries), MMA_TILE_SIZE if len(keys.floors) else 0)
        self.is_effective = len(unresolved) <= MAX_UNRESOLVED_FRACTION * n_counted
        return unresolved


def make_tile_search(distance_filter: DistanceFilter, policy: SearchPolicy) -> TensorCoreSearch | None:
    n_rows, n_features = distance_filter.X.values.shape
    if n_features < MIN_FEATURES_FOR_TENSOR_CORES or n_rows not in TENSOR_ROWS:
        return None
    image_bytes = 2 * n_features if n_features >= MIN_FEATURES_FOR_HOPPER_TILE else 0  # the tile's own copy
    if not cuda_float16.can_use_tensor_cores(distance_filter, TENSOR_ROW_BYTES + image_bytes):
        return None
    return TensorCoreSearch(distance_filter, policy)
