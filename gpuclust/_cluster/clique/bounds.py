"""The ranges that an automatic grid may span. One outlier would squeeze the rest into one interval."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._cluster.clique.edges import EDGE_DISTANCE_STEPS, compute_edge_windows
from gpuclust._evaluation.criteria import iter_row_blocks

TAIL_FRACTIONS = (0.005, 0.05)  # of the rows, that may be outliers at each end of a column
MIN_ROWS_FOR_OUTLIERS = 20
MIN_CLUSTER_ROWS = 3  # of the sample: so many outliers may be a cluster, which only the full range can show


class Bounds(NamedTuple):
    """Both have a (low, high) for each column."""

    fences: np.ndarray  # a value beyond them is an outlier
    ranges: np.ndarray  # of the other values

    @classmethod
    def from_ranges(cls, ranges: np.ndarray) -> "Bounds":
        return cls(np.broadcast_to([-np.inf, np.inf], ranges.shape), ranges)

    @property
    def has_outliers(self) -> bool:
        return bool(np.isfinite(self.fences).any())

    def limit_edge_distances(self, edges: np.ndarray, edge_distances: np.ndarray) -> np.ndarray:
        """Cap the edge distances in place, such that no outer edge can be rounded past an outlier."""
        windows = compute_edge_windows(edges)
        for side, edge in enumerate([0, -1]):
            distances = abs(self.fences[:, side] - self.ranges[:, side])
            near = distances < windows
            edge_distances[near, edge, side] = distances[near] / windows[near] * EDGE_DISTANCE_STEPS
        return edge_distances


def find_inlier_ranges(
    backend: Backend, values: Array, columns: np.ndarray, fences: np.ndarray
) -> np.ndarray:
    """For each of `columns`, the lowest value from its lower fence on, and the highest up to its upper."""
    xp, indices, (low, high) = backend.xp, backend.to_device(columns), backend.to_device(fences.T)
    lowest, highest = xp.full(len(columns), np.inf), xp.full(len(columns), -np.inf)
    for rows in iter_row_blocks(backend, len(values), len(columns), 1):
        block = backend.cast(values[rows].take(indices, axis=1), np.float64)
        lowest = xp.minimum(lowest, xp.where(block >= low, block, np.inf).min(axis=0))
        highest = xp.maximum(highest, xp.where(block <= high, block, -np.inf).max(axis=0))
    return backend.to_host(xp.stack([lowest, highest], axis=1))


def find_outlier_rows(backend: Backend, values: Array, fences: np.ndarray) -> np.ndarray:
    """The ascending indices of the rows that have a value beyond `fences`."""
    (low, high), is_outlier = backend.to_device(fences.T), backend.xp.empty(len(values), bool)
    for rows in iter_row_blocks(backend, len(values), len(fences), 1):
        block = backend.cast(values[rows], np.float64)
        is_outlier[rows] = ((block < low) | (block > high)).any(axis=1)
    return backend.to_host(backend.xp.flatnonzero(is_outlier))


def list_candidate_bounds(
    sample: np.ndarray, ranges: np.ndarray, find_ranges: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> list[Bounds]:
    """Distinct bounds, the default first. `find_ranges(columns, fences)` is `find_inlier_ranges` on all rows.

    The fences lie one width beyond the interval that holds all but a tail of the `sample` at each end.
    """
    full = Bounds.from_ranges(ranges)
    if len(sample) < MIN_ROWS_FOR_OUTLIERS:
        return [full]
    ordered, candidates = np.sort(sample, axis=0).astype(np.float64), []
    for fraction in TAIL_FRACTIONS:
        tail_count = math.ceil(fraction * len(sample))
        low, high = ordered[tail_count], ordered[-1 - tail_count]
        fences, inlier_ranges = np.column_stack([low - (high - low), high + (high - low)]), ranges.copy()
        has_outliers = np.column_stack([ranges[:, 0] < fences[:, 0], ranges[:, 1] > fences[:, 1]])
        if len(columns := np.flatnonzero(has_outliers.any(axis=1))):
            inlier_ranges[columns] = find_ranges(columns, fences[columns])
        candidates.append(Bounds(np.where(has_outliers, fences, full.fences), inlier_ranges))
    low, high = candidates[0].fences.T
    if ((sample < low) | (sample > high)).any(axis=1).sum() >= MIN_CLUSTER_ROWS:
        candidates.append(full)
    return list({bounds.ranges.tobytes(): bounds for bounds in candidates}.values())
