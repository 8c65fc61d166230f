"""Three kinds of bounds, which list the rows and centers that a pass must score.

*Rows.* A row's *slack* is a lower bound on its distance to any other center, minus an upper bound on the
distance to its own (Hamerly, "Making k-means even faster", 2010). A cluster's *clock* adds up the most that
the center updates can have taken from the slack of its rows. A row stores its slack plus the clock at that
time, so a skipped row costs no write.

*Separations.* Sorted by label, a panel of rows has few labels, and needs only the centers within twice its
radius of theirs (Newling and Fleuret, "Fast k-means with accurate bounds", 2016).

*Panels.* In many dimensions neither of those prunes, unless the clusters are well separated. Then a panel of
consecutive rows keeps a bound for each center (Elkan, "Using the triangle inequality to accelerate k-means",
2003): row ``i`` is at least ``panel_radii[i] + panel_bounds[panel, j] - path_lengths[j]`` from center ``j``.
This stays true during passes that do not visit the panel.
"""

import numpy as np

from gpuclust_kernels.lloyd.cpu_formats import ScoreBounds, bound_above, bound_below
from gpuclust_kernels.lloyd.cpu_intrinsics import gather_lanes, permute_lanes
from gpuclust_kernels.lloyd.cpu_state import LANES, REGISTER_LANES
from gpuclust_kernels.runtime.cpu import lanes  # noqa: F401  (implements `count_bits`)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import get_item, load_partial, load_vector, set_item, store_vector
from gpuclust_kernels.runtime.cpu.vectors import ballot, find_lowest_bit, lane_max, lane_min, splat
from gpuclust_kernels.runtime.lanes import count_bits
from gpuclust_kernels.runtime.primitives import Array, Number, select

PRUNING_RADII = 2.25  # 2 would do for the labels; the rest is slack against the centers that are skipped
ROUNDING_ERROR = np.float32(2.0**-22)  # of a few float32 operations, relative to their largest operand


@inline
def look_up_clusters(table: Array, labels: Number, n_clusters: int) -> Number:
    """Return ``table[labels]``."""
    if n_clusters <= REGISTER_LANES:
        return permute_lanes(load_vector(table, 0, REGISTER_LANES), labels)
    return gather_lanes(table, labels)


@inline
def find_expired_rows(first: int, labels: Array, expiries: Array, clocks: Array, n_clusters: int) -> int:
    """Return the mask of the rows, among LANES from `first`, whose slack is used up."""
    count = len(labels) - first
    limits = look_up_clusters(clocks, load_partial(labels, first, count, LANES, 0), n_clusters)
    return ballot(load_partial(expiries, first, count, LANES, np.nan) <= limits)


@inline
def append_set_bits(mask: int, offset: int, indices: Array, count: int) -> int:
    """Append `offset` plus the position of each set bit to ``indices[:count]``. Return the new count."""
    while mask:
        set_item(indices, count, offset + find_lowest_bit(mask))
        count += 1
        mask &= mask - 1
    return count


@inline
def sort_rows_by_label(rows: Array, count: int, labels: Array, ends: Array, ordered: Array) -> None:
    end = 0
    for j in range(len(ends)):
        set_item(ends, j, 0)
    for index in range(count):
        label = get_item(labels, get_item(rows, index))
        set_item(ends, label, get_item(ends, label) + 1)
    for j in range(len(ends)):
        size = get_item(ends, j)
        set_item(ends, j, end)
        end += size
    for index in range(count):
        i = get_item(rows, index)
        label = get_item(labels, i)
        position = get_item(ends, label)
        set_item(ends, label, position + 1)
        set_item(ordered, position, i)


@inline
def list_own_centers(labels: Number, lane_labels: Array, listed: Array) -> int:
    """List the distinct `labels` of a panel. `lane_labels` is scratch space."""
    store_vector(lane_labels, 0, labels)
    count, remaining = 0, (1 << LANES) - 1
    while remaining:
        label = get_item(lane_labels, find_lowest_bit(remaining))
        set_item(listed, count, label)
        count += 1
        remaining &= ~ballot(labels == label)
    return count


