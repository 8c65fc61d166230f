"""A batch of k-means problems on the device: all share each launch, and the loops replay a CUDA graph."""

import math
from collections.abc import Callable

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.cuda_replay import replay_steps
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances import cuda_float16
from gpuclust._distances.cuda_mma_tiles import choose_tile
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.cuda import should_pack_rows
from gpuclust._nearest_center.cuda_mma import allocate_candidate_sets, count_row_bytes
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust_kernels.centroids.cuda_sums import get_padded_width
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cuda_mma_bounds import make_error_model
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, Float16Rows, allocate_packed, pack_rows
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.kmeans import (
    cuda_batch_iteration,
    cuda_batch_search,
    cuda_batch_seeding,
    cuda_mma_batch_search,
)
from gpuclust_kernels.kmeans.batch import Problems
from gpuclust_kernels.kmeans.cuda_batch_iteration import RUNNING, BatchLloyd
from gpuclust_kernels.nearest_center import cuda_refine
from gpuclust_kernels.nearest_center.cuda_mma_search import Operands
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState
from gpuclust_kernels.runtime.cuda.launcher import LaunchGraph, record_launches
from gpuclust_kernels.runtime.profiling import mark_phase

FLOAT16_SCALE = 2.0 ** (cuda_float16.MAX_FLOAT16_EXPONENT - 1)  # points are at most 1, apart from rounding
BATCH_SIZES = 8, 32  # the first and the maximum number of rounds or iterations between two read-backs


