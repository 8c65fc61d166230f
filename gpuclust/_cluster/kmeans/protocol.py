"""The interface of k-means++ initialization."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from gpuclust._backends.data import Array


class Seeding(Protocol):
    closest: Array  # each row's cost to its closest seed

    def sum_potentials(self) -> Array:
        """Return the sum of weight times `closest` in each chunk of POTENTIAL_CHUNK_SIZE rows."""

    def compute_gains(self, candidates: Any, rounding_constant: float) -> Any:
        """Return a host array of how much each row in `candidates` would reduce the potential as a seed.

        The terms are rounded with `rounding_constant`. Every round has the same number of candidates.
        """

    def add_center(self, candidate: int) -> None:
        """Make ``candidates[candidate]`` of the last `compute_gains` call a seed."""


@runtime_checkable
class ResidentSeeding(Protocol):
    """k-means++ that draws its own candidates, and on a GPU runs its rounds without waiting for the host."""

    def choose_seeds(self, uniforms: Any, on_seed: Callable[[], None]) -> Any:
        """Return a host array of row indices: the first seed, and one for each row of `uniforms`.

        It is shorter if the potential reaches 0.
        """
