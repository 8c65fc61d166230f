"""The k nearest neighbors by a brute-force scan, unless a BVH prunes enough pairs to be faster."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpuclust._backends.data import Array, Rows
from gpuclust._distances.filter import DistanceFilter
from gpuclust._neighbors.bvh import SpatialIndex
from gpuclust._neighbors.knn import find_nearest_in_tree
from gpuclust_kernels.runtime.lanes import LANES

PILOT_QUERIES, PILOT_BATCH_VALUES = 32, 2**24


class ScanSearch(Protocol):
    """A target's brute-force search of the rows of a `DistanceFilter`."""

    pilot_leaf_count: int  # leaves that the pilot run samples

    def find_nearest(self, queries: Rows, has_indices: bool) -> tuple[Array, Array, Array]:
        """As `dispatch.find_k_nearest`, and the queries that overflowed their candidate lists."""


def select_rows(distance_filter: DistanceFilter, rows: Rows, values: Array) -> Rows:
    """`values` are some of `rows`."""
    return distance_filter.backend.add_row_moments(
        Rows(values, rows.min_abs, rows.max_abs), distance_filter.metric
    )


def make_shuffled_order(distance_filter: DistanceFilter) -> Array:
    """A permutation whose prefixes sample the rows evenly: its stride cuts them at the golden ratio."""
    n_rows = len(distance_filter.X)
    stride = round(n_rows * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, n_rows) != 1:
        stride += 1
    return (distance_filter.backend.xp.arange(n_rows, dtype=np.int64) * stride % n_rows).astype(np.int32)


def _estimate_visited_fraction(index: SpatialIndex, search: ScanSearch, queries: Rows) -> float:
    """The fraction of sampled leaves whose boxes lie within the k-th distance of sampled queries."""
    distance_filter, tree, xp = index.distance_filter, index.tree, index.backend.xp
    sampled_rows = xp.arange(0, len(queries), math.ceil(len(queries) / PILOT_QUERIES))
    sample = select_rows(distance_filter, queries, index.backend.take(queries.values, sampled_rows))
    _, kth_distances, overflowed = search.find_nearest(sample, has_indices=False)
    kth_distances[overflowed] = 0  # the tree would have to search for these anyway
    radii = xp.asarray(
        [distance_filter.metric_ops.to_approx_distance(distance, 2.0) for distance in kth_distances.tolist()]
    )
    n_leaves, points = len(tree.order) // LANES, distance_filter.preprocess_rows(sample)[0][:, None]
    boxes = tree.boxes.reshape(-1, 2, tree.n_dims)[tree.first_leaf :][
        : n_leaves : math.ceil(n_leaves / search.pilot_leaf_count)
    ]
    batch_size, visit_count = max(1, PILOT_BATCH_VALUES // boxes.size), 0
    for batch in (slice(start, start + batch_size) for start in range(0, len(sample), batch_size)):
        differences = points[batch] - xp.clip(points[batch], boxes[:, 0], boxes[:, 1])
        visit_count += int((xp.linalg.norm(differences, axis=2) <= radii[batch, None]).sum())
    return visit_count / (len(sample) * len(boxes))


def find_nearest_by_scan(
    make_search: Callable[[DistanceFilter, int], ScanSearch],
    distance_filter: DistanceFilter,
    queries: Rows,
    k: int,
    has_indices: bool,
    max_visited_fraction: float,
) -> tuple[Array, Array]:
    """See `dispatch.find_k_nearest`. Queries that overflow the scan's candidate lists take the tree.

    All do if a pilot run visits less than `max_visited_fraction` of the leaves. A value of 0 skips that run.
    """
    backend, X, metric = distance_filter.backend, distance_filter.X, distance_filter.metric
    search, index = make_search(distance_filter, k), None
    if max_visited_fraction > 0:
        index = SpatialIndex(backend, X, queries, metric, None)
        if (fraction := _estimate_visited_fraction(index, search, queries)) < max_visited_fraction:
            del search
            return find_nearest_in_tree(index, queries, k, has_indices, fraction)
    indices, distances, overflowed = search.find_nearest(queries, has_indices)
    del search
    if len(overflowed):
        index = index or SpatialIndex(backend, X, queries, metric, None)
        if len(overflowed) == len(queries):
            del indices, distances
            return find_nearest_in_tree(index, queries, k, has_indices)
        remaining = select_rows(distance_filter, queries, backend.take(queries.values, overflowed))
        remaining_indices, distances[overflowed] = find_nearest_in_tree(index, remaining, k, has_indices)
        if has_indices:
            indices[overflowed] = remaining_indices
    return indices, distances
