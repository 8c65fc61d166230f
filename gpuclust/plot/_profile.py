"""The profile plot: each cluster's mean in each column, colored by its difference from the overall mean."""

from numbers import Integral

import numpy as np
from matplotlib.axes import Axes
from sklearn.utils import check_scalar

from gpuclust._evaluation.description import ClusterDescription
from gpuclust.plot._style import LITERAL_TEXT, prepare_axes, shorten_text

MAX_CLUSTERS, DEFAULT_VARIABLE_COUNT = 12, 20
MAX_EFFECT = 2  # standard deviations at the ends of the color scale
_MIN_EFFECT_FOR_WHITE_TEXT = 1.2


def profile(
    description: ClusterDescription, *, variables: int = DEFAULT_VARIABLE_COUNT, ax: Axes | None = None
) -> Axes:
    """Draw a table of each cluster's means: red where they are above the overall mean, and blue below.

    Parameters
    ----------
    description : ClusterDescription
        From `gpuclust.describe_clusters`. Only the 12 largest clusters are drawn.
    variables : int, default=20
        The maximum number of numeric columns and categories. Those that differ most are drawn.
    ax : Axes, optional

    Examples
    --------
    >>> import gpuclust
    >>> description = gpuclust.describe_clusters([[20], [30], [60], [70]], [0, 0, 1, 1], names=["age"])
    >>> [text.get_text() for text in profile(description).texts]
    ['25.0', '65.0']
    """
    check_scalar(variables, "variables", Integral, min_val=1)
    if not description.effects.size:
        raise ValueError("There is no profile to draw: every row is noise, or no column can be described.")
    clusters = description.get_largest_indices(MAX_CLUSTERS)
    effects = description.effects[clusters]
    shown = np.sort(np.argsort(-abs(effects).max(axis=0), kind="stable")[:variables])
    cluster_count, variable_count = description.effects.shape
    ax = prepare_axes(
        ax,
        "cluster (rows)"
        + f": the {len(clusters)} largest of {cluster_count:,}" * (len(clusters) < cluster_count),
        f"the {len(shown)} of {variable_count:,} variables that differ most" * (len(shown) < variable_count),
    )
    image = ax.imshow(effects[:, shown].T, "RdBu_r", aspect="auto", vmin=-MAX_EFFECT, vmax=MAX_EFFECT)
    for y, index in enumerate(shown):
        for x, cluster in enumerate(clusters):
            text = description.variables[index].format_value(description.means[cluster, index])
            color = "white" if abs(effects[x, index]) > _MIN_EFFECT_FOR_WHITE_TEXT else "black"
            ax.text(x, y, text, color=color, ha="center", va="center", size="small", clip_on=True)
    titles = [
        f"{shorten_text(description.labels[index])}\n({description.sizes[index]:,})" for index in clusters
    ]
    ax.set_xticks(range(len(clusters)), titles, **LITERAL_TEXT)
    names = [shorten_text(description.variables[index].name) for index in shown]
    ax.set_yticks(range(len(shown)), names, **LITERAL_TEXT)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    if effects.any():  # coordinates have no effects, which a scale would show as equal means
        ax.figure.colorbar(image, ax=ax, extend="both", label="standard deviations from the overall mean")
    return ax
