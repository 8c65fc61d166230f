"""Counts and labels rows with a bitmap per item, which is one interval of one column.

The bitmaps of a slab of rows are a flat int32 array of shape (blocks, items, BLOCK_WORDS). A unit is a row of
item indices, and its bitmap is the AND of theirs.

Adinetz et al., "GPUMAFIA: efficient subspace clustering with MAFIA on GPUs", 2013.
"""

import numpy as np

from gpuclust_kernels.runtime.lanes import (
    LANES,
    Lanes,
    ballot,
    broadcast,
    count_bits,
    find_lowest_bit,
    get_lane_value,
    get_thread_mask,
    load_lanes,
)
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable

STRIP_ROWS = LANES * LANES  # a word in each lane
BLOCK_WORDS = 4 * LANES  # the four strips that `count_run` keeps in registers
BLOCK_ROWS = BLOCK_WORDS * LANES


def sum_lanes(values: Lanes) -> int:
    """The sum of the lanes, which must fit an int32."""
    raise NotImplementedError


@portable
def build_bitmap_block(
    slot: int, bin_indices: Array, stride: int, first_row: int, items: Array, bitmaps: Array
) -> None:
    """One work item writes one block of one item's bitmap. `items` has rows of (column, interval)."""
    block, item = slot // items.shape[0], slot % items.shape[0]
    row = first_row + block * BLOCK_ROWS
    start, interval = items[item, 0] * stride + row, items[item, 1]
    n_words = min(BLOCK_WORDS, (stride - row) // LANES)
    for word in range(n_words):
        mask = ballot(load_lanes(bin_indices, start + word * LANES) == interval)
        if get_thread_mask(1) != 0:
            bitmaps[np.uint64(slot * BLOCK_WORDS + word)] = mask
    if get_thread_mask(1) != 0:
        for word in range(n_words, BLOCK_WORDS):
            bitmaps[np.uint64(slot * BLOCK_WORDS + word)] = 0


@portable
def _intersect_block(bitmaps: Array, index: int, a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> tuple[Lanes, ...]:
    return (
        a & load_lanes(bitmaps, index),
        b & load_lanes(bitmaps, index + LANES),
        c & load_lanes(bitmaps, index + 2 * LANES),
        d & load_lanes(bitmaps, index + 3 * LANES),
    )


@portable
def count_run(
    task: int,
    bitmaps: Array,
    n_items: int,
    n_blocks: int,
    units: Array,
    has_new_prefix: Array,
    run_length: int,
    counts: Array,
) -> None:
    """One task adds to ``counts[part]`` the rows of `run_length` consecutive units in one part of the blocks.

    `has_new_prefix` marks the units that differ from the previous one before their last item.
    """
    n_parts, last = counts.shape[0], units.shape[1] - 1
    part, first = task % n_parts, task // n_parts * run_length
    all_bits = broadcast(np.int32(-1))
    for block in range(n_blocks * part // n_parts, n_blocks * (part + 1) // n_parts):
        base = block * n_items
        a = b = c = d = all_bits & all_bits  # in the type that an AND gives
        for unit in range(first, min(first + run_length, units.shape[0])):
            u = np.uint64(unit)
            if unit == first or has_new_prefix[u]:
                a = b = c = d = all_bits & all_bits
                for j in range(last):
                    a, b, c, d = _intersect_block(
                        bitmaps, (base + units[u, np.uint64(j)]) * BLOCK_WORDS, a, b, c, d
                    )
            e, f, g, h = _intersect_block(
                bitmaps, (base + units[u, np.uint64(last)]) * BLOCK_WORDS, a, b, c, d
            )
            total = sum_lanes((count_bits(e) + count_bits(f)) + (count_bits(g) + count_bits(h)))
            if get_thread_mask(1) != 0:
                counts[np.uint64(part), u] += total


@portable
def _write_owner(row_owners: Array, first_row: int, word: int, owner: int) -> None:
    remaining = int(word) & (2**LANES - 1)
    while remaining != 0:
        row_owners[np.uint64(first_row + find_lowest_bit(remaining))] = owner
        remaining &= remaining - 1


@portable
def label_strip(
    strip: int, bitmaps: Array, n_items: int, first_row: int, units: Array, owners: Array, row_owners: Array
) -> None:
    """One work item writes, for STRIP_ROWS rows, the owner of the first unit that contains each."""
    block, word = strip * LANES // BLOCK_WORDS, strip * LANES % BLOCK_WORDS
    all_bits = broadcast(np.int32(-1))
    unlabeled = all_bits & all_bits
    for unit in range(units.shape[0]):
        matches = unlabeled
        for j in range(units.shape[1]):
            item = units[np.uint64(unit), np.uint64(j)]
            matches = matches & load_lanes(bitmaps, (block * n_items + item) * BLOCK_WORDS + word)
        unlabeled = unlabeled ^ matches
        lanes = get_thread_mask(ballot(matches != 0))
        while lanes != 0:
            lane = find_lowest_bit(lanes)
            _write_owner(
                row_owners,
                first_row + strip * STRIP_ROWS + lane * LANES,
                get_lane_value(matches, lane),
                owners[unit],
            )
            lanes &= lanes - 1
