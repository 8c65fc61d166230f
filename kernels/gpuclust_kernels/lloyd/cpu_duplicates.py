"""Groups the rows whose bits are equal, in a hash table that the threads share."""

import numpy as np

from gpuclust_kernels.lloyd.cpu_state import REGISTER_LANES
from gpuclust_kernels.runtime.cpu import lanes, threads  # noqa: F401  (`lanes` implements `compare_and_swap`)
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, load_partial, prefetch_line, set_item
from gpuclust_kernels.runtime.cpu.vectors import ballot, lane_sum
from gpuclust_kernels.runtime.primitives import Array, Number, compare_and_swap

MAX_PROBES = 48  # a longer run of occupied slots means that the table is too full
MAX_BATCH_ROWS, BATCH_WORDS = 64, 4096  # the slots of a batch, then their rows, are prefetched together
PREFETCH_WORDS = 512
_MULTIPLIER = 0x2C1B3C6D
_LANE_SEEDS = np.arange(REGISTER_LANES, dtype=np.int32) * np.int32(0x61C88647)


@inline
def _load_words(words: Array, i: int, column: int) -> Number:
    return load_partial(words, i * words.shape[1] + column, words.shape[1] - column, REGISTER_LANES, 0)


@inline
def _mix_bits(hashes: Number) -> Number:
    return (hashes ^ ((hashes >> 15) & 0x1FFFF)) * _MULTIPLIER


@inline
def _hash_row(words: Array, i: int, seeds: Array) -> Number:
    hashes = _load_words(seeds, 0, 0)
    for column in range(0, words.shape[1], REGISTER_LANES):
        prefetch_line(words, i * words.shape[1] + column + PREFETCH_WORDS)
        hashes = _mix_bits(hashes + _load_words(words, i, column))
    return np.int64(lane_sum(_mix_bits(hashes))) * 0x1E3779B97F4A7C15 >> 33


@inline
def _compare_rows(words: Array, i: int, j: int) -> bool:
    column = 0
    while (
        column < words.shape[1]
        and ballot(_load_words(words, i, column) != _load_words(words, j, column)) == 0
    ):
        column += REGISTER_LANES
    return column >= words.shape[1]


@kernel
def _insert_rows(start: int, stop: int, words: Array, seeds: Array, table: Array, slots: Array) -> bool:
    """Find each row's slot, by linear probing. Whichever thread fills a slot, it names an equal row."""
    mask, batch_rows = len(table) - 1, min(MAX_BATCH_ROWS, 1 + BATCH_WORDS // words.shape[1])
    for first in range(start, stop, batch_rows):
        batch = range(first, min(first + batch_rows, stop))
        for i in batch:
            slot = _hash_row(words, i, seeds) & mask
            set_item(slots, i, slot)
            prefetch_line(table, slot)
        for i in batch:
            prefetch_line(words, get_item(table, get_item(slots, i)) * words.shape[1])
        for i in batch:
            slot, n_probes = get_item(slots, i), 0
            while True:
                other = get_item(table, slot)
                if other < 0:
                    other = compare_and_swap(table, slot, -1, i)
                if other < 0 or _compare_rows(words, i, other):
                    break
                slot, n_probes = (slot + 1) & mask, n_probes + 1
                if n_probes == MAX_PROBES:
                    return False
            set_item(slots, i, slot)
    return True


@kernel
def count_slots(slots: Array, counts: Array) -> None:
    for i in range(len(slots)):
        set_item(counts, get_item(slots, i), get_item(counts, get_item(slots, i)) + 1)


def try_hash_rows(X: np.ndarray, max_distinct: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a table with a row index or -1 in each slot, and each row's slot.

    May return None if `X`, which has fewer than 2**31 rows, has more than `max_distinct` distinct ones.
    """
    table, slots = np.full(2 << max_distinct.bit_length(), -1, np.int32), np.empty(len(X), np.int32)
    args = X.view(np.int32), _LANE_SEEDS[None], table, slots
    is_complete = all(threads.run_parallel(_insert_rows, len(X), 6 + X[0].nbytes / 10, *args))
    return (table, slots) if is_complete else None
