"""Single-threaded insertion into BIRCH's CF tree, by the rules of the host's `CFTree.insert_features`."""

import math
from typing import NamedTuple

import numpy as np

from gpuclust_kernels.birch.cpu_nodes import (
    GrowableTree,
    Sketch,
    clear_slot,
    compute_sq_distance,
    compute_sq_distance_by_quads,
    find_farthest_slots,
    find_nearest_slot,
    get_entry,
    get_slot_offset,
    set_query,
    sketch_node,
    sketch_quad,
    sketch_slot,
)
from gpuclust_kernels.runtime.cpu.compiler import inline, kernel
from gpuclust_kernels.runtime.cpu.memory import (
    TRANSPOSE_WIDTH,
    get_item,
    load_partial,
    load_vector,
    set_item,
    store_vector,
)
from gpuclust_kernels.runtime.cpu.vectors import cast_vector, splat
from gpuclust_kernels.runtime.primitives import Array, Number

ROOT, N_NODES, N_ENTRIES, N_LEVELS = range(4)  # indices into `GrowableTree.counters`
N_PENDING_ENTRIES = 2  # the last entries hold the rows that are being inserted


class InsertConfig(NamedTuple):
    sq_threshold: float
    max_cost: float
    max_subclusters: int
    max_nodes_before_even_splits: int
    max_slots_per_subcluster: int
    path: Array  # scratch, (2 * n_levels,): the node and slot visited at each level
    # Scratch, (branching_factor + 1,): squared distance to the first split seed minus the second.
    seed_distance_diffs: Array


@inline
def _allocate_index(tree: GrowableTree, counter: int) -> int:
    tree.counters[counter] += 1
    return tree.counters[counter] - 1


@inline
def _count_subclusters(tree: GrowableTree) -> int:
    """Every node but the root has one inner entry; the other entries are subclusters."""
    return tree.counters[N_ENTRIES] - tree.counters[N_NODES] + 1


@inline
def _append_entry(tree: GrowableTree, node: int, entry: int) -> Number:
    slot = np.int64(get_item(tree.sizes, node))
    set_item(tree.node_entries, node * tree.node_entries.shape[1] + slot, entry)
    set_item(tree.sizes, node, slot + 1)
    return slot


@inline
def _add_to_slot(tree: GrowableTree, sketch: Sketch, node: int, slot: int, other: int) -> None:
    """Add the count and mean of the entry `other` to the entry in `slot`, and update its sketch."""
    entry = get_entry(tree, node, slot)
    start = get_slot_offset(tree, sketch, node, slot)
    n_features = tree.means.shape[1]
    count = get_item(tree.counts, entry) + get_item(tree.counts, other)
    weight_fraction = get_item(tree.counts, other) / count
    set_item(tree.counts, entry, count)
    for column in range(0, n_features, TRANSPOSE_WIDTH):
        mean = load_vector(tree.means, entry * n_features + column, TRANSPOSE_WIDTH)
        mean += (
            load_vector(tree.means, other * n_features + column, TRANSPOSE_WIDTH) - mean
        ) * weight_fraction
        store_vector(tree.means, entry * n_features + column, mean)
        sketch_quad(sketch, start, column, mean)


@inline
def _measure_merge(tree: GrowableTree, entry: int, other: int) -> tuple[float, float, float]:
    """Return the count and deviation of two merged subclusters, and the cost of the merge."""
    count = get_item(tree.counts, entry) + get_item(tree.counts, other)
    weight = get_item(tree.counts, entry) * (get_item(tree.counts, other) / count)
    cost = compute_sq_distance_by_quads(tree, entry, other) * weight
    return count, get_item(tree.deviations, entry) + get_item(tree.deviations, other) + cost, cost


@inline
def _add_child_entry(tree: GrowableTree, node: int, child: int) -> int:
    """Append to `node` an inner entry for `child`, and return its slot. `_recompute_entry` must follow."""
    entry = _allocate_index(tree, N_ENTRIES)
    set_item(tree.children, entry, child)
    set_item(tree.deviations, entry, 0.0)
    return _append_entry(tree, node, entry)


@inline
def _recompute_entry(tree: GrowableTree, sketch: Sketch, node: int, slot: int) -> None:
    entry, n_features = get_entry(tree, node, slot), tree.means.shape[1]
    child = get_item(tree.children, entry)
    set_item(tree.counts, entry, 0.0)
    for column in range(0, n_features, TRANSPOSE_WIDTH):
        store_vector(tree.means, entry * n_features + column, splat(0, np.float64, TRANSPOSE_WIDTH))
    for child_slot in range(get_item(tree.sizes, child)):
        _add_to_slot(tree, sketch, node, slot, get_entry(tree, child, child_slot))
    sketch_node(tree, sketch, child)


