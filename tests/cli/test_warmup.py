import os
import subprocess
import sys

import pytest

from tests.cli.helpers import invoke

FIT_WITHOUT_COMPILER = """
import numba.core.compiler, numpy as np, gpuclust
numba.core.compiler.compile_extra = None
for dtype in (np.float32, np.float64):
    X = np.random.default_rng(0).normal(size=(5000, 2)).astype(dtype)
    gpuclust.DBSCAN(0.1, backend="cpu").fit(X).predict(X)
    gpuclust.KMeans(5, backend="cpu").fit(X).predict(X)
"""


def test_a_second_warmup_compiles_nothing(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "1")
    monkeypatch.setattr("gpuclust.cli._warmup.SHAPES", ((300, 3, 2),))
    for _ in range(2):
        result = invoke("warmup", "--only", "clique", "--backend", "cpu")
    assert result.stdout.splitlines()[:2] == [
        f"clique, float{bits}, cpu: already cached" for bits in (64, 32)
    ]


def test_an_algorithm_without_the_metric_is_skipped(monkeypatch):
    monkeypatch.setenv("GPUCLUST_NUM_THREADS", "1")
    result = invoke("warmup", "--only", "kmeans", "--metric", "hamming", "--backend", "cpu")
    assert (result.exit_code, result.stdout.count("cannot use the hamming metric")) == (0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "spectral"], "--only takes kmeans"),
        (["--backend", "reference"], "has no kernels"),
        (["--backend", "cpu"], "Cannot write to the kernel cache"),
    ],
)
def test_warmup_errors(options, message, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    result = invoke("warmup", *options)
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.thorough
def test_worker_processes_fill_an_empty_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "GPUCLUST_NUM_THREADS": "2"}
    command = [sys.executable, "-m", "gpuclust.cli", "warmup", "--only", "kmeans,dbscan", "--backend", "cpu"]
    subprocess.run(command, env=environment, check=True)
    subprocess.run([sys.executable, "-c", FIT_WITHOUT_COMPILER], env=environment, check=True)
