"""The saved format of scikit-learn's transformers: their parameters and attributes, as tagged JSON values.

A file names a class, function or type only by a key of the tables below, so loading one imports nothing that
the file chooses.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._serialization.random_state import decode_random_state, encode_random_state
from gpuclust._serialization.schema import FieldValues, check_field, is_in_range

_CLASS_NAMES_BY_MODULE = {
    "sklearn.preprocessing": (
        *("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"),
        *("PowerTransformer", "QuantileTransformer", "FunctionTransformer"),
        *("OneHotEncoder", "OrdinalEncoder"),
    ),
    "sklearn.impute": ("SimpleImputer", "KNNImputer", "MissingIndicator"),
    "sklearn.decomposition": ("PCA", "TruncatedSVD"),
    "sklearn.compose": ("ColumnTransformer",),
    "sklearn.pipeline": ("Pipeline",),
}
_MODULE_BY_CLASS_NAME = {name: module for module, names in _CLASS_NAMES_BY_MODULE.items() for name in names}
_FUNCTIONS = {
    name: getattr(np, name)
    for name in ("radians", "degrees", "deg2rad", "rad2deg", "log", "log2", "log10", "log1p", "exp", "expm1")
} | {"sqrt": np.sqrt, "square": np.square}
_TYPES: dict[str, type] = {
    **{kind.__name__: kind for kind in (bool, int, float, str, object)},
    **{f"numpy.{kind.__name__}": kind for kind in (np.number, np.integer, np.floating)},
    **{f"numpy.{np.dtype(code).name}": np.dtype(code).type for code in "?bhilBHILefd"},
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}
_MACHINE_SPECIFIC_PARAMETERS = "memory", "n_jobs"
_PER_FEATURE_ATTRIBUTES = (
    *("feature_names_in_", "mean_", "var_", "scale_", "min_", "center_"),
    *("statistics_", "categories_", "lambdas_"),
)


@cache
def _import_class(class_name: str) -> type:
    return getattr(import_module(_MODULE_BY_CLASS_NAME[class_name]), class_name)


def encode_transformer(transformer: object) -> FieldValues:
    """Encode a transformer, fitted or not. A `ColumnTransformer` holds both kinds."""
    kind = type(transformer).__name__
    if kind not in _MODULE_BY_CLASS_NAME or type(transformer) is not _import_class(kind):
        raise TypeError(
            f"save takes gpuclust's estimators and scikit-learn's {', '.join(_MODULE_BY_CLASS_NAME)}, "
            f"not {type(transformer)}."
        )
    assert isinstance(transformer, BaseEstimator)
    parameters = transformer.get_params(deep=False)
    return {
        "kind": kind,
        "parameters": {
            name: _encode_value(value, f"{kind}'s {name}")
            for name, value in parameters.items()
            if name not in _MACHINE_SPECIFIC_PARAMETERS
        },
        "fitted": {
            name: _encode_value(value, f"{kind}'s {name}")
            for name, value in vars(transformer).items()
            if name not in parameters
        },
    }


def decode_transformer(encoded: FieldValues) -> BaseEstimator:
    check_field((kind := encoded["kind"]) in _MODULE_BY_CLASS_NAME, f"the kind {kind!r}")
    check_field(not set(encoded["parameters"]) & set(_MACHINE_SPECIFIC_PARAMETERS), "the list of parameters")
    transformer = _import_class(kind)(
        **{name: _decode_value(value) for name, value in encoded["parameters"].items()}
    )
    attributes = {name: _decode_value(value) for name, value in encoded["fitted"].items()}
    for name, value in attributes.items():
        check_field(not hasattr(type(transformer), name) and name not in vars(transformer), name)
        if name in _PER_FEATURE_ATTRIBUTES and value is not None:
            check_field(len(value) == attributes["n_features_in_"], name)
    vars(transformer).update(attributes)
    if kind == "OneHotEncoder" and "categories_" in attributes:
        _check_one_hot_indices(transformer)
    return transformer


def _check_one_hot_indices(encoder: Any) -> None:
    """The encoder builds a sparse matrix from these values, and SciPy does not check its column indices."""
    for index, categories in enumerate(encoder.categories_):
        mapping = encoder._default_to_infrequent_mappings[index] if encoder._infrequent_enabled else None
        codes = np.arange(len(categories)) if mapping is None else mapping
        dropped = encoder._drop_idx_after_grouping
        dropped_code = None if dropped is None else dropped[index]
        code_count = encoder._n_features_outs[index] + (dropped_code is not None)
        check_field(
            is_in_range(codes, 0, code_count) and (dropped_code is None or 0 <= dropped_code < code_count),
            "categories_",
        )


def _encode_value(value: Any, location: str) -> object:
    """Return JSON values and numeric arrays. Any other supported type becomes {"$tag": content}."""

    def encode_all(items: Any) -> list[object]:
        return [_encode_value(item, location) for item in items]

    pandas = sys.modules.get("pandas")
    match value:
        case None | bool() | int() | float() | str() | np.bool_() | np.integer() | np.floating():
            return value
        case list():
            return encode_all(value)
        case tuple():
            return {"$tuple": encode_all(value)}
        case dict():
            return {"$dict": [encode_all(item) for item in value.items()]}
        case slice():
            return {"$slice": encode_all((value.start, value.stop, value.step))}
        case range():
            return list(value)
        case np.ndarray() if value.dtype.kind in "fiub":
            return value
        case np.ndarray() if value.dtype.kind in "OU" and value.ndim == 1:
            return {"$objects" if value.dtype.kind == "O" else "$strings": encode_all(value)}
        case np.dtype() if value.kind in "fiubO":
            return {"$dtype": value.name}
        case type() if value in _TYPE_NAMES:
            return {"$type": _TYPE_NAMES[value]}
        case np.ufunc() if value in _FUNCTIONS.values():
            return {"$function": value.__name__}
        case np.random.RandomState():
            return encode_random_state(value)
        case BaseEstimator():
            return {"$transformer": encode_transformer(value)}
        case _ if pandas and isinstance(value, pandas.Index | pandas.Series):
            return encode_all(value.tolist())
        case _ if pandas and value is pandas.NA:
            return {"$pandas_na": None}
        case _ if type(value) is _import_column_selector():
            return {"$column_selector": _encode_value(vars(value), location)}
        case _ if callable(value):
            raise TypeError(
                f"{location} holds {value!r}, which is code and cannot be saved. The functions that can be "
                f"saved are NumPy's {', '.join(_FUNCTIONS)}."
            )
    raise TypeError(f"{location} holds {value!r}. A saved model holds only numbers and text.")


def _import_column_selector() -> type:
    return import_module("sklearn.compose").make_column_selector


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode_value, value))
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    match tag:
        case "$tuple":
            return tuple(map(_decode_value, content))
        case "$dict":
            return dict(map(_decode_value, content))
        case "$slice":
            return slice(*_decode_value(content))
        case "$objects":
            return np.fromiter(map(_decode_value, content), object, len(content))
        case "$strings":
            return np.array(content, str)
        case "$dtype":
            check_field(type(content) is str and np.dtype(content).kind in "fiubO", f"the dtype {content!r}")
            return np.dtype(content)
        case "$type":
            return _TYPES[content]
        case "$function":
            return _FUNCTIONS[content]
        case "$random_state":
            return decode_random_state(content)
        case "$transformer":
            return decode_transformer(content)
        case "$pandas_na":
            return import_module("pandas").NA
        case "$column_selector":
            return _import_column_selector()(**_decode_value(content))
    raise ValueError(f"the tag {tag!r} is not valid")
