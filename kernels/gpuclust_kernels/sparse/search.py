"""The nearest dense center of each sparse row: a float32 filter, a float64 filter, and then the definition.

Centers are scaled to unit norm and transposed into float32 panels of LANES centers, so that each entry of a
row is one vector multiply-add. The score of a center ``c`` for a row ``x`` is ``cc / 2 - x.c``, which orders
the centers as their distances do. For cosine both norms count as 1, and the first term is dropped.

With ``n`` entries in the row, rounding moves the float32 dot product of the unit vectors by less than
``(n + 4) * 2**-23``. Every float64 sum, the definition's included, has at most ``n_features`` terms, and
together they move a score by less than ``rel_error * (xx + cc) / 2``.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    find_lowest_bit,
    lane_min,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array, as_double, fma, select
from gpuclust_kernels.runtime.registry import portable
from gpuclust_kernels.sparse.rows import (
    COSINE,
    UNDERFLOW_ERROR,
    SparseRows,
    compute_dense_dot,
    compute_merged_distance,
    convert_dot_to_cosine,
    get_column,
    get_entry_range,
    get_value,
)
from gpuclust_kernels.sparse.teams import get_rank, get_size, load_first_lanes, synchronize_team

PACK_COLUMNS = 256  # of one panel, for each team
UNRESOLVED = -1  # the label of a row that needs the sparse form of the centers


class CenterPanels(NamedTuple):
    centers: Array  # (n_centers, n_features)
    squares: Array  # their squared norms
    panels: Array  # flat float32, (n_panels, n_features, width), and LANES zeros
    width: int  # LANES, or a smaller power of two that holds every center
    norms: Array  # this and `biases` are padded to whole panels
    biases: Array  # a lower bound on the first term of the score; infinite for padding
    rel_error: float
    metric_id: int


class RowState(NamedTuple):
    scales: Array  # the reciprocal of the norm, or 0 if that would be inaccurate
    norms: Array
    best: Array  # the lowest lower bound on a score, which is that of `labels`
    second: Array
    labels: Array
    margins: Array  # a lower bound on the score of any other center, minus an upper bound on that of `labels`


@portable
def pack_columns(item: int, centers: Array, scales: Array, panels: Array, width: int) -> None:
    """One team: transpose PACK_COLUMNS columns of a panel's centers, each multiplied by its scale."""
    n_centers, n_features = centers.shape
    n_chunks = (n_features + PACK_COLUMNS - 1) // PACK_COLUMNS
    panel, first = item // n_chunks, item % n_chunks * PACK_COLUMNS
    for lane in range(get_rank(), min(LANES, n_centers - panel * LANES), get_size()):
        j = np.uint64(panel * LANES + lane)
        scale = scales[j]
        for column in range(first, min(first + PACK_COLUMNS, n_features)):
            position = np.uint64((panel * n_features + column) * width + lane)
            panels[position] = np.float64(centers[j, np.uint64(column)]) * scale


@portable
def bound_dot_error(X: SparseRows, i: int) -> float:
    start, stop = get_entry_range(X.starts, i)
    return (stop - start + 4) * 2.0**-23


@portable
def _bound_scores(X: SparseRows, i: int, state: RowState, table: CenterPanels, panel: int) -> Lanes:
    """Return lower bounds on the scores of a panel, without the error that is common to all centers."""
    start, stop = get_entry_range(X.starts, i)
    dots, scale, offset = broadcast(np.float32(0)), state.scales[np.uint64(i)], panel * table.centers.shape[1]
    for entry in range(start, stop):
        values = load_first_lanes(table.panels, (offset + get_column(X, entry)) * table.width, table.width)
        dots = fma(broadcast(np.float32(get_value(X, entry) * scale)), values, dots)
    products = (as_double(dots) + bound_dot_error(X, i)) * load_lanes(table.norms, panel * LANES)
    return load_lanes(table.biases, panel * LANES) - products * state.norms[np.uint64(i)]


