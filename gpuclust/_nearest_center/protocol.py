"""The interface of a search for nearest centers."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from gpuclust._backends.data import Array


class CenterSearch(Protocol):
    def assign(self, centers: Array, shifts: Any = None) -> Array:
        """Return each row's nearest center as int32, in an array that the next call may overwrite.

        Every call after the first passes `CenterUpdate.shifts`, so that the search can skip the rows whose
        label such shifts cannot change.
        """


class Iterations(NamedTuple):
    centers: Array  # to which the rows are now assigned
    iteration_count: int
    shifts: Any  # on the host: those of the last iteration, or None if the next one has an empty cluster
    weights: Any = None  # on the host: of the clusters that the rows now form, if the search knows them


@runtime_checkable
class ResidentSearch(Protocol):
    """A `CenterSearch` that can run whole iterations without waiting for the host."""

    def iterate(
        self, sums: Any, centers: Array, max_count: int, tolerance: float, on_iteration: Callable[[], None]
    ) -> Iterations:
        """From `centers`, to which the rows are assigned, repeat `ClusterSums.update_centers` and `assign`.

        Stops after `max_count` iterations, before one with an empty cluster, or once the shifts add up to
        about `tolerance` or less. Every call on one search has the same `sums` and `tolerance`.
        """
