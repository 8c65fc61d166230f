import logging
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpuclust
from gpuclust import AGNES, KMeans
from gpuclust._backends import dispatch
from gpuclust._backends.dispatch import DispatchCost, choose_backend

SMALL, LARGE = DispatchCost(False, 1e6, 10**4), DispatchCost(False, 1e16, 10**6)


@pytest.fixture
def no_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    return "cuda12 or cuda13 extra"


@pytest.fixture
def no_driver(monkeypatch):
    def raise_driver_error():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setitem(
        sys.modules,
        "cupy",
        SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(memGetInfo=raise_driver_error))),
    )
    return "cudaErrorInsufficientDriver.*nvidia-smi"


@pytest.fixture(params=["no_packages", "no_driver"])
def hint(request):
    return request.getfixturevalue(request.param)


@pytest.mark.filterwarnings("error")
def test_auto_chooses_the_cpu_without_a_warning_if_there_is_no_gpu(hint, monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "_is_gpu_present", lambda: False)
    with caplog.at_level(logging.INFO, "gpuclust"):
        assert choose_backend("auto", LARGE).name == "cpu"
    assert "Chose the cpu backend" in caplog.text


def test_auto_warns_when_a_gpu_is_unusable(hint, monkeypatch):
    monkeypatch.setattr(dispatch, "_is_gpu_present", lambda: True)
    with pytest.warns(RuntimeWarning, match=hint):
        assert choose_backend("auto", LARGE).name == "cpu"


def test_cuda_never_falls_back(hint):
    with pytest.raises(RuntimeError, match=hint):
        KMeans(1, backend="cuda").fit([[0]])


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "reference")
    assert [KMeans(1, backend=name).fit([[0]]).backend_ for name in (None, "cpu")] == ["reference", "cpu"]
    monkeypatch.setenv("GPUCLUST_BACKEND", "fast")
    with pytest.raises(ValueError, match="GPUCLUST_BACKEND must be one of"):
        KMeans(1).fit([[0]])


@pytest.mark.cuda
def test_auto_chooses_cuda_for_large_jobs_and_device_arrays(device):
    jobs = [SMALL, LARGE, SMALL._replace(on_device=True)]
    assert [choose_backend(None, job).name for job in jobs] == ["cpu", "cuda", "cuda"]


@pytest.mark.cuda
def test_a_job_that_exceeds_device_memory(emulated_device):
    emulated_device.memory_size = 10_000
    with pytest.warns(RuntimeWarning, match="needs 20,000 bytes on the GPU"):
        assert choose_backend("auto", LARGE._replace(device_bytes=20_000)).name == "cpu"
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes"):
        KMeans(2, backend="cuda").fit(np.zeros((5000, 2)))
    assert emulated_device.launches == 0


@pytest.mark.cuda
def test_a_forked_child_does_not_use_cuda(device, monkeypatch):
    assert choose_backend("cuda", SMALL).name == "cuda"
    monkeypatch.setattr(os, "getpid", lambda: -1)
    monkeypatch.setattr(dispatch, "_is_gpu_present", lambda: True)
    with pytest.raises(RuntimeError, match="spawn"):
        choose_backend("cuda", SMALL)
    with pytest.warns(RuntimeWarning, match="spawn"):
        assert choose_backend("auto", LARGE).name == "cpu"


@pytest.mark.cuda
@pytest.mark.parametrize("on_device", [False, True])
def test_auto_chooses_the_cpu_for_many_sequential_steps(device, on_device):
    sequential = DispatchCost(on_device, 1e12, 10**6, steps=10**6)
    jobs = [sequential, sequential._replace(steps=10, products=1e15), sequential._replace(products=1e17)]
    assert [choose_backend(None, job).name for job in jobs] == ["cpu", "cuda", "cuda"]


@pytest.mark.cuda
def test_centroid_linkage_of_a_device_array_runs_on_the_cpu_and_returns_cupy(device):
    import cupy

    model = AGNES(linkage="centroid").fit(cupy.asarray(np.random.default_rng(0).normal(size=(1200, 2))))
    assert model.backend_ == "cpu"
    assert isinstance(model.labels_, cupy.ndarray)


class JobEstimated(Exception):
    pass


def make_fit(name, *args, **options):
    return lambda X: getattr(gpuclust, name)(*args, **options).fit(X)


# The call, its float32 input, and its seconds on an H200 and on 16 Xeon cores. The first excludes the upload.
MEASURED = [
    (make_fit("KMeans", 32), (1_000_000, 16), 0.058, 0.476),
    (make_fit("KMeans", 256), (100_000, 64), 0.207, 0.842),
    (make_fit("DBSCAN"), (4_000_000, 2), 0.037, 0.345),
    (make_fit("DBSCAN"), (37_000_000, 3), 0.195, 5.072),
    (make_fit("DBSCAN"), (1_000_000, 16), 0.064, 1.251),
    (make_fit("DBSCAN"), (200_000, 128), 0.047, 3.044),
    (lambda X: gpuclust.k_distances(X, 10), (1_000_000, 3), 0.016, 0.153),
    (lambda X: gpuclust.grid_histogram(X, 10), (100_000_000, 4), 0.015, 0.416),
    (make_fit("CLIQUE", 10, 0.01), (2_000_000, 100), 0.131, 0.543),
    (lambda X: gpuclust.metrics.silhouette_score(X, np.arange(len(X)) % 64), (50_000, 64), 0.135, 0.366),
    (make_fit("PAM", 64), (50_000, 64), 1.424, 4.102),
    (make_fit("CLARANS", 10), (200_000, 8), 0.323, 1.255),
    (make_fit("AGNES", linkage="single"), (50_000, 64), 0.088, 1.058),
    (make_fit("AGNES", linkage="single"), (1_000_000, 3), 0.196, 0.410),
    (make_fit("AGNES"), (50_000, 64), 0.244, 1.580),
    (make_fit("AGNES"), (1_000_000, 3), 0.298, 1.159),
    (gpuclust.pairwise_distances, (20_000, 32), 1.353, 0.096),
]


@pytest.mark.parametrize(("call", "shape", "gpu_seconds", "cpu_seconds"), MEASURED)
def test_auto_chooses_the_clearly_faster_backend(monkeypatch, call, shape, gpu_seconds, cpu_seconds):
    def raise_estimate(job):
        raise JobEstimated(job)

    monkeypatch.setattr(dispatch, "_choose_automatically", raise_estimate)
    monkeypatch.setattr(dispatch, "get_thread_count", lambda: 16)
    with pytest.raises(JobEstimated) as raised:
        call(X := np.zeros(shape, np.float32))
    choices = []
    for process, start_seconds in [(os.getpid(), 0), (None, dispatch.COLD_START_SECONDS)]:
        monkeypatch.setattr(dispatch, "_cuda_process", process)
        seconds = start_seconds + X.nbytes / 29e9 + gpu_seconds, cpu_seconds
        if max(seconds) >= max(2 * min(seconds), min(seconds) + 0.1):
            choices.append((dispatch._is_gpu_faster(*raised.value.args), seconds[0] < seconds[1]))
    actual, expected = zip(*choices, strict=True)
    assert actual == expected
