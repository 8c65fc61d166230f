"""Every linkage but single in one kernel call, over a `RowCache`.

A reducible linkage follows the chain of nearest neighbors until two are mutual. That finishes one region
before the next, so few clusters need a row at once. Centroid and median linkage take the closest pair from a
queue, as `make_sequential_merge_kernel` does.

Murtagh, "A survey of recent advances in hierarchical clustering algorithms", 1983.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.centroid_linkage import compute_centroid_difference
from gpuclust_kernels.agnes.clusters import (
    CENTROID,
    WARD,
    Clusters,
    MergeLog,
    apply_merge,
    build_queue,
    compute_merge_fraction,
    compute_pair_rank,
    order_by_weight,
    set_nearest,
    update_queue,
)
from gpuclust_kernels.agnes.common import NONE, load_int
from gpuclust_kernels.agnes.cpu_row_cache import (
    RowCache,
    clear_cache,
    combine_rows,
    compact_cache,
    compute_ward_factor,
    lower_distance,
    refresh_row,
)
from gpuclust_kernels.agnes.cpu_row_source import RowSource, find_lane_minima, load_distances, should_compact
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, set_item
from gpuclust_kernels.runtime.lanes import LANES, ballot, find_lowest_bit, lane_min
from gpuclust_kernels.runtime.primitives import Array, Number

N_VALUE_ROWS, N_INDEX_ROWS, N_WORD_ROWS = 4, 12, 3  # of `_split_scratch`, apart from the cached rows
RANK_STEPS = 8  # the cost of breaking a tie; a step is one entry of a row or one column of a centroid

# The numbers of clusters and of slots, and the next cluster to examine or NONE before the first search.
type Cursor = tuple[int, int, int]


class Centroids(NamedTuple):
    """As in `CentroidState`. Only Ward, centroid and median linkage read them."""

    anchors: Array
    offsets: Array


@inline
def _has_valid_nearest(clusters: Clusters, cluster: int) -> bool:
    nearest = load_int(clusters.nearest, cluster)
    return nearest != NONE and get_item(clusters.changed_at, nearest) <= get_item(
        clusters.searched_at, cluster
    )


@inline
def _is_nearest(clusters: Clusters, cluster: int, other: int) -> bool:
    """Whether `other` is known to be the nearest of `cluster`."""
    return load_int(clusters.nearest, cluster) == other and _has_valid_nearest(clusters, cluster)


@inline
def _refine_entry(clusters: Clusters, centroids: Centroids, query: int, other: int, entry: float) -> float:
    """The distance of two clusters, given their `entry` of the `RowCache`."""
    if clusters.linkage < WARD:
        return entry
    if _is_nearest(clusters, other, query):
        return get_item(clusters.distances, other)
    distance = 0.0
    for column in range(centroids.anchors.shape[1]):
        difference = compute_centroid_difference(centroids, query, other, column)
        distance += difference * difference
    if clusters.linkage == WARD:
        distance *= compute_ward_factor(get_item(clusters.weights, query), get_item(clusters.weights, other))
    return distance


@inline
def _search_row(
    source: RowSource,
    entries: Array,
    start: int,
    side: int,
    clusters: Clusters,
    centroids: Centroids,
    query: int,
) -> tuple[float, int, int]:
    """The distance and index of the nearest cluster of `query`, and the number of entries refined.

    Its refreshed row is at `start`. The least entries come first, then any within their distance.
    """
    nearest: Number
    rank: Number
    minima = find_lane_minima(source, entries, start, 0, side)
    low, high, distance, nearest, rank = -1.0, lane_min(minima), math.inf, np.int64(NONE), np.int64(0)
    n_refined = 0
    while low < high < math.inf:
        lanes = ballot(minima <= high)
        while lanes != 0:
            for slot in range(find_lowest_bit(lanes), side, LANES):
                entry = get_item(entries, start + slot)
                if entry <= high and low < max(entry, get_item(source.floors, slot)) <= min(high, distance):
                    other = load_int(source.rows, slot)
                    other_distance = _refine_entry(clusters, centroids, query, other, entry)
                    other_rank, n_refined = compute_pair_rank(clusters, query, other), n_refined + 1
                    if other_distance < distance or (other_distance == distance and other_rank < rank):
                        distance, nearest, rank = other_distance, other, other_rank
            lanes &= lanes - 1
        low, high = high, distance
    return distance, nearest, n_refined


@inline
def _split_scratch(
    linkage: int, values: Array, indices: Array, words: Array
) -> tuple[Clusters, RowCache, Array]:
    """Python takes longer to create and pass these views than a small fit takes."""
    n = words.shape[1]
    clusters = Clusters(
        indices[:n],
        values[0],
        indices[n:],
        indices[2 * n :],
        values[1],
        words[0],
        indices[3 * n :],
        indices[4 * n :],
        linkage,
    )
    cache = RowCache(
        values[N_VALUE_ROWS:],
        values.shape[1],
        values[2],
        words[1],
        words[2],
        values[3],
        indices[5 * n :],
        indices[6 * n :],
        indices[7 * n :],
        indices[8 * n :],
        indices[9 * n :],
    )
    return clusters, cache, indices[10 * n :]


@inline
def _reset_clusters(clusters: Clusters, weights: Array, previous: Array) -> None:
    for row in range(len(weights)):
        set_item(clusters.weights, row, weights[row])
        set_item(clusters.ids, row, row)
        set_item(clusters.last_merges, row, NONE)
        set_item(clusters.nearest, row, NONE)
        set_item(clusters.changed_at, row, 0)
        set_item(previous, row, row)


@inline
def _fill_queue(source: RowSource, scratch: Array, clusters: Clusters, queue: Array) -> None:
    """Give each row a lower bound on its distance to the later rows."""
    n_rows = len(source.values)
    for row in range(n_rows):
        start = row & -LANES
        load_distances(source, row, start, n_rows, scratch, np.int64(0))
        for slot in range(start, row + 1):
            set_item(scratch, slot, math.inf)
        distance = lane_min(find_lane_minima(source, scratch, 0, start, n_rows))
        set_item(clusters.distances, row, lower_distance(distance))
        set_item(clusters.ranks, row, NONE)
        set_item(queue, n_rows + row, row)
    build_queue(clusters, queue)


@inline
def _join_centroids(clusters: Clusters, centroids: Centroids, kept: int, removed: int) -> None:
    fraction, n_dims = compute_merge_fraction(clusters, kept, removed), centroids.offsets.shape[1]
    for column in range(n_dims):
        shift = compute_centroid_difference(centroids, removed, kept, column) * fraction
        index = kept * n_dims + column
        set_item(centroids.offsets, index, get_item(centroids.offsets, index) + shift)


@kernel
def merge_cached_rows(
    source: RowSource,
    linkage: int,
    weights: Array,
    anchors: Array,
    offsets: Array,
    merge_log: MergeLog,
    values: Array,
    indices: Array,
    words: Array,
    cursor: Cursor,
    budget: int,
) -> Cursor:
    """Merge the rows of `source` until one cluster remains or `budget` steps are spent. Return the cursor.

    Its last entry is NONE if a search failed, because distances are not finite. `anchors` and the zeroed
    `offsets` are the `Centroids`. The scratch space is `values`, N_VALUE_ROWS + n_rows rows by slot;
    `indices`, N_INDEX_ROWS * n_rows int32; and `words`, int64 of shape (N_WORD_ROWS, n_rows).

    A chain stores each cluster's predecessor in `queue`. That is only a hint of where to continue, because
    rounding can make a chain revisit a cluster.
    """
    clusters, cache, queue = _split_scratch(linkage, values, indices, words)
    centroids = Centroids(anchors, offsets)
    (n_clusters, side, query), is_reducible = cursor, linkage < CENTROID
    clock = len(weights) - n_clusters
    if query == NONE:
        query = 0
        _reset_clusters(clusters, weights, queue)
        clear_cache(cache, source, clusters)
        if not is_reducible:
            _fill_queue(source, cache.entries, clusters, queue)
    while budget > 0:
        query = query if is_reducible else load_int(queue, 1)
        if _has_valid_nearest(clusters, query):
            other, distance = load_int(clusters.nearest, query), get_item(clusters.distances, query)
            if is_reducible and not _is_nearest(clusters, other, query):
                set_item(queue, other, query)
                query = other
            else:
                kept, removed = order_by_weight(clusters, query, other)
                for cluster in (kept, removed):
                    refresh_row(cache, source, clusters.linkage, cluster, side, clock)
                n_clusters, clock = n_clusters - 1, clock + 1
                combine_rows(cache, source, clusters, kept, removed, distance, side, clock)
                _join_centroids(clusters, centroids, kept, removed)
                apply_merge(clusters, merge_log, kept, removed, distance, clock)
                if n_clusters == 1:
                    break
                if should_compact(source, n_clusters, side):
                    side = compact_cache(cache, source, side)
                if is_reducible:
                    query = load_int(queue, other)
                    query = kept if get_item(clusters.ids, query) == NONE else query
                else:
                    update_queue(clusters, queue, removed)
                    query = kept
        start = refresh_row(cache, source, clusters.linkage, query, side, clock)
        distance, nearest, n_refined = _search_row(
            source, cache.entries, start, side, clusters, centroids, query
        )
        if nearest == NONE:
            return n_clusters, side, int(np.int64(NONE))
        budget -= side + n_refined * (RANK_STEPS + offsets.shape[1])
        set_nearest(clusters, query, distance, nearest)
        set_item(clusters.searched_at, query, clock)
        if not is_reducible:
            update_queue(clusters, queue, query)
    return n_clusters, side, query
