"""A distance matrix that holds rows only for the clusters that have been searched or merged.

A cluster is indexed by one of its input rows, and has that row's slot of the `RowSource`. A merge rewrites
one row and no column. The distance of two cached clusters is valid in the row that was written later, and the
other copies it when next used, or repeats the merges among its own entries.

Under Ward, centroid and median linkage, the entries are lower bounds on the distances of the centroids. The
Lance-Williams formulas increase with both entries that they combine, and their negative term is exact, so a
merge keeps that property.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.clusters import COMPLETE, WARD, Clusters, compute_merge_fraction
from gpuclust_kernels.agnes.common import LOW_31, NONE, load_int
from gpuclust_kernels.agnes.cpu_row_source import (
    RowSource,
    compact_slots,
    compact_values,
    fill_slots,
    load_distances,
)
from gpuclust_kernels.runtime.cpu.compiler import inline
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, set_item, store_vector
from gpuclust_kernels.runtime.primitives import Array, Number

# A bound is lowered by more than the rounding of a stored distance, of a formula and of a centroid, whose
# offset can be thousands of times its distance to the nearest. The absolute term is for underflow.
BOUND_FACTOR, BOUND_OFFSET = 1 - 2.0**-32, 2.0**-1000
REPLAYS_PER_COPY = 4  # a copy takes a cache line and a page of its own
N_USED_ROWS, N_WRITES = range(2)  # indices into `RowCache.counters`
# An entry of `RowCache.writes` packs the clock of a merge, the cluster's slot and the offset of its row.
MAX_ROWS = 2**15
SLOT_SHIFT, CLOCK_SHIFT = 31, 46
_STEP = 2 * get_lane_count(np.float64)


class RowCache(NamedTuple):
    """The arrays from `slots` on are int32."""

    entries: Array  # a row of `stride` entries for each cluster; only the leading rows are ever touched
    stride: int
    weights: Array  # by slot
    writes: Array  # int64, ascending: the N_WRITES clusters that a merge created and none has changed since
    history: Array  # int64, by clock: the slot that a merge kept, above the one that it removed
    fractions: Array  # by clock: the weight of the removed slot
    slots: Array  # by cluster
    starts: Array  # by cluster: the offset of its row in `entries`, or NONE
    refreshed_at: Array  # by cluster: the clock up to which its row is complete
    free_starts: Array  # from index N_USED_ROWS on, the offsets of the unused rows, most recently used first
    counters: Array


@inline
def clear_cache(cache: RowCache, source: RowSource, clusters: Clusters) -> None:
    fill_slots(source)
    for slot in range(len(cache.weights)):
        set_item(cache.weights, slot, 1)
    for row in range(len(source.values)):
        set_item(cache.weights, row, get_item(clusters.weights, row))
        set_item(cache.slots, row, row)
        set_item(cache.starts, row, NONE)
        set_item(cache.refreshed_at, row, 0)
        set_item(cache.free_starts, row, row * cache.stride)
    set_item(cache.counters, N_USED_ROWS, 0)
    set_item(cache.counters, N_WRITES, 0)


@inline
def lower_distance(distance: Number) -> Number:
    return distance * BOUND_FACTOR - BOUND_OFFSET


@inline
def compute_ward_factor(weight: Number, other_weight: float) -> Number:
    return (weight * other_weight) * 2.0 / (weight + other_weight)


@inline
def _add_to_counter(cache: RowCache, counter: int, increment: int) -> int:
    """Return the lower of the counter's old and new value."""
    count = load_int(cache.counters, counter)
    set_item(cache.counters, counter, count + increment)
    return min(count, count + increment)


@inline
def _pack_write(cache: RowCache, cluster: int, clock: int) -> int:
    slot, start = load_int(cache.slots, cluster), load_int(cache.starts, cluster)
    return (clock << CLOCK_SHIFT) | (slot << SLOT_SHIFT) | start


@inline
def _get_written_slot(write: int) -> int:
    return (write >> SLOT_SHIFT) & (MAX_ROWS - 1)


@inline
def _remove_write(cache: RowCache, clock: int) -> None:
    index = _add_to_counter(cache, N_WRITES, -1)
    carried = get_item(cache.writes, index)
    while carried >> CLOCK_SHIFT != clock:
        index -= 1
        earlier = get_item(cache.writes, index)
        set_item(cache.writes, index, carried)
        carried = earlier


@inline
def _copy_writes(cache: RowCache, start: int, slot: int, refreshed_at: int) -> None:
    """Copy into the row at `start` from column `slot` of the rows that were written after `refreshed_at`."""
    for index in range(load_int(cache.counters, N_WRITES) - 1, -1, -1):
        write = get_item(cache.writes, index)
        if write >> CLOCK_SHIFT <= refreshed_at:
            break
        distance = get_item(cache.entries, (write & LOW_31) + slot)
        set_item(cache.entries, start + _get_written_slot(write), distance)


@inline
def _combine_entries(linkage: int, kept: Number, removed: Number, fraction: float) -> Number:
    """For complete, average and weighted linkage."""
    return max(kept, removed) if linkage == COMPLETE else kept + (removed - kept) * fraction


