"""The state that a search for nearest centers keeps for the tensor tile."""

from types import ModuleType

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._distances import cuda_float16
from gpuclust._distances.cuda_mma_tiles import choose_tile
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.distances.bounds import DistanceOperands
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, allocate_packed
from gpuclust_kernels.nearest_center import cuda_mma_search, cuda_refine
from gpuclust_kernels.nearest_center.cuda_center_order import order_centers
from gpuclust_kernels.nearest_center.cuda_mma_center_groups import MAX_GROUPS, GroupBounds
from gpuclust_kernels.nearest_center.cuda_search import AssignmentState

SET_BYTES = 8 * cuda_refine.CANDIDATE_SETS  # for each ambiguous row
MIN_SET_ROWS = 4096  # beyond so many, the candidate sets may take half the size of the rows
MIN_TILES_FOR_GROUPS = 4
MIN_PRODUCTS_FOR_GROUPS = (
    2e10  # in a pass; ordering the centers and rows costs about as much as one such pass
)
# Groups are kept if, after the first pass, this fraction of a sample's bounds exceeds the upper one by this
# factor.
MIN_SKIPPED_FRACTION, MIN_BOUND_RATIO, SAMPLE_ROWS = 0.25, 1.25, 1024


def count_row_bytes(width: int) -> int:
    """What the search needs for each row beside its packed form: candidate sets, group bounds and lists."""
    return min(2 * width, SET_BYTES) + min(2 * width, 4 * MAX_GROUPS) + 80


def allocate_candidate_sets(xp: ModuleType, points: Array) -> Array:
    set_rows = min(len(points), max(points.nbytes // 2 // SET_BYTES, MIN_SET_ROWS))
    return xp.empty((set_rows, cuda_refine.CANDIDATE_SETS), np.int64)


class TensorSearch:
    def __init__(self, distance_filter: DistanceFilter, points: Array, center_count: int) -> None:
        self._distance_filter, xp, width = distance_filter, distance_filter.backend.xp, points.shape[1]
        self._packer, self._tile = (
            cuda_float16.Float16Packer(distance_filter),
            choose_tile(xp, width, max_warpgroups=2),
        )
        self.centers = allocate_packed(center_count, width, with_tiles=self._tile.pipeline is not None)
        self._operands = cuda_mma_search.Operands(
            self._packer.error_model, self._packer.pack(points), self.centers
        )
        self._sets = allocate_candidate_sets(xp, points)
        floats, integers = xp.empty(0, np.float32), xp.empty(0, np.int32)
        self._no_bounds = GroupBounds(floats, floats.reshape(0, 1), integers, integers, integers, 0)
        self.bounds, self.row_order, self.group_count = self._no_bounds, integers, 0

    @property
    def group_size(self) -> int:
        return MMA_TILE_SIZE << self.bounds.tile_shift

    def start_groups(self, center_points: Array) -> None:
        """Before the first pass of many: keep bounds to groups of the staged centers, if the job is large."""
        xp, (row_count, width) = self._distance_filter.backend.xp, self._distance_filter.X.values.shape
        tile_count = len(self.centers.biases) // MMA_TILE_SIZE
        if tile_count < MIN_TILES_FOR_GROUPS or row_count * center_points.size < MIN_PRODUCTS_FOR_GROUPS:
            return
        max_groups = min(1 << (max(width // 2, 2).bit_length() - 1), MAX_GROUPS)
        tile_shift = ((tile_count - 1) // max_groups).bit_length()
        self.group_count = ((tile_count - 1) >> tile_shift) + 1
        order = order_centers(center_points, MMA_TILE_SIZE)
        self._positions = self._distance_filter.backend.scatter_to_rows(
            order, xp.arange(len(order), dtype=np.int32), np.int32
        )
        self.bounds = GroupBounds(
            xp.zeros(row_count, np.float32),
            xp.zeros((row_count, 1 << (self.group_count - 1).bit_length()), np.float32),
            xp.empty(row_count, np.int32),
            order,
            self._positions // np.int32(MMA_TILE_SIZE << tile_shift),
            tile_shift,
        )

    def review_groups(self, labels: Array) -> None:
        """After the first pass: drop groups that would skip little, or else order the rows by their
        center."""
        if not self.group_count or len(self.row_order):
            return
        backend, step = self._distance_filter.backend, max(1, len(labels) // SAMPLE_ROWS)
        lower, upper = self.bounds.lower[::step, : self.group_count], self.bounds.upper[::step, None]
        if (backend.to_host(lower) > MIN_BOUND_RATIO * backend.to_host(upper)).mean() < MIN_SKIPPED_FRACTION:
            self.bounds, self.group_count = self._no_bounds, 0
        else:
            self.row_order = backend.take(self._positions, labels).argsort().astype(np.int32)

    def label_rows(
        self, pairs: DistanceOperands, assignment: AssignmentState, lists: tuple[Array, ...]
    ) -> None:
        """Label the rows in ``lists[0]``, but for those left in ``lists[2]``. ``lists[1]`` is scratch."""
        order, exact_distance = self.bounds.center_order, self._distance_filter.metric_ops.exact_distance
        self._packer.pack_into(pairs.y_points, order, self.centers)
        cuda_mma_search.rank_rows(
            self._tile, self._operands, self.bounds, assignment, (lists[0], lists[1]), self._sets
        )
        cuda_refine.refine_labels(exact_distance, pairs, lists[1], self._sets, order, assignment, lists[2])
