"""One interface over the two tensor tiles, so that each reduction is written once.

A kernel takes its dynamic shared memory as ``cuda.shared.array(0, np.int32, alignment=128)``, runs
`Tile.thread_count` threads for as many rows, and calls the scan from a single call site.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpuclust_kernels.distances import cuda_mma_hopper, cuda_mma_scan
from gpuclust_kernels.distances.cuda_mma_hopper import Pipeline
from gpuclust_kernels.distances.cuda_mma_packing import CHUNK_COLUMNS
from gpuclust_kernels.runtime.cuda.compiler import kernel_options
from gpuclust_kernels.runtime.cuda.hopper_ptx import SLAB_BYTES
from gpuclust_kernels.runtime.cuda.launcher import get_grid_stride_blocks, get_multiprocessor_count

_MAX_RESIDENT_SLABS = 8  # 256 columns; wider rows leave too little shared memory for the others
_OTHER_SLABS = 6  # with those, two warpgroups fill a multiprocessor's shared memory


class Tile(NamedTuple):
    """The `mma.sync` tile, or with a `pipeline`, the `wgmma` tile, which reads `Float16Rows.tiles` of the
    others."""

    pipeline: Pipeline | None = None
    blocks_per_multiprocessor: int = 2

    @property
    def thread_count(self) -> int:
        return cuda_mma_scan.SCAN_THREADS * (self.pipeline.warpgroup_count if self.pipeline else 1)

    def make_scan(self, visit: Callable[..., None]) -> Callable[..., None]:
        """See `cuda_mma_scan.make_mma_scan`."""
        return (
            cuda_mma_hopper.make_scan(self.pipeline, visit)
            if self.pipeline
            else cuda_mma_scan.make_mma_scan(visit)
        )

    def configure_kernel(self, kernel: Callable[..., None]) -> Any:
        """A decorator that gives `kernel` the tile's shared memory, launch bounds and target."""
        return kernel_options(
            shared_bytes=self.pipeline.shared_bytes if self.pipeline else 4 * cuda_mma_scan.SHARED_WORDS,
            max_threads=self.thread_count,
            min_blocks=self.blocks_per_multiprocessor,
            needs_hopper=self.pipeline is not None,
        )(kernel)

    def count_blocks(self, row_count: int) -> int:
        """The grid of a kernel whose blocks stride over `row_count` rows."""
        blocks = get_grid_stride_blocks(row_count, self.thread_count)
        if self.pipeline is None:
            return blocks
        return min(blocks, self.blocks_per_multiprocessor * get_multiprocessor_count())


MMA_TILE = Tile()


def choose_hopper_tile(width: int, static_bytes: int = 0, max_warpgroups: int = 1) -> Tile:
    """For packed rows of `width` columns, in a kernel with `static_bytes` of shared memory of its own.

    Streaming both operands is bound by the level 2 cache, so there up to two warpgroups share the others.
    """
    row_slabs = -(-width // CHUNK_COLUMNS)
    slab_count = 1 if row_slabs % 2 else 2
    resident_slabs = _MAX_RESIDENT_SLABS - -(-static_bytes // SLAB_BYTES)
    streams_rows = row_slabs > resident_slabs
    warpgroup_count = max_warpgroups if streams_rows else 1
    other_slabs = _OTHER_SLABS * warpgroup_count
    pipeline = Pipeline(
        warpgroup_count, slab_count, resident_slabs // slab_count, other_slabs // slab_count, streams_rows
    )
    return Tile(pipeline, 2 // warpgroup_count)
