"""Describes each cluster: its size, its center, and the columns that distinguish it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_scalar

from gpuclust._backends.data import Metric
from gpuclust._evaluation.features import (
    ColumnMoments,
    Features,
    compute_category_moments,
    compute_column_moments,
    compute_spherical_means,
)
from gpuclust._evaluation.labels import encode_labels
from gpuclust._utils.arrays import (
    as_numeric_array,
    is_on_device,
    is_pandas_frame,
    to_host,
    to_output_array,
    try_convert_frame,
)
from gpuclust._utils.sparse import convert_sparse, is_sparse
from gpuclust._utils.table_columns import read_columns
from gpuclust._utils.validation import MAX_ABS_VALUE, check_weights

MAX_CATEGORIES = 1000  # a column with more is an identifier or free text
MIN_EFFECT = 0.3  # the difference to the other rows, in standard deviations, that distinguishes a cluster
MIN_FREQUENCY_DIFFERENCE = 0.1  # a rare category has a large effect without describing its cluster
MAX_PRINTED_CLUSTERS, MAX_PRINTED_COLUMNS = 20, 12
_MIN_ROWS_FOR_IDENTIFIER = 20
_SECONDS_PER_DAY = 86_400
_COORDINATE_STD = 0.01  # degrees; `format_value` then gives four decimals, or about 10 m


class Variable(NamedTuple):
    """A numeric column, or one category of a categorical column, with its moments over all clusters."""

    column: str
    category: Any  # None for a numeric column
    mean: float  # of a category, its frequency
    std: float
    is_date: bool = False  # whether values are seconds since 1970

    @property
    def name(self) -> str:
        return self.column if self.category is None else f"{self.column} = {self.category}"

    def format_value(self, value: float) -> str:
        """Format a mean of this variable, to a hundredth of its standard deviation or better."""
        if math.isnan(value):
            return "missing"
        if self.category is not None:
            return f"{value:.0%}"
        if self.is_date:
            return str(
                np.datetime64(round(value), "s").astype("M8[D]" if self.std >= _SECONDS_PER_DAY else "M8[s]")
            )
        if not 1e-4 <= self.std < 1e12 or abs(value) >= 1e15:
            return f"{value:z.6g}"
        return f"{value:z,.{max(0, 2 - math.floor(math.log10(self.std)))}f}"


class Difference(NamedTuple):
    """How a cluster differs from all clustered rows in one column."""

    column: str
    category: Any  # None for a numeric column
    value: float  # the cluster's mean, or its frequency of `category`
    overall: float  # the same for all clusters together
    effect: float  # value - overall, in standard deviations


@dataclass(frozen=True, repr=False, eq=False)
class ClusterDescription:
    """The result of `describe_clusters`, which documents the fields."""

    labels: np.ndarray
    sizes: np.ndarray
    noise_count: int
    columns: list[str]
    centers: np.ndarray
    distinguishing: list[list[Difference]]
    variables: list[Variable]
    means: np.ndarray
    effects: np.ndarray

    def get_largest_indices(self, count: int) -> np.ndarray:
        """The indices of the `count` largest clusters, ascending."""
        return np.sort(np.argsort(-self.sizes, kind="stable")[:count])

    def format_lines(self) -> list[tuple[str, str]]:
        """Return a title and a text for each printed line."""
        variables = {(variable.column, variable.category): variable for variable in self.variables}
        lines, row_count = [], self.sizes.sum() + self.noise_count
        for index in self.get_largest_indices(MAX_PRINTED_CLUSTERS):
            size, label = self.sizes[index], self.labels[index]
            text = f"{format_row_count(size)} ({size / row_count:.0%})"
            if differences := self.distinguishing[index]:
                text += ": " + ", ".join(
                    _format_difference(item, variables[item.column, item.category]) for item in differences
                )
            lines.append((f"Cluster {label}", text))
            lines.append((f"Center {label}", self._format_center(self.centers[index], variables)))
        if (omitted_count := len(self.sizes) - MAX_PRINTED_CLUSTERS) > 0:
            lines.append(("Not shown", f"{omitted_count:,} smaller clusters"))
        return lines

    def _format_center(self, center: np.ndarray, variables: dict[tuple[str, Any], Variable]) -> str:
        items = []
        for name, value in zip(self.columns[:MAX_PRINTED_COLUMNS], center, strict=False):
            if (name, None) in variables:
                items.append(f"{name} {variables[name, None].format_value(value)}")
            else:
                items.append(f"{name} {value if value == value else 'missing'}")
        omitted_count = len(self.columns) - MAX_PRINTED_COLUMNS
        return "; ".join(items) + (f"; and {omitted_count:,} more" if omitted_count > 0 else "")

    def __repr__(self) -> str:
        lines = self.format_lines() + [("Noise", format_row_count(self.noise_count))] * bool(self.noise_count)
        width = max(len(title) for title, _ in lines) + 2
        return "\n".join(title.ljust(width) + text for title, text in lines)


def format_row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _format_difference(difference: Difference, variable: Variable) -> str:
    direction = "" if variable.category is not None else "high " if difference.effect > 0 else "low "
    value, overall = map(variable.format_value, (difference.value, difference.overall))
    return f"{direction}{variable.name} ({value} vs {overall} overall)"


def describe_clusters(
    X: Any,
    labels: Any,
    *,
    names: Sequence[str] | None = None,
    sample_weight: Any = None,
    coordinates: bool = False,
    max_columns: int = 3,
) -> ClusterDescription:
    """Give each cluster's size, its center, and the columns that distinguish it most. Print the result.

    Parameters
    ----------
    X : array or data frame of shape (n, d)
        The rows in the units to report, usually those before any scaling. Missing values are ignored. Text
        and categorical columns are described by their categories. One with over 1,000, or with over 20 and
        more than one for every two rows, is omitted as an identifier.
        Dates are printed as dates, and stored as seconds since 1970.
    labels : array of n numbers or strings
        -1 is noise, which is counted and otherwise ignored.
    names : list of str, optional
        Column names. Defaults to those of a data frame.
    sample_weight : array of shape (n,), optional
        Weights the means and frequencies. Sizes count rows.
    coordinates : bool, default=False
        Whether `X` is latitude and longitude in degrees. Centers are then means on the sphere, and no column
        is listed as distinguishing.
    max_columns : int, default=3
        The maximum number of distinguishing columns for each cluster.

    Returns
    -------
    ClusterDescription
        `labels`, `sizes`, `centers` and `distinguishing` have an entry for each cluster. A center has the
        mean or the most frequent category of each of `columns`. `distinguishing` lists tuples of `column`,
        `category`, `value`, `overall` and `effect`, largest effect first. An effect is the difference
        between the cluster's mean and the overall mean, in standard deviations. `means` and `effects` are
        matrices with a column for each of `variables`: the numeric columns and the categories.

    Examples
    --------
    >>> describe_clusters([[20, 5], [30, 7], [60, 7], [70, 5]], [0, 0, 1, 1], names=["age", "visits"])
    Cluster 0  2 rows (50%): low age (25.0 vs 45.0 overall)
    Center 0   age 25.0; visits 6.00
    Cluster 1  2 rows (50%): high age (65.0 vs 45.0 overall)
    Center 1   age 65.0; visits 6.00
    """
    check_scalar(max_columns, "max_columns", Integral, min_val=0)
    features = _read_features(X, names)
    row_count = features.values.shape[0]
    if coordinates and (
        len(features.names) != 2 or features.categories or (abs(features.values) > [90, 360]).any()
    ):
        raise ValueError("With coordinates=True, X must have two columns: latitude and longitude in degrees.")
    weights = None
    if sample_weight is not None:
        weights = np.broadcast_to(check_weights(sample_weight, row_count), row_count)
    return describe_features(_drop_identifier_columns(features), labels, weights, coordinates, max_columns)


def _read_features(X: Any, names: Sequence[str] | None) -> Features:
    if is_sparse(X) or is_on_device(X) or (isinstance(X, np.ndarray) and X.dtype.kind in "fiub"):
        values = to_output_array(as_numeric_array(convert_sparse(X, "X", Metric("euclidean")), "X"), False)
        features = Features(values, [f"x{index}" for index in range(values.shape[1])], {})
    elif is_pandas_frame(X) and X.size and (numbers := try_convert_frame(X, "fiu")) is not None:
        values = numbers
        features = Features(values, list(map(str, X.columns.tolist())), {})
    else:
        columns = read_columns(X, "X")
        values = np.array([column.values for column in columns]).T
        features = Features(
            values,
            [str(column.name) if hasattr(X, "columns") else f"x{column.name}" for column in columns],
            {
                index: column.categories
                for index, column in enumerate(columns)
                if column.categories is not None
            },
            frozenset(index for index, column in enumerate(columns) if column.is_date),
        )
    if names is not None:
        features = features._replace(names=list(map(str, names)))
    if not len(set(features.names)) == len(features.names) == values.shape[1]:
        raise ValueError(f"X needs {values.shape[1]} different column names; got {features.names}.")
    if is_sparse(values):
        if not (np.abs(values.data) <= np.float64(MAX_ABS_VALUE)).all():
            raise ValueError(f"Sparse X must hold finite values of magnitude at most {MAX_ABS_VALUE:g}.")
        return features
    extremes = np.array([np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)], np.float64)
    if (abs(extremes) > MAX_ABS_VALUE).any():
        row, column = np.argwhere(abs(values) > np.float64(MAX_ABS_VALUE))[0]
        raise ValueError(
            f"X contains {values[row, column]} in row {row}, column {features.names[column]!r}. "
            f"Magnitudes must be at most {MAX_ABS_VALUE:g}."
        )
    return features


def describe_features(
    features: Features, labels: Any, weights: np.ndarray | None, coordinates: bool, max_columns: int = 3
) -> ClusterDescription:
    codes, classes, counts = encode_labels(labels, features.values.shape[0])
    cluster_mask = (counts > 0) & (classes != -1)
    indices = np.where(cluster_mask, cluster_mask.cumsum() - 1, -1)[to_host(codes)]
    sizes = counts[cluster_mask]
    moments, column_indices, categories = _compute_moments(features, indices, len(sizes), weights)
    if coordinates:
        means = compute_spherical_means(np.radians(features.values), indices, len(sizes), weights)
        moments = ColumnMoments(np.degrees(means), np.full(2, np.nan), np.full(2, _COORDINATE_STD))
    with np.errstate(all="ignore"):
        effects = (moments.means - moments.overall_means) / moments.overall_stds
    effects[~np.isfinite(effects)] = 0
    variables = [
        Variable(features.names[index], category, mean, std, index in features.date_indices)
        for index, category, mean, std in zip(
            column_indices,
            categories,
            moments.overall_means.tolist(),
            moments.overall_stds.tolist(),
            strict=True,
        )
    ]
    masses = np.bincount(indices + 1, weights, len(sizes) + 1)[1:]
    return ClusterDescription(
        classes[cluster_mask],
        sizes,
        len(indices) - int(sizes.sum()),
        features.names,
        _make_centers(features, moments.means, column_indices),
        _find_differences(variables, column_indices, moments.means, effects, masses, max_columns),
        variables,
        moments.means,
        effects,
    )


def _drop_identifier_columns(features: Features) -> Features:
    max_count = min(MAX_CATEGORIES, max(_MIN_ROWS_FOR_IDENTIFIER, features.values.shape[0] // 2))
    dropped = {index for index, items in features.categories.items() if not 0 < len(items) <= max_count}
    if not dropped:
        return features
    kept = [index for index in range(len(features.names)) if index not in dropped]
    categories = {new: features.categories[old] for new, old in enumerate(kept) if old in features.categories}
    date_indices = frozenset(new for new, old in enumerate(kept) if old in features.date_indices)
    return Features(
        features.values[:, kept], [features.names[index] for index in kept], categories, date_indices
    )


def _compute_moments(
    features: Features, labels: np.ndarray, cluster_count: int, weights: np.ndarray | None
) -> tuple[ColumnMoments, np.ndarray, list[Any]]:
    """Return the moments of the variables, then the column index and the category of each."""
    column_indices = features.get_numeric_indices()
    numbers = features.values[:, column_indices] if features.categories else features.values
    parts = [compute_column_moments(numbers, labels, max(cluster_count, 1), weights)]
    parts[0] = parts[0]._replace(means=parts[0].means[:cluster_count])
    categories: list[Any] = [None] * len(column_indices)
    for index, items in features.categories.items():
        codes = features.values[:, index]
        parts.append(compute_category_moments(codes, len(items), labels, cluster_count, weights))
        column_indices += [index] * len(items)
        categories += items
    moments = ColumnMoments(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))
    return moments, np.array(column_indices, np.intp), categories


def _make_centers(features: Features, means: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    centers, numeric_indices = np.empty((len(means), len(features.names))), features.get_numeric_indices()
    centers[:, numeric_indices] = means[:, : len(numeric_indices)]
    for index in features.categories:
        frequencies = means[:, column_indices == index]
        centers[:, index] = np.where(np.isnan(frequencies[:, 0]), np.nan, frequencies.argmax(axis=1))
    return features.decode(centers)


def _find_differences(
    variables: list[Variable],
    column_indices: np.ndarray,
    means: np.ndarray,
    effects: np.ndarray,
    masses: np.ndarray,
    max_columns: int,
) -> list[list[Difference]]:
    """List each cluster's largest effects, one per column. A category counts only where it is frequent."""
    if len(masses) < 2 or not masses.any():
        return [[] for _ in masses]
    # A cluster differs from the overall mean by its difference to the other rows, times their fraction.
    other_fractions = 1 - masses[:, None] / masses.sum()
    is_category = np.array([variable.category is not None for variable in variables], bool)
    excess = means - [variable.mean for variable in variables]
    is_eligible = ~is_category | (excess >= MIN_FREQUENCY_DIFFERENCE * other_fractions)
    scores = np.where(is_eligible & (abs(effects) > MIN_EFFECT * other_fractions), abs(effects), 0)
    differences: list[list[Difference]] = [[] for _ in masses]
    for _ in range(min(max_columns, len(variables))):
        best = scores.argmax(axis=1)
        for cluster in np.flatnonzero(scores.any(axis=1)):
            cell, (column, category, overall, *_) = (cluster, best[cluster]), variables[best[cluster]]
            difference = Difference(column, category, float(means[cell]), overall, float(effects[cell]))
            differences[cluster].append(difference)
        scores[column_indices == column_indices[best, None]] = 0
    return differences
