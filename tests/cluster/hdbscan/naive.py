"""HDBSCAN from its definition: the connected components at every level, with no spanning tree."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Cluster:
    rows: np.ndarray
    birth: float
    death: float = 0
    stability: float = 0
    children: list = field(default_factory=list)


def compute_join_levels(distances, min_samples, alpha=1.0):
    """The lowest level that connects each pair, by Floyd-Warshall. The diagonal holds the core distances."""
    core = np.sort(distances, axis=1)[:, min_samples - 1] * alpha
    levels = np.maximum(distances, np.maximum(core, core[:, None])) / alpha
    for row in range(len(levels)):
        levels = np.minimum(levels, np.maximum(levels[row], levels[row, :, None]))
    return levels


def find_components(levels, rows, level):
    """The components of `rows` strictly below `level`, without the rows that are not core there."""
    rows = rows[levels[rows, rows] < level]
    first_rows = (levels[rows] < level).argmax(axis=1)
    return [rows[first_rows == first] for first in np.unique(first_rows)]


def invert_distance(distance):
    return np.inf if distance == 0 else 1 / distance


def build_cluster(levels, rows, birth, min_cluster_size, exits):
    """`exits` receives each row's last cluster and the level at which it leaves."""
    cluster = Cluster(rows, birth)
    for level in np.unique(levels[np.ix_(rows, rows)])[::-1]:
        parts = [part for part in find_components(levels, rows, level) if len(part) >= min_cluster_size]
        remaining = parts[0] if len(parts) == 1 else rows[:0]
        for row in np.setdiff1d(rows, remaining):
            cluster.stability += invert_distance(level) - invert_distance(birth)
            exits[row] = cluster, level
        rows, cluster.death = remaining, level
        if len(parts) != 1:
            cluster.children = [build_cluster(levels, part, level, min_cluster_size, exits) for part in parts]
            return cluster
    raise AssertionError("every cluster vanishes below its smallest core distance")


def select_clusters(cluster, method, epsilon):
    """Return the selected clusters at or below `cluster`, and their total stability."""
    results = [select_clusters(child, method, epsilon) for child in cluster.children]
    total = sum(stability for _, stability in results)
    if results and (method == "leaf" or total > cluster.stability * (1 + 1e-9)):
        selected = [descendant for clusters, _ in results for descendant in clusters]
        return [cluster] if cluster.death < epsilon else selected, total
    return [cluster], cluster.stability


def find_min_death(cluster):
    return min([cluster.death, *map(find_min_death, cluster.children)])


def run_hdbscan(distances, min_cluster_size, min_samples, method="eom", alpha=1.0, epsilon=0):
    """Return the labels, the probabilities and the outlier scores."""
    n_rows, exits = len(distances), {}
    levels = compute_join_levels(distances, min_samples, alpha)
    root = build_cluster(levels, np.arange(n_rows), np.inf, min_cluster_size, exits)
    selected = [cluster for child in root.children for cluster in select_clusters(child, method, epsilon)[0]]
    labels, probabilities, scores = np.full(n_rows, -1), np.zeros(n_rows), np.zeros(n_rows)
    for label, cluster in enumerate(sorted(selected, key=lambda cluster: cluster.rows[0])):
        for row in cluster.rows:
            level = exits[row][1]
            labels[row], probabilities[row] = label, 1 if level <= cluster.death else cluster.death / level
    for row, (cluster, level) in exits.items():
        scores[row] = 0 if level <= find_min_death(cluster) else 1 - find_min_death(cluster) / level
    return labels, probabilities, scores
