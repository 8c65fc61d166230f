"""Chooses the precision of the CPU's nearest-center search, and packs its centers."""

import numpy as np

from gpuclust._distances.compiled import make_center_rows
from gpuclust._distances.cpu_packing import RowPacker, can_quantize
from gpuclust._distances.filter import DistanceFilter
from gpuclust_kernels.distances import cpu_quantized
from gpuclust_kernels.distances.cpu_panels import (
    allocate_pack_buffers,
)
from gpuclust_kernels.nearest_center.cpu_centers import allocate_tiles, fill_tiles
from gpuclust_kernels.runtime.cpu.threads import WorkspacePool

MIN_FEATURES_FOR_INT16 = 8  # with fewer, scaling the scores costs more than the integer products save
MIN_CENTERS_FOR_INT16 = 24  # quantizing a row costs about as much as scoring 12 centers in float32
MIN_PRODUCTS_FOR_INT16 = 2**21  # per pass; below this, quantizing the centers costs more than it saves
# Per row; amortizes refining the extra candidates of int8.
MIN_CENTERS_FOR_INT8, MIN_PRODUCTS_FOR_INT8 = 256, 2**14


def choose_quantization_bits(distance_filter: DistanceFilter, n_centers: int, repeated: bool) -> int:
    """Return the bits of the fastest integer type that the CPU and the metric allow, or 0 for floats."""
    values, n_features = distance_filter.X.values, distance_filter.X.values.shape[1]
    if not (
        can_quantize(distance_filter)
        and n_features >= MIN_FEATURES_FOR_INT16
        and (repeated or n_centers >= MIN_CENTERS_FOR_INT16)
        and values.size * n_centers >= MIN_PRODUCTS_FOR_INT16
    ):
        return 0
    return (
        8
        if cpu_quantized.HAS_VNNI
        and n_centers >= MIN_CENTERS_FOR_INT8
        and n_centers * n_features >= MIN_PRODUCTS_FOR_INT8
        else 16
    )


class CenterTiles:
    """Reusable tiles for the centers at `order`, in the format of `packer`."""

    def __init__(self, packer: RowPacker, dtype: np.dtype, order: np.ndarray) -> None:
        self._packer, self._order, n_features = packer, order, packer.source.values.shape[1]
        self._layout = layout = packer.get_layout(dtype)
        self.tiles = allocate_tiles(layout, len(order), n_features)
        self._pool = WorkspacePool(lambda: allocate_pack_buffers(layout, n_features))

    def fill(self, centers: np.ndarray) -> None:
        packer = self._packer
        source = packer.make_source(make_center_rows(packer.distance_filter, centers), self._order)
        fill_tiles(self._layout, source, packer.error_bound, self.tiles, self._pool)
