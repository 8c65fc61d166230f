"""Validates user input. Each error names the argument and the cause."""

import math
import numbers
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric, Rows
from gpuclust._backends.host_memory import check_memory as check_memory
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._utils.arrays import as_float_array, is_dask, is_pandas_frame, to_backend, to_host
from gpuclust._utils.precomputed import compute_zero_tolerance, widen_subnormals

MAX_ABS_VALUE = 1e140  # keeps sums of squares, over all rows and columns, within float64
SQ_NORM_RANGE = (1e-150, 1e150)  # keeps the product of two within float64
MIN_DISTANCE_DENSITY = 0.5  # a sparser square matrix is not examined as a possible distance matrix

_ALIASES = {
    "euclidean": "l2 euclid eu e",
    "sqeuclidean": "sqeuclid sqe",
    "manhattan": "l1 cityblock cblock cb c",
    "chebyshev": "chebychev cheby cheb ch",
    "minkowski": "pnorm mi m",
    "cosine": "cos",
    "correlation": "co",
    "hamming": "matching hamm ha h",
    "gower": "",
    "haversine": "",
    "precomputed": "",
}
_CANONICAL = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
_MINKOWSKI_CASES = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}
# For each bounded metric, the largest distance and its description.
_MAX_DISTANCES = {
    "haversine": (math.pi, "in radians, at most pi. Divide kilometers by 6371"),
    "hamming": (1.0, "a fraction of the columns, at most 1"),
    "gower": (1.0, "a mean over the columns, at most 1"),
    "cosine": (2.0, "at most 2"),
    "correlation": (2.0, "at most 2"),
}


class RowError(ValueError):
    """Invalid data in one row. The message is `prefix`, then "row `row_index`", then `suffix`."""

    def __init__(self, prefix: str, row_index: int, suffix: str) -> None:
        super().__init__(f"{prefix}row {row_index}{suffix}")
        self.prefix, self.row_index, self.suffix = prefix, row_index, suffix

    def __reduce__(self) -> tuple[Any, ...]:
        return RowError, (self.prefix, self.row_index, self.suffix)


@contextmanager
def offset_row_errors(first_row: int) -> Iterator[None]:
    """Add `first_row` to the index of a `RowError` about a block, to give the index in the whole input."""
    try:
        yield
    except RowError as error:
        raise RowError(error.prefix, first_row + error.row_index, error.suffix) from None


def check_metric(metric: object, p: object = None, strict: bool = True) -> Metric:
    """Unless `strict`, a `p` that does not apply to `metric` is ignored."""
    if not isinstance(metric, str) or metric.lower() not in _CANONICAL:
        raise ValueError(f"metric must be one of {', '.join(_ALIASES)}; got {metric!r}.")
    name = _CANONICAL[metric.lower()]
    if p is None or not (strict or name == "minkowski"):
        return Metric("euclidean" if name == "minkowski" else name)
    if name != "minkowski":
        raise ValueError(f"p applies only to metric='minkowski', not to {metric!r}.")
    if not isinstance(p, numbers.Real) or not float(p) >= 1:
        raise ValueError(f"p must be a number of at least 1; got {p!r}.")
    return Metric(_MINKOWSKI_CASES[float(p)]) if float(p) in _MINKOWSKI_CASES else Metric(name, float(p))


def check_metric_params(metric: object, p: object, metric_params: dict[str, Any] | None) -> Metric:
    """As `check_metric`, for estimators that also take `p` in scikit-learn's `metric_params`."""
    extra = dict(metric_params or {})
    p = extra.pop("p", p)
    if extra:
        raise ValueError(f"metric_params can hold only 'p'; got {', '.join(map(repr, extra))}.")
    return check_metric(metric, p, strict=False)


def get_max_distance(metric: Metric) -> float:
    return _MAX_DISTANCES[metric.name][0] if metric.name in _MAX_DISTANCES else math.inf


