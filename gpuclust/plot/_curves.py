"""Curves for selecting eps and the number of clusters, and the silhouette plot."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from gpuclust._cluster.dbscan.eps_search import find_knee
from gpuclust._model_selection import Choice
from gpuclust._utils.arrays import as_float_array, to_host
from gpuclust.plot._style import ACCENT_COLOR, FOREGROUND_COLOR, check_labels, get_label_colors, prepare_axes

MAX_CURVE_POINTS = 2000  # more than a plot's width in pixels
MAX_SILHOUETTE_CLUSTERS = 30
MAX_AXIS_TO_EPS_RATIO = 5  # limits the y axis, so that outliers do not flatten the curve
AXIS_LABELS = {
    "sse": "sum of squared errors",
    "silhouette": "mean silhouette",
    "calinski_harabasz": "Calinski-Harabasz index",
    "davies_bouldin": "Davies-Bouldin index",
}


def k_distances(distances: ArrayLike, *, eps: float | None = None, ax: Axes | None = None) -> Axes:
    """Draw the k-dist graph, and mark a radius on it.

    Parameters
    ----------
    distances : array of shape (n,)
        From `gpuclust.k_distances`, in any order.
    eps : float, optional
        The radius, such as that of `suggest_eps`. Defaults to the graph's knee.
    ax : Axes, optional

    Examples
    --------
    >>> k_distances([1, 1, 1, 1, 47]).texts[0].get_text()
    'knee at eps = 1'
    """
    curve = np.sort(to_host(as_float_array(distances, "distances", ndim=1)))
    if not np.isfinite(curve[0]):
        raise ValueError("distances has no finite value.")
    finite = curve[np.isfinite(curve)]
    label, eps = ("knee at eps", find_knee(finite)) if eps is None else ("eps", eps)
    plotted_indices = _sample_indices_evenly(len(finite))
    core_fraction = curve.searchsorted(eps, side="right") / len(curve)
    ax = prepare_axes(ax, "rows that are core at this radius", "distance to the k-th nearest row")
    ax.plot((plotted_indices + 1) / len(curve), curve[plotted_indices])
    ax.axhline(eps, color=ACCENT_COLOR, linewidth=0.8, linestyle="--")
    ax.plot(core_fraction, eps, "o", color=ACCENT_COLOR)
    ax.annotate(f"{label} = {eps:.4g}", (0.02, eps), (0, 4), textcoords="offset points", color=ACCENT_COLOR)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(
        xlim=(0, 1.02), ylim=(0, 1.08 * min(max(finite[-1], eps), MAX_AXIS_TO_EPS_RATIO * eps or np.inf) or 1)
    )
    return ax


def elbow(choice: Choice, *, ax: Axes | None = None) -> Axes:
    """Draw the sum of squared errors for each number of clusters that `choose_k` tried, and mark its elbow.

    Examples
    --------
    >>> import gpuclust
    >>> choice = gpuclust.choose_k([[0], [1], [10], [11], [20], [21]], range(2, 6), random_state=0)
    >>> elbow(choice).texts[0].get_text()
    'k = 3'
    """
    return scores(choice, "sse", ax=ax)


def scores(choice: Choice, criterion: str = "silhouette", *, ax: Axes | None = None) -> Axes:
    """Draw one of the criteria of `choose_k` against the number of clusters, and mark the best.

    Examples
    --------
    >>> import gpuclust
    >>> choice = gpuclust.choose_k([[0], [1], [10], [11], [20], [21]], range(2, 6), random_state=0)
    >>> scores(choice).get_ylabel()
    'mean silhouette'
    """
    if criterion not in choice.scores:
        raise ValueError(f"criterion must be one of {', '.join(choice.scores)}; got {criterion!r}.")
    ax, values = prepare_axes(ax, "clusters", AXIS_LABELS[criterion]), choice.scores[criterion]
    ax.plot(choice.ks, values, marker="o", markersize=4)
    if best := choice.best.get(criterion):
        best_point = best, values[choice.ks.searchsorted(best)]
        ax.plot(*best_point, "o", color=ACCENT_COLOR)
        ax.annotate(f"k = {best}", best_point, (6, 6), textcoords="offset points", color=ACCENT_COLOR)
    ax.margins(y=0.08)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def silhouette(samples: ArrayLike, labels: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw each cluster's silhouette values as an area with one unit of height per row, excluding noise.

    Parameters
    ----------
    samples : array of shape (n,)
        From `gpuclust.metrics.silhouette_samples`.
    labels : array of n integers
        Only the 30 largest clusters are drawn.
    ax : Axes, optional

    Examples
    --------
    >>> silhouette([0.9, 0.7, 0.4, 0.2], [0, 0, 1, 1]).get_xlabel()
    'silhouette (mean 0.550)'
    """
    values = to_host(as_float_array(samples, "samples", ndim=1))
    labels = check_labels(labels, len(values))
    if not (valid_mask := (labels >= 0) & np.isfinite(values)).any():
        raise ValueError("Every row is noise, so there is no silhouette to draw.")
    values, labels = values[valid_mask], labels[valid_mask]
    cluster_labels, sizes = np.unique(labels, return_counts=True)
    largest = np.sort(np.argsort(-sizes, kind="stable")[:MAX_SILHOUETTE_CLUSTERS])
    title = (
        "cluster"
        if len(cluster_labels) == len(largest)
        else f"the {len(largest)} largest of {len(cluster_labels):,} clusters"
    )
    ax = prepare_axes(ax, f"silhouette (mean {values.mean():.3f})", title)
    cluster_labels = cluster_labels[largest]
    sizes = sizes[largest]
    offsets = np.cumsum(sizes + 0.01 * sizes.sum()) - sizes
    for label, size, offset in zip(cluster_labels, sizes, offsets, strict=True):
        indices = _sample_indices_evenly(size)
        widths = np.sort(values[labels == label])[::-1][np.append(indices, size - 1)]
        ax.fill_betweenx(
            offset + np.append(indices, size), widths, step="post", color=get_label_colors(label), linewidth=0
        )
    ax.axvline(values.mean(), color=FOREGROUND_COLOR, linewidth=0.8, linestyle="--")
    ax.set_yticks(offsets + sizes / 2, list(map(str, cluster_labels)))
    ax.set(xlim=(min(0, values.min()) - 0.02, 1), ylim=(offsets[-1] + sizes[-1], 0))
    return ax


def _sample_indices_evenly(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, MAX_CURVE_POINTS).round().astype(int))
