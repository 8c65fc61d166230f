"""Textbook AGNES: repeatedly merge the closest pair in a matrix of all linkage distances."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._backends.reference import sum_columns
from gpuclust._cluster.agnes.bookkeeping import ArrayBookkeeping
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, NON_REDUCIBLE_LINKAGES, Merges, ReportProgress
from gpuclust._distances.reference import compute_exact_distance

_LOW_31 = 2**31 - 1


def _hash_indices(values: np.ndarray) -> np.ndarray:
    values = (values & _LOW_31) * 0x5BD1E995 & _LOW_31
    values = (values ^ values >> 15) * 0x2C1B3C6D & _LOW_31
    return values ^ values >> 14


def _compute_ranks(a: Any, b: Any, is_hashed: bool) -> np.ndarray:
    low, high = np.minimum(a, b), np.maximum(a, b)
    return _hash_indices(_hash_indices(low) + high) << 31 | low if is_hashed else low << 31 | high


def _compute_ward_factor(a: Any, b: Any) -> np.ndarray:
    return 2 * (a * b) / (a + b)


def _apply_lance_williams(
    linkage: str, distances: np.ndarray, weights: np.ndarray, a: int, b: int, fraction: float
) -> Any:
    """The distance of every cluster to the union of `a` and `b`, in which `b` has weight `fraction`."""
    merge_distance = distances[a, b]
    if linkage == "complete":
        return np.maximum(distances[a], distances[b])
    if linkage == "ward":
        excess = (distances[a] - merge_distance) * (weights[a] + weights) + (
            distances[b] - merge_distance
        ) * (weights[b] + weights)
        return merge_distance + excess / (weights[a] + weights[b] + weights)
    mean = distances[a] + (distances[b] - distances[a]) * fraction
    return (
        np.maximum(mean - merge_distance * (fraction * (1 - fraction)), 0)
        if linkage in CENTROID_LINKAGES
        else mean
    )


class _Centroids:
    """Each centroid is one of its rows plus an offset, which keeps its precision far from the origin."""

    def __init__(self, X: np.ndarray) -> None:
        self._anchors, self._offsets = X.astype(np.float64), np.zeros(X.shape)

    def _compute_differences(self, i: Any, others: Any) -> np.ndarray:
        return (self._anchors[others] - self._anchors[i]) + (self._offsets[others] - self._offsets[i])

    def compute_sq_distances(self, i: Any, others: Any = slice(None)) -> np.ndarray:
        return sum_columns(np.square, self._compute_differences(i, others))

    def join_clusters(self, kept: int, removed: int, fraction: float) -> None:
        self._offsets[kept] += self._compute_differences(kept, removed) * fraction


class _DistanceTable:
    """All linkage distances, and the minimum of each row."""

    def __init__(self, distances: np.ndarray) -> None:
        np.fill_diagonal(distances, np.inf)
        self.distances, self._min_distances = distances, distances.min(axis=1)

    def find_closest_pair(self, ids: np.ndarray, is_hashed: bool) -> tuple[int, int]:
        rows = np.flatnonzero(self._min_distances == self._min_distances.min())
        indices, others = np.nonzero(self.distances[rows] == self._min_distances.min())
        best = _compute_ranks(ids[rows[indices]], ids[others], is_hashed).argmin()
        return int(rows[indices[best]]), int(others[best])

    def replace_pair(self, kept: int, removed: int, row: np.ndarray) -> None:
        alive = self._min_distances < np.inf
        stale = alive & (
            (self.distances[kept] == self._min_distances) | (self.distances[removed] == self._min_distances)
        )
        self.distances[kept] = self.distances[:, kept] = np.where(alive, row, np.inf)
        self.distances[removed] = self.distances[:, removed] = self.distances[kept, kept] = np.inf
        stale[[kept, removed]], self._min_distances = (
            True,
            np.minimum(self._min_distances, self.distances[kept]),
        )
        self._min_distances[stale] = self.distances[stale].min(axis=1)


def _combine_lengths(linkage: str, lengths: tuple[float, ...], weights: tuple[float, ...]) -> float:
    """The length of the edge that replaces two parallel ones, whose clusters had these `weights`."""
    (a, b), (a_weight, b_weight) = lengths, weights
    if linkage in ("single", "complete") or a == b:
        return max(a, b) if linkage == "complete" else min(a, b)
    mean = (a + b) / 2 if linkage == "weighted" else (a_weight * a + b_weight * b) / (a_weight + b_weight)
    return max(mean, min(a, b))


def _iter_edge_merges(
    linkage: str, weights: np.ndarray, edges: np.ndarray, lengths: np.ndarray
) -> Iterator[tuple[int, int, float]]:
    """Yield a row of either cluster, and their distance. `edges` are sorted by `lengths`."""
    while len(edges):
        shortest = lengths.argmin()
        kept, removed = edges[shortest]
        yield kept, removed, lengths[shortest]
        is_live = np.arange(len(edges)) != shortest
        to_kept = {edges[e].sum() - kept: e for e in np.flatnonzero((edges == kept).any(axis=1) & is_live)}
        for edge in np.flatnonzero((edges == removed).any(axis=1) & is_live):
            if (other := to_kept.get(edges[edge].sum() - removed)) is not None:
                shorter, longer = sorted((edge, other), key=lambda e: (lengths[e], e))
                is_live[longer], lengths[shorter] = (
                    False,
                    _combine_lengths(
                        linkage, (lengths[edge], lengths[other]), (weights[removed], weights[kept])
                    ),
                )
        edges, lengths = np.where(edges == removed, kept, edges)[is_live], lengths[is_live]
        weights[kept] += weights[removed]


def _iter_centroid_merges(
    linkage: str, weights: np.ndarray, edges: np.ndarray, centers: _Centroids
) -> Iterator[tuple[int, int, float]]:
    """As `_iter_edge_merges`, with squared distances."""
    nodes = np.arange(len(weights))
    while len(edges):
        distances = centers.compute_sq_distances(*edges.T)
        distances = distances * (_compute_ward_factor(*weights[edges.T]) if linkage == "ward" else 1)
        tied = edges[distances == distances.min()]
        pair = tied[np.lexsort(np.sort(nodes[tied]).T)[0]]
        kept, removed = sorted(pair, key=lambda row: (-weights[row], nodes[row]))
        yield kept, removed, distances.min()
        weights[kept], nodes[kept] = weights[kept] + weights[removed], nodes.max() + 1
        centers.join_clusters(kept, removed, 0.5 if linkage == "median" else weights[removed] / weights[kept])
        edges = np.where(edges == removed, kept, edges)
        edges = edges[edges[:, 0] != edges[:, 1]]


class ReferenceAgglomeration(ArrayBookkeeping):
    def __init__(self, backend: Backend, X: Rows | PrecomputedDistances, metric: Metric) -> None:
        self._backend, self._X, self._metric, self._rows = backend, X, metric, np.arange(len(X))

    def _compute_distances(self, i: int) -> np.ndarray:
        X, rows = self._X, self._rows
        if isinstance(X, Rows):
            return compute_exact_distance(X.values[i], X.values, self._metric)
        offsets = X.starts[np.minimum(i, rows)] + np.maximum(i, rows)
        return X.values[np.where(rows == i, 0, offsets)].astype(np.float64)

    def find_first_duplicates(self) -> np.ndarray:
        first_rows: dict[bytes, int] = {}
        return np.array(
            [first_rows.setdefault(row.tobytes(), i) for i, row in enumerate(self._X.values + 0)], np.int32
        )

    def build_spanning_tree(self, on_progress: ReportProgress) -> Merges:
        """Prim's algorithm."""
        rows, last, outside = self._rows, 0, self._rows > 0
        distances, sources = np.full(len(rows), np.inf), np.zeros_like(rows)
        while outside.any():
            new_distances = self._compute_distances(last)
            better = outside & (
                (new_distances < distances) | ((new_distances == distances) & (last < sources))
            )
            distances[better], sources[better] = new_distances[better], last
            tied = np.flatnonzero(outside & (distances == distances[outside].min()))
            last = tied[_compute_ranks(tied, sources[tied], is_hashed=False).argmin()]
            outside[last] = False
            on_progress(int(outside.sum()) + 1)
        ranks = _compute_ranks(rows, sources, is_hashed=False)
        return Merges(sources[1:].astype(np.int32), rows[1:].astype(np.int32), distances[1:], ranks[1:])

    def _compute_initial_distances(
        self, linkage: str, weights: np.ndarray, centers: _Centroids | None
    ) -> np.ndarray:
        distances = np.empty((len(weights), len(weights)))
        for i, weight in enumerate(weights):
            distances[i] = (
                centers.compute_sq_distances(i)
                if centers
                else self._compute_distances(i) ** (1 + (linkage in CENTROID_LINKAGES))
            )
            distances[i] *= _compute_ward_factor(weight, weights) if linkage == "ward" else 1
        return distances

    def merge_clusters(self, linkage: str, weights: np.ndarray, on_progress: ReportProgress) -> Merges:
        ids, weights, is_reducible = self._rows.copy(), weights.copy(), linkage not in NON_REDUCIBLE_LINKAGES
        centers = (
            _Centroids(self._X.values) if linkage in CENTROID_LINKAGES and isinstance(self._X, Rows) else None
        )
        table, merges = _DistanceTable(self._compute_initial_distances(linkage, weights, centers)), []
        for n_clusters in range(len(ids) - 1, 0, -1):
            kept, removed = sorted(
                table.find_closest_pair(ids, is_reducible), key=lambda i: (-weights[i], ids[i])
            )
            merges.append((ids[kept], ids[removed], table.distances[kept, removed]))
            total = weights[kept] + weights[removed]
            fraction = 0.5 if linkage in ("weighted", "median") else weights[removed] / total
            if centers:
                centers.join_clusters(kept, removed, fraction)
                row = centers.compute_sq_distances(kept) * (
                    _compute_ward_factor(total, weights) if linkage == "ward" else 1
                )
            else:
                with np.errstate(invalid="ignore"):  # between removed clusters
                    row = _apply_lance_williams(linkage, table.distances, weights, kept, removed, fraction)
            table.replace_pair(kept, removed, row)
            ids[kept], weights[kept] = min(ids[kept], ids[removed]), total
            on_progress(n_clusters)
        firsts, seconds, distances = map(np.array, zip(*merges, strict=True))
        # Only rounding can decrease them.
        distances = np.maximum.accumulate(distances) if is_reducible else distances
        return Merges(firsts.astype(np.int32), seconds.astype(np.int32), distances, self._rows[1:])

    def merge_along_edges(
        self, linkage: str, weights: np.ndarray, edges: np.ndarray, on_progress: ReportProgress
    ) -> Merges:
        X, merges = self._X, np.empty((len(self._rows) - 1, 3))
        if linkage in CENTROID_LINKAGES:
            steps = _iter_centroid_merges(linkage, weights.copy(), edges, _Centroids(X.values))
        else:
            lengths = (
                compute_exact_distance(X.values[edges[:, 0]], X.values[edges[:, 1]], self._metric)
                if isinstance(X, Rows)
                else X.values[X.starts[edges[:, 1]] + edges[:, 0]].astype(np.float64)
            )
            order = lengths.argsort(kind="stable")
            steps = _iter_edge_merges(linkage, weights.copy(), edges[order], lengths[order])
        for index, merge in enumerate(steps):
            merges[index] = merge
            on_progress(len(merges) - index)
        firsts, seconds = merges[:, :2].T.astype(np.int32)
        return Merges(firsts, seconds, merges[:, 2], self._rows[1:])


def build_linkage_matrix(firsts: np.ndarray, seconds: np.ndarray, heights: np.ndarray) -> np.ndarray:
    nodes, matrix = np.arange(len(heights) + 1), np.empty((len(heights), 4))
    for i, pair in enumerate(zip(firsts, seconds, strict=True)):
        low, high = sorted(nodes[list(pair)])
        members = (nodes == low) | (nodes == high)
        matrix[i], nodes[members] = (low, high, heights[i], members.sum()), len(nodes) + i
    return matrix
