"""DIANA in NumPy. It recomputes all distances of each cluster."""

import heapq
from collections.abc import Callable

import numpy as np

from gpuclust._backends.data import Metric, PrecomputedDistances, Rows
from gpuclust._cluster.diana.protocol import TIE_TOLERANCE, Splits
from gpuclust._distances.reference import compute_exact_distance, split_row_blocks


class ReferenceDivisiveSolver:
    def __init__(self, X: Rows | PrecomputedDistances, metric: Metric) -> None:
        self._X, self._metric = X, metric

    def _compute_distances(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        X, rows = self._X, rows[:, None]
        if isinstance(X, Rows):
            return compute_exact_distance(X.values[rows], X.values[others], self._metric)
        offsets = X.starts[np.minimum(rows, others)] + np.maximum(rows, others)
        return np.where(rows == others, 0, X.values[np.where(rows == others, 0, offsets)].astype(np.float64))

    def _compute_stats(self, rows: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the diameter, and each row's sum of distances and distance to its nearest other row."""
        diameter, totals, nearest = 0.0, np.empty(len(rows)), np.empty(len(rows))
        for block in split_row_blocks(len(rows), len(rows)):
            distances = self._compute_distances(rows[block], rows)
            diameter, totals[block] = max(diameter, float(distances.max())), distances.sum(axis=1)
            nearest[block] = np.where(rows[block, None] == rows, np.inf, distances).min(axis=1)
        return diameter, totals, nearest

    def _split_by_average(self, rows: np.ndarray, totals: np.ndarray, index: int) -> np.ndarray:
        in_splinter = np.zeros(len(rows), bool)
        sums = 0.0
        tolerance = TIE_TOLERANCE * totals.max() / (len(rows) - 1)
        for splinter_size in range(1, len(rows)):
            in_splinter[index] = True
            if splinter_size == len(rows) - 1:
                break
            sums = sums + self._compute_distances(rows[[index]], rows)[0]
            excess = np.where(
                in_splinter, -np.inf, (totals - sums) / (len(rows) - splinter_size - 1) - sums / splinter_size
            )
            if excess.max() <= tolerance:
                break
            index = int((excess >= excess.max() - tolerance).argmax())
        return in_splinter

    def _split_by_nearest(self, rows: np.ndarray, nearest: np.ndarray, index: int) -> np.ndarray:
        """Return the splinter group's mask. A row is eligible once one of its nearest rows has moved."""
        in_splinter, is_eligible, cursor = np.zeros(len(rows), bool), np.zeros(len(rows), bool), 0
        for _ in range(len(rows) - 1):
            in_splinter[index] = True
            is_eligible |= self._compute_distances(rows[[index]], rows)[0] <= nearest
            eligible = np.flatnonzero(is_eligible & ~in_splinter)
            if not len(eligible):
                break
            index = cursor = int(eligible[(eligible >= cursor).argmax()])
        return in_splinter

    def split(
        self, by_nearest: bool, min_diameter: float, max_splits: int, on_progress: Callable[[], None]
    ) -> Splits:
        order = np.arange(len(self._X))
        splits: list[tuple[int, int, int, float]] = []
        queue: list[tuple[float, int, int, int, np.ndarray, np.ndarray]] = []

        def push_cluster(start: int, stop: int) -> None:
            if stop - start > 1:
                diameter, totals, nearest = self._compute_stats(order[start:stop])
                heapq.heappush(queue, (-diameter, order[start], start, stop, totals, nearest))

        push_cluster(0, len(order))
        while queue and -queue[0][0] >= min_diameter and len(splits) < max_splits:
            key, _, start, stop, totals, nearest = heapq.heappop(queue)
            rows, first = order[start:stop], int((totals >= totals.max() * (1 - TIE_TOLERANCE)).argmax())
            in_splinter = (
                self._split_by_nearest(rows, nearest, first)
                if by_nearest
                else self._split_by_average(rows, totals, first)
            )
            order[start:stop], cut = (
                np.r_[rows[in_splinter], rows[~in_splinter]],
                start + int(in_splinter.sum()),
            )
            splits.append((start, cut, stop, -key))
            push_cluster(start, cut)
            push_cluster(cut, stop)
            on_progress()
        starts, cuts, stops, diameters = np.reshape(splits, (-1, 4)).T
        return Splits(
            order, starts.astype(np.int64), cuts.astype(np.int64), stops.astype(np.int64), diameters
        )
