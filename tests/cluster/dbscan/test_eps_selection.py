"""`suggest_eps`, which is `eps="auto"`."""

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score

from gpuclust import DBSCAN, k_distances, suggest_eps
from gpuclust._cluster.dbscan.eps_search import find_knee
from tests.support.datasets import EACH_BACKEND

TRIANGLE = np.array([(0, 0), (20, 0), (10, 17)])
SEEDS = pytest.mark.parametrize("seed", range(3))


def make_clusters(rng, n_rows, centers=TRIANGLE, scale=1.0):
    groups = np.arange(n_rows) % len(centers)
    return centers[groups] + scale * rng.normal(size=(n_rows, centers.shape[1])), groups


def make_lattice(rng, side, spacing):
    return spacing * (np.argwhere(np.ones((side, side))) + 0.1 * rng.normal(size=(side**2, 2)))


def assert_finds(X, groups, **options):
    model = DBSCAN("auto", **options).fit(X)
    assert model.eps_ > 0
    assert model.labels_.max() == groups.max()
    assert adjusted_rand_score(groups, model.labels_) > 0.96


@SEEDS
@pytest.mark.parametrize("n_rows", [18, 100, 3000, 100_000])
def test_separated_clusters_are_found_at_any_row_count(n_rows, seed):
    assert_finds(*make_clusters(np.random.default_rng(seed), n_rows))


@SEEDS
@pytest.mark.parametrize(("scale", "step"), [(1, 0.1), (1, 1), (1, 3), (0.3, 1), (0.16, 1), (0.05, 1)])
def test_rounded_values(scale, step, seed):
    X, groups = make_clusters(np.random.default_rng(seed), 3000, scale=scale)
    assert_finds(step * np.round(X / step), groups)


@SEEDS
def test_one_rounded_column_is_not_cut_into_its_levels(seed):
    X, groups = make_clusters(np.random.default_rng(seed), 3000)
    assert_finds(np.column_stack([X[:, 0].round(), X[:, 1]]), groups)


@SEEDS
@pytest.mark.parametrize("repeats", [2, 3, 5, 20])
def test_repeated_rows(repeats, seed):
    X, groups = make_clusters(np.random.default_rng(seed), 600)
    assert_finds(X.repeat(repeats, axis=0), groups.repeat(repeats))


@SEEDS
def test_other_shapes_and_sizes(seed):
    rng = np.random.default_rng(seed)
    assert_finds(*make_clusters(rng, 3000, TRIANGLE[:, :1] * 2))
    assert_finds(*make_clusters(rng, 2000, make_lattice(rng, 7, 20)))
    assert_finds(*make_circles(300, noise=0.02, factor=0.4, random_state=seed))
    groups = np.repeat([0, 1, 2], [18_000, 2000, 40])
    assert_finds(TRIANGLE[groups] + rng.normal(size=(len(groups), 2)), groups)
    assert_finds((rng.random(len(groups)) + 3 * groups)[:-40, None], groups[:-40])


@SEEDS
@pytest.mark.parametrize("cluster_size", [20, 100, 300])
@pytest.mark.parametrize("layout", ["random", "lattice and a distant cluster", "two distant lattices"])
def test_touching_clusters_do_as_well_as_at_the_knee(layout, cluster_size, seed):
    rng = np.random.default_rng(seed)
    centers = {
        "random": rng.uniform(0, 70, (40, 2)),
        "lattice and a distant cluster": np.vstack([make_lattice(rng, 6, 6.5), [90, 90]]),
        "two distant lattices": np.vstack([make_lattice(rng, 4, 6.5), make_lattice(rng, 4, 6.5) + 60]),
    }[layout]
    X, groups = make_clusters(rng, cluster_size * len(centers), centers)
    knee = find_knee(np.sort(k_distances(X, 5)))
    expected, actual = (adjusted_rand_score(groups, DBSCAN(eps).fit_predict(X)) for eps in (knee, "auto"))
    assert actual >= expected - 0.02 > 0.4


def test_background_noise_stays_noise():
    rng = np.random.default_rng(0)
    X = np.float32([*rng.uniform(0, 1, (450, 2)), *rng.uniform(5, 60, (50, 2)), [1e9, 0]])
    distances = k_distances(X, 5)
    assert np.quantile(distances[:450], 0.95) <= suggest_eps(X, 5) < distances[450:].min()


@EACH_BACKEND
def test_every_backend_gives_the_same_eps(backend):
    X = make_clusters(np.random.default_rng(0), 45)[0].astype(np.float32)
    assert suggest_eps(X, backend=backend) == suggest_eps(X, backend="reference")


@pytest.mark.parametrize(
    "backend",
    ["reference", "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.thorough])],
    indirect=True,
)
def test_repeated_rows_and_their_distances_give_the_same_eps(backend):
    X, groups = make_clusters(np.random.default_rng(0), 24)
    X, groups = X.repeat(5, axis=0), groups.repeat(5)
    expected, distances = suggest_eps(X, backend="reference"), cdist(X, X)
    assert_finds(X, groups, backend="reference")
    assert suggest_eps(X, backend=backend) == expected
    sparse = scipy.sparse.csr_array(distances + 1)
    sparse.data -= 1
    for matrix in (distances + 1e-15, sparse):
        assert suggest_eps(matrix, metric="precomputed", backend=backend) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "hamming", "haversine"])
@pytest.mark.parametrize("min_samples", [1, 2, 50])
def test_eps_is_positive_and_valid_for_degenerate_input(metric, min_samples):
    options = {"min_samples": min_samples, "metric": metric, "backend": "reference"}
    for X in ([[1, 1]], [[1, 1]] * 9, [[1, 1], [-1, -2]], [[1, 1], [-1, -2]] * 6):
        assert DBSCAN(suggest_eps(X, **options), **options).fit(X).eps_ > 0
