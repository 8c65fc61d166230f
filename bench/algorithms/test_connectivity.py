"""AGNES with `connectivity`, against scikit-learn."""

import numpy as np
import pytest
import sklearn.cluster
import sklearn.datasets
from scipy.ndimage import gaussian_filter
from sklearn.feature_extraction.image import grid_to_graph
from sklearn.neighbors import kneighbors_graph

from bench.helpers import print_row
from gpuclust import AGNES
from gpuclust._benchmark.harness import time_rounds

N_CLUSTERS = 20


def load_image(n_rows):
    """Return the pixels of a smoothed square of a photograph, and their grid."""
    side = round(n_rows**0.5)
    image = sklearn.datasets.load_sample_image("china.jpg")[-side:, :side].astype(float)
    return gaussian_filter(image, (1, 1, 0)).reshape(-1, 3), grid_to_graph(side, side)


def make_roll(n_rows):
    X = sklearn.datasets.make_swiss_roll(n_rows, noise=0.05, random_state=0)[0]
    return X, kneighbors_graph(X, 10)


def load_digits(n_rows):
    X = sklearn.datasets.load_digits().data[:n_rows]
    X = X + np.random.default_rng(0).normal(0, 0.01, X.shape)  # ties may be broken differently
    return X, kneighbors_graph(X, 10)


CASES = [
    *((load_digits, 1_797, linkage) for linkage in ("ward", "single", "complete", "average")),
    *((dataset, 40_000, linkage) for dataset in (load_image, make_roll) for linkage in ("ward", "single")),
    *(
        (dataset, 10_000, linkage)
        for dataset in (load_image, make_roll)
        for linkage in ("complete", "average")
    ),
]


@pytest.mark.parametrize(("dataset", "n_rows", "linkage"), CASES)
def test_against_scikit_learn(dataset, n_rows, linkage, scale):
    X, graph = dataset(int(n_rows * scale))
    parameters = {"linkage": linkage, "connectivity": graph, "compute_distances": True}
    baseline = sklearn.cluster.AgglomerativeClustering(N_CLUSTERS, **parameters)
    model = AGNES(N_CLUSTERS, **parameters, backend="cpu").fit(X)
    seconds, baseline_seconds = (
        time_rounds(lambda: model.fit(X), 3)[1],
        time_rounds(lambda: baseline.fit(X))[1],
    )
    name = f"{dataset.__name__.partition('_')[2]} {len(X):,} x {X.shape[1]}, {linkage}"
    print_row(
        name,
        f"{seconds * 1e3:.3g} ms",
        f"{baseline_seconds * 1e3:,.0f} ms",
        f"{baseline_seconds / seconds:.0f}x",
    )
    np.testing.assert_allclose(model.distances_, baseline.distances_, 1e-9, 1e-9)


@pytest.mark.parametrize("linkage", ["ward", "single", "average"])
def test_a_megapixel_grid(linkage, scale):
    side = int(1000 * scale**0.5)
    X = gaussian_filter(np.random.default_rng(0).random((side, side, 3)), (2, 2, 0)).reshape(-1, 3)
    AGNES(linkage=linkage, connectivity=grid_to_graph(9, 9), backend="cpu").fit(X[:81])  # warm-up
    model = AGNES(N_CLUSTERS, linkage=linkage, connectivity=grid_to_graph(side, side), backend="cpu")
    print_row(f"{len(X):,}", linkage, f"{time_rounds(lambda: model.fit(X))[1]:.3g} s")
    assert model.n_clusters_ == N_CLUSTERS
