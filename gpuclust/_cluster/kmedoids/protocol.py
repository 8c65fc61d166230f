"""The interface between the k-medoids algorithms and their implementations."""

from typing import NamedTuple, Protocol

import numpy as np

NO_MEDOID = -1  # marks an empty slot
# Changes in cost that differ by less than this fraction of the cost are equal. It far exceeds the rounding
# error of their sums, so all backends agree, and is a quarter of the documented tolerance of 1e-12.
TIE_TOLERANCE = 2.5e-13
MIN_GAIN = 3  # in tolerances, so that a swap that ties with the best still lowers the cost
ANGULAR_MIN_COST = 0.01  # added per row when computing the tolerance, because cosine's error is absolute
NO_PROGRESS_MESSAGE = "A swap of medoids did not lower the cost, whose terms underflow float64. Rescale X."


class SwapCandidates(NamedTuple):
    """A sequence of swaps to test, on the host. A swap replaces the medoid in one slot with a row.

    `rows` are taken in groups. A group's best swap is made until none lowers the cost. Ties go to the earlier
    row, then to the earlier slot.
    """

    rows: np.ndarray
    group_size: int
    first_improvement: bool  # make at most one swap per group, in the first slot that lowers the cost
    first_slots: np.ndarray  # for each row, or one for all
    n_slots: int  # the number of slots tested for each row, cyclically from its first
    max_failed_swaps: int  # the search ends after this many consecutive failed swaps


class SwapSearch(Protocol):
    """Rows at distance 0 from a medoid are skipped, unless the distances are precomputed."""

    def set_medoids(self, medoids: np.ndarray) -> None:
        """Set each slot to a row or to NO_MEDOID. The first slot must have a row."""

    def run_swap_pass(self, candidates: SwapCandidates, n_failures: int) -> tuple[int, int]:
        """Test `candidates` once, after `n_failures` failed swaps. Return the swap and failure counts."""

    def get_medoids(self) -> np.ndarray: ...


class AssigningSearch(SwapSearch, Protocol):
    def get_assignment(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's nearest slot and distance to it, and whether another slot may tie."""


class MedoidSearch(SwapSearch, Protocol):
    def compute_changes(self, rows: np.ndarray, exact: bool) -> np.ndarray:
        """Return an array of shape (len(rows), k + 1): the change in cost for each slot, then the cost.

        Unless `exact`, the changes are lower bounds and the cost is 0.
        """
