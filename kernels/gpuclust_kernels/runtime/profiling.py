"""Names the phases of an algorithm for NVIDIA's profilers."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def mark_phase(name: str) -> Iterator[None]:
    """Wrap the `with` block in an NVTX range, if this process has imported CuPy."""
    if (cupy := sys.modules.get("cupy")) is None:
        yield
        return
    cupy.cuda.nvtx.RangePush(f"gpuclust: {name}")
    try:
        yield
    finally:
        cupy.cuda.nvtx.RangePop()
