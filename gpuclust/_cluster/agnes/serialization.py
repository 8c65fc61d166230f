"""The saved format of AGNES."""

from sklearn.base import BaseEstimator

from gpuclust._serialization.linkage import LINKAGE_SCHEMA
from gpuclust._serialization.schema import Field, FieldValues, Schema, check_field


def _pack_fields(model: BaseEstimator) -> FieldValues:
    n_components = model._n_graph_components
    return LINKAGE_SCHEMA.pack(model) | ({} if n_components is None else {"n_graph_components": n_components})


def _unpack_fields(values: FieldValues) -> FieldValues:
    n_components = values.get("n_graph_components")
    check_field(n_components is None or 1 <= n_components <= values["n_leaves_"], "n_graph_components")
    return LINKAGE_SCHEMA.unpack(values) | {"_n_graph_components": n_components}


SCHEMA = Schema(
    LINKAGE_SCHEMA.fields | {"n_graph_components": Field(int, optional=True)}, _pack_fields, _unpack_fields
)
