"""Merges along the edges of a connectivity graph, one pair at a time, on one thread.

Edge ``e`` has the half-edges ``2e`` and ``2e + 1``. Each cluster links its half-edges in a list, so a merge
allocates nothing. A cluster's *slot* is one of its rows. Both kernels resume where their last call stopped.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.agnes.clusters import COMPLETE, MEDIAN, WARD, WEIGHTED
from gpuclust_kernels.agnes.common import NONE
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.primitives import Array

SINGLE = -1  # the linkage that has no entry in LINKAGE_CODES
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Heap(NamedTuple):
    """A binary min-heap of (key, item) pairs."""

    keys: Array
    items: Array
    size: Array  # (1,)


class Adjacency(NamedTuple):
    heads: Array  # per cluster: its first half-edge, or NONE
    successors: Array  # per half-edge: the next in its list, or NONE
    targets: Array  # per half-edge: the cluster at its other end


class MergeLog(NamedTuple):
    """Per merge: the slots of its two clusters, and their linkage distance."""

    firsts: Array
    seconds: Array
    distances: Array


@inline
def _is_before(key: float, item: int, other_key: float, other_item: int) -> bool:
    return (key < other_key) | ((key == other_key) & (item < other_item))


@inline
def _push_entry(heap: Heap, key: float, item: int) -> None:
    index = heap.size[0]
    heap.size[0] += 1
    while index > 0:
        parent = (index - 1) >> 1
        if not _is_before(key, item, heap.keys[parent], heap.items[parent]):
            break
        heap.keys[index], heap.items[index], index = heap.keys[parent], heap.items[parent], parent
    heap.keys[index], heap.items[index] = key, item


@inline
def _pop_entry(heap: Heap) -> tuple[float, int]:
    keys, items, size = heap.keys, heap.items, heap.size[0] - 1
    first_key, first_item, key, item, index = keys[0], items[0], keys[size], items[size], 0
    heap.size[0] = size
    while 2 * index + 1 < size:
        child = 2 * index + 1  # `child + 1` may be the entry that is being moved, which ends the loop
        child += _is_before(keys[child + 1], items[child + 1], keys[child], items[child])
        if not _is_before(keys[child], items[child], key, item):
            break
        keys[index], items[index], index = keys[child], items[child], child
    keys[index], items[index] = key, item
    return first_key, first_item


@inline
def _prepend_half_edge(graph: Adjacency, cluster: int, half_edge: int) -> None:
    graph.successors[half_edge], graph.heads[cluster] = graph.heads[cluster], half_edge


@kernel
def link_half_edges(graph: Adjacency) -> None:
    """Fill the lists, whose `heads` start as NONE."""
    for half_edge in range(len(graph.targets)):
        _prepend_half_edge(graph, graph.targets[half_edge ^ 1], half_edge)


class EdgeState(NamedTuple):
    """For the linkages that combine the lengths of edges. A cluster is its slot.

    Edges are numbered by their initial length. Where two become parallel, the shorter absorbs the other and
    can only grow, so its initial length, or its key in `heap`, stays a lower bound.
    """

    graph: Adjacency
    initial_lengths: Array
    lengths: Array  # NaN for a removed edge
    cursor: Array  # (1,): the first edge that has not yet been taken in initial order
    heap: Heap  # of the edges that had grown when they were taken
    buckets: Array  # a hash table from two clusters to their edge; its length is a power of two
    bucket_successors: Array  # per edge
    list_sizes: Array  # per cluster: at least the length of its list
    weights: Array  # per cluster
    linkage: int


@inline
def _get_bucket(state: EdgeState, edge: int) -> np.int64:
    a, b = state.graph.targets[2 * edge], state.graph.targets[2 * edge + 1]
    key = np.uint64(np.int64(max(a, b)) << 32 | min(a, b)) * HASH_MULTIPLIER
    return np.int64(key >> np.uint64(32)) & (len(state.buckets) - 1)


@inline
def _insert_edge(state: EdgeState, edge: int) -> None:
    bucket = _get_bucket(state, edge)
    state.bucket_successors[edge], state.buckets[bucket] = state.buckets[bucket], edge


@inline
def _unlink_edge(state: EdgeState, edge: int) -> None:
    bucket, successors = _get_bucket(state, edge), state.bucket_successors
    previous = state.buckets[bucket]
    if previous == edge:
        state.buckets[bucket] = successors[edge]
        return
    while successors[previous] != edge:
        previous = successors[previous]
    successors[previous] = successors[edge]


@inline
def _find_parallel_edge(state: EdgeState, edge: int) -> int:
    """Return the edge in the hash table that joins the same clusters as `edge`, or NONE."""
    targets, other = state.graph.targets, state.buckets[_get_bucket(state, edge)]
    a, b = targets[2 * edge], targets[2 * edge + 1]
    while other != NONE:
        c, d = targets[2 * other], targets[2 * other + 1]
        if (a == c and b == d) or (a == d and b == c):
            break
        other = state.bucket_successors[other]
    return other


@kernel
def index_edges(state: EdgeState) -> None:
    """Fill the hash table, whose `buckets` start as NONE."""
    for edge in range(len(state.lengths)):
        _insert_edge(state, edge)


@inline
def _take_shortest_edge(state: EdgeState) -> int:
    heap, lengths = state.heap, state.lengths
    while True:
        edge = state.cursor[0]
        if edge < len(lengths) and (
            heap.size[0] == 0 or _is_before(state.initial_lengths[edge], edge, heap.keys[0], heap.items[0])
        ):
            key, state.cursor[0] = state.initial_lengths[edge], edge + 1
        else:
            key, edge = _pop_entry(heap)
        if lengths[edge] == key:
            return edge
        if lengths[edge] > key:
            _push_entry(heap, lengths[edge], edge)


@inline
def _combine_lengths(linkage: int, a: float, a_weight: float, b: float, b_weight: float) -> float:
    if linkage == SINGLE or a == b:
        return min(a, b)
    if linkage == COMPLETE:
        return max(a, b)
    mean = (a + b) / 2 if linkage == WEIGHTED else (a_weight * a + b_weight * b) / (a_weight + b_weight)
    return max(mean, min(a, b))  # rounding must not shorten the edge


@inline
def _move_edges(state: EdgeState, source: int, destination: int) -> None:
    graph, lengths, weights = state.graph, state.lengths, state.weights
    following = graph.heads[source]
    while following != NONE:
        half_edge, edge, following = following, following >> 1, graph.successors[following]
        if math.isnan(lengths[edge]):
            continue
        _unlink_edge(state, edge)
        graph.targets[half_edge ^ 1] = destination
        other = _find_parallel_edge(state, edge)
        if other != NONE:
            length = _combine_lengths(
                state.linkage, lengths[edge], weights[source], lengths[other], weights[destination]
            )
            if _is_before(lengths[other], other, lengths[edge], edge):
                lengths[other], lengths[edge] = length, math.nan
                continue
            lengths[edge], lengths[other] = length, math.nan
            _unlink_edge(state, other)
        _insert_edge(state, edge)
        _prepend_half_edge(graph, destination, half_edge)


@kernel
def merge_by_edges(start: int, stop: int, state: EdgeState, log: MergeLog) -> None:
    """Make the merges from `start` to `stop`. Only the shorter list moves, so all take O(E log E) time.

    Dhulipala et al., "Hierarchical agglomerative graph clustering in nearly-linear time", 2021.
    """
    for merge in range(start, stop):
        edge = _take_shortest_edge(state)
        kept, removed = state.graph.targets[2 * edge], state.graph.targets[2 * edge + 1]
        if state.list_sizes[kept] < state.list_sizes[removed]:
            kept, removed = removed, kept
        log.firsts[merge], log.seconds[merge], log.distances[merge] = kept, removed, state.lengths[edge]
        state.lengths[edge] = math.nan
        _unlink_edge(state, edge)
        _move_edges(state, removed, kept)
        state.list_sizes[kept] += state.list_sizes[removed]
        state.weights[kept] += state.weights[removed]


class CentroidState(NamedTuple):
    """For the linkages that compare centroids. A cluster is a node of the tree, so it never changes.

    Each node is in `heap` at most once, with its distance to the nearest of its neighbors of lower number.
    If that neighbor has since been merged, the key is a lower bound.
    """

    graph: Adjacency  # a target may be a merged node
    distances: Array  # per half-edge whose target has the lower number: the squared height
    heap: Heap
    nearest: Array  # per node, like the next three
    parents: Array  # a union-find; an unmerged node is its own parent
    visitors: Array  # the last node whose list was given this one
    slots: Array
    anchors: Array  # (n_rows, n_features): the rows. A centroid is its slot's anchor plus its offset
    offsets: Array
    weights: Array  # per slot
    linkage: int


@inline
def _find_root(parents: Array, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@inline
def _get_centroid_diff(state: CentroidState, a: int, b: int, column: int) -> float:
    i, j, k = np.uint64(a), np.uint64(b), np.uint64(column)
    anchor_diff = np.float64(state.anchors[i, k]) - np.float64(state.anchors[j, k])
    return anchor_diff + (state.offsets[i, k] - state.offsets[j, k])


@inline
def _compute_squared_height(state: CentroidState, a: int, b: int) -> float:
    """`a` and `b` are slots."""
    total, weights = 0.0, state.weights
    for column in range(state.anchors.shape[1]):
        diff = _get_centroid_diff(state, a, b, column)
        total += diff * diff
    if state.linkage == WARD:
        total *= 2 * (weights[a] * weights[b]) / (weights[a] + weights[b])
    return total


@kernel
def measure_edges(start: int, stop: int, state: CentroidState) -> None:
    """Set the initial `distances` of the edges from `start` to `stop`."""
    for edge in range(start, stop):
        distance = _compute_squared_height(
            state, state.graph.targets[2 * edge], state.graph.targets[2 * edge + 1]
        )
        state.distances[2 * edge] = state.distances[2 * edge + 1] = distance


@inline
def _queue_node(state: CentroidState, node: int) -> None:
    graph, min_distance, nearest = state.graph, math.inf, node
    half_edge = graph.heads[node]
    while half_edge != NONE:
        target, distance = graph.targets[half_edge], state.distances[half_edge]
        if target < node and _is_before(distance, target, min_distance, nearest):  # noqa: SIM102
            if state.parents[target] == target:  # tested last, because it misses the cache
                min_distance, nearest = distance, target
        half_edge = graph.successors[half_edge]
    if nearest != node:
        state.nearest[node] = nearest
        _push_entry(state.heap, min_distance, node)


@kernel
def queue_rows(state: CentroidState) -> None:
    for row in range(len(state.anchors)):
        _queue_node(state, row)


@inline
def _take_closest_pair(state: CentroidState) -> tuple[float, int, int]:
    while True:
        distance, node = _pop_entry(state.heap)
        if state.parents[node] == node:
            nearest = state.nearest[node]
            if state.parents[nearest] == nearest:
                return distance, node, nearest
            _queue_node(state, node)


@inline
def _inherit_neighbors(state: CentroidState, child: int, node: int) -> None:
    """Move one half-edge for each neighbor of `child` to the list of `node`, and measure it."""
    graph = state.graph
    following = graph.heads[child]
    while following != NONE:
        half_edge, following = following, graph.successors[following]
        target = _find_root(state.parents, graph.targets[half_edge])
        if target != node and state.visitors[target] != node:
            state.visitors[target], graph.targets[half_edge] = node, target
            state.distances[half_edge] = _compute_squared_height(
                state, state.slots[node], state.slots[target]
            )
            _prepend_half_edge(graph, node, half_edge)


@kernel
def merge_by_centroids(start: int, stop: int, state: CentroidState, log: MergeLog) -> None:
    """Make the merges from `start` to `stop`. Each takes time proportional to its cluster's neighbors."""
    weights = state.weights
    for merge in range(start, stop):
        distance, newer, older = _take_closest_pair(state)
        node, kept, removed = len(weights) + merge, state.slots[older], state.slots[newer]
        if weights[kept] < weights[removed]:
            kept, removed = removed, kept
        log.firsts[merge], log.seconds[merge], log.distances[merge] = kept, removed, distance
        weights[kept] += weights[removed]
        fraction = 0.5 if state.linkage == MEDIAN else weights[removed] / weights[kept]
        for column in range(state.anchors.shape[1]):
            state.offsets[kept, column] += _get_centroid_diff(state, removed, kept, column) * fraction
        state.parents[newer], state.parents[older], state.slots[node] = node, node, kept
        _inherit_neighbors(state, newer, node)
        _inherit_neighbors(state, older, node)
        _queue_node(state, node)
