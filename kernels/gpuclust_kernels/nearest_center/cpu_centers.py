"""Packs centers for the tile to broadcast, into arrays that every pass refills."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.distances.bounds import ErrorBound
from gpuclust_kernels.distances.cpu_panels import (
    ERROR,
    SQUARE,
    STEP,
    SUM,
    PackBuffers,
    PanelFormat,
    RowSource,
    count_rows,
    make_packer,
)
from gpuclust_kernels.distances.cpu_quantized import INT8_OFFSET
from gpuclust_kernels.distances.cpu_tile import TILE_ROWS
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, load_vector, set_item, store_partial
from gpuclust_kernels.runtime.primitives import Array

_SIGNED_BYTES = np.int32(-0x7F7F7F80)  # XOR with this removes INT8_OFFSET from each of four bytes


class CenterTileArrays(NamedTuple):
    """Centers in position order, padded to whole tiles with centers at infinity."""

    words: Array  # (n_tiles, n_words, TILE_ROWS)
    squares: Array  # this and the following fields: per position, for quantized centers only
    factors: Array  # -2 * step
    offsets: Array  # what the panels' INT8_OFFSET adds to a dot product
    errors: Array


def allocate_tiles(layout: PanelFormat, n_centers: int, n_features: int) -> CenterTileArrays:
    n_tiles = -(-n_centers // TILE_ROWS)
    squares, factors, errors = np.zeros((3, n_tiles * TILE_ROWS), np.float32)
    words: Array = np.empty((n_tiles, layout.count_words(n_features), TILE_ROWS), layout.word_dtype)
    squares.fill(np.inf)
    words.fill(0 if layout.bits else np.inf)
    return CenterTileArrays(words, squares, factors, np.zeros(n_tiles * TILE_ROWS, np.int32), errors)


@cache
def _make_fill_kernel(layout: PanelFormat) -> Callable[..., None]:
    pack = make_packer(layout)
    lanes = layout.lanes
    is_quantized = layout.bits != 0
    has_offset = layout.bits == 8
    run_length = min(lanes, TILE_ROWS)

    def fill_range(
        start: int,
        stop: int,
        source: RowSource,
        error_bound: ErrorBound,
        tiles: CenterTileArrays,
        buffers: PackBuffers,
    ) -> None:
        """Pack the centers at positions `start` to `stop` of `source` into `tiles`."""
        words, stats, n_dims = buffers.panel.words, buffers.panel.stats, tiles.words.shape[1]
        for first in range(start, stop, lanes):
            pack(source, first, error_bound, buffers, buffers.panel, 0)
            for position in range(first, min(first + lanes, stop), run_length):
                offset = position // TILE_ROWS * n_dims * TILE_ROWS + position % TILE_ROWS
                for column in range(n_dims):
                    values = load_vector(words, column * lanes + position - first, run_length)
                    target = offset + column * TILE_ROWS
                    store_partial(
                        tiles.words, target, stop - position, values ^ _SIGNED_BYTES if has_offset else values
                    )
            if is_quantized:
                for position in range(first, min(first + lanes, stop)):
                    lane = position - first
                    set_item(tiles.squares, position, get_item(stats, SQUARE * lanes + lane))
                    set_item(tiles.factors, position, -2 * get_item(stats, STEP * lanes + lane))
                    set_item(
                        tiles.offsets, position, np.int32(get_item(stats, SUM * lanes + lane)) * INT8_OFFSET
                    )
                    set_item(tiles.errors, position, get_item(stats, ERROR * lanes + lane))

    return kernel(fill_range)


def fill_tiles(
    layout: PanelFormat,
    source: RowSource,
    error_bound: ErrorBound,
    tiles: CenterTileArrays,
    pool: threads.WorkspacePool,
) -> None:
    """Pack all centers of `source` into `tiles`. `pool` supplies each thread's `PackBuffers`."""
    row_ns, multiple = 1 + source.values.shape[1] / 3, max(layout.lanes, TILE_ROWS)
    args = _make_fill_kernel(layout), count_rows(source), row_ns, source, error_bound, tiles
    threads.run_parallel(*args, scratch=pool.acquire(), multiple=multiple)
