"""Packs lists of rows for the leaf tile."""

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array
from gpuclust_kernels.common.packed_rows import PackedRows, pack_row
from gpuclust_kernels.runtime.lanes import LANES


def pad_to_leaves(n_rows: int) -> int:
    """Return `n_rows` rounded up to a multiple of LANES."""
    return -(-n_rows // LANES) * LANES


def make_packed_rows(backend: CompiledBackend, points: Array, rows: Array) -> PackedRows:
    """Pack ``points[rows]``. `points` are preprocessed, and may have no columns."""
    members, n_dims = backend.xp.empty(pad_to_leaves(len(rows)), np.int32), points.shape[1]
    members[: len(rows)], members[len(rows) :] = rows, rows[-1:]
    packed_rows = PackedRows(members, backend.empty_aligned(len(members) * n_dims, points.dtype))
    if n_dims:
        backend.for_each(pack_row, len(members), 1 + n_dims / 2, points, packed_rows)
    return packed_rows
