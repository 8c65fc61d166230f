"""The arrays of the medoid search, and the layout of its state machine's `control` array."""

from typing import NamedTuple

from gpuclust_kernels.common.packed_rows import PackedRows
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.state_machine import FIRST_USER_SLOT

# The steps. NO_PROGRESS ends a search whose last swap did not lower the cost.
BEGIN, RESET, BOUND, REDUCE, COMBINE, EVALUATE, GATHER, APPLY, DONE, NO_PROGRESS = range(10)
(
    CURSOR,  # the position, among the candidates, of the current group
    BOUNDED_STOP,  # the position up to which their bounds hold for the current medoids
    WINDOW,  # the number of leaves of them that are being bounded
    LEAVES_BETWEEN_SWAPS,  # a running estimate, in leaves of candidates
    ROW,  # the position being evaluated, or the row being swapped in
    SLOT,  # the slot of that swap
    SINGLE_STEP,  # RESET, BOUND or EVALUATE to run only that step and its reduction; BEGIN for a whole pass
    N_SWAPS,
    N_FAILURES,
    CONTROL_SIZE,
) = range(FIRST_USER_SLOT, FIRST_USER_SLOT + 10)
BEST_CHANGE, TOLERANCE, COST, PREVIOUS_COST = range(
    4
)  # the entries of `SwapBatch.scalars`; the last is before a swap


class MedoidData(NamedTuple):
    """The input. A distance is at least ``finalize(score * scale - score_offset)``."""

    X: Array  # unmodified, for the exact distance
    rows: PackedRows  # all of them, in order
    matrix: Array  # flat: the score from every row to every other, or empty
    n_dims: int
    p: float  # for the tile
    scale: float
    score_offset: float
    rounding: float  # relative margin that directs the rounding of a distance to the tile's dtype


class NearestMedoids(NamedTuple):
    """Each row's two nearest medoids. Rows past the last have no weight."""

    medoids: PackedRows  # by slot; an empty one holds -1
    k: int
    chunk_leaves: int  # leaves of rows that share their `SwapBatch.approx_sums`
    exact_chunk: int  # leaves of rows that share their `SwapBatch.sums`: one item of an exact step
    weights: Array
    nearest: Array
    second: Array  # infinite while there is only one medoid
    nearest_slots: Array
    second_slots: Array
    approx: Array  # flat (leaves, 3, LANES), tile dtype: weight, `nearest` rounded up, `second` rounded down


class SwapBatch(NamedTuple):
    """The device form of `SwapCandidates`, with the workspace for testing them."""

    candidates: PackedRows
    size: int
    group_size: int
    first_improvement: bool
    first_slots: Array  # for each candidate, or one for all
    n_slots: int
    max_failed_swaps: int
    bounds: Array  # a lower bound on each candidate's best change in cost; inf once it is evaluated
    leaf_bounds: Array  # a lower bound on each leaf's `bounds`; -inf once one is evaluated
    changes: Array  # each evaluated candidate's best change in cost
    best_slots: Array  # the slot of that change
    approx_sums: Array  # flat (window, chunks, k + 1, LANES): loss per slot, then gain; 0 between uses
    totals: Array  # float64, flat (window, k + 1, LANES): their sums over the chunks
    sums: Array  # flat (exact chunks, pitch): the evaluated candidate's loss per slot, gain and cost
    scalars: Array


class Layout(NamedTuple):
    """How a target cuts the steps into work items."""

    exact_chunk: int  # as in `NearestMedoids`
    min_window: int  # leaves of candidates that occupy the whole device
    window_bytes: int  # for the approximate sums of a larger window, which should stay in its cache
    group_leaves: int  # these three as in `SwapConfig`
    group_items: int
    slots_per_item: int


class SwapConfig(NamedTuple):
    """The sizes of the steps, and the tolerances."""

    min_window: int
    max_window: int
    group_leaves: int  # the leaves of candidates in one item of BOUND
    group_items: int  # the items that cover all the rows for such a group
    slots_per_item: int  # in REDUCE
    bound_ns: int  # for one item of BOUND
    evaluate_ns: int  # for a leaf of rows against one candidate
    sum_error: float  # relative, in one of `SwapBatch.approx_sums`
    underflow: float  # absolute, in all of them together
    tie_tolerance: float  # as a fraction of the cost plus `min_cost`
    min_cost: float
    min_gain: float  # in tolerances
    allows_duplicates: bool  # whether a row at distance 0 from a medoid could still differ from it


def add_in_lane_order(array: Array, index: int, value: float) -> None:
    """Add each lane's value to its entry of this work item's array, in a fixed order.

    Every lane must take part: either all at once, or in a loop over ``get_thread_mask(ALL_LANES)``.
    """
    raise NotImplementedError


def gather_column(array: Array, column: int, pitch: int) -> None:
    """Add up a column of a flat matrix in a fixed order, into its first row. The other rows become 0."""
    raise NotImplementedError
