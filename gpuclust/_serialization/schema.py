"""Declare the saved fields of a fitted model, and validate a file against the declarations.

Saved files outlive this code, so a field is never renamed, removed or given another meaning. When an
estimator's private state changes, change its `pack` and `unpack`. Kernels do not check their indices, so
`unpack` must.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._utils.validation import check_metric

FieldValues = dict[str, Any]


class Field(NamedTuple):
    """`kind` is a Python type, or the allowed dtypes of an array, separated by spaces.

    `axes` has one letter per axis. Axes with the same letter must have the same length throughout a schema.
    """

    kind: type | str
    axes: str = ""
    optional: bool = False


class Schema(NamedTuple):
    """The saved fields of one class. A field that ends in "_" is the public attribute of that name.

    `pack` converts the private state to the other fields. `unpack` validates all fields and returns the
    private attributes.
    """

    fields: dict[str, Field]
    pack: Callable[[BaseEstimator], FieldValues] = lambda model: {}
    unpack: Callable[[FieldValues], FieldValues] = lambda values: {}

    def extract_fields(self, model: BaseEstimator) -> FieldValues:
        public = {
            name: getattr(model, name) for name in self.fields if name[-1] == "_" and hasattr(model, name)
        }
        if "feature_names_in_" in public:
            public["feature_names_in_"] = public["feature_names_in_"].tolist()
        return public | self.pack(model)

    def restore_attributes(self, values: FieldValues) -> FieldValues:
        check_field(set(values) <= set(self.fields), "the list of fields")
        axis_lengths = {"d": values["n_features_in_"]}  # axis d is always the features
        for name, field in self.fields.items():
            value = values.get(name)
            check_field(field.optional if value is None else _matches_field(value, field, axis_lengths), name)
        public = {name: value for name, value in values.items() if name[-1] == "_"}
        if (names := public.get("feature_names_in_")) is not None:
            check_field(
                len(names) == axis_lengths["d"] and all(type(name) is str for name in names),
                "feature_names_in_",
            )
            public["feature_names_in_"] = np.array(names, object)
        return public | self.unpack(values)


FEATURE_FIELDS = {"n_features_in_": Field(int), "feature_names_in_": Field(list, optional=True)}
ESTIMATOR_FIELDS = FEATURE_FIELDS | {"backend_": Field(str)}
METRIC_FIELDS = {"metric": Field(str), "p": Field(float)}
FLOAT_DTYPES = "float32 float64"


def check_field(condition: object, field_name: str) -> None:
    if not condition:
        raise ValueError(f"{field_name} is not valid")


def is_in_range(array: np.ndarray, start: float, stop: float) -> bool:
    return bool(((array >= start) & (array < stop)).all())


def _matches_field(value: object, field: Field, axis_lengths: dict[str, int]) -> bool:
    if not isinstance(field.kind, str):
        return type(value) is field.kind or (field.kind, type(value)) == (float, int)
    return (
        isinstance(value, np.ndarray)
        and value.dtype.name in field.kind.split()
        and value.ndim == len(field.axes)
        and all(
            axis_lengths.setdefault(axis, size) == size
            for axis, size in zip(field.axes, value.shape, strict=True)
        )
    )


def pack_metric(model: BaseEstimator) -> FieldValues:
    name, p = model._metric
    return {"metric": name, "p": p}


def unpack_metric(values: FieldValues) -> tuple:
    return tuple(check_metric(values["metric"], values["p"], strict=False))
