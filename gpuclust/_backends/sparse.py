"""Compressed sparse rows on the host or on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse


def get_array_module(array: Any) -> ModuleType:
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


@dataclass(eq=False)
class CsrMatrix:
    """A float32 or float64 matrix that can take the place of the dense `Rows.values`.

    Indexing gives dense rows, because centers are dense. `take` gives sparse ones.
    """

    data: Any
    columns: Any  # int32, ascending and distinct within each row
    starts: Any  # int64: the offset of each row, and the end of the last
    shape: tuple[int, int]
    squares: Any = None  # the rows' squared norms, once a compiled backend has computed them

    ndim = 2

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def xp(self) -> ModuleType:
        return get_array_module(self.data)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def itemsize(self) -> int:
        return self.data.itemsize

    @property
    def size(self) -> int:
        """The steps of one pass over the matrix: one for each stored value and each row."""
        return len(self.data) + len(self)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.columns.nbytes + self.starts.nbytes

    @classmethod
    def from_dense(cls, values: Any) -> "CsrMatrix":
        xp, (n_rows, n_features) = get_array_module(values), values.shape
        flat = values.reshape(-1)
        positions = xp.flatnonzero(flat.view(f"i{flat.itemsize}") != 0)  # CuPy takes a subnormal float for 0
        starts = xp.searchsorted(positions, xp.arange(n_rows + 1) * n_features)
        return cls(flat[positions], (positions % n_features).astype(np.int32), starts, values.shape)

    def get_stored_column(self) -> Any:
        """Return the stored values as one dense column, or a single 0 if there is none."""
        return self.data[:, None] if len(self.data) else self.xp.zeros((1, 1), self.dtype)

    def map_arrays(self, transfer: Callable[[Any], Any]) -> "CsrMatrix":
        return CsrMatrix(transfer(self.data), transfer(self.columns), transfer(self.starts), self.shape)

    def get_entry_rows(self) -> Any:
        """Return the row index of each stored value."""
        return _repeat_by_row(self.xp.arange(len(self)), self.starts, len(self.data))

    def take(self, index: Any) -> "CsrMatrix":
        """Return the rows at a slice or an integer array."""
        xp = self.xp
        index = xp.arange(*index.indices(len(self))) if isinstance(index, slice) else xp.asarray(index)
        firsts, starts = self.starts[index], xp.zeros(len(index) + 1, np.int64)
        starts[1:] = xp.cumsum(self.starts[index + 1] - firsts)
        entry_count = int(starts[-1])
        entries = _repeat_by_row(firsts - starts[:-1], starts, entry_count)
        entries += xp.arange(entry_count)
        return CsrMatrix(
            self.data.take(entries), self.columns.take(entries), starts, (len(index), self.shape[1])
        )

    def to_dense(self) -> Any:
        dense = self.xp.zeros(self.shape, self.dtype)
        dense[self.get_entry_rows(), self.columns] = self.data
        return dense

    def __getitem__(self, key: Any) -> Any:
        """Return dense rows. `key` is an integer, a slice or an integer array, then any other axes' keys."""
        index, *other_keys = key if isinstance(key, tuple) else (key,)
        if isinstance(index, int | np.integer):
            return self.take(slice(index, index + 1)).to_dense()[(0, *other_keys)]
        return self.take(index).to_dense()[(slice(None), *other_keys)]

    def to_library_matrix(self) -> Any:
        """Return SciPy's or CuPy's sparse matrix of the same values."""
        starts = self.starts.astype(np.int32) if len(self.data) < 2**31 else self.starts
        if self.xp is np:
            return scipy.sparse.csr_array((self.data, self.columns, starts), self.shape)
        import cupyx.scipy.sparse

        return cupyx.scipy.sparse.csr_matrix((self.data, self.columns, starts), self.shape)

    @cached_property
    def inverted_index(self) -> "CsrMatrix":
        """The transpose, which lists the rows that store each column."""
        xp, shape = self.xp, (self.shape[1], len(self))
        if xp is np:  # a counting sort
            by_column = self.to_library_matrix().tocsc()
            rows = by_column.indices.astype(np.int32, copy=False)
            return CsrMatrix(by_column.data, rows, by_column.indptr.astype(np.int64), shape)
        order = xp.argsort(self.columns, kind="stable")
        starts = xp.searchsorted(self.columns[order], xp.arange(shape[0] + 1))
        return CsrMatrix(self.data[order], self.get_entry_rows()[order].astype(np.int32), starts, shape)


def _repeat_by_row(values: Any, starts: Any, entry_count: int) -> Any:
    if (xp := get_array_module(starts)) is np:
        return np.repeat(values, np.diff(starts))
    return values[xp.searchsorted(starts, xp.arange(entry_count), side="right") - 1]
