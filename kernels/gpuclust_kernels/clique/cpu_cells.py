"""CPU primitives for `cells` and `bitmaps`."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpuclust_kernels.clique import bitmaps, cells
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.lanes import for_each_leaf
from gpuclust_kernels.runtime.cpu.memory import emit_address, emit_load
from gpuclust_kernels.runtime.cpu.vectors import I32, IntrinsicDefinition, Vector, implements, make_reduction
from gpuclust_kernels.runtime.lanes import LANES

UNITS_PER_TABLE = 500  # bitmaps count this many units in the time of one table
ROWS_PER_CELL = 8  # at least, for each further copy of a table
CELLS_PER_CACHE_LINE = 8
TASKS_PER_THREAD = 4  # so that threads finish together

implements(bitmaps.sum_lanes)(make_reduction(ir.IRBuilder.add))


def get_min_task_count() -> int:
    """The number of tasks that keeps every thread busy."""
    return TASKS_PER_THREAD * threads.get_thread_count()


def estimate_table_cost(n_intervals: int, n_dimensions: int) -> int:
    """How many units the bitmaps count in the time that one subspace's table takes."""
    return UNITS_PER_TABLE


def count_subspaces(bin_indices: np.ndarray, n_intervals: int, columns: np.ndarray) -> np.ndarray:
    """The int64 row count of every cell of each subspace, given as a row of `columns`.

    Each part of the rows has its own copy of the tables, since an atomic addition costs ten plain ones.
    """
    n_rows, n_cells = bin_indices.shape[1], n_intervals ** columns.shape[1]
    size = n_cells + CELLS_PER_CACHE_LINE  # so that no two threads count in one cache line
    n_parts = min(
        -(-get_min_task_count() // len(columns)),
        -(-n_rows // bitmaps.BLOCK_ROWS),
        1 + n_rows // (ROWS_PER_CELL * size),
    )
    tables = np.zeros((n_parts, len(columns), size), np.int64)
    args = bin_indices.reshape(-1), n_rows, n_intervals, columns, n_parts, size, tables.reshape(-1)
    for_each_leaf(cells.count_part, n_parts * len(columns), n_rows / n_parts / 2, *args)
    return (tables.sum(axis=0) if n_parts > 1 else tables[0])[:, :n_cells]


@implements(cells.load_bin_indices)
def _load_bin_indices(bin_indices: Any, index: Any) -> IntrinsicDefinition:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_address(context, builder, bin_indices, args[0], args[1], LANES)
        loaded = emit_load(builder, pointer, context.get_value_type(Vector(bin_indices.dtype, LANES)))
        return builder.zext(loaded, ir.VectorType(I32, LANES))

    return Vector(types.int32, LANES)(bin_indices, types.intp), emit


@implements(cells.add_to_histogram)
def _add_to_histogram(table: Any, index: Any, cell_indices: Any) -> IntrinsicDefinition:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for lane in range(LANES):
            cell = builder.zext(builder.extract_element(args[2], I32(lane)), args[1].type)
            pointer = emit_address(context, builder, table, args[0], builder.add(args[1], cell), 1)
            count = builder.load(pointer)
            builder.store(builder.add(count, count.type(1)), pointer)
        return context.get_dummy_value()

    return types.none(table, types.intp, cell_indices), emit
