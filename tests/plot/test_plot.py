"""The data in each plot. Appearance is not tested."""

import doctest

import pytest

pytest.importorskip("matplotlib")

import numpy as np
import pandas
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy.cluster import hierarchy

import gpuclust
from gpuclust import plot
from gpuclust.plot import _scatter, _style

X = np.random.default_rng(0).normal(size=(60, 2)) + np.repeat([[0, 0], [20, 0], [0, 20]], 20, axis=0)
LABELS = np.repeat([0, 1, -1], 20)


@pytest.fixture
def ax():
    return Figure(dpi=20).subplots()


@pytest.fixture(autouse=True)
def _use_agg_and_reference_backends(monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize("name", plot.__all__)
def test_docstring_examples(name):
    (example,) = doctest.DocTestFinder().find(getattr(plot, name))
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


def test_points_are_colored_by_label(ax):
    assert plot.clusters(X, LABELS, centers=[[0, 0], [20, 0]], ax=ax) is ax
    rows, centers = ax.collections
    color_by_point = dict(
        zip(map(tuple, rows.get_offsets().tolist()), rows.get_facecolors()[:, :3], strict=True)
    )
    np.testing.assert_array_equal([color_by_point[tuple(row)] for row in X], _style.get_label_colors(LABELS))
    assert tuple(color_by_point[tuple(X[-1])]) == _style.NOISE_COLOR
    assert centers.get_offsets().tolist() == [[0, 0], [20, 0]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["0", "1", "noise"]


def test_projection_preserves_distances_of_planar_data(ax):
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(9, 2)))[0]
    plot.clusters(X @ frame.T + 100, abs(LABELS), ax=ax)
    projected = np.asarray(ax.collections[0].get_offsets())
    np.testing.assert_allclose(
        *(np.linalg.norm(rows - rows[0], axis=1) for rows in (projected, X)), atol=1e-6
    )
    assert ax.get_xlabel().startswith("principal component 1 (")


def test_large_input_is_rasterized_without_its_outlier(ax, monkeypatch):
    monkeypatch.setattr(_scatter, "ROW_BATCH_SIZE", 7000)
    rows, labels = np.tile(X, (400, 1)), np.tile(LABELS, 400)
    rows[0] = 1e9
    plot.clusters(rows, labels, ax=ax)
    (image,), (left, right, bottom, top) = ax.images, ax.images[0].get_extent()
    pixel_x, pixel_y = (
        ((X - [left, bottom]) / [right - left, top - bottom] * _scatter.IMAGE_SIZE).astype(int).T
    )
    np.testing.assert_allclose(image.get_array()[pixel_y, pixel_x, :3], _style.get_label_colors(LABELS))
    assert (image.get_array()[..., 3] > 0).sum() == len(set(zip(pixel_y, pixel_x, strict=True)))
    assert (len(ax.collections), ax.texts[0].get_text()) == (0, "1 outliers not shown")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (5, 1), (5, 3), (30_000, 2)])
def test_identical_rows(ax, shape):
    plot.clusters(np.full(shape, 1e20), np.full(shape[0], -1), ax=ax).figure.draw_without_rendering()
    assert ax.get_xlim()[0] < 1e20 < ax.get_xlim()[1]


def test_names_are_not_formulas(ax):
    plot.clusters(
        pandas.DataFrame(X, columns=[r"$\frac$", "y"]), LABELS, ax=ax
    ).figure.draw_without_rendering()
    assert ax.get_xlabel() == r"$\frac$"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, LABELS[1:]), "60 integers"),
        ((X, X[:, 0]), "integers"),
        (([[0], [np.nan]], [0, 0]), "row 1"),
    ],
)
def test_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot.clusters(*arguments)


@pytest.mark.parametrize("leaves", [2, 7, 60, 100])
def test_dendrogram_matches_scipy(ax, leaves):
    model = gpuclust.AGNES(3).fit(X)
    plot.dendrogram(model, leaves=leaves, ax=ax)
    expected = hierarchy.dendrogram(model.linkage_matrix_, leaves, "lastp", no_plot=True)
    assert [label.get_text() for label in ax.get_xticklabels()] == expected["ivl"]
    bars = sorted((x1, x2, y) for (x1, y), (x2, _) in ax.collections[0].get_segments()[2::3])
    expected_coordinates = zip(expected["icoord"], expected["dcoord"], strict=True)
    np.testing.assert_allclose(
        bars, sorted((x[0] / 10 - 0.5, x[3] / 10 - 0.5, y[1]) for x, y in expected_coordinates)
    )
    if leaves >= 60:
        stems = zip(ax.collections[0].get_segments(), ax.collections[0].get_colors(), strict=True)
        leaf_colors = dict(sorted((x, tuple(color[:3])) for ((x, y), _), color in stems if y == 0))
        np.testing.assert_array_equal(
            list(leaf_colors.values()), _style.get_label_colors(model.labels_[expected["leaves"]])
        )


