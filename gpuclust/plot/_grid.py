"""CLIQUE's grid, and the boxes of its clusters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpuclust._cluster.clique.subspace_cluster import SubspaceCluster
from gpuclust.plot._scatter import draw_points
from gpuclust.plot._style import check_labels, check_rows_and_names, get_label_colors, prepare_axes

MAX_GRID_INTERVALS = 64  # per axis; more grid lines would hide the points
MAX_CLUSTERS = 50


def grid(
    model: BaseEstimator,
    X: ArrayLike,
    dimensions: Sequence[int] | None = None,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw two columns of the rows that a CLIQUE model was fitted to, with its grid and its clusters' boxes.

    Boxes are drawn for the clusters that label rows and use one or both of the columns. They are dashed if
    the cluster has other columns too, so that not every row in the box belongs to it.

    Parameters
    ----------
    model : CLIQUE
    X : array or data frame of shape (n, d)
    dimensions : pair of column indices, optional
        Defaults to the first columns of the first clusters.
    names : list of str, optional
    ax : Axes, optional

    Examples
    --------
    >>> import gpuclust
    >>> X = [[20, 1], [22, 2], [25, 1], [52, 8], [55, 9], [60, 8], [21, 9]]
    >>> len(grid(gpuclust.CLIQUE(4, 0.2).fit(X), X).patches)
    2
    """
    check_is_fitted(model)
    values, names = check_rows_and_names(
        X, getattr(model, "feature_names_in_", None) if names is None else names
    )
    n_features = len(model.edges_)
    labeled_clusters = [cluster for cluster in model.clusters_ if cluster.label >= 0]
    if dimensions is None:
        preferred_columns = [
            column for cluster in labeled_clusters[:MAX_CLUSTERS] for column in cluster.dimensions
        ]
        dimensions = list(dict.fromkeys([*preferred_columns, *range(n_features)]))[:2]
    if (
        len(set(dimensions) & set(range(n_features))) != 2
        or len(dimensions) != 2
        or values.shape[1] != n_features
    ):
        raise ValueError(
            f"grid needs the {n_features} fitted columns in X, and two different ones as dimensions."
        )
    columns = list(dimensions)
    ax = prepare_axes(ax, names[columns[0]], names[columns[1]])
    draw_points(ax, values[:, columns], check_labels(model.labels_, len(values)))
    edges = model.edges_[columns]
    if model.n_intervals_ <= MAX_GRID_INTERVALS:
        ax.vlines(edges[0], *edges[1, [0, -1]], color="0.85", linewidth=0.6, zorder=-1)
        ax.hlines(edges[1], *edges[0, [0, -1]], color="0.85", linewidth=0.6, zorder=-1)
    for cluster in [cluster for cluster in labeled_clusters if set(cluster.dimensions) & set(columns)][
        :MAX_CLUSTERS
    ]:
        _draw_boxes(ax, cluster, columns, edges[:, [0, -1]])
    return ax


def _draw_boxes(ax: Axes, cluster: SubspaceCluster, columns: list[int], grid_bounds: np.ndarray) -> None:
    line_style = "-" if set(cluster.dimensions) <= set(columns) else "--"
    color = 0.7 * get_label_colors(cluster.label)
    spans = (dict(zip(cluster.dimensions, box, strict=True)) for box in cluster.boxes)
    boxes = np.unique(
        [[span.get(column, grid_bounds[index]) for index, column in enumerate(columns)] for span in spans],
        axis=0,
    )
    for (left, right), (bottom, top) in boxes:
        size = right - left, top - bottom
        ax.add_patch(
            Rectangle((left, bottom), *size, fill=False, color=color, linestyle=line_style, linewidth=1.4)
        )
    (left, _), (_, top) = boxes[0]
    background = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    text_options: dict[str, Any] = {"xytext": (3, -3), "textcoords": "offset points", "va": "top"}
    ax.annotate(str(cluster.label), (left, top), color=color, weight="bold", bbox=background, **text_options)
