"""The CF tree in Python lists."""

from dataclasses import dataclass

import numpy as np

from gpuclust._cluster.birch.protocol import (
    MAX_NODES_BEFORE_EVEN_SPLITS,
    MAX_SLOTS_PER_SUBCLUSTER,
    CFTreeArrays,
    ClusteringFeatures,
    MergeLimits,
)


def _compute_sq_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return exact squared Euclidean distances: `cumsum` adds left to right."""
    return np.cumsum((x - y) * (x - y), axis=-1)[..., -1]


@dataclass
class _Entry:
    count: float
    mean: np.ndarray
    deviation: float = 0.0
    child: int = -1

    def add_entry(self, other: "_Entry") -> None:
        self.count += other.count
        self.mean = self.mean + (other.mean - self.mean) * (other.count / self.count)

    def measure_merge(self, other: "_Entry") -> tuple[float, float, float]:
        """Return the count and deviation of the merged entry, and the cost of the merge."""
        count = self.count + other.count
        diffs = np.append(self.mean - other.mean, np.zeros(-len(self.mean) % 4)).reshape(-1, 4)
        a, b, c, d = np.cumsum(diffs * diffs, axis=0)[-1].tolist()
        cost = ((a + c) + (b + d)) * (self.count * (other.count / count))
        return count, self.deviation + other.deviation + cost, cost


class ReferenceCFTree:
    def __init__(self, arrays: CFTreeArrays, sample_rows: np.ndarray) -> None:
        fields = arrays.counts.tolist(), arrays.means, arrays.deviations.tolist(), arrays.children.tolist()
        self._entries = [_Entry(*entry) for entry in zip(*fields, strict=True)]
        self._nodes = [row[row >= 0].tolist() for row in arrays.node_entries]
        self._root, self._branching_factor = arrays.root, arrays.node_entries.shape[1] - 1
        self._n_features = arrays.means.shape[1]

    def __len__(self) -> int:
        return len(self._entries) - (len(self._nodes) - 1)

    def insert_features(self, features: ClusteringFeatures, limits: MergeLimits, max_subclusters: int) -> int:
        n_total = len(features.means)
        counts, deviations = (np.broadcast_to(a, n_total) for a in (features.counts, features.deviations))
        for i, mean in enumerate(features.means):
            if len(self) > max_subclusters:
                return i
            self._insert_entry(
                _Entry(float(counts[i]), mean.astype(np.float64), float(deviations[i])), limits
            )
        return n_total

    def _insert_entry(self, new: _Entry, limits: MergeLimits) -> None:
        node, path = self._root, []
        while self._nodes[node]:
            nearest = self._find_nearest_entry(self._nodes[node], new)
            if nearest.child < 0:
                count, deviation, cost = nearest.measure_merge(new)
                if deviation > limits.threshold * limits.threshold * count or cost > limits.cost:
                    break
                nearest.add_entry(new)
                nearest.deviation = deviation
                return
            nearest.add_entry(new)
            path.append((node, nearest))
            node = nearest.child
        self._append_entry(node, new)
        is_sparse = (
            len(self._nodes) - MAX_NODES_BEFORE_EVEN_SPLITS
        ) * self._branching_factor > MAX_SLOTS_PER_SUBCLUSTER * len(self)
        while len(self._nodes[node]) > self._branching_factor:
            if not path:
                self._root = len(self._nodes)
                self._nodes.append([])
                self._append_entry(self._root, parent_entry := _Entry(0.0, new.mean, child=node))
                path.append((self._root, parent_entry))
            node, parent_entry = path.pop()
            self._split_node(node, parent_entry, is_sparse)

    def _stack_means(self, node_entries: list[int]) -> np.ndarray:
        return np.array([self._entries[entry_index].mean for entry_index in node_entries])

    def _find_nearest_entry(self, node_entries: list[int], entry: _Entry) -> _Entry:
        return self._entries[
            node_entries[_compute_sq_distances(self._stack_means(node_entries), entry.mean).argmin()]
        ]

    def _append_entry(self, node: int, entry: _Entry) -> None:
        self._nodes[node].append(len(self._entries))
        self._entries.append(entry)

    def _split_node(self, parent: int, parent_entry: _Entry, is_even: bool) -> None:
        node_entries = np.array(self._nodes[parent_entry.child])
        means = self._stack_means(self._nodes[parent_entry.child])
        squares = np.array([_compute_sq_distances(means, mean) for mean in means])
        np.fill_diagonal(squares, -np.inf)
        first, second = divmod(squares.argmax(), len(node_entries))
        seed_distance_diffs = squares[first] - squares[second]
        stay_mask = (
            seed_distance_diffs.argsort(kind="stable").argsort() < len(node_entries) // 2
            if is_even
            else seed_distance_diffs < 0
        )
        self._append_entry(parent, sibling := _Entry(0.0, parent_entry.mean, child=len(self._nodes)))
        self._nodes[parent_entry.child] = node_entries[stay_mask].tolist()
        self._nodes.append(node_entries[~stay_mask].tolist())
        for entry in (parent_entry, sibling):
            entry.count, entry.mean = 0.0, np.zeros(self._n_features)
            for entry_index in self._nodes[entry.child]:
                entry.add_entry(self._entries[entry_index])

    def compute_nearest_merges(self) -> tuple[np.ndarray, np.ndarray]:
        squares, costs = np.zeros((2, len(self._entries)))
        for node_entries in self._nodes:
            for entry_index in node_entries if len(node_entries) > 1 else []:
                entry = self._entries[entry_index]
                other = self._find_nearest_entry([m for m in node_entries if m != entry_index], entry)
                count, deviation, costs[entry_index] = other.measure_merge(entry)
                squares[entry_index] = deviation / count
        leaves = [entry.child < 0 for entry in self._entries]
        return squares[leaves], costs[leaves]

    def to_arrays(self) -> CFTreeArrays:
        node_entries = np.full((len(self._nodes), self._branching_factor + 1), -1, np.int32)
        for row, node in zip(node_entries, self._nodes, strict=True):
            row[: len(node)] = node
        counts, means, deviations, children = (
            np.array([getattr(entry, name) for entry in self._entries])
            for name in ("count", "mean", "deviation", "child")
        )
        return CFTreeArrays(counts, means, deviations, children.astype(np.int32), node_entries, self._root)
