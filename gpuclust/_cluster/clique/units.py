"""Finds the dense units of every subspace, level by level.

There are far fewer units than rows, so units are joined on the host and only counted on the backend.

Agrawal, Gehrke, Gunopulos and Raghavan, "Automatic subspace clustering of high dimensional data for data
mining applications", 1998.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuclust._cluster.clique.protocol import Cells

BATCH_ITEMS = 2**20  # of the candidates joined and counted in one batch: tens of megabytes
MAX_CELLS_PER_CANDIDATE = 16  # the host scans this many cells in the time that it takes to list one
MAX_PRUNING_CUTS = 512  # only the largest differences in coverage are tried, which keeps pruning linear


Joins = tuple[np.ndarray, np.ndarray, np.ndarray]  # two indices into a level, and the rows in both units


class SearchLimits(NamedTuple):
    units: int  # dense units in all levels
    pairs: int  # candidates of two dimensions, which grow only with the square of the width
    candidates: int  # in any higher level


class Level(NamedTuple):
    """The dense units of k dimensions, in lexicographic order. `protocol` defines items and units."""

    units: np.ndarray  # (u, k)
    faces: np.ndarray  # (u, k): the index in the level below of the unit without each of its items
    keys: np.ndarray  # the last face times the number of items, plus the last item; they ascend
    subspaces: np.ndarray  # the lexicographic rank of the unit's columns
    counts: np.ndarray

    def find_keys(self, keys: np.ndarray) -> np.ndarray:
        """The indices of the units with `keys`, or -1."""
        index = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return np.where(self.keys[index] == keys, index, -1)

    def select_units(self, selected: np.ndarray) -> "Level":
        return Level._make(array[selected] for array in self)


class SearchLimitError(Exception):
    """The level with `dimensions` columns exceeds one of the `SearchLimits`, as `description` says."""

    def __init__(self, dimensions: int, description: str) -> None:
        self.dimensions, self.description = dimensions, description


def compute_min_dense_count(threshold: float, n_rows: int) -> int:
    """The smallest count whose fraction of `n_rows` exceeds `threshold`. A product could round either way."""
    estimate = int(threshold * n_rows)
    return next(count for count in range(max(1, estimate - 1), estimate + 3) if count / n_rows > threshold)


def _compute_code_length(coverages: np.ndarray, repeats: np.ndarray) -> float:
    """The bits needed to encode the mean of `coverages` and each one's deviation from it."""
    if not len(coverages):
        return 0.0
    mean = -(-int(coverages @ repeats) // int(repeats.sum()))
    return float(np.log2(mean) + (np.log2(np.maximum(abs(coverages - mean), 1)) * repeats).sum())


def find_min_coverage(coverages: np.ndarray) -> int:
    """The lowest coverage above the minimum-description-length cut. Equal ones stay together."""
    values, repeats = np.unique(coverages, return_counts=True)
    cuts = [0, *np.sort(np.argsort(-np.diff(values), kind="stable")[:MAX_PRUNING_CUTS] + 1)]
    code_lengths = [
        _compute_code_length(values[:index], repeats[:index])
        + _compute_code_length(values[index:], repeats[index:])
        for index in cuts
    ]
    return int(values[cuts[np.argmin(code_lengths)]])


def _prune_level(level: Level) -> Level:
    coverages = np.bincount(level.subspaces, level.counts).astype(np.int64)
    return level.select_units(coverages[level.subspaces] >= find_min_coverage(coverages[coverages > 0]))


def _batch_pairs(
    first_partners: np.ndarray, n_partners: np.ndarray, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In batches, each index i paired with ``n_partners[i]`` indices from ``first_partners[i]`` on."""
    starts = np.append(0, n_partners.cumsum())
    splits = starts.searchsorted(np.arange(batch_size, starts[-1], batch_size))
    for low, high in pairwise([0, *splits, len(n_partners)]):
        shifts = np.repeat(first_partners[low:high] - starts[low:high], n_partners[low:high])
        yield np.repeat(np.arange(low, high), n_partners[low:high]), np.arange(*starts[[low, high]]) + shifts


@dataclass
class DenseUnitSearch:
    cells: Cells
    is_varying: np.ndarray  # per column: whether it is searched
    max_dimensions: int
    limits: SearchLimits
    prune: bool = False

    def __post_init__(self) -> None:
        self.n_items = len(self.is_varying) * self.cells.n_intervals

    def find_levels(
        self, min_counts: Sequence[int], on_progress: Callable[[], None]
    ) -> tuple[list[Level], int]:
        """Return the levels, and the first of the ascending `min_counts` that stays within the limits.

        A unit is dense if it has at least that many rows. Lower levels may retain units that were dense only
        by an earlier count.
        """
        levels: list[Level] = []
        remaining_counts = deque(min_counts)
        while len(levels) < self.max_dimensions:
            try:
                level = (
                    self._build_next_level(levels, remaining_counts)
                    if levels
                    else self._build_first_level(remaining_counts[0])
                )
            except SearchLimitError:
                remaining_counts.popleft()
                if not remaining_counts:
                    raise
                continue
            if not len(level.keys):
                break
            levels.append(_prune_level(level) if self.prune else level)
            on_progress()
        return levels, remaining_counts[0]

    def _build_first_level(self, min_count: int) -> Level:
        columns, n_intervals = np.arange(len(self.is_varying)), self.cells.n_intervals
        counts = self.cells.count_tables(columns[:, None]).ravel()
        items = np.flatnonzero((counts >= min_count) & np.repeat(self.is_varying, n_intervals))
        if len(items) > self.limits.units:
            raise SearchLimitError(1, f"over {self.limits.units:,} dense units")
        units = items.astype(np.int32)[:, None]
        return Level(units, np.zeros_like(units), items, items // n_intervals, counts[items])

    def _collect_dense_joins(self, levels: list[Level], min_counts: deque[int]) -> Joins:
        """Drop the first of `min_counts` while its units exceed the limit, without counting any again."""

        def count_dense(counts: Iterable[np.ndarray]) -> int:
            return sum(int(np.count_nonzero(each >= min_counts[0])) for each in counts)

        batches: list[Joins] = []
        all_counts = [level.counts for level in levels]
        unit_count = count_dense(all_counts)
        for batch in self._find_dense_joins(levels[-1], min_counts[0]):
            batches.append(batch)
            all_counts.append(batch[2])
            unit_count += count_dense(all_counts[-1:])
            while unit_count > self.limits.units:
                if len(min_counts) == 1:
                    raise SearchLimitError(len(levels) + 1, f"over {self.limits.units:,} dense units")
                min_counts.popleft()
                unit_count = count_dense(all_counts)
        left, right, counts = map(np.concatenate, zip(*batches, strict=True))
        is_dense = counts >= min_counts[0]
        return left[is_dense], right[is_dense], counts[is_dense]

    def _build_next_level(self, levels: list[Level], min_counts: deque[int]) -> Level:
        lower_level = levels[-1]
        left, right, counts = self._collect_dense_joins(levels, min_counts)
        if (left[1:] < left[:-1]).any():  # tables yield them by subspace
            order = left.argsort(kind="stable")
            left, right, counts = left[order], right[order], counts[order]
        units, subspaces = self._join_units(lower_level, left, right)
        faces = [self._find_faces(lower_level, left, units[:, -1], j) for j in range(len(levels) - 1)] + [
            right,
            left,
        ]
        ranks = np.unique(subspaces, return_inverse=True)[1]
        return Level(units, np.array(faces, np.int32).T, left * self.n_items + units[:, -1], ranks, counts)

    def _find_dense_joins(self, level: Level, min_count: int) -> Iterator[Joins]:
        """In batches, the pairs of dense units of `level` that make a dense unit.

        Candidates differ only in their last items, and in those items' columns.
        """
        dense, dimensions = np.flatnonzero(level.counts >= min_count), level.units.shape[1] + 1
        keys, n_intervals = level.keys[dense], self.cells.n_intervals
        first = keys.searchsorted((keys // n_intervals + 1) * n_intervals)
        partners = keys.searchsorted((keys // self.n_items + 1) * self.n_items) - first
        n_candidates = int(partners.sum())
        if n_candidates > (self.limits.pairs if dimensions == 2 else self.limits.candidates):
            raise SearchLimitError(dimensions, f"{n_candidates:,} candidate units")
        if dimensions == 2 and n_candidates:
            columns = np.unique(keys // n_intervals)
            n_units = n_candidates / math.comb(len(columns), 2)
            if n_intervals**2 <= MAX_CELLS_PER_CANDIDATE * n_units and self.cells.prefers_tables(n_units, 2):
                yield from self._scan_pair_tables(level, columns, min_count)
                return
        for left, right in _batch_pairs(first, partners, BATCH_ITEMS // dimensions):
            left, right = self._filter_by_dense_faces(level, dense[left], dense[right], min_count)
            units, subspaces = self._join_units(level, left, right)
            counts = self.cells.count_units(units, subspaces) if len(units) else np.empty(0, np.int64)
            selected = np.flatnonzero(counts >= min_count)
            yield left[selected], right[selected], counts[selected]

    def _scan_pair_tables(self, level: Level, columns: np.ndarray, min_count: int) -> Iterator[Joins]:
        """The dense cells of all pairs of `columns`, which are found without listing the candidates.

        Both items of a dense cell are dense, and pruning drops whole columns, so `level` has them.
        """
        n_intervals, following = self.cells.n_intervals, np.arange(1, len(columns) + 1)
        for pair in _batch_pairs(following, len(columns) - following, max(1, BATCH_ITEMS // n_intervals**2)):
            if len(subspaces := columns[np.column_stack(pair)]):
                tables = self.cells.count_tables(subspaces)
                subspace, cell = divmod(np.flatnonzero(tables >= min_count), n_intervals**2)
                items = subspaces[subspace].T * n_intervals + np.array(divmod(cell, n_intervals))
                yield level.find_keys(items[0]), level.find_keys(items[1]), tables[subspace, cell]

    def _find_faces(self, level: Level, left: np.ndarray, last: np.ndarray, j: int) -> np.ndarray:
        """The index in `level` of each unit `left` with item `j` removed and `last` appended, or -1."""
        return level.find_keys(level.faces[:, j][left].astype(np.int64) * self.n_items + last)

    def _filter_by_dense_faces(
        self, level: Level, left: np.ndarray, right: np.ndarray, min_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        for j in range(level.units.shape[1] - 1):
            face = self._find_faces(level, left, level.units[:, -1][right], j)
            selected = np.flatnonzero((face >= 0) & (level.counts[face] >= min_count))
            left, right = left[selected], right[selected]
        return left, right

    def _join_units(self, level: Level, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The units that the pairs form, and integers that order their subspaces."""
        last = level.units[:, -1][right]
        subspaces = level.subspaces[left] * len(self.is_varying) + last // self.cells.n_intervals
        return np.column_stack([level.units.take(left, axis=0), last]), subspaces
