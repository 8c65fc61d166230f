"""The interface of a device: array transfer and memory."""

from types import ModuleType
from typing import Any, Protocol

from gpuclust._backends.data import Array, Metric, Rows


class Backend(Protocol):
    name: str

    @property
    def xp(self) -> ModuleType:
        """NumPy or CuPy."""

    def to_device(self, array: Any) -> Array:
        """Return a host or device `array` in this backend's memory, copying it only if necessary."""

    def to_host(self, array: Array) -> Any:
        """Return one of this backend's arrays as a NumPy array."""

    def cast(self, values: Array, dtype: Any) -> Array:
        """Floats in `dtype`, or `values` itself if it has that dtype.

        CuPy's casts, comparisons, reductions and arithmetic flush float32 subnormals to zero.
        This cast preserves them.
        """

    def get_free_bytes(self) -> int: ...

    def get_chunk_bytes(self, shared_bytes: int) -> int:
        """The size of a chunk of rows, when every chunk is compared with the same `shared_bytes` of rows."""

    def make_rows(self, values: Array, metric: Metric) -> Rows:
        """Compute the magnitude range and row moments of `values`, which need not be finite."""

    def take(self, values: Array, index: Array) -> Array:
        """``values[index]``, for one or two dimensions."""

    def scatter_to_rows(self, order: Array, values: Array, dtype: type) -> Array:
        """Return ``out`` in `dtype`, with ``out[order] = values``."""
