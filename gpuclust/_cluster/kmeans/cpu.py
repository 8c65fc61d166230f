"""k-means++ on the CPU: a low-precision filter skips most exact distances to a round's candidates."""

from collections.abc import Callable

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, Rows
from gpuclust._distances.cpu_packing import RowPacker
from gpuclust._distances.dispatch import compute_center_distances
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.cpu_packing import CenterTiles, choose_quantization_bits
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust_kernels.distances.cpu_panels import pack_panels
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS
from gpuclust_kernels.distances.metric_ops import METRIC_OPS
from gpuclust_kernels.kmeans import cpu_seeding
from gpuclust_kernels.kmeans.seeding import SeedingState, sum_chunk_potential
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.memory import empty_aligned

# One of t candidates is closer to a row with a probability of about t / n_seeds.
MIN_SEEDS_FOR_FILTER = 6
MIN_VALUES_FOR_FILTER = 2**16  # of X.size; below this, packing the candidates costs more than it saves
MIN_ROUNDS_FOR_FILTER = 4  # remaining rounds that amortize packing the rows


class FilteredSeeding:
    def __init__(
        self,
        backend: CompiledBackend,
        X: Rows,
        weights: np.ndarray,
        metric: Metric,
        first: int,
        n_clusters: int,
    ) -> None:
        self._X, self._metric, self._first, marks = X, metric, first, np.zeros(len(X), np.int32)
        self.closest = compute_center_distances(
            backend, X, X.values[first : first + 1], marks, metric, exact=True
        )
        self._seeds, self._seed_count = SeedingState(X.values, weights, self.closest, marks), 1
        self._row_list, self._panels, self._packer = np.empty(len(X), np.int64), None, None
        self._tiles: CenterTiles | None = None
        self._totals = np.empty(-(-len(X) // POTENTIAL_CHUNK_SIZE))
        args = POTENTIAL_CHUNK_SIZE, weights, self.closest, self._totals
        backend.for_each(sum_chunk_potential, len(self._totals), POTENTIAL_CHUNK_SIZE / 2, *args)
        if (
            n_clusters >= MIN_SEEDS_FOR_FILTER + MIN_ROUNDS_FOR_FILTER
            and X.values.size >= MIN_VALUES_FOR_FILTER
        ):
            distance_filter = DistanceFilter(backend, X, X, metric, "rank_float32")
            self._packer = packer = RowPacker(
                distance_filter, choose_quantization_bits(distance_filter, TILE_ROWS, repeated=True)
            )
            self._panels = pack_panels(packer.layout, packer.source, packer.error_bound)

    def choose_seeds(self, uniforms: np.ndarray, on_seed: Callable[[], None]) -> np.ndarray:
        rows, candidates = [self._first], np.empty(uniforms.shape[1], np.int64)
        for round_uniforms in uniforms:
            args = self._seeds, self._totals, POTENTIAL_CHUNK_SIZE, round_uniforms, candidates
            if not (rounding_constant := cpu_seeding.draw_candidates(*args)):
                break
            best = int(self.compute_gains(candidates, rounding_constant).argmax())
            self.add_center(best)
            rows.append(int(candidates[best]))
            on_seed()
        return np.array(rows)

    def _allocate_buffers(self, n_candidates: int) -> None:
        """Every round has the same number of candidates, so it refills the same arrays."""
        X, lanes = self._X, cpu_seeding.CANDIDATE_BATCH_SIZE
        n_slots, layout = n_candidates + -n_candidates % lanes, self._packer and self._packer.layout
        self._candidate_panels = cpu_seeding.CandidatePanels(
            empty_aligned((n_slots // lanes, X.values.shape[1], lanes), np.float64),
            np.empty(n_slots),
            np.ones(1) if X.squares is None else X.squares,
        )
        self._pool = threads.WorkspacePool(
            lambda: (
                empty_aligned(n_slots, np.float64),
                empty_aligned(TILE_ROWS, np.int64),
                layout and empty_aligned(TILE_ROWS * layout.lanes, layout.dtype),
            )
        )

    def compute_gains(self, candidates: np.ndarray, rounding_constant: float) -> np.ndarray:
        """Like `Seeding.compute_gains`. It also marks the rows that each candidate would bring closer."""
        if self._seed_count == 1:
            self._allocate_buffers(len(candidates))
        X, seeds, row_list, self._candidates = self._X, self._seeds, self._row_list, candidates
        n_features, candidate_panels = X.values.shape[1], self._candidate_panels
        packer = self._packer if self._seed_count >= MIN_SEEDS_FOR_FILTER else None
        cpu_seeding.pack_candidates(X.values, candidates, candidate_panels)
        add_gains = cpu_seeding.make_gain_kernel(self._metric.is_angular)
        if packer:
            self._tiles = self._tiles or CenterTiles(packer, X.values.dtype, np.arange(len(candidates)))
            self._tiles.fill(X.values[candidates])
            tiles = self._tiles.tiles
            filter_rows = cpu_seeding.make_filter_kernel(packer.distance_filter.metric_ops, packer.layout)
            args = self._panels, tiles, packer.error_bound, float(tiles.errors.max())

        def score_range(start: int, stop: int, workspace: tuple[np.ndarray, ...]) -> np.ndarray:
            gains, starts, scores = workspace
            gains.fill(0)
            if packer:
                stop = filter_rows(start, stop, seeds, *args, scores, row_list)
            else:
                row_list[start:stop] = np.arange(start, stop)
            add_gains(start, stop, seeds, candidate_panels, row_list, rounding_constant, gains, starts)
            return gains[: len(candidates)].copy()

        row_ns = 0.5 + n_features / 24 if packer else 2 + n_features / 3
        range_gains = threads.run_parallel(
            score_range, len(X), row_ns, scratch=self._pool.acquire(), multiple=POTENTIAL_CHUNK_SIZE
        )
        return sum(range_gains[1:], range_gains[0])

    def add_center(self, candidate: int) -> None:
        add_center = cpu_seeding.make_add_center_kernel(METRIC_OPS[self._metric.name].exact_distance)
        chunk_ns = POTENTIAL_CHUNK_SIZE * (0.5 + self._X.values.shape[1] / self._seed_count)
        args = POTENTIAL_CHUNK_SIZE, self._seeds, candidate, int(self._candidates[candidate]), self._totals
        threads.run_parallel(add_center, len(self._totals), chunk_ns, *args)
        self._seed_count += 1
