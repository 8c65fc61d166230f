"""Behavior specific to the CUDA backend. Its parity tests are in each algorithm's directory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust import DBSCAN, KMeans, nearest_centers, pairwise_distances
from gpuclust._backends.data import Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.transfers import N_UPLOAD_THREADS
from gpuclust._centroids.dispatch import make_cluster_sums
from tests.support.datasets import assert_distances, make_dataset

pytestmark = pytest.mark.cuda


class DLPackArray:
    """A device array of another library."""

    def __init__(self, array):
        self.__dlpack__, self._device = array.__dlpack__, array.__dlpack_device__()

    def __dlpack_device__(self):
        return self._device


@pytest.mark.parametrize("name", [None, "cpu"])
def test_a_device_array_gives_device_arrays(device, name):
    import cupy

    X = make_dataset("blobs", 150, 3, np.float32)
    expected, device_X = KMeans(4, random_state=0, backend="reference").fit(X), cupy.asarray(X)
    model = KMeans(4, random_state=0, backend=name).fit(device_X, sample_weight=cupy.ones(150))
    assert model.backend_ == (name or "cuda")
    assert_array_equal(model.cluster_centers_.get(), expected.cluster_centers_)
    assert_array_equal(model.labels_.get(), expected.labels_)
    assert_array_equal(model.predict(device_X).get(), expected.labels_)
    assert_array_equal(model.predict(X), expected.labels_)
    assert_distances(model.transform(device_X).get(), expected.transform(X), "euclidean")
    assert_distances(model.transform(X), expected.transform(X), "euclidean")
    assert model.score(device_X) == pytest.approx(-expected.inertia_)


def test_dlpack_strided_and_integer_arrays(device):
    import cupy

    X = make_dataset("lattice", 50, 4, np.int32)
    expected = nearest_centers(X[:, ::2], X[:3, ::2], backend="reference")[0]
    for device_X in [cupy.asarray(X)[:, ::2], DLPackArray(cupy.asarray(X[:, ::2].astype(float)))]:
        assert_array_equal(nearest_centers(device_X, X[:3, ::2])[0].get(), expected)
    assert_array_equal(KMeans(1).fit(DLPackArray(cupy.asarray(X))).predict(X), 0)


def test_cluster_sums_track_rows_that_change_cluster(device):
    X, metric = make_dataset("heavy tails", 300, 3, np.float32), Metric("euclidean")
    labels, updated_centers = np.random.default_rng(0).integers(3, size=(2, 300), dtype=np.int32) * 1024, []
    for backend in (choose_backend(name, DispatchCost(False, 0, 0)) for name in ("cuda", "reference")):
        sums = make_cluster_sums(
            backend, backend.make_rows(backend.to_device(X), metric), backend.xp.ones(1), 2049
        )
        centers = backend.xp.zeros((2049, 3), np.float32)
        updated_centers.append(
            [
                backend.to_host(sums.update_centers(backend.to_device(step_labels), centers).centers)
                for step_labels in labels
            ]
        )
    assert_array_equal(*updated_centers)


def test_kernels_use_the_current_stream_and_uploads_use_others(emulated_device, monkeypatch):
    import cupy

    monkeypatch.setattr("gpuclust._backends.transfers.CHUNK_BYTES", 1000)
    X = make_dataset("noise", 4000, 5, np.float32)
    emulated_device.memory_size = 8 * X.nbytes
    with cupy.cuda.Stream() as caller_stream:
        labels = nearest_centers(X, X[:9], backend="cuda")[0]
    assert_array_equal(labels, nearest_centers(X, X[:9], backend="reference")[0])
    assert {stream for _, stream in emulated_device.history} == {caller_stream}
    sizes, streams = zip(*emulated_device.uploads, strict=True)
    assert (sum(sizes), max(sizes)) == (X.nbytes, 1000)
    assert all(
        stream is not caller_stream and stream.awaited[0].stream is caller_stream for stream in streams
    )
    # The second chunk's upload starts before the first one's kernels are queued.
    starts = sorted(stream.awaited[0].launches for stream in set(streams))
    assert starts[0] == starts[2 * N_UPLOAD_THREADS - 1] < starts[-1]


def test_a_pool_limit_caps_free_memory(emulated_device):
    emulated_device.pool_limit = 10_000
    with pytest.raises(MemoryError, match="needs"):
        KMeans(2, backend="cuda").fit(np.zeros((5000, 2)))


@pytest.mark.parametrize("pool_bytes", [0, 700_000])
def test_another_allocator_s_pool_counts_as_free_memory(emulated_device, pool_bytes):
    import cupy

    def allocate_from_pool(size):
        if size > pool_bytes:
            raise MemoryError("std::bad_alloc")

    emulated_device.memory_size, emulated_device.allocator = (
        emulated_device.used_bytes + 2**20,
        allocate_from_pool,
    )
    reserved = cupy.empty(900 * 1024, np.uint8)
    pool_free_bytes = choose_backend("cuda", DispatchCost(False, 0, 0)).get_free_bytes() - (
        2**20 - reserved.nbytes
    )
    assert 0.8 * pool_bytes <= pool_free_bytes <= pool_bytes


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.sweep
def test_host_input_larger_than_device_memory_is_chunked(emulated_device, metric):
    X = make_dataset("noise", 4000, 5, np.float32)
    emulated_device.memory_size = X.nbytes * 3 // 4
    assert_array_equal(*(nearest_centers(X, X[:9], metric, backend=name)[0] for name in ("cuda", "cpu")))
    for Y in (None, X[-100:]):
        result = pairwise_distances(X[:160], Y, metric, backend="cuda")
        assert_distances(result, pairwise_distances(X[:160], Y, metric, backend="reference"), metric)
        assert Y is not None or (result == result.T).all()


def test_blocks_stride_over_more_rows_than_the_grid_holds(device, monkeypatch):
    monkeypatch.setattr("gpuclust_kernels.runtime.cuda.launcher.MAX_GRID_STRIDE_BLOCKS", 2)
    X = make_dataset("blobs", 1100, 5, np.float32)
    fits = [KMeans(6, max_iter=1, random_state=0, backend=name).fit(X) for name in ("cuda", "reference")]
    assert_array_equal(*(fit.cluster_centers_ for fit in fits))


def test_kernels_over_centers_span_several_blocks(device):
    X = make_dataset("noise", 700, 3, np.float32)
    fits = [KMeans(141, init=X[:141], max_iter=2, backend=name).fit(X) for name in ("cuda", "reference")]
    assert_array_equal(*(fit.cluster_centers_ for fit in fits))


def test_kernels_over_tree_nodes_span_several_blocks(device):
    X = make_dataset("blobs", 9001, 2, np.float32)
    labels, expected = (DBSCAN(0.12, backend=name).fit_predict(X) for name in ("cuda", "reference"))
    assert expected.max() > 10
    assert_array_equal(labels, expected)


def test_the_float32_tiles_keep_their_accumulators_in_registers(emulated_device):
    X = make_dataset("noise", 70, 12, np.float32)  # too wide for the low-dimensional kernels
    pairwise_distances(X, backend="cuda")
    nearest_centers(X, X, backend="cuda")
    for kernel in [
        "_make_tile_kernel.<locals>.store_distances",
        "_make_ranking_kernel.<locals>.rank_centers",
    ]:
        assemblies = emulated_device.assemblies[kernel]
        assert assemblies.keys() == {"sm_75", "sm_90"}
        assert not any(assembly.stack_bytes or assembly.spilled_bytes for assembly in assemblies.values())
