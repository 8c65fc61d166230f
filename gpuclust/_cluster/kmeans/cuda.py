"""k-means++ on the device: each round is replayed from a CUDA graph, and nothing is read back for a seed."""

from collections.abc import Callable

import numpy as np

from gpuclust._backends.cuda_replay import replay_steps
from gpuclust._backends.data import Array
from gpuclust._distances import cuda_float16
from gpuclust._distances.filter import DistanceFilter
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust_kernels.kmeans import cuda_sampling, cuda_seeding
from gpuclust_kernels.kmeans.seeding import SeedingState
from gpuclust_kernels.runtime.cuda.launcher import LaunchGraph, record_launches
from gpuclust_kernels.runtime.profiling import mark_phase

MIN_COLUMNS_FOR_TENSOR_CORES = 16  # a packed row takes at least 64 bytes
MIN_SEEDS_FOR_TENSOR_CORES = 4  # with fewer, packing the rows costs more than it saves
BATCH_SIZES = 32, 4096  # the first and the maximum number of rounds between two read-backs
ROW_BYTES = 20  # cost, marks, owner and limit


class DeviceSeeding:
    def __init__(self, distance_filter: DistanceFilter, weights: Array, first: int, n_clusters: int) -> None:
        self._distance_filter, self._first, xp = distance_filter, first, distance_filter.backend.xp
        (points, abs_errors), (row_count, width) = (
            distance_filter.preprocess_rows(distance_filter.X),
            distance_filter.X.values.shape,
        )
        self._tensor = None
        is_large = width >= MIN_COLUMNS_FOR_TENSOR_CORES and n_clusters >= MIN_SEEDS_FOR_TENSOR_CORES
        if is_large and cuda_float16.can_use_tensor_cores(distance_filter, ROW_BYTES):
            packer = cuda_float16.Float16Packer(distance_filter)
            self._tensor = cuda_seeding.TensorFilter(packer.error_model, packer.pack(points))
        self._seeds = SeedingState(
            distance_filter.X.values, weights, xp.empty(row_count), xp.empty(row_count, np.int32)
        )
        self._filter = cuda_seeding.Filter(
            points,
            xp.empty(row_count, distance_filter.dtype),
            xp.empty(row_count, np.int32),
            xp.empty(n_clusters, np.int64),
            xp.empty(n_clusters, distance_filter.dtype),
            abs_errors,
            distance_filter.get_error_bound(),
        )

    @mark_phase("k-means++")
    def choose_seeds(self, uniforms: np.ndarray, on_seed: Callable[[], None]) -> np.ndarray:
        backend = self._distance_filter.backend
        metric_ops = self._distance_filter.metric_ops
        xp = self._distance_filter.backend.xp
        (round_count, candidate_count), totals = (
            uniforms.shape,
            xp.empty((2, -(-len(self._distance_filter.X) // POTENTIAL_CHUNK_SIZE))),
        )
        status = backend.to_device(np.array([1, 0], np.int32))
        candidates = xp.full(candidate_count, self._first, np.int64)
        state = cuda_sampling.Round(
            status,
            backend.to_device(uniforms),
            totals[0],
            totals[1],
            candidates,
            xp.zeros(candidate_count),
            xp.empty(1),
        )
        cuda_seeding.add_seed(metric_ops, self._seeds, self._filter, state, POTENTIAL_CHUNK_SIZE)
        with record_launches() as launches:
            cuda_sampling.draw_candidates(self._seeds, state, POTENTIAL_CHUNK_SIZE)
            cuda_seeding.score_candidates(metric_ops, self._seeds, self._filter, self._tensor, state)
            cuda_seeding.add_seed(metric_ops, self._seeds, self._filter, state, POTENTIAL_CHUNK_SIZE)

        def read_status() -> tuple[int, bool]:
            seed_count, is_exhausted = backend.to_host(status).tolist()
            return seed_count - 1, bool(is_exhausted)

        completed = replay_steps(LaunchGraph(launches), read_status, round_count, BATCH_SIZES, on_seed)
        return backend.to_host(self._filter.seed_rows[: completed + 1])
