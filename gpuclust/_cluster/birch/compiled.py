"""The CF tree in flat arrays. Insertion is sequential, so the CUDA backend runs these CPU kernels too."""

import math
import time

import numpy as np

from gpuclust._cluster.birch.protocol import (
    MAX_NODES_BEFORE_EVEN_SPLITS,
    MAX_SLOTS_PER_SUBCLUSTER,
    CFTreeArrays,
    ClusteringFeatures,
    MergeLimits,
)
from gpuclust_kernels.birch import cpu_cf_tree
from gpuclust_kernels.birch.cpu_cf_tree import N_ENTRIES, N_NODES, N_PENDING_ENTRIES, ROOT, InsertConfig
from gpuclust_kernels.birch.cpu_nodes import BLOCK, GrowableTree, Sketch
from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.memory import TRANSPOSE_WIDTH, empty_aligned

ORIGIN_SAMPLE_SIZE = 15  # the sketch's origin and scale are medians over this many rows
MAX_SCALE_EXPONENT = 400  # differences that the sketch resolves must not underflow in the exact distance
INITIAL_BATCH_VALUES = 2**23  # rows times values per node, in a kernel call whose speed is not yet known
INITIAL_CAPACITY_BYTES = 2**22  # reserved for means; untouched pages cost nothing


