"""Load the input and preprocess it for a metric."""

__lazy_modules__ = ["gpuclust._serialization.preprocessing"]

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import has_fit_parameter

from gpuclust._backends.data import Array
from gpuclust._evaluation.features import Features
from gpuclust._io.columns import Columns
from gpuclust._io.matrix import InvalidCellsError, NonNumericColumnError
from gpuclust._io.options import InputOptions
from gpuclust._io.table import Table
from gpuclust._serialization.preprocessing import make_radians_transformer
from gpuclust._utils.arrays import is_dask
from gpuclust._utils.sparse import is_sparse
from gpuclust._utils.validation import check_metric, check_weights
from gpuclust.cli import _console, _preprocessing
from gpuclust.cli._distance_matrix import read_distance_matrix
from gpuclust.cli._features import (
    ColumnRoles,
    check_names,
    format_categorical_advice,
    format_category,
    read_features,
    select_features,
    to_arrow_table,
)
from gpuclust.cli._options import Settings, uses_dask

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

DASK_SAMPLE_SIZE = 50_000  # rows fetched from the workers, for plots and criteria
_MAX_DEGREES = {"latitude": 90, "longitude": 360}
# By metric, the preprocessing options that it rejects, and the reason.
_REJECTED_OPTIONS = {
    "haversine": (("standardize", "impute", "categorical"), "would distort latitude and longitude"),
    "precomputed": (("standardize", "impute", "categorical"), "applies to columns, not to a distance matrix"),
    "gower": (("standardize", "impute"), "is not needed: gower scales each column and skips missing values"),
}


class Dataset(NamedTuple):
    inputs: InputOptions
    table: Table
    features: Features  # in the file's units, before the steps
    X: Any  # the estimator's input: a Dask array with --scheduler, and an Arrow table for gower
    steps: _preprocessing.Steps  # fitted, and already applied to X
    metric: str
    weights: np.ndarray | None = None

    def get_local_rows(self, labels: Array, seed: int) -> tuple["Dataset", np.ndarray]:
        """Return the rows and labels to score and plot: all of them, or a sample of a Dask array."""
        if not is_dask(self.X):
            return self, labels
        sample_size = min(len(self.X), DASK_SAMPLE_SIZE)
        indices = np.sort(np.random.default_rng(seed).choice(len(self.X), sample_size, replace=False))
        features = self.features._replace(values=np.asarray(self.features.values[indices]))
        X = _preprocessing.transform_features(features, self.steps.values())
        return self._replace(features=features, X=X), np.asarray(labels[indices])

    def get_encoded_names(self) -> list[str]:
        """The names of the columns of X. A one-hot column is named as plan=basic."""
        names = self.features.names
        if "columns" not in self.steps:
            return names
        encoder = self.steps["columns"].named_transformers_["categories"]["encode"]
        return [names[index] for index in self.features.get_numeric_indices()] + [
            f"{names[index]}={format_category(category)}"
            for index, categories in zip(self.features.categories, encoder.categories_, strict=True)
            for category in categories
        ]

    def to_input_units(self, rows: np.ndarray) -> np.ndarray:
        """Invert the scaling of `rows`, which have the columns of X."""
        if (scaler := _preprocessing.find_scaler(self.steps)) is not None:
            count = scaler.n_features_in_
            return np.hstack([scaler.inverse_transform(rows[:, :count]), rows[:, count:]])
        return np.degrees(rows) if "radians" in self.steps else rows

    def get_input_rows(self, indices: np.ndarray) -> np.ndarray:
        """The rows at `indices` as the file has them."""
        rows: Any = self.features.values[indices]
        return self.features.decode(rows.toarray() if is_sparse(rows) else np.asarray(rows))


def connect_if_requested(scheduler: str | None) -> AbstractContextManager[None]:
    if not scheduler:
        return nullcontext()
    from gpuclust.cli._dask import connect_to_scheduler

    return connect_to_scheduler(scheduler)


def load_dataset(
    inputs: InputOptions,
    settings: Settings,
    metric: str,
    p: float | None = None,
    roles: ColumnRoles | None = None,
) -> Dataset:
    roles = (roles or ColumnRoles())._replace(weight=settings.weight)
    _check_options(settings, metric, p, roles)
    if inputs.files[0].suffix.lower() == ".npz":
        _check_sparse_options(settings, metric, roles)
    if metric == "precomputed":
        table, features = read_distance_matrix(inputs, settings, roles)
    else:
        table, features = _read_columns(inputs, settings, metric, roles)
    weights = None
    if roles.weight is not None:
        with _console.translate_errors(table):
            weights = check_weights(table.X[:, table.feature_names.index(roles.weight)], len(table.X))
    steps: _preprocessing.Steps = {}
    if metric == "haversine":
        check_degrees(table, features)
        steps = {"radians": make_radians_transformer().fit(np.zeros((1, 2)))}
    elif metric != "gower":
        steps = _preprocessing.fit_steps(features, settings.impute, settings.standardize, weights)
    nominal_names = check_names(settings.categorical or [], Columns(table.names, True, dict))
    X = make_model_input(features, steps, metric, nominal_names)
    return Dataset(inputs, table, features, X, steps, metric, weights)


