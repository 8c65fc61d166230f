"""The `mma.sync` tensor tile: a block's rows against tiles of other points, with all scores in registers.

A warp takes 32 rows against the whole tile. A thread holds ROWS_PER_THREAD of them, 8 apart, against
COLUMNS_PER_THREAD consecutive other points. The four threads of a quad share their rows. Both operands pass
through shared memory in chunks of columns, prefetched two chunks ahead. The four 16-byte parts of a row's
chunk are swizzled by the row index, so that the eight rows of an `ldmatrix` lie in different banks.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.distances.cuda_mma_packing import CHUNK_COLUMNS, MMA_TILE_SIZE, Float16Rows
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function
from gpuclust_kernels.runtime.cuda.ptx import (
    commit_copies,
    copy_async,
    copy_async_cached,
    copy_to_register,
    get_global_address,
    get_shared_address,
    load_floats,
    load_matrices,
    multiply_fragments,
    read_thread_index,
    wait_for_previous_copies,
)
from gpuclust_kernels.runtime.lanes import ALL_LANES, LANES
from gpuclust_kernels.runtime.primitives import Array, Number, select

SCAN_THREADS, ROWS_PER_THREAD, COLUMNS_PER_THREAD, THREADS_PER_ROW = 128, 4, 32, 4
_LINE_BYTES = 2 * CHUNK_COLUMNS  # the bytes of a row's chunk
_STAGE_BYTES, _STAGE_COUNT = 2 * MMA_TILE_SIZE * _LINE_BYTES, 3  # the 48 KB that a block gets on any GPU
SHARED_WORDS = _STAGE_COUNT * _STAGE_BYTES // 4


@device_function
def _to_int32(value: Number) -> Number:
    """Arithmetic widens to 64 bits unless told not to, and the tile has no registers to spare."""
    return np.int32(value)


@device_function
def get_first_tile(tiles: Number) -> Number:
    return cuda.popc(np.int32(~tiles & (tiles - 1)))


@device_function
def get_quad_lane() -> int:
    """Return this thread's index in its quad."""
    return read_thread_index() & (THREADS_PER_ROW - 1)


@device_function
def get_row_in_block(r: int) -> int:
    thread = read_thread_index()
    return (thread & -LANES) + ((thread >> 2) & 7) + 8 * r


@device_function
def _get_shared_offset(row: int, part: int) -> int:
    return _to_int32(row * _LINE_BYTES + 16 * (part ^ ((row >> 1) & 3)))


@device_function
def _fetch_chunk(
    stage: int, target: int, rows: Array, others: Number, pitch: int, tiles: int, offset: int
) -> tuple[int, int]:
    """Start copying the chunk at byte `offset` of the first of `tiles`. Return the next chunk's `tiles` and
    `offset`.
    """
    if tiles != 0:
        source = others + np.uint32(get_first_tile(tiles) * MMA_TILE_SIZE * pitch + offset)
        for r in range(ROWS_PER_THREAD):
            copy_async_cached(stage + target + 8 * r * _LINE_BYTES, rows[r] + offset)
            copy_async(
                stage + target + (MMA_TILE_SIZE + 8 * r) * _LINE_BYTES, source + np.uint32(2 * r * pitch)
            )
    commit_copies()
    is_last_chunk = _to_int32(offset + _LINE_BYTES) == pitch
    return select(is_last_chunk, _to_int32(tiles & (tiles - 1)), tiles), select(
        is_last_chunk, _to_int32(0), _to_int32(offset + _LINE_BYTES)
    )


@device_function
def _load_biases(biases: int, scores: Array) -> None:
    for c in range(0, COLUMNS_PER_THREAD, 4):
        first, second, third, fourth = load_floats(biases + 4 * c)
        loaded = (
            copy_to_register(first),
            copy_to_register(second),
            copy_to_register(third),
            copy_to_register(fourth),
        )
        for r in range(ROWS_PER_THREAD):
            scores[r, c], scores[r, c + 1], scores[r, c + 2], scores[r, c + 3] = loaded


@device_function
def _add_products(rows: int, others: int, scores: Array) -> None:
    """Accumulate 16 columns. `rows` and `others` are this lane's shared addresses in the first matrices."""
    upper, lower = load_matrices(rows), load_matrices(rows + 16 * _LINE_BYTES)
    for c in range(0, COLUMNS_PER_THREAD, 4):
        b = load_matrices(others + 4 * c * _LINE_BYTES)
        multiply_fragments(upper, b[0], b[1], scores, 0, c)
        multiply_fragments(lower, b[0], b[1], scores, 2, c)
        multiply_fragments(upper, b[2], b[3], scores, 0, c + 2)
        multiply_fragments(lower, b[2], b[3], scores, 2, c + 2)


