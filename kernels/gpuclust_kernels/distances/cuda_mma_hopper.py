"""The tensor tile on Hopper. It hands `visit` the same scores, in the same threads, as `make_mma_scan`.

Each warpgroup takes MMA_TILE_SIZE rows, which it gathers into shared memory with `cp.async`. Rows that fit
stay there for the whole scan; wider ones pass through a ring for each tile. The others are already packed as
the image that `wgmma` reads, so one thread streams them through a second ring with bulk copies. A stage of
that ring has two mbarriers: "full" completes when its bytes have arrived, and "empty" when every warp has
multiplied them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuclust_kernels.distances.cuda_mma_packing import CHUNK_COLUMNS, MMA_TILE_SIZE, Float16Rows
from gpuclust_kernels.distances.cuda_mma_scan import (
    COLUMNS_PER_THREAD,
    ROWS_PER_THREAD,
    get_first_tile,
    get_quad_lane,
)
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, experimental
from gpuclust_kernels.runtime.cuda.hopper_ptx import (
    SLAB_BYTES,
    arrive_at_barrier,
    begin_products,
    commit_products,
    copy_bulk,
    declare_accumulators,
    init_barrier,
    invalidate_barrier,
    load_biases,
    multiply_slab,
    publish_shared_writes,
    read_accumulators,
    wait_for_barrier,
    wait_for_products,
)
from gpuclust_kernels.runtime.cuda.ptx import (
    commit_copies,
    copy_async,
    get_global_address,
    get_shared_address,
    read_thread_index,
)
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES
from gpuclust_kernels.runtime.primitives import Array, Number, select

_LINE_BYTES = 2 * CHUNK_COLUMNS  # of one row in a slab
_ALIGNMENT = 512  # the period of the swizzle


class Pipeline(NamedTuple):
    """How a block lays out its shared memory."""

    warpgroup_count: int
    slab_count: int  # in a stage; it must divide the number of slabs in a packed row
    row_stage_count: int
    other_stage_count: int
    streams_rows: bool  # if not, a whole row must fit the row stages

    @property
    def shared_bytes(self) -> int:
        stage_count = self.warpgroup_count * self.row_stage_count + self.other_stage_count
        return stage_count * self.slab_count * SLAB_BYTES + 16 * self.other_stage_count + _ALIGNMENT


@device_function
def _advance_ring(stage: Number, parity: Number, stage_count: Number) -> tuple[Number, Number]:
    wraps = stage == stage_count - 1
    return np.int32(select(wraps, 0, stage + 1)), np.int32(select(wraps, parity ^ 1, parity + 0))


@device_function
def _advance_cursor(tiles: Number, chunk: Number, chunk_count: Number) -> tuple[Number, Number]:
    """The (remaining tiles, chunk) after this one. A chunk is the columns that fill one stage."""
    is_last = np.int32(chunk + 1) == chunk_count
    return select(is_last, np.int32(tiles & (tiles - 1)), tiles), np.int32(select(is_last, 0, chunk + 1))


@cache
def make_scan(pipeline: Pipeline, visit: Callable[..., None]) -> Callable[..., None]:
    warpgroup_count, slab_count, row_stage_count, other_stage_count, streams_rows = pipeline
    stage_bytes = slab_count * SLAB_BYTES
    others_offset = warpgroup_count * row_stage_count * stage_bytes
    full_offset = others_offset + other_stage_count * stage_bytes
    empty_offset = full_offset + 8 * other_stage_count
    # The producer waits for the slowest warp, which keeps its warpgroup behind the other.
    producer = MMA_TILE_SIZE * (warpgroup_count - 1)
    # When a stage of rows is needed, this many later ones may still be in flight.
    wait_for_rows = f"cp.async.wait_group {row_stage_count - 2 if streams_rows else 0};"

    @device_function
    def copy_rows(target: Number, rows: Array, tiles: Number, chunk: Number) -> None:
        if tiles != 0:
            for slab in range(slab_count):
                for r in range(ROWS_PER_THREAD):
                    offset = slab * SLAB_BYTES + (64 * (r >> 1) + 8 * (r & 1)) * _LINE_BYTES
                    copy_async(target + offset, rows[r] + (chunk * slab_count + slab) * _LINE_BYTES)
        commit_copies()

    @device_function
    def copy_others(
        base: Number, stage: Number, source: Number, tiles: Number, chunk: Number, chunk_count: Number
    ) -> None:
        address = source + (get_first_tile(tiles) * chunk_count + chunk) * stage_bytes
        target = base + others_offset + stage * stage_bytes
        copy_bulk(target, address, stage_bytes, base + full_offset + 8 * stage)

    @device_function
    def release_stage(
        base: Number, stage: Number, parity: Number, source: Number, cursor: Any, chunk_count: Number
    ) -> Any:
        """Mark `stage` as read by this warp, refill it from `cursor`, and return the next cursor."""
        thread, (tiles, chunk) = read_thread_index(), cursor
        if tiles != 0:
            if thread & (LANES - 1) == 0:
                arrive_at_barrier(base + empty_offset + 8 * stage)
            if thread == producer:
                wait_for_barrier(base + empty_offset + 8 * stage, parity)
                copy_others(base, stage, source, tiles, chunk, chunk_count)
        cuda.syncwarp()
        return _advance_cursor(tiles, chunk, chunk_count)

    @device_function
    def scan_tiles(
        shared: Array, rows: Array, others: Float16Rows, first: int, tiles: int, scores: Array, state: Any
    ) -> None:
        declare_accumulators()
        thread, zero = read_thread_index(), np.int32(0)
        base = np.int32((get_shared_address(shared) + _ALIGNMENT - 1) & -_ALIGNMENT)
        warpgroup = cuda.shfl_sync(ALL_LANES, np.int32(thread >> 7), 0) if warpgroup_count > 1 else zero
        row_base = np.int32(base + warpgroup * row_stage_count * stage_bytes)
        line = 16 * ((thread >> 5) & 3) + ((thread >> 2) & 7)
        row_target = np.int32(row_base + line * _LINE_BYTES + 16 * ((thread ^ (line >> 1)) & 3))
        chunk_count = np.int32(others.words.shape[1] // (slab_count * CHUNK_COLUMNS // 2))
        source = get_global_address(others.tiles) + first * chunk_count * stage_bytes
        remaining = np.int32(tiles)

        row_cursor: tuple[Number, Number] = remaining, zero
        other_cursor = row_cursor
        for index in range(row_stage_count if streams_rows else chunk_count):
            copy_rows(row_target + index * stage_bytes, rows, row_cursor[0], row_cursor[1])
            row_cursor = _advance_cursor(row_cursor[0], row_cursor[1], chunk_count)
        if thread == producer:
            for index in range(other_stage_count):
                init_barrier(base + full_offset + 8 * index, 1)
                init_barrier(base + empty_offset + 8 * index, 4 * warpgroup_count)
            publish_shared_writes()
        for index in range(other_stage_count):
            if thread == producer and other_cursor[0] != 0:
                copy_others(base, index, source, other_cursor[0], other_cursor[1], chunk_count)
            other_cursor = _advance_cursor(other_cursor[0], other_cursor[1], chunk_count)
        experimental.inline_ptx(wait_for_rows)
        publish_shared_writes()
        cuda.syncthreads()

        stage = parity = row_stage = last_stage = last_parity = last_row_stage = zero
        while remaining != 0:
            j = np.int32(
                (first + get_first_tile(remaining)) * MMA_TILE_SIZE + get_quad_lane() * COLUMNS_PER_THREAD
            )
            load_biases(get_global_address(others.biases) + 4 * j)
            remaining = np.int32(remaining & (remaining - 1))
            chunk = zero
            while chunk != chunk_count:
                if streams_rows:
                    experimental.inline_ptx(wait_for_rows)
                    publish_shared_writes()
                    experimental.inline_ptx("bar.sync $0, 128;", "r", np.int32(1 + warpgroup))
                wait_for_barrier(base + full_offset + 8 * stage, parity)
                row_address = row_base + (row_stage if streams_rows else chunk) * stage_bytes
                begin_products()
                for slab in range(slab_count):
                    offset = slab * SLAB_BYTES
                    multiply_slab(row_address + offset, base + others_offset + stage * stage_bytes + offset)
                commit_products()
                if chunk != 0:
                    other_cursor = release_stage(
                        base, last_stage, last_parity, source, other_cursor, chunk_count
                    )
                    if streams_rows:
                        copy_rows(
                            row_target + last_row_stage * stage_bytes, rows, row_cursor[0], row_cursor[1]
                        )
                        row_cursor = _advance_cursor(row_cursor[0], row_cursor[1], chunk_count)
                last_stage, last_parity, last_row_stage = stage, parity, row_stage
                stage, parity = _advance_ring(stage, parity, other_stage_count)
                row_stage, chunk = _advance_ring(row_stage, zero, row_stage_count)[0], np.int32(chunk + 1)
            wait_for_products()
            read_accumulators(scores)
            other_cursor = release_stage(base, last_stage, last_parity, source, other_cursor, chunk_count)
            if streams_rows:
                copy_rows(row_target + last_row_stage * stage_bytes, rows, row_cursor[0], row_cursor[1])
                row_cursor = _advance_cursor(row_cursor[0], row_cursor[1], chunk_count)
            visit(scores, j, *state)

        cuda.syncthreads()
        if read_thread_index() == producer:
            for index in range(2 * other_stage_count):
                invalidate_barrier(base + full_offset + 8 * index)

    return scan_tiles
