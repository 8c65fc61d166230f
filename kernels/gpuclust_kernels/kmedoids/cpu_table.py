"""The table of lower bounds on the change in cost of every swap, and the log that updates it.

`bounds.py` defines a row's loss and gain. For each leaf of candidates, the table holds their sums over all
rows. A swap changes the two nearest medoids of about ``4 n / k`` rows, and logs them. A leaf is updated when
its turn comes: from the log entries that it has missed, or from all rows if that is less work.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.kmedoids.cpu_pairs import ROUND_DOWN, ROUND_UP, ROUNDOFF, PairBounds
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, prefetch_line, set_item, store_vector
from gpuclust_kernels.runtime.lanes import LANES, Lanes, broadcast, load_lanes, store_lanes
from gpuclust_kernels.runtime.primitives import Array, Number, fma

# A row's record has four float32 values. NEAREST is rounded up and SECOND down. A log entry is the record
# before a swap, with the row in place of WEIGHT, then the record after it. Indices are exact in float32.
WEIGHT, SLOT, NEAREST, SECOND = range(4)
RECORD_SIZE = 4
ENTRY_SIZE = 2 * RECORD_SIZE
ROWS_PER_ENTRY = 2  # the cost of applying a log entry, relative to that of adding a row
UNDERFLOW = np.float32(1e-30)  # exceeds the sum of all roundings to subnormal values
PREFETCH_DISTANCE = 12  # rows or log entries


class SwapTable(NamedTuple):
    k: int
    records: Array  # (n_rows, RECORD_SIZE)
    log: Array  # (a power of two, ENTRY_SIZE): a ring buffer
    log_size: Array  # (1,): the number of entries ever written
    versions: Array  # the value of `log_size` at which each leaf of `sums` holds
    sums: Array  # flat (n_leaves, k + 1, LANES): loss per slot, then gain
    bounds: Array  # a lower bound on each candidate's best change in cost


@inline
def set_record(table: SwapTable, row: int, slot: int, nearest: float, second: float, is_logged: bool) -> None:
    records, offset = table.records, row * RECORD_SIZE
    entry = (get_item(table.log_size, 0) & (len(table.log) - 1)) * ENTRY_SIZE
    if is_logged:
        store_vector(table.log, entry, load_vector(records, offset, RECORD_SIZE))
        set_item(table.log, entry + WEIGHT, row)
    set_item(records, offset + SLOT, slot)
    set_item(records, offset + NEAREST, nearest * (1 + 2 * ROUNDOFF))
    set_item(records, offset + SECOND, second * (1 - 2 * ROUNDOFF))
    if is_logged:
        for field in range(RECORD_SIZE):
            set_item(table.log, entry + RECORD_SIZE + field, get_item(records, offset + field))
        set_item(table.log_size, 0, get_item(table.log_size, 0) + 1)


@inline
def estimate_update_rows(table: SwapTable, version: int) -> int:
    """Return the cost of updating a leaf from `version`, in rows."""
    return min((get_item(table.log_size, 0) - version) * ROWS_PER_ENTRY, len(table.records))


@inline
def get_slot_bound(table: SwapTable, row: int, slot: int) -> float:
    """Return a lower bound on the change in cost of swapping `row` into `slot`."""
    offset = (row & -LANES) * (table.k + 1) + (row & (LANES - 1))
    loss, gain = get_item(table.sums, offset + slot * LANES), get_item(table.sums, offset + table.k * LANES)
    return np.float64(loss) + np.float64(gain) - UNDERFLOW


@inline
def _split_delta(distances: Lanes, records: Array, offset: int) -> tuple[Lanes, Lanes, Number]:
    """Return the unweighted loss and gain of the record at `offset`, and the offset of its slot's sums."""
    nearest = get_item(records, offset + NEAREST)
    capped = min(distances, get_item(records, offset + SECOND))
    lower = min(capped, nearest)
    return capped - lower, lower - nearest, np.int64(get_item(records, offset + SLOT)) * LANES