@inline
def _compute_rank(values: Array, size: int, slot: int) -> int:
    rank, value = 0, get_item(values, slot)
    for other in range(size):
        rank += get_item(values, other) < value or (get_item(values, other) == value and other < slot)
    return rank


@inline
def _split_node(
    tree: GrowableTree, sketch: Sketch, node: int, seed_distance_diffs: Array, is_even: bool
) -> int:
    """Move some of the entries of `node` to a new sibling node, and return the sibling."""
    size, (first, second) = (
        get_item(tree.sizes, node),
        find_farthest_slots(tree, sketch, node, seed_distance_diffs),
    )
    for slot in range(size):
        entry = get_entry(tree, node, slot)
        to_first = compute_sq_distance(tree, get_entry(tree, node, first), entry)
        set_item(
            seed_distance_diffs,
            slot,
            to_first - compute_sq_distance(tree, get_entry(tree, node, second), entry),
        )
    set_item(seed_distance_diffs, first, -math.inf)
    set_item(seed_distance_diffs, second, math.inf)
    sibling = _allocate_index(tree, N_NODES)
    set_item(tree.sizes, node, 0)
    for slot in range(size):
        stays = (
            _compute_rank(seed_distance_diffs, size, slot) < size // 2
            if is_even
            else get_item(seed_distance_diffs, slot) < 0
        )
        entry = get_entry(tree, node, slot)
        set_item(tree.node_entries, node * size + slot, -1)
        _append_entry(tree, node if stays else sibling, entry)
    return sibling


@kernel
def _split_ancestors(tree: GrowableTree, sketch: Sketch, config: InsertConfig, node: int) -> None:
    """Split an overfull leaf, and then each node above it that becomes overfull."""
    branching_factor, level = tree.node_entries.shape[1] - 1, tree.counters[N_LEVELS] - 1
    slots = (tree.counters[N_NODES] - config.max_nodes_before_even_splits) * branching_factor
    is_sparse = slots > config.max_slots_per_subcluster * _count_subclusters(tree)
    while get_item(tree.sizes, node) > branching_factor:
        level -= 1
        if level < 0:
            parent = tree.counters[ROOT] = _allocate_index(tree, N_NODES)
            tree.counters[N_LEVELS] += 1
            sketch_node(tree, sketch, parent)
            slot = _add_child_entry(tree, parent, node)
        else:
            parent, slot = get_item(config.path, 2 * level), get_item(config.path, 2 * level + 1)
        new_slot = _add_child_entry(
            tree, parent, _split_node(tree, sketch, node, config.seed_distance_diffs, is_sparse)
        )
        for changed in (slot, new_slot):
            _recompute_entry(tree, sketch, parent, changed)
        node = parent


@inline
def _descend_to_leaf(
    tree: GrowableTree, sketch: Sketch, config: InsertConfig, new_entry: int, slot: int, abs_error: float
) -> tuple[int, int]:
    """Add `new_entry` to the inner entries below the root's `slot`. Return the leaf and its nearest slot."""
    node, level = tree.counters[ROOT], 0
    while level < tree.counters[N_LEVELS] - 1:
        child = get_item(tree.children, get_entry(tree, node, slot))
        _add_to_slot(tree, sketch, node, slot, new_entry)
        set_item(config.path, 2 * level, node)
        set_item(config.path, 2 * level + 1, slot)
        node, slot, level = child, find_nearest_slot(tree, sketch, child, new_entry, abs_error), level + 1
    return node, slot


@inline
def _try_merge(
    tree: GrowableTree, sketch: Sketch, config: InsertConfig, leaf: int, slot: int, new_entry: int
) -> bool:
    """Merge `new_entry` into the subcluster in `slot` if the limits allow it, and return whether they did."""
    entry = get_entry(tree, leaf, slot)
    if entry < 0:
        return False
    count, deviation, cost = _measure_merge(tree, entry, new_entry)
    if deviation > config.sq_threshold * count or cost > config.max_cost:
        return False
    set_item(tree.deviations, entry, deviation)
    _add_to_slot(tree, sketch, leaf, slot, new_entry)
    return True


@inline
def _add_subcluster(tree: GrowableTree, sketch: Sketch, leaf: int, new_entry: int) -> None:
    entry, n_features = _allocate_index(tree, N_ENTRIES), tree.means.shape[1]
    set_item(tree.counts, entry, get_item(tree.counts, new_entry))
    set_item(tree.deviations, entry, get_item(tree.deviations, new_entry))
    set_item(tree.children, entry, -1)
    for column in range(0, n_features, TRANSPOSE_WIDTH):
        store_vector(
            tree.means,
            entry * n_features + column,
            load_vector(tree.means, new_entry * n_features + column, TRANSPOSE_WIDTH),
        )
    sketch_slot(tree, sketch, leaf, _append_entry(tree, leaf, entry))


