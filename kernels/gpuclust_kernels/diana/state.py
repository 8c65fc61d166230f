"""DIANA's working arrays, and the operations on them that compute no distance.

Rows are packed so that each cluster is a run of positions. Adjacent clusters can share a leaf and belong to
different work items, so every write is masked, and values read from other lanes are ignored. Integers are
stored as float64, so that all fields share one table.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.common.packed_rows import PackedRows, get_range_mask
from gpuclust_kernels.diana.teams import Team, get_own_run, reduce_team_max, synchronize_team
from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    is_in_mask,
    lane_max,
    lane_min,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, Number, select
from gpuclust_kernels.runtime.registry import portable

(  # The fields of `DianaState.table`, with a value for each position.
    ROW,
    CLUSTER_SUM,  # the sum of its distances to its cluster
    CLUSTER_MIN,  # its distance to the nearest other row of its cluster
    MAX_BOUND,  # at least its distance to each later row of its cluster
    SPLINTER_SUM,  # as CLUSTER_SUM, for the splinter group
    SPLINTER_MIN,  # as CLUSTER_MIN, for the splinter group
    KEY_OFFSET,  # minus infinity once it has moved, else 0
    KEY,  # its priority for the next move
    BACKUP,  # the first of the fields that back up ROW to MAX_BOUND, or SPLINTER_SUM to KEY_OFFSET
) = range(9)
N_ROW_FIELDS = BACKUP + SPLINTER_SUM

(  # The fields of `DianaState.clusters`, with a record at each cluster's first position.
    PHASE,
    STOP,
    MIN_ROW,  # row
    DIAMETER,  # the parent's, before the phase HAS_DIAMETER
    MIN_DIAMETER,  # the diameter is at least this
    SUM_SCALE,  # the largest CLUSTER_SUM when the sums were last recomputed
    SPLINTER_SIZE,  # the size of the splinter group
    NEXT_POSITION,  # the position that moves next, or -1
    TOLERANCE,  # mean distances that differ by no more than this are equal
    N_CLUSTER_FIELDS,
) = range(10)

# The phases of a cluster. From NEEDS_STATS on, the next step is too long for one team. FAILED means that the
# cluster's sums of distances are not finite.
ABSENT, FAILED, NEW, HAS_BOUNDS, HAS_DIAMETER, SPLITTING, NEEDS_STATS, NEEDS_BOUNDS, NEEDS_MOVES = range(9)


class DianaState(NamedTuple):
    table: Array  # flat (N_ROW_FIELDS, span)
    n_positions: int
    clusters: Array  # flat (n_rows, N_CLUSTER_FIELDS)
    n_rows: int
    packed_rows: PackedRows
    points: Array  # (n_rows, n_dims), as `gpuclust_kernels.diana.distances` describes
    precomputed: Array  # the `values` and `starts` of `PrecomputedDistances`
    row_offsets: Array
    metric: Any  # in the form that the target's `encode_metric` gives it
    p: float
    min_score: float  # with `max_score`, the range in which a vectorized score is accurate
    max_score: float
    by_nearest: bool  # the rule for moves


def get_metric_id(metric: Any) -> int:
    """Decode `DianaState.metric`. Each target's `*_split` module implements this and `store_masked`."""
    raise NotImplementedError


def store_masked(array: Array, offset: int, mask: int, values: Lanes) -> None:
    """`store_lanes` for the lanes in `mask` only."""
    raise NotImplementedError


@portable
def store_scalar(array: Array, offset: int, value: Number) -> None:
    """Store a value that is the same in all lanes of the team, with a barrier before and after."""
    synchronize_team()
    array[np.uint64(offset)] = np.float64(value)
    synchronize_team()


@portable
def get_cluster_field(state: DianaState, start: int, field: int) -> Number:
    return state.clusters[np.uint64(start * N_CLUSTER_FIELDS + field)]


@portable
def set_cluster_field(state: DianaState, start: int, field: int, value: Number) -> None:
    store_scalar(state.clusters, start * N_CLUSTER_FIELDS + field, value)


@portable
def get_row_field(state: DianaState, field: int, position: Number) -> Number:
    return state.table[np.uint64(field * state.n_positions + position)]


@portable
def load_field(state: DianaState, field: int, leaf: int) -> Lanes:
    return load_lanes(state.table, field * state.n_positions + leaf * LANES)


@portable
def store_field(state: DianaState, field: int, leaf: int, mask: int, values: Lanes) -> None:
    store_masked(state.table, field * state.n_positions + leaf * LANES, mask, values)


@portable
def fill_lanes(value: Number) -> Lanes:
    return broadcast(np.float64(value))


@portable
def count_leaves(stop: int) -> int:
    return (stop + LANES - 1) >> 5


@portable
def find_max(team: Team, array: Array, offset: int, start: int, stop: int) -> Number:
    """Return the maximum of ``array[offset + start : offset + stop]``, computed by the team."""
    (low, high), max_value = get_own_run(team, start, stop), fill_lanes(-math.inf)
    for leaf in range(low >> 5, count_leaves(high)):
        is_inside = is_in_mask(get_range_mask(leaf, low, high))
        max_value = select(is_inside, max(max_value, load_lanes(array, offset + leaf * LANES)), max_value)
    return reduce_team_max(team, lane_max(max_value))


@portable
def find_field_max(state: DianaState, team: Team, field: int, start: int, stop: int) -> Number:
    return find_max(team, state.table, field * state.n_positions, start, stop)


@portable
def find_lowest_row(
    state: DianaState, field: int, threshold: float, start: int, stop: int
) -> tuple[Number, Number]:
    """Return the lowest row of a run with `field` >= `threshold`, and its position; else (inf, -1)."""
    position, min_row = np.int64(-1), math.inf
    for leaf in range(start >> 5, count_leaves(stop)):
        mask = ballot(load_field(state, field, leaf) >= threshold) & get_range_mask(leaf, start, stop)
        if mask != 0:
            if mask & (mask - 1) != 0:
                rows = select(is_in_mask(mask), load_field(state, ROW, leaf), fill_lanes(math.inf))
                mask = ballot(rows == lane_min(rows))
            row_position: Number = np.int64(leaf * LANES + find_lowest_bit(mask))
            if get_row_field(state, ROW, row_position) < min_row:
                position, min_row = row_position, get_row_field(state, ROW, row_position)
    return min_row, position
