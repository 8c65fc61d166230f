"""BIRCH on partitions. Out of core they feed one tree; on Dask their separate trees are merged."""

from functools import partial

import numpy as np

from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.birch.algorithm import CFTreeBuilder, make_empty_tree
from gpuclust._cluster.birch.dispatch import select_tree_class
from gpuclust._cluster.birch.protocol import CFTreeArrays, MergeLimits
from gpuclust._execution.out_of_core import OutOfCoreData
from gpuclust._execution.partition import Partition, PartitionedData

TreeState = tuple[CFTreeArrays, MergeLimits]


def _make_builder(backend: str | None, initial: TreeState, max_subclusters: int) -> CFTreeBuilder:
    return CFTreeBuilder(
        select_tree_class(choose_backend(backend, DispatchCost(False, 0, 0))), *initial, max_subclusters
    )


def _get_host_rows(partition: Partition) -> np.ndarray:
    return partition.backend.to_host(partition.get_rows(Metric("euclidean")).values)


def _build_partition_tree(partition: Partition, initial: TreeState, max_subclusters: int) -> TreeState:
    builder = _make_builder(partition.backend.name, initial, max_subclusters)
    builder.add_rows(_get_host_rows(partition))
    return builder.to_arrays(), builder.limits


def _merge_trees(backend: str | None, max_subclusters: int, first: TreeState, second: TreeState) -> TreeState:
    """Merge under the larger of the two trees' limits, which the subclusters of both satisfy."""
    builder = _make_builder(backend, (first[0], MergeLimits(*map(max, first[1], second[1]))), max_subclusters)
    builder.add_tree(second[0])
    return builder.to_arrays(), builder.limits


def grow_tree_over_partitions(
    data: PartitionedData, backend: str | None, initial: TreeState, max_subclusters: int
) -> TreeState:
    """Return a copy of the tree in `initial` with every row of `data` inserted, and its final limits."""
    if isinstance(data, OutOfCoreData):
        builder = _make_builder(backend, initial, max_subclusters)
        data.map(lambda partition: builder.add_rows(_get_host_rows(partition)))
        return builder.to_arrays(), builder.limits
    tree, limits = initial
    merge = partial(_merge_trees, backend, max_subclusters)
    empty = make_empty_tree(data.shape[1], tree.node_entries.shape[1] - 1)
    grown = data.reduce(merge, _build_partition_tree, (empty, limits), max_subclusters)
    return merge(initial, grown) if len(tree.counts) else grown
