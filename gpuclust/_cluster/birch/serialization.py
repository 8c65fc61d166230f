"""The saved format of BIRCH. It includes the whole CF tree, so that `partial_fit` can resume."""

import numpy as np
from sklearn.base import BaseEstimator

from gpuclust._cluster.birch.protocol import CFTreeArrays
from gpuclust._serialization.schema import (
    ESTIMATOR_FIELDS,
    FLOAT_DTYPES,
    Field,
    FieldValues,
    Schema,
    check_field,
    is_in_range,
)
from gpuclust._utils.validation import MAX_ABS_VALUE

_MIN_NODE_CAPACITY = 4  # three entries, plus one that triggers a split


def _pack_fields(model: BaseEstimator) -> FieldValues:
    tree = CFTreeArrays(*model._tree)
    return {
        "entry_counts": tree.counts,
        "entry_means": tree.means,
        "entry_deviations": tree.deviations,
        "entry_children": tree.children,
        "node_entries": tree.node_entries,
        "root": tree.root,
        "cost_limit": model._cost,
    }


def _check_tree_structure(tree: CFTreeArrays) -> None:
    """Every entry is in one node, every node is under one entry, and all the leaves are on one level."""
    occupied_mask, (node_count, node_capacity) = tree.node_entries >= 0, tree.node_entries.shape
    check_field(
        node_capacity >= _MIN_NODE_CAPACITY and occupied_mask[:, 0].all() and not occupied_mask[:, -1].any(),
        "a node's size",
    )
    check_field(
        (occupied_mask[:, 1:] <= occupied_mask[:, :-1]).all() and tree.node_entries.min() == -1,
        "node_entries",
    )
    check_field(
        np.array_equal(np.sort(tree.node_entries[occupied_mask]), np.arange(len(tree.children))),
        "node_entries",
    )
    child_nodes = np.append(tree.children[tree.children != -1], tree.root)
    check_field(
        tree.root >= 0 and np.array_equal(np.sort(child_nodes), np.arange(node_count)), "entry_children"
    )
    level, visited_count = np.array([tree.root]), 0
    while level.min() >= 0:
        visited_count = visited_count + len(level)
        level = tree.children[tree.node_entries[level][occupied_mask[level]]]
    check_field(visited_count == node_count and level.max() == -1, "the tree's depth")


def _unpack_fields(values: FieldValues) -> FieldValues:
    tree = CFTreeArrays(
        counts=values["entry_counts"],
        means=values["entry_means"],
        deviations=values["entry_deviations"],
        children=values["entry_children"],
        node_entries=values["node_entries"],
        root=values["root"],
    )
    _check_tree_structure(tree)
    check_field(
        is_in_range(tree.counts, 1, 2**63) and is_in_range(tree.deviations, 0, np.inf), "an entry's count"
    )
    # A mean of accepted rows can round to just above their limit.
    check_field(tree.means.size and is_in_range(abs(tree.means), 0, 2 * MAX_ABS_VALUE), "entry_means")
    check_field(values["threshold_"] >= 0 and values["cost_limit"] >= 0, "threshold_")
    subcluster_count = len(values["subcluster_centers_"])
    check_field(subcluster_count == (tree.children < 0).sum(), "subcluster_centers_")
    return {"_tree": tuple(tree), "_cost": values["cost_limit"], "_n_features_out": subcluster_count}


SCHEMA = Schema(
    ESTIMATOR_FIELDS
    | {
        "labels_": Field("int64", "n", optional=True),
        "threshold_": Field(float),
        "subcluster_centers_": Field(FLOAT_DTYPES, "md"),
        "subcluster_labels_": Field("int64", "m"),
        "subcluster_counts_": Field("int64", "m"),
        "subcluster_linear_sums_": Field("float64", "md"),
        "subcluster_squared_sums_": Field("float64", "m"),
        "subcluster_radii_": Field("float64", "m"),
        "entry_counts": Field("float64", "e"),
        "entry_means": Field("float64", "ed"),
        "entry_deviations": Field("float64", "e"),
        "entry_children": Field("int32", "e"),
        "node_entries": Field("int32", "ts"),
        "root": Field(int),
        "cost_limit": Field(float),
    },
    _pack_fields,
    _unpack_fields,
)
