"""Large fits: the latency of Ctrl-C, and the effect of a memory limit."""

import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest

from bench.datasets import make_noise
from bench.helpers import format_megabytes, measure_peak_bytes, print_row
from gpuclust import AGNES, BIRCH, CLARANS, CLIQUE, DBSCAN, DIANA, PAM, KMeans
from gpuclust._benchmark.datasets import make_blobs

# About ten times the rows of the other benchmarks.
FITS = [
    (KMeans(64, max_iter=20), make_blobs, 10_000_000, 16),
    (KMeans(1000, init="random", n_init=1, max_iter=3), make_noise, 200_000, 512),
    (DBSCAN(0.1), make_blobs, 10_000_000, 3),
    (DBSCAN(13), make_noise, 100_000, 128),
    (PAM(20), make_blobs, 100_000, 8),
    (PAM(5, method="pam"), make_noise, 20_000, 256),
    (CLARANS(10, numlocal=1, maxneighbor=2000), make_blobs, 3_000_000, 8),
    (AGNES(linkage="single"), make_blobs, 3_000_000, 3),
    (AGNES(linkage="ward"), make_blobs, 2_000_000, 3),
    (AGNES(linkage="ward"), make_noise, 30_000, 128),
    (AGNES(linkage="centroid"), make_blobs, 500_000, 3),
    (AGNES(linkage="average"), make_blobs, 100_000, 8),
    (DIANA(10), make_blobs, 100_000, 8),
    (DIANA(10, split="nearest"), make_blobs, 50_000, 8),
    (BIRCH(n_clusters=8, max_subclusters=5000), make_blobs, 10_000_000, 8),
    (CLIQUE(), make_blobs, 10_000_000, 10),
]
SIGNAL_INTERVAL_SECONDS = 0.05
MEMORY_LIMIT_FRACTION = 0.7  # of the peak memory without a limit


@contextmanager
def record_signal_times():
    """Yield a list of the times at which Python handles a periodic signal."""
    timestamps = [time.perf_counter()]
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: timestamps.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, SIGNAL_INTERVAL_SECONDS, SIGNAL_INTERVAL_SECONDS)
    try:
        yield timestamps
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
        timestamps.append(time.perf_counter())


@pytest.mark.parametrize(
    ("model", "dataset", "n_rows", "n_features"), FITS, ids=[f"{fit[0]}-{fit[3]}" for fit in FITS]
)
def test_limits(scale, monkeypatch, model, dataset, n_rows, n_features):
    X = dataset(max(2000, int(n_rows * scale)), n_features).astype(np.float32)
    model.set_params(backend="cpu").fit(X[: max(2000, len(X) // 10)])
    with record_signal_times() as timestamps:
        _, peak_bytes = measure_peak_bytes(lambda: model.fit(X))
    monkeypatch.setenv("GPUCLUST_MEMORY", str(max_bytes := int(MEMORY_LIMIT_FRACTION * peak_bytes)))
    start_time = time.perf_counter()
    try:
        _, limited_bytes = measure_peak_bytes(lambda: model.fit(X))
        outcome = format_megabytes(limited_bytes)
    except MemoryError:
        limited_bytes, outcome = 0, f"`MemoryError` after {time.perf_counter() - start_time:.1f} s"
    seconds, latency = timestamps[-1] - timestamps[0], np.diff(timestamps).max()
    name, shape = f"`{model.set_params(backend=None)}`", f"{len(X):,} x {n_features}"
    print_row(name, shape, f"{seconds:.3g} s", format_megabytes(peak_bytes), outcome, f"{latency:.2f} s")
    assert latency < 1
    assert limited_bytes <= max_bytes
