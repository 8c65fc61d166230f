"""Moves rows between the exact cluster sums on the CPU, one vector of columns at a time."""

from collections.abc import Callable

import numpy as np

from gpuclust_kernels.centroids.sums import SumTerms, get_row_factor
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.host import get_lane_count
from gpuclust_kernels.runtime.cpu.memory import (
    CACHE_LINE_BYTES,
    get_item,
    load_partial,
    load_vector,
    prefetch_row,
    set_item,
    store_vector,
    zeros_aligned,
)
from gpuclust_kernels.runtime.cpu.vectors import ballot, cast_vector, find_lowest_bit
from gpuclust_kernels.runtime.primitives import Array, Number, fma, multiply_unfused
from gpuclust_kernels.runtime.rounding import round_to_multiple

SUM_LANES = get_lane_count(np.float64)  # the sums' rows are padded to a multiple of this
LABEL_BATCH_SIZE = 64  # one 64-bit mask
WIDE_LANES = 4 * SUM_LANES
SINGLE_ROWS = np.ones(1)  # the multiplicities of rows that each count once
BLOCK_ROWS = 8192  # a block's labels stay in the L2 cache while its rows are moved
PREFETCH_BYTES = 2048  # about the bytes that one core can have in flight


def _make_term_adder(lanes: int) -> Callable[..., None]:
    @inline
    def add_terms(
        values: Number, source: int, target: int, count: float, constants: Array, sums: Array
    ) -> None:
        """`source` and `target` are offsets into `sums`. Most terms fit in fewer limbs than the smallest."""
        for limb in range(len(constants)):
            part, offset = round_to_multiple(values, get_item(constants, limb)), limb * sums.shape[2]
            store_vector(sums, target + offset, fma(part, count, load_vector(sums, target + offset, lanes)))
            if source >= 0:
                store_vector(
                    sums, source + offset, fma(part, -count, load_vector(sums, source + offset, lanes))
                )
            if ballot(values != part) == 0:
                break
            values = values - part

    return add_terms


_add_terms, _add_wide_terms = _make_term_adder(SUM_LANES), _make_term_adder(WIDE_LANES)


@inline
def move_row(terms: SumTerms, i: int, source: int, target: int, sums: Array, count: float = 1.0) -> None:
    """Move `count` copies of row `i` between clusters. A limb times a count is exact, like their sum."""
    X, n_features, factor = terms.X, terms.X.shape[1], get_row_factor(terms, i)
    constants, cluster_size = terms.rounding_constants, sums.shape[1] * sums.shape[2]
    row, source_start, target_start = i * n_features, source * cluster_size, target * cluster_size
    for column in range(0, n_features & -WIDE_LANES, WIDE_LANES):
        wide = multiply_unfused(cast_vector(load_vector(X, row + column, WIDE_LANES), np.float64), factor)
        _add_wide_terms(wide, source_start + column, target_start + column, count, constants, sums)
    for column in range(n_features & -WIDE_LANES, n_features + 1, SUM_LANES):
        # The weight column follows the features.
        values = load_partial(X, row + column, n_features - column, SUM_LANES, terms.unit)
        weighted = multiply_unfused(cast_vector(values, np.float64), factor)
        _add_terms(weighted, source_start + column, target_start + column, count, constants, sums)


@kernel
def _move_range(
    start: int,
    stop: int,
    terms: SumTerms,
    multiplicities: Array,
    labels: Array,
    old_labels: Array,
    sums: Array,
    moved: Array,
) -> None:
    """Move the reassigned rows of `start` to `stop`. Listing them first in `moved` allows prefetching."""
    lookahead = 1 + PREFETCH_BYTES // (terms.X.shape[1] * terms.X.itemsize + CACHE_LINE_BYTES)
    for block in range(start, stop, BLOCK_ROWS):
        n_moved = 0
        for first in range(block, min(block + BLOCK_ROWS, stop), LABEL_BATCH_SIZE):
            new = load_partial(labels, first, stop - first, LABEL_BATCH_SIZE, 0)
            changed = ballot(new != load_partial(old_labels, first, stop - first, LABEL_BATCH_SIZE, 0))
            while changed:
                set_item(moved, n_moved, first + find_lowest_bit(changed))
                n_moved += 1
                changed &= changed - 1
        for index in range(-lookahead if n_moved else 0, n_moved):
            prefetch_row(terms.X, get_item(moved, min(index + lookahead, n_moved - 1)))
            if index >= 0:
                i = get_item(moved, index)
                count = get_row_value(multiplicities, i)
                move_row(terms, i, get_item(old_labels, i), get_item(labels, i), sums, count)
                set_item(old_labels, i, get_item(labels, i))


def move_rows(
    terms: SumTerms,
    labels: np.ndarray,
    old_labels: np.ndarray,
    sums: np.ndarray,
    multiplicities: np.ndarray = SINGLE_ROWS,
) -> None:
    """Move each row from cluster `old_labels[i]` (-1 for none) to `labels[i]`, and update `old_labels`."""
    copies = iter(sums)
    row_ns = 0.3 + terms.X.shape[1] / 20  # about a tenth of the rows move
    args = terms, multiplicities, labels, old_labels
    threads.run_parallel(
        _move_range,
        len(labels),
        row_ns,
        *args,
        scratch=lambda: (next(copies), np.empty(BLOCK_ROWS, np.int64)),
        max_threads=len(sums),
    )


def get_padded_width(n_features: int) -> int:
    return n_features + -n_features % SUM_LANES


def allocate_sums(max_copies: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return zeroed sums of `shape`, with one copy per thread up to `max_copies`."""
    return zeros_aligned((min(max_copies, threads.get_thread_count()), *shape), np.float64)
