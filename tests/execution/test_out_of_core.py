"""Input that exceeds host or GPU memory gives the in-memory results, one partition at a time."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclust import (
    BIRCH,
    CLARANS,
    CLIQUE,
    DBSCAN,
    PAM,
    KMeans,
    pairwise_distances,
    pairwise_distances_chunked,
)
from gpuclust._backends.host_memory import apply_memory_limit
from gpuclust._execution.out_of_core import OutOfCoreData
from tests.support.datasets import DATASET_KINDS, make_dataset, measure_peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def out_of_core_runs(monkeypatch):
    """Record every `OutOfCoreData` that is created."""
    instances, original_init = [], OutOfCoreData.__init__
    monkeypatch.setattr(
        OutOfCoreData, "__init__", lambda self, *args: instances.append(self) or original_init(self, *args)
    )
    return instances


@pytest.fixture
def run_out_of_core(monkeypatch, out_of_core_runs):
    def run(call, memory="300kB"):
        with monkeypatch.context() as patch:
            patch.setenv("GPUCLUST_MEMORY", memory)
            before, result = len(out_of_core_runs), call()
        assert len(out_of_core_runs) > before
        return result

    return run


@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.parametrize(
    ("metric", "init"),
    [
        ("euclidean", "k-means++"),
        ("euclidean", "random"),
        pytest.param("cosine", "k-means++", marks=pytest.mark.thorough),
    ],
)
def test_kmeans_centers_are_bitwise_equal(run_out_of_core, kind, metric, init):
    X = make_dataset(kind, 3001, 4, np.float32)
    weights = np.arange(3001) // 700 % 3 / 3 if len(kind) % 2 else None

    def fit_model():
        return KMeans(11, metric=metric, init=init, n_init=2, max_iter=6, random_state=0).fit(
            X, sample_weight=weights
        )

    model, expected = run_out_of_core(fit_model), fit_model()
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(model.labels_, expected.labels_)
    assert (model.n_iter_, model.inertia_) == (expected.n_iter_, pytest.approx(expected.inertia_, rel=1e-12))


def test_empty_cluster_takes_farthest_row_across_partitions(run_out_of_core):
    X = np.zeros((4000, 1), np.float32)
    X[[300, 2000, 3999], 0] = 5, 9, 9
    model = run_out_of_core(lambda: KMeans(3, init=[[0], [-50], [-60]], max_iter=1).fit(X))
    assert model.cluster_centers_[1:, 0].tolist() == [9, 9]


@pytest.mark.parametrize("kind", ["blobs", "tenths", "heavy tails"])
def test_clique_finds_the_same_clusters_and_rules(run_out_of_core, kind):
    X = make_dataset(kind, 5000, 3, np.float32)
    model, expected = run_out_of_core(lambda: CLIQUE().fit(X)), CLIQUE().fit(X)
    assert_array_equal(model.labels_, expected.labels_)
    assert expected.clusters_
    for actual_cluster, expected_cluster in zip(model.clusters_, expected.clusters_, strict=True):
        assert (actual_cluster.rule, actual_cluster.size, actual_cluster.label) == (
            expected_cluster.rule,
            expected_cluster.size,
            expected_cluster.label,
        )
        assert_array_equal(actual_cluster.indices, expected_cluster.indices)


@pytest.mark.parametrize("kind", ["blobs", "duplicates", "lattice", "outliers"])
def test_clarans_makes_the_same_swaps(run_out_of_core, kind):
    X = make_dataset(kind, 1500, 3, np.float32)
    weights = None if kind == "blobs" else np.arange(1500) // 300 % 3

    def fit_model():
        return CLARANS(4, maxneighbor=600, random_state=0).fit(X, sample_weight=weights)

    model, expected = run_out_of_core(fit_model), fit_model()
    assert_array_equal(model.medoid_indices_, expected.medoid_indices_)
    assert_array_equal(model.labels_, expected.labels_)
    assert (model.n_swaps_, model.inertia_) == (
        expected.n_swaps_,
        pytest.approx(expected.inertia_, rel=1e-12),
    )


def test_birch_grows_the_same_tree(run_out_of_core):
    X = make_dataset("blobs", 30_000, 3, np.float32)

    def fit_model():
        return BIRCH(threshold=0, max_subclusters=40).fit(X[:20_000]).partial_fit(X[5000:])

    model, expected = run_out_of_core(fit_model), fit_model()
    assert_array_equal(model.subcluster_centers_, expected.subcluster_centers_, strict=True)
    assert_array_equal(model.labels_, expected.labels_)


@pytest.mark.parametrize("model", [KMeans(5), PAM(5), DBSCAN(0.9), CLIQUE(6, 0.03), BIRCH(threshold=2)])
def test_inference_matches_in_memory(run_out_of_core, model):
    X = make_dataset("blobs", 30_000, 3, np.float32)
    model.fit(X[:200])
    assert_array_equal(run_out_of_core(lambda: model.predict(X)), model.predict(X))
    if hasattr(model, "transform"):
        assert_array_equal(run_out_of_core(lambda: model.transform(X)), model.transform(X))
    if hasattr(model, "score"):
        assert_allclose(
            run_out_of_core(lambda: model.score(X, sample_weight=X[:, 0] ** 2)),
            model.score(X, sample_weight=X[:, 0] ** 2),
        )
    X[25_000, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 25000, column 1"):
        run_out_of_core(lambda: model.predict(X))


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(KMeans(5, max_iter=2), marks=pytest.mark.thorough),
        KMeans(5, init="random", n_init=1, max_iter=2),
        CLARANS(3, numlocal=1, maxneighbor=1),
        CLIQUE(4, 0.1),
    ],
)
def test_uint8_memmap_stays_under_memory_limit(run_out_of_core, tmp_path, model):
    np.save(tmp_path / "X.npy", np.random.default_rng(0).integers(0, 256, (600_000, 8), np.uint8))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert run_out_of_core(lambda: measure_peak_bytes(lambda: model.fit(X)), "16MB") < 16e6


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA to spare mapped files")
@pytest.mark.parametrize("model", ["KMeans(8, max_iter=3)", "CLIQUE(10, 0.05)"])
def test_file_four_times_rlimit(tmp_path, model):
    limit_bytes = 500 * 10**6
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (4 * limit_bytes // 64, 16))
    for rows in np.array_split(X, 32):
        rows[:] = make_dataset("blobs", len(rows), 16, np.float32)
    code = (
        f"import os, resource; resource.setrlimit(resource.RLIMIT_DATA, ({limit_bytes}, {limit_bytes}))\n"
        "os.environ |= {'GPUCLUST_MEMORY': '150MB', 'OMP_NUM_THREADS': '2'}\n"
        "import numpy as np; from gpuclust import CLIQUE, KMeans\n"
        f"print(len({model}.fit(np.load('X.npy', mmap_mode='r')).labels_))"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "X.npy").unlink()
    assert result.stdout.strip() == str(len(X)), result.stderr


@pytest.mark.cuda
@pytest.mark.parametrize(
    "model",
    [
        KMeans(3, max_iter=2, random_state=0),
        CLIQUE(4, 0.1),
        pytest.param(CLARANS(2, numlocal=1, maxneighbor=2, random_state=0), marks=pytest.mark.thorough),
    ],
)
def test_small_gpu_memory_selects_out_of_core(emulated_device, out_of_core_runs, model):
    X = make_dataset("blobs", 2100, 3, np.float32)
    expected = model.set_params(backend="reference").fit_predict(X)
    emulated_device.memory_size = X.nbytes * {KMeans: 20, CLIQUE: 12, CLARANS: 42}[type(model)] // 3
    assert_array_equal(model.set_params(backend="cuda").fit_predict(X), expected)
    assert (len(out_of_core_runs), model.backend_) == (1, "cuda")


@pytest.mark.cuda
def test_in_memory_algorithm_falls_back_to_cpu_or_raises(emulated_device, monkeypatch):
    monkeypatch.setattr("gpuclust._backends.dispatch.CPU_PRODUCTS_PER_SECOND", 1)
    X, emulated_device.memory_size = make_dataset("blobs", 2100, 3, np.float32), 100_000
    with pytest.warns(RuntimeWarning, match="Running on the CPU"):
        assert PAM(2).fit(X).backend_ == "cpu"
    with pytest.raises(MemoryError, match="PAM on the cuda backend needs"):
        PAM(2, backend="cuda").fit(X)


def test_limit_below_one_partition_raises(monkeypatch):
    monkeypatch.setenv("GPUCLUST_MEMORY", "20kB")
    with pytest.raises(MemoryError, match="GPUCLUST_MEMORY"):
        KMeans(2).fit(np.zeros((5000, 3)))


@pytest.mark.parametrize(
    ("setting", "size"), [("123", 123), ("1.5 GB", 1.5e9), ("2GiB", 2**31), ("500m", 5e8), ("9TB", 1e12)]
)
def test_memory_limit_is_parsed(monkeypatch, setting, size):
    monkeypatch.setenv("GPUCLUST_MEMORY", setting)
    assert apply_memory_limit(10**12) == size


@pytest.mark.parametrize("setting", ["lots", "0", "-1GB", "5 Gbit"])
def test_invalid_memory_limit_raises(monkeypatch, setting):
    monkeypatch.setenv("GPUCLUST_MEMORY", setting)
    with pytest.raises(ValueError, match="GPUCLUST_MEMORY must be a size"):
        KMeans(1).fit([[0]])


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "precomputed"])
def test_distance_matrix_in_row_blocks_and_memmap(monkeypatch, tmp_path, metric):
    X = abs(make_dataset("noise", 300, 300 if metric == "precomputed" else 5, np.float32))
    expected = pairwise_distances(X, metric=metric)
    first_rows = pairwise_distances_chunked(
        X, None, metric, reduce_func=lambda _, first_row: first_row, working_memory=0.115
    )
    assert list(first_rows) == [0, 100, 200]
    monkeypatch.setenv("GPUCLUST_MEMORY", "100kB")
    assert_array_equal(np.vstack(list(pairwise_distances_chunked(X, metric=metric))), expected)
    out = np.lib.format.open_memmap(tmp_path / "D.npy", "w+", np.float32, expected.shape)
    assert pairwise_distances(X, metric=metric, out=out) is out
    assert_array_equal(np.load(tmp_path / "D.npy"), expected)


def test_out_is_unmodified_after_error(monkeypatch):
    monkeypatch.setenv("GPUCLUST_MEMORY", "10kB")
    X, out = make_dataset("noise", 50, 50, np.float32), np.zeros((50, 50), np.float32)
    with pytest.raises(ValueError, match="shares memory"):
        pairwise_distances(X, out=X)
    with pytest.raises(ValueError, match=r"of float32, of shape \(50, 9\)"):
        pairwise_distances(X, X[:9], out=out)
    X[49, 2] = np.nan
    with pytest.raises(ValueError, match="X contains NaN in row 49"):
        pairwise_distances(X, out + 1, out=out)
    assert not out.any()


def test_kmeans_seeding_of_large_input_takes_few_passes_and_equals_that_in_memory(
    run_out_of_core, monkeypatch
):
    X, passes, iter_results = make_dataset("noise", 8000, 4, np.float32), [], OutOfCoreData._iter_results
    monkeypatch.setattr(OutOfCoreData, "_iter_results", lambda *args: passes.append(1) or iter_results(*args))

    def fit_model(k, init="k-means++"):
        return KMeans(k, init=init, max_iter=3, random_state=0).fit(X)

    def count_streamed_passes(k):
        passes.clear()
        model = run_out_of_core(lambda: fit_model(k), "900kB")
        assert_array_equal(model.cluster_centers_, fit_model(k).cluster_centers_)
        return len(passes)

    plus_plus = fit_model(120)
    assert count_streamed_passes(33) > 2 * 32
    monkeypatch.setattr("gpuclust._cluster.kmeans.input.MAX_VALUES_FOR_PLUS_PLUS", X.size - 1)
    assert count_streamed_passes(120) == count_streamed_passes(33) < 20 < count_streamed_passes(32)
    assert fit_model(120).inertia_ == fit_model(120, "k-means||").inertia_ < 1.02 * plus_plus.inertia_


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["blobs", "tenths", "duplicates", "heavy tails"])
def test_scalable_init_does_not_depend_on_the_partitions(run_out_of_core, kind, metric):
    X, weights = make_dataset(kind, 3001, 4, np.float32), np.arange(3001) % 7 / 3
    X[5::400] = 0

    def fit_model(backend):
        model = KMeans(6, init="k-means||", metric=metric, max_iter=2, random_state=0, backend=backend)
        return model.fit(X, sample_weight=weights)

    model, expected = run_out_of_core(lambda: fit_model("cpu")), fit_model("reference")
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(model.labels_, expected.labels_)


@pytest.mark.cuda
def test_scalable_init_on_the_device_equals_the_reference(device):
    import cupy

    X, weights = make_dataset("blobs", 300, 3, np.float32), np.arange(300) % 7 / 3
    options = {"init": "k-means||", "max_iter": 1, "random_state": 0}
    model = KMeans(3, backend="cuda", **options).fit(cupy.asarray(X), sample_weight=weights)
    expected = KMeans(3, backend="reference", **options).fit(X, sample_weight=weights)
    assert_array_equal(model.cluster_centers_.get(), expected.cluster_centers_)
