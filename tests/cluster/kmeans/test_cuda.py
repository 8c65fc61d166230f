"""k-means on the device: the replayed iterations, the group bounds, the fused kernel and k-means++."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import KMeans
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._centroids.dispatch import make_cluster_sums
from gpuclust._cluster.kmeans.dispatch import make_seeding
from gpuclust._cluster.kmeans.init import run_kmeans_plus_plus
from gpuclust._nearest_center.dispatch import make_center_search
from tests.support.datasets import DATASET_KINDS, make_dataset

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Number of distinct clusters")]


def check_fit(X, n_clusters, sample_weight=None, **options):
    actual, expected = (
        KMeans(n_clusters, backend=name, **options).fit(X, sample_weight=sample_weight)
        for name in ("cuda", "reference")
    )
    assert actual.n_iter_ == expected.n_iter_
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(actual.labels_, expected.labels_)
    return actual


def count_operations(device, job):
    """The launches and the read-backs of `job()`."""
    before = np.array([device.launches, device.read_backs])
    job()
    return np.array([device.launches, device.read_backs]) - before


@pytest.fixture
def groups_for_small_jobs(monkeypatch):
    monkeypatch.setattr("gpuclust._nearest_center.cuda_mma.MIN_PRODUCTS_FOR_GROUPS", 0)


@pytest.mark.parametrize(("width", "k"), [(2, 5), (12, 5), (32, 40)])
def test_an_iteration_is_one_launch_and_no_read_back(emulated_device, width, k):
    X = make_dataset("noise", 600, width, np.float32)
    models = [KMeans(k, init=X[:k], max_iter=count, tol=0, backend="cuda") for count in (1, 1, 4)]
    _, short, long = (count_operations(emulated_device, partial(model.fit, X)) for model in models)
    assert models[-1].n_iter_ == 4
    assert (long - short).tolist() == [3, 0]


def test_a_seed_is_one_launch_and_no_read_back(emulated_device):
    X = make_dataset("noise", 300, 3, np.float32)
    models = [KMeans(k, max_iter=1, random_state=0, backend="cuda") for k in (3, 7)]
    few, many = (count_operations(emulated_device, partial(model.fit, X)) for model in models)
    assert (many - few).tolist() == [4, 0]


@pytest.mark.parametrize("tol", [0, 1e-4, 1e-2, 1])
def test_iterations_after_convergence_change_nothing(device, tol):
    X = make_dataset("blobs", 700, 3, np.float32)
    assert check_fit(X, 9, init=X[:9], tol=tol).n_iter_ < 300


def test_progress_counts_every_iteration(device, monkeypatch):
    steps = []
    monkeypatch.setattr("rich.progress.Progress.advance", lambda self, task: steps.append(task))
    X = make_dataset("noise", 300, 2, np.float32)
    model = KMeans(5, init=X[:5], verbose=True, backend="cuda").fit(X)
    assert len(steps) == model.n_iter_ > 4


def test_a_cluster_that_empties_in_a_later_iteration_returns_to_the_host(device):
    X = np.float32([[-10.0], [-1.1], [-1.0], [1.0], [1.1], [10.0]])
    check_fit(X, 3, init=np.float32([[-2.1], [0], [2.1]]), sample_weight=[0.01, 1, 1, 1, 1, 0.01], tol=0)


def test_the_fused_kernel_with_more_centers_than_shared_memory_holds(device):
    X = make_dataset("lattice", 900, 7, np.float32) + make_dataset("tenths", 900, 7, np.float32, seed=1)
    check_fit(X, 100, init=X[:100], max_iter=2)
    X = make_dataset("noise", 1300, 4, np.float32)
    check_fit(X, 530, init=X[:530], max_iter=1)


def make_line(row_count, width, seed=0):
    """Rows along one direction, so that most tiles of centers are far from any row."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.uniform(0, 300, (row_count, 1)) + rng.normal(size=(row_count, width)))


