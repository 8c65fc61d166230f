"""The scatter plot of rows, colored by cluster."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike
from scipy.ndimage import uniform_filter
from sklearn.decomposition import PCA

from gpuclust.plot._style import (
    FOREGROUND_COLOR,
    check_labels,
    check_rows_and_names,
    get_label_colors,
    prepare_axes,
)

MAX_MARKERS = 20_000  # beyond this, markers hide each other and take long to draw
IMAGE_SIZE = 400  # pixels per side of the image that replaces the markers
MIN_OPACITY = 0.25  # the opacity of a pixel with one row
SAMPLE_SIZE = 20_000  # for the projection and the limits
ROW_BATCH_SIZE = 2**18
# An axis omits this fraction of the rows at each end, if they would extend its range by this ratio.
OUTLIER_FRACTION, MAX_OUTLIER_RANGE_RATIO = 0.002, 4
MAX_LEGEND_ENTRIES = 12


def clusters(
    X: ArrayLike,
    labels: ArrayLike,
    *,
    centers: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows in the colors of their clusters, with noise in gray.

    More than two columns are projected on their first two principal components, and one is drawn against the
    row index. More than 20,000 rows are rasterized to an image whose opacity increases with density.

    Parameters
    ----------
    X : array or data frame of shape (n, d)
    labels : array of n integers
    centers : array of shape (k, d), optional
        Marked with crosses.
    names : list of str, optional
        Column names. Defaults to those of a data frame.
    ax : Axes, optional

    Examples
    --------
    >>> clusters([[0, 0], [1, 0], [9, 9]], [0, 0, 1], names=["width", "height"]).get_xlabel()
    'width'
    """
    values, names = check_rows_and_names(X, names)
    labels, (project, titles) = check_labels(labels, len(values)), _fit_projection(values, names)
    ax = prepare_axes(ax, *titles)
    draw_points(ax, project(values), labels)
    if centers is not None and values.shape[1] == 1:
        for center in check_rows_and_names(centers, names)[0].ravel():
            ax.axvline(center, color=FOREGROUND_COLOR, linewidth=0.8)
    elif centers is not None:
        markers = project(check_rows_and_names(centers, names)[0])
        size = np.clip(1500 / len(markers), 8, 70)
        ax.scatter(
            markers[:, 0],
            markers[:, 1],
            size,
            marker="X",
            color=FOREGROUND_COLOR,
            edgecolors="white",
            linewidths=size / 90,
            zorder=3,
        )
    _add_legend(ax, labels)
    return ax


def _sample_rows(values: np.ndarray) -> np.ndarray:
    if len(values) <= SAMPLE_SIZE:
        return values.astype(np.float64)
    return values[np.random.default_rng(0).integers(len(values), size=SAMPLE_SIZE)].astype(np.float64)


def _fit_projection(
    values: np.ndarray, names: list[str]
) -> tuple[Callable[[np.ndarray], np.ndarray], list[str]]:
    if values.shape[1] == 1:
        return lambda rows: np.column_stack([rows, np.arange(len(rows))]), [*names, "row"]
    if values.shape[1] == 2 or not np.ptp(sample := _sample_rows(values), axis=0).any():
        return lambda rows: rows[:, :2], names[:2]
    pca = PCA(2, random_state=0).fit(sample)

    def project(rows: np.ndarray) -> np.ndarray:
        blocks = (rows[start : start + ROW_BATCH_SIZE] for start in range(0, len(rows), ROW_BATCH_SIZE))
        return np.concatenate([(block - pca.mean_) @ pca.components_.T for block in blocks])

    variance_ratios = enumerate(pca.explained_variance_ratio_, 1)
    return project, [
        f"principal component {number} ({ratio:.0%} of the variance)" for number, ratio in variance_ratios
    ]


