"""The saved format of CLIQUE: each cluster's units, and each fitted row's interval indices."""

from itertools import pairwise

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._cluster.clique.histogram import check_intervals
from gpuclust._cluster.clique.subspace_cluster import CodedTable, SubspaceCluster
from gpuclust._serialization.schema import (
    ESTIMATOR_FIELDS,
    Field,
    FieldValues,
    Schema,
    check_field,
    is_in_range,
)


def _concatenate_flat(parts: list) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *map(np.ravel, parts)])


def _pack_fields(model: BaseEstimator) -> FieldValues:
    clusters, table = model.clusters_, model.clusters_[0].table if model.clusters_ else None
    counts = [
        (len(cluster.dimensions), len(cluster.units), cluster.size, cluster.label) for cluster in clusters
    ]
    columns, intervals = divmod(model._units.astype(np.int64), model.n_intervals_)
    return {
        "clusters": np.array(counts, np.int64).reshape(-1, 4),
        "cluster_columns": _concatenate_flat([cluster.dimensions for cluster in clusters]),
        "cluster_units": _concatenate_flat([cluster.units for cluster in clusters]),
        "labelling_columns": columns,
        "labelling_intervals": intervals,
        "labelling_labels": model._unit_labels.astype(np.int64),
        "row_intervals": table and table.bin_indices,
        "edge_leeways": table and table.tolerances,
        "column_names": table and list(table.names),
    }


def _split_by_sizes(values: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    check_field(
        is_in_range(sizes, 1, len(values) + 1) and sizes.sum() == len(values), "the size of a cluster"
    )
    return [values[start:stop] for start, stop in pairwise([0, *sizes.cumsum().tolist()])]


def _unpack_clusters(values: FieldValues) -> list[SubspaceCluster]:
    if not len(values["clusters"]):
        return []
    n_features, edge_count = values["edges_"].shape
    dimension_counts, unit_counts, sizes, labels = values["clusters"].T
    names = tuple(map(str, values["column_names"]))
    table = CodedTable(
        bin_indices=values["row_intervals"],
        edges=values["edges_"],
        tolerances=values["edge_leeways"],
        names=names,
    )
    check_field(
        len(names) == n_features and table.tolerances.shape[2] == 2 and table.bin_indices is not None,
        "the grid",
    )
    check_field(is_in_range(values["cluster_columns"], 0, n_features), "cluster_columns")
    check_field(is_in_range(values["cluster_units"], 0, edge_count - 1), "cluster_units")
    parts = (
        _split_by_sizes(values["cluster_columns"], dimension_counts),
        _split_by_sizes(values["cluster_units"], dimension_counts * unit_counts),
    )
    return [
        SubspaceCluster(
            tuple(columns.tolist()),
            cluster_units.reshape(-1, len(columns)).astype(np.int32),
            size,
            label,
            table,
        )
        for columns, cluster_units, size, label in zip(*parts, sizes.tolist(), labels.tolist(), strict=True)
    ]


def _unpack_fields(values: FieldValues) -> FieldValues:
    edges, n_intervals, labels = values["edges_"], values["n_intervals_"], values["labelling_labels"]
    check_field(n_intervals >= 1 and edges.shape[1] == n_intervals + 1, "n_intervals_")
    check_field(np.isfinite(edges).all() and (np.diff(edges) >= 0).all(), "edges_")
    columns, interval_indices = values["labelling_columns"], values["labelling_intervals"]
    check_field(
        columns.shape[1]
        and is_in_range(columns, 0, len(edges))
        and is_in_range(interval_indices, 0, n_intervals),
        "a unit",
    )
    check_field(is_in_range(labels, 0, len(values["clusters"])), "labelling_labels")
    units = (columns * check_intervals(n_intervals, len(edges)) + interval_indices).astype(np.int32)
    return {"clusters_": _unpack_clusters(values), "_units": units, "_unit_labels": labels}


SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | {
        "labels_": Field("int64", "n"),
        "edges_": Field("float64", "de"),
        "n_intervals_": Field(int),
        "density_threshold_": Field(float),
        "clusters": Field("int64", "cf"),  # per cluster: column count, unit count, row count, label
        "cluster_columns": Field("int64", "a"),
        "cluster_units": Field("int64", "b"),
        "labelling_columns": Field("int64", "uk"),
        "labelling_intervals": Field("int64", "uk"),
        "labelling_labels": Field("int64", "u"),
        "row_intervals": Field("uint8 uint16 uint32", "dn", optional=True),
        "edge_leeways": Field("float64", "dew", optional=True),
        "column_names": Field(list, optional=True),
    },
    _pack_fields,
    _unpack_fields,
)
