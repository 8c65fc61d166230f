"""Code for LANES rows at once: one CPU thread with vectors, or one CUDA warp with a row for each thread.

A `Lanes` value has an entry for each row. A lane mask is an integer, the same in every thread. Control
flow must depend only on masks and on memory that no thread is writing, so that a warp does not diverge. The
exception is a loop over `get_thread_mask`, inside which only `get_lane_value` and `is_in_mask` may be used of
this module.
"""

from typing import Any

from gpuclust_kernels.runtime.primitives import Array

Lanes = Any
LANES = 32
ALL_LANES = 2**LANES - 1


def broadcast(value: Any) -> Lanes:
    """`value` in every lane, in its own type."""
    raise NotImplementedError


def load_lanes(array: Array, offset: int) -> Lanes:
    """Consecutive entries of a flat array."""
    raise NotImplementedError


def gather_lanes(array: Array, indices: Lanes) -> Lanes:
    """The entries of a flat array at each lane's index, which must not be negative."""
    raise NotImplementedError


def store_lanes(array: Array, offset: int, values: Lanes) -> None:
    raise NotImplementedError


def ballot(condition: Lanes) -> int:
    """The mask of the lanes where `condition` holds."""
    raise NotImplementedError


def is_in_mask(mask: int) -> Lanes:
    """The condition that holds in the lanes of `mask`."""
    raise NotImplementedError


def shuffle(values: Lanes, lane: int) -> Any:
    """The entry of `values` in `lane`, broadcast to every thread."""
    raise NotImplementedError


def get_thread_mask(mask: int) -> int:
    """The lanes of `mask` that this thread owns: all of it on the CPU, one lane at most on CUDA."""
    raise NotImplementedError


def get_lane_value(values: Lanes, lane: int) -> Any:
    """The entry of one of this thread's own lanes."""
    raise NotImplementedError


def lane_min(values: Lanes) -> Any:
    raise NotImplementedError


def lane_max(values: Lanes) -> Any:
    raise NotImplementedError


def lane_or(words: Lanes) -> int:
    raise NotImplementedError


def count_bits(words: Lanes) -> Lanes:
    """In each lane, the number of set bits among the low 32."""
    raise NotImplementedError


def find_lowest_bit(mask: int) -> int:
    """The position of the lowest set bit of a nonzero `mask`."""
    raise NotImplementedError
