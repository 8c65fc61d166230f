"""Condenses a hierarchy into clusters of at least `min_cluster_size`, selects some, and scores the rows.

Every step is linear. Steps over rows and nodes run on the backend, and steps over clusters on the host.
Density is the reciprocal of distance. GLOSH is from Campello, Moulavi, Zimek and Sander, "Hierarchical
density estimates for data clustering, visualization, and outlier detection", 2015.
"""

from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._cluster.hdbscan.dispatch import make_tree_passes
from gpuclust._cluster.hdbscan.hierarchy import Hierarchy, find_first_rows
from gpuclust._cluster.hdbscan.protocol import TreePasses
from gpuclust_kernels.runtime.profiling import mark_phase

# Stabilities this close are tied. It far exceeds their rounding error, so no order of summation matters.
STABILITY_TOLERANCE = 1e-9


class Selection(NamedTuple):
    min_cluster_size: int
    method: str
    epsilon: float
    max_cluster_size: float
    allow_single_cluster: bool


class CondensedTree(NamedTuple):
    """The clusters of HDBSCAN's hierarchy, selected or not. Each parent comes after its children."""

    parents: np.ndarray  # the last cluster is the root, and its own parent
    birth_distances: np.ndarray  # at which it splits from its parent; infinite for the root
    death_distances: np.ndarray  # at which it splits or vanishes
    sizes: np.ndarray  # its total weight at birth
    stabilities: np.ndarray
    labels: np.ndarray  # its label if it is selected, else -1
    row_clusters: Array  # per row: the last cluster that contains it
    row_distances: Array  # per row: the distance at which it leaves that cluster


class Clustering(NamedTuple):
    labels: Array
    probabilities: Array
    outlier_scores: Array
    max_distances: np.ndarray  # per label: the largest distance at which a row can join the cluster


@mark_phase("HDBSCAN condensed tree")
def condense_hierarchy(backend: Backend, hierarchy: Hierarchy, min_cluster_size: int) -> CondensedTree:
    """No cluster is selected yet. A cluster is a path of large nodes, down to one with 0 or 2+ of them."""
    xp, passes, (row_nodes, parents, heights, sizes) = backend.xp, make_tree_passes(backend), hierarchy
    is_large = sizes >= min_cluster_size
    is_large[-1] = True
    large = xp.flatnonzero(is_large)
    exits = passes.find_roots(xp.where(is_large, xp.arange(len(parents)), parents))
    exits = backend.take(xp.cumsum(is_large) - 1, exits)  # the lowest large ancestor, as an index of `large`
    parents, heights, sizes = backend.take(exits, parents.take(large)), heights.take(large), sizes.take(large)

    n_children = xp.zeros(len(large), np.int32)
    xp.add.at(n_children, parents[:-1], np.int32(1))
    is_first = backend.take(n_children, parents) > 1
    is_first[-1] = True
    first_nodes, last_nodes = xp.flatnonzero(is_first), xp.flatnonzero(n_children != 1)
    clusters = passes.find_roots(xp.where(is_first, xp.arange(len(large)), parents))
    clusters = backend.take(xp.cumsum(is_first) - 1, clusters)
    parent_heights, deaths = backend.take(heights, parents), xp.empty(len(first_nodes))
    parent_heights[-1], deaths[clusters.take(last_nodes)] = np.inf, heights.take(last_nodes)
    with np.errstate(all="ignore"):  # `fmax` replaces the NaN between two infinite densities
        stabilities = xp.bincount(clusters, xp.fmax(1 / heights - 1 / parent_heights, 0) * sizes)

    per_cluster = clusters.take(parents.take(first_nodes)), parent_heights.take(first_nodes), deaths
    row_exits = backend.take(exits, row_nodes)
    return CondensedTree._make(
        (
            *map(backend.to_host, (*per_cluster, sizes.take(first_nodes), stabilities)),
            np.full(len(first_nodes), -1),
            backend.take(clusters, row_exits),
            backend.take(heights, row_exits),
        )
    )