def test_blocks_of_similar_rows_skip_far_tiles(device, groups_for_small_jobs):
    X = make_line(1700, 16)
    backend = choose_backend("cuda", DispatchCost(False, 0, 0))
    metric = Metric("euclidean")
    check_fit(X, 520, init=X[:520], max_iter=3, tol=0)
    rows, centers = (backend.make_rows(backend.to_device(part), metric) for part in (X, X[:520]))
    search = make_center_search(backend, rows, centers, metric, repeated=True)
    search.assign(centers.values)
    search.assign(centers.values, np.full(520, 4.0))
    listed = search._lists[0].get()
    masks = search._tensor.bounds.masks.get()[listed[: listed[-1]]]
    blocks = [np.bitwise_or.reduce(masks[start : start + 128]) for start in range(0, len(masks), 128)]
    assert len(blocks) > 5
    assert np.bitwise_count(blocks).mean() < 0.6 * search._tensor.group_count


def test_groups_of_several_tiles(device, groups_for_small_jobs):
    X = make_line(900, 8, seed=1)
    check_fit(X, 650, init=X[:650], max_iter=2, tol=0)


def test_groups_are_dropped_on_rows_without_structure(emulated_device, groups_for_small_jobs):
    X = make_dataset("noise", 1500, 32, np.float32)
    check_fit(X[390:], 390, init=X[:390], max_iter=1)
    assert [name for name, _ in emulated_device.history].count("_list_rows") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_groups_on_ill_conditioned_rows(device, groups_for_small_jobs, monkeypatch, metric, dtype):
    monkeypatch.setattr("gpuclust._nearest_center.cuda_mma.MIN_SKIPPED_FRACTION", 0)
    for seed, kind in enumerate(DATASET_KINDS):
        X = make_dataset(kind, 800, 9 + 4 * seed, dtype, metric, seed)
        check_fit(X, 400, init=X[:400], max_iter=4, metric=metric)


@pytest.mark.parametrize(("kind", "width"), [("blobs", 3), ("duplicates", 3), ("blobs", 40), ("tenths", 40)])
def test_seeds_and_random_state_equal_the_reference(device, kind, width):
    X, cost, results = make_dataset(kind, 1100, width, np.float32), Metric("sqeuclidean"), []
    for backend in (choose_backend(name, DispatchCost(False, 0, 0)) for name in ("cuda", "reference")):
        weights = backend.to_device(np.random.default_rng(0).integers(3, size=1100) / 2)
        random = np.random.RandomState(0)
        begin = partial(
            make_seeding, backend, backend.make_rows(backend.to_device(X), cost), weights, cost, n_clusters=14
        )
        results.append(
            [*run_kmeans_plus_plus(backend, begin, len(X), weights, 14, random, lambda: None), random.rand()]
        )
    assert_array_equal(*results)


@pytest.mark.parametrize("width", [3, 40])
def test_more_candidates_than_one_product_takes(device, width):
    X, cost = make_dataset("noise", 300, width, np.float32), Metric("sqeuclidean")
    uniforms = np.random.default_rng(0).uniform(size=(3, 19))
    backend = choose_backend("cuda", DispatchCost(False, 0, 0))
    state = make_seeding(
        backend, backend.make_rows(backend.to_device(X), cost), backend.xp.ones(1), cost, 0, 4
    )
    squares, expected = ((X[:, None] - X.astype(float)) ** 2).sum(axis=2), [0]
    for row in uniforms:
        closest = squares[expected].min(axis=0)
        candidates = closest.cumsum().searchsorted(row * closest.sum())
        expected.append(candidates[np.minimum(squares[candidates], closest).sum(axis=1).argmin()])
    assert_array_equal(state.choose_seeds(uniforms, lambda: None), expected)


def test_only_rows_that_change_cluster_touch_the_sums(emulated_device):
    X = make_dataset("lattice", 3000, 64, np.float32)
    backend = choose_backend("cuda", DispatchCost(False, 0, 0))
    sums = make_cluster_sums(
        backend, backend.make_rows(backend.to_device(X), Metric("euclidean")), backend.xp.ones(1), 2
    )
    labels = np.zeros(3000, np.int32)
    sums.get_limb_sums(backend.to_device(labels))
    labels[::100], traffic = 1, emulated_device.count_traffic()
    assert_array_equal(
        sums.get_limb_sums(backend.to_device(labels)).sum(axis=1)[1, :-1], X[::100].sum(axis=0)
    )
    assert traffic["_move_changed_rows"].atomics <= 30 * (2 * 65 + 1)
    assert traffic["_move_changed_rows"].coalescing > 0.75