def check_radius(radius: object, metric: Metric, name: str) -> float:
    """A threshold on distances. A finite one beyond every distance of `metric` must be in the wrong unit."""
    if not isinstance(radius, numbers.Real) or not float(radius) >= 0:
        raise ValueError(f"{name} must be a number of at least 0; got {radius!r}.")
    if np.float32(get_max_distance(metric)).item() < float(radius) < math.inf:  # float32 rounds pi up
        description = _MAX_DISTANCES[metric.name][1]
        raise ValueError(
            f"{name}={radius} exceeds every distance: with metric={metric.name!r}, {name} is {description}."
        )
    return float(radius)


def _reject_invalid_values(values: Array, invalid_mask: Array, name: str, hint: str) -> None:
    """For a `CsrMatrix`, `invalid_mask` has an element for each stored value."""
    if invalid_mask.any():
        index = int(invalid_mask.argmax())
        if isinstance(values, CsrMatrix):
            row, column = int(values.get_entry_rows()[index]), int(values.columns[index])
        else:
            row, column = divmod(index, values.shape[1])
        value = float(values[row, column])
        value_text = "NaN" if math.isnan(value) else "infinity" if math.isinf(value) else f"{value:g}"
        raise RowError(f"{name} contains {value_text} in ", row, f", column {column}. {hint}")


def _check_norms(rows: Rows, metric: Metric, name: str) -> None:
    assert rows.squares is not None
    invalid_mask = (rows.squares < SQ_NORM_RANGE[0]) | (rows.squares > SQ_NORM_RANGE[1])
    if not invalid_mask.any():
        return
    index = int(invalid_mask.argmax())
    row, prefix = rows.values[index], f"In {name}, "
    if metric.name == "correlation" and (row == row[0]).all():
        raise RowError(prefix, index, " is constant, so its correlation distance is undefined. Drop the row.")
    raise RowError(
        prefix, index, f" has a length outside 1e-75 to 1e75, the range for {metric.name}. Rescale it."
    )


def _check_radians(values: Array, name: str) -> None:
    if values.shape[1] != 2:
        raise ValueError(f"haversine needs 2 columns, latitude and longitude; {name} has {values.shape[1]}.")
    invalid_mask = abs(values) > np.float32(2 * math.pi)  # float32 rounds both limits up
    invalid_mask[:, 0] = abs(values[:, 0]) > np.float32(math.pi / 2)
    hint = "haversine takes latitude and longitude in radians: convert degrees with numpy.radians."
    _reject_invalid_values(values, invalid_mask, name, hint)


def _clip_negative_distances(backend: Backend, rows: Rows, name: str) -> Rows:
    """Replace negative rounding errors by 0, in a copy. Any other negative distance raises ValueError."""
    values = rows.values
    if float(values.min()) >= 0:
        return rows
    tolerance = compute_zero_tolerance(float(values.max()))
    _reject_invalid_values(values, values < -tolerance, name, "Precomputed distances cannot be negative.")
    check_memory(
        values.nbytes,
        backend.get_free_bytes(),
        f"A copy of {name} without its negative rounding errors",
        f"Remove them in place with {name}.clip(0, None, out={name}).",
    )
    return replace(rows, values=backend.xp.maximum(values, 0))


def check_rows(
    backend: Backend, array: Array, metric: Metric, name: str, *, allow_infinity: bool = False
) -> Rows:
    """Put an array from `as_float_array` on the backend, and reject values that are invalid for `metric`.

    `allow_infinity` is for precomputed distances that are only compared, never summed.
    """
    rows = backend.make_rows(to_backend(backend, array), metric)
    if metric.name == "gower":  # its encoder has validated the table, and gives NaN and infinity a meaning
        return rows
    values = rows.values
    if allow_infinity and math.isnan(rows.max_abs):
        _reject_invalid_values(values, values != values, name, "Mark an unreachable pair with infinity.")
    if not (allow_infinity or rows.max_abs <= MAX_ABS_VALUE):
        stored = values.data if isinstance(values, CsrMatrix) else values
        _reject_invalid_values(values, ~backend.xp.isfinite(stored), name, "Fill the value or drop its row.")
        hint = f"Magnitudes above {MAX_ABS_VALUE:g} would overflow: rescale the data."
        _reject_invalid_values(values, abs(stored) > MAX_ABS_VALUE, name, hint)
    if metric.is_angular:
        _check_norms(rows, metric, name)
    elif metric.name == "haversine":
        _check_radians(values, name)
    elif metric.name == "precomputed":
        return _clip_negative_distances(backend, widen_subnormals(backend, rows), name)
    return rows


