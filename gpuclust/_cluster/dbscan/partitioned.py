"""DBSCAN on a Dask cluster, by spatial partitioning with halos.

Each region holds its own rows and a halo of the rows within `eps` of it, so it has every neighbor of its own
rows. The owners of the halo rows report which of them are core, and the region then links its core rows. The
ID of such a local component is its lowest row index, and local components that share a row form one cluster.
Rows keep their order throughout, so the labels equal those of an in-memory fit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from dask import compute, delayed

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Metric
from gpuclust._cluster.dbscan import regions
from gpuclust._cluster.dbscan.algorithm import compute_neighbor_weights, mark_noise
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._execution.dask_data import DaskData, concatenate_blocks, persist_tasks
from gpuclust._execution.partition import Partition
from gpuclust._execution.stats import compute_dataset_stats
from gpuclust._neighbors.dispatch import make_neighborhoods
from gpuclust._neighbors.protocol import NO_LABEL, Neighborhoods
from gpuclust._utils.arrays import to_host
from gpuclust._utils.validation import check_rows

SAMPLES_PER_REGION, MAX_SAMPLED_VALUES = 256, 2**22


class DbscanConfig(NamedTuple):
    metric: Metric
    eps: float
    min_samples: int
    backend: str | None
    resources: ResourceEstimate


class Region(NamedTuple):
    rows: np.ndarray  # global row indices, ascending
    values: np.ndarray
    weights: np.ndarray
    owned: np.ndarray
    shared: np.ndarray  # whether another region also holds the row


class RowValues(NamedTuple):
    """A value for each of some global row indices."""

    rows: np.ndarray
    values: np.ndarray


def _sample_coordinates(partition: Partition, metric: Metric, stride: int) -> np.ndarray:
    rows = np.random.default_rng(partition.first_row).integers(
        len(partition), size=-(-len(partition) // stride)
    )
    return regions.compute_coordinates(to_host(partition.values[rows]), metric)


def _split_partition(
    partition: Partition, metric: Metric, split: regions.Split | int, radius: float
) -> dict[int, Region]:
    values, weights = to_host(partition.values), np.broadcast_to(partition.get_weights(), len(partition))
    all_rows, points = np.arange(len(partition)), regions.compute_coordinates(values, metric)
    assignments = list(
        regions.assign_to_regions(split, points, radius, all_rows, np.ones(len(partition), bool))
    )
    shared = np.bincount(np.concatenate([rows for _, rows, _ in assignments])) > 1
    return {
        region_index: Region(partition.first_row + rows, values[rows], weights[rows], owned, shared[rows])
        for region_index, rows, owned in assignments
    }


def _concatenate_regions(*fragments: Region) -> Region:
    return Region(*map(np.concatenate, zip(*fragments, strict=True)))


def _build_graph(region: Region, config: DbscanConfig) -> tuple[Backend, Neighborhoods, np.ndarray]:
    hint = "Cut X into more chunks, or lower eps: a region must hold every row within eps of it."
    backend = select_backend_checked(region.values, config.backend, config.resources, hint)
    rows = check_rows(backend, region.values, config.metric, "X")
    graph = make_neighborhoods(backend, rows, config.metric, config.eps)
    return backend, graph, backend.to_host(graph.order)


def _scatter_to_host(backend: Backend, graph: Neighborhoods, values: Any) -> np.ndarray:
    return backend.to_host(backend.scatter_to_rows(graph.order, values, np.int32))


def _find_core(region: Region, config: DbscanConfig) -> np.ndarray:
    """Return the core mask, which is final only for owned rows: a halo row may have neighbors elsewhere."""
    if not len(region.rows):
        return np.zeros(0, bool)
    backend, graph, _ = _build_graph(region, config)
    weights = None if (region.weights == 1).all() else backend.to_device(region.weights)
    is_core = compute_neighbor_weights(backend, graph, weights, config.min_samples) >= config.min_samples
    return _scatter_to_host(backend, graph, is_core.astype(np.int32)) > 0


def _export_shared_rows(region: Region, values: np.ndarray, mask: np.ndarray) -> RowValues:
    """Return the `values` of the rows in `mask` that `region` owns and other regions also hold."""
    mask = mask & region.owned & region.shared
    return RowValues(region.rows[mask], values[mask])


def _update_halo(region: Region, values: np.ndarray, tables: tuple[RowValues, ...]) -> np.ndarray:
    """Return `values` with each halo row's entry replaced by its owner's, from `tables`."""
    values, halo = values.copy(), np.flatnonzero(~region.owned)
    for table in tables:
        _, halo_indices, table_indices = np.intersect1d(
            region.rows[halo], table.rows, assume_unique=True, return_indices=True
        )
        values[halo[halo_indices]] = table.values[table_indices]
    return values


def _find_local_components(
    region: Region, config: DbscanConfig, is_core: np.ndarray, *owner_tables: RowValues
) -> np.ndarray:
    """Return the ID of each core row's local component, and -1 for other rows."""
    if not (is_core := _update_halo(region, is_core, owner_tables)).any():
        return np.full(len(is_core), -1)
    backend, graph, order = _build_graph(region, config)
    return np.where(
        is_core,
        region.rows[
            _scatter_to_host(backend, graph, graph.find_components(backend.to_device(is_core[order])))
        ],
        -1,
    )


