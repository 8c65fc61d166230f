"""The saved format of DBSCAN."""

from gpuclust._serialization.gower import GOWER_FIELDS, pack_metric_and_encoder, unpack_encoder
from gpuclust._serialization.schema import (
    ESTIMATOR_FIELDS,
    FLOAT_DTYPES,
    METRIC_FIELDS,
    Field,
    FieldValues,
    Schema,
    check_field,
    is_in_range,
    unpack_metric,
)
from gpuclust._serialization.sparse import SPARSE_FIELDS, pack_rows, unpack_rows


def _unpack_fields(values: FieldValues) -> FieldValues:
    labels, core_indices, n_features = (
        values["labels_"],
        values["core_sample_indices_"],
        values["n_features_in_"],
    )
    check_field(
        is_in_range(core_indices, 0, len(labels)) and is_in_range(labels[core_indices], 0, len(labels)),
        "core_sample_indices_",
    )
    is_precomputed = values["metric"] == "precomputed"
    components = unpack_rows("components_", values)
    check_field(components.shape[1] == (0 if is_precomputed else n_features), "components_")
    check_field(values["eps_"] >= 0 and (n_features == len(labels) or not is_precomputed), "eps_ or labels_")
    return {"components_": components, "_metric": unpack_metric(values), "_encoder": unpack_encoder(values)}


SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | METRIC_FIELDS
    | GOWER_FIELDS
    | SPARSE_FIELDS
    | {
        "labels_": Field("int64", "n"),
        "core_sample_indices_": Field("int64", "c"),
        "components_": Field(FLOAT_DTYPES, "cw"),
        "eps_": Field(float),
    },
    lambda model: pack_metric_and_encoder(model) | pack_rows("components_", model.components_),
    _unpack_fields,
)
