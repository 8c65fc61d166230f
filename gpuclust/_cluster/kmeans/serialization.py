"""The saved format of KMeans and MiniBatchKMeans."""

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._serialization.schema import (
    ESTIMATOR_FIELDS,
    FLOAT_DTYPES,
    Field,
    FieldValues,
    Schema,
    check_field,
    is_in_range,
)

_MINIBATCH_FIELDS = {
    "n_steps_": Field(int, optional=True),
    "counts": Field("float64", "k", optional=True),
    "rows_since_reassignment": Field(int, optional=True),
    "init_size": Field(int, optional=True),
    "rng_key": Field("uint32", "r", optional=True),
    "rng_position": Field(int, optional=True),
}


def _pack_fields(model: BaseEstimator) -> FieldValues:
    if not hasattr(model, "n_steps_"):
        return {"metric": model._metric}
    _, key, position, *_ = model._rng.get_state()
    return {
        "metric": model._metric,
        "counts": model._counts,
        "rows_since_reassignment": model._rows_since_reassignment,
        "init_size": model._init_size,
        "rng_key": key,
        "rng_position": position,
    }


def _unpack_minibatch_fields(values: FieldValues) -> FieldValues:
    check_field(_MINIBATCH_FIELDS.keys() <= values.keys(), "the list of fields")
    check_field(is_in_range(values["counts"], 0, np.inf), "counts")
    key, position, rng = values["rng_key"], values["rng_position"], np.random.RandomState(0)
    check_field(
        key.shape == rng.get_state()[1].shape and 0 <= position <= len(key), "rng_key or rng_position"
    )
    rng.set_state(("MT19937", key, position, 0, 0.0))
    return {"_rng": rng} | {
        f"_{name}": values[name] for name in ("counts", "rows_since_reassignment", "init_size")
    }


def _unpack_fields(values: FieldValues) -> FieldValues:
    check_field(
        values["metric"] in ("euclidean", "cosine") and values["cluster_centers_"].size,
        "metric or cluster_centers_",
    )
    private = {"_metric": values["metric"], "_n_features_out": len(values["cluster_centers_"])}
    if "n_steps_" in values:
        return private | _unpack_minibatch_fields(values)
    check_field({"labels_", "n_iter_"} <= values.keys(), "the list of fields")
    return private


SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | _MINIBATCH_FIELDS
    | {
        "cluster_centers_": Field(FLOAT_DTYPES, "kd"),
        "labels_": Field("int32", "n", optional=True),
        "inertia_": Field(float),
        "n_iter_": Field(int, optional=True),
        "metric": Field(str),
    },
    _pack_fields,
    _unpack_fields,
)