@cache
def make_leaf_update(bound_leaf: Callable[..., Lanes], is_stored: bool) -> Callable[..., None]:
    @inline
    def prefetch_bounds(pairs: PairBounds, row: int, leaf: int) -> None:
        if is_stored:
            prefetch_line(pairs.matrix, (leaf * pairs.padded_size + row) * LANES)
            prefetch_line(pairs.matrix, (leaf * pairs.padded_size + row) * LANES + LANES // 2)

    @inline
    def sum_rows(pairs: PairBounds, table: SwapTable, leaf: int, first: int) -> Lanes:
        """Recompute the losses at `first`, and return the gain. A sum of m terms is off by (m + 8) u."""
        sums, records, gain = table.sums, table.records, broadcast(np.float32(0))
        for slot in range(table.k):
            store_lanes(sums, first + slot * LANES, broadcast(np.float32(0)))
        distances = gain
        for row in range(-1, len(records)):  # the next row's bounds overlap their long latency with this row
            prefetch_bounds(pairs, row + PREFETCH_DISTANCE, leaf)
            next_distances = bound_leaf(pairs, min(row + 1, len(records) - 1), leaf)
            if row >= 0:
                row_loss, row_gain, offset = _split_delta(distances, records, row * RECORD_SIZE)
                weight = get_item(records, row * RECORD_SIZE + WEIGHT)
                store_lanes(sums, first + offset, fma(row_loss, weight, load_lanes(sums, first + offset)))
                gain = fma(row_gain, weight, gain)
            distances = next_distances
        error = (len(records) + 8) * ROUNDOFF
        for slot in range(table.k):
            store_lanes(sums, first + slot * LANES, load_lanes(sums, first + slot * LANES) * (1 - error))
        return gain * (1 / (1 - error))

    @inline
    def apply_log(pairs: PairBounds, table: SwapTable, leaf: int, first: int, version: int) -> Lanes:
        """Update the losses at `first`, and return the gain. Every operation rounds towards a lower bound."""
        sums, log, log_size, mask = table.sums, table.log, get_item(table.log_size, 0), len(table.log) - 1
        added = removed = broadcast(np.float32(0))
        for index in range(version, log_size):
            later_entry = (min(index + PREFETCH_DISTANCE, log_size - 1) & mask) * ENTRY_SIZE
            prefetch_bounds(pairs, int(get_item(log, later_entry + WEIGHT)), leaf)
            entry = (index & mask) * ENTRY_SIZE
            distances = bound_leaf(pairs, int(get_item(log, entry + WEIGHT)), leaf)
            weight = get_item(log, entry + RECORD_SIZE + WEIGHT)
            loss, gain, offset = _split_delta(distances, log, entry + RECORD_SIZE)
            total = fma(loss, weight, load_lanes(sums, first + offset)) * ROUND_DOWN
            store_lanes(sums, first + offset, total)
            added = fma(gain, weight, added)
            loss, gain, offset = _split_delta(distances, log, entry)
            total = max(fma(loss, -weight * ROUND_UP, load_lanes(sums, first + offset)), 0) * ROUND_DOWN
            store_lanes(sums, first + offset, total)
            removed = fma(gain, weight, removed)
        error = (log_size - version + 8) * ROUNDOFF
        gain = fma(added, 1 / (1 - error), load_lanes(sums, first + table.k * LANES))
        return gain * ROUND_UP - removed * (1 - error)

    @inline
    def update_leaf(pairs: PairBounds, table: SwapTable, leaf: int, version: int) -> None:
        first = leaf * (table.k + 1) * LANES
        if estimate_update_rows(table, version) < len(table.records):
            gain = apply_log(pairs, table, leaf, first, version)
        else:
            gain = sum_rows(pairs, table, leaf, first)
        store_lanes(table.sums, first + table.k * LANES, gain)
        loss = broadcast(np.float32(math.inf))
        for slot in range(table.k):
            loss = min(loss, load_lanes(table.sums, first + slot * LANES))
        store_lanes(table.bounds, leaf * LANES, loss * ROUND_DOWN + gain * ROUND_UP - UNDERFLOW)

    return update_leaf
