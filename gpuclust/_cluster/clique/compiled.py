"""Grid counting on the compiled backends, by tables, bitmaps or sorting."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust._cluster.clique.edges import EDGE_DISTANCE_STEPS, WINDOW_BITS, compute_edge_windows
from gpuclust_kernels.clique.bitmaps import (
    BLOCK_ROWS,
    BLOCK_WORDS,
    STRIP_ROWS,
    build_bitmap_block,
    count_run,
    label_strip,
)
from gpuclust_kernels.clique.cells import BinEdges, bin_row
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.profiling import mark_phase

CACHE_LINE_BYTES = 64
MIN_SCRATCH_BYTES = 2**22  # always available to tables or bitmaps
SCRATCH_FRACTION = 0.25  # beyond that, of the size of the bin indices
MAX_TABLE_CELLS = 2**24
MAX_CELLS_PER_ROW = 2  # scanning a sparser table takes longer than sorting the rows
RUN_UNITS = 256  # counted by one task: their items' blocks stay in the level 1 cache
MAX_ROWS_FOR_UNSORTED_UNITS = 4 * BLOCK_ROWS  # up to this, sorting the units takes longer than counting them
KEY_BITS = 63
WIDE_ROW_VALUES = 2048  # rows are concatenated to about this length, as NumPy reduces short rows slowly
RANGE_BLOCK_BYTES = 2**19  # the pass for the maxima finds them in the level 2 cache
RANGE_NS_PER_BYTE = 0.1


def fits_table(n_rows: int, n_columns: int, n_intervals: int) -> bool:
    """Whether a histogram is better counted in a table of all cells than by sorting the rows."""
    max_cells = min(MAX_TABLE_CELLS, MAX_CELLS_PER_ROW * n_rows + BLOCK_ROWS)
    return n_intervals ** min(n_columns, KEY_BITS) <= max_cells


class CompiledCells:
    def __init__(self, backend: CompiledBackend, values: Array, edges: np.ndarray) -> None:
        self._backend, self.n_intervals, xp = backend, edges.shape[1] - 1, backend.xp
        self._n_rows, n_features = values.shape
        # An odd number of cache lines to a column keeps the columns out of each other's cache sets.
        self._stride = (self._n_rows // CACHE_LINE_BYTES + 1 | 1) * CACHE_LINE_BYTES
        padded = xp.empty((n_features, self._stride), np.min_scalar_type(self.n_intervals))
        padded[:, self._n_rows :] = self.n_intervals
        self.bin_indices, self._flat = padded[:, : self._n_rows], padded.reshape(-1)
        self._scratch_bytes = min(
            backend.get_chunk_bytes(0), max(MIN_SCRATCH_BYTES, int(padded.nbytes * SCRATCH_FRACTION))
        )
        self._edge_distances = xp.full((*edges.shape, 2), EDGE_DISTANCE_STEPS, np.int32)
        windows = compute_edge_windows(edges)
        transforms = np.column_stack([edges[:, 0], 1 / np.where(windows > 0, windows, np.inf)])
        arrays = map(backend.to_device, (edges, transforms, windows))
        bin_edges = BinEdges._make(
            [*arrays, WINDOW_BITS, float(EDGE_DISTANCE_STEPS), self._edge_distances.reshape(-1)]
        )
        backend.for_each(bin_row, self._n_rows, 1 + n_features, values, bin_edges, padded)

    def get_edge_distances(self) -> np.ndarray:
        return self._backend.to_host(self._edge_distances)

    def _compute_tables(self, columns: np.ndarray) -> Array:
        """The row count of every cell of each subspace, given as a row of `columns`."""
        backend, bin_indices = self._backend, self._flat.reshape(-1, self._stride)
        return backend.import_kernels("clique.cells").count_subspaces(
            bin_indices, self.n_intervals, backend.to_device(columns)
        )

    @mark_phase("CLIQUE count tables")
    def count_tables(self, columns: np.ndarray) -> np.ndarray:
        return self._backend.to_host(self._compute_tables(columns))

    def prefers_tables(self, n_units: Any, n_dimensions: int) -> Any:
        n_cells = min(self.n_intervals**n_dimensions, MAX_TABLE_CELLS + 1)
        table_cost = self._backend.import_kernels("clique.cells").estimate_table_cost(
            self.n_intervals, n_dimensions
        )
        return (n_cells <= MAX_TABLE_CELLS) & (n_units > table_cost * (1 + n_cells / self._n_rows))

    def find_occupied_cells(self) -> tuple[Array, Array]:
        """The result of `Grid.count_cells`."""
        xp, n_features = self._backend.xp, len(self.bin_indices)
        if n_features * np.log2(self.n_intervals) > KEY_BITS - 1:
            return self._find_occupied_by_ranks()
        if fits_table(self._n_rows, n_features, self.n_intervals):
            table = self._compute_tables(np.arange(n_features)[None])[0]
            keys = xp.flatnonzero(table > 0)
            counts = table[keys]
        else:
            keys = self._append_digits(xp.zeros(self._n_rows, np.int64), self.bin_indices)
            keys, counts = xp.unique(keys[self._test_on_grid()], return_counts=True)
        cells = xp.empty((n_features, len(keys)), np.int32)
        for column in reversed(range(n_features)):
            keys, previous = keys // self.n_intervals, keys
            cells[column] = previous - keys * self.n_intervals
        return cells.T, counts

    def _test_on_grid(self) -> Array:
        return self.bin_indices.max(axis=0) < self.n_intervals

    def _append_digits(self, keys: Array, bin_indices: Array) -> Array:
        """Append each row of `bin_indices` to `keys` as a digit in base `n_intervals`."""
        for digits in bin_indices:
            keys *= self.n_intervals
            keys += digits
        return keys

    def _find_occupied_by_ranks(self) -> tuple[Array, Array]:
        """For grids whose cell indices overflow int64: rank the rows by as many columns at a time as fit."""
        xp, is_on_grid = self._backend.xp, self._test_on_grid()
        bin_indices = self.bin_indices if is_on_grid.all() else self.bin_indices[:, is_on_grid]
        n_rows = bin_indices.shape[1]
        ranks, n_distinct, n_done = xp.zeros(n_rows, np.int64), min(1, n_rows), 0
        while n_done < len(bin_indices) and n_distinct < n_rows:
            digits = (KEY_BITS - n_distinct.bit_length()) // (self.n_intervals - 1).bit_length()
            keys, ranks = xp.unique(
                self._append_digits(ranks, bin_indices[n_done : n_done + digits]), return_inverse=True
            )
            n_distinct, n_done = len(keys), n_done + digits
        examples = xp.empty(n_distinct, np.int64)
        examples[ranks] = xp.arange(n_rows)
        counts = xp.bincount(ranks) if n_rows else examples
        return bin_indices.take(examples, axis=1).astype(np.int32).T, counts

    def _iter_slabs(self, items: np.ndarray) -> Iterator[tuple[int, int, Array]]:
        """Yield the first row, the number of blocks and the bitmaps of `items`, for each slab of the rows."""
        backend, n_blocks = self._backend, -(-self._n_rows // BLOCK_ROWS)
        max_blocks = min(n_blocks, max(1, self._scratch_bytes // (len(items) * BLOCK_ROWS // 8)))
        bitmaps = backend.empty_aligned(max_blocks * len(items) * BLOCK_WORDS, np.dtype(np.int32))
        item_pairs = backend.to_device(np.column_stack(divmod(items, self.n_intervals)))
        for first in range(0, n_blocks, max_blocks):
            n_slab_blocks = min(max_blocks, n_blocks - first)
            args = self._flat, self._stride, first * BLOCK_ROWS, item_pairs, bitmaps
            backend.for_each_leaf(build_bitmap_block, n_slab_blocks * len(items), BLOCK_WORDS / 3, *args)
            yield first * BLOCK_ROWS, n_slab_blocks, bitmaps

    def _renumber_items(self, units: np.ndarray) -> tuple[np.ndarray, Array]:
        """Return the items in use, and `units` on the backend as indices into those."""
        used = np.zeros(len(self.bin_indices) * self.n_intervals, bool)
        used[units] = True
        return np.flatnonzero(used), self._backend.to_device((used.cumsum(dtype=np.int32) - 1)[units])

    def _count_by_bitmaps(self, units: np.ndarray) -> np.ndarray:
        backend, has_new_prefix = self._backend, np.zeros(len(units), bool)
        for column in units.T[:-1]:
            has_new_prefix[1:] |= column[1:] != column[:-1]
        n_runs, (items, units), has_new_prefix = (
            -(-len(units) // RUN_UNITS),
            self._renumber_items(units),
            backend.to_device(has_new_prefix),
        )
        n_parts = min(
            -(-backend.import_kernels("clique.cells").get_min_task_count() // n_runs),
            -(-self._n_rows // BLOCK_ROWS),
        )
        counts = backend.xp.zeros((n_parts, len(units)), np.int64)
        for _, n_blocks, bitmaps in self._iter_slabs(items):
            task_ns = 3 * min(len(units), RUN_UNITS) * n_blocks / n_parts
            args = bitmaps, len(items), n_blocks, units, has_new_prefix, RUN_UNITS, counts
            backend.for_each_leaf(count_run, n_runs * n_parts, task_ns, *args)
        return backend.to_host(counts.sum(axis=0))

    def _count_by_tables(self, units: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """`units` is grouped by subspace, and `sizes` holds the length of each group."""
        backend, (columns, intervals) = self._backend, divmod(units.astype(np.int64), self.n_intervals)
        cells = np.ravel_multi_index(tuple(intervals.T), (self.n_intervals,) * units.shape[1])
        subspaces, starts = np.repeat(np.arange(len(sizes)), sizes), np.append(0, sizes.cumsum())
        step, counts = max(1, self._scratch_bytes // (8 * self.n_intervals ** units.shape[1])), []
        for first in range(0, len(sizes), step):
            bounds = starts[first : first + step + 1]
            part, tables = slice(bounds[0], bounds[-1]), self._compute_tables(columns[bounds[:-1]])
            counts.append(tables[backend.to_device(subspaces[part] - first), backend.to_device(cells[part])])
        return backend.to_host(backend.xp.concatenate(counts))

    @mark_phase("CLIQUE count units")
    def count_units(self, units: np.ndarray, subspaces: np.ndarray) -> np.ndarray:
        if self._n_rows <= MAX_ROWS_FOR_UNSORTED_UNITS:
            return self._count_by_bitmaps(units)
        order, counts = subspaces.argsort(kind="stable"), np.empty(len(units), np.int64)
        sizes = np.diff(np.flatnonzero(np.diff(subspaces[order], prepend=-1, append=-1)))
        uses_table = self.prefers_tables(sizes, units.shape[1])
        by_table = np.repeat(uses_table, sizes)
        if len(selected := order[by_table]):
            counts[selected] = self._count_by_tables(units.take(selected, axis=0), sizes[uses_table])
        if len(selected := order[~by_table]):
            counts[selected] = self._count_by_bitmaps(units.take(selected, axis=0))
        return counts

    @mark_phase("CLIQUE label rows")
    def find_first_owners(self, units: np.ndarray, owners: np.ndarray) -> Array:
        backend, result = self._backend, self._backend.xp.full(self._n_rows, -1, np.int32)
        if len(units):
            (items, units), owners = self._renumber_items(units), backend.to_device(owners.astype(np.int32))
            for first, n_blocks, bitmaps in self._iter_slabs(items):
                n_strips = -(-min(n_blocks * BLOCK_ROWS, self._n_rows - first) // STRIP_ROWS)
                args = bitmaps, len(items), first, units, owners, result
                backend.for_each_leaf(label_strip, n_strips, STRIP_ROWS / 2 + units.size, *args)
        return result


class CompiledGrid:
    def __init__(self, backend: CompiledBackend, values: Array) -> None:
        self._backend, self._values = backend, values

    def find_ranges(self) -> np.ndarray:
        n_rows, n_columns = self._values.shape
        rows_per_wide_row = max(1, min(WIDE_ROW_VALUES // n_columns, int(n_rows**0.5)))
        n_whole_rows = n_rows - n_rows % rows_per_wide_row
        wide_rows = self._values[:n_whole_rows].reshape(-1, rows_per_wide_row * n_columns)
        block_size = max(16, RANGE_BLOCK_BYTES // wide_rows[0].nbytes)

        def reduce_wide_rows(start: int, stop: int) -> np.ndarray:
            lows, highs = wide_rows[start].copy(), wide_rows[start].copy()
            for first in range(start, stop, block_size):
                block = wide_rows[first : min(first + block_size, stop)]
                np.minimum(lows, block.min(axis=0), out=lows)
                np.maximum(highs, block.max(axis=0), out=highs)
            return np.stack([lows, highs]).reshape(-1, n_columns)

        extremes = threads.run_parallel(
            reduce_wide_rows, len(wide_rows), RANGE_NS_PER_BYTE * wide_rows[0].nbytes
        )
        candidates = np.concatenate([*extremes, self._values[n_whole_rows:]]).T.copy()
        return np.column_stack([candidates.min(axis=1), candidates.max(axis=1)]).astype(np.float64)

    @mark_phase("grid bin values")
    def bin_values(self, edges: np.ndarray) -> CompiledCells:
        return CompiledCells(self._backend, self._values, edges)

    def count_cells(self, edges: np.ndarray, validate: Callable[[], object]) -> tuple[Array, Array]:
        validate()
        return self.bin_values(edges).find_occupied_cells()