def test_the_given_eps_is_marked(ax):
    plot.k_distances(gpuclust.k_distances(X, 4), eps=(eps := gpuclust.suggest_eps(X, 4)), ax=ax)
    assert ax.lines[-1].get_ydata() == [eps]
    assert plot.k_distances([1, 1, 1, 2, 47]).lines[-1].get_ydata() == [2]


def test_curves_show_the_scores(ax):
    choice = gpuclust.choose_k(X, range(2, 6), random_state=0)
    curve, marker = plot.elbow(choice, ax=ax).lines
    np.testing.assert_array_equal(curve.get_xydata(), np.c_[choice.ks, choice.scores["sse"]])
    assert marker.get_xdata() == [3]
    with pytest.raises(ValueError, match="one of silhouette"):
        plot.scores(choice, "gap")


def test_silhouette_area_equals_sum_of_values(ax):
    values = gpuclust.metrics.silhouette_samples(X, LABELS)
    shapes = plot.silhouette(values, LABELS, ax=ax).collections
    for label, shape in zip((0, 1), shapes, strict=True):
        x, y = shape.get_paths()[0].vertices.T
        assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 == pytest.approx(values[label == LABELS].sum())


def test_grid_boxes_match_clique_clusters(ax):
    model = gpuclust.CLIQUE(4, 0.2).fit(X)
    plot.grid(model, X, (1, 0), ax=ax)
    expected = [box[::-1] for cluster in model.clusters_ if cluster.label >= 0 for box in cluster.boxes]
    np.testing.assert_allclose([patch.get_bbox().get_points().T for patch in ax.patches], expected)
    with pytest.raises(ValueError, match="two different"):
        plot.grid(model, X, (0, 0))


def test_dendrogram_takes_row_names():
    model = gpuclust.AGNES(backend="reference").fit([[0], [1], [5]])
    ax = plot.dendrogram(model, row_names=["a", "$b", "c"])
    assert sorted(label.get_text() for label in ax.get_xticklabels()) == ["$b", "a", "c"]
    with pytest.raises(ValueError, match="each of the 3 fitted rows; got 2"):
        plot.dendrogram(model, row_names=["a", "b"])


def test_profile_of_coordinates_has_no_color_scale(ax):
    plot.profile(
        gpuclust.describe_clusters([[48, 2], [49, 2], [-33, 151]], [0, 0, 1], coordinates=True), ax=ax
    )
    assert ax.images[0].colorbar is None
    assert plot.profile(gpuclust.describe_clusters(X, LABELS), ax=ax).images[1].colorbar is not None


def test_profile_shows_the_variables_that_differ_most(ax):
    frame = pandas.DataFrame({"noise": np.arange(60) % 2, "$x$": X[:, 0], "$y": np.where(LABELS, "b$", "a$")})
    description = gpuclust.describe_clusters(frame, LABELS)
    plot.profile(description, variables=3, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$x$", "$y = a$", "$y = b$"]
    assert not any(label.get_parse_math() for label in ax.get_yticklabels())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0\n(20)", "1\n(20)"]
    assert [text.get_text() for text in ax.texts[2:]] == ["100%", "0%", "0%", "100%"]
    np.testing.assert_array_equal(ax.images[0].get_array(), description.effects[:, 1:].T)
    with pytest.raises(ValueError, match="every row is noise"):
        plot.profile(gpuclust.describe_clusters(X, np.full(60, -1)))


def test_condensed_tree_labels_the_selected_clusters(ax):
    model = gpuclust.HDBSCAN(3, backend="reference").fit([[0], [1], [2], [3], [100], [110], [120], [500]])
    plot.condensed_tree(model, scale=2, ax=ax)
    assert sorted(text.get_text() for text in ax.texts) == ["0", "1"]
    assert [line.get_ydata()[0] for line in ax.lines] == [2 * 97, 2 * 97]
    assert [np.ptp(area.get_paths()[0].vertices[:, 0]) for area in ax.collections] == [8, 3, 4]
    assert (
        plot.condensed_tree(model, max_clusters=2, ax=ax).get_xlabel()
        == "rows in the 2 largest of 3 clusters"
    )


def test_condensed_tree_of_equal_rows_has_a_finite_axis(ax):
    plot.condensed_tree(gpuclust.HDBSCAN(backend="reference").fit(np.ones((9, 2))), ax=ax)
    assert 0 < ax.get_ylim()[0] < ax.get_ylim()[1] < np.inf
