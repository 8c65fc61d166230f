"""Searches for DBSCAN's radius, upward from the knee of the k-dist graph.

At the knee, dense clusters that touch are still apart, but the fringe of a large cluster is a cloud of
fragments, and a cluster of uniform density can be in pieces. So the radius grows until density peaks merge.
If the clusters stay the same over a wide range before that, they are well separated and the radius comes from
that range. Otherwise it grows only as far as it absorbs fragments.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._cluster.dbscan.algorithm import run_dbscan
from gpuclust._neighbors.protocol import Neighborhoods

KNEE_TRIM_FRACTION = 0.005  # the top of the k-dist graph, left out so that no outlier flattens the rest
MAX_TRIALS = 32
STABLE_TRIALS = 3  # clusters that are the same in so many consecutive trials are well separated
# The rest were set on generated tables of well-separated clusters, and of dozens that touch.
PEAK_SIGMAS = 4.0  # a peak row's neighbor count exceeds that of a core row by so many Poisson deviations
MIN_PEAK_FRACTION = 0.1  # of the rows; uniform rows have fewer peak rows by chance
MAX_MERGED_PEAK_FRACTION = 0.1  # of the peak rows, on the way to well-separated clusters
MAX_ABSORBED_PEAK_FRACTION = 0.01  # of the peak rows, among absorbed fragments
MAX_SPLIT_FRACTION = 0.2  # of the clustered rows, that split off at the next smaller radius
MIN_PERSISTENT_CLUSTERS = MIN_PERSISTENT_SIZE = 12  # with fewer or smaller ones, it is low by chance
MAX_NOISE_FRACTION = 0.02  # of the rows, outside well-separated clusters
LARGE_CLUSTER_FRACTION = 0.1  # of the size of the median row's cluster
MAX_FRAGMENT_SIZE = 6  # in multiples of `min_samples` distinct rows


def find_knee(sorted_distances: np.ndarray) -> float:
    """The point of the k-dist graph that lies farthest below the straight line between its ends."""
    curve = sorted_distances[: len(sorted_distances) - int(KNEE_TRIM_FRACTION * len(sorted_distances))]
    line = np.linspace(curve[0], curve[-1], len(curve))
    # Take the last maximum, so that a curve above the line, which has no knee, returns its upper end.
    return float(curve[len(curve) - 1 - (line - curve)[::-1].argmax()])


class Trial:
    """DBSCAN's clusters at one radius."""

    def __init__(self, eps: float, labels: np.ndarray, core_rows: np.ndarray, fragment_size: float) -> None:
        self.eps, self.labels = eps, labels
        self.sizes = sizes = np.bincount(labels + 1)[1:]
        self.cluster_count, self.noise_count = len(sizes), len(labels) - int(sizes.sum())
        self.representatives = np.empty(len(sizes), np.int64)  # a core row is core at every larger radius
        self.representatives[labels[core_rows]] = core_rows
        ascending = np.sort(sizes)
        median_size = ascending[ascending.cumsum().searchsorted(sizes.sum() / 2)] if len(sizes) else 0
        self.is_large = sizes >= LARGE_CLUSTER_FRACTION * median_size
        self.is_fragment = ~self.is_large & (sizes <= fragment_size)
        self.main_count = int((~self.is_fragment).sum())
        self.covers_rows = sizes[~self.is_fragment].sum() >= (1 - MAX_NOISE_FRACTION) * len(labels)

    def sum_merged_weight(self, earlier: "Trial", weights: np.ndarray) -> float:
        """The total of `weights` over the clusters of `earlier` that have merged with a heavier one."""
        heaviest = np.zeros(self.cluster_count)
        np.maximum.at(heaviest, self.labels[earlier.representatives], weights.astype(np.float64))
        return float(weights.sum() - heaviest.sum())


class SearchResult(NamedTuple):
    eps: float
    is_separated: bool  # whether it gives two or more well-separated clusters


