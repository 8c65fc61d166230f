"""Saves a field of rows that may be sparse. The field itself then keeps its row count and no columns."""

from typing import Any

import numpy as np
import scipy.sparse

from gpuclust._backends.sparse import CsrMatrix
from gpuclust._serialization.schema import FLOAT_DTYPES, Field, FieldValues, check_field
from gpuclust._utils.sparse import is_sparse

SPARSE_FIELDS = {
    "sparse_values": Field(FLOAT_DTYPES, "v", optional=True),
    "sparse_columns": Field("int32", "v", optional=True),
    "sparse_starts": Field("int64", "s", optional=True),
}


def pack_rows(name: str, rows: Any) -> FieldValues:
    rows = rows.to_library_matrix() if isinstance(rows, CsrMatrix) else rows
    if not is_sparse(rows):
        return {name: rows}
    arrays = rows.data, rows.indices.astype(np.int32), rows.indptr.astype(np.int64)
    return {name: np.empty((rows.shape[0], 0), rows.dtype), **dict(zip(SPARSE_FIELDS, arrays, strict=True))}


def unpack_rows(name: str, values: FieldValues) -> Any:
    arrays = tuple(values.get(field) for field in SPARSE_FIELDS)
    if all(array is None for array in arrays):
        return values[name]
    check_field(all(array is not None for array in arrays), "the list of fields")
    rows = scipy.sparse.csr_array(arrays, (len(values[name]), values["n_features_in_"]))
    rows.check_format(full_check=True)
    return rows