@inline
def list_near_centers(
    n_own: int,
    labels: Number,
    bounds: ScoreBounds,
    separations: Array,
    scores: Array,
    masks: Array,
    listed: Array,
) -> tuple[int, Number]:
    """Append the other centers that may be nearest to the `n_own` listed ones, which have been scored.

    Return the new count, and a lower bound on each row's distance to the centers that are not listed.
    """
    width = separations.shape[1]
    own_scores = rest_bound = infinity = splat(np.inf, np.float32, LANES)
    for n in range(n_own):
        own_scores = select(labels == get_item(listed, n), load_vector(scores, n * LANES, LANES), own_scores)
    radii = bound_above(own_scores, bounds)
    for n in range(n_own):
        label, nearest_rest = get_item(listed, n), infinity
        limit = lane_max(select(labels == label, radii, 0)) * np.float32(PRUNING_RADII)
        for j in range(0, width, LANES):
            distances = load_vector(separations, label * width + j, LANES)
            set_item(masks, j, ballot(distances <= limit) | select(n > 0, get_item(masks, j), 0))
            nearest_rest = min(select(distances <= limit, infinity, distances), nearest_rest)
        rest_bound = select(labels == label, lane_min(nearest_rest), rest_bound)
    for n in range(n_own):
        label = get_item(listed, n)
        set_item(masks, label & -LANES, get_item(masks, label & -LANES) & ~(1 << (label & LANES - 1)))
    count = n_own
    for j in range(0, width, 2 * LANES):  # fewer loops end in fewer mispredicted branches
        mask = get_item(masks, j) | (get_item(masks, j + LANES) << LANES if j + LANES < width else 0)
        count = append_set_bits(mask, j, listed, count)
    return count, rest_bound - radii


@inline
def count_expired_centers(panel: int, n_centers: int, panel_bounds: Array, path_lengths: Array) -> int:
    count = 0
    for j in range(0, n_centers, LANES):
        stored = load_partial(panel_bounds, panel * panel_bounds.shape[1] + j, n_centers - j, LANES, np.inf)
        count += count_bits(ballot(stored <= load_vector(path_lengths, j, LANES)))
    return count


@inline
def list_expired_centers(
    panel: int,
    growth: Number,
    n_centers: int,
    panel_bounds: Array,
    path_lengths: Array,
    listed: Array,
    count: int,
) -> tuple[int, float]:
    """Take `growth` from the bounds of `panel`, and append the centers whose bound has expired.

    Their bounds become infinite until `store_panel_bounds`. Return the new count, and the lowest other bound.
    """
    width = panel_bounds.shape[1]
    lowest = infinity = splat(np.inf, np.float32, LANES)
    for j in range(0, width, LANES):
        stored = load_vector(panel_bounds, panel * width + j, LANES)
        stored = stored * select(stored > 0, splat(1 - ROUNDING_ERROR, np.float32, LANES), 1 + ROUNDING_ERROR)
        stored = stored - (growth + abs(growth) * ROUNDING_ERROR)
        remaining = stored - load_vector(path_lengths, j, LANES)
        store_vector(panel_bounds, panel * width + j, select(remaining <= 0, infinity, stored))
        lowest = min(select(remaining <= 0, infinity, remaining), lowest)
        valid_mask = (1 << min(LANES, n_centers - j)) - 1
        count = append_set_bits(ballot(remaining <= 0) & valid_mask, j, listed, count)
    return count, lane_min(lowest)


@inline
def store_panel_bounds(
    panel: int,
    radii: Number,
    bounds: ScoreBounds,
    listed: Array,
    scores: Array,
    path_lengths: Array,
    panel_bounds: Array,
) -> None:
    """Set the bounds of the `listed` centers from their scores."""
    for n in range(len(listed)):
        j = get_item(listed, n)
        gap = lane_min(bound_below(load_vector(scores, n * LANES, LANES), bounds) - radii)
        set_item(panel_bounds, panel * panel_bounds.shape[1] + j, gap + get_item(path_lengths, j))