def _compute_axis_limits(column: np.ndarray) -> tuple[float, float]:
    low, high = float(column.min()), float(column.max())
    low_quantile, high_quantile = np.quantile(
        _sample_rows(column), [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], method="nearest"
    ).tolist()
    if 0 < MAX_OUTLIER_RANGE_RATIO * (high_quantile - low_quantile) < high - low:
        low = max(low, low_quantile - (high_quantile - low_quantile) / 4)
        high = min(high, high_quantile + (high_quantile - low_quantile) / 4)
    margin = max(0.03 * (high - low), 1e-12 * abs(high)) if high > low else max(0.5, 0.03 * abs(high))
    return low - margin, high + margin


def draw_points(ax: Axes, points: np.ndarray, labels: np.ndarray) -> None:
    limits = np.array([_compute_axis_limits(column) for column in points.T])
    if len(points) <= MAX_MARKERS:
        order = np.argsort(labels >= 0, kind="stable")  # draw noise first, below the clusters
        size = np.clip(12_000 / len(points), 2, 30)
        ax.scatter(
            points[order, 0],
            points[order, 1],
            size,
            get_label_colors(labels[order]),
            linewidths=0,
            alpha=0.85,
        )
        visible_count = int(((points >= limits[:, 0]) & (points <= limits[:, 1])).all(axis=1).sum())
    else:
        sums = _accumulate_pixels(points, labels, limits)
        ax.imshow(_render_image(sums), origin="lower", aspect="auto", extent=tuple(limits.ravel()))
        visible_count = int(sums[3].sum())
    ax.set(xlim=limits[0], ylim=limits[1])
    if visible_count < len(points):
        text = f"{len(points) - visible_count:,} outliers not shown"
        ax.text(
            0.99,
            0.01,
            text,
            transform=ax.transAxes,
            ha="right",
            va="bottom",
            size="small",
            color=FOREGROUND_COLOR,
        )


def _accumulate_pixels(points: np.ndarray, labels: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return (4, IMAGE_SIZE, IMAGE_SIZE): each pixel's red, green and blue sums, and its row count."""
    sums = np.zeros((4, IMAGE_SIZE * IMAGE_SIZE))
    for start in range(0, len(points), ROW_BATCH_SIZE):
        block = slice(start, start + ROW_BATCH_SIZE)
        x, y = (
            (column - low) * (IMAGE_SIZE / (high - low))
            for column, (low, high) in zip(points[block].T, limits, strict=True)
        )
        visible_mask = (x >= 0) & (x < IMAGE_SIZE) & (y >= 0) & (y < IMAGE_SIZE)
        pixels = y[visible_mask].astype(np.intp) * IMAGE_SIZE + x[visible_mask].astype(np.intp)
        for total, weights in zip(
            sums, [*get_label_colors(labels[block][visible_mask]).T, None], strict=True
        ):
            total += np.bincount(pixels, weights, len(total))
    return sums.reshape(4, IMAGE_SIZE, IMAGE_SIZE)


def _render_image(sums: np.ndarray) -> np.ndarray:
    """Each pixel has the mean color of its rows, and an opacity that grows with the density around it."""
    counts = sums[3]
    density = np.log1p(uniform_filter(counts, 3).clip(0))
    opacity = (counts > 0) * (
        MIN_OPACITY + (1 - MIN_OPACITY) * density / np.quantile(density[counts > 0], 0.95)
    )
    return np.dstack([*(sums[:3] / np.maximum(counts, 1)), opacity]).clip(0, 1)


def _add_legend(ax: Axes, labels: np.ndarray) -> None:
    low, high = max(int(labels.min()), -1), int(labels.max())
    if high - low >= MAX_LEGEND_ENTRIES:
        return
    present = [label for label in [*range(max(low, 0), high + 1), -1] if (labels == label).any()]
    markers = [
        Line2D([], [], marker="o", linestyle="", color=tuple(get_label_colors(label))) for label in present
    ]
    titles = ["noise" if label < 0 else str(label) for label in present]
    ax.legend(markers, titles, title="cluster", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
