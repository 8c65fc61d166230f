"""The interface between the DIANA estimator and its implementations."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

# Within a cluster, mean distances that differ by at most this fraction of the largest are equal. It exceeds
# the rounding error of their sums, so all backends agree, and is below the documented tolerance of 1e-12.
TIE_TOLERANCE = 2.5e-13


class Splits(NamedTuple):
    """Host arrays. A split divides a run of positions at `cut`, with the splinter group first."""

    rows: np.ndarray  # at each position
    starts: np.ndarray
    cuts: np.ndarray
    stops: np.ndarray
    diameters: np.ndarray


class DivisiveSolver(Protocol):
    def split(
        self, by_nearest: bool, min_diameter: float, max_splits: int, on_progress: Callable[[], None]
    ) -> Splits:
        """Repeatedly split the cluster of largest diameter, and return the splits in order.

        Stop after `max_splits`, or when that diameter is below `min_diameter`. Ties between clusters go to
        the one with the lowest row, and ties between rows to the lowest. `on_progress` is called about once
        per split.
        """
