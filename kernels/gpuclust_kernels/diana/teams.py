"""The team that works on one cluster of DIANA: one thread on the CPU, and the warps of one block on CUDA.

Each member takes its own part of a run of positions, and the members combine their scalars with the functions
here. Every member must make the same calls. `team` is the target's scratch space for them.
"""

from typing import Any

from gpuclust_kernels.runtime.primitives import Number

Team = Any


def get_own_run(team: Team, start: int, stop: int) -> tuple[int, int]:
    """This member's part of a run. The parts are in the order of the members, and share no leaf."""
    raise NotImplementedError


def reduce_team_max(team: Team, value: Number) -> Number:
    """The largest of the members' float64 values."""
    raise NotImplementedError


def reduce_team_argmin(team: Team, key: Number, index: Number) -> Number:
    """The `index` of the first member with the least `key`."""
    raise NotImplementedError


def scan_team(team: Team, count: Number) -> tuple[Number, Number]:
    """The sum of the earlier members' counts, and the sum of all."""
    raise NotImplementedError


def synchronize_team() -> None:
    """Order the reads and writes of all the team's lanes: those before this call precede those after it."""
    raise NotImplementedError
