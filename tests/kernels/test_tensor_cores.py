"""The tensor tile: its error bounds, the searches that use it, and its kernels' resource usage."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import AGNES, DBSCAN, KMeans, count_neighbors, nearest_centers
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import get_cuda_backend
from gpuclust._distances.filter import DistanceFilter
from gpuclust._nearest_center.dispatch import make_center_search
from tests.support.datasets import DATASET_KINDS, choose_radius, compute_exact_matrix, make_dataset

pytestmark = pytest.mark.cuda

VARIANTS = pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        ("euclidean", np.float32),
        pytest.param("euclidean", np.float64, marks=pytest.mark.thorough),
        pytest.param("cosine", np.float32, marks=pytest.mark.thorough),
        pytest.param("correlation", np.float64, marks=pytest.mark.thorough),
    ],
)


@pytest.fixture
def tensor_core_device(device):
    import cupy

    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("the tensor tile needs compute capability 8.0")
    return device


@pytest.fixture
def force_tensor_cores(monkeypatch):
    for name in (
        "MIN_FEATURES_FOR_TENSOR_CORES",
        "MIN_PRODUCTS_FOR_TENSOR_CORES",
        "MIN_CENTERS_FOR_TENSOR_CORES",
    ):
        monkeypatch.setattr(f"gpuclust._nearest_center.cuda.{name}", 0)
    monkeypatch.setattr("gpuclust._neighbors.cuda.TENSOR_ROWS", range(129, 2**24))
    monkeypatch.setattr("gpuclust._cluster.agnes.cuda.TENSOR_ROWS", range(2**24))
    monkeypatch.setattr("gpuclust._cluster.agnes.solver.ROUND_STEPS", 2000)


def count_kernel_runs(device, name):
    return sum(name in kernel for kernel, _ in device.history)


def measure_bound_usage(X):
    from gpuclust._distances import cuda_float16

    backend, metric = get_cuda_backend(), Metric("euclidean")
    rows = backend.make_rows(backend.to_device(np.float32(X)), metric)
    return cuda_float16.measure_error_bound_usage(DistanceFilter(backend, rows, rows, metric, "rank"))


def zero_sampled_rows(X):
    """The sampled rows are zero, so that centering leaves the others as they are."""
    X[::16] = 0
    return X


def make_worst_case_sums(width):
    from gpuclust._distances import cuda_float16

    return cuda_float16.make_worst_case_rows(width)


def make_worst_case_roundings(width):
    """Just below a float16 tie, rounding in opposite directions for rows of opposite sign."""
    sizes = 2.0 ** np.random.default_rng(0).integers(-3, 3, (128, 1))
    return zero_sampled_rows(np.resize([1, -1], (128, 1)) * sizes * np.full(width, 1 + 0.999 * 2.0**-11))


def make_underflowing_rows(width):
    X = np.random.default_rng(0).uniform(-1, 1, (128, width)) * 2.0**-27
    X[1] = 1
    return zero_sampled_rows(X)


@pytest.mark.parametrize(
    ("rows", "width", "min_usage"),
    [
        (make_worst_case_sums, 200, 0.5),
        (make_worst_case_roundings, 17, 0.9),
        (make_underflowing_rows, 3, 0.5),
    ],
)
def test_the_bounds_hold_on_the_worst_case_of_each_error(tensor_core_device, rows, width, min_usage):
    usage = measure_bound_usage(rows(width))
    assert usage <= 1
    assert tensor_core_device.real or usage >= min_usage


def test_a_bound_that_assumes_rounding_to_nearest_fails(emulated_device, monkeypatch):
    monkeypatch.setattr("gpuclust_kernels.distances.cuda_mma_bounds.TRUNCATIONS_PER_PRODUCT", 1 / 16)
    assert measure_bound_usage(make_worst_case_sums(200)) > 1


def test_the_bounds_hold_on_ill_conditioned_data(tensor_core_device):
    for kind in DATASET_KINDS.keys() - {"tiny", "huge", "outliers"}:  # those are beyond float32's squares
        assert measure_bound_usage(make_dataset(kind, 128, 1 + 7 * len(kind), np.float32)) <= 1, kind


def check_nearest(X, centers, metric="euclidean"):
    actual, expected = (
        nearest_centers(X, centers, metric, backend=name)[0] for name in ("cuda", "reference")
    )
    assert_array_equal(actual, expected)


@VARIANTS
def test_nearest_centers_on_ill_conditioned_data(tensor_core_device, force_tensor_cores, metric, dtype):
    for seed, kind in enumerate(DATASET_KINDS):
        count, centers, width = np.random.default_rng(seed).integers([1, 33, 2], [300, 300, 80])
        X = make_dataset(kind, count + centers, width, dtype, metric, seed)
        check_nearest(X[:count], X[count:], metric)


@pytest.mark.parametrize("width", [64, pytest.param(288, marks=pytest.mark.thorough), 320])
def test_rows_that_stay_in_shared_memory_and_rows_that_stream(tensor_core_device, width):
    X = make_dataset("blobs", 430, width, np.float32)
    check_nearest(X[:150], X[150:])


def test_a_failed_hopper_self_test_falls_back_to_mma(emulated_device, monkeypatch):
    from gpuclust._distances import cuda_mma_tiles

    score = cuda_mma_tiles.cuda_mma_self_test.score_first_tile
    monkeypatch.setattr(
        cuda_mma_tiles.cuda_mma_self_test,
        "score_first_tile",
        lambda tile, rows: score(tile, rows) + bool(tile.pipeline),
    )
    monkeypatch.setattr(
        cuda_mma_tiles, "_check_hopper_tile", cache(cuda_mma_tiles._check_hopper_tile.__wrapped__)
    )
    X = make_dataset("blobs", 430, 40, np.float32)
    with pytest.warns(RuntimeWarning, match="wgmma tile failed"):
        check_nearest(X[:150], X[150:])
    assert "sm_80" in emulated_device.assemblies["_make_ranking_kernel.<locals>.rank_tiles"]


def test_rows_near_a_bisector_with_centers_in_several_passes(tensor_core_device, monkeypatch):
    monkeypatch.setattr("gpuclust_kernels.runtime.cuda.launcher.MAX_GRID_STRIDE_BLOCKS", 1)
    rng = np.random.default_rng(1)
    centers = rng.normal(size=(4200, 24)).astype(np.float32)
    a, b = centers[rng.integers(4200, size=140)], centers[-140:]
    b[:] = a + rng.normal(size=a.shape) / 4
    offset = 10.0 ** rng.uniform(-8, -2, (140, 1)) * rng.choice([-1, 1], (140, 1))
    check_nearest(np.float32((a + b) / 2 + (a - b) * offset), centers)


@pytest.mark.parametrize(
    ("outlier", "ambiguous_counts", "overflow_counts"),
    [(1, range(1, 20), [0]), (1e4, range(1, 40), [0, 1]), (1e11, [256], [256])],
)
def test_precision_increases_only_as_needed(tensor_core_device, outlier, ambiguous_counts, overflow_counts):
    X, backend, metric = make_dataset("noise", 356, 32, np.float32), get_cuda_backend(), Metric("euclidean")
    X[-1] *= outlier
    rows, centers = (backend.make_rows(backend.to_device(part), metric) for part in (X[:256], X[256:]))
    search = make_center_search(backend, rows, centers, metric, repeated=False)
    assert_array_equal(
        search.assign(centers.values).get(), compute_exact_matrix(X)[:256, 256:].argmin(axis=1)
    )
    n_listed, n_ambiguous, n_float32, n_exact = search._lists[:, -1].get()
    assert (n_listed, n_exact) == (256, 0)
    assert n_ambiguous in ambiguous_counts
    assert n_float32 in overflow_counts


@VARIANTS
def test_kmeans(tensor_core_device, metric, dtype):
    X, metric = make_dataset("blobs", 500, 33, dtype), "euclidean" if metric == "euclidean" else "cosine"
    actual, expected = (
        KMeans(40, init=X[:40], max_iter=5, metric=metric, backend=name).fit(X)
        for name in ("cuda", "reference")
    )
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(actual.labels_, expected.labels_)
    assert actual.inertia_ == pytest.approx(expected.inertia_, rel=1e-12)


def check_dbscan(X, eps, metric="euclidean", weights=None):
    actual, expected = (
        DBSCAN(eps, metric=metric, backend=name).fit(X, sample_weight=weights)
        for name in ("cuda", "reference")
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.core_sample_indices_, expected.core_sample_indices_)


@VARIANTS
@pytest.mark.parametrize(
    "kinds",
    [["blobs", "tenths", "far clumps"], pytest.param(DATASET_KINDS, marks=pytest.mark.thorough)],
    ids=["few", "all"],
)
def test_dbscan(tensor_core_device, force_tensor_cores, metric, dtype, kinds):
    for seed, kind in enumerate(kinds):
        count, width = np.random.default_rng(seed).integers([260, 12], [420, 40])
        X = make_dataset(kind, count, width, dtype, metric, seed)
        D = compute_exact_matrix(X, metric)
        eps = choose_radius(D, 5, metric) or 1e-3
        check_dbscan(X, eps, metric)
        assert_array_equal(count_neighbors(X, eps, metric, backend="cuda"), (eps >= D).sum(axis=1))


def test_dbscan_with_every_row_within_eps(tensor_core_device, force_tensor_cores):
    check_dbscan(make_dataset("blobs", 300, 12, np.float32), 1e30)


@pytest.mark.thorough
def test_dbscan_with_weights(tensor_core_device, force_tensor_cores):
    check_dbscan(
        make_dataset("blobs", 300, 12, np.float32), 3.0, weights=np.random.default_rng(0).uniform(0, 2, 300)
    )


@pytest.mark.thorough
def test_dbscan_with_tiles_in_several_passes(tensor_core_device):
    rng = np.random.default_rng(0)
    X = np.float32(np.cumsum(rng.normal(size=(4300, 12)), axis=0) * 0.3 + rng.normal(size=(4300, 12)))
    check_dbscan(X, 3.6)


AGNES_KERNELS = (
    "_make_guess_kernel.<locals>.guess_nearest",
    "_make_shortlist_kernel.<locals>.shortlist_clusters",
)


def check_agnes(X, linkage, weights=None, metric="euclidean"):
    actual, expected = (
        AGNES(linkage=linkage, metric=metric, backend=name).fit(X, sample_weight=weights).linkage_matrix_
        for name in ("cuda", "cpu")
    )
    assert_array_equal(actual[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], rtol=1e-12)


@pytest.mark.parametrize("linkage", ["single", "ward"])
def test_agnes_on_the_tile_without_spills(emulated_device, force_tensor_cores, linkage):
    check_agnes(
        make_dataset("lattice", 135, 18, np.float64), linkage, np.random.default_rng(0).integers(1, 50, 135)
    )
    for kernel in AGNES_KERNELS:
        assert count_kernel_runs(emulated_device, kernel) > 1
        assert not any(assemblies.stack_bytes for assemblies in emulated_device.assemblies[kernel].values())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("linkage", "metric"), [("single", "euclidean"), ("single", "cosine"), ("ward", "euclidean")]
)
def test_agnes_on_ill_conditioned_data(tensor_core_device, force_tensor_cores, linkage, metric):
    for seed, kind in enumerate(DATASET_KINDS):
        weights = None if seed % 2 else np.random.default_rng(seed).lognormal(0, 3, 150)
        check_agnes(make_dataset(kind, 150, 17 + seed, np.float32, metric, seed), linkage, weights, metric)


@pytest.mark.thorough
@pytest.mark.parametrize(("linkage", "width"), [("single", 128), ("ward", 128), ("single", 320)])
def test_agnes_on_the_hopper_tile(emulated_device, force_tensor_cores, linkage, width):
    check_agnes(make_dataset("blobs", 135, width, np.float64), linkage)
    for kernel in AGNES_KERNELS:
        assembly = emulated_device.assemblies[kernel]["sm_90a"]
        assert count_kernel_runs(emulated_device, kernel) > 0
        assert (assembly.stack_bytes, assembly.performance_warnings) == (0, ())


@pytest.mark.thorough
def test_agnes_over_more_tiles_than_one_block_takes(tensor_core_device):
    check_agnes(make_dataset("noise", 4200, 17, np.float32), "single")


def test_float32_tiles_are_used_on_old_gpus_with_low_memory_and_for_a_tiny_radius(
    emulated_device, force_tensor_cores
):
    check_dbscan(make_dataset("far clumps", 140, 12, np.float32), 3.0)
    X = make_dataset("noise", 300, 16, np.float32)
    emulated_device.memory_size = emulated_device.used_bytes + 90_000
    KMeans(40, init=X[:40], max_iter=1, backend="cuda").fit(X)
    emulated_device.memory_size, emulated_device.capability = 2**30, (7, 5)
    with pytest.MonkeyPatch.context() as patch:  # the kernels are the same, and already loaded
        patch.setattr("gpuclust_kernels.runtime.cuda.launcher.build", None)
        KMeans(40, init=X[:40], max_iter=1, backend="cuda").fit(X)
    assert count_kernel_runs(emulated_device, "rank_centers") == 4
    assert not count_kernel_runs(emulated_device, "rank_tiles") + count_kernel_runs(
        emulated_device, "search_radius"
    )


def test_the_hot_kernels_spill_nothing_and_load_whole_sectors(emulated_device, force_tensor_cores):
    X, traffic = make_dataset("blobs", 384, 128, np.float32), emulated_device.count_traffic()
    KMeans(40, init=X[:40], max_iter=1, backend="cuda").fit(X)
    DBSCAN(14.0, backend="cuda").fit(X)
    tiles = [
        "_make_ranking_kernel.<locals>.rank_tiles",
        "_make_candidate_kernel.<locals>.list_candidates",
        "_make_search_kernel.<locals>.search_radius",
    ]
    for kernel in [
        *tiles,
        "_pack_rows",
        "_list_expired_rows",
        "_make_kernel.<locals>.refine_labels",
        "_move_changed_rows",
        "_compute_sq_distances",
    ]:
        assemblies = emulated_device.assemblies[kernel].values()
        assert not any(
            assembly.stack_bytes or assembly.spilled_bytes or assembly.performance_warnings
            for assembly in assemblies
        ), kernel
        assert traffic[kernel].coalescing > 0.75, kernel
    for kernel in tiles:
        assert traffic[kernel].wavefronts > 0 == traffic[kernel].bank_conflicts, kernel
