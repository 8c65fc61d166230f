"""`SwapSearch.run_swap_pass` on the host, one row at a time, for searches without a state machine."""

from abc import ABC, abstractmethod

import numpy as np

from gpuclust._cluster.kmedoids.protocol import MIN_GAIN, SwapCandidates


class HostSwapSearch(ABC):
    _medoids: np.ndarray
    _tolerance: float  # for the current medoids; valid once a change has been negative

    @abstractmethod
    def _get_slot_changes(self, candidates: SwapCandidates, position: int, slots: np.ndarray) -> np.ndarray:
        """Return the change in cost of swapping a row into each of `slots`, or zeros if none is negative."""

    @abstractmethod
    def _apply_swap(self, candidates: SwapCandidates, position: int, slot: int) -> None: ...

    def get_medoids(self) -> np.ndarray:
        return self._medoids.copy()

    def _choose_swap(
        self, candidates: SwapCandidates, positions: range, n_slots: int
    ) -> tuple[int, int] | None:
        """Return the position and slot of a group's swap, or None if no swap lowers the cost."""
        best_swaps = []
        for position in positions:
            first = candidates.first_slots[min(position, len(candidates.first_slots) - 1)]
            slots = (first + np.arange(n_slots)) % len(self._medoids)
            changes = self._get_slot_changes(candidates, position, slots)
            is_acceptable = (changes <= changes.min() + self._tolerance) | (
                candidates.first_improvement & (changes < -MIN_GAIN * self._tolerance)
            )
            best_swaps.append((changes.min(), position, slots[is_acceptable.argmax()]))
        if (best := min(best_swaps)[0]) >= -MIN_GAIN * self._tolerance:
            return None
        return next(swap[1:] for swap in best_swaps if swap[0] <= best + self._tolerance)

    def run_swap_pass(self, candidates: SwapCandidates, n_failures: int) -> tuple[int, int]:
        swaps = cursor = 0
        while cursor < len(candidates.rows) and n_failures < candidates.max_failed_swaps:
            positions = range(cursor, min(cursor + candidates.group_size, len(candidates.rows)))
            if chosen := self._choose_swap(
                candidates, positions, min(candidates.n_slots, candidates.max_failed_swaps - n_failures)
            ):
                self._apply_swap(candidates, *chosen)
                swaps = swaps + 1
                n_failures = 0
                cursor = positions.stop if candidates.first_improvement else cursor
            else:
                n_failures, cursor = n_failures + len(positions) * candidates.n_slots, positions.stop
        return swaps, n_failures
