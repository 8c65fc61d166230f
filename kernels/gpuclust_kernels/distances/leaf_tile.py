"""The interface of the distance tile for leaves of LANES rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

MAX_LOW_DIM_FEATURES = 16  # above this, the tile tests for an early exit
COLUMNS_BETWEEN_CHECKS = 32  # interval of the test that every lane exceeds the cutoff


class LeafTile(NamedTuple):
    """A target's dense tile for leaves.

    ``score(queries, offset, active_mask, rows, rows_offset, n_dims, p, cutoff)`` takes the first `height`
    lanes in `active_mask` of the query leaf at `offset`, repeating one if there are fewer. It returns those
    lanes and, for each, its scores against the leaf at `rows_offset`. It may stop summing once all scores
    exceed `cutoff`.
    """

    score: Callable[..., Any]
    height: int
    dtype: type
