"""The wall time of a new process with an empty kernel cache."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from sklearn.datasets import load_wine

from bench.helpers import print_row

N_RUNS = 3
FIRST_SCRIPT = """
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale
from {library} import DBSCAN, AgglomerativeClustering, KMeans
X = scale(load_wine().data)
for model in KMeans(3, random_state=0), DBSCAN(2.3), AgglomerativeClustering(3):
    model.fit(X)
"""


def time_process(*arguments):
    seconds = []
    for _ in range(N_RUNS):
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory, "GPUCLUST_BACKEND": "auto"}
            start_time = time.perf_counter()
            subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start_time)
    return np.median(seconds)


def test_first_script():
    seconds, baseline_seconds = (
        time_process("-c", FIRST_SCRIPT.format(library=name)) for name in ("gpuclust", "sklearn.cluster")
    )
    print_row("KMeans, DBSCAN and AGNES", f"{seconds:.2f} s", f"{baseline_seconds:.2f} s")
    assert seconds < 1.5 * baseline_seconds


def test_first_command(tmp_path):
    np.savetxt(path := tmp_path / "wine.csv", load_wine().data, delimiter=",")
    seconds = time_process("-m", "gpuclust.cli", "kmeans", path, "-k", "3")
    print_row("gpuclust kmeans", f"{seconds:.2f} s")
    assert seconds < 3
