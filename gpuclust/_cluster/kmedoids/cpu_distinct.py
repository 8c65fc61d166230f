"""Runs the table search on the distinct rows, each with the total weight of its copies."""

from dataclasses import replace

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Metric, Rows
from gpuclust._cluster.kmedoids.cpu_table import TableSwapSearch
from gpuclust._cluster.kmedoids.protocol import NO_MEDOID, AssigningSearch, SwapCandidates
from gpuclust_kernels.agnes.cpu_duplicates import find_first_duplicates

MIN_PRODUCTS_FOR_HASHING, OVERHEAD_COLUMNS = 4e6, 16  # of pairs and columns; in fewer, hashing would show
MAX_DISTINCT_FRACTION = 0.8  # with more, copying the rows takes about as long as it saves
PREFIX_COLUMNS = 8  # these are hashed first, because they usually show that the rows are distinct


def _group_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the first of each group of equal rows, and each row's group. Return None if copies are few."""
    n_rows, n_features = values.shape
    if n_rows**2 * (n_features + OVERHEAD_COLUMNS) < MIN_PRODUCTS_FOR_HASHING:
        return None
    for n_columns in sorted({min(PREFIX_COLUMNS, n_features), n_features}):
        first_duplicates = find_first_duplicates(np.ascontiguousarray(values[:, :n_columns]))
        is_first = first_duplicates == np.arange(n_rows)
        if np.count_nonzero(is_first) > MAX_DISTINCT_FRACTION * n_rows:
            return None
    return is_first.nonzero()[0], (is_first.cumsum() - 1)[first_duplicates]


class DistinctSwapSearch:
    """Candidates keep their order, so the swaps are those of a search on all rows."""

    def __init__(self, search: TableSwapSearch, group_indices: np.ndarray) -> None:
        self._search, self._group_indices = search, group_indices

    def set_medoids(self, medoids: np.ndarray) -> None:
        self._medoids = medoids.copy()
        self._search.set_medoids(np.where(medoids == NO_MEDOID, NO_MEDOID, self._group_indices[medoids]))

    def run_swap_pass(self, candidates: SwapCandidates, n_failures: int) -> tuple[int, int]:
        groups = candidates._replace(rows=self._group_indices[candidates.rows])
        counts, positions = self._search.run_swap_pass(groups, n_failures), self._search.get_swap_positions()
        self._medoids = np.where(positions < 0, self._medoids, candidates.rows[positions])
        return counts

    def get_medoids(self) -> np.ndarray:
        return self._medoids.copy()

    def get_assignment(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        slots, distances, is_tied = self._search.get_assignment()
        return slots[self._group_indices], distances[self._group_indices], is_tied[self._group_indices]


def make_table_search(
    backend: CompiledBackend, X: Rows, metric: Metric, weights: np.ndarray, k: int, n_pairs: float
) -> AssigningSearch | None:
    """Return None if the table search does not suit the input."""
    if not metric.is_zero_transitive:
        return None
    if (groups := _group_rows(X.values)) is None:
        return TableSwapSearch.try_create(backend, X, metric, weights, k, n_pairs)
    first_rows, group_indices = groups
    means, squares = (None if moments is None else moments[first_rows] for moments in (X.means, X.squares))
    distinct = replace(X, values=X.values[first_rows], means=means, squares=squares)
    totals = np.bincount(group_indices, np.full(len(X), weights))
    search = TableSwapSearch.try_create(backend, distinct, metric, totals, k, n_pairs * len(totals) / len(X))
    return search and DistinctSwapSearch(search, group_indices)