@inline
def _replay_merges(cache: RowCache, linkage: int, start: int, refreshed_at: int, clock: int) -> None:
    """Apply the merges after `refreshed_at` within the row at `start`, which gives the values of a copy."""
    entries = cache.entries
    for index in range(refreshed_at, clock):
        slots, fraction = get_item(cache.history, index), get_item(cache.fractions, index)
        kept, removed = start + (slots >> SLOT_SHIFT), start + (slots & LOW_31)
        combined = _combine_entries(linkage, get_item(entries, kept), get_item(entries, removed), fraction)
        set_item(entries, kept, combined)


@inline
def refresh_row(cache: RowCache, source: RowSource, linkage: int, cluster: int, side: int, clock: int) -> int:
    """Complete the row of `cluster` after `clock` merges, and return its offset in `cache.entries`."""
    entries, start, slot = cache.entries, load_int(cache.starts, cluster), load_int(cache.slots, cluster)
    if start == NONE:
        start = load_int(cache.free_starts, _add_to_counter(cache, N_USED_ROWS, 1))
        set_item(cache.starts, cluster, start)
        load_distances(source, cluster, np.int64(0), side, entries, start)
        weight = get_item(cache.weights, slot)
        for first in range(0, side if linkage >= WARD else 0, _STEP):
            distances = load_vector(entries, start + first, _STEP)
            if linkage == WARD:
                distances = distances * compute_ward_factor(load_vector(cache.weights, first, _STEP), weight)
            store_vector(entries, start + first, lower_distance(distances))
    refreshed_at = load_int(cache.refreshed_at, cluster)
    can_replay = linkage < WARD and side == len(source.values)  # a compaction moves the slots
    if can_replay and clock - refreshed_at < REPLAYS_PER_COPY * load_int(cache.counters, N_WRITES):
        _replay_merges(cache, linkage, start, refreshed_at, clock)
    else:
        _copy_writes(cache, start, slot, refreshed_at)
    set_item(entries, start + slot, math.inf)
    set_item(cache.refreshed_at, cluster, clock)
    return start


@inline
def combine_rows(
    cache: RowCache,
    source: RowSource,
    clusters: Clusters,
    kept: int,
    removed: int,
    distance: float,
    side: int,
    clock: int,
) -> None:
    """Merge number `clock` combines the refreshed rows of two clusters, which are `distance` apart."""
    entries, linkage = cache.entries, clusters.linkage
    kept_start, removed_start = load_int(cache.starts, kept), load_int(cache.starts, removed)
    kept_weight, removed_weight = get_item(clusters.weights, kept), get_item(clusters.weights, removed)
    fraction = compute_merge_fraction(clusters, kept, removed)
    for first in range(0, side, _STEP):
        a, b = (
            load_vector(entries, kept_start + first, _STEP),
            load_vector(entries, removed_start + first, _STEP),
        )
        if linkage < WARD:
            combined = _combine_entries(linkage, a, b, fraction)
        elif linkage == WARD:
            weights = load_vector(cache.weights, first, _STEP)
            total = lower_distance(a * (weights + kept_weight) + b * (weights + removed_weight))
            combined = (total - weights * distance) / (weights + (kept_weight + removed_weight))
        else:
            combined = lower_distance(a * (1 - fraction) + b * fraction) - distance * (
                fraction * (1 - fraction)
            )
        store_vector(entries, kept_start + first, combined)
    kept_slot, removed_slot = load_int(cache.slots, kept), load_int(cache.slots, removed)
    set_item(cache.weights, kept_slot, kept_weight + removed_weight)
    set_item(source.floors, removed_slot, math.inf)
    set_item(cache.history, clock - 1, (kept_slot << SLOT_SHIFT) | removed_slot)
    set_item(cache.fractions, clock - 1, fraction)
    for cluster in (kept, removed):
        if get_item(clusters.changed_at, cluster) > 0:
            _remove_write(cache, load_int(clusters.changed_at, cluster))
    set_item(cache.writes, _add_to_counter(cache, N_WRITES, 1), _pack_write(cache, kept, clock))
    set_item(cache.refreshed_at, kept, clock)
    set_item(cache.free_starts, _add_to_counter(cache, N_USED_ROWS, -1), removed_start)


@inline
def compact_cache(cache: RowCache, source: RowSource, side: int) -> int:
    """As `compact_slots`."""
    for index in range(load_int(cache.counters, N_WRITES)):  # replace each slot by its cluster
        write = get_item(cache.writes, index)
        cluster = load_int(source.rows, _get_written_slot(write))
        set_item(cache.writes, index, (write >> CLOCK_SHIFT << CLOCK_SHIFT) | cluster)
    side = compact_slots(source, side)
    compact_values(source, cache.weights, 0, side)
    for slot in range(side):
        cluster = load_int(source.rows, slot)
        set_item(cache.slots, cluster, slot)
        if get_item(cache.starts, cluster) != NONE:
            compact_values(source, cache.entries, load_int(cache.starts, cluster), side)
    for index in range(load_int(cache.counters, N_WRITES)):
        write = get_item(cache.writes, index)
        set_item(cache.writes, index, _pack_write(cache, write & LOW_31, write >> CLOCK_SHIFT))
    return side
