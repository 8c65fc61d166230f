"""The k nearest neighbors on CUDA: on tensor cores in high dimensions, unless a BVH prunes most pairs."""

import math
from itertools import pairwise

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances import cuda_float16
from gpuclust._distances.cuda_mma_tiles import choose_tile
from gpuclust._distances.filter import DistanceFilter
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust._neighbors.cuda import MIN_FEATURES_FOR_TENSOR_CORES
from gpuclust._neighbors.knn import allocate_heaps, find_nearest_in_tree
from gpuclust._neighbors.scan_knn import find_nearest_by_scan, make_shuffled_order, select_rows
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, get_packed_shape
from gpuclust_kernels.distances.cuda_mma_scan import COLUMNS_PER_THREAD, THREADS_PER_ROW
from gpuclust_kernels.neighbors import cuda_mma_knn
from gpuclust_kernels.neighbors.knn import Heaps
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_PAIRS_FOR_TENSOR_CORES = 2**22  # below this, the tile's extra launches cost more than it saves
RUNS_PER_NEIGHBOR, MIN_SEED_TILES = 2, 8  # what the first limits are computed from
STAGE_GROWTH = 3  # a stage records about (STAGE_GROWTH - 1) * k runs for each query
MIN_PAIRS_FOR_PILOT = 2**35  # from here on, building a tree to test it costs a small fraction of the search
# An estimate: a pair costs the tile what (columns + TILE_OVERHEAD_COLUMNS) / TILE_SPEEDUP columns cost the
# tree.
TILE_SPEEDUP, TILE_OVERHEAD_COLUMNS = 100, 64


class TileSearch:
    """Searches `distance_filter.X`, which must have at least RUNS_PER_NEIGHBOR * k runs in whole tiles."""

    pilot_leaf_count = 1024

    def __init__(self, distance_filter: DistanceFilter, k: int) -> None:
        self._distance_filter = distance_filter
        self._k = k
        self._packer = cuda_float16.Float16Packer(distance_filter)
        (n_rows, n_features), self._order = (
            distance_filter.X.values.shape,
            make_shuffled_order(distance_filter),
        )
        self._tile = choose_tile(distance_filter.backend.xp, n_features)
        with_tiles = self._tile.pipeline is not None
        self._rows = self._packer.pack(
            distance_filter.preprocess_rows(distance_filter.X)[0], self._order, with_tiles
        )
        n_tiles = math.ceil(n_rows / MMA_TILE_SIZE)
        n_seed_tiles = max(
            math.ceil(RUNS_PER_NEIGHBOR * k / THREADS_PER_ROW), min(MIN_SEED_TILES, n_rows // MMA_TILE_SIZE)
        )
        n_stages = max(1, round(math.log(n_tiles / n_seed_tiles, STAGE_GROWTH)))
        stops = [n_seed_tiles * STAGE_GROWTH**stage for stage in range(1, n_stages)]
        self._seed_tiles = range(n_seed_tiles)
        self._stages = [range(*ends) for ends in pairwise([0, *stops, n_tiles])]
        # Both allow for about twice the expected count, and for the larger variance at small k.
        self._run_capacity = min(n_tiles, (n_stages + 1) * k + 16)
        self._candidate_capacity = 4 * k + LANES

    def _count_batch_rows(self) -> int:
        n_features = self._distance_filter.X.values.shape[1]
        row_bytes = (
            THREADS_PER_ROW * self._run_capacity * cuda_mma_knn.RUN_BYTES
            + 12 * self._candidate_capacity
            + 20 * self._k
        )
        row_bytes += 4 * (n_features + get_packed_shape(1, n_features)[1])
        return (
            max(1, self._distance_filter.backend.get_chunk_bytes(0) // (row_bytes * MMA_TILE_SIZE))
            * MMA_TILE_SIZE
        )

    def _search_batch(self, queries: Rows) -> tuple[Heaps, Array]:
        distance_filter = self._distance_filter
        xp = self._distance_filter.backend.xp
        n_queries = len(queries)
        points, abs_errors = distance_filter.preprocess_rows(queries)
        operands = cuda_mma_knn.Operands(
            self._packer.error_model,
            self._packer.pack(points),
            self._rows,
            distance_filter.get_error_bound(),
            abs_errors,
        )
        shape = (self._run_capacity, THREADS_PER_ROW * n_queries)
        limits = xp.full(n_queries, -np.inf, np.float32)
        runs = cuda_mma_knn.Runs(
            xp.empty(shape, np.float32), xp.empty(shape, np.int64), xp.empty(shape[1], np.int32)
        )
        maxima = Heaps(xp.empty((n_queries, self._k), np.float32), xp.empty((0, self._k), np.int64))
        # The first pass only sets limits: without any, every row of a run would be a candidate.
        for stages in [self._seed_tiles], self._stages:
            runs.counts.fill(0)
            maxima.distances.fill(np.inf)
            for tiles in stages:
                cuda_mma_knn.run_stage(self._tile, operands, tiles, runs, maxima, limits)
        shape, heaps = (n_queries, self._candidate_capacity), allocate_heaps(xp, n_queries, self._k)
        candidates = cuda_mma_knn.Candidates(
            xp.empty(shape, np.int32), xp.empty(shape), xp.empty(n_queries, np.int32)
        )
        values = queries.values, distance_filter.X.values
        cuda_mma_knn.refine_runs(
            distance_filter.metric_ops.exact_distance, values, self._order, runs, limits, candidates, heaps
        )
        return heaps, candidates.counts == 0

    @mark_phase("find nearest neighbors on the tensor tile")
    def find_nearest(self, queries: Rows, has_indices: bool) -> tuple[Array, Array, Array]:
        xp, batch_size = self._distance_filter.backend.xp, self._count_batch_rows()
        indices = xp.empty((len(queries) if has_indices else 0, self._k), np.int64)
        distances = xp.empty((len(queries), self._k) if has_indices else len(queries))
        has_overflowed = xp.empty(len(queries), bool)
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            heaps, has_overflowed[batch] = self._search_batch(
                select_rows(self._distance_filter, queries, queries.values[batch])
            )
            distances[batch] = heaps.distances if has_indices else heaps.distances[:, -1]
            if has_indices:
                indices[batch] = heaps.indices
        return indices, distances, xp.flatnonzero(has_overflowed)


def find_nearest(
    backend: CompiledBackend, queries: Rows, X: Rows, metric: Metric, k: int, has_indices: bool
) -> tuple[Array, Array]:
    """See `dispatch.find_k_nearest`."""
    distance_filter, (n_rows, n_features) = (
        DistanceFilter(backend, X, queries, metric, "rank_float32"),
        X.values.shape,
    )
    n_pairs = len(queries) * n_rows
    if not (
        n_features >= MIN_FEATURES_FOR_TENSOR_CORES
        and n_pairs >= MIN_PAIRS_FOR_TENSOR_CORES
        and n_rows // MMA_TILE_SIZE * MMA_TILE_SIZE >= RUNS_PER_NEIGHBOR * k * COLUMNS_PER_THREAD
        and cuda_float16.can_use_tensor_cores(distance_filter, 8 * n_features)
    ):
        return find_nearest_in_tree(SpatialIndex(backend, X, queries, metric, None), queries, k, has_indices)
    max_visited_fraction = (1 + TILE_OVERHEAD_COLUMNS / n_features) / TILE_SPEEDUP
    return find_nearest_by_scan(
        TileSearch,
        distance_filter,
        queries,
        k,
        has_indices,
        max_visited_fraction if n_pairs >= MIN_PAIRS_FOR_PILOT else 0,
    )
