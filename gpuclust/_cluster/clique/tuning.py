"""Chooses `n_intervals` and `density_threshold` by a grid search on a sample of the rows.

No fixed pair fits most inputs: a cluster needs cells about as wide as itself, and a threshold between its
density and that of its surroundings. A trial's score is the description length that its labels save.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import gammaln, kl_div, xlogy

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._cluster.clique.bounds import Bounds
from gpuclust._cluster.clique.clusters import Lattice
from gpuclust._cluster.clique.dispatch import make_grid
from gpuclust._cluster.clique.edges import compute_equal_edges
from gpuclust._cluster.clique.protocol import Cells
from gpuclust._cluster.clique.units import (
    DenseUnitSearch,
    SearchLimitError,
    SearchLimits,
    compute_min_dense_count,
)

INTERVALS = (3, 4, 5, 6, 7, 8, 10, 13, 16, 20)
THRESHOLDS = tuple(
    thousandths / 1000
    for thousandths in (1, 2, 3, 5, 7, 10, 15, 20, 30, 40, 50, 70, 90, 120, 150, 200, 250, 300, 400, 500)
)
DEFAULT_INTERVALS, DEFAULT_THRESHOLD = 10, 0.05  # for tables in which no trial finds anything
SAMPLE_ROWS = 4096  # a unit at the lowest threshold then has five
MIN_SAMPLE_ROWS_PER_UNIT = 2  # a unit of the sample with no more rows than this is never dense
TRIAL_LIMITS = SearchLimits(units=2**14, pairs=2**19, candidates=2**18)  # each takes some milliseconds
SIGNIFICANCE_NATS = 5.0  # uniform rows reach this about once in e**5 grids
# These four agreed best with the known groups of some forty real and generated tables, on a broad plateau.
N_QUANTILE_BINS = 8
PRIOR_ROWS = 8.0  # the weight that a column's overall histogram has in each label's own
LABEL_COST = 0.65  # below 1, so that a gap in a single column is worth a label
CHANCE_COST = 0.3  # nats for each row labelled by a cluster that uniform rows could have made


def sample_rows(n_rows: int, max_rows: int) -> np.ndarray:
    """A random sample, the same on every run."""
    if n_rows <= max_rows:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, max_rows, replace=False))


def sample_rows_except(n_rows: int, excluded_rows: np.ndarray) -> np.ndarray:
    """The rows that `sample_rows` would give if the ascending `excluded_rows` were deleted."""
    positions = sample_rows(n_rows - len(excluded_rows), SAMPLE_ROWS)
    return positions + (excluded_rows - np.arange(len(excluded_rows))).searchsorted(positions, side="right")


class MDLScorer:
    """Scores labels by the nats that they save in coding each column's quantile bin, less their own cost."""

    def __init__(self, sample: np.ndarray) -> None:
        n_rows, n_features = sample.shape
        quantiles = np.sort(sample, axis=0)[np.arange(1, N_QUANTILE_BINS) * n_rows // N_QUANTILE_BINS]
        self._bins = sum((sample > cut for cut in quantiles), np.arange(n_features) * N_QUANTILE_BINS)
        fractions = (
            np.bincount(self._bins.ravel(), minlength=n_features * N_QUANTILE_BINS).reshape(n_features, -1)
            / n_rows
        )
        self._fractions = np.maximum(fractions, 1e-9)

    def score_labels(self, owners: np.ndarray) -> float:
        _, labels, sizes = np.unique(owners, return_inverse=True, return_counts=True)
        cells = self._bins + labels[:, None] * self._fractions.size
        counts = np.bincount(cells.ravel(), minlength=len(sizes) * self._fractions.size)
        counts, prior = counts.reshape(len(sizes), *self._fractions.shape), PRIOR_ROWS * self._fractions
        log_ratios = (gammaln(counts + prior) - gammaln(prior) - counts * np.log(self._fractions)).sum(axis=2)
        log_ratios += (gammaln(PRIOR_ROWS) - gammaln(PRIOR_ROWS + sizes))[:, None]
        # With even odds, a label has a histogram of its own for a column, or shares the overall one.
        saved_nats = (np.logaddexp(log_ratios, 0) - np.log(2)).sum()
        return float(saved_nats + LABEL_COST * xlogy(sizes, sizes / len(owners)).sum())


def _is_significant(counts: Any, volumes: Any, dimensions: Any, cells: Cells) -> np.ndarray:
    """Whether, by a Chernoff bound, uniform rows would give no region of `volumes` units such `counts`."""
    n_features, n_rows = cells.bin_indices.shape
    expected = n_rows * volumes * float(cells.n_intervals) ** -dimensions
    log_n_tests = dimensions * np.log(cells.n_intervals * n_features)
    return (counts > expected) & (kl_div(counts, expected) > log_n_tests + SIGNIFICANCE_NATS)


def _score_thresholds(
    backend: Backend, search: DenseUnitSearch, thresholds: list[float], scorer: MDLScorer
) -> Iterator[tuple[float, float]]:
    """Score each of the ascending `thresholds` whose search stays within the limits and labels a row."""
    cells = search.cells
    thresholds_by_count = {
        compute_min_dense_count(threshold, cells.bin_indices.shape[1]): threshold for threshold in thresholds
    }
    try:
        levels, lowest = search.find_levels(list(thresholds_by_count), lambda: None)
    except SearchLimitError:
        return
    if not any(_is_significant(level.counts.max(), 1, k, cells) for k, level in enumerate(levels, 1)):
        return
    lattice = Lattice(levels, cells.n_intervals, len(search.is_varying))
    for min_count in (min_count for min_count in thresholds_by_count if min_count >= lowest):
        clusters = lattice.find_clusters(min_count)
        if clusters.can_label.any():
            owners = backend.to_host(cells.find_first_owners(*clusters.get_labeling_units()))
            is_significant = _is_significant(
                clusters.sizes, np.bincount(clusters.owners), clusters.dimensions, cells
            )
            n_chance_rows = np.count_nonzero(~np.append(is_significant, True)[owners])
            yield scorer.score_labels(owners) - CHANCE_COST * n_chance_rows, thresholds_by_count[min_count]


def choose_grid(
    backend: Backend,
    values: Array,
    candidates: list[Bounds],
    fixed: tuple[int | None, float | None],
    max_dimensions: int,
    on_progress: Callable[[], None],
) -> tuple[Bounds, int, float]:
    """Select one of `candidates`, n_intervals and density_threshold for the sample `values`.

    Entries of `fixed` that are not None are kept. The first candidate is kept unless another scores higher.
    """
    lowest = min(MIN_SAMPLE_ROWS_PER_UNIT / len(values), THRESHOLDS[-1])
    thresholds = (
        [fraction for fraction in THRESHOLDS if fraction >= lowest] if fixed[1] is None else [fixed[1]]
    )
    default_threshold = next(
        (fraction for fraction in thresholds if fraction >= DEFAULT_THRESHOLD), thresholds[-1]
    )
    scorer, grid = MDLScorer(backend.to_host(values)), make_grid(backend, values)
    best, choice = -np.inf, (candidates[0], fixed[0] or DEFAULT_INTERVALS, default_threshold)
    for bounds in candidates:
        is_varying = np.less(*bounds.ranges.T)
        for n_intervals in INTERVALS if fixed[0] is None else [fixed[0]]:
            cells = grid.bin_values(compute_equal_edges(bounds.ranges, n_intervals))
            search = DenseUnitSearch(cells, is_varying, max_dimensions, TRIAL_LIMITS)
            for score, threshold in _score_thresholds(backend, search, thresholds, scorer):
                if score > best:
                    best, choice = score, (bounds, n_intervals, threshold)
            on_progress()
        best = max(best, 0.0)
    return choice
