"""The dense tile for packed rows: one warp compares several leaves with a run of consecutive positions.

A thread keeps in registers the scores of its own lane of each leaf against every position of the run. For one
column, a leaf is one coalesced load and 16 bytes of the run are one broadcast load, so a float32 tile takes
8 loads for 128 arithmetic instructions. It needs no shared memory and no barrier. The warps of a block should
take the same leaves, so that those stay in the level 1 cache.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.distances.metric_ops import RATIO_ACCUMULATORS, add_gower_bound, add_power, divide_sums
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental, kernel_options
from gpuclust_kernels.runtime.cuda.launcher import MIN_RESIDENT_BLOCKS, THREADS_PER_BLOCK, launch_kernel
from gpuclust_kernels.runtime.cuda.ptx import get_global_address, load_floats
from gpuclust_kernels.runtime.cuda.warps import get_lane_id
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array, Number

VECTOR_BYTES = 16  # the widest load
UNROLLED_COLUMNS = 4  # the loads of this many columns are in flight together
TARGET_WARP_COUNT = 2**14  # about 8 times what an H100 keeps resident, so that the last wave is a small part
MIN_SEGMENT_LENGTH = 128  # a shorter segment spends too much time on its partial results


class PanelTile(NamedTuple):
    """A tile of `leaf_count` leaves by `run_length` positions.

    ``accumulate(panels, first_leaf, run_panels, run_start, depth, column_count, p, scores)`` fills the local
    array `scores`. ``scores[leaf, i]`` covers the first `column_count` of the `depth` columns, in order, for
    this thread's lane of ``first_leaf + leaf`` and the position ``run_start + i``. `run_start` is a multiple
    of `run_length`. Leaves past the end of `panels` repeat the last one. The kernel must not write either
    array.
    """

    accumulate: Callable[..., None]
    leaf_count: int
    run_length: int
    dtype: type


@device_function
def _load_float(address: int) -> float:
    return experimental.inline_ptx("ld.global.nc.f32 $0, [$1];", "=f", np.float32(0), "l", address)


@device_function
def _load_double(address: int) -> float:
    return experimental.inline_ptx("ld.global.nc.f64 $0, [$1];", "=d", np.float64(0), "l", address)


@device_function
def _load_doubles(address: int) -> tuple[float, float]:
    zero = np.float64(0)
    return experimental.inline_ptx(
        "ld.global.nc.v2.f64 {$0, $1}, [$2];", "=d", zero, "=d", zero, "l", address
    )


def _make_ratio_tile(dtype: type) -> PanelTile:
    sum_tile, count_tile = (make_panel_tile(step, dtype) for step in RATIO_ACCUMULATORS)
    (sum_terms, leaf_count, run_length, _), count_terms = sum_tile, count_tile.accumulate

    @device_function
    def compute_ratios(
        panels: Array,
        first_leaf: int,
        run_panels: Array,
        run_start: int,
        depth: int,
        column_count: int,
        p: float,
        scores: Array,
    ) -> None:
        counts = cuda.local.array((leaf_count, run_length), dtype)
        sum_terms(panels, first_leaf, run_panels, run_start, depth, column_count, p, scores)
        count_terms(panels, first_leaf, run_panels, run_start, depth, column_count, p, counts)
        for leaf in experimental.unroll(range(leaf_count)):
            for i in experimental.unroll(range(run_length)):
                scores[leaf, i] = divide_sums(scores[leaf, i], counts[leaf, i])

    return sum_tile._replace(accumulate=compute_ratios)


@cache
def make_panel_tile(step: Callable[..., Any], dtype: type) -> PanelTile:
    """The scores take 64 registers, except with Minkowski's step, which is limited by arithmetic."""
    if step is add_gower_bound:
        return _make_ratio_tile(dtype)
    itemsize = np.dtype(dtype).itemsize
    vector_length, column_bytes = VECTOR_BYTES // itemsize, LANES * itemsize
    leaf_count, run_length, unrolled_columns = (
        (1, vector_length, 1) if step is add_power else (16 // itemsize, 16, UNROLLED_COLUMNS)
    )
    if step in RATIO_ACCUMULATORS:  # the two sums share the registers
        run_length, unrolled_columns = run_length // 2, 1
    vector_count = run_length // vector_length
    load_value, load_vector = (_load_float, load_floats) if itemsize == 4 else (_load_double, _load_doubles)

    @device_function
    def accumulate_column(
        leaf_addresses: Any, run_address: Number, offset: int, p: float, scores: Array
    ) -> None:
        values = (
            load_value(leaf_addresses[0] + offset),
            load_value(leaf_addresses[1] + offset) if leaf_count > 1 else dtype(0),
            load_value(leaf_addresses[2] + offset) if leaf_count > 2 else dtype(0),
            load_value(leaf_addresses[3] + offset) if leaf_count > 2 else dtype(0),
        )
        for vector in experimental.unroll(range(vector_count)):
            others = load_vector(run_address + offset + vector * VECTOR_BYTES)
            for element in experimental.unroll(range(vector_length)):
                for leaf in experimental.unroll(range(leaf_count)):
                    i = vector * vector_length + element
                    scores[leaf, i] = step(scores[leaf, i], values[leaf], others[element], p)

    @device_function
    def accumulate_tile(
        panels: Array,
        first_leaf: int,
        run_panels: Array,
        run_start: int,
        depth: int,
        column_count: int,
        p: float,
        scores: Array,
    ) -> None:
        leaf_bytes = depth * column_bytes
        base = np.int64(get_global_address(panels)) + get_lane_id() * itemsize
        first, last = base + first_leaf * leaf_bytes, base + panels.shape[0] * itemsize - leaf_bytes
        leaf_addresses = (
            min(first, last),
            min(first + leaf_bytes, last),
            min(first + 2 * leaf_bytes, last),
            min(first + 3 * leaf_bytes, last),
        )
        run_address = np.int64(get_global_address(run_panels)) + (run_start >> 5) * leaf_bytes
        run_address += (run_start & (LANES - 1)) * itemsize
        for leaf in experimental.unroll(range(leaf_count)):
            for i in experimental.unroll(range(run_length)):
                scores[leaf, i] = dtype(0)
        offset, stop_offset = 0, column_count * column_bytes
        while offset + unrolled_columns * column_bytes <= stop_offset:
            for column in experimental.unroll(range(unrolled_columns)):
                accumulate_column(leaf_addresses, run_address, offset + column * column_bytes, p, scores)
            offset += unrolled_columns * column_bytes
        while offset < stop_offset:
            accumulate_column(leaf_addresses, run_address, offset, p, scores)
            offset += column_bytes

    return PanelTile(accumulate_tile, leaf_count, run_length, dtype)


def plan_segments(group_count: int, position_count: int) -> tuple[int, int]:
    """Cut the positions so that a warp for each segment and each group of leaves fills the GPU.

    Return the number of segments and their length, a multiple of LANES. Neither depends on the device.
    """
    length = max(position_count * group_count // TARGET_WARP_COUNT, MIN_SEGMENT_LENGTH)
    length = -(-length // LANES) * LANES
    return -(-position_count // length), length


@cache
def _make_kernel(item: Callable[..., None]) -> Callable[..., None]:
    @kernel_options(max_threads=THREADS_PER_BLOCK, min_blocks=MIN_RESIDENT_BLOCKS)
    def run_items(count: int, args: tuple[Any, ...]) -> None:
        index = int(cuda.grid(1)) >> 5
        if index < count:
            item(index, *args)

    run_items.__qualname__ = item.__qualname__
    return run_items


def launch_tile_items(item: Callable[..., None], count: int, *args: Any) -> None:
    """Queue ``item(i, *args)`` for each i below `count`, one warp each, with a tile's registers."""
    launch_kernel(
        _make_kernel(item), -(-count * LANES // THREADS_PER_BLOCK), THREADS_PER_BLOCK, int(count), args
    )
