"""The saved format of the hierarchical estimators, which share a linkage matrix."""

import numpy as np

from gpuclust._serialization.schema import ESTIMATOR_FIELDS, Field, FieldValues, Schema, check_field


def _unpack_fields(values: FieldValues) -> FieldValues:
    matrix, n_rows = values["linkage_matrix"], len(values["labels_"])
    check_field(values["n_leaves_"] == n_rows, "n_leaves_")
    if matrix is None:
        return {"_tree": None}
    check_field(matrix.shape == (n_rows - 1, 4), "linkage_matrix")
    check_field(
        ((matrix[:, :2] >= 0) & (matrix[:, :2] < np.arange(n_rows, 2 * n_rows - 1)[:, None])).all(),
        "the tree",
    )
    children = matrix[:, :2].astype(np.int64)
    check_field(np.bincount(children.ravel()).max(initial=1) == 1, "the tree")
    return {"_tree": (matrix, children, matrix[:, 2].copy())}


LINKAGE_SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | {
        "labels_": Field("int64", "n"),
        "n_clusters_": Field(int),
        "n_leaves_": Field(int),
        "linkage_matrix": Field("float64", "mw", optional=True),
    },
    lambda model: {"linkage_matrix": getattr(model, "linkage_matrix_", None)},
    _unpack_fields,
)
