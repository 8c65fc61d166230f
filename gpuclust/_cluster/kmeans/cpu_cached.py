"""k-means++ on the CPU for rows that fit in cache, where a round is too short to return to Python."""

from collections.abc import Callable

import numpy as np

from gpuclust._distances.cpu_packing import RowPacker
from gpuclust._distances.filter import DistanceFilter
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust_kernels.distances.cpu_panels import pack_panels
from gpuclust_kernels.kmeans import cpu_cached_seeding as kernels
from gpuclust_kernels.runtime.cpu.memory import empty_aligned

MAX_VALUES = 2**23  # beyond this, the int16 panels of `FilteredSeeding` save more memory traffic
ROW_STATE_VALUES = 8
EXTRA_ROW_BYTES = 40  # by which a row's state exceeds the 64 bytes of the documented memory limit
MAX_EXTRA_BYTES = 2**20  # in all; comparable to the fixed cost of any fit
SEEDS_PER_REPORT = 64


def fits_in_cache(distance_filter: DistanceFilter) -> bool:
    """Whether the rows can have float32 panels that do, and that keep the fit within its memory limit."""
    values = distance_filter.X.values
    n_rows, n_features = values.shape
    extra_bytes = n_rows * (4 * n_features + EXTRA_ROW_BYTES) - values.nbytes
    return (
        distance_filter.dtype == np.float32
        and n_rows * (n_features + ROW_STATE_VALUES) <= MAX_VALUES
        and extra_bytes <= MAX_EXTRA_BYTES
    )


class CachedSeeding:
    def __init__(self, distance_filter: DistanceFilter, weights: np.ndarray, first: int) -> None:
        self._filter, self._weights, self._first = distance_filter, weights, first

    def _allocate_arrays(self, uniforms: np.ndarray, tile_height: int) -> kernels.SeedingArrays:
        """Candidate 0 is the first seed, and marks every row."""
        X, packer, lanes = self._filter.X, RowPacker(self._filter, 0), kernels.LANES
        (n_rows, n_features), n_candidates = X.values.shape, uniforms.shape[1]
        n_panels, n_chunks = -(-n_rows // lanes), -(-n_rows // POTENTIAL_CHUNK_SIZE)
        n_slots = n_candidates + -n_candidates % tile_height
        row_terms, weights = empty_aligned((n_panels, 4, lanes), np.float32), np.zeros((n_panels, lanes))
        weights.reshape(-1)[:n_rows] = self._weights
        row_terms[:, kernels.WEIGHT] = weights
        return kernels.SeedingArrays(
            X.values,
            self._weights,
            np.ones(1) if X.squares is None else X.squares,
            pack_panels(packer.layout, packer.source, packer.error_bound),
            packer.error_bound,
            uniforms,
            seeds=np.empty(len(uniforms) + 1, np.int64),
            chunk_size=POTENTIAL_CHUNK_SIZE,
            closest=np.full(n_rows, np.inf),
            totals=np.empty(n_chunks),
            row_terms=row_terms,
            candidates=np.full(n_candidates, self._first, np.int64),
            points=np.zeros((n_slots, n_features), np.float32),
            point_starts=np.arange(tile_height) * n_features,
            lane_sums=empty_aligned((n_chunks, 2 * n_slots * lanes), np.float32),
            marks=np.full((n_panels, n_slots), -1, np.int64),
            gains=np.empty((n_chunks, n_slots, 2)),
            row_lists=np.empty((n_chunks, 2, POTENTIAL_CHUNK_SIZE + kernels.EXACT_LANES), np.int64),
            underflow_error=2.0**-120 * max(1.0, n_features * self._filter.max_abs**2),
            rounding_constant=np.empty(1),
        )

    def choose_seeds(self, uniforms: np.ndarray, on_seed: Callable[[], None]) -> np.ndarray:
        tile_height = kernels.choose_tile_height(uniforms.shape[1])
        arrays, control = (
            self._allocate_arrays(uniforms, tile_height),
            np.zeros(kernels.CONTROL_SIZE, np.int64),
        )
        run_item = kernels.make_item_runner(self._filter.metric.is_angular, tile_height)
        control[kernels.CONTENDERS], seed_count = 1, 1
        for start in range(0, len(arrays.seeds), SEEDS_PER_REPORT):
            control[kernels.MAX_SEED_COUNT] = min(start + SEEDS_PER_REPORT, len(arrays.seeds))
            self._filter.backend.run_state_machine(run_item, kernels.plan_step, control, arrays)
            for _ in range(seed_count, seed_count := control.item(kernels.SEED_COUNT)):
                on_seed()
        return arrays.seeds[:seed_count]
