"""The saved format of PAM and CLARANS."""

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


def _unpack_fields(values: FieldValues) -> FieldValues:
    medoid_indices, is_precomputed = values["medoid_indices_"], values["metric"] == "precomputed"
    check_field(
        len(medoid_indices) and is_in_range(medoid_indices, 0, len(values["labels_"])), "medoid_indices_"
    )
    check_field(is_precomputed == (values["cluster_centers_"] is None), "cluster_centers_")
    return {
        "_metric": unpack_metric(values),
        "_encoder": unpack_encoder(values),
        "_n_features_out": len(medoid_indices),
    }


SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | METRIC_FIELDS
    | GOWER_FIELDS
    | {
        "medoid_indices_": Field("int64", "k"),
        "cluster_centers_": Field(FLOAT_DTYPES, "kd", optional=True),
        "labels_": Field("int32", "n"),
        "inertia_": Field(float),
        "n_swaps_": Field(int),
    },
    pack_metric_and_encoder,
    _unpack_fields,
)
