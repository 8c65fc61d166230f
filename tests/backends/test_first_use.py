"""When "auto" runs a job on the reference instead of waiting for kernels."""

import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_wine

import gpuclust
from gpuclust._backends import dispatch, first_use
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import JobHistory, ReferenceCost
from gpuclust._registry import ALGORITHMS_BY_CLASS_NAME

CLASS_NAMES = sorted(ALGORITHMS_BY_CLASS_NAME)
FIRST_SCRIPT = f"""
import sys, gpuclust
from sklearn.datasets import load_wine
from gpuclust.cli._app import app

X, y = load_wine(return_X_y=True)
for name in {CLASS_NAMES}:
    model = getattr(gpuclust, name)().fit(X)
    assert model.backend_ == "reference", name
    for method in ("predict", "transform", "score"):
        getattr(model, method, len)(X)
gpuclust.pairwise_distances(X), gpuclust.nearest_neighbors(X, 3), gpuclust.suggest_eps(X)
gpuclust.nearest_centers(X, X[:3]), gpuclust.choose_k(X), gpuclust.describe_clusters(X, y)
gpuclust.grid_histogram(X, 5)
app(["kmeans", "wine.csv", "-k", "3", "--standardize", "-o", "out.csv"], standalone_mode=False)
assert "numba" not in sys.modules
"""


@pytest.fixture
def start_process(monkeypatch, tmp_path):
    """Return a function that resets the history in memory, as if Numba had not been imported."""
    monkeypatch.setattr(first_use, "get_cache_directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(first_use, "sys", SimpleNamespace(modules={}, version=sys.version))

    def reset_history():
        monkeypatch.setattr(dispatch, "_history", JobHistory())

    reset_history()
    return reset_history


def choose_for_job(seconds, job_kind="fit", name="auto"):
    return choose_backend(name, DispatchCost(False, 0, 0, reference=ReferenceCost(job_kind, seconds, 4))).name


def test_small_jobs_import_no_compiler_and_write_no_cache(tmp_path):
    np.savetxt(tmp_path / "wine.csv", load_wine().data, delimiter=",")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", FIRST_SCRIPT], env=environment, cwd=tmp_path, check=True)
    assert not (tmp_path / "cache").exists()


def test_repeated_jobs_compile_once_their_total_exceeds_the_compile_time(start_process):
    assert [choose_for_job(0.25) for _ in range(20)] == ["reference"] * 17 + ["cpu"] * 3
    assert choose_for_job(0) == "cpu"
    assert choose_for_job(0.25, "another fit") == "reference"


@pytest.mark.parametrize("seconds", [5, math.inf, math.nan])
def test_a_large_or_unknown_job_compiles(seconds, start_process):
    assert choose_for_job(seconds) == "cpu"
    assert choose_for_job(0) == "cpu"


def test_cached_kernels_are_used_once_loading_them_is_faster(start_process):
    choose_for_job(0, name="cpu")
    assert choose_for_job(0) == "cpu"
    start_process()
    assert [choose_for_job(0.2) for _ in range(3)] == ["reference", "reference", "cpu"]


def test_reruns_of_a_script_add_up(start_process):
    choices = []
    for _ in range(4):
        start_process()
        choices.append(choose_for_job(2))
    assert choices == ["reference", "reference", "cpu", "cpu"]


def test_repeated_jobs_compile_without_a_cache_directory(start_process, monkeypatch):
    monkeypatch.setattr(first_use, "get_cache_directory", lambda: None)
    assert [choose_for_job(2) for _ in range(3)] == ["reference", "reference", "cpu"]


def test_timings_can_require_kernels(start_process):
    with dispatch.require_kernels():
        assert choose_for_job(0) == "cpu"
    assert choose_for_job(0, "another fit") == "reference"


def test_the_labels_do_not_change_when_a_loop_switches_to_kernels(start_process, monkeypatch):
    monkeypatch.setattr(first_use, "VALUE_SECONDS", 3e-6)
    X = np.random.default_rng(0).integers(4, size=(100, 3)).astype(np.float32)
    models = [gpuclust.KMeans(4, random_state=0).fit(X) for _ in range(20)]
    assert (models[0].backend_, models[-1].backend_) == ("reference", "cpu")
    assert_array_equal(models[0].cluster_centers_, models[-1].cluster_centers_)
    assert_array_equal(models[0].labels_, models[-1].labels_)


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_no_estimator_runs_a_large_job_on_the_reference(class_name, start_process, monkeypatch):
    def raise_choice(name):
        raise LookupError(name)

    monkeypatch.setattr(dispatch, "_get_host_backend", raise_choice)
    monkeypatch.setattr(dispatch, "_is_gpu_faster", lambda cost: False)
    with pytest.raises(LookupError, match="cpu"):
        getattr(gpuclust, class_name)().fit(np.zeros((2_000_000, 50), np.float32))