@dataclass
class EpsSearch:
    backend: Backend
    build_graph: Callable[[float], Neighborhoods]
    find_dense_rows: Callable[[float, int], np.ndarray]  # (eps, n) -> mask of rows with n or more neighbors
    min_samples: int
    multiplicity: float  # how often a typical distinct row occurs
    growth: float  # the ratio of consecutive radii

    def find_eps(self, start_eps: float, k: float) -> SearchResult:
        """Search from `start_eps`, within which a row at the edge of a cluster has `k` distinct rows."""
        trials = self._run_trials(start_eps)
        first = previous = next(trials)
        peak_counts = self._count_peak_rows(first, k)
        best, stable_count = first, 1
        for trial in trials:
            merged_fraction = trial.sum_merged_weight(first, peak_counts) / max(1, peak_counts.sum())
            if merged_fraction > MAX_MERGED_PEAK_FRACTION:
                break
            is_intact = not trial.sum_merged_weight(first, first.is_large)
            if (
                is_intact
                and merged_fraction <= MAX_ABSORBED_PEAK_FRACTION
                and self._is_improvement(trial, best)
            ):
                best = trial
            is_stable = previous.covers_rows and trial.main_count == previous.main_count > 1
            stable_count = stable_count + 1 if is_stable else 1
            if stable_count == STABLE_TRIALS:
                return SearchResult(self._refine_separated(previous, trial, trials), True)
            previous = trial
        return SearchResult(best.eps, False)

    def _run_trials(self, eps: float) -> Iterator[Trial]:
        """At growing radii, until one cluster holds nearly all rows and no other can appear."""
        for _ in range(MAX_TRIALS):
            clustering = run_dbscan(self.backend, self.build_graph(eps), None, self.min_samples, lambda: None)
            labels, core_rows = map(self.backend.to_host, clustering)
            fragment_size = MAX_FRAGMENT_SIZE * self.min_samples * self.multiplicity
            yield (trial := Trial(eps, labels, core_rows, fragment_size))
            if trial.cluster_count == 1 and trial.covers_rows:
                return
            eps *= self.growth

    def _count_peak_rows(self, trial: Trial, k: float) -> np.ndarray:
        """For each cluster, its rows that are much denser than a core row has to be.

        Clusters of a few dozen rows have no such rows, so all their rows count if they are persistent.
        """
        min_count = math.ceil(self.multiplicity * (k + PEAK_SIGMAS * math.sqrt(k)))
        rows = np.flatnonzero(self.find_dense_rows(trial.eps, min_count))
        if len(rows) >= MIN_PEAK_FRACTION * len(trial.labels):
            return np.bincount(trial.labels[rows], minlength=trial.cluster_count)
        return trial.sizes if self._is_persistent(trial) else np.zeros_like(trial.sizes)

    def _is_persistent(self, trial: Trial) -> bool:
        """Whether its clusters shrink whole at a smaller radius. Pieces of a uniform cluster split again."""
        if trial.cluster_count < MIN_PERSISTENT_CLUSTERS or np.median(trial.sizes) < MIN_PERSISTENT_SIZE:
            return False
        smaller = next(self._run_trials(trial.eps / self.growth))
        split_count = trial.sum_merged_weight(smaller, smaller.sizes)
        return split_count < MAX_SPLIT_FRACTION * int(smaller.sizes.sum())

    def _is_improvement(self, trial: Trial, best: Trial) -> bool:
        """Whether it absorbs fragments or the clusters' fringes, as opposed to a background of noise."""
        if round(math.log(trial.eps / best.eps, self.growth)) >= STABLE_TRIALS:
            return False
        if trial.cluster_count == best.cluster_count:
            return 2 * trial.noise_count < best.noise_count
        return trial.cluster_count < best.cluster_count

    def _refine_separated(self, previous: Trial, last: Trial, trials: Iterator[Trial]) -> float:
        """While the clusters of `last` stay apart, find the longest run of radii with one cluster count.

        In it, the last fragments have been absorbed and small sparse clusters have appeared.
        """
        results, trial = [(previous.cluster_count, previous.eps), (last.cluster_count, last.eps)], last
        while trial.is_fragment.any() or trial.noise_count >= self.min_samples:
            following = next(trials, None)
            if following is None or following.sum_merged_weight(last, ~last.is_fragment):
                runs = [list(run) for _, run in groupby(results, key=lambda result: result[0])]
                best_run = max(reversed(runs), key=len)
                return best_run[min(1, len(best_run) - 1)][1]
            trial = following
            results.append((trial.cluster_count, trial.eps))
        return next(eps for n_rows, eps in results if n_rows == trial.cluster_count)
