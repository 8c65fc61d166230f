"""The team that runs one work item of `for_each_leaf`: one thread on the CPU, and one warp on CUDA.

A loop over ``range(start + get_rank(), stop, get_size())`` has coalesced accesses on CUDA, and is a plain
loop on the CPU. Every member must make the same calls, except to `add_to_element`.
"""

from gpuclust_kernels.runtime.lanes import Lanes
from gpuclust_kernels.runtime.primitives import Array


def get_rank() -> int:
    raise NotImplementedError


def get_size() -> int:
    raise NotImplementedError


def synchronize_team() -> None:
    """Order the members' reads and writes: those before this call precede those after it."""
    raise NotImplementedError


def sum_over_team(value: float) -> float:
    """Return the sum of the members' float64 values, in a fixed order."""
    raise NotImplementedError


def add_in_order(total: float, term: float) -> float:
    """Return `total` plus the members' float64 terms, added one at a time in the order of their ranks."""
    raise NotImplementedError


def add_to_element(array: Array, index: int, value: float) -> None:
    """Add `value` to ``array[index]``. It is atomic on CUDA only."""
    raise NotImplementedError


def load_first_lanes(array: Array, offset: int, width: int) -> Lanes:
    """Load `width` consecutive entries of a flat array, a power of two, into the first lanes.

    The other lanes get any of the LANES entries from `offset`, all of which must exist.
    """
    raise NotImplementedError
