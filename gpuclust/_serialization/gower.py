"""The saved format of a `GowerEncoder`, for the estimators that predict."""

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._serialization.schema import Field, FieldValues, check_field, pack_metric
from gpuclust._utils.gower import GowerEncoder
from gpuclust._utils.table_columns import COLUMN_KINDS, NOMINAL, ORDINAL

# In the order of the encoder's fields.
GOWER_FIELDS = {
    "column_kinds": Field(list, optional=True),
    "column_categories": Field(list, optional=True),
    "column_minima": Field("float64", "d", optional=True),
    "column_maxima": Field("float64", "d", optional=True),
}


def pack_encoder(model: BaseEstimator) -> FieldValues:
    return dict(zip(GOWER_FIELDS, model._encoder or (), strict=False))


def pack_metric_and_encoder(model: BaseEstimator) -> FieldValues:
    return pack_metric(model) | pack_encoder(model)


def _is_valid_column(kind: object, categories: object, minimum: float) -> bool:
    if kind not in (NOMINAL, ORDINAL):
        return kind in COLUMN_KINDS and categories is None
    return (
        isinstance(categories, list)
        and all(isinstance(category, str | int | float) for category in categories)
        and (bool(categories) or bool(np.isnan(minimum)))
    )


def unpack_encoder(values: FieldValues) -> GowerEncoder | None:
    for name in GOWER_FIELDS:
        check_field((values.get(name) is not None) == (values["metric"] == "gower"), name)
    if values["metric"] != "gower":
        return None
    encoder = GowerEncoder(*(values[name] for name in GOWER_FIELDS))
    check_field(
        len(encoder.kinds) == len(encoder.categories) == len(encoder.minima)
        and all(map(_is_valid_column, encoder.kinds, encoder.categories, encoder.minima)),
        "column_kinds or column_categories",
    )
    return encoder
