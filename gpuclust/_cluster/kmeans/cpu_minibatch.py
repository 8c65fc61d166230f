"""A mini-batch step on the CPU: one search that is kept between steps, and one kernel for the update."""

from functools import partial

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._cluster.kmeans.data import InMemoryKMeansData
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.cpu import PanelSearch
from gpuclust._nearest_center.cpu_packing import choose_quantization_bits
from gpuclust._utils.limbs import plan_limbs
from gpuclust_kernels.centroids.sums import SumTerms
from gpuclust_kernels.distances.bounds import ABS_ERROR_PER_NORM
from gpuclust_kernels.kmeans import cpu_minibatch
from gpuclust_kernels.kmeans import cpu_minibatch_search as search
from gpuclust_kernels.runtime.cpu import threads

MIN_PRODUCTS_FOR_PANELS = 2**15  # per row; integer scores then save more than quantizing and launching cost


class PointSearch:
    """Like `PanelSearch.assign_rows`, with less work for each call and for each row."""

    def __init__(self, distance_filter: DistanceFilter, n_centers: int, batch_size: int) -> None:
        self._X, is_cosine = distance_filter.X.values, distance_filter.metric.is_angular
        n_features = self._X.shape[1]
        origin = np.zeros(search.get_point_width(n_features), np.float64 if is_cosine else self._X.dtype)
        origin[:n_features] = distance_filter.origin if distance_filter.is_rounded else 0
        self._space = search.PointSpace(
            origin,
            distance_filter.get_error_bound(),
            distance_filter.dtype.type(ABS_ERROR_PER_NORM * distance_filter.is_rounded),
            search.allocate_center_points(n_centers, n_features),
        )
        self._labels, self._scratch = np.empty(batch_size, np.int32), np.empty(len(origin), np.float32)
        self._pack_centers = search.make_center_packer(is_cosine)
        self._label_rows = search.make_search_kernel(is_cosine)
        self._row_ns = search.estimate_row_ns(n_centers, n_features)
        self._pool = threads.WorkspacePool(partial(search.allocate_workspace, n_centers, n_features))

    def assign_rows(self, centers: np.ndarray, indices: np.ndarray) -> np.ndarray:
        self._pack_centers(centers, self._space.origin, self._space.center_points, self._scratch)
        args = self._X, indices, centers, self._space, self._labels
        threads.run_parallel(
            self._label_rows, len(indices), self._row_ns, *args, scratch=self._pool.acquire()
        )
        return self._labels[: len(indices)]


def _make_search(
    distance_filter: DistanceFilter, n_centers: int, batch_size: int
) -> PointSearch | PanelSearch:
    is_large = n_centers * distance_filter.X.values.shape[1] >= MIN_PRODUCTS_FOR_PANELS
    if distance_filter.dtype != np.float32 or (
        is_large and choose_quantization_bits(distance_filter, n_centers, repeated=False)
    ):
        return PanelSearch(distance_filter, n_centers, repeated=False)
    return PointSearch(distance_filter, n_centers, batch_size)


class FusedBatch:
    """Reads the rows of `data` in place, and each repeated row once. At first it has the first rows."""

    def __init__(self, data: InMemoryKMeansData, centers: np.ndarray, batch_size: int) -> None:
        backend, X, weights, metric, limbs = self._data = data
        assert isinstance(backend, CompiledBackend)
        # A center stays within the range of the rows and of the initial centers.
        distance_filter = DistanceFilter(
            backend, X, backend.make_rows(centers, metric), metric, "rank_float32"
        )
        self._search = _make_search(distance_filter, len(centers), batch_size)
        rounding_constants, unit = limbs or plan_limbs(X, weights)
        squares = np.ones(1) if X.squares is None else X.squares
        self._terms = SumTerms(X.values, weights, squares, unit, rounding_constants)
        self._pool = cpu_minibatch.make_workspace_pool(self._terms, batch_size, len(centers))
        self._indices, self._distinct_count = np.arange(batch_size), batch_size
        self._rows = cpu_minibatch.DistinctRows(np.arange(batch_size), np.ones(batch_size))

    def _assign_rows(self, centers: np.ndarray) -> np.ndarray:
        return self._search.assign_rows(centers, self._rows.indices[: self._distinct_count])

    def load_rows(self, indices: np.ndarray) -> None:
        self._indices = indices
        self._distinct_count = cpu_minibatch.collapse_repeats(np.sort(indices), self._rows)

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        return self._data.X.values[self._indices[positions]]

    def update_centers(self, centers: np.ndarray, counts: np.ndarray) -> float:
        args = self._terms, self._data.metric.is_angular, self._rows, self._assign_rows(centers)
        return cpu_minibatch.update_centers(*args, centers, counts, self._pool)

    def get_labels_and_inertia(self, centers: np.ndarray) -> tuple[np.ndarray, float]:
        labels = self._assign_rows(centers)
        return labels, self._data.compute_inertia(centers, labels)
