"""k-means++ with float32 bounds on the gains picks the seeds of the reference."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.kmeans.input import InMemoryInput
from tests.support.datasets import DATASET_KINDS, make_dataset


def assert_same_seeds(X, k, metric="euclidean", weights=None, seed=0):
    """The generator must end in the same state, too."""
    results = []
    for name in "cpu", "reference":
        backend, rng = choose_backend(name, DispatchCost(False, 0, 0)), np.random.RandomState(seed)
        fit_input = InMemoryInput(backend, X, Metric(metric), weights)
        (centers,) = fit_input.iter_initial_centers("k-means++", k, 1, rng, lambda *_: lambda: None)
        results.append([*centers.ravel(), rng.uniform()])
    assert_array_equal(*results)


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 25), marks=pytest.mark.thorough)], ids=["quick", "thorough"]
)
@pytest.mark.parametrize("metric", ["euclidean", pytest.param("cosine", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_random_shapes_and_weights(kind, metric, seeds):
    for seed in seeds:
        rng = np.random.default_rng([seed, list(DATASET_KINDS).index(kind)])
        n_rows, n_features, k = rng.integers([200, 2, 1], [900, 40, 200])
        X = make_dataset(kind, n_rows, n_features, [np.float32, np.float64][seed % 2], seed=seed)
        weights = [None, rng.integers(0, 3, n_rows) / 3, 10 ** rng.uniform(-60, 0, n_rows)][rng.integers(3)]
        assert_same_seeds(X, k, metric, weights, seed)


def test_gains_that_differ_by_less_than_float32_resolves():
    X = np.eye(40) + 1e-9 * np.random.default_rng(0).normal(size=(40, 40))
    assert_same_seeds(X, 20)


def test_steps_on_several_threads(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "3")
    assert_same_seeds(make_dataset("blobs", 4000, 400, np.float32), 4)