def make_model_input(
    features: Features, steps: _preprocessing.Steps, metric: str, nominal_names: list[str]
) -> Any:
    if metric == "gower" and not steps:
        return to_arrow_table(features, nominal_names)
    return _preprocessing.transform_features(features, steps.values())


def _check_options(settings: Settings, metric: str, p: float | None, roles: ColumnRoles) -> None:
    if p is not None and metric != "minkowski":
        raise ValueError("--p applies only to --metric minkowski.")
    check_metric(metric, p)
    options, reason = _REJECTED_OPTIONS.get(metric, ((), ""))
    for option in options:
        if getattr(settings, option):
            raise ValueError(f"--{option} {reason}. Omit it.")
    local_options = {
        "--impute": settings.impute,
        "--categorical": settings.categorical,
        "--weight": roles.weight,
        f"--metric {metric}": metric in ("precomputed", "gower"),
    }
    for option, value in local_options.items():
        if value and uses_dask(settings):
            raise ValueError(f"{option} needs the table in memory. Omit it or --scheduler.")


def _check_sparse_options(settings: Settings, metric: str, roles: ColumnRoles) -> None:
    table_options = {
        "--standardize": settings.standardize,
        "--impute": settings.impute,
        "--categorical": settings.categorical,
        "--weight": roles.weight,
        "--truth": roles.truth,
        "--name-column": roles.name,
        f"--metric {metric}": metric in _REJECTED_OPTIONS,
    }
    for option, value in table_options.items():
        if value:
            raise ValueError(f"{option} needs a table, and an .npz file holds a sparse matrix. Omit it.")


def accepts_option(option: str, settings: Settings, metric: str) -> bool:
    """Whether "impute" or "categorical" would be accepted, and so can be suggested."""
    return not uses_dask(settings) and option not in _REJECTED_OPTIONS.get(metric, ((), ""))[0]


def _read_columns(
    inputs: InputOptions, settings: Settings, metric: str, roles: ColumnRoles
) -> tuple[Table, Features]:
    allow_missing = settings.impute or metric == "gower"
    select = partial(select_features, inputs, settings, roles, metric == "gower")
    try:
        table, features = read_features(inputs, settings, select, allow_missing, roles.weight)
    except InvalidCellsError as error:
        if error.is_triangular:
            raise ValueError(
                f"{inputs.path} has values on one side of its diagonal only. If it is a matrix of distances, "
                f"pass --metric precomputed to a command such as pam or agnes. Otherwise: {error}"
            ) from None
        can_impute = accepts_option("impute", settings, metric) and repr(roles.weight) not in str(error)
        if allow_missing or not (error.has_missing_values and can_impute):
            raise
        raise ValueError(
            f"{error} --impute fills each missing value with its column's median or most frequent value."
        ) from None
    except NonNumericColumnError as error:
        if error.name == roles.weight:
            raise ValueError(f"--weight needs a column of numbers, and {error.name!r} is not one.") from None
        if not accepts_option("categorical", settings, metric):
            raise
        raise ValueError(f"{error} {format_categorical_advice(error.name)}") from None
    if allow_missing and (empty_mask := np.isnan(features.values).all(axis=0)).any():
        raise ValueError(
            f"column {features.names[empty_mask.argmax()]!r} has no values. Select other columns."
        )
    return table, features


def check_degrees(table: Table, features: Features) -> None:
    if len(features.names) != 2:
        raise ValueError(
            "haversine needs --lat and --lon, or --columns LATITUDE,LONGITUDE; "
            f"got {', '.join(features.names)}."
        )
    for name, values, (role, limit) in zip(
        features.names, features.values.T, _MAX_DEGREES.items(), strict=True
    ):
        if (out_of_range_mask := abs(values) > limit).any():
            row_index = int(out_of_range_mask.argmax())
            raise ValueError(
                f"column {name!r}, data row {table.to_row_numbers([row_index])[0]} (counting from 1): "
                f"{float(values[row_index]):g} is not a {role} in degrees. Are latitude and longitude "
                "swapped?"
            )


def check_cluster_count(option: str, clusters: int | None, dataset: Dataset) -> None:
    if clusters and clusters > len(dataset.X):
        raise ValueError(
            f"{option} {clusters} asks for more clusters than the file has rows ({len(dataset.X)})."
        )


def check_takes_weights(name: str, model: BaseEstimator, settings: Settings) -> None:
    if settings.weight is not None and not has_fit_parameter(model, "sample_weight"):
        raise ValueError(
            f"{name} does not take --weight. Use kmeans, pam, clarans, agnes, dbscan or hdbscan."
        )


def apply_settings(model: BaseEstimator, settings: Settings, verbose: bool = False) -> BaseEstimator:
    parameters = {"backend": settings.backend, "random_state": settings.seed, "verbose": verbose}
    return model.set_params(
        **{name: value for name, value in parameters.items() if name in model.get_params()}
    )


def persist_labels(labels: Array) -> Array:
    """Compute lazy Dask labels once, since several steps read them."""
    return cast("DaskArray", labels).persist() if is_dask(labels) else labels
