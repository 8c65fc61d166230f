"""The CPU's kernels for small and wide inputs, and its steps before and after them."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import AGNES
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.agnes import cpu, cpu_sources
from gpuclust._cluster.agnes.dispatch import make_agglomeration
from gpuclust._cluster.agnes.solver import NoProgressError
from tests.cluster.agnes.test_estimator import EACH_LINKAGE, fit_linkage_matrix
from tests.cluster.agnes.test_parity import assert_same_tree

METRICS = "euclidean", "sqeuclidean", "manhattan", "chebyshev", "hamming", "cosine", "correlation"


@pytest.fixture(params=[np.inf, -np.inf], ids=["computed", "stored"])
def each_source(request, monkeypatch):
    monkeypatch.setattr(cpu_sources, "MATRIX_FIXED_COLUMNS", request.param)


def make_target_agglomeration(backend_name, X):
    backend, metric = choose_backend(backend_name, DispatchCost(False, 0, 0)), Metric("euclidean")
    return make_agglomeration(backend, backend.make_rows(X, metric), metric)


@EACH_LINKAGE
@pytest.mark.usefixtures("each_source")
@pytest.mark.parametrize("n_rows", [2, 3, 32, 33, 97, 230])
def test_every_block_count_gives_the_reference_tree(linkage, n_rows):
    rng = np.random.default_rng(n_rows)
    X, weights = rng.normal(size=(n_rows, 1 + n_rows % 11)), rng.integers(1, 4, n_rows)
    assert_same_tree(*(fit_linkage_matrix(X, linkage, name, weights) for name in ("cpu", "reference")))


@pytest.mark.parametrize("linkage", ["single", "complete", "weighted", "ward", "centroid", "median"])
@pytest.mark.usefixtures("each_source")
def test_ties_survive_compaction(linkage):
    X = np.random.default_rng(0).integers(7, size=(260, 3))
    assert_same_tree(*(fit_linkage_matrix(X, linkage, name) for name in ("cpu", "reference")))


@pytest.mark.parametrize("linkage", ["average", "complete"])
def test_replayed_merges_give_the_distances_of_copies(linkage, monkeypatch):
    """Rows replay merges only until a compaction. On integers, both sources have the same distances."""
    X, trees = np.random.default_rng(0).integers(5, size=(400, 8)), []
    for fixed_columns in (np.inf, -np.inf):
        monkeypatch.setattr(cpu_sources, "MATRIX_FIXED_COLUMNS", fixed_columns)
        trees.append(fit_linkage_matrix(X, linkage, "cpu"))
    assert_array_equal(*trees)


@pytest.mark.parametrize("linkage", ["average", "ward", "median"])
def test_the_kernel_resumes_after_its_budget(linkage, monkeypatch):
    X, counts = np.random.default_rng(0).normal(size=(150, 3)), []
    expected = make_target_agglomeration("cpu", X).merge_clusters(linkage, np.ones(len(X)), counts.append)
    assert counts == [1]
    monkeypatch.setattr(cpu, "STEPS_PER_CALL", 1)
    merges = make_target_agglomeration("cpu", X).merge_clusters(linkage, np.ones(len(X)), counts.append)
    assert set(counts) == set(range(1, len(X) + 1))
    assert_array_equal(merges, expected)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("fixed_columns", [np.inf, pytest.param(-np.inf, marks=pytest.mark.thorough)])
def test_every_metric(metric, fixed_columns, monkeypatch):
    """Single linkage has exact heights, so it must also break the ties of rounded values alike."""
    monkeypatch.setattr(cpu_sources, "MATRIX_FIXED_COLUMNS", fixed_columns)
    rng = np.random.default_rng(0)
    X, noise = rng.integers(4, size=(120, 9)) / 10, rng.normal(size=(120, 9))
    assert_array_equal(
        *(fit_linkage_matrix(X, "single", name, metric=metric) for name in ("cpu", "reference"))
    )
    trees = (fit_linkage_matrix(noise, "complete", name, metric=metric) for name in ("cpu", "reference"))
    assert_allclose(*trees, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("linkage", ["ward", "centroid", "median"])
@pytest.mark.usefixtures("each_source")
@pytest.mark.parametrize("scale", [1e-158, 1, 1e130])
def test_lower_bounds_hold_at_every_scale(linkage, scale):
    rng = np.random.default_rng(1)
    X = scale * (
        rng.integers(3, size=(150, 4)) * 1e6 + rng.normal(size=(150, 4)) * 10 ** rng.uniform(-3, 3, (150, 1))
    )
    weights = 10 ** rng.uniform(-9, 0, len(X))
    trees = (fit_linkage_matrix(X, linkage, name, weights) for name in ("cpu", "reference"))
    assert_allclose(*(np.sort(tree[:, 2]) for tree in trees), rtol=1e-11, atol=1e-160)


@pytest.mark.parametrize("linkage", ["single", "average", "ward", "centroid"])
def test_rows_that_are_not_finite_raise_instead_of_looping(linkage):
    """Validation rejects such input, so the test calls the backend directly."""
    agglomeration = make_target_agglomeration("cpu", np.array([[0], [1], [3], [np.nan], [np.nan]]))
    merge_clusters = partial(agglomeration.merge_clusters, linkage, np.ones(5))
    merge = agglomeration.build_spanning_tree if linkage == "single" else merge_clusters
    with pytest.raises(NoProgressError, match=r"among \d clusters"):
        merge(lambda n_clusters: None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_weights", [1, 3000])
def test_duplicates_collapse_as_in_the_reference(dtype, n_weights):
    rng = np.random.default_rng(0)
    X = (rng.integers(3, size=(3000, 5)) * rng.choice([-1.0, 1.0], (3000, 5))).astype(
        dtype
    )  # with both zeros
    weights = rng.random(n_weights)
    results = (
        make_target_agglomeration(name, X).collapse_duplicates(weights) for name in ("cpu", "reference")
    )
    for actual, expected in zip(*results, strict=True):
        assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("n_clusters", [1, 2, 17, 59, 60])
def test_the_labels_of_a_fit_equal_those_of_a_cut(n_clusters):
    model = AGNES(n_clusters, backend="cpu").fit(np.random.default_rng(0).integers(6, size=(60, 2)))
    assert_array_equal(model.labels_, model.cut(n_clusters), strict=True)
    assert model.n_clusters_ == model.labels_.max() + 1 == n_clusters
