"""The medoid search's kernels on inputs that span several CUDA blocks and end in a partial one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import PAM
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.kmedoids.dispatch import make_medoid_search
from gpuclust._utils.validation import check_rows
from tests.support.datasets import EACH_TARGET, compute_exact_matrix, make_dataset

THOROUGH = pytest.mark.thorough


@EACH_TARGET
@pytest.mark.parametrize("read_bytes", [10**9, -(10**9)], ids=["tile", "matrix"])
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=THOROUGH)])
def test_swap_bounds_are_tight_and_exact_changes_are_repeatable(backend, monkeypatch, read_bytes, dtype):
    monkeypatch.setattr("gpuclust._cluster.kmedoids.data.READ_BYTES", read_bytes)
    monkeypatch.setattr("gpuclust._cluster.kmedoids.compiled.CHUNK_LEAVES", 2)
    X = make_dataset("noise", 171, 6, dtype)
    medoids = np.array([3, 170, 64])
    candidates = np.arange(170, 20, -1)
    X, weights = X * (1e30 if dtype is np.float64 else 1), np.arange(len(X)) % 4 / 4
    compiled, metric = choose_backend(backend, DispatchCost(False, 0, 0)), Metric("euclidean")
    rows = check_rows(compiled, X, metric, "X")
    search = make_medoid_search(
        compiled, rows, metric, compiled.to_device(weights), len(medoids), len(X) ** 2
    )
    search.set_medoids(medoids)
    D = compute_exact_matrix(X)
    cost = weights @ D[:, medoids].min(axis=1)
    remaining = [D[:, np.delete(medoids, slot)].min(axis=1, keepdims=True) for slot in range(len(medoids))]
    expected = np.transpose([weights @ np.minimum(D[:, candidates], nearest) for nearest in remaining]) - cost

    bounds = search.compute_changes(candidates, False)[:, :-1]
    assert (bounds <= expected + 1e-13 * cost).all()
    assert_allclose(bounds, expected, atol=1e-4 * cost)
    first, second = search.compute_changes(candidates[[7, 7]], True)
    assert_array_equal(first, second)
    assert_allclose(first, np.append(expected[7], cost), atol=1e-13 * cost)


@EACH_TARGET
def test_swaps_that_do_not_lower_the_cost_raise_instead_of_cycling(backend, monkeypatch):
    for module in ("compiled", "cpu_table"):  # accept a swap that changes nothing
        monkeypatch.setattr(f"gpuclust._cluster.kmedoids.{module}.MIN_GAIN", -1)
    with pytest.raises(ValueError, match="did not lower the cost"):
        PAM(1, init=[0], backend=backend).fit(np.float32([[0], [1]]))
