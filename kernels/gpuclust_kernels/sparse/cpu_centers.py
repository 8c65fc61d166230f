"""The sums and centers of `sparse.centers` on the CPU. One work item is a cluster.

A cluster's rows store few of the columns, so its *support* lists those whose sum or center may be nonzero.
The others add 0 to every sum, and are skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    get_item,
    load_partial,
    load_vector,
    prefetch_line,
    set_item,
    store_partial,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array, multiply_unfused, select
from gpuclust_kernels.sparse.centers import LimbSums, add_limbs, add_row, blend_value, get_offset
from gpuclust_kernels.sparse.rows import SparseRows, get_column, get_entry_range

MASK_BITS, SCALE_LANES = 64, 16
PREFETCH_ENTRIES = 8  # of the next row, at this stride: one cache line of float64 values


class MoveEvents(NamedTuple):
    """Rows that enter or leave each cluster."""

    rows: Array  # int64: a row's index if it enters, and its complement if it leaves
    starts: Array  # int64: the first event of each cluster, the end of the last, and one unused entry
    factors: Array  # per row: its multiplier in the sums


@kernel
def list_events(labels: Array, counted_labels: Array, changed_rows: Array, events: MoveEvents) -> int:
    """Sort the changes from `counted_labels` (-1 for none) by cluster, apply them, and return their count."""
    starts, changed_count = events.starts, 0
    for j in range(len(starts)):
        starts[j] = 0
    for first in range(0, len(labels), MASK_BITS):
        new = load_partial(labels, first, len(labels) - first, MASK_BITS, 0)
        mask = ballot(new != load_partial(counted_labels, first, len(labels) - first, MASK_BITS, 0))
        while mask:
            i = first + find_lowest_bit(mask)
            mask &= mask - 1
            changed_rows[changed_count], changed_count = i, changed_count + 1
            starts[labels[i] + 2] += 1
            starts[counted_labels[i] + 2] += counted_labels[i] >= 0
    for j in range(1, len(starts)):
        starts[j] += starts[j - 1]
    for index in range(changed_count):
        i = changed_rows[index]
        source, target, counted_labels[i] = counted_labels[i], labels[i], labels[i]
        events.rows[starts[target + 1]] = i
        starts[target + 1] += 1
        if source >= 0:
            events.rows[starts[source + 1]] = ~i
            starts[source + 1] += 1
    return starts[len(starts) - 1]


@inline
def _apply_events(
    j: int, X: SparseRows, events: MoveEvents, state: LimbSums, slot: int, flags: Array
) -> None:
    """Apply the events of cluster `j` to the sums and the support `flags` of cluster `slot`."""
    first, last = get_entry_range(events.starts, j)
    for event in range(first, last):
        code, next_code = get_item(events.rows, event), get_item(events.rows, min(event + 1, last - 1))
        start, stop = get_entry_range(X.starts, max(next_code, ~next_code))
        for entry in range(start, stop, PREFETCH_ENTRIES):
            prefetch_line(X.values, entry)
            prefetch_line(X.columns, entry)
        i = max(code, ~code)
        add_row(X, i, get_item(events.factors, i), select(code < 0, -1.0, 1.0), state, slot)
        start, stop = get_entry_range(X.starts, i)
        for entry in range(start, stop if code >= 0 else start):
            set_item(flags, slot * flags.shape[1] + get_column(X, entry), np.int8(1))


@kernel
def accumulate_sums(X: SparseRows, events: MoveEvents, state: LimbSums, flags: Array) -> None:
    for j in range(len(flags)):
        _apply_events(j, X, events, state, j, flags)


@inline
def _list_support(flags: Array, j: int, columns: Array) -> int:
    """Write the flagged columns of cluster `j` to `columns` in ascending order, and return their count."""
    count = 0
    for first in range(0, flags.shape[1], MASK_BITS):
        mask = ballot(load_vector(flags, j * flags.shape[1] + first, MASK_BITS) != 0)
        while mask:
            set_item(columns, count, first + find_lowest_bit(mask))
            mask, count = mask & (mask - 1), count + 1
    return count


@inline
def _compute_sum_norm(state: LimbSums, j: int, columns: Array, count: int) -> float:
    sq_norm = 0.0
    for index in range(count):
        value = add_limbs(state, j, get_item(columns, index))
        sq_norm += multiply_unfused(value, value)
    return math.sqrt(sq_norm)


@kernel
def update_centers(
    start: int,
    stop: int,
    X: SparseRows,
    events: MoveEvents,
    state: LimbSums,
    flags: Array,
    is_spherical: bool,
    old: Array,
    new: Array,
    stats: Array,
    columns: Array,
) -> None:
    """Apply `events`, and then do as `centers.update_center`. Outside `flags`, `old` and `new` must be 0."""
    n_features = state.n_features
    for j in range(start, stop):
        _apply_events(j, X, events, state, j, flags)
        count, weight = _list_support(flags, j, columns), add_limbs(state, j, n_features) / state.unit
        divisor, shift = _compute_sum_norm(state, j, columns, count) if is_spherical else weight, 0.0
        for index in range(count):
            column = get_item(columns, index)
            offset = j * n_features + column
            old_value = np.float64(get_item(old, offset))
            set_item(new, offset, add_limbs(state, j, column) / divisor if divisor > 0.0 else old_value)
            diff = np.float64(get_item(new, offset)) - old_value
            shift += diff * diff
        stats[0, j], stats[1, j] = shift, weight


class BlendWorkspace(NamedTuple):
    state: LimbSums  # this and `flags` are those of one cluster, and zero between clusters
    flags: Array
    columns: Array
    blended: Array  # float64, per entry of `columns`
    unnormalized: Array  # float64, per feature; only for cosine


@inline
def _store_blended(
    centers: Array, j: int, ratio: float, workspace: BlendWorkspace, count: int, out: Array, offset: int
) -> None:
    """Write center `j` times `ratio` to `out` from `offset`, and then the `count` values of its support."""
    n_features = centers.shape[1]
    for column in range(0, n_features, SCALE_LANES):  # LLVM would not vectorize a loop over aliased arrays
        old = load_partial(centers, j * n_features + column, n_features - column, SCALE_LANES, 0)
        values = multiply_unfused(cast_vector(old, np.float64), ratio) + 0.0
        store_partial(out, offset + column, n_features - column, cast_vector(values, out.dtype))
    for index in range(count):
        set_item(out, offset + get_item(workspace.columns, index), get_item(workspace.blended, index))


@inline
def _store_normalized(values: Array, centers: Array, j: int) -> None:
    sq_norm = 0.0
    for column in range(len(values)):
        sq_norm += multiply_unfused(get_item(values, column), get_item(values, column))
    for column in range(len(values) if sq_norm > 0.0 else 0):
        set_item(centers, j * len(values) + column, get_item(values, column) / math.sqrt(sq_norm))


@kernel
def blend_centers(
    start: int,
    stop: int,
    X: SparseRows,
    events: MoveEvents,
    is_spherical: bool,
    centers: Array,
    counts: Array,
    workspace: BlendWorkspace,
) -> None:
    """Do as `centers.blend_center` with the rows of `events`, none of which leaves a cluster."""
    state, flags, columns, blended, unnormalized = workspace
    n_features, is_float32 = state.n_features, centers.itemsize == 4
    for j in range(start, stop):
        _apply_events(j, X, events, state, 0, flags)
        count, weight = _list_support(flags, 0, columns), add_limbs(state, 0, n_features) / state.unit
        if weight != 0.0:
            divisor = _compute_sum_norm(state, 0, columns, count) if is_spherical else weight
            ratio, counts[j] = counts[j] / (counts[j] + weight), counts[j] + weight
            for index in range(count):
                column = get_item(columns, index)
                total, old = (
                    add_limbs(state, 0, column),
                    np.float64(get_item(centers, j * n_features + column)),
                )
                set_item(blended, index, blend_value(total, divisor, old, ratio, is_float32))
            if not is_spherical:
                _store_blended(centers, j, ratio, workspace, count, centers, j * n_features)
            else:
                _store_blended(centers, j, ratio if divisor > 0.0 else 1.0, workspace, count, unnormalized, 0)
                _store_normalized(unnormalized, centers, j)
        set_item(columns, count, n_features)
        for index in range(count + 1):
            column = get_item(columns, index)
            set_item(flags, column, np.int8(0))
            for limb in range(len(state.rounding_constants)):
                set_item(state.sums, get_offset(state, 0, column) + limb, 0.0)
