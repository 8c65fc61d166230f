"""Encodes a table of mixed types as the float64 rows that the Gower kernels compare.

Gower, "A general coefficient of similarity and some of its properties", 1971, as in R's `cluster::daisy`.

The kernels average ``min(abs(x - y), 1)`` over the columns where that is not NaN. The encoding makes this one
formula serve every kind of column:

- A number or an ordinal rank is scaled from its fitted range to [0, 1].
- A nominal category is an integer, so two categories differ by at least 1.
- True is 0 and False is infinity, so the difference of two False values is NaN.
- A missing value is NaN.
- An extra last column is 0 in a row that has no finite value, and NaN in any other. Such a row is then at
  distance 0 from itself, as every algorithm requires.

*Codes* are the intermediate form: numbers in their own unit, category indices, and booleans as 0 and 1.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from gpuclust._backends.data import Array, Metric
from gpuclust._utils.arrays import is_on_device, to_host, to_output_array
from gpuclust._utils.table_columns import BOOLEAN, NOMINAL, NUMERIC, ORDINAL, Category, Column, read_columns
from gpuclust._utils.validation import MAX_ABS_VALUE, RowError

UNSEEN_CATEGORY = -1.0  # as a code, and as a scaled value, which differs by 1 or more from every fitted one


def _reject_invalid_rows(column: Column, invalid_mask: np.ndarray, name: str, hint: str) -> None:
    if invalid_mask.any():
        row = int(invalid_mask.argmax())
        value = column.values[row]
        text = f"{value:g}" if column.categories is None else repr(column.categories[int(value)])
        raise RowError(f"{name} contains {text} in ", row, f", column {column.name!r}. {hint}")


def _factorize_column(column: Column) -> tuple[np.ndarray, list[Category]]:
    """Return each row's index into a list of labels, or -1 if its value is missing, and that list."""
    is_known, indices = ~np.isnan(column.values), np.full(len(column.values), -1)
    if column.categories is not None:
        indices[is_known] = column.values[is_known]
        return indices, column.categories
    labels, indices[is_known] = np.unique(column.values[is_known], return_inverse=True)
    return indices, labels.tolist()


def _to_category_codes(column: Column, categories: list[Category], name: str) -> np.ndarray:
    indices, labels = _factorize_column(column)
    fitted_types = {isinstance(category, str) for category in categories}
    is_other_type = np.array([isinstance(label, str) not in fitted_types for label in labels] + [False])
    hint = f"That column holds categories such as {categories[0]!r}: convert it to their type."
    _reject_invalid_rows(column, is_other_type[indices], name, hint)
    codes = {category: code for code, category in enumerate(categories)}
    return np.array([codes.get(label, UNSEEN_CATEGORY) for label in labels] + [math.nan])[indices]


def _to_number_codes(column: Column, kind: str, name: str) -> np.ndarray:
    values = column.values
    if column.categories is not None:
        indices, labels = _factorize_column(column)
        is_text = np.array([isinstance(label, str) for label in labels] + [False])
        _reject_invalid_rows(column, is_text[indices], name, f"That column must be {kind}.")
        values = np.array([0 if isinstance(label, str) else label for label in labels] + [math.nan])[indices]
    hint = f"Magnitudes above {MAX_ABS_VALUE:g} have no range. Mark a missing value with NaN."
    _reject_invalid_rows(column, abs(values) > MAX_ABS_VALUE, name, hint)
    if kind == BOOLEAN:
        _reject_invalid_rows(column, abs(values * (values - 1)) > 0, name, "That column must be boolean.")
    return values


