"""Primitives of a team, which is one CPU thread or one CUDA block of whole warps.

Every thread of a team must reach each `sync_team`.
"""

from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.registry import portable


def get_team_rank() -> int:
    """The index of this thread in its team."""
    raise NotImplementedError


def get_team_size() -> int:
    raise NotImplementedError


def sync_team() -> None:
    """A barrier for the team, after which its writes are visible to all its threads."""
    raise NotImplementedError


@portable
def get_team_warps() -> tuple[int, int]:
    """The index of this thread's warp, and the number of warps in the team."""
    return get_team_rank() // LANES, (get_team_size() + LANES - 1) // LANES
