"""A table of numeric and categorical columns, and the mean of each column in each cluster."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpuclust._backends.data import Array

BLOCK_SIZE = 2**16  # values, so that a float64 block and its temporaries stay in cache
_ORIGIN_SAMPLE_SIZE = 101


class Features(NamedTuple):
    values: Array  # (n, d). NaN is a missing value. A categorical column holds indices into its categories
    names: list[str]
    categories: dict[int, list[Any]]  # by column index
    date_indices: frozenset[int] = frozenset()  # the columns that hold seconds since 1970

    def get_numeric_indices(self) -> list[int]:
        return [index for index in range(len(self.names)) if index not in self.categories]

    def decode(self, rows: Array) -> Array:
        """Replace the codes in `rows` by their categories. With any, the result is an object array."""
        if not self.categories:
            return rows
        decoded = rows.astype(object)
        for index, categories in self.categories.items():
            codes = np.nan_to_num(rows[:, index], nan=len(categories)).astype(np.intp)
            decoded[:, index] = np.array([*categories, np.nan], object)[codes]
        return decoded


class ColumnMoments(NamedTuple):
    """Weighted moments, without missing values and noise. A mean of no values is NaN."""

    means: np.ndarray  # (k, d)
    overall_means: np.ndarray  # (d,)
    overall_stds: np.ndarray  # (d,)


def _make_indicator_matrix(labels: np.ndarray, weights: np.ndarray, cluster_count: int) -> sparse.csc_array:
    """Return (k, n): the weight of each row in its cluster. Noise, a negative label, has weight 0."""
    entries = np.where(labels >= 0, weights, 0), np.maximum(labels, 0), np.arange(len(labels) + 1)
    return sparse.csc_array(entries, (cluster_count, len(labels)))


def _choose_origin(values: np.ndarray) -> np.ndarray:
    """A central value of each column, so that sums of squares do not cancel far from zero."""
    sample = np.sort(values[:: -(-len(values) // _ORIGIN_SAMPLE_SIZE)], axis=0)  # NaN sorts last
    medians = sample[(~np.isnan(sample)).sum(axis=0) // 2, np.arange(sample.shape[1])]
    return np.nan_to_num(medians).astype(np.float64)


def _compute_sparse_moments(values: Any, indicators: sparse.csc_array) -> ColumnMoments:
    """The variance adds the deviations of the stored values to those of the zeros, so it does not cancel."""
    sums, totals, weights = (indicators.tocsr() @ values).toarray(), indicators.sum(axis=1), indicators.data
    entry_weights, total = np.repeat(weights, np.diff(values.indptr)), totals.sum()
    with np.errstate(invalid="ignore"):
        means = sums.sum(axis=0) / total
        squares = entry_weights * (values.data - means[values.indices]) ** 2
        zero_weights = np.maximum(total - np.bincount(values.indices, entry_weights, len(means)), 0)
        variances = (np.bincount(values.indices, squares, len(means)) + zero_weights * means**2) / total
        return ColumnMoments(sums / totals[:, None], means, np.sqrt(variances))


def compute_column_moments(
    values: np.ndarray, labels: np.ndarray, cluster_count: int, weights: np.ndarray | None = None
) -> ColumnMoments:
    """`labels` are below `cluster_count`. NumPy does the work, so a small table compiles no kernel."""
    weights = np.ones(values.shape[0]) if weights is None else weights
    if sparse.issparse(values):
        return _compute_sparse_moments(values, _make_indicator_matrix(labels, weights, cluster_count))
    origin, column_count = _choose_origin(values), values.shape[1]
    sums, totals = np.zeros((2, cluster_count, column_count))
    squares = np.zeros(column_count)
    block_rows = max(BLOCK_SIZE // max(column_count, 1), cluster_count, 1)
    for start in range(0, len(values), block_rows):
        block = slice(start, start + block_rows)
        indicators = _make_indicator_matrix(labels[block], weights[block], cluster_count)
        diffs = np.subtract(values[block], origin, order="C")
        if np.isnan(block_sums := indicators @ diffs).any():  # a weight of 0 propagates NaN too
            diffs[missing_mask := np.isnan(diffs)] = 0
            totals += indicators @ ~missing_mask
            block_sums = indicators @ diffs
        else:
            totals += np.bincount(indicators.indices, indicators.data, cluster_count)[:, None]
        sums += block_sums
        squares += indicators.data @ np.square(diffs, out=diffs)
    with np.errstate(invalid="ignore"):
        offsets = sums.sum(axis=0) / totals.sum(axis=0)
        variances = squares / totals.sum(axis=0) - offsets**2
        return ColumnMoments(origin + sums / totals, origin + offsets, np.sqrt(np.maximum(variances, 0)))


def compute_category_moments(
    codes: np.ndarray, category_count: int, labels: np.ndarray, cluster_count: int, weights: np.ndarray | None
) -> ColumnMoments:
    """The moments of the one-hot encoding of `codes`. Its means are the categories' frequencies."""
    mask = (labels >= 0) & ~np.isnan(codes)
    cells = labels[mask].astype(np.int64) * category_count + codes[mask].astype(np.int64)
    counts = np.bincount(cells, None if weights is None else weights[mask], cluster_count * category_count)
    totals = counts.reshape(cluster_count, category_count)
    with np.errstate(invalid="ignore"):
        overall = totals.sum(axis=0) / totals.sum()
        stds = np.sqrt(np.maximum(overall * (1 - overall), 0))
        return ColumnMoments(totals / totals.sum(axis=1, keepdims=True), overall, stds)


def compute_spherical_means(
    radians: np.ndarray, labels: np.ndarray, cluster_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """The latitude and longitude of each cluster's mean unit vector, correct across longitude 180."""
    latitudes, longitudes = radians.astype(np.float64, copy=False).T
    cosines = np.cos(latitudes)
    vectors = np.column_stack([cosines * np.cos(longitudes), cosines * np.sin(longitudes), np.sin(latitudes)])
    x, y, z = compute_column_moments(vectors, labels, cluster_count, weights).means.T
    return np.column_stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
