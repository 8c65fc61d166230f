"""Converts DIANA's splits to labels or to a linkage matrix.

DIANA is chapter 6 of Kaufman and Rousseeuw, "Finding Groups in Data" (1990).
"""

import numpy as np

from gpuclust._cluster.diana.protocol import Splits
from gpuclust._cluster.hierarchy.dendrogram import build_linkage_matrix, relabel_by_first_row

SPLIT_RULES = ("average", "nearest")


def splits_to_labels(splits: Splits) -> np.ndarray:
    n_rows = len(splits.rows)
    groups = np.empty(n_rows, np.int64)
    groups[splits.rows] = np.bincount(splits.cuts, minlength=n_rows).cumsum()
    return relabel_by_first_row(groups)


def splits_to_linkage(splits: Splits) -> np.ndarray:
    """Return the linkage matrix of a full set of splits. The last split is the first merge."""
    rows, starts, cuts, stops, diameters = splits
    n_rows = len(rows)
    # The split that created a cluster is the later of the splits at its two boundaries.
    merge_indices = np.full(n_rows + 1, n_rows)
    merge_indices[cuts] = merges = np.arange(n_rows - 1)[::-1]
    children = np.column_stack([rows[cuts - 1], rows[cuts]])[::-1].copy()
    before, after = merge_indices[starts[1:]], merge_indices[stops[1:]]
    children[np.minimum(before, after), (before < after).astype(np.intp)] = n_rows + merges[1:]
    return build_linkage_matrix(children, diameters[::-1], (stops - starts)[::-1])