def _find_component_edges(
    region: Region, local_components: np.ndarray, *owner_tables: RowValues
) -> np.ndarray:
    """Return the pairs of local components that share a row, and a self-loop for each component."""
    owner_components = _update_halo(region, local_components, owner_tables)
    component_ids = region.rows[local_components == region.rows]
    pairs = np.unique(
        np.column_stack([local_components, owner_components])[local_components != owner_components], axis=0
    )
    return np.concatenate([pairs, np.column_stack([component_ids, component_ids])])


def _label_components(*edges: np.ndarray) -> RowValues:
    """Return each local component's label. SciPy numbers by first node, which is the lowest core row."""
    component_ids, endpoints = np.unique(np.concatenate(edges), return_inverse=True)
    endpoints = endpoints.reshape(-1, 2)
    graph = scipy.sparse.coo_array(
        (np.ones(len(endpoints), bool), tuple(endpoints.T)), (len(component_ids), len(component_ids))
    )
    return RowValues(component_ids, scipy.sparse.csgraph.connected_components(graph, directed=False)[1])


def _label_region(
    region: Region,
    config: DbscanConfig,
    local_components: np.ndarray,
    clusters: RowValues,
    block_ends: np.ndarray,
) -> list[Any]:
    """Return, for each input block, the indices, labels and core mask of the rows that `region` owns."""
    is_core, labels = local_components >= 0, np.full(len(local_components), NO_LABEL, np.int32)
    labels[is_core] = clusters.values[clusters.rows.searchsorted(local_components[is_core])]
    if is_core.any() and (query_mask := region.owned & ~is_core).any():
        backend, graph, order = _build_graph(region, config)
        min_labels = graph.find_min_neighbor_label(
            backend.to_device(labels[order]), backend.to_device(query_mask[order])
        )
        labels = np.where(query_mask, _scatter_to_host(backend, graph, min_labels), labels)
    owned = [array[region.owned] for array in (region.rows, mark_noise(labels), is_core)]
    return list(
        zip(*(np.split(array, owned[0].searchsorted(block_ends[:-1])) for array in owned), strict=True)
    )


def _assemble_block(first: int, size: int, *fragments: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the core row indices of one input block."""
    labels, is_core = np.empty(size, np.int64), np.empty(size, bool)
    for rows, min_labels, core_mask in fragments:
        labels[rows - first], is_core[rows - first] = min_labels, core_mask
    return labels, first + np.flatnonzero(is_core)


def _make_region_tasks(data: DaskData, config: DbscanConfig) -> list[Any]:
    (n_rows, n_features), region_indices = data.shape, range(len(data.partitions))
    stride = max(
        1, n_rows // min(SAMPLES_PER_REGION * len(region_indices), max(1, MAX_SAMPLED_VALUES // n_features))
    )
    radius = regions.compute_halo_width(config.eps, config.metric, n_features)
    split = regions.plan_splits(
        np.concatenate(data.map(_sample_coordinates, config.metric, stride)), radius, region_indices
    )
    assignments = data.map_delayed(_split_partition, config.metric, split, radius)
    return [
        delayed(_concatenate_regions)(*(fragments[region_index] for fragments in assignments))
        for region_index in regions.list_regions(split)
    ]


def _make_block_tasks(data: DaskData, config: DbscanConfig) -> list[Any]:
    """Return a delayed `_assemble_block` for each input block."""
    region_tasks = _make_region_tasks(data, config)
    config = delayed(config, traverse=False)
    block_ends = data.sizes.cumsum()
    core_masks = [delayed(_find_core)(region, config) for region in region_tasks]
    exported = [
        delayed(_export_shared_rows)(region, is_core, is_core)
        for region, is_core in zip(region_tasks, core_masks, strict=True)
    ]
    local_components = [
        delayed(_find_local_components)(region, config, is_core, *exported)
        for region, is_core in zip(region_tasks, core_masks, strict=True)
    ]
    paired = list(zip(region_tasks, local_components, strict=True))
    exported = [
        delayed(_export_shared_rows)(region, components, components >= 0) for region, components in paired
    ]
    clusters = delayed(_label_components)(
        *(delayed(_find_component_edges)(region, components, *exported) for region, components in paired)
    )
    labeled = [
        delayed(_label_region)(region, config, components, clusters, block_ends)
        for region, components in paired
    ]
    return [
        delayed(_assemble_block)(int(end - size), int(size), *(fragments[block] for fragments in labeled))
        for block, (size, end) in enumerate(zip(data.sizes, block_ends, strict=True))
    ]


def _get_core_values(partition: Partition, result: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return to_host(partition.values[result[1] - partition.first_row])


def run_partitioned_dbscan(
    data: DaskData, config: DbscanConfig, on_progress: Callable[[], None]
) -> tuple[Any, Any, Any]:
    """Return the labels, core row indices and core rows, as lazy arrays with a chunk for each block."""
    compute_dataset_stats(data, config.metric)
    on_progress()
    results = persist_tasks(_make_block_tasks(data, config), force=True)
    counts = compute(*(delayed(len)(result[1]) for result in results))
    on_progress()
    empty, no_values = np.empty(0, np.int64), np.empty((0, data.shape[1]), data.dtype)
    values = [
        delayed(_get_core_values)(partition, result) if n_rows else delayed(no_values)
        for partition, result, n_rows in zip(data.make_unpersisted_partitions(), results, counts, strict=True)
    ]
    return (
        concatenate_blocks([result[0] for result in results], data.sizes.tolist(), empty),
        concatenate_blocks([result[1] for result in results], counts, empty),
        concatenate_blocks(values, counts, no_values),
    )
