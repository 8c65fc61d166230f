"""Dense zero rows under cosine, which are at distance 0 from each other and 1 from every other row.

Kernels compare unit vectors, so they get one more column: 1 in the zero rows and 0 in the others. A trailing
0 changes no sum, so every other distance keeps its value.
"""

from typing import Any

import numpy as np

from gpuclust._backends.data import Array, Rows
from gpuclust._backends.sparse import get_array_module


def append_indicator(values: Array, zero_mask: Array | None) -> Array:
    embedded = get_array_module(values).empty((len(values), values.shape[1] + 1), values.dtype)
    embedded[:, :-1], embedded[:, -1] = values, 0 if zero_mask is None else zero_mask.astype(values.dtype)
    return embedded


def _embed_rows(rows: Rows) -> Rows:
    if rows.embedded is None:
        values = append_indicator(rows.values, rows.zero_mask)
        min_abs, max_abs = min(rows.min_abs or 1.0, 1.0), float(np.maximum(rows.max_abs, 1.0))
        rows.embedded = Rows(values, min_abs, max_abs, squares=rows.squares)
    return rows.embedded


def has_zero_rows(*operands: object) -> bool:
    return any(isinstance(rows, Rows) and rows.zero_mask is not None for rows in operands)


def embed_zero_rows(X: Any, Y: Any) -> tuple[Any, Any]:
    """Return two dense `Rows` with the extra column if either has a zero row, and anything else unchanged."""
    return (_embed_rows(X), _embed_rows(Y)) if has_zero_rows(X, Y) else (X, Y)
