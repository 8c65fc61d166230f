"""The primitives of HDBSCAN in plain NumPy: Prim's algorithm, and loops over the nodes of a tree."""

import numpy as np

from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._cluster.hdbscan.protocol import Edges, Neighbors
from gpuclust._distances.reference import compute_exact_distance


class ReferenceGraph:
    def __init__(self, X: Rows | PrecomputedDistances, metric: Metric) -> None:
        self.X, self.order, self._metric = X, np.arange(len(X), dtype=np.int32), metric

    def _compute_distances(self, i: int) -> np.ndarray:
        X = self.X
        if isinstance(X, Rows):
            return compute_exact_distance(X.values[i], X.values, self._metric)
        entries = slice(*X.starts[i : i + 2])
        if X.is_dense:
            return np.maximum(X.values[entries], X.values[i :: len(X)], dtype=np.float64)
        distances = np.full(len(X), np.inf)
        distances[X.columns[entries]] = X.values[entries]
        return distances

    def build_forest(
        self, core_distances: np.ndarray, neighbors: Neighbors | None
    ) -> tuple[Edges, np.ndarray]:
        rows, last, is_outside = self.order, 0, self.order > 0
        lengths, sources = np.full(len(rows), np.inf), np.zeros_like(rows)
        while is_outside.any():
            new_lengths = np.maximum(self._compute_distances(last), core_distances).clip(core_distances[last])
            is_shorter = is_outside & (new_lengths < lengths)
            lengths[is_shorter], sources[is_shorter] = new_lengths[is_shorter], last
            last = rows[is_outside][lengths[is_outside].argmin()]
            is_outside[last] = False
        has_edge = lengths < np.inf
        return Edges(sources[has_edge], rows[has_edge], lengths[has_edge]), rows[~has_edge]


class ReferenceTreePasses:
    def find_roots(self, parents: np.ndarray) -> np.ndarray:
        return self.propagate_maximum(parents, parents.copy())

    def propagate_maximum(self, parents: np.ndarray, values: np.ndarray) -> np.ndarray:
        for node in reversed(range(len(parents))):
            values[node] = max(values[node], values[parents[node]])
        return values

    def reduce_subtrees(self, parents: np.ndarray, values: np.ndarray, operation: np.ufunc) -> np.ndarray:
        for node, parent in enumerate(parents[:-1]):
            values[parent] = operation(values[parent], values[node])
        return values

    def compare_stabilities(self, parents: np.ndarray, stabilities: np.ndarray, factor: float) -> np.ndarray:
        totals = np.zeros(len(parents))
        for node, parent in enumerate(parents[:-1]):
            totals[parent] += max(stabilities[node], totals[node])
        return totals <= stabilities * factor