class DeviceBatchSolver:
    def __init__(self, backend: CompiledBackend, problems: Problems, metric: Metric) -> None:
        self._backend, self._problems, self._metric, xp = backend, problems, metric, backend.xp
        self._points, self._abs_errors = (
            xp.empty(problems.X.shape, np.float32),
            xp.empty(len(problems.X), np.float32),
        )
        cuda_batch_search.store_points(problems, self._points, self._abs_errors)
        self._no_order, self._origin = xp.empty(0, np.int32), xp.zeros(problems.X.shape[1], np.float32)
        points = Rows(self._points, 1.0, 1.0)
        self._filter = DistanceFilter(backend, points, points, metric, "rank")
        self._packed_rows: Float16Rows | None = None

    @mark_phase("batched k-means++")
    def choose_seeds(self, first_seed: int, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        backend, problems, xp = self._backend, self._problems, self._backend.xp
        n_problems, n_rows, n_features = len(problems.units), problems.n_rows, problems.X.shape[1]
        (n_rounds, n_candidates), words = uniforms.shape, problems.X.view(f"i{problems.X.itemsize}")
        first_seeds = np.arange(n_problems)[:, None] * n_rows + np.full(n_candidates, first_seed)
        n_slots = n_candidates + -n_candidates % cuda_batch_seeding.CANDIDATE_BATCH_SIZE
        state = cuda_batch_seeding.BatchSeeding(
            uniforms=backend.to_device(uniforms),
            columns=xp.ascontiguousarray(words.reshape(n_problems, n_rows, -1).swapaxes(1, 2)).view(
                problems.X.dtype
            ),
            closest=xp.empty((n_problems, n_rows)),
            marks=xp.ones((n_problems, n_rows), np.int32),
            chunk_totals=xp.empty((n_problems, -(-n_rows // POTENTIAL_CHUNK_SIZE))),
            candidates=backend.to_device(first_seeds),
            candidate_values=xp.zeros((n_problems, n_features, n_slots)),
            gains=xp.zeros((n_problems, n_candidates)),
            rounding_constants=xp.ones(n_problems),
            seeds=xp.zeros((n_problems, n_rounds + 1), np.int64),
            seed_counts=xp.zeros(n_problems, np.int64),
        )
        args = problems, state, self._metric.is_angular, POTENTIAL_CHUNK_SIZE
        cuda_batch_seeding.add_seeds(*args)
        with record_launches() as launches:
            cuda_batch_seeding.score_new_candidates(*args)
            cuda_batch_seeding.add_seeds(*args)

        def read_status() -> tuple[int, bool]:
            return int(state.seed_counts.max()) - 1, not state.rounding_constants.any()

        replay_steps(LaunchGraph(launches), read_status, n_rounds, BATCH_SIZES, lambda: None)
        return backend.to_host(state.seeds), backend.to_host(state.seed_counts)

    def _can_use_tensor_cores(self, n_clusters: int) -> bool:
        n_features = self._points.shape[1]
        return should_pack_rows(n_features, n_clusters, repeated=True) and (
            self._packed_rows is not None
            or cuda_float16.can_use_tensor_cores(self._filter, count_row_bytes(n_features))
        )

    def _allocate_state(self, centers: Array, stride: int, tolerances: np.ndarray) -> BatchLloyd:
        xp, (n_problems, n_clusters, n_features), n_rows = self._backend.xp, centers.shape, len(self._points)
        padded, n_limbs = (
            xp.zeros((n_problems, stride, n_features), centers.dtype),
            self._problems.rounding_constants.shape[1],
        )
        padded[:, :n_clusters] = centers
        padded = padded.reshape(-1, n_features)
        return BatchLloyd(
            n_clusters,
            stride,
            centers=padded,
            previous=xp.empty_like(padded),
            center_points=xp.zeros(padded.shape, np.float32),
            sums=xp.zeros((1, len(padded), n_limbs, get_padded_width(n_features + 1))),
            stats=xp.full((2, len(padded)), math.inf),
            labels=xp.empty(n_rows, np.int32),
            counted_labels=xp.full(n_rows, -1, np.int32),
            costs=xp.empty(n_rows),
            tolerances=self._backend.to_device(tolerances),
            states=xp.full(n_problems, RUNNING, np.int32),
            iteration_counts=xp.zeros(n_problems, np.int32),
            status=xp.zeros(2, np.int32),
        )

    def _make_search(self, state: BatchLloyd, lists: Array, packed: Float16Rows | None) -> Callable[[], None]:
        """Return a function that only launches kernels, so that a graph can record it."""
        problems, points, xp = self._problems, self._points, self._backend.xp
        exact_distance, n_features = METRIC_OPS[self._metric.name].exact_distance, points.shape[1]
        pairs = DistanceOperands(problems.X, state.centers, points, state.center_points, self._filter.p)
        assignment = AssignmentState(
            state.labels, xp.empty(len(points), np.float32), self._abs_errors, problems.error_bound
        )
        args = exact_distance, pairs, state, assignment, problems.n_rows
        if packed is None:
            no_list = xp.empty(0, np.int64)
            return lambda: cuda_batch_search.label_rows(*args, no_list)
        if self._packed_rows is None:
            self._packed_rows = allocate_packed(len(points), n_features, with_tiles=False)
            pack_rows(points, self._no_order, self._origin, FLOAT16_SCALE, self._packed_rows)
        operands = Operands(make_error_model(n_features, FLOAT16_SCALE), self._packed_rows, packed)
        tile, sets, (ambiguous, overflowed) = (
            choose_tile(xp, n_features, max_warpgroups=2),
            allocate_candidate_sets(xp, points),
            lists,
        )

        def queue_search() -> None:
            pack_rows(state.center_points, self._no_order, self._origin, FLOAT16_SCALE, packed)
            cuda_mma_batch_search.rank_rows(
                tile, operands, state.n_clusters, state.states, assignment, ambiguous, sets
            )
            cuda_refine.refine_labels(
                exact_distance, pairs, ambiguous, sets, self._no_order, assignment, overflowed
            )
            cuda_batch_search.label_rows(*args, overflowed)

        return queue_search

    @mark_phase("batched k-means iterations")
    def run_lloyd(self, centers: Array, max_iter: int, tolerances: np.ndarray) -> tuple[Array, Array]:
        backend, problems, is_cosine, xp = (
            self._backend,
            self._problems,
            self._metric.is_angular,
            self._backend.xp,
        )
        n_problems, n_clusters, n_features = centers.shape
        stride, packed = n_clusters, None
        if self._can_use_tensor_cores(n_clusters):
            stride += -n_clusters % MMA_TILE_SIZE
            packed = allocate_packed(n_problems * stride, n_features, with_tiles=True)
        state = self._allocate_state(centers, stride, tolerances)
        lists = xp.zeros((2 if packed else 0, len(state.labels) + 1), np.int64)
        maxima, queue_search = (
            packed.maxima if packed else self._origin[:0],
            self._make_search(state, lists, packed),
        )
        cuda_batch_iteration.store_center_points(problems, state, is_cosine)
        queue_search()
        cuda_batch_iteration.move_rows(problems, state)
        with record_launches() as launches:
            cuda_batch_iteration.update_centers(problems, state, is_cosine, lists, maxima)
            queue_search()
            cuda_batch_iteration.move_rows(problems, state)

        def read_status() -> tuple[int, bool]:
            started_count, useful_count = backend.to_host(state.status).tolist()
            return useful_count, useful_count < started_count

        replay_steps(LaunchGraph(launches), read_status, max_iter, BATCH_SIZES, lambda: None)
        first_centers = xp.arange(0, n_problems * stride, stride, dtype=np.int32)[:, None]
        centers = xp.ascontiguousarray(state.centers.reshape(n_problems, stride, n_features)[:, :n_clusters])
        return centers, state.labels.reshape(n_problems, -1) - first_centers