@device_function
def _get_thread_offsets() -> tuple[int, int, int, int]:
    """Return this thread's byte offsets in a stage, for its copies and for its loads of rows and of others,
    and the index of the first other point that it copies.

    The others are permuted so that the columns which `mma` assigns to one thread are consecutive points.
    """
    thread = read_thread_index()
    warp, lane, quad = thread >> 5, thread & 31, (thread >> 2) & 7
    return (
        _get_shared_offset(LANES * warp + quad, lane & 3),
        _get_shared_offset(LANES * warp + (lane & 15), lane >> 4),
        _get_shared_offset(MMA_TILE_SIZE + (lane & 7) + 8 * (lane >> 4), (lane >> 3) & 1),
        _to_int32((quad >> 1) * COLUMNS_PER_THREAD + 8 * warp + (quad & 1)),
    )


@device_function
def get_fragment_address(packed: Float16Rows, i: Number) -> int:
    """Return the global address of this thread's 16 bytes in the first chunk of point `i`."""
    return get_global_address(packed.words) + 4 * i * packed.words.shape[1] + 16 * get_quad_lane()


@cache
def make_mma_scan(visit: Callable[..., None]) -> Callable[..., None]:
    @device_function
    def scan_tiles(
        shared: Array, rows: Array, others: Float16Rows, first: int, tiles: int, scores: Array, state: Any
    ) -> None:
        """For each bit b of `tiles`, call ``visit(scores, j, *state)``, with tile ``first + b`` in `scores`.

        `rows` holds the addresses of this thread's rows, and `j` is its first other. The whole block calls.
        """
        (target, row_offset, other_offset, other), base = (
            _get_thread_offsets(),
            _to_int32(get_shared_address(shared)),
        )
        source = get_fragment_address(others, first * MMA_TILE_SIZE + other)
        pitch = _to_int32(4 * others.words.shape[1])
        remaining_tiles, current_stage, free_stage = (
            _to_int32(tiles),
            base,
            _to_int32(base + 2 * _STAGE_BYTES),
        )
        cuda.syncthreads()
        pending_tiles, offset = _fetch_chunk(base, target, rows, source, pitch, remaining_tiles, _to_int32(0))
        pending_tiles, offset = _fetch_chunk(
            _to_int32(base + _STAGE_BYTES), target, rows, source, pitch, pending_tiles, offset
        )
        while remaining_tiles != 0:
            j = _to_int32(
                (first + get_first_tile(remaining_tiles)) * MMA_TILE_SIZE
                + get_quad_lane() * COLUMNS_PER_THREAD
            )
            finished_bytes = _to_int32(0)
            _load_biases(get_global_address(others.biases) + 4 * j, scores)
            while finished_bytes != pitch:
                wait_for_previous_copies()
                cuda.syncthreads()  # all copies have completed, and no thread still reads `free_stage`
                pending_tiles, offset = _fetch_chunk(
                    free_stage, target, rows, source, pitch, pending_tiles, offset
                )
                _add_products(current_stage + row_offset, current_stage + other_offset, scores)
                _add_products(current_stage + (row_offset ^ 32), current_stage + (other_offset ^ 32), scores)
                current_stage, free_stage = (
                    _to_int32(3 * (base + _STAGE_BYTES) - current_stage - free_stage),
                    current_stage,
                )
                finished_bytes = _to_int32(finished_bytes + _LINE_BYTES)
            visit(scores, j, *state)
            remaining_tiles = _to_int32(remaining_tiles & (remaining_tiles - 1))

    return scan_tiles


@device_function
def count_tiles(packed: Float16Rows) -> int:
    return packed.words.shape[0] // MMA_TILE_SIZE


@device_function
def make_tile_mask(first: int, stop: int) -> int:
    """The set of up to LANES tiles from `first` that lie before `stop`."""
    return ALL_LANES >> max(first + LANES - stop, 0)


@device_function
def get_max_similarity(scores: Array, r: int) -> float:
    maximum = scores[r, 0]
    for c in range(1, COLUMNS_PER_THREAD):
        maximum = max(maximum, scores[r, c])
    return maximum


@device_function
def get_threshold_mask(scores: Array, r: int, threshold: float) -> int:
    """Return the mask of this thread's others that score at least `threshold` against its row `r`."""
    mask = 0
    for c in range(COLUMNS_PER_THREAD):
        mask |= select(scores[r, c] >= threshold, 1 << c, 0)
    return mask
