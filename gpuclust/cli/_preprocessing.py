"""The steps between the file's values and the estimator, as scikit-learn transformers that a model saves."""

__lazy_modules__ = ["sklearn.pipeline", "sklearn.preprocessing"]  # they import scipy.stats, which takes 0.5 s

from collections.abc import Iterable
from copy import copy, deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from gpuclust._backends.data import Array
from gpuclust._evaluation.features import Features
from gpuclust._utils.arrays import as_float_array, is_dask
from gpuclust._utils.sparse import is_sparse

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

type Steps = dict[str, BaseEstimator]

DECODED_ROW_BATCH_SIZE = 2**16


def fit_steps(
    features: Features, impute: bool, standardize: bool, weights: np.ndarray | None = None
) -> Steps:
    """With categorical columns, the only step is a `ColumnTransformer` that outputs the numbers first."""
    numeric_indices = features.get_numeric_indices()
    numbers = features.values[:, numeric_indices] if features.categories else features.values
    numeric_steps = _fit_numeric_steps(numbers, impute, standardize, weights) if numeric_indices else {}
    if not features.categories:
        return numeric_steps
    from sklearn.compose import ColumnTransformer

    # An unseen category is encoded as zeros, which adds the same distance to every row.
    encoder = OneHotEncoder(handle_unknown="warn", sparse_output=False)
    category_steps = [("impute", _make_imputer("most_frequent"))] * impute + [("encode", encoder)]
    branches = [("numbers", "passthrough", numeric_indices)] * bool(numeric_indices)
    branches.append(("categories", Pipeline(category_steps), list(features.categories)))
    transformer = ColumnTransformer(branches).fit(features.decode(_select_category_sample(features)))
    encoder = transformer.named_transformers_["categories"]["encode"]
    # With an object array of integers or booleans, the encoder would reject a data frame's numeric column.
    encoder.categories_ = [
        items if isinstance(items[0], str) else np.array(items.tolist()) for items in encoder.categories_
    ]
    if numeric_steps:
        pipeline = Pipeline(list(numeric_steps.items()))
        transformer.transformers[0] = transformer.transformers_[0] = "numbers", pipeline, numeric_indices
    if impute:
        _set_modes(transformer.named_transformers_["categories"]["impute"], features, weights)
    return {"columns": transformer}


def _select_category_sample(features: Features) -> np.ndarray:
    """The first row with each category. Encoders are slow on text, and learn the same from these rows."""
    first_rows = [np.unique(features.values[:, index], return_index=True)[1] for index in features.categories]
    return features.values[np.unique(np.concatenate(first_rows))]


def _set_modes(imputer: BaseEstimator, features: Features, weights: np.ndarray | None) -> None:
    for position, (index, categories) in enumerate(features.categories.items()):
        codes = np.nan_to_num(features.values[:, index], nan=len(categories)).astype(np.intp)
        imputer.statistics_[position] = categories[np.bincount(codes, weights)[: len(categories)].argmax()]


def _make_imputer(strategy: str) -> BaseEstimator:
    from sklearn.impute import SimpleImputer

    return SimpleImputer(strategy=strategy)


def _fit_numeric_steps(X: Array, impute: bool, standardize: bool, weights: np.ndarray | None) -> Steps:
    steps = {}
    if impute:
        steps["impute"] = _make_imputer("median").fit(apply_steps(X, ()))
    if standardize:
        steps["standardize"] = _fit_scaler(apply_steps(X, steps.values()), weights)
    return steps


def _fit_scaler(X: Array, weights: np.ndarray | None) -> StandardScaler:
    if not is_dask(X):
        return StandardScaler().fit(X, sample_weight=weights)
    mean = np.asarray(X.sum(0, np.float64)) / len(X)  # Dask's own moments can be NaN if a block is empty
    std = np.sqrt(np.asarray(((X - mean) ** 2).sum(0)) / len(X))
    scaler = StandardScaler().fit([mean - std, mean + std])  # two rows with the same mean and variance as X
    scaler.n_samples_seen_ = np.int64(len(X))
    return scaler


def apply_steps(X: Array, steps: Iterable[BaseEstimator]) -> Array:
    """Convert `X` to floats and apply the fitted `steps`."""
    if is_dask(X):
        blocks = cast("DaskArray", X)
        return blocks.map_blocks(partial(apply_steps, steps=list(steps)), meta=blocks._meta) if steps else X
    if X.shape[0] and (steps or not is_sparse(X)):
        X = as_float_array(X, "the file")
        for step in steps:
            X = step.transform(X)
    return X


def transform_features(features: Features, steps: Iterable[BaseEstimator]) -> Array:
    """Apply the fitted `steps`. Text needs an object array, which is made for a block of rows at a time."""
    if not features.categories:
        return apply_steps(features.values, steps)
    steps, blocks = list(steps), []
    for start in range(0, len(features.values), DECODED_ROW_BATCH_SIZE):
        rows: Any = features.decode(features.values[start : start + DECODED_ROW_BATCH_SIZE])
        for step in steps:
            rows = step.transform(rows)
        blocks.append(as_float_array(rows.toarray() if hasattr(rows, "toarray") else rows, "the file"))
    return np.concatenate(blocks)


def find_scaler(steps: Steps) -> StandardScaler | None:
    """Return the scaler that `fit_steps` made, if any."""
    if "columns" in steps:
        numbers = getattr(steps["columns"], "named_transformers_", {}).get("numbers")
        return getattr(numbers, "named_steps", {}).get("standardize")
    return steps.get("standardize")


def attach_steps(steps: Steps, model: BaseEstimator, names: list[str]) -> BaseEstimator:
    """Return the object to save. scikit-learn expects the column names on each step that reads a column."""
    named_steps = [*deepcopy(steps).items(), ("cluster", copy(model))]
    first_step = named_steps[0][1]
    first_step.feature_names_in_ = np.array(names, object)
    for _, branch, indices in getattr(first_step, "transformers_", ()):
        reader = branch[0] if isinstance(branch, Pipeline) else branch
        reader.feature_names_in_ = first_step.feature_names_in_[indices]
    return Pipeline(named_steps) if steps else first_step
