"""k-means on two single-threaded Dask workers, against one process with two threads."""

import numpy as np
import pytest

from bench.helpers import print_row
from gpuclust import KMeans
from gpuclust._benchmark.datasets import make_blobs, sample_distinct_rows
from gpuclust._benchmark.harness import time_rounds

N_CLUSTERS, N_FEATURES, N_ITERATIONS, N_BLOCKS = 64, 16, 20, 8


def make_block(n_rows, index):
    """Return the same clusters for every block `index`, slightly shifted."""
    return make_blobs(n_rows, N_FEATURES) + np.float32(index / 100)


def test_two_workers(scale, monkeypatch):
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    block_rows = int(20_000_000 * scale) // N_BLOCKS
    X = np.empty((block_rows * N_BLOCKS, N_FEATURES), np.float32)
    for index in range(N_BLOCKS):
        X[index * block_rows :][:block_rows] = make_block(block_rows, index)
    options = {"init": sample_distinct_rows(X[:block_rows], N_CLUSTERS), "max_iter": N_ITERATIONS, "tol": 0}
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "2")
    expected, seconds = time_rounds(lambda: KMeans(N_CLUSTERS, backend="cpu", **options).fit(X), 3)
    print_row("One process", f"{seconds:.3g} s")
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "1")
    with distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        chunks = (block_rows,) * N_BLOCKS, (N_FEATURES,)
        blocks = da.map_blocks(
            lambda block_id=None: make_block(block_rows, block_id[0]), chunks=chunks, meta=X[:0]
        )
        distributed.wait(blocks := blocks.persist())
        model, seconds = time_rounds(lambda: KMeans(N_CLUSTERS, backend="cpu", **options).fit(blocks), 3)
        np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
        print_row("Two workers", f"{seconds:.3g} s")
        _, seconds = time_rounds(lambda: distributed.wait(model.labels_.persist()))
        print_row("Computing their lazy labels", f"{seconds:.3g} s")
        baseline = pytest.importorskip("dask_ml.cluster").KMeans(N_CLUSTERS, **options)
        print_row("dask-ml", f"{time_rounds(lambda: baseline.fit(blocks))[1]:.3g} s")
