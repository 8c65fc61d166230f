"""The figures of --plot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.sparse.linalg import eigsh
from sklearn.base import BaseEstimator
from sklearn.preprocessing import KernelCenterer

from gpuclust import plot
from gpuclust._evaluation.description import ClusterDescription
from gpuclust._io.atomic import atomic_write
from gpuclust._io.summary import get_display_unit
from gpuclust._model_selection import Choice
from gpuclust._utils.sparse import is_sparse
from gpuclust.cli import _console
from gpuclust.cli._dataset import Dataset
from gpuclust.cli._preprocessing import fit_steps, transform_features
from gpuclust.plot import _dendrogram, _profile
from gpuclust.plot._style import LITERAL_TEXT, shorten_text

PANEL_INCHES, DOTS_PER_INCH = (7, 5), 130
MAX_PANEL_COLUMNS = 4
MAX_NAMED_LEAVES, NAMED_TREE_INCHES = 80, (18, 7)  # the names that fit on a figure of that size


@contextmanager
def _make_panels(
    path: Path, title: str, panel_count: int = 1, inches: tuple[float, float] | None = None
) -> Iterator[list[Axes]]:
    """Yield a grid of axes, then save the figure to `path`. pyplot is not used, so no window opens."""
    row_count = -(-panel_count // MAX_PANEL_COLUMNS)
    column_count, scale = -(-panel_count // row_count), 1 if panel_count <= 2 else 0.6
    inches = inches or (scale * column_count * PANEL_INCHES[0], scale * row_count * PANEL_INCHES[1])
    figure = Figure(inches, DOTS_PER_INCH, layout="constrained")
    figure.suptitle(_console.escape_control_characters(title), **LITERAL_TEXT)
    with _console.show_spinner("Drawing the plot"):
        yield [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
        with atomic_write(path) as temp_path:
            figure.savefig(temp_path)


def draw_labels(path: Path, dataset: Dataset, labels: np.ndarray) -> None:
    with _make_panels(path, f"Labels for {dataset.inputs.path.name}") as (ax,):
        _make_row_drawer(dataset)(labels, ax=ax)


def draw_model(
    path: Path,
    dataset: Dataset,
    labels: np.ndarray,
    model: BaseEstimator,
    get_row_names: Callable[[], tuple[str, list]],
) -> None:
    """`labels` are those of `dataset`, which may be a sample. `get_row_names` returns their title too."""
    model = copy(model)
    model.labels_ = labels
    has_condensed_tree = hasattr(type(model), "condensed_tree_")
    has_tree = has_condensed_tree or hasattr(model, "linkage_matrix_")
    title, row_names = get_row_names() if has_tree and not has_condensed_tree else ("", [])
    shows_names = 0 < len(row_names) <= MAX_NAMED_LEAVES and isinstance(row_names[0], str)
    inches = NAMED_TREE_INCHES if shows_names else None
    with _make_panels(
        path, f"{type(model).__name__} on {dataset.inputs.path.name}", 1 + has_tree, inches
    ) as axes:
        if hasattr(model, "edges_") and dataset.X.shape[1] > 1:
            plot.grid(model, dataset.X, names=_escape_all(dataset.get_encoded_names()), ax=axes[0])
        else:
            _make_row_drawer(dataset, model)(labels, ax=axes[0])
        if has_condensed_tree:
            factor, unit = get_display_unit(model.metric)
            plot.condensed_tree(model, scale=factor, ax=axes[1]).set_ylabel(unit or "distance")
        elif has_tree:
            factor, unit = get_display_unit(model.metric)
            leaf_count = MAX_NAMED_LEAVES if shows_names else _dendrogram.DEFAULT_LEAF_COUNT
            tree_ax = plot.dendrogram(model, leaves=leaf_count, scale=factor, row_names=row_names, ax=axes[1])
            x_label = _console.escape_control_characters(tree_ax.get_xlabel().replace("row", title, 1))
            tree_ax.set(xlabel=x_label, ylabel=unit or "height")


def draw_profile(path: Path, dataset: Dataset, description: ClusterDescription) -> None:
    cluster_count = min(len(description.sizes), _profile.MAX_CLUSTERS)
    variable_count = min(len(description.variables), _profile.DEFAULT_VARIABLE_COUNT)
    inches = max(PANEL_INCHES[0], 4 + 0.8 * cluster_count), max(3.5, 1.5 + 0.32 * variable_count)
    with _make_panels(path, f"Cluster means in {dataset.inputs.path.name}", inches=inches) as (ax,):
        if description.effects.size:
            plot.profile(description, ax=ax)
        else:
            ax.set_axis_off()
            ax.text(0.5, 0.5, "Every row is noise.", ha="center")


def draw_comparison(path: Path, dataset: Dataset, labels: dict[str, np.ndarray]) -> None:
    """All panels have the same axes, whose titles are too long for one panel and so belong to the figure."""
    draw_rows = _make_row_drawer(dataset)
    with _make_panels(path, dataset.inputs.path.name, len(labels)) as axes:
        for ax, (name, algorithm_labels) in zip(axes, labels.items(), strict=True):
            draw_rows(algorithm_labels, ax=ax)
            ax.set_title(shorten_text(name), **LITERAL_TEXT)
            if legend := ax.get_legend():
                legend.remove()
        axes[0].figure.supxlabel(axes[0].get_xlabel(), size="medium", **LITERAL_TEXT)
        axes[0].figure.supylabel(axes[0].get_ylabel(), size="medium", **LITERAL_TEXT)
        for ax in axes:
            ax.set(xlabel="", ylabel="")


def draw_k_distances(
    path: Path, dataset: Dataset, distances: np.ndarray, eps: float, k: int, unit: str
) -> None:
    with _make_panels(path, f"k-dist graph of {dataset.inputs.path.name}, k = {k}") as (ax,):
        plot.k_distances(distances, eps=eps, ax=ax).set_ylabel(ax.get_ylabel() + (unit and f", {unit}"))


def draw_choice(path: Path, dataset: Dataset, choice: Choice) -> None:
    criteria = [name for name in ("sse", "silhouette") if name in choice.scores]
    with _make_panels(path, f"How many clusters in {dataset.inputs.path.name}?", len(criteria)) as axes:
        for criterion, ax in zip(criteria, axes, strict=True):
            plot.scores(choice, criterion, ax=ax)


def _escape_all(names: list[str]) -> list[str]:
    return list(map(_console.escape_control_characters, names))


def _make_row_drawer(dataset: Dataset, model: BaseEstimator | None = None) -> Callable[..., Axes]:
    """Return a function of labels and `ax`, which draws the rows and the centers of `model`.

    Up to two numeric features are drawn in the file's units, coordinates as a map, and more as preprocessed.
    """
    features, X, names = dataset.features, dataset.X, None
    centers = getattr(model, "cluster_centers_", None)
    if dataset.metric in ("precomputed", "gower"):
        X, names = _embed_rows(dataset)
        centers = X[indices] if (indices := getattr(model, "medoid_indices_", None)) is not None else None
    elif is_sparse(X):
        X, centers = _project_sparse_rows(X, centers)
    elif len(features.names) <= 2 and not features.categories and not np.isnan(features.values).any():
        order = slice(None, None, -1 if "radians" in dataset.steps else 1)
        X, names = features.values[:, order], _escape_all(features.names)[order]
        centers = None if centers is None else dataset.to_input_units(centers)[:, order]
    elif model is not None and X.shape[1] <= 2:
        X, names = dataset.to_input_units(X), _escape_all(dataset.get_encoded_names())
        centers = None if centers is None else dataset.to_input_units(centers)
    return partial(plot.clusters, X, centers=centers, names=names)


def _project_sparse_rows(X: Any, centers: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    if min(X.shape) <= 2:
        return X.toarray(), centers
    from sklearn.decomposition import PCA

    pca = PCA(2, random_state=0).fit(X)
    return pca.transform(X), None if centers is None else pca.transform(centers)


def _embed_rows(dataset: Dataset) -> tuple[np.ndarray, list[str] | None]:
    """Return coordinates whose distances resemble those of the metric, and the titles of two axes."""
    features = dataset.features
    if dataset.metric == "gower":
        return transform_features(features, fit_steps(features, impute=True, standardize=True).values()), None
    distances = np.asarray(features.values, np.float64)
    if distances.shape[0] != distances.shape[1] or len(distances) < 3:  # as in predict
        return distances, None
    # Classical multidimensional scaling. A matrix that is not Euclidean has negative eigenvalues, so the
    # solver must find the largest by value.
    gram = KernelCenterer().fit_transform(-0.5 * np.square(distances))
    if not gram.any():
        return distances, None
    eigenvalues, vectors = eigsh(gram, 2, which="LA", rng=0)
    return (vectors * np.sqrt(eigenvalues.clip(0)))[:, ::-1], [
        f"principal coordinate {number}" for number in (1, 2)
    ]
