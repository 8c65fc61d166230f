"""The nearest centers of k-means and of `nearest_centers`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._centroids.compiled import ExactSums
from gpuclust._distances import cuda_float16
from gpuclust._distances.compiled import make_center_rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.cuda_lloyd import DeviceLoop
from gpuclust._nearest_center.cuda_mma import TensorSearch, count_row_bytes
from gpuclust._nearest_center.protocol import Iterations
from gpuclust_kernels.centroids import cuda_iteration
from gpuclust_kernels.centroids.cuda_sums import move_rows
from gpuclust_kernels.nearest_center import cuda_low_dim, cuda_mma_center_groups, cuda_search
from gpuclust_kernels.runtime.profiling import mark_phase

# Narrower rows lie too close together for float16, and with fewer products for each row the plain tile
# already keeps up with memory.
MIN_FEATURES_FOR_TENSOR_CORES, MIN_PRODUCTS_FOR_TENSOR_CORES = 8, 1024
MIN_CENTERS_FOR_TENSOR_CORES = 64  # from here, packing the rows is worthwhile for a single search
MIN_CENTERS_FOR_FLOAT32 = 16  # likewise for a float32 copy of float64 rows


def should_pack_rows(width: int, centers: int, repeated: bool) -> bool:
    is_large = width >= MIN_FEATURES_FOR_TENSOR_CORES and width * centers >= MIN_PRODUCTS_FOR_TENSOR_CORES
    return is_large and (repeated or centers >= MIN_CENTERS_FOR_TENSOR_CORES)


class DeviceSearch:
    """Keeps bounds for each row, and searches for those rows whose bounds the centers' moves have used up.

    The search is the tensor tile, the fused kernel for few columns, or the plain tile.
    """

    def __init__(self, distance_filter: DistanceFilter, center_count: int, repeated: bool) -> None:
        self._distance_filter, xp, (row_count, width) = (
            distance_filter,
            distance_filter.backend.xp,
            distance_filter.X.values.shape,
        )
        self._points, abs_errors = distance_filter.preprocess_rows(distance_filter.X)
        labels, slack = xp.zeros(row_count, np.int32), xp.zeros(row_count, distance_filter.dtype)
        self._assignment = cuda_search.AssignmentState(
            labels, slack, abs_errors, distance_filter.get_error_bound()
        )
        self._tensor: TensorSearch | None = None
        if should_pack_rows(width, center_count, repeated) and cuda_float16.can_use_tensor_cores(
            distance_filter, count_row_bytes(width)
        ):
            self._tensor = TensorSearch(distance_filter, self._points, center_count)
        is_float32_euclidean = distance_filter.metric_ops.is_euclidean and distance_filter.dtype == np.float32
        self._is_fused = not self._tensor and is_float32_euclidean and width <= cuda_low_dim.MAX_COLUMNS
        self._lists = xp.empty((4 if self._tensor else 0 if self._is_fused else 2, row_count + 1), np.int64)
        self._drifts = xp.empty((3, center_count), distance_filter.dtype)
        self._may_start_groups = repeated
        self._loop: DeviceLoop | None = None

    @mark_phase("nearest centers")
    def assign(self, centers: Array, shifts: np.ndarray | None = None) -> Array:
        backend, labels = self._distance_filter.backend, self._assignment.labels
        if self._tensor and self._may_start_groups:
            self._tensor.start_groups(
                self._distance_filter.preprocess_rows(make_center_rows(self._distance_filter, centers))[0]
            )
        elif self._tensor:
            self._tensor.review_groups(labels)
        self._may_start_groups = False
        self._queue_search(
            centers,
            backend.xp.zeros(len(centers)) if shifts is None else backend.to_device(shifts),
            (),
            labels[:0],
        )
        return labels

    def iterate(
        self,
        sums: ExactSums,
        centers: Array,
        max_count: int,
        tolerance: float,
        on_iteration: Callable[[], None],
    ) -> Iterations:
        if self._loop is None:
            if self._tensor:
                self._tensor.review_groups(self._assignment.labels)
            self._loop = DeviceLoop(
                self._distance_filter.backend, self._queue_search, sums, centers, tolerance
            )
        return self._loop.run(self._assignment.labels, centers, max_count, on_iteration)

    def _queue_search(self, centers: Array, shifts: Array, sums: Any, status: Array) -> None:
        """Only launches kernels, so that a graph can record it. `sums` is empty, or the arrays to update."""
        distance_filter = self._distance_filter
        assignment = self._assignment
        tensor = self._tensor
        lists = tuple(self._lists)
        drifts = cuda_iteration.Drifts(
            self._drifts[0], self._drifts[1], self._drifts[2, : tensor.group_count if tensor else 0]
        )
        if tensor:
            order = tensor.bounds.center_order
            group_size = tensor.group_size
            maxima = tensor.centers.maxima
        else:
            order, group_size, maxima = assignment.labels[:0], 0, self._drifts[2, :0]
        cuda_iteration.prepare_search(shifts, order, group_size, drifts, self._lists, maxima)
        pairs = distance_filter.make_operands(self._points, make_center_rows(distance_filter, centers))
        if self._is_fused:
            exact_distance = distance_filter.metric_ops.exact_distance
            cuda_low_dim.assign_rows(
                exact_distance, pairs, assignment, drifts.with_largest_other, sums, status
            )
            return
        if tensor and tensor.group_count:
            cuda_mma_center_groups.list_rows(
                assignment.labels, tensor.row_order, tensor.bounds, drifts, lists[0], status
            )
        else:
            cuda_search.list_expired_rows(assignment, drifts.with_largest_other, lists[0], status)
        if tensor:
            tensor.label_rows(pairs, assignment, lists)
        cuda_search.label_listed_rows(distance_filter.metric_ops, pairs, assignment, *lists[-2:])
        if sums:
            terms, counted_labels, limb_sums = sums
            move_rows(terms, assignment.labels, counted_labels, limb_sums, status)


def make_center_search(
    backend: CompiledBackend, X: Rows, centers: Rows, metric: Metric, repeated: bool
) -> DeviceSearch:
    purpose = "rank_float32" if repeated or len(centers) >= MIN_CENTERS_FOR_FLOAT32 else "rank"
    return DeviceSearch(DistanceFilter(backend, X, centers, metric, purpose), len(centers), repeated)
