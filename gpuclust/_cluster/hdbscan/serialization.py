"""The saved format of HDBSCAN."""

import math

import numpy as np

from gpuclust._backends.data import Metric
from gpuclust._cluster.hdbscan.condensed_tree import Selection
from gpuclust._cluster.hdbscan.estimator import HDBSCAN
from gpuclust._cluster.hdbscan.hierarchy import Hierarchy
from gpuclust._cluster.hdbscan.neighborhoods import Density
from gpuclust._cluster.hdbscan.predict import FittedRows
from gpuclust._serialization.gower import GOWER_FIELDS, pack_encoder, unpack_encoder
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
from gpuclust._utils.sparse import convert_sparse


def _pack_fields(model: HDBSCAN) -> FieldValues:
    (metric, min_samples, alpha), rows, core_distances, weights = model._fitted_rows
    selection, hierarchy = model._selection, model._hierarchy
    return pack_encoder(model) | {
        "metric": metric.name,
        "p": metric.p,
        "min_samples": min_samples,
        "alpha": alpha,
        "min_cluster_size": selection.min_cluster_size,
        "selection_method": selection.method,
        "selection_epsilon": selection.epsilon,
        "max_cluster_size": selection.max_cluster_size if selection.max_cluster_size < math.inf else None,
        "allow_single_cluster": selection.allow_single_cluster,
        **pack_rows("rows", rows),
        "scaled_core_distances": core_distances,
        "weights": weights,
        "max_distances": model._max_distances,
        "row_nodes": hierarchy.row_nodes,
        "node_parents": hierarchy.parents,
        "node_heights": hierarchy.heights,
        "node_sizes": hierarchy.sizes,
    }


def _unpack_hierarchy(values: FieldValues) -> Hierarchy:
    row_nodes, parents, sizes = values["row_nodes"], values["node_parents"], values["node_sizes"]
    check_field(len(row_nodes) > 1 and is_in_range(row_nodes, 0, len(parents)), "row_nodes")
    check_field(
        is_in_range(parents, 0, len(parents))
        and (parents[:-1] > np.arange(len(parents) - 1)).all()
        and parents[-1] == len(parents) - 1
        and np.bincount(np.append(row_nodes, parents[:-1]), minlength=len(parents)).all(),
        "node_parents",
    )
    check_field((sizes <= sizes[parents]).all(), "node_sizes")
    heights = values["node_heights"]
    check_field((heights[:-1] < heights[parents[:-1]]).all(), "node_heights")
    return Hierarchy(row_nodes, parents, heights, sizes)


def _unpack_fields(values: FieldValues) -> FieldValues:
    metric, n_features = Metric(*unpack_metric(values)), values["n_features_in_"]
    labels, rows, weights = values["labels_"], unpack_rows("rows", values), values.get("weights")
    is_precomputed, min_samples = metric.name == "precomputed", values["min_samples"]
    check_field(values["n_clusters_"] == len(values["max_distances"]), "n_clusters_")
    check_field(is_in_range(labels, -1, values["n_clusters_"]), "labels_")
    check_field(rows.shape == ((n_features, 0) if is_precomputed else (len(labels), n_features)), "rows")
    check_field(weights is None or is_in_range(weights, 0, math.inf), "weights")
    check_field(1 <= min_samples <= (len(labels) if weights is None else weights.sum()), "min_samples")
    check_field(0 < values["alpha"] < math.inf, "alpha")
    density = Density(metric, min_samples, float(values["alpha"]))
    return {
        "_encoder": unpack_encoder(values),
        "_hierarchy": _unpack_hierarchy(values),
        "_fitted_rows": FittedRows(
            density, convert_sparse(rows, "rows", metric), values["scaled_core_distances"], weights
        ),
        "_max_distances": values["max_distances"],
        "_selection": Selection(
            values["min_cluster_size"],
            values["selection_method"],
            values["selection_epsilon"],
            values.get("max_cluster_size") or math.inf,
            values["allow_single_cluster"],
        ),
    }


SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | METRIC_FIELDS
    | GOWER_FIELDS
    | SPARSE_FIELDS
    | {
        "labels_": Field("int64", "n"),
        "probabilities_": Field("float64", "n"),
        "outlier_scores_": Field("float64", "n"),
        "n_clusters_": Field(int),
        "centroids_": Field("float64", "kd", optional=True),
        "medoids_": Field("float64", "kd", optional=True),
        "min_samples": Field(int),
        "alpha": Field(float),
        "min_cluster_size": Field(int),
        "selection_method": Field(str),
        "selection_epsilon": Field(float),
        "max_cluster_size": Field(float, optional=True),
        "allow_single_cluster": Field(bool),
        "rows": Field(FLOAT_DTYPES, "nw"),
        "scaled_core_distances": Field("float64", "n"),
        "weights": Field("float64", "n", optional=True),
        "max_distances": Field("float64", "k"),
        "row_nodes": Field("int64", "n"),
        "node_parents": Field("int64", "m"),
        "node_heights": Field("float64", "m"),
        "node_sizes": Field("float64", "m"),
    },
    _pack_fields,
    _unpack_fields,
)
