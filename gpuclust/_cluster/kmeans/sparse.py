"""k-means++ on sparse rows, for the compiled backends."""

from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._distances.sparse import SparseDistances
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust_kernels.kmeans.seeding import sum_chunk_potential
from gpuclust_kernels.sparse.reductions import sum_chunk_gain

GAIN_CHUNK_ROWS = 2048


class SparseSeeding:
    """Scores candidates through the inverted index.

    Euclidean costs come from dot products until two candidates' gains are within their error bound. From
    then on every cost that can matter is exact, so the same candidates win as on dense rows.
    """

    def __init__(self, backend: CompiledBackend, X: Rows, weights: Array, metric: Metric, first: int) -> None:
        self._backend, self._weights, self._seeds = backend, weights, [first]
        self._distances = distances = SparseDistances(backend, X.values, X.values, metric)
        self._is_exact, self._buffer = not distances.tolerance, backend.xp.empty(0)
        self.closest = backend.xp.empty(len(X))
        distances.compute_block(backend.to_device(np.array([first], np.int64)), self.closest)

    def sum_potentials(self) -> Array:
        self._potentials = totals = self._backend.xp.empty(-(-len(self.closest) // POTENTIAL_CHUNK_SIZE))
        args = POTENTIAL_CHUNK_SIZE, self._weights, self.closest, totals
        self._backend.for_each(sum_chunk_potential, len(totals), POTENTIAL_CHUNK_SIZE / 2, *args)
        return totals

    def _refine_costs(self, block: Any, limits: Array) -> Array:
        """Return the costs of `block`, exact wherever they may be at most their row's entry in `limits`."""
        distances = self._distances
        costs = distances.get_matrix(block)
        if self._is_exact and distances.tolerance:
            is_relevant = costs <= limits * (1 + 3 * distances.tolerance)
            distances.refine_pairs(block, self._backend.xp.flatnonzero(is_relevant))
        return costs

    def _switch_to_exact_costs(self) -> None:
        xp, approx_costs = self._backend.xp, self.closest
        self._is_exact, self.closest = True, xp.full(len(approx_costs), np.inf)
        for _, block in self._distances.iter_blocks(self._backend.to_device(np.array(self._seeds, np.int64))):
            xp.minimum(self.closest, self._refine_costs(block, approx_costs).min(axis=0), out=self.closest)

    def compute_gains(self, candidates: np.ndarray, rounding_constant: float) -> np.ndarray:
        backend, xp, n_rows = self._backend, self._backend.xp, len(self.closest)
        if len(self._buffer) != len(candidates) * n_rows:
            self._buffer = xp.empty(len(candidates) * n_rows)
        block = self._distances.compute_block(backend.to_device(candidates.astype(np.int64)), self._buffer)
        self._candidates, self._costs = candidates, self._refine_costs(block, self.closest)
        chunk_gains = xp.empty((len(candidates), -(-n_rows // GAIN_CHUNK_ROWS)))
        args = self._costs, self.closest, self._weights, rounding_constant, chunk_gains
        backend.for_each_leaf(sum_chunk_gain, chunk_gains.size, min(n_rows, GAIN_CHUNK_ROWS), *args)
        gains = backend.to_host(chunk_gains).sum(axis=1)
        if self._is_exact:
            return gains
        # A term has the errors of two costs, and of its rounding to at most 2**-50 of the total potential.
        error = float(self._potentials.sum()) * (2 * self._distances.tolerance + n_rows * 2.0**-49)
        if (candidates[gains >= gains.max() - 2 * error] == candidates[gains.argmax()]).all():
            return gains
        self._switch_to_exact_costs()
        return self.compute_gains(candidates, rounding_constant)

    def add_center(self, candidate: int) -> None:
        self._seeds.append(int(self._candidates[candidate]))
        self._backend.xp.minimum(self.closest, self._costs[candidate], out=self.closest)