class GowerEncoder(NamedTuple):
    """Each field has one entry per column."""

    kinds: list[str]
    categories: list[list[Category] | None]
    minima: np.ndarray  # of the codes; NaN for a column without any value
    maxima: np.ndarray

    @classmethod
    def from_columns(cls, columns: list[Column]) -> Self:
        values = [column.values for column in columns]
        return cls(
            [column.kind for column in columns],
            [column.categories for column in columns],
            np.array(list(map(np.fmin.reduce, values))),
            np.array(list(map(np.fmax.reduce, values))),
        )

    def extend_ranges(self, codes: np.ndarray) -> Self:
        """Return an encoder whose ranges also cover `codes`."""
        is_unseen = (codes == UNSEEN_CATEGORY) & [kind == ORDINAL for kind in self.kinds]
        codes = np.where(is_unseen, math.nan, codes)
        return self._replace(
            minima=np.fmin(self.minima, np.fmin.reduce(codes)),
            maxima=np.fmax(self.maxima, np.fmax.reduce(codes)),
        )

    def compute_codes(self, columns: list[Column], name: str) -> np.ndarray:
        """Return the codes of `columns`, of shape (n_rows, n_columns)."""
        if len(columns) != len(self.kinds):
            raise ValueError(f"{name} has {len(columns)} columns, and must have {len(self.kinds)}.")
        codes = np.full((len(columns[0].values), len(columns)), math.nan, order="F")
        for index in np.flatnonzero(~np.isnan(self.minima)):
            column, categories = columns[index], self.categories[index]
            codes[:, index] = (
                _to_number_codes(column, self.kinds[index], name)
                if categories is None
                else _to_category_codes(column, categories, name)
            )
        return codes

    def _scale_column(self, index: int, codes: np.ndarray) -> np.ndarray:
        kind, low, high = self.kinds[index], self.minima[index], self.maxima[index]
        if kind == NOMINAL:
            return codes
        if kind == BOOLEAN:
            return np.where(codes == 0, math.inf, codes - 1)
        with np.errstate(over="ignore"):  # beyond [-1, 2], every term with a fitted value is 1
            scaled = ((codes - low) / (high - low)).clip(-1, 2) if high > low else np.sign(codes - low)
        return scaled if kind == NUMERIC else np.where(codes == UNSEEN_CATEGORY, UNSEEN_CATEGORY, scaled)

    def scale_codes(self, codes: Array) -> Array:
        """Return the kernels' rows, of shape (n_rows, n_columns + 1), on the device that holds `codes`."""
        host_codes, rows = to_host(codes), np.empty((len(codes), len(self.kinds) + 1))
        for index, column_codes in enumerate(host_codes.T):
            rows[:, index] = self._scale_column(index, column_codes)
        rows[:, -1] = np.where(np.isfinite(rows[:, :-1]).any(axis=1), math.nan, 0)
        return to_output_array(rows, is_on_device(codes))


class EncodedTable(NamedTuple):
    """The input of a fit. Unless the metric is Gower's, `rows` is that input and the rest is None."""

    rows: Any
    codes: np.ndarray | None = None
    encoder: GowerEncoder | None = None

    def get_public_rows(self, indices: Array, selected_rows: Any) -> Any:
        """Return `selected_rows`, which are ``rows[indices]``, or for Gower's metric their codes."""
        if self.codes is None:
            return selected_rows
        return to_output_array(np.ascontiguousarray(self.codes[to_host(indices)]), is_on_device(self.rows))


def encode_input(X: Any, metric: Metric) -> EncodedTable:
    """Fit an encoder to `X` and apply it, if `metric` needs one."""
    if metric.name != "gower":
        return EncodedTable(X)
    encoder = GowerEncoder.from_columns(columns := read_columns(X, "X"))
    codes = encoder.compute_codes(columns, "X")
    return EncodedTable(to_output_array(encoder.scale_codes(codes), is_on_device(X)), codes, encoder)


def encode_operands(X: Any, Y: Any, metric: Metric, y_name: str = "Y") -> tuple[Any, Any]:
    """Encode `X`, and `Y` unless it is None, if `metric` needs that. The ranges cover both."""
    if metric.name != "gower":
        return X, Y
    if Y is None or Y is X:
        rows = encode_input(X, metric).rows
        return rows, None if Y is None else rows
    x_columns, y_columns = read_columns(X, "X"), read_columns(Y, y_name)
    for first, second in zip(x_columns, y_columns, strict=False):
        if first.name != second.name and isinstance(first.name, str) and isinstance(second.name, str):
            raise ValueError(f"X has the column {first.name!r} where {y_name} has {second.name!r}.")
    encoder = GowerEncoder.from_columns(x_columns)
    x_codes, y_codes = encoder.compute_codes(x_columns, "X"), encoder.compute_codes(y_columns, y_name)
    encoder = encoder.extend_ranges(y_codes)
    return (
        to_output_array(encoder.scale_codes(x_codes), is_on_device(X)),
        to_output_array(encoder.scale_codes(y_codes), is_on_device(Y)),
    )


class GowerMixin:
    """For an estimator that compares new rows with fitted ones. Its `fit` sets `_encoder`."""

    _encoder: GowerEncoder | None = None

    @property
    def categories_(self) -> list[list[Category] | None]:
        if self._encoder is None:
            raise AttributeError("categories_ needs a model that was fitted with metric='gower'.")
        return self._encoder.categories

    def _scale_fitted_rows(self, public_rows: Any) -> Any:
        """Invert `EncodedTable.get_public_rows`."""
        return public_rows if self._encoder is None else self._encoder.scale_codes(public_rows)
