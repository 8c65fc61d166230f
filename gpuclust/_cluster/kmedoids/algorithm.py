"""PAM, FasterPAM and CLARANS. Random numbers are drawn on the host, so all backends agree.

PAM is chapter 2 of Kaufman and Rousseeuw, "Finding Groups in Data" (1990). FasterPAM is from Schubert and
Rousseeuw, "Fast and Eager k-Medoids Clustering" (2021). CLARANS is from Ng and Han, "Efficient and Effective
Clustering Methods for Spatial Data Mining" (1994).

`rows` lists, in order, the rows that may become medoids: those with positive weight.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpuclust._cluster.kmeans.init import sample_uniform_indices
from gpuclust._cluster.kmedoids.protocol import NO_MEDOID, SwapCandidates, SwapSearch

GROUP_SIZE = 32  # FasterPAM makes the best swap in each group, which needs fewer swaps than the first
SAMPLE_BATCH_SIZE = 2048  # rows that CLARANS samples for each pass
MIN_FAILED_ROWS = 250  # the least rows that `maxneighbor` failed swaps must cover, if it is that large
FAILED_ROW_FRACTION, MAX_FAILED_ROWS = 0.0125, 1000  # set the default `maxneighbor`

ProgressCallback = Callable[[], None]


class RowIndices(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, ranks: np.ndarray, /) -> np.ndarray: ...


def _pad_medoids(medoids: np.ndarray, k: int) -> np.ndarray:
    """Pad `medoids` to `k` with the lowest other rows. Used when no further medoid lowers the cost."""
    if len(medoids) == k:
        return medoids
    return np.concatenate([medoids, np.setdiff1d(np.arange(k), medoids)])[:k]


def sample_medoids(rows: RowIndices, k: int, random_state: np.random.RandomState) -> np.ndarray:
    return _pad_medoids(rows[sample_uniform_indices(len(rows), min(k, len(rows)), random_state)], k)


def _swap_until_optimal(
    search: SwapSearch, medoids: np.ndarray, rows: np.ndarray, group_size: int, on_progress: ProgressCallback
) -> int:
    """Swap until no row lowers the cost in any slot, and return the number of swaps."""
    candidates = SwapCandidates(
        rows, group_size, False, np.zeros(1, int), len(medoids), len(rows) * len(medoids)
    )
    search.set_medoids(medoids)
    total = n_failures = 0
    while n_failures < candidates.max_failed_swaps:
        swaps, n_failures = search.run_swap_pass(candidates, n_failures)
        total += swaps
        on_progress()
    return total


def run_pam(search: SwapSearch, medoids: np.ndarray, rows: np.ndarray, on_progress: ProgressCallback) -> int:
    """Make the best of all swaps until none lowers the cost."""
    return _swap_until_optimal(search, medoids, rows, len(rows), on_progress)


def build_medoids(search: SwapSearch, rows: np.ndarray, k: int, on_progress: ProgressCallback) -> np.ndarray:
    """PAM's BUILD: choose the most central row, then repeatedly the row that lowers the cost most."""
    run_pam(search, rows[:1], rows, lambda: None)
    search.set_medoids(np.append(search.get_medoids(), np.full(k - 1, NO_MEDOID)))
    for slot in range(1, k):
        on_progress()
        swaps, _ = search.run_swap_pass(
            SwapCandidates(rows, len(rows), True, np.array([slot]), 1, len(rows)), 0
        )
        if not swaps:
            return _pad_medoids(search.get_medoids()[:slot], k)
    return search.get_medoids()


def run_fasterpam(
    search: SwapSearch,
    medoids: np.ndarray,
    rows: np.ndarray,
    random_state: np.random.RandomState,
    on_progress: ProgressCallback,
) -> int:
    """Swap eagerly, group by group. Groups are shuffled, because sorted rows would need many more swaps."""
    n_grouped = len(rows) - len(rows) % GROUP_SIZE
    groups = rows[:n_grouped].reshape(-1, GROUP_SIZE)[random_state.permutation(n_grouped // GROUP_SIZE)]
    shuffled_rows = np.concatenate([groups.ravel(), rows[n_grouped:]])
    return _swap_until_optimal(search, medoids, shuffled_rows, GROUP_SIZE, on_progress)


def get_default_maxneighbor(n_rows: int, k: int) -> int:
    """Return 1.25% of all swaps, clipped to the swaps of 250 to 1,000 rows.

    The chance that a drawn row lowers the cost depends on the medoids' quality, not on `n_rows`. Without the
    upper limit, the time would be quadratic.
    """
    return k * min(max(MIN_FAILED_ROWS, math.ceil(FAILED_ROW_FRACTION * (n_rows - k))), MAX_FAILED_ROWS)


def run_random_search(
    search: SwapSearch, rows: RowIndices, k: int, maxneighbor: int, random_state: np.random.RandomState
) -> int:
    """Run one local search of CLARANS. One pass scores all slots, so each row tests several."""
    n_slots, total, n_failures = min(max(maxneighbor // MIN_FAILED_ROWS, 1), k), 0, 0
    search.set_medoids(sample_medoids(rows, k, random_state))
    while n_failures < maxneighbor:
        sampled = rows[random_state.randint(len(rows), size=SAMPLE_BATCH_SIZE)]
        first_slots = random_state.randint(k, size=SAMPLE_BATCH_SIZE)
        swaps, n_failures = search.run_swap_pass(
            SwapCandidates(sampled, 1, True, first_slots, n_slots, maxneighbor), n_failures
        )
        total += swaps
    return total