@inline
def _can_grow(tree: GrowableTree, config: InsertConfig) -> bool:
    """Whether one more row fits. It can add a level, and a node and an entry at every level."""
    n_free = min(
        len(tree.counts) - N_PENDING_ENTRIES - tree.counters[N_ENTRIES],
        len(tree.sizes) - tree.counters[N_NODES],
    )
    return n_free > tree.counters[N_LEVELS] + 1 and _count_subclusters(tree) <= config.max_subclusters


@inline
def _load_pending_entry(tree: GrowableTree, features: tuple[Array, Array, Array], i: int) -> int:
    """Copy row `i` to one of the two pending entries, and return that entry's index."""
    (counts, rows, deviations), new_entry = features, len(tree.counts) - 1 - (i & 1)
    n_features, padded_width = rows.shape[1], tree.means.shape[1]
    set_item(tree.counts, new_entry, get_item(counts, min(i, len(counts) - 1)))
    set_item(tree.deviations, new_entry, get_item(deviations, min(i, len(deviations) - 1)))
    for column in range(0, padded_width, TRANSPOSE_WIDTH):
        quad = load_partial(rows, i * n_features + column, n_features - column, TRANSPOSE_WIDTH, 0)
        store_vector(tree.means, new_entry * padded_width + column, cast_vector(quad, np.float64))
    return new_entry


@kernel
def insert_rows(
    tree: GrowableTree,
    sketch: Sketch,
    config: InsertConfig,
    features: tuple[Array, Array, Array],
    start: int,
    stop: int,
) -> int:
    """Insert rows `start` to `stop`, and return the index of the first row not inserted.

    `features` holds the counts (n_rows,) or (1,), the rows (n_rows, n_features) and the deviations, shaped
    like the counts. Insertion ends early if the arrays are full or the tree exceeds `config.max_subclusters`.

    A search is one long dependency chain. Each row therefore searches the root before the previous row has
    updated its leaf, so that the processor overlaps the two. The search is repeated if the root then changes.
    """
    i, leaf, slot, previous = start, -1, 0, 0  # `previous` is pending in `leaf`, unless that is -1
    while True:
        new_entry, first, abs_error, is_stale = 0, 0, 0.0, leaf == tree.counters[ROOT]
        if i < stop and not is_stale:
            new_entry = _load_pending_entry(tree, features, i)
            abs_error = set_query(tree, sketch, new_entry)
            first = find_nearest_slot(tree, sketch, tree.counters[ROOT], new_entry, abs_error)
        if leaf >= 0 and not _try_merge(tree, sketch, config, leaf, slot, previous):
            _add_subcluster(tree, sketch, leaf, previous)
            if get_item(tree.sizes, leaf) == tree.node_entries.shape[1]:
                _split_ancestors(tree, sketch, config, leaf)
                is_stale = True
        if i == stop or not _can_grow(tree, config):
            return i
        leaf = -1
        if not is_stale:
            leaf, slot = _descend_to_leaf(tree, sketch, config, new_entry, first, abs_error)
            i, previous = i + 1, new_entry


@kernel
def sketch_nodes(start: int, stop: int, tree: GrowableTree, sketch: Sketch) -> None:
    """Recompute the sketch of nodes `start` to `stop`. One work item is one node."""
    for node in range(start, stop):
        sketch_node(tree, sketch, node)


@kernel
def compute_nearest_merges(
    start: int, stop: int, tree: GrowableTree, sq_radii: Array, costs: Array, sketch: Sketch
) -> None:
    """Measure the merge of each subcluster with the nearest in its leaf. One work item is one node.

    Writes the squared radius to `sq_radii` and the Ward cost to `costs`, both of shape (n_entries,).
    """
    for node in range(start, stop):
        size = get_item(tree.sizes, node)
        if size < 2 or get_item(tree.children, get_entry(tree, node, 0)) >= 0:
            continue
        for slot in range(size):
            entry = get_entry(tree, node, slot)
            clear_slot(tree, sketch, node, slot)
            other = get_entry(
                tree, node, find_nearest_slot(tree, sketch, node, entry, set_query(tree, sketch, entry))
            )
            sketch_slot(tree, sketch, node, slot)
            count, deviation, cost = _measure_merge(tree, other, entry)
            set_item(sq_radii, entry, deviation / count)
            set_item(costs, entry, cost)
