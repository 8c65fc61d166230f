"""Each search path of the compiled backends against the reference."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import HDBSCAN
from gpuclust._cluster.agnes.single_linkage import RowBoruvka
from tests.cluster.hdbscan.test_estimator import make_grid_rows, make_varied_blobs
from tests.kernels.test_tensor_cores import AGNES_KERNELS, count_kernel_runs
from tests.support.datasets import (
    CPU_AND_THOROUGH_CUDA,
    DATASET_KINDS,
    EACH_TARGET,
    METRICS,
    compute_exact_matrix,
    make_dataset,
)

ATTRIBUTES = "labels_", "probabilities_", "outlier_scores_", "linkage_matrix_"


def check_parity(backend, X, sample_weight=None, **parameters):
    model, expected = (
        HDBSCAN(backend=name, **parameters).fit(X, sample_weight=sample_weight)
        for name in (backend, "reference")
    )
    for name in ATTRIBUTES:
        assert_array_equal(getattr(model, name), getattr(expected, name), err_msg=name, strict=True)
    return model, expected


@pytest.fixture
def force_scans(monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.agnes.wide_bvh.MIN_DIMS_FOR_SCAN", 0)
    monkeypatch.setattr("gpuclust._cluster.agnes.wide_bvh.MIN_LEAF_FRACTION_FOR_SCAN", 0)


@pytest.fixture
def force_hyperplanes(monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.agnes.separation._estimate_visited_leaves", lambda bvh: 1000)


@pytest.fixture
def force_tensor_cores(monkeypatch):
    monkeypatch.setattr("gpuclust._cluster.agnes.cuda.TENSOR_ROWS", range(2**24))
    monkeypatch.setattr("gpuclust._cluster.agnes.wide_bvh.N_TRIAL_TRAVERSALS", 1)


@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.parametrize("uses_scans", [False, True])
def test_cpu_on_adversarial_input(kind, uses_scans, request):
    if uses_scans:
        request.getfixturevalue("force_scans")
    rng = np.random.default_rng(len(kind))
    check_parity("cpu", make_dataset(kind, 600, 3, np.float64))
    weights = rng.integers(4, size=300) / 3
    check_parity("cpu", make_dataset(kind, 300, 5, np.float64), weights, min_samples=int(rng.integers(1, 50)))


@CPU_AND_THOROUGH_CUDA
def test_separated_components_are_pruned_by_hyperplanes(backend, force_hyperplanes, monkeypatch):
    query_counts, prune_queries = [], RowBoruvka._prune_queries

    def count_queries(boruvka, queries):
        remaining = prune_queries(boruvka, queries)
        query_counts.append((len(queries), len(remaining)))
        return remaining

    monkeypatch.setattr(RowBoruvka, "_prune_queries", count_queries)
    rng = np.random.default_rng(0)
    check_parity(
        backend, np.tile(rng.normal(size=(35, 4)) * 30, (4, 1)) + rng.normal(size=(140, 4)), min_samples=2
    )
    n_queries, n_remaining = np.sum(query_counts, axis=0)
    assert n_remaining < n_queries / 2


@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_hyperplane_bounds_hold_on_adversarial_input(kind, force_hyperplanes):
    check_parity("cpu", make_dataset(kind, 300, 1 + len(kind) % 4, np.float64))


@pytest.mark.parametrize("min_samples", [40, 70])
def test_cpu_on_wide_rows_with_and_without_whole_neighborhoods_listed(min_samples):
    check_parity("cpu", make_dataset("blobs", 500, 48, np.float64), min_samples=min_samples)


def test_cpu_with_several_levels_of_boxes():
    check_parity("cpu", make_varied_blobs(2500), min_samples=10)


@pytest.mark.sweep
@EACH_TARGET
@METRICS
@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.thorough), np.float64])
def test_every_metric(backend, metric, p, dtype):
    X = make_dataset("lattice" if metric == "hamming" else "blobs", 100, 5, dtype, metric)
    if metric not in ("minkowski", "haversine"):
        check_parity(backend, X, metric=metric)
        return
    model, expected = (HDBSCAN(metric=metric, p=p, backend=name).fit(X) for name in (backend, "reference"))
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(model.linkage_matrix_, expected.linkage_matrix_, rtol=1e-12)


@pytest.mark.cuda
def test_cuda_with_duplicates_weights_and_new_rows(device):
    X = make_grid_rows(110)
    model, expected = check_parity("cuda", X, np.random.default_rng(0).integers(4, size=110) / 2)
    assert_array_equal(model.predict(X[:40] + 0.4), expected.predict(X[:40] + 0.4), strict=True)


@pytest.mark.cuda
@pytest.mark.thorough
def test_cuda_scans(device, force_scans):
    check_parity("cuda", make_dataset("blobs", 150, 5, np.float64))


@pytest.mark.cuda
@pytest.mark.parametrize("is_sparse", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_cuda_with_precomputed_distances(device, is_sparse):
    distances = compute_exact_matrix(make_grid_rows(70))
    distances[distances > 4] = np.inf
    data = scipy.sparse.csr_array(np.where(distances < np.inf, distances, 0)) if is_sparse else distances
    check_parity("cuda", data, np.arange(70) % 3, metric="precomputed")


@pytest.mark.cuda
def test_device_input_gives_device_output(device):
    import cupy

    X = make_varied_blobs(60)
    model, expected = HDBSCAN(store_centers="both").fit(cupy.asarray(X)), HDBSCAN(store_centers="both").fit(X)
    assert model.backend_ == "cuda"
    for name in (*ATTRIBUTES, "centroids_", "medoids_"):
        assert_array_equal(getattr(model, name).get(), getattr(expected, name), err_msg=name)
    assert_array_equal(model.recut(12).labels_.get(), expected.recut(12).labels_)
    assert_array_equal(model.dbscan_clustering(1.5).get(), expected.dbscan_clustering(1.5))
    assert_array_equal(model.predict(cupy.asarray(X)).get(), expected.labels_)
    assert_array_equal(model.condensed_tree_.row_clusters, expected.condensed_tree_.row_clusters)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [18, pytest.param(128, marks=pytest.mark.thorough)])
def test_tensor_cores_without_spills(emulated_device, force_tensor_cores, width):
    check_parity("cuda", make_dataset("blobs", 135, width, np.float64))
    for kernel in AGNES_KERNELS:
        assert count_kernel_runs(emulated_device, kernel) > 0
        assert not any(assembly.stack_bytes for assembly in emulated_device.assemblies[kernel].values())


@pytest.mark.cuda
@pytest.mark.thorough
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_tensor_cores_on_adversarial_input(device, force_tensor_cores, kind):
    check_parity("cuda", make_dataset(kind, 150, 13, np.float32), min_samples=len(kind) // 2)
