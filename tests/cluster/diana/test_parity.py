"""DIANA's kernels on inputs that span several CUDA blocks and end in a partial one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import DIANA
from gpuclust._backends.data import Metric, PrecomputedDistances
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._cluster.diana import compiled
from gpuclust._cluster.diana.dispatch import make_divisive_solver
from gpuclust._utils.validation import check_rows
from gpuclust_kernels.diana import state
from tests.support.datasets import EACH_TARGET, compute_exact_matrix, make_dataset

THOROUGH = pytest.mark.thorough


@pytest.fixture
def small_batches(monkeypatch, backend):
    """Make small clusters take the code path of large ones, with a pool smaller than the cluster."""
    settings = {"ITEM_NS": 30, "POOL_SIZE": 64, "MAX_BATCH_LENGTH": 32}
    for name, value in (settings | ({"BATCHED_MOVE_NS": 3} if backend == "cuda" else {})).items():
        monkeypatch.setattr(f"gpuclust_kernels.diana.{backend}_split.{name}", value)


@EACH_TARGET
@pytest.mark.parametrize(
    ("split", "kind"),
    [
        ("average", "noise"),
        pytest.param("average", "duplicates", marks=THOROUGH),
        pytest.param("nearest", "lattice", marks=THOROUGH),
    ],
)
def test_batches_of_moves_match_reference(backend, small_batches, split, kind):
    X = make_dataset(kind, 203, 5, np.float64)
    actual, expected = (DIANA(4, split=split, backend=name).fit_predict(X) for name in (backend, "reference"))
    assert_array_equal(actual, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "metric",
    [
        "euclidean",
        *(
            pytest.param(name, marks=THOROUGH)
            for name in ["sqeuclidean", "manhattan", "chebyshev", "hamming", "cosine", "haversine"]
        ),
    ],
)
def test_cuda_stats_of_a_cluster_that_shares_its_end_leaves(device, metric):
    X, start, stop = make_dataset("tenths", 330, 5, np.float64, metric), 37, 301
    backend, checked_metric = choose_backend("cuda", DispatchCost(False, 0, 0)), Metric(metric)
    rows = check_rows(backend, X, checked_metric, "X")
    solver = make_divisive_solver(backend, rows, checked_metric)
    backend.import_kernels("diana.split").compute_cluster_stats(
        solver._state, solver._batches[0], start, stop, 1, True, 1.0
    )
    table = solver._state.table.get().reshape(state.N_ROW_FIELDS, -1)
    D, tolerance = compute_exact_matrix(X[start:stop], metric), 1e-12 * (metric == "haversine")
    assert_allclose(table[state.CLUSTER_SUM, start:stop], D.sum(axis=1), rtol=1e-13 + tolerance)
    assert_allclose(table[state.MAX_BOUND, start:stop], np.triu(D).max(axis=1), rtol=tolerance)
    np.fill_diagonal(D, np.inf)
    assert_allclose(table[state.CLUSTER_MIN, start:stop], D.min(axis=1), rtol=tolerance)
    assert not table[:, :start].any()
    assert not table[:, stop:].any()


def test_sums_of_distances_that_overflow_raise():
    """Validation rejects such distances, so these go straight to the backend."""
    backend = choose_backend("cpu", DispatchCost(False, 0, 0))
    solver = make_divisive_solver(
        backend, PrecomputedDistances.from_dense(np, np.where(np.eye(4), 0, 1.5e308)), Metric("precomputed")
    )
    with pytest.raises(ValueError, match="not finite"):
        solver.split(False, 0.0, 3, lambda: None)


@pytest.mark.parametrize(
    "metric",
    [
        "euclidean",
        "cosine",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("sqeuclidean", "manhattan", "chebyshev", "hamming", "correlation")
        ),
    ],
)
def test_stored_distances_of_wide_rows_match_reference(monkeypatch, metric):
    shapes, fill_matrix = [], compiled.fill_exact_matrix
    monkeypatch.setattr(
        compiled, "fill_exact_matrix", lambda *args: shapes.append(args[1].shape) or fill_matrix(*args)
    )
    for kind in ["blobs", "duplicates", "tenths"]:
        X = make_dataset(kind, 75, 150, np.float32, metric)
        actual, expected = (
            DIANA(metric=metric, compute_full_tree=True, backend=backend).fit(X).linkage_matrix_
            for backend in ("cpu", "reference")
        )
        np.testing.assert_array_equal(actual, expected)
    assert len(shapes) == 3