def _choose_origin_and_scale(sample_rows: np.ndarray, padded_width: int) -> tuple[np.ndarray, float]:
    """Return the median of a sample of rows, and a power of two that scales their spread to about 1."""
    sample = np.sort(sample_rows[:: -(-len(sample_rows) // ORIGIN_SAMPLE_SIZE)].astype(np.float64), axis=0)
    origin, median = np.zeros(padded_width), sample[len(sample) // 2]
    origin[: len(median)] = median
    spread = np.sort(abs(sample - median).max(axis=1))[len(sample) // 2] or abs(median).max()
    return origin, math.ldexp(1, min(-math.frexp(spread)[1], MAX_SCALE_EXPONENT))


def _grow_array(array: np.ndarray, n_used: int, length: int) -> np.ndarray:
    grown = empty_aligned((length, *array.shape[1:]), array.dtype)
    grown[:n_used] = array[:n_used]
    return grown


def _count_levels(arrays: CFTreeArrays) -> int:
    levels, node = 1, arrays.root
    while len(arrays.children) and (node := arrays.children[arrays.node_entries[node, 0]]) >= 0:
        levels += 1
    return levels


def _allocate_sketch(nodes: int, slots: int, sample_rows: np.ndarray, padded_width: int) -> Sketch:
    slots += -slots % BLOCK
    slot_mask = 2 ** (slots - 1).bit_length() - 1
    # A score is rounded once per TRANSPOSE_WIDTH features and at most 8 more times. Storing the slot index in
    # its low bits then changes it by up to `slot_mask` units in the last place.
    rel_factor = math.exp(min(2.0**-22 * (padded_width / TRANSPOSE_WIDTH + 8 + slot_mask), 40))
    values = empty_aligned((nodes, slots * padded_width), np.float32)
    slot_indices = np.arange(slots, dtype=np.int32)
    scratch = empty_aligned(padded_width, np.float32), empty_aligned(slots, np.float32)
    return Sketch(
        values,
        *_choose_origin_and_scale(sample_rows, padded_width),
        rel_factor,
        slot_indices,
        slot_mask,
        *scratch,
    )


class CompiledCFTree:
    def __init__(self, arrays: CFTreeArrays, sample_rows: np.ndarray) -> None:
        (entries, self._n_features), (nodes, slots) = arrays.means.shape, arrays.node_entries.shape
        padded_width = self._n_features + -self._n_features % TRANSPOSE_WIDTH
        counters = np.array([arrays.root, nodes, entries, _count_levels(arrays)], np.int64)
        sizes = (arrays.node_entries >= 0).sum(axis=1, dtype=np.int32)
        means = arrays.means
        if padded_width > self._n_features:
            means = np.zeros((entries, padded_width))
            means[:, : self._n_features] = arrays.means
        self._tree = GrowableTree(arrays.counts, means, *arrays[2:5], sizes, counters)
        self._sketch = _allocate_sketch(nodes, slots, sample_rows, padded_width)
        self._grow_capacity(INITIAL_CAPACITY_BYTES // (8 * padded_width))

    def __len__(self) -> int:
        return int(self._tree.counters[N_ENTRIES] - self._tree.counters[N_NODES]) + 1

    def _grow_capacity(self, min_entries: int = 0) -> None:
        """Reallocate for twice the current entries and nodes, and at least `min_entries` entries."""
        tree, sketch = self._tree, self._sketch
        _, nodes, entries, levels = tree.counters.tolist()
        slots = tree.node_entries.shape[1]
        entry_capacity = max(2 * entries + levels + 2 + N_PENDING_ENTRIES, min_entries)
        node_capacity = max(2 * nodes, 2 * entry_capacity // len(sketch.slots)) + levels + 2
        node_entries, sizes = np.full((node_capacity, slots), -1, np.int32), np.zeros(node_capacity, np.int32)
        node_entries[:nodes], sizes[:nodes] = tree.node_entries[:nodes], tree.sizes[:nodes]
        counts, means, deviations, children = (
            _grow_array(array, entries, entry_capacity) for array in tree[:4]
        )
        self._tree = GrowableTree(counts, means, deviations, children, node_entries, sizes, tree.counters)
        self._sketch = sketch._replace(values=_grow_array(sketch.values, 0, node_capacity))
        threads.run_parallel(
            cpu_cf_tree.sketch_nodes, nodes, sketch.values[0].size / 4, self._tree, self._sketch
        )

    def insert_features(self, features: ClusteringFeatures, limits: MergeLimits, max_subclusters: int) -> int:
        n_inserted = 0
        n_total = len(features.means)
        batch_size = -(-INITIAL_BATCH_VALUES // self._sketch.values.shape[1])
        sq_threshold = limits.threshold * limits.threshold
        while n_inserted < n_total and len(self) <= max_subclusters:
            tree, stop, start_ns = self._tree, min(n_inserted + batch_size, n_total), time.perf_counter_ns()
            scratch = np.empty(2 * len(tree.sizes), np.int64), np.empty(tree.node_entries.shape[1])
            config = InsertConfig(
                sq_threshold,
                limits.cost,
                max_subclusters,
                MAX_NODES_BEFORE_EVEN_SPLITS,
                MAX_SLOTS_PER_SUBCLUSTER,
                *scratch,
            )
            n_inserted = cpu_cf_tree.insert_rows(
                tree, self._sketch, config, tuple(features), n_inserted, stop
            )
            if n_inserted == stop:
                growth_factor = threads.MAX_RANGE_NS / (time.perf_counter_ns() - start_ns + 1)
                batch_size = math.ceil(batch_size * min(threads.MAX_RANGE_GROWTH, growth_factor))
            elif len(self) <= max_subclusters:
                self._grow_capacity()
        return n_inserted

    def compute_nearest_merges(self) -> tuple[np.ndarray, np.ndarray]:
        tree, sketch = self._tree, self._sketch
        sq_radii, costs = np.zeros((2, tree.counters[N_ENTRIES]))

        def allocate_scratch() -> tuple[Sketch]:
            query, scores = (empty_aligned(len(array), np.float32) for array in (sketch.query, sketch.scores))
            return (sketch._replace(query=query, scores=scores),)

        node_ns = len(sketch.slots) * (20 + sketch.values[0].size / 100)
        threads.run_parallel(
            cpu_cf_tree.compute_nearest_merges,
            int(tree.counters[N_NODES]),
            node_ns,
            tree,
            sq_radii,
            costs,
            scratch=allocate_scratch,
        )
        leaves = tree.children[: len(sq_radii)] < 0
        return sq_radii[leaves], costs[leaves]

    def to_arrays(self) -> CFTreeArrays:
        tree = self._tree
        counts, means, deviations, children = (array[: tree.counters[N_ENTRIES]] for array in tree[:4])
        node_entries, root = tree.node_entries[: tree.counters[N_NODES]], int(tree.counters[ROOT])
        return CFTreeArrays(counts, means[:, : self._n_features], deviations, children, node_entries, root)
