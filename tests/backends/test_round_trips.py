"""No job synchronizes with the GPU for each row, merge or swap. Only a swap needs its own launches."""

import numpy as np
import pytest

import gpuclust
from gpuclust.metrics import silhouette_samples
from tests.support.datasets import make_dataset

pytestmark = pytest.mark.cuda

N_ROWS = 300


def make_fit(name, *args, **options):
    return lambda X: getattr(gpuclust, name)(*args, backend="cuda", **options).fit(X)


# Each job with its dtype, and its maximum launches and read-backs.
JOBS = {
    "KMeans": (make_fit("KMeans", 4, max_iter=3, random_state=0), np.float32, 50, 30),
    "DBSCAN": (make_fit("DBSCAN", 0.5), np.float32, 50, 10),
    "PAM": (make_fit("PAM", 4, random_state=0), np.float32, 200, 30),
    "CLARANS": (make_fit("CLARANS", 4, numlocal=1, maxneighbor=60, random_state=0), np.float32, 450, 30),
    "AGNES single": (make_fit("AGNES", linkage="single"), np.float64, 70, 30),
    "AGNES ward": (make_fit("AGNES", linkage="ward"), np.float64, 120, 100),
    "AGNES average": (make_fit("AGNES", linkage="average"), np.float64, 90, 80),
    "DIANA": (make_fit("DIANA", compute_full_tree=True), np.float32, 20, 50),
    "BIRCH": (make_fit("BIRCH", n_clusters=None), np.float32, 10, 10),
    "CLIQUE": (make_fit("CLIQUE", n_intervals=10, density_threshold=0.02), np.float32, 40, 25),
    "silhouette": (lambda X: silhouette_samples(X, np.arange(len(X)) % 4, backend="cuda"), np.float32, 5, 5),
}


# AGNES's selections and its linkage matrix have bounds of their own: two launches for each selection, whose
# size is read back, and a number that is logarithmic in the rows.
COMPACTION = ("compute_masks", "_write_indices")
DENDROGRAM = ("_reset_set", "_join_endpoints", "_summarize_sets", "_replace_endpoints", "_finish_block")


@pytest.mark.parametrize("name", JOBS)
def test_launches_and_read_backs_are_few(emulated_device, name):
    job, dtype, max_launches, max_read_backs = JOBS[name]
    job(X := make_dataset("blobs", N_ROWS, 2, dtype))
    names = [kernel for kernel, _ in emulated_device.history]
    n_compaction, n_dendrogram = (
        sum(step in kernel for kernel in names for step in steps) for steps in (COMPACTION, DENDROGRAM)
    )
    assert 0 < emulated_device.launches - n_compaction - n_dendrogram <= max_launches
    assert n_compaction <= 2 * emulated_device.read_backs
    assert n_dendrogram <= 2 * np.log2(len(X))
    assert emulated_device.read_backs <= max_read_backs
    assert emulated_device.ranges or name == "BIRCH"  # which inserts its rows on the host
