"""Dendrograms."""

from numbers import Integral

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_scalar

from gpuclust._utils.arrays import to_host
from gpuclust.plot._style import FOREGROUND_COLOR, LITERAL_TEXT, get_label_colors, prepare_axes, shorten_text

DEFAULT_LEAF_COUNT = 40
MAX_HORIZONTAL_CHARACTERS = 70  # of all leaf labels together, before they are rotated


def dendrogram(
    model: BaseEstimator,
    *,
    leaves: int = DEFAULT_LEAF_COUNT,
    scale: float = 1.0,
    row_names: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the top of a fitted tree, with each cluster's branches in its color.

    Parameters
    ----------
    model : AGNES, or DIANA with its full tree
    leaves : int, default=40
        A larger tree is truncated to this many leaves, each labeled with its row count in parentheses.
    scale : float, default=1
        Multiplies the heights, as 6371 does to give kilometers for haversine.
    row_names : sequence of length n, optional
        The text under the leaf of each fitted row. Defaults to its index.
    ax : Axes, optional

    Examples
    --------
    >>> import gpuclust
    >>> ax = dendrogram(gpuclust.AGNES().fit([[0], [1], [5], [7], [20]]), leaves=3)
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['4', '(2)', '(2)']
    """
    matrix, labels = to_host(model.linkage_matrix_), to_host(model.labels_)
    n_rows = len(labels)
    names = range(n_rows) if row_names is None else np.asarray(row_names)
    if len(names) != n_rows:
        raise ValueError(
            f"row_names must have one entry for each of the {n_rows} fitted rows; got {len(names)}."
        )
    min_node = 2 * n_rows - min(
        n_rows, check_scalar(leaves, "leaves", Integral, min_val=1)
    )  # the lowest node drawn
    leaf_nodes = _list_leaf_nodes(matrix, min_node)
    node_positions: dict[int, tuple] = {
        node: (position, 0.0, labels[_find_descendant_row(matrix, node)])
        for position, node in enumerate(leaf_nodes)
    }
    lines, colors = [], []
    for node in range(min_node, 2 * n_rows - 1):
        left, right, height, _ = matrix[node - n_rows]
        (x1, y1, label), (x2, y2, _), height = (
            node_positions[int(left)],
            node_positions[int(right)],
            height * scale,
        )
        node_positions[node] = (x1 + x2) / 2, height, label
        for child, x, y in ((left, x1, y1), (right, x2, y2)):
            lines.append([(x, y), (x, height)])
            colors.append(
                get_label_colors(node_positions[int(child)][2])
                if child < 2 * n_rows - model.n_clusters_
                else FOREGROUND_COLOR
            )
        lines.append([(x1, height), (x2, height)])
        colors.append(get_label_colors(label) if node < 2 * n_rows - model.n_clusters_ else FOREGROUND_COLOR)
    ax = prepare_axes(
        ax,
        ("row from 0" if row_names is None else "row") + ", or (rows in the branch)" * (min_node > n_rows),
        "height",
    )
    ax.add_collection(LineCollection(lines, colors=colors, linewidths=1.4, capstyle="projecting"))
    tick_labels = [
        shorten_text(names[node]) if node < n_rows else f"({matrix[node - n_rows, 3]:,.0f})"
        for node in leaf_nodes
    ]
    ax.set_xticks(
        range(len(leaf_nodes)),
        tick_labels,
        rotation=90 * (len(tick_labels) * (2 + max(map(len, tick_labels))) > MAX_HORIZONTAL_CHARACTERS),
        size="x-small",
        **LITERAL_TEXT,
    )
    ax.set(xlim=(-1, len(leaf_nodes)), ylim=(0, 1.03 * max(y for _, y, _ in node_positions.values()) or 1))
    return ax


def _list_leaf_nodes(matrix: np.ndarray, min_node: int) -> list[int]:
    """Return the leaves of the tree truncated at node index `min_node`, from left to right."""
    n_rows, leaf_nodes = len(matrix) + 1, []
    stack = [2 * n_rows - 2]
    while stack:
        if (node := stack.pop()) < min_node:
            leaf_nodes.append(node)
        else:
            stack += map(int, matrix[node - n_rows, 1::-1])
    return leaf_nodes


def _find_descendant_row(matrix: np.ndarray, node: int) -> int:
    while node > len(matrix):
        node = int(matrix[node - len(matrix) - 1, :2].min())
    return node
