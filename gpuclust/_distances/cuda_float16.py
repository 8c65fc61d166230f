"""Decides whether the tensor tile can serve a `DistanceFilter`, and packs its points in float16."""

import math

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._distances.cuda_mma_tiles import get_tiles
from gpuclust._distances.filter import ORIGIN_STRIDE, DistanceFilter
from gpuclust_kernels.distances import cuda_mma_self_test
from gpuclust_kernels.distances.cuda_mma_bounds import MAX_MMA_FEATURES, make_error_model
from gpuclust_kernels.distances.cuda_mma_packing import (
    MMA_TILE_SIZE,
    Float16Rows,
    allocate_packed,
    get_packed_shape,
    pack_rows,
)

MIN_MMA_COMPUTE_CAPABILITY = 80  # the first with `cp.async` and with `mma` of 16 x 8 x 16
MAX_FLOAT16_EXPONENT = 15  # float16 ends just below 2**16
ROW_METADATA_BYTES = 8  # a packed point's bias and rounding error


def can_use_tensor_cores(distance_filter: DistanceFilter, row_bytes: int) -> bool:
    """Whether the GPU has a tensor tile, and memory for the packed rows plus `row_bytes` for each."""
    backend, (row_count, width) = distance_filter.backend, distance_filter.X.values.shape
    if not (
        distance_filter.metric_ops.is_euclidean
        and distance_filter.dtype == np.float32
        and width <= MAX_MMA_FEATURES
    ):
        return False
    rows, words = get_packed_shape(row_count, width)
    required_bytes = rows * (4 * words + ROW_METADATA_BYTES + row_bytes)
    return (
        int(backend.xp.cuda.Device().compute_capability) >= MIN_MMA_COMPUTE_CAPABILITY
        and required_bytes <= backend.get_free_bytes()
    )


class Float16Packer:
    """Maps both operands of a filter to float16: centered on its origin, and scaled to float16's range."""

    def __init__(self, distance_filter: DistanceFilter) -> None:
        xp, width = distance_filter.backend.xp, distance_filter.X.values.shape[1]
        is_centered = distance_filter.is_rounded  # by preprocessing
        self.origin = (
            xp.zeros(width, np.float32) if is_centered else distance_filter.origin.astype(np.float32)
        )
        self.scale = math.ldexp(1, MAX_FLOAT16_EXPONENT - math.frexp(2 * distance_filter.max_abs)[1])
        self._identity_order = xp.empty(0, np.int32)
        self.error_model = make_error_model(width, self.scale)

    def pack(self, points: Array, order: Array | None = None, with_tiles: bool = False) -> Float16Rows:
        """`with_tiles` adds the image that the Hopper tile needs of its others."""
        self.pack_into(points, order, out := allocate_packed(len(points), points.shape[1], with_tiles))
        return out

    def pack_into(self, points: Array, order: Array | None, out: Float16Rows) -> None:
        pack_rows(points, self._identity_order if order is None else order, self.origin, self.scale, out)


def measure_error_bound_usage(distance_filter: DistanceFilter) -> float:
    """Return the largest error among the first MMA_TILE_SIZE rows' distances, as a fraction of its bound.

    The bounds hold on every tile of this GPU if the result is at most 1.
    """
    packer, points = Float16Packer(distance_filter), distance_filter.preprocess_rows(distance_filter.X)[0]
    packed = packer.pack(points, with_tiles=True)
    tiles = get_tiles(distance_filter.backend.xp, points.shape[1])
    bounds = distance_filter.backend.xp.stack(
        [cuda_mma_self_test.bound_first_tile(tile, packer.error_model, packed) for tile in tiles], 1
    )
    rows = distance_filter.backend.to_host(points[:MMA_TILE_SIZE]).astype(np.float64)
    lower, upper = distance_filter.backend.to_host(bounds)[..., : len(rows), : len(rows)].astype(np.float64)
    exact = np.array([np.linalg.norm(rows - row, axis=1) for row in rows])
    middle = np.where(lower > 0, (lower + upper) / 2, 0)
    return float((abs(exact - middle) / (upper - middle)).max())


def make_worst_case_rows(width: int) -> np.ndarray:
    """Return rows that are exact in float16, and that maximize the truncation error of the accumulation.

    Opposite rows reach a total just above 2**22, and then add tiny products. The rows that are sampled for
    the origin are zero, so that centering leaves the others unchanged.
    """
    X = np.full((MMA_TILE_SIZE, width), 1 / 16, np.float32)
    X[:, 0] = 1673
    X[1::2], X[::ORIGIN_STRIDE] = -X[1], 0
    return X