def check_weights(sample_weight: Any, n_rows: int, is_part: bool = False) -> np.ndarray:
    """Float64 weights on the host: one for each row, or one for all. With `is_part`, all may be zero."""
    if sample_weight is None:
        return np.array([1.0])
    if isinstance(sample_weight, numbers.Real):
        weights = np.array([sample_weight], np.float64)
    else:
        weights = to_host(as_float_array(sample_weight, "sample_weight", ndim=1)).astype(
            np.float64, copy=False
        )
        if len(weights) != n_rows:
            raise ValueError(f"sample_weight has {len(weights)} entries for {n_rows} rows.")
    if not 0 <= weights.min() <= weights.max() < math.inf:
        row = int((~np.isfinite(weights) | (weights < 0)).argmax())
        raise RowError("sample_weight must be finite and not negative; ", row, f" has {weights[row]}.")
    if not (is_part or weights.any()):
        raise ValueError("sample_weight is zero for every row. At least one weight must be positive.")
    return weights


def compute_weight_scale(max_weight: float) -> float:
    """Return the power of two that divides `max_weight`, exactly, into the range [1, 2)."""
    return math.ldexp(0.5, math.frexp(max_weight)[1])


def _get_plain_names(X: Any) -> list[str] | None:
    """Return the string names of a frame, [] if `X` has none, or None if scikit-learn must examine it."""
    if type(X) is np.ndarray:
        return [] if X.ndim == 2 else None
    if not (is_pandas_frame(X) and X.columns.is_unique):
        return None
    name_types = set(map(type, names := X.columns.tolist()))
    return names if name_types == {str} else [] if name_types == {int} else None


def check_columns(model: Any, X: Any, reset: bool) -> None:
    """Record or check the number and names of the columns, without computing a Dask collection."""
    if is_dask(X):
        n_features = get_n_features(X)
        X = X._meta.reindex([0]) if hasattr(X, "columns") else np.empty((1, n_features))
    if (names := _get_plain_names(X)) is not None:  # scikit-learn's search for names outlasts a small job
        if reset:
            model.n_features_in_ = X.shape[1]
            if names:
                model.feature_names_in_ = np.array(names, object)
        has_same_names = names == list(getattr(model, "feature_names_in_", ()))
        if has_same_names and X.shape[1] == getattr(model, "n_features_in_", None):
            return
    validate_data(model, X, reset=reset, skip_check_array=True)


def get_n_features(source: Any) -> int:
    if source.ndim != 2 or not source.shape[1] > 0:
        raise ValueError(f"X must be 2-D, with a known number of columns; got {source!r}.")
    return int(source.shape[1])


def check_enough_rows(n_rows: int, n_clusters: int) -> None:
    if n_rows < n_clusters:
        raise ValueError(f"n_samples={n_rows} should be >= n_clusters={n_clusters}.")


def check_same_n_features(X: Array, other: Array, name: str) -> None:
    if X.shape[1] != other.shape[1]:
        raise ValueError(f"X has {X.shape[1]} columns and {name} has {other.shape[1]}. They must match.")


def warn_if_distance_matrix(X: Array, hint: str) -> None:
    if isinstance(X, CsrMatrix):
        if X.shape[0] != X.shape[1] or len(X.data) < MIN_DISTANCE_DENSITY * len(X) * (len(X) - 1):
            return
        X = X.to_dense()
    if (
        X.shape[0] == X.shape[1] > 1
        and not X.diagonal().any()
        and (X[0] == X[:, 0]).all()
        and X.any()
        and (X == X.T).all()
    ):
        message = "X is symmetric with a zero diagonal, like a distance matrix, but is treated as points."
        warnings.warn(f"{message} {hint}", UserWarning, stacklevel=3)
