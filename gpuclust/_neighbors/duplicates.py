"""Searches only the distinct rows, if a sample shows that most rows are copies. For the CPU backend."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._neighbors.knn import allocate_heaps
from gpuclust._neighbors.ordering import project_rows
from gpuclust._neighbors.protocol import NO_LABEL, Neighborhoods
from gpuclust_kernels.neighbors.duplicates import expand_groups, flag_group_start

MIN_PRODUCTS_FOR_GROUPS = 2**26  # rows x rows x columns; in a smaller search, the sample's time would show
# A sample of c sqrt(n) rows that have m copies each holds about c**2 (m - 1) / 2 equal pairs, so this many
# show about 3 copies. With few distinct rows, the sample holds larger groups than pairs.
SAMPLE_FACTOR, MIN_SAMPLE_PAIRS, MAX_DISTINCT_FRACTION = 8, 56, 0.6
MAX_K_WITHOUT_INDICES = 64  # expanding groups stores k neighbors for each, where the plain search stores one


class RowGroups(NamedTuple):
    """Groups of equal rows, in the order of their first rows. Equal rows may be in several groups."""

    distinct: Rows  # one for each group
    group_indices: Array  # of each row


def _has_many_copies(backend: CompiledBackend, values: Array) -> bool:
    n_samples = min(len(values), int(SAMPLE_FACTOR * math.sqrt(len(values))))
    sample = values[np.random.default_rng(0).choice(len(values), n_samples, replace=False)]
    counts = np.unique_counts(project_rows(backend, sample)).counts
    return len(counts) <= MAX_DISTINCT_FRACTION * n_samples or (counts == 2).sum() >= MIN_SAMPLE_PAIRS


def find_row_groups(backend: CompiledBackend, X: Rows, metric: Metric, n_others: int) -> RowGroups | None:
    """Return None unless grouping `X` is likely to shorten a search against `n_others` rows."""
    is_large = backend.name == "cpu" and X.values.size * n_others >= MIN_PRODUCTS_FOR_GROUPS
    if not (is_large and metric.is_zero_transitive and _has_many_copies(backend, X.values)):
        return None
    order, is_start = project_rows(backend, X.values).argsort(), np.empty(len(X), bool)
    backend.for_each(flag_group_start, len(X), 5 + X.values.shape[1] / 2, X.values, order, is_start)
    first_rows = np.minimum.reduceat(order, np.flatnonzero(is_start))
    ranks = np.empty(len(first_rows), np.int32)
    ranks[first_rows.argsort()] = np.arange(len(first_rows))
    first_rows.sort()
    group_indices = np.empty(len(X), np.int32)
    group_indices[order] = ranks[is_start.cumsum() - 1]
    return RowGroups(backend.make_rows(X.values[first_rows], metric), group_indices)


def reduce_minima(values: Array, indices: Array, length: int) -> Array:
    """Return the minimum of the int32 `values` at each of `indices`, or NO_LABEL."""
    minima = np.full(length, NO_LABEL, np.int32)
    np.minimum.at(minima, indices, values)
    return minima


class GroupedNeighborhoods:
    """The neighborhoods of all rows, from the `graph` of the distinct ones."""

    def __init__(self, groups: RowGroups, graph: Neighborhoods) -> None:
        self._graph, self._n_groups = graph, len(graph.order)
        self._positions = graph.order.argsort()[groups.group_indices]  # in `graph`, of each row's group
        self.order = np.arange(len(self._positions), dtype=np.int32)

    def _find_masked_groups(self, row_mask: Array) -> Array:
        return np.bincount(self._positions[row_mask], minlength=self._n_groups) > 0

    def sum_neighbor_weights(self, weights: Array | None, early_exit_weight: float) -> Array:
        group_weights = np.bincount(self._positions, weights).astype(np.float64)
        sums = self._graph.sum_neighbor_weights(group_weights, early_exit_weight)
        return (sums.astype(np.int32) if weights is None else sums)[self._positions]

    def find_components(self, is_core: Array) -> Array:
        component_ids = self._graph.find_components(self._find_masked_groups(is_core))[self._positions]
        lowest_rows = reduce_minima(self.order[is_core], component_ids[is_core], self._n_groups)
        return np.where(is_core, lowest_rows[component_ids], self.order)

    def find_min_neighbor_label(self, labels: Array, query_mask: Array) -> Array:
        group_labels = reduce_minima(labels, self._positions, self._n_groups)
        min_labels = self._graph.find_min_neighbor_label(group_labels, self._find_masked_groups(query_mask))
        return min_labels[self._positions]


def find_nearest_by_groups(
    search: Callable[[CompiledBackend, Rows, Rows, Metric, int, bool], tuple[Array, Array]],
    backend: CompiledBackend,
    queries: Rows,
    X: Rows,
    metric: Metric,
    k: int,
    has_indices: bool,
) -> tuple[Array, Array]:
    """Return what `search` does for the other arguments, from the distinct rows of `X` if it has copies.

    A group's first row precedes its others, so the k nearest rows are in the k nearest groups.
    """
    can_expand = has_indices or k <= MAX_K_WITHOUT_INDICES
    if not (groups := can_expand and find_row_groups(backend, X, metric, len(queries))):
        return search(backend, queries, X, metric, k, has_indices)
    distinct, group_indices = groups
    searched = distinct if queries is X else queries
    nearest_groups = search(backend, searched, distinct, metric, min(k, len(distinct)), True)
    starts = np.concatenate([[0], np.bincount(group_indices).cumsum()])
    members = np.sort(group_indices.astype(np.int64) << 32 | np.arange(len(X))).astype(np.int32)
    heaps = allocate_heaps(np, len(nearest_groups[0]), k)
    backend.for_each(expand_groups, len(heaps.indices), 10 * k, nearest_groups, starts, members, heaps)
    indices, distances = heaps.indices, heaps.distances
    if not has_indices:
        return indices[:0], distances[group_indices if queries is X else slice(None), -1]
    if queries is X:
        return backend.take(indices, group_indices), backend.take(distances, group_indices)
    return indices, distances
