"""The data types in which a backend holds its input."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from gpuclust._backends.sparse import CsrMatrix

# A C-ordered array of a backend's own module. CuPy ships no type stubs and implements NumPy's array
# interface, so NumPy's stubs check host code for both.
Array = np.ndarray[Any, np.dtype[Any]]


class Metric(NamedTuple):
    """A metric under its canonical name."""

    name: str
    p: float = 2.0

    @property
    def is_angular(self) -> bool:
        return self.name in ("cosine", "correlation")

    @property
    def is_zero_transitive(self) -> bool:
        """Whether two rows at distance 0 have the same distance to every other row."""
        return self.name not in ("gower", "precomputed")


EUCLIDEAN = Metric("euclidean")


@dataclass
class Rows:
    """A float32 or float64 matrix on a backend, with the range of its magnitudes."""

    values: Array  # or a `CsrMatrix`, if `is_sparse`
    min_abs: float  # among the nonzero values; equal to `max_abs` if there is none
    max_abs: float  # NaN if any value is
    means: Array | None = None  # of each row, for correlation
    squares: Array | None = None  # the squared norm of each centered row, for cosine and correlation
    zero_mask: Array | None = None  # for cosine, if any row is zero. Its entry in `squares` is 1
    embedded: "Rows | None" = None  # caches the result of `embed_zero_rows`

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.values, CsrMatrix)

    @property
    def sparse_values(self) -> CsrMatrix:
        """`values`, if `is_sparse`."""
        assert isinstance(self.values, CsrMatrix)
        return self.values

    def mark_zero_rows(self, metric: Metric) -> Self:
        """Set `zero_mask`. A nonzero row whose square underflows is left for validation to reject."""
        values, squares = self.values, self.squares
        if metric.name == "cosine" and squares is not None and (zero_mask := squares == 0).any():
            if isinstance(values, CsrMatrix):
                zero_mask[values.get_entry_rows()[values.data != 0]] = False
            else:
                zero_mask[zero_mask.copy()] = ~(values[zero_mask] != 0).any(axis=1)
            self.zero_mask, self.squares = zero_mask, squares + zero_mask
        return self


@dataclass
class PrecomputedDistances:
    """Precomputed distances from some rows to others, as a dense matrix or in compressed sparse rows.

    A hierarchy may also get a condensed matrix, with `starts` shifted so that in both of its forms the
    distance of rows ``i < j`` is ``values[starts[i] + j]``.
    """

    values: Array  # flat
    starts: Array  # int64: of each row's values, and the end of the last
    columns: Array  # of each value; empty if the matrix is dense

    def __len__(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def from_dense(cls, xp: ModuleType, matrix: Array) -> Self:
        starts = xp.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1]
        return cls(matrix.reshape(-1), starts, xp.empty(0, np.int32))

    @property
    def is_dense(self) -> bool:
        return len(self.columns) < len(self.values)


class LimbPlan(NamedTuple):
    rounding_constants: np.ndarray  # coarsest first; adding and then subtracting one rounds to its limb
    unit: float  # a power of two within the rows' range; weight times this is summed like a column