def _find_top_ancestors(passes: TreePasses, parents: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """For each cluster, the highest of itself and its ancestors that is in `mask`, or -1."""
    return passes.propagate_maximum(parents, np.where(mask, np.arange(len(parents)), -1))


def _select_clusters(passes: TreePasses, tree: CondensedTree, selection: Selection) -> np.ndarray:
    """Return the selected cluster that contains each cluster, or -1. The rules are scikit-learn's."""
    parents, clusters, root = tree.parents, np.arange(len(tree.parents)), len(tree.parents) - 1
    if selection.method == "leaf":
        is_selected = np.bincount(parents, minlength=len(parents)) == 0
    else:
        is_allowed = tree.sizes <= selection.max_cluster_size
        is_allowed[root] = (
            selection.allow_single_cluster
            and tree.sizes[root] >= selection.min_cluster_size
            and tree.sizes[:root][parents[:root] == root].sum() <= selection.max_cluster_size
        )
        stabilities = np.where(is_allowed, tree.stabilities, -1.0)
        is_selected = passes.compare_stabilities(parents, stabilities, 1 + STABILITY_TOLERANCE)
    owners = _find_top_ancestors(passes, parents, is_selected)
    if selection.epsilon == 0:
        return owners
    is_final = (tree.birth_distances > selection.epsilon) | (
        (parents == root) & (not selection.allow_single_cluster)
    )
    replacements = passes.find_roots(np.where(is_final, clusters, parents))
    is_selected = owners == clusters
    is_selected[replacements[is_selected & (tree.birth_distances < selection.epsilon)]] = True
    return _find_top_ancestors(passes, parents, is_selected)


def _divide_distances(backend: Backend, deaths: Array, distances: Array) -> Array:
    """The ratio of densities, at most 1. `fmin` replaces the NaN of two zeros or two infinities."""
    with np.errstate(all="ignore"):
        return backend.xp.fmin(deaths / distances, 1.0)


@mark_phase("HDBSCAN cluster selection")
def select_clustering(backend: Backend, tree: CondensedTree, selection: Selection) -> Clustering:
    """Also store the label of each selected cluster in `tree`. Clusters are numbered by their first row."""
    passes, root = make_tree_passes(backend), len(tree.parents) - 1
    owners = _select_clusters(passes, tree, selection)
    selected = np.flatnonzero(owners == np.arange(root + 1))
    selected = selected[find_first_rows(backend, tree.row_clusters, tree.parents)[selected].argsort()]
    tree.labels[selected] = np.arange(len(selected))

    def spread_to_rows(values: np.ndarray) -> Array:
        return backend.take(backend.to_device(values), tree.row_clusters)

    labels = spread_to_rows(np.where(owners < 0, -1, tree.labels[owners]))
    max_distances = np.nextafter(tree.birth_distances[selected], 0)
    if owners[root] == root:
        max_distances[0] = selection.epsilon or tree.death_distances[root]
        is_outside = (tree.row_distances > float(max_distances[0])).astype(np.int64)
        labels -= is_outside
    deaths = spread_to_rows(tree.death_distances[owners])
    probabilities = _divide_distances(backend, deaths, tree.row_distances) * (labels >= 0)
    min_deaths = spread_to_rows(passes.reduce_subtrees(tree.parents, tree.death_distances.copy(), np.minimum))
    outlier_scores = 1 - _divide_distances(backend, min_deaths, tree.row_distances)
    return Clustering(labels, probabilities, outlier_scores, max_distances)


def renumber_clusters(backend: Backend, tree: CondensedTree) -> CondensedTree:
    """Order clusters by birth distance and then by first row, which no spanning tree or backend affects."""
    first_rows = find_first_rows(backend, tree.row_clusters, tree.parents)
    order = np.append(np.lexsort((first_rows[:-1], tree.birth_distances[:-1])), len(first_rows) - 1)
    ranks = order.argsort()
    return CondensedTree._make(
        (
            ranks[tree.parents[order]],
            *(values[order] for values in tree[1:-2]),
            ranks[backend.to_host(tree.row_clusters)],
            backend.to_host(tree.row_distances),
        )
    )
