"""The condensed tree of HDBSCAN, as an icicle plot."""

from numbers import Integral

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from sklearn.utils import check_scalar

from gpuclust._cluster.hdbscan.condensed_tree import CondensedTree
from gpuclust._cluster.hdbscan.estimator import HDBSCAN
from gpuclust._utils.arrays import to_host
from gpuclust.plot._style import FOREGROUND_COLOR, get_label_colors, prepare_axes

N_LEVELS = 200  # at which the width of each cluster is sampled
MARGIN_FACTOR = 1.5  # of the distance axis, beyond the finite positive distances
MIN_LABELED_FRACTION = 0.02  # of the total weight; a narrower cluster has no room for its label
DESCENDANT_OPACITY = 0.45


def condensed_tree(
    model: HDBSCAN, *, max_clusters: int = 200, scale: float = 1.0, ax: Axes | None = None
) -> Axes:
    """Draw each cluster of HDBSCAN's hierarchy, as wide as the rows that remain in it at each distance.

    Selected clusters have their label's color, the clusters inside them a paler one, and the others are gray.

    Parameters
    ----------
    model : HDBSCAN
    max_clusters : int, default=200
        Only this many of the largest clusters are drawn.
    scale : float, default=1
        Multiplies the distances, as 6371 does to give kilometers for haversine.
    ax : Axes, optional

    Examples
    --------
    >>> import gpuclust
    >>> ax = condensed_tree(gpuclust.HDBSCAN(2).fit([[0], [1], [2], [10], [12]]))
    >>> sorted(text.get_text() for text in ax.texts)
    ['0', '1']
    """
    check_scalar(max_clusters, "max_clusters", Integral, min_val=1)
    tree, weights = model.condensed_tree_, model._fitted_rows.weights
    weights = np.ones(len(tree.row_clusters)) if weights is None else to_host(weights)
    root = len(tree.parents) - 1
    drawn = np.sort(tree.sizes.argsort(kind="stable")[-max_clusters:])[::-1]  # parents first
    members = np.flatnonzero(np.isin(tree.row_clusters, drawn))
    members = members[np.lexsort((tree.row_distances[members], tree.row_clusters[members]))]
    member_clusters = tree.row_clusters[members]
    limits = _compute_distance_limits(np.append(tree.row_distances[members], tree.death_distances[drawn]))
    is_truncated = len(drawn) <= root
    x_label = f"rows in the {len(drawn):,} largest of {root + 1:,} clusters" if is_truncated else "rows"
    ax, centers = prepare_axes(ax, x_label, "distance"), _compute_centers(tree, drawn)
    owners: dict[int, int] = {}
    for cluster in drawn:
        parent, label = tree.parents[cluster], tree.labels[cluster]
        owners[cluster] = max(label, owners.get(parent, -1))
        rows = members[slice(*member_clusters.searchsorted([cluster, cluster + 1]))]
        ends = np.clip([tree.death_distances[cluster], tree.birth_distances[cluster]], *limits)
        levels = np.geomspace(ends[0], ends[1], N_LEVELS)
        totals = np.append(0, weights[rows].cumsum())
        widths = (
            tree.sizes[cluster] - totals[-1] + totals[tree.row_distances[rows].searchsorted(levels, "right")]
        )
        center, color = centers[cluster], get_label_colors(owners[cluster])
        opacity = 1 if label >= 0 else DESCENDANT_OPACITY
        edges = center - widths / 2, center + widths / 2
        ax.fill_betweenx(levels * scale, *edges, color=color, alpha=opacity, linewidth=0.5)
        if cluster != root:
            ax.plot([centers[parent], center], [ends[1] * scale] * 2, color=FOREGROUND_COLOR, linewidth=0.6)
        if label >= 0 and tree.sizes[cluster] >= MIN_LABELED_FRACTION * tree.sizes[root]:
            outline = [withStroke(linewidth=2.5, foreground="white")]
            ax.text(
                center,
                levels[N_LEVELS // 2] * scale,
                str(label),
                ha="center",
                va="center",
                path_effects=outline,
            )
    ax.set(xlim=(0, tree.sizes[root]), ylim=np.multiply(limits, scale), yscale="log")
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter("{x:g}" if limits[1] < 10 * limits[0] else "")
    return ax


def _compute_distance_limits(distances: np.ndarray) -> tuple[float, float]:
    """The range of a logarithmic axis. Distances of 0 and infinity are drawn at its ends."""
    distances = distances[(distances > 0) & (distances < np.inf)]
    low, high = (distances.min(), distances.max()) if len(distances) else (1, 1)
    return low / MARGIN_FACTOR, high * MARGIN_FACTOR


def _compute_centers(tree: CondensedTree, drawn: np.ndarray) -> dict[int, float]:
    """Divide each cluster's interval among its children in `drawn`, in proportion to their sizes."""
    root, children = drawn[0], drawn[1:]
    child_totals = np.bincount(tree.parents[children], tree.sizes[children])
    offsets, spans, centers = {root: 0.0}, {root: tree.sizes[root]}, {root: tree.sizes[root] / 2}
    for cluster, parent in zip(children, tree.parents[children], strict=True):
        spans[cluster] = spans[parent] * tree.sizes[cluster] / child_totals[parent]
        offsets[cluster], centers[cluster] = offsets[parent], offsets[parent] + spans[cluster] / 2
        offsets[parent] += spans[cluster]
    return centers
