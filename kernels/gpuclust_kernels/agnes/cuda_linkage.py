"""CUDA primitives of AGNES. A team is a block."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.agnes import teams
from gpuclust_kernels.agnes.cuda_dendrogram import build_linkage_matrix as build_linkage_matrix
from gpuclust_kernels.agnes.search import RowTile
from gpuclust_kernels.agnes.wide_bvh import WideBVH
from gpuclust_kernels.common.cuda_compaction import find_indices as find_indices
from gpuclust_kernels.runtime.cuda.compiler import cuda, device_function, implements
from gpuclust_kernels.runtime.cuda.launcher import launch_kernel
from gpuclust_kernels.runtime.lanes import LANES, load_lanes
from gpuclust_kernels.runtime.primitives import Array

TEAM_WARPS = 8  # 256 threads fit any GPU, even at 255 registers each
SEQUENTIAL_MERGE_STEPS = 20_000  # one thread waits for dozens of dependent loads per merge
BLOCK_SIDE = 4096  # a square block of distances takes about as long as its launches
SCAN_QUERIES_PER_WARP = (
    4  # for each warp: enough to fill a tile, and few enough that late rounds still fill the GPU
)
# See `cpu_linkage`. A GPU streams a matrix at memory speed, while a search without one is latency-bound.
MAX_MATRIX_BYTES = 2**35
MATRIX_ENTRY_STEPS = 1
MAX_ROWS_FOR_DIRECT_MATRIX = 8192
MIN_FEATURES_FOR_DIRECT_MATRIX = 12

implements(teams.get_team_rank)(lambda: np.int64(cuda.threadIdx.x))
implements(teams.get_team_size)(lambda: np.int64(cuda.blockDim.x))


@implements(teams.sync_team)
def _sync_team() -> None:
    cuda.syncthreads()


@cache
def _make_block_kernel(item: Callable[..., None]) -> Callable[..., None]:
    def run_team(args: tuple[Any, ...]) -> None:
        item(np.int64(cuda.blockIdx.x), *args)

    run_team.__qualname__ = f"for_each_team({item.__qualname__})"
    return run_team


def for_each_team(item: Callable[..., None], count: int, item_ns: float, *args: Any) -> None:
    """Queue the portable ``item(i, *args)``, with a block for each i."""
    launch_kernel(_make_block_kernel(item), count, TEAM_WARPS * LANES, args)


@cache
def make_row_tile(accumulate: Callable[..., Any], dtype: type) -> RowTile:
    @device_function
    def score_rows(bvh: WideBVH, starts: Array, offset: int, leaf: int) -> Any:
        """Each coalesced load of a leaf's column serves four rows."""
        rows, p, first, second = bvh.rows, bvh.p, starts[np.uint64(offset)], starts[np.uint64(offset + 1)]
        third, fourth = starts[np.uint64(offset + 2)], starts[np.uint64(offset + 3)]
        a = b = c = d = dtype(0)
        for column in range(bvh.n_dims):
            x = load_lanes(bvh.panels, (leaf * bvh.n_dims + column) * LANES)
            a = accumulate(a, x, rows[np.uint64(first + column)], p)
            b = accumulate(b, x, rows[np.uint64(second + column)], p)
            c = accumulate(c, x, rows[np.uint64(third + column)], p)
            d = accumulate(d, x, rows[np.uint64(fourth + column)], p)
        return a, b, c, d

    return RowTile(score_rows, 4, SCAN_QUERIES_PER_WARP)