@portable
def merge_bounds(i: int, state: RowState, panel: int, bounds: Lanes, infinities: Lanes) -> None:
    """Merge the `bounds` of a panel into row `i`'s two lowest. `infinities` has as many lanes."""
    best, second = math.inf, math.inf
    if panel > 0:
        best, second = state.best[np.uint64(i)], state.second[np.uint64(i)]
    if ballot(bounds < second) != 0:
        lowest = lane_min(bounds)
        mask = ballot(bounds == lowest)
        next_lowest = lane_min(select(bounds == lowest, infinities, bounds))
        lane, next_lowest = find_lowest_bit(mask), select(mask & (mask - 1) != 0, lowest, next_lowest)
        synchronize_team()
        if get_rank() == 0:
            state.second[np.uint64(i)] = min(min(second, next_lowest), max(best, lowest))
            if lowest < best:
                state.best[np.uint64(i)], state.labels[np.uint64(i)] = lowest, panel * LANES + lane


@portable
def scan_panel(
    item: int, rows: Array, X: SparseRows, state: RowState, table: CenterPanels, panel: int
) -> None:
    """One team: merge a panel into the two lowest bounds of row ``rows[item]``."""
    i = rows[np.uint64(item)]
    merge_bounds(i, state, panel, _bound_scores(X, i, state, table, panel), broadcast(math.inf))


@portable
def compute_score_limit(X: SparseRows, i: int, state: RowState, table: CenterPanels) -> float:
    """Return the highest bound that a center can have and still be as near as that of row `i`'s label."""
    norm, center_norm = state.norms[np.uint64(i)], table.norms[np.uint64(state.labels[np.uint64(i)])]
    float64_error = table.rel_error * (norm * norm + center_norm * center_norm) + UNDERFLOW_ERROR
    return state.best[np.uint64(i)] + 2.0 * (bound_dot_error(X, i) * norm * center_norm + float64_error)


@portable
def resolve_row(
    item: int, rows: Array, X: SparseRows, state: RowState, table: CenterPanels, sparse_centers: SparseRows
) -> None:
    """One team: if the bounds leave row ``rows[item]`` ambiguous, compare its candidates in float64.

    If that too is ambiguous, the definition decides. It needs `sparse_centers`: while those are empty, the
    label becomes UNRESOLVED, and a second call completes it.
    """
    i = rows[np.uint64(item)]
    label, limit = int(state.labels[i]), state.second[i]
    if (label != UNRESOLVED) & (sparse_centers.squares.shape[0] > 0):
        return
    if label != UNRESOLVED:
        limit = compute_score_limit(X, i, state, table)
        if get_rank() == 0:
            state.margins[i] = state.second[i] - limit
        if state.second[i] > limit:
            return
    xx, is_cosine, is_resolved = X.squares[i], table.metric_id == COSINE, True
    best_low, best_high, best_exact = math.inf, math.inf, -1.0
    for panel in range(table.norms.shape[0] // LANES):
        mask = ballot(_bound_scores(X, i, state, table, panel) <= limit)
        while mask != 0:
            j = panel * LANES + find_lowest_bit(mask)
            mask &= mask - 1
            dot, cc = compute_dense_dot(X, i, table.centers, j), table.squares[j]
            value = select(is_cosine, convert_dot_to_cosine(dot, xx, cc), (xx + cc) - 2.0 * dot)
            error = select(is_cosine, 0.0, table.rel_error * (xx + cc) + UNDERFLOW_ERROR)
            if value + error < best_low:
                label, best_low, best_high, best_exact = j, value - error, value + error, -1.0
            elif (value - error <= best_high) & (not is_cosine):
                if sparse_centers.squares.shape[0] == 0:
                    is_resolved = False
                    continue
                if best_exact < 0.0:
                    best_exact = compute_merged_distance(X, i, sparse_centers, label, table.metric_id)
                exact = compute_merged_distance(X, i, sparse_centers, j, table.metric_id)
                if exact < best_exact:
                    label, best_low, best_high, best_exact = j, value - error, value + error, exact
    synchronize_team()
    if get_rank() == 0:
        state.labels[i], state.second[i] = label if is_resolved else UNRESOLVED, limit


@portable
def shrink_margin(i: int, state: RowState, drifts: Array) -> None:
    """One work item: lower row `i`'s margin by what the centers' moves can have cost it (Hamerly, 2010).

    `drifts` has a row for each label: the loss for each unit of the row's norm, and the constant loss.
    """
    label, row = np.uint64(state.labels[np.uint64(i)]), np.uint64(i)
    loss = state.norms[row] * drifts[label, 0] + drifts[label, 1]
    state.margins[row] = (state.margins[row] - loss) * (1 - 2.0**-50)
