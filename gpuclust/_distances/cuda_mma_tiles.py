"""Chooses between the two tensor tiles, and checks the Hopper one before its first use on a device."""

import warnings
from functools import cache
from types import ModuleType

import numpy as np

from gpuclust_kernels.distances import cuda_mma_self_test
from gpuclust_kernels.distances.cuda_mma_packing import MMA_TILE_SIZE, allocate_packed, pack_rows
from gpuclust_kernels.distances.cuda_mma_tiles import MMA_TILE, Tile, choose_hopper_tile

HOPPER_CAPABILITY = "90"  # no other architecture has `wgmma`
SELF_TEST_WIDTH = 512  # long enough for both rings of shared memory to wrap around


def get_tiles(cupy: ModuleType, width: int, static_bytes: int = 0, max_warpgroups: int = 1) -> list[Tile]:
    """The tiles that the current device can run on rows of `width` columns, fastest last."""
    is_hopper = cupy.cuda.Device().compute_capability == HOPPER_CAPABILITY
    return [MMA_TILE, choose_hopper_tile(width, static_bytes, max_warpgroups)] if is_hopper else [MMA_TILE]


@cache
def _check_hopper_tile(cupy: ModuleType, device: int, warpgroup_count: int) -> bool:
    """Small integers make every sum exact, so both tiles must give the same scores."""
    points = np.random.default_rng(0).integers(-8, 9, (MMA_TILE_SIZE, SELF_TEST_WIDTH)).astype(np.float32)
    packed = allocate_packed(MMA_TILE_SIZE, SELF_TEST_WIDTH, with_tiles=True)
    pack_rows(
        cupy.asarray(points), cupy.empty(0, np.int32), cupy.zeros(SELF_TEST_WIDTH, np.float32), 1.0, packed
    )
    expected, actual = (
        cuda_mma_self_test.score_first_tile(tile, packed).get()
        for tile in get_tiles(cupy, SELF_TEST_WIDTH, 0, warpgroup_count)
    )
    if not (is_equal := np.array_equal(actual, expected)):
        message = f"The wgmma tile failed its self-test on GPU {device}, so the slower mma.sync tile is used."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return is_equal


def choose_tile(cupy: ModuleType, width: int, static_bytes: int = 0, max_warpgroups: int = 1) -> Tile:
    """The fastest tile for packed rows of `width` columns on the current device.

    `max_warpgroups` is 2 for a kernel that takes its number of rows from `Tile.thread_count`.
    """
    tile, device = get_tiles(cupy, width, static_bytes, max_warpgroups)[-1], cupy.cuda.runtime.getDevice()
    return (
        tile
        if tile.pipeline and _check_hopper_tile(cupy, device, tile.pipeline.warpgroup_count)
        else MMA_TILE
    )
